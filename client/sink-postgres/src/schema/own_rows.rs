//! Rows that the subscriber wrote itself outlive the emptying of their table.
//!
//! A table is emptied for a new copy, by a TRUNCATE, and in part when the publisher loses a partition. Nothing marks a
//! row as ours, so the agent keeps count of those that it has put into each table. If the table holds another number
//! when it is to be emptied, its rows are *saved* in a temporary table. Just before the commit, those that have not
//! come back are *set aside* in a table in schema `pgcdc`, and the user is told.
//!
//! A count cannot see that one row was put in the place of another. So a new copy that nobody asked for saves the rows
//! whatever the count says, unless the publisher is known to have removed some, which would be set aside in vain.
//!
//! A table that came with `snapshot => false` or from release 0.1.0 is counted when the agent first meets it. Such a
//! count is *assumed*: it shows what the subscriber writes from then on, but may include what it wrote before.

use foldhash::HashMap;
use pg_cdc_protocol::documents::{Definition, Event, Note};
use pg_cdc_protocol::name::{Quoted, list, numbered};
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{ArticleId, ColumnNumber};
use pgcdc_connection::Session;
use pgcdc_delivery::{Articles, Source};
use pgcdc_error::{Error, Result};
use pgcdc_sandbox::Reader;
use serde_json::json;
use tracing::warn;

use crate::connections::Connections;
use crate::destination::{Found, FoundColumn, missing_table, printed};

/// What keeps new table `$1` from default privileges, and from `pg_read_all_data` if the table with OID `$2` is.
const RESTRICTIONS: &str = "
    SELECT to_json(concat_ws('; ',
        (SELECT format('REVOKE ALL ON %s FROM %s', $1,
                       string_agg(coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), ', '))
         FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass::oid AND grantee <> relowner HAVING count(*) > 0),
        (SELECT format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', $1) FROM pg_class
         WHERE oid = $2::oid AND relrowsecurity)))";

#[derive(Clone, Default)]
pub struct OwnRows {
    counts: HashMap<ArticleId, Count>,
    /// By the open transaction.
    saved: Vec<Saved>,
}

#[derive(Clone, Default)]
struct Count {
    /// `None` until the table has been filled or counted.
    rows: Option<i64>,
    is_assumed: bool,
    /// Those two as the subscriber has them.
    stored: (Option<i64>, bool),
    /// The publisher may have removed rows that the table had when the open transaction began.
    has_removals: bool,
    /// In the open transaction, the publisher is known to have had every row of a node's table.
    is_vouched_for: bool,
}

#[derive(Clone)]
struct Saved {
    article: ArticleId,
    table: Quoted,
    /// The OID of the table that the rows were in.
    source: u32,
    /// Each with its number on the publisher, or `None` if only the subscriber has it.
    columns: Vec<(String, Option<ColumnNumber>)>,
    /// How many more rows there were than we had put there, if that is known.
    surplus: Option<i64>,
    cause: Cause,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cause {
    /// A person has asked for the rows to be replaced.
    Reinitialized,
    Copied,
    /// By a TRUNCATE, or with a partition.
    Removed,
}

impl OwnRows {
    pub fn new(counts: Vec<(ArticleId, Option<i64>, bool)>) -> Self {
        let counts = counts.into_iter().map(|(id, rows, is_assumed)| {
            (id, Count { rows, is_assumed, stored: (rows, is_assumed), ..Count::default() })
        });
        Self { counts: counts.collect(), saved: Vec::new() }
    }

    /// For every command that is applied.
    pub fn count(&mut self, id: ArticleId, command: &Command) {
        let change = match command {
            Command::Insert(_) => 1,
            Command::Update(None, _) => return,
            Command::Update(Some(_), _) => 0,
            Command::Delete(_) => -1,
        };
        let count = self.counts.entry(id).or_default();
        (count.rows, count.has_removals) =
            (count.rows.map(|rows| rows + change), count.has_removals || command.removes_key());
    }

