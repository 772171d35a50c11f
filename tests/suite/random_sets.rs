//! Seeded random histories of a few rows that change again and again. Ordered apply is the oracle for set apply: both must
//! end equal to the publisher, show a trigger the same states, and stop at the same transaction for a row edited by hand.

use anyhow::Result;
use fastrand::Rng;
use pg_cdc_tests::{Agent, Session};

use crate::sets::BothModes;
use crate::stage::{BIG, DELIVERED, SET_FAILED, assert_omits, for_seeds, server};

/// Each table has columns id, u, v and body.
const TABLES: [(&str, &str); 12] = [
    ("plain", "(id int PRIMARY KEY, u int, v int, body text)"),
    ("pair", "(id int, u int DEFAULT 0, v int, body text, PRIMARY KEY (u, id))"),
    ("second", "(id int PRIMARY KEY, u int UNIQUE, v int, body text)"),
    ("deferred", "(id int PRIMARY KEY DEFERRABLE, u int UNIQUE DEFERRABLE, v int, body text)"),
    ("excluded", "(id int PRIMARY KEY, u int, v int, body text, EXCLUDE ((u / 2) WITH =))"),
    ("numbered", "(id int PRIMARY KEY, u int, v int, body text, n int GENERATED ALWAYS AS IDENTITY)"),
    ("scaled", "(id numeric PRIMARY KEY, u int, v int, body text)"),
    ("parted", "(id int PRIMARY KEY, u int, v int, body text) PARTITION BY HASH (id)"),
    ("keyless", "(id int, u int, v numeric, body text, j json DEFAULT '{}')"),
    ("keyless_indexed", "(id int, u int, v int, body text)"),
    ("keyless_unique", "(id int, u int UNIQUE, v int, body text)"),
    ("watched", "(id int PRIMARY KEY, u int, v int, body text)"),
];

const MORE: &str = "CREATE TABLE parted_0 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 0);
                    CREATE TABLE parted_1 PARTITION OF parted FOR VALUES WITH (MODULUS 2, REMAINDER 1);
                    CREATE INDEX ON keyless_indexed (u);
                    CREATE FUNCTION large() RETURNS text IMMUTABLE RETURN left(big(), 5000);";

/// Records what the other tables hold whenever `watched` changes. A sequence would also count what was rolled back.
const WATCH: &str = "
    CREATE TABLE seen (n bigint, what text);
    CREATE FUNCTION watch() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO public.seen
        SELECT (SELECT count(*) FROM public.seen),
               concat_ws(' ', OLD.id, NEW.id, NEW.v, (SELECT sum(id * v) FROM public.plain), (SELECT sum(v) FROM public.keyless));
        RETURN NULL;
    END $$;
    CREATE TRIGGER watch AFTER INSERT OR UPDATE OR DELETE ON watched FOR EACH ROW EXECUTE FUNCTION watch();
    ALTER TABLE watched ENABLE REPLICA TRIGGER watch";

