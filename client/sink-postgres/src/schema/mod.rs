//! The subscriber's tables, and how they follow the publisher's.
//!
//! The subscriber keeps each article's definition as it was last carried out (`replica`). A schema change arrives as
//! the next definition, never as a user's SQL. That is put in the subscriber's terms (`translation`), and the
//! difference between the two becomes DDL: for the `objects` that tables share, for the table's `columns`, `parts` and
//! `partitions`, and for its `links` to other articles. A table that is about to be copied takes the same way
//! (`claim`), from no definition or from whichever it had. Either is tried in `attempts` that hold up no reader.
//!
//! The subscriber's `own_rows`, `views` and other `dependents` outlive all of that, and so may a table that was
//! `dropped`. An `archive` and a `hub` hold rows that a change on the publisher has not reached, so they have fewer
//! constraints, and their values take a `conversion` of their own. A table is refused if it has other `feeders`, or
//! would close one of the `loops`.
//!
//! All of it runs in the transaction that moves the position, so the record cannot disagree with the tables.

mod archive;
mod attempts;
mod claim;
mod columns;
mod conversion;
mod ddl;
mod dependents;
mod dropped;
mod feeders;
mod generated;
mod guests;
mod hub;
mod links;
mod loops;
mod names;
mod needs;
mod objects;
mod obstacles;
mod overlap;
mod own_rows;
mod partitions;
mod parts;
mod read_only;
mod replica;
mod sequences;
mod staging_table;
mod translation;
mod types;
mod views;

pub use self::claim::{Claim, Purpose};
pub use self::feeders::refuse_second_feeder;

pub use self::links::is_referred_to;
pub use self::loops::refuse_loop;
pub use self::overlap::refuse_overlap;
pub use self::replica::Replica;
pub use self::staging_table::StagingTable;
