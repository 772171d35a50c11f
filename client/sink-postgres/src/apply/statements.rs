//! The SQL for one command. Its values are numbered: the new ones first, then those that find the row.

use pg_cdc_protocol::name::list;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{Row, Value};

use crate::destination::{Column, Destination};

/// All that a command's statement depends on, beside its table.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Shape {
    Insert,
    /// For each column, whether it is set.
    Update(Vec<bool>),
    Delete,
}

/// The row that tells which row a command is about.
pub fn identifying_row(command: Command) -> Row {
    match command {
        Command::Insert(row) | Command::Delete(row) | Command::Update(Some(row), _) | Command::Update(None, row) => row,
    }
}

/// Whether a command has a value for each column, and none is missing that must be there.
pub fn fits(destination: &Destination, command: Command) -> bool {
    let width = destination.columns.len();
    let is_insert = matches!(command, Command::Insert(_));
    let row = identifying_row(command);
    let is_sent = |(value, column): (Value, &Column)| value != Value::Unchanged || !(is_insert || column.identifies);
    row.width() == width
        && row.values().zip(&destination.columns).all(is_sent)
        && !matches!(command, Command::Update(_, new) if new.width() != width)
}

/// A command's shape, and its parameters.
pub fn plan<'a>(destination: &Destination, command: Command<'a>) -> (Shape, Vec<Value<'a>>) {
    let columns = &destination.columns;
    let identity =
        identifying_row(command).values().zip(columns).filter(|(_, column)| column.identifies).map(|(value, _)| value);
    match command {
        Command::Insert(new) => (Shape::Insert, new.values().collect()),
        Command::Delete(_) => (Shape::Delete, identity.collect()),
        Command::Update(old, new) => {
            let is_set =
                |(value, column): (Value, &Column)| value != Value::Unchanged && (old.is_some() || !column.identifies);
            let set: Vec<_> = new.values().zip(columns).map(is_set).collect();
            let values =
                new.values().zip(&set).filter(|(_, is_set)| **is_set).map(|(value, _)| value).chain(identity).collect();
            (Shape::Update(set), values)
        }
    }
}

/// How a statement spells the value with this number.
pub type Spelling<'s> = &'s dyn Fn(usize) -> String;

impl Shape {
    /// A statement whose row count is the number of rows that it hit.
    pub fn sql(&self, destination: &Destination, spell: Spelling) -> String {
        let Destination { name: table, rows, columns, .. } = destination;
        match self {
            Self::Insert if columns.is_empty() => format!("INSERT INTO {table} DEFAULT VALUES"),
            Self::Insert => {
                let (names, values): (Vec<_>, Vec<_>) =
                    parameters(columns, 0, spell).map(|(column, value)| (&column.name, value)).unzip();
                format!("INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE VALUES ({})", list(names), list(values))
            }
            Self::Delete => format!("DELETE FROM {rows} WHERE {}", finding(destination, 0, spell)),
            Self::Update(set) => {
                let set: Vec<_> = parameters(
                    columns.iter().zip(set).filter(|(_, is_set)| **is_set).map(|(column, _)| column),
                    0,
                    spell,
                )
                .collect();
                let condition = finding(destination, set.len(), spell);
                if set.iter().any(|(column, _)| column.is_identity_always) {
                    update_with_identity(destination, &set, &condition)
                } else {
                    update(destination, set.iter(), &condition, "")
                }
            }
        }
    }
}

/// Each column with its parameter, numbered after `before` others.
fn parameters<'c>(
    columns: impl IntoIterator<Item = &'c Column>,
    before: usize,
    spell: Spelling,
) -> impl Iterator<Item = (&'c Column, String)> {
    columns.into_iter().zip(before + 1..).map(move |(column, number)| (column, spell(number) + &column.cast()))
}

