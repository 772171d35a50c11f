//! The source transaction that is being read.

use pg_cdc_protocol::documents::InstanceId;
use pg_cdc_protocol::segment::Relay;
use pg_cdc_protocol::{Lsn, RelationId, Transaction};

use super::route::Route;
use super::session::Session;
use super::store::Position;

pub struct Current {
    pub transaction: Transaction,
    /// Its commit LSN without our offset.
    pub wal_lsn: Lsn,
    /// Its commit time in history.
    pub time: i64,
    /// The ordinal of the change at hand.
    pub seqval: i64,
    already_stored: i64,
    /// The capture instances whose tables it has touched, in order.
    pub instances: Vec<InstanceId>,
    /// The tables that it has written and that no instance captures, as far as that is known.
    pub uncaptured: Vec<RelationId>,
    pub session: Session,
    /// What it gave to `cdc.set_context()`.
    pub context: Option<Vec<u8>>,
    /// The name of the replication origin that it was replayed from.
    pub origin: Option<Vec<u8>>,
    /// What an agent has said of it.
    pub relay: Option<Relay>,
    pub seen: Option<String>,
    /// The session and the context that it has passed on, which take the place of its own.
    pub relayed_author: Option<(Session, Option<Vec<u8>>)>,
}

impl Current {
    pub fn new(transaction: Transaction, wal_lsn: Lsn, time: i64, already_stored: i64) -> Self {
        Self {
            transaction,
            wal_lsn,
            time,
            seqval: 0,
            already_stored,
            instances: Vec::new(),
            uncaptured: Vec::new(),
            session: Session::default(),
            context: None,
            origin: None,
            relay: None,
            seen: None,
            relayed_author: None,
        }
    }

    /// The transaction as history has it.
    pub fn dated(&self) -> Transaction {
        Transaction { commit_time: self.time, ..self.transaction }
    }

    /// Gives the next change its ordinal. False for one that was stored before a restart.
    pub fn count_change(&mut self, position: &mut Position) -> bool {
        self.seqval += 1;
        let is_new = self.seqval > self.already_stored;
        if is_new {
            (position.partial_lsn, position.partial_changes) = (Some(self.wal_lsn), Some(self.seqval));
        }
        is_new
    }

    /// Whether all that was stored of it before a restart has come again.
    pub fn has_caught_up(&self) -> bool {
        self.seqval >= self.already_stored
    }

    pub fn touch(&mut self, route: &Route) {
        route.instances.iter().for_each(|instance| self.touch_instance(instance.id));
    }

    pub fn touch_instance(&mut self, id: InstanceId) {
        if let Err(place) = self.instances.binary_search(&id) {
            self.instances.insert(place, id);
        }
    }
}
