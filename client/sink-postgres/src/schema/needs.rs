//! The extensions, collations, sequences and functions that tables share. One that the subscriber has is used as it is.

use std::collections::{BTreeMap, HashSet};

use pg_cdc_protocol::documents::{Need, NeedKind};
use pg_cdc_protocol::name::{Quoted, numbered};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};

use super::ddl::{has_schema, make, provide_schema};
use super::guests;
use crate::connections::Connections;
use crate::named::confine_constants;

/// By their OIDs on the publisher. A function is here only if we made it, since only then may we replace it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Needs(BTreeMap<u32, Need>);

impl Needs {
    pub fn retain(&mut self, ids: &HashSet<u32>) {
        self.0.retain(|id, _| ids.contains(id));
    }

    /// As it was last carried out.
    pub fn get(&self, need: &Need) -> Option<&Need> {
        self.0.get(&need.id?)
    }

    /// True where it had to be made.
    pub async fn fit(&mut self, subscriber: &Session, new: &Need) -> Result<bool> {
        self.follow_rename(subscriber, new).await?;
        let (is_there, has_schema) =
            tokio::try_join!(exists(subscriber, new.kind, &new.name), has_schema(subscriber, &new.schema))?;
        if !is_there {
            if !has_schema {
                provide_schema(subscriber, &new.schema).await?;
            }
            make(subscriber, new.kind.keyword(), &new.name, &new.statement).await?;
        }
        self.record(new);
        Ok(!is_there)
    }

    /// The inner error is one that has been undone.
    pub async fn fit_function(&mut self, connections: &Connections, new: &Need) -> Result<Result<()>> {
        let subscriber = &connections.subscriber;
        self.follow_rename(subscriber, new).await?;
        let is_there = exists(subscriber, new.kind, &new.name).await?;
        let is_ours = connections.subscription.is_whole
            || self.get(new).is_some()
            || self.0.values().any(|known| known.name == new.name);
        if is_there && (!is_ours || self.get(new) == Some(new)) {
            return Ok(Ok(()));
        }
        provide_schema(subscriber, &new.schema).await?;
        let creation = confine_constants(subscriber, &new.statement, new.statement.clone()).await?;
        let transfer = guests::transfer_function(subscriber, new).await?;
        let creation = format!("SET LOCAL check_function_bodies = off; {creation}; {transfer}");
        let mut outcome = subscriber.try_to(&creation).await?;
        // Its former namesake may return another type, and something here may still call that one.
        let aside = Quoted::new(&numbered(&format!("{}_former", new.bare_name), new.id.unwrap_or(0)));
        for clearing in
            [format!("DROP FUNCTION {}", new.name), format!("ALTER FUNCTION {} RENAME TO {aside}", new.name)]
        {
            if is_there && outcome.is_err() {
                outcome = subscriber.try_to(&format!("{clearing}; {creation}")).await?;
            }
        }
        Ok(outcome.map(|()| self.record(new)))
    }

    /// Another of that name has been dropped on the publisher, and this one takes its place.
    pub fn record(&mut self, new: &Need) {
        self.0.retain(|_, known| (known.kind, &known.name) != (new.kind, &new.name));
        self.0.extend(new.id.map(|id| (id, new.clone())));
    }

    async fn follow_rename(&mut self, subscriber: &Session, new: &Need) -> Result<()> {
        let Some(old) = self.get(new).filter(|old| (&old.schema, &old.bare_name) != (&new.schema, &new.bare_name))
        else {
            return Ok(());
        };
        let kind = new.kind.keyword();
        if new.kind == NeedKind::Extension {
            if extension_schema(subscriber, new).await?.as_ref() == Some(&old.schema) {
                provide_schema(subscriber, &new.schema).await?;
                let (name, schema) = (Quoted::new(&new.name), Quoted::new(&new.schema));
                subscriber.run(&format!("ALTER EXTENSION {name} SET SCHEMA {schema}")).await?;
            }
            return Ok(());
        }
        let spelt = |schema: &str, name: &str| format!("{}{}", Quoted::qualified(schema, name), arguments(new));
        let (from, between) = (spelt(&old.schema, &old.bare_name), numbered("pgcdc_moving", new.id.unwrap_or(0)));
        if !exists(subscriber, new.kind, &from).await? {
            return Ok(());
        }
        provide_schema(subscriber, &new.schema).await?;
        let mut steps = Vec::new();
        if exists(subscriber, new.kind, &new.name).await? {
            let aside = numbered(&format!("{}_former", new.bare_name), new.id.unwrap_or(0));
            steps.push(format!("ALTER {kind} {} RENAME TO {}", new.name, Quoted::new(&aside)));
        }
        steps.extend([
            format!("ALTER {kind} {from} RENAME TO {between}"),
            format!("ALTER {kind} {} SET SCHEMA {}", spelt(&old.schema, &between), Quoted::new(&new.schema)),
            format!("ALTER {kind} {} RENAME TO {}", spelt(&new.schema, &between), Quoted::new(&new.bare_name)),
        ]);
        // A sequence that a table owns moves only with that table. Then the new name gets one of its own.
        let _ = subscriber.try_to(&steps.join("; ")).await?;
        Ok(())
    }
}

/// A function's list of arguments, and nothing for any other.
fn arguments(need: &Need) -> &str {
    let mut is_quoted = false;
    let start = need.name.find(|letter| {
        is_quoted ^= letter == '"';
        letter == '(' && !is_quoted
    });
    start.map_or("", |start| &need.name[start..])
}

pub async fn extension_schema(subscriber: &Session, extension: &Need) -> Result<Option<String>> {
    let sql =
        "SELECT to_json(nspname) FROM pg_extension JOIN pg_namespace n ON n.oid = extnamespace WHERE extname = $1";
    subscriber.read(sql, &[&extension.name]).await
}

async fn exists(subscriber: &Session, kind: NeedKind, name: &str) -> Result<bool> {
    let sql = match kind {
        NeedKind::Extension => "SELECT to_json(EXISTS (SELECT FROM pg_extension WHERE extname = $1))",
        NeedKind::Collation => "SELECT to_json(to_regcollation($1) IS NOT NULL)",
        NeedKind::Sequence => "SELECT to_json(to_regclass($1) IS NOT NULL)",
        // Before 16, to_regprocedure() fails where an argument's type is missing.
        NeedKind::Function => {
            let cast = format!("SELECT {}::regprocedure", postgres_protocol::escape::escape_literal(name));
            return Ok(subscriber.try_to(&cast).await?.is_ok());
        }
    };
    subscriber.read(sql, &[name]).await
}
