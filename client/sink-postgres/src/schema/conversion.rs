//! Giving a column another type while it has values that the publisher did not convert.

use pg_cdc_protocol::documents::{Column, Definition};
use pg_cdc_protocol::name::Quoted;
use pg_cdc_protocol::type_name::holds;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use tracing::warn;

use crate::destination::{owner_of, printed};

/// The narrowest type that holds the values of all of these.
pub fn common_type<'t>(types: &[&'t str]) -> &'t str {
    let holds_all = |wide: &&str| types.iter().all(|narrow| holds(wide, narrow));
    types.iter().copied().chain(["numeric"]).find(holds_all).unwrap_or("text")
}

/// What follows TYPE in ALTER COLUMN, for a `column` that has the type `present` on the subscriber.
///
/// It gets the publisher's type if every value reads as one of that, and back as itself. Otherwise it gets one that
/// holds both, and `None` is for a column that has such a type already.
pub async fn without_loss(
    subscriber: &Session,
    table: &Definition,
    present: &str,
    Column { name, type_name: wanted, collate, .. }: &Column,
) -> Result<Option<String>> {
    if holds(wanted, present) {
        return Ok(Some(format!("{wanted}{collate}")));
    }
    let text = printed(Quoted::new(name));
    let back = printed(format!("{}::{present}", printed(format!("{text}::{wanted}"))));
    let trial =
        format!("SELECT 1 / (count(*) = 0)::integer FROM {} WHERE {text} IS DISTINCT FROM {back}", table.destination());
    if subscriber.try_to(&owner_of(subscriber, table).await?.script(&trial)).await?.is_ok() {
        return Ok(Some(format!("{wanted}{collate} USING {text}::{wanted}")));
    }
    let common = common_type(&[present, wanted]);
    warn!(
        "column {name:?} of {} is {common} on the subscriber, since not all of its values fit {wanted}",
        table.shown()
    );
    Ok((common != present).then(|| format!("{common} USING {text}::{common}")))
}
