//! Work on several threads whose results come out in order, with a bounded number in between.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Mutex, PoisonError};

use pgcdc_error::{Error, Result};
use tokio::runtime::Handle;

use crate::error::bad_input;

/// Blocks one of the engine's threads on a socket, which the runtime serves.
pub fn wait<T>(work: impl Future<Output = T>) -> T {
    Handle::current().block_on(work)
}

/// Decoders have been known to panic at damaged input.
pub fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let message = format!("could not go on: {}", cause.unwrap_or("an internal error"));
        Err(bad_input(message, "The source may be damaged. If other programs read it, this is a bug in pgcdc."))
    })
}

/// Has `jobs` threads `work` on the parts, and gives `take` their results as if one had done it all.
///
/// A part may be `ahead` results ahead of `take`. With no jobs, everything is done on this thread. The first error
/// in that order ends it, so the same input always gives the same error.
pub fn in_order<P, R: Send>(
    (jobs, ahead): (usize, usize),
    mut parts: impl Iterator<Item = Result<P>> + Send,
    work: impl Fn(P, &mut dyn FnMut(R) -> Result<()>) -> Result<()> + Sync,
    mut take: impl FnMut(R) -> Result<()>,
) -> Result<()> {
    if jobs == 0 {
        return parts.try_for_each(|part| work(part?, &mut take));
    }
    let (enqueue, queue) = sync_channel(jobs);
    let (supply, runtime) = (Mutex::new(Some((parts, enqueue))), Handle::current());
    let next = || -> Option<(Result<P>, SyncSender<Result<R>>)> {
        let mut supply = supply.lock().unwrap_or_else(PoisonError::into_inner);
        let (mut parts, enqueue) = supply.take()?;
        let (sender, receiver) = sync_channel(ahead);
        let part = guarded(|| parts.next().transpose()).transpose()?;
        enqueue.send(receiver).ok()?;
        *supply = part.is_ok().then_some((parts, enqueue));
        Some((part, sender))
    };

    std::thread::scope(|scope| {
        for _ in 0..jobs {
            scope.spawn(|| {
                let _entered = runtime.enter();
                while let Some((part, sender)) = next() {
                    let mut give = |result| sender.send(Ok(result)).map_err(|_| Error::restart("the copy has failed"));
                    if let Err(error) = part.and_then(|part| guarded(|| work(part, &mut give))) {
                        let _ = sender.send(Err(error));
                        return;
                    }
                }
            });
        }
        queue.into_iter().flatten().try_for_each(|result| take(result?))
    })
}
