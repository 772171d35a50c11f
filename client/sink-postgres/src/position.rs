//! The subscriber's position, in schema `pgcdc` there.
//!
//! Each transaction that moves it first locks its row and finds it unmoved, which is all the fence that a second agent
//! needs.

use pg_cdc_protocol::documents::Subscription;
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_delivery::{Feeder, Position, overtaken};
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;

use crate::staged::lock_for_copying;

/// The version of the tables in `position.sql`, and of the JSON in them.
const FORMAT: i32 = 1;

/// The `Feeder` of subscription `s`.
pub const FEEDER: &str = "(
    SELECT json_build_object(
        'publisher', identity, 'cut_over_at', date_trunc('second', cut_over_at)::text,
        'installation', CASE WHEN identity IS NULL THEN (SELECT state->'definition'->>'installation' FROM pgcdc.articles
                                                         WHERE subscription = s.id ORDER BY destination LIMIT 1) END)
    FROM (SELECT) one LEFT JOIN pgcdc.publishers ON subscription = s.id)";

pub const IS_REPUBLISHED: &str = "EXISTS (SELECT FROM pg_publication WHERE pubname = 'pg_cdc')";

/// A subscription's row on the subscriber.
#[derive(Deserialize)]
pub struct StoredPosition {
    id: String,
    /// The number of commits so far.
    turn: i64,
    /// Whether the subscriber is a publisher too. Each transaction looks again.
    pub is_republished: bool,
    #[serde(flatten)]
    pub position: Position,
}

impl StoredPosition {
    /// `None` where the subscriber has never had a snapshot. It needs a transaction.
    pub async fn read(subscriber: &Session, subscription: &Subscription) -> Result<Option<Self>> {
        Self::select(subscriber, subscription, "").await
    }

    /// The same, once whoever is moving it has committed. Nobody else moves it until this transaction ends.
    pub async fn lock(subscriber: &Session, subscription: &Subscription) -> Result<Option<Self>> {
        Self::select(subscriber, subscription, "FOR UPDATE").await
    }

