//! What each release has promised holds in this one. `make freeze` keeps a release in `tests/releases`.

mod interface;
mod mismatch;
mod remote;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Program, Server, product_folder};

use crate::dump::{load, pg_dump};
use crate::replica::command;
use crate::stage::{Pair, assert_mentions, captured, publisher, server};

tag_module!(NotRemote, "they choose their own kind of publisher");
tag_module!(NotOrdered, "they deliver the subscriptions that a release has stored");
tag_module!(NotCondaForge, "the kept releases are dumps of the oldest version");

const VERSION: &str = env!("CARGO_PKG_VERSION");
const EXTENSIONS: [&str; 2] = ["pg_cdc", "pg_cdc_sqlserver"];

/// Each a folder with the release's name.
fn releases() -> Result<Vec<(String, PathBuf)>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(store())? {
        let entry = entry?;
        found.push((entry.file_name().display().to_string(), entry.path()));
    }
    ensure!(found.iter().any(|(version, _)| version == VERSION), "{VERSION} has not been kept: run make freeze");
    Ok(found)
}

fn store() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("releases")
}

/// Keeps `contents` under `path` with `.gz` added.
fn pack(path: &Path, contents: impl AsRef<[u8]>) -> Result<()> {
    fs::write(path, contents)?;
    Command::new("gzip").arg("-9nf").arg(path).succeed().map(drop)
}

fn unpack(path: &Path) -> Result<String> {
    Command::new("gzip").arg("-dc").arg(path.with_added_extension("gz")).succeed()
}

fn restore(db: &Database, path: &Path) -> Result<()> {
    load(db, &unpack(path)?)
}

/// A database with both extensions as that release made them.
fn install<'s>(server: &'s Server, name: &str, (version, folder): &(String, PathBuf)) -> Result<Database<'s>> {
    let db = server.create_database(name)?;
    for extension in EXTENSIONS {
        let script = format!("{extension}--{version}.sql");
        server.add_script(&script, unpack(&folder.join(&script))?.as_bytes())?;
        db.run(&format!("CREATE EXTENSION {extension} VERSION '{version}'"))?;
    }
    Ok(db)
}

fn update(db: &Database) -> Result<()> {
    EXTENSIONS.iter().try_for_each(|extension| db.run(&format!("ALTER EXTENSION {extension} UPDATE")))
}

fn dump(db: &Database, options: &[&str]) -> Result<String> {
    let text = pg_dump(db, options)?;
    Ok(text.lines().filter(|line| !line.is_empty() && !line.starts_with("--")).flat_map(|line| [line, "\n"]).collect())
}

/// Every member of the extensions. Only a dump for pg_upgrade spells them out, along with OIDs that we have no use for.
fn members(db: &Database) -> Result<Vec<String>> {
    let is_of_oids = |line: &str| {
        ["binary_upgrade_", "frozenxid", "datminmxid", "WHERE oid = '"].iter().any(|word| line.contains(word))
    };
    let text = dump(db, &["--schema-only", "--binary-upgrade"])?;
    let mut lines: Vec<_> = text.lines().filter(|line| !is_of_oids(line)).map(String::from).collect();
    lines.extend(db.rows("SELECT unnest(extconfig)::regclass::text FROM pg_extension ORDER BY 1")?);
    Ok(lines)
}

#[test]
fn an_updated_extension_equals_a_new_one() -> Result<()> {
    let server = server()?;
    let fresh = server.create_database("fresh")?;
    fresh.run("CREATE EXTENSION pg_cdc_sqlserver CASCADE")?;
    let expected = members(&fresh)?;
    assert!(expected.iter().any(|line| line.starts_with("CREATE PROCEDURE cdc.enable_db")));
    for release in releases()? {
        let db = install(&server, &release.0, &release)?;
        update(&db)?;
        let found = members(&db)?;
        let difference = found.iter().zip(&expected).find(|(found, expected)| found != expected);
        ensure!(found == expected, "from {}, an upgrade script must make up for {difference:?}", release.0);
    }
    Ok(())
}

