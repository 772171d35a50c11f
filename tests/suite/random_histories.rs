//! Seeded random histories, with the publisher's own tables as the oracle.

use anyhow::Result;
use fastrand::Rng;

use crate::stage::{BIG, Pair, for_seeds, publisher, server};

const SCHEMA: &str = "CREATE TABLE keyed (id int PRIMARY KEY, n int, body text); CREATE TABLE keyless (LIKE keyed);";

/// Few keys and few values, so that changes meet and rows repeat.
fn statement(random: &mut Rng) -> String {
    let table = ["keyed", "keyless"][random.usize(..2)];
    let (id, other) = (random.u8(..8), random.u8(..8));
    let n = ["NULL", "0", "1"][random.usize(..3)];
    let body = ["NULL", "''", "'a'", "left(big(), 6000)"][random.usize(..4)];
    let one_row = format!("ctid = (SELECT min(ctid) FROM {table} WHERE id = {id})");
    match random.u8(..40) {
        0..10 => format!("INSERT INTO {table} VALUES ({id}, {n}, {body}) ON CONFLICT DO NOTHING"),
        10..12 => format!("INSERT INTO {table} SELECT g, {n} FROM generate_series({id}, 50) g ON CONFLICT DO NOTHING"),
        12..18 => format!("UPDATE {table} SET n = {n} WHERE id <= {id}"),
        18..23 => format!("UPDATE {table} SET body = {body} WHERE {one_row}"),
        23..29 => format!(
            "UPDATE {table} SET id = {other} WHERE {one_row} AND NOT EXISTS (SELECT FROM keyed WHERE id = {other})"
        ),
        29..34 => format!("DELETE FROM {table} WHERE {one_row}"),
        34..36 => format!("DELETE FROM {table} WHERE id > {id}"),
        36..39 => format!("SAVEPOINT s; {}; ROLLBACK TO s", statement(random)),
        _ => format!("TRUNCATE {table}"),
    }
}

/// Applies a window's net changes to `mirror`, as a consumer would.
fn merge(from: &str, to: &str) -> String {
    format!(
        r#"CREATE TEMP TABLE net ON COMMIT DROP AS
               SELECT *, "__$operation" AS op FROM cdc.get_net_changes_public_keyed(cdc.increment_lsn('{from}'), '{to}', markers => true);
           DELETE FROM mirror WHERE EXISTS (SELECT FROM net WHERE op = 6) OR id IN (SELECT id FROM net WHERE op = 1);
           UPDATE mirror SET n = net.n, body = net.body FROM net WHERE op = 4 AND net.id = mirror.id;
           INSERT INTO mirror SELECT id, n, body FROM net WHERE op = 2"#
    )
}

/// Rebuilds a table from all its changes: what came since the last marker, less what went.
fn replayed(table: &str) -> String {
    format!(
        r#"(WITH changes AS (SELECT * FROM cdc.get_all_changes_public_{table}(row_filter => 'all update old', markers => true) WITH ORDINALITY),
                 live AS (SELECT * FROM changes WHERE ordinality > ALL (SELECT ordinality FROM changes WHERE "__$operation" = 6))
            SELECT id, n, body FROM live WHERE "__$operation" IN (2, 4)
            EXCEPT ALL SELECT id, n, body FROM live WHERE "__$operation" IN (1, 3))"#
    )
}

fn check(seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let server = server()?;
    let is_captured = seed % 3 != 2;
    let pair = Pair::between(
        publisher(&server, &format!("{BIG} {SCHEMA}"))?,
        server.create_database("subscriber")?,
        is_captured,
    )?;
    let db = &pair.publisher;
    let (mut writer, distributor) = (db.session()?, db.distributor());
    distributor.run("CREATE TABLE mirror (LIKE keyed, PRIMARY KEY (id))")?;
    let mut from = writer.value("SELECT cdc.wait_for_capture()")?;

    let mut has_had_rows = false;
    for _ in 0..10 {
        for _ in 0..random.usize(1..20) {
            let statements: Vec<_> = (0..random.usize(1..8)).map(|_| statement(&mut random)).collect();
            let end = if random.u8(..8) == 0 { "ROLLBACK" } else { "COMMIT" };
            writer.run(&format!("BEGIN; {}; {end}", statements.join("; ")))?;
        }
        has_had_rows |= writer.value("SELECT EXISTS (TABLE keyed) AND EXISTS (TABLE keyless)")? == "t";
        if random.bool() {
            pair.deliver()?;
        }
        if is_captured {
            let to = writer.value("SELECT cdc.wait_for_capture()")?;
            distributor.run(&merge(&from, &to))?;
            assert_eq!(distributor.digest("mirror")?, db.digest("keyed")?, "net changes, with seed {seed}");
            for table in ["keyed", "keyless"] {
                assert_eq!(db.digest(&replayed(table))?, db.digest(table)?, "all changes of {table}, with seed {seed}");
            }
            from = to;
        }
    }
    assert!(has_had_rows, "only empty tables were compared");
    pair.deliver()
}

#[test]
fn subscriber_net_changes_and_all_changes_each_give_the_live_table() -> Result<()> {
    for_seeds(6, 40, check)
}
