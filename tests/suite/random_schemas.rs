//! Seeded random histories with DDL. The oracle is a copy of the table, taken after every transaction.

use anyhow::Result;
use fastrand::Rng;
use pg_cdc_tests::Session;

use crate::stage::{BIG, for_seeds, publisher, server};

tag_module!(NotRemote, "it reads a table's past");
tag_module!(NotOrdered, "they have no subscriber");

/// `states` has the table's rows as jsonb by column number, so that a rename makes no difference.
const SCHEMA: &str = r#"
    CREATE TABLE states (lsn pg_lsn, "row" jsonb);
    CREATE TABLE mirror (id bigint PRIMARY KEY, "row" jsonb);
    CREATE FUNCTION numbered(r jsonb) RETURNS jsonb RETURN (
        SELECT jsonb_object_agg(attnum, r->attname) FROM pg_attribute WHERE attrelid = to_regclass('t') AND attnum > 0 AND NOT attisdropped);
    -- A row of the past as it is now shown: dropped columns are gone, and added ones have their default.
    CREATE TABLE fills (number int, value jsonb);
    CREATE FUNCTION today(r jsonb) RETURNS jsonb RETURN (
        SELECT jsonb_object_agg(attnum, coalesce(r->attnum::text, (SELECT value FROM fills WHERE number = attnum), 'null'))
        FROM pg_attribute WHERE attrelid = to_regclass('t') AND attnum > 0 AND NOT attisdropped);

    CREATE PROCEDURE consume() LANGUAGE plpgsql AS $$ DECLARE w record; BEGIN
        FOR w IN SELECT * FROM cdc.next_window('c', 20) LOOP
            IF w.reload <> '{}' THEN
                DELETE FROM mirror;
                INSERT INTO mirror SELECT id, numbered(to_jsonb(r)) FROM cdc.get_rows_as_of_public_t(w.to_lsn) r;
            ELSE
                MERGE INTO mirror m USING (SELECT id, "__$operation" AS op, numbered(to_jsonb(c)) AS r
                                           FROM cdc.get_net_changes_public_t(w.from_lsn, w.to_lsn) c) c ON c.id = m.id
                WHEN MATCHED AND op = 1 THEN DELETE WHEN MATCHED AND op = 4 THEN UPDATE SET "row" = r
                WHEN NOT MATCHED AND op = 2 THEN INSERT VALUES (id, r);
            END IF;
            CALL cdc.ack_window('c', w.to_lsn);
        END LOOP;
    END $$;"#;

/// The table's columns beside `id`, by name: `n…` holds a number, and `s…` a string.
#[derive(Clone)]
struct Columns {
    names: Vec<String>,
    made: usize,
}

impl Columns {
    fn statement(&mut self, random: &mut Rng) -> String {
        let place = random.usize(..self.names.len());
        let column = self.names[place].clone();
        let is_number = column.starts_with('n');
        let value = if is_number { ["NULL", "0", "1", "2"] } else { ["NULL", "''", "'a'", "left(big(), 6000)"] }
            [random.usize(..4)];
        let (id, other) = (random.u8(..8), random.u8(..8));
        self.made += 1;
        let fresh = format!("{}{}", &column[..1], self.made);
        match random.u8(..100) {
            0..28 => format!("INSERT INTO t (id, {column}) VALUES ({id}, {value}) ON CONFLICT DO NOTHING"),
            28..52 => format!("UPDATE t SET {column} = {value} WHERE id <= {id}"),
            52..64 => {
                format!("UPDATE t SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM t WHERE id = {other})")
            }
            64..76 => format!("DELETE FROM t WHERE id = {id}"),
            76..84 => format!("SAVEPOINT s; {}; ROLLBACK TO s", self.clone().statement(random)),
            84..89 => {
                self.names.push(fresh.clone());
                let (kind, default) = if is_number { ("smallint", "7") } else { ("varchar(7000)", "'d'") };
                let default = if random.bool() { default } else { "NULL" };
                format!(
                    "ALTER TABLE t ADD {fresh} {kind} DEFAULT {default}; ALTER TABLE t ALTER {fresh} DROP DEFAULT;
                     INSERT INTO fills SELECT max(attnum), to_jsonb({default}::{kind}) FROM pg_attribute WHERE attrelid = 't'::regclass"
                )
            }
            89..92 if self.names.len() > 2 => format!("ALTER TABLE t DROP {}", self.names.remove(place)),
            89..95 => {
                self.names[place].clone_from(&fresh);
                format!("ALTER TABLE t RENAME {column} TO {fresh}")
            }
            95..98 => format!("ALTER TABLE t ALTER {column} TYPE {}", if is_number { "bigint" } else { "text" }),
            98 if is_number => format!("ALTER TABLE t ALTER {column} TYPE bigint USING {column} + 1"),
            _ => "TRUNCATE t".into(),
        }
    }
}

