//! Finding a file's delimiter and its header, from its first lines.

use encoding_rs::Encoding;
use tracing::info;

use super::chunks::Text;
use super::header::{Row, folded, is_title_in_doubt, rows, second_header, titles};
use super::records::{Dialect, Records};
use crate::copy::error::{Result, bad_input};
use crate::copy::store::Place;
use crate::copy::value::Spelling;
use crate::name::printable;

/// Where several split a file equally well, the last wins: it is the least likely to stand in a value.
pub const DELIMITERS: [u8; 4] = [b',', b'|', b';', b'\t'];

pub const SAMPLE_BYTES: usize = 256 << 10;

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
    /// The line of a row under the header that seems to belong to it, and the fields that say so.
    pub second_header: Option<(u64, Vec<usize>)>,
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
        let line_end = match (first_end.starts_with('\r'), first_end.trim_start_matches('\r').starts_with('\n')) {
            (true, true) => "\r\n",
            (true, false) => "\r",
            (false, _) => "\n",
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
            let needs_no_title = titles == 0 && score * 2 > rows.len() && rows.iter().take(2).all(|row| fits(&row));
            // A single column is split at commas, so that a row which has one is an error.
            ((needs_no_title, score, score == 0 && delimiter == b','), dialect, rows, titles)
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
        } else if finds_titles && !settings.keeps_empty_rows() && is_title_in_doubt(&rows, titles) {
            let hint = "Say how many lines stand above the header: --skip 0 if this is it.";
            return refuse(rows[0].line, "this could be a title, or the header of a single column", hint);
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
        let words = second_header(&table[1..], settings.null.as_deref());
        let second_header =
            table.get(1).filter(|_| settings.has_header.is_none() && !words.is_empty()).map(|row| (row.line, words));
        Ok(Self { dialect, line_end, names, start: (sample.len() - first.left, first.next_line), second_header })
    }

    /// The file's text from its first row on.
    pub fn open(&self, place: &Place, settings: &Settings) -> Result<Text> {
        let mut text = Text::open(place, settings.encoding)?;
        text.skip(self.start.0, self.start.1).map(|()| text)
    }
}
