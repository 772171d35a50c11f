//! The entries of a dump: what each one is, and the statements that make and undo it.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use pg_cdc_protocol::name::Quoted;
use pgarchive::TocEntry;
use regex::Regex;

/// The kinds of object that have an owner of their own.
#[rustfmt::skip]
const OWNED: [&str; 25] = [
    "AGGREGATE", "COLLATION", "CONVERSION", "DOMAIN", "EVENT TRIGGER", "FOREIGN DATA WRAPPER", "FOREIGN TABLE",
    "FUNCTION", "MATERIALIZED VIEW", "OPERATOR", "OPERATOR CLASS", "OPERATOR FAMILY", "PROCEDURAL LANGUAGE",
    "PROCEDURE", "PUBLICATION", "SCHEMA", "SEQUENCE", "SERVER", "STATISTICS", "SUBSCRIPTION", "TABLE",
    "TEXT SEARCH CONFIGURATION", "TEXT SEARCH DICTIONARY", "TYPE", "VIEW",
];

/// Some minor releases keep this among a column's options. A `pg_dump` that is older than they are prints it.
static SERVERS_OPTION: LazyLock<Result<Regex, regex::Error>> =
    LazyLock::new(|| Regex::new(r"(?m)^ALTER .* SET \(pg_attver=\d+\);\n|, pg_attver=\d+|pg_attver=\d+, "));

pub struct Entry(pub TocEntry);

/// What the user has made in a database, each entry after those that it depends on.
pub struct Dump {
    pub entries: Vec<Entry>,
    by_key: HashMap<String, usize>,
    by_id: HashMap<i64, usize>,
}

impl Dump {
    pub fn new(contents: Vec<TocEntry>) -> Self {
        let (mut ours, mut entries) = (HashSet::new(), Vec::new());
        for mut entry in contents.into_iter().map(Entry) {
            if let (Ok(option), true) = (&*SERVERS_OPTION, entry.is(&["TABLE", "FOREIGN TABLE", "MATERIALIZED VIEW"])) {
                entry.0.defn = option.replace_all(&entry.0.defn, "").into();
            }
            let is_remark = entry.is(&["ACL", "COMMENT", "PUBLICATION TABLE"]);
            if entry.is_ours() || is_remark && entry.0.dependencies.iter().any(|id| ours.contains(id)) {
                ours.insert(entry.0.id);
            } else if !entry.is(&["ENCODING", "STDSTRINGS", "SEARCHPATH", "DATABASE", "DATABASE PROPERTIES"])
                && !entry.0.tag.starts_with("DATABASE ")
            {
                entries.push(entry);
            }
        }
        let by_key = entries.iter().enumerate().map(|(place, entry)| (entry.key(), place)).collect();
        let by_id = entries.iter().enumerate().map(|(place, entry)| (entry.0.id, place)).collect();
        Self { entries, by_key, by_id }
    }

    /// Its entry for the same object as another dump's.
    pub fn counterpart(&self, other: &Entry) -> Option<&Entry> {
        self.by_key.get(&other.key()).map(|&place| &self.entries[place])
    }

    pub fn dependencies(&self, entry: &Entry) -> impl Iterator<Item = &Entry> {
        let places: Vec<_> = entry.0.dependencies.iter().filter_map(|id| self.by_id.get(id)).collect();
        places.into_iter().map(|&place| &self.entries[place])
    }
}

impl Entry {
    pub fn is(&self, kinds: &[&str]) -> bool {
        kinds.contains(&self.0.desc.as_str())
    }

    pub fn is_unlogged(&self) -> bool {
        self.0.defn.starts_with("CREATE UNLOGGED")
    }

    /// pg_cdc has made it, on a publisher or on a subscriber.
    fn is_ours(&self) -> bool {
        let TocEntry { desc, tag, namespace, defn, .. } = &self.0;
        match desc.as_str() {
            "EXTENSION" | "PUBLICATION" | "EVENT TRIGGER" => tag == "pg_cdc" || tag.starts_with("pg_cdc_"),
            "TRIGGER" => defn.contains(" EXECUTE FUNCTION cdc_internal.") || tag.ends_with(" pgcdc_read_only"),
            "COLLATION" => tag.starts_with("pgcdc "),
            _ => namespace == "sys" && tag.ends_with("cdc_cleanup_job"),
        }
    }

