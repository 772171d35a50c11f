//! A subscriber that takes writes of its own, to the same tables. `two_way.rs` of crate delivery says in what order its
//! changes come.
//!
//! # Why the nodes end equal
//!
//! Every change is checked against the row that its node had, in `apply/contested.rs`. Without a rule, one that finds
//! another row, or a version that its node had not seen, stops the subscription. If none does, each node has walked the
//! same steps from the same row, in whatever order, and so has come to the same row. A person's `decisions` at such
//! a stop must agree in the two directions.
//!
//! With one, the `rule` orders all changes to a row alike on every node, and never against the order in which a node
//! has had them. Each keeps the last in that order, which its row `versions` tell it.
//!
//! A change may be older than a migration that the subscriber has made, so it finds its table and columns as their
//! `counterparts`. And `copies` replace a table only once their source has all the changes that it has.

mod copies;
mod counterparts;
mod decisions;
mod rule;
mod sequences;
mod versions;

use std::cell::RefCell;
use std::collections::BTreeSet;

use pg_cdc_protocol::documents::{Clock, Node, NodeId, VersionVector};
use pg_cdc_protocol::{ArticleId, Lsn};
use pgcdc_connection::Session;
use pgcdc_delivery::{Articles, Clocks, Position};
use pgcdc_distributor::Publisher;
use pgcdc_error::{Error, Result, SqlState};
use serde::de::DeserializeOwned;
use serde_json::json;

pub use self::copies::{make_safe, record_copies, unsent};
pub use self::counterparts::{Counterpart, Table as OurTable, add_aliases, adopt_columns};
pub use self::decisions::Decisions;
pub use self::rule::{Rule, Verdict};
pub use self::sequences::collisions;
pub use self::versions::{RowVersion, TableVersion, Versions};
use crate::connections::Connections;
use crate::relay::Relay;

/// The two ends of a two-way subscription.
pub struct Nodes {
    /// The publisher's.
    pub sender: NodeId,
    pub publisher: Node,
    /// As of our last commit there.
    pub subscriber: RefCell<Node>,
}

/// What the open transaction has yet to record.
#[derive(Default)]
pub struct Unrecorded {
    /// The articles whose tables it has given their definitions.
    pub fitted: BTreeSet<ArticleId>,
    /// Those of the tables that it has copied.
    pub clocks: Vec<Clock>,
    pub tables: Vec<TableVersion>,
}

/// The SQL that calls a function of `sql/4-replication/two_way`.
fn call(function: &str, parameters: &str) -> String {
    format!("SELECT cdc_internal.node_{function}(cdc_internal.caller(){parameters})")
}

/// Runs it on the subscriber with the agent's own rights, in the open transaction if there is one.
async fn ask<T: DeserializeOwned>(subscriber: &Session, sql: &str, arguments: &[&str]) -> Result<T> {
    if subscriber.open_transaction().is_none() {
        return subscriber.fetch(sql, arguments).await;
    }
    let ((), answer) =
        tokio::try_join!(biased; subscriber.run("SET LOCAL ROLE NONE"), subscriber.read(sql, arguments))?;
    Ok(answer)
}

impl Nodes {
    /// `None` for a subscriber that is not enabled. It cannot send anything back, and only has its rows checked.
    pub async fn read(publisher: &Publisher, subscriber: &Session, relay: Relay) -> Result<Option<Self>> {
        let refusal = |code, message: &str, hint: &str| Err(Error::new(code, message).hint(hint));
        if !relay.is_republished {
            return Ok(None);
        } else if !relay.is_heard {
            let message = "the subscriber could not tell the agent's changes from its own";
            let hint = "It needs this release of the extension, and the agent's role there needs REPLICATION.";
            return refusal(&SqlState::INSUFFICIENT_PRIVILEGE, message, hint);
        }
        let sql = call("state", "");
        let (theirs, ours): (Node, Node) = tokio::try_join!(publisher.fetch(&sql, &[]), ask(subscriber, &sql, &[]))?;
        let sender = theirs.id.clone().ok_or_else(|| Error::restart("the subscription has been dropped"))?;
        if ours.id.as_ref() == Some(&sender) {
            let message = "the subscriber and the publisher are copies of one node";
            let hint = "Drop the extension in the newer one, and create and enable it again.";
            return refusal(&SqlState::DUPLICATE_OBJECT, message, hint);
        }
        Ok(Some(Self { sender, publisher: theirs, subscriber: ours.into() }))
    }

    /// What the publisher had seen at the subscriber's position. `None` until that has been recorded.
    pub async fn seen(&self, subscriber: &Session) -> Result<Option<VersionVector>> {
        ask(subscriber, &call("seen", ", $1::uuid"), &[&self.sender.0]).await
    }

    /// Records the `position` that the open transaction moves to, and the rest of what it has done.
    pub async fn record(
        &self,
        connections: &Connections,
        (position, has_moved): (&Position, bool),
        (articles, mut unrecorded): (&Articles, Unrecorded),
    ) -> Result<()> {
        let fitted = unrecorded.fitted.iter().filter_map(|&id| articles.definition(id));
        counterparts::add_aliases(connections, &fitted.map(|table| table.table()).collect::<Vec<_>>()).await?;
        unrecorded.clocks.push(Clock {
            node: self.sender.clone(),
            name: connections.subscription.name.clone(),
            relation: None,
            lsn: position.applied_lsn,
            visibility: position.visibility.clone(),
            // Where a position starts, there need be no transaction for another to reach.
            last_lsn: if has_moved { position.applied_lsn } else { Lsn(0) },
        });
        let Node { conflicts, since, .. } = &self.publisher;
        let peer = json!({ "node": self.sender, "conflicts": conflicts, "since": since, "seen": position.seen });
        let [peer, clocks, tables] =
            [peer, json!(unrecorded.clocks), json!(unrecorded.tables)].map(|it| it.to_string());
        let sql = call("commit", ", $1::jsonb, $2::jsonb, $3::jsonb");
        let now: Node = ask(&connections.subscriber, &sql, &[&peer, &clocks, &tables]).await?;
        match self.subscriber.replace(now.clone()).has_other_readers == now.has_other_readers {
            true => Ok(()),
            false => Err(Error::restart("the subscriber's changes have other readers than before")),
        }
    }
}

pub async fn clocks(subscriber: &Session) -> Result<Clocks> {
    let sql = "SELECT json_build_array(cdc_internal.node_state(cdc_internal.caller())->'id',
                                       cdc_internal.node_clocks(cdc_internal.caller()))";
    ask(subscriber, sql, &[]).await.map(|(id, vector)| Clocks { id, vector })
}
