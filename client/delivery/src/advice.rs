//! What to tell the person whom a stopped subscription needs.

use pg_cdc_protocol::documents::{Article, Subscription};
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_error::{Error, literal};

/// Completes an error's hint with the very call that gets the subscription going again.
pub fn advise(error: Error, subscription: &Subscription, articles: &[Article]) -> Error {
    let name = literal(&subscription.name);
    let article =
        articles.iter().find(|article| Some(article.definition.shown().as_str()) == error.report().table.as_deref());
    let source = article
        .map(|article| format!(", article => {}", literal(Quoted::qualified(&article.schema, &article.name).as_str())));
    let copy_again = format!("CALL cdc.reinitialize_subscription({name}{})", source.unwrap_or_default());
    let resume = format!("CALL cdc.resume_subscription({name})");
    let start_over = format!("CALL cdc.reinitialize_subscription({name})");
    let skip = error.transaction().map_or_else(String::new, |lsn| {
        format!(" CALL cdc.skip_transaction({name}, '{lsn}') leaves the transaction out instead.")
    });

    let hint = match (error.own_hint(), error.sqlstate()) {
        (hint, _) if error.needs_snapshot() => {
            let (call, tables) = if article.is_some() { (copy_again, "table") } else { (start_over, "tables") };
            format!("{}{call} has the {tables} copied again.", hint.map_or_else(String::new, |hint| format!("{hint} ")))
        }
        _ if error.has_remedy() => return error,
        (Some(hint), _) => format!("{hint} Then {resume}."),
        (None, _) if error.is_conflict() && subscription.conflicts.is_some() => format!(
            "Both ends have written, and no rule can settle a second unique index or a table without a key. \
             CALL cdc.resume_subscription({name}, on_conflict => 'overwrite') lets the publisher's rows win in this \
             transaction, and 'keep' the subscriber's. If the subscription in the other direction has stopped too, \
             make the opposite choice there."
        ),
        (None, _) if error.is_conflict() => format!(
            "The subscriber's rows were changed by hand, or it has a unique index of its own. \
             pgcdc validate --repair gives it the publisher's rows wherever they differ, and gets it going. \
             CALL cdc.resume_subscription({name}, on_conflict => 'overwrite') \
             does that for this transaction alone. Or put the row right or drop that index, and {resume}.{skip}"
        ),
        (None, "22P05") => format!(
            "A value or a definition on the publisher has a character that UTF-8 or the subscriber's encoding lacks. \
             Correct it there, and {copy_again}."
        ),
        (None, code) if code.starts_with("23") || code.starts_with("22") => format!(
            "A constraint or type on the subscriber refuses what the publisher took. \
             Drop or widen it there, or create the partition that is missing, and {resume}.{skip}"
        ),
        (None, "42P01" | "3F000" | "42704" | "42883") => format!(
            "An object is missing on the subscriber. Create it there, and {resume}. To have a table made and copied \
             again, {copy_again}."
        ),
        (None, "42703" | "42804" | "42809") => format!(
            "The subscriber's table does not match the publisher's. Alter it there, and {resume}. To have it mended \
             and copied again, {copy_again}."
        ),
        (None, "42501") => format!(
            "A right is missing on the subscriber. The agent's role must be a member of each table's owner, and that \
             owner must be allowed to write to it, past any row security. Grant that, and {resume}."
        ),
        (None, "2BP01" | "0A000") => {
            format!("An object on the subscriber is in the way. Drop or change it there, and {resume}.{skip}")
        }
        (None, _) => format!("Mend the cause, and {resume}.{skip}"),
    };
    error.remedy(hint)
}

/// For a value that the subscriber's type cannot hold, in the `column` that `string_columns` would name so.
pub fn advise_strings(error: Error, Subscription { name, string_columns, .. }: &Subscription, column: &str) -> Error {
    let (name, columns) = (literal(name), list(string_columns.iter().map(String::as_str).chain([column]).map(literal)));
    let hint = format!(
        "CALL cdc.alter_subscription({name}, string_columns => ARRAY[{columns}]) has that column's values go as strings. \
         If you correct the value on the publisher instead,"
    );
    error.hint(hint).needing_snapshot()
}
