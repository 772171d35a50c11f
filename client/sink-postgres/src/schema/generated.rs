//! Whether a subscriber gives a generated column the publisher's values.
//!
//! Those values are not in the WAL, so the subscriber computes its own, and no error would tell of a difference.
//! It must therefore have the publisher's expression and functions, and a locale that is the same in all that the
//! expression relies on.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{Column, Definition, NeedKind};
use pgcdc_error::{Error, Result, SqlState, literal};
use serde::Deserialize;
use serde_json::json;

use crate::connections::Connections;

/// The body of each function in the JSON array `$1` that the database has, unless it is an extension's.
const BODIES: &str = "
    SELECT coalesce(json_object_agg(name, coalesce(pg_get_function_sqlbody(p.oid), prosrc)), '{}')
    FROM json_array_elements_text($1::json) name
    JOIN pg_proc p ON p.oid >= 16384::oid AND p.oid::regprocedure::text = name
    WHERE NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (p.tableoid, p.oid, 'e'))";

/// The languages in which a capital I has no dot and a small one may lack it.
const TURKIC: [&str; 5] = ["az_", "crh_", "ku_", "tr_", "tt_"];

/// The subscriber's column for one that the publisher generates.
#[derive(Deserialize)]
struct Generated {
    name: String,
    expression: Option<String>,
    /// Those that it calls and that are not built in.
    functions: Vec<String>,
    /// The collation of each column that it reads, where that has one.
    inputs: HashMap<String, String>,
    calls: Vec<Call>,
}

/// A function or operator that is given text.
#[derive(Deserialize)]
struct Call {
    collation: String,
    /// `None` for the default collation.
    locale: Option<String>,
    reliance: Reliance,
}

/// What a call's result depends on, beside its arguments.
#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Reliance {
    Nothing,
    /// Where one character ends and the next begins.
    Characters,
    Bytes,
    /// Which characters are letters, and their cases.
    Letters,
    /// The same for text search, which goes by the database's LC_CTYPE under any collation.
    Words,
    Order,
    Unknown,
}

/// For a table that is about to be filled, and that someone else may have made.
pub async fn check_expressions(connections: &Connections, table: &Definition) -> Result<()> {
    check_changes(connections, &Definition::default(), table).await
}

/// For a table that has been altered. Only new expressions are compared: an old one's function may have been renamed.
pub async fn check_changes(connections: &Connections, old: &Definition, table: &Definition) -> Result<()> {
    let mut columns = read(connections, table).await?;
    compare_locales(connections, table, &columns).await?;
    columns.retain(|(column, _)| old.column(column.number).is_none_or(|was| column.new_expression(was).is_some()));
    for (column, found) in &columns {
        let [wanted, own] = [&column.generated, &found.expression].map(|it| it.as_deref().unwrap_or_default());
        if outline(wanted) != outline(own) {
            let cause = format!("it is generated as {own}, not as {wanted}");
            return Err(differs(table, column, &cause).hint("Give it the publisher's expression there, or drop it."));
        }
    }
    compare_functions(connections, table, &columns).await
}

/// For any table that is to get rows. A function may have been replaced on either end since.
pub async fn check_values(connections: &Connections, table: &Definition) -> Result<()> {
    let columns = read(connections, table).await?;
    compare_locales(connections, table, &columns).await?;
    compare_functions(connections, table, &columns).await
}

async fn compare_functions(
    connections: &Connections,
    table: &Definition,
    columns: &[(&Column, Generated)],
) -> Result<()> {
    for (column, found) in columns {
        if let Some(function) = other_function(connections, table, &found.functions).await? {
            let cause = format!("function {function} is not the publisher's");
            return Err(differs(table, column, &cause).hint("Give that function the publisher's body there."));
        }
    }
    Ok(())
}

