//! Each phase against each fault, at named points. `make test` has one cell of each phase, and `make test-all` all.

mod fault_test;
mod full_disk;
mod lost_writes;
mod soak;

use anyhow::{Context, Result};
use pg_cdc_fail_points::Point;

use self::fault_test::{FAULTS, Fault, FaultTest, Scene, servers};
use crate::stage::is_thorough;

tag_module!(NotRemote, "they choose their own kind of publisher");

const ENABLING: &[Scene] = &[Scene::EnableDatabase, Scene::EnableTable];
const SNAPSHOT: &[Scene] = &[Scene::Snapshot];
const STREAMING: &[Scene] = &[
    Scene::Stream(Some(Point::BatchWritten)),
    Scene::Stream(Some(Point::BatchCommitted)),
    Scene::Stream(Some(Point::Applied)),
    Scene::Stream(Some(Point::ApplyCommitted)),
];
const LARGE: &[Scene] =
    &[Scene::Large(Point::AppliedAhead), Scene::Large(Point::BatchWritten), Scene::Large(Point::TakenOver)];
const SCHEMA_CHANGE: &[Scene] = &[Scene::Alter(Point::RouteAdopted), Scene::Alter(Point::Altered), Scene::Rewrite];
const CLEANUP: &[Scene] = &[Scene::Cleanup(Point::HistoryCleaned), Scene::Cleanup(Point::QueuesCleaned)];
const REPAIR: &[Scene] = &[Scene::Repair];

fn row(phase: &[Scene], usual: Fault) -> Result<()> {
    let servers = servers()?;
    let mut test = FaultTest::new(&servers)?;
    for fault in FAULTS.into_iter().filter(|&fault| fault == usual || is_thorough()) {
        for &scene in phase {
            println!("{fault:?} in {scene:?}");
            test.play(scene, fault).and_then(|()| test.check()).with_context(|| format!("{fault:?} in {scene:?}"))?;
        }
    }
    Ok(())
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn while_enabling() -> Result<()> {
    row(ENABLING, Fault::PublisherCrashed)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn in_a_snapshot() -> Result<()> {
    row(SNAPSHOT, Fault::ReplyLost)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn while_streaming() -> Result<()> {
    row(STREAMING, Fault::SubscriberCrashed)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
#[tag(NotOrdered, "that applies nothing before its turn")]
fn in_a_large_transaction() -> Result<()> {
    row(LARGE, Fault::WorkerKilled)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn in_a_schema_change() -> Result<()> {
    row(SCHEMA_CHANGE, Fault::ConnectionCut)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn in_cleanup() -> Result<()> {
    row(CLEANUP, Fault::WorkerKilled)
}

#[test]
#[tag(MainPath, "it is the only check of faults in this phase")]
fn in_a_repair() -> Result<()> {
    row(REPAIR, Fault::AgentKilled)
}
