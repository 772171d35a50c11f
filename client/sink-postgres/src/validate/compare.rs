//! Comparing one article's rows on two servers, neither of which sends more than it must.
//!
//! Each side sums a hash of every row's text into buckets, by its key. Only where two buckets differ are their rows
//! compared, by key and SHA-256, as two sorted streams. So a hash that differs between the servers costs time, and no
//! more.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::pin::pin;

use futures_util::{Stream, TryStreamExt};
use pg_cdc_protocol::documents::{Article, Definition, Operation};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::type_name::holds;
use pgcdc_connection::{STREAMING, Session};
use pgcdc_delivery::validation::{Difference, NAMED, Outcome};
use pgcdc_distributor::{Snapshot, published_rows};
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_pgcopy::Progress;
use pgcdc_pgcopy::relay::Format;
use pgcdc_sandbox::Reader;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::types::Type;

use super::own_columns;
use crate::connections::Connections;
use crate::destination::{Column, Destination, Found, printed, share_of};
use crate::merging::merge;
use crate::writing::{Lock, could_not_copy, send};

/// The number of buckets, less one.
const BUCKET_MASK: i64 = 4095;

/// How many characters of a key are shown.
const SHOWN: usize = 200;

/// Past this many differing rows, a repair replaces all of the table's.
const REPAIRED_SINGLY: usize = 100_000;

pub struct Comparison<'a> {
    snapshot: &'a Snapshot,
    article: &'a Article,
    destination: Destination,
    missing_columns: Vec<String>,
    ours: Side<'a>,
    theirs: Side<'a>,
}

struct Side<'a> {
    session: &'a Session,
    /// What follows FROM, ending in a WHERE clause.
    rows: String,
    row: String,
    key: String,
    /// A row's bucket. It spares a second look most of the printing. `None` without a key: the row's own hash decides.
    bucket: Option<String>,
    /// The two databases have different encodings.
    is_recoded: bool,
}

/// The rows that have one key. There is one, unless the table has no key or the subscriber does not keep to it.
struct Group {
    key: Vec<u8>,
    digest: Vec<u8>,
    hashes: Vec<i64>,
    rows: i64,
}

/// The hashes of the rows to take from the publisher, and of those to delete on the subscriber.
#[derive(Default)]
struct Repair {
    buckets: String,
    wanted: Vec<i64>,
    unwanted: Vec<i64>,
}

/// Text whose bytes are the same on both sides.
fn hashable(text: &str, is_recoded: bool) -> String {
    if is_recoded { format!("encode(convert_to({text}, 'UTF8'), 'hex') COLLATE \"C\"") } else { text.into() }
}

impl<'a> Side<'a> {
    /// `generated` are the values of the generated columns, which are not among `table`'s.
    fn new(
        session: &'a Session,
        rows: String,
        (table, generated): (&Destination, Vec<String>),
        is_recoded: bool,
        value: impl Fn(&Column) -> String,
    ) -> Self {
        let text = |values: String| format!("(ROW({values})::text COLLATE \"C\")");
        let identity: Vec<_> = table.columns.iter().filter(|column| column.identifies).collect();
        let key = text(list(identity.iter().map(|column| value(column))));
        let bucket = table.has_key.then(|| match identity[..] {
            [column] if ["integer", "bigint"].contains(&column.base_type.as_str()) => {
                format!("hashint8({})", value(column))
            }
            _ => format!("hashtext({})", hashable(&key, is_recoded)),
        });
        Self {
            session,
            rows,
            row: text(list(table.columns.iter().map(&value).chain(generated))),
            key,
            bucket,
            is_recoded,
        }
    }

    fn is_in(&self, buckets: &str) -> String {
        format!("{} & {BUCKET_MASK} = ANY ('{{{buckets}}}')", self.bucket.clone().unwrap_or_else(|| self.hash()))
    }

    fn hash(&self) -> String {
        format!("hashtextextended({}, 0)", hashable(&self.row, self.is_recoded))
    }

