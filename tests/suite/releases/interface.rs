//! The names that programs can rely on, a line each, so that a later release may add to them and no more.

use std::collections::BTreeSet;

use anyhow::Result;
use pg_cdc_tests::{Agent, Program, Server, pgcdc};
use regex::Regex;
use serde_json::Value;

use crate::manual::commands;
use crate::stage::Pair;

/// Each routine's result and arguments, each column with its place, and our own error codes. An argument is listed with its
/// default and without, so that one may become optional.
const SQL: &str = "
    WITH routines AS (SELECT p.*, nspname || '.' || proname AS name FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace
                      WHERE nspname IN ('cdc', 'sys'))
    SELECT format('%s is a %s of %s that needs %s', name, CASE prokind WHEN 'p' THEN 'procedure' ELSE 'function' END,
                  concat(CASE WHEN proretset THEN 'setof ' END, prorettype::regtype), given)
    FROM routines, generate_series(pronargs - pronargdefaults, pronargs::integer) given
    UNION ALL
    SELECT concat_ws(' ', name, CASE WHEN mode IN ('o', 't') THEN 'gives' ELSE 'takes' END,
                     rank() OVER (PARTITION BY oid, with_default, mode IN ('o', 't') ORDER BY place), argument, type::regtype,
                     -- Some only stand for an argument that is left out.
                     with_default || regexp_replace(pg_get_function_arg_default(oid, place::integer), '^.(-|[{]..[}]|FFFF).*', 'none'))
    FROM routines, unnest(coalesce(proallargtypes, proargtypes), proargnames, proargmodes::text[]) WITH ORDINALITY a(type, argument, given, place),
         coalesce(given, 'i') mode, (VALUES ('default '), (NULL)) d(with_default)
    UNION ALL
    SELECT format('%s.%s has %s %s %s', nspname, relname, attnum, attname, atttypid::regtype)
    FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace JOIN pg_attribute ON attrelid = c.oid
    WHERE nspname IN ('cdc', 'sys') AND attnum > 0
    UNION ALL
    SELECT 'sqlstate ' || code[1] FROM pg_proc, regexp_matches(prosrc, 'ZC[0-9]{3}', 'g') code";

pub fn list(server: &Server) -> Result<BTreeSet<String>> {
    let pair = Pair::new(server, "CREATE TABLE t (id serial PRIMARY KEY, v text)")?;
    pair.publisher.run("CREATE EXTENSION pg_cdc_sqlserver; CREATE TABLE unpublished (id int)")?;
    pair.publisher.run("INSERT INTO t DEFAULT VALUES").and_then(|()| pair.deliver())?;
    let mut names: BTreeSet<_> =
        pair.publisher.rows(SQL)?.into_iter().filter(|name| !name.starts_with("sys.cdc_")).collect();

    let flag = Regex::new(r"(?m)^ +(?:(-\w), )?(--[a-z-]+)")?;
    for command in commands()? {
        let help = pgcdc()?.args([&command, "-h"]).succeed()?;
        let flags = flag.captures_iter(&help).flat_map(|found| [found.get(1), found.get(2)]).flatten();
        names.extend(flags.map(|flag| format!("pgcdc {command} {}", flag.as_str())));
    }

    // A sample without its value. The labels spell out the states, legs and severities.
    let metrics = Agent::start(&pair.publisher, &["--metrics", "127.0.0.1:0"])?.metrics()?;
    let samples = metrics.lines().filter(|line| !line.starts_with('#')).filter_map(|line| line.rsplit_once(' '));
    names.extend(samples.map(|(sample, _)| format!("metric {sample}")));

    let (db, file) = (pair.publisher.conninfo(), server.folder().join("t.csv").display().to_string());
    let copy = ["copy", "--from", &db, "--table", "t", "--to", &file];
    let mut report = |arguments: &[&str], status| {
        let output = pgcdc()?.args(arguments).args(["--json", "-d", &db]).output()?;
        assert_eq!(output.status.code(), Some(status), "{output:?}");
        add_keys(&format!("pgcdc {} --json ", arguments[0]), &serde_json::from_slice(&output.stdout)?, &mut names);
        anyhow::Ok(())
    };
    report(&["cutover", "--subscription", "s"], 0)?;
    report(&[&copy[..], &["--explain"]].concat(), 0).and_then(|()| report(&copy, 0))?;
    pair.subscriber.run("UPDATE t SET v = 'by hand'")?;
    report(&["validate", "--subscription", "s"], 1)?;
    report(&["status"], 0)?;
    Ok(names)
}

fn add_keys(path: &str, value: &Value, names: &mut BTreeSet<String>) {
    match value {
        Value::Object(fields) => fields.iter().for_each(|(key, value)| {
            names.insert(format!("{path}.{key}"));
            add_keys(&format!("{path}.{key}"), value, names);
        }),
        Value::Array(items) => items.iter().for_each(|item| add_keys(&format!("{path}[]"), item, names)),
        _ => {}
    }
}
