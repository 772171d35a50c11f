//! The subscriber's own record of what it has, in schema `pgcdc` there.
//!
//! The position moves in the transaction that applies the changes, so the two cannot disagree, and a
//! commit whose reply was lost is simply seen at the next start. Each such transaction first locks the
//! row and finds it unmoved, which is all the fence that a second agent needs.

use std::collections::HashMap;

use pg_cdc_protocol::{ArticleId, Lsn, Transaction, Xid};
use serde::Deserialize;
use tokio_postgres::Client;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{Json, Type};

use super::START_OVER;
use super::distributor::{Article, Meeting, Standing, Subscription};
use crate::Failure;
use crate::name::Quoted;

/// The version of these tables.
const FORMAT: i32 = 1;

const CREATE_TABLES: &str = "
    CREATE SCHEMA IF NOT EXISTS pgcdc;
    CREATE TABLE pgcdc.subscriptions (
        id uuid PRIMARY KEY, format integer NOT NULL, name text NOT NULL, applied_lsn pg_lsn NOT NULL, mark bigint NOT NULL);
    CREATE TABLE pgcdc.articles (
        subscription uuid REFERENCES pgcdc.subscriptions ON DELETE CASCADE, article integer, destination text NOT NULL,
        snapshot pg_snapshot NOT NULL, horizon_lsn pg_lsn NOT NULL, PRIMARY KEY (subscription, article));
    COMMENT ON SCHEMA pgcdc IS 'how far pgcdc agent has brought this database'";

#[derive(Deserialize)]
pub struct Position {
    id: String,
    /// Every transaction of the publication up to this one is on the subscriber.
    pub applied_lsn: Lsn,
    /// The commit time of the last of them, which tells it from any other that a restored publisher gave that LSN.
    pub mark: i64,
    copies: HashMap<ArticleId, Copy>,
}

/// The snapshot under which an article was copied.
#[derive(Deserialize)]
struct Copy {
    /// Transactions from this id on had not ended.
    xmax: Xid,
    /// Nor had these.
    running: Vec<Xid>,
    /// Nor any that commits from here on, whatever its id.
    horizon_lsn: Lsn,
}

impl Position {
    /// `None` where the subscriber has not had its snapshot.
    pub async fn read(subscriber: &Client, subscription: &Subscription) -> Result<Option<Self>, Failure> {
        if !tables_exist(subscriber).await? {
            return Ok(None);
        }
        let sql = "
            SELECT format, json_build_object('id', id, 'applied_lsn', applied_lsn, 'mark', mark, 'copies', (
                SELECT coalesce(json_object_agg(article, json_build_object(
                    'xmax', pg_snapshot_xmax(snapshot)::text::numeric,
                    'running', ARRAY(SELECT pg_snapshot_xip(snapshot)::text::numeric),
                    'horizon_lsn', horizon_lsn)), '{}')
                FROM pgcdc.articles WHERE subscription = id))
            FROM pgcdc.subscriptions WHERE id = $1::uuid";
        let Some(row) = subscriber.query_typed_opt(sql, &[(&subscription.id, Type::TEXT)]).await? else {
            return Ok(None);
        };
        match row.try_get(0)? {
            FORMAT => Ok(Some(row.try_get::<_, Json<Self>>(1)?.0)),
            format => {
                let message = format!("the subscriber's position has format {format}, and this pgcdc reads {FORMAT}");
                Err(Failure::new(&SqlState::FEATURE_NOT_SUPPORTED, message).hint("Upgrade pgcdc."))
            }
        }
    }

    /// Makes the tables if they are missing.
    pub async fn prepare(subscriber: &Client) -> Result<(), Failure> {
        if tables_exist(subscriber).await? {
            return Ok(());
        }
        subscriber.batch_execute(CREATE_TABLES).await.map_err(|error| {
            let failure = Failure::from(error).context("could not create schema pgcdc on the subscriber");
            failure.hint("The agent keeps its position there, for which its role needs CREATE on the database.")
        })
    }

    /// Records a snapshot, in the transaction that loads it.
    pub async fn create(
        subscriber: &Client,
        subscription: &Subscription,
        articles: &[Article],
        meeting: &Meeting,
    ) -> Result<(), Failure> {
        let ids: Vec<_> = articles.iter().map(|article| i64::from(article.id.0)).collect();
        let tables: Vec<_> = articles.iter().map(|article| Quoted::table(&article.table).to_string()).collect();
        let sql = "
            WITH added AS (INSERT INTO pgcdc.subscriptions VALUES ($1::text::uuid, $2, $3, $4::text::pg_lsn, $9) RETURNING id)
            INSERT INTO pgcdc.articles
            SELECT id, article, destination, $7::text::pg_snapshot, $8::text::pg_lsn
            FROM added, unnest($5::bigint[], $6::text[]) copied(article, destination)";
        let (start, horizon) = (meeting.start_lsn.to_string(), meeting.horizon_lsn.to_string());
        let (id, name) = (&subscription.id, &subscription.name);
        subscriber
            .execute(sql, &[id, &FORMAT, name, &start, &ids, &tables, &meeting.snapshot, &horizon, &meeting.mark])
            .await?;
        Ok(())
    }

