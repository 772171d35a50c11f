//! Roles for the code that comes with a table, where its author is no superuser of the publisher.
//!
//! Such code must not get the agent's rights, nor those of whoever has the author's name here. So it belongs to a
//! *guest*: a role `pgcdc_<author>` that cannot log in, and has no rights but to what we give it. A table that would
//! run that code with the agent's rights is given to the guest too, and thereby gets a sandbox.

use std::collections::BTreeSet;

use pg_cdc_protocol::documents::{Definition, Need};
use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_sandbox::{Owner, UntrustedCode};
use tracing::info;

use crate::connections::Connections;
use crate::destination::Found;
use crate::named::lesser_owner;

const PREFIX: &str = "pgcdc_";

/// Finds or makes an author's guest.
async fn guest_of(subscriber: &Session, author: &str) -> Result<Owner> {
    let name = format!("{PREFIX}{}", author.trim_start_matches(PREFIX));
    let name = &name[..name.floor_char_boundary(63)];
    if let Some(guest) = Owner::lesser(subscriber, Some(name)).await?.remove(name) {
        return Ok(guest);
    }
    let role = Quoted::new(name);
    let created = subscriber.run(&format!("CREATE ROLE {role} NOLOGIN; GRANT {role} TO SESSION_USER")).await;
    created.map_err(|error| {
        error.context(format_args!("could not make a role for the code of {author}")).hint(format!(
            "On the subscriber, have a superuser run CREATE ROLE {role}, and grant it to the agent's role."
        ))
    })?;
    let oid = subscriber.read("SELECT to_json($1::regrole::oid::bigint)", &[role.as_str()]).await?;
    Ok(Owner { oid, name: name.into(), is_trusted: false, has_code: true })
}

/// SQL that gives objects of these schemas to a guest. Only a superuser needs no CREATE for that.
fn transfer(guest: &Owner, schemas: &str, objects: impl IntoIterator<Item = String>) -> String {
    let role = guest.name();
    let changes: String = objects.into_iter().map(|object| format!("ALTER {object} OWNER TO {role}; ")).collect();
    format!("GRANT USAGE, CREATE ON SCHEMA {schemas} TO {role}; {changes}REVOKE CREATE ON SCHEMA {schemas} FROM {role}")
}

/// That for a function which has just been made, unless its author has the agent's rights.
pub async fn transfer_function(subscriber: &Session, function: &Need) -> Result<String> {
    let Some(author) = &function.author else { return Ok(String::new()) };
    if subscriber.read("SELECT to_json(session_user::text = $1)", &[author]).await? {
        return Ok(String::new());
    }
    let (guest, schema) = (guest_of(subscriber, author).await?, Quoted::new(&function.schema));
    Ok(transfer(&guest, schema.as_str(), [format!("FUNCTION {}", function.name)]))
}

/// The guest for a table that uses the code of `author`. Other code than we have brought is a person's to judge.
async fn for_code_of(connections: &Connections, table: &Definition, author: Option<String>) -> Result<Option<Owner>> {
    let Connections { subscriber, subscription, .. } = connections;
    let Some(author) = author.filter(|author| subscription.is_whole || author.starts_with(PREFIX)) else {
        return Ok(None);
    };
    let guest = guest_of(subscriber, &author).await?;
    let used = table.needs.iter().map(|need| &need.schema).chain(table.types.iter().map(|used| &used.schema));
    for schema in used.chain([&table.schema]).collect::<BTreeSet<_>>() {
        // The subscriber may have an extension elsewhere, and lack this schema.
        let _ =
            subscriber.try_to(&format!("GRANT USAGE ON SCHEMA {} TO {}", Quoted::new(schema), guest.name())).await?;
    }
    Ok(Some(guest))
}

/// The guest that is to own a new table, if any.
pub async fn for_table(connections: &Connections, table: &Definition) -> Result<Option<Owner>> {
    let author = lesser_owner(&connections.subscriber, &table.code_with_generated()).await?;
    for_code_of(connections, table, author.map(|author| author.name)).await
}

/// SQL in which a guest makes a table, since even that can run its code. It may create only in a schema of its own.
pub fn creation(guest: &Owner, table: &Definition, body: &str) -> String {
    let (own, name, schema) = (guest.name(), Quoted::new(&table.name), Quoted::new(&table.schema));
    let creation = guest.script(&format!("CREATE TABLE {own}.{name} {body}"));
    format!(
        "CREATE SCHEMA {own} AUTHORIZATION {own}; {creation};
         ALTER TABLE {own}.{name} SET SCHEMA {schema}; DROP SCHEMA {own} CASCADE"
    )
}

/// Gives a table that is there to a guest, if it has or is about to get code that calls for one.
pub async fn sandbox_table(connections: &Connections, table: &Definition) -> Result<()> {
    let subscriber = &connections.subscriber;
    if table.needs.is_empty() && table.types.is_empty() {
        return Ok(());
    }
    let Some(found) = Found::read(subscriber, &table.destination()).await?.filter(|found| found.owner.is_trusted)
    else {
        return Ok(());
    };
    let written: Vec<_> = table.table().columns.into_iter().map(|column| column.name).collect();
    let written: Vec<_> = written.iter().map(String::as_str).collect();
    let guest = match UntrustedCode::of_table(subscriber, found.oid, Some(&written)).await? {
        Some(code) => for_code_of(connections, table, Some(code.owner.replace('"', ""))).await?,
        None => for_table(connections, table).await?,
    };
    let Some(guest) = guest else { return Ok(()) };
    let sql = "SELECT to_json(ARRAY(
                   SELECT json_build_array(oid::regclass, relnamespace::regnamespace) FROM pg_class
                   WHERE oid = ANY ($1::oid || ARRAY(SELECT relid::oid FROM pg_partition_tree($1::oid)))))";
    let tree: Vec<(String, String)> = subscriber.read(sql, &[&found.oid.to_string()]).await?;
    let schemas = list(tree.iter().map(|(_, schema)| schema).collect::<BTreeSet<_>>());
    info!(
        "{} now belongs to role {}, since it runs code that must not have the agent's rights",
        table.shown(),
        guest.name
    );
    subscriber.run(&transfer(&guest, &schemas, tree.iter().map(|(name, _)| format!("TABLE {name}")))).await
}
