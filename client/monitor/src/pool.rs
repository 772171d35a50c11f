//! A few lasting connections to the distributor, which requests take turns at.
//!
//! A new backend has to compile our functions, which costs it more than many requests do.

use std::sync::Arc;
use std::time::Duration;

use pgcdc_connection::Target;
use pgcdc_distributor::Distributor;
use pgcdc_error::{Error, Result, SqlState};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::timeout;
use tokio_util::task::{AbortOnDropHandle, LocalPoolHandle};

pub struct Pool {
    pub target: Target,
    patience: Duration,
    turns: Semaphore,
    idle: Mutex<Vec<Distributor>>,
    /// Work on a session cannot move between threads, as a request's own may.
    thread: LocalPoolHandle,
}

impl Pool {
    /// Work that takes longer than `patience` fails.
    pub fn new(target: Target, connections: usize, patience: Duration) -> Arc<Self> {
        let (turns, thread) = (Semaphore::new(connections), LocalPoolHandle::new(1));
        Arc::new(Self { target, patience, turns, idle: Mutex::default(), thread })
    }

    /// Where `work` is given up, its connection is closed. That ends its query too.
    pub async fn with<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl AsyncFnOnce(&Distributor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let pool = Arc::clone(self);
        let task = self.thread.spawn_pinned(async move || {
            let _turn = pool.turns.acquire().await;
            let distributor = pool.take().await?;
            let outcome = work(&distributor).await;
            if distributor.abandon_transaction().await.is_ok() {
                pool.idle.lock().await.push(distributor);
            }
            outcome
        });
        match timeout(self.patience, AbortOnDropHandle::new(task)).await {
            Ok(ended) => ended.map_err(|error| Error::new(&SqlState::INTERNAL_ERROR, error.to_string()))?,
            Err(_) => {
                let message = format!("{} did not answer within {:?}", self.target, self.patience);
                Err(Error::new(&SqlState::QUERY_CANCELED, message).hint("Try again, or ask for less."))
            }
        }
    }

    async fn take(&self) -> Result<Distributor> {
        let mut idle = self.idle.lock().await;
        idle.retain(|distributor| !distributor.is_closed());
        if let Some(distributor) = idle.pop() {
            return Ok(distributor);
        }
        drop(idle);
        Distributor::connect(&self.target).await
    }
}
