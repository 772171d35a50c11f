//! A schema change in the midst of the stream.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{CopyRequests, SchemaChange};
use pgcdc_delivery::Altered;
use pgcdc_error::Result;
use tracing::warn;

use crate::connections::Connections;
use crate::schema::{Purpose, Replica};
use crate::two_way::adopt_columns;

/// Carries out an article's next definition.
pub async fn follow(
    connections: &Connections,
    replica: &mut Replica,
    id: ArticleId,
    SchemaChange { version, definition, is_dropped, fills, .. }: &SchemaChange,
    is_stale: bool,
) -> Result<Altered> {
    let old = replica.tables.definition(id).cloned();
    let follow = async |replica: &mut Replica| {
        let new = match definition {
            // The cutover of a whole database makes a table anew that has only left, as by becoming unlogged.
            None if *is_dropped || connections.subscription.is_whole => {
                return replica.follow_drop(connections, id).await.map(|()| Altered::Done);
            }
            None => return replica.release(&connections.subscriber, id).await.map(|()| Altered::Done),
            Some(new) if replica.has_absorbed(new) => return Ok(Altered::Done),
            Some(new) => &replica.objects.translate(connections, new).await?,
        };
        if is_stale {
            replica.keep_up(connections, id, new).await?;
        } else if old.is_some() {
            if let Some(copy) = replica.tables.get_mut(id).filter(|_| new.is_two_way) {
                adopt_columns(connections, (&mut copy.definition, new), fills).await?;
            }
            return replica.alter(connections, (id, *version), new, fills).await;
        } else {
            let requests = CopyRequests::new();
            let claims = replica.claim(connections, &[(id, *version, new)], Purpose::Resync, &requests).await?;
            replica.finish(&connections.subscriber, &claims, &Default::default(), &requests).await?;
        }
        Ok(Altered::Done)
    };
    replica.attempt(connections, &old.iter().chain(definition).collect::<Vec<_>>(), follow).await
}

/// The same in a transaction that a person has asked to skip, where it is left out if it fails.
pub async fn follow_if_possible(
    connections: &Connections,
    replica: &mut Replica,
    id: ArticleId,
    change: &SchemaChange,
    is_stale: bool,
) -> Result<Altered> {
    let (subscriber, before) = (&connections.subscriber, replica.clone());
    subscriber.run("SAVEPOINT skipping").await?;
    match follow(connections, replica, id, change, is_stale).await {
        Ok(altered) => subscriber.run("RELEASE skipping").await.map(|()| altered),
        Err(error) if error.is_transient() => Err(error),
        Err(error) => {
            subscriber.run("ROLLBACK TO skipping; RELEASE skipping").await?;
            warn!("{error}");
            *replica = before;
            change.definition.iter().for_each(|new| replica.tables.record(id, change.version, new));
            Ok(Altered::LeftOut)
        }
    }
}
