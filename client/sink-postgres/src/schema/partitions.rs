//! A partitioned table's partitions.
//!
//! Rows go through the table itself, so it holds them whatever partitions it has. A table that is not partitioned on
//! the subscriber, or by another key, stays as it is. Where the keys agree it gets each partition that overlaps none of
//! its own.

use pg_cdc_protocol::documents::{Definition, Part, Partition};
use pg_cdc_protocol::name::{Quoted, numbered};
use pg_cdc_protocol::{ArticleId, RelationId};
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_sandbox::Owner;
use serde::Deserialize;
use serde_json::json;
use tracing::info;

use super::ddl::{move_to, provide_schema};
use super::generated::outline;
use super::parts::Plan;
use crate::destination::{Found, owner_of};

/// Table `$1` and its partitions.
const TREE: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('schema', nspname, 'name', relname, 'parent', parentrelid,
                                 'bound', pg_get_expr(relpartbound, c.oid), 'key', pg_get_partkeydef(c.oid))
        FROM pg_partition_tree($1::regclass) JOIN pg_class c ON c.oid = relid::oid
        JOIN pg_namespace n ON n.oid = relnamespace ORDER BY level))";

/// The columns and checks of table `$1`, in the layout `$2`.
const LAID_OUT: &str = "
    SELECT to_json(array_to_string(ARRAY(
        SELECT concat_ws(' ', quote_ident(attname), format_type(atttypid, atttypmod),
                         'COLLATE ' || nullif(attcollation, 0::oid)::regcollation::text,
                         CASE WHEN attnotnull THEN 'NOT NULL' END,
                         'GENERATED ALWAYS AS (' || coalesce(
                             own->>1, CASE WHEN attgenerated <> '' THEN pg_get_expr(adbin, adrelid) END) || ') STORED')
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        LEFT JOIN json_array_elements($2::json) WITH ORDINALITY layout(own, place) ON own->>0 = attname::text
        WHERE attrelid = $1::regclass::oid AND attnum > 0 AND NOT attisdropped ORDER BY place, attnum
    ) || ARRAY(
        SELECT format('CONSTRAINT %I %s', conname, pg_get_constraintdef(oid)) FROM pg_constraint
        WHERE conrelid = $1::regclass::oid AND contype = 'c'), ', '))";

#[derive(Clone, Deserialize)]
struct Member {
    schema: String,
    name: String,
    parent: Option<String>,
    bound: Option<String>,
    key: Option<String>,
}

impl Member {
    fn quoted(&self) -> Quoted {
        Quoted::qualified(&self.schema, &self.name)
    }
}

/// The subscriber's table, with its partitions after it. Empty unless it is partitioned.
struct Tree(Vec<Member>);

impl Tree {
    async fn read(subscriber: &Session, table: &Definition) -> Result<Self> {
        Ok(Self(subscriber.read(TREE, &[table.destination().as_str()]).await?))
    }

    /// A partition has the publisher's name, or a `spare_name` where that was taken.
    fn find(&self, table: &Definition, id: u32) -> Option<&Member> {
        let partition = table.partitions.get(&id)?;
        let (schema, marker) = (schema_of(table, partition), format!("_{id}"));
        let is_spare = |name: &str| {
            let turn = name.rsplit_once(&marker).map(|(_, rest)| rest.trim_start_matches('_').parse().unwrap_or(1));
            turn.is_some_and(|turn| name == spare_name(&partition.name, id, turn))
        };
        self.0
            .iter()
            .skip(1)
            .find(|member| member.schema == schema && (member.name == partition.name || is_spare(&member.name)))
    }
}

/// A partition's name with its OID on the publisher. From the second `turn` on, that is in it too.
fn spare_name(name: &str, id: u32, turn: u32) -> String {
    if turn < 2 { numbered(name, id) } else { numbered(&numbered(&name[..name.floor_char_boundary(40)], id), turn) }
}

/// One that is beside its table on the publisher is beside it here.
fn schema_of<'d>(table: &'d Definition, partition: &'d Partition) -> &'d str {
    if partition.schema == table.source_schema { &table.schema } else { &partition.schema }
}

/// A partition as a table that has just its own parts.
fn as_table(table: &Definition, partition: Option<&Partition>, member: &Member) -> Definition {
    Definition {
        schema: member.schema.clone(),
        name: member.name.clone(),
        columns: table.columns.clone(),
        needs: table.needs.clone(),
        parts: partition.map(|partition| partition.parts.clone()).unwrap_or_default(),
        ..Definition::default()
    }
}

