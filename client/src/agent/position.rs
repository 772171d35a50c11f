//! The subscriber's own record of what it has, in schema `pgcdc` there.
//!
//! The position moves in the transaction that applies the changes, so the two cannot disagree, and a
//! commit whose reply was lost is simply seen at the next start. Each such transaction first locks the
//! row and finds it unmoved, which is all the fence that a second agent needs.

use pg_cdc_protocol::{Lsn, Transaction, Xid};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::error::SqlState;

use super::distributor::{Meeting, Standing, Subscription};
use crate::Failure;
use crate::session::Session;

/// The version of the tables in `position.sql`, and of the JSON in them.
const FORMAT: i32 = 1;

#[derive(Deserialize)]
pub struct Position {
    id: String,
    pub epoch: String,
    /// The number of commits so far.
    turn: i64,
    /// Every transaction of the publication up to this one is on the subscriber.
    pub applied_lsn: Lsn,
    /// The commit time of the last of them, which tells it from any other that a restored publisher gave that LSN.
    mark: i64,
    /// So is every later one that this sees.
    sight: Sight,
    /// What the distributor recorded once the snapshot had been read.
    witness: String,
}

/// Which transactions a snapshot of the publisher sees.
#[derive(Clone, Serialize, Deserialize)]
pub struct Sight {
    /// Transactions from this id on had not ended.
    xmax: Xid,
    /// Nor had these.
    running: Vec<Xid>,
    /// Nor any that commits from here on, whatever its id.
    horizon_lsn: Lsn,
}

impl Sight {
    pub fn sees(&self, Transaction { lsn, xid, .. }: Transaction) -> bool {
        lsn < self.horizon_lsn && xid < self.xmax && !self.running.contains(&xid)
    }
}

impl Position {
    /// `None` where the subscriber has never had a snapshot. It needs a transaction.
    pub async fn read(subscriber: &Session, subscription: &Subscription) -> Result<Option<Self>, Failure> {
        Self::select(subscriber, subscription, "").await
    }

    /// The same, once whoever is moving it has committed. Nobody else moves it until this transaction ends.
    pub async fn seize(subscriber: &Session, subscription: &Subscription) -> Result<Option<Self>, Failure> {
        Self::select(subscriber, subscription, "FOR UPDATE").await
    }

    async fn select(subscriber: &Session, subscription: &Subscription, lock: &str) -> Result<Option<Self>, Failure> {
        if !tables_exist(subscriber).await? {
            return Ok(None);
        }
        // All subscriptions share the tables.
        let sql = format!("SELECT to_json(max(format)) FROM pgcdc.subscriptions WHERE format <> {FORMAT}");
        if let Some(format) = subscriber.read::<Option<i32>>(&sql, &[]).await? {
            let message = format!("the subscriber's position has format {format}, and this pgcdc reads {FORMAT}");
            return Err(Failure::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint("Upgrade pgcdc."));
        }
        let sql = format!("SELECT to_json(s) FROM pgcdc.subscriptions s WHERE id = $1::uuid {lock}");
        subscriber.read(&sql, &[&subscription.id]).await
    }

    /// Makes the tables if they are missing.
    pub async fn prepare(subscriber: &Session) -> Result<(), Failure> {
        if !tables_exist(subscriber).await? {
            subscriber.run(include_str!("position.sql")).await.map_err(|failure| {
                failure
                    .context("could not create schema pgcdc on the subscriber")
                    .hint("The agent keeps its position there, for which its role needs CREATE on the database.")
            })?;
        }
        Ok(())
    }

    /// Records a snapshot, in the transaction that loads it.
    pub async fn create(
        subscriber: &Session,
        subscription: &Subscription,
        meeting: &Meeting,
        witness: &str,
    ) -> Result<(), Failure> {
        let row = json!({
            "id": subscription.id, "format": FORMAT, "name": subscription.name, "epoch": subscription.epoch, "turn": 0,
            "applied_lsn": meeting.start_lsn, "mark": meeting.mark, "sight": meeting.sight, "witness": witness,
        });
        let sql = "INSERT INTO pgcdc.subscriptions AS s SELECT * FROM json_populate_record(NULL::pgcdc.subscriptions, $1::json)
                   ON CONFLICT (id) DO UPDATE SET (epoch, turn, applied_lsn, mark, sight, witness)
                       = (excluded.epoch, s.turn + 1, excluded.applied_lsn, excluded.mark, excluded.sight, excluded.witness)";
        subscriber.read(sql, &[&row.to_string()]).await
    }

