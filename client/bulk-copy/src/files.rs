//! Finding a source's files, and combining their columns by name.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use arrow::array::{ArrayRef, StringArray};
use percent_encoding::percent_decode_str;
use pgcdc_error::{Result, printable};
use pgcdc_pgcopy::Step;
use pgcdc_tabular::column::{Column, find, names};
use pgcdc_tabular::error::{bad_input, refusal};
use pgcdc_tabular::store::Place;
use pgcdc_tabular::value::Type;
use tracing::warn;

use crate::options::Format;
use crate::source::Need;

#[derive(Clone)]
pub struct File {
    pub place: Place,
    pub size: u64,
    /// Columns that have one value for the whole file, which its folder gives: `year=2024/`.
    pub constants: Vec<(String, Option<String>)>,
}

/// The format of a file, a folder or a glob, and its files. A Delta table's are for its log to say.
pub fn list(place: &Place, format: Option<Format>) -> Result<(Format, Vec<File>)> {
    let unknown = || {
        refusal(format!("the name of {place} does not tell its format"), "Give --from-format csv, parquet or delta.")
    };
    if let Some(stamp) = place.stamp()? {
        let format = format.or(Format::of(&place.to_string())).ok_or_else(unknown)?;
        return Ok((format, vec![File { place: place.clone(), size: stamp.size, constants: Vec::new() }]));
    }
    if format == Some(Format::Delta) || place.child("_delta_log")?.has_files()? {
        if format.is_some_and(|format| format != Format::Delta) {
            return Err(refusal(
                format!("{place} is a Delta table, whose files also hold deleted rows"),
                "Leave out --from-format.",
            ));
        }
        return Ok((Format::Delta, Vec::new()));
    }

    let (folder, pattern) = place.as_glob()?;
    let mut found = folder.list(&pattern)?;
    let mut is_of_table = found.iter().any(|(name, _)| name.contains("_delta_log/"));
    let folders: BTreeSet<_> =
        found.iter().flat_map(|(name, _)| name.match_indices('/').map(|(slash, _)| &name[..slash])).collect();
    for root in folders.iter().filter(|path| !path.rsplit('/').next().is_some_and(|name| name.contains('='))) {
        is_of_table = is_of_table || folder.child(root)?.child("_delta_log")?.has_files()?;
    }
    is_of_table = is_of_table || folder.above_partitions().child("_delta_log")?.has_files()?;
    if is_of_table {
        return Err(refusal(
            format!("{place} takes in files of a Delta table, which also hold deleted rows"),
            "Name the table's own folder.",
        ));
    }
    found.retain(|(name, _)| !is_no_data(name));
    let mut formats: Vec<_> = found.iter().filter_map(|(name, _)| Format::of(name)).collect();
    formats.dedup();
    let format = match (format, &formats[..]) {
        _ if found.is_empty() => {
            let hint = "Check the name. A database is given as a URL or as keywords: \"dbname=shop\".";
            return Err(refusal(format!("{place} does not exist, or has no files"), hint));
        }
        (Some(format), _) | (None, &[format]) => format,
        (None, []) => return Err(unknown()),
        (None, _) => {
            return Err(refusal(
                format!("{place} holds files of several formats"),
                "Choose one with --from-format, or a glob.",
            ));
        }
    };

    for (packed, ending) in found.iter().filter_map(|(name, _)| name.rsplit_once('.')) {
        let is_packed = ["bz2", "lz4", "xz", "zip", "zst"].contains(&ending) && Format::of(packed) == Some(format);
        if is_packed && found.iter().all(|(name, _)| name != packed) {
            let message = format!("{packed}.{ending} in {place} is compressed in a way that is not read");
            return Err(refusal(message, "Unpack it, or leave it out with a glob."));
        }
    }

    let mut files = Vec::new();
    for (name, size) in found {
        if formats.contains(&format) && Format::of(&name) != Some(format) {
            if size > 0 {
                warn!("left out {}, since its name is not that of a {format} file", printable(&name));
            }
            continue;
        }
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let folders =
            name.rsplit_once('/').map_or("", |(folders, _)| folders).split('/').filter_map(|part| part.split_once('='));
        let constants =
            folders.map(|(key, value)| (decoded(key), (value != "__HIVE_DEFAULT_PARTITION__").then(|| decoded(value))));
        files.push(File { place: folder.child(&name)?, size, constants: constants.collect() });
    }
    Ok((format, files))
}

/// Such as Spark's `_SUCCESS` and `.crc` files, the lock files of spreadsheets, and a README.
fn is_no_data(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    ["readme", "readme.txt", "readme.md"].contains(&name.as_str())
        || path.split('/').any(|part| part.starts_with(['.', '_']) && !part.contains('=') || part.starts_with("~$"))
}

