//! Finding code that a table would run with the agent's rights.

use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;
use serde_json::json;

/// A function, operator, type or partition of a role that lacks the agent's rights.
#[derive(Deserialize)]
pub struct UntrustedCode {
    /// The object, in words.
    pub name: String,
    /// The role.
    pub owner: String,
}

impl UntrustedCode {
    /// What writing these columns of a table could run; or, for `None`, planning a query on it.
    pub async fn of_table(session: &Session, table: u32, written: Option<&[&str]>) -> Result<Option<Self>> {
        session.read_often(include_str!("code.sql"), &[&table.to_string(), &json!(written).to_string()]).await
    }

    /// The error for a subscriber's table that has no sandbox.
    pub fn refusal(&self, table: String) -> Error {
        let Self { name, owner } = self;
        let message =
            format!("on the subscriber, {table} would run code of {owner} with the agent's rights: it uses {name}");
        let hint = format!(
            "Check what that object does, and make the agent's role its owner. \
             Or give the table to {owner}, creating it first if it is missing."
        );
        Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(hint).in_table(table)
    }
}