    /// Each bucket's number, row count and sum.
    async fn buckets(&self, reader: &Reader) -> Result<BTreeSet<(i64, u64, String)>> {
        let sql = format!(
            "SELECT coalesce(json_agg(json_build_array(bucket, rows, total::text)), '[]') FROM (
                 SELECT coalesce(bucket, hash) & {BUCKET_MASK}, count(*), sum(hash)
                 FROM (SELECT {}, {} FROM {} OFFSET 0) hashed(bucket, hash) GROUP BY 1
             ) buckets(bucket, rows, total)",
            self.bucket.as_deref().unwrap_or("NULL::bigint"),
            self.hash(),
            self.rows
        );
        self.session.read(&reader.query(&sql, &["json"])?, &[]).await
    }

    async fn groups(
        &self,
        reader: &Reader,
        buckets: &str,
    ) -> Result<impl Stream<Item = Result<Group, tokio_postgres::Error>>> {
        let (Self { rows, row, key, .. }, hash, is_in) = (self, self.hash(), self.is_in(buckets));
        let sql = format!(
            "SELECT key, sha256(string_agg(digest, '' ORDER BY digest)), array_agg(DISTINCT hash), count(*) FROM (
                 SELECT convert_to({key}, 'UTF8'), sha256(convert_to({row}, 'UTF8')), {hash}
                 FROM {rows} AND {is_in} OFFSET 0
             ) found(key, digest, hash) GROUP BY key ORDER BY key"
        );
        let sql = reader.query(&sql, &["bytea", "bytea", "bigint[]", "bigint"])?;
        self.session.run(STREAMING).await?;
        let found = self.session.query_typed_raw(&sql, [] as [(i32, Type); 0]).await?;
        Ok(found.and_then(async |row| {
            Ok(Group { key: row.try_get(0)?, digest: row.try_get(1)?, hashes: row.try_get(2)?, rows: row.try_get(3)? })
        }))
    }

    fn among(&self, buckets: &str, hashes: &[i64]) -> String {
        format!("{} AND {} = ANY ('{{{}}}')", self.is_in(buckets), self.hash(), list(hashes))
    }
}

impl<'a> Comparison<'a> {
    /// `stored` is the article's definition in the subscriber's terms.
    pub async fn new(
        snapshot: &'a Snapshot,
        article: &'a Article,
        stored: &Definition,
        (publisher, subscriber): (&'a Session, &'a Session),
    ) -> Result<Self> {
        let destination = Destination::find(subscriber, stored).await?;
        let found = Found::read(subscriber, &destination.name).await?;
        // A value is compared as the subscriber's type prints it, where that is a wider one.
        let widened = |name: &Quoted, wider: Option<&String>| {
            wider.map_or_else(|| name.to_string(), |wider| format!("{}::{wider}", printed(name)))
        };
        let (mut ours, mut theirs, mut missing_columns) = (Vec::new(), Vec::new(), Vec::new());
        for column in article.definition.columns.iter().filter(|column| column.generated.is_some()) {
            let Some(own) = found.as_ref().and_then(|found| found.column(&column.name)) else {
                missing_columns.push(column.name.clone());
                continue;
            };
            let name = Quoted::new(&column.name);
            let is_wider = own.type_name != column.type_name && holds(&own.type_name, &column.type_name);
            ours.push(widened(&name, is_wider.then_some(&own.type_name)));
            theirs.push(name.to_string());
        }
        let sql = "SELECT to_json(replace(getdatabaseencoding()::text, 'SQL_ASCII', 'UTF8'))";
        let is_recoded = publisher.read::<String>(sql, &[]).await? != subscriber.read::<String>(sql, &[]).await?;
        let ours = Side::new(publisher, published_rows(article), (&destination, ours), is_recoded, |column| {
            let origin =
                stored.origin.as_ref().filter(|_| destination.columns.first().is_some_and(|it| it.name == column.name));
            match origin {
                Some(origin) => format!("{}::text", escape_literal(origin)),
                None => widened(&column.name, column.is_wider.then_some(&column.base_type)),
            }
        });
        let rows = format!("{} WHERE {}", destination.rows, share_of(stored));
        let theirs = Side::new(subscriber, rows, (&destination, theirs), is_recoded, |column| column.name.to_string());
        Ok(Self { snapshot, article, destination, missing_columns, ours, theirs })
    }

    /// What it has repaired counts only after `confirm`.
    pub async fn run(&self, connections: &Connections, repairs: bool) -> Result<Outcome> {
        let (mut outcome, repair) = self.compare().await?;
        if repairs && outcome.differences > 0 {
            self.repair(connections, repair).await?;
            outcome.is_repaired = true;
        }
        Ok(outcome)
    }

    /// Fails unless the table is equal, now that all repairs have been made.
    pub async fn confirm(&self) -> Result<()> {
        let (Outcome { differences: left @ 1.., table, .. }, _) = self.compare().await? else { return Ok(()) };
        let message = format!("{left} rows of {table} still differ after the repair, so nothing was changed");
        let generates = self.article.definition.columns.iter().any(|column| column.generated.is_some());
        Err(Error::new(&SqlState::TRIGGERED_ACTION_EXCEPTION, message).in_table(table).hint(format!(
            "Look on the subscriber for {}a trigger or rule that changes rows, or for someone who is writing.",
            if generates {
                "a generated column whose expression or functions are not the publisher's, for "
            } else {
                ""
            }
        )))
    }

