//! From the table that a change was logged under to the routes that take it.
//!
//! A partition feeds the route of each of its ancestors that is a source, and its own if it is one.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::rc::Rc;

use pg_cdc_protocol::documents::{SourceId, StoredRoute};
use pg_cdc_protocol::pgoutput::Relation;
use pg_cdc_protocol::{FormatError, RelationId};

use super::control;
use super::route::Route;

/// For each column of a source, where it stands in the rows of one leaf. Generated ones come last, if they are sent.
pub type Layout = Rc<[usize]>;

#[derive(Default)]
pub struct Router {
    routes: HashMap<SourceId, Rc<Route>>,
    leaves: HashMap<RelationId, Leaf>,
    control: Option<RelationId>,
    has_had_instances: bool,
    has_had_articles: bool,
    /// The sources that the current transaction has given a new route, each with the leaves that may be forgotten.
    replaced: Vec<(SourceId, Vec<RelationId>)>,
}

#[derive(Default)]
struct Leaf {
    /// What the stream itself last said of it.
    relation: Option<Relation>,
    feeds: Vec<Feed>,
    /// Whether a change since that message has found no route.
    was_unrouted: bool,
}

struct Feed {
    route: Rc<Route>,
    /// Judged only at a change, since route and relation may each be about to catch up with the other.
    layout: OnceCell<Option<Layout>>,
}

impl Router {
    /// Replaces a source's route.
    ///
    /// `is_final` says that a leaf which then feeds no route has left our publication. The stream describes such a
    /// table again if it comes back, so what it said before can be forgotten.
    pub fn adopt(&mut self, stored: StoredRoute, is_final: bool) -> Result<Rc<Route>, FormatError> {
        let route = Rc::new(Route::new(stored)?);
        self.has_had_instances |= !route.instances.is_empty();
        self.has_had_articles |= !route.articles.is_empty();
        if let Some(former) = self.routes.insert(route.source, Rc::clone(&route)) {
            for &leaf in &former.leaves {
                self.leaves.entry(leaf).or_default().feeds.retain(|feed| feed.route.source != route.source);
            }
            self.replaced.push((route.source, if is_final { former.leaves.clone() } else { Vec::new() }));
        }
        for &leaf in &route.leaves {
            self.leaves.entry(leaf).or_default().feeds.push(Feed { route: Rc::clone(&route), layout: OnceCell::new() });
        }
        Ok(route)
    }

    /// Whether any route has fed history since the log reader started.
    pub fn has_had_instances(&self) -> bool {
        self.has_had_instances
    }

    pub fn has_had_articles(&self) -> bool {
        self.has_had_articles
    }

    /// At a commit, forgets the sources that nothing takes any more, and the leaves that have left the publication.
    pub fn forget_unused(&mut self) {
        for (source, leaves) in std::mem::take(&mut self.replaced) {
            // A route whose instances are all in a gap has none either, but it keeps its leaves.
            if self.routes.get(&source).is_some_and(|route| route.leaves.is_empty() && route.is_unused()) {
                self.routes.remove(&source);
            }
            for id in leaves {
                if self.leaves.get(&id).is_some_and(|leaf| leaf.feeds.is_empty()) {
                    self.leaves.remove(&id);
                }
            }
        }
    }

    /// Takes note of a Relation message.
    pub fn learn(&mut self, relation: Relation) {
        if control::is_table(&relation) {
            self.control = Some(relation.id);
        }
        let leaf = self.leaves.entry(relation.id).or_default();
        (leaf.relation, leaf.was_unrouted) = (Some(relation), false);
        for feed in &mut leaf.feeds {
            feed.layout.take();
        }
    }

    /// How many tables are captured or published.
    pub fn sources(&self) -> usize {
        self.routes.len()
    }

    /// Whether rows of this table are announcements of ours.
    pub fn is_control(&self, relation: RelationId) -> bool {
        self.control == Some(relation)
    }

    /// What the stream last said of a table.
    pub fn relation(&self, id: RelationId) -> Option<&Relation> {
        self.leaves.get(&id)?.relation.as_ref()
    }

    /// The same for a table that feeds no route, once for each Relation message.
    pub fn newly_unrouted(&mut self, id: RelationId) -> Option<&Relation> {
        let leaf = self.leaves.get_mut(&id).filter(|leaf| leaf.feeds.is_empty() && !leaf.was_unrouted)?;
        leaf.was_unrouted = true;
        leaf.relation.as_ref()
    }

    pub fn route(&self, source: SourceId) -> Option<&Route> {
        self.routes.get(&source).map(Rc::as_ref)
    }

    /// The routes that a table feeds.
    pub fn routes(&self, relation: RelationId) -> impl Iterator<Item = &Rc<Route>> {
        self.leaves.get(&relation).into_iter().flat_map(|leaf| &leaf.feeds).map(|feed| &feed.route)
    }

    pub fn is_captured(&self, relation: RelationId) -> bool {
        self.routes(relation).any(|route| !route.instances.is_empty())
    }

    /// The routes that a table feeds, each with the layout of its rows, or `None` where they are not as described.
    pub fn feeds(&self, relation: RelationId) -> impl Iterator<Item = (&Route, Option<&Layout>)> {
        self.leaves.get(&relation).into_iter().flat_map(|leaf| {
            leaf.feeds.iter().map(|Feed { route, layout }| {
                (route.as_ref(), layout.get_or_init(|| lay_out(leaf.relation.as_ref()?, route)).as_ref())
            })
        })
    }
}

/// Only a partition may have its columns in another order than the description.
pub fn lay_out(relation: &Relation, route: &Route) -> Option<Layout> {
    let positions = relation.positions(&route.table, &route.generated)?;
    (route.is_partitioned || positions[..route.table.columns.len()].is_sorted()).then(|| positions.into())
}
