//! The subscriber's tables, and how they follow the publisher's.
//!
//! The subscriber keeps each article's `definition` as it was last carried out. A schema change arrives as the next
//! definition, never as a user's SQL, and the difference between the two becomes DDL: for what the table `needs`, its
//! `types`, `columns` and `parts`, and its `links` to other articles. A table that is about to be copied takes the
//! same way (`claim`), from no definition or from whichever it had. The subscriber's `own_rows` and `dependents` outlive
//! all of that, and a table is refused if it has other `feeders`, or would close one of the `loops`.
//!
//! All of it runs in the transaction that moves the position, so the record cannot disagree with the tables.

mod claim;
mod columns;
mod definition;
mod dependents;
mod feeders;
mod generated;
mod links;
mod loops;
mod needs;
mod overlap;
mod own_rows;
mod parts;
mod read_only;
mod twin;
mod types;

use std::collections::{BTreeMap, BTreeSet};

use pg_cdc_protocol::ArticleId;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::error::SqlState;
use tracing::warn;

pub use self::claim::{Claim, Purpose};
pub use self::columns::Fills;
pub use self::definition::Definition;
use self::definition::{Form, UserType};
use self::dependents::Vacated;
pub use self::feeders::{refuse_other_publisher, refuse_second_feeder};
use self::links::Link;
pub use self::loops::{forget_upstream, refuse_loop};
use self::own_rows::OwnRows;
use self::parts::Plan;
pub use self::twin::Twin;
use self::types::{Scope, Types};
use super::destination::{Found, missing_table};
use super::distributor::{ArticleReport, Subscription};
use super::ends::Ends;
use super::sandbox::check_names;
use crate::Failure;
use crate::name::{Quoted, numbered};
use crate::session::Session;

const LEFT_BEHIND: &str = "it needs something that is not published, or is not immutable and valid";

/// What one subscription has made of the subscriber.
#[derive(Clone, Default, Deserialize)]
pub struct Replica {
    tables: BTreeMap<ArticleId, Copy>,
    types: Types,
    #[serde(skip)]
    pub own_rows: OwnRows,
    /// Of the publisher's own records, when ours was last made from them.
    #[serde(skip)]
    upstream_version: Option<String>,
    /// What the open transaction has touched.
    #[serde(skip)]
    changed: BTreeSet<ArticleId>,
    #[serde(skip)]
    loose: BTreeSet<(ArticleId, Link)>,
    #[serde(skip)]
    vacated: Vec<Vacated>,
}

/// The subscriber's copy of an article.
#[derive(Clone, Default, Serialize, Deserialize)]
struct Copy {
    /// With the name that the table has on the subscriber.
    definition: Definition,
    version: u32,
    /// The article has left the publication. The table stays, and is used again if its name comes back.
    is_former: bool,
    /// The schema and name that it had before its last rename, while the subscriber's views may still mean that name.
    renamed_from: Option<(String, String)>,
    /// The last call for a new copy that it has had.
    fulfilled: Option<String>,
    rows_copied: Option<u64>,
    copied_at: Option<u64>,
}

