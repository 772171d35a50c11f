//! The arguments of `pgcdc copy`.

use std::fmt;
use std::str::FromStr;

use clap::{Args, ValueEnum};
use encoding_rs::{Encoding, UTF_8};
use pg_cdc_protocol::documents::{Fast, Mode};
use pgcdc_tabular::value::moment::DateFormat;
use pgcdc_tabular::value::{Mark, Order, Spelling};

use crate::csv;

const STEPS: &str = "Steps";
const CSV: &str = "CSV";

/// What to copy, where to, and how.
#[derive(Args)]
pub struct Options {
    /// A database (URL or keywords), or a file, folder, glob or Delta table, local or at an s3://, az:// or abfss:// URL
    #[arg(long, value_name = "SRC")]
    pub(super) from: String,

    /// The table or view to read
    #[arg(long, value_name = "T", conflicts_with_all = ["query", "from_format"])]
    pub(super) table: Option<String>,

    /// The query to read
    #[arg(long, value_name = "Q", conflicts_with = "from_format")]
    pub(super) query: Option<String>,

    /// A database, a file or a Delta table
    #[arg(long, value_name = "DST")]
    pub(super) to: String,

    /// The table to write [default: the source's name]
    #[arg(long, value_name = "T", conflicts_with = "to_format")]
    pub(super) into: Option<String>,

    /// The source's format, where its name does not tell
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub(super) from_format: Option<Format>,

    /// The destination's format, where its name does not tell
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub(super) to_format: Option<Format>,

    /// What becomes of a destination that exists
    #[arg(long, default_value = "create")]
    pub(super) mode: Mode,

    /// When to use the fast engine
    #[arg(long, default_value = "auto")]
    pub(super) fast: Fast,

    /// How many parts the fast engine works on at a time [default: the number of cores, from 2 to 4]
    #[arg(short, long, value_name = "N", value_parser = clap::value_parser!(u8).range(1..=64))]
    pub(super) jobs: Option<u8>,

    /// Show which steps are fast and which engine would run, and write nothing
    #[arg(long)]
    pub(super) explain: bool,

    /// Report in JSON
    #[arg(long)]
    pub json: bool,

    /// Set bad rows aside in this CSV file, rather than fail
    #[arg(long, value_name = "FILE")]
    pub(super) rejects: Option<String>,

    /// Ask this machine's metadata service for an object store's credentials, if the environment has none
    #[arg(long)]
    pub(super) cloud_identity: bool,

    /// Copy only these columns, in this order
    #[arg(long, value_name = "A,B", value_delimiter = ',', help_heading = STEPS)]
    pub(super) columns: Vec<String>,

    /// Give columns other names
    #[arg(long, value_name = "OLD=NEW,…", help_heading = STEPS)]
    pub(super) rename: Vec<Pairs>,

    /// Give columns other types; a value that would change is an error
    #[arg(long, value_name = "A=TYPE,…", help_heading = STEPS)]
    pub(super) cast: Vec<Pairs>,

    /// Copy only the rows for which this SQL condition on the source's columns is true
    #[arg(long = "where", value_name = "CONDITION", allow_hyphen_values = true, help_heading = STEPS)]
    pub(super) filter: Option<String>,

    /// What separates fields: a character, or "tab" [default: found in the file; a comma in a new one]
    #[arg(long, value_name = "CHAR", value_parser = delimiter, help_heading = CSV)]
    pub(super) delimiter: Option<u8>,

    /// There is no header; columns go by position, or are called column1, column2, …
    #[arg(long, help_heading = CSV)]
    pub(super) no_header: bool,

    /// The first row is the header, even if it holds numbers or dates
    #[arg(long, conflicts_with = "no_header", help_heading = CSV)]
    header: bool,

    /// How NULL is spelt [default: an empty field without quotes]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = null, help_heading = CSV)]
    pub(super) null: Option<String>,

    /// The encoding of a source that has no byte-order mark [default: utf-8]
    #[arg(long, value_name = "NAME", value_parser = encoding, help_heading = CSV)]
    pub(super) encoding: Option<&'static Encoding>,

    /// Pass over this many lines above the header [default: a title of one line]
    #[arg(long, value_name = "N", help_heading = CSV)]
    pub(super) skip: Option<usize>,