    async fn select(subscriber: &Session, subscription: &Subscription, lock: &str) -> Result<Option<Self>> {
        if !tables_exist(subscriber).await? {
            return Ok(None);
        }
        // All subscriptions share the tables.
        let sql = format!("SELECT to_json(max(format)) FROM pgcdc.subscriptions WHERE format <> {FORMAT}");
        if let Some(format) = subscriber.read::<Option<i32>>(&sql, &[]).await? {
            let message = format!("the subscriber's position has format {format}, and this pgcdc reads {FORMAT}");
            return Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint("Upgrade pgcdc."));
        }
        // Apart, since a query that has waited for the lock would see the other tables as they were before.
        let sql = format!("SELECT NULL::json FROM pgcdc.subscriptions WHERE id = $1::uuid {lock}");
        subscriber.read::<()>(&sql, &[&subscription.id]).await?;
        let sql = format!(
            "SELECT to_json(found) FROM (
                 SELECT id, epoch, turn, applied_lsn, mark, sight AS visibility, witness AS snapshot_id,
                        {FEEDER} AS feeder, {IS_REPUBLISHED} AS is_republished
                 FROM pgcdc.subscriptions s WHERE id = $1::uuid) found"
        );
        subscriber.read(&sql, &[&subscription.id]).await
    }

    /// Makes the tables if they are missing.
    pub async fn prepare(subscriber: &Session) -> Result<()> {
        if !tables_exist(subscriber).await? {
            let tables = concat!(include_str!("position.sql"), include_str!("position_additions.sql"));
            subscriber.run(tables).await.map_err(|error| {
                error
                    .context("could not create schema pgcdc on the subscriber")
                    .hint("The agent keeps its position there, for which its role needs CREATE on the database.")
            })?;
        }
        Ok(())
    }

    /// Adds what a subscriber of release 0.1.0 lacks, in a transaction of its own.
    pub async fn upgrade(subscriber: &Session) -> Result<()> {
        let sql = "SELECT to_json(array_agg(relname::text) = '{subscriptions}') FROM pg_class
                   WHERE relnamespace = to_regnamespace('pgcdc')::oid AND relname IN ('subscriptions', 'publishers')";
        if subscriber.fetch::<Option<bool>>(sql, &[]).await? != Some(true) {
            return Ok(());
        }
        subscriber.begin().await?;
        lock_for_copying(subscriber).await?;
        if tables_exist(subscriber).await? && subscriber.read(sql, &[]).await? {
            subscriber.run(include_str!("position_additions.sql")).await.map_err(|error| {
                error
                    .context("could not upgrade schema pgcdc on the subscriber")
                    .hint("Run the agent once as the owner of that schema.")
            })?;
        }
        subscriber.commit().await
    }

    /// Records a snapshot, in the transaction that loads it.
    pub async fn create(subscriber: &Session, subscription: &Subscription, position: &Position) -> Result<()> {
        let Position { epoch, applied_lsn, mark, visibility, snapshot_id, feeder, .. } = position;
        let row = json!({
            "id": subscription.id, "format": FORMAT, "name": subscription.name, "epoch": epoch, "turn": 0,
            "applied_lsn": applied_lsn, "mark": mark, "sight": visibility, "witness": snapshot_id,
        });
        let sql = "INSERT INTO pgcdc.subscriptions AS s
                   SELECT * FROM json_populate_record(NULL::pgcdc.subscriptions, $1::json)
                   ON CONFLICT (id) DO UPDATE
                   SET epoch = excluded.epoch, turn = s.turn + 1, applied_lsn = excluded.applied_lsn,
                       mark = excluded.mark, sight = excluded.sight, witness = excluded.witness";
        subscriber.read::<()>(sql, &[&row.to_string()]).await?;
        record_publisher(subscriber, &subscription.id, feeder).await
    }

    /// From the commit of the open transaction on, nothing of the publisher's is written to the subscriber.
    pub async fn cut_over(subscriber: &Session, subscription: &Subscription) -> Result<()> {
        // The new turn makes every agent read the position again.
        let sql = "WITH moved AS (UPDATE pgcdc.subscriptions SET turn = turn + 1 WHERE id = $1::uuid RETURNING id)
                   INSERT INTO pgcdc.publishers AS p SELECT id, NULL, now() FROM moved
                   ON CONFLICT (subscription) DO UPDATE SET cut_over_at = coalesce(p.cut_over_at, now())";
        subscriber.read::<()>(sql, &[&subscription.id]).await?;
        forget_upstream(subscriber, &subscription.id).await
    }

    /// Deletes all record of another subscription, whose agent then stops. No foreign key acts for a replica.
    pub async fn forget(subscriber: &Session, subscription: &str) -> Result<()> {
        subscriber.read::<()>("DELETE FROM pgcdc.subscriptions WHERE id = $1::uuid", &[subscription]).await?;
        for table in ["articles", "types", "publishers", "row_counts", "objects"] {
            let sql = format!("DELETE FROM pgcdc.{table} WHERE subscription = $1::uuid");
            subscriber.read::<()>(&sql, &[subscription]).await?;
        }
        forget_upstream(subscriber, subscription).await
    }

    /// Keeps the agents of other two-way subscriptions from the subscriber until the open transaction ends, and has them
    /// start again then.
    pub async fn hold_other_nodes(subscriber: &Session, subscription: &Subscription) -> Result<()> {
        let sql = "UPDATE pgcdc.subscriptions s SET turn = turn + 1
                   WHERE id <> $1::uuid AND (SELECT state#>>'{definition,is_two_way}' FROM pgcdc.articles
                                             WHERE subscription = s.id AND destination IS NOT NULL LIMIT 1) = 'true'";
        subscriber.read(sql, &[&subscription.id]).await
    }

    pub fn is_same(&self, other: &Self) -> bool {
        (&self.position.epoch, self.turn) == (&other.position.epoch, other.turn)
    }

    /// Opens a transaction on the subscriber, unless another agent has been there or is there still. If the session is
    /// pinned, statements may follow at once: a failure is the server's own, and aborts the transaction.
    pub async fn begin(&mut self, subscriber: &Session) -> Result<()> {
        // A statement that is planned while its table is small must still use the key when it is not.
        let begun = subscriber.begin_quickly("SET LOCAL lock_timeout = '5s'; SET LOCAL enable_seqscan = off");
        self.lock_unmoved(subscriber, begun).await
    }

    /// The same for a transaction that is already open.
    pub async fn join(&mut self, subscriber: &Session) -> Result<()> {
        self.lock_unmoved(subscriber, subscriber.run("SET LOCAL ROLE NONE; SET LOCAL lock_timeout = '5s'")).await
    }

    async fn lock_unmoved(&mut self, subscriber: &Session, begun: impl Future<Output = Result<()>>) -> Result<()> {
        let sql = format!(
            "SELECT json_build_array({IS_REPUBLISHED}, 1 / count(*), set_config('lock_timeout', '0', true))
             FROM (SELECT FROM pgcdc.subscriptions WHERE id = $1::uuid AND turn = $2::bigint FOR UPDATE) unmoved"
        );
        let arguments = [self.id.as_str(), &self.turn.to_string()];
        let locked: Result<(_, (bool, IgnoredAny, IgnoredAny))> = match subscriber.is_pinned() {
            true => tokio::try_join!(biased; begun, subscriber.read_often(&sql, &arguments)),
            false => tokio::try_join!(biased; begun, subscriber.read(&sql, &arguments)),
        };
        match locked {
            Ok(((), (is_republished, ..))) => {
                self.is_republished = is_republished;
                Ok(())
            }
            Err(error) if error.is(&SqlState::DIVISION_BY_ZERO) => Err(overtaken()),
            Err(error) if error.is(&SqlState::LOCK_NOT_AVAILABLE) => Err(Error::new(
                &SqlState::LOCK_NOT_AVAILABLE,
                "another agent, or pgcdc validate, has a transaction open on the subscriber",
            )
            .hint("If that one hangs, end it, or end its session there with pg_terminate_backend().")),
            Err(error) => Err(error),
        }
    }

    /// Commits it, with the position moved. That does not wait for the disk.
    pub async fn commit(&mut self, subscriber: &Session, position: &Position) -> Result<()> {
        let sql = "UPDATE pgcdc.subscriptions
                   SET turn = turn + 1, applied_lsn = $2::pg_lsn, mark = $3::bigint, sight = $4::json,
                       witness = $5::uuid WHERE id = $1::uuid";
        let Position { applied_lsn, mark, visibility, snapshot_id, .. } = position;
        let (lsn, mark, visibility) = (applied_lsn.to_string(), mark.to_string(), json!(visibility).to_string());
        let arguments = [self.id.as_str(), &lsn, &mark, &visibility, snapshot_id];
        let settings = subscriber.run("SET LOCAL ROLE NONE; SET LOCAL synchronous_commit = off");
        tokio::try_join!(biased; settings, subscriber.read_often::<()>(sql, &arguments), subscriber.pin(), subscriber.commit())?;
        (self.turn, self.position) = (self.turn + 1, position.clone());
        Ok(())
    }

    /// Commits a row lock that is in nobody's way. That flushes every commit which it has seen, to standbys too.
    pub async fn flush(subscriber: &Session, subscription: &Subscription, position: &Position) -> Result<()> {
        let sql = "SELECT FROM pgcdc.subscriptions JOIN pgcdc.publishers p ON subscription = id
                   WHERE id = $1::uuid AND epoch = $2::uuid AND applied_lsn >= $3::pg_lsn FOR KEY SHARE OF p";
        let arguments = [subscription.id.as_str(), &position.epoch, &position.applied_lsn.to_string()];
        subscriber.unpin();
        subscriber.fetch_often(sql, &arguments).await?.first().map(drop).ok_or_else(overtaken)
    }
}

