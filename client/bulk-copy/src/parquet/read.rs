//! Parquet files as a source. A part is a row group, which is read a page at a time.

use std::collections::HashMap;
use std::iter;
use std::sync::Arc;

use arrow::datatypes::DataType;
use parquet::file::metadata::{ColumnChunkMetaData, RowGroupMetaData};
use pgcdc_error::Result;
use pgcdc_pgcopy::{Engine, Progress, Step};
use pgcdc_tabular::column::{Column, Role, TYPES_KEY, column_of};
use pgcdc_tabular::error::{Could, bad_input, refusal};
use pgcdc_tabular::parquet::footer::{self, DAMAGED};
use pgcdc_tabular::pipeline::in_order;
use pgcdc_tabular::store::Place;

use super::row_group::{Opened, RowGroup};
use crate::batch::{Batch, Origin};
use crate::files::{Combination, File, places, read_step};
use crate::source::{Need, Part, Parts, Source};

pub struct ParquetFiles {
    name: String,
    combination: Combination,
    files: Vec<File>,
}

fn columns(place: &Place) -> Result<Vec<Column>> {
    let footer = footer::read(place, &place.open()?)?;
    let declared: HashMap<String, String> =
        footer::note(&footer, TYPES_KEY).and_then(|types| serde_json::from_str(types).ok()).unwrap_or_default();
    Ok(footer.schema().fields().iter().map(|field| column_of(field, declared.get(field.name()))).collect())
}

impl ParquetFiles {
    pub fn open(name: String, files: Vec<File>, jobs: usize) -> Result<Self> {
        let mut combination = Combination::default();
        let typed = |column: Column| {
            let has_type = column.stored.as_ref().is_some_and(|field| *field.data_type() != DataType::Null);
            (column, has_type)
        };
        let threads = (if files.len() > 1 { jobs } else { 0 }, 1);
        in_order(
            threads,
            files.iter().map(Ok),
            |file, give| give((file, columns(&file.place)?)),
            |(file, columns)| {
                combination.add(file, columns.into_iter().map(typed).collect());
                Ok(())
            },
        )?;
        Ok(Self { name, combination, files })
    }

    /// The files of a table that has these columns, whatever else they hold.
    pub fn of_table(name: String, files: Vec<File>, columns: Vec<Column>) -> Self {
        let mut combination = Combination::default();
        combination.columns = columns;
        Self { name, combination, files }
    }

    fn open_file(&self, file: &File) -> Result<Arc<Opened>> {
        let blob = file.place.open()?;
        let footer = footer::read(&file.place, &blob)?;
        let own: Vec<_> = footer.schema().fields().iter().map(|field| field.name().clone()).collect();
        let places = places(self.columns(), &own);
        // A partition's value is the log's, whatever the file holds.
        let field = |(column, Column { role, .. }): (usize, &Column)| {
            places.iter().position(|&place| place == Some(column) && *role != Role::Partition)
        };
        let fields = self.columns().iter().enumerate().map(field).collect();
        Ok(Opened { blob, footer, origin: Origin { name: file.place.to_string(), ..Origin::default() }.into(), fields }
            .into())
    }

    fn part<'s>(
        &'s self,
        (file, opened): (&'s File, &Arc<Opened>),
        number: usize,
        wanted: &'s [bool],
        progress: &'s Progress,
    ) -> Result<Part<'s>> {
        let groups = opened.footer.metadata().row_groups();
        let (group, first): (_, i64) = (&groups[number], groups[..number].iter().map(RowGroupMetaData::num_rows).sum());
        let span = group.columns().iter().map(span).reduce(|all, one| all.start.min(one.start)..all.end.max(one.end));
        let blob = opened.blob.prefetched(span.unwrap_or_default()).could("read", &file.place)?;
        let row_group = RowGroup { file: opened.clone(), number, blob };

