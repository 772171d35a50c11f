//! Rows that cannot be copied: each ends the copy, or is set aside in the file of `--rejects`.

use std::io::Write;

use pg_cdc_protocol::documents::Mode;
use pgcdc_error::Result;
use pgcdc_tabular::error::{Could, bad_input};
use pgcdc_tabular::store::{Output, Place};

use crate::batch::BadRow;
use crate::csv::record;

#[derive(Default)]
pub struct Rejects {
    file: Option<(Place, Output)>,
    pub count: u64,
    is_replacing: bool,
}

impl Rejects {
    pub fn create(place: Option<&Place>, mode: Mode) -> Result<Self> {
        let Some(place) = place else { return Ok(Self::default()) };
        let mut output = place.create(place.stamp()?)?;
        output.write_all(b"source,line,column,problem,record\n").could("write", place)?;
        Ok(Self { file: Some((place.clone(), output)), count: 0, is_replacing: mode == Mode::Replace })
    }

    pub fn is_on(&self) -> bool {
        self.file.is_some()
    }

    pub fn add(&mut self, BadRow { origin, place, column, problem, hint, record: text }: BadRow) -> Result<()> {
        let (Some((name, output)), Some(text)) = (&mut self.file, &text) else {
            let column = column.map(|column| format!(", column {column:?}")).unwrap_or_default();
            let or_else = if text.is_some() { " --rejects FILE sets such rows aside." } else { "" };
            return Err(bad_input(format!("{}{column}: {problem}", origin.locate(place)), format!("{hint}{or_else}")));
        };
        self.count += 1;
        let number = origin.number(place).to_string();
        let fields = [Some(&origin.name), Some(&number), column.as_ref(), Some(&problem), Some(text)];
        writeln!(output, "{}", record(fields.map(|text| text.map(|text| without_formulas(text))))).could("write", name)
    }

    /// Before the destination commits the rows that it was `given`, so that no row is in neither.
    pub fn commit(&mut self, given: u64) -> Result<()> {
        let Some((place, output)) = self.file.take() else { return Ok(()) };
        output.commit()?;
        if self.is_replacing && given == 0 && self.count > 0 {
            let hint = format!("The destination is as it was. {place} says what is wrong with each.");
            return Err(bad_input("every row was rejected, so nothing is replaced", hint));
        }
        Ok(())
    }
}

/// Puts an apostrophe before what a spreadsheet would run. One that splits lines at semicolons or tabs does not see
/// our quotes, so a cell may also start after those, or after a line end.
fn without_formulas(text: &str) -> String {
    let is_formula = |cell: &str| {
        let cell = cell.trim_matches(|letter: char| letter.is_whitespace() || "\";".contains(letter));
        let is_number = |digits: &str| digits.bytes().all(|byte| byte.is_ascii_digit() || b".,".contains(&byte));
        cell.starts_with(['=', '@']) || cell.strip_prefix(['+', '-']).is_some_and(|rest| !is_number(rest))
    };
    let cells = text.split_inclusive([';', '\t', '\r', '\n']);
    // One that splits at commas sees the whole text as a cell.
    let is_escaped = |number, cell| is_formula(cell) || number == 0 && is_formula(text);
    cells.enumerate().flat_map(|(number, cell)| [if is_escaped(number, cell) { "'" } else { "" }, cell]).collect()
}
