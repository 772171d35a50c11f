//! Enums, domains, composites and ranges on the subscriber.

use std::collections::{BTreeMap, HashMap, HashSet};

use pg_cdc_protocol::documents::{Attribute, Domain, Form, Label, UserType};
use pg_cdc_protocol::name::{Quoted, list, numbered};
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::ddl::{LEFT_BEHIND, make, move_to, provide_schema};
use crate::connections::Connections;
use crate::named::confine;

/// By their OIDs on the publisher, and under the names that they have on the subscriber.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Types(BTreeMap<u32, UserType>);

#[derive(Deserialize)]
struct Found {
    id: u32,
    /// It is a table's row type, and follows that table.
    is_of_table: bool,
    /// What the text of a value means, in words.
    shape: String,
    /// Its labels, attributes or checks.
    members: HashMap<String, u32>,
}

impl Types {
    pub fn retain(&mut self, ids: &HashSet<u32>) {
        self.0.retain(|id, _| ids.contains(id));
    }

    /// As it was last carried out.
    pub fn get(&self, user_type: &UserType) -> Option<&UserType> {
        self.0.get(&user_type.id)
    }

    pub async fn fit(&mut self, connections: &Connections, new: &UserType) -> Result<()> {
        fit_type(connections, self.get(new), new).await?;
        self.record(new);
        Ok(())
    }

    pub fn record(&mut self, new: &UserType) {
        self.0.insert(new.id, new.clone());
    }

    /// Frees a name that one of our types still has, other than `heir`, after the publisher's was dropped or renamed.
    pub async fn set_aside(&mut self, subscriber: &Session, name: (&str, &str), heir: Option<u32>) -> Result<()> {
        let is_namesake =
            |other: &&mut UserType| Some(other.id) != heir && (other.schema.as_str(), other.name.as_str()) == name;
        if let Some(other) = self.0.values_mut().find(is_namesake) {
            let aside = numbered(&format!("{}_former", other.name), other.id);
            if find(subscriber, other).await?.is_some_and(|found| !found.is_of_table) {
                move_to(subscriber, "TYPE", (&other.schema, &other.name), (&other.schema, &aside)).await?;
            }
            other.name = aside;
        }
        Ok(())
    }
}

async fn find(subscriber: &Session, user_type: &UserType) -> Result<Option<Found>> {
    subscriber.read(include_str!("types.sql"), &[user_type.qualified_name().as_str()]).await
}

async fn fit_type(connections: &Connections, old: Option<&UserType>, new: &UserType) -> Result<()> {
    let subscriber = &connections.subscriber;
    let mut found = find(subscriber, new).await?;
    if let (Some(old), None) = (old, &found) {
        found = find(subscriber, old).await?;
        if found.as_ref().is_some_and(|found| !found.is_of_table) {
            move_to(subscriber, "TYPE", (&old.schema, &old.name), (&new.schema, &new.name)).await?;
        }
    }
    let Some(found) = found else { return create(subscriber, new).await };
    if found.is_of_table && old.is_some() {
        return Ok(());
    }

    let name = new.qualified_name();
    let statements = match (old.map(|old| &old.form), &new.form) {
        (Some(Form::Composite { attributes: old }), Form::Composite { attributes }) => {
            alter_composite(&name, &found, old, attributes)
        }
        (Some(Form::Domain(old)), Form::Domain(domain)) => {
            for statement in alter_domain(&name, &found.members, old, domain) {
                tighten(subscriber, domain, statement).await?;
            }
            Vec::new()
        }
        (old, Form::Enum { labels }) if found.shape == shape_of(new) => {
            let old = if let Some(Form::Enum { labels }) = old { &labels[..] } else { &[] };
            return fit_labels(connections, new, found, old, labels).await;
        }
        _ => Vec::new(),
    };
    subscriber
        .run(&statements.join("; "))
        .await
        .map_err(|error| error.context(format_args!("could not alter type {name}")))?;

    // A type that the subscriber had already is used, and its name alone does not say what it holds.
    match find(subscriber, new).await?.filter(|found| found.shape != shape_of(new)) {
        None => Ok(()),
        Some(Found { shape, .. }) => {
            let message =
                format!("on the subscriber, type {}.{} is {shape}, not {}", new.schema, new.name, shape_of(new));
            Err(Error::new(&SqlState::DATATYPE_MISMATCH, message).hint("Make it match the publisher's."))
        }
    }
}

