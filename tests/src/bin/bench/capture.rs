//! How fast change tables fill, and what that costs the application.

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Database, wait_within};

use crate::measure::{Timings, aim, at_least, median, show, time};
use crate::memory::Peaks;
use crate::workload::{INSERT, SMALL, Workload, tpc_b};
use crate::{PATIENCE, RUNS, drop_database, tuned};

const AUDIT: &str = "
    CREATE TABLE audit (id bigserial PRIMARY KEY, at timestamptz, source name, operation text, old_row jsonb, new_row jsonb);
    CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        INSERT INTO audit VALUES (DEFAULT, now(), TG_TABLE_NAME, TG_OP, to_jsonb(OLD), to_jsonb(NEW));
        RETURN NULL;
    END $$";

fn enable(workload: &Workload, db: &Database) -> Result<()> {
    db.enable()?;
    workload.tables().iter().try_for_each(|table| db.run(&format!("CALL cdc.enable_table('{table}')")))?;
    db.run("SELECT cdc.wait_for_capture()")
}

pub fn rate() -> Result<bool> {
    println!("into change tables; medians of {RUNS}");
    let (server, mut timings, mut peaks) = (tuned().start()?, Timings::default(), Peaks::default());
    let cases = [(SMALL, "small", "small, decoding alone"), (INSERT, "insert", "insert, decoding alone")];
    for (workload, ours, floor) in cases.iter().cycle().take(cases.len() * RUNS) {
        let db = workload.database(&server, "captured")?;
        enable(workload, &db)?;
        db.run("CALL cdc.pause_capture()")?;
        timings.add(floor, workload.run_and_decode(&db)?);

        let mut session = db.session()?;
        let timing = time(&[&server], || {
            session.run("CALL cdc.resume_capture()")?;
            std::thread::scope(|scope| {
                let waiting = scope.spawn(|| db.run("SELECT cdc.wait_for_capture()"));
                wait_within(PATIENCE, "capture", || peaks.sample(&mut session, None).map(|()| waiting.is_finished()))
            })
        })?;
        timings.add(ours, timing);

        let (table, rows) = workload.inserted.context("the workload inserts nothing")?;
        let captured = db.value(&format!("SELECT count(*) FROM cdc.get_all_changes_public_{table}()"))?;
        ensure!(captured == rows.to_string(), "{captured} of the {rows} rows of {table} were captured");
        drop_database(&db)?;
    }
    print!("{timings}");
    let [(workload, ours, floor), _] = cases;
    show("small, thousands of changes a second", f64::from(workload.changes) / timings.seconds(ours) / 1e3);
    Ok(at_least(aim(0.5, 0.2), "small, as a share of decoding's rate", timings.seconds(floor) / timings.seconds(ours))
        & peaks.are_flat())
}

/// The cases take turns, since a machine's speed drifts. Each has a server of its own, so that none reads another's WAL.
pub fn overhead() -> Result<bool> {
    const ROUNDS: usize = 21;
    println!("pgbench with 4 clients; medians of {ROUNDS} rounds of 2 s");
    let servers = [tuned().start()?, tuned().start()?, tuned().start()?];
    let [plain, captured, audited] = servers.each_ref().map(|server| SMALL.database(server, "application"));
    let (plain, captured, audited) = (plain?, captured?, audited?);
    enable(&SMALL, &captured)?;
    audited.run(AUDIT)?;
    for table in SMALL.tables() {
        audited.run(&format!(
            "CREATE TRIGGER audit AFTER INSERT OR UPDATE OR DELETE ON {table} FOR EACH ROW EXECUTE FUNCTION audit()"
        ))?;
    }

    let rate = |db| {
        let report = tpc_b(db, &["--time=2"])?;
        captured.run("SELECT cdc.wait_for_capture()")?;
        let figure =
            report.lines().find_map(|line| line.strip_prefix("tps = ")?.split(' ').next()?.parse::<f64>().ok());
        figure.context("pgbench gave no rate")
    };
    let rounds: Vec<_> =
        (0..ROUNDS).map(|_| Ok([rate(&plain)?, rate(&captured)?, rate(&audited)?])).collect::<Result<_>>()?;
    let share = |case: usize| median(rounds.iter().map(|rates| rates[case] / rates[0]));
    show("transactions a second, alone", median(rounds.iter().map(|rates| rates[0])));
    show("share of that with an audit trigger", share(2));
    let is_whole =
        "SELECT count(*) = (SELECT count(*) FROM pgbench_history) FROM cdc.get_all_changes_public_pgbench_history()";
    ensure!(captured.value(is_whole)? == "t", "not every row of pgbench_history was captured");
    Ok(at_least(aim(0.95, 0.85), "share of that with capture", share(1)))
}
