//! Each point of a lake's commit against each fault, under pgbench.

use anyhow::{Context, Result};
use pg_cdc_fail_points::{Point, REACHED};
use pg_cdc_tests::{Agent, wait_for};

use super::Lake;
use crate::pgbench::{Load, bank};
use crate::replica::{PUBLISH_SCHEMA, command};
use crate::stage::{T, assert_never_stopped, is_thorough, publisher, server};

tag_module!(NotRemote, "they crash their publisher");

#[derive(Clone, Copy, Debug)]
enum Fault {
    AgentKilled,
    PublisherCrashed,
    /// The agent sleeps while another one goes on, past all the entries that a journal keeps.
    Overtaken,
}

const FAULTS: [Fault; 3] = [Fault::AgentKilled, Fault::Overtaken, Fault::PublisherCrashed];

const LOADS: &str = "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'pgbench'";

/// Each with what leads to it.
const POINTS: [(Point, &str); 7] = [
    (Point::Journaled, ""),
    (Point::Applied, ""),
    (Point::SnapshotLoaded, "CALL cdc.reinitialize_subscription('s')"),
    (Point::TableCommitted, ""),
    (Point::CopiedAgain, "CALL cdc.reinitialize_subscription('s', article => 'pgbench_history')"),
    (Point::ApplyCommitted, ""),
    (Point::Altered, "ALTER TABLE pgbench_tellers ADD added_# int"),
];

#[test]
fn each_change_arrives_once_through_any_fault() -> Result<()> {
    let server = server()?;
    let db = bank(&server)?;
    db.run("CREATE TABLE pairs AS SELECT g AS id, 0 AS n FROM generate_series(1, 9) g")?;
    db.run(
        "CREATE FUNCTION move() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
             UPDATE pairs SET n = n + NEW.delta WHERE id = 9; UPDATE pairs SET n = n - NEW.delta WHERE id = NEW.tid % 8 + 1; RETURN NULL;
         END $$; CREATE TRIGGER move AFTER INSERT ON pgbench_history FOR EACH ROW EXECUTE FUNCTION move()",
    )?;
    db.run(PUBLISH_SCHEMA)?;
    let lake = Lake::subscribe(&db, "s", ", commit_interval => '100 ms'")?;
    lake.deliver("")?;

    let cells = POINTS
        .iter()
        .enumerate()
        .flat_map(|(place, point)| FAULTS.iter().enumerate().map(move |fault| (place, point, fault)));
    let cells = cells.filter(|(place, _, (number, _))| is_thorough() || place % FAULTS.len() == *number);
    for (cell, (_, &(point, sql), (_, fault))) in cells.enumerate() {
        println!("{fault:?} at {point:?}");
        let (_load, reached) = (Load::at_rate(&db, 100)?, server.folder().join(REACHED));
        db.run(&sql.replace('#', &cell.to_string()))?;
        std::fs::write(server.folder().join(point.name()), "")?;
        let mut agent = Agent::start(&db, &[])?;
        wait_for(&format!("{point:?}"), || Ok(reached.exists()))?;
        match fault {
            Fault::AgentKilled => agent = Agent::start(&db, &[])?,
            Fault::PublisherCrashed => server.crash().and_then(|()| server.start())?,
            Fault::Overtaken => {
                let _other = Agent::start(&db, &[])?;
                for _ in 0..18 {
                    db.run("UPDATE pairs SET n = n WHERE id = 9")?;
                    db.run("SELECT cdc.wait_for_subscription('s', '80 s')")?;
                }
            }
        }
        std::fs::remove_file(reached)?;
        db.run("UPDATE pairs SET n = n WHERE id = 9")?;
        db.run("SELECT cdc.wait_for_subscription('s', '80 s')").with_context(|| agent.log().unwrap_or_default())?;
        lake.validate(0, &[])?;
        assert!(
            db.value(LOADS)? != "0" || matches!(fault, Fault::PublisherCrashed),
            "validation has outwaited the load"
        );
    }
    db.wait_until(&format!("SELECT ({LOADS}) = 0"))?;
    command(&db, 0, &["agent", "--once"])?;
    assert_eq!(lake.ensure_equal()?, 5);
    assert_eq!(lake.peer("query_versions", "public.pairs", &["SELECT count(*), sum(n) FROM t"])?, "[(9, 0)]");
    assert_never_stopped(&db)
}

#[test]
fn an_agent_takes_the_snapshot_of_one_that_has_overtaken_it() -> Result<()> {
    let server = server()?;
    let db = &publisher(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    db.run(PUBLISH_SCHEMA)?;
    let (lake, reached) = (Lake::subscribe(db, "s", "")?, server.folder().join(REACHED));
    std::fs::write(server.folder().join(Point::SnapshotBegun.name()), "")?;
    let agent = Agent::start(db, &["--once"])?;
    wait_for("the snapshot", || Ok(reached.exists()))?;
    Agent::once(db).and_then(|_| db.run("INSERT INTO t VALUES (2)"))?;
    std::fs::remove_file(reached)?;
    let (status, log) = agent.finish()?;
    assert!(status.success(), "{log}");
    lake.deliver("")?;
    assert_eq!(lake.ensure_equal()?, 1);
    assert_never_stopped(db)
}

/// A folder that cannot be reached for a while, with an entry in its journal that its tables lack.
#[test]
fn an_outage_of_the_lake_is_waited_out() -> Result<()> {
    let server = server()?;
    let (lake, reached) = (Lake::of_schema(&server, T)?, server.folder().join(REACHED));
    lake.deliver("INSERT INTO t VALUES (1), (2)")?;
    std::fs::write(server.folder().join(Point::Journaled.name()), "")?;
    let agent = Agent::start(&lake.db, &[])?;
    lake.db.run("UPDATE t SET v = 'new' WHERE id = 1; INSERT INTO t VALUES (3)")?;
    wait_for("the entry", || Ok(reached.exists()))?;

    // A link that leads to itself makes every call fail, whoever runs the tests.
    let (folder, aside) = (lake.folder.path(), lake.folder.path().with_extension("aside"));
    std::fs::rename(folder, &aside).and_then(|()| std::os::unix::fs::symlink(folder, folder))?;
    std::fs::remove_file(reached)?;
    wait_for("the agent to fail", || Ok(agent.log()?.contains("symbolic links")))?;
    std::fs::remove_file(folder).and_then(|()| std::fs::rename(&aside, folder))?;
    lake.db.run("SELECT cdc.wait_for_subscription('s', '80 s')").with_context(|| agent.log().unwrap_or_default())?;
    assert_eq!(lake.ensure_equal()?, 1);
    assert_never_stopped(&lake.db)
}