impl Replica {
    /// It needs a transaction, and a position.
    pub async fn read(subscriber: &Session, subscription: &Subscription) -> Result<Self, Failure> {
        let sql = "SELECT json_build_object('types', state, 'tables', (
                       SELECT coalesce(json_object_agg(article, state), '{}') FROM pgcdc.articles WHERE subscription = $1::uuid))
                   FROM pgcdc.types WHERE subscription = $1::uuid";
        let replica = subscriber.read::<Option<Self>>(sql, &[&subscription.id]).await?.unwrap_or_default();
        let sql = "SELECT to_json(ARRAY(SELECT json_build_array(article, row_count, is_assumed)
                                        FROM pgcdc.row_counts WHERE subscription = $1::uuid))";
        Ok(Self { own_rows: OwnRows::new(subscriber.read(sql, &[&subscription.id]).await?), ..replica })
    }

    fn live(&self) -> impl Iterator<Item = (ArticleId, &Definition)> {
        self.tables.iter().filter(|(_, copy)| !copy.is_former).map(|(&id, copy)| (id, &copy.definition))
    }

    pub fn articles(&self) -> Vec<ArticleId> {
        self.live().map(|(id, _)| id).collect()
    }

    pub fn definition(&self, id: ArticleId) -> Option<&Definition> {
        self.tables.get(&id).filter(|copy| !copy.is_former).map(|copy| &copy.definition)
    }

    pub fn version(&self, id: ArticleId) -> Option<u32> {
        self.tables.get(&id).map(|copy| copy.version)
    }

    /// Whether the table is fed, and has not had the copy that `request` calls for.
    pub fn lacks(&self, id: ArticleId, request: &str) -> bool {
        self.tables.get(&id).is_some_and(|copy| !copy.is_former && copy.fulfilled.as_deref() != Some(request))
    }

    pub fn report(&self, id: ArticleId) -> Option<ArticleReport> {
        let &Copy { ref fulfilled, rows_copied, copied_at, .. } =
            self.tables.get(&id).filter(|copy| !copy.is_former)?;
        Some(ArticleReport {
            fulfilled: fulfilled.clone(),
            rows_copied,
            copied_at,
            ..ArticleReport::new(id, "streaming")
        })
    }

    /// Fails unless rows that go to the article's table would be the publisher's there, and no other article's.
    pub async fn check_destination(&self, ends: &Ends, id: ArticleId) -> Result<(), Failure> {
        let Some(table) = self.definition(id) else { return Ok(()) };
        self.refuse_overlap(ends, &[(id, table)]).await?;
        generated::check_values(ends, table).await
    }

    /// Carries out a schema change on a table with rows. Where that would not do, it returns why, having only renamed it.
    pub async fn alter(
        &mut self,
        ends: &Ends,
        (id, version): (ArticleId, u32),
        new: &Definition,
        fills: &Fills,
    ) -> Result<Option<String>, Failure> {
        let subscriber = &ends.subscriber;
        self.rename(ends, id, new).await?;
        let found = Found::read(subscriber, &new.destination()).await?.ok_or_else(|| missing_table(new.shown()))?;
        found.check_code(subscriber, &new.table()).await?;
        let old = self.definition(id).cloned().unwrap_or_default();
        if let Some(reason) = columns::reason_to_copy(&found, &old, new) {
            return Ok(Some(reason));
        }

        self.make_room(subscriber, new).await?;
        let (made, plan) = (needs::provide(subscriber, &old, new).await?, Plan::new(id, &old, new));
        check_names(subscriber, new, &new.code(), false).await?;
        self.types.fit(subscriber, new, Scope::Changed).await?;
        self.unlink(subscriber, id, Some(new)).await?;
        plan.remove(subscriber).await?;
        let found = Found::read(subscriber, &new.destination()).await?.unwrap_or(found);
        columns::reshape(subscriber, found, (&old, new), Some(fills), &made).await?;
        generated::check_changes(ends, &old, new).await?;
        plan.add(subscriber).await?;
        self.record(id, version, new);
        self.note_links(id, &old);
        Ok(None)
    }

    /// Of a change to a table that is to be copied, only what other tables can see cannot wait: its name, and its types.
    pub async fn keep_up(&mut self, ends: &Ends, id: ArticleId, new: &Definition) -> Result<(), Failure> {
        self.rename(ends, id, new).await?;
        self.changed.insert(id);
        self.types.fit(&ends.subscriber, new, Scope::Known).await
    }

    /// Takes a definition as carried out.
    pub fn record(&mut self, id: ArticleId, version: u32, new: &Definition) {
        let copy = self.tables.entry(id).or_default();
        (copy.definition, copy.version, copy.is_former) = (new.clone(), version, false);
        self.changed.insert(id);
    }

    /// The table stays as it is, but no longer keeps others from changing, nor refuses writers.
    pub async fn release(&mut self, subscriber: &Session, id: ArticleId) -> Result<(), Failure> {
        self.unlink(subscriber, id, None).await?;
        if let Some(copy) = self.tables.get_mut(&id).filter(|copy| !copy.is_former) {
            copy.is_former = true;
            self.changed.insert(id);
            read_only::set(subscriber, &[copy.definition.destination()], None).await?;
        }
        Ok(())
    }

    async fn rename(&mut self, ends: &Ends, id: ArticleId, new: &Definition) -> Result<(), Failure> {
        let Some(old) = self.definition(id).filter(|old| old.destination() != new.destination()) else { return Ok(()) };
        let (subscriber, from) = (&ends.subscriber, (old.schema.clone(), old.name.clone()));
        let is_there = Found::read(subscriber, &old.destination()).await?.is_some();
        refuse_second_feeder(ends, &[new]).await?;
        if is_there {
            self.vacate(subscriber, id, Quoted::qualified(&from.0, &from.1)).await?;
            self.set_aside(subscriber, &new.destination()).await?;
            self.set_aside_type(subscriber, new).await?;
            move_to(subscriber, "TABLE", (&from.0, &from.1), (&new.schema, &new.name)).await?;
        }
        if let Some(copy) = self.tables.get_mut(&id) {
            copy.renamed_from = is_there.then_some(from);
            (copy.definition.schema, copy.definition.name) = (new.schema.clone(), new.name.clone());
        }
        Ok(())
    }

    /// A table and a type cannot share a name, and what the publisher has dropped is still there on the subscriber.
    async fn make_room(&mut self, subscriber: &Session, new: &Definition) -> Result<(), Failure> {
        // A composite may be the row type of that very table.
        for user_type in new.types.iter().filter(|user_type| !matches!(user_type.form, Form::Composite { .. })) {
            let name = Quoted::qualified(&user_type.schema, &user_type.name);
            if self.live().all(|(_, table)| table.destination() != name) {
                self.set_aside(subscriber, &name).await?;
            }
        }
        self.set_aside_type(subscriber, new).await
    }

    async fn set_aside_type(&mut self, subscriber: &Session, table: &Definition) -> Result<(), Failure> {
        let is_row_type = |used: &UserType| {
            (&used.schema, &used.name) == (&table.schema, &table.name) && matches!(used.form, Form::Composite { .. })
        };
        if self.live().any(|(_, definition)| definition.types.iter().any(is_row_type)) {
            return Ok(());
        }
        self.types.set_aside(subscriber, (&table.schema, &table.name), None).await
    }

    /// Frees a name that one of our own tables still has, after the publisher's was dropped or renamed.
    async fn set_aside(&mut self, subscriber: &Session, name: &Quoted) -> Result<(), Failure> {
        let holders = self.tables.iter().filter(|(_, copy)| copy.definition.destination() == *name);
        for (id, table) in holders.map(|(&id, copy)| (id, copy.definition.clone())).collect::<Vec<_>>() {
            let aside = numbered(&format!("{}_former", table.name), id.0);
            if Found::read(subscriber, name).await?.is_some() {
                warn!("the former copy of {} is now called {aside}, since its name has been taken", table.shown());
                self.vacate(subscriber, id, name.clone()).await?;
                move_to(subscriber, "TABLE", (&table.schema, &table.name), (&table.schema, &aside)).await?;
            }
            self.tables.entry(id).and_modify(|copy| copy.definition.name = aside);
            self.changed.insert(id);
        }
        Ok(())
    }

    /// Gives every table the trigger that `read_only` asks for, or takes it away.
    pub async fn guard(&self, subscriber: &Session, subscription: &Subscription) -> Result<(), Failure> {
        let tables: Vec<_> = self.live().map(|(_, definition)| definition.destination()).collect();
        read_only::set(subscriber, &tables, subscription.read_only.then_some(&subscription.name)).await
    }

    /// What must come before the commit. It returns the articles that the transaction has touched.
    pub async fn settle(&mut self, ends: &Ends, is_republished: bool) -> Result<Vec<ArticleId>, Failure> {
        let Ends { subscriber, subscription, .. } = ends;
        if self.changed.is_empty() {
            if is_republished {
                self.record_upstream(ends, false).await?;
            }
            return self.set_rows_aside(ends).await.map(|()| Vec::new());
        }
        subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
        self.record_upstream(ends, true).await?;
        self.move_dependents(subscriber).await?;
        self.refuse_stranded_views(subscriber).await?;
        self.set_rows_aside(ends).await?;
        self.link(subscriber).await?;
        self.guard(subscriber, subscription).await?;

        let changed: Vec<_> = std::mem::take(&mut self.changed).into_iter().collect();
        let rows = changed.iter().filter_map(|id| {
            let copy = self.tables.get(id)?;
            let destination = (!copy.is_former).then(|| copy.definition.destination().to_string());
            Some(json!({ "subscription": subscription.id, "article": id, "destination": destination, "state": copy }))
        });
        let (id, rows) = (subscription.id.as_str(), json!(rows.collect::<Vec<_>>()).to_string());
        let sql = "DELETE FROM pgcdc.articles WHERE subscription = $1::uuid AND article = ANY (translate($2, '[]', '{}')::integer[])";
        subscriber.read::<()>(sql, &[id, &json!(changed).to_string()]).await?;
        let sql = "WITH tables AS (INSERT INTO pgcdc.articles SELECT * FROM json_populate_recordset(NULL::pgcdc.articles, $2::json))
                   INSERT INTO pgcdc.types VALUES ($1::uuid, $3::json) ON CONFLICT (subscription) DO UPDATE SET state = excluded.state";
        subscriber.read::<()>(sql, &[id, &rows, &json!(self.types).to_string()]).await?;
        Ok(changed)
    }
}

