//! A subscriber of the whole database.
//!
//! The stream brings the tables and what they need. All else is found by comparing what `pg_dump` makes of the two ends
//! (`dump`), and running the statements in which they differ (`objects`). A table cannot be dropped and made anew, so
//! its `properties` are compared one by one. The `contents` that are in no WAL are copied last.
//!
//! While rows flow, the publisher's catalog is ahead of them. So until the cutover nothing is made that could refuse a
//! row, or act on it a second time, and nothing is touched that the stream looks after.

mod contents;
mod dump;
mod entry;
mod objects;
mod properties;
mod readiness;

use std::rc::Rc;
use std::time::{Duration, Instant};

use pgcdc_connection::Session;
use pgcdc_delivery::{Delivery, Sink};
use pgcdc_error::{Error, Result, SqlState};
use tracing::{info, warn};

pub(crate) use self::contents::LargeObjects;
pub use self::contents::Refreshed;
use self::dump::PgDump;
pub use self::readiness::missing;
pub(crate) use self::readiness::require_ready;
use crate::connections::Connections;
use crate::sink::PostgresSink;

/// The publisher's catalog is looked at no more often than this, nor for more than a twentieth of the time.
const INTERVAL: Duration = Duration::from_secs(30);

/// A value that changes with all that `pg_dump` would show, and seldom otherwise.
const STAMP: &str = "
    SELECT to_json(sum(hashtextextended(version, 0))::text) FROM (
        SELECT xmin::text || ctid::text FROM pg_proc WHERE oid >= 16384::oid
        UNION ALL SELECT ROW(oid, relname, relnamespace, relowner, relacl, reloptions, relrowsecurity,
            reltablespace)::text
                  FROM pg_class WHERE oid >= 16384::oid AND relpersistence <> 't' AND relkind NOT IN ('t', 'i')
                                  AND relnamespace::regnamespace::text <> 'cdc_internal'
        UNION ALL SELECT xmin::text || ctid::text FROM pg_type WHERE oid >= 16384::oid AND typtype IN ('d', 'e', 'r')
        UNION ALL SELECT xmin::text || ctid::text FROM pg_rewrite WHERE oid >= 16384::oid
        UNION ALL SELECT xmin::text || ctid::text FROM pg_trigger WHERE tgname <> 'refuse_outside_writer'
        UNION ALL SELECT xmin::text || ctid::text FROM pg_policy
        UNION ALL SELECT xmin::text || ctid::text FROM pg_namespace
        UNION ALL SELECT xmin::text || ctid::text FROM pg_extension
        UNION ALL SELECT xmin::text || ctid::text FROM pg_description WHERE objoid >= 16384::oid) versions(version)";

/// How far a comparison goes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    /// More rows will come.
    Streaming,
    /// The subscriber has every row, and the publisher takes no more.
    Cutover,
}

/// What a comparison has done.
#[derive(Default)]
pub(crate) struct Outcome {
    pub made: usize,
    /// The objects that the subscriber had and the publisher does not.
    pub dropped: Vec<String>,
    /// What could not be done, and why.
    pub failures: Vec<String>,
}

/// When the agent last looked at the publisher's catalog.
#[derive(Default)]
pub(crate) struct LastLook {
    stamp: Option<String>,
    next: Option<Instant>,
}

/// Does all of a cutover that can be done while the application runs. It returns what could not be, too.
pub async fn prepare_cutover(delivery: &mut Delivery<PostgresSink>) -> Result<(Refreshed, Vec<String>)> {
    let (mut sink, mut refreshed) = (delivery.connect().await?, Refreshed::new());
    sink.require_snapshot().await?;
    if let Some(stored) = &sink.stored {
        stored.position.refuse_cut_over(&sink.connections.subscription)?;
    }
    let mut outcome = sink.follow_objects(Stage::Streaming).await?;
    let large_objects = large_objects(&sink.connections).await?;
    sink.copy_contents(Stage::Streaming, &large_objects, &mut refreshed, &mut outcome).await?;
    sink.close().await;
    Ok((refreshed, outcome.failures))
}

/// Those of the publisher, as they are now.
pub(crate) async fn large_objects(connections: &Connections) -> Result<LargeObjects> {
    let publisher = Session::connect(&connections.publisher.target()?, &[]).await?;
    let objects = contents::large_objects(&publisher).await?;
    publisher.close().await;
    Ok(objects)
}

impl PostgresSink {
    pub(crate) fn is_cut_over(&self) -> bool {
        self.stored.as_ref().is_some_and(|stored| stored.position.feeder.cut_over_at.is_some())
    }

