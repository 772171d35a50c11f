//! The subscriber's own record of what it has, in schema `pgcdc` there.
//!
//! The position moves in the transaction that applies the changes, so the two cannot disagree, and a
//! commit whose reply was lost is simply seen at the next start. Each such transaction first locks the
//! row and finds it unmoved, which is all the fence that a second agent needs.

use std::cell::Cell;

use pg_cdc_protocol::{Lsn, Transaction, Xid};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::error::SqlState;

use super::distributor::{Meeting, Publisher, Standing, Subscription};
use super::ends::Ends;
use super::schema::{Replica, forget_upstream};
use super::snapshot::wait_for_turn;
use crate::Failure;
use crate::name::literal;
use crate::session::Session;

/// The version of the tables in `position.sql`, and of the JSON in them.
const FORMAT: i32 = 1;

#[derive(Deserialize)]
pub struct Position {
    id: String,
    name: String,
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
    /// The one that has last been found to continue this position.
    publisher: Option<Publisher>,
    cut_over_at: Option<String>,
    /// Whether the subscriber is a publisher too. Each transaction looks again.
    is_republished: Cell<bool>,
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
        // Apart, since a query that has waited for the lock would see the other table as it was before.
        let sql = format!("SELECT NULL::json FROM pgcdc.subscriptions WHERE id = $1::uuid {lock}");
        subscriber.read::<()>(&sql, &[&subscription.id]).await?;
        let sql = "SELECT to_json(found) FROM (
                       SELECT s.*, identity AS publisher, date_trunc('second', cut_over_at)::text AS cut_over_at,
                              EXISTS (SELECT FROM pg_publication WHERE pubname = 'pg_cdc') AS is_republished
                       FROM pgcdc.subscriptions s LEFT JOIN pgcdc.publishers ON subscription = id
                       WHERE id = $1::uuid) found";
        subscriber.read(sql, &[&subscription.id]).await
    }

    /// Makes the tables if they are missing.
    pub async fn prepare(subscriber: &Session) -> Result<(), Failure> {
        if !tables_exist(subscriber).await? {
            let tables = concat!(include_str!("position.sql"), include_str!("position_additions.sql"));
            subscriber.run(tables).await.map_err(|failure| {
                failure
                    .context("could not create schema pgcdc on the subscriber")
                    .hint("The agent keeps its position there, for which its role needs CREATE on the database.")
            })?;
        }
        Ok(())
    }

    /// Adds what a subscriber of release 0.1.0 lacks, in a transaction of its own.
    pub async fn upgrade(subscriber: &Session) -> Result<(), Failure> {
        let sql = "SELECT to_json(array_agg(relname::text) = '{subscriptions}') FROM pg_class
                   WHERE relnamespace = to_regnamespace('pgcdc')::oid AND relname IN ('subscriptions', 'publishers')";
        if subscriber.alone(subscriber.read::<Option<bool>>(sql, &[])).await? != Some(true) {
            return Ok(());
        }
        subscriber.begin().await?;
        wait_for_turn(subscriber).await?;
        if tables_exist(subscriber).await? && subscriber.read(sql, &[]).await? {
            subscriber.run(include_str!("position_additions.sql")).await.map_err(|failure| {
                failure
                    .context("could not upgrade schema pgcdc on the subscriber")
                    .hint("Run the agent once as the owner of that schema.")
            })?;
        }
        subscriber.commit().await
    }

    /// Records a snapshot, in the transaction that loads it.
    pub async fn create(
        subscriber: &Session,
        subscription: &Subscription,
        publisher: &Publisher,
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
        subscriber.read::<()>(sql, &[&row.to_string()]).await?;
        record_publisher(subscriber, &subscription.id, publisher).await
    }

    /// Records that this publisher continues the position, as after a restart or a failover, and where its rows come
    /// from. The position must have been checked against it.
    ///
    /// A copy of the server's files looks like the server after a restart. So the first to come records a new witness
    /// on both ends, which shuts the other out.
    pub async fn confirm(&mut self, ends: &Ends, replica: &mut Replica, publisher: &Publisher) -> Result<(), Failure> {
        if self.publisher.as_ref() == Some(publisher) && !self.is_republished() || self.cut_over_at.is_some() {
            return Ok(());
        }
        let Ends { subscriber, distributor, subscription, .. } = ends;
        let is_other = self.publisher.as_ref().is_some_and(|earlier| earlier != publisher);
        if is_other {
            self.witness = distributor.witness(subscription).await?;
        }
        self.begin(subscriber).await?;
        record_publisher(subscriber, &self.id, publisher).await?;
        replica.record_upstream(ends, true).await?;
        if !is_other {
            return subscriber.commit().await;
        }
        let sql = "UPDATE pgcdc.subscriptions SET witness = $2::uuid WHERE id = $1::uuid";
        subscriber.read::<()>(sql, &[&self.id, &self.witness]).await?;
        self.commit(subscriber, None, None).await
    }

    /// From the commit of the open transaction on, nothing of the publisher's is written to the subscriber.
    pub async fn cut_over(subscriber: &Session, subscription: &Subscription) -> Result<(), Failure> {
        // The new turn makes every agent read the position again.
        let sql = "WITH moved AS (UPDATE pgcdc.subscriptions SET turn = turn + 1 WHERE id = $1::uuid RETURNING id)
                   INSERT INTO pgcdc.publishers AS p SELECT id, NULL, now() FROM moved
                   ON CONFLICT (subscription) DO UPDATE SET cut_over_at = coalesce(p.cut_over_at, now())";
        subscriber.read::<()>(sql, &[&subscription.id]).await?;
        forget_upstream(subscriber, &subscription.id).await
    }

    /// Fails once the subscriber's rows are the application's.
    pub fn refuse_cut_over(&self) -> Result<(), Failure> {
        let Some(time) = &self.cut_over_at else { return Ok(()) };
        let name = literal(&self.name);
        let message = format!("the subscriber was cut over at {time}, and takes no more changes");
        Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(format!(
            "cdc.browse_commands({name}) shows what has been written here since. Carry over what is needed, and \
             CALL cdc.drop_subscription({name}). To undo the cutover instead, CALL cdc.take_over_subscriber({name}), \
             which replaces the subscriber's rows."
        )))
    }

    /// Deletes all record of another subscription, whose agent then stops. No foreign key acts for a replica.
    pub async fn forget(subscriber: &Session, subscription: &str) -> Result<(), Failure> {
        subscriber.read::<()>("DELETE FROM pgcdc.subscriptions WHERE id = $1::uuid", &[subscription]).await?;
        for table in ["articles", "types", "publishers", "row_counts"] {
            let sql = format!("DELETE FROM pgcdc.{table} WHERE subscription = $1::uuid");
            subscriber.read::<()>(&sql, &[subscription]).await?;
        }
        forget_upstream(subscriber, subscription).await
    }

    pub fn is_republished(&self) -> bool {
        self.is_republished.get()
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
        self.refuse_cut_over()?;
        let sql = "SELECT json_build_array(turn, EXISTS (SELECT FROM pg_publication WHERE pubname = 'pg_cdc'))
                   FROM pgcdc.subscriptions WHERE id = $1::uuid FOR UPDATE";
        let id = [self.id.as_str()];
        let locked = tokio::try_join!(
            biased;
            subscriber.begin(),
            subscriber.run("SET LOCAL lock_timeout = '5s'"),
            subscriber.read::<Option<(i64, bool)>>(sql, &id),
            // A statement that is planned while its table is small must still use the key when it is not.
            subscriber.run("SET LOCAL lock_timeout = 0; SET LOCAL enable_seqscan = off"),
        );
        match locked {
            Ok(((), (), Some((turn, is_republished)), ())) if turn == self.turn => {
                self.is_republished.set(is_republished);
                Ok(())
            }
            Ok(_) => Err(overtaken()),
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
        // A comparison does not come by way of `begin`.
        last.map_or(Ok(()), |_| self.refuse_cut_over())?;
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
        if has_mark && standing.snapshot_ids.contains(&self.witness) {
            return Ok(());
        }
        let message =
            format!("the publisher has been restored to a point before the subscriber's, {}", self.applied_lsn);
        let failure = Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
        if self.publisher.iter().all(|earlier| standing.is_of(earlier)) {
            return Err(failure.needing_snapshot());
        }
        let name = literal(&self.name);
        Err(failure.hint(format!(
            "The original may still be in use, so cdc.reinitialize_subscription({name}) will not do. If this database \
             has replaced it, CALL cdc.take_over_subscriber({name}) has the tables copied again."
        )))
    }
}

async fn record_publisher(subscriber: &Session, subscription: &str, publisher: &Publisher) -> Result<(), Failure> {
    let sql = "INSERT INTO pgcdc.publishers VALUES ($1::uuid, $2::json)
               ON CONFLICT (subscription) DO UPDATE SET identity = excluded.identity, cut_over_at = NULL";
    subscriber.read(sql, &[subscription, &json!(publisher).to_string()]).await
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
