//! Getting tables ready for their rows: each is made, or else checked, emptied and brought up to date.

use std::collections::HashMap;

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{CopyRequests, Definition, Fills, Form, IfNotEmpty, NeedKind};
use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, Retry, SqlState, literal};
use pgcdc_sandbox::with_users_path;

use super::columns::{Creator, Rows};
use super::ddl::provide_schema;
use super::feeders::refuse_second_feeder;
use super::objects::Scope;
use super::overlap::{detached_meanwhile, follow_detach, refuse_overlap};
use super::own_rows::{Cause, OwnRows};
use super::parts::Plan;
use super::replica::Replica;
use super::{columns, generated, guests, hub, partitions};
use crate::connections::Connections;
use crate::destination::{Destination, Found, missing_table};
use crate::named::{check_names, creator};

/// A table with fewer is quickly indexed again, should another's index fail beside it.
const FEW_ROWS: u64 = 10_000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Purpose {
    /// All tables are copied.
    Snapshot,
    /// Some are, while the subscriber is being read: its readers see the old rows until the commit.
    Resync,
    /// None is: the subscriber is said to have the rows.
    Trust,
}

/// A table that is ready for its rows.
pub struct Claim<'d> {
    pub id: ArticleId,
    pub destination: Destination,
    /// It was made in this transaction.
    pub is_new: bool,
    pub definition: &'d Definition,
    /// What the table was made from. It is empty for a new one.
    old: Definition,
    pub(super) parts: Plan<'d>,
    /// The sequences that were made for it.
    pub(super) made: Vec<&'d str>,
}

impl<'d> Claim<'d> {
    /// For a table that is as its definition says, and keeps what rows it has.
    pub async fn as_it_is(subscriber: &Session, id: ArticleId, definition: &'d Definition) -> Result<Self> {
        let name = definition.destination();
        subscriber.run(&format!("LOCK {name} IN EXCLUSIVE MODE")).await?;
        let (destination, parts) =
            (Destination::find(subscriber, definition).await?, Plan::new(id, definition, definition));
        Ok(Self { id, destination, is_new: false, definition, old: definition.clone(), parts, made: Vec::new() })
    }

    /// Whether it may have rows, among which the publisher's are to go.
    pub fn is_merged(&self) -> bool {
        !self.is_new && self.definition.operations.keep_rows()
    }

    /// The names of the columns that it has just got.
    pub fn new_columns(&self) -> Vec<&'d str> {
        let new = self.definition.columns.iter().filter(|column| self.old.column(column.number).is_none());
        new.map(|column| column.name.as_str()).collect()
    }

    async fn finish(&self, subscriber: &Session, is_filled: bool) -> Result<()> {
        let indexed = async {
            self.parts.add(subscriber).await?;
            partitions::add_parts(subscriber, self.id, &self.old, self.definition).await
        };
        indexed.await.map_err(|error| self.destination.blame(error, None))?;
        if self.is_new && is_filled {
            let analysis = format!("ANALYZE {}", self.destination.name);
            match self.definition.needs(NeedKind::Function).next() {
                None => subscriber.run(&analysis).await?,
                // It evaluates indexes' expressions, perhaps under too short a path.
                Some(_) => _ = subscriber.try_to(&with_users_path(&analysis)).await?,
            }
        }
        Ok(())
    }
}

/// A table that is being claimed.
struct Candidate<'d> {
    id: ArticleId,
    version: u32,
    new: &'d Definition,
    /// What we had made of it. `None` for one that is not ours.
    old: Option<Definition>,
    found: Option<Found>,
}

