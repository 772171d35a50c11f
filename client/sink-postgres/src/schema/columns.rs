//! Making a table, and taking its columns from one definition to the next.
//!
//! Each step looks at what the subscriber has, since its table may be wider than the publisher's, and a person may
//! have been there first.

use pg_cdc_protocol::documents::{Column, Definition, Fills, Form, NeedKind, UserType};
use pg_cdc_protocol::name::{Quoted, list, numbered};
use pg_cdc_protocol::type_name::holds;
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::{Owner, with_users_path};
use postgres_protocol::escape::escape_literal;
use tracing::warn;

use super::ddl::{make, make_if_known};
use super::translation::mentions;
use super::views::Views;
use super::{conversion, guests, sequences};
use crate::destination::{Found, owner_of};
use crate::named::{check_names, confine_constants};

pub fn declaration(column: &Column) -> String {
    let generated = column.generated.as_ref().map(|expression| format!(" GENERATED ALWAYS AS ({expression}) STORED"));
    let not_null = if column.is_not_null { " NOT NULL" } else { "" };
    format!(
        "{} {}{}{not_null}{}",
        Quoted::new(&column.name),
        column.type_name,
        column.collate,
        generated.unwrap_or_default()
    )
}

/// Who is to make a table, and so to own it.
pub enum Creator {
    Agent,
    /// A lesser role whose object it uses, and who may create in its schema.
    Role(Owner),
    Guest(Owner),
}

/// `made` are the sequences that were just made for it.
pub async fn create(subscriber: &Session, new: &Definition, creator: Creator, made: &[&str]) -> Result<()> {
    let has_code = new.needs(NeedKind::Function).next().is_some();
    let creation = |partitioning: &str| {
        let body = format!("({}) {partitioning}", list(new.columns.iter().map(declaration)));
        let sql = format!("CREATE TABLE {} {body}", new.destination());
        match &creator {
            // The server inlines a generated column's function, to see that it is immutable.
            Creator::Agent if has_code => with_users_path(&sql),
            Creator::Agent => sql,
            Creator::Role(owner) => Owner { has_code, ..owner.clone() }.script(&sql),
            Creator::Guest(guest) => guests::creation(guest, new, &body),
        }
    };
    for column in new.columns.iter().filter(|_| matches!(creator, Creator::Agent)) {
        check_expression(subscriber, new, column).await?;
    }
    // Its key may read a column that is not published, or need what stays behind.
    let is_partitioned = match &new.partition_key {
        Some(key) => subscriber.try_to(&creation(&format!("PARTITION BY {key}"))).await?.is_ok(),
        None => false,
    };
    if !is_partitioned {
        make(subscriber, "table", &new.shown(), &creation("")).await?;
    }
    complete(subscriber, new, made).await
}

/// Gives a table that has just the `declaration`s of its columns their defaults, identities and sequences.
pub async fn complete(subscriber: &Session, new: &Definition, made: &[&str]) -> Result<()> {
    for column in &new.columns {
        fit_properties(subscriber, new, &bare(column), column, false).await?;
    }
    sequences::assign(subscriber, &Definition::default(), new, made).await
}

/// A column as `declaration` leaves it.
fn bare(column: &Column) -> Column {
    Column { default: None, is_default_left: false, identity: None, ..column.clone() }
}

/// Why altering the subscriber's table would not give it the publisher's values, if so.
pub fn reason_to_copy(found: &Found, old: &Definition, new: &Definition) -> Option<String> {
    let is_respelt = |new: &UserType| old.types.iter().any(|old| old.id == new.id && !new.prints_as(old));
    if let Some(respelt) = new.types.iter().find(|used| new.origin.is_some() && is_respelt(used)) {
        return Some(format!("the values of type {} are spelt otherwise", respelt.name));
    }
    new.columns.iter().find_map(|column| match old.column(column.number) {
        None if found.column(&column.name).is_some() && old.columns.iter().all(|old| old.name != column.name) => {
            Some(format!("the subscriber had a column {:?} of its own", column.name))
        }
        // A hub's column is text for a while, and would keep the old spelling.
        Some(was) if new.origin.is_some() && !holds(&column.type_name, &was.type_name) => {
            Some(format!("the values of column {:?} may be spelt otherwise", column.name))
        }
        // Its values would keep the digits of the subscriber's type.
        Some(was)
            if column.is_retyped_from(was)
                && ["real", "numeric"].iter().any(|kind| was.type_name.starts_with(kind)) =>
        {
            let has_own_type = found.column(&was.name).is_some_and(|found| found.type_name != was.type_name);
            has_own_type
                .then(|| format!("column {:?} was converted from a type that the subscriber did not have", column.name))
        }
        _ => None,
    })
}

