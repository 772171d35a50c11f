//! Publishers whose encoding is not UTF8.

use anyhow::Result;
use pg_cdc_tests::{Program, Server};

use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{assert_error, captured};

#[test]
fn history_and_subscribers_get_the_same_letters() -> Result<()> {
    for (encoding, word, subscribers) in [
        ("LATIN1", "café", "UTF8"),
        ("WIN1252", "œuf€", "WIN1252"),
        ("EUC_JP", "日本語", "UTF8"),
        ("KOI8R", "мир", "WIN1251"),
    ] {
        let server = Server::builder().start()?;
        let names = ["from", "to"].map(|end| format!("{end}_{}", encoding.to_lowercase()));
        for (name, encoding) in names.iter().zip([encoding, subscribers]) {
            let creation = format!("CREATE DATABASE {name} TEMPLATE template0 ENCODING {encoding} LOCALE 'C'");
            server.database("postgres").run(&creation)?;
        }
        let replica = Replica { publisher: server.database(&names[0]), subscriber: server.database(&names[1]) };
        let (db, run) = (&replica.publisher, |sql: &str| replica.publisher.run(&sql.replace('W', word)));
        run(r#"CREATE TYPE e AS ENUM ('W'); CREATE TABLE "W" (id text PRIMARY KEY, "W" text, e e DEFAULT 'W');
               INSERT INTO "W" VALUES ('W', 'W'); CREATE TABLE filtered (v text); INSERT INTO filtered VALUES ('W'), ('x')"#)?;
        db.enable()?;
        db.run(PUBLISH_SCHEMA)?;
        run(r#"CALL cdc.enable_table('"W"', capture_instance => 'c')"#)?;
        run("CALL cdc.alter_article('p', 'filtered', where_clause => $$v = 'W'$$)")?;
        db.subscribe("s", "p", &replica.subscriber)?;
        replica.command(0, &["agent", "--once"])?;

        run(r#"ALTER TABLE "W" ADD "W2" text DEFAULT 'W!'"#)?;
        run(r#"INSERT INTO "W" VALUES ('W2', repeat('W', 3)); INSERT INTO filtered VALUES ('W'), ('y')"#)?;
        db.run(&format!(r#"UPDATE "{word}" SET "{word}" = '{word}?' WHERE id = '{word}'"#))?;
        let history = format!(r#"SELECT id, "{word}", e FROM cdc.get_all_changes_c()"#);
        let changes = ["W2|WWW|W", "W|W?|W"].map(|row| row.replace('W', word));
        assert_eq!(captured(db, &history)?, changes, "in {encoding}");

        replica.command(0, &["validate", "--subscription", "s"])?;
        let rows = format!(r#"SELECT * FROM "{word}" ORDER BY id"#);
        assert_eq!(replica.subscriber.rows(&rows)?, db.rows(&rows)?, "from {encoding}");
        assert_eq!(replica.subscriber.rows("TABLE filtered")?, [word; 2], "from {encoding}");
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "its script does not wait for a distributor")]
fn a_byte_that_unicode_lacks_fails_no_migration_and_loses_no_context() -> Result<()> {
    let server = Server::builder().start()?;
    server.database("postgres").run("CREATE DATABASE old TEMPLATE template0 ENCODING WIN1252 LOCALE 'C'")?;
    let db = server.database("old");
    db.run("CREATE TABLE t (id int PRIMARY KEY)")?;
    db.enable()?;
    db.run("CALL cdc.enable_table('t')")?;
    let script = server.folder().join("migration.sql");
    std::fs::write(
        &script,
        b"SET client_encoding = WIN1252; ALTER TABLE t /* \x80\x81 */ ADD v int; CREATE TABLE u (/* \x81 */)",
    )?;
    server.client("psql").args(["-Xv", "ON_ERROR_STOP=1", "old", "-f"]).arg(script).succeed()?;
    assert_eq!(captured(&db, "SELECT count(*) FROM cdc.ddl_history WHERE ddl_command LIKE '%€? */ ADD v%'")?, ["1"]);
    assert_error(db.error(r"SELECT cdc.set_context(to_jsonb(E'\x81'::text))")?, "22P05", &["0x81"]);
    Ok(())
}