/// The same partition in an earlier definition. That of another table has other OIDs.
fn counterpart<'d>(old: &'d Definition, new: &Definition, id: u32) -> Option<(u32, &'d Partition)> {
    let partition = new.partitions.get(&id)?;
    if old.is_of_same_table(new) {
        return old.partitions.get(&id).map(|was| (id, was));
    }
    let is_namesake = |was: &Partition| (&was.schema, &was.name) == (&partition.schema, &partition.name);
    old.partitions.iter().find(|(_, was)| is_namesake(was)).map(|(&id, was)| (id, was))
}

/// Whether a table above a partition has this index too. Making it there attaches the partition's, and builds nothing.
fn is_adopted(part: &Part, table: &Definition, partition: &Partition) -> bool {
    let parent_of = |partition: &&Partition| table.partitions.get(&partition.parent.0);
    let between = std::iter::successors(parent_of(&partition), parent_of).flat_map(|above| &above.parts);
    between.chain(&table.parts).any(|above| (above.is_unique, &above.body) == (part.is_unique, &part.body))
}

/// What comes before the columns change: partitions and their parts go, or are renamed.
pub async fn remove(subscriber: &Session, article: ArticleId, old: &Definition, new: &Definition) -> Result<()> {
    if old.partitions.is_empty() || (&old.partitions, &old.source_schema) == (&new.partitions, &new.source_schema) {
        return Ok(());
    }
    let (tree, mut moves) = (Tree::read(subscriber, new).await?, Vec::new());
    let mut gone = old.partitions.clone();
    // The table has been moved already, and has left its partitions where they were.
    let before = Definition {
        schema: if new.schema == new.source_schema { old.source_schema.clone() } else { old.schema.clone() },
        ..old.clone()
    };
    for (&id, partition) in &new.partitions {
        let Some((old_id, was)) = counterpart(old, new, id) else { continue };
        let Some(member) = tree.find(&before, old_id) else { continue };
        if was.bound != partition.bound && member.bound.as_ref() != Some(&partition.bound) {
            continue;
        }
        gone.remove(&old_id);
        if was.parts != partition.parts {
            let (mut from, to) = (as_table(old, Some(was), member), as_table(new, Some(partition), member));
            from.parts.retain(|part| to.parts.contains(part) || !is_adopted(part, new, partition));
            Plan::new(article, &from, &to).remove(subscriber).await?;
        }
        if tree.find(new, id).is_none_or(|found| found.quoted() != member.quoted()) {
            moves.push((id, partition, member));
        }
    }
    for (id, was) in gone {
        if let Some(member) = tree.find(&before, id).filter(|member| member.bound.as_ref() == Some(&was.bound)) {
            discard(subscriber, member).await?;
        }
    }
    for (id, partition, member) in moves {
        let schema = schema_of(new, partition);
        let name = free_name(subscriber, schema, &partition.name, id).await?;
        move_to(subscriber, "TABLE", (&member.schema, &member.name), (schema, &name)).await?;
    }
    Ok(())
}

/// Its rows have been deleted by now. One that the subscriber has built something on is only detached.
async fn discard(subscriber: &Session, member: &Member) -> Result<()> {
    let name = member.quoted();
    let Some((found, parent)) = Found::read(subscriber, &name).await?.zip(member.parent.as_ref()) else {
        return Ok(());
    };
    subscriber.run(&format!("LOCK {parent}, {name}")).await?;
    if !found.has_rows(subscriber, &name).await? && subscriber.try_to(&format!("DROP TABLE {name}")).await?.is_err() {
        let owner = Owner::find(subscriber, parent).await?.unwrap_or(found.owner);
        subscriber.run(&owner.script(&format!("ALTER TABLE {parent} DETACH PARTITION {name}"))).await?;
    }
    Ok(())
}

async fn free_name(subscriber: &Session, schema: &str, name: &str, id: u32) -> Result<String> {
    let sql = "SELECT to_json(to_regclass($1) IS NULL AND to_regtype($1) IS NULL)";
    provide_schema(subscriber, schema).await?;
    let (mut candidate, mut turn) = (name.to_owned(), 0);
    while !subscriber.read::<bool>(sql, &[Quoted::qualified(schema, &candidate).as_str()]).await? {
        turn += 1;
        candidate = spare_name(name, id, turn);
    }
    Ok(candidate)
}

