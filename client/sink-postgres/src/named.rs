//! Keeping the publisher's SQL, which the agent runs as DDL, from calling a lesser role's code on the subscriber.

use pg_cdc_protocol::documents::Definition;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::{Owner, UntrustedCode};
use serde::Deserialize;

/// An object of a lesser role's that the publisher's SQL would find on the subscriber, where anyone may have taken a
/// name first. DDL runs functions too: merely parsing a constant runs the checks of the domains in its type.
#[derive(Deserialize)]
struct Named {
    name: String,
    /// `None` for a function that is missing.
    owner: Option<Owner>,
}

impl Named {
    /// `wanted` is `types`, `code`, or `missing`; see `named.sql`.
    async fn find(subscriber: &Session, sql: &str, wanted: &str) -> Result<Option<Self>> {
        if !sql.contains('.') {
            return Ok(None);
        }
        subscriber.read_often(include_str!("named.sql"), &[sql, wanted]).await
    }
}

/// The first lesser role whose object the publisher's `sql` names.
pub async fn lesser_owner(subscriber: &Session, sql: &str) -> Result<Option<Owner>> {
    Ok(Named::find(subscriber, sql, "code").await?.and_then(|named| named.owner))
}

/// As `confine`, for a statement that only parses the `sql`, or else runs it as the table's owner by itself.
pub async fn confine_constants(subscriber: &Session, sql: &str, statement: String) -> Result<String> {
    let owner = Named::find(subscriber, sql, "types").await?.and_then(|named| named.owner);
    Ok(owner.map_or_else(|| statement.clone(), |owner| owner.script(&statement)))
}

/// Has a `statement` that holds the publisher's `sql` run as the lesser role whose object that names, if there is one.
pub async fn confine(subscriber: &Session, sql: &str, statement: String) -> Result<String> {
    Ok(lesser_owner(subscriber, sql).await?.map_or_else(|| statement.clone(), |owner| owner.script(&statement)))
}

/// The lesser role whose object the `sql` of a new table names, if that role could have created the table itself.
/// It gains nothing by owning it, and gives it a sandbox.
pub async fn creator(subscriber: &Session, table: &Definition, sql: &str) -> Result<Option<Owner>> {
    let Some(owner) = lesser_owner(subscriber, sql).await? else { return Ok(None) };
    let sql = "SELECT to_json(EXISTS (SELECT FROM pg_namespace
                                      WHERE nspname = $2 AND has_schema_privilege($1::oid, oid, 'CREATE')))";
    Ok(subscriber.read::<bool>(sql, &[&owner.oid.to_string(), &table.schema]).await?.then_some(owner))
}

/// Fails if the publisher's `sql` names untrusted code, and is for a table that has no sandbox.
pub async fn check_names(subscriber: &Session, table: &Definition, sql: &str, must_exist: bool) -> Result<()> {
    let Some(Named { name, owner }) = Named::find(subscriber, sql, if must_exist { "missing" } else { "code" }).await?
    else {
        return Ok(());
    };
    if Owner::find(subscriber, table.destination().as_str()).await?.is_some_and(|owner| !owner.is_trusted) {
        return Ok(());
    }
    let Some(owner) = owner else {
        let message = format!("{} needs {name}, which does not exist on the subscriber", table.shown());
        let hint = "Provide it there, or create the table yourself.";
        return Err(Error::new(&SqlState::UNDEFINED_FUNCTION, message).hint(hint).in_table(table.shown()));
    };
    Err(UntrustedCode { name, owner: owner.name }.refusal(table.shown()))
}
