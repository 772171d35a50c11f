//! What delivery asks of a subscriber. A new kind of subscriber implements this.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::rc::Rc;
use std::time::Duration;

use pg_cdc_protocol::documents::{Article, CopyReport, CopyRequests, Meeting, SchemaChange};
use pg_cdc_protocol::{ArticleId, Lsn, Table, Transaction};
use pgcdc_error::Result;

use crate::articles::Articles;
use crate::position::{Position, overtaken};
use crate::run::Run;
use crate::source::Source;
use crate::two_way::Clocks;

/// A connection to a subscriber.
///
/// All work is done in a transaction, from `begin` or `begin_snapshot` to `commit`. That stores the rows, the
/// [`Articles`] and the [`Position`] all or not at all, which is the whole of "exactly once". After any error the sink
/// is dropped, and what it has not committed must vanish.
pub trait Sink: Sized {
    /// Where its changes come from.
    type Source: Source;

    /// Where the subscriber is, and whatever else outlasts one connection.
    type Subscriber;

    /// Whether `copy` heeds [`Article::attached`].
    const COPIES_PARTITIONS: bool = false;

    /// Whether `copy` merges the rows of an archive that has a key, and `apply` heeds [`Run::may_miss_row`].
    const MERGES_COPIES: bool = false;

    /// Whether `apply` fails at the very change that is at fault, in any manner. Then none is applied again to find it.
    const NAMES_ERRORS_AT_ONCE: bool = false;

    /// How much is applied at a time, if the queue has it. More gives it more to merge, and takes more memory.
    const RUN_BYTES: usize = 4 << 20;

    /// Connects on behalf of the source's subscription.
    async fn connect(subscriber: &Self::Subscriber, source: Rc<Self::Source>) -> Result<Self>;

    /// Reads what the subscriber has. `None` where it has had no snapshot of the subscription's epoch.
    async fn position(&mut self) -> Result<Option<Position>>;

    /// What it has of each article, with the changes of the open transaction.
    fn articles(&self) -> &Articles;

    /// Opens the transaction for a snapshot, once no other agent has one open. It returns the position that this will
    /// replace, of whatever epoch.
    async fn begin_snapshot(&mut self) -> Result<Option<Position>>;

    /// Replaces the rows of `articles`, making or altering their tables first, and notes the `requests` as fulfilled.
    ///
    /// The sink takes its own locks before it awaits `snapshot`. Were it to wait for one of its readers with the
    /// publisher's locks in hand, the application's DDL would wait for that reader too, and its writes behind that DDL.
    async fn copy(
        &mut self,
        articles: &[Article],
        requests: &CopyRequests,
        snapshot: impl Future<Output = Result<<Self::Source as Source>::Snapshot>>,
    ) -> Result<Loaded>;

    /// In place of `copy`, under `snapshot => false`: the tables are said to have the publisher's rows.
    async fn assume(&mut self, articles: &[Article], requests: &CopyRequests) -> Result<()>;

    /// Streaming is about to start. The `position` may have a new feeder and snapshot id, which must then be stored.
    async fn start(&mut self, position: &Position) -> Result<()>;

    /// Opens a transaction. If another agent has moved the position, this or a later call in that transaction fails
    /// with [`overtaken`](crate::overtaken). Its first change was committed at `first_time`, where it was made.
    async fn begin(&mut self, first_time: Option<i64>) -> Result<()>;

    /// Whether the subscriber records who made its changes.
    fn takes_authors(&self) -> bool {
        false
    }

    /// Tells it who made all those of the open transaction, as an `Author` in JSON.
    async fn name_author(&mut self, _author: &str) -> Result<()> {
        Ok(())
    }

    /// Applies the changes that `run` yields. When it returns, every error in them has been found.
    async fn apply(&mut self, run: &mut Run<'_, '_>) -> Result<()>;

    /// Carries out an article's next definition. For one that `is_stale`, a copy follows, so its rows do not matter.
    /// A change that `is_optional` is left out if it fails for good, and the definition is stored all the same.
    async fn alter(
        &mut self,
        id: ArticleId,
        change: &SchemaChange,
        is_stale: bool,
        is_optional: bool,
    ) -> Result<Altered>;

    /// Commits the open transaction, with `position` as the subscriber's. A crash may undo it until `flush`.
    async fn commit(&mut self, position: &Position) -> Result<()>;

    /// Returns once the subscriber has `position` on disk, whichever connection has committed that. It fails with
    /// [`overtaken`](crate::overtaken) if the subscriber has lost it. No transaction is open.
    async fn flush(&mut self, position: &Position) -> Result<()>;

    /// The position is flushed and reported no more often than this, unless someone is waiting for that.
    fn flush_interval(&self) -> Duration {
        Duration::from_secs(2)
    }

    /// A second connection, with a transaction open for changes that the publisher has yet to commit. It must never wait
    /// long for a lock, and `apply` must fail where the order of transactions could be seen. `None` where the sink
    /// has no such thing, and then it needs neither of the next two.
    async fn connect_ahead(_: &Self::Subscriber, _: Rc<Self::Source>) -> Result<Option<Self>> {
        Ok(None)
    }

    /// Whether anyone is waiting for that transaction.
    async fn is_in_the_way(&self) -> Result<bool> {
        Ok(true)
    }

    /// In place of `begin`: goes on in that transaction.
    async fn take_over(&mut self, _ahead: Self) -> Result<()> {
        Err(overtaken())
    }

    /// Whether the subscriber is a node, as `two_way.rs` has it. Only then are the next four called.
    fn is_node(&self) -> bool {
        false
    }

    /// What it has now.
    async fn clocks(&mut self) -> Result<Clocks> {
        Ok(Clocks::default())
    }

    /// The next copy of this article follows a TRUNCATE.
    fn expect_emptied(&mut self, _: ArticleId) {}

    /// Whether a copy has given its table all that the transaction did to this one of the publisher's.
    async fn has_copy(&mut self, _: &Table, _: Transaction) -> Result<bool> {
        Ok(false)
    }

    /// After `assume`: how far copies have given all its tables the publisher's changes, if they have.
    async fn copies_reach(&mut self) -> Result<Option<Lsn>> {
        Ok(None)
    }

    /// In place of `alter`, for a change that it gets by another way: only stores the definition.
    async fn record(&mut self, _: ArticleId, _: &SchemaChange) -> Result<()> {
        Ok(())
    }

    /// Is called whenever the queue has been drained, with no transaction open, for work that no change waits for.
    async fn use_lull(&mut self) -> Result<()> {
        Ok(())
    }

    /// Runs beside all of the above, to report whom the subscriber waits for.
    fn watch(&self) -> impl Future<Output = Infallible> + use<Self> {
        pending()
    }

    /// Runs while the queue is empty, and fails if the subscriber goes away.
    async fn idle(&self) -> Result<()> {
        pending().await
    }

    /// Removes what a sink that was dropped has left on the subscriber, outside its transaction.
    async fn clean_up(_: &Self::Subscriber) {}

    /// Says goodbye.
    async fn close(self) {}
}

/// What a copy has brought.
pub struct Loaded {
    /// That of the snapshot which was read.
    pub meeting: Meeting,
    /// How many rows each article got.
    pub rows: HashMap<ArticleId, u64>,
    /// For `cdc.copy_history`.
    pub report: CopyReport,
}

/// What became of a schema change.
pub enum Altered {
    /// The table has the new definition.
    Done,
    /// Altering the table would not give it the publisher's values, for this reason.
    NeedsCopy(String),
    /// It was optional, and failed.
    LeftOut,
}