#[test]
fn an_update_keeps_users_views_and_what_was_granted_or_revoked() -> Result<()> {
    let server = server()?;
    server.database("postgres").run("CREATE ROLE analyst")?;
    for release in releases()? {
        let db = install(&server, &release.0, &release)?;
        restore(&db, &release.1.join("publisher.sql"))?;
        let views = "SELECT format('CREATE VIEW %I AS TABLE %s;', 'my_' || relname, oid::regclass) FROM pg_class
                     WHERE relkind = 'v' AND relnamespace::regnamespace::text IN ('cdc', 'sys')";
        db.run(&db.rows(views)?.concat())?;
        db.run(
            "CREATE VIEW mine AS SELECT id FROM cdc.get_all_changes_public_t(); CREATE VIEW audited AS SELECT * FROM cdc.audit();
             REVOKE ALL ON SCHEMA cdc FROM PUBLIC; REVOKE ALL ON cdc.gaps FROM PUBLIC; GRANT SELECT ON cdc.gaps TO analyst;
             REVOKE ALL ON FUNCTION cdc.audit, cdc.get_all_changes_public_t, sys.fn_cdc_get_max_lsn FROM PUBLIC",
        )?;
        let kept = "SELECT (SELECT count(*) FROM pg_views WHERE schemaname = 'public') > 20, (SELECT count(*) > 0 FROM mine),
                           has_table_privilege('analyst', 'cdc.gaps', 'SELECT'), NOT has_table_privilege('public', 'cdc.gaps', 'SELECT'),
                           NOT has_schema_privilege('public', 'cdc', 'USAGE'),
                           bool_and(NOT has_function_privilege('public', f, 'EXECUTE'))
                    FROM unnest('{cdc.audit, cdc.get_all_changes_public_t, sys.fn_cdc_get_max_lsn}'::regproc[]) f";
        update(&db)?;
        assert_eq!(db.value(kept)?, "t|t|t|t|t|t", "from {}", release.0);
        for view in db.rows("SELECT viewname FROM pg_views WHERE schemaname = 'public'")? {
            db.run(&format!("TABLE {view}"))?;
        }
    }
    Ok(())
}

#[test]
fn the_upgrade_scripts_are_one_chain() -> Result<()> {
    let server = server()?;
    let db = server.database("postgres");
    for extension in EXTENSIONS {
        let steps = format!(
            "SELECT count(*), count(DISTINCT source), count(DISTINCT target) FROM pg_extension_update_paths('{extension}')
             WHERE path = source || '--' || target"
        );
        assert_eq!(db.value(&steps)?, format!("{0}|{0}|{0}", releases()?.len() - 1));
        let default = format!("SELECT default_version FROM pg_available_extensions WHERE name = '{extension}'");
        assert_eq!(db.value(&default)?, VERSION);
    }
    Ok(())
}

/// Questions to the stored database, whose answers are kept beside it.
const READINGS: [&str; 8] = [
    r#"SELECT "__$start_lsn", "__$seqval", "__$operation", "__$update_mask", id, md5(v), m, w
       FROM cdc.get_all_changes_public_t(row_filter => 'all update old')"#,
    r#"SELECT "__$operation", id, w FROM cdc.get_net_changes_public_t() ORDER BY id"#,
    r#"SELECT "__$operation", n FROM cdc.get_all_changes_public_log(markers => true)"#,
    "SELECT lsn, commit_time, xid, table_name, operation, changed_columns, changed_by, context FROM cdc.audit() WHERE operation <> 'gap'",
    "SELECT capture_instance, ddl_lsn, ddl_command, change FROM cdc.ddl_history",
    "SELECT consumer, acknowledged_lsn, oldest_pending_lsn FROM cdc.consumers",
    "SELECT subscription, applied_lsn, pending_transactions, pending_commands FROM cdc.subscription_status",
    "SELECT seqval, destination, operation FROM cdc.browse_commands('s')",
];

fn readings(db: &Database) -> Result<String> {
    READINGS.iter().map(|query| Ok(db.rows(&format!("SET TimeZone = UTC; {query}"))?.join("\n") + "\n\n")).collect()
}

#[test]
fn what_a_release_has_stored_is_read_delivered_and_added_to() -> Result<()> {
    for release in releases()? {
        let (server, folder) = (server()?, &release.1);
        let (db, subscriber) = (install(&server, "publisher", &release)?, server.create_database("subscriber")?);
        for database in [&db, &subscriber] {
            restore(database, &folder.join(database.name()).with_extension("sql"))?;
        }
        update(&db)?;
        assert_eq!(readings(&db)?, fs::read_to_string(folder.join("readings.txt"))?, "of {}", release.0);

        // As if it had never left its server, and had only lost its slot.
        let here = "UPDATE cdc_internal.log_reader SET (system_identifier, timeline, database, installation) = (TABLE cdc_internal.here)";
        db.run(&format!("{here}; CALL cdc.alter_subscription('s', $${}$$)", subscriber.conninfo()))?;
        assert_mentions(&command(&db, 1, &["agent", "--once"])?, &["only what was already queued", "delivered up to"]);
        db.ensure_equal(&subscriber, &["t", "log"])?;

        db.run("UPDATE cdc_internal.log_reader SET installation = 0")?;
        db.run("CALL cdc.restart_capture()")?;
        db.run("CALL cdc.reinitialize_subscription('s'); INSERT INTO t VALUES (9)")?;
        assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t(cdc.get_max_lsn())")?, ["9"]);
        Agent::once(&db)?;
        db.ensure_equal(&subscriber, &["t", "log"])?;
    }
    Ok(())
}