/// One of these functions that is not as the table's definition has it, and has another body on the publisher.
async fn other_function(connections: &Connections, table: &Definition, functions: &[String]) -> Result<Option<String>> {
    let (subscriber, names) = (&connections.subscriber, json!(functions).to_string());
    let mut own: HashMap<String, String> =
        if functions.is_empty() { HashMap::new() } else { subscriber.read(BODIES, &[&names]).await? };
    for need in table.needs(NeedKind::Function).filter(|need| functions.contains(&need.name)) {
        let sql = "SELECT to_json(pg_get_functiondef($1::regprocedure) = $2)";
        if subscriber.read(sql, &[&need.name, &need.statement]).await? {
            own.remove(&need.name);
        }
    }
    if own.is_empty() {
        return Ok(None);
    }
    let wanted: HashMap<String, String> = connections.publisher.fetch(BODIES, &[&names]).await?;
    let plain = |body: &str| outline(body).split_whitespace().collect::<String>();
    let is_other = |name: &&String| own.get(*name).zip(wanted.get(*name)).is_some_and(|(a, b)| plain(a) != plain(b));
    Ok(functions.iter().find(is_other).cloned())
}

/// The subscriber may do without such a column, but a plain one of that name would stay empty.
async fn read<'d>(connections: &Connections, table: &'d Definition) -> Result<Vec<(&'d Column, Generated)>> {
    let published = || table.columns.iter().filter(|column| column.generated.is_some());
    let names: Vec<_> = published().map(|column| &column.name).collect();
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let (destination, names) = (table.destination(), json!(names).to_string());
    let found: Vec<Generated> =
        connections.subscriber.read(include_str!("generated.sql"), &[destination.as_str(), &names]).await?;
    if let Some(Generated { name, .. }) = found.iter().find(|found| found.expression.is_none()) {
        let message = format!("on the subscriber, column {name:?} of {} is not generated", table.shown());
        let hint = "Its values are not in the WAL. Make it a generated column, or drop it.";
        return Err(Error::new(&SqlState::DATATYPE_MISMATCH, message).hint(hint).in_table(table.shown()));
    }
    Ok(found.into_iter().filter_map(|found| Some((published().find(|it| it.name == found.name)?, found))).collect())
}

async fn compare_locales(
    connections: &Connections,
    table: &Definition,
    columns: &[(&Column, Generated)],
) -> Result<()> {
    if columns.iter().all(|(_, found)| found.calls.is_empty()) {
        return Ok(());
    }
    let [(encoding, locale), (own_encoding, own_locale)] =
        connections.publisher.locales(&connections.subscriber).await?;

    for (column, found) in columns {
        let inputs = || table.columns.iter().filter(|input| found.inputs.contains_key(&input.name));
        for Call { collation, locale: named, reliance } in &found.calls {
            let is_named_by = |clause: &str| collations_in(clause).any(|name| name == *collation);
            let is_publishers = inputs().any(|input| is_named_by(&input.collate))
                || column.generated.as_deref().is_some_and(is_named_by);
            let lost = inputs().find(|input| collations_in(&input.collate).any(|it| it != found.inputs[&input.name]));
            let used = named.as_ref().filter(|_| *reliance != Reliance::Words).unwrap_or(&own_locale);
            let takes_collation = matches!(reliance, Reliance::Letters | Reliance::Order | Reliance::Unknown);

            let cause = if !reliance.is_same_in(&encoding, &own_encoding) {
                format!("it depends on the encoding, which is {own_encoding} there and {encoding} on the publisher")
            } else if let Some(input) = lost.filter(|_| takes_collation && !is_publishers) {
                format!("its input {:?} lacks{}", input.name, input.collate)
            } else if takes_collation && is_publishers || reliance.is_same_under(&locale, used) {
                continue;
            } else {
                format!("it depends on the locale, which is \"{used}\" there and \"{locale}\" on the publisher")
            };
            let collate = "give the column's expression there a COLLATE clause with the publisher's locale; or ";
            return Err(differs(table, column, &cause).remedy(format!(
                "Give the subscriber a database with the publisher's locale and encoding; or {}leave the column out \
                 with cdc.alter_article(). After any of these, CALL cdc.reinitialize_subscription({}).",
                if takes_collation { collate } else { "" },
                literal(&connections.subscription.name)
            )));
        }
    }
    Ok(())
}

