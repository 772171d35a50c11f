//! Two articles whose tables on the subscriber share rows, because one is a partition of the other.
//!
//! A TRUNCATE, a new copy or a repair of either would change the other's rows, so no rows go to such a table.
//! Inheritance shares no rows, since every statement says ONLY. `links` deals with the columns that it shares.

use futures_util::future::try_join_all;
use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::Definition;
use pgcdc_connection::Session;
use pgcdc_delivery::Articles;
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;
use tracing::warn;

use crate::destination::{Found, owner_of};

/// The tables that table `$1` is a partition of, at any depth, and its own partitions.
const RELATIVES: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('schema', nspname, 'name', relname, 'is_above', is_above)
        FROM (SELECT relid, true FROM pg_partition_ancestors(to_regclass($1))
              UNION ALL SELECT relid, false FROM pg_partition_tree(to_regclass($1))) tree(id, is_above)
        JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace WHERE id <> to_regclass($1)))";

#[derive(Deserialize)]
struct Relative {
    schema: String,
    name: String,
    is_above: bool,
}

/// Fails if one of `tables` shares rows with another of them, or with another table of `articles`.
pub async fn refuse_overlap(
    subscriber: &Session,
    articles: &Articles,
    tables: &[(ArticleId, &Definition)],
) -> Result<()> {
    // What `tables` says of an article is newer than our record.
    let others = articles.live().filter(|(id, _)| tables.iter().all(|(given, _)| given != id));
    let fed: Vec<_> = others.chain(tables.iter().copied()).map(|(_, definition)| definition).collect();
    let relatives = try_join_all(tables.iter().map(|(_, table)| relatives_of(subscriber, table))).await?;
    for (&(_, table), relatives) in tables.iter().zip(relatives) {
        if let Some((relative, other)) = find_among(&relatives, fed.iter().copied()) {
            let (inner, outer) = if relative.is_above { (table, other) } else { (other, table) };
            let message = format!(
                "on the subscriber, {} is a partition of {}, and each is fed by an article of its own",
                inner.shown(),
                outer.shown()
            );
            let hint = format!(
                "There, run {}. If that table has yet to be copied, empty it too. \
                 Once delivery goes on, pgcdc validate --repair mends any rows that the two have mixed up.",
                detachment(subscriber, inner).await?
            );
            return Err(Error::new(&SqlState::DUPLICATE_OBJECT, message).hint(hint).in_table(table.shown()));
        }
    }
    Ok(())
}

/// For a table that joins the publication. A partition that is detached in a published schema does, just after its
/// rows were deleted from its former parent. So if it is an empty partition of an article here, we detach it too.
pub async fn follow_detach(subscriber: &Session, articles: &Articles, new: &Definition) -> Result<()> {
    let mut relatives = relatives_of(subscriber, new).await?;
    relatives.retain(|relative| relative.is_above);
    let Some((_, outer)) = find_among(&relatives, articles.live().map(|(_, definition)| definition)) else {
        return Ok(());
    };
    let Some(found) = Found::read(subscriber, &new.destination()).await? else { return Ok(()) };
    subscriber.run(&format!("LOCK {} IN EXCLUSIVE MODE", found.rows(&new.destination()))).await?;
    if !found.has_rows(subscriber, &new.destination()).await? {
        subscriber.run(&owner_of(subscriber, outer).await?.script(&detachment(subscriber, new).await?)).await?;
        warn!("{} is no longer a partition of {}, since it is now an article of its own", new.shown(), outer.shown());
    }
    Ok(())
}

/// The tables that come as articles of their own while the table that they were partitions of is copied again. What the
/// subscriber has under such a name goes with that table's old rows.
pub async fn detached_meanwhile(
    subscriber: &Session,
    articles: &Articles,
    tables: &[(ArticleId, &Definition)],
) -> Result<Vec<ArticleId>> {
    let (mut gone, mut detached) = (Vec::<u32>::new(), Vec::new());
    for (old, new) in tables.iter().filter_map(|&(id, new)| Some((articles.definition(id)?, new))) {
        gone.extend(old.partitions.keys().filter(|id| old.is_of_same_table(new) && !new.partitions.contains_key(id)));
    }
    for &(id, table) in tables.iter().filter(|(_, table)| gone.contains(&table.relation.0)) {
        if relatives_of(subscriber, table).await?.iter().any(|relative| relative.is_above) {
            detached.push(id);
        }
    }
    Ok(detached)
}

async fn relatives_of(subscriber: &Session, table: &Definition) -> Result<Vec<Relative>> {
    subscriber.read_often(RELATIVES, &[table.destination().as_str()]).await
}

fn find_among<'r, 'd>(
    relatives: &'r [Relative],
    mut tables: impl Iterator<Item = &'d Definition>,
) -> Option<(&'r Relative, &'d Definition)> {
    tables.find_map(|table| {
        let is_it = |relative: &&Relative| (&relative.schema, &relative.name) == (&table.schema, &table.name);
        Some((relatives.iter().find(is_it)?, table))
    })
}

/// The statement that takes a partition from its parent.
async fn detachment(subscriber: &Session, partition: &Definition) -> Result<String> {
    let sql = "SELECT to_json(format('ALTER TABLE %s DETACH PARTITION %s', inhparent::regclass, inhrelid::regclass))
               FROM pg_inherits WHERE inhrelid = $1::regclass";
    subscriber.read(sql, &[partition.destination().as_str()]).await
}
