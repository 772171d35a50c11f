//! Foreign keys and inheritance: what joins two articles.
//!
//! Articles change one at a time, so a link may not hold in between. It is taken apart before either end changes
//! in a way that matters to it, and made again just before the commit, when both ends have arrived.

use std::collections::BTreeSet;

use pg_cdc_protocol::documents::{Column, Definition, ForeignKey};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::{ArticleId, ColumnNumber, RelationId};
use pgcdc_connection::Session;
use pgcdc_delivery::Articles;
use pgcdc_error::{Result, SqlState};
use pgcdc_sandbox::{Owner, with_users_path};
use tracing::warn;

use super::parts::Plan;

/// Each table that inherits from table `$1`, at any depth: its schema and name, and its parent's OID and name.
const HEIRS: &str = "
    WITH RECURSIVE heirs(id, parent) AS (
        SELECT oid, 0::oid FROM pg_class WHERE oid = to_regclass($1) AND relkind = 'r'
        UNION SELECT inhrelid, inhparent FROM heirs JOIN pg_inherits ON inhparent = id)
    SELECT to_json(ARRAY(
        SELECT json_build_array(nspname, relname, parent::bigint, parent::regclass)
        FROM heirs JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace WHERE parent <> 0::oid))";

/// A link, from the side of the table that declares it.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Link {
    ForeignKey(String),
    Parent(ArticleId),
    /// To a parent that no definition tells of, by its OID on the subscriber.
    OwnParent(u32),
}

/// The links that are to be made before the commit, each with the article that declares it.
#[derive(Clone, Default)]
pub struct Links(BTreeSet<(ArticleId, Link)>);

fn article_of(tables: &Articles, relation: RelationId) -> Option<(ArticleId, &Definition)> {
    tables.live().find(|(_, definition)| definition.relation == relation)
}

/// Whether a table outside these refers to one of them, so that they cannot be truncated.
pub fn is_referred_to(tables: &Articles, articles: &[ArticleId]) -> bool {
    let outside = tables.live().filter(|(id, _)| !articles.contains(id));
    let mut targets =
        outside.flat_map(|(_, definition)| &definition.foreign_keys).filter_map(|key| article_of(tables, key.target));
    targets.any(|(target, _)| articles.contains(&target))
}

impl Links {
    /// Takes apart the links that are in the way of an article's becoming `new`; all of them for `None`.
    pub async fn unlink(
        &mut self,
        subscriber: &Session,
        tables: &Articles,
        id: ArticleId,
        new: Option<&Definition>,
    ) -> Result<()> {
        let Some(old) = tables.definition(id) else { return Ok(()) };
        let is_intact = |was: &Column, new: &Definition| {
            new.column(was.number).is_some_and(|column| column.name == was.name && !column.is_retyped_from(was))
        };
        let alters_columns = new.is_some_and(|new| !old.columns.iter().all(|was| is_intact(was, new)));
        let altered = alters_columns.then(|| old.destination());
        let new = new.filter(|new| new.is_of_same_table(old));
        let plan = new.map(|new| Plan::new(id, old, new));
        let touches = |numbers: &[ColumnNumber]| {
            let is_kept = |number| Some(!new?.column(number)?.is_retyped_from(old.column(number)?));
            numbers.iter().any(|&number| is_kept(number) != Some(true))
        };
        let loses_key = new.is_none_or(|new| new.is_filtered) || plan.as_ref().is_some_and(Plan::drops_key);
        let is_reshaped =
            new.is_none_or(|new| new.columns != old.columns) || plan.as_ref().is_some_and(|plan| !plan.is_empty());

        let mut doomed = Vec::new();
        for (holder, table) in tables.live() {
            for key in &table.foreign_keys {
                let is_outgoing =
                    holder == id && (touches(&key.columns) || new.is_none_or(|new| !new.foreign_keys.contains(key)));
                let is_incoming = key.target == old.relation && (loses_key || touches(&key.target_columns));
                // One whose target is no article is not of our making.
                if (is_outgoing || is_incoming) && article_of(tables, key.target).is_some() {
                    let lookup = "SELECT FROM pg_constraint WHERE conrelid = to_regclass($1) AND conname = $2";
                    let action = format!("DROP CONSTRAINT {}", Quoted::new(&key.name));
                    doomed.push((
                        holder,
                        Link::ForeignKey(key.name.clone()),
                        table.destination(),
                        lookup,
                        key.name.clone(),
                        action,
                    ));
                }
            }
            for (parent, above) in table.parents.iter().filter_map(|&parent| article_of(tables, parent)) {
                let is_disowned = holder == id && new.is_none_or(|new| !new.parents.contains(&above.relation));
                if is_disowned || is_reshaped && (holder == id || parent == id) {
                    let lookup =
                        "SELECT FROM pg_inherits WHERE inhrelid = to_regclass($1) AND inhparent = to_regclass($2)";
                    let (above, table) = (above.destination(), table.destination());
                    doomed.push((
                        holder,
                        Link::Parent(parent),
                        table,
                        lookup,
                        above.to_string(),
                        format!("NO INHERIT {above}"),
                    ));
                }
            }
        }
        for (holder, link, table, lookup, argument, action) in doomed {
            if subscriber.read(&format!("SELECT to_json(EXISTS ({lookup}))"), &[table.as_str(), &argument]).await? {
                subscriber.run(&format!("ALTER TABLE {table} {action}")).await?;
                self.0.insert((holder, link));
            }
        }
        match altered {
            Some(table) => self.unlink_heirs(subscriber, tables, &table).await,
            None => Ok(()),
        }
    }

