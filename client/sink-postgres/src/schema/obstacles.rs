//! Dropping what is in the way of the stream, on a subscriber that has the whole database.
//!
//! Its views, triggers and the like are those of an earlier moment, so the publisher may have dropped them to make the
//! very change that we are following. The next time that the two catalogs are compared brings back those that it has.

use pg_cdc_protocol::documents::{Definition, UserType};
use pgcdc_connection::Session;
use pgcdc_delivery::Articles;
use pgcdc_error::Result;
use serde_json::json;
use tracing::info;

/// All that is built on an article's table or its types, and whatever else has its name or a partition's.
pub async fn drop_around(subscriber: &Session, articles: &Articles, table: &Definition) -> Result<()> {
    let partitions = table.partitions.values().map(|partition| (&*partition.schema, &*partition.name));
    let names: Vec<_> = partitions.chain([(&*table.schema, &*table.name)]).collect();
    let types: Vec<_> = table.types.iter().map(|used| (&*used.schema, &*used.name)).collect();
    drop_named(subscriber, articles, &names, &types).await
}

/// Whatever has a type's name, unless a table that is there has a column of it.
pub async fn drop_type(subscriber: &Session, articles: &Articles, new: &UserType) -> Result<()> {
    let sql = "SELECT to_json(NOT EXISTS (
                   SELECT FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
                   WHERE atttypid IN (t.oid, typarray) AND relkind = 'r' AND relpersistence = 'p'
                   UNION ALL SELECT FROM pg_class WHERE oid = typrelid AND relkind IN ('r', 'p')))
               FROM pg_type t WHERE oid = to_regtype($1)::oid";
    match subscriber.read(sql, &[new.qualified_name().as_str()]).await? {
        Some(true) => drop_named(subscriber, articles, &[(&new.schema, &new.name)], &[]).await,
        _ => Ok(()),
    }
}

/// Those that are `kept` lose only what is built on them.
async fn drop_named(
    subscriber: &Session,
    articles: &Articles,
    names: &[(&str, &str)],
    kept: &[(&str, &str)],
) -> Result<()> {
    let names: Vec<_> =
        names.iter().map(|it| (it.0, it.1, false)).chain(kept.iter().map(|it| (it.0, it.1, true))).collect();
    let fed = json!(articles.live().map(|(_, table)| table.destination().to_string()).collect::<Vec<_>>());
    let obstacles: Vec<(String, String)> =
        subscriber.read(include_str!("obstacles.sql"), &[&json!(names).to_string(), &fed.to_string()]).await?;
    for (kind, name) in obstacles {
        info!("dropping {kind} {name} until the cutover, since it is in the way of a schema change");
        subscriber.run(&format!("DROP {kind} IF EXISTS {name} CASCADE")).await?;
    }
    Ok(())
}
