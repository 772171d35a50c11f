//! Finding a file's delimiter and its header, from its first lines.

use encoding_rs::Encoding;
use tracing::info;

use super::chunks::Text;
use super::records::{Dialect, Field, Records};
use crate::copy::error::{Result, bad_input};
use crate::copy::store::Place;
use crate::copy::value::moment::{self, Order};
use crate::copy::value::number::{self, Mark};
use crate::copy::value::{Spelling, Unfit};
use crate::name::printable;

/// Where several split a file equally well, the last wins: it is the least likely to stand in a value.
pub const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];

pub const SAMPLE_BYTES: usize = 256 << 10;
const SAMPLE_ROWS: usize = 200;

/// What the user has said of CSV files.
#[derive(Clone)]
pub struct Settings {
    pub delimiter: Option<u8>,
    pub has_header: Option<bool>,
    pub null: Option<String>,
    pub encoding: &'static Encoding,
    pub skip: Option<usize>,
    pub spelling: Spelling,
    pub keeps_records: bool,
}

impl Settings {
    /// Whether a row with nothing in it is one of NULLs, rather than a gap.
    pub fn keeps_empty_rows(&self) -> bool {
        self.null.as_deref() == Some("")
    }
}

pub struct Layout {
    pub dialect: Dialect,
    pub line_end: &'static str,
    pub names: Vec<String>,
    /// Where the rows begin: the bytes of text before them, and their line.
    pub start: (usize, u64),
    /// The line of a row under the header that seems to belong to it.
    pub second_header: Option<u64>,
}

/// One that is not empty.
struct Row<'t> {
    fields: Vec<Field<'t>>,
    is_sound: bool,
    is_before_gap: bool,
    line: u64,
    /// The bytes of the sample that follow it.
    left: usize,
    next_line: u64,
}

