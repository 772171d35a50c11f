//! Giving the subscriber's sequences the publisher's options and positions, which do not travel in the stream.

use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::catalog::{Contents, Difference, State};

/// The subscriber's sequences for the one named `$1`, which serves column `$2`, if any: the one that the column has
/// here, and the one of the same name unless that serves some other column.
const COUNTERPARTS: &str = "
    WITH used AS (
        SELECT seqrelid, format_type(atttypid, atttypmod) <> $2::json->>'type' AS is_retyped
        FROM pg_attribute, LATERAL (
            SELECT objid FROM pg_depend
            WHERE (refclassid, refobjid, refobjsubid, deptype) = ('pg_class'::regclass, attrelid, attnum, 'i')
            UNION ALL
            SELECT refobjid FROM pg_attrdef f JOIN pg_depend ON (classid, objid) = (f.tableoid, f.oid)
            WHERE (adrelid, adnum) = (attrelid, attnum)
        ) used(id) JOIN pg_sequence ON seqrelid = id
        WHERE attrelid = to_regclass($2::json->>'table') AND attname = $2::json->>'name'
        ORDER BY id = to_regclass($1) DESC LIMIT 1
    ), namesake AS (
        SELECT seqrelid, false FROM pg_sequence
        WHERE seqrelid = to_regclass($1) AND seqrelid NOT IN (SELECT seqrelid FROM used)
          AND NOT (EXISTS (TABLE used) AND EXISTS (SELECT FROM pg_depend WHERE deptype IN ('a', 'i')
                                                   AND (classid, objid) = ('pg_class'::regclass, seqrelid)))
    )
    SELECT to_json(ARRAY(
        SELECT json_build_array(seqrelid::regclass, to_jsonb(s) || jsonb_build_object('type', seqtypid::regtype),
                                is_retyped)
        FROM (TABLE used UNION ALL TABLE namesake) found JOIN pg_sequence s USING (seqrelid)))";

/// One of the publisher's, once for each published column that it serves.
#[derive(Deserialize)]
pub struct Sequence {
    name: String,
    column: Option<Column>,
    /// `None` where our role may not read it.
    state: Option<Position>,
    options: Options,
}

