//! What users' transactions tell ingest, through rows of `cdc_internal.control`.

use pg_cdc_protocol::documents::{PublicationId, SourceId};
use pg_cdc_protocol::pgoutput::Relation;
use pg_cdc_protocol::segment::Relay;
use pg_cdc_protocol::{FormatError, Row, Value};

use super::session::Session;

pub fn is_table(relation: &Relation) -> bool {
    relation.is("cdc_internal", "control")
}

pub enum Control<'a> {
    /// A source's new route, as JSON.
    Route(SourceId, &'a [u8]),
    /// A remote publisher's word of tables that have changed, as JSON.
    Report(&'a [u8]),
    /// `cdc.set_context()` was called, with this JSON.
    Context(Session, Option<&'a [u8]>),
    /// The transaction is an agent's.
    Relay(Relay),
    /// It has brought the work of this session, with this context.
    Author(Session, Option<&'a [u8]>),
    /// It has brought so much of other nodes' changes, as JSON. This publication's queue must hear of that.
    Seen(Option<PublicationId>, &'a str),
    /// `cdc.post_tracer_token()` was called, and gave this id.
    Tracer(PublicationId, u64),
}

impl<'a> Control<'a> {
    pub fn parse(row: Row<'a>) -> Result<Self, FormatError> {
        let mut texts = row.values().skip(1).map(|value| if let Value::Text(text) = value { Some(text) } else { None });
        let mut next = || texts.next().flatten();
        match (next(), next(), next()) {
            (Some(b"route"), Some(id), Some(route)) => number(id).map(|id| Self::Route(SourceId(id), route)),
            (Some(b"report"), _, Some(report)) => Some(Self::Report(report)),
            (Some(b"tracer"), Some(id), Some(token)) => {
                number(id).zip(number(token)).map(|(id, token)| Self::Tracer(PublicationId(id), token))
            }
            (Some(b"session"), Some(session), json) => Some(Self::Context(Session::parse(session), json)),
            (Some(kind @ (b"relay" | b"echo")), Some(time), _) => {
                number(time).map(|first_time| Self::Relay(Relay { first_time, is_echo: kind == b"echo" }))
            }
            (Some(b"seen"), id, Some(json)) => {
                str::from_utf8(json).ok().map(|json| Self::Seen(id.and_then(number).map(PublicationId), json))
            }
            (Some(b"author"), Some(session), json) => Some(Self::Author(Session::parse(session), json)),
            // The WAL may still have what 0.1.0 wrote.
            (Some(b"context"), Some(user), json) => {
                Some(Self::Context(Session { user: Some(user.into()), ..Session::default() }, json))
            }
            _ => None,
        }
        .ok_or_else(|| FormatError::Malformed("a control row is of no known kind".into()))
    }
}

fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}
