//! Where files are: on this machine, in S3, or in Azure.

mod blob;
mod cloud;
mod output;
mod place;
mod transport;

pub use self::blob::Blob;
pub use self::output::Output;
pub use self::place::{Place, Stamp};
