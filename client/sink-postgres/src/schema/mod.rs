//! The subscriber's tables, and how they follow the publisher's.
//!
//! The subscriber keeps each article's definition as it was last carried out (`replica`). A schema change arrives as
//! the next definition, never as a user's SQL, and the difference between the two becomes DDL: for what the table
//! `needs`, its `types`, `columns` and `parts`, and its `links` to other articles. A table that is about to be copied
//! takes the same way (`claim`), from no definition or from whichever it had. The subscriber's `own_rows` and
//! `dependents` outlive all of that, and a table is refused if it has other `feeders`, or would close one of the
//! `loops`.
//!
//! All of it runs in the transaction that moves the position, so the record cannot disagree with the tables.

mod claim;
mod columns;
mod ddl;
mod dependents;
mod feeders;
mod generated;
mod links;
mod loops;
mod needs;
mod overlap;
mod own_rows;
mod parts;
mod read_only;
mod replica;
mod staging_table;
mod types;

pub use self::claim::{Claim, Purpose};
pub use self::feeders::refuse_second_feeder;
pub use self::links::is_referred_to;
pub use self::loops::refuse_loop;
pub use self::overlap::refuse_overlap;
pub use self::replica::Replica;
pub use self::staging_table::StagingTable;
