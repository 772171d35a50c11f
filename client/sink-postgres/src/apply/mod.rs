//! Applying a run of changes.
//!
//! The `applier` finds each change's table among the `tables`. `sets` gathers the changes that may be merged, and sends their `net` effect
//! in a few statements. All else goes one by one, through the pipeline in `ordered`.
//!
//! Where a table may not have the rows that its changes expect, those are held back for a `lookup`, and `kept` or
//! `contested` says what is to be sent in their place. Where both ends write, `orphans` checks each `foreign_key`.

mod adapter;
mod applier;
mod contested;
mod foreign_key;
mod kept;
mod lookup;
mod net;
mod ordered;
mod orphans;
mod prepared;
mod properties;
mod recheck;
mod set_statements;
mod sets;
mod statements;
mod tables;
mod values;

pub use self::adapter::{Adapter, Source};
pub use self::applier::Applier;
pub use self::statements::compares;
