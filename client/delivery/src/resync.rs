//! Copying a table again in the midst of the stream.
//!
//! # Why a second copy shows no state that the publisher did not commit
//!
//! A table that must be copied again is *stale* from that point of the stream. The copy can only be of today, so
//! the subscriber's transaction stays open: the other tables are brought up to today in it, the stale ones are
//! copied under a snapshot, and the stream goes on, by that snapshot's xids, until it has passed all that the
//! snapshot sees. Only then comes the commit, and readers go from one whole state to another.
//!
//! Nothing of this is stored. After a crash, the stream leads to the same resync again.

use std::collections::{BTreeMap, HashMap};

use pg_cdc_protocol::documents::Visibility;
use pg_cdc_protocol::{ArticleId, Lsn};

use crate::articles::Articles;

#[derive(Default)]
pub struct Resync {
    /// The transaction that started it, if one did.
    pub cause: Option<Lsn>,
    pub stale: BTreeMap<ArticleId, Stale>,
    /// The articles that have had their copy, with what that saw.
    pub copied: HashMap<ArticleId, Visibility>,
}

pub struct Stale {
    pub reason: String,
    /// That of the last definition which the stream has brought since, if any.
    pub version: Option<u32>,
}

impl Resync {
    /// The stale articles, each with the version of its definition at this point of the stream.
    pub fn versions(&self, articles: &Articles) -> Vec<(ArticleId, u32)> {
        self.stale.iter().map(|(&id, stale)| (id, stale.version.or(articles.version(id)).unwrap_or(0))).collect()
    }
}
