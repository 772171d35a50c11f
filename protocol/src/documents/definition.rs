//! An article's definition: what a subscriber needs to make its table.
//!
//! Types, expressions and bodies are SQL that the publisher's server printed. Names are bare, and are quoted here.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use super::operations::Operations;
use crate::name::{Quoted, list};
use crate::type_name::holds;
use crate::{ColumnNumber, FormatError, RelationId, Table};

/// An article's next definition, as the queue holds it.
#[derive(Deserialize)]
pub struct SchemaChange {
    pub version: u32,
    /// `None` for an article that has left the publication.
    pub definition: Option<Definition>,
    /// The name that such an article had.
    pub departed: Option<String>,
    /// It has left because its table was dropped.
    #[serde(default)]
    pub is_dropped: bool,
    #[serde(default)]
    pub fills: Fills,
}

impl SchemaChange {
    pub fn decode(json: &str) -> Result<Self, FormatError> {
        serde_json::from_str(json).map_err(|error| FormatError::Malformed(error.to_string()))
    }

    /// For a subscriber that cannot alter what it has: why the rows that it got under the `old` definition would be
    /// wrong under this one, if there is a reason. A column that has gone is none.
    pub fn obstacle(&self, old: &Definition) -> Option<&'static str> {
        let (new, had) = (self.definition.as_ref()?, old.table());
        if old.destination() != new.destination() || !old.is_of_same_table(new) {
            return Some("it has another name");
        } else if new.types.iter().any(|new| old.types.iter().any(|old| old.id == new.id && !new.prints_as(old))) {
            return Some("a type's values are spelt otherwise");
        }
        new.table().columns.iter().find_map(|has| match had.position(has.number).map(|place| &had.columns[place]) {
            Some(had) => {
                let is_same = (had.type_oid, had.typmod) == (has.type_oid, has.typmod);
                let keeps_values = had.name == has.name && (is_same || holds(&has.type_name, &had.type_name));
                (!keeps_values).then_some("a column has another name or type")
            }
            None => {
                let is_filled = self.fills.get(&has.name).is_some_and(Option::is_some);
                (is_filled || old.column(has.number).is_some()).then_some("its rows have values in a new column")
            }
        })
    }
}

