//! A table's indexes and constraints, other than foreign keys.
//!
//! Each has the publisher's name, or that name and the article's number where another table's index has taken it.

use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::documents::{Definition, Part};
use pg_cdc_protocol::name::{Quoted, list, numbered};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_sandbox::with_users_path;
use tracing::warn;

use super::ddl::{LEFT_BEHIND, make, make_if_known};
use crate::destination::owner_of;
use crate::named::confine_constants;

/// What becomes of a table's parts between two definitions.
pub struct Plan<'d> {
    article: ArticleId,
    table: &'d Definition,
    dropped: Vec<Part>,
    renamed: Vec<(Part, &'d Part)>,
    added: Vec<&'d Part>,
}

impl<'d> Plan<'d> {
    pub fn new(article: ArticleId, old: &Definition, new: &'d Definition) -> Self {
        let is_same =
            |one: &Part, other: &Part| (&one.print, one.body.is_some()) == (&other.print, other.body.is_some());
        let is_in =
            |part: &Part, parts: &[Part]| parts.iter().any(|other| other.name == part.name && is_same(part, other));
        let mut dropped: Vec<_> =
            old.parts.iter().filter(|part| part.body.is_some() && !is_in(part, &new.parts)).cloned().collect();
        let (mut renamed, mut added) = (Vec::new(), Vec::new());
        for part in new.parts.iter().filter(|part| !is_in(part, &old.parts)) {
            match dropped.iter().position(|old| is_same(old, part)) {
                Some(place) => renamed.push((dropped.remove(place), part)),
                None => added.push(part),
            }
        }
        Self { article, table: new, dropped, renamed, added }
    }

    pub fn is_empty(&self) -> bool {
        self.dropped.is_empty() && self.renamed.is_empty() && self.added.is_empty()
    }

    /// Whether a foreign key may rest on one that goes.
    pub fn drops_key(&self) -> bool {
        self.dropped.iter().any(|part| part.is_unique)
    }

    /// What comes before the columns change.
    pub async fn remove(&self, subscriber: &Session) -> Result<()> {
        let (table, schema) = (self.table.destination(), &self.table.schema);
        for part in &self.dropped {
            match self.find(subscriber, part).await? {
                Some((name, _)) if self.is_attached(subscriber, &name).await? => {}
                Some((name, true)) => {
                    subscriber.run(&format!("ALTER TABLE {table} DROP CONSTRAINT {}", Quoted::new(&name))).await?
                }
                Some((name, false)) => {
                    subscriber.run(&format!("DROP INDEX {}", Quoted::qualified(schema, &name))).await?
                }
                None => {}
            }
        }
        for (old, new) in &self.renamed {
            if let (Some((name, is_constraint)), None) =
                (self.find(subscriber, old).await?, self.find(subscriber, new).await?)
            {
                let what = match is_constraint {
                    true => format!("TABLE {table} RENAME CONSTRAINT {}", Quoted::new(&name)),
                    false => format!("INDEX {} RENAME", Quoted::qualified(schema, &name)),
                };
                subscriber.run(&format!("ALTER {what} TO {}", self.free_name(subscriber, new).await?)).await?;
            }
        }
        Ok(())
    }

    /// What comes after that, and after the rows: building an index at once is faster.
    pub async fn add(&self, subscriber: &Session) -> Result<()> {
        let table = self.table.destination();
        for &part in &self.added {
            let Part { kind, name, .. } = part;
            let Some(body) = &part.body else {
                warn!("{kind} {name} of {} stays behind: {LEFT_BEHIND}", self.table.shown());
                continue;
            };
            let sql = "SELECT to_json(EXISTS (SELECT FROM pg_index WHERE indrelid = $1::regclass AND indisprimary))";
            if self.find(subscriber, part).await?.is_some()
                || kind == "primary key" && subscriber.read(sql, &[table.as_str()]).await?
            {
                continue;
            }
            let free = self.free_name(subscriber, part).await?;
            let sql = match kind.as_str() {
                "index" => {
                    let unique = if part.is_unique { "UNIQUE" } else { "" };
                    self.confine_index(subscriber, body, format!("CREATE {unique} INDEX {free} ON {table} {body}"))
                        .await?
                }
                _ => {
                    self.confine(subscriber, part, format!("ALTER TABLE {table} ADD CONSTRAINT {free} {body}")).await?
                }
            };
            if ["check", "index"].contains(&kind.as_str()) {
                make_if_known(subscriber, kind, name, &sql).await?;
            } else {
                make(subscriber, kind, name, &sql).await?;
            }
        }
        Ok(())
    }

