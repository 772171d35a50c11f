//! The log reader's calls into the extension.

use std::time::Duration;

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::{Assignment, Heartbeat, Neighbours, Request, Requests};
use pgcdc_connection::Target;
use pgcdc_error::{Error, Result, SqlState};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio_postgres::types::{ToSql, Type};

use crate::distributor::Distributor;

/// A connection to the distributor. Its backend keeps ingest's state, and is the sign that a log reader is running.
pub struct LogReaderSession(Distributor);

impl LogReaderSession {
    /// It takes a superuser.
    pub async fn connect(address: &Target) -> Result<Self> {
        let distributor = Distributor::connect(address).await?;
        if !distributor.fetch::<bool>("SELECT to_json(current_setting('is_superuser')::boolean)", &[]).await? {
            return Err(Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, "permission denied to feed this distributor")
                .hint(
                    "Connect to it as a superuser: the log reader writes its history. On the publisher it needs none.",
                ));
        }
        Ok(Self(distributor))
    }

    /// Calls a function that returns nothing.
    async fn call(&self, call: &str, arguments: &[&str]) -> Result<()> {
        self.fetch(&format!("SELECT NULL::json FROM cdc_internal.{call}"), arguments).await
    }

    /// It first takes the lock that DROP EXTENSION takes first, and so cannot deadlock with that.
    async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        let session = &self.0.session;
        let lock = session.run("LOCK cdc_internal.positions IN ACCESS SHARE MODE");
        let ((), found) = session.alone(async { tokio::try_join!(biased; lock, session.read(sql, arguments)) }).await?;
        Ok(found)
    }

    /// Makes this the log reader, unless another is.
    pub async fn claim(&self) -> Result<bool> {
        if self.0.session.is_pooled() {
            return Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, "a pooler stands before the distributor")
                .hint("Give -d the server's own address: the log reader needs one session for all its transactions."));
        }
        // The claim lasts as long as this backend. If our host vanishes with a reply on its way, keepalives would not
        // end that.
        self.0.session.run("SET tcp_user_timeout = '60s'").await?;
        self.0.fetch("SELECT to_json(cdc_internal.reader_claim())", &[]).await
    }

    /// Gives that up, and says goodbye.
    pub async fn resign(self) -> Result<()> {
        self.call("reader_resign()", &[]).await?;
        self.0.close().await;
        Ok(())
    }

    /// Fails if the publisher has refused a call.
    pub async fn raise_refusal(self) -> Result<()> {
        let sql =
            "SELECT to_json(count(cdc_internal.raise_refusal(r)::text)) FROM cdc_internal.requests r WHERE is_refused";
        let outcome = self.0.fetch::<u64>(sql, &[]).await;
        self.0.close().await;
        outcome.map(drop)
    }

    /// What is wanted of the log reader now.
    pub async fn requests(&self) -> Result<Requests> {
        self.fetch("SELECT cdc_internal.reader_requests()", &[]).await
    }

    /// Returns once the publisher is to be read in another way, or no longer.
    pub async fn await_change(&self, assignment: &Assignment, nap: Duration) -> Result<()> {
        loop {
            tokio::time::sleep(nap).await;
            if !self.requests().await?.continues(assignment, assignment.mode) {
                return Ok(());
            }
        }
    }

    /// The number of the last call of `cdc.wait_for_capture()`. It waits a second for one that is not `known`.
    pub async fn last_question(&self, known: Option<i64>) -> Result<i64> {
        self.0
            .fetch("SELECT to_json(cdc_internal.last_question($1::bigint))", &[&known.unwrap_or(-1).to_string()])
            .await
    }

    /// To be called before anything is made on the publisher. It must outlast a crash.
    pub async fn visit(&self, slot: &str) -> Result<()> {
        self.call("reader_visit($1::name), set_config('synchronous_commit', 'local', true)", &[slot]).await
    }

    /// Records that the publisher has a new slot, which starts at `start`.
    pub async fn begin(&self, slot: &str, identity: &str, start: Lsn, collation: &str) -> Result<()> {
        self.call("reader_begin($1::name, $2, $3::pg_lsn, $4)", &[slot, identity, &start.to_string(), collation]).await
    }

    /// Loads the stored state. It returns the position, once that is flushed.
    pub async fn start_ingest(&self) -> Result<(Lsn, Neighbours)> {
        self.0.fetch("SELECT cdc_internal.reader_start()", &[]).await
    }

    /// When it returns, the batch is flushed.
    pub async fn store(
        &self,
        slot: &str,
        batch: &[u8],
        neighbours: Option<Neighbours>,
        seen: &str,
        descriptions: Option<String>,
    ) -> Result<()> {
        let (session, neighbours) = (&self.0.session, neighbours.map(|neighbours| json!(neighbours).to_string()));
        let sql = "SELECT cdc_internal.reader_store($1::name, $2, $3::jsonb, $4::pg_snapshot, $5)";
        let arguments: [(&(dyn ToSql + Sync), _); _] = [
            (&slot, Type::TEXT),
            (&batch, Type::BYTEA),
            (&neighbours, Type::TEXT),
            (&seen, Type::TEXT),
            (&descriptions, Type::TEXT),
        ];
        session.alone(async { Ok(session.query_typed(sql, &arguments).await.map(drop)?) }).await
    }

    /// True if there is more to clean up.
    pub async fn tidy(&self, slot: &str, is_due: bool) -> Result<bool> {
        self.0
            .fetch("SELECT to_json(cdc_internal.reader_tidy($1::name, $2::boolean))", &[slot, &is_due.to_string()])
            .await
    }

    /// For `cdc.capture_status`.
    pub async fn heartbeat(&self, slot: &str, report: &Heartbeat) -> Result<()> {
        self.call("reader_heartbeat($1::name, $2::jsonb)", &[slot, &json!(report).to_string()]).await
    }

    /// Records an error, and with a `fault` that capture cannot go on.
    pub async fn fail(&self, slot: &str, error: &Error, fault: Option<&str>) -> Result<()> {
        self.call(
            "reader_fail($1::name, $2::jsonb, nullif($3, ''))",
            &[slot, &json!(error.report()).to_string(), fault.unwrap_or("")],
        )
        .await
    }

    /// Records why a request has not been carried out.
    pub async fn defer(&self, request: &Request, error: &Error) -> Result<()> {
        let arguments =
            [json!(request.relation), json!(request.number), json!(error.report()), json!(error.is_transient())];
        let arguments = arguments.map(|argument| argument.to_string());
        self.call(
            "reader_defer($1::oid, $2::bigint, $3::jsonb, $4::boolean)",
            &arguments.each_ref().map(String::as_str),
        )
        .await
    }

    /// Records that a tracer token is in the WAL.
    pub async fn note_tracer(&self, token: i64) -> Result<()> {
        self.call("reader_sent_tracer($1::bigint)", &[&token.to_string()]).await
    }

    /// Records that a former publisher has been cleaned up, or why not.
    pub async fn note_leaving(&self, slot: &str, error: Option<&Error>) -> Result<()> {
        let error = error.map(|error| format!("{error:#}")).unwrap_or_default();
        self.call("reader_left($1::name, nullif($2, ''))", &[slot, &error]).await
    }
}
