//! A table that several publishers feed, each under its own value of an `origin_column`.
//!
//! Each subscription stores its own definition, and the table is the [`union`] of them all: it has every column that
//! any has, in a type that holds the values of each, and only the constraints that all have. Columns are matched by
//! name, since their numbers mean something on one publisher alone.
//!
//! So a migration reaches the table in steps. The first publisher that renames a column adds the new one, each moves
//! its own values over, and the last drops the old one. A definition that has left its publication still counts, since
//! its rows stay.

use pg_cdc_protocol::documents::{Column, Definition, Fills, Form, NeedKind, Part};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::{ArticleId, ColumnNumber};
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use tracing::info;

use super::archive::is_key;
use super::columns::{self, Rows};
use super::conversion::common_type;
use super::parts::Plan;
use super::replica::Replica;
use crate::connections::Connections;
use crate::destination::{Found, missing_table, printed, share_of};

/// No column of the publisher's has it.
const ORIGIN: ColumnNumber = ColumnNumber(0);

/// Gives a definition the origin `column`, and takes away what one publisher cannot say for all rows.
pub fn add_origin(table: &mut Definition, column: &str, value: &str) -> Result<()> {
    if table.columns.iter().any(|published| published.name == column) {
        let message = format!("{} has a column {column:?}, which is the subscription's origin_column", table.shown());
        let hint = "Rename it on the publisher, or leave it out with cdc.alter_article().";
        return Err(Error::new(&SqlState::DUPLICATE_COLUMN, message)
            .hint(hint)
            .in_table(table.shown())
            .needing_snapshot());
    }
    for published in &mut table.columns {
        (published.default, published.is_default_left, published.identity) = (None, false, None);
        published.sequences.clear();
    }
    let (name, type_name) = (column.into(), "text".into());
    table.columns.insert(0, Column { number: ORIGIN, name, type_name, is_not_null: true, ..Column::default() });
    if !table.key.is_empty() {
        table.key.insert(0, ORIGIN);
    }
    table.parts.retain(|part| part.is_unique || part.kind != "key");
    for body in table.parts.iter_mut().filter(|part| part.is_unique).flat_map(|part| &mut part.body) {
        *body = body.replacen('(', &format!("({}, ", Quoted::new(column)), 1);
    }
    for used in &mut table.types {
        if let Form::Domain(domain) = &mut used.form {
            (domain.is_not_null, domain.default, domain.checks) = Default::default();
        }
    }
    table.needs.retain(|need| need.kind != NeedKind::Sequence);
    (table.foreign_keys, table.parents, table.partition_key, table.partitions) = Default::default();
    table.origin = Some(value.into());
    Ok(())
}

/// The definitions that other subscriptions have for this table.
pub async fn others(connections: &Connections, table: &Definition) -> Result<Vec<Definition>> {
    if table.origin.is_none() {
        return Ok(Vec::new());
    }
    let sql = "SELECT to_json(ARRAY(
                   SELECT definition FROM (SELECT state->'definition' AS definition FROM pgcdc.articles
                                           WHERE subscription <> $1::uuid AND coalesce(destination, $2) = $2 OFFSET 0) a
                   WHERE (definition->>'schema', definition->>'name') = ($3, $4) AND definition->>'origin' IS NOT NULL
                   ORDER BY definition->>'origin'))";
    let Connections { subscriber, subscription, .. } = connections;
    subscriber.read(sql, &[&subscription.id, table.destination().as_str(), &table.schema, &table.name]).await
}

