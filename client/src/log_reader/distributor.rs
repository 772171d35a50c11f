//! The log reader's calls into the extension, which `sql/remote/log_reader.sql` answers.

use std::time::Duration;

use pg_cdc_protocol::Lsn;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};

use super::overlap::Neighbours;
use crate::Failure;
use crate::agent::distributor::Distributor;
use crate::connection::Target;

#[derive(Deserialize)]
pub struct Errands {
    /// `None` unless the database is enabled for a remote publisher.
    pub publisher: Option<Assignment>,
    pub former: Vec<Former>,
    pub requests: Vec<Request>,
    /// Each a publication and a token.
    pub tracers: Vec<(i32, i64)>,
    pub schemas: Vec<String>,
}

#[derive(Deserialize)]
pub struct Assignment {
    pub address: String,
    pub slot_name: String,
    pub identity: Option<String>,
    pub encoding: String,
    pub failover: bool,
    pub mode: Mode,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// The publisher is to get a new slot.
    Starting,
    Reading,
    Paused,
    /// The distributor is not the database that was enabled.
    Copied,
}

/// A publisher that has been given up.
#[derive(Deserialize)]
pub struct Former {
    pub address: String,
    pub slot_name: String,
    pub identity: Option<String>,
}

/// A table's uses, as of its last request.
#[derive(Deserialize)]
pub struct Request {
    pub relation: u32,
    pub number: i64,
    pub is_refused: bool,
    pub uses: Value,
}

impl Errands {
    pub fn require_any(&self) -> Result<(), Failure> {
        if self.publisher.is_some() || !self.former.is_empty() {
            return Ok(());
        }
        Err(Failure::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, "this database has no remote publisher")
            .hint("CALL cdc.enable_db(publisher => '...') gives it one. A database that captures its own tables needs no pgcdc log-reader."))
    }

    /// Whether the publisher is still to be read as `assignment` said.
    pub fn continues(&self, assignment: &Assignment, mode: Mode) -> bool {
        self.publisher.as_ref().is_some_and(|now| {
            (&now.address, &now.slot_name, now.failover, now.mode)
                == (&assignment.address, &assignment.slot_name, assignment.failover, mode)
        })
    }
}

/// A connection to the distributor. Its backend keeps ingest's state, and is the sign that a log reader is running.
pub struct Post(Distributor);

impl Post {
    pub async fn connect(address: &Target) -> Result<Self, Failure> {
        let distributor = Distributor::connect(address).await?;
        if !distributor.fetch::<bool>("SELECT to_json(current_setting('is_superuser')::boolean)", &[]).await? {
            return Err(Failure::new(&SqlState::INSUFFICIENT_PRIVILEGE, "permission denied to feed this distributor")
                .hint(
                    "Connect to it as a superuser: the log reader writes its history. On the publisher it needs none.",
                ));
        }
        Ok(Self(distributor))
    }

    /// Calls a function that returns nothing.
    async fn call(&self, call: &str, arguments: &[&str]) -> Result<(), Failure> {
        self.fetch(&format!("SELECT NULL::json FROM cdc_internal.{call}"), arguments).await
    }

    /// It first takes the lock that DROP EXTENSION takes first, and so cannot deadlock with that.
    async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T, Failure> {
        let session = self.0.session();
        let lock = session.run("LOCK cdc_internal.positions IN ACCESS SHARE MODE");
        let ((), found) = session.alone(async { tokio::try_join!(biased; lock, session.read(sql, arguments)) }).await?;
        Ok(found)
    }

    pub async fn claim(&self) -> Result<bool, Failure> {
        if self.0.session().is_pooled() {
            return Err(Failure::new(&SqlState::FEATURE_NOT_SUPPORTED, "a pooler stands before the distributor")
                .hint("Give -d the server's own address: the log reader needs one session for all its transactions."));
        }
        // The claim lasts as long as this backend. If our host vanishes with a reply on its way, keepalives would not end that.
        self.0.session().run("SET tcp_user_timeout = '60s'").await?;
        self.0.fetch("SELECT to_json(cdc_internal.reader_claim())", &[]).await
    }

    pub async fn resign(self) -> Result<(), Failure> {
        self.call("reader_resign()", &[]).await?;
        self.0.close().await;
        Ok(())
    }

    pub async fn raise_refusal(self) -> Result<(), Failure> {
        let sql =
            "SELECT to_json(count(cdc_internal.raise_refusal(r)::text)) FROM cdc_internal.requests r WHERE is_refused";
        let outcome = self.0.fetch::<u64>(sql, &[]).await;
        self.0.close().await;
        outcome.map(drop)
    }

