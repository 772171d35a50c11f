//! A table that is filled and indexed elsewhere, and then takes the place of the empty one that was claimed.

use pg_cdc_protocol::documents::Part;
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_error::Result;

use super::claim::Claim;
use super::columns;

/// What gives table `$2` the rights that table `$1` has got from ALTER DEFAULT PRIVILEGES.
const GRANTS: &str = "
    SELECT to_json(coalesce(string_agg(format('GRANT %s ON %s TO %s%s', privilege_type, $2,
                                              CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
                                              CASE WHEN is_grantable THEN ' WITH GRANT OPTION' END), '; '), ''))
    FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass";

/// What frees the sequences that table `$1` owns, which would be dropped with it.
const RELEASES: &str = "
    SELECT to_json(coalesce(string_agg(format('ALTER SEQUENCE %s OWNED BY NONE', objid::regclass), '; '), ''))
    FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE (classid, refclassid, refobjid, deptype) = ('pg_class'::regclass, 'pg_class'::regclass, $1::regclass, 'a')";

pub struct StagingTable<'c> {
    claim: &'c Claim<'c>,
    /// It holds nothing else.
    schema: String,
    pub name: Quoted,
}

/// A part that is, or rests on, an index which can be built beside others.
struct Index<'c> {
    part: &'c Part,
    name: String,
    /// What follows the table in CREATE INDEX.
    body: String,
    /// For a constraint, what stands before and after USING INDEX.
    constraint: Option<(&'c str, &'c str)>,
}

impl<'c> StagingTable<'c> {
    pub fn new(claim: &'c Claim<'c>, schema: String) -> Self {
        Self { claim, name: Quoted::qualified(&schema, &claim.definition.name), schema }
    }

    /// Not if the name of its array type is taken where it is to go.
    pub async fn can_replace(&self, subscriber: &Session) -> Result<bool> {
        let sql =
            "SELECT to_json(a.typname::text = '_' || t.typname) FROM pg_type t JOIN pg_type a ON a.oid = t.typarray
                   WHERE t.typrelid = $1::regclass";
        subscriber.read(sql, &[self.claim.destination.name.as_str()]).await
    }

    pub fn creation(&self) -> String {
        let columns = list(self.claim.definition.columns.iter().map(columns::declaration));
        format!("CREATE SCHEMA {}; CREATE TABLE {} ({columns})", Quoted::new(&self.schema), self.name)
    }

    /// ADD CONSTRAINT would lock the others out, so a key's index is built first.
    fn all_indexes(&self) -> impl Iterator<Item = Index<'c>> {
        self.claim.definition.parts.iter().enumerate().filter_map(|(number, part)| {
            let (name, body) = (format!("{}_{number}", self.schema), part.body.as_deref()?);
            if part.kind == "index" {
                return Some(Index { part, name, body: body.into(), constraint: None });
            }
            let kind = ["PRIMARY KEY", "UNIQUE"].into_iter().find(|kind| body.starts_with(kind))?;
            let (open, close) = (body.find('(')?, body.rfind(')')? + 1);
            let (nulls, columns, deferral) = (&body[kind.len()..open], &body[open..close], &body[close..]);
            Some(Index { part, name, body: format!("{columns}{nulls}"), constraint: Some((kind, deferral)) })
        })
    }

    /// The statements that build them.
    pub fn indexes(&self) -> impl Iterator<Item = String> {
        self.all_indexes().map(|Index { part, name, body, .. }| {
            format!(
                "CREATE {} INDEX {} ON {} {body}",
                if part.is_unique { "UNIQUE" } else { "" },
                Quoted::new(&name),
                self.name
            )
        })
    }

    /// In the transaction that has claimed the table.
    pub async fn adopt(&self, subscriber: &Session) -> Result<()> {
        let Claim { definition, made, parts, destination, .. } = self.claim;
        let table = &destination.name;
        let (grants, releases): (String, String) = (
            subscriber.read(GRANTS, &[table.as_str(), self.name.as_str()]).await?,
            subscriber.read(RELEASES, &[table.as_str()]).await?,
        );
        let (staged, from, to) = (&self.name, Quoted::new(&self.schema), Quoted::new(&definition.schema));
        subscriber
            .run(&format!(
                "{grants}; {releases}; DROP TABLE {table}; ALTER TABLE {staged} SET SCHEMA {to}; DROP SCHEMA {from}"
            ))
            .await?;
        columns::complete(subscriber, definition, made).await?;

        let sql = "SELECT to_json(ARRAY(SELECT relname FROM pg_index JOIN pg_class c ON c.oid = indexrelid
                                        WHERE indrelid = $1::regclass))";
        let built: Vec<String> = subscriber.read(sql, &[table.as_str()]).await?;
        for Index { part, name, constraint, .. } in self.all_indexes().filter(|index| built.contains(&index.name)) {
            let free = parts.free_name(subscriber, part).await?;
            let sql = match constraint {
                Some((kind, deferral)) => format!(
                    "ALTER TABLE {table} ADD CONSTRAINT {free} {kind} USING INDEX {}{deferral}",
                    Quoted::new(&name)
                ),
                None => format!("ALTER INDEX {} RENAME TO {free}", Quoted::qualified(&definition.schema, &name)),
            };
            subscriber.run(&sql).await?;
        }
        Ok(())
    }
}
