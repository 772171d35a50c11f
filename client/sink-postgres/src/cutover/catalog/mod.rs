//! What the publisher has and the subscriber does not.
//!
//! One query lists each end's objects, with the definitions that its server prints. So the list does not depend on what
//! we meant to bring, nor on who has put it there. What the subscriber has of its own is no concern of ours.

use std::collections::HashMap;

use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::connections::Connections;

const CATALOG: &str = concat!(include_str!("objects.sql"), include_str!("parts.sql"), include_str!("entries.sql"));

const MAJOR_VERSION: &str = "SELECT to_json(current_setting('server_version_num')::integer / 10000)";

/// An object's kind and name.
type Key = (String, String);

/// An object, or a property of one.
#[derive(Deserialize)]
struct Entry {
    kind: String,
    name: String,
    /// Empty for a property that is not set.
    definition: String,
    /// The object that it belongs to.
    whole: Option<Key>,
    /// It goes without saying that it is missing where `whole` is.
    is_implied: bool,
}

/// Data that is not published, and that no catalog shows.
#[derive(Deserialize)]
pub struct Contents {
    pub kind: String,
    pub name: String,
    /// The object that holds it.
    pub whole: Option<Key>,
    /// That is so for a whole database.
    pub is_copied_at_cutover: bool,
}

#[derive(PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Difference {
    pub kind: String,
    /// As on the publisher.
    pub name: String,
    pub state: State,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Missing,
    Different,
    /// The subscriber has a place for these contents. Whether it has them is not known.
    Unchecked,
}

/// `destinations` are the names that differ by design, and `identities` is the query's first argument.
pub async fn compare(
    connections: &Connections,
    destinations: &HashMap<String, String>,
    identities: &Value,
    contents: Vec<Contents>,
) -> Result<Vec<Difference>> {
    let Connections { subscriber, publisher, .. } = connections;
    let versions: (u32, u32) =
        tokio::try_join!(publisher.fetch(MAJOR_VERSION, &[]), subscriber.fetch(MAJOR_VERSION, &[]))?;
    let is_one_version = versions.0 == versions.1;
    let (identities, flag) = (identities.to_string(), is_one_version.to_string());
    let ours = [identities.as_str(), &flag];
    let (ours, theirs): (Vec<Entry>, Vec<Entry>) = tokio::try_join!(publisher.fetch(CATALOG, &ours), async {
        subscriber.fetch(CATALOG, &["{}", &flag]).await.map_err(|error| error.context("subscriber"))
    })?;

    let theirs: HashMap<Key, String> =
        theirs.into_iter().map(|entry| (key(&entry.kind, &entry.name), entry.definition)).collect();
    let find = |kind: &str, name: &str| theirs.get(&key(kind, &renamed(name, destinations)));
    let is_missing = |whole: &Option<Key>| whole.as_ref().is_some_and(|(kind, name)| find(kind, name).is_none());

    let mut differences = Vec::new();
    for Entry { kind, name, definition, whole, is_implied } in ours {
        let state = match find(&kind, &name) {
            None if is_implied && is_missing(&whole) => continue,
            Some(found) if is_same(&kind, &renamed(&definition, destinations), found, is_one_version) => continue,
            Some(found) if !found.is_empty() => State::Different,
            _ => State::Missing,
        };
        differences.push(Difference { kind, name, state });
    }
    let placed = contents.into_iter().filter(|contents| !is_missing(&contents.whole));
    differences.extend(placed.map(|Contents { kind, name, .. }| Difference { kind, name, state: State::Unchecked }));
    differences.sort();
    Ok(differences)
}

/// Versions differ in which built-in types they qualify.
fn key(kind: &str, name: &str) -> Key {
    (kind.into(), unquoted(name).replace("pg_catalog.", ""))
}

fn is_same(kind: &str, ours: &str, theirs: &str, is_one_version: bool) -> bool {
    if kind == "column order" {
        // A column that one end lacks is another matter.
        let [ours, theirs] = [ours, theirs].map(|names| serde_json::from_str::<Vec<String>>(names).unwrap_or_default());
        return ours.iter().filter(|name| theirs.contains(name)).eq(theirs.iter().filter(|name| ours.contains(name)));
    }
    let plain = |definition: &str| {
        // An IN list of varchar has its cast on the array; once that has been read back, it has one on each element.
        let definition = definition.replace("]::text[]", "]").replace("varying::text", "varying");
        match kind {
            _ if is_one_version => definition,
            // From 16 on, a column is printed with its table's name only where it must be.
            "view" | "materialized view" | "rule" | "function" | "procedure" => unquoted(&unqualified(&definition)),
            _ => unquoted(&definition),
        }
    };
    ours == theirs || plain(ours) == plain(theirs)
}

/// Whether two expressions are the same, as servers of any two versions print them.
pub fn is_same_sql(ours: &str, theirs: &str) -> bool {
    is_same("", ours, theirs, false)
}

/// Without the quotes around a plain name, which one version needs for a keyword and another does not.
fn unquoted(sql: &str) -> String {
    let is_plain = |name: &&str| name.bytes().all(|letter| letter.is_ascii_lowercase() || letter == b'_');
    tokens(sql)
        .map(|token| token.strip_prefix('"').and_then(|it| it.strip_suffix('"')).filter(is_plain).unwrap_or(token))
        .collect()
}

fn unqualified(sql: &str) -> String {
    let mut kept = Vec::new();
    for token in tokens(sql) {
        match token {
            "." if kept.last().is_some_and(|last: &&str| !last.starts_with(char::is_numeric)) => _ = kept.pop(),
            _ => kept.push(token),
        }
    }
    kept.concat()
}

/// With each `schema.name` that is among `destinations` replaced.
fn renamed(sql: &str, destinations: &HashMap<String, String>) -> String {
    let (tokens, mut result, mut place) = (tokens(sql).collect::<Vec<_>>(), String::new(), 0);
    while place < tokens.len() {
        let qualified = tokens.get(place..place + 3).filter(|three| three[1] == "." && !result.ends_with('.'));
        match qualified.and_then(|three| destinations.get(&three.concat())) {
            Some(destination) => (result, place) = (result + destination, place + 3),
            None => (result, place) = (result + tokens[place], place + 1),
        }
    }
    result
}

/// Splits SQL into names, quoted or not, and single characters.
fn tokens(mut sql: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let (first, mut is_quoted) = (sql.chars().next()?, false);
        let name_end = sql.find(|letter: char| {
            is_quoted ^= letter == '"';
            !is_quoted && !letter.is_alphanumeric() && !"\"_$".contains(letter)
        });
        let token;
        (token, sql) = sql.split_at(name_end.unwrap_or(sql.len()).max(first.len_utf8()));
        Some(token)
    })
}
