//! No subscription may bring a table's rows back to that table. A two-way one does not send on what another has brought.
//!
//! Each agent records on its subscriber every subscription that a table's rows have come through: its own, and those
//! that are recorded on its publisher for the source. It has found a loop if one of them starts at the destination.
//!
//! Where the subscriber publishes too, the record is brought up to date in every transaction. It thus travels round a
//! loop as fast as any change, and no change gets back to where it was made, whatever the order in which the
//! subscriptions were created.
//!
//! The record is the comment of an empty view, `pgcdc.upstream_<subscription>`. An agent that has this database for its
//! publisher can read a comment with no grant, and without running code of whoever owns the schema.

use std::collections::{BTreeSet, HashMap};

use pg_cdc_protocol::documents::{Definition, Subscription};
use pg_cdc_protocol::name::list;
use pgcdc_connection::Session;
use pgcdc_delivery::Articles;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};
use serde_json::json;
use tracing::debug;

use crate::connections::Connections;
use crate::position::upstream_view;

const RECORDS: &str = "
    FROM pg_class c JOIN pg_description d ON (d.objoid, d.classoid, d.objsubid) = (c.oid, c.tableoid, 0)
    WHERE relnamespace = to_regnamespace('pgcdc')::oid AND starts_with(relname::text, 'upstream_')";

/// This database, and the `Table` of each name or OID in `$1`.
const TABLES: &str = "
    'database', (SELECT concat(system_identifier, '/', oid) FROM pg_control_system(), pg_database
                 WHERE datname = current_database()),
    'tables', ARRAY(
        SELECT to_json(ARRAY(SELECT id::bigint WHERE id IS NOT NULL UNION ALL
                             SELECT relid::oid::bigint FROM pg_partition_ancestors(id::regclass)
                             WHERE relid::oid <> id))
        FROM json_array_elements_text($1::json) WITH ORDINALITY t(name, place),
             LATERAL (SELECT CASE WHEN starts_with(name, '\"') THEN to_regclass(name)::oid ELSE name::oid END) found(id)
        ORDER BY place)";

/// A table's OID, and then those of the tables that it is a partition of. Empty where there is no such table.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Table(Vec<u32>);

impl Table {
    fn shares_rows_with(&self, other: &Self) -> bool {
        let is_within = |part: &Self, whole: &Self| whole.0.first().is_some_and(|id| part.0.contains(id));
        is_within(self, other) || is_within(other, self)
    }
}

/// A subscription that rows have come through, and the table that it reads.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Hop {
    subscription: String,
    name: String,
    database: String,
    source: Table,
    #[serde(default)]
    is_two_way: bool,
}

#[derive(Serialize, Deserialize)]
struct Record {
    /// The OIDs mean nothing in a database that the record was restored into.
    database: String,
    tables: Vec<(Table, BTreeSet<Hop>)>,
}

#[derive(Deserialize)]
struct Catalog {
    database: String,
    tables: Vec<Table>,
    #[serde(default)]
    records: Vec<String>,
}

/// The record that a subscription keeps.
#[derive(Clone, Default)]
pub struct Upstream {
    /// Of the publisher's own records, when ours was last made from them.
    version: Option<String>,
}

impl Upstream {
    /// Brings the record up to date. Unless tables `have_changed`, that is work only if the publisher's records have.
    pub async fn record(&mut self, connections: &Connections, articles: &Articles, have_changed: bool) -> Result<()> {
        if !have_changed {
            let sql = format!("SELECT to_json(coalesce(string_agg(d.xmin::text, ' ' ORDER BY c.oid), '')) {RECORDS}");
            let version = unless_away(connections, connections.publisher.poll::<String>(&sql).await)?;
            if version.is_none() || std::mem::replace(&mut self.version, version.clone()) == version {
                return Ok(());
            }
            connections.subscriber.run("SET LOCAL ROLE NONE").await?;
        }
        let tables: Vec<_> = articles.live().map(|(_, definition)| definition).collect();
        let Some(record) = trace(connections, &tables).await? else {
            self.version = None;
            return Ok(());
        };
        let (view, record) = (upstream_view(&connections.subscription.id), json!(record).to_string());
        let sql = "SELECT to_json(obj_description(to_regclass($1)::oid, 'pg_class') IS NOT DISTINCT FROM $2)";
        if connections.subscriber.read(sql, &[view.as_str(), &record]).await? {
            return Ok(());
        }
        let comment = escape_literal(&record);
        connections
            .subscriber
            .run(&format!("CREATE OR REPLACE VIEW {view} AS SELECT; COMMENT ON VIEW {view} IS {comment}"))
            .await
    }
}

/// For tables that are about to be copied.
pub async fn refuse_loop(connections: &Connections, tables: &[&Definition]) -> Result<()> {
    trace(connections, tables).await.map(drop)
}

