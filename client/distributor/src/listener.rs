//! The one connection on which all of a program's subscriptions hear of new segments.
//!
//! A notification wakes every backend that listens, so a connection for each would cost the server that many wake-ups.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use pgcdc_connection::{Connection, Target, connect_to_wait};
use pgcdc_error::Result;
use tokio::sync::Mutex;
use tokio_postgres::SimpleQueryMessage;

use crate::distributor::Distributor;
use crate::recent::Recent;

/// The channel on which `cdc.wait_for_subscription()` asks for reports.
pub const AWAITED: &str = "pg_cdc_awaited";

/// The channel that is notified when a large transaction is found running.
pub const AHEAD: &str = "pg_cdc_ahead";

/// What tells a backend from any other, of any server, among the columns of `pg_stat_activity`.
const BACKEND: &str =
    "pg_catalog.concat_ws(' ', pid, datid, pg_catalog.date_part('epoch', backend_start)::pg_catalog.int8)";

/// The channel that is notified of a publication's segments.
pub fn channel(publication: i32) -> String {
    format!("pg_cdc_queue_{}", publication)
}

pub struct Listener {
    pub connection: Connection,
    /// False behind a pooler, which may lose notifications.
    pub is_direct: bool,
    backend: String,
    /// These belong to the connection, since a server that has crashed or been replaced may have other segments.
    queues: Mutex<BTreeMap<i32, Weak<Recent>>>,
}

/// The listener, for as long as any subscription uses it.
#[derive(Clone, Default)]
pub struct SharedListener(Arc<Mutex<Weak<Listener>>>);

impl SharedListener {
    /// One that is connected to the same server and database as `distributor`.
    pub async fn beside(&self, distributor: &Distributor, target: &Target) -> Result<Arc<Listener>> {
        let mut shared = self.0.lock().await;
        let sql = format!("SELECT to_json(EXISTS (SELECT FROM pg_stat_activity WHERE {BACKEND} = $1))");
        if let Some(listener) = shared.upgrade().filter(|listener| !listener.connection.is_closed())
            && distributor.fetch(&sql, &[&listener.backend]).await?
        {
            return Ok(listener);
        }
        let listener = Arc::new(Listener::connect(target).await?);
        *shared = Arc::downgrade(&listener);
        Ok(listener)
    }
}

impl Listener {
    async fn connect(target: &Target) -> Result<Self> {
        let connection = connect_to_wait(target).await?;
        let sql = format!(
            "SET LOCAL ROLE NONE; LISTEN {AWAITED}; LISTEN {AHEAD};
             SELECT {BACKEND} FROM pg_catalog.pg_stat_get_activity(pg_catalog.pg_backend_pid())"
        );
        let backend = connection.simple_query(&sql).await?.iter().find_map(|message| match message {
            SimpleQueryMessage::Row(row) => row.try_get(0).ok()?.map(String::from),
            _ => None,
        });
        let is_direct = connection.is_direct().await?;
        Ok(Self { connection, is_direct, backend: backend.unwrap_or_default(), queues: Mutex::default() })
    }

    /// Listens for a publication's segments, and returns those that its other subscriptions have read.
    pub async fn follow(&self, publication: i32) -> Result<Arc<Recent>> {
        let mut queues = self.queues.lock().await;
        if let Some(recent) = queues.get(&publication).and_then(Weak::upgrade) {
            return Ok(recent);
        }
        self.connection.batch_execute(&format!("LISTEN {}", channel(publication))).await?;
        let recent = Arc::default();
        queues.insert(publication, Arc::downgrade(&recent));
        Ok(recent)
    }
}