/// The table that holds the rows of all these. It has the name and the needs of `ours`.
fn union(all: &[&Definition], ours: &Definition) -> Definition {
    let mut table = Definition { columns: Vec::new(), parts: Vec::new(), key: Vec::new(), ..ours.clone() };
    for column in all.iter().flat_map(|one| &one.columns) {
        let alike: Vec<_> = all.iter().flat_map(|one| one.columns.iter().find(|it| it.name == column.name)).collect();
        let is_everywhere =
            |holds: &dyn Fn(&Column) -> bool| alike.len() == all.len() && alike.iter().all(|it| holds(it));
        let is_generated = is_everywhere(&|it| it.generated == column.generated && it.type_name == column.type_name);
        if table.columns.iter().any(|it| it.name == column.name) || column.generated.is_some() && !is_generated {
            continue;
        }
        let is_collated = alike.iter().all(|it| it.collate == column.collate);
        table.columns.push(Column {
            number: ColumnNumber(table.columns.len() as i16),
            type_name: common_type(&alike.iter().map(|it| it.type_name.as_str()).collect::<Vec<_>>()).into(),
            type_id: (1, 0),
            collate: if is_collated { column.collate.clone() } else { String::new() },
            is_not_null: is_everywhere(&|it| it.is_not_null),
            ..column.clone()
        });
    }

    // An expression may not fit a column that has become text.
    let is_retyped = |one: &&Definition| {
        let is_text = |it: &Column| table.columns.iter().any(|ours| ours.name == it.name && ours.type_name == "text");
        one.columns.iter().any(|it| is_text(it) && it.type_name != "text" && !it.type_name.starts_with("character"))
    };
    let is_plain = |part: &Part| part.kind != "check" && part.body.iter().all(|body| body.matches('(').count() == 1);
    let is_common = |part: &&Part| {
        let is_same = |it: &Part| (&it.kind, it.is_unique, &it.body) == (&part.kind, part.is_unique, &part.body);
        all.iter().all(|one| one.parts.iter().any(is_same)) && (is_plain(part) || !all.iter().any(is_retyped))
    };
    let mut parts: Vec<_> = all.first().iter().flat_map(|first| &first.parts).filter(is_common).cloned().collect();
    for one in all.iter().filter(|one| !one.key.is_empty()) {
        let names: Vec<_> = one.key.iter().flat_map(|&number| one.column(number)).map(|it| it.name.as_str()).collect();
        let body = Some(format!("USING btree ({})", list(names.iter().map(|name| Quoted::new(name)))));
        if !parts.iter().any(|part| is_key(part, one) || part.body == body) {
            let name = format!("{}_{}_idx", table.name, names.join("_"));
            let name = name[..name.floor_char_boundary(63)].into();
            parts.push(Part { name, kind: "index".into(), is_unique: false, print: String::new(), body });
        }
    }
    parts.iter_mut().for_each(|part| part.print = format!("{} {} {:?}", part.kind, part.is_unique, part.body));
    Definition { parts, ..table }
}

/// Takes a table with rows from one union to another.
async fn reshape(connections: &Connections, id: ArticleId, from: &Definition, to: &Definition) -> Result<()> {
    let subscriber = &connections.subscriber;
    let mut from = from.clone();
    from.match_by_name(to);
    let (plan, found) = (Plan::new(id, &from, to), find(connections, to).await?);
    plan.remove(subscriber).await?;
    columns::reshape(subscriber, found, (&from, to), Rows::Kept(&Fills::new()), &[]).await?;
    plan.add(subscriber).await
}

async fn find(connections: &Connections, table: &Definition) -> Result<Found> {
    Found::read(&connections.subscriber, &table.destination()).await?.ok_or_else(|| missing_table(table.shown()))
}

/// Takes our rows from the `old` definition, if we had one, to the `new`, and the table along with them.
pub async fn follow(
    connections: &Connections,
    id: ArticleId,
    (old, new): (Option<&Definition>, &Definition),
    fills: &Fills,
) -> Result<()> {
    let others = others(connections, new).await?;
    let with = |ours: &[Option<&Definition>]| {
        let mut all: Vec<_> = others.iter().chain(ours.iter().copied().flatten()).collect();
        all.sort_by_key(|one| &one.origin);
        union(&all, new)
    };
    if old.is_none() && others.is_empty() {
        return adopt(connections, id, new).await;
    }
    let (before, during, after) = (with(&[old]), with(&[old, Some(new)]), with(&[Some(new)]));
    reshape(connections, id, &before, &during).await?;
    if let Some(old) = old {
        move_values(connections, (old, new), &after, fills).await?;
    }
    reshape(connections, id, &during, &after).await
}

/// For a table that no subscription has made. If it lacks the origin column, it gets that, and keys that start with it.
async fn adopt(connections: &Connections, id: ArticleId, new: &Definition) -> Result<()> {
    let (subscriber, found) = (&connections.subscriber, find(connections, new).await?);
    let Some((column, value)) = new.columns.first().zip(new.origin.as_ref()) else { return Ok(()) };
    if found.column(&column.name).is_some() {
        return Ok(());
    }
    let (table, name, value) = (new.destination(), Quoted::new(&column.name), escape_literal(value));
    let addition = format!(
        "ALTER TABLE {table} ADD {name} text NOT NULL DEFAULT {value}; ALTER TABLE {table} ALTER {name} DROP DEFAULT"
    );
    subscriber.run(&found.owner.script(&addition)).await?;
    let keys = Definition { parts: new.parts.iter().filter(|part| part.is_unique).cloned().collect(), ..new.clone() };
    Plan::new(id, &keys, &Definition { parts: Vec::new(), ..new.clone() }).remove(subscriber).await?;
    Plan::new(id, &Definition::default(), &keys).add(subscriber).await
}

