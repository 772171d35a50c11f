//! Keeping users' code from the agent's rights.
//!
//! # Why `SET ROLE` will not do
//!
//! A statement on a table runs its triggers, rules, checks, defaults and domains, and merely planning a query runs
//! functions in its indexes and statistics. Such code can undo `SET ROLE`. It can also leave things behind for the
//! agent to run: a setting, a prepared statement, a deferred trigger, a cursor that COMMIT reads to its end.
//!
//! So what is done to a table whose owner lacks the agent's rights goes through a *sandbox* of temporary functions.
//!
//! - A change runs in a security-restricted operation, as it does in PostgreSQL's own apply worker. The server then
//!   refuses all of the above, but for settings, which it takes back. SQL's cheapest way into one is ANALYZE of a table
//!   that has a partial index (`run.sql`). The role owns that table alone, and the agent does nothing else to it.
//! - A query must bring rows out, so it runs in a SECURITY DEFINER function, and is rolled back (`reader.rs`).
//!
//! The owner decides, and not whether the table has code today. CREATE STATISTICS and CREATE INDEX CONCURRENTLY add
//! code past any lock that we could hold for long without starving VACUUM.
//!
//! A table whose owner has the agent's rights has no lesser role to run as. It is refused if it relies on code of one.
//! So a new table that does is created as that role, where the role may do so.

mod reader;

use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::SimpleQueryMessage;
use tokio_postgres::error::SqlState;

pub use self::reader::Reader;
use super::destination::missing_table;
use super::schema::Definition;
use crate::Failure;
use crate::name::Quoted;
use crate::session::Session;

/// The owner of a table on the subscriber. What is done to the table is done as this role.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Owner {
    oid: u32,
    name: String,
    /// It has the agent's rights already, and needs no sandbox.
    pub is_trusted: bool,
}

impl Owner {
    pub fn name(&self) -> Quoted {
        Quoted::new(&self.name)
    }

    /// Gives what follows the owner's rights, for as long as no code takes the agent's back.
    /// A trigger that was deferred would run later, with someone else's.
    pub fn set_role(&self) -> String {
        format!("SET LOCAL ROLE {}; SET CONSTRAINTS ALL IMMEDIATE", self.name())
    }

    /// Makes the sandbox, unless the session has it.
    pub fn provision(&self) -> String {
        include_str!("run.sql").replace("{role}", &self.oid.to_string())
    }

    /// A query for the row count of `statement` in the sandbox, where `$1` stands for `sent`. Both are expressions.
    pub fn call(&self, statement: &str, sent: &str) -> String {
        format!("SELECT pg_temp.pgcdc_run_{}({statement}::text, {sent}::varchar[])", self.oid)
    }

    /// SQL that runs `statements` as the owner, and leaves the session in the agent's own role.
    pub fn script(&self, statements: &str) -> String {
        if self.is_trusted {
            return format!("{}; {statements}; SET LOCAL ROLE NONE", self.set_role());
        }
        format!("SET LOCAL ROLE NONE; {}; {}", self.provision(), self.call(&escape_literal(statements), "NULL"))
    }

    /// Runs a statement in that way, and returns its row count.
    pub async fn count(&self, subscriber: &Session, statement: &str) -> Result<u64, Failure> {
        let answer = subscriber.simple_query(&self.script(statement)).await?;
        let count = match answer.iter().nth_back(1) {
            Some(SimpleQueryMessage::CommandComplete(count)) => Some(*count),
            Some(SimpleQueryMessage::Row(row)) => row.try_get(0)?.and_then(|count| count.parse().ok()),
            _ => None,
        };
        count.ok_or_else(|| Failure::new(&SqlState::INTERNAL_ERROR, "the subscriber gave no row count"))
    }

    /// Of the table or view that SQL spells so, if the subscriber has it.
    pub async fn find(subscriber: &Session, name: &str) -> Result<Option<Self>, Failure> {
        subscriber.read(&format!("SELECT {OWNER} FROM pg_class c WHERE oid = to_regclass($1)"), &[name]).await
    }

