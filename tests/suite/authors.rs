//! Who made each transaction.

use anyhow::Result;
use pg_cdc_tests::{Program, Role, Server};

use crate::stage::{T, captured, publisher, server};

tag_module!(NotOrdered, "they have no subscriber");

const WHO: &str = "SELECT coalesce(new_row, old_row)->>'id', changed_by, application_name FROM cdc.audit()";

#[test]
#[tag(NotRemote, "its server logs no authors")]
#[tag(MainPath, "it rests on the server's own workings")]
fn every_way_of_writing_names_the_session() -> Result<()> {
    let server = Server::builder().set("max_prepared_transactions", "2").start()?;
    let db = publisher(
        &server,
        &format!(
            "{T} CREATE TABLE parts (id int) PARTITION BY LIST (id); CREATE TABLE part PARTITION OF parts DEFAULT;
             CREATE TABLE other (id int PRIMARY KEY); CREATE TABLE child (id int REFERENCES other ON DELETE CASCADE);
             INSERT INTO other VALUES (6); INSERT INTO child VALUES (6);
             CREATE ROLE \"a\tb\"; CREATE ROLE worn; GRANT worn TO \"a\tb\"; GRANT ALL ON t, parts, other TO worn"
        ),
    )?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('part'); CALL cdc.enable_table('child')")?;
    let mut session = db.session()?;
    session.run("SET SESSION AUTHORIZATION \"a\tb\"; SET ROLE worn; SET application_name = shop")?;
    for transaction in [
        "INSERT INTO t VALUES (1)",
        "BEGIN; INSERT INTO t VALUES (2); SAVEPOINT s; INSERT INTO t VALUES (9); ROLLBACK TO s; COMMIT",
        "BEGIN; SAVEPOINT s; INSERT INTO t VALUES (3); RELEASE s; COMMIT",
        "INSERT INTO parts VALUES (4)",
        "INSERT INTO t VALUES (5); SELECT pg_logical_emit_message(true, 'pg_cdc', E'pg_cdc@\\tforged\\tpostgres')",
        "DELETE FROM other",
        "BEGIN; INSERT INTO t VALUES (9); PREPARE TRANSACTION 'no'",
        "BEGIN; INSERT INTO t VALUES (7); PREPARE TRANSACTION 'yes'",
    ] {
        session.run(transaction)?;
    }
    db.run("SELECT cdc.wait_for_capture(); CHECKPOINT")?;
    server.crash()?;
    server.start()?;
    let mut session = db.session()?;
    for transaction in ["SET application_name = ''", "ROLLBACK PREPARED 'no'", "COMMIT PREPARED 'yes'"] {
        session.run(transaction)?;
    }
    session.run("COPY t (id) FROM PROGRAM 'echo 8'")?;
    session.run("SET track_counts = off; INSERT INTO t VALUES (9)")?;
    session.run("RESET track_counts")?;
    session.run("TRUNCATE t")?;
    let theirs = (1..=7).map(|id| format!("{id}|a\tb|shop"));
    let ours = ["8", "9", "NULL"].map(|id| format!("{id}|postgres|NULL"));
    assert_eq!(captured(&db, WHO)?, theirs.chain(ours).collect::<Vec<_>>());

    // This one is decoded in blocks, while it runs.
    session.run("SET application_name = loader; INSERT INTO t SELECT generate_series(1, 60000)")?;
    let last = "SELECT changed_by, application_name, client_addr FROM cdc.transactions ORDER BY lsn DESC LIMIT 1";
    assert_eq!(captured(&db, last)?, ["postgres|loader|NULL"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it chooses its own kind of publisher")]
fn a_client_has_its_address_and_a_remote_publisher_tells_only_what_it_knows() -> Result<()> {
    for (builder, first) in [
        (Server::builder().on_loopback()?, "postgres|psql|127.0.0.1"),
        (Server::builder().remote(Some(Role::Superuser)), "NULL|NULL|NULL"),
    ] {
        let server = builder.start()?;
        let db = publisher(&server, T)?;
        db.run("CALL cdc.enable_table('t')")?;
        db.run("SELECT cdc.wait_for_capture()")?;
        let address = if db.is_local() {
            format!("host=127.0.0.1 port={} dbname=publisher", server.port())
        } else {
            db.conninfo()
        };
        let writes = ["-c", "INSERT INTO t VALUES (1)", "-c", "INSERT INTO t VALUES (2); SELECT cdc.set_context('7')"];
        server.client("psql").arg(address).args(writes).succeed()?;
        let second = if db.is_local() { first } else { "postgres|psql|NULL" };
        assert_eq!(
            captured(&db, "SELECT changed_by, application_name, client_addr FROM cdc.audit()")?,
            [first, second]
        );
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "its server logs no authors")]
fn only_a_transaction_that_writes_a_table_of_ours_logs_one_and_no_other_decoder_sees_it() -> Result<()> {
    let server = server()?;
    let db =
        publisher(&server, &format!("{T} CREATE TABLE published (id int PRIMARY KEY); CREATE TABLE plain (id int)"))?;
    db.run(
        "CALL cdc.enable_table('t'); CALL cdc.create_publication('p', '{published}'); CREATE EXTENSION pg_walinspect",
    )?;
    db.run("SELECT pg_create_logical_replication_slot('other', 'test_decoding')")?;
    for (transaction, records) in [
        ("INSERT INTO plain VALUES (1); SELECT FROM t, published", "0"),
        ("INSERT INTO published VALUES (1)", "1"),
        ("BEGIN; INSERT INTO plain VALUES (2); SAVEPOINT s; INSERT INTO t VALUES (1); ROLLBACK TO s; COMMIT", "0"),
        ("INSERT INTO t VALUES (1); INSERT INTO t VALUES (2)", "1"),
    ] {
        let start = db.value("SELECT pg_current_wal_flush_lsn()")?;
        db.run(transaction)?;
        let logged =
            format!("pg_get_wal_records_info('{start}', pg_current_wal_flush_lsn()) WHERE record_type = 'NOOP'");
        assert_eq!(db.value(&format!("SELECT count(*) FROM {logged}"))?, records, "{transaction}");
    }
    let others =
        "SELECT DISTINCT substring(data FROM '^\\w+') FROM pg_logical_slot_get_changes('other', NULL, NULL) ORDER BY 1";
    assert_eq!(db.rows(others)?, ["BEGIN", "COMMIT", "table"]);
    Ok(())
}

#[test]
fn an_erasure_takes_the_contexts_of_the_rows_transactions() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.run("SELECT cdc.set_context('\"of 1\"'); INSERT INTO t VALUES (1), (2)")?;
    db.run("SELECT cdc.set_context('\"of 3\"'); INSERT INTO t VALUES (3)")?;
    db.run(r#"CALL cdc.erase_history('t', '{"id": 1}')"#)?;
    let left = "SELECT new_row->'id', changed_by, context FROM cdc.audit() WHERE operation = 'insert'";
    assert_eq!(db.rows(left)?, ["2|postgres|NULL", "3|postgres|\"of 3\""]);
    Ok(())
}
