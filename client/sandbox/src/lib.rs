//! Keeping users' code from the agent's rights.
//!
//! # Why `SET ROLE` will not do
//!
//! A statement on a table runs its triggers, rules, checks, defaults and domains, and merely planning a query runs
//! functions in its indexes and statistics. Such code can undo `SET ROLE`. It can also leave things behind for the
//! agent to run: a setting, a prepared statement, a deferred trigger, a cursor that COMMIT reads to its end.
//!
//! So what is done to a table whose owner lacks the agent's rights goes through a *sandbox* of temporary functions.
//!
//! - A change runs in a security-restricted operation, as it does in PostgreSQL's own apply worker. The server then
//!   refuses all of the above, but for settings, which it takes back. SQL's cheapest way into one is ANALYZE of a table
//!   that has a partial index (`run.sql`). The role owns that table alone, and the agent does nothing else to it.
//! - A query must bring rows out, so it runs in a SECURITY DEFINER function, and is rolled back (`reader.rs`).
//!
//! The owner decides, and not whether the table has code today. CREATE STATISTICS and CREATE INDEX CONCURRENTLY add
//! code past any lock that we could hold for long without starving VACUUM.
//!
//! A table whose owner has the agent's rights has no lesser role to run as. It is refused if it relies on code of one.
//! So a new table that does is created as that role, where the role may do so.

#![forbid(unsafe_code)]

mod code;
mod owner;
mod path;
mod reader;

pub use self::code::UntrustedCode;
pub use self::owner::{OWNER, Owner};
pub use self::path::{PINNED_PATH, with_users_path};
pub use self::reader::Reader;