/// Makes the partitions that the subscriber lacks, other than those that it has had the chance to get from `old`.
pub async fn add(subscriber: &Session, old: Option<&Definition>, new: &Definition) -> Result<()> {
    let is_new = |id| old.is_none_or(|old| counterpart(old, new, id).is_none());
    if !new.partitions.keys().any(|&id| is_new(id)) {
        return Ok(());
    }
    let (tree, owner) = (Tree::read(subscriber, new).await?, owner_of(subscriber, new).await?);
    let mut parents = Vec::from_iter(tree.0.first().map(|root| (new.relation, &new.partition_key, root.clone())));
    while let Some((parent_id, key, parent)) = parents.pop() {
        if key.is_none() || key.as_deref().map(outline) != parent.key.as_deref().map(outline) {
            continue;
        }
        for (&id, partition) in new.partitions.iter().filter(|(_, partition)| partition.parent == parent_id) {
            let member = match tree.find(new, id) {
                None if is_new(id) => {
                    create(subscriber, &owner, &parent, (id, schema_of(new, partition), partition)).await?
                }
                found => found.cloned(),
            };
            parents.extend(member.map(|member| (RelationId(id), &partition.partition_key, member)));
        }
    }
    Ok(())
}

/// ATTACH waits for no reader of the parent, and can be left to an owner who may not create in the schema.
async fn create(
    subscriber: &Session,
    owner: &Owner,
    parent: &Member,
    (id, schema, partition): (u32, &str, &Partition),
) -> Result<Option<Member>> {
    let name = free_name(subscriber, schema, &partition.name, id).await?;
    let (table, parent) = (Quoted::qualified(schema, &name), parent.quoted());
    let columns = match &partition.layout {
        Some(layout) if owner.is_trusted || !owner.has_code => {
            subscriber.read(LAID_OUT, &[parent.as_str(), &json!(layout).to_string()]).await?
        }
        _ => format!("LIKE {parent} INCLUDING CONSTRAINTS INCLUDING DEFAULTS INCLUDING GENERATED INCLUDING STORAGE"),
    };
    let attachment = owner.script(&format!("ALTER TABLE {parent} ATTACH PARTITION {table} {}", partition.bound));
    let mut failure = None;
    // Its own key may read a column that is not published.
    for key in partition.partition_key.iter().map(Some).chain([None]) {
        let partitioning = key.map(|key| format!("PARTITION BY {key}")).unwrap_or_default();
        let sql = format!(
            "CREATE TABLE {table} ({columns}) {partitioning}; ALTER TABLE {table} OWNER TO {}; {attachment}",
            owner.name()
        );
        match subscriber.try_to(&sql).await? {
            Ok(()) => {
                return Ok(Some(Member { schema: schema.into(), name, parent: None, bound: None, key: key.cloned() }));
            }
            Err(error) => failure = Some(error),
        }
    }
    failure.inspect(|error| info!("the rows of {} go to the subscriber's own partitions: {error:#}", partition.name));
    Ok(None)
}

/// Fails unless each partition that generates a column in a way of its own does so on the subscriber too.
pub async fn check_expressions(subscriber: &Session, table: &Definition) -> Result<()> {
    for (&id, partition) in &table.partitions {
        for (name, expression) in partition.layout.iter().flatten() {
            let Some(column) = table.columns.iter().find(|it| it.name == *name && it.generated != *expression) else {
                continue;
            };
            let member = Tree::read(subscriber, table).await?.find(table, id).map(Member::quoted);
            let sql = "SELECT to_json(pg_get_expr(adbin, adrelid)) FROM pg_attrdef
                       JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
                       WHERE adrelid = to_regclass($1)::oid AND attname::text = $2 AND attgenerated <> ''";
            let member = member.unwrap_or_else(|| table.destination());
            let own: Option<String> = subscriber.read(sql, &[member.as_str(), name]).await?;
            if own.as_deref().map(outline) != expression.as_deref().map(outline) {
                let message =
                    format!("partition {} generates column {:?} in a way of its own", partition.name, column.name);
                let hint = "Give the subscriber that partition, which takes PostgreSQL 16, or leave the column out \
                            with cdc.alter_article().";
                return Err(Error::new(&SqlState::INVALID_COLUMN_DEFINITION, message)
                    .hint(hint)
                    .in_table(table.shown()));
            }
        }
    }
    Ok(())
}

/// What comes after the rows and the table's own parts.
pub async fn add_parts(subscriber: &Session, article: ArticleId, old: &Definition, new: &Definition) -> Result<()> {
    let had = |id| counterpart(old, new, id).map(|(_, was)| was);
    let mut changed: Vec<_> = new.partitions.iter().filter(|(_, partition)| !partition.parts.is_empty()).collect();
    changed.retain(|&(&id, partition)| had(id).is_none_or(|was| was.parts != partition.parts));
    if changed.is_empty() {
        return Ok(());
    }
    let tree = Tree::read(subscriber, new).await?;
    for (&id, partition) in changed {
        if let Some(member) = tree.find(new, id) {
            let (from, to) = (as_table(old, had(id), member), as_table(new, Some(partition), member));
            Plan::new(article, &from, &to).add(subscriber).await?;
        }
    }
    Ok(())
}
