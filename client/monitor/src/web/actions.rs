//! What the monitor does. Each action is a form that is posted to `/api/`, and one call that a person could have typed.
//!
//! That call has a connection of its own, with none of our settings. So it commits as durably as the role's psql would,
//! and the triggers that an undo fires find the `search_path` that they expect.

use std::sync::Arc;

use axum::Router;
use axum::extract::State;
use axum::routing::post;
use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_connection::connect_to_wait;
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::Transaction;
use tokio_postgres::types::Type;

use super::page::{json_response, parse};
use super::parts::subscription_address;
use super::{Monitor, failure};

const ACTIONS: [&str; 9] =
    ["pause", "resume", "overwrite", "keep", "skip", "reinitialize", "validate", "trace", "undo"];

/// An undo must not hold its tables' locks while it waits long for another.
const LOCK_TIMEOUT: &str = "SET LOCAL lock_timeout = '10s'";

#[derive(Deserialize)]
#[serde(tag = "action", rename_all = "lowercase")]
enum Action {
    Pause { name: String },
    Resume { name: String },
    Overwrite { name: String, lsn: Lsn },
    Keep { name: String, lsn: Lsn },
    Skip { name: String, lsn: Lsn },
    Reinitialize { name: String, article: Option<String> },
    Validate { name: String },
    Trace { name: String },
    Undo { lsn: Lsn, partial: Option<String> },
}

pub fn routes() -> Router<Arc<Monitor>> {
    ACTIONS.into_iter().fold(Router::new(), |router, action| {
        let answer = async move |State(monitor): State<Arc<Monitor>>, fields: String| {
            let done = async { perform(&monitor, parse(&format!("action={action}&{fields}"))?).await };
            match done.await {
                Ok((message, next)) => json_response(&json!({"message": message, "next": next})),
                Err(error) => failure::as_json(&error),
            }
        };
        router.route(&format!("/api/{action}"), post(answer))
    })
}

/// A form that posts `fields` to an action.
pub fn form(action: &str, fields: &[(&str, &str)], controls: Markup) -> Markup {
    html! {
        form.action id=(action) method="post" action={ "/api/" (action) } {
            @for (name, value) in fields { input type="hidden" name=(name) value=(value); }
            (controls)
        }
    }
}

pub fn refuse_if_read_only(monitor: &Monitor) -> Result<()> {
    let refusal = || Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, "this monitor is read-only");
    if monitor.is_read_only { Err(refusal().hint("Start one without --read-only.")) } else { Ok(()) }
}

/// Returns what has been done, and the page that shows it.
async fn perform(monitor: &Monitor, action: Action) -> Result<(String, String)> {
    refuse_if_read_only(monitor)?;
    let mut connection = connect_to_wait(&monitor.pool.target).await?;
    let transaction = connection.transaction().await?;
    transaction.batch_execute(LOCK_TIMEOUT).await?;
    let message = carry_out(monitor, &transaction, &action).await?;
    transaction.commit().await?;
    connection.close().await;
    let next = match action {
        Action::Undo { .. } => "/history".into(),
        Action::Pause { name }
        | Action::Resume { name }
        | Action::Overwrite { name, .. }
        | Action::Keep { name, .. }
        | Action::Skip { name, .. }
        | Action::Reinitialize { name, .. }
        | Action::Validate { name }
        | Action::Trace { name } => subscription_address(&name),
    };
    Ok((message, next))
}

async fn carry_out(monitor: &Monitor, transaction: &Transaction<'_>, action: &Action) -> Result<String> {
    let call = async |sql: &str, first: &str, second: Option<String>| {
        Ok::<_, Error>(!transaction.query_typed(sql, &[(&first, Type::TEXT), (&second, Type::TEXT)]).await?.is_empty())
    };
    let decide = async |name: &str, lsn: &Lsn, choice: &str| {
        // That call takes whichever transaction it is stopped at by now, and the person has agreed to only one.
        call("CALL cdc.resume_subscription($1, on_conflict => $2)", name, Some(choice.into())).await?;
        let is_that_one = "SELECT FROM cdc.agent_history WHERE (subscription, lsn) = ($1, $2::pg_lsn)
                           AND event IN ('overwrite', 'keep') AND event_time >= now()";
        if call(is_that_one, name, Some(lsn.to_string())).await? {
            return Ok(());
        }
        let message = format!("subscription {name:?} is no longer stopped at transaction {lsn}");
        Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
            .hint("Nothing was changed. Its page shows where it is stopped now."))
    };
    let unknown = |name| Error::new(&SqlState::UNDEFINED_OBJECT, format!("subscription {name:?} does not exist"));
    Ok(match action {
        Action::Pause { name } => {
            call("CALL cdc.pause_subscription($1)", name, None).await?;
            format!("{name} is paused.")
        }
        Action::Resume { name } => {
            call("CALL cdc.resume_subscription($1)", name, None).await?;
            format!("{name} is resumed.")
        }
        Action::Overwrite { name, lsn } => {
            decide(name, lsn, "overwrite").await?;
            format!("Transaction {lsn} will be forced through.")
        }
        Action::Keep { name, lsn } => {
            decide(name, lsn, "keep").await?;
            format!("Transaction {lsn} will be applied where it meets no conflict.")
        }
        Action::Skip { name, lsn } => {
            call("CALL cdc.skip_transaction($1, $2::pg_lsn)", name, Some(lsn.to_string())).await?;
            format!("Transaction {lsn} will be skipped.")
        }
        Action::Reinitialize { name, article } => {
            call("CALL cdc.reinitialize_subscription($1, $2::regclass)", name, article.clone()).await?;
            format!("{} will be copied again.", article.as_deref().unwrap_or("All tables"))
        }
        Action::Validate { name } => {
            let exists = call("SELECT FROM cdc.subscription_status WHERE subscription = $1", name, None).await?;
            exists.then(|| monitor.validations.start(name)).ok_or_else(|| unknown(name))?;
            "The validation has started.".into()
        }
        Action::Trace { name } => {
            let sql = "SELECT cdc.post_tracer_token(publication) FROM cdc.subscription_status WHERE subscription = $1";
            call(sql, name, None).await?.then(|| "A tracer token is on its way.".into()).ok_or_else(|| unknown(name))?
        }
        Action::Undo { lsn, partial } => {
            let sql = "CALL cdc.undo_transaction($1::pg_lsn, partial => coalesce($2::boolean, false))";
            call(sql, &lsn.to_string(), partial.clone()).await?;
            format!(
                "Transaction {lsn} is undone{}.",
                if partial.is_some() { ", as far as that was possible" } else { "" }
            )
        }
    })
}
