//! Telling a header from what stands around it: titles above, units below, and data.

use super::records::{Field, Records};
use crate::copy::value::moment;
use crate::copy::value::number::{self, Mark};
use crate::copy::value::{Spelling, Unfit};

const SAMPLE_ROWS: usize = 200;

/// One that is not empty.
pub struct Row<'t> {
    pub fields: Vec<Field<'t>>,
    pub is_sound: bool,
    pub is_before_gap: bool,
    pub line: u64,
    /// The bytes of the sample that follow it.
    pub left: usize,
    pub next_line: u64,
}

impl Row<'_> {
    pub fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_blank()).count()
    }

    /// Without the empty fields at its end.
    pub fn width(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_blank()).map_or(0, |last| last + 1)
    }

    /// A number or a date, which a header would not have. Years may follow a first column of names.
    pub fn value(&self, next: Option<&Self>) -> Option<&str> {
        let quotes_only_text =
            next.is_none_or(|next| next.fields.iter().any(|field| !field.is_quoted && !field.is_blank()));
        let is_year = |place, text: &str| place > 0 && text.parse().is_ok_and(|year: u16| (1900..2100).contains(&year));
        let mut fields = self.fields.iter().enumerate().filter(|(_, field)| !(field.is_quoted && quotes_only_text));
        fields
            .find(|(place, field)| is_value(field.text.trim()) && !is_year(*place, &field.text))
            .map(|(_, field)| &*field.text)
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

pub fn is_value(text: &str) -> bool {
    text.contains(|letter: char| letter.is_ascii_digit())
        && (number::plain(text, Mark::Unknown).err() != Some(Unfit::Malformed)
            || moment::parse(text, Spelling::CANONICAL).err() != Some(Unfit::Malformed))
}

pub fn rows(mut records: Records<'_>, is_whole: bool) -> Vec<Row<'_>> {
    let mut rows: Vec<Row> = Vec::new();
    while rows.len() < SAMPLE_ROWS {
        let mut fields = Vec::new();
        let Some(record) = records.next(&mut fields).filter(|record| is_whole || record.has_line_end) else { break };
        let (left, next_line) = (records.rest.len(), records.line);
        let row =
            Row { fields, is_sound: record.flaw.is_none(), is_before_gap: false, line: record.line, left, next_line };
        match rows.last_mut() {
            _ if row.filled() > 0 || !row.is_sound => rows.push(row),
            Some(last) => last.is_before_gap = true,
            None => {}
        }
    }
    rows
}

/// How many rows stand above a table of several columns: those with one cell, and those that a gap sets apart.
pub fn titles(rows: &[Row]) -> usize {
    let is_header = |count: usize| {
        let (row, widest) = (&rows[count], rows[..count].iter().map(Row::width).max().unwrap_or(0));
        let is_above_values = !row.is_before_gap && rows.get(count + 1).is_some_and(|next| next.value(None).is_some());
        row.value(None).is_none() && (widest < row.width() || widest == row.filled() && is_above_values)
    };
    let set_apart = (1..rows.len().min(10)).find(|&count| rows[count - 1].is_before_gap && is_header(count));
    // pandas leaves the first column's name empty.
    let is_title =
        |row: &&Row| row.filled() == 1 && !(row.width() == 2 && rows.iter().all(|row| row.fields.len() == 2));
    let count = set_apart.unwrap_or(0);
    let count = count + rows[count..].iter().take_while(is_title).count();
    // Otherwise it is one column, in which some value holds the delimiter.
    let fitting = rows[count..].iter().filter(|row| row.fields.len() > 1).count();
    if fitting > 1 && fitting * 2 > rows.len() - count { count } else { 0 }
}

/// Whether the first row could be either a title, or the header of a single column.
pub fn is_title_in_doubt(rows: &[Row], titles: usize) -> bool {
    let [first, second, ..] = rows else { return false };
    match titles {
        _ if first.width() > 1 => false,
        0 => first.is_before_gap && second.value(None).is_none(),
        _ => {
            let is_bare_word = first.fields.len() == 1 && !first.fields[0].text.trim().contains(' ');
            is_bare_word
                && !rows[..titles].iter().any(|row| row.is_before_gap)
                && rows.iter().all(|row| row.value(None).is_none())
        }
    }
}

/// The fields in which the first of these rows has words, such as units, where all the others have numbers or dates.
/// There are none if it has a number there too.
pub fn second_header(rows: &[Row], null: Option<&str>) -> Vec<usize> {
    const NULLS: [&str; 8] = ["na", "n/a", "#n/a", "null", "none", "\\n", "?", "."];
    let [first, rest @ ..] = rows else { return Vec::new() };
    let is_of_values = |place: &usize| {
        let cells = || rest.iter().filter_map(|row| row.fields.get(*place)).filter(|field| !field.is_blank());
        cells().count() > 1 && cells().all(|field| is_value(field.text.trim()))
    };
    let (mut places, text): (Vec<_>, _) =
        ((0..first.fields.len()).filter(is_of_values).collect(), |place: usize| first.fields[place].text.trim());
    if first.fields.len() == 1
        || places.iter().any(|&place| text(place).contains(|letter: char| letter.is_ascii_digit()))
    {
        return Vec::new();
    }
    let is_null = |word: &str| word.is_empty() || Some(word) == null || NULLS.contains(&word.to_lowercase().as_str());
    places.retain(|&place| !is_null(text(place)) && number::plain(text(place), Mark::Point).is_err());
    places
}
