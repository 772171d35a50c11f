//! The table of an article that carries only some operations.
//!
//! The publisher's constraints hold among its rows of today, and an archive has others too. So its table has the key
//! alone, and the other unique indexes as plain ones.

use pg_cdc_protocol::documents::{Definition, Part};

use super::translation::mentions;

/// The first list in parentheses of a part's body, with them.
pub fn columns_in(body: &str) -> Option<&str> {
    let mut is_quoted = false;
    let mut bare = body.char_indices().filter(|&(_, letter)| {
        is_quoted ^= letter == '"';
        !is_quoted
    });
    let (open, _) = bare.find(|&(_, letter)| letter == '(')?;
    let (close, letter) = bare.find(|&(_, letter)| letter == '(' || letter == ')')?;
    (letter == ')').then(|| &body[open..=close])
}

/// Whether a part keeps the table's key unique.
pub fn is_key(part: &Part, table: &Definition) -> bool {
    let columns = part.body.as_deref().filter(|body| part.is_unique && !body.contains(" WHERE ")).and_then(columns_in);
    let is_on_key =
        |listed| table.columns.iter().all(|it| mentions(listed, &it.name) == table.key.contains(&it.number));
    columns.is_some_and(is_on_key)
}

/// Takes from a definition all that the article's operations would not keep true.
pub fn loosen(table: &mut Definition) {
    // Other tables cannot refer to one that lacks rows.
    table.is_filtered |= table.operations.miss_rows();
    if !table.operations.keep_rows() {
        return;
    }
    table.foreign_keys.clear();
    for column in table.columns.iter_mut().filter(|column| !table.key.contains(&column.number)) {
        (column.is_not_null, column.identity) = (false, None);
    }
    let whole = table.clone();
    for parts in table.partitions.values_mut().map(|partition| &mut partition.parts).chain([&mut table.parts]) {
        *parts =
            parts.drain(..).filter_map(|part| if is_key(&part, &whole) { Some(part) } else { plain(part) }).collect();
    }
}

/// The part as an index that refuses no row, if it has one.
fn plain(part: Part) -> Option<Part> {
    let body = match part.body {
        _ if !part.is_unique => return (part.kind == "index").then_some(part),
        Some(body) if part.kind == "index" => body,
        body => format!("USING btree {}", columns_in(&body?)?.replace(" WITHOUT OVERLAPS", "")),
    };
    let print = format!("plain {}", part.print);
    Some(Part { name: part.name, kind: "index".into(), is_unique: false, print, body: Some(body) })
}
