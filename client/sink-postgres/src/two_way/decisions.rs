//! What a person has decided in the other direction.
//!
//! A conflict stops both directions, and the same choice in each would leave the nodes different. A decision is on
//! record before its agent reads the other's, so of two that clash, at most one is carried out.

use std::collections::BTreeMap;

use pg_cdc_protocol::documents::{KeyDigest, NodeId};
use pg_cdc_protocol::{Lsn, RelationId, Xid};
use pgcdc_connection::Session;
use pgcdc_delivery::Stamp;
use pgcdc_error::Result;
use serde::Deserialize;
use uuid::Uuid;

use super::versions::key_array;
use super::{Verdict, ask, call};

/// A change that the subscriber has made to a row.
#[derive(Deserialize)]
struct Decided {
    node: NodeId,
    lsn: Lsn,
    xid: Xid,
    /// On the publisher.
    wins: bool,
}

/// By [`KeyDigest`], the oldest first.
#[derive(Default, Deserialize)]
pub struct Decisions(BTreeMap<Uuid, Vec<Decided>>);

impl Decisions {
    /// Those of the subscription to node `sender`, on the rows of a table with these `keys`.
    pub async fn read(subscriber: &Session, sender: &NodeId, table: RelationId, keys: &[KeyDigest]) -> Result<Self> {
        let sql = call("decisions", ", $1::uuid, $2::bigint, $3::uuid[]");
        ask(subscriber, &sql, &[&sender.0, &table.0.to_string(), &key_array(keys)]).await
    }

    /// Whether this `verdict` on a change to the publisher's table `relation` would leave the nodes with two rows.
    ///
    /// A node ends with the last of the other's changes that has won, or else with its own last. So no two rivals may
    /// both win, and for a change to lose, its last rival must win.
    pub fn clash_with(&self, verdict: Verdict, stamp: &Stamp, relation: RelationId, key: KeyDigest) -> bool {
        let decided = self.0.get(&Uuid::from_bytes(key)).into_iter().flatten();
        let mut rivals = decided.filter(|it| !stamp.seen.has(relation, &it.node, it.lsn, it.xid));
        match verdict {
            Verdict::Wins => rivals.any(|rival| rival.wins),
            _ => rivals.next_back().is_some_and(|last| !last.wins),
        }
    }
}
