//! A source's route: all that takes its changes, as it was declared at some point of the stream.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::documents::{Bound, Conflicts, InstanceId, KeyDigester, SourceId, StoredInstance, StoredRoute};
use pg_cdc_protocol::pgoutput::Change;
use pg_cdc_protocol::{Column, FormatError, Lsn, RelationId, Table};

use super::article::Article;
use super::store;

/// The version of a route's JSON, which is kept in the WAL and in `cdc_internal.routes`.
const FORMAT: u8 = 1;

/// A capture instance, with its columns as positions in the source's rows.
pub struct Instance {
    pub id: InstanceId,
    pub change_table: RelationId,
    /// In the order of the change table. `None` for one that the source no longer has.
    pub columns: Vec<Option<usize>>,
    pub key: Vec<usize>,
    stopped_at: Cell<Option<Lsn>>,
}

impl Instance {
    fn new(stored: StoredInstance, table: &Table, generated: &[Column]) -> Self {
        let position = |number| {
            let among_generated = || generated.iter().position(|column| column.number == number);
            table.position(number).or_else(|| Some(table.columns.len() + among_generated()?))
        };
        let columns: Vec<_> = stored.columns.iter().map(|&number| position(number?)).collect();
        let key = stored.key.iter().filter_map(|ordinal| *columns.get(ordinal.checked_sub(1)?)?).collect();
        Self { id: stored.id, change_table: stored.change_table, columns, key, stopped_at: Cell::new(None) }
    }

    /// Records a gap from `lsn` on, and takes no more changes. Earlier ones that then fail to be stored widen it.
    pub fn stop(&self, lsn: Lsn, reason: &str) {
        if self.stopped_at.get().is_none_or(|stopped_at| lsn < stopped_at) {
            self.stopped_at.set(Some(lsn));
            store::open_gap(self.id, lsn, reason);
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped_at.get().is_some()
    }
}

/// A source table, and all that takes its changes.
pub struct Route {
    pub source: SourceId,
    pub is_partitioned: bool,
    /// The tables that hold its rows, and under whose ids its changes are logged.
    pub leaves: Vec<RelationId>,
    /// The bounds of the partitions whose rows a subscriber can tell from the others'.
    pub bounds: HashMap<RelationId, Bound>,
    pub table: Table,
    /// They follow its other columns, if they are sent. Articles pass them over.
    pub generated: Vec<Column>,
    captures_generated: bool,
    pub instances: Vec<Rc<Instance>>,
    pub articles: Vec<Article>,
    /// `None` unless other nodes write to the table too.
    pub conflicts: Option<Conflicts>,
    pub digester: KeyDigester,
}

impl Route {
    pub fn new(stored: StoredRoute) -> Result<Self, FormatError> {
        let StoredRoute { format, source, is_partitioned, leaves, bounds, table, generated, instances, articles } =
            stored;
        if format != FORMAT {
            return Err(FormatError::NewerVersion(format));
        }
        let instances: Vec<_> =
            instances.into_iter().map(|it| Rc::new(Instance::new(it, &table, &generated))).collect();
        Ok(Self {
            source,
            is_partitioned,
            leaves,
            bounds,
            captures_generated: instances.iter().flat_map(|it| &it.columns).any(|&at| at >= Some(table.columns.len())),
            instances,
            conflicts: articles.iter().find_map(|article| article.conflicts),
            digester: KeyDigester::new(&table),
            articles: articles.into_iter().map(|stored| Article::new(stored, &table)).collect::<Result<_, _>>()?,
            table,
            generated,
        })
    }

    pub fn is_unused(&self) -> bool {
        self.instances.is_empty() && self.articles.is_empty()
    }

    /// Whether the change has every column, and as much of the old row as is needed.
    pub fn can_carry(&self, change: &Change, width: usize) -> bool {
        let needs_whole = !self.instances.is_empty()
            || self.table.key.is_empty()
            || self.articles.iter().any(Article::needs_old_rows);
        match *change {
            _ if self.captures_generated && width < self.table.columns.len() + self.generated.len() => false,
            Change::Insert(new) => new.width() == width,
            Change::Update(None, new) => new.width() == width && !needs_whole,
            Change::Update(Some(old), new) => {
                (old.row.width(), new.width()) == (width, width) && (old.is_whole || !needs_whole)
            }
            Change::Delete(old) => old.row.width() == width && (old.is_whole || !needs_whole),
        }
    }
}
