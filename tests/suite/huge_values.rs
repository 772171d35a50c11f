//! Values of many megabytes, which take a way of their own.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::replica::Replica;
use crate::stage::{COPIED, DELIVERED, Pair, assert_omits, captured, server};

#[test]
#[tag(MainPath, "tuples differ between versions")]
fn they_arrive_whole_by_every_path() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(
        &server,
        "CREATE TABLE keyed (id int PRIMARY KEY, gone bytea, b bytea, t text, n int); ALTER TABLE keyed DROP gone;
         CREATE TABLE keyless (LIKE keyed); CREATE TABLE filtered (LIKE keyed INCLUDING ALL)",
        "CALL cdc.create_publication('p', tables => '{keyed, keyless}'); CALL cdc.enable_table('keyed');
         CALL cdc.add_article('p', 'filtered', columns => '{id, b, n}', where_clause => 'length(b) > 1 AND n > 0')",
    )?;
    replica.deliver("")?;
    for statement in [
        r"INSERT INTO % SELECT g, CASE g WHEN 20 THEN decode(repeat('00ff5c', 3000000), 'hex') END,
                               CASE g WHEN 20 THEN repeat(E'é\t', 3000000) END FROM generate_series(1, 40) g",
        "UPDATE % SET n = 1",
        r"UPDATE % SET b = b || '\x01', n = 2",
    ] {
        let sql = ["keyed", "keyless", "filtered"].map(|table| statement.replace('%', table)).join("; ");
        assert_omits(&replica.deliver(&sql)?, DELIVERED, COPIED);
    }
    let last = replica.publisher.value("SELECT md5(b) FROM keyed WHERE id = 20")?;
    let history = &format!(
        "SELECT length(b), length(t), md5(b) = '{last}' FROM cdc.get_all_changes_public_keyed() WHERE id = 20"
    );
    assert_eq!(captured(&replica.publisher, history)?, ["9000000|6000000|f", "9000000|6000000|f", "9000001|6000000|t"]);
    Ok(())
}

/// The decoder finds the transaction rolled back in the midst of printing the row, when it looks up a type.
#[test]
#[tag(NotRemote, "it is about the local decoder")]
fn one_that_is_rolled_back_leaves_the_decoder_as_it_was() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(
        &server,
        "CREATE TYPE mood AS ENUM ('ok'); CREATE TABLE t (id int PRIMARY KEY, b text, m mood);
         ALTER TABLE t ALTER b SET STORAGE EXTERNAL; INSERT INTO t VALUES (1, repeat('x', 9000000), 'ok')",
    )?;
    let db = &pair.publisher;
    db.run("INSERT INTO t VALUES (2)").and_then(|()| pair.deliver())?;
    db.run("BEGIN; DELETE FROM t WHERE id = 1; ROLLBACK; INSERT INTO t VALUES (3)")?;
    assert_eq!(captured(db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["2", "3"]);
    assert_eq!(db.value("SELECT failures FROM cdc.capture_status")?, "0");
    pair.deliver()
}

#[test]
#[tag(Slow, "it writes gigabytes")]
#[tag(NotRemote, "a walsender cannot print it")]
#[tag(NotCondaForge, "once is enough")]
fn one_that_would_print_as_more_than_a_gigabyte_passes() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, "CREATE TABLE t (id int PRIMARY KEY, b bytea COMPRESSION lz4)")?;
    pair.deliver()?;
    pair.publisher
        .run(r"INSERT INTO t VALUES (1, repeat('0123456789', 55000000)::bytea); UPDATE t SET b = b || '\x00'")?;
    assert_omits(&Agent::once(&pair.publisher)?, DELIVERED, COPIED);
    assert_eq!(pair.subscriber.value("SELECT md5(b) FROM t")?, pair.publisher.value("SELECT md5(b) FROM t")?);
    let history = "SELECT length(b) FROM cdc.get_all_changes_public_t(row_filter => 'all update old')";
    assert_eq!(captured(&pair.publisher, history)?, ["550000000", "550000000", "550000001"]);
    Ok(())
}
