//! The schemas, extensions, collations and sequences that tables share. One that is there is used as it is.

use pg_cdc_protocol::documents::{Definition, Need};
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::Result;

use super::ddl::{make, provide_schema};

/// Makes what `new` needs beyond `old`, and returns the names of what it made.
pub async fn provide<'d>(subscriber: &Session, old: &Definition, new: &'d Definition) -> Result<Vec<&'d str>> {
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