/// Any text passes for CSV, so a file must show by its columns, whose places are given, that it is of the table.
pub fn refuse_strangers(files: &[(&File, &[usize])], is_by_position: bool) -> Result<()> {
    let [(first, first_places), others @ ..] = files else { return Ok(()) };
    let (mut known, mut strangers): (BTreeSet<_>, Vec<_>) = (first_places.iter().collect(), others.iter().collect());
    let mut count = usize::MAX;
    // A file can share its columns with one that comes later.
    while strangers.len() < std::mem::replace(&mut count, strangers.len()) {
        strangers.retain(|(_, places)| {
            let is_known =
                if is_by_position { places.len() == known.len() } else { places.iter().any(|it| known.contains(it)) };
            known.extend(places.iter().filter(|_| is_known));
            !is_known
        });
    }
    let Some((stranger, _)) = strangers.first() else { return Ok(()) };
    let problem = if is_by_position {
        "have no header, and differ in their number of columns"
    } else {
        "have no column in common"
    };
    let hint = "Name the files of one table with a glob, such as FOLDER/*.csv.";
    Err(bad_input(format!("{} and {} {problem}", stranger.place, first.place), hint))
}

/// The step that reads so many `files`.
pub fn read_step(name: &str, files: usize, how: &str) -> Step {
    let combined = if files > 1 { format!("{files} files are combined by column name, and ") } else { String::new() };
    Step::fast(format!("read {name}"), format!("{combined}{how}"))
}

/// For each of a file's names, its place among `columns`. An exact name is never given to one that is only alike.
pub fn places(columns: &[Column], own: &[String]) -> Vec<Option<usize>> {
    let is_claimed = |place: usize, name: &String| columns[place].name != *name && own.contains(&columns[place].name);
    let mut places: Vec<Option<usize>> = Vec::new();
    for name in own {
        places.push(
            find(names(columns), name).filter(|&place| !is_claimed(place, name) && !places.contains(&Some(place))),
        );
    }
    places
}

impl File {
    /// Gives a batch the columns that the folders name, unless the file has them itself.
    pub fn fill_constants(&self, columns: &[Column], arrays: &mut [Option<ArrayRef>], rows: usize) {
        for (name, value) in &self.constants {
            if let Some(place) = find(names(columns), name) {
                arrays[place]
                    .get_or_insert_with(|| Arc::new(StringArray::from_iter(std::iter::repeat_n(value.as_ref(), rows))));
            }
        }
    }
}

/// The columns of several files. One that a file lacks is NULL in its rows.
#[derive(Default)]
pub struct Combination {
    pub columns: Vec<Column>,
    /// For each column, the first file that gave it a type.
    typed_by: Vec<Option<String>>,
    disagreements: BTreeMap<usize, String>,
    has_files: bool,
}

impl Combination {
    /// Adds a file's columns, each with whether it has a type. One that is all NULL agrees with any.
    pub fn add(&mut self, file: &File, mut own: Vec<(Column, bool)>) {
        for (name, value) in &file.constants {
            if find(own.iter().map(|(column, _)| &column.name), name).is_none() {
                let is_integer = value
                    .as_ref()
                    .is_none_or(|value| value.parse::<i64>().is_ok_and(|number| number.to_string() == *value));
                own.push((Column::new(name, if is_integer { Type::BIGINT } else { Type::TEXT }), value.is_some()));
            }
        }
        let own_names: Vec<_> = own.iter().map(|(column, _)| column.name.clone()).collect();
        let places = places(&self.columns, &own_names);
        self.columns
            .iter_mut()
            .enumerate()
            .for_each(|(place, column)| column.is_nullable |= !places.contains(&Some(place)));
        for ((column, is_typed), place) in own.into_iter().zip(places) {
            let typed_by = is_typed.then(|| file.place.to_string());
            let Some(place) = place else {
                self.columns.push(Column { is_nullable: column.is_nullable || self.has_files, ..column });
                self.typed_by.push(typed_by);
                continue;
            };
            let (known, first) = (&mut self.columns[place], &mut self.typed_by[place]);
            known.is_nullable |= column.is_nullable;
            if first.is_none() {
                (*known, *first) =
                    (Column { name: known.name.clone(), is_nullable: known.is_nullable, ..column }, typed_by);
            } else if is_typed {
                let is_folders = file.constants.iter().any(|(name, _)| *name == column.name);
                let stored = |column: &Column| column.stored.as_ref().map(|field| field.data_type().clone());
                let is_same = stored(known) == stored(&column);
                let joined = known.kind.join(&column.kind).filter(|kind| is_same || *kind != Type::Nested);
                let is_text = |column: &Column| stored(column) == Some(arrow::datatypes::DataType::Utf8);
                let kind = joined.or((is_folders || is_same && is_text(known)).then_some(Type::TEXT));
                let kind = kind.unwrap_or_else(|| {
                    let (name, first) = (&known.name, first.as_deref().unwrap_or_default());
                    let message =
                        format!("column {name:?} is {} in {first} and {} in {}", known.kind, column.kind, file.place);
                    self.disagreements.entry(place).or_insert(message);
                    Type::TEXT
                });
                known.stored.take_if(|_| !is_same);
                known.declared.take_if(|declared| Some(&*declared) != column.declared.as_ref());
                known.kind = kind;
            }
        }
        self.has_files = true;
    }

    /// Fails if files disagree on the type of a column that is copied, and not cast.
    pub fn check(&self, needs: &[Need]) -> Result<()> {
        let mut disagreements = self.disagreements.iter();
        disagreements.find(|(place, _)| !matches!(needs[**place], Need::Nothing | Need::Cast(_))).map_or(
            Ok(()),
            |(_, message)| {
                Err(bad_input(message, "Give it one type with --cast COLUMN=TYPE, or leave it out with --columns."))
            },
        )
    }
}
