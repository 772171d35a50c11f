//! A whole database moves, beside pgcopydb.

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Program, pgcdc};

use crate::measure::{Timings, at_least, at_most, time};
use crate::snapshot::pgcopydb;
use crate::{RUNS, drop_database, servers};

const OURS: &str = "pg_cdc";
const PGCOPYDB: &str = "pgcopydb";

/// Each table has a sequence, a key, an index, a TOAST table and a view.
const TABLES: &str = "
    DO $do$ BEGIN FOR n IN 1 .. {tables} LOOP
        EXECUTE format('CREATE TABLE t%1$s (id serial PRIMARY KEY, at timestamptz NOT NULL, note text);
                        INSERT INTO t%1$s (at, note) SELECT now() - g * interval ''1 s'', md5(g::text) FROM generate_series(1, {rows}) g;
                        CREATE INDEX ON t%1$s (at); CREATE VIEW v%1$s AS SELECT id FROM t%1$s', n);
        COMMIT;
    END LOOP; END $do$";

const CONTENTS: &str =
    "SELECT relkind, count(*) FROM pg_class WHERE relnamespace = 'public'::regnamespace GROUP BY 1 ORDER BY 1";

pub fn run() -> Result<bool> {
    println!("from nothing to a copy with all its objects, with the default lock table; medians of {RUNS}");
    Ok(compare(1000, 100)? & compare(3, 2_000_000)?)
}

fn compare(tables: usize, rows: usize) -> Result<bool> {
    println!("{tables} tables of {rows} rows");
    let [from, to] = &servers()?;
    let plain = from.create_database("plain")?;
    plain.run(&TABLES.replace("{tables}", &tables.to_string()).replace("{rows}", &rows.to_string()))?;
    plain.run("VACUUM ANALYZE")?;

    let (mut timings, mut pauses) = (Timings::default(), Timings::default());
    for name in [OURS, PGCOPYDB].repeat(RUNS) {
        from.database("postgres").run("CREATE DATABASE old TEMPLATE plain STRATEGY file_copy")?;
        let (old, new) = (from.database("old"), to.create_database("new")?);
        timings.add(name, time(&[from, to], || if name == OURS { copy(&old, &new) } else { pgcopydb(&old, &new) })?);
        ensure!(new.rows(CONTENTS)? == plain.rows(CONTENTS)?, "{name} made other objects");
        ensure!(new.digest("t3")? == plain.digest("t3")?, "{name} made other rows");
        if name == OURS {
            let arguments = ["cutover", "--subscription", "s", "-d", &old.conninfo()];
            pauses.add(name, time(&[from, to], || pgcdc()?.args(arguments).succeed().map(drop))?);
            old.run("CALL cdc.disable_db()")?;
        }
        drop_database(&old).and_then(|()| drop_database(&new))?;
    }
    print!("{timings}");
    Ok(at_least(1.0, "times as fast as pgcopydb", timings.seconds(PGCOPYDB) / timings.seconds(OURS))
        & at_most(15.0, "the cutover, seconds", pauses.seconds(OURS)))
}

fn copy(old: &Database, new: &Database) -> Result<()> {
    old.enable()?;
    old.run("CALL cdc.create_publication('p', whole_database => true)")?;
    old.subscribe("s", "p", new)?;
    Agent::once(old).map(drop)
}