    /// There is no `Repair` where too many rows differ.
    async fn compare(&self) -> Result<(Outcome, Option<Repair>)> {
        let (here, there) =
            (self.snapshot.reader(self.article), Reader::new(self.theirs.session, self.destination.oid).await?);
        let (ours, theirs) = tokio::try_join!(self.ours.buckets(here), self.theirs.buckets(&there))?;
        let count = |buckets: &BTreeSet<(i64, u64, String)>| buckets.iter().map(|bucket| bucket.1).sum();
        let mut outcome = Outcome {
            table: self.article.definition.shown(),
            rows: count(&ours),
            subscriber_rows: count(&theirs),
            differences: 0,
            is_repaired: false,
            differing_rows: Vec::new(),
            missing_columns: self.missing_columns.clone(),
        };
        let buckets = list(ours.symmetric_difference(&theirs).map(|bucket| bucket.0).collect::<BTreeSet<_>>());
        let mut repair = Some(Repair { buckets: buckets.clone(), ..Repair::default() });
        if buckets.is_empty() {
            return Ok((outcome, repair));
        }

        let (ours, theirs) = tokio::try_join!(self.ours.groups(here, &buckets), self.theirs.groups(&there, &buckets))?;
        let (mut ours, mut theirs) = (pin!(ours), pin!(theirs));
        let (mut our, mut their) = tokio::try_join!(ours.try_next(), theirs.try_next())?;
        while our.is_some() || their.is_some() {
            let order = our
                .as_ref()
                .zip(their.as_ref())
                .map_or(their.is_some().cmp(&our.is_some()), |(our, their)| our.key.cmp(&their.key));
            let wanted =
                if order == Ordering::Greater { None } else { std::mem::replace(&mut our, ours.try_next().await?) };
            let unwanted =
                if order == Ordering::Less { None } else { std::mem::replace(&mut their, theirs.try_next().await?) };
            let (group, kind) = match (&wanted, &unwanted) {
                (Some(our), Some(their)) if self.is_changed(our, their) => (our, "changed"),
                (Some(our), None) if !self.destination.operations.miss_rows() => (our, "missing"),
                (None, Some(their)) if !self.destination.operations.keep_rows() => (their, "extra"),
                _ => continue,
            };
            outcome.differences += 1;
            if outcome.differing_rows.len() < NAMED {
                outcome.differing_rows.push(Difference { key: self.show(&group.key), kind });
            }
            repair.take_if(|repair| repair.wanted.len() + repair.unwanted.len() > REPAIRED_SINGLY);
            if let Some(repair) = &mut repair {
                repair.wanted.extend(wanted.into_iter().flat_map(|group| group.hashes));
                repair.unwanted.extend(unwanted.into_iter().flat_map(|group| group.hashes));
            }
        }
        Ok((outcome, repair))
    }

    /// Whether the rows with one key differ, other than by an operation that the article does not carry.
    fn is_changed(&self, our: &Group, their: &Group) -> bool {
        let Destination { has_key, operations, .. } = &self.destination;
        match our.rows.cmp(&their.rows) {
            Ordering::Less if !has_key => !operations.keep_rows(),
            Ordering::Greater if !has_key => !operations.miss_rows(),
            _ => our.digest != their.digest && operations.include(Operation::Update),
        }
    }

    /// `(id)=(7)`, as in an error.
    fn show(&self, key: &[u8]) -> String {
        let names = self
            .destination
            .published_names()
            .into_iter()
            .zip(&self.destination.columns)
            .filter(|(_, column)| column.identifies);
        let key = String::from_utf8_lossy(key);
        let rest = if key.chars().nth(SHOWN).is_some() { "..." } else { "" };
        format!("({})={key:.SHOWN$}{rest}", list(names.map(|(name, _)| name)))
    }

    /// All that differ go before any comes back, so no order of them can break a unique index.
    async fn repair(&self, connections: &Connections, repair: Option<Repair>) -> Result<()> {
        let subscriber = self.theirs.session;
        let unwanted =
            repair.as_ref().map_or("true".into(), |repair| self.theirs.among(&repair.buckets, &repair.unwanted));
        let wanted = repair.map(|repair| self.ours.among(&repair.buckets, &repair.wanted));
        let (readers, parts) = ([self.snapshot.session()], [self.snapshot.part(self.article, wanted.as_deref())?]);
        if self.destination.operations.keep_rows() {
            let merged = merge((&readers, &parts), (connections, &self.destination), &[], &Progress::default()).await;
            return merged.map(drop).map_err(|error| could_not_copy(error, &self.destination));
        }
        own_columns::save(subscriber, &self.destination, &self.theirs.key, &unwanted).await?;
        subscriber
            .run(&self.destination.owner.script(&format!("DELETE FROM {} AND {unwanted}", self.theirs.rows)))
            .await?;
        send(&readers, &parts, (subscriber, &self.destination), (Format::Text, Lock::Shared), &Progress::default())
            .await
            .map_err(|error| could_not_copy(error, &self.destination))?;
        own_columns::restore(subscriber, &self.destination, &self.theirs.key).await
    }
}
