//! Finding a subscriber's position inside a segment, for `cdc.subscription_status`.

use pg_cdc_protocol::segment::{Entry, Segment};
use pg_cdc_protocol::{FormatError, Lsn};

/// The first transaction after `applied`, and the queue's totals before it, as JSON.
pub fn first_after(stored: &[u8], applied: Lsn) -> Result<Option<String>, FormatError> {
    let segment = Segment::decode(stored)?;
    let mut head = segment.before;
    for entry in segment.entries() {
        match entry? {
            Entry::Transaction(transaction) if transaction.lsn > applied => {
                let found = serde_json::json!({
                    "lsn": transaction.lsn.to_string(),
                    "since_2000": format!("{} microseconds", transaction.commit_time),
                    "transactions_before": head.transactions,
                    "commands_before": head.commands,
                });
                return Ok(Some(found.to_string()));
            }
            entry => head.advance(&entry),
        }
    }
    Ok(None)
}
