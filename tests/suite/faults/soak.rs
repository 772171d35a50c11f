//! `make soak`: random cells of the matrix, one after the other on the same servers.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

use super::fault_test::{FAULTS, FaultTest, Scene, servers};
use super::{CLEANUP, ENABLING, LARGE, REPAIR, SCHEMA_CHANGE, SNAPSHOT, STREAMING};

/// The load stops for a whole check after so many faults.
const ROUND: u64 = 20;

#[test]
#[tag(Soak, "it takes ten minutes")]
fn random_faults_lose_and_double_nothing() -> Result<()> {
    let number = |name, default| std::env::var(name).map_or(Ok(default), |text| text.parse::<u64>());
    let (seed, count) = (number("PG_CDC_SEED", 1)?, number("PG_CDC_FAULTS", 500)?);
    ensure!(count > 0, "PG_CDC_FAULTS asks for no fault");
    let anywhere = &[Scene::Stream(None); 4];
    let scenes =
        [ENABLING, SNAPSHOT, STREAMING, STREAMING, LARGE, SCHEMA_CHANGE, SCHEMA_CHANGE, CLEANUP, REPAIR, anywhere]
            .concat();

    let (servers, started) = (servers()?, Instant::now());
    let (mut test, mut random, mut tally) =
        (FaultTest::new(&servers)?, fastrand::Rng::with_seed(seed), BTreeMap::new());
    for number in 1..=count {
        let (scene, fault) = (scenes[random.usize(..scenes.len())], FAULTS[random.usize(..FAULTS.len())]);
        let place = || format!("seed {seed}, fault {number}: {fault:?} in {scene:?}");
        test.play(scene, fault).with_context(place)?;
        *tally.entry(format!("{fault:?}")).or_insert(0) += 1;
        if number % ROUND == 0 || number == count {
            let transactions = test.check().with_context(place)?;
            println!("{number} faults, {transactions} transactions, {:.0?}: all equal", started.elapsed());
        }
    }
    println!("seed {seed}: {tally:?}");
    Ok(())
}
