//! A remote publisher, for those who read its tables or its state.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio_postgres::error::SqlState;

use crate::connection::Target;
use crate::session::Session;
use crate::{Failure, log_reader};

#[derive(Deserialize)]
pub struct Remote {
    address: String,
    pub slot_name: String,
    /// Whether our role on the distributor may stand in for a log reader.
    pub may_read_log: bool,
    /// Its locale, once a log reader has been there.
    pub default_collation: Option<String>,
}

/// Whether this is the database that has slot `$1`. No copy of it has, and no other.
pub const HAS_SLOT: &str =
    "SELECT to_json(EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND database = current_database()))";

impl Remote {
    pub fn target(&self) -> Result<Target, Failure> {
        log_reader::parse_address(&self.address)
    }

    pub async fn connect(&self) -> Result<Session, Failure> {
        let connected = async {
            let session = Session::connect(&self.target()?, &[]).await?;
            if session.alone(session.read(HAS_SLOT, &[&self.slot_name])).await? {
                return Ok(session);
            }
            let message = format!("the database at its address does not have slot {}", self.slot_name);
            Err(Failure::new(&SqlState::CONNECTION_FAILURE, message)
                .hint("pgcdc status says what is wrong with capture."))
        };
        connected.await.map_err(|failure| failure.context("publisher"))
    }

    /// The JSON of one query, on a connection of its own.
    pub async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T, Failure> {
        let session = self.connect().await?;
        let outcome = session.alone(session.read(sql, arguments)).await;
        session.close().await;
        outcome.map_err(|failure| failure.context("publisher"))
    }
}