/// Does to our rows what the publisher's DDL has done to its own. The table is about to become `after`.
async fn move_values(
    connections: &Connections,
    (old, new): (&Definition, &Definition),
    after: &Definition,
    fills: &Fills,
) -> Result<()> {
    let found = find(connections, new).await?;
    let writable = |name: &str| found.column(name).filter(|column| !column.is_generated);
    let mut assignments = Vec::new();
    for (column, target) in new.columns.iter().filter_map(|column| Some((column, writable(&column.name)?))) {
        let value = match old.column(column.number) {
            Some(was) if was.name == column.name || found.column(&was.name).is_none() => continue,
            Some(was) => format!("{}::{}", printed(Quoted::new(&was.name)), target.type_name),
            None => match fills.get(&column.name).cloned().flatten() {
                Some(fill) => escape_literal(&fill),
                None if old.columns.iter().any(|was| was.name == column.name) => "NULL".into(),
                None => continue,
            },
        };
        assignments.push(format!("{} = {value}", Quoted::new(&column.name)));
    }
    let has = |table: &Definition, name: &str| table.columns.iter().any(|column| column.name == name);
    let vacated =
        old.columns.iter().filter(|was| !has(new, &was.name) && has(after, &was.name) && writable(&was.name).is_some());
    assignments.extend(vacated.map(|was| format!("{} = NULL", Quoted::new(&was.name))));
    if assignments.is_empty() {
        return Ok(());
    }
    let update = format!("UPDATE {} SET {} WHERE {}", found.rows(&new.destination()), list(assignments), share_of(new));
    connections.subscriber.run(&found.owner.script(&update)).await
}

/// Takes out of `found` the columns that are there for other publishers alone, and so are not the subscriber's own.
pub async fn hide_others(connections: &Connections, found: &mut Found, ours: &Definition) -> Result<()> {
    let others = others(connections, ours).await?;
    let has = |table: &Definition, name: &str| table.columns.iter().any(|column| column.name == name);
    found.columns.retain(|column| has(ours, &column.name) || !others.iter().any(|other| has(other, &column.name)));
    Ok(())
}

/// Whether `new` is a rename that the table cannot follow, since others feed it under one of the two names.
pub async fn is_move(connections: &Connections, old: &Definition, new: &Definition) -> Result<bool> {
    Ok(old.destination() != new.destination()
        && !(others(connections, old).await?.is_empty() && others(connections, new).await?.is_empty()))
}

impl Replica {
    /// Takes an article's rows out of its table, and forgets it. The last to leave drops the table, if that is empty.
    pub(super) async fn leave(&mut self, connections: &Connections, id: ArticleId) -> Result<()> {
        let subscriber = &connections.subscriber;
        let Some(ours) = self.tables.get(id).map(|copy| copy.definition.clone()) else { return Ok(()) };
        let name = ours.destination();
        if let Some(found) = Found::read(subscriber, &name).await?.filter(|_| !ours.operations.keep_rows()) {
            self.own_rows.before_removal(subscriber, &self.tables, id, None).await?;
            subscriber.run("SET LOCAL enable_seqscan = on").await?;
            subscriber.run(&found.owner.script(&format!("DELETE FROM {}", found.share(&ours)))).await?;
            let others = others(connections, &ours).await?;
            let mut all: Vec<_> = others.iter().collect();
            let after = union(&all, &ours);
            all.insert(all.partition_point(|other| other.origin < ours.origin), &ours);
            if !others.is_empty() {
                reshape(connections, id, &union(&all, &ours), &after).await?;
            } else if found.has_rows(subscriber, &name).await?
                || subscriber.try_to(&format!("DROP TABLE {name}")).await?.is_err()
            {
                info!("{} stays on the subscriber, though no publisher feeds it", ours.shown());
            }
        }
        self.own_rows.set_count(id, None);
        self.tables.remove(id);
        Ok(())
    }
}
