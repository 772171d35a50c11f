//! Replication in other shapes than one publisher and its subscribers.

mod archive;
mod chain;
mod conflicts;
mod hub;
mod orphans;
mod random;
mod reverse;
mod status;
pub mod two_way;

use anyhow::Result;
use pg_cdc_tests::{Database, Server};

const ONCE: &[&str] = &["agent", "--once"];

/// An enabled database that publishes its schema `public` as `p`.
pub fn node<'s>(server: &'s Server, name: &str, schema: &str) -> Result<Database<'s>> {
    let db = server.create_database(name)?;
    db.run(schema).and_then(|()| db.enable())?;
    db.run("CALL cdc.create_publication('p', schemas => '{public}')").map(|()| db)
}

/// `options` are further arguments, each after a comma.
pub fn subscribe(publisher: &Database, name: &str, subscriber: &Database, options: &str) -> Result<()> {
    let (address, mode) = (subscriber.conninfo(), pg_cdc_tests::apply_mode());
    publisher
        .run(&format!("CALL cdc.create_subscription('{name}', 'p', $${address}$$, apply_mode => '{mode}'{options})"))
}

/// A table's columns with their types, as one line.
fn columns(db: &Database, table: &str) -> Result<String> {
    db.value(&format!(
        "SELECT string_agg(attname || ' ' || format_type(atttypid, atttypmod), ', ' ORDER BY attname) FROM pg_attribute
         WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
    ))
}
