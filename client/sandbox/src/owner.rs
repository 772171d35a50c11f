//! Changing a table as its owner.

use std::collections::HashMap;

use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio_postgres::SimpleQueryMessage;

use crate::path::{DEFAULT_PATH, PINNED_PATH, set_safe_path};

/// The owner of a table on the subscriber. What is done to the table is done as this role.
#[derive(Clone, Deserialize)]
pub struct Owner {
    /// The role's OID.
    pub oid: u32,
    /// Its name, unquoted.
    pub name: String,
    /// It has the agent's rights already, and needs no sandbox.
    pub is_trusted: bool,
    /// A statement on the table may call a user's function, and so needs that user's `search_path`.
    #[serde(default)]
    pub has_code: bool,
}

impl PartialEq for Owner {
    fn eq(&self, other: &Self) -> bool {
        self.oid == other.oid
    }
}

impl Owner {
    /// The roles that lack the agent's rights, by name: all of them, or `only` one. It is read in the open transaction.
    pub async fn lesser(subscriber: &Session, only: Option<&str>) -> Result<HashMap<String, Self>> {
        let sql = "SELECT coalesce(json_object_agg(rolname, json_build_object(
                       'oid', oid::bigint, 'name', rolname, 'is_trusted', false, 'has_code', true)), '{}')
                   FROM pg_roles WHERE $1 IN ('', rolname) AND NOT pg_has_role(oid, session_user, 'USAGE')";
        subscriber.read(sql, &[only.unwrap_or_default()]).await
    }

    /// Its name for a statement.
    pub fn name(&self) -> Quoted {
        Quoted::new(&self.name)
    }

    /// Gives what follows the owner's rights, for as long as no code takes the agent's back.
    /// A trigger that was deferred would run later, with someone else's.
    pub fn set_role(&self) -> String {
        let path = if self.has_code { set_safe_path() } else { String::new() };
        format!("SET LOCAL ROLE {}; SET CONSTRAINTS ALL IMMEDIATE; {path}", self.name())
    }

    /// Undoes that.
    pub fn reset_role(&self) -> String {
        format!("SET LOCAL ROLE NONE; {PINNED_PATH}")
    }

    /// Makes the sandbox, unless the session has it.
    pub fn provision(&self) -> String {
        include_str!("run.sql").replace("{role}", &self.oid.to_string())
    }

    /// A query for the row count of `statement` in the sandbox, where `$1` stands for `sent`. Both are expressions.
    pub fn call(&self, statement: &str, sent: &str) -> String {
        let path = if self.has_code { DEFAULT_PATH } else { "" };
        format!("SELECT pg_temp.pgcdc_run_{}('{path};'::text || {statement}::text, {sent}::varchar[])", self.oid)
    }

    /// SQL that runs `statements` as the owner, and leaves the session in the agent's own role.
    pub fn script(&self, statements: &str) -> String {
        if self.is_trusted {
            return format!("{}; {statements}; {}", self.set_role(), self.reset_role());
        }
        format!("SET LOCAL ROLE NONE; {}; {}", self.provision(), self.call(&escape_literal(statements), "NULL"))
    }

    /// The same for statements that create something in a schema, for which the owner gets the right meanwhile.
    pub fn script_in(&self, schema: &str, statements: &str) -> String {
        let (right, role) = (format!("CREATE ON SCHEMA {}", Quoted::new(schema)), self.name());
        let block = format!(
            "DECLARE had_right boolean := has_schema_privilege({}::oid, {}, 'CREATE'); BEGIN
                 IF NOT had_right THEN GRANT {right} TO {role}; END IF;
                 EXECUTE {};
                 IF NOT had_right THEN REVOKE {right} FROM {role}; END IF;
             END",
            self.oid,
            escape_literal(schema),
            escape_literal(&self.script(statements))
        );
        format!("DO {}", escape_literal(&block))
    }

    /// Runs a statement in that way, and returns its row count.
    pub async fn count(&self, subscriber: &Session, statement: &str) -> Result<u64> {
        let answer = subscriber.simple_query(&self.script(statement)).await?;
        let count = match answer.iter().nth_back(if self.is_trusted { 2 } else { 1 }) {
            Some(SimpleQueryMessage::CommandComplete(count)) => Some(*count),
            Some(SimpleQueryMessage::Row(row)) => row.try_get(0)?.and_then(|count| count.parse().ok()),
            _ => None,
        };
        count.ok_or_else(|| Error::new(&SqlState::INTERNAL_ERROR, "the subscriber gave no row count"))
    }

    /// Of the table or view that SQL spells so, if the subscriber has it.
    pub async fn find(subscriber: &Session, name: &str) -> Result<Option<Self>> {
        subscriber.read_often(&format!("SELECT {OWNER} FROM pg_class c WHERE oid = to_regclass($1)"), &[name]).await
    }
}

/// The `Owner` of table `c` of `pg_class`.
pub const OWNER: &str = "json_build_object(
    'oid', c.relowner::bigint, 'name', pg_get_userbyid(c.relowner),
    'is_trusted', pg_has_role(c.relowner, session_user, 'USAGE'),
    'has_code', EXISTS (
        SELECT FROM (SELECT c.oid UNION SELECT relid FROM pg_partition_tree(c.oid) WHERE c.relkind = 'p') tree(id),
        LATERAL (SELECT 'pg_class'::regclass::oid, indexrelid FROM pg_index WHERE indrelid = id
                 UNION ALL SELECT tableoid, oid FROM pg_statistic_ext WHERE stxrelid = id
                 UNION ALL SELECT tableoid, oid FROM pg_constraint WHERE conrelid = id AND contype = 'c'
                 UNION ALL SELECT tableoid, oid FROM pg_attrdef WHERE adrelid = id
                 UNION ALL SELECT tableoid, oid FROM pg_trigger WHERE tgrelid = id AND tgenabled IN ('A', 'R')
                 UNION ALL SELECT tableoid, oid FROM pg_rewrite WHERE ev_class = id AND ev_enabled IN ('A', 'R')
                 UNION ALL SELECT k.tableoid, k.oid FROM pg_attribute JOIN pg_constraint k ON contypid = atttypid
                           WHERE attrelid = id AND conrelid = 0::oid AND id = c.oid) parts(class, part),
        LATERAL (SELECT FROM pg_depend WHERE (classid, objid, refclassid) = (class, part, 'pg_proc'::regclass::oid)
                 OFFSET 0) calls))";
