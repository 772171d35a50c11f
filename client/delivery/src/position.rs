//! How far a subscriber is, and whether this publisher is the one that may take it further.
//!
//! A subscriber cannot tell a publisher that is gone for good from one that is out of reach, nor a restored database
//! that replaces its original from one that runs beside it. So a person says which it is, with
//! `cdc.take_over_subscriber()`.

use pg_cdc_protocol::documents::{PublisherIdentity, Subscription, SubscriptionState, VersionVector, Visibility};
use pg_cdc_protocol::{Lsn, Transaction};
use pgcdc_error::{Error, Result, SqlState, literal};
use serde::{Deserialize, Serialize};

use crate::source::Source;

/// The subscriber's own record of what it has. It moves in the transaction that applies the changes, so the two cannot
/// disagree, and a commit whose reply was lost is simply seen at the next start.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// The subscription's, when the snapshot was taken.
    pub epoch: String,
    /// Every transaction of the publication up to this one is on the subscriber.
    pub applied_lsn: Lsn,
    /// The commit time of the last of them, which tells it from any other that a restored publisher gave that LSN.
    pub mark: i64,
    /// Every later transaction that this sees is there too, by a snapshot.
    pub visibility: Visibility,
    /// What the distributor recorded once the snapshot had been read.
    pub snapshot_id: String,
    /// Who has brought the subscriber here.
    pub feeder: Feeder,
    /// What the publisher had of other nodes' changes at that point. Only a node keeps it.
    #[serde(skip)]
    pub seen: VersionVector,
}

/// What a subscriber knows of the publisher behind a subscription.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Feeder {
    /// `None` until an agent later than 0.1.0 has served it.
    pub publisher: Option<PublisherIdentity>,
    /// That of its definitions, which stands in until then.
    pub installation: Option<String>,
    /// From then on the subscriber's rows are the application's.
    pub cut_over_at: Option<String>,
}

impl Feeder {
    /// Whether it is the publisher of `state`, or a person has told that one to take its place.
    pub fn yields_to(&self, state: &SubscriptionState) -> bool {
        let is_same = match &self.publisher {
            Some(recorded) => state.is_of(recorded),
            None => self.installation.iter().all(|installation| *installation == state.publisher.installation),
        };
        state.may_take_over || is_same && self.cut_over_at.is_none()
    }

    /// What follows the word "publisher" in a message.
    pub fn shown(&self) -> String {
        self.publisher.as_ref().map_or_else(String::new, |publisher| format!(" ({})", publisher.shown))
    }
}

impl Position {
    /// One that no subscription's epoch matches, for a sink that must commit something before its snapshot.
    pub fn before_snapshot() -> Self {
        let nil = "00000000-0000-0000-0000-000000000000";
        Self { epoch: nil.into(), snapshot_id: nil.into(), ..Self::default() }
    }

    /// Whether the subscriber has this transaction, by the stream or by a snapshot.
    pub(crate) fn has(&self, transaction: Transaction) -> bool {
        transaction.lsn <= self.applied_lsn || self.visibility.sees(transaction)
    }

    /// Fails if the subscriber has transactions that the publisher no longer knows of, or lacks some below its LSN.
    pub fn check_against(&self, state: &SubscriptionState, subscription: &Subscription) -> Result<()> {
        let has_mark = self.applied_lsn <= state.max_lsn && state.mark.is_none_or(|mark| mark == self.mark);
        if has_mark && state.snapshot_ids.contains(&self.snapshot_id) {
            return Ok(());
        }
        let message =
            format!("the publisher has been restored to a point before the subscriber's, {}", self.applied_lsn);
        let error = Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        if self.feeder.publisher.iter().all(|earlier| state.is_of(earlier)) {
            return Err(error.needing_snapshot());
        }
        let name = literal(&subscription.name);
        Err(error.remedy(format!(
            "The original may still be in use, so cdc.reinitialize_subscription({name}) will not do. If this database \
             has replaced it, CALL cdc.take_over_subscriber({name}) has the tables copied again."
        )))
    }

    /// Fails once the subscriber's rows are the application's.
    pub fn refuse_cut_over(&self, subscription: &Subscription) -> Result<()> {
        let Some(time) = &self.feeder.cut_over_at else { return Ok(()) };
        let name = literal(&subscription.name);
        let message = format!("the subscriber was cut over at {time}, and takes no more changes");
        Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).remedy(format!(
            "cdc.browse_commands({name}) shows what has been written here since. Carry over what is needed, and \
             CALL cdc.drop_subscription({name}). To undo the cutover instead, CALL cdc.take_over_subscriber({name}), \
             which replaces the subscriber's rows."
        )))
    }

    /// Fails unless the source may replace this position with a new snapshot.
    pub(crate) async fn refuse_other_publisher(&self, source: &impl Source) -> Result<()> {
        if self.feeder.yields_to(&source.state(self.applied_lsn).await?) {
            return Ok(());
        }
        self.refuse_cut_over(source.subscription())?;
        let (name, publisher) = (literal(&source.subscription().name), self.feeder.shown());
        let message = format!(
            "the subscriber belongs to another publisher{publisher}: \
             this database is a copy of that one, or was restored, upgraded or promoted"
        );
        Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).remedy(format!(
            "Nothing was changed. If that one is still in use, CALL cdc.drop_subscription({name}) here, or give it \
             another subscriber with cdc.alter_subscription(). If this one has replaced it, CALL \
             cdc.take_over_subscriber({name})."
        )))
    }
}

/// The error for losing a race with a second agent.
pub fn overtaken() -> Error {
    Error::new(&SqlState::T_R_SERIALIZATION_FAILURE, "another agent has moved the subscriber's position")
}