impl Replica {
    /// `requests` are the calls for a new copy that people have made.
    pub async fn claim<'d>(
        &mut self,
        connections: &Connections,
        articles: &[(ArticleId, u32, &'d Definition)],
        purpose: Purpose,
        requests: &CopyRequests,
    ) -> Result<Vec<Claim<'d>>> {
        let (subscriber, tables) =
            (&connections.subscriber, articles.iter().map(|article| article.2).collect::<Vec<_>>());
        refuse_second_feeder(connections, &tables).await?;
        for &(id, _, new) in articles {
            self.links.unlink(subscriber, &self.tables, id, Some(new)).await?;
            self.rename(connections, id, new).await?;
            self.absorb_partitions(connections, new).await?;
        }
        subscriber.side_by_side(&tables, async |new| guests::sandbox_table(connections, new).await).await?;
        let mut given: Vec<_> = articles.iter().map(|&(id, _, new)| (id, new)).collect();
        let detached = detached_meanwhile(subscriber, &self.tables, &given).await?;
        given.retain(|(id, _)| !detached.contains(id));
        for &(id, new) in &given {
            if purpose == Purpose::Resync && self.tables.definition(id).is_none() {
                follow_detach(subscriber, &self.tables, new).await?;
            }
        }
        refuse_overlap(subscriber, &self.tables, &given).await?;
        let mut candidates = Vec::new();
        let found =
            subscriber.side_by_side(&tables, async |new| Found::read(subscriber, &new.destination()).await).await?;
        for (&(id, version, new), found) in articles.iter().zip(found) {
            let mut found = found.filter(|_| !detached.contains(&id));
            let old = self.predecessor(id, new).filter(|_| found.is_some());
            if let Some(found) = &mut found {
                hub::hide_others(connections, found, old.as_ref().unwrap_or(new)).await?;
            }
            candidates.push(Candidate { id, version, new, old, found });
        }
        if purpose != Purpose::Trust {
            let full = lock(connections, &candidates, &self.own_rows).await?;
            // Another subscription may have claimed a table while we waited for it.
            refuse_second_feeder(connections, &tables).await?;
            for &(Candidate { id, new, old, .. }, found) in &full {
                let Some(old) = old.as_ref().filter(|_| !self.own_rows.is_vouched_for(*id)) else { continue };
                let is_asked = purpose == Purpose::Snapshot || self.tables.awaits_copy(*id, requests);
                let cause = if is_asked && !new.is_two_way { Cause::Reinitialized } else { Cause::Copied };
                let saved = self.own_rows.before_copy(subscriber, (*id, found), (old, new), cause).await;
                saved.map_err(|error| error.in_table(new.shown()))?;
            }
            empty(subscriber, &full, purpose).await?;
        }

        // A table whose rows are a column's type has fewer types than the table with that column.
        candidates.sort_by_key(|candidate| (detached.contains(&candidate.id), candidate.new.types.len()));
        let mut claims = Vec::new();
        for group in candidates.chunk_by(|one, next| one.is_independent() && next.is_independent()) {
            let mut provided = Vec::new();
            for candidate in group {
                let made = self.provide(connections, candidate, purpose).await;
                provided.push((candidate, made.map_err(|error| error.in_table(candidate.new.shown()))?));
            }
            let fit = async |(candidate, made): &(&Candidate<'d>, Vec<&'d str>)| {
                candidate.fit(connections, made.clone()).await.map_err(|error| error.in_table(candidate.new.shown()))
            };
            for (candidate, claim) in group.iter().zip(subscriber.side_by_side(&provided, fit).await?) {
                self.tables.record(claim.id, candidate.version, claim.definition);
                self.own_rows.set_count(claim.id, (purpose != Purpose::Trust).then_some(0));
                self.links.note(&self.tables, claim.id, &claim.old);
                claims.push(claim);
            }
        }
        for claim in &claims {
            generated::check_expressions(connections, claim.definition).await?;
        }
        Ok(claims)
    }

