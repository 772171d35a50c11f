//! Databases that all take writes to the same tables. Each is a *node*, and sends the others only its own changes.

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::delivery::Visibility;
use crate::{FormatError, Lsn, RelationId, Table, Value, Xid};

/// Who wins where two nodes have changed one row, each before it had the other's change.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Conflicts {
    Error,
    Latest,
    Publisher,
}

/// A UUID, which a database gets with its first two-way subscription.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct NodeId(pub String);

/// `cdc_internal.node_state()`.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Node {
    pub id: Option<NodeId>,
    /// `None` unless it has a two-way subscription.
    pub conflicts: Option<Conflicts>,
    /// When it got its first, in microseconds since 2000.
    pub since: Option<i64>,
    /// The node that it knows to have asked first that the publisher win, and when.
    pub main: Option<(i64, NodeId)>,
    /// Its place among the nodes that it knows, by `since`, from 1.
    pub place: i64,
    /// It exchanges changes with more than one other.
    pub has_third: bool,
    /// It has history, or a subscription that is not two-way.
    pub has_other_readers: bool,
}

/// How much of one node's changes a database has.
#[derive(Clone, Serialize, Deserialize)]
pub struct Clock {
    pub node: NodeId,
    /// Of that node's subscription, for people to read.
    pub name: String,
    /// The database's table that has so much by a copy. `None` for what all of them have.
    pub relation: Option<RelationId>,
    /// It has every transaction up to here,
    pub lsn: Lsn,
    /// and the later ones that this sees,
    pub visibility: Visibility,
    /// but none after this one of that node's queue.
    pub last_lsn: Lsn,
}

impl Clock {
    pub fn has(&self, lsn: Lsn, xid: Xid) -> bool {
        lsn <= self.lsn || self.visibility.sees_xid(lsn, xid)
    }

    fn add(&mut self, other: &Self) {
        (self.lsn, self.last_lsn) = (self.lsn.max(other.lsn), self.last_lsn.max(other.last_lsn));
        // A later snapshot sees all that an earlier one does.
        if other.visibility.horizon_lsn > self.visibility.horizon_lsn {
            self.visibility = other.visibility.clone();
        }
    }

    fn covers(&self, other: &Self) -> bool {
        self.lsn >= other.lsn && self.lsn.max(self.visibility.horizon_lsn) >= other.visibility.horizon_lsn
    }
}

/// How much of each other node's changes a database has.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct VersionVector(pub Vec<Clock>);

impl VersionVector {
    pub fn decode(json: &str) -> Result<Self, FormatError> {
        serde_json::from_str(json).map_err(|error| FormatError::Malformed(error.to_string()))
    }

    /// The clocks that hold for a table.
    fn of(&self, relation: RelationId) -> impl Iterator<Item = &Clock> {
        self.0.iter().filter(move |clock| clock.relation.is_none_or(|own| own == relation))
    }

    /// Whether a table has what a transaction of that node did to it.
    pub fn has(&self, relation: RelationId, node: &NodeId, lsn: Lsn, xid: Xid) -> bool {
        self.of(relation).any(|clock| clock.node == *node && clock.has(lsn, xid))
    }

    /// Whether it has all of that node's transactions up to `lsn`.
    pub fn reaches(&self, relation: RelationId, node: &NodeId, lsn: Lsn) -> bool {
        self.of(relation).any(|clock| clock.node == *node && clock.lsn >= lsn)
    }

    /// Whether a copy has given a table changes that the other tables have yet to get.
    pub fn is_ahead(&self, relation: RelationId) -> bool {
        let reached =
            |node| self.0.iter().find(|it| it.node == node && it.relation.is_none()).map_or(Lsn(0), |it| it.lsn);
        self.0.iter().any(|clock| clock.relation == Some(relation) && clock.last_lsn > reached(clock.node.clone()))
    }

    /// One clock for each node, for the table that `relation` is copied into.
    pub fn for_copy(&self, relation: RelationId, copy: RelationId) -> Vec<Clock> {
        let mut clocks = Self::default();
        self.of(relation).for_each(|clock| clocks.merge(&Clock { relation: Some(copy), ..clock.clone() }));
        clocks.0
    }

    /// Takes in what the database has got since. A node's clock for all tables stands for the `last_lsn` of any.
    pub fn add(&mut self, clock: &Clock) {
        self.merge(clock);
        self.merge(&Clock { relation: None, lsn: Lsn(0), visibility: Visibility::default(), ..clock.clone() });
        let all = self.0.iter().find(|it| it.node == clock.node && it.relation.is_none()).cloned();
        self.0.retain(|it| {
            it.relation.is_none() || !all.as_ref().is_some_and(|all| all.node == it.node && all.covers(it))
        });
    }

    fn merge(&mut self, clock: &Clock) {
        match self.0.iter_mut().find(|it| (&it.node, it.relation) == (&clock.node, clock.relation)) {
            Some(known) => known.add(clock),
            None => self.0.push(clock.clone()),
        }
    }

    /// A clock of ours that `other`, the vector of the database with that `id`, has yet to reach.
    pub fn ahead_of(&self, other: &Self, id: Option<&NodeId>) -> Option<&Clock> {
        let is_reached = |ours: &Clock| {
            ours.last_lsn == Lsn(0)
                || other.0.iter().any(|it| it.node == ours.node && it.relation.is_none() && it.lsn >= ours.last_lsn)
        };
        self.0.iter().find(|ours| ours.relation.is_none() && Some(&ours.node) != id && !is_reached(ours))
    }
}

/// Stands for a row's key in `cdc_internal.row_versions`.
pub type KeyDigest = [u8; 16];

/// Makes those of one table's rows.
#[derive(Default)]
pub struct KeyDigester(Vec<usize>);

impl KeyDigester {
    /// Columns go by name, since nodes may have them in different orders.
    pub fn new(table: &Table) -> Self {
        let mut places: Vec<_> = table.key.iter().filter_map(|&number| table.position(number)).collect();
        places.sort_by_key(|&place| &table.columns[place].name);
        Self(places)
    }

    /// For the row that has each `value` in that place. `None` where the table has no key.
    pub fn digest<'v>(&self, value: impl Fn(usize) -> Value<'v>) -> Option<KeyDigest> {
        let mut key = Vec::new();
        self.0.iter().for_each(|&place| value(place).put(&mut key));
        Sha256::digest(&key).first_chunk().copied().filter(|_| !self.0.is_empty())
    }
}
