//! Which column owns which sequence. A sequence goes with its column, so that must be right before a column is dropped.

use pg_cdc_protocol::documents::Definition;
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::Result;

use crate::destination::owner_of;

/// The sequences that table `$1` owns as a serial column does, each with that column.
const OWNED: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_array(objid::regclass, attname)
        FROM pg_depend JOIN pg_sequence ON seqrelid = objid
        JOIN pg_attribute ON (attrelid, attnum) = (refobjid, refobjsubid)
        WHERE (classid, refclassid, refobjid, deptype)
              = ('pg_class'::regclass::oid, 'pg_class'::regclass::oid, $1::regclass::oid, 'a')))";

/// Frees the sequences that a column has lost between two definitions, or all for `None`. It returns their names.
pub async fn release(subscriber: &Session, old: &Definition, new: Option<&Definition>) -> Result<Vec<String>> {
    let mut released = Vec::new();
    if old.columns.iter().all(|was| was.sequences.is_empty()) {
        return Ok(released);
    }
    let owned: Vec<(String, String)> = subscriber.read(OWNED, &[new.unwrap_or(old).destination().as_str()]).await?;
    for (sequence, owner) in owned {
        let Some(was) = old.columns.iter().find(|was| was.name == owner && !was.sequences.is_empty()) else { continue };
        if new.and_then(|new| new.column(was.number)).is_none_or(|column| !column.sequences.contains(&sequence)) {
            subscriber.run(&format!("ALTER SEQUENCE {sequence} OWNED BY NONE")).await?;
            released.push(sequence);
        }
    }
    Ok(released)
}

/// Drops those of them that went with their columns. One that something here still uses stays.
pub async fn drop_unused(subscriber: &Session, released: &[String], new: Option<&Definition>) -> Result<()> {
    for sequence in released.iter().filter(|name| new.is_none_or(|new| new.needs.iter().all(|it| it.name != **name))) {
        let _ = subscriber.try_to(&format!("DROP SEQUENCE {sequence}")).await?;
    }
    Ok(())
}

/// Gives columns the sequences that they have gained. `made` are those that were just made for the table.
pub async fn assign(subscriber: &Session, old: &Definition, new: &Definition, made: &[&str]) -> Result<()> {
    for column in &new.columns {
        let had = old.column(column.number).map_or(&[][..], |was| &was.sequences);
        for sequence in column.sequences.iter().filter(|it| made.contains(&it.as_str()) || !had.contains(it)) {
            let mut sql =
                format!("ALTER SEQUENCE {sequence} OWNED BY {}.{}", new.destination(), Quoted::new(&column.name));
            if made.contains(&sequence.as_str()) {
                sql = format!("ALTER SEQUENCE {sequence} OWNER TO {}; {sql}", owner_of(subscriber, new).await?.name());
            } else if new.schema != new.source_schema {
                continue;
            }
            // A sequence can belong only to a table with its own schema and owner. Otherwise it stays free.
            let _ = subscriber.try_to(&sql).await?;
        }
    }
    Ok(())
}
