//! Making the small tables of a whole database ahead of its snapshot.
//!
//! A transaction holds about ten locks for each table that it makes, and one for each that it only fills. The server's
//! lock table has room for some thousands. So these tables are committed a few at a time, empty, beside a position of
//! no epoch. An interrupted snapshot leaves them for the next to take over.

use std::collections::HashSet;

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Article, CopyRequests};
use pgcdc_delivery::{Position, overtaken};
use pgcdc_error::Result;
use serde_json::json;

use crate::connections::Connections;
use crate::position::StoredPosition;
use crate::schema::{Purpose, Replica};
use crate::staged::lock_for_copying;

/// So many tables are made in one transaction.
const STEP: usize = 200;

/// The tables in `$1` whose indexes are as well built row by row.
const SMALL: &str = "
    SELECT to_json(ARRAY(
        SELECT id::bigint FROM json_array_elements_text($1::json) id
        WHERE (SELECT sum(pg_relation_size(member))
               FROM (SELECT id::oid UNION SELECT relid FROM pg_partition_tree(id::oid)) tree(member)) < 1000000))";

const MISSING: &str =
    "SELECT to_json(ARRAY(SELECT name FROM json_array_elements_text($1::json) name WHERE to_regclass(name) IS NULL))";

/// Returns those that it has made. It leaves a transaction open, as it found one.
pub async fn make_tables(
    connections: &Connections,
    replica: &mut Replica,
    articles: &[Article],
) -> Result<HashSet<ArticleId>> {
    let Connections { subscriber, subscription, publisher, .. } = connections;
    let nowhere = Position::before_snapshot();
    if !subscription.is_whole
        || articles.len() <= STEP
        || StoredPosition::read(subscriber, subscription).await?.is_some_and(|it| it.position.epoch != nowhere.epoch)
    {
        return Ok(HashSet::new());
    }
    let (relations, names): (Vec<_>, Vec<_>) =
        articles.iter().map(|it| (it.definition.relation.0, it.definition.destination().to_string())).unzip();
    let small: HashSet<u32> = publisher.fetch(SMALL, &[&json!(relations).to_string()]).await?;
    let missing: HashSet<String> = subscriber.read(MISSING, &[&json!(names).to_string()]).await?;
    let mut wanted = super::wanted(articles);
    wanted.retain(|(_, _, it)| small.contains(&it.relation.0) && missing.contains(it.destination().as_str()));
    // A column may have the row type of a table that is made later.
    wanted.retain(|(_, _, table)| table.types.iter().all(|used| !names.contains(&used.qualified_name().to_string())));

    let requests = CopyRequests::new();
    for step in wanted.chunks(STEP) {
        let claim = async |replica: &mut Replica| replica.claim(connections, step, Purpose::Snapshot, &requests).await;
        let claims = replica.attempt(connections, &[], claim).await?;
        replica.finish(subscriber, &claims, &Default::default(), &requests).await?;
        StoredPosition::create(subscriber, subscription, &nowhere).await?;
        replica.store(connections, &step.iter().map(|&(id, ..)| id).collect::<Vec<_>>(), true).await?;
        let stored = StoredPosition::read(subscriber, subscription).await?;
        subscriber.commit().await?;

        subscriber.begin().await?;
        lock_for_copying(subscriber).await?;
        if !StoredPosition::lock(subscriber, subscription).await?.zip(stored).is_some_and(|(a, b)| a.is_same(&b)) {
            return Err(overtaken());
        }
    }
    Ok(wanted.into_iter().map(|(id, ..)| id).collect())
}