/// By name, the values that the publisher's rows got in columns that were added with a default.
pub type Fills = HashMap<String, Option<String>>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Definition {
    /// OIDs and column numbers mean something only beside the same one.
    pub installation: String,
    pub relation: RelationId,
    /// The destination.
    pub schema: String,
    pub name: String,
    pub is_filtered: bool,
    pub key: Vec<ColumnNumber>,
    pub columns: Vec<Column>,
    pub parts: Vec<Part>,
    pub foreign_keys: Vec<ForeignKey>,
    /// The tables that it inherits from.
    pub parents: Vec<RelationId>,
    /// Each after those that it is made of.
    pub types: Vec<UserType>,
    pub needs: Vec<Need>,
    /// Release 0.1.0 had none of the rest.
    #[serde(default)]
    pub source_schema: String,
    /// It is an article because its schema is published.
    #[serde(default)]
    pub is_of_schema: bool,
    /// The options of CREATE COLLATION for the publisher's default one.
    pub locale: Option<String>,
    /// What follows PARTITION BY.
    pub partition_key: Option<String>,
    /// Those of all levels, by OID.
    #[serde(default)]
    pub partitions: BTreeMap<u32, Partition>,
    #[serde(default)]
    pub operations: Operations,
    /// Only in a subscriber's terms: its first column is an `origin_column`, and has this value in the article's rows.
    pub origin: Option<String>,
    /// Only in a subscriber's terms: other nodes write to the table too.
    #[serde(default)]
    pub is_two_way: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Partition {
    pub parent: RelationId,
    pub schema: String,
    pub name: String,
    /// FOR VALUES and so on, or DEFAULT.
    pub bound: String,
    pub partition_key: Option<String>,
    /// Those that it does not have from its parent.
    #[serde(default)]
    pub parts: Vec<Part>,
    /// Its columns in their order, each with its generation expression. `None` where they are as its parent's.
    pub layout: Option<Vec<(String, Option<String>)>>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Column {
    pub number: ColumnNumber,
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    /// Its OID and modifier, which tell a renamed type from another.
    pub type_id: (u32, i32),
    /// A COLLATE clause, or nothing.
    pub collate: String,
    pub is_not_null: bool,
    pub generated: Option<String>,
    /// The same for as long as that expression is, whatever is renamed.
    pub generated_print: Option<String>,
    pub default: Option<String>,
    /// It has a default that stays behind.
    pub is_default_left: bool,
    pub identity: Option<Identity>,
    /// Those that it owns, as a serial does.
    pub sequences: Vec<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub is_always: bool,
    pub sequence: String,
    pub options: String,
}

/// An index, or a constraint other than a foreign key.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Part {
    pub name: String,
    /// `index`, `check`, `primary key` or `key`.
    pub kind: String,
    pub is_unique: bool,
    /// The same for as long as its structure is, whatever is renamed.
    pub print: String,
    /// `None` for one that stays behind.
    pub body: Option<String>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ForeignKey {
    pub name: String,
    pub columns: Vec<ColumnNumber>,
    pub target: RelationId,
    pub target_columns: Vec<ColumnNumber>,
    pub options: String,
    pub is_valid: bool,
    /// Its last column is a range that must be covered.
    pub has_period: bool,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct UserType {
    pub id: u32,
    pub schema: String,
    pub name: String,
    #[serde(flatten)]
    pub form: Form,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
pub enum Form {
    Enum { labels: Vec<Label> },
    Composite { attributes: Vec<Attribute> },
    Range { base: String, options: String },
    Domain(Domain),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Label {
    pub id: u32,
    pub name: String,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Attribute {
    pub id: i16,
    pub name: String,
    #[serde(rename = "type")]
    pub type_name: String,
    pub collate: String,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Domain {
    pub base: String,
    pub collate: String,
    pub is_not_null: bool,
    pub default: Option<String>,
    /// By name. `None` for one that stays behind.
    pub checks: BTreeMap<String, Option<String>>,
}

/// An object other than a type that tables share.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Need {
    /// Its OID. Release 0.1.0 gave none, nor a `bare_name`.
    pub id: Option<u32>,
    pub schema: String,
    pub kind: NeedKind,
    #[serde(default)]
    pub bare_name: String,
    /// As SQL spells it, but for an extension's. A function's has its arguments' types.
    pub name: String,
    pub statement: String,
    /// The owner of a function that is not a superuser's.
    pub author: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NeedKind {
    Extension,
    Collation,
    Sequence,
    Function,
}

impl NeedKind {
    /// As DDL names it.
    pub fn keyword(self) -> &'static str {
        match self {
            Self::Extension => "extension",
            Self::Collation => "collation",
            Self::Sequence => "sequence",
            Self::Function => "function",
        }
    }
}

impl Definition {
    pub fn destination(&self) -> Quoted {
        Quoted::qualified(&self.schema, &self.name)
    }

    /// The destination for people to read.
    pub fn shown(&self) -> String {
        format!("{}.{}", self.schema, self.name)
    }

    pub fn column(&self, number: ColumnNumber) -> Option<&Column> {
        self.columns.iter().find(|column| column.number == number)
    }

    /// Its rows as they travel, without the generated columns.
    pub fn table(&self) -> Table {
        let columns = self.columns.iter().filter(|column| column.generated.is_none()).map(|column| {
            let Column { number, name, type_name, type_id: (type_oid, typmod), .. } = column.clone();
            crate::Column { number, name, type_name, type_oid, typmod }
        });
        let Self { relation, schema, name, key, .. } = self;
        Table {
            relation: *relation,
            schema: schema.clone(),
            name: name.clone(),
            columns: columns.collect(),
            key: key.clone(),
        }
    }

    /// Whether its rows can hold a `regclass`, a `regtype` or the like.
    pub fn names_objects(&self) -> bool {
        let parts = self.types.iter().flat_map(|used| match &used.form {
            Form::Enum { .. } => Vec::new(),
            Form::Composite { attributes } => attributes.iter().map(|attribute| &attribute.type_name).collect(),
            Form::Range { base, .. } | Form::Domain(Domain { base, .. }) => vec![base],
        });
        let mut types = self.columns.iter().map(|column| &column.type_name).chain(parts);
        types.any(|name| name.starts_with("reg") && !name.contains('.'))
    }

    /// The checks of the table and of its domains, as the publisher prints them, and each domain's NOT NULL.
    pub fn checks(&self) -> Vec<String> {
        let mut checks: Vec<_> =
            self.parts.iter().filter(|part| part.kind == "check").flat_map(|part| part.body.clone()).collect();
        for used in &self.types {
            if let Form::Domain(domain) = &used.form {
                checks.extend(domain.checks.values().flatten().cloned());
                checks.extend(domain.is_not_null.then(|| format!("{} NOT NULL", used.name)));
            }
        }
        checks
    }

    /// The SQL of its types, checks, indexes and partition keys, in which to look for names.
    pub fn code(&self) -> String {
        let mut sql: Vec<_> =
            self.types.iter().map(|used| used.qualified_name().to_string()).chain(self.checks()).collect();
        let parts = self.parts.iter().chain(self.partitions.values().flat_map(|partition| &partition.parts));
        sql.extend(parts.flat_map(|part| part.body.clone()));
        sql.extend(self.partitions.values().flat_map(|partition| partition.partition_key.clone()));
        sql.extend(self.partition_key.clone());
        sql.join(" ")
    }

    /// That, and the expressions of its generated columns.
    pub fn code_with_generated(&self) -> String {
        format!("{} {}", self.code(), list(self.columns.iter().flat_map(|column| &column.generated)))
    }

    pub fn needs(&self, kind: NeedKind) -> impl Iterator<Item = &Need> {
        self.needs.iter().filter(move |need| need.kind == kind)
    }

    /// Each piece of SQL in it that can name another object.
    pub fn sql_mut(&mut self) -> Vec<&mut String> {
        let mut sql = Vec::from_iter(&mut self.partition_key);
        for Column { type_name, collate, generated, default, .. } in &mut self.columns {
            sql.extend([type_name, collate].into_iter().chain(generated).chain(default));
        }
        sql.extend(self.parts.iter_mut().flat_map(|part| &mut part.body));
        for Partition { partition_key, parts, layout, .. } in self.partitions.values_mut() {
            sql.extend(parts.iter_mut().flat_map(|part| &mut part.body).chain(partition_key));
            sql.extend(layout.iter_mut().flatten().flat_map(|(_, expression)| expression));
        }
        for used in &mut self.types {
            match &mut used.form {
                Form::Enum { .. } => {}
                Form::Composite { attributes } => sql.extend(attributes.iter_mut().map(|it| &mut it.type_name)),
                Form::Range { base, options } => sql.extend([base, options]),
                Form::Domain(Domain { base, default, checks, .. }) => {
                    sql.extend([base].into_iter().chain(default).chain(checks.values_mut().flatten()));
                }
            }
        }
        for Need { name, statement, .. } in self.needs.iter_mut().filter(|need| need.kind == NeedKind::Function) {
            sql.extend([name, statement]);
        }
        sql
    }

    pub fn is_of_same_table(&self, other: &Self) -> bool {
        (&self.installation, self.relation) == (&other.installation, other.relation)
    }

    /// Takes on the numbers and prints of another table's definition, wherever the names and the SQL are the same.
    pub fn match_by_name(&mut self, other: &Self) {
        for (column, unmatched) in self.columns.iter_mut().zip((i16::MIN..0).map(ColumnNumber)) {
            let namesake = other
                .columns
                .iter()
                .find(|namesake| namesake.name == column.name && namesake.generated == column.generated);
            column.number = namesake.map_or(unmatched, |namesake| namesake.number);
            column.type_id = namesake
                .filter(|namesake| namesake.type_name == column.type_name)
                .map_or((0, 0), |namesake| namesake.type_id);
        }
        for part in &mut self.parts {
            let namesake = other.parts.iter().find(|namesake| {
                (&namesake.kind, namesake.is_unique, &namesake.body) == (&part.kind, part.is_unique, &part.body)
            });
            part.print = namesake.map(|namesake| namesake.print.clone()).unwrap_or_default();
        }
    }
}

impl Column {
    /// A rename changes only an expression's text, and a retype only its print.
    pub fn new_expression(&self, old: &Self) -> Option<&str> {
        let is_new =
            old.generated.is_some() && self.generated != old.generated && self.generated_print != old.generated_print;
        self.generated.as_deref().filter(|_| is_new)
    }

    pub fn is_retyped_from(&self, old: &Self) -> bool {
        (self.type_id, &self.collate) != (old.type_id, &old.collate)
    }
}

impl UserType {
    pub fn qualified_name(&self) -> Quoted {
        Quoted::qualified(&self.schema, &self.name)
    }

    /// Whether values that were printed under `earlier` mean the same now.
    pub fn prints_as(&self, earlier: &Self) -> bool {
        match (&self.form, &earlier.form) {
            (Form::Enum { labels }, Form::Enum { labels: earlier }) => {
                earlier.iter().all(|label| labels.contains(label))
            }
            (Form::Composite { attributes }, Form::Composite { attributes: earlier }) => {
                attributes.iter().map(|attribute| attribute.id).eq(earlier.iter().map(|attribute| attribute.id))
            }
            _ => true,
        }
    }
}
