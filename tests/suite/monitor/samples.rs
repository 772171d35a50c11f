//! What the log reader keeps for the monitor's charts.

use anyhow::Result;
use pg_cdc_tests::Monitor;

use crate::stage::{Pair, T, server};

const SAMPLE: &str = "SELECT cdc_internal.take_samples('10 s')";

#[test]
#[tag(Slow, "it waits for the log reader's own samples")]
fn the_charts_have_what_happened_before_the_monitor_started() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    pair.deliver()?;
    pair.publisher.run("INSERT INTO t SELECT generate_series(1, 1000)")?;
    let distributor = pair.publisher.distributor();
    distributor.wait_until("SELECT EXISTS (SELECT FROM cdc_internal.samples WHERE name = 's' AND lag > 1)")?;
    pair.deliver()?;
    distributor.wait_until("SELECT EXISTS (SELECT FROM cdc_internal.samples WHERE name = 's' AND rate > 0)")?;

    let monitor = Monitor::start(&pair.publisher, &[])?;
    for span in ["hour", "day"] {
        let page = monitor.json(&format!("overview?span={span}"))?;
        let peak = |leg: &str, of: &str| {
            page[leg][of].as_array().unwrap().iter().filter_map(|it| it.as_f64()).fold(0.0, f64::max)
        };
        assert!(
            peak("subscriber", "lag_seconds") > 1.0 && peak("queue", "bytes") > 1e3 && peak("log", "bytes") > 0.0,
            "{page}"
        );
        assert!((10.0..=1000.0 / 15.0).contains(&peak("subscriber", "rate")), "{page}");
        assert!(page["log"]["bytes"][0].is_null(), "{page}");
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "the remote log reader's position follows its own polls")]
fn an_idle_database_gets_no_samples_and_old_ones_go() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, T)?;
    let db = &pair.publisher;
    pair.deliver()?;
    let count = "SELECT count(*) FROM cdc_internal.samples WHERE leg = 'subscriber'";
    // The first has no rate, so a second follows.
    db.run(SAMPLE).and_then(|()| db.run(SAMPLE))?;
    assert_eq!(db.value(count)?, "4");
    db.run(SAMPLE)?;
    assert_eq!(db.value(count)?, "4");

    // One at rest holds until the next. One that was behind says nothing of the time after it.
    db.run(
        "DELETE FROM cdc_internal.samples;
         INSERT INTO cdc_internal.samples
         SELECT 'subscriber', name, now() - age::interval, lag, 0, 0, bytes
         FROM (VALUES ('s', '3 days', 0, 1), ('s', '2 days', 0, 2), ('gone', '2 days', 0, 3), ('s', '30 min', 9, 4)) v(name, age, lag, bytes)",
    )?;
    db.run(SAMPLE)?;
    assert_eq!(
        db.rows("SELECT bytes FROM cdc_internal.samples WHERE name IN ('s', 'gone') ORDER BY at")?,
        ["2", "4", "0"]
    );
    let page = Monitor::start(db, &[])?.json("subscription?name=s")?;
    let mut drawn: Vec<_> = page["series"]["bytes"].as_array().unwrap().iter().map(|it| it.as_f64()).collect();
    drawn.dedup();
    assert_eq!(drawn, [Some(2.0), Some(4.0), None, Some(0.0)]);
    Ok(())
}