    /// Adds what another's open transaction has done.
    pub fn add_changes(&mut self, other: &Self) {
        for (&id, Count { rows, stored: (stored, _), has_removals, .. }) in &other.counts {
            let (count, change) = (self.counts.entry(id).or_default(), rows.zip(*stored).map(|(now, was)| now - was));
            count.rows = count.rows.zip(change).map(|(rows, change)| rows + change);
            count.has_removals |= has_removals;
        }
    }

    pub fn vouch_for(&mut self, id: ArticleId) {
        self.counts.entry(id).or_default().is_vouched_for = true;
    }

    pub(super) fn is_vouched_for(&self, id: ArticleId) -> bool {
        self.counts.get(&id).is_some_and(|count| count.is_vouched_for)
    }

    /// A node has other writers, so a count would say nothing.
    pub fn forget_counts(&mut self) {
        self.counts.values_mut().for_each(|count| *count = Count { stored: count.stored, ..Count::default() });
    }

    pub fn expect_removals(&mut self, id: ArticleId) {
        self.counts.entry(id).or_default().has_removals = true;
    }

    pub fn has_removals(&self, id: ArticleId) -> bool {
        self.counts.get(&id).is_some_and(|count| count.has_removals)
    }

    /// The table now holds just so many rows, all of them the publisher's.
    pub fn set_count(&mut self, id: ArticleId, rows: Option<u64>) {
        let count = self.counts.entry(id).or_default();
        (count.rows, count.is_assumed) = (rows.and_then(|rows| rows.try_into().ok()), false);
    }

    /// A partition has brought so many more.
    pub fn add_count(&mut self, id: ArticleId, added: u64) {
        let count = self.counts.entry(id).or_default();
        count.rows = count.rows.map(|rows| rows.saturating_add_unsigned(added));
    }

    /// False where a locked table holds just as many rows as we have put there.
    pub(super) async fn may_have_any(
        &self,
        subscriber: &Session,
        (id, found): (ArticleId, &Found),
        table: &Definition,
    ) -> Result<bool> {
        let (rows, _) = count_rows(subscriber, found, table, "true").await?;
        let ours = self.counts.get(&id).and_then(|count| count.rows);
        let is_in_doubt = ours != Some(rows) && !self.is_vouched_for(id) || table.operations.keep_rows();
        Ok(rows > 0 && is_in_doubt || self.saved.iter().any(|saved| saved.article == id))
    }

    /// For an article that takes over the table of a `former` one, which has not been kept up to date.
    pub(super) fn inherit(&mut self, id: ArticleId, former: ArticleId) {
        let former = self.counts.entry(former).or_default();
        let (rows, is_assumed) = (former.rows.take(), former.is_assumed);
        let count = self.counts.entry(id).or_default();
        (count.rows, count.is_assumed, count.has_removals) = (rows, is_assumed, true);
    }

