//! Connections as psql takes them. libpq is the specification; `docs/connections.md` lists the differences.
//!
//! [`Target::parse`] gathers `keywords` from the text (`conninfo`, `url`), the `service_file` and the `environment`,
//! in that order of precedence, and checks them into a `target` with its `hosts`.
//!
//! [`Target::connect`] makes `attempts` on those hosts. Each reads the `password_file`, opens a `socket`, perhaps
//! starts `tls` and checks the `server_name`, and hands the stream to a client of the protocol for its `login`:
//! a `client` for SQL, on tokio-postgres, or our own `walsender` for replication. From then on a TCP socket is watched
//! for `silence`.
//!
//! A [`Session`] is a connection for SQL whose settings are pinned. It is what the other crates use.

#![forbid(unsafe_code)]

mod attempts;
mod client;
mod conninfo;
mod environment;
mod error;
mod hosts;
mod inbox;
mod keywords;
mod login;
mod next;
mod password_file;
mod server_name;
mod service_file;
mod session;
#[cfg(target_os = "linux")]
mod silence;
mod socket;
mod target;
mod tls;
mod url;
mod walsender;

pub use client::Connection;
pub use environment::Environment;
pub use error::ConnectionError;
pub use session::{CONNECT_TIMEOUT, OpenTransaction, STREAMING, Session, connect_to_wait, describe_processes, pins};
pub use target::Target;
pub use walsender::Walsender;
