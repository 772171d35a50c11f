//! Connections whose settings owe nothing to a database's or a role's defaults.

use std::time::Duration;

use pg_cdc_protocol::settings::PINNED;
use postgres_protocol::escape::escape_literal;

use crate::Failure;
use crate::connection::{Connection, Target};
use crate::name::list;

/// Where the user sets none. Without one, a server that does not answer would never be reported.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// A server must notice within a minute that our host has died, since our session there holds locks.
const KEEPALIVES: &[(&str, &str)] =
    &[("tcp_keepalives_idle", "30"), ("tcp_keepalives_interval", "10"), ("tcp_keepalives_count", "3")];

/// Connects, and sets all that decides how values are printed and read.
pub async fn connect(target: &Target) -> Result<Connection, Failure> {
    let connection = target.clone().with_default_timeout(CONNECT_TIMEOUT).connect().await?;
    let settings = PINNED.iter().chain(KEEPALIVES).map(|(name, value)| {
        format!("pg_catalog.set_config({}, {}, false)", escape_literal(name), escape_literal(value))
    });
    connection.batch_execute(&format!("SELECT {}", list(settings))).await?;
    Ok(connection)
}
