//! Checking the publisher, and calling our functions there.

use std::time::Duration;

use pg_cdc_protocol::documents::{Assignment, Request};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::{Lsn, Xid};
use pgcdc_connection::{CONNECT_TIMEOUT, Session, Target, Walsender, pins};
use pgcdc_distributor::remote;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;

/// What is known of a server before anything is made there.
#[derive(Deserialize)]
pub(super) struct Facts {
    pub version: u32,
    pub wal_level: String,
    pub is_standby: bool,
    pub encoding: String,
    pub database: String,
    pub role: String,
    pub may_create: bool,
    /// Its system identifier and the database's OID.
    pub place: (String, String),
    /// The slots that it has from a former primary.
    pub synced_slots: Vec<String>,
    pub is_installed: bool,
    /// The owner of schema `cdc_internal`, where it would gain rights by having us run its code.
    pub stranger: Option<String>,
    pub has_extension: bool,
    pub in_the_way: Option<String>,
}

/// `cdc_internal.look()`.
#[derive(Deserialize)]
pub struct Look {
    pub seen: String,
    pub next_xid: Xid,
    pub log_end: Lsn,
    pub restart_lsn: Option<Lsn>,
    pub confirmed_lsn: Option<Lsn>,
    pub walsender: Option<i32>,
    pub failover: bool,
    /// Whether publication `pg_cdc_parents` is older than all that the slot has yet to decode. After an upgrade it is
    /// not.
    pub has_parents_publication: bool,
    pub has_triggers: Option<bool>,
    /// Without event triggers, what changes with any user's type.
    pub types: Option<String>,
    pub fault: Option<String>,
    is_synchronous: bool,
}

/// `cdc_internal.poll()`.
#[derive(PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Polled {
    Done,
    More,
    Later,
}

pub struct Publisher {
    target: Target,
    pub(super) session: Session,
    pub(super) facts: Facts,
}

/// A walsender that is ready to start.
pub struct Opened {
    pub walsender: Walsender,
    pub pid: i32,
    /// Its system identifier, timeline and database.
    pub identity: String,
    /// `wal_sender_timeout`.
    pub timeout_ms: u64,
}

pub(super) fn there(error: impl Into<Error>) -> Error {
    error.into().context("publisher")
}

pub(super) fn unfit(message: String, hint: impl Into<String>) -> Error {
    Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message).hint(hint)
}

impl Publisher {
    pub async fn connect(address: &str) -> Result<Self> {
        let target = remote::parse_address(address)?;
        // What must be flushed is, by flush_log(). No call of ours should wait for a standby.
        let session = Session::connect(&target, &[("synchronous_commit", "'local'")]).await.map_err(there)?;
        session.run("BEGIN READ ONLY; SET LOCAL search_path = pg_catalog, pg_temp").await.map_err(there)?;
        let facts: Facts = session.read(include_str!("facts.sql"), &[]).await.map_err(there)?;
        session.commit().await.map_err(there)?;
        if let Some(owner) = &facts.stranger {
            let hint = "Connect as that role, or have it CALL cdc.remove_pg_cdc(). If the schema is not pg_cdc's, \
                        rename or drop it.";
            return Err(unfit(format!("on the publisher, schema cdc_internal belongs to another role, {owner}"), hint));
        }
        Ok(Self { target, session, facts })
    }

    pub(super) async fn fetch<T: DeserializeOwned>(&self, call: &str, arguments: &[&str]) -> Result<T> {
        let sql = format!("SELECT to_json(cdc_internal.{call})");
        self.session.fetch(&sql, arguments).await.map_err(there)
    }

    async fn call(&self, call: &str, arguments: &[&str]) -> Result<()> {
        let sql = format!("SELECT NULL::json FROM cdc_internal.{call}");
        self.session.fetch(&sql, arguments).await
    }

    pub fn is_installed(&self) -> bool {
        self.facts.is_installed
    }

    /// Whether a server of this identity has the WAL that was being read. A standby that was promoted has, if it has
    /// our slot; `overlap` then finds out whether it got all that we did.
    pub fn is_assigned(&self, assignment: &Assignment, identity: &str) -> bool {
        let without_timeline = |identity: &str| identity.split('/').step_by(2).collect::<Vec<_>>().join("/");
        assignment.identity.as_deref().is_some_and(|assigned| {
            assigned == identity
                || self.facts.synced_slots.contains(&assignment.slot_name)
                    && without_timeline(assigned) == without_timeline(identity)
        })
    }

    /// Has standbys keep a copy of the slot, or no longer. Nobody may be reading it.
    pub async fn fit_slot(&self, walsender: &mut Walsender, assignment: &Assignment) -> Result<()> {
        let Assignment { slot_name, failover, .. } = assignment;
        walsender
            .query(&format!("ALTER_REPLICATION_SLOT {slot_name} (FAILOVER {failover})"))
            .await
            .map(drop)
            .map_err(there)
    }

    fn check(&self, assignment: &Assignment) -> Result<()> {
        let Facts { version, wal_level, is_standby, encoding, .. } = &self.facts;
        let (message, hint) = if *version < 150_000 {
            (
                format!("the publisher has PostgreSQL {}, and pg_cdc needs 15 or later", version / 10_000),
                "Upgrade it.".into(),
            )
        } else if assignment.failover && *version < 170_000 {
            (
                format!("the publisher has PostgreSQL {}, and failover needs 17 or later", version / 10_000),
                "Upgrade it, or CALL cdc.enable_db(failover => false).".into(),
            )
        } else if *is_standby {
            (
                "the publisher is a standby".into(),
                "Give its primary's address with CALL cdc.enable_db(publisher => '...').".into(),
            )
        } else if wal_level != "logical" {
            (
                format!("wal_level is {wal_level} on the publisher, and pg_cdc needs logical"),
                "Set wal_level = logical there, or the service's switch for logical replication, and restart it."
                    .into(),
            )
        } else if *encoding != assignment.encoding && (assignment.encoding != "UTF8" || encoding == "SQL_ASCII") {
            (
                format!("the publisher's encoding is {encoding}, and the distributor's is {}", assignment.encoding),
                String::from("Give the distributor the publisher's encoding, or UTF8 unless that is SQL_ASCII."),
            )
        } else {
            return Ok(());
        };
        Err(unfit(message, hint))
    }

