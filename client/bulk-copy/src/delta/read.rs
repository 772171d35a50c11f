//! The latest version of a Delta table as a source.

use std::iter;
use std::sync::Arc;

use delta_kernel::engine::arrow_data::EngineDataArrowExt;
use delta_kernel::scan::Scan;
use delta_kernel::scan::state::ScanFile;
use pgcdc_error::Result;
use pgcdc_pgcopy::{Engine, Progress, Step};
use pgcdc_tabular::column::{Column, Role};
use pgcdc_tabular::delta::{Log, maps_columns};
use pgcdc_tabular::error::Could;
use pgcdc_tabular::parquet::footer::check_for_kernel;
use pgcdc_tabular::store::Place;
use pgcdc_tabular::value::Type;

use crate::batch::{Batch, Origin};
use crate::files::File;
use crate::parquet::{ParquetFiles, refuse_unread};
use crate::source::{Need, Part, Parts, Source};

/// A table whose files do not mean what they say, and which delta_kernel therefore reads.
struct Interpreted {
    log: Log,
    scan: Scan,
    columns: Vec<Column>,
    size: u64,
    feature: &'static str,
}

pub fn open(place: Place) -> Result<Box<dyn Source>> {
    let log = Log::new(place)?;
    let snapshot = log.snapshot()?;
    let (columns, is_mapped) = (log.columns(&snapshot)?, maps_columns(&snapshot));
    let listed = snapshot.scan_builder().build().and_then(|scan| {
        let note = |found: &mut Vec<ScanFile>, file| found.push(file);
        let found = scan
            .scan_metadata(&*log.engine)?
            .try_fold(Vec::new(), |found, batch| batch?.visit_scan_files(found, note))?;
        Ok((scan, found))
    });
    let (scan, mut found) = listed.could("read the Delta log of", &log.place)?;

    let place_of = |file: &ScanFile| log.place.at(&log.root.join(&file.path).could("find", &file.path)?);
    let has_deletions = found.iter().any(|file| file.dv_info.has_vector());
    if let Some(feature) = has_deletions.then_some("deletion vectors").or(is_mapped.then_some("column mapping")) {
        found.iter().try_for_each(|file| check_for_kernel(&place_of(file)?))?;
        let size = found.iter().map(|file| file.size.unsigned_abs()).sum();
        return Ok(Box::new(Interpreted { log, scan, columns, size, feature }));
    }
    found.sort_by(|one, other| (one.modification_time, &one.path).cmp(&(other.modification_time, &other.path)));
    let files = found.into_iter().map(|mut file| {
        let place = place_of(&file)?;
        let partition_by = columns.iter().filter(|column| column.role == Role::Partition);
        let constants = partition_by.map(|Column { name, kind, .. }| {
            let spelt = |value| if *kind == Type::Bytes { format!("\\x{}", hex::encode(value)) } else { value };
            (name.clone(), file.partition_values.remove(name).filter(|value| !value.is_empty()).map(spelt))
        });
        Ok(File { place, constants: constants.collect(), size: file.size.unsigned_abs() })
    });
    let files = files.collect::<Result<_>>()?;
    Ok(Box::new(ParquetFiles::of_table(log.place.to_string(), files, columns)))
}

impl Source for Interpreted {
    fn columns(&self) -> &[Column] {
        &self.columns
    }

    fn settle(&mut self, needs: &[Need], _: usize) -> Result<()> {
        refuse_unread(&self.log.place.to_string(), &self.columns, needs)
    }

    fn step(&self) -> Step {
        Step::slow(
            format!("read {}", self.log.place),
            format!("a Delta table with {} is read as one stream", self.feature),
        )
    }

    fn size(&self) -> Option<u64> {
        None
    }

    fn parts<'s>(&'s self, _: Engine, _: &'s [bool], progress: &'s Progress) -> Result<Parts<'s>> {
        let (place, mut done) = (&self.log.place, 0);
        let origin = Arc::new(Origin { name: place.to_string(), ..Origin::default() });
        progress.add(self.size, 0);
        let batches = self.scan.execute(self.log.engine.clone()).could("read", place)?.map(move |data| {
            let read = data.try_into_record_batch().could("read", place)?;
            let rows = read.num_rows() as u64;
            done += rows;
            progress.add(0, rows);
            let columns = read.columns().iter().cloned().map(Some).collect();
            Ok(Batch {
                origin: origin.clone(),
                columns,
                places: (done - rows + 1..=done).collect(),
                records: None,
                bad_rows: Vec::new(),
            })
        });
        Ok(Parts {
            parts: Box::new(iter::once(Ok(Part { batches: Box::new(batches), row_group: None }))),
            most_jobs: 1,
        })
    }
}