    /// ALTER TABLE would drop or convert the column in those that inherit it too. Where one of them is another
    /// article's, as the subscriber alone may have arranged, that article's values would be lost.
    async fn unlink_heirs(&mut self, subscriber: &Session, tables: &Articles, table: &Quoted) -> Result<()> {
        let heirs: Vec<(String, String, u32, String)> = subscriber.read(HEIRS, &[table.as_str()]).await?;
        for (schema, name, parent, parents_name) in heirs {
            let heir = Quoted::qualified(&schema, &name);
            let Some((holder, _)) = tables.live().find(|(_, table)| table.destination() == heir) else { continue };
            subscriber.run(&format!("ALTER TABLE {heir} NO INHERIT {parents_name}")).await?;
            self.0.insert((holder, Link::OwnParent(parent)));
        }
        Ok(())
    }

    /// Notes the links that an article has gained over `old`. For a table that is new, those to it count too.
    pub fn note(&mut self, tables: &Articles, id: ArticleId, old: &Definition) {
        let Some(new) = tables.definition(id) else { return };
        let is_new = !new.is_of_same_table(old) || old.is_filtered && !new.is_filtered;
        let mut gained = Vec::new();
        for (holder, table) in tables.live() {
            let is_gained =
                |target, was_there: bool| holder == id && (is_new || !was_there) || is_new && target == new.relation;
            let keys = table.foreign_keys.iter().filter(|key| is_gained(key.target, old.foreign_keys.contains(key)));
            gained.extend(keys.map(|key| (holder, Link::ForeignKey(key.name.clone()))));
            let parents = table.parents.iter().filter(|&&parent| is_gained(parent, old.parents.contains(&parent)));
            gained.extend(parents.filter_map(|&parent| Some((holder, Link::Parent(article_of(tables, parent)?.0)))));
        }
        self.0.extend(gained);
    }

    /// Makes the loose links that the publisher still has. No row depends on one, so one that fails is only a warning.
    pub async fn link(&mut self, subscriber: &Session, tables: &Articles) -> Result<()> {
        for (holder, link) in std::mem::take(&mut self.0) {
            let Some(table) = tables.definition(holder) else { continue };
            match link {
                Link::ForeignKey(name) => {
                    if let Some(key) = table.foreign_keys.iter().find(|key| key.name == name) {
                        add_foreign_key(subscriber, tables, table, key).await?;
                    }
                }
                Link::Parent(parent) => {
                    if let Some(parent) =
                        tables.definition(parent).filter(|parent| table.parents.contains(&parent.relation))
                    {
                        inherit(subscriber, table, parent.destination().as_str()).await?;
                    }
                }
                Link::OwnParent(parent) => {
                    let sql = "SELECT to_json($1::oid::regclass)";
                    inherit(subscriber, table, &subscriber.read::<String>(sql, &[&parent.to_string()]).await?).await?;
                }
            }
        }
        Ok(())
    }
}