    /// Sends its requests at the first poll, so that they can go out together with the commit.
    pub async fn store_counts(&mut self, connections: &Connections) -> Result<()> {
        let mut changed = Vec::new();
        for (id, count) in &mut self.counts {
            count.has_removals = false;
            let now = (count.rows, count.is_assumed);
            if std::mem::replace(&mut count.stored, now) != now {
                changed.push(json!({ "article": id, "row_count": count.rows, "is_assumed": count.is_assumed }));
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        let sql = "INSERT INTO pgcdc.row_counts
                   SELECT $1::uuid, article, row_count, is_assumed
                   FROM json_populate_recordset(NULL::pgcdc.row_counts, $2::json)
                   ON CONFLICT (subscription, article)
                   DO UPDATE SET row_count = excluded.row_count, is_assumed = excluded.is_assumed";
        let (subscriber, changed) = (&connections.subscriber, json!(changed).to_string());
        let arguments = [connections.subscription.id.as_str(), &changed];
        tokio::try_join!(biased; subscriber.run("SET LOCAL ROLE NONE"), subscriber.read_often::<()>(sql, &arguments))
            .map(drop)
    }

    /// For a locked table of ours that is about to be emptied and copied, and taken from `old` to `new`.
    pub(super) async fn before_copy(
        &mut self,
        subscriber: &Session,
        (id, found): (ArticleId, &Found),
        (old, new): (&Definition, &Definition),
        cause: Cause,
    ) -> Result<()> {
        let Count { rows: ours, is_assumed, has_removals, .. } = self.counts.entry(id).or_default().clone();
        let (rows, _) = count_rows(subscriber, found, new, "true").await?;
        // What an archive has kept is in its count, and will not come back.
        let was_archive = old.operations.keep_rows();
        let surplus = ours.map(|ours| rows - ours).filter(|&surplus| (surplus != 0 || !is_assumed) && !was_archive);
        let keeps_key = |&number: &ColumnNumber| {
            old.column(number).zip(new.column(number)).is_some_and(|(old, new)| !new.is_retyped_from(old))
        };
        let should_all_return =
            !has_removals && !new.is_filtered && !new.key.is_empty() && new.key.iter().all(keeps_key);
        let has_own_columns = columns_of(found, old).any(|(_, number)| number.is_none());
        let is_in_doubt = match cause {
            Cause::Copied => surplus != Some(0) || should_all_return || has_own_columns,
            Cause::Reinitialized | Cause::Removed => surplus.is_some_and(|surplus| surplus != 0),
        };
        if is_in_doubt || was_archive {
            self.save(subscriber, (id, found), (old, new), "true", (surplus, cause)).await?;
        }
        Ok(())
    }

    /// A user's type is saved as text, so that the publisher's changes to it go on being followed.
    async fn save(
        &mut self,
        subscriber: &Session,
        (article, found): (ArticleId, &Found),
        (definition, renamed): (&Definition, &Definition),
        condition: &str,
        (surplus, cause): (Option<i64>, Cause),
    ) -> Result<()> {
        let table = Quoted::qualified("pg_temp", &format!("pgcdc_saved_{}", self.saved.len()));
        let (declarations, values): (Vec<_>, Vec<_>) = columns_of(found, definition)
            .map(|(FoundColumn { name, type_name, .. }, _)| match Quoted::new(name) {
                name if type_name.contains('.') || type_name.starts_with("reg") => {
                    (format!("{name} text"), printed(name))
                }
                name => (format!("{name} {type_name}"), name.to_string()),
            })
            .unzip();
        create_temporary(subscriber, &table, &list(declarations)).await?;
        let insert =
            format!("INSERT INTO {table} SELECT {} FROM {} AND ({condition})", list(values), found.share(renamed));
        subscriber.run(&as_owner(found, &[&table], &insert)).await?;
        let columns = columns_of(found, definition).map(|(column, number)| (column.name.clone(), number)).collect();
        self.saved.push(Saved { article, table, source: found.oid, columns, surplus, cause });
        Ok(())
    }

    pub fn uncounted<'t>(&self, tables: &'t Articles) -> impl Iterator<Item = (ArticleId, &'t Definition)> {
        tables.live().filter(|(id, _)| self.counts.get(id).is_none_or(|count| count.rows.is_none()))
    }

    /// Counts those tables.
    pub async fn assume_counts(&mut self, connections: &Connections, tables: &Articles) -> Result<()> {
        let subscriber = &connections.subscriber;
        subscriber.run("SET LOCAL enable_seqscan = on").await?;
        for (id, table) in self.uncounted(tables).collect::<Vec<_>>() {
            let Some(found) = Found::read(subscriber, &table.destination()).await? else { continue };
            let counted = count_rows(subscriber, &found, table, "true").await;
            let (rows, _) = counted.map_err(|error| error.context("subscriber").in_table(table.shown()))?;
            let count = self.counts.entry(id).or_default();
            (count.rows, count.is_assumed) = (Some(rows), rows > 0);
        }
        self.store_counts(connections).await
    }

    /// For a table that is about to be truncated, or to lose the rows that meet a `condition`.
    pub async fn before_removal(
        &mut self,
        subscriber: &Session,
        tables: &Articles,
        id: ArticleId,
        condition: Option<&str>,
    ) -> Result<()> {
        self.expect_removals(id);
        let Some(table) = tables.definition(id) else { return Ok(()) };
        let name = table.destination();
        let mut ours = self.counts.entry(id).or_default().rows;
        if let Some(ours) = &mut ours {
            subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
            let found = Found::read(subscriber, &name).await?.ok_or_else(|| missing_table(table.shown()))?;
            // Other publishers' agents would wait for that, and it for them.
            if table.origin.is_none() {
                subscriber.run(&format!("LOCK {} IN EXCLUSIVE MODE", found.rows(&name))).await?;
            }
            let condition = condition.unwrap_or("true");
            let (rows, removed) = count_rows(subscriber, &found, table, condition).await?;
            if rows != *ours && removed > 0 {
                let reason = (Some(rows - *ours), Cause::Removed);
                self.save(subscriber, (id, &found), (table, table), condition, reason).await?;
            }
            *ours -= removed;
            subscriber.run("SET LOCAL enable_seqscan = off").await?;
        }
        match condition {
            None => self.set_count(id, Some(0)),
            Some(_) => self.counts.entry(id).or_default().rows = ours,
        }
        Ok(())
    }

    /// The distributor hears of it before the commit: told twice is better than not at all.
    pub async fn set_aside(&mut self, connections: &Connections, tables: &Articles) -> Result<()> {
        let subscriber = &connections.subscriber;
        for saved in std::mem::take(&mut self.saved) {
            // A removal can commit between our last look at the stream and the copy's snapshot.
            let has_removals = self.has_removals(saved.article);
            if has_removals && saved.surplus == Some(0) && saved.columns.iter().all(|(_, number)| number.is_some()) {
                continue;
            }
            subscriber.run("SET LOCAL ROLE NONE; SET LOCAL enable_seqscan = on").await?;
            let table = tables.get(saved.article).map(|copy| &copy.definition).cloned().unwrap_or_default();
            let Some(lost) = saved.lost_rows(subscriber, &table).await? else { continue };
            let aside = free_name(subscriber, &table.name).await?;
            subscriber.run(&format!("CREATE TABLE {aside} AS SELECT * FROM {} WHERE {lost}", saved.table)).await?;
            let restrictions: String =
                subscriber.read(RESTRICTIONS, &[aside.as_str(), &saved.source.to_string()]).await?;
            subscriber.run(&restrictions).await?;
            let rows: u64 = subscriber.read(&format!("SELECT to_json(count(*)) FROM {aside}"), &[]).await?;

            let (event, cause) = match saved.cause {
                Cause::Reinitialized => (Event::Copy, "it was reinitialized"),
                Cause::Copied => (Event::SetAside, "it had to be copied again"),
                Cause::Removed => (Event::SetAside, "the publisher truncated it, or lost a partition"),
            };
            let message = format!(
                "set {rows} rows of {} aside in {aside} on the subscriber: \
                 {cause}, and they may be the subscriber's own",
                table.shown()
            );
            warn!("{message}");
            let note = Note { table: Some(table.shown()), ..Note::new(event, message, None) };
            connections.publisher.note(&[note]).await?;
        }
        Ok(())
    }
}

impl Saved {
    /// A condition for the saved rows that `table` no longer has, unless it has them all.
    ///
    /// A row has come back if its key has, with the same values in the subscriber's own columns. But the publisher may
    /// have used the key of one of the subscriber's rows. So unless that finds just the surplus, we compare whole rows.
    async fn lost_rows(&self, subscriber: &Session, table: &Definition) -> Result<Option<String>> {
        let Some(found) = Found::read(subscriber, &table.destination()).await? else { return Ok(Some("true".into())) };
        let kept: Vec<_> = (self.columns.iter())
            .filter(|(_, number)| number.is_some() || self.cause == Cause::Copied)
            .filter_map(|(was, number)| {
                let now = if let Some(number) = number { &table.column(*number)?.name } else { was };
                found.column(now).map(|_| (Quoted::new(was), Quoted::new(now), *number))
            })
            .collect();
        if kept.is_empty() {
            return Ok(Some("true".into()));
        }
        let has_key = !table.key.is_empty() && table.key.iter().all(|key| kept.iter().any(|kept| kept.2 == Some(*key)));

        let lost = Quoted::qualified("pg_temp", "pgcdc_lost");
        subscriber.run(&format!("DROP TABLE IF EXISTS {lost}")).await?;
        create_temporary(subscriber, &lost, r#"identity text COLLATE "C", row_count bigint"#).await?;
        let compare = async |is_by_key: bool| {
            let columns =
                kept.iter().filter(|kept| !is_by_key || kept.2.is_none_or(|number| table.key.contains(&number)));
            let identity = |names: String| format!(r#"ROW({names})::text COLLATE "C""#);
            let before = identity(list(columns.clone().map(|column| &column.0)));
            let after = identity(list(columns.map(|column| &column.1)));
            let insert = format!(
                "INSERT INTO {lost} SELECT identity, sum(weight)
                 FROM (SELECT {before}, 1 FROM {} UNION ALL SELECT {after}, -1 FROM {}) every(identity, weight)
                 GROUP BY identity HAVING sum(weight) > 0",
                self.table,
                found.share(table)
            );
            subscriber.run(&format!("TRUNCATE {lost}; {}", as_owner(&found, &[&lost, &self.table], &insert))).await?;
            let sql = format!("SELECT to_json(coalesce(sum(row_count), 0)::bigint) FROM {lost}");
            Ok::<_, Error>((subscriber.read::<i64>(&sql, &[]).await?, before))
        };
        let (mut rows, mut identity) = compare(has_key).await?;
        if has_key && self.surplus.is_some_and(|surplus| surplus > 0 && surplus != rows) {
            (rows, identity) = compare(false).await?;
        }
        Ok((rows > 0).then(|| format!("{identity} IN (SELECT identity FROM {lost})")))
    }
}

/// The columns that hold values of their own, each with its number on the publisher.
fn columns_of<'f>(
    found: &'f Found,
    definition: &Definition,
) -> impl Iterator<Item = (&'f FoundColumn, Option<ColumnNumber>)> {
    found.columns.iter().filter(|column| !column.is_generated).map(|column| {
        let published = definition.columns.iter().find(|published| published.name == column.name);
        (column, published.map(|published| published.number))
    })
}

/// How many rows the table has, and how many of them meet `condition`.
async fn count_rows(subscriber: &Session, found: &Found, table: &Definition, condition: &str) -> Result<(i64, i64)> {
    let rows = found.share(table);
    let sql = format!("SELECT json_build_array(count(*), count(*) FILTER (WHERE {condition})) FROM {rows}");
    subscriber.read(&Reader::new(subscriber, found.oid).await?.query(&sql, &["json"])?, &[]).await
}

/// SQL that has a table's owner run a statement which uses temporary tables of ours. Other owners' code may not.
fn as_owner(found: &Found, temporary: &[&Quoted], statement: &str) -> String {
    format!("GRANT SELECT, INSERT ON {} TO {}; {}", list(temporary), found.owner.name(), found.owner.script(statement))
}

async fn create_temporary(subscriber: &Session, name: &Quoted, columns: &str) -> Result<()> {
    let sql = format!("CREATE TABLE {name} ({columns}) ON COMMIT DROP");
    subscriber.run(&sql).await.map_err(|error| {
        error
            .context("could not save the subscriber's rows")
            .hint("The agent's role needs TEMPORARY on that database, and room there for a copy of the table.")
    })
}

async fn free_name(subscriber: &Session, table: &str) -> Result<Quoted> {
    let mut number = 1;
    loop {
        let name = Quoted::qualified("pgcdc", &numbered(&format!("{table}_aside"), number));
        if subscriber.read("SELECT to_json(to_regclass($1) IS NULL)", &[name.as_str()]).await? {
            return Ok(name);
        }
        number += 1;
    }
}
