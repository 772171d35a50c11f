//! The SQL for a set of commands of one shape. Its parameters are those of `statements`, each as an array, so its text
//! does not grow with the set. The row count is the number of rows that it hit.
//!
//! No plan may be quadratic, whatever the statistics say: a table that was analyzed while our transaction was filling
//! it counts as empty.

use pg_cdc_protocol::name::list;

use super::statements::{Shape, compares};
use crate::destination::{Column, Destination, printed};

/// How the rows of a table without a key are reached.
#[derive(Clone, Copy)]
pub enum Reach {
    Scan,
    /// Through an index on the column in this place.
    Index {
        column: usize,
        wants_null: bool,
    },
}

/// A column, and the number of the parameter that holds its values.
type Given<'c> = (&'c Column, usize);

struct Parts<'c> {
    set: Vec<Given<'c>>,
    /// UPDATE cannot set such a column, so a row whose value has changed is not hit, and ordered apply takes over.
    always_generated: Vec<Given<'c>>,
    identity: Vec<Given<'c>>,
    /// A query for the rows that were sent.
    sent: String,
}

impl<'c> Parts<'c> {
    fn new(destination: &'c Destination, shape: &Shape) -> Self {
        let is_set: &[bool] = if let Shape::Update(is_set) = shape { is_set } else { &[] };
        let columns = destination.columns.iter().zip(is_set).filter(|(_, is_set)| **is_set);
        let new: Vec<_> = columns.map(|(column, _)| column).zip(1..).collect();
        let identity: Vec<_> =
            destination.columns.iter().filter(|column| column.identifies).zip(new.len() + 1..).collect();
        let sent = sent(destination, new.len() + identity.len());
        let (always_generated, set) = new.into_iter().partition(|(column, _)| column.is_identity_always);
        Self { set, always_generated, identity, sent }
    }

    /// The statement for those rows of the table, `t`, that meet `conditions` with a row `n` of `source`.
    fn statement(&self, table: &str, deletes: bool, source: &str, mut conditions: Vec<String>) -> String {
        conditions.extend(self.always_generated.iter().map(|&given| looked_up(given)));
        let (condition, assignment) =
            (conditions.join(" AND "), |&given: &Given| format!("{} = {}", given.0.name, value(given)));
        match list(self.set.iter().map(assignment)) {
            _ if deletes => format!("DELETE FROM {table} t USING {source} WHERE {condition}"),
            // The ctid rules out reading all of an index in place of the table.
            none if none.is_empty() => format!("SELECT t.ctid FROM {table} t, {source} WHERE {condition}"),
            assignments => format!("UPDATE {table} t SET {assignments} FROM {source} WHERE {condition}"),
        }
    }
}

/// A query for the rows that were sent in so many arrays.
///
/// In a select list, unnest() hands on its values one by one. In FROM it would store them all first. The subquery
/// hides an array's length, for which the statement would be planned anew each time.
pub fn sent(destination: &Destination, arrays: usize) -> String {
    if destination.owner.is_trusted {
        return format!(
            "SELECT {}",
            list((1..=arrays).map(|at| format!("unnest((SELECT ${at}::varchar[])) AS v{at}")))
        );
    }
    // The planner would copy the parameter for each place that names it.
    let columns = list((1..=arrays).map(|at| format!("unnest(stacked[{at}:{at}]) AS v{at}")));
    format!("SELECT {columns} FROM (SELECT $1 OFFSET 0) parameter(stacked)")
}

fn value((column, number): Given) -> String {
    column.input(&format!("n.v{number}"))
}

/// ANY allows no hash or merge join. With sequential scans off, that leaves a lookup for each row that was sent.
fn looked_up(given: Given) -> String {
    let (test, value) = (compares(given.0), value(given));
    if given.0.is_array() { format!("t.{test} {value}") } else { format!("t.{test} ANY (ARRAY[{value}])") }
}

