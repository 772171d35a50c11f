//! Copying into a node, whose table has changes that did not come from the publisher.
//!
//! The copy would lose those that the publisher lacks, so it waits until that has them all. It may also bring changes of
//! other nodes that the subscriber has yet to get. The table's clocks say which, and their agents pass over those.

use std::time::Duration;

use futures_util::future::try_join_all;
use pg_cdc_protocol::documents::{Article, Clock, Meeting, VersionVector};
use pg_cdc_protocol::name::list;
use pg_cdc_protocol::{Lsn, RelationId};
use pgcdc_delivery::Source;
use pgcdc_error::{Error, Result, Retry, SqlState, literal};
use tokio::time::{Instant, sleep};

use super::counterparts::{Counterpart, Table, add_aliases};
use super::versions::{TableVersion, Versions};
use super::{Nodes, Unrecorded, call};
use crate::connections::Connections;
use crate::position::StoredPosition;
use crate::schema::Replica;

/// How long the publisher has to catch up, first with the subscriber's writers going on, and then with them held up.
const PATIENCE: Duration = Duration::from_secs(2);

/// Each article that has a table on the subscriber, with that.
async fn paired<'a>(connections: &Connections, articles: &'a [Article]) -> Result<Vec<(&'a Article, Table)>> {
    let tables: Vec<_> = articles.iter().map(|article| article.definition.table()).collect();
    let found = articles.iter().zip(Counterpart::of(connections, &tables).await?);
    Ok(found.filter_map(|(article, ours)| Some((article, ours.found()?))).collect())
}

/// The last changes that these tables have of nodes other than the publisher, each with its article.
async fn last_changes<'a>(
    (connections, nodes): (&Connections, &Nodes),
    tables: &[(&'a Article, Table)],
) -> Result<Vec<(&'a Article, TableVersion)>> {
    if tables.iter().any(|(_, table)| table.is_tracked) {
        Versions::await_own(&connections.subscriber).await?;
    }
    let read = tables.iter().map(|(_, table)| Versions::read(&connections.subscriber, table.relation, &[]));
    let (versions, own) = (try_join_all(read).await?, nodes.subscriber.borrow().id.clone());
    let changes = tables.iter().zip(versions).flat_map(|(&(article, ref table), versions)| {
        let is_sent =
            |it: &TableVersion| it.node != nodes.sender && (table.is_tracked || Some(&it.node) != own.as_ref());
        versions.table.into_iter().filter(is_sent).map(|version| (article, version)).collect::<Vec<_>>()
    });
    Ok(changes.collect())
}

fn first_lacking<'a>(publisher: &VersionVector, changes: &[(&'a Article, TableVersion)]) -> Option<&'a Article> {
    let is_lacking = |(article, last): &&(&Article, TableVersion)| {
        !publisher.reaches(article.definition.relation, &last.node, last.lsn)
    };
    changes.iter().find(is_lacking).map(|&(article, _)| article)
}

/// The first of these articles whose table has a change that a publisher with these clocks lacks.
pub async fn unsent<'a>(
    (connections, nodes): (&Connections, &Nodes),
    articles: &'a [Article],
    publisher: &VersionVector,
) -> Result<Option<&'a Article>> {
    Ok(first_lacking(publisher, &last_changes((connections, nodes), &paired(connections, articles).await?).await?))
}

async fn await_publisher((connections, nodes): (&Connections, &Nodes), tables: &[(&Article, Table)]) -> Result<()> {
    let (changes, started) = (last_changes((connections, nodes), tables).await?, Instant::now());
    while let Some(article) = first_lacking(&connections.publisher.fetch(&call("clocks", ""), &[]).await?, &changes) {
        if started.elapsed() > PATIENCE {
            let (table, name) = (article.definition.shown(), literal(&connections.subscription.name));
            let message = format!("{table} cannot be copied while the subscriber has changes that the publisher lacks");
            let hint = format!(
                "Get the other nodes' subscriptions to the publisher going, and this one follows. To give those changes \
                 up instead, drop the subscriber's two-way subscriptions, CALL cdc.take_over_subscriber({name}), and \
                 create them again with snapshot => false."
            );
            let error = Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message);
            return Err(error.remedy(hint).in_table(table).retry_as(Retry::Later));
        }
        sleep(Duration::from_millis(10)).await;
    }
    Ok(())
}

/// Keeps all other writers from these articles' tables, and returns once the publisher has what they have written.
pub async fn make_safe(ends: (&Connections, &Nodes), replica: &mut Replica, articles: &[Article]) -> Result<()> {
    let (connections @ Connections { subscriber, subscription, publisher, .. }, _) = ends;
    let (tables, is_forced) = (paired(connections, articles).await?, publisher.state(Lsn(0)).await?.may_take_over);
    if !is_forced {
        await_publisher(ends, &tables).await?;
    }
    StoredPosition::hold_other_nodes(subscriber, subscription).await?;
    if !tables.is_empty() {
        let lock = format!("LOCK {} IN EXCLUSIVE MODE", list(tables.iter().map(|(_, table)| table.name())));
        replica.attempt(connections, &[], async |_| subscriber.run(&lock).await).await?;
    }
    if !is_forced {
        await_publisher(ends, &tables).await?;
        // The publisher may have skipped a transaction, so rows that it did not remove wholesale should come back.
        for &(&Article { id, .. }, _) in tables.iter().filter(|(_, table)| table.is_known && table.is_tracked) {
            if replica.own_rows.has_removals(id) || replica.tables.definition(id).is_none() {
                replica.own_rows.vouch_for(id);
            }
        }
    }
    Ok(())
}

/// Gives the tables that have been copied at this `meeting` the clocks and versions of their sources.
pub async fn record_copies(
    (connections, nodes): (&Connections, &Nodes),
    (articles, meeting): (&[Article], &Meeting),
    unrecorded: &mut Unrecorded,
) -> Result<()> {
    let Connections { subscriber, subscription, publisher, .. } = connections;
    add_aliases(connections, &articles.iter().map(|article| article.definition.table()).collect::<Vec<_>>()).await?;
    let mut copied = meeting.peers.clone();
    copied.0.push(Clock {
        node: nodes.sender.clone(),
        name: subscription.name.clone(),
        relation: None,
        lsn: meeting.start_lsn,
        visibility: meeting.visibility.clone(),
        last_lsn: publisher.fetch(&call("head", ""), &[]).await?,
    });
    let own = nodes.subscriber.borrow().clone();
    let with_rows = nodes.publisher.has_third || own.has_third;
    for (article, Table { relation, .. }) in paired(connections, articles).await? {
        let source: RelationId = article.definition.relation;
        let Versions { table, mut rows } = Versions::of_publisher(publisher, source, with_rows).await?;
        rows.retain(|version| copied.has(source, &version.node, version.lsn, version.xid));
        if let Some(time) = rows.iter().map(|version| version.time).max() {
            Versions::await_time(subscriber, time).await?;
        }
        Versions::add(subscriber, relation, &rows, true).await?;
        let is_other = |node: &_| Some(node) != own.id.as_ref();
        unrecorded.clocks.extend(copied.for_copy(source, relation).into_iter().filter(|clock| is_other(&clock.node)));
        let others = table.into_iter().filter(|version| is_other(&version.node));
        unrecorded.tables.extend(others.map(|version| TableVersion { relation, ..version }));
    }
    Ok(())
}
