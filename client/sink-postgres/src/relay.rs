//! A subscriber that has the extension too, and so may record and publish what it gets.
//!
//! Each of our transactions there starts by saying that it is an agent's, and ends by naming its author.
//! `sql/4-replication/relay.sql` takes both.

use pgcdc_connection::Session;
use pgcdc_error::{Error, Result};
use serde::Deserialize;

use crate::position::IS_REPUBLISHED;

/// What the subscriber was when we connected.
#[derive(Clone, Copy, Deserialize)]
pub struct Relay {
    pub is_republished: bool,
    /// It captures its own tables, and our role may speak for others there.
    pub is_heard: bool,
    /// Its encoding has the letters of any name and context.
    pub takes_authors: bool,
    /// It is a node, and must not send our changes on to the others.
    #[serde(skip)]
    pub is_echo: bool,
}

impl Relay {
    pub async fn read(subscriber: &Session) -> Result<Self> {
        // Only a superuser can have made the extension, so its functions are safe to call.
        let sql = format!(
            "SELECT json_build_object('is_republished', is_republished, 'is_heard', is_heard,
                                      'takes_authors', is_heard AND getdatabaseencoding() = 'UTF8')
             FROM (SELECT {IS_REPUBLISHED}) enabled(is_republished), LATERAL (
                 SELECT is_republished AND EXISTS (
                     SELECT FROM pg_extension, pg_roles
                     WHERE extname = 'pg_cdc' AND extversion <> '0.1.0'
                       AND rolname = current_user AND (rolsuper OR rolreplication))) heard(is_heard)"
        );
        subscriber.fetch(&sql, &[]).await
    }

    /// Fails if the subscriber has been enabled or disabled since.
    pub fn confirm(self, is_republished: bool) -> Result<()> {
        match is_republished == self.is_republished {
            true => Ok(()),
            false => Err(Error::restart("the subscriber has been enabled or disabled")),
        }
    }

    /// Must come before the transaction's first change. It is sent at the first poll.
    pub async fn mark(self, subscriber: &Session, first_time: Option<i64>) -> Result<()> {
        if !self.is_heard {
            return Ok(());
        }
        let sql =
            "SELECT NULL::json FROM cdc_internal.relay(cdc_internal.caller(), nullif($1, '')::bigint, $2::boolean)";
        let time = first_time.map_or_else(String::new, |time| time.to_string());
        let arguments = [time.as_str(), if self.is_echo { "true" } else { "false" }];
        match subscriber.is_pinned() {
            true => subscriber.read_often(sql, &arguments).await,
            false => subscriber.read(sql, &arguments).await,
        }
    }
}

pub async fn name_author(subscriber: &Session, author: &str) -> Result<()> {
    let (sql, arguments) =
        ("SELECT NULL::json FROM cdc_internal.relay_author(cdc_internal.caller(), $1::json)", [author]);
    tokio::try_join!(biased; subscriber.run("SET LOCAL ROLE NONE"), subscriber.read_often::<()>(sql, &arguments))
        .map(drop)
}
