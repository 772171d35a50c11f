//! Where a subscription has stopped: the transaction, the row and the error.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::Serialize;

use super::details::{Details, Status};
use super::pending::{self, Command};
use crate::web::parts::{address, fact, sentence};

const COMMANDS_SHOWN: usize = 5;

#[derive(Serialize)]
pub struct Stop {
    pub lsn: Lsn,
    commands: Vec<Command>,
    has_more: bool,
}

impl Stop {
    /// `None` unless it is stopped at a transaction.
    pub async fn read(distributor: &Distributor, details: &Details) -> Result<Option<Self>> {
        let Some(lsn) = details.stopped_at() else { return Ok(None) };
        let name = &details.status.figures.subscription;
        let mut commands = Command::read(distributor, name, lsn, 0, COMMANDS_SHOWN + 1).await?;
        let has_more = commands.len() > COMMANDS_SHOWN;
        commands.truncate(COMMANDS_SHOWN);
        Ok(Some(Self { lsn, commands, has_more }))
    }

    pub fn render(&self, status: &Status) -> Markup {
        let Status { error_table, error_key, error_message, error_sqlstate, figures, .. } = status;
        let whole = address("/pending", &[("name", &figures.subscription), ("lsn", &self.lsn.to_string())]);
        html! {
            @if let Some(message) = error_message { p { b { (sentence(message)) } } }
            dl.facts {
                (fact("Transaction", html! { a href=(whole) { (self.lsn) } }))
                @for (label, value) in [("Table", error_table), ("Row", error_key), ("SQLSTATE", error_sqlstate)] {
                    @if let Some(value) = value { (fact(label, value)) }
                }
            }
            (pending::listing(&self.commands))
            @if self.has_more { p { a href=(whole) { "All changes of this transaction" } } }
        }
    }
}