    /// Keeps the owner's code that adding a constraint could run from the agent's rights. The server builds an index
    /// as the owner by itself, and would ask more rights of an owner who gave the command.
    async fn confine(&self, subscriber: &Session, part: &Part, addition: String) -> Result<String> {
        let owner = owner_of(subscriber, self.table).await?;
        Ok(match part.kind.as_str() {
            "check" if !owner.is_trusted || owner.has_code => owner.script(&addition),
            // It makes its columns NOT NULL, for which it looks for a proof in the table's checks.
            "primary key" if !owner.is_trusted => {
                let columns = self.table.columns.iter().filter(|column| column.is_not_null);
                let keys = columns.filter(|column| addition.contains(&column.name.replace('"', "\"\"")));
                let actions = list(keys.map(|column| format!("ALTER {} SET NOT NULL", Quoted::new(&column.name))));
                format!("{}; {addition}", owner.script(&format!("ALTER TABLE {} {actions}", self.table.destination())))
            }
            _ => self.confine_index(subscriber, part.body.as_deref().unwrap_or_default(), addition).await?,
        })
    }

    /// An index may call a user's function. Only in a sandbox does that get all of its `search_path`.
    async fn confine_index(&self, subscriber: &Session, body: &str, creation: String) -> Result<String> {
        if !body.contains('.') {
            return Ok(creation);
        }
        let owner = owner_of(subscriber, self.table).await?;
        let sql = "SELECT to_json(has_schema_privilege($1::oid, $2, 'CREATE'))";
        if !owner.is_trusted && subscriber.read(sql, &[&owner.oid.to_string(), &self.table.schema]).await? {
            return Ok(owner.script(&creation));
        }
        Ok(with_users_path(&confine_constants(subscriber, body, creation).await?))
    }

    /// Whether the index of that name is a partition of another, and so goes only with that.
    async fn is_attached(&self, subscriber: &Session, name: &str) -> Result<bool> {
        let sql = "SELECT to_json(EXISTS (SELECT FROM pg_index JOIN pg_inherits ON inhrelid = indexrelid
                                          WHERE indexrelid = to_regclass($1)::oid))";
        subscriber.read(sql, &[Quoted::qualified(&self.table.schema, name).as_str()]).await
    }

    /// Its name on the subscriber, and whether it is a constraint there.
    async fn find(&self, subscriber: &Session, part: &Part) -> Result<Option<(String, bool)>> {
        let sql = "SELECT json_build_array(name, is_constraint) FROM (
                       SELECT conname, true FROM pg_constraint WHERE conrelid = $1::regclass AND contype <> 'n'
                       UNION ALL SELECT (SELECT relname FROM pg_class WHERE oid = indexrelid), false
                       FROM pg_index WHERE indrelid = $1::regclass
                   ) parts(name, is_constraint) WHERE name IN ($2, $3) ORDER BY name = $2, is_constraint DESC LIMIT 1";
        subscriber
            .read_often(sql, &[self.table.destination().as_str(), &part.name, &numbered(&part.name, self.article.0)])
            .await
    }

    pub async fn free_name(&self, subscriber: &Session, part: &Part) -> Result<Quoted> {
        let name = Quoted::qualified(&self.table.schema, &part.name);
        // From 18 on, a NOT NULL has a name too.
        let sql = "SELECT to_json(($1 = 'check' OR to_regclass($2) IS NULL)
                                  AND NOT EXISTS (SELECT FROM pg_constraint
                                                  WHERE conrelid = $3::regclass AND conname = $4))";
        let is_free =
            subscriber.read(sql, &[&part.kind, name.as_str(), self.table.destination().as_str(), &part.name]).await?;
        Ok(Quoted::new(&if is_free { part.name.clone() } else { numbered(&part.name, self.article.0) }))
    }
}