#[derive(Serialize, Deserialize)]
struct Column {
    /// The destination.
    table: String,
    name: String,
    #[serde(rename = "type")]
    type_name: String,
    /// The destination is not the table's own name.
    is_moved: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
struct Position {
    last_value: i64,
    is_called: bool,
}

/// A row of `pg_sequence`.
#[derive(Clone, PartialEq, Eq, Deserialize)]
struct Options {
    #[serde(rename = "type")]
    type_name: String,
    seqincrement: i64,
    seqmin: i64,
    seqmax: i64,
    seqstart: i64,
    seqcache: i64,
    seqcycle: bool,
}

/// Where one of the subscriber's is left.
#[derive(Serialize)]
pub struct Setting {
    pub sequence: String,
    pub last_value: i64,
    pub is_called: bool,
    /// The publisher's name for it.
    #[serde(skip)]
    source: String,
    #[serde(skip)]
    is_moved: bool,
    #[serde(skip)]
    has_own_range: bool,
}

/// In the subscriber's open transaction. With `is_check` it only tells what it would do.
pub async fn set(subscriber: &Session, sequences: &[Sequence], is_check: bool) -> Result<Vec<Setting>> {
    let mut settings = Vec::<Setting>::new();
    // After a rename on the publisher a name can mislead, and a column cannot.
    let (serving, free): (Vec<_>, Vec<_>) = sequences.iter().partition(|sequence| sequence.column.is_some());
    for sequence @ Sequence { name: source, column, state, .. } in serving.into_iter().chain(free) {
        let Some(ours) = *state else { continue };
        let found: Vec<(String, Options, bool)> =
            subscriber.read(COUNTERPARTS, &[source, &json!(column).to_string()]).await?;
        for (name, own, is_retyped) in found {
            let earlier = settings.iter().position(|done| done.sequence == name);
            if earlier.is_some() && column.is_none() {
                continue;
            }
            let theirs: Position = subscriber
                .read(&format!("SELECT to_json(s) FROM (SELECT last_value, is_called FROM {name}) s"), &[])
                .await?;
            let position = if sequence.is_behind(ours, (theirs, &own)) { theirs } else { ours };
            let options = sequence.options.for_subscriber(&own, position, is_retyped);
            if !is_check {
                let changed = change(subscriber, &name, (&own, theirs), (&options, position)).await;
                changed.map_err(|error| error.context(format_args!("could not set sequence {name}")))?;
            }
            earlier.map(|place| settings.remove(place));
            settings.push(Setting {
                sequence: name,
                last_value: position.last_value,
                is_called: position.is_called,
                source: source.clone(),
                is_moved: column.as_ref().is_some_and(|column| column.is_moved),
                has_own_range: options != sequence.options,
            });
        }
    }
    settings.sort_by(|one, other| one.sequence.cmp(&other.sequence));
    Ok(settings)
}

async fn change(
    subscriber: &Session,
    name: &str,
    (old, from): (&Options, Position),
    (new, to): (&Options, Position),
) -> Result<()> {
    let Options { type_name, seqincrement, seqmin, seqmax, seqstart, seqcache, seqcycle } = new;
    if old != new {
        // The position must lie within the new range at once.
        let restart = if from == to { String::new() } else { format!("RESTART {}", to.last_value) };
        let cycle = if *seqcycle { "CYCLE" } else { "NO CYCLE" };
        let sql = format!(
            "ALTER SEQUENCE {name} AS {type_name} INCREMENT {seqincrement} MINVALUE {seqmin} MAXVALUE {seqmax}
             START {seqstart} CACHE {seqcache} {cycle} {restart}"
        );
        subscriber.run(&sql).await?;
    }
    if from != to {
        let sql = "SELECT to_json(setval($1::regclass, $2::bigint, $3::boolean))";
        subscriber.read::<i64>(sql, &[name, &to.last_value.to_string(), &to.is_called.to_string()]).await?;
    }
    Ok(())
}

impl Sequence {
    /// Whether the subscriber's, which is at `theirs` under its `own` options, would give a later value next.
    fn is_behind(&self, ours: Position, (theirs, own): (Position, &Options)) -> bool {
        let step = i128::from(self.options.seqincrement);
        let next = |Position { last_value, is_called }| i128::from(last_value) + if is_called { step } else { 0 };
        // One that is still as it was created holds no position of its own. Nor does one that runs the other way.
        let is_untouched = !theirs.is_called && [own.seqstart, self.options.seqstart] == [theirs.last_value; 2];
        let is_comparable = !is_untouched && own.seqincrement.signum() == self.options.seqincrement.signum();
        is_comparable && (next(theirs) - next(ours)).signum() == step.signum()
    }

    /// For one that could not be read, and so was not set.
    pub fn unread_value(&self) -> Option<Contents> {
        let (name, whole) = (format!("of sequence {}", self.name), Some(("sequence".into(), self.name.clone())));
        self.state.is_none().then(|| Contents { kind: "value".into(), name, whole, is_copied_at_cutover: false })
    }
}

impl Options {
    /// The subscriber keeps a range of its `own` where it has gone past ours, or has widened the column as well.
    fn for_subscriber(&self, own: &Self, position: Position, is_retyped: bool) -> Self {
        if !is_retyped && (self.seqmin..=self.seqmax).contains(&position.last_value) {
            return self.clone();
        }
        let width = |options: &&Self| ["smallint", "integer", "bigint"].iter().position(|it| *it == options.type_name);
        Self {
            type_name: std::cmp::max_by_key(self, own, width).type_name.clone(),
            seqmin: self.seqmin.min(own.seqmin),
            seqmax: self.seqmax.max(own.seqmax),
            ..self.clone()
        }
    }
}

impl Setting {
    /// A table with a destination of its own has its identity's sequence named after that.
    pub fn new_name(&self) -> Option<(String, String)> {
        self.is_moved.then(|| (self.source.clone(), self.sequence.clone()))
    }

    /// Whether the difference is in this sequence's options, and so is gone once it has been set.
    pub fn mends(&self, Difference { kind, name, state }: &Difference) -> bool {
        *state == State::Different && kind == "sequence" && *name == self.source && !self.has_own_range
    }
}
