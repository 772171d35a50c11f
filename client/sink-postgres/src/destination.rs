//! A table on the subscriber, checked against the article that feeds it.

use std::collections::HashMap;

use pg_cdc_protocol::documents::{Definition, KeyDigester, NeedKind, Operations};
use pg_cdc_protocol::name::{Quoted, list};
use pg_cdc_protocol::type_name::holds;
use pg_cdc_protocol::{RelationId, Row, Table, Value};
use pgcdc_connection::Session;
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_pgcopy::relay::Format;
use pgcdc_sandbox::{OWNER, Owner, UntrustedCode};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::json;
use tokio_postgres::types::Type;

use crate::deferrable::Deferrable;

/// How much of a value an error shows.
const SHOWN_BYTES: usize = 100;

/// Changes with all that we rely on in table `c` of `pg_class`.
const STAMP: &str = "hashtextextended(concat(c.relpersistence, ARRAY(
    SELECT (attname, atttypid, format_type(atttypid, atttypmod), attidentity, attgenerated)
    FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 ORDER BY attnum
), ARRAY(
    SELECT (m.oid, relowner, relhasrules, relchecks, ARRAY(
        SELECT (tgfoid, tgenabled, tgconstraint) FROM pg_trigger
        WHERE relhastriggers AND tgrelid = m.oid AND (tgenabled <> 'O' OR tgisinternal
                                                      OR current_setting('session_replication_role') <> 'replica')
        ORDER BY tgname))
    FROM pg_class m WHERE m.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))
    ORDER BY m.oid)), 0)";

/// A trigger, foreign key or rule of the table with OID `$1` that only `session_replication_role` turns on or off.
const NEEDS_REPLICA_ROLE: &str = "
    SELECT to_json(min(name))
    FROM (SELECT $1::oid UNION SELECT relid FROM pg_partition_tree($1::oid)) tree(id), LATERAL (
        SELECT CASE WHEN tgisinternal THEN pg_describe_object('pg_constraint'::regclass, tgconstraint, 0)
                    ELSE pg_describe_object(tableoid, oid, 0) END
        FROM pg_trigger WHERE tgrelid = id AND tgenabled IN ('O', 'R')
        UNION ALL
        SELECT pg_describe_object(tableoid, oid, 0) FROM pg_rewrite WHERE ev_class = id AND ev_enabled IN ('O', 'R')
    ) objects(name)";

pub struct Destination {
    pub oid: u32,
    pub name: Quoted,
    /// The name with ONLY, unless it is partitioned and so has no rows of its own.
    pub rows: String,
    pub is_partitioned: bool,
    pub owner: Owner,
    /// COPY would pass them over.
    pub has_rules: bool,
    pub deferrables: Vec<Deferrable>,
    /// The article's columns, in the order of its rows.
    pub columns: Vec<Column>,
    /// The columns that only the subscriber has.
    pub extra_columns: Vec<Quoted>,
    /// The same without their quotes.
    pub extra_names: Vec<String>,
    pub has_key: bool,
    pub operations: Operations,
    /// In a table that other publishers feed too, the condition for the article's rows.
    pub share: Option<String>,
    /// tokio-postgres knows the types of all its columns without asking the server.
    pub has_known_types: bool,
    stamp: i64,
    table: Table,
}

pub struct Column {
    pub name: Quoted,
    /// Without domain or modifier, since a cast to `varchar(n)` would cut a value short without a word.
    /// A wider type than the publisher's keeps its modifier, which decides how a value prints.
    pub base_type: String,
    pub is_wider: bool,
    /// The schema of the `=` that indexes of this very type use.
    pub equality: Option<Quoted>,
    pub is_identity_always: bool,
    /// In the key; or, where there is none, any column.
    pub identifies: bool,
    /// Someone has made a cast from `varchar` to its type, which would take the place of the input function.
    is_recast: bool,
    /// Its type is a lesser role's enum, in a table without a sandbox. That role could give the name to a domain,
    /// or make a cast, so statements do without either.
    pub is_nameless: bool,
    /// Its `base_type` belongs to a lesser role.
    pub has_untrusted_base: bool,
}

impl Column {
    /// What gives a parameter or a constant its type.
    pub fn cast(&self) -> String {
        if self.is_nameless { String::new() } else { format!("::{}", self.base_type) }
    }

    /// Has its type's input function read an expression of type `varchar`.
    pub fn input(&self, varchar: &str) -> String {
        match (self.is_recast, self.is_array()) {
            (false, _) => format!("{varchar}::{}", self.base_type),
            (true, false) => format!("(ARRAY[{varchar}]::text::{}[])[1]", self.base_type),
            (true, true) => format!("{varchar}::text::{}", self.base_type),
        }
    }