/// What a table holds while it is altered. Each that holds any comes with their values for new columns.
#[derive(Clone, Copy)]
pub enum Rows<'f> {
    /// So whatever else keeps it from taking the publisher's is mended too.
    None,
    /// The publisher's, which convert as they did there.
    Published(&'f Fills),
    /// Others too, which the publisher's change has not been through.
    Kept(&'f Fills),
}

pub async fn reshape(
    subscriber: &Session,
    mut found: Found,
    (old, new): (&Definition, &Definition),
    rows: Rows<'_>,
    made: &[&str],
) -> Result<()> {
    let (fills, are_kept) = match rows {
        Rows::None => (None, false),
        Rows::Published(fills) => (Some(fills), false),
        Rows::Kept(fills) => (Some(fills), true),
    };
    let released = sequences::release(subscriber, old, Some(new)).await?;
    let (mut actions, mut kept, mut retyped) = (Vec::new(), Vec::new(), Vec::new());
    let freed = kept_domains(&found, old, new);
    for (name, base_type) in &freed {
        actions.push(format!("ALTER {} TYPE {base_type}", Quoted::new(name)));
        retyped.push(name.as_str());
    }
    alter(subscriber, new, drops_and_renames(&mut found, old, new)).await?;
    for column in in_order(&found, new) {
        let (name, was) = (Quoted::new(&column.name), old.column(column.number));
        let Some(present) = found.column(&column.name) else {
            let is_missed = (fills.is_none() || are_kept) && column.generated.is_none();
            if was.is_none() || is_missed {
                check_expression(subscriber, new, column).await?;
                actions.extend(addition(column, fills.and_then(|fills| fills.get(&column.name)?.as_deref())));
                kept.push((bare(column), column, false));
            }
            continue;
        };
        let mut was = was.cloned().unwrap_or_else(|| Column { is_not_null: false, ..bare(column) });
        if present.is_generated && column.generated.is_none() && (fills.is_none() || are_kept) {
            actions.push(format!("ALTER {name} DROP EXPRESSION"));
        }
        let is_wide_enough = holds(&present.type_name, &column.type_name);
        let has_own_type = present.type_name != was.type_name && is_wide_enough;
        let is_retyped = column.is_retyped_from(&was) && !has_own_type || fills.is_none() && !is_wide_enough;
        let conversion = match rows {
            _ if !is_retyped => None,
            _ if column.generated.is_some() => Some(format!("{}{}", column.type_name, column.collate)),
            Rows::None => Some(format!("{}{} USING NULL", column.type_name, column.collate)),
            Rows::Published(_) => Some(format!("{}{}", column.type_name, column.collate)),
            Rows::Kept(_) => conversion::without_loss(subscriber, new, &present.type_name, column).await?,
        };
        if let Some(conversion) = conversion {
            // The default may not convert, and is set again below.
            if column.generated.is_none()
                && !present.is_identity
                && was.default.take().or(column.default.clone()).is_some()
            {
                actions.push(format!("ALTER {name} DROP DEFAULT"));
            }
            actions.push(format!("ALTER {name} TYPE {conversion}"));
            retyped.push(column.name.as_str());
        }
        if let Some(expression) = column.new_expression(&was).filter(|_| present.is_generated) {
            check_expression(subscriber, new, column).await?;
            require_set_expression(subscriber, new, column).await?;
            actions.push(format!("ALTER {name} SET EXPRESSION AS ({expression})"));
        }
        kept.push((was, column, present.is_identity));
    }

    let views = Views::take_off(subscriber, &new.destination(), &retyped).await?;
    alter(subscriber, new, actions).await?;
    views.put_back(subscriber).await?;
    for (was, column, is_identity) in kept {
        fit_properties(subscriber, new, &was, column, is_identity).await?;
    }
    sequences::assign(subscriber, old, new, made).await?;
    // One that only lost its owner may be another table's now, or nobody's.
    let has_lost_column = old.columns.iter().any(|was| !was.sequences.is_empty() && new.column(was.number).is_none());
    sequences::drop_unused(subscriber, if has_lost_column { &released } else { &[] }, Some(new)).await
}

/// Inputs come before what is generated from them. Apart from that, new columns keep the publisher's order.
fn in_order<'d>(found: &Found, new: &'d Definition) -> Vec<&'d Column> {
    let is_new = |column: &Column| found.column(&column.name).is_none();
    let mut columns: Vec<_> = new.columns.iter().collect();
    columns.sort_by_key(|column| match &column.generated {
        None => u8::from(is_new(column)),
        Some(expression) => {
            let mut later = new.columns.iter().filter(|other| other.number.0 > column.number.0 && is_new(other));
            if is_new(column) && !later.any(|other| mentions(expression, &other.name)) { 1 } else { 2 }
        }
    });
    columns
}

