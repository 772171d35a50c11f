//! A source table's route: where its changes go. It reaches ingest through the WAL.

use std::collections::HashMap;

use serde::Deserialize;

use super::operations::Operations;
use super::two_way::Conflicts;
use crate::{ArticleId, Column, ColumnNumber, RelationId, Table};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
pub struct SourceId(pub i32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct InstanceId(pub i32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct PublicationId(pub i32);

/// A route as `cdc_internal.resolve()` gives it.
#[derive(Deserialize)]
pub struct StoredRoute {
    pub format: u8,
    pub source: SourceId,
    pub is_partitioned: bool,
    pub leaves: Vec<RelationId>,
    pub bounds: HashMap<RelationId, Bound>,
    pub table: Table,
    pub generated: Vec<Column>,
    pub instances: Vec<StoredInstance>,
    pub articles: Vec<StoredArticle>,
}

#[derive(Deserialize)]
pub struct StoredInstance {
    pub id: InstanceId,
    pub change_table: RelationId,
    /// `None` for one that has been dropped.
    pub columns: Vec<Option<ColumnNumber>>,
    /// Places in `columns`, from 1.
    pub key: Vec<usize>,
}

/// An article as `cdc_internal.announce()` gives it.
#[derive(Deserialize)]
pub struct StoredArticle {
    pub id: ArticleId,
    pub publication: PublicationId,
    pub schema: String,
    pub name: String,
    pub columns: Vec<ColumnNumber>,
    pub filter: Option<String>,
    pub filter_columns: Vec<ColumnNumber>,
    /// Whether its queue takes the details of [`segment`](crate::segment).
    #[serde(default)]
    pub has_details: bool,
    #[serde(default)]
    pub operations: Operations,
    /// `None` unless its publication has a two-way subscription.
    pub conflicts: Option<Conflicts>,
}

/// What picks a partition's rows out of its table's.
#[derive(Deserialize)]
pub struct Bound {
    pub condition: String,
    pub columns: Vec<String>,
}

/// The part of an announced route that is meant for subscribers.
#[derive(Deserialize)]
pub struct Announced {
    pub news: Option<News>,
}

#[derive(Deserialize)]
pub struct News {
    /// The table has been dropped.
    #[serde(default)]
    pub is_drop: bool,
    pub articles: Option<Vec<ArticleNews>>,
    /// The partitions that took rows away.
    pub removed: Option<Vec<Option<Bound>>>,
    /// Those that brought rows.
    pub attached: Option<Vec<RelationId>>,
}

impl News {
    /// Whether it puts anything in a queue.
    pub fn is_for_subscribers(&self) -> bool {
        self.is_wholesale() || self.articles.iter().flatten().next().is_some()
    }

    /// Whether rows have come, gone or changed that no command names.
    pub fn is_wholesale(&self) -> bool {
        self.removed.iter().flatten().next().is_some()
            || self.attached.iter().flatten().next().is_some()
            || self.articles.iter().flatten().any(|article| article.copy.is_some())
    }

    /// Whether the rows have got other values in the columns that they had.
    pub fn is_conversion(&self) -> bool {
        self.articles.iter().flatten().any(|article| article.is_conversion)
    }
}

#[derive(Deserialize)]
pub struct ArticleNews {
    pub id: ArticleId,
    pub publication: PublicationId,
    pub copy: Option<String>,
    /// It needs that for another reason than a new column.
    #[serde(default)]
    pub is_conversion: bool,
    pub change: Option<serde_json::Value>,
}