    /// The text that such an expression's value has once it is in the column.
    pub fn as_printed(&self, varchar: &str) -> String {
        if self.is_wider { printed(self.input(varchar)) } else { varchar.into() }
    }

    pub fn is_array(&self) -> bool {
        self.base_type.ends_with("[]")
    }
}

/// Whatever the subscriber has under a table's name.
#[derive(Deserialize)]
pub struct Found {
    pub oid: u32,
    pub is_partitioned: bool,
    is_logged: bool,
    stamp: i64,
    pub owner: Owner,
    has_rules: bool,
    pub columns: Vec<FoundColumn>,
}

#[derive(Deserialize)]
pub struct FoundColumn {
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub base_type: String,
    base_oid: u32,
    is_recast: bool,
    has_untrusted_type: bool,
    has_untrusted_base: bool,
    pub is_generated: bool,
    pub is_identity: bool,
    is_identity_always: bool,
    equality_schema: Option<String>,
}

impl Found {
    pub async fn read(subscriber: &Session, name: &Quoted) -> Result<Option<Self>> {
        let sql = include_str!("destination.sql").replace("{stamp}", STAMP).replace("{owner}", OWNER);
        subscriber.read_often(&sql, &[name.as_str()]).await
    }

    pub fn column(&self, name: &str) -> Option<&FoundColumn> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn rows(&self, name: &Quoted) -> String {
        format!("{}{name}", if self.is_partitioned { "" } else { "ONLY " })
    }

    pub async fn has_rows(&self, subscriber: &Session, name: &Quoted) -> Result<bool> {
        Ok(self.owner.count(subscriber, &format!("SELECT FROM {} LIMIT 1", self.rows(name))).await? > 0)
    }

    /// The same for the article's share of them. Until the table has its `origin_column`, that is all.
    pub fn share(&self, table: &Definition) -> String {
        let has_column = table.columns.first().is_some_and(|first| self.column(&first.name).is_some());
        format!(
            "{} WHERE {}",
            self.rows(&table.destination()),
            if has_column { share_of(table) } else { "true".into() }
        )
    }

    /// An unlogged table would lose its rows in a crash, and the position would not.
    pub fn check_kind(&self, shown: &str) -> Result<()> {
        if self.is_logged {
            return Ok(());
        }
        let message = format!("on the subscriber, {shown} is not a logged table, or has a partition that is not");
        Err(Error::new(&SqlState::WRONG_OBJECT_TYPE, message).in_table(shown.into()))
    }

    /// Refuses a table whose code would run when it should not, or with rights that its author lacks.
    pub async fn check_code(&self, subscriber: &Session, table: &Table) -> Result<()> {
        let written: Vec<_> = table.columns.iter().map(|column| column.name.as_str()).collect();
        if self.owner.is_trusted
            && let Some(code) = UntrustedCode::of_table(subscriber, self.oid, Some(&written)).await?
        {
            return Err(code.refusal(table.shown()));
        }
        if subscriber.is_denied_replica_role()
            && let Some(object) =
                subscriber.read::<Option<String>>(NEEDS_REPLICA_ROLE, &[&self.oid.to_string()]).await?
        {
            let message =
                format!("the agent may not set session_replication_role on the subscriber, which {object} needs");
            let hint = "Have a superuser run GRANT SET ON PARAMETER session_replication_role TO the agent's role. \
                        Where the service allows none, drop that object; a trigger or rule can also be disabled, \
                        or enabled ALWAYS, and pgcdc_read_only goes with read_only => false.";
            return Err(Error::new(&SqlState::INSUFFICIENT_PRIVILEGE, message).hint(hint).in_table(table.shown()));
        }
        Ok(())
    }
}

/// An expression for the text that the stream has for a value. A cast would spell a boolean otherwise, and could be a
/// user's. `IS NULL` would hold for a composite of NULLs.
pub fn printed(value: impl std::fmt::Display) -> String {
    format!("CASE WHEN num_nulls({value}) = 0 THEN concat({value}) END")
}

/// The condition for those of a table's rows that its article may touch.
pub fn share_of(table: &Definition) -> String {
    match table.origin.as_ref().zip(table.columns.first()) {
        Some((value, column)) => format!("{} = {}", Quoted::new(&column.name), escape_literal(value)),
        None => "true".into(),
    }
}

