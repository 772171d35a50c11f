//! What to tell the person whom a stopped subscription needs.

use super::distributor::Article;
use crate::Failure;
use crate::name::{Quoted, literal};

/// Completes a failure's hint with the very call that gets the subscription going again.
pub fn advise(failure: Failure, subscription: &str, articles: &[Article]) -> Failure {
    let name = literal(subscription);
    let article = articles.iter().find(|article| Some(article.definition.shown().as_str()) == failure.table());
    let source = article
        .map(|article| format!(", article => {}", literal(Quoted::qualified(&article.schema, &article.name).as_str())));
    let copy_again = format!("CALL cdc.reinitialize_subscription({name}{})", source.unwrap_or_default());
    let resume = format!("CALL cdc.resume_subscription({name})");
    let start_over = format!("CALL cdc.reinitialize_subscription({name})");
    let skip = failure.transaction().map_or_else(String::new, |lsn| {
        format!(" CALL cdc.skip_transaction({name}, '{lsn}') leaves the transaction out instead.")
    });

    let hint = match (failure.own_hint(), failure.sqlstate()) {
        (hint, _) if failure.needs_snapshot() => {
            format!(
                "{}{start_over} has the tables copied again.",
                hint.map_or_else(String::new, |hint| format!("{hint} "))
            )
        }
        (Some(hint), _)
            if ["alter_subscription(", "reinitialize_subscription(", "take_over_subscriber("]
                .iter()
                .any(|call| hint.contains(call)) =>
        {
            return failure;
        }
        (Some(hint), _) => format!("{hint} Then {resume}."),
        (None, _) if failure.is_conflict() => format!(
            "The subscriber's rows were changed by hand, or it has a unique index of its own. \
             CALL cdc.resume_subscription({name}, on_conflict => 'overwrite') \
             lets the publisher's win. Or put the row right or drop that index, and {resume}.{skip}"
        ),
        (None, code) if code.starts_with("23") || code.starts_with("22") => format!(
            "A constraint or type on the subscriber refuses what the publisher took. \
             Drop or widen it there, or create the partition that is missing, and {resume}.{skip}"
        ),
        (None, "42P01" | "3F000" | "42704" | "42883") => format!(
            "An object is missing on the subscriber. Create it there, and {resume}. To have a table made and copied again, \
             {copy_again}."
        ),
        (None, "42703" | "42804" | "42809") => format!(
            "The subscriber's table does not match the publisher's. Alter it there, and {resume}. To have it mended and \
             copied again, {copy_again}."
        ),
        (None, "42501") => format!(
            "A right is missing on the subscriber. The agent's role must be a member of each table's owner, and that owner \
             must be allowed to write to it, past any row security. Grant that, and {resume}."
        ),
        (None, "2BP01" | "0A000") => {
            format!("An object on the subscriber is in the way. Drop or change it there, and {resume}.{skip}")
        }
        (None, _) => format!("Mend the cause, and {resume}.{skip}"),
    };
    failure.with_only_hint(hint)
}
