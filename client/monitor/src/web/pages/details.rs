//! What the database knows of one subscription.

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{Finding, SubscriptionStatus};
use pgcdc_distributor::Distributor;
use pgcdc_error::{Error, Result, SqlState};
use serde::{Deserialize, Serialize};

use crate::web::parts::{PAGE_SIZE, Time};

const DETAILS: &str = "
    SELECT cdc_internal.subscription_details(cdc_internal.caller(), a->>0, (a->>1)::int, (a->>2)::int, (a->>3)::int)
    FROM CAST($1 AS json) a";

/// What `cdc_internal.subscription_details()` gives.
#[derive(Serialize, Deserialize)]
pub struct Details {
    pub status: Status,
    pub is_stopped_at_transaction: bool,
    pub findings: Vec<Finding>,
    pub article_count: u64,
    pub articles: Vec<Article>,
    /// One more than a page, where there are more.
    pub events: Vec<Event>,
    pub last_validation: Option<Event>,
}

/// Its row of `cdc.subscription_status`.
#[derive(Serialize, Deserialize)]
pub struct Status {
    pub publication: String,
    pub subscriber: Option<String>,
    pub format: String,
    pub conflicts: Option<String>,
    pub last_sync_time: Option<Time>,
    pub error_lsn: Option<Lsn>,
    pub error_sqlstate: Option<String>,
    pub error_table: Option<String>,
    pub error_key: Option<String>,
    pub error_message: Option<String>,
    pub error_hint: Option<String>,
    #[serde(flatten)]
    pub figures: SubscriptionStatus,
}

#[derive(Serialize, Deserialize)]
pub struct Article {
    pub source: String,
    pub destination: String,
    pub state: String,
    pub rows_copied: Option<u64>,
    pub copied_at: Option<Time>,
    pub differences: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Event {
    pub happened_at: Time,
    pub event: String,
    pub message: String,
    pub table_name: Option<String>,
    pub key: Option<String>,
    pub caused_by: String,
}

impl Details {
    /// The pages count from 0.
    pub async fn read(distributor: &Distributor, name: &str, article_page: u32, event_page: u32) -> Result<Self> {
        distributor.look(DETAILS, (name, PAGE_SIZE, article_page, event_page)).await
    }

    /// Whether overwriting would get it going: a row is missing or in the way. Between two writers it may also be an
    /// orphan, or have missed a migration.
    pub fn has_conflict(&self) -> bool {
        let Status { conflicts, error_sqlstate, error_key, .. } = &self.status;
        let Some(code) = error_sqlstate.as_deref().map(SqlState::from_code) else { return false };
        conflicts.is_some() && [SqlState::FOREIGN_KEY_VIOLATION, SqlState::DATA_EXCEPTION].contains(&code)
            || error_key.clone().is_some_and(|key| Error::new(&code, "").in_row(key).is_conflict())
    }

    /// The transaction that can be forced or skipped.
    pub fn stopped_at(&self) -> Option<Lsn> {
        self.status.error_lsn.filter(|_| self.is_stopped_at_transaction)
    }
}
