//! Many tables, and a subscriber that is far away.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, wait_within};

use crate::contender::Contender::{self, BuiltIn, Ours};
use crate::latency::delays;
use crate::measure::{at_least, at_most, median, quantile, show};
use crate::slow_link::SlowLink;
use crate::{PATIENCE, servers};

const ROUND_TRIP: Duration = Duration::from_millis(50);
const TABLES: u32 = 100;
const RATE: u32 = 40;

pub fn run() -> Result<bool> {
    println!("{TABLES} tables, {ROUND_TRIP:?} to the subscriber and back, {RATE} transactions a second");
    let ([their_snapshot, ..], [snapshot, first, steady]) = (measure(BuiltIn)?, measure(Ours)?);
    Ok(at_least(1.0, "the snapshot, times as fast as the peer's", their_snapshot / snapshot)
        & at_most(0.3, "seconds behind after a start", first)
        & at_most(0.3, "seconds behind from then on", steady))
}

/// In seconds: the snapshot, and the longest delay among the first changes to each table and among later ones.
fn measure(contender: Contender) -> Result<[f64; 3]> {
    let [from, to] = &servers()?;
    let (db, subscriber) = (from.create_database("publisher")?, to.create_database("subscriber")?);
    let table = |n| format!("CREATE TABLE t{n} (id bigserial PRIMARY KEY, v int, note text);");
    let schema = (0..TABLES).map(table).collect::<String>()
        + "CREATE TABLE stamps (id bigserial PRIMARY KEY, mtime timestamptz DEFAULT now())";
    db.run(&schema)?;
    db.run(&(0..TABLES).map(|n| insert(n, 10)).collect::<String>())?;

    let link = SlowLink::to(if contender == Ours { &subscriber } else { &db }, ROUND_TRIP)?;
    let (address, mut agent) = (&link.conninfo, None);
    let started = if contender == Ours {
        db.enable()?;
        db.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
        db.run(&format!("CALL cdc.create_subscription('s', 'p', $${address}$$)"))?;
        let started = Instant::now();
        agent = Some(Agent::start(&db, &[])?);
        db.run("SELECT cdc.wait_for_subscription('s')").map(|()| started)?
    } else {
        subscriber.run(&schema)?;
        db.run("CREATE PUBLICATION p FOR TABLES IN SCHEMA public")?;
        let started = Instant::now();
        subscriber.run(&format!("CREATE SUBSCRIPTION s CONNECTION $${address}$$ PUBLICATION p"))?;
        let is_copied = "SELECT bool_and(srsubstate IN ('s', 'r')) FROM pg_subscription_rel";
        wait_within(PATIENCE, "the snapshot", || Ok(subscriber.value(is_copied)? == "t")).map(|()| started)?
    };
    let snapshot = started.elapsed().as_secs_f64();
    show(&format!("{}, seconds for the snapshot", contender.name()), snapshot);

    if agent.take().is_some() {
        agent = Some(Agent::start(&db, &[])?);
    }
    sleep(Duration::from_secs(5));
    let mut worst = Vec::new();
    for (what, transactions, rows) in [("after a start", TABLES, 1), ("31 rows", 300, 31), ("32 rows", 300, 32)] {
        let delays = delays(&subscriber, "stamps", || write(&db, &subscriber, transactions, rows))?;
        show(&format!("{}, {what}, median ms", contender.name()), median(delays.iter().copied()));
        worst.push(quantile(delays, 1.0) / 1000.0);
        worst.last().inspect(|&seconds| show(&format!("{}, {what}, longest ms", contender.name()), 1000.0 * seconds));
    }
    let tables: Vec<_> = (0..TABLES).map(|n| format!("t{n}")).collect();
    db.ensure_equal(&subscriber, &tables.iter().map(String::as_str).collect::<Vec<_>>())?;
    drop(agent);
    Ok([snapshot, worst[0], worst[1].max(worst[2])])
}

fn insert(table: u32, rows: u32) -> String {
    format!("INSERT INTO t{table} (v, note) SELECT g, md5(g::text) FROM generate_series(1, {rows}) g;")
}

/// Each transaction goes to the next table. It returns once the subscriber has them all.
fn write(db: &Database, subscriber: &Database, transactions: u32, rows: u32) -> Result<()> {
    let (mut writer, started) = (db.session()?, Instant::now());
    for number in 0..transactions {
        sleep((Duration::from_secs(number.into()) / RATE).saturating_sub(started.elapsed()));
        writer.run(&format!("{} INSERT INTO stamps DEFAULT VALUES", insert(number % TABLES, rows)))?;
    }
    let last = writer.value("SELECT max(id) FROM stamps")?;
    subscriber.wait_until(&format!("SELECT EXISTS (SELECT FROM stamps WHERE id = {last})"))
}