    /// The order in the source's dates: DMY, MDY, YMD, or a pattern such as %d/%m/%Y
    #[arg(long, value_name = "FORMAT", help_heading = CSV)]
    pub(super) date_format: Option<DateFormat>,

    /// In the source, a year of two digits is one of the hundred from this year on, such as 1950
    #[arg(long, value_name = "YEAR", value_parser = clap::value_parser!(i64).range(1000..=9900), help_heading = CSV)]
    pub(super) century: Option<i64>,

    /// In the source, 1.234,5 has one decimal
    #[arg(long, help_heading = CSV)]
    pub(super) decimal_comma: bool,

    /// In the source, 1,234.5 has one decimal
    #[arg(long, conflicts_with = "decimal_comma", help_heading = CSV)]
    decimal_point: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Csv,
    Parquet,
    Delta,
}

impl Format {
    /// By the end of a name.
    pub fn of(name: &str) -> Option<Self> {
        let name = name.to_lowercase();
        let ends_with = |endings: &[&str]| endings.iter().any(|ending| name.trim_end_matches('/').ends_with(ending));
        let endings: [(_, &[_]); 3] = [
            (Self::Csv, &[".csv", ".tsv", ".txt", ".csv.gz", ".tsv.gz", ".txt.gz"]),
            (Self::Parquet, &[".parquet", ".parq", ".pq"]),
            (Self::Delta, &[".delta"]),
        ];
        endings.into_iter().find(|(_, endings)| ends_with(endings)).map(|(format, _)| format)
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["CSV", "Parquet", "Delta"][*self as usize])
    }
}

/// `a=b,c=numeric(9,2)`.
#[derive(Clone)]
pub struct Pairs(pub Vec<(String, String)>);

impl FromStr for Pairs {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        // A comma starts another pair only if an equals sign follows before the next one.
        let mut pairs: Vec<(String, String)> = Vec::new();
        let mut before = String::new();
        for piece in text.split(',') {
            match (piece.split_once('='), pairs.last_mut()) {
                (Some((name, value)), _) => pairs.push((std::mem::take(&mut before) + name, value.into())),
                (None, Some((_, value))) => value.extend([",", piece]),
                (None, None) => before.extend([piece, ","]),
            }
        }
        let pairs: Vec<_> =
            pairs.iter().map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())).collect();
        let is_whole = !pairs.is_empty() && pairs.iter().all(|(name, value)| !name.is_empty() && !value.is_empty());
        is_whole.then_some(Self(pairs)).ok_or("give a column's name, an equals sign, and its new name or type")
    }
}

fn delimiter(text: &str) -> Result<u8, &'static str> {
    match text.as_bytes() {
        b"tab" | b"TAB" | b"\\t" => Ok(b'\t'),
        &[byte] if !b"\"\r\n".contains(&byte) => Ok(byte),
        _ => Err("give one ASCII character other than a quote or a line end, or \"tab\""),
    }
}

fn null(text: &str) -> Result<String, &'static str> {
    let is_plain = !text.contains(['"', '\r', '\n', ',', ';', '|', '\t']);
    is_plain
        .then(|| text.into())
        .ok_or("it stands without quotes, so it cannot hold a quote, a delimiter or a line end")
}

fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    // PostgreSQL's and Python's names for the usual ones.
    let label = name.to_lowercase().replace("win12", "windows-12").replace("latin-", "latin").replace("-sig", "");
    Encoding::for_label_no_replacement(label.as_bytes())
        .ok_or("give one such as utf-8, windows-1252, latin2, utf-16le or shift_jis")
}

impl Options {
    pub(super) fn spelling(&self) -> Spelling {
        let mark = match (self.decimal_comma, self.decimal_point) {
            (true, _) => Mark::Comma,
            (_, true) => Mark::Point,
            _ => Mark::LikelyPoint,
        };
        let DateFormat { order, century } =
            self.date_format.unwrap_or(DateFormat { order: Order::Unknown, century: None });
        Spelling { mark, order, century: self.century.or(century), ..Spelling::CANONICAL }
    }

    pub(super) fn csv(&self) -> csv::Settings {
        csv::Settings {
            delimiter: self.delimiter,
            has_header: (self.header || self.no_header).then_some(self.header),
            null: self.null.clone(),
            encoding: self.encoding.unwrap_or(UTF_8),
            skip: self.skip,
            spelling: self.spelling(),
            keeps_records: self.rejects.is_some(),
        }
    }
}
