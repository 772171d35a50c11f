//! The schemas, extensions, collations and sequences that tables share. One that is there is used as it is.

use super::definition::{Definition, Need};
use super::make;
use crate::Failure;
use crate::name::Quoted;
use crate::session::Session;

/// IF NOT EXISTS would still ask for the right to create it.
pub async fn provide_schema(subscriber: &Session, schema: &str) -> Result<(), Failure> {
    if subscriber.read("SELECT to_json(EXISTS (SELECT FROM pg_namespace WHERE nspname = $1))", &[schema]).await? {
        return Ok(());
    }
    make(subscriber, "schema", schema, &format!("CREATE SCHEMA {}", Quoted::new(schema))).await
}

/// Makes what `new` needs beyond `old`, and returns the names of what it made.
pub async fn provide<'d>(subscriber: &Session, old: &Definition, new: &'d Definition) -> Result<Vec<&'d str>, Failure> {
    let mut made = Vec::new();
    for Need { schema, kind, name, statement } in &new.needs {
        let lookup = match kind.as_str() {
            "extension" => "SELECT to_json(EXISTS (SELECT FROM pg_extension WHERE extname = $1))",
            "collation" => "SELECT to_json(to_regcollation($1) IS NOT NULL)",
            _ => "SELECT to_json(to_regclass($1) IS NOT NULL)",
        };
        match old.needs.iter().find(|need| (&need.kind, &need.name) == (kind, name)) {
            None if !subscriber.read(lookup, &[name]).await? => {
                provide_schema(subscriber, schema).await?;
                make(subscriber, kind, name, statement).await?;
                made.push(name.as_str());
            }
            // The names of its types go with it.
            Some(was) if kind == "extension" && was.schema != *schema => {
                provide_schema(subscriber, schema).await?;
                subscriber
                    .run(&format!("ALTER EXTENSION {} SET SCHEMA {}", Quoted::new(name), Quoted::new(schema)))
                    .await?;
            }
            _ => {}
        }
    }
    Ok(made)
}