fn statement(random: &mut Rng, table: &str) -> String {
    let (id, u, v) = (random.u8(..30), random.u8(..80), random.u8(..3));
    let body = ["NULL", "''", r#"E'a\t\\"{,}'"#, "large()", "large() || 'x'"][random.usize(..5)];
    let rows = [format!("id = {id}"), format!("id = {id}"), format!("id::int % 3 = {v}"), "true".into()];
    let (one, some) = (&rows[0], &rows[random.usize(..4)]);
    match random.u8(..100) {
        0..20 => format!("INSERT INTO {table} VALUES ({id}, {u}, {v}, {body})"),
        20..25 => format!(
            "INSERT INTO {table} (id, v) SELECT g % 30, {v} FROM generate_series({id}, {id} + 20) g ON CONFLICT DO NOTHING"
        ),
        25..45 => format!("UPDATE {table} SET v = (coalesce(v, 0) + 1) % 3 WHERE {some}"),
        45..53 => format!("UPDATE {table} SET body = {body} WHERE {some}"),
        53..65 => format!("UPDATE {table} SET u = {u} WHERE {one}"),
        65..69 => format!("UPDATE {table} SET u = u + 100 WHERE {some}; UPDATE {table} SET u = 179 - u WHERE u >= 100"),
        69..72 => format!("UPDATE {table} SET u = NULL, v = v * 1.0 WHERE {one}"),
        72..76 => format!("UPDATE {table} SET id = ({u} % 30) * 1.0 WHERE {one}"),
        76..78 => format!("UPDATE {table} SET id = 29 - id"),
        78..80 => format!("UPDATE {table} SET n = DEFAULT WHERE {one}"),
        80..82 => format!("DELETE FROM {table} WHERE {some}"),
        82 => format!("TRUNCATE {table}"),
        _ => format!("DELETE FROM {table} WHERE {one}"),
    }
}

/// Statements that break a constraint are left out.
fn write(random: &mut Rng, session: &mut Session, tables: &[&str]) -> Result<()> {
    for _ in 0..random.u8(10..60) {
        let tried = |_| {
            let table = tables[random.usize(..tables.len())];
            let refused = "integrity_constraint_violation OR undefined_column OR object_not_in_prerequisite_state";
            format!("BEGIN {}; EXCEPTION WHEN {refused} THEN END;", statement(random, table))
        };
        let statements: String = (0..5).map(tried).collect();
        session.run(&format!("DO $$ BEGIN {statements} END $$"))?;
    }
    Ok(())
}

fn check(seed: u64) -> Result<()> {
    let (server, mut random) = (server()?, Rng::with_seed(seed));
    let schema: String = TABLES.iter().map(|(name, columns)| format!("CREATE TABLE {name} {columns};")).collect();
    let both = BothModes::new(&server, &format!("{BIG} {schema} {MORE}"))?;
    both.on_subscribers(WATCH)?;
    let (db, names) = (&both.publisher, TABLES.map(|(name, _)| name));
    // Each table goes through a sandbox on one of the two.
    both.sets.run("CREATE ROLE app")?;
    both.on_subscribers("GRANT ALL ON ALL TABLES IN SCHEMA public TO app")?;
    for (table, subscriber) in names.iter().zip([&both.sets, &both.ordered].iter().cycle().skip(seed as usize)) {
        subscriber.run(&format!("ALTER TABLE {table} OWNER TO app"))?;
    }
    let mut session = db.session()?;
    for table in names.iter().filter(|_| random.bool()) {
        session.run(&format!("ALTER TABLE {table} REPLICA IDENTITY FULL"))?;
    }

    let (mut has_stopped, mut has_watched) = (false, false);
    for round in 0..12 {
        let tables = [names[round], names[random.usize(..12)], names[random.usize(..12)]];
        write(&mut random, &mut session, &tables)?;
        let log = Agent::once(db)?;
        // No set can give an identity column a new value.
        if !tables.contains(&"numbered") {
            assert_omits(&log, DELIVERED, SET_FAILED);
        }
        [&both.sets, &both.ordered].into_iter().try_for_each(|subscriber| db.ensure_equal(subscriber, &tables))?;
        both.sets.ensure_equal(&both.ordered, &["seen"])?;
        has_watched |= both.sets.value("SELECT EXISTS (TABLE seen)")? == "t";

        let (table, id) = (tables[0], random.u8(..30));
        let edits = [
            format!("DELETE FROM {table} WHERE id = {id}"),
            format!(
                "INSERT INTO {table} (id, v) SELECT {id}, 7 WHERE NOT EXISTS (SELECT FROM {table} WHERE id = {id})"
            ),
        ];
        both.on_subscribers(&edits[random.usize(..2)])?;
        write(&mut random, &mut session, &tables[..1])?;
        let (status, log) = Agent::start(db, &["--once"])?.finish()?;
        let stops =
            db.rows("SELECT state, applied_lsn, error_lsn, error_sqlstate, error_key FROM cdc.subscription_status")?;
        assert_eq!(stops[0], stops[1], "in {table}");
        let is_stopped = stops[0].starts_with("stopped");
        assert_eq!(status.code(), Some(is_stopped.into()), "{log}");
        has_stopped |= is_stopped;
        both.sets.ensure_equal(&both.ordered, &[table])?;
        db.run("CALL cdc.reinitialize_subscription('sets'); CALL cdc.reinitialize_subscription('ordered')")?;
        Agent::once(db)?;
        both.on_subscribers("TRUNCATE seen")?;
    }
    assert!(has_stopped, "no edit by hand was met");
    assert!(has_watched, "the trigger saw no change");
    Ok(())
}

#[test]
fn set_apply_cannot_be_told_from_ordered_apply() -> Result<()> {
    for_seeds(1, 12, check)
}
