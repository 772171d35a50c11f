//! Changing a table as its owner.

use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio_postgres::SimpleQueryMessage;

/// The owner of a table on the subscriber. What is done to the table is done as this role.
#[derive(Clone, PartialEq, Deserialize)]
pub struct Owner {
    /// The role's OID.
    pub oid: u32,
    /// Its name, unquoted.
    pub name: String,
    /// It has the agent's rights already, and needs no sandbox.
    pub is_trusted: bool,
}

impl Owner {
    /// Its name for a statement.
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
    pub async fn count(&self, subscriber: &Session, statement: &str) -> Result<u64> {
        let answer = subscriber.simple_query(&self.script(statement)).await?;
        let count = match answer.iter().nth_back(1) {
            Some(SimpleQueryMessage::CommandComplete(count)) => Some(*count),
            Some(SimpleQueryMessage::Row(row)) => row.try_get(0)?.and_then(|count| count.parse().ok()),
            _ => None,
        };
        count.ok_or_else(|| Error::new(&SqlState::INTERNAL_ERROR, "the subscriber gave no row count"))
    }

    /// Of the table or view that SQL spells so, if the subscriber has it.
    pub async fn find(subscriber: &Session, name: &str) -> Result<Option<Self>> {
        subscriber.read(&format!("SELECT {OWNER} FROM pg_class c WHERE oid = to_regclass($1)"), &[name]).await
    }
}

/// The `Owner` of table `c` of `pg_class`.
pub const OWNER: &str = "json_build_object('oid', c.relowner::bigint, 'name', pg_get_userbyid(c.relowner),
                                           'is_trusted', pg_has_role(c.relowner, session_user, 'USAGE'))";