/// Whether a column of the subscriber's type `own` can take the values of a `published` one. Where a table has rows
/// that a change of type did not reach, a column may have had to become text.
pub fn can_take(own: &str, published: &str, table: &Definition) -> bool {
    holds(own, published) || own == "text" && (table.operations.keep_rows() || table.origin.is_some())
}

/// What we had read of a table no longer holds.
pub fn altered() -> Error {
    Error::restart("a table was altered on the subscriber")
}

pub fn missing_table(shown: String) -> Error {
    Error::new(&SqlState::UNDEFINED_TABLE, format!("the subscriber has no table {shown}")).in_table(shown)
}

/// The owner of a table that must be there, and that may be about to get its definition's code.
pub async fn owner_of(subscriber: &Session, table: &Definition) -> Result<Owner> {
    let owner = Owner::find(subscriber, table.destination().as_str()).await?;
    let owner = owner.ok_or_else(|| missing_table(table.shown()))?;
    Ok(Owner { has_code: owner.has_code || table.needs(NeedKind::Function).next().is_some(), ..owner })
}

impl Destination {
    /// An error where the subscriber has no table that can hold the article's rows as they are.
    pub async fn find(subscriber: &Session, definition: &Definition) -> Result<Self> {
        Self::find_as(subscriber, &definition.table(), Some(definition)).await
    }

    /// The same for rows that the stream has described as `table`. Without a `definition` they are no article's, and no
    /// position vouches for them.
    pub async fn find_as(subscriber: &Session, table: &Table, definition: Option<&Definition>) -> Result<Self> {
        let name = Quoted::qualified(&table.schema, &table.name);
        let found = Found::read(subscriber, &name).await?.ok_or_else(|| missing_table(table.shown()))?;
        if definition.is_some() {
            found.check_kind(&table.shown())?;
        }
        let ((), deferrables) =
            tokio::try_join!(biased; found.check_code(subscriber, table), Deferrable::read(subscriber, found.oid))?;
        Ok(Self { deferrables, ..Self::new(name, found, table, definition.unwrap_or(&Definition::default()))? })
    }

    /// For a table of the subscriber's that is only read, by the columns of `table`.
    pub async fn find_to_query(subscriber: &Session, table: &Table) -> Result<Self> {
        let name = Quoted::qualified(&table.schema, &table.name);
        let found = Found::read(subscriber, &name).await?.ok_or_else(altered)?;
        if found.owner.is_trusted
            && let Some(code) = UntrustedCode::of_table(subscriber, found.oid, None).await?
        {
            return Err(code.refusal(table.shown()));
        }
        Self::new(name, found, table, &Definition::default())
    }

    fn new(name: Quoted, mut found: Found, table: &Table, definition: &Definition) -> Result<Self> {
        found.columns.retain(|column| !column.is_generated);
        let is_trusted = found.owner.is_trusted;
        let has_known_types = found.columns.iter().all(|column| Type::from_oid(column.base_oid).is_some());

        let mismatch = |code, problem: String| {
            Error::new(code, format!("on the subscriber, {} {problem}", table.shown())).in_table(table.shown())
        };
        let mut columns = Vec::new();
        for column in &table.columns {
            let Some(place) = found.columns.iter().position(|found| found.name == column.name) else {
                return Err(mismatch(&SqlState::UNDEFINED_COLUMN, format!("has no writable column {:?}", column.name)));
            };
            let found = found.columns.remove(place);
            if !can_take(&found.type_name, &column.type_name, definition) {
                let problem = format!("has column {:?} as {}, not {}", column.name, found.type_name, column.type_name);
                return Err(mismatch(&SqlState::DATATYPE_MISMATCH, problem));
            }
            let is_wider = found.type_name != column.type_name;
            columns.push(Column {
                name: Quoted::new(&found.name),
                base_type: if is_wider { found.type_name } else { found.base_type },
                is_wider,
                equality: found.equality_schema.as_deref().map(Quoted::new),
                is_identity_always: found.is_identity_always,
                identifies: table.key.is_empty() || table.key.contains(&column.number),
                is_recast: found.is_recast,
                is_nameless: is_trusted && found.has_untrusted_type,
                has_untrusted_base: found.has_untrusted_base,
            });
        }
        let extra_columns = found.columns.iter().map(|column| Quoted::new(&column.name)).collect();
        let (rows, has_key) = (found.rows(&name), !table.key.is_empty());
        Ok(Self {
            oid: found.oid,
            name,
            rows,
            is_partitioned: found.is_partitioned,
            owner: found.owner,
            has_rules: found.has_rules,
            deferrables: Vec::new(),
            columns,
            extra_columns,
            extra_names: found.columns.into_iter().map(|column| column.name).collect(),
            has_key,
            operations: definition.operations.clone(),
            share: definition.origin.as_ref().map(|_| share_of(definition)),
            has_known_types,
            stamp: found.stamp,
            table: table.clone(),
        })
    }

