//! Copying a table again in the midst of the stream.
//!
//! # Why a second copy shows no state that the publisher did not commit
//!
//! A table that must be copied again is *stale* from that point of the stream. The copy can only be of today, so
//! the subscriber's transaction stays open: the other tables are brought up to today in it, the stale ones are
//! copied under a snapshot, and the stream goes on, by that snapshot's xids, until it has passed all that the
//! snapshot sees. Only then comes the commit, and readers go from one whole state to another.
//!
//! A partition that is attached with rows makes only itself stale: the table's other changes are applied, and its rows
//! are added. If the table loses rows meanwhile that no command names, those may be among them, so all of it is copied.
//!
//! An archive must also get the rows that come and go before its copy. So it is altered and given its changes all the
//! while, as far as they find their rows, and the copy is merged into it.
//!
//! Nothing of this is stored. After a crash, the stream leads to the same resync again.

use std::collections::{BTreeMap, HashMap};

use pg_cdc_protocol::documents::Visibility;
use pg_cdc_protocol::{ArticleId, Lsn, RelationId, Transaction};

use crate::articles::Articles;

#[derive(Default)]
pub struct Resync {
    /// The transaction that started it, if one did.
    pub cause: Option<Lsn>,
    pub stale: BTreeMap<ArticleId, Stale>,
    /// The articles that have had their copy, with what that saw.
    pub copied: HashMap<ArticleId, Visibility>,
    /// The same for partitions that were copied by themselves.
    pub copied_partitions: HashMap<(ArticleId, RelationId), Visibility>,
}

pub struct Stale {
    pub reason: String,
    /// That of the last definition which the stream has brought since, if any.
    pub version: Option<u32>,
    /// The partitions that are stale, unless all of the table is.
    pub partitions: Option<Vec<RelationId>>,
}

impl Resync {
    /// Whether a partition of the article is being copied by itself, or has been.
    pub fn has_partition_of(&self, id: ArticleId) -> bool {
        self.stale.get(&id).is_some_and(|stale| stale.partitions.is_some())
            || self.copied_partitions.keys().any(|&(article, _)| article == id)
    }

    /// Whether the article is being copied, in whole or in part, or has been.
    pub fn includes(&self, id: ArticleId) -> bool {
        self.stale.contains_key(&id) || self.copied.contains_key(&id) || self.has_partition_of(id)
    }

    /// Whether such a copy covers what a transaction did to a partition.
    pub fn covers(&self, id: ArticleId, partition: RelationId, transaction: Transaction) -> bool {
        self.stale.get(&id).and_then(|stale| stale.partitions.as_ref()).is_some_and(|it| it.contains(&partition))
            || self.copied_partitions.get(&(id, partition)).is_some_and(|copied| copied.sees(transaction))
    }

    /// The stale articles, each with the version of its definition at this point of the stream.
    pub fn versions(&self, articles: &Articles) -> Vec<(ArticleId, u32)> {
        self.stale.iter().map(|(&id, stale)| (id, stale.version.or(articles.version(id)).unwrap_or(0))).collect()
    }
}
