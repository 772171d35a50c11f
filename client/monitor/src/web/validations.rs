//! Validations that were started from a page. They go on when that is closed.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::Instant;

use futures_util::future::LocalBoxFuture;
use pgcdc_delivery::validation::Report;
use pgcdc_error::Result;
use tokio_util::task::LocalPoolHandle;

/// Does what `pgcdc validate` does, for the subscription of this name.
pub type Validate = Arc<dyn Fn(String) -> LocalBoxFuture<'static, Result<Report>> + Send + Sync>;

pub struct Validation {
    pub started: Instant,
    /// Empty while it runs.
    pub outcome: OnceLock<Result<Report>>,
}

pub struct Validations {
    validate: Validate,
    thread: LocalPoolHandle,
    last: Mutex<HashMap<String, Arc<Validation>>>,
}

impl Validations {
    pub fn new(validate: Validate) -> Self {
        Self { validate, thread: LocalPoolHandle::new(1), last: Mutex::default() }
    }

    /// Starts one, unless one is running.
    pub fn start(&self, subscription: &str) {
        let mut last = self.lock();
        if last.get(subscription).is_none_or(|validation| validation.outcome.get().is_some()) {
            let validation = Arc::new(Validation { started: Instant::now(), outcome: OnceLock::new() });
            last.insert(subscription.into(), Arc::clone(&validation));
            let (validate, name) = (Arc::clone(&self.validate), subscription.into());
            self.thread.spawn_pinned(async move || _ = validation.outcome.set(validate(name).await));
        }
    }

    pub fn last(&self, subscription: &str) -> Option<Arc<Validation>> {
        self.lock().get(subscription).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<String, Arc<Validation>>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