    /// The article's own last definition, or that of a former one with its name.
    fn predecessor(&mut self, id: ArticleId, new: &Definition) -> Option<Definition> {
        let namesake =
            self.tables.all().find(|(_, copy)| copy.is_former && copy.definition.destination() == new.destination());
        let mut old = match (self.tables.definition(id), namesake.map(|(former, _)| former)) {
            (Some(own), _) => own.clone(),
            (None, Some(former)) => {
                self.own_rows.inherit(id, former);
                // Its links were taken apart when it left.
                Definition { relation: Default::default(), ..self.tables.remove(former)?.definition }
            }
            (None, None) => return None,
        };
        if !old.is_of_same_table(new) {
            old.match_by_name(new);
        }
        Some(old)
    }

    /// Makes room for a table, and gives it what it needs. It returns the names of what had to be made.
    async fn provide<'d>(
        &mut self,
        connections: &Connections,
        candidate: &Candidate<'d>,
        purpose: Purpose,
    ) -> Result<Vec<&'d str>> {
        let new = candidate.new;
        if candidate.found.is_none() && purpose == Purpose::Trust {
            let error =
                missing_table(new.shown()).hint("Under snapshot => false it must be there, with its rows. Provide it.");
            // Another node's snapshot may be about to bring it.
            return Err(if new.is_two_way { error.retry_as(Retry::Later) } else { error });
        }
        self.make_room(&connections.subscriber, new).await?;
        self.objects.provide(connections, &self.tables, new, Scope::All).await
    }

    /// Builds the tables' indexes. Those that were copied come with their `rows`, which answer these `requests`.
    pub async fn finish(
        &mut self,
        subscriber: &Session,
        claims: &[Claim<'_>],
        rows: &HashMap<ArticleId, u64>,
        requests: &CopyRequests,
    ) -> Result<()> {
        let is_quick = |claim: &Claim| claim.is_new && rows.get(&claim.id).is_none_or(|&rows| rows < FEW_ROWS);
        for group in claims.chunk_by(|one, next| is_quick(one) && is_quick(next)) {
            subscriber
                .side_by_side(group, async |claim| claim.finish(subscriber, rows.contains_key(&claim.id)).await)
                .await?;
        }
        for (id, &rows) in claims.iter().filter_map(|claim| Some((claim.id, rows.get(&claim.id)?))) {
            self.own_rows.set_count(id, Some(rows));
            self.tables.record_copy(id, rows, requests);
        }
        Ok(())
    }
}

impl<'d> Candidate<'d> {
    /// Whether it is a new table that relies on no other, as it might through a row type, a function or a partition.
    fn is_independent(&self) -> bool {
        self.found.is_none()
            && self.new.partitions.is_empty()
            && self.new.needs(NeedKind::Function).next().is_none()
            && !self.new.types.iter().any(|used| matches!(used.form, Form::Composite { .. }))
    }