    /// Keeps these tables as they are until the commit, and fails if someone has altered one since it was found.
    /// A narrower type would round values without a word. Only an error stops the statements that are already sent.
    pub async fn pin(subscriber: &Session, tables: &[&Self]) -> Result<()> {
        let lock = format!("LOCK {} IN ROW EXCLUSIVE MODE", list(tables.iter().map(|table| &table.rows)));
        let check = format!(
            "SELECT to_json(sum((SELECT 1 / ({STAMP} = stamp::bigint)::integer FROM pg_class c WHERE oid = name::regclass)))
             FROM json_each_text($1::json) stamps(name, stamp)"
        );
        let stamps =
            json!(HashMap::<_, _>::from_iter(tables.iter().map(|it| (it.name.as_str(), it.stamp)))).to_string();
        let stamps = [stamps.as_str()];
        match tokio::try_join!(biased; subscriber.run(&lock), subscriber.read_often::<IgnoredAny>(&check, &stamps)) {
            Err(error) if error.is(&SqlState::DIVISION_BY_ZERO) => Err(altered()),
            outcome => outcome.map(drop),
        }
    }

    /// A statement that inserts the rows of `sent`, whose columns `v1`, `v2`, … are the article's as `varchar`.
    pub fn insert_from(&self, sent: &str) -> String {
        let names = list(self.columns.iter().map(|column| &column.name));
        let names = if names.is_empty() { names } else { format!("({names})") };
        let values = list(self.columns.iter().zip(1..).map(|(column, number)| column.input(&format!("n.v{number}"))));
        format!("INSERT INTO {} {names} OVERRIDING SYSTEM VALUE SELECT {values} FROM {sent} n", self.name)
    }

    /// Checks all rows against its deferrable constraints.
    pub async fn recheck(&self, subscriber: &Session) -> Result<()> {
        for constraint in &self.deferrables {
            constraint.check(subscriber, self.oid, self.shown()).await?;
        }
        Ok(())
    }

    /// The fastest in which the article's rows can be copied into it.
    pub fn format(&self) -> Format {
        let types = self.table.columns.iter().zip(&self.columns);
        Format::between(types.map(|(theirs, ours)| {
            (&*theirs.type_name, if ours.is_wider { &*ours.base_type } else { &*theirs.type_name })
        }))
    }

    pub fn shown(&self) -> String {
        self.table.shown()
    }

    /// The publisher's table.
    pub fn source(&self) -> RelationId {
        self.table.relation
    }

    pub fn digester(&self) -> KeyDigester {
        KeyDigester::new(&self.table)
    }

    /// The names of the article's columns.
    pub fn published_names(&self) -> Vec<&str> {
        self.table.columns.iter().map(|column| column.name.as_str()).collect()
    }

    pub fn has_extra(&self, column: &str) -> bool {
        self.extra_names.iter().any(|name| name == column)
    }

    /// Adds the table to an error, and the row's key if it is known.
    pub fn blame(&self, error: Error, row: Option<Row>) -> Error {
        let error = error.in_table(self.table.shown());
        let Some(row) = row else { return error };
        let (names, values): (Vec<_>, Vec<_>) = (self.table.columns.iter().zip(&self.columns).zip(row.values()))
            .filter(|((_, column), _)| column.identifies)
            .map(|((published, _), value)| match value {
                Value::Text(text) if text.len() > SHOWN_BYTES => {
                    (&published.name, format!("{}...", String::from_utf8_lossy(&text[..SHOWN_BYTES])))
                }
                Value::Text(text) => (&published.name, String::from_utf8_lossy(text).into_owned()),
                Value::Bytea(bytes) => (&published.name, format!("{} bytes", bytes.len())),
                Value::Null | Value::Unchanged => (&published.name, "null".into()),
            })
            .unzip();
        error.in_row(format!("({})=({})", list(names), list(values)))
    }
}

/// A trigger or rule of the subscriber's can drop a row without an error.
pub fn all_inserted(sent: u64, inserted: u64) -> Result<u64> {
    if inserted == sent {
        return Ok(inserted);
    }
    let message = format!("a trigger or rule on the subscriber let in {inserted} of {sent} rows");
    Err(Error::new(&SqlState::TRIGGERED_ACTION_EXCEPTION, message))
}
