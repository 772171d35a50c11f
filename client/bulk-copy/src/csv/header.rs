//! Telling a header from data, in a file's first rows.
//!
//! Comments aside, only a file's first line is taken for a title, since a second could be a row under it.

use pgcdc_tabular::value::{Mark, Spelling, Unfit, moment, number};

use super::records::{Field, Record, Records};

const SAMPLE_ROWS: usize = 200;

/// One that is not empty.
pub struct Row<'t> {
    pub record: Record<'t>,
    pub fields: Vec<Field<'t>>,
    pub is_before_gap: bool,
    /// What follows it.
    pub rest: Records<'t>,
}

impl Row<'_> {
    /// Without the empty fields at its end.
    pub fn width(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_blank()).map_or(0, |last| last + 1)
    }

    pub fn has_value(&self) -> bool {
        self.fields.iter().any(|field| is_value(&field.text))
    }
}

/// A name without quotes becomes one that SQL takes without them.
pub fn folded(name: &str) -> String {
    name.to_lowercase().split_whitespace().collect::<Vec<_>>().join("_")
}

/// Whether a file's last row is a spreadsheet's sums, if it starts with this.
pub fn is_total(text: &str) -> bool {
    let word = text.trim_ascii().trim_end_matches(':');
    ["total", "totals", "grand total", "sum"].iter().any(|known| known.eq_ignore_ascii_case(word))
}

/// A number, a date, a boolean, or digits with no letter, as in `$5` or `12:30`. A header would have none.
pub fn is_value(text: &str) -> bool {
    let is_word = text.contains(char::is_alphabetic)
        && number::plain(text.trim(), Mark::Unknown).err() == Some(Unfit::Malformed)
        && moment::parse(text.trim(), Spelling::CANONICAL).err() == Some(Unfit::Malformed);
    !is_word && text.contains(|letter: char| letter.is_ascii_digit())
        || ["true", "false"].iter().any(|word| word.eq_ignore_ascii_case(text.trim()))
}

pub fn rows(mut rest: Records<'_>, is_whole: bool) -> Vec<Row<'_>> {
    let mut rows: Vec<Row> = Vec::new();
    while rows.len() < SAMPLE_ROWS {
        let mut fields = Vec::new();
        let Some(record) = rest.next(&mut fields).filter(|record| is_whole || record.has_line_end) else { break };
        let row = Row { record, fields, is_before_gap: false, rest };
        match rows.last_mut() {
            _ if row.width() > 0 || row.record.flaw.is_some() => rows.push(row),
            Some(last) => last.is_before_gap = true,
            None => {}
        }
    }
    rows
}

/// How many rows come before the first that fills as many fields as any of the usual length.
pub fn narrow_rows(rows: &[Row]) -> usize {
    let mut lengths: Vec<_> = rows.iter().map(|row| row.fields.len()).collect();
    lengths.sort_unstable();
    let usual = rows.iter().filter(|row| row.fields.len() == lengths[(rows.len() - 1) / 2]).map(Row::width).max();
    rows.iter().position(|row| Some(row.width()) >= usual).unwrap_or(0)
}

/// Whether the narrow rows `above` the rest are a title. Otherwise the first may be the header, and the others data.
pub fn is_title(rows: &[Row], above: usize) -> bool {
    let are_comments = rows[..above].iter().all(|row| row.record.text.starts_with("# "));
    let (1, [title, header, below @ ..]) = (above, rows) else { return are_comments };
    // A name at the left and nothing beside it is also how a header of two columns can look.
    let is_alone = title.width() == 1 && (title.fields.len() == 1 || header.width() > 2 || title.is_before_gap);
    let has_commas = title.is_before_gap && title.rest.dialect.delimiter == b',';
    let is_no_name = is_alone && (has_commas || title.fields.len() > 1 || title.record.text.contains(' '));
    let heads_values = is_alone && title.is_before_gap && below.iter().any(Row::has_value)
        || (0..header.width()).any(|place| is_of_values(below, place));
    let signs = [title.is_before_gap, is_no_name, heads_values];
    are_comments || !title.has_value() && !header.has_value() && signs.iter().filter(|&&sign| sign).count() > 1
}

/// Whether the column at this place has several values, and no words.
fn is_of_values(rows: &[Row], place: usize) -> bool {
    let cells = || rows.iter().filter_map(|row| row.fields.get(place)).filter(|field| !field.is_blank());
    cells().count() > 1 && cells().all(|field| is_value(&field.text))
}

/// The fields in which the first of these rows has words, such as units, where all the others have numbers or dates.
/// There are none if it has a number there too.
pub fn second_header(rows: &[Row], null: Option<&str>) -> Option<(u64, Vec<usize>)> {
    const NULLS: [&str; 8] = ["na", "n/a", "#n/a", "null", "none", "\\n", "?", "."];
    let (first, rest) = rows.split_first().filter(|(first, _)| first.fields.len() > 1)?;
    let text = |place: usize| first.fields[place].text.trim();
    let mut places: Vec<_> = (0..first.fields.len()).filter(|&place| is_of_values(rest, place)).collect();
    let is_data = places.iter().any(|&place| is_value(text(place)) || text(place).contains(char::is_numeric));
    let is_null = |word: &str| word.is_empty() || Some(word) == null || NULLS.contains(&word.to_lowercase().as_str());
    places.retain(|&place| !is_null(text(place)) && number::plain(text(place), Mark::Point).is_err());
    (!is_data && !places.is_empty()).then_some((first.record.line, places))
}