/// It inserts the rows in the order that they were sent.
pub fn insert(destination: &Destination) -> String {
    destination.insert_from(&format!("({})", sent(destination, destination.columns.len())))
}

/// A query for rows `n` that hold the columns in these places, and the condition that a row `t` has the same values.
pub fn lookup(destination: &Destination, places: &[usize]) -> (String, String) {
    let conditions: Vec<_> = places.iter().map(|&at| &destination.columns[at]).zip(1..).map(looked_up).collect();
    (sent(destination, places.len()), conditions.join(" AND "))
}

/// The condition that a row `t` has the key of a row `n`, which was sent with all columns.
pub fn same_key(destination: &Destination) -> String {
    let key = destination.columns.iter().zip(1..).filter(|(column, _)| column.identifies);
    let same = |given @ (column, number): Given| match column.is_nameless {
        true => format!("concat(t.{}) = n.v{number}", column.name),
        false => looked_up(given),
    };
    key.map(same).collect::<Vec<_>>().join(" AND ")
}

/// The same for the text of its other values.
pub fn same_values(destination: &Destination) -> String {
    let others = destination.columns.iter().zip(1..).filter(|(column, _)| !column.identifies);
    let same = |(column, number): Given| {
        let (ours, theirs) = (printed(format!("t.{}", column.name)), column.as_printed(&format!("n.v{number}")));
        format!(r#"{ours} COLLATE "C" IS NOT DISTINCT FROM {theirs}"#)
    };
    others.map(same).chain(["true".into()]).collect::<Vec<_>>().join(" AND ")
}

/// An update that sets no column only counts the rows.
pub fn by_key(destination: &Destination, shape: &Shape) -> String {
    let parts = Parts::new(destination, shape);
    let conditions = parts.identity.iter().map(|&given| looked_up(given)).collect();
    parts.statement(&destination.rows, *shape == Shape::Delete, &format!("({}) n", parts.sent), conditions)
}

/// Without a key, the nth row that was sent with some text meets the nth row of the table that prints the same.
/// It must run with hash joins alone, and then reads the table at most once. A merge join may pair all equal rows
/// first.
pub fn by_text(destination: &Destination, shape: &Shape, reach: Reach) -> String {
    let (parts, table) = (Parts::new(destination, shape), &destination.rows);
    let narrowing = match reach {
        Reach::Scan => "true".into(),
        Reach::Index { column, wants_null } => {
            let given @ (column, _) = parts.identity[column];
            let or_null = if wants_null { format!(" OR t.{} IS NULL", column.name) } else { String::new() };
            format!("t.{} ANY (ARRAY(SELECT {} FROM sent n)){or_null}", compares(column), value(given))
        }
    };
    let is_paired =
        ["t.ctid = ANY (ARRAY(SELECT place FROM found))", "(t.tableoid, t.ctid) = (found.leaf, found.place)"];
    format!(
        r#"WITH sent AS MATERIALIZED (SELECT ROW({values})::text COLLATE "C" AS image, * FROM ({sent}) n),
                found AS MATERIALIZED (
                    SELECT *, row_number() OVER (PARTITION BY image) AS nth
                    FROM (SELECT t.tableoid AS leaf, t.ctid AS place, ROW({names})::text COLLATE "C" AS image
                          FROM {table} t WHERE {narrowing} OFFSET 0) printed
                    WHERE image IN (SELECT DISTINCT image FROM sent))
           {statement}"#,
        values = list(parts.identity.iter().map(|&given| value(given))),
        sent = parts.sent,
        names = list(parts.identity.iter().map(|(column, _)| format!("t.{}", column.name))),
        statement = parts.statement(
            table,
            *shape == Shape::Delete,
            "found JOIN (SELECT *, row_number() OVER (PARTITION BY image) AS nth FROM sent) n USING (image, nth)",
            is_paired.map(String::from).into()
        )
    )
}