async fn make(subscriber: &Session, kind: &str, name: &str, statement: &str) -> Result<(), Failure> {
    subscriber.run(statement).await.map_err(|failure| could_not_make(failure, kind, name))
}

/// The same for what no row depends on. It stays behind where the subscriber lacks a function or a syntax that it uses.
async fn make_if_known(subscriber: &Session, kind: &str, name: &str, statement: &str) -> Result<(), Failure> {
    match subscriber.try_to(statement).await.flatten() {
        Err(failure) if failure.is(&SqlState::UNDEFINED_FUNCTION) || failure.is(&SqlState::SYNTAX_ERROR) => {
            tracing::warn!("{kind} {name} stays behind, as the subscriber may be of an earlier version: {failure:#}");
            Ok(())
        }
        outcome => outcome.map_err(|failure| could_not_make(failure, kind, name)),
    }
}

fn could_not_make(failure: Failure, kind: &str, name: &str) -> Failure {
    let failure = failure.context(format_args!("could not create {kind} {name} on the subscriber"));
    if failure.is(&SqlState::OUT_OF_MEMORY) {
        failure.hint("Raise max_locks_per_transaction there.")
    } else if failure.is_transient() || failure.sqlstate().starts_with("23") {
        failure
    } else {
        failure.hint("Functions and grants are not copied: provide what is missing, or create it yourself.")
    }
}

/// Gives a table or a type another schema, name, or both.
async fn move_to(subscriber: &Session, kind: &str, from: (&str, &str), to: (&str, &str)) -> Result<(), Failure> {
    if from.0 != to.0 {
        needs::provide_schema(subscriber, to.0).await?;
        subscriber
            .run(&format!("ALTER {kind} {} SET SCHEMA {}", Quoted::qualified(from.0, from.1), Quoted::new(to.0)))
            .await?;
    }
    if from.1 != to.1 {
        subscriber
            .run(&format!("ALTER {kind} {} RENAME TO {}", Quoted::qualified(to.0, from.1), Quoted::new(to.1)))
            .await?;
    }
    Ok(())
}
