//! An article's definition: what a subscriber needs to make its table.
//!
//! Types, expressions and bodies are SQL that the publisher's server printed. Names are bare, and are quoted here.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::name::Quoted;
use crate::{ColumnNumber, FormatError, RelationId, Table};

/// An article's next definition, as the queue holds it.
#[derive(Deserialize)]
pub struct SchemaChange {
    pub version: u32,
    /// `None` for an article that has left the publication.
    pub definition: Option<Definition>,
    /// The name that such an article had.
    pub departed: Option<String>,
    #[serde(default)]
    pub fills: Fills,
}

impl SchemaChange {
    pub fn decode(json: &str) -> Result<Self, FormatError> {
        serde_json::from_str(json).map_err(|error| FormatError::Malformed(error.to_string()))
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
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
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

/// An extension, collation or sequence, which is made once and then left alone.
#[derive(Clone, Serialize, Deserialize)]
pub struct Need {
    pub schema: String,
    pub kind: String,
    /// As SQL spells it, but for an extension's.
    pub name: String,
    pub statement: String,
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

    /// The SQL of its types, checks and indexes, in which to look for names.
    pub fn code(&self) -> String {
        let mut sql: Vec<_> =
            self.types.iter().map(|used| used.qualified_name().to_string()).chain(self.checks()).collect();
        sql.extend(self.parts.iter().flat_map(|part| part.body.clone()));
        sql.join(" ")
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