    /// Checks the server, and connects to a walsender that prints values as we need them.
    pub async fn open(&self, assignment: &Assignment) -> Result<Opened> {
        self.check(assignment)?;
        // This fails on a format that we do not know.
        self.holder().await?;
        let opened = async {
            let mut walsender =
                self.target.clone().with_default_timeout(CONNECT_TIMEOUT).connect_for_replication().await?;
            let system = walsender.query("IDENTIFY_SYSTEM").await?;
            let encoding = escape_literal(if assignment.encoding == "SQL_ASCII" { "SQL_ASCII" } else { "UTF8" });
            walsender
                .query(&format!(
                    "SELECT {}, pg_catalog.set_config('client_encoding', {encoding}, false)",
                    list(pins(false))
                ))
                .await?;
            let own = walsender
                .query("SELECT pg_backend_pid(), setting FROM pg_settings WHERE name = 'wal_sender_timeout'")
                .await?;
            Ok::<_, Error>((walsender, system, own))
        };
        let (walsender, system, own) = opened.await.map_err(|error| self.explain(there(error)))?;
        let (Some([system, timeline]), Some([pid, timeout])) = (system.first_chunk(), own.first_chunk()) else {
            return Err(Error::new(&SqlState::PROTOCOL_VIOLATION, "the publisher's walsender gave no answer"));
        };
        let identity = format!("{system}/{timeline}/{}", self.facts.place.1);
        Ok(Opened { walsender, identity, pid: pid.parse().unwrap_or(0), timeout_ms: timeout.parse().unwrap_or(0) })
    }

    /// An ordinary connection has worked, so whatever fails is particular to replication.
    fn explain(&self, error: Error) -> Error {
        let role = Quoted::new(&self.facts.role);
        let hint = match error.sqlstate() {
            "42501" => format!(
                "Have a superuser run ALTER ROLE {role} REPLICATION there, or grant it the service's role for \
                 replication."
            ),
            "53300" => "Raise max_wal_senders there, or end a replication connection.".into(),
            "08P01" | "42601" | "0A000" => "A pooler seems to be in the way, and passes on no replication connection. \
                                            Give the server's own address with CALL cdc.enable_db(publisher => '...')."
                .into(),
            _ => return error,
        };
        error.remedy(hint)
    }

    /// Fails on a minor release whose decoding has a fault. A standby that was promoted can be older than its primary.
    pub async fn check_version(&self) -> Result<()> {
        self.call("require_version($1::integer)", &[&self.facts.version.to_string()]).await.map_err(there)
    }

    pub async fn look(&self, slot: &str, stored: Lsn) -> Result<Look> {
        let look: Look = self.fetch("look($1::name, $2::pg_lsn)", &[slot, &stored.to_string()]).await?;
        if look.is_synchronous {
            let message =
                "synchronous_standby_names on the publisher matches the log reader, so commits would wait for it";
            return Err(unfit(message.into(), "List the standbys by their names there, in place of *."));
        }
        Ok(look)
    }

    pub async fn take_turn(&self, slot: &str, turn: &str) -> Result<()> {
        self.call("take_turn($1::name, $2)", &[slot, turn]).await.map_err(there)
    }

    pub async fn set_published(&self, schemas: &[String]) -> Result<()> {
        self.call(
            "set_published(ARRAY(SELECT json_array_elements_text($1::json)::name))",
            &[&json!(schemas).to_string()],
        )
        .await
        .map_err(there)
    }

    pub async fn carry_out(&self, turn: &str, Request { relation, number, uses, .. }: &Request) -> Result<()> {
        self.call(
            "carry_out($1, $2::oid, $3::bigint, $4::jsonb)",
            &[turn, &relation.to_string(), &number.to_string(), &uses.to_string()],
        )
        .await
    }

    pub async fn post_tracer(&self, (publication, token): (i32, i64)) -> Result<()> {
        self.call("send('tracer', $1, $2)", &[&publication.to_string(), &token.to_string()]).await.map_err(there)
    }

    /// Has the tables reported that have changed. False where one was locked.
    pub async fn poll(&self, sources_only: bool) -> Result<bool> {
        loop {
            match self.fetch("poll($1::boolean)", &[&sources_only.to_string()]).await? {
                Polled::More => {}
                polled => return Ok(polled == Polled::Done),
            }
        }
    }

    /// The descriptions of sources that are later than the serial `known`, and the last one's serial.
    pub async fn latest(&self, known: u64) -> Result<(String, u64)> {
        self.fetch("latest($1::bigint)", &[&known.to_string()]).await
    }

    /// Returns when the server has ended our ordinary connection.
    pub async fn closed(&self) {
        while !self.session.is_closed() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }

    /// An LSN that is past every commit so far, and that the stream will reach.
    pub async fn flush_log(&self) -> Result<Lsn> {
        self.fetch("flush_log()", &[]).await
    }

    pub async fn close(self) {
        self.session.close().await;
    }
}
