//! The subscriber's tables for those that the stream describes, each prepared once.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashMap;
use futures_util::future::try_join_all;
use pg_cdc_protocol::documents::{Clock, Definition};
use pg_cdc_protocol::name::Quoted;
use pg_cdc_protocol::{ArticleId, FormatError, Table};
use pgcdc_error::{Error, Result};
use tracing::warn;

use super::adapter::{Adapter, Source};
use super::foreign_key::Reference;
use super::prepared::Prepared;
use super::properties::{Facts, Properties};
use crate::connections::Connections;
use crate::destination::{Destination, missing_table};
use crate::schema::Replica;
use crate::two_way::{Counterpart, Versions};

#[derive(Default)]
pub struct Tables(HashMap<ArticleId, Known>);

struct Known {
    /// The description that was last found to be the one below.
    described: Rc<Table>,
    /// What it was prepared for, with the subscriber's names of types.
    table: Table,
    /// `None` where a node has dropped its table.
    prepared: Option<Rc<Prepared>>,
}

/// The rows that the subscriber's table takes, and how the stream's become those.
struct Fit<'r> {
    id: ArticleId,
    definition: &'r Definition,
    table: Table,
    adapter: Option<Adapter>,
    copied: Option<Clock>,
}

impl Tables {
    /// `None` unless it has been prepared for rows that are `described` so.
    pub fn get(&mut self, replica: &Replica, id: ArticleId, described: &Rc<Table>) -> Option<Option<Rc<Prepared>>> {
        let known = self.0.get_mut(&id)?;
        if !Rc::ptr_eq(&known.described, described) {
            replica.tables.definition(id).filter(|definition| translate(described, definition) == known.table)?;
            known.described = Rc::clone(described);
        }
        Some(known.prepared.clone())
    }

    /// The same for any rows.
    pub fn last(&self, id: ArticleId) -> Option<&Rc<Prepared>> {
        self.0.get(&id)?.prepared.as_ref()
    }

    pub fn clear(&mut self) {
        self.0.clear();
    }

    /// Prepares these tables in the same round trips. It needs a transaction.
    pub async fn prepare(
        &mut self,
        connections: &Connections,
        replica: &Replica,
        wanted: BTreeMap<ArticleId, Rc<Table>>,
    ) -> Result<()> {
        let (mut known, mut fits) = (Vec::new(), Vec::new());
        for (id, described) in wanted {
            let unknown =
                || FormatError::Malformed("a command is for a table that the subscriber was never given".into());
            let definition = replica.tables.definition(id).ok_or_else(unknown)?;
            let table = translate(&described, definition);
            fits.push(Fit { id, definition, table: table.clone(), adapter: None, copied: None }.with_origin());
            known.push((id, Known { described, table, prepared: None }));
        }
        let fits = for_node(connections, fits).await?;

        let names: Vec<_> = fits.iter().map(|fit| Quoted::qualified(&fit.table.schema, &fit.table.name)).collect();
        let ((), found, facts) = tokio::try_join!(
            biased;
            // The last table's owner may have no right to look in these ones' schemas.
            connections.subscriber.run("SET LOCAL ROLE NONE"),
            try_join_all(fits.iter().map(|fit| fit.find(connections, replica))),
            async { if names.is_empty() { Ok(Vec::new()) } else { Facts::read(&connections.subscriber, names.iter()).await } },
        )?;
        self.0.extend(known);
        let reads_only_echoes =
            connections.nodes.as_ref().is_some_and(|nodes| !nodes.subscriber.borrow().has_other_readers);
        for ((fit, (destination, references)), facts) in fits.into_iter().zip(found).zip(facts) {
            let properties = Properties::new(&destination, fit.definition, facts, reads_only_echoes);
            let prepared =
                Rc::new(Prepared { references, ..Prepared::new(destination, properties, fit.adapter, fit.copied) });
            self.0.entry(fit.id).and_modify(|known| known.prepared = Some(prepared));
        }
        Ok(())
    }
}

impl Fit<'_> {
    /// A hub's rows start with their origin.
    fn with_origin(mut self) -> Self {
        let (Some(origin), Table { columns, key, .. }) = (&self.definition.origin, &mut self.table) else {
            return self;
        };
        let sources = [Source::Constant(Some(origin.clone()))].into_iter().chain((0..columns.len()).map(Source::Place));
        self.adapter = Some(Adapter(sources.collect()));
        columns.splice(..0, self.definition.table().columns.into_iter().take(1));
        if !key.is_empty() {
            key.extend(columns.first().map(|column| column.number));
        }
        self
    }

    async fn find(&self, connections: &Connections, replica: &Replica) -> Result<(Destination, Vec<Rc<Reference>>)> {
        // A node's table may have moved on from the definition.
        let checked = async {
            match connections.nodes {
                Some(_) => Ok::<_, Error>(()),
                None => replica.check_destination(connections, self.id, self.definition).await,
            }
        };
        let found = Destination::find_as(&connections.subscriber, &self.table, Some(self.definition));
        let (checked, destination) = tokio::join!(biased; checked, found);
        let destination = checked.and(destination)?;
        let references = match connections.subscription.conflicts {
            Some(_) => Reference::all_of(&connections.subscriber, &destination).await?,
            None => Vec::new(),
        };
        Ok((destination, references))
    }
}

/// Puts their counterparts in the place of the publisher's tables, if the subscriber is a node.
async fn for_node<'r>(connections: &Connections, fits: Vec<Fit<'r>>) -> Result<Vec<Fit<'r>>> {
    let Some(nodes) = &connections.nodes else { return Ok(fits) };
    let counterparts =
        Counterpart::of(connections, &fits.iter().map(|fit| fit.table.clone()).collect::<Vec<_>>()).await?;
    // A migration of the subscriber's must be on record before a change is judged.
    Versions::await_own_briefly(&connections.subscriber).await?;
    let mut found = Vec::new();
    for (fit, counterpart) in fits.into_iter().zip(counterparts) {
        match counterpart {
            Counterpart::Missing => return Err(missing_table(fit.table.shown())),
            Counterpart::Dropped => {
                warn!("changes to {} are passed over, since the subscriber has dropped it", fit.table.shown())
            }
            Counterpart::Found(ours) => {
                let (table, adapter) = ours.adapt(&fit.table)?;
                found.push(Fit { table, adapter, copied: ours.copy_of(&nodes.sender).cloned(), ..fit });
            }
        }
    }
    Ok(found)
}

/// The stream names types as the publisher does.
fn translate(described: &Table, definition: &Definition) -> Table {
    let mut table = described.clone();
    for column in &mut table.columns {
        let same = definition.column(column.number).filter(|it| it.type_id == (column.type_oid, column.typmod));
        same.inspect(|same| column.type_name.clone_from(&same.type_name));
    }
    table
}
