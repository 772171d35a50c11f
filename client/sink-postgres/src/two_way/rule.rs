//! Which of two changes to a row wins, where each was made without the other. No I/O.
//!
//! Under `error` it is for a person to say, even if the row has come to be as the change expects.
//!
//! Under `latest` it is the one with the later commit time. No node applies a change before its own clock has passed
//! that time, so whatever it writes afterwards is later still.
//!
//! Under `publisher` one node is the *main* one: the first that has asked for that. Its change beats every other that
//! was made without it, and starts the row's history afresh. The others' changes go by their times.

use pg_cdc_protocol::RelationId;
use pg_cdc_protocol::documents::{Conflicts, NodeId};
use pgcdc_delivery::Stamp;

use super::Nodes;
use super::versions::{RowVersion, TableVersion};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verdict {
    Wins,
    Loses,
    /// It is for a person to decide.
    Stops,
}

#[derive(Default)]
pub struct Rule {
    /// `None` where the subscriber is no node.
    pub sender: Option<NodeId>,
    own: Option<NodeId>,
    main: Option<NodeId>,
    pub is_sender_main: bool,
    pub is_by_time: bool,
    /// A third node's changes will be compared with the sender's.
    pub records_versions: bool,
}

impl Rule {
    pub fn new(nodes: Option<&Nodes>, conflicts: Conflicts) -> Self {
        let Some(Nodes { sender, publisher, subscriber }) = nodes else {
            return Self { is_sender_main: conflicts == Conflicts::Publisher, ..Self::default() };
        };
        let subscriber = subscriber.borrow();
        // What one end remembers of the other may be out of date.
        let has_withdrawn = |id: &NodeId| {
            [publisher, &subscriber]
                .iter()
                .any(|end| end.id.as_ref() == Some(id) && end.conflicts != Some(Conflicts::Publisher))
        };
        let claims = publisher.main.iter().chain(&subscriber.main).filter(|(_, id)| !has_withdrawn(id));
        let main = claims.min().map(|(_, id)| id.clone());
        let is_by_time = conflicts != Conflicts::Error && subscriber.conflicts.is_none_or(|theirs| theirs == conflicts);
        Self {
            sender: Some(sender.clone()),
            is_sender_main: main.as_ref() == Some(sender),
            records_versions: subscriber.has_third,
            own: subscriber.id.clone(),
            is_by_time,
            main,
        }
    }

    /// Whether it settles conflicts by the versions, which must then be complete.
    pub fn needs_all_versions(&self) -> bool {
        self.is_by_time || self.main.is_some()
    }

    /// Whether a change was made without a migration that has given the `table` values which we cannot work out. The
    /// default of a column that the change `lacks` is for the node that added it to evaluate.
    pub fn misses_migration(&self, stamp: &Stamp, relation: RelationId, table: &[TableVersion], lacks: bool) -> bool {
        table.iter().filter(|it| Some(&it.node) != self.sender.as_ref()).any(|it| {
            let filled_lsn = it.wholesale_lsn.filter(|_| lacks && Some(&it.node) != self.own.as_ref());
            it.converted_lsn.max(filled_lsn).is_some_and(|lsn| !stamp.seen.reaches(relation, &it.node, lsn))
        })
    }

    /// For a change to a row of the publisher's table `relation`. The subscriber has these versions of that `row` and
    /// its `table`, and the row may be just `as_expected`.
    pub fn judge(
        &self,
        stamp: &Stamp,
        relation: RelationId,
        (row, table): (&[RowVersion], &[TableVersion]),
        is_as_expected: bool,
    ) -> Verdict {
        let is_other = |node: &NodeId| Some(node) != self.sender.as_ref();
        let mut rivals =
            row.iter().filter(|it| is_other(&it.node) && !stamp.seen.has(relation, &it.node, it.lsn, it.xid));
        let is_later = |rival: &RowVersion| {
            (rival.time, Some(&rival.node)) > (stamp.transaction.commit_time, self.sender.as_ref())
        };
        let is_replaced = |it: &TableVersion| {
            is_other(&it.node) && it.wholesale_lsn.is_some_and(|lsn| !stamp.seen.reaches(relation, &it.node, lsn))
        };
        let beats = |rival: &RowVersion| Some(&rival.node) == self.main.as_ref() || self.is_by_time && is_later(rival);
        match rivals.clone().next().is_some() {
            _ if self.is_sender_main => Verdict::Wins,
            true if rivals.any(beats) => Verdict::Loses,
            true if self.is_by_time => Verdict::Wins,
            false if is_as_expected || self.is_by_time && table.iter().any(is_replaced) => Verdict::Wins,
            // Where no change explains why the row differs, the other node might let ours win too.
            _ => Verdict::Stops,
        }
    }
}
