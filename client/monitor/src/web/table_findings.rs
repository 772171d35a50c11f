//! The findings that take a look at every table. The more they cost the server, the longer we keep them.

use std::time::Instant;

use pg_cdc_protocol::documents::Finding;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::Mutex;

const FINDINGS: &str = "SELECT to_json(ARRAY(SELECT f FROM cdc_internal.diagnose_tables(cdc_internal.caller()) f))";

/// We keep them for this many times as long as they took to find.
const KEEPING_FACTOR: u32 = 300;

/// The last, and until when they count.
#[derive(Default)]
pub struct TableFindings(Mutex<Option<(Value, Instant)>>);

impl TableFindings {
    /// The time that this takes does not count towards the page's.
    pub async fn read(&self, distributor: &Distributor) -> Result<Vec<Finding>> {
        let mut last = self.0.lock().await;
        let (findings, _) = match last.take_if(|(_, until)| Instant::now() < *until) {
            Some(kept) => last.insert(kept),
            None => {
                let findings = distributor.look(FINDINGS, ()).await?;
                last.insert((findings, Instant::now() + distributor.take_time_spent() * KEEPING_FACTOR))
            }
        };
        Ok(Vec::deserialize(&*findings)?)
    }
}
