//! pg_dump, as the oracle for a schema and as a way to copy a database.

use std::fs;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Database, Program};
use regex::Regex;

/// What pg_dump prints. The key is fixed, so that two dumps of the same are equal.
pub fn pg_dump(database: &Database, options: &[&str]) -> Result<String> {
    database.server().client("pg_dump").args(options).args(["--restrict-key=k", database.name()]).succeed()
}

/// The DDL of schema `public`, which must have a table, in any order.
pub fn public_schema(database: &Database) -> Result<Vec<String>> {
    let text = pg_dump(database, &["--schema-only", "--no-publications", "--schema=public"])?;
    ensure!(text.contains("CREATE TABLE"), "{} has no table:\n{text}", database.name());
    // From 18 on a NOT NULL has a name, which is that of the table it was first made for.
    let text = Regex::new(r"CONSTRAINT \w+_not_null ")?.replace_all(&text, "");
    let mut lines: Vec<_> = text.lines().filter(|line| !line.contains("REPLICA IDENTITY")).map(String::from).collect();
    lines.retain(|line| !line.is_empty() && !line.starts_with("--"));
    lines.sort();
    Ok(lines)
}

/// Runs a script in psql, which must meet no error.
pub fn load(database: &Database, script: &str) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    fs::write(&file, script)?;
    let mut psql = database.server().client("psql");
    psql.args(["-Xq", "-v", "ON_ERROR_STOP=1", database.name(), "-f"]).arg(file.path()).succeed().map(drop)
}

/// Dumps one database into another.
pub fn restore(from: &Database, options: &[&str], to: &Database) -> Result<()> {
    load(to, &pg_dump(from, options)?)
}