/// These can run the table's checks, which are its owner's code.
async fn alter(subscriber: &Session, table: &Definition, actions: Vec<String>) -> Result<()> {
    let statements: Vec<_> =
        actions.iter().map(|action| format!("ALTER TABLE {} {action}", table.destination())).collect();
    if !statements.is_empty() {
        subscriber.run(&owner_of(subscriber, table).await?.script(&statements.join("; "))).await?;
    }
    Ok(())
}

/// A generated column cannot stay behind, so its functions must be there.
async fn check_expression(subscriber: &Session, table: &Definition, column: &Column) -> Result<()> {
    check_names(subscriber, table, column.generated.as_deref().unwrap_or_default(), true).await
}

async fn require_set_expression(subscriber: &Session, table: &Definition, column: &Column) -> Result<()> {
    if subscriber.read("SELECT to_json(current_setting('server_version_num')::integer >= 170000)", &[]).await? {
        return Ok(());
    }
    let message = format!("column {:?} has a new expression, which takes PostgreSQL 17 on the subscriber", column.name);
    let hint = format!("Drop {} there, and have it copied again with cdc.reinitialize_subscription().", table.shown());
    Err(Error::new(&SqlState::FEATURE_NOT_SUPPORTED, message).remedy(hint))
}

/// The default is always spelt out: a domain's own could be anything.
fn addition(column: &Column, fill: Option<&str>) -> Vec<String> {
    let add = format!("ADD {}", declaration(column));
    if column.generated.is_some() {
        return vec![add];
    }
    let fill = fill.map_or("NULL".into(), escape_literal);
    vec![format!("{add} DEFAULT {fill}"), format!("ALTER {} DROP DEFAULT", Quoted::new(&column.name))]
}

/// Leaves `found` as the table will be after them. A name that is still taken is reached by way of another.
fn drops_and_renames(found: &mut Found, old: &Definition, new: &Definition) -> Vec<String> {
    let mut dropped: Vec<_> = old.columns.iter().filter(|was| new.column(was.number).is_none()).collect();
    dropped.sort_by_key(|was| was.generated.is_none());
    let mut actions: Vec<_> = dropped.iter().flat_map(|was| removal(found, was, new)).collect();
    found.columns.retain(|present| dropped.iter().all(|was| was.name != present.name));

    let (mut second_halves, taken) = (Vec::new(), Vec::from_iter(found.columns.iter().map(|it| it.name.clone())));
    for present in &mut found.columns {
        let was = old.columns.iter().find(|was| was.name == present.name);
        if let Some(column) = was.and_then(|was| new.column(was.number)).filter(|column| column.name != present.name) {
            let (from, to) = (Quoted::new(&present.name), Quoted::new(&column.name));
            if taken.contains(&column.name) {
                let between = Quoted::new(&format!("pgcdc {}", column.number.0));
                actions.push(format!("RENAME {from} TO {between}"));
                second_halves.push(format!("RENAME {between} TO {to}"));
            } else {
                actions.push(format!("RENAME {from} TO {to}"));
            }
            present.name.clone_from(&column.name);
        }
    }
    actions.into_iter().chain(second_halves).collect()
}

