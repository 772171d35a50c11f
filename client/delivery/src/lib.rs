//! Delivery: the loop from a publication's queue to a subscriber of any kind. It holds no SQL.
//!
//! A [`Source`] is the distributor as one subscription sees it, and a [`Sink`] is the subscriber. In the order of a
//! change:
//!
//! 1. `delivery` connects the two, asks the sink for its `position`, and starts again after an error.
//! 2. `snapshot` fills a sink that has no position, and shows why the snapshot and the stream meet.
//! 3. `stream` fetches segments from the `queue`, and reports how far the sink has flushed them.
//! 4. `apply` hands each `run` of changes to the sink, and commits it. The `tracker` decides which changes, and when.
//! 5. `resync` copies a table again in the midst of the stream.
//! 6. `ahead` starts on a large transaction while that is still running.
//! 7. `authors` go along to a subscriber that is a publisher too.
//! 8. `two_way` is for one that sends its own changes back.
//!
//! Delivery keeps nothing of its own. It can be killed, moved or run twice at any time.

#![forbid(unsafe_code)]
#![expect(async_fn_in_trait, reason = "a delivery stays on one thread, so no future need be Send")]

mod advice;
mod ahead;
mod apply;
mod articles;
mod authors;
mod delivery;
mod digest;
mod position;
mod queue;
mod resync;
mod run;
mod sink;
mod snapshot;
mod source;
mod stream;
mod tracker;
mod two_way;
pub mod validation;

pub use self::advice::{advise, advise_strings};
pub use self::articles::{ArticleState, Articles};
pub use self::delivery::{Delivery, Goal};
pub use self::position::{Feeder, Position, overtaken};
pub use self::run::{Change, Details, Run};
pub use self::sink::{Altered, Loaded, Sink};
pub use self::source::{Blocker, Part, Source};
pub use self::stream::{HEARTBEAT, Stream};
pub use self::tracker::Manner;
pub use self::two_way::{Clocks, Stamp};
