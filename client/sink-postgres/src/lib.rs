//! A PostgreSQL database as a subscriber.
//!
//! `sink` is what delivery calls. It keeps the subscriber's `position`, has a `snapshot` loaded, and has changes
//! applied (`apply`) to each `destination`, whose `schema` follows the publisher's. `validate` and `cutover` are the
//! commands that work on such a subscriber, and `whole` brings the rest of a whole database.
//!
//! A subscriber may `relay` what it gets, or send its own changes back (`two_way`). Status shows such `surroundings`.

#![forbid(unsafe_code)]

mod apply;
mod conflicts;
mod connections;
pub mod cutover;
mod deferrable;
mod destination;
mod merging;
mod named;
mod position;
mod relay;
mod schema;
mod sink;
mod snapshot;
mod staged;
mod surroundings;
mod two_way;
pub mod validate;
pub mod whole;
mod writing;

pub use self::connections::Subscriber;
pub use self::sink::PostgresSink;
