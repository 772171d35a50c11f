//! Finding a subscriber's position inside a segment, for `cdc_internal.queue_at()`.

use pg_cdc_protocol::segment::{Entry, Segment};
use pg_cdc_protocol::{FormatError, Lsn};

/// The first transaction after `applied`, and what the queue's head was before it, as JSON.
pub fn first_after(stored: &[u8], applied: Lsn) -> Result<Option<String>, FormatError> {
    let segment = Segment::decode(stored)?;
    let (mut head, mut first_time) = (segment.before, None);
    for entry in segment.entries() {
        match entry? {
            Entry::Transaction(transaction) if transaction.lsn > applied => {
                let found = serde_json::json!({
                    "lsn": transaction.lsn.to_string(),
                    "since_2000": format!("{} microseconds", transaction.commit_time),
                    "first_since_2000": format!("{} microseconds", first_time.unwrap_or(transaction.commit_time)),
                    "transactions_before": head.transactions,
                    "commands_before": head.commands,
                    // Nothing can be said of a position that lies before this segment.
                    "mark": (head.last_lsn <= applied).then_some(head.last_commit_time),
                });
                return Ok(Some(found.to_string()));
            }
            Entry::Time(_) => {}
            entry => {
                first_time = if let Entry::Relay(relay) = entry { Some(relay.first_time) } else { None };
                head.advance(&entry);
            }
        }
    }
    Ok(None)
}