/// The queue of a remote publisher that is away can still be delivered, and it sends nothing new meanwhile.
fn unless_away<T>(connections: &Connections, answer: Result<T>) -> Result<Option<T>> {
    match answer {
        Err(error) if connections.publisher.is_remote() && error.is_transient() => {
            debug!("could not look for a loop of subscriptions: {error:#}");
            Ok(None)
        }
        answer => answer.map(Some),
    }
}

/// Where the rows of these tables come from. It fails at a loop.
async fn trace(connections: &Connections, tables: &[&Definition]) -> Result<Option<Record>> {
    let Connections { subscriber, subscription, .. } = connections;
    let sources = json!(tables.iter().map(|table| table.relation.0).collect::<Vec<_>>()).to_string();
    let sql = format!("SELECT json_build_object({TABLES}, 'records', ARRAY(SELECT description {RECORDS}))");
    let sql = sql.replace("$1", &escape_literal(&sources));
    let Some(theirs) = unless_away(connections, connections.publisher.fetch::<Catalog>(&sql, &[]).await)? else {
        return Ok(None);
    };
    let records = theirs.records.iter().filter_map(|record| serde_json::from_str::<Record>(record).ok());
    let fed: Vec<_> =
        records.filter(|record| record.database == theirs.database).flat_map(|record| record.tables).collect();

    let names = json!(tables.iter().map(|table| table.destination().to_string()).collect::<Vec<_>>()).to_string();
    let ours: Catalog = subscriber.read(&format!("SELECT json_build_object({TABLES})"), &[&names]).await?;
    let (mut record, mut known) = (Record { database: ours.database, tables: Vec::new() }, HashMap::new());
    for ((table, source), destination) in tables.iter().zip(theirs.tables).zip(ours.tables) {
        let upstream = fed.iter().filter(|(fed, _)| fed.shares_rows_with(&source)).flat_map(|(_, hops)| hops);
        let upstream = upstream.filter(|hop| !(hop.is_two_way && connections.nodes.is_some()));
        let mut hops = BTreeSet::new();
        for hop in upstream.clone() {
            if hop.database != record.database || !hop.source.shares_rows_with(&destination) {
                hops.insert(hop.clone());
                continue;
            }
            if !known.contains_key(&hop.subscription) {
                known.insert(&hop.subscription, may_exist(subscriber, &hop.subscription).await?);
            }
            if known.get(&hop.subscription) == Some(&true) {
                return Err(closes_loop(table, upstream.filter(|hop| hop.subscription != subscription.id).collect()));
            }
        }
        let Subscription { id, name, .. } = subscription;
        let (database, is_two_way) = (theirs.database.clone(), subscription.conflicts.is_some());
        hops.insert(Hop { subscription: id.clone(), name: name.clone(), database, source, is_two_way });
        record.tables.push((destination, hops));
    }
    Ok(Some(record))
}

/// Dropping a subscription leaves its record behind, so its publisher is asked, as far as it can say.
async fn may_exist(publisher: &Session, subscription: &str) -> Result<bool> {
    let sql = "SELECT json_build_array(
                   EXISTS (SELECT FROM pg_publication WHERE pubname = 'pg_cdc'),
                   EXISTS (SELECT FROM pg_extension, pg_roles
                           WHERE extname = 'pg_cdc' AND rolname = current_user AND (rolsuper OR rolreplication)))";
    let (is_enabled, can_list): (bool, bool) = publisher.read(sql, &[]).await?;
    if !is_enabled || !can_list {
        return Ok(is_enabled);
    }
    let sql = "SELECT to_json(cdc_internal.agent_subscriptions(cdc_internal.caller())
                              @> jsonb_build_array(jsonb_build_object('id', $1)))";
    publisher.read(sql, &[subscription]).await
}

fn closes_loop(table: &Definition, hops: BTreeSet<&Hop>) -> Error {
    let mut hops = Vec::from_iter(hops);
    hops.sort_by_key(|hop| &hop.name);
    let names = list(hops.iter().map(|hop| format!("{:?}", hop.name)));
    let views = list(hops.iter().map(|hop| format!("{} for {:?}", upstream_view(&hop.subscription), hop.name)));
    let message = format!(
        "this would make a loop of subscriptions: \
         the publisher gets its rows from {} on the subscriber, through {names}",
        table.shown()
    );
    let hint = format!(
        "Nothing was changed. Drop one of the subscriptions, or take the table out of its publication. \
         For writes in both directions, create both with two_way => true. \
         If one has been dropped already, drop the view that it left on its subscriber: {views}."
    );
    Error::new(&SqlState::INVALID_OBJECT_DEFINITION, message).hint(hint).in_table(table.shown())
}
