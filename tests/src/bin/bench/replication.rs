//! Replication beside its peers and its floors.
//!
//! Every contender is paused while a workload runs. Then each in turn is resumed, after a checkpoint of
//! both servers, and timed until it has everything. So all of them read the very same WAL.

use anyhow::Result;
use pg_cdc_tests::{Server, major_version};

use crate::RUNS;
use crate::contender::Contender::{self, BuiltIn, Ours, OursQueued, Pglogical};
use crate::contender::{Feed, mark};
use crate::measure::{Timings, at_least, show, time};
use crate::memory::Peaks;
use crate::workload::{self, Workload};

const DECODING: &str = "floor: decoding alone";
const LOADING: &str = "floor: the net effect, from a local file";

pub struct Race {
    workload: Workload,
    subscribers: usize,
    /// The first is to be so many times as fast as the second, on PostgreSQL 15. On others it is to be ahead.
    targets: &'static [(Contender, f64, Contender)],
}

pub const SMALL: Race =
    Race { workload: workload::SMALL, subscribers: 1, targets: &[(Ours, 2.5, BuiltIn), (Ours, 1.0, Pglogical)] };
pub const FAN_OUT: Race = Race { workload: workload::SMALL, subscribers: 3, targets: &[(Ours, 2.0, BuiltIn)] };
pub const INSERT: Race = Race {
    workload: workload::INSERT,
    subscribers: 1,
    targets: &[(Ours, 1.4, BuiltIn), (Ours, 1.0, Pglogical), (OursQueued, 2.5, BuiltIn)],
};
pub const UPDATE: Race =
    Race { workload: workload::UPDATE, subscribers: 1, targets: &[(Ours, 1.3, BuiltIn), (Ours, 1.0, Pglogical)] };

pub fn run(race: &Race) -> Result<bool> {
    println!("{}, to {}; medians of {RUNS}", race.workload.description, race.subscribers);
    let (mut timings, mut peaks) = (Timings::default(), Peaks::default());
    for turn in 0..RUNS {
        run_once(race, turn, &Contender::servers()?, &mut timings, &mut peaks)?;
    }
    print!("{timings}");
    let mut is_met = peaks.are_flat();
    for &(ours, times, theirs) in race.targets.iter().filter(|(.., theirs)| theirs.is_installed()) {
        let name = format!("{}, times as fast as {}", if ours == Ours { "ours" } else { "queued" }, theirs.name());
        is_met &= at_least(
            if major_version()? == 15 { times } else { 1.0 },
            &name,
            timings.seconds(theirs.name()) / timings.seconds(ours.name()),
        );
    }
    if race.subscribers == 1 {
        show(
            "ours, times as long as the higher floor",
            timings.seconds(Ours.name()) / timings.seconds(DECODING).max(timings.seconds(LOADING)),
        );
    }
    Ok(is_met)
}

/// Each run has new servers, since pglogical keeps DROP DATABASE waiting.
fn run_once(
    race: &Race,
    turn: usize,
    [from, to]: &[Server; 2],
    timings: &mut Timings,
    peaks: &mut Peaks,
) -> Result<()> {
    let workload = &race.workload;
    let db = workload.database(from, "publisher")?;
    let template = workload.database(to, "loaded")?;
    let copy = |name: String| {
        let sql = format!("CREATE DATABASE {name} TEMPLATE loaded STRATEGY wal_log");
        to.database("postgres").run(&sql).map(|()| to.database(&name))
    };

    let is_wanted = |one: &Contender| one.is_installed() && race.targets.iter().any(|(a, _, b)| [a, b].contains(&one));
    let mut feeds = Vec::new();
    for (place, contender) in [BuiltIn, Pglogical, Ours, OursQueued].into_iter().filter(is_wanted).enumerate() {
        let subscribers =
            (0..race.subscribers).map(|n| copy(format!("subscriber_{place}_{n}"))).collect::<Result<_>>()?;
        feeds.push(contender.feed(&db, subscribers)?);
    }
    feeds.iter().rev().try_for_each(Feed::pause)?;

    let xid = db.value("SELECT pg_current_xact_id()")?;
    let (decoding, end) = (workload.run_and_decode(&db)?, mark(&db)?);
    let racing = feeds.iter().filter(|feed| feed.contender != OursQueued).count();
    feeds[..racing].rotate_left(turn % racing);
    for feed in &feeds {
        timings
            .add(feed.contender.name(), time(&[from, to], || feed.resume().and_then(|()| feed.wait_for(&end, peaks)))?);
        feed.end()?;
    }
    if race.subscribers == 1 {
        timings.add(DECODING, decoding);
        timings.add(LOADING, workload.load_net_effect(&db, &xid, &template)?);
        db.ensure_equal(&template, &workload.tables())?;
    }
    for subscriber in feeds.iter().flat_map(|feed| &feed.subscribers) {
        db.ensure_equal(subscriber, &workload.tables())?;
    }
    Ok(())
}