/// An archive has the only copy of its rows' values, so there a dropped column stays, under this name.
fn kept_name(found: &Found, was: &Column, new: &Definition) -> Option<String> {
    found.column(&was.name).filter(|it| new.operations.keep_rows() && !it.is_generated)?;
    let stem = format!("{}_dropped", was.name);
    (1..=u32::MAX).map(|number| numbered(&stem, number)).find(|aside| found.column(aside).is_none())
}

fn removal(found: &Found, was: &Column, new: &Definition) -> Vec<String> {
    let name = Quoted::new(&was.name);
    let Some(aside) = kept_name(found, was, new) else { return vec![format!("DROP IF EXISTS {name}")] };
    let actions = ["DROP IDENTITY IF EXISTS", "DROP DEFAULT", "DROP NOT NULL"];
    let renaming = format!("RENAME {name} TO {}", Quoted::new(&aside));
    actions.map(|action| format!("ALTER {name} {action}")).into_iter().chain([renaming]).collect()
}

/// The columns that stay, each with the base type of its domain, which would refuse the NULLs of later rows, or give them
/// its default.
fn kept_domains(found: &Found, old: &Definition, new: &Definition) -> Vec<(String, String)> {
    let is_domain =
        |was: &Column| old.types.iter().any(|it| it.id == was.type_id.0 && matches!(it.form, Form::Domain(_)));
    let dropped = old.columns.iter().filter(|was| new.column(was.number).is_none() && is_domain(was));
    let freed = |was: &Column| {
        Some((kept_name(found, was, new)?, format!("{}{}", found.column(&was.name)?.base_type, was.collate)))
    };
    dropped.filter_map(freed).collect()
}

/// NOT NULL, the default and the identity. None of them touches a row.
async fn fit_properties(
    subscriber: &Session,
    table: &Definition,
    was: &Column,
    column: &Column,
    is_identity: bool,
) -> Result<()> {
    let mut actions = Vec::new();
    if was.identity.is_some() && column.identity.is_none() {
        actions.push("DROP IDENTITY IF EXISTS".into());
    }
    if was.is_not_null != column.is_not_null {
        actions.push(if column.is_not_null { "SET NOT NULL" } else { "DROP NOT NULL" }.into());
    }
    if was.default != column.default && !(is_identity && column.identity.is_some()) {
        // The new one may stay behind.
        actions.extend(was.default.as_ref().map(|_| "DROP DEFAULT".into()));
        actions.extend(column.default.as_ref().map(|default| format!("SET DEFAULT {default}")));
    }
    if column.is_default_left && !was.is_default_left {
        warn!("default of {}.{} stays behind: it needs something that is not published", table.shown(), column.name);
    }
    if let Some(identity) = &column.identity {
        let when = if identity.is_always { "ALWAYS" } else { "BY DEFAULT" };
        if was.identity.is_none() && !is_identity {
            let sql = "SELECT to_json(to_regclass($1) IS NULL AND starts_with($1, quote_ident($2) || '.'))";
            let has_room: bool = subscriber.read(sql, &[&identity.sequence, &table.schema]).await?;
            let name = if has_room { format!("SEQUENCE NAME {}", identity.sequence) } else { String::new() };
            actions.push(format!("ADD GENERATED {when} AS IDENTITY ({name} {})", identity.options));
        } else if is_identity && was.identity.as_ref().is_some_and(|was| was.is_always != identity.is_always) {
            actions.push(format!("SET GENERATED {when}"));
        }
    }

    let (destination, name) = (table.destination(), Quoted::new(&column.name));
    for action in actions {
        let sql = format!("ALTER TABLE {destination} ALTER {name} {action}");
        if action.starts_with("SET DEFAULT") {
            let sql = confine_constants(subscriber, &action, sql).await?;
            make_if_known(subscriber, "default of", &format!("{}.{}", table.shown(), column.name), &sql).await?;
        } else if action == "SET NOT NULL" {
            // It looks for a proof in the table's checks, which runs their functions.
            subscriber.run(&owner_of(subscriber, table).await?.script(&sql)).await?;
        } else {
            subscriber.run(&sql).await?;
        }
    }
    Ok(())
}