#[track_caller]
fn assert_same(session: &mut Session, what: &str, one: &str, other: &str) -> Result<()> {
    let differences = format!(
        "SELECT left(r::text, 200) FROM ((({one}) EXCEPT ALL ({other})) UNION ALL (({other}) EXCEPT ALL ({one}))) d(r)"
    );
    assert_eq!(session.rows(&differences)?, [""; 0], "{what}");
    Ok(())
}

/// Checks every past state since the last marker, and windows between them.
fn check_past(session: &mut Session, points: &[String], random: &mut Rng) -> Result<()> {
    let state = |lsn: &str| format!(r#"SELECT today("row") FROM states WHERE lsn = '{lsn}'"#);
    for (place, from) in points.iter().enumerate() {
        let as_of = format!("SELECT numbered(to_jsonb(r)) FROM cdc.get_rows_as_of_public_t('{from}') r");
        assert_same(session, "as of", &as_of, &state(from))?;

        let to = &points[random.usize(place..points.len())];
        let changes = |kind, filter, operations| {
            format!(
                r#"SELECT numbered(to_jsonb(c)) r FROM cdc.get_{kind}_changes_public_t(cdc.increment_lsn('{from}'), '{to}', '{filter}') c
                   WHERE "__$operation" IN ({operations})"#
            )
        };
        let merged = format!(
            "SELECT * FROM ({}) s(r) WHERE r->'1' NOT IN (SELECT r->'1' FROM ({}) c) UNION ALL {}",
            state(from),
            changes("net", "all", "1, 4"),
            changes("net", "all", "2, 4")
        );
        assert_same(session, "net changes", &merged, &state(to))?;
        let all = |operations| changes("all", "all update old", operations);
        let replayed = format!("({} UNION ALL {}) EXCEPT ALL {}", state(from), all("2, 4"), all("1, 3"));
        assert_same(session, "all changes", &replayed, &state(to))?;
    }
    Ok(())
}

fn check(seed: u64) -> Result<()> {
    let mut random = Rng::with_seed(seed);
    let server = server()?;
    let table = match seed % 2 {
        0 => "CREATE TABLE t (id int PRIMARY KEY, n int, s text)",
        _ => {
            "CREATE TABLE t (id int PRIMARY KEY, n int, s text) PARTITION BY LIST (id); CREATE TABLE low PARTITION OF t FOR VALUES IN (0, 1, 2);
             CREATE TABLE rest (s text, n int, id int NOT NULL); ALTER TABLE t ATTACH PARTITION rest DEFAULT"
        }
    };
    let db = publisher(&server, &format!("{BIG} {table}; {SCHEMA}"))?;
    db.run("CALL cdc.enable_table('t'); CALL cdc.create_consumer('c', '{public_t}')")?;
    let (mut session, mut points) = (db.session()?, Vec::new());
    let mut columns = Columns { names: vec!["n".into(), "s".into()], made: 0 };

    let mut has_compared_rows = false;
    for round in 1..=40 {
        let statements: Vec<_> = (0..random.usize(1..6)).map(|_| columns.statement(&mut random)).collect();
        session.run(&format!("BEGIN; {}; COMMIT", statements.join("; ")))?;
        let lsn = session.value("SELECT cdc.wait_for_capture()")?;
        if points.last() == Some(&lsn) {
            continue;
        }
        session.run(&format!("INSERT INTO states SELECT '{lsn}', numbered(to_jsonb(t)) FROM t"))?;
        if !session
            .rows(&format!(
                r#"SELECT FROM cdc.get_all_changes('public_t', '{lsn}', markers => true) WHERE "__$operation" > 5"#
            ))?
            .is_empty()
        {
            points.clear();
        }
        points.push(lsn);
        if random.u8(..3) == 0 {
            session.run("CALL consume()")?;
        }
        if round % 8 == 0 {
            check_past(&mut session, &points, &mut random)?;
            has_compared_rows |= session.value(&format!("SELECT max(lsn) >= '{}' FROM states", points[0]))? == "t";
            while !session.rows("SELECT FROM cdc.next_window('c', 20)")?.is_empty() {
                session.run("CALL consume()")?;
            }
            assert_same(
                &mut session,
                "the consumer",
                r#"SELECT today("row") FROM mirror"#,
                "SELECT numbered(to_jsonb(t)) FROM t",
            )?;
        }
    }
    assert!(has_compared_rows, "only empty states were compared");
    Ok(())
}

#[test]
fn as_of_net_changes_all_changes_and_a_consumer_each_give_the_past_states() -> Result<()> {
    for_seeds(4, 40, check)
}
