//! Creating and renaming objects on a subscriber.

use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};

pub const LEFT_BEHIND: &str = "it needs something that is not published, or is not immutable and valid";

pub async fn make(subscriber: &Session, kind: &str, name: &str, statement: &str) -> Result<()> {
    subscriber.run(statement).await.map_err(|error| could_not_make(error, kind, name))
}

/// The same for what no row depends on. It stays behind where the subscriber lacks a function or a syntax that it uses.
pub async fn make_if_known(subscriber: &Session, kind: &str, name: &str, statement: &str) -> Result<()> {
    match subscriber.try_to(statement).await.flatten() {
        Err(error) if error.is(&SqlState::UNDEFINED_FUNCTION) || error.is(&SqlState::SYNTAX_ERROR) => {
            tracing::warn!("{kind} {name} stays behind, as the subscriber may be of an earlier version: {error:#}");
            Ok(())
        }
        outcome => outcome.map_err(|error| could_not_make(error, kind, name)),
    }
}

fn could_not_make(error: Error, kind: &str, name: &str) -> Error {
    let error = error.context(format_args!("could not create {kind} {name} on the subscriber"));
    if error.is(&SqlState::OUT_OF_MEMORY) {
        error.hint("Raise max_locks_per_transaction there.")
    } else if error.is_transient() || error.sqlstate().starts_with("23") {
        error
    } else {
        error.hint("Provide what is missing there, or create it yourself.")
    }
}

/// Gives a table or a type another schema, name, or both.
pub async fn move_to(subscriber: &Session, kind: &str, from: (&str, &str), to: (&str, &str)) -> Result<()> {
    if from.0 != to.0 {
        provide_schema(subscriber, to.0).await?;
        subscriber
            .run(&format!("ALTER {kind} {} SET SCHEMA {}", Quoted::qualified(from.0, from.1), Quoted::new(to.0)))
            .await?;
    }
    if from.1 != to.1 {
        subscriber
            .run(&format!("ALTER {kind} {} RENAME TO {}", Quoted::qualified(to.0, from.1), Quoted::new(to.1)))
            .await?;
    }
    Ok(())
}

/// IF NOT EXISTS would still ask for the right to create it.
pub async fn provide_schema(subscriber: &Session, schema: &str) -> Result<()> {
    if has_schema(subscriber, schema).await? {
        return Ok(());
    }
    make(subscriber, "schema", schema, &format!("CREATE SCHEMA {}", Quoted::new(schema))).await
}

pub async fn has_schema(subscriber: &Session, schema: &str) -> Result<bool> {
    subscriber.read("SELECT to_json(EXISTS (SELECT FROM pg_namespace WHERE nspname = $1))", &[schema]).await
}
