//! Writing copied rows to a table on the subscriber.

use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result};
use pgcdc_pgcopy::Progress;
use pgcdc_pgcopy::relay::{Format, Inlet, relay, relay_into};
use pgcdc_sandbox::UntrustedCode;
use tokio_postgres::Statement;

use crate::destination::{Destination, all_inserted};

/// Whether COPY into the table with OID `$1` would fire no trigger, and call only immutable functions. It evaluates
/// the defaults of the columns that are not in the JSON array `$2`.
const IS_INERT: &str = "
    SELECT to_json(NOT EXISTS (
        SELECT FROM (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)) tree(id)
        WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = id AND tgenabled IN ('A', 'R')) OR EXISTS (
            SELECT FROM (SELECT conbin FROM pg_constraint WHERE conrelid = id AND contype = 'c'
                         UNION ALL
                         SELECT adbin FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                         WHERE adrelid = id AND NOT $2::jsonb ? attname::text) expressions(nodes),
                        regexp_matches(nodes::text, 'funcid ([0-9]+)', 'g') called
            WHERE (SELECT provolatile <> 'i' FROM pg_proc WHERE oid = called[1]::oid))))";

/// Holds copied rows as text, in columns `v1`, `v2`, and so on.
pub const SENT: &str = "pg_temp.pgcdc_sent";

/// How the subscriber's transaction holds a table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lock {
    /// It has made the table, which therefore takes its rows frozen.
    New,
    /// With a lock that keeps out all DDL.
    Exclusive,
    Shared,
}

/// Fills a table in the subscriber's open transaction, and returns how many rows there were.
pub async fn send(
    readers: &[&Session],
    parts: &[String],
    (subscriber, destination): (&Session, &Destination),
    (format, lock): (Format, Lock),
    progress: &Progress,
) -> Result<u64> {
    let sent = if takes_copy(subscriber, destination, lock).await? {
        let copy = PreparedCopy::new(subscriber, destination, (format, lock)).await?;
        copy.run(readers, parts, async { Ok(()) }, progress).await?
    } else {
        let (sent, inserted) = insert(readers, parts, (subscriber, destination), progress).await?;
        all_inserted(sent, inserted)?
    };
    destination.recheck(subscriber).await.map(|()| sent)
}

/// Whether a [`PreparedCopy`] is all that `send` would do.
pub fn is_plain(table: &Destination) -> bool {
    table.owner.is_trusted && !table.has_rules && table.deferrables.is_empty()
}

/// A COPY into a table. Several can be run at once: they then take turns, and each costs one round trip.
pub struct PreparedCopy<'a> {
    subscriber: &'a Session,
    destination: &'a Destination,
    statement: Statement,
    format: Format,
}

impl<'a> PreparedCopy<'a> {
    pub async fn new(
        subscriber: &'a Session,
        destination: &'a Destination,
        (format, lock): (Format, Lock),
    ) -> Result<Self> {
        let names = destination.columns.iter().map(|column| &column.name);
        let inlet = Inlet::new(&destination.name, names, format, lock == Lock::New);
        Ok(Self { subscriber, destination, statement: subscriber.prepare(&inlet.statement).await?, format })
    }

    /// It takes its turn at the first poll. When that has come, it awaits `first`, and then reads the rows.
    pub async fn run(
        &self,
        readers: &[&Session],
        parts: &[String],
        first: impl Future<Output = Result<()>>,
        progress: &Progress,
    ) -> Result<u64> {
        let Self { subscriber, destination: Destination { owner, .. }, statement, format } = self;
        let rows = async {
            let sink = subscriber.copy_in(statement).await?;
            first.await?;
            relay_into(readers, parts, (vec![sink], *format), progress).await
        };
        let (role, reset) = (owner.set_role(), owner.reset_role());
        let ((), (sent, inserted), ()) = tokio::try_join!(biased; subscriber.run(&role), rows, subscriber.run(&reset))?;
        all_inserted(sent, inserted)
    }
}

/// COPY passes over rules, and cannot run in a sandbox. A table needs none while it has no code and can be given none.
async fn takes_copy(subscriber: &Session, table: &Destination, lock: Lock) -> Result<bool> {
    if table.has_rules || table.owner.is_trusted || lock == Lock::Shared {
        return Ok(!table.has_rules && table.owner.is_trusted);
    }
    let written = table.published_names();
    Ok(subscriber.read(IS_INERT, &[&table.oid.to_string(), &serde_json::json!(written).to_string()]).await?
        && UntrustedCode::of_table(subscriber, table.oid, Some(&written)).await?.is_none())
}

/// The rows go by way of a temporary table. It returns how many were sent, and how many the table took.
async fn insert(
    readers: &[&Session],
    parts: &[String],
    (subscriber, destination): (&Session, &Destination),
    progress: &Progress,
) -> Result<(u64, u64)> {
    let sent = receive(readers, parts, (subscriber, destination), progress).await?;
    let inserted = destination.owner.count(subscriber, &destination.insert_from(SENT)).await?;
    subscriber.run(&format!("DROP TABLE {SENT}")).await.map(|()| (sent, inserted))
}

/// Makes table [`SENT`], which the destination's owner may read, and fills it. It returns how many rows there were.
pub async fn receive(
    readers: &[&Session],
    parts: &[String],
    (subscriber, destination): (&Session, &Destination),
    progress: &Progress,
) -> Result<u64> {
    let columns = list((1..=destination.columns.len()).map(|number| format!("v{number} varchar")));
    let creation = format!("CREATE TABLE {SENT} ({columns}); GRANT SELECT ON {SENT} TO {}", destination.owner.name());
    subscriber.run(&format!("SET LOCAL ROLE NONE; {creation}")).await?;
    let inlet = Inlet::new(&Quoted::qualified("pg_temp", "pgcdc_sent"), std::iter::empty(), Format::Text, false);
    relay(readers, parts, (&[subscriber], &inlet), progress).await.map(|(sent, _)| sent)
}

pub fn could_not_copy(error: Error, destination: &Destination) -> Error {
    error
        .context(format_args!("could not copy {}", destination.shown()))
        .hint("Nothing was changed on the subscriber. Mend the cause, or change the article.")
        .in_table(destination.shown())
}
