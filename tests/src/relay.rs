//! One session for a remote publisher and its distributor.
//!
//! It does what the manual asks of a user: it makes calls on the distributor and all else on the publisher, and waits for
//! capture after DDL and after a call.

use std::sync::LazyLock;

use postgres::{Client, Error, NoTls, SimpleQueryMessage};
use regex::Regex;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Side {
    Publisher,
    Distributor,
    Both,
}

pub(crate) struct Relay {
    distributor: String,
    connection: Option<Client>,
    /// Waits for capture, whatever the session has set.
    waiter: Option<Client>,
    is_in_block: bool,
    /// Something has been done that the other side has to hear of.
    has_news: bool,
}

macro_rules! matches_pattern {
    ($pattern:literal, $text:expr) => {{
        static PATTERN: LazyLock<Regex> = LazyLock::new(|| Regex::new($pattern).expect("it is valid"));
        PATTERN.is_match($text)
    }};
}

impl Relay {
    pub fn new(distributor: String) -> Self {
        Self { distributor, connection: None, waiter: None, is_in_block: false, has_news: false }
    }

    /// Forgets the open transaction, and gives its connections.
    pub fn start_over(&mut self) -> impl Iterator<Item = &mut Client> {
        (self.is_in_block, self.has_news) = (false, false);
        self.connection.iter_mut().chain(&mut self.waiter)
    }

    /// Neighbours that are for the same side stay one string, and so one transaction.
    pub fn run(&mut self, publisher: &mut Client, sql: &str) -> Result<Vec<SimpleQueryMessage>, Error> {
        let mut messages = Vec::new();
        for group in statements(sql).chunk_by(|one, next| side(one) == side(next)) {
            let (side, sql) = (side(group[0]), group.concat());
            if side != Side::Distributor {
                messages.extend(publisher.simple_query(&sql)?);
            }
            if side != Side::Publisher {
                let connection =
                    self.connection.take().map_or_else(|| Client::connect(&self.distributor, NoTls), Ok)?;
                messages.extend(self.connection.insert(connection).simple_query(&sql)?);
            }
            for statement in group {
                self.is_in_block |= matches_pattern!(r"^\s*BEGIN", statement);
                self.is_in_block &= !matches_pattern!(r"^\s*(COMMIT|ROLLBACK);?$", statement);
            }
            self.has_news |= matches_pattern!(r"\b(CREATE|ALTER|DROP|CALL)\b", &sql);
            if !self.is_in_block && std::mem::take(&mut self.has_news) {
                // It fails where capture is paused or in trouble, and those tests go on to see that for themselves.
                let wait = "SET statement_timeout = '20s'; SELECT cdc_internal.await_capture(NULL, grace => '0')";
                let waiter = self.waiter.take().filter(|waiter| !waiter.is_closed());
                self.waiter = waiter.or_else(|| Client::connect(&self.distributor, NoTls).ok());
                let _ = self.waiter.as_mut().map(|waiter| waiter.batch_execute(wait));
            }
        }
        Ok(messages)
    }
}

fn side(statement: &str) -> Side {
    let calls = statement.replace("cdc.set_context", "");
    if matches_pattern!(r"\b(cdc|cdc_internal|sys)\.", &calls) {
        Side::Distributor
    } else if matches_pattern!(r"^\s*(SET|RESET|BEGIN|COMMIT|ROLLBACK|SAVEPOINT|CREATE ROLE|SELECT 1;?$)", statement)
        && !statement.contains("PREPARED")
    {
        Side::Both
    } else {
        Side::Publisher
    }
}

/// Each with its semicolon.
pub(crate) fn statements(sql: &str) -> Vec<&str> {
    static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r#"(?s)\bE'(?:\\.|[^'])*'|'[^']*'|"[^"]*"|\$\$.*?\$\$|\$json\$.*?\$json\$|--[^\n]*|;"#)
            .expect("it is valid")
    });
    let ends = TOKEN.find_iter(sql).filter(|token| token.as_str() == ";").map(|token| token.end()).chain([sql.len()]);
    let pieces = ends.scan(0, |start, end| Some(&sql[std::mem::replace(start, end)..end]));
    pieces.filter(|piece| !piece.trim().is_empty()).collect()
}