    /// Which of these subscriptions has `table` as a destination already.
    pub async fn feeder_of(
        subscriber: &Client,
        table: &Quoted,
        among: &[Subscription],
    ) -> Result<Option<String>, Failure> {
        let sql = "SELECT name FROM pgcdc.subscriptions JOIN pgcdc.articles ON subscription = id
                   WHERE destination = $1 AND id::text = ANY ($2) LIMIT 1";
        let ids: Vec<_> = among.iter().map(|subscription| &subscription.id).collect();
        Ok(subscriber.query_opt(sql, &[&table.as_str(), &ids]).await?.map(|row| row.try_get(0)).transpose()?)
    }

    /// Whether the subscriber has what this transaction did to the article, by the stream or by its snapshot.
    pub fn has(&self, article: ArticleId, transaction: Transaction) -> bool {
        let Transaction { lsn, xid, .. } = transaction;
        lsn <= self.applied_lsn
            || self
                .copies
                .get(&article)
                .is_some_and(|copy| lsn < copy.horizon_lsn && xid < copy.xmax && !copy.running.contains(&xid))
    }

    /// Opens a transaction on the subscriber, unless another agent has been there or is there still.
    pub async fn begin(&self, subscriber: &Client) -> Result<(), Failure> {
        let sql = "SELECT FROM pgcdc.subscriptions WHERE id = $1::uuid AND applied_lsn = $2::pg_lsn FOR UPDATE";
        let lsn = self.applied_lsn.to_string();
        let arguments = [(&self.id as _, Type::TEXT), (&lsn as _, Type::TEXT)];
        let locked = tokio::try_join!(
            biased;
            subscriber.batch_execute("BEGIN; SET LOCAL lock_timeout = '5s'"),
            subscriber.query_typed_opt(sql, &arguments),
            subscriber.batch_execute("SET LOCAL lock_timeout = 0"),
        );
        match locked.map_err(Failure::from) {
            Ok(((), row, ())) => row.map(drop).ok_or_else(overtaken),
            Err(failure) if failure.is(&SqlState::LOCK_NOT_AVAILABLE) => Err(Failure::new(
                &SqlState::LOCK_NOT_AVAILABLE,
                "another agent has a transaction open on the subscriber",
            )
            .hint("If that agent hangs, end it, or end its session there with pg_terminate_backend().")),
            Err(failure) => Err(failure),
        }
    }

    /// Commits it, with the position moved past `last`.
    pub async fn commit(&mut self, subscriber: &Client, last: Transaction) -> Result<(), Failure> {
        let sql = "UPDATE pgcdc.subscriptions SET applied_lsn = $2::pg_lsn, mark = $3 WHERE id = $1::uuid";
        let lsn = last.lsn.to_string();
        let arguments = [(&self.id as _, Type::TEXT), (&lsn as _, Type::TEXT), (&last.commit_time as _, Type::INT8)];
        tokio::try_join!(
            biased;
            subscriber.batch_execute("SET LOCAL ROLE NONE"),
            subscriber.query_typed(sql, &arguments),
            subscriber.batch_execute("COMMIT"), // which rolls back if the update has failed
        )?;
        (self.applied_lsn, self.mark) = (last.lsn, last.commit_time);
        Ok(())
    }

    /// Fails if the subscriber has transactions that the publisher no longer knows of, or lacks some below its LSN.
    pub fn check_against(&self, standing: &Standing) -> Result<(), Failure> {
        if self.applied_lsn <= standing.max_lsn && standing.mark.is_none_or(|mark| mark == self.mark) {
            return Ok(());
        }
        let message =
            format!("the publisher has been restored to a point before the subscriber's, {}", self.applied_lsn);
        Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(START_OVER))
    }
}

/// The error for losing a race with a second agent.
pub fn overtaken() -> Failure {
    Failure::new(&SqlState::T_R_SERIALIZATION_FAILURE, "another agent has moved the subscriber's position")
}

/// Whoever owns the schema can have code run by those who write to it, so it must not be a lesser role.
async fn tables_exist(subscriber: &Client) -> Result<bool, Failure> {
    let sql = "SELECT rolname::text, pg_has_role(rolname, current_user, 'MEMBER'),
                      EXISTS (SELECT FROM pg_class WHERE relnamespace = n.oid AND relname = 'subscriptions')
               FROM pg_namespace n JOIN pg_roles r ON r.oid = nspowner WHERE nspname = 'pgcdc'";
    let Some(row) = subscriber.query_typed_opt(sql, &[]).await? else { return Ok(false) };
    if !row.try_get::<_, bool>(1)? {
        let owner: &str = row.try_get(0)?;
        let message = format!("schema pgcdc on the subscriber belongs to {owner}, who has fewer rights than the agent");
        return Err(Failure::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(format!(
            "Connect to the subscriber as {owner}, or check what the schema holds and change its owner."
        )));
    }
    Ok(row.try_get(2)?)
}
