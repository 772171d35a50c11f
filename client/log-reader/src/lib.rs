//! `pgcdc log-reader`: it feeds a distributor from a publisher that does not have the extension.
//!
//! It takes its requests from the distributor, prepares the `publisher`, and has a `feed` of batches read from a
//! walsender. `reading` hands each to the same ingest that a worker runs, and then confirms it. The distributor's
//! stored position is the only state, so a log reader can be killed, moved or run twice at any time.

#![forbid(unsafe_code)]

mod feed;
mod overlap;
mod publisher;
mod reading;
mod stop;

use std::time::Duration;

use pg_cdc_protocol::documents::{Assignment, CaptureMode, Requests};
use pgcdc_connection::Target;
use pgcdc_distributor::{Distributor, LogReaderSession};
use pgcdc_error::retry::{Backoff, despite_outages, despite_races};
use pgcdc_error::{Error, Result, Retry, SqlState};
use tracing::{error, info, warn};

use self::publisher::Publisher;
use self::reading::Reading;
use self::stop::Stop;

/// Between two looks at a distributor that has nothing for us to do.
const NAP: Duration = Duration::from_millis(200);

/// Runs until the database is disabled or, with `once`, until it has all that committed before the call.
pub async fn run(address: &Target, once: bool) -> Result<()> {
    if once {
        let distributor = LogReaderSession::connect(address).await?;
        require_publisher(&distributor).await?;
        while !catch_up(address).await? {
            info!("another log reader is running, so this one waits for it");
            let waiter = Distributor::connect(address).await?;
            // With only former publishers to leave, there is no capture to wait for.
            let captured = if waiter.remote().await?.is_some() { waiter.wait_for_reader().await? } else { None };
            waiter.close().await;
            if captured.is_some() {
                break;
            }
            tokio::time::sleep(NAP).await;
        }
        return distributor.raise_refusal().await;
    }

    let connect = async || LogReaderSession::connect(address).await.map_err(|error| error.context("distributor"));
    despite_outages(connect, async |distributor| {
        serve(&distributor, address).await?;
        distributor.resign().await
    })
    .await
}

/// One run. False, having done nothing, where another log reader is running.
pub async fn catch_up(address: &Target) -> Result<bool> {
    let distributor = LogReaderSession::connect(address).await?;
    if !distributor.claim().await? {
        return distributor.resign().await.map(|()| false);
    }
    let outcome = despite_races(async || {
        let requests = distributor.requests().await?;
        let left = leave_former(&distributor, &requests).await;
        match &requests.publisher {
            Some(assignment) => attempt(&distributor, assignment, None).await.map(|()| left),
            None => Ok(left),
        }
    });
    let outcome = outcome.await.flatten();
    let resigned = distributor.resign().await;
    outcome.and(resigned).map(|()| true)
}

async fn require_publisher(distributor: &LogReaderSession) -> Result<()> {
    let Requests { publisher, former, .. } = distributor.requests().await?;
    if publisher.is_some() || !former.is_empty() {
        return Ok(());
    }
    let hint = "CALL cdc.enable_db(publisher => '...') gives it one. \
                A database that captures its own tables needs no pgcdc log-reader.";
    Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "this database has no remote publisher").hint(hint))
}

/// Only the distributor's failures end it. Those of the publisher are recorded, and tried again for ever.
async fn serve(distributor: &LogReaderSession, address: &Target) -> Result<()> {
    require_publisher(distributor).await?;
    if !distributor.claim().await? {
        info!("another log reader is running, so this one stands by");
        while !distributor.claim().await? {
            tokio::time::sleep(5 * NAP).await;
        }
    }
    let (mut backoff, mut last) = (Backoff::default(), String::new());
    loop {
        let requests = distributor.requests().await.map_err(|error| error.context("distributor"))?;
        let left = leave_former(distributor, &requests).await;
        let Some(assignment) = &requests.publisher else {
            info!("the distributor has been disabled");
            return left;
        };
        left.unwrap_or_else(|error| warn!("{error}"));
        if assignment.mode == CaptureMode::Paused {
            tokio::time::sleep(NAP).await;
            continue;
        }
        let started = tokio::time::Instant::now();
        let Err(error) = attempt(distributor, assignment, Some(address)).await else { continue };
        if started.elapsed() > Duration::from_secs(10) {
            (backoff, last) = (Backoff::default(), String::new());
        }
        if error.retry() == Retry::AtOnce {
            continue;
        } else if std::mem::replace(&mut last, error.to_string()) != last {
            if error.is_transient() { warn!("{error}") } else { error!("{error}") }
        }
        tokio::select! {
            () = backoff.wait() => {}
            changed = distributor.await_change(assignment, NAP) => changed.map_err(|error| error.context("distributor"))?,
        }
    }
}

/// Reads until the requests change, or with no `daemon` (the distributor's address) until it has caught up.
async fn attempt(distributor: &LogReaderSession, assignment: &Assignment, daemon: Option<&Target>) -> Result<()> {
    let not_now = |message, hint| Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint);
    let restart = "History up to cdc.get_max_lsn() is still readable. CALL cdc.restart_capture() on the distributor \
                   records the gap and goes on.";
    let outcome = match assignment.mode {
        CaptureMode::Paused => {
            return Err(not_now("capture is paused".into(), "CALL cdc.resume_capture() resumes it."));
        }
        CaptureMode::Copied => {
            let message = "capture cannot go on: the distributor is a copy, or was restored, upgraded or promoted";
            return Err(not_now(message.into(), restart));
        }
        CaptureMode::Starting | CaptureMode::Reading => {
            async { Reading::start(distributor, assignment).await?.run(daemon).await }.await
        }
    };
    let (error, fault) = match outcome {
        Ok(()) => return Ok(()),
        Err(Stop::Error(error)) if error.retry() == Retry::AtOnce => return Err(error),
        // The slot is in use until the walsender of the last attempt has gone.
        Err(Stop::Error(error)) => (error.retry_if(&SqlState::OBJECT_IN_USE, Retry::Soon), None),
        Err(Stop::Fault(fault)) => {
            (not_now(format!("capture cannot go on: {}", fault.trim_end_matches('.')), restart), Some(fault))
        }
    };
    // If the distributor is what has failed, whoever called will find that out.
    let _ = distributor.fail(&assignment.slot_name, &error, fault.as_deref()).await;
    Err(error)
}

/// Removes what we have on the publishers that `disable_db` has given up.
async fn leave_former(distributor: &LogReaderSession, requests: &Requests) -> Result<()> {
    let mut outcome = Ok(());
    for former in &requests.former {
        let left = async { Publisher::connect(&former.address).await?.leave(former).await }.await;
        distributor.note_leaving(&former.slot_name, left.as_ref().err()).await?;
        match left {
            Ok(()) => info!("removed slot {} and all else of pg_cdc from the publisher", former.slot_name),
            Err(error) => {
                let hint = "Run this again when it can be reached, or run CALL cdc.remove_pg_cdc() there.";
                let left =
                    format!("slot {}, publication pg_cdc, and schemas cdc and cdc_internal are left", former.slot_name);
                outcome = Err(error.context(left).remedy(hint));
            }
        }
    }
    outcome
}