#[test]
fn a_dump_of_a_release_is_restored_into_todays_extension() -> Result<()> {
    for (version, folder) in releases()? {
        let server = server()?;
        let (db, distributor) = (server.create_database("publisher")?, server.create_database("distributor")?);
        restore(&db, &folder.join("publisher.sql"))?;
        assert_eq!(readings(&db)?, fs::read_to_string(folder.join("readings.txt"))?, "of {version}");
        assert_eq!(db.value("SELECT cardinality(snapshot_ids) FROM cdc_internal.deliveries")?, "1");
        restore(&distributor, &folder.join("distributor.sql"))?;
        assert_eq!(distributor.rows("SELECT id FROM cdc.get_all_changes_public_t()")?, ["1", "2"]);
        assert_eq!(distributor.value("SELECT cdc_internal.describe('t')->>'name'")?, "t");
    }
    Ok(())
}

#[test]
fn every_name_of_a_release_is_still_there() -> Result<()> {
    let names = interface::list(&server()?)?;
    for (version, folder) in releases()? {
        let promised = fs::read_to_string(folder.join("interface.txt"))?;
        assert_mentions(&promised, &["cdc.enable_table", "pgcdc agent --once"]);
        let missing: Vec<_> = promised.lines().filter(|&line| !names.contains(line)).collect();
        assert_eq!(missing, [""; 0], "of {version}");
    }
    Ok(())
}

#[test]
#[tag(Freeze, "it rewrites the kept release")]
fn freeze() -> Result<()> {
    let (server, folder) = (server()?, store().join(VERSION));
    fs::create_dir_all(&folder)?;
    for script in EXTENSIONS.map(|extension| format!("{extension}--{VERSION}.sql")) {
        pack(&folder.join(&script), fs::read(product_folder()?.join("extension").join(&script))?)?;
    }

    let schema = "CREATE TYPE mood AS ENUM ('glad'); CREATE TABLE t (id int PRIMARY KEY, v text, m mood); CREATE TABLE log (n int)";
    let db = publisher(&server, schema)?;
    let pair = Pair::between(db.clone(), server.create_database("subscriber")?, true)?;
    db.run("CREATE EXTENSION pg_cdc_sqlserver")?;
    pair.deliver()?;
    db.run(
        "CALL cdc.create_consumer('c', '{public_t}', cdc.get_max_lsn() + 1); INSERT INTO t VALUES (1, 'a', 'glad')",
    )?;
    pair.deliver()?;
    // These stay in the queue.
    for sql in [
        r#"SELECT cdc.set_context('{"why": 1}'); INSERT INTO t VALUES (2, 'b'), (3, NULL); INSERT INTO log VALUES (1), (1)"#,
        "UPDATE t SET v = repeat('long', 100) WHERE id = 2; UPDATE t SET id = 4 WHERE id = 3; DELETE FROM t WHERE id = 1",
        "ALTER TABLE t ADD w int DEFAULT 7; UPDATE t SET w = 8 WHERE id = 4",
        "TRUNCATE log; INSERT INTO log VALUES (2); SELECT cdc.post_tracer_token('p')",
        "CALL cdc.alter_capture('public_t', retention => NULL); CALL cdc.alter_capture('public_log', retention => NULL)",
        "CALL cdc.alter_publication('p', max_queue_age => NULL); CALL cdc.alter_subscription('s', 'dbname=subscriber')",
        "UPDATE cdc_internal.copy_runs SET destination = 'subscriber'",
        "SELECT cdc.wait_for_capture()",
    ] {
        db.run(sql)?;
    }
    for database in [&db, &pair.subscriber] {
        pack(&folder.join(database.name()).with_extension("sql"), dump(database, &[])?)?;
    }
    fs::write(folder.join("readings.txt"), readings(&db)?)?;
    remote::freeze(&folder)?;
    let names = interface::list(&self::server()?)?;
    Ok(fs::write(folder.join("interface.txt"), names.into_iter().map(|name| name + "\n").collect::<String>())?)
}