impl Row<'_> {
    fn filled(&self) -> usize {
        self.fields.iter().filter(|field| !field.is_blank()).count()
    }

    /// Without the empty fields at its end.
    fn width(&self) -> usize {
        self.fields.iter().rposition(|field| !field.is_blank()).map_or(0, |last| last + 1)
    }

    /// A number or a date, which a header would not have. Years may follow a first column of names.
    fn value(&self, next: Option<&Self>) -> Option<&str> {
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

/// Whether the first of these rows has words, such as units, where all the others have numbers or dates.
fn is_second_header(rows: &[Row], null: Option<&str>) -> bool {
    let [first, rest @ ..] = rows else { return false };
    let is_of_values = |place: usize| {
        let cells = || rest.iter().filter_map(|row| row.fields.get(place)).filter(|field| !field.is_blank());
        cells().count() > 1 && cells().all(|field| is_value(field.text.trim()))
    };
    let cells: Vec<_> =
        first.fields.iter().enumerate().filter(|&(place, _)| is_of_values(place)).map(|(_, field)| field).collect();
    let is_word = |field: &&Field| {
        !field.is_blank() && Some(&*field.text) != null && number::plain(&field.text, Mark::Point).is_err()
    };
    cells.len() > 1
        && cells.iter().any(is_word)
        && !cells.iter().any(|field| field.text.contains(|letter: char| letter.is_ascii_digit()))
}

pub fn is_value(text: &str) -> bool {
    text.contains(|letter: char| letter.is_ascii_digit())
        && (number::plain(text, Mark::Unknown).err() != Some(Unfit::Malformed)
            || moment::parse(text, Order::Unknown).err() != Some(Unfit::Malformed))
}

fn rows(mut records: Records<'_>, is_whole: bool) -> Vec<Row<'_>> {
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

/// How many rows stand above a table of several columns: those with one cell, and narrow ones that a gap sets apart.
fn titles(rows: &[Row]) -> usize {
    let is_header =
        |row: &Row, above: &[Row]| row.value(None).is_none() && above.iter().all(|title| title.width() < row.width());
    let set_apart =
        (1..rows.len().min(10)).find(|&count| rows[count - 1].is_before_gap && is_header(&rows[count], &rows[..count]));
    // pandas leaves the first column's name empty.
    let is_title =
        |row: &&Row| row.filled() == 1 && !(row.width() == 2 && rows.iter().all(|row| row.fields.len() == 2));
    let count = set_apart.unwrap_or(0);
    let count = count + rows[count..].iter().take_while(is_title).count();
    // Otherwise it is one column, in which some value holds the delimiter.
    let fitting = rows[count..].iter().filter(|row| row.fields.len() > 1).count();
    if fitting > 1 && fitting * 2 > rows.len() - count { count } else { 0 }
}

impl Layout {
    pub fn find(place: &Place, settings: &Settings) -> Result<Self> {
        let mut text = Text::open(place, settings.encoding)?;
        text.fill(SAMPLE_BYTES)?;
        let sample = text.pending.as_str();
        let refuse = |line, problem: &str, hint| Err(bad_input(format!("{place}, line {line}: {problem}"), hint));
        if sample.bytes().take(4).any(|byte| byte == 0) {
            return refuse(
                1,
                "it has zero bytes, as UTF-16 does",
                "If it is that, give --encoding utf-16le or utf-16be.",
            );
        }

        let first_end = sample.find(['\r', '\n']).map_or("", |end| &sample[end..]);
        let line_end = match first_end.trim_start_matches('\r').starts_with('\n') {
            is_followed if first_end.starts_with('\r') => {
                if is_followed {
                    "\r\n"
                } else {
                    "\r"
                }
            }
            _ => "\n",
        };
        let last_byte = if line_end == "\r" { b'\r' } else { b'\n' };
        let mut lines = sample.split_inclusive(char::from(last_byte));
        // Excel's way to name the delimiter.
        let named = sample
            .strip_prefix("sep=")
            .and_then(|rest| rest.bytes().next())
            .filter(|_| first_end.len() + 5 == sample.len());
        let skipped = settings.skip.unwrap_or(0).max(named.iter().len());
        let rest = &sample[lines.by_ref().take(skipped).map(str::len).sum()..];

        let finds_titles = settings.skip.is_none() && settings.has_header != Some(false);
        let delimiters = settings.delimiter.or(named).map_or(DELIMITERS.into(), |delimiter| vec![delimiter]);
        let trials = delimiters.iter().map(|&delimiter| {
            let dialect = Dialect { delimiter, line_end: last_byte, is_padded: false };
            let rows = rows(Records { dialect, rest, line: skipped as u64 + 1 }, text.is_at_end);
            let titles = if finds_titles { titles(&rows) } else { 0 };
            let width = rows.get(titles).filter(|header| header.is_sound).map_or(0, Row::width);
            let fits = |row: &&Row| width > 1 && row.is_sound && row.fields.len() >= width && row.width() <= width;
            let score = rows[titles..].iter().filter(fits).count();
            // A single column is split at commas, so that a row which has one is an error.
            ((score, score == 0 && delimiter == b','), dialect, rows, titles)
        });
        let best = trials.max_by_key(|trial| trial.0).filter(|(_, _, rows, _)| !rows.is_empty());
        let Some((_, mut dialect, rows, titles)) = best else {
            return match text.is_at_end {
                true => refuse(1, "the file is empty", "A CSV file has at least its header."),
                false => refuse(
                    1,
                    "its first row is longer than the limit of 256 KiB for it",
                    "Look for a quote that is not closed.",
                ),
            };
        };
        let (first, table) = (&rows[titles], &rows[titles..]);
        let later_fields = || {
            table.iter().flat_map(|row| row.fields.iter().skip(1)).filter(|field| !field.is_quoted && !field.is_blank())
        };
        dialect.is_padded =
            table.len() > 1 && later_fields().count() > 1 && later_fields().all(|field| field.text.starts_with(' '));

        if settings.has_header == Some(false) {
            let names = (1..=first.fields.len()).map(|number| format!("column{number}")).collect();
            return Ok(Self {
                dialect,
                line_end,
                names,
                start: (sample.len() - rest.len(), skipped as u64 + 1),
                second_header: None,
            });
        } else if !first.is_sound {
            return refuse(
                first.line,
                "a quote in the header is not closed, or text follows it",
                "Mend it, or pass over it with --skip.",
            );
        } else if let Some(value) = first.value(table.get(1)).filter(|_| settings.has_header.is_none()) {
            let hint = "Give --no-header if there is none, or --header if this is it. See also --skip and --delimiter.";
            return refuse(first.line, &format!("this does not look like a header, since it holds {value:?}"), hint);
        } else if first.width() == 1
            && first.is_before_gap
            && finds_titles
            && !settings.keeps_empty_rows()
            && table.get(1).is_some_and(|next| next.value(None).is_none())
        {
            let hint = "Say how many lines stand above the header: --skip 0 if this is it.";
            return refuse(first.line, "this could be a title, or the header of a single column", hint);
        } else if titles > 0 {
            info!(
                "{}: took line {} for the header, and what is above it for a title",
                printable(&place.to_string()),
                first.line
            );
        }

        let mut names = Vec::new();
        for (number, field) in (1..).zip(&first.fields[..first.width()]) {
            let name = match field.text.trim() {
                "" => format!("column{number}"),
                name if field.is_quoted => name.into(),
                name => folded(name),
            };
            if names.contains(&name) {
                return refuse(
                    first.line,
                    &format!("the header names {name:?} twice"),
                    "Give one of them another name.",
                );
            }
            names.push(name);
        }
        let is_doubtful = settings.has_header.is_none() && is_second_header(&table[1..], settings.null.as_deref());
        let second_header = table.get(1).filter(|_| is_doubtful).map(|row| row.line);
        Ok(Self { dialect, line_end, names, start: (sample.len() - first.left, first.next_line), second_header })
    }

    /// The file's text from its first row on.
    pub fn open(&self, place: &Place, settings: &Settings) -> Result<Text> {
        let mut text = Text::open(place, settings.encoding)?;
        text.skip(self.start.0, self.start.1).map(|()| text)
    }
}