    /// Makes the table, or brings it up to date. `made` is what was just made for it.
    async fn fit(&self, connections: &Connections, made: Vec<&'d str>) -> Result<Claim<'d>> {
        let (subscriber, id, new, is_new) = (&connections.subscriber, self.id, self.new, self.found.is_none());
        // A table that is someone else's is used as it is.
        let is_ours = is_new || self.old.is_some();
        let old = self.old.clone().unwrap_or_else(|| if is_new { Definition::default() } else { new.clone() });
        let creator = if !is_new {
            guests::sandbox_table(connections, new).await.map(|()| Creator::Agent)?
        } else if let Some(guest) = guests::for_table(connections, new).await? {
            Creator::Guest(guest)
        } else {
            creator(subscriber, new, &new.code_with_generated()).await?.map_or(Creator::Agent, Creator::Role)
        };
        if matches!(creator, Creator::Agent) {
            check_names(subscriber, new, &new.code(), false).await?;
        }
        if new.origin.is_some() && !is_new {
            hub::follow(connections, id, (self.old.as_ref(), new), &Fills::new()).await?;
            let (destination, parts) = (Destination::find(subscriber, new).await?, Plan::new(id, new, new));
            return Ok(Claim { id, destination, is_new, definition: new, old, parts, made });
        }
        let parts = Plan::new(id, &old, new);
        parts.remove(subscriber).await?;
        match Found::read(subscriber, &new.destination()).await? {
            None => {
                provide_schema(subscriber, &new.schema).await?;
                columns::create(subscriber, new, creator, &made).await?;
            }
            Some(found) if is_ours => {
                partitions::remove(subscriber, id, &old, new).await?;
                let rows = if new.operations.keep_rows() { Rows::Kept(&Fills::new()) } else { Rows::None };
                columns::reshape(subscriber, found, (&old, new), rows, &made).await?;
            }
            Some(_) => {}
        }
        partitions::add(subscriber, (!is_ours).then_some(&old), new).await?;
        partitions::check_expressions(subscriber, new).await?;

        let destination = Destination::find(subscriber, new).await?;
        Ok(Claim { id, destination, is_new, definition: new, old, parts, made })
    }
}

/// Keeps other writers out of the tables that exist, and returns those that must be emptied.
async fn lock<'c, 'd>(
    connections: &Connections,
    candidates: &'c [Candidate<'d>],
    own_rows: &OwnRows,
) -> Result<Vec<(&'c Candidate<'d>, &'c Found)>> {
    let subscriber = &connections.subscriber;
    let mut full = Vec::new();
    for candidate @ Candidate { new, old, found, .. } in candidates {
        let Some(found) = found else { continue };
        found.check_kind(&new.shown())?;
        let has_rows = async {
            // An attempt that finds no lock later has emptied the table in vain.
            let mode = match old {
                Some(old) if old.columns != new.columns => "ACCESS",
                // The other publishers' rows go on arriving.
                _ if new.origin.is_some() => "SHARE UPDATE",
                _ => "",
            };
            subscriber.run(&format!("LOCK {} IN {mode} EXCLUSIVE MODE", found.rows(&new.destination()))).await?;
            found.check_code(subscriber, &new.table()).await?;
            found
                .owner
                .count(subscriber, &format!("SELECT FROM {} LIMIT 1", found.share(new)))
                .await
                .map(|rows| rows > 0)
        };
        let has_rows = has_rows.await.map_err(|error| error.context("subscriber").in_table(new.shown()))?;
        if !has_rows || new.operations.keep_rows() {
            continue;
        }
        if old.is_none()
            && !own_rows.is_vouched_for(candidate.id)
            && connections.subscription.if_not_empty == IfNotEmpty::Error
        {
            let message = format!("table {} on the subscriber is not empty", new.shown());
            let name = literal(&connections.subscription.name);
            let hint = format!(
                "Nothing was changed. CALL cdc.alter_subscription({name}, if_not_empty => 'truncate') has its rows \
                 replaced. Or empty or drop it there, and CALL cdc.resume_subscription({name})."
            );
            return Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
                .remedy(hint)
                .in_table(new.shown()));
        }
        full.push((candidate, found));
    }
    Ok(full)
}

async fn empty(subscriber: &Session, full: &[(&Candidate<'_>, &Found)], purpose: Purpose) -> Result<()> {
    let (shared, full): (Vec<_>, Vec<_>) = full.iter().partition(|(table, _)| table.new.origin.is_some());
    for (table, found) in shared {
        subscriber.run(&found.owner.script(&format!("DELETE FROM {}", found.share(table.new)))).await?;
    }
    let mut full: Vec<_> =
        full.iter().map(|(table, found)| (&found.owner, found.rows(&table.new.destination()))).collect();
    while let Some(&(owner, _)) = full.first() {
        let tables: Vec<_> = full.extract_if(.., |(other, _)| *other == owner).map(|(_, rows)| rows).collect();
        // TRUNCATE is refused where another table refers to one of them. A replica's DELETE is not.
        let truncate = owner.script(&format!("TRUNCATE {}", list(&tables)));
        if purpose != Purpose::Snapshot || subscriber.try_to(&truncate).await?.is_err() {
            for rows in &tables {
                subscriber.run(&owner.script(&format!("DELETE FROM {rows}"))).await?;
            }
        }
    }
    Ok(())
}