    /// Brings the subscriber's objects up to the publisher's, between two transactions of the stream.
    pub(crate) async fn follow_objects(&mut self, stage: Stage) -> Result<Outcome> {
        let connections = Rc::clone(&self.connections);
        let mut outcome = Outcome::default();
        // Names must agree before the dumps are compared, and a default may need a function that those bring.
        properties::follow(self, stage, &mut Outcome::default()).await?;
        let (publisher, subscriber) = (connections.publisher.target()?, &connections.subscriber_address);
        let pg_dump = PgDump::find(&[&publisher, subscriber]).await?;
        let (ours, theirs) = tokio::try_join!(pg_dump.schema_of(&publisher), pg_dump.schema_of(subscriber))?;
        objects::follow(self, (&ours, &theirs), stage, &mut outcome).await?;
        properties::follow(self, stage, &mut outcome).await.map(|()| outcome)
    }

    /// Brings what no stream carries. Tables' rows would be out of date before a cutover, which fails unless the
    /// publisher has had these `large_objects` all along.
    pub(crate) async fn copy_contents(
        &mut self,
        stage: Stage,
        large_objects: &LargeObjects,
        refreshed: &mut Refreshed,
        outcome: &mut Outcome,
    ) -> Result<()> {
        let publisher = Session::connect(&self.connections.publisher.target()?, &[]).await?;
        if stage == Stage::Cutover {
            contents::copy_tables(self, &publisher, outcome).await?;
        }
        let copied = contents::copy_large_objects(self, &publisher, large_objects).await;
        if copied.is_ok() {
            contents::refresh_views(self, refreshed, outcome).await?;
            contents::analyze(self, outcome).await?;
        } else {
            publisher.roll_back().await?;
        }
        // No trigger can keep the application from these.
        if stage == Stage::Cutover && contents::large_objects(&publisher).await? != *large_objects {
            let error = Error::new(&SqlState::OBJECT_IN_USE, "writes to large objects have not stopped");
            return Err(error.hint("Stop the application, and run this again. Do not switch before it succeeds."));
        }
        publisher.close().await;
        copied
    }

    /// `follow_objects` for an agent that has nothing to deliver, if anything has changed. No row depends on it, so it
    /// fails only where the subscriber cannot be used any more.
    pub(crate) async fn follow_objects_at_leisure(&mut self) -> Result<()> {
        let (started, connections) = (Instant::now(), Rc::clone(&self.connections));
        if self.is_cut_over() || self.last_look.next.is_some_and(|next| started < next) {
            return Ok(());
        }
        let followed = async {
            let stamp: String = connections.publisher.fetch(STAMP, &[]).await?;
            if self.last_look.stamp.as_ref() == Some(&stamp) {
                return Ok(());
            }
            let Outcome { made, dropped, failures } = self.follow_objects(Stage::Streaming).await?;
            if made > 0 {
                info!("made {made} objects");
            }
            dropped.iter().for_each(|object| info!("dropped {object}, which the publisher does not have"));
            failures.iter().for_each(|failure| warn!("left for the cutover: {failure}"));
            self.last_look.stamp = Some(stamp);
            Ok::<_, Error>(())
        };
        let followed = followed.await;
        self.last_look.next = Some(Instant::now() + INTERVAL.max(started.elapsed() * 20));
        match followed {
            Err(error) if connections.subscriber.open_transaction().is_some() => Err(error),
            Err(error) => {
                warn!("objects other than tables are not up to date: {error}");
                Ok(())
            }
            Ok(()) => Ok(()),
        }
    }

    /// Runs statements that may each fail by itself. They are committed a few at a time, which takes few locks.
    async fn run_each(&mut self, statements: Vec<(String, String)>) -> Result<Vec<Result<()>>> {
        let connections = Rc::clone(&self.connections);
        let (subscriber, mut outcomes) = (&connections.subscriber, Vec::new());
        for batch in statements.chunks(100) {
            self.begin_for_ddl().await?;
            for (what, statement) in batch {
                let outcome = loop {
                    match subscriber.try_to(&format!("SET LOCAL lock_timeout = '100ms'; {statement}")).await {
                        Err(error) if error.is(&SqlState::LOCK_NOT_AVAILABLE) => {
                            subscriber.run("ROLLBACK TO trial; RELEASE trial").await?;
                            subscriber.commit().await?;
                            tokio::time::sleep(Duration::from_millis(200)).await;
                            self.begin_for_ddl().await?;
                        }
                        outcome => break outcome?,
                    }
                };
                outcomes.push(outcome.map_err(|error| error.context(what)));
            }
            subscriber.commit().await?;
        }
        Ok(outcomes)
    }

    /// Opens a transaction in which no agent moves the position.
    async fn begin_for_ddl(&mut self) -> Result<()> {
        self.begin(None).await?;
        self.open().await?;
        self.connections.subscriber.unpin();
        self.connections.subscriber.run("SET LOCAL enable_seqscan = on; SET LOCAL check_function_bodies = off").await
    }
}
