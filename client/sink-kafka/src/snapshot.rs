//! Reading articles' rows from the publisher, and sending them as Debezium's snapshot reads.

use std::borrow::Cow;
use std::collections::HashMap;
use std::pin::pin;
use std::time::{Duration, Instant};

use futures_util::{Stream, TryStreamExt};
use pg_cdc_protocol::documents::{Article, CopyRequests, Mode};
use pg_cdc_protocol::{ArticleId, Value};
use pgcdc_delivery::{Loaded, Sink};
use pgcdc_distributor::{Snapshot, named};
use pgcdc_error::Result;
use pgcdc_pgcopy::relay::{self, Chunk, Format};
use pgcdc_pgcopy::{Progress, fields};
use tokio::time::timeout;

use crate::envelope::Source;
use crate::sink::KafkaSink;
use crate::topics::Topics;

/// A snapshot's rows. Each is held back until the next is known, since its message says whether it is the last.
struct Reads {
    source: Source,
    held: Option<(ArticleId, Vec<Option<Vec<u8>>>)>,
    /// The article of the row before that one.
    previous: Option<ArticleId>,
}

impl Reads {
    async fn push(&mut self, next: Option<(ArticleId, Vec<Option<Vec<u8>>>)>, topics: &mut Topics) -> Result<()> {
        let following = next.as_ref().map(|(id, _)| *id);
        let Some((id, texts)) = std::mem::replace(&mut self.held, next) else { return Ok(()) };
        self.source.snapshot = Some(match (self.previous.replace(id), following) {
            (_, None) => "last",
            (None, _) => "first",
            (_, Some(following)) if following != id => "last_in_data_collection",
            (Some(previous), _) if previous != id => "first_in_data_collection",
            _ => "true",
        });
        let row: Vec<_> = texts.iter().map(|text| text.as_deref().map_or(Value::Null, Value::Text)).collect();
        topics.send_rows(id, [None, Some(&row)], &self.source).await?;
        topics.kafka.commit_if_overdue().await
    }
}

/// A filter may pass no row for longer than a transaction may last.
async fn next_chunk(
    chunks: &mut (impl Stream<Item = Result<Chunk>> + Unpin),
    topics: &mut Topics,
) -> Result<Option<Chunk>> {
    loop {
        match timeout(Duration::from_secs(1), chunks.try_next()).await {
            Ok(chunk) => return chunk,
            Err(_) => topics.kafka.commit_if_overdue().await?,
        }
    }
}

impl KafkaSink {
    /// Gives the articles their definitions and their topics. In a first snapshot they are all that there are.
    pub(crate) async fn prepare(&mut self, articles: &[Article], is_copied: bool) -> Result<()> {
        let ids: Vec<_> = articles.iter().map(|article| article.id).collect();
        let gone = self.articles().live().map(|(id, _)| id).filter(|id| self.lacks_snapshot() && !ids.contains(id));
        gone.collect::<Vec<_>>().into_iter().for_each(|id| self.topics.release(id));
        articles.iter().for_each(|article| self.record(article.id, article.version, &article.definition));
        self.topics.kafka.state.head.unfinished.extend(&ids);
        [&mut self.unfinished, &mut self.without_topic].into_iter().for_each(|all| all.retain(|id| !ids.contains(id)));
        self.topics.claim(&ids, is_copied).await
    }

    pub(crate) async fn load(&mut self, requests: &CopyRequests, snapshot: Snapshot) -> Result<Loaded> {
        let (started, progress, publisher) = (Instant::now(), Progress::default(), self.publisher.clone());
        let (articles, meeting) = (&snapshot.as_ref().articles, snapshot.as_ref().meeting.clone());
        let (plan, parts) = snapshot.plan(self.subscription(), &articles.iter().collect::<Vec<_>>(), &progress).await?;
        let order: Vec<_> = articles.iter().map(|article| article.id).collect();
        let (readers, topics) = (snapshot.readers(&publisher, 1, &order).await?, &mut self.topics);
        topics.send_truncations(Source::now(meeting.start_lsn)).await?;
        let mut reads = Reads { source: topics.number(Source::now(meeting.start_lsn)), held: None, previous: None };

        let (session, mut rows) = (readers.sessions()[0], HashMap::new());
        let copied = async {
            for (&id, parts) in order.iter().zip(&parts) {
                readers.reach(session, id, false).await?;
                let (width, count) = (topics.get(id)?.0.fields.len(), rows.entry(id).or_default());
                for part in parts.queries.iter().inspect(|_| progress.add_part()) {
                    let mut chunks = pin!(relay::read(session, part, Format::Text, &progress).await?);
                    while let Some(chunk) = next_chunk(&mut chunks, topics).await? {
                        let mut texts = fields(&chunk.bytes).map(|text| text.map(Cow::into_owned));
                        for _ in 0..chunk.rows {
                            reads.push(Some((id, texts.by_ref().take(width).collect())), topics).await?;
                        }
                        *count += chunk.rows;
                    }
                }
                topics.kafka.state.articles.record_copy(id, *count, requests);
            }
            reads.push(None, topics).await?;
            topics.kafka.drain().await
        };
        let copied = publisher.reporting(&progress, copied).await;
        let copied = async move { copied.map(|()| readers)?.end().await }.await;
        let confirmed = snapshot.confirm(&publisher).await?;
        copied?;
        progress.end();
        let settings = &self.topics.kafka.settings;
        let ends = (named(&confirmed.articles), format!("kafka://{}/{}", settings.brokers, settings.prefix));
        Ok(Loaded { meeting, rows, report: plan.report(ends, Mode::Replace, &progress, started.elapsed()) })
    }
}