    pub async fn of(subscriber: &Session, table: &Definition) -> Result<Self, Failure> {
        Self::find(subscriber, table.destination().as_str()).await?.ok_or_else(|| missing_table(table.shown()))
    }
}

/// The `Owner` of table `c` of `pg_class`.
pub const OWNER: &str = "json_build_object('oid', c.relowner::bigint, 'name', pg_get_userbyid(c.relowner),
                                           'is_trusted', pg_has_role(c.relowner, session_user, 'USAGE'))";

/// A function, operator, type or partition of a role that lacks the agent's rights.
#[derive(Deserialize)]
pub struct UntrustedCode {
    name: String,
    owner: String,
}

impl UntrustedCode {
    /// What writing these columns of a table could run; or, for `None`, planning a query on it.
    pub async fn of_table(session: &Session, table: u32, written: Option<&[&str]>) -> Result<Option<Self>, Failure> {
        session.read(include_str!("code.sql"), &[&table.to_string(), &json!(written).to_string()]).await
    }

    /// The error for a subscriber's table that has no sandbox.
    pub fn refusal(&self, table: String) -> Failure {
        let Self { name, owner } = self;
        let message =
            format!("on the subscriber, {table} would run code of {owner} with the agent's rights: it uses {name}");
        let hint = format!(
            "Check what that object does, and make the agent's role its owner. \
             Or give the table to {owner}, creating it first if it is missing."
        );
        Failure::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(hint).in_table(table)
    }
}

/// An object of a lesser role's that the publisher's SQL would find on the subscriber, where anyone may have taken a
/// name first. DDL runs functions too: merely parsing a constant runs the checks of the domains in its type.
#[derive(Deserialize)]
struct Named {
    name: String,
    /// `None` for a function that is missing.
    owner: Option<Owner>,
}

impl Named {
    async fn find(subscriber: &Session, sql: &str, must_exist: bool) -> Result<Option<Self>, Failure> {
        if !sql.contains('.') {
            return Ok(None);
        }
        subscriber.read(include_str!("named.sql"), &[sql, &must_exist.to_string()]).await
    }
}

/// Has a `statement` that holds the publisher's `sql` run as the lesser role whose object that names, if there is one.
pub async fn confine(subscriber: &Session, sql: &str, statement: String) -> Result<String, Failure> {
    let owner = Named::find(subscriber, sql, false).await?.and_then(|named| named.owner);
    Ok(owner.map_or_else(|| statement.clone(), |owner| owner.script(&statement)))
}

/// The lesser role whose object the `sql` of a new table names, if that role could have created the table itself.
/// It gains nothing by owning it, and gives it a sandbox.
pub async fn creator(subscriber: &Session, table: &Definition, sql: &str) -> Result<Option<Owner>, Failure> {
    let Some(owner) = Named::find(subscriber, sql, false).await?.and_then(|named| named.owner) else { return Ok(None) };
    let sql = "SELECT to_json(EXISTS (SELECT FROM pg_namespace
                                      WHERE nspname = $2 AND has_schema_privilege($1::oid, oid, 'CREATE')))";
    Ok(subscriber.read::<bool>(sql, &[&owner.oid.to_string(), &table.schema]).await?.then_some(owner))
}

/// Fails if the publisher's `sql` names untrusted code, and is for a table that has no sandbox.
pub async fn check_names(subscriber: &Session, table: &Definition, sql: &str, must_exist: bool) -> Result<(), Failure> {
    let Some(Named { name, owner }) = Named::find(subscriber, sql, must_exist).await? else { return Ok(()) };
    if Owner::find(subscriber, table.destination().as_str()).await?.is_some_and(|owner| !owner.is_trusted) {
        return Ok(());
    }
    let Some(owner) = owner else {
        let message = format!("{} needs {name}, which does not exist on the subscriber", table.shown());
        let hint = "Functions and grants are not copied: provide what is missing, or create the table yourself.";
        return Err(Failure::new(&SqlState::UNDEFINED_FUNCTION, message).hint(hint).in_table(table.shown()));
    };
    Err(UntrustedCode { name, owner: owner.name }.refusal(table.shown()))
}