        let mut fields: Vec<_> = opened
            .fields
            .iter()
            .enumerate()
            .filter_map(|(place, field)| field.zip(wanted[place].then_some(place)))
            .collect();
        fields.sort_unstable();
        let mut reader = row_group.reader(fields.iter().map(|&(field, _)| field)).could("read", &file.place)?;
        let (origin, expected) = (opened.origin.clone(), group.num_rows() as u64);
        let share = opened.blob.size() as f64 / opened.footer.metadata().file_metadata().num_rows().max(1) as f64;
        let (mut done, has_old_calendar) = (0, footer::has_old_calendar(&opened.footer));
        let batches = iter::from_fn(move || {
            let read = match reader.next() {
                Some(read) => read.could("read", format_args!("row group {} of {}", number + 1, origin.name)),
                None if done == expected => return None,
                None => Err(bad_input(
                    format!("row group {} of {} has {done} of its {expected} rows", number + 1, origin.name),
                    DAMAGED,
                )),
            };
            Some(read.map_err(|error| error.hint(DAMAGED)).and_then(|read| {
                for (field, values) in
                    read.schema_ref().fields().iter().zip(read.columns()).filter(|_| has_old_calendar)
                {
                    footer::refuse_early_times(&origin.name, field.name(), values)?;
                }
                let (rows, mut columns) = (read.num_rows() as u64, vec![None; wanted.len()]);
                fields.iter().zip(read.columns()).for_each(|(&(_, place), array)| columns[place] = Some(array.clone()));
                file.fill_constants(self.columns(), &mut columns, read.num_rows());
                let start = first as u64 + done;
                done += rows;
                progress
                    .add(((start + rows) as f64 * share).round() as u64 - (start as f64 * share).round() as u64, rows);
                Ok(Batch {
                    origin: origin.clone(),
                    columns,
                    places: (start + 1..=start + rows).collect(),
                    records: None,
                    bad_rows: Vec::new(),
                })
            }))
        });
        Ok(Part { batches: Box::new(batches), row_group: Some(row_group) })
    }
}

/// Arrow would give an interval without its months, and a variant as its two strings of bytes.
fn unread_type(stored: &DataType) -> Option<&'static str> {
    match stored {
        DataType::List(inner) | DataType::Map(inner, _) => unread_type(inner.data_type()),
        DataType::Struct(fields) => {
            let has_bytes = |name| fields.find(name).is_some_and(|(_, field)| *field.data_type() == DataType::Binary);
            let is_variant = has_bytes("metadata") && has_bytes("value");
            is_variant.then_some("VARIANT").or_else(|| fields.iter().find_map(|field| unread_type(field.data_type())))
        }
        DataType::Interval(_) => Some("INTERVAL"),
        _ => None,
    }
}

/// Fails if a column that is needed has a type that we cannot read.
pub fn refuse_unread(source: &str, columns: &[Column], needs: &[Need]) -> Result<()> {
    for (column, _) in columns.iter().zip(needs).filter(|(_, need)| **need != Need::Nothing) {
        if let Some(kind) = column.stored.as_ref().and_then(|field| unread_type(field.data_type())) {
            let message = format!("column {:?} of {source} holds Parquet's {kind}, which is not read", column.name);
            return Err(refusal(message, "Have it written as text, or leave it out with --columns."));
        }
    }
    Ok(())
}

fn span(chunk: &ColumnChunkMetaData) -> std::ops::Range<u64> {
    let start = chunk.dictionary_page_offset().unwrap_or(chunk.data_page_offset()).unsigned_abs();
    start..start.saturating_add(chunk.compressed_size().unsigned_abs())
}

impl Source for ParquetFiles {
    fn columns(&self) -> &[Column] {
        &self.combination.columns
    }

    fn settle(&mut self, needs: &[Need], _: usize) -> Result<()> {
        refuse_unread(&self.name, self.columns(), needs)?;
        self.combination.check(needs)
    }

    fn step(&self) -> Step {
        read_step(&self.name, self.files.len(), "row groups are decoded side by side")
    }

    fn size(&self) -> Option<u64> {
        Some(self.files.iter().map(|file| file.size).sum())
    }

    fn parts<'s>(&'s self, _: Engine, wanted: &'s [bool], progress: &'s Progress) -> Result<Parts<'s>> {
        let parts = self.files.iter().flat_map(move |file| -> Box<dyn Iterator<Item = _> + Send> {
            match self.open_file(file) {
                Ok(opened) => Box::new(
                    (0..opened.footer.metadata().num_row_groups())
                        .map(move |number| self.part((file, &opened), number, wanted, progress)),
                ),
                Err(error) => Box::new(iter::once(Err(error))),
            }
        });
        Ok(Parts { parts: Box::new(parts), most_jobs: usize::MAX })
    }
}