/// The column and its `=`, for a value to follow.
pub fn compares(column: &Column) -> String {
    // Enums, arrays, ranges and composites share operators that are all in pg_catalog.
    let schema = column.equality.as_ref().map_or("pg_catalog", |schema| schema.as_str());
    format!("{}{} OPERATOR({schema}.=)", column.name, column.cast())
}

fn equals(column: &Column, value: &str) -> String {
    format!("{} {value}", compares(column))
}

/// The condition for the row that a command is about.
///
/// Without a key it is any one row that prints the same. `=` alone will not do: json has none, and that of
/// numeric takes 1.0 for 1.00. Where there is one it still spares most rows the printing, and can use an index.
fn finding(destination: &Destination, before: usize, spell: Spelling) -> String {
    let identity: Vec<_> =
        parameters(destination.columns.iter().filter(|column| column.identifies), before, spell).collect();
    if destination.has_key {
        return identity.iter().map(|(column, value)| equals(column, value)).collect::<Vec<_>>().join(" AND ");
    }
    let narrowing: String = (identity.iter().filter(|(column, _)| column.equality.is_some()))
        .map(|(column, value)| {
            format!("({} OR {} IS NULL AND {value} IS NULL) AND ", equals(column, value), column.name)
        })
        .collect();
    let (names, values): (Vec<_>, Vec<_>) =
        identity.iter().map(|(column, value)| (&column.name, printable(column, value))).unzip();
    format!(
        "(tableoid, ctid) = (SELECT tableoid, ctid FROM {}
                             WHERE {narrowing}ROW({})::text COLLATE \"C\" = (SELECT ROW({})::text) LIMIT 1)",
        destination.rows,
        list(names),
        list(values)
    )
}

/// A value in ROW() must have some type, and text prints as an enum does.
fn printable(column: &Column, value: &str) -> String {
    if column.is_nameless { format!("{value}::text") } else { value.into() }
}

fn update<'s>(
    destination: &Destination,
    set: impl Iterator<Item = &'s (&'s Column, String)>,
    condition: &str,
    returning: &str,
) -> String {
    let assignments = list(set.map(|(column, value)| format!("{} = {value}", column.name)));
    if assignments.is_empty() {
        return format!("SELECT 1 FROM {} WHERE {condition}", destination.rows);
    }
    format!("UPDATE {} SET {assignments} WHERE {condition} {returning}", destination.rows)
}

/// UPDATE cannot give a value to a column that is GENERATED ALWAYS AS IDENTITY. Where that value has
/// changed, which only the subscriber's row can tell, the row is deleted and inserted again.
fn update_with_identity(destination: &Destination, set: &[(&Column, String)], condition: &str) -> String {
    let Destination { name: table, rows, columns, extra_columns, .. } = destination;
    let (identities, others): (Vec<_>, Vec<_>) = set.iter().partition(|(column, _)| column.is_identity_always);
    let is_same = identities.iter().map(|(column, value)| equals(column, value)).collect::<Vec<_>>().join(" AND ");
    let kept = update(
        destination,
        others.into_iter(),
        "(tableoid, ctid) = (SELECT leaf, place FROM found WHERE is_same)",
        "RETURNING 1",
    );

    let names = || columns.iter().map(|column| &column.name).chain(extra_columns);
    let values = names()
        .map(|name| set.iter().find(|(column, _)| column.name == *name).map_or(name.as_str(), |(_, value)| value));
    format!(
        "WITH found AS (SELECT tableoid AS leaf, ctid AS place, {is_same} AS is_same FROM {rows} WHERE {condition}),
              kept AS ({kept}),
              removed AS (DELETE FROM {rows}
                          WHERE (tableoid, ctid) = (SELECT leaf, place FROM found WHERE NOT is_same) RETURNING *),
              added AS (INSERT INTO {table} ({}) OVERRIDING SYSTEM VALUE SELECT {} FROM removed RETURNING 1)
         SELECT FROM kept UNION ALL SELECT FROM added",
        list(names()),
        list(values)
    )
}