fn differs(table: &Definition, column: &Column, cause: &str) -> Error {
    let (name, shown) = (&column.name, table.shown());
    let message = format!("generated column {name:?} of {shown} would have other values on the subscriber: {cause}");
    Error::new(&SqlState::INVALID_COLUMN_DEFINITION, message).in_table(shown)
}

impl Reliance {
    fn is_same_in(self, encoding: &str, other: &str) -> bool {
        // SQL_ASCII keeps the bytes of UTF8, and takes each for a character.
        let is_raw = |encoding| encoding == "SQL_ASCII";
        match self {
            _ if encoding == other => true,
            Self::Nothing => true,
            Self::Characters | Self::Letters | Self::Words => !is_raw(encoding) && !is_raw(other),
            Self::Bytes => [encoding, other].iter().all(|&it| it == "UTF8" || is_raw(it)),
            Self::Order | Self::Unknown => false,
        }
    }

    fn is_same_under(self, locale: &str, other: &str) -> bool {
        let (ours, theirs) = (Locale::new(locale), Locale::new(other));
        match self {
            Self::Nothing | Self::Characters | Self::Bytes => true,
            Self::Words => ours.ctype == theirs.ctype,
            Self::Letters => ours.provided.unwrap_or(ours.ctype) == theirs.provided.unwrap_or(theirs.ctype),
            Self::Order => ours.provided.unwrap_or(ours.collate) == theirs.provided.unwrap_or(theirs.collate),
            Self::Unknown => Self::Letters.is_same_under(locale, other) && Self::Order.is_same_under(locale, other),
        }
    }
}

/// The parts of a locale, with one name for those that are known to be alike.
struct Locale<'a> {
    collate: &'a str,
    ctype: &'a str,
    /// A provider other than libc, with its locale and rules.
    provided: Option<&'a str>,
}

impl<'a> Locale<'a> {
    fn new(spelling: &'a str) -> Self {
        let mut parts = spelling.splitn(3, ' ');
        let collate = match parts.next().unwrap_or_default() {
            "posix" | "c.utf8" => "c",
            other => other,
        };
        let ctype = match parts.next().unwrap_or_default() {
            "posix" => "c",
            name if name.ends_with(".utf8") && !TURKIC.iter().any(|language| name.starts_with(language)) => "unicode",
            other => other,
        };
        Self { collate, ctype, provided: parts.next() }
    }
}

/// The names, without schema or quotes, in the COLLATE clauses of what a server has printed.
fn collations_in(sql: &str) -> impl Iterator<Item = String> {
    sql.split(" COLLATE ").skip(1).map(|rest| split_name(rest).0)
}

/// The last part of the name that `sql` starts with, and what follows it.
fn split_name(sql: &str) -> (String, &str) {
    let (mut name, mut is_quoted) = (String::new(), false);
    for (place, letter) in sql.char_indices() {
        match letter {
            '"' if !is_quoted && sql[..place].ends_with('"') => (name, is_quoted) = (name + "\"", true),
            '"' => is_quoted = !is_quoted,
            '.' if !is_quoted => name.clear(),
            _ if is_quoted || letter.is_alphanumeric() || letter == '_' => name.push(letter),
            _ => return (name, &sql[place..]),
        }
    }
    (name, "")
}

/// An expression without what two servers may print differently for the same values: parentheses and quotes, the casts
/// that varchar needs and text does not, and collations, which are compared by their locales.
pub fn outline(expression: &str) -> String {
    let mut pieces = expression.split(" COLLATE ");
    let plain: String = pieces.next().into_iter().chain(pieces.map(|rest| split_name(rest).1)).collect();
    plain.replace("::text[]", "").replace("::text", "").replace("::character varying", "").replace(['(', ')', '"'], "")
}
