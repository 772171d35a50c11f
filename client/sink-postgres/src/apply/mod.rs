//! Applying a run of changes.
//!
//! The `applier` finds each change's table. `sets` gathers the changes that may be merged, and sends their `net` effect
//! in a few statements. All else goes one by one, through the pipeline in `ordered`.

mod applier;
mod net;
mod ordered;
mod prepared;
mod properties;
mod recheck;
mod set_statements;
mod sets;
mod statements;
mod values;

pub use self::applier::Applier;