    /// Whether the subscriber has this transaction, by the stream or by a snapshot.
    pub fn has(&self, transaction: Transaction) -> bool {
        transaction.lsn <= self.applied_lsn || self.sight.sees(transaction)
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.epoch, self.turn) == (&other.epoch, other.turn)
    }

    /// Opens a transaction on the subscriber, unless another agent has been there or is there still.
    pub async fn begin(&self, subscriber: &Session) -> Result<(), Failure> {
        let sql = "SELECT to_json(turn) FROM pgcdc.subscriptions WHERE id = $1::uuid FOR UPDATE";
        let id = [self.id.as_str()];
        let locked = tokio::try_join!(
            biased;
            subscriber.begin(),
            subscriber.run("SET LOCAL lock_timeout = '5s'"),
            subscriber.read::<Option<i64>>(sql, &id),
            // A statement that is planned while its table is small must still use the key when it is not.
            subscriber.run("SET LOCAL lock_timeout = 0; SET LOCAL enable_seqscan = off"),
        );
        match locked {
            Ok(((), (), turn, ())) => (turn == Some(self.turn)).then_some(()).ok_or_else(overtaken),
            Err(failure) if failure.is(&SqlState::LOCK_NOT_AVAILABLE) => Err(Failure::new(
                &SqlState::LOCK_NOT_AVAILABLE,
                "another agent, or pgcdc validate, has a transaction open on the subscriber",
            )
            .hint("If that one hangs, end it, or end its session there with pg_terminate_backend().")),
            Err(failure) => Err(failure),
        }
    }

    /// Commits it, with the position moved past `last`, and with all that `sight` sees applied.
    pub async fn commit(
        &mut self,
        subscriber: &Session,
        last: Option<Transaction>,
        sight: Option<Sight>,
    ) -> Result<(), Failure> {
        let sql = "UPDATE pgcdc.subscriptions SET turn = turn + 1, applied_lsn = $2::pg_lsn, mark = $3::bigint,
                                                  sight = coalesce(nullif($4, 'null')::json, sight) WHERE id = $1::uuid";
        let (lsn, mark) = last.map_or((self.applied_lsn, self.mark), |last| (last.lsn, last.commit_time));
        let arguments = [&self.id, &lsn.to_string(), &mark.to_string(), &json!(sight).to_string()];
        let arguments = arguments.map(String::as_str);
        tokio::try_join!(biased; subscriber.run("SET LOCAL ROLE NONE"), subscriber.read::<()>(sql, &arguments), subscriber.commit())?;
        (self.turn, self.applied_lsn, self.mark) = (self.turn + 1, lsn, mark);
        if let Some(sight) = sight {
            self.sight = sight;
        }
        Ok(())
    }

    /// Fails if the subscriber has transactions that the publisher no longer knows of, or lacks some below its LSN.
    pub fn check_against(&self, standing: &Standing) -> Result<(), Failure> {
        let has_mark = self.applied_lsn <= standing.max_lsn && standing.mark.is_none_or(|mark| mark == self.mark);
        if has_mark && standing.witnesses.contains(&self.witness) {
            return Ok(());
        }
        let message =
            format!("the publisher has been restored to a point before the subscriber's, {}", self.applied_lsn);
        Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).needing_snapshot())
    }
}

/// The error for losing a race with a second agent.
pub fn overtaken() -> Failure {
    Failure::new(&SqlState::T_R_SERIALIZATION_FAILURE, "another agent has moved the subscriber's position")
}

/// Whoever owns the schema can have code run by those who write to it, so it must not be a lesser role.
async fn tables_exist(subscriber: &Session) -> Result<bool, Failure> {
    let sql = "SELECT json_build_array(rolname, pg_has_role(rolname, current_user, 'USAGE'),
                                       EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'subscriptions'))
               FROM pg_namespace n JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'pgcdc'";
    match subscriber.read::<Option<(String, bool, bool)>>(sql, &[]).await? {
        None => Ok(false),
        Some((_, true, has_tables)) => Ok(has_tables),
        Some((owner, false, _)) => {
            let message =
                format!("schema pgcdc on the subscriber belongs to {owner}, who has fewer rights than the agent");
            Err(Failure::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(format!(
                "Connect to the subscriber as {owner}, or check what the schema holds and change its owner."
            )))
        }
    }
}
