//! A service that lets an ordinary role own event triggers, and skips them for some commands.

use anyhow::Result;
use pg_cdc_tests::{Database, Role};

use super::{marked_by, server};
use crate::replica::Replica;

const SCHEMA: &str = "
    CREATE TABLE t (id int PRIMARY KEY, v text, n int); INSERT INTO t VALUES (0, 'a', 0);
    CREATE TABLE p (id int) PARTITION BY LIST (id); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1);
    CREATE TABLE rest PARTITION OF p DEFAULT; INSERT INTO p VALUES (1);
    ALTER ROLE cdc_reader SUPERUSER";

/// Runs `skipped` with no trigger and then `seen` with them, both before the log reader can look. See [`marked_by`].
fn markers(db: &Database, skipped: &str, seen: &str) -> Result<Vec<String>> {
    let switch = |state| format!("ALTER EVENT TRIGGER pg_cdc_ddl {state}; ALTER EVENT TRIGGER pg_cdc_rewrite {state}");
    marked_by(db, &[&format!("{}; {skipped}; {}", switch("DISABLE"), switch("ENABLE ALWAYS")), seen])
}

#[test]
fn a_later_command_does_not_hide_one_that_fired_no_trigger() -> Result<()> {
    let server = server(Role::Limited)?;
    let replica = Replica::of_schema(&server, SCHEMA)?;
    let db = &replica.publisher;
    db.run("ALTER ROLE cdc_reader NOSUPERUSER; CALL cdc.enable_table('t'); CALL cdc.enable_table('p')")?;
    let convert = "ALTER TABLE t ALTER v TYPE text USING v || 'x'";
    for (skipped, seen, marked) in [
        ("", "ALTER TABLE t ALTER n TYPE bigint", &[][..]),
        (convert, "CREATE INDEX ON t (n)", &["public.t"]),
        (convert, "ALTER TABLE t ALTER v SET NOT NULL", &["public.t"]),
        (convert, "ALTER TABLE t ALTER v TYPE varchar(99), ALTER n TYPE numeric", &["public.t"]),
        (
            "ALTER TABLE t DROP n; ALTER TABLE t ADD n numeric; UPDATE t SET n = 7",
            "CREATE INDEX ON t (v)",
            &["public.t"],
        ),
        ("DROP TABLE p1; INSERT INTO p VALUES (1)", "CREATE INDEX ON p (id)", &["public.p"]),
        (
            "CREATE TABLE p2 PARTITION OF p FOR VALUES IN (2); INSERT INTO p VALUES (2); DROP TABLE p2",
            "",
            &["public.p"],
        ),
    ] {
        assert_eq!(markers(db, skipped, seen)?, marked, "{skipped}; {seen}");
        replica.deliver("")?;
    }
    Ok(())
}
