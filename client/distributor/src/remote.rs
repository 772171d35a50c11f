//! Connecting to a remote publisher, for those who read its tables or its state.

use pg_cdc_protocol::documents::RemotePublisher;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use serde::de::DeserializeOwned;

/// A stored address, which `cdc.enable_db()` has checked only for secrets.
pub fn parse_address(address: &str) -> Result<Target> {
    Target::parse(address).map_err(|error| {
        Error::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the publisher's address: {error}"))
            .hint("Give it one that psql would take, with CALL cdc.enable_db(publisher => '...').")
    })
}

/// Whether a session is on the publisher's database. No copy of that has the slot, and no other database.
pub async fn is_publisher(session: &Session, remote: &RemotePublisher) -> Result<bool> {
    let sql = "SELECT to_json(EXISTS (SELECT FROM pg_replication_slots
                                      WHERE slot_name = $1 AND database = current_database()))";
    session.fetch(sql, &[&remote.slot_name]).await
}

pub(crate) async fn connect(remote: &RemotePublisher) -> Result<Session> {
    let connected = async {
        let session = Session::connect(&parse_address(&remote.address)?, &[]).await?;
        if is_publisher(&session, remote).await? {
            return Ok(session);
        }
        let message = format!("the database at its address does not have slot {}", remote.slot_name);
        Err(Error::new(&SqlState::CONNECTION_FAILURE, message).hint("pgcdc status says what is wrong with capture."))
    };
    connected.await.map_err(|error| error.context("publisher"))
}

/// The JSON of one query, on a connection of its own.
pub async fn fetch<T: DeserializeOwned>(remote: &RemotePublisher, sql: &str, arguments: &[&str]) -> Result<T> {
    let session = connect(remote).await?;
    let outcome = session.fetch(sql, arguments).await;
    session.close().await;
    outcome.map_err(|error| error.context("publisher"))
}
