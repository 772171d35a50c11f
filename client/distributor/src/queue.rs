//! Reading a subscription's queue, and waiting for more.
//!
//! A subscription reads for itself until it has reached the end. From then on it shares the `listener` and the `recent`
//! reads with the program's other subscriptions.

use std::cell::Cell;
use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pg_cdc_protocol::documents::Subscription;
use pg_cdc_protocol::segment::Segment;
use pgcdc_error::Result;
use tokio::sync::SetOnce;
use tokio::time::timeout;
use tokio_postgres::types::Json;

use crate::listener::{AWAITED, Listener, channel};
use crate::publisher::Publisher;
use crate::recent::{Place, Read, Recent};

/// How long to wait for another subscription's read. Its connection may hang.
const PATIENCE: Duration = Duration::from_millis(200);

/// How long a request for reports holds. `cdc.wait_for_subscription()` repeats it every second.
const AWAITED_FOR: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Queue {
    shared: SetOnce<(Arc<Listener>, Arc<Recent>)>,
    /// A time at which nothing followed what has been read, while we were listening.
    was_last_at: Cell<Option<Instant>>,
}

impl Queue {
    /// Returns once the subscription has reached the end of its queue.
    pub async fn listener(&self) -> &Listener {
        &self.shared.wait().await.0
    }

    pub async fn close(self) {
        if let Some(listener) = self.shared.into_inner().and_then(|(listener, _)| Arc::into_inner(listener)) {
            listener.connection.close().await;
        }
    }
}

impl Publisher {
    pub(crate) async fn read_queue(&self, after: Place) -> Result<Option<Vec<Arc<[u8]>>>> {
        let (asked_at, shared) = (Instant::now(), self.queue.shared.get());
        let recent = shared.map(|(_, recent)| recent).filter(|recent| Arc::strong_count(recent) > 1);
        // That nothing follows counts only if it was so after we were asked.
        let known = || {
            let (segments, was_last_at) = recent?.after(after, &self.subscription);
            self.queue.was_last_at.set(was_last_at);
            (!segments.is_empty() || was_last_at >= Some(asked_at)).then_some(segments)
        };
        let mut turn = None;
        if let Some(recent) = recent {
            if let Some(segments) = known() {
                return Ok(Some(segments));
            }
            turn = timeout(PATIENCE, recent.turn.lock()).await.ok();
        }
        if let Some(segments) = known() {
            return Ok(Some(segments));
        }
        let Some(read) = self.fetch_segments(after).await? else { return Ok(None) };
        let segments = read.segments.iter().map(|(_, segment)| Arc::clone(segment)).collect();
        self.queue.was_last_at.set(shared.and(read.was_last_at));
        if let Some(recent) = recent {
            recent.add(read);
        }
        drop(turn);
        Ok(Some(segments))
    }

    /// `None` where one of them has been cleaned up.
    async fn fetch_segments(&self, after: Place) -> Result<Option<Read>> {
        let sql = "SELECT * FROM cdc_internal.agent_read(cdc_internal.caller(), $1::uuid, $2::integer, $3::pg_lsn, $4::bigint)";
        let Subscription { id, revision, .. } = &self.subscription;
        let arguments = [id.as_str(), &revision.to_string(), &after.0.to_string(), &after.1.to_string()];
        let started = Instant::now();
        let mut read = Read { after, segments: Vec::new(), was_last_at: None, revisions: Default::default() };
        for row in self.distributor.session.fetch_often(sql, &arguments).await? {
            match (row.try_get::<_, Option<&[u8]>>(0)?, row.try_get(1)?) {
                (Some(segment), _) => {
                    let (_, head) = Segment::heads(segment)?;
                    read.segments.push(((head.last_lsn, head.segments.cast_signed()), segment.into()));
                }
                (None, Some(Json((is_last, revisions)))) => {
                    (read.was_last_at, read.revisions) = (bool::then_some(is_last, started), revisions);
                }
                (None, None) => return Ok(None),
            }
        }
        Ok(Some(read))
    }

    pub(crate) fn may_have_more(&self) -> bool {
        let channel = channel(self.subscription.publication_id);
        let known = self.queue.shared.get().zip(self.queue.was_last_at.get());
        known.is_none_or(|((listener, _), since)| {
            !listener.is_direct || listener.connection.is_notified(&channel, since)
        })
    }

    pub(crate) async fn wait_for_more(&self) -> Result<()> {
        let publication = self.subscription.publication_id;
        let Some(connection) = self.queue.shared.get().map(|(listener, _)| &listener.connection) else {
            let listener = self.address.listener.beside(&self.distributor, &self.address.target).await?;
            let recent = listener.follow(publication).await?;
            let _ = self.queue.shared.set((listener, recent));
            return Ok(());
        };
        match self.queue.was_last_at.get() {
            // This fails, as the connection is lost.
            Some(since) if !connection.notified(&channel(publication), since).await => {
                Ok(connection.batch_execute("").await?)
            }
            _ => Ok(()),
        }
    }

    pub(crate) async fn wait_for_waiter(&self) {
        let since = Instant::now().checked_sub(AWAITED_FOR).unwrap_or_else(Instant::now);
        match self.queue.shared.get() {
            Some((listener, _)) if listener.connection.notified(AWAITED, since).await => {}
            _ => pending().await,
        }
    }
}
