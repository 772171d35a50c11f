//! `pgcdc log-reader`: it feeds a distributor from a publisher that does not have the extension.
//!
//! It takes its errands from the `distributor`, prepares the `publisher`, and has a `feed` of batches read from a
//! walsender. `reading` hands each to the same ingest that a worker runs, and then confirms it. The distributor's
//! stored position is the only state, so a log reader can be killed, moved or run twice at any time.

mod distributor;
mod feed;
mod overlap;
mod publisher;
mod reading;

use std::time::Duration;

use tokio_postgres::error::SqlState;
use tracing::{error, info, warn};

use self::distributor::{Errands, Mode, Post};
use self::publisher::Publisher;
pub(crate) use self::publisher::parse_address;
use self::reading::Reading;
use crate::Failure;
use crate::agent::delivery::Backoff;
use crate::agent::distributor::Distributor;
use crate::connection::Target;

/// Between two looks at a distributor that has nothing for us to do.
const NAP: Duration = Duration::from_millis(200);

/// Why reading has ended.
enum Stop {
    /// The log after our position cannot be had, for this reason.
    Fault(String),
    Failure(Failure),
}

impl<E: Into<Failure>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Failure(error.into())
    }
}

/// Runs until the database is disabled or, with `once`, until it has all that committed before the call.
pub async fn run(address: &Target, once: bool) -> Result<(), Failure> {
    if once {
        let post = Post::connect(address).await?;
        post.errands().await?.require_any()?;
        while !catch_up(address).await? {
            info!("another log reader is running, so this one waits for it");
            let distributor = Distributor::connect(address).await?;
            // With only former publishers to leave, there is no capture to wait for.
            let captured =
                if distributor.remote().await?.is_some() { distributor.wait_for_reader().await? } else { None };
            distributor.close().await;
            if captured.is_some() {
                break;
            }
            tokio::time::sleep(NAP).await;
        }
        return post.raise_refusal().await;
    }

    let (mut backoff, mut has_connected) = (Backoff::default(), false);
    loop {
        let failure = match Post::connect(address).await {
            Ok(post) => {
                (has_connected, backoff) = (true, Backoff::default());
                match serve(&post, address).await {
                    Ok(()) => return post.resign().await,
                    Err(failure) => failure,
                }
            }
            Err(failure) => failure,
        };
        if !failure.is_transient() || failure.is_mistyped() && !has_connected {
            return Err(failure);
        }
        warn!("{}", failure.context("distributor"));
        backoff.wait().await;
    }
}

/// One run. False, having done nothing, where another log reader is running.
pub(crate) async fn catch_up(address: &Target) -> Result<bool, Failure> {
    /// How often a slot that is still in use, or a deadlock, may make it start again.
    const TRIES: u32 = 25;
    let post = Post::connect(address).await?;
    if !post.claim().await? {
        return post.resign().await.map(|()| false);
    }
    let outcome = async {
        for tries in 1.. {
            let errands = post.errands().await?;
            let left = leave_former(&post, &errands).await;
            let Some(assignment) = &errands.publisher else { return left };
            match attempt(&post, assignment, None).await {
                Ok(()) => return left,
                Err(failure) if tries < TRIES && is_momentary(&failure) => tokio::time::sleep(NAP).await,
                Err(failure) => return Err(failure),
            }
        }
        Ok(())
    };
    let outcome = outcome.await;
    let resigned = post.resign().await;
    outcome.and(resigned).map(|()| true)
}

fn is_momentary(failure: &Failure) -> bool {
    failure.is(&SqlState::OBJECT_IN_USE) || failure.sqlstate().starts_with("40")
}

/// Only the distributor's failures end it. Those of the publisher are recorded, and tried again for ever.
async fn serve(post: &Post, address: &Target) -> Result<(), Failure> {
    post.errands().await?.require_any()?;
    if !post.claim().await? {
        info!("another log reader is running, so this one stands by");
        while !post.claim().await? {
            tokio::time::sleep(5 * NAP).await;
        }
    }
    let (mut backoff, mut last) = (Backoff::default(), String::new());
    loop {
        let errands = post.errands().await?;
        let left = leave_former(post, &errands).await;
        let Some(assignment) = &errands.publisher else {
            info!("the distributor has been disabled");
            return left;
        };
        left.unwrap_or_else(|failure| warn!("{failure}"));
        if assignment.mode == Mode::Paused {
            tokio::time::sleep(NAP).await;
            continue;
        }
        let started = tokio::time::Instant::now();
        let Err(failure) = attempt(post, assignment, Some(address)).await else { continue };
        if started.elapsed() > Duration::from_secs(10) {
            (backoff, last) = (Backoff::default(), String::new());
        }
        if failure.is_again() {
            continue;
        } else if std::mem::replace(&mut last, failure.to_string()) != last {
            if failure.is_transient() || is_momentary(&failure) { warn!("{failure}") } else { error!("{failure}") }
        }
        tokio::select! {
            () = backoff.wait() => {}
            changed = post.await_change(assignment, NAP) => changed?,
        }
    }
}

/// Reads until the errands change, or with no `daemon` (the distributor's address) until it has caught up.
async fn attempt(post: &Post, assignment: &distributor::Assignment, daemon: Option<&Target>) -> Result<(), Failure> {
    let not_now = |message, hint| Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint);
    let restart = "History up to cdc.get_max_lsn() is still readable. CALL cdc.restart_capture() on the distributor records the gap and goes on.";
    let outcome = match assignment.mode {
        Mode::Paused => return Err(not_now("capture is paused".into(), "CALL cdc.resume_capture() resumes it.")),
        Mode::Copied => {
            let message = "capture cannot go on: the distributor is a copy, or was restored, upgraded or promoted";
            return Err(not_now(message.into(), restart));
        }
        Mode::Starting | Mode::Reading => async { Reading::start(post, assignment).await?.run(daemon).await }.await,
    };
    let (failure, fault) = match outcome {
        Ok(()) => return Ok(()),
        Err(Stop::Failure(failure)) if failure.is_again() => return Err(failure),
        Err(Stop::Failure(failure)) => (failure, None),
        Err(Stop::Fault(fault)) => {
            (not_now(format!("capture cannot go on: {}", fault.trim_end_matches('.')), restart), Some(fault))
        }
    };
    // If the distributor is what has failed, whoever called will find that out.
    let _ = post.fail(&assignment.slot_name, &failure, fault.as_deref()).await;
    Err(failure)
}

/// Removes what we have on the publishers that `disable_db` has given up.
async fn leave_former(post: &Post, errands: &Errands) -> Result<(), Failure> {
    let mut outcome = Ok(());
    for former in &errands.former {
        let left = async { Publisher::connect(&former.address).await?.leave(former).await }.await;
        post.note_leaving(&former.slot_name, left.as_ref().err()).await?;
        match left {
            Ok(()) => info!("removed slot {} and all else of pg_cdc from the publisher", former.slot_name),
            Err(failure) => {
                let hint = "Run this again when it can be reached, or run CALL cdc.remove_pg_cdc() there.";
                let left =
                    format!("slot {}, publication pg_cdc, and schemas cdc and cdc_internal are left", former.slot_name);
                outcome = Err(failure.context(left).with_only_hint(hint.into()));
            }
        }
    }
    outcome
}