    pub async fn errands(&self) -> Result<Errands, Failure> {
        self.fetch("SELECT cdc_internal.reader_requests()", &[]).await
    }

    /// Returns once the publisher is to be read in another way, or no longer.
    pub async fn await_change(&self, assignment: &Assignment, nap: Duration) -> Result<(), Failure> {
        loop {
            tokio::time::sleep(nap).await;
            if !self.errands().await?.continues(assignment, assignment.mode) {
                return Ok(());
            }
        }
    }

    /// The number of the last call of `cdc.wait_for_capture()`. It waits a second for one that is not `known`.
    pub async fn last_question(&self, known: Option<i64>) -> Result<i64, Failure> {
        self.0
            .fetch("SELECT to_json(cdc_internal.last_question($1::bigint))", &[&known.unwrap_or(-1).to_string()])
            .await
    }

    /// To be called before anything is made on the publisher. It must outlast a crash.
    pub async fn visit(&self, slot: &str) -> Result<(), Failure> {
        self.call("reader_visit($1::name), set_config('synchronous_commit', 'local', true)", &[slot]).await
    }

    pub async fn begin(&self, slot: &str, identity: &str, start: Lsn, collation: &str) -> Result<(), Failure> {
        self.call("reader_begin($1::name, $2, $3::pg_lsn, $4)", &[slot, identity, &start.to_string(), collation]).await
    }

    /// Loads the stored state. It returns the position, once that is flushed.
    pub async fn start_ingest(&self) -> Result<(Lsn, Neighbours), Failure> {
        self.0.fetch("SELECT cdc_internal.reader_start()", &[]).await
    }

    /// When it returns, the batch is flushed.
    pub async fn store(
        &self,
        slot: &str,
        batch: &[u8],
        neighbours: Option<Neighbours>,
        seen: &str,
        foresight: Option<String>,
    ) -> Result<(), Failure> {
        let (session, neighbours) = (self.0.session(), neighbours.map(|neighbours| json!(neighbours).to_string()));
        let sql = "SELECT cdc_internal.reader_store($1::name, $2, $3::jsonb, $4::pg_snapshot, $5)";
        let arguments: [(&(dyn ToSql + Sync), _); _] = [
            (&slot, Type::TEXT),
            (&batch, Type::BYTEA),
            (&neighbours, Type::TEXT),
            (&seen, Type::TEXT),
            (&foresight, Type::TEXT),
        ];
        session.alone(async { Ok(session.query_typed(sql, &arguments).await.map(drop)?) }).await
    }

    /// True if there is more to clean up.
    pub async fn tidy(&self, slot: &str, is_due: bool) -> Result<bool, Failure> {
        self.0
            .fetch("SELECT to_json(cdc_internal.reader_tidy($1::name, $2::boolean))", &[slot, &is_due.to_string()])
            .await
    }

    pub async fn heartbeat(&self, slot: &str, report: &Value) -> Result<(), Failure> {
        self.call("reader_heartbeat($1::name, $2::jsonb)", &[slot, &report.to_string()]).await
    }

    pub async fn fail(&self, slot: &str, failure: &Failure, fault: Option<&str>) -> Result<(), Failure> {
        self.call(
            "reader_fail($1::name, $2::jsonb, nullif($3, ''))",
            &[slot, &json!(failure).to_string(), fault.unwrap_or("")],
        )
        .await
    }

    pub async fn defer(&self, request: &Request, failure: &Failure) -> Result<(), Failure> {
        let arguments = [json!(request.relation), json!(request.number), json!(failure), json!(failure.is_transient())];
        let arguments = arguments.map(|argument| argument.to_string());
        self.call(
            "reader_defer($1::oid, $2::bigint, $3::jsonb, $4::boolean)",
            &arguments.each_ref().map(String::as_str),
        )
        .await
    }

    pub async fn note_tracer(&self, token: i64) -> Result<(), Failure> {
        self.call("reader_sent_tracer($1::bigint)", &[&token.to_string()]).await
    }

    pub async fn note_leaving(&self, slot: &str, failure: Option<&Failure>) -> Result<(), Failure> {
        let failure = failure.map(|failure| format!("{failure:#}")).unwrap_or_default();
        self.call("reader_left($1::name, nullif($2, ''))", &[slot, &failure]).await
    }
}