    /// What tells it from every other object. An operator's tag lacks its arguments.
    pub fn key(&self) -> String {
        let TocEntry { desc, namespace, tag, drop_stmt, owner, .. } = &self.0;
        let detail = match desc.as_str() {
            "DEFAULT ACL" => owner,
            kind if kind.starts_with("OPERATOR") => drop_stmt,
            _ => "",
        };
        format!("{desc}\t{namespace}\t{tag}\t{detail}")
    }

    /// For people to read.
    pub fn shown(&self) -> String {
        let TocEntry { desc, namespace, tag, .. } = &self.0;
        let schema = if namespace.is_empty() { String::new() } else { format!(" in {namespace}") };
        format!("{} {tag}{schema}", desc.to_lowercase().replace("acl", "grants on"))
    }

    pub fn name(&self) -> Quoted {
        Quoted::qualified(&self.0.namespace, &self.0.tag)
    }

    /// Its statements, with the settings that a restore would run them under.
    pub fn creation(&self) -> String {
        let TocEntry { defn, tablespace, table_access_method, .. } = &self.0;
        let method = if table_access_method.is_empty() { "heap" } else { table_access_method };
        let settings = format!(
            "SET LOCAL default_tablespace = {}; SET LOCAL default_table_access_method = {}",
            postgres_protocol::escape::escape_literal(tablespace),
            Quoted::new(method)
        );
        // Only a superuser may become another session user, and a role serves as well for a grant.
        let statements = match self.is(&["ACL"]) {
            true => defn
                .replace("RESET SESSION AUTHORIZATION", "SET LOCAL ROLE NONE")
                .replace("SET SESSION AUTHORIZATION", "SET LOCAL ROLE"),
            false => defn.clone(),
        };
        format!("{settings};\n{statements}\n")
    }

    /// The statements that take it away. `pg_dump` has none for what goes with its object anyway.
    pub fn removal(&self) -> String {
        let TocEntry { desc, defn, drop_stmt, .. } = &self.0;
        let up_to = |words: &str| defn.split_once(words).map_or("", |(start, _)| start);
        match desc.as_str() {
            "COMMENT" | "SECURITY LABEL" => format!("{} IS NULL", up_to(" IS '")),
            "ROW SECURITY" => defn.replace(" ENABLE ROW LEVEL SECURITY", " DISABLE ROW LEVEL SECURITY"),
            "SEQUENCE OWNED BY" => format!("{} OWNED BY NONE", up_to(" OWNED BY ")),
            "ACL" | "DEFAULT ACL" => defn.lines().rev().map(opposite).collect::<Vec<_>>().join("\n"),
            _ => format!("{drop_stmt}\n"),
        }
    }

    /// The statement that gives it its owner, if it has one of its own.
    pub fn ownership(&self) -> Option<String> {
        let TocEntry { desc, drop_stmt, owner, tag, defn, .. } = &self.0;
        let object = match desc.as_str() {
            _ if !self.is(&OWNED) || owner.is_empty() => return None,
            // An identity's goes with its table.
            "SEQUENCE" if defn.starts_with("ALTER TABLE") => return None,
            "SCHEMA" => format!("SCHEMA {}", Quoted::new(tag)),
            _ => drop_stmt.strip_prefix("DROP ")?.trim_end().trim_end_matches(';').trim_end_matches(" CASCADE").into(),
        };
        Some(format!("ALTER {object} OWNER TO {}", Quoted::new(owner)))
    }
}

/// The statement that undoes a line of an ACL's entry.
fn opposite(line: &str) -> String {
    let line = line.trim_end_matches(';').trim_end_matches(" WITH GRANT OPTION");
    let (start, is_grant, rest) = match (line.split_once("GRANT "), line.split_once("REVOKE ")) {
        (Some((start, rest)), revoke) if revoke.is_none_or(|(before, _)| before.len() > start.len()) => {
            (start, true, rest)
        }
        (_, Some((start, rest))) => (start, false, rest),
        _ => return String::new(),
    };
    match (is_grant, rest.rsplit_once(if is_grant { " TO " } else { " FROM " })) {
        (true, Some((what, role))) => format!("{start}REVOKE {what} FROM {role} CASCADE;"),
        (false, Some((what, role))) => format!("{start}GRANT {what} TO {role};"),
        _ => String::new(),
    }
}