fn shape_of(user_type: &UserType) -> String {
    match &user_type.form {
        Form::Enum { .. } => "an enum".into(),
        Form::Domain(domain) => format!("a domain over {}", domain.base),
        Form::Range { base, .. } => format!("a range of {base}"),
        Form::Composite { attributes } => {
            format!(
                "({})",
                list(attributes.iter().map(|attribute| format!("{} {}", attribute.name, attribute.type_name)))
            )
        }
    }
}

fn declaration(Attribute { name, type_name, collate, .. }: &Attribute) -> String {
    format!("{} {type_name}{collate}", Quoted::new(name))
}

async fn create(subscriber: &Session, new: &UserType) -> Result<()> {
    let name = new.qualified_name();
    let sql = match &new.form {
        Form::Enum { labels } => {
            format!("CREATE TYPE {name} AS ENUM ({})", list(labels.iter().map(|label| escape_literal(&label.name))))
        }
        Form::Composite { attributes } => {
            format!("CREATE TYPE {name} AS ({})", list(attributes.iter().map(declaration)))
        }
        Form::Range { base, options } => format!("CREATE TYPE {name} AS RANGE (subtype = {base}, {options})"),
        Form::Domain(domain) => {
            let rest = alter_domain(&name, &HashMap::new(), &Domain::default(), domain);
            format!("CREATE DOMAIN {name} AS {}{}; {}", domain.base, domain.collate, rest.join("; "))
        }
    };
    provide_schema(subscriber, &new.schema).await?;
    let constants = if let Form::Domain(domain) = &new.form { expressions(domain) } else { String::new() };
    make(subscriber, "type", &new.name, &confine(subscriber, &constants, sql).await?).await
}

/// The subscriber can hold rows that the publisher no longer has: in a former copy, or in one that is about to be
/// replaced.
async fn tighten(subscriber: &Session, domain: &Domain, statement: String) -> Result<()> {
    let (constants, unvalidated) = (expressions(domain), format!("{statement} NOT VALID"));
    match subscriber.try_to(&confine(subscriber, &constants, statement).await?).await? {
        Err(error) if error.is(&SqlState::CHECK_VIOLATION) => {
            subscriber.run(&confine(subscriber, &constants, unvalidated).await?).await
        }
        Err(error) if error.is(&SqlState::NOT_NULL_VIOLATION) || error.is(&SqlState::FEATURE_NOT_SUPPORTED) => {
            warn!("a domain's constraint stays behind: {error}");
            Ok(())
        }
        outcome => outcome,
    }
}

fn expressions(domain: &Domain) -> String {
    list(domain.checks.values().flatten().chain(&domain.default))
}

fn alter_domain(name: &Quoted, present: &HashMap<String, u32>, old: &Domain, new: &Domain) -> Vec<String> {
    let mut actions = Vec::new();
    for (check, _) in old.checks.iter().filter(|(check, body)| new.checks.get(*check) != Some(body)) {
        actions.push(format!("DROP CONSTRAINT IF EXISTS {}", Quoted::new(check)));
    }
    for (check, body) in &new.checks {
        if old.checks.get(check).map_or(!present.contains_key(check), |old| old != body) {
            match body {
                Some(body) => actions.push(format!("ADD CONSTRAINT {} {body}", Quoted::new(check))),
                None => warn!("check {check} of {} stays behind: {LEFT_BEHIND}", name.as_str().replace('"', "")),
            }
        }
    }
    if old.default != new.default {
        actions.push(new.default.as_ref().map_or("DROP DEFAULT".into(), |default| format!("SET DEFAULT {default}")));
    }
    if old.is_not_null != new.is_not_null {
        actions.push(if new.is_not_null { "SET NOT NULL" } else { "DROP NOT NULL" }.into());
    }
    actions.iter().map(|action| format!("ALTER DOMAIN {name} {action}")).collect()
}

