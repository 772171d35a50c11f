//! Where each table's changes go, at the point of the stream that ingest has reached.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::pgoutput::{Change, Relation};
use pg_cdc_protocol::{ArticleId, ColumnNumber, FormatError, Lsn, RelationId, Table};
use serde::Deserialize;

use super::store;

/// The version of a route's JSON, which is kept in the log and in `cdc_internal.routes`.
const FORMAT: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct InstanceId(pub i32);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
pub struct PublicationId(pub i32);

/// A route as `cdc_internal.resolve()` gives it.
#[derive(Deserialize)]
pub struct StoredRoute {
    format: u8,
    relation: RelationId,
    table: Table,
    instances: Vec<StoredInstance>,
    articles: Vec<Article>,
}

#[derive(Deserialize)]
struct StoredInstance {
    id: InstanceId,
    change_table: RelationId,
    columns: Vec<ColumnNumber>,
    key: Vec<ColumnNumber>,
}

#[derive(Clone, Copy, Deserialize)]
pub struct Article {
    pub id: ArticleId,
    pub publication: PublicationId,
}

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
    table: Table,
    /// `table`, as a segment holds it.
    pub description: Vec<u8>,
    /// For each column, whether it is in the key. Empty where there is no key.
    pub key: Vec<bool>,
    pub instances: Vec<Rc<Instance>>,
    pub articles: Vec<Article>,
}

impl Route {
    fn new(stored: StoredRoute) -> Result<Self, FormatError> {
        let StoredRoute { format, table, instances, articles, .. } = stored;
        if format != FORMAT {
            return Err(FormatError::NewerVersion(format));
        }
        let instance = |stored: StoredInstance| Instance {
            id: stored.id,
            change_table: stored.change_table,
            columns: stored.columns.iter().map(|&number| table.position(number)).collect(),
            key: stored.key.iter().filter_map(|&number| table.position(number)).collect(),
            stopped_at: Cell::new(None),
        };
        Ok(Self {
            description: table.encode()?,
            key: if table.key.is_empty() { Vec::new() } else { table.marks(&table.key) },
            instances: instances.into_iter().map(instance).map(Rc::new).collect(),
            articles,
            table,
        })
    }

    /// Whether the change has every column, and as much of the old row as is needed.
    pub fn can_carry(&self, change: &Change) -> bool {
        let needs_whole = !self.instances.is_empty() || self.key.is_empty();
        let width = self.table.columns.len();
        match *change {
            Change::Insert(new) => new.width() == width,
            Change::Update(None, new) => new.width() == width && !needs_whole,
            Change::Update(Some(old), new) => {
                (old.row.width(), new.width()) == (width, width) && (old.is_whole || !needs_whole)
            }
            Change::Delete(old) => old.row.width() == width && (old.is_whole || !needs_whole),
        }
    }
}

/// The routes, and what the stream itself has said of each table.
#[derive(Default)]
pub struct Router {
    tables: HashMap<RelationId, Known>,
    control: Option<RelationId>,
}

#[derive(Default)]
struct Known {
    route: Option<Route>,
    relation: Option<Relation>,
    /// Whether the two agree. Judged only at a change, since either may be about to catch up with the other.
    agree: Option<bool>,
}

impl Router {
    pub fn new(routes: Vec<StoredRoute>) -> Result<Self, FormatError> {
        let mut router = Self::default();
        for route in routes {
            router.adopt(route)?;
        }
        Ok(router)
    }

    /// Replaces a table's route.
    pub fn adopt(&mut self, stored: StoredRoute) -> Result<&Route, FormatError> {
        let known = self.tables.entry(stored.relation).or_default();
        known.agree = None;
        Ok(known.route.insert(Route::new(stored)?))
    }

    /// Takes note of a Relation message.
    pub fn learn(&mut self, relation: Relation) {
        if relation.is("cdc_internal", "control") {
            self.control = Some(relation.id);
        }
        let known = self.tables.entry(relation.id).or_default();
        (known.relation, known.agree) = (Some(relation), None);
    }

    /// Whether rows of this table are announcements of ours.
    pub fn is_control(&self, relation: RelationId) -> bool {
        self.control == Some(relation)
    }

    pub fn route(&self, relation: RelationId) -> Option<&Route> {
        self.tables.get(&relation)?.route.as_ref()
    }

    /// A table's route, and whether its rows arrive in the shape that the route describes.
    pub fn find(&mut self, relation: RelationId) -> Option<(&Route, bool)> {
        let Known { route, relation, agree } = self.tables.get_mut(&relation)?;
        let route = route.as_ref()?;
        Some((route, *agree.get_or_insert_with(|| relation.as_ref().is_some_and(|sent| sent.matches(&route.table)))))
    }
}