/// `parent` is as SQL spells it.
async fn inherit(subscriber: &Session, table: &Definition, parent: &str) -> Result<()> {
    let outcome = subscriber.try_to(&format!("ALTER TABLE {} INHERIT {parent}", table.destination())).await?;
    if let Some(error) = outcome.err().filter(|error| !error.is(&SqlState::DUPLICATE_TABLE)) {
        warn!("{} does not inherit from {} on the subscriber: {error}", table.shown(), parent.replace('"', ""));
    }
    Ok(())
}

async fn add_foreign_key(subscriber: &Session, tables: &Articles, table: &Definition, key: &ForeignKey) -> Result<()> {
    let names = |table: &Definition, numbers: &[ColumnNumber]| {
        let period = |place| if key.has_period && place + 1 == numbers.len() { "PERIOD " } else { "" };
        (numbers.iter().enumerate())
            .map(|(place, &number)| Some(format!("{}{}", period(place), Quoted::new(&table.column(number)?.name))))
            .collect::<Option<Vec<_>>>()
            .map(list)
    };
    let name = Quoted::new(&key.name);
    let statement = article_of(tables, key.target).filter(|(_, target)| !target.is_filtered).and_then(|(_, target)| {
        let (own, theirs) = (names(table, &key.columns)?, names(target, &key.target_columns)?);
        let (from, to, options) = (table.destination(), target.destination(), &key.options);
        let body = format!("FOREIGN KEY ({own}) REFERENCES {to} ({theirs}) {options}");
        Some((format!("ALTER TABLE {from} ADD CONSTRAINT {name} {body}"), target))
    });
    let shown = format!("foreign key {} of {}", key.name, table.shown());
    let Some((statement, target)) = statement else {
        warn!("{shown} stays behind: what it refers to is not published whole");
        return Ok(());
    };

    if subscriber.is_denied_replica_role() {
        warn!("{shown} stays behind: it would act a second time, as the agent may not set session_replication_role");
        return Ok(());
    }

    // Validating it plans a query on both tables, which runs their owners' code.
    let (from, to) = (table.destination(), target.destination());
    let owners = (Owner::find(subscriber, from.as_str()).await?, Owner::find(subscriber, to.as_str()).await?);
    let unvalidated = format!("{statement} NOT VALID");
    let sql = match owners {
        _ if !key.is_valid => unvalidated.clone(),
        (Some(own), Some(theirs)) if !own.is_trusted && own == theirs => own.script(&statement),
        (Some(own), _) if !own.is_trusted => {
            format!("{unvalidated}; {}", own.script(&format!("ALTER TABLE {from} VALIDATE CONSTRAINT {name}")))
        }
        (_, Some(theirs)) if !theirs.is_trusted => {
            warn!("{shown} is NOT VALID on the subscriber, since {} has an owner with fewer rights", target.shown());
            unvalidated.clone()
        }
        (Some(own), Some(theirs)) if own.has_code || theirs.has_code => with_users_path(&statement),
        _ => statement,
    };
    let mut outcome = subscriber.try_to(&sql).await?;
    // A publisher that was loaded with its triggers off can hold rows that break its own foreign keys.
    if outcome.as_ref().is_err_and(|error| error.is(&SqlState::FOREIGN_KEY_VIOLATION)) {
        warn!("{shown} is NOT VALID on the subscriber, since published rows violate it");
        outcome = subscriber.try_to(&unvalidated).await?;
    }
    if let Some(error) = outcome.err().filter(|error| !error.is(&SqlState::DUPLICATE_OBJECT)) {
        warn!("{shown} stays behind: {error}");
    }
    Ok(())
}
