//! Finding a table as psql would, and its columns.

use serde::Deserialize;

use crate::copy::error::{Result, refusal};
use crate::copy::source::{Column, Role};
use crate::copy::value::Type;
use crate::name::Quoted;
use crate::session::Session;

/// What a user has typed, and a table's defaults and triggers, mean what they do in the user's own sessions.
/// Dates are still printed as ISO has them, and only read in the user's order.
pub const USERS_SETTINGS: &str = "SET LOCAL search_path TO DEFAULT; SET LOCAL TimeZone TO DEFAULT;
                                  SET LOCAL DateStyle TO DEFAULT; SET LOCAL DateStyle = ISO";
pub const OUR_SETTINGS: &str = "SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL TimeZone = UTC";

const BASE: &str = include_str!("base.sql");

/// A table, or the place for one.
#[derive(Deserialize)]
pub struct Named {
    pub schema: String,
    pub name: String,
    /// `None` where there is none.
    pub oid: Option<u32>,
    pub kind: Option<char>,
    pub may_read_all: bool,
}

#[derive(Deserialize)]
struct Attribute {
    name: String,
    declared: String,
    base: String,
    is_nullable: bool,
    is_generated: bool,
    key: Option<usize>,
}

impl Named {
    /// `name` is as SQL spells it. It needs a transaction.
    pub async fn find(session: &Session, name: &str) -> Result<Self> {
        session.run(USERS_SETTINGS).await?;
        let sql = "SELECT pg_catalog.json_build_array(pg_catalog.parse_ident($1), pg_catalog.current_schema(),
                                                      pg_catalog.to_regclass($1)::pg_catalog.oid::pg_catalog.int8)";
        let found = session.read::<(Vec<String>, Option<String>, Option<u32>)>(sql, &[name]).await;
        let (mut words, current, oid) =
            found.map_err(|failure| failure.hint("Spell it as SQL does, with double quotes around an odd name."))?;
        session.run(OUR_SETTINGS).await?;
        if let Some(oid) = oid {
            let sql =
                "SELECT json_build_object('schema', nspname, 'name', relname, 'oid', c.oid::bigint, 'kind', relkind,
                                                'may_read_all', has_table_privilege(c.oid, 'SELECT'))
                       FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = $1::oid";
            return session.read(sql, &[&oid.to_string()]).await;
        }
        let (own, schema) = (words.pop().unwrap_or_default(), words.pop().or(current));
        let schema = schema.ok_or_else(|| {
            refusal(format!("no schema on the search path could hold {name}"), "Give it as SCHEMA.TABLE.")
        })?;
        Ok(Self { schema, name: own, oid, kind: None, may_read_all: false })
    }

    pub fn quoted(&self) -> Quoted {
        Quoted::qualified(&self.schema, &self.name)
    }

    pub fn shown(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }
}

pub async fn columns(session: &Session, table: u32) -> Result<Vec<Column>> {
    let found: Vec<Attribute> =
        session.read(&include_str!("columns.sql").replace("{base}", BASE), &[&table.to_string()]).await?;
    let column = |Attribute { name, declared, base, is_nullable, is_generated, key }| {
        let role = if is_generated { Role::Generated } else { key.map_or(Role::Plain, Role::Key) };
        Column { is_nullable, declared: Some(declared), role, ..Column::new(name, Type::named(&base)) }
    };
    Ok(found.into_iter().map(column).collect())
}

/// The columns of a query, which is not run. It leaves the session with our settings.
pub async fn describe(session: &Session, query: &str) -> Result<Vec<Column>> {
    session.run(USERS_SETTINGS).await?;
    let statement = session.prepare(query).await?;
    session.run(OUR_SETTINGS).await?;
    let types: Vec<_> =
        statement.columns().iter().map(|column| (column.type_().oid(), column.type_modifier())).collect();
    let sql = format!(
        "SELECT coalesce(json_agg(ARRAY[format_type(atttypid, atttypmod), ({BASE})] ORDER BY place), '[]')
         FROM json_array_elements($1::json) WITH ORDINALITY listed(pair, place),
              LATERAL (SELECT (pair->>0)::oid, (pair->>1)::integer) attribute(atttypid, atttypmod)"
    );
    let names: Vec<(String, String)> = session.read(&sql, &[&serde_json::json!(types).to_string()]).await?;
    let column = |(column, (declared, base)): (&tokio_postgres::Column, (String, String))| Column {
        declared: Some(declared),
        ..Column::new(column.name(), Type::named(&base))
    };
    Ok(statement.columns().iter().zip(names).map(column).collect())
}