/// Where the subscriber's is not as we left it, someone has altered it there, and only the outcome is checked.
fn alter_composite(name: &Quoted, found: &Found, old: &[Attribute], new: &[Attribute]) -> Vec<String> {
    if found.members.len() != old.len() || !old.iter().all(|attribute| found.members.contains_key(&attribute.name)) {
        return Vec::new();
    }
    let successor = |old: &Attribute| new.iter().find(|new| new.id == old.id);
    let dropped = old
        .iter()
        .filter(|old| successor(old).is_none())
        .map(|old| format!("DROP ATTRIBUTE {}", Quoted::new(&old.name)));
    let renamed: Vec<_> =
        old.iter().filter_map(|old| Some((old, successor(old)?))).filter(|(old, new)| old.name != new.name).collect();
    let away =
        renamed.iter().map(|(old, _)| format!("RENAME ATTRIBUTE {} TO \"pgcdc {}\"", Quoted::new(&old.name), old.id));
    let back =
        renamed.iter().map(|(_, new)| format!("RENAME ATTRIBUTE \"pgcdc {}\" TO {}", new.id, Quoted::new(&new.name)));
    let added = new
        .iter()
        .filter(|new| old.iter().all(|old| old.id != new.id))
        .map(|new| format!("ADD ATTRIBUTE {}", declaration(new)));
    dropped.chain(away).chain(back).chain(added).map(|action| format!("ALTER TYPE {name} {action}")).collect()
}

/// What a label is called between two names, or before its first.
fn placeholder(label: &Label) -> String {
    format!("pgcdc {}", label.id)
}

async fn fit_labels(
    connections: &Connections,
    new: &UserType,
    mut found: Found,
    old: &[Label],
    labels: &[Label],
) -> Result<()> {
    let subscriber = &connections.subscriber;
    let is_kept = |name: &String| old.iter().any(|was| was.name == *name && labels.contains(was));
    let is_free =
        |name: &String| !found.members.contains_key(name) || old.iter().any(|was| was.name == *name) && !is_kept(name);
    let leaving = old
        .iter()
        .filter(|was| labels.iter().any(|label| label.id == was.id && label.name != was.name && is_free(&label.name)));
    let away: Vec<_> = leaving.map(|was| (was.name.clone(), placeholder(was))).collect();

    for (from, to) in away.into_iter().chain(labels.iter().map(|label| (placeholder(label), label.name.clone()))) {
        if !found.members.contains_key(&to)
            && let Some(id) = found.members.remove(&from)
        {
            let (name, from, literal) = (new.qualified_name(), escape_literal(&from), escape_literal(&to));
            subscriber.run(&format!("ALTER TYPE {name} RENAME VALUE {from} TO {literal}")).await?;
            found.members.insert(to, id);
        }
    }
    if labels.iter().all(|label| found.members.contains_key(&label.name)) {
        return Ok(());
    }
    add_labels(connections, new, &found, labels)
        .await
        .map_err(|error| error.context(format_args!("could not add to type {}", new.qualified_name())))?;
    Err(Error::restart(format!("type {} has new labels", new.qualified_name())))
}

/// A label cannot be used in the transaction that adds it, and ours may have to go on. So we give that one up, add
/// the labels by themselves under placeholders, and start again. Renaming one is then all that is left to do.
///
/// What we give up may have renamed the type and its labels, which therefore go by OID; or made it.
async fn add_labels(connections: &Connections, new: &UserType, found: &Found, labels: &[Label]) -> Result<()> {
    let subscriber = &connections.subscriber;
    subscriber.roll_back().await?;
    connections.begin().await?;
    let sql = "SELECT to_json(format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L %s', t.oid::regtype, $2,
                                     (SELECT 'BEFORE ' || quote_literal(enumlabel) FROM pg_enum WHERE oid = $3::oid)))
               FROM pg_type t WHERE oid = $1::oid";
    for (place, label) in labels.iter().enumerate().filter(|(_, label)| !found.members.contains_key(&label.name)) {
        let next = labels[place..].iter().find_map(|later| found.members.get(&later.name)).unwrap_or(&0);
        let Some(statement): Option<String> =
            subscriber.read(sql, &[&found.id.to_string(), &placeholder(label), &next.to_string()]).await?
        else {
            let labels = labels.iter().map(|label| Label { id: label.id, name: placeholder(label) }).collect();
            create(subscriber, &UserType { form: Form::Enum { labels }, ..new.clone() }).await?;
            break;
        };
        subscriber.run(&statement).await?;
    }
    subscriber.commit().await
}
