//! A Delta Lake table's log, which delta_kernel reads and writes.

pub mod statistics;

use std::sync::Arc;

use arrow::datatypes::Field;
use delta_kernel::engine::arrow_conversion::TryFromKernel;
use delta_kernel::schema::MetadataValue;
use delta_kernel::table_features::ColumnMappingMode;
use delta_kernel::{Snapshot, SnapshotRef};
use delta_kernel_default_engine::DefaultEngineBuilder;
use pgcdc_error::Result;
use url::Url;

use crate::column::{Column, Role, TYPES_KEY, column_of};
use crate::error::Could;
use crate::store::Place;

pub struct Log {
    pub place: Place,
    pub root: Url,
    pub engine: Arc<dyn delta_kernel::Engine>,
}

impl Log {
    pub fn new(place: Place) -> Result<Self> {
        let (store, root) = place.as_root()?;
        // The default reads a thousand files ahead.
        let engine = DefaultEngineBuilder::new(store)
            .with_buffer_size(std::num::NonZero::<usize>::MIN.saturating_add(7))
            .build();
        Ok(Self { place, root, engine: Arc::new(engine) })
    }

    pub fn snapshot(&self) -> Result<SnapshotRef> {
        Snapshot::builder_for(&self.root).build(&*self.engine).could("read the Delta log of", &self.place)
    }

    pub fn columns(&self, snapshot: &Snapshot) -> Result<Vec<Column>> {
        let partition_by = snapshot.table_configuration().logical_partition_columns();
        let schema = snapshot.schema();
        let columns = schema.fields().map(|field| {
            let declared = if let Some(MetadataValue::String(declared)) = field.metadata().get(TYPES_KEY) {
                Some(declared)
            } else {
                None
            };
            let stored = Field::try_from_kernel(field).could("read the schema of", &self.place)?;
            let role = if partition_by.contains(field.name()) { Role::Partition } else { Role::Plain };
            Ok(Column { role, ..column_of(&stored, declared) })
        });
        columns.collect()
    }
}

/// Whether its files call the columns by other names.
pub fn maps_columns(snapshot: &Snapshot) -> bool {
    snapshot.table_configuration().column_mapping_mode() != ColumnMappingMode::None
}