pub async fn record_publisher(subscriber: &Session, subscription: &str, feeder: &Feeder) -> Result<()> {
    let sql = "INSERT INTO pgcdc.publishers VALUES ($1::uuid, $2::json)
               ON CONFLICT (subscription) DO UPDATE SET identity = excluded.identity, cut_over_at = NULL";
    subscriber.read(sql, &[subscription, &json!(feeder.publisher).to_string()]).await
}

/// Whoever owns the schema can have code run by those who write to it, so it must not be a lesser role.
async fn tables_exist(subscriber: &Session) -> Result<bool> {
    let sql = "SELECT json_build_array(rolname, pg_has_role(rolname, current_user, 'USAGE'),
                                       EXISTS (SELECT FROM pg_class
                                               WHERE relnamespace = n.oid AND relname = 'subscriptions'))
               FROM pg_namespace n JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'pgcdc'";
    match subscriber.read::<Option<(String, bool, bool)>>(sql, &[]).await? {
        None => Ok(false),
        Some((_, true, has_tables)) => Ok(has_tables),
        Some((owner, false, _)) => {
            let message =
                format!("schema pgcdc on the subscriber belongs to {owner}, who has fewer rights than the agent");
            Err(Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(format!(
                "Connect to the subscriber as {owner}, or check what the schema holds and change its owner."
            )))
        }
    }
}

/// For a subscription that brings no more rows.
async fn forget_upstream(subscriber: &Session, subscription: &str) -> Result<()> {
    subscriber.run(&format!("DROP VIEW IF EXISTS {}", upstream_view(subscription))).await
}

/// The view whose comment says where its rows come from. `schema/loops.rs` has the reason.
pub fn upstream_view(subscription: &str) -> Quoted {
    Quoted::qualified("pgcdc", &format!("upstream_{}", subscription.replace('-', "")))
}
