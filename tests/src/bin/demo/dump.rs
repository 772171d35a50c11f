//! `make demo SQL=dump.sql`: the same for every table of a user's own dump.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use encoding_rs_io::DecodeReaderBytes;
use pg_cdc_tests::{Database, Server, Session};

use crate::{heading, run_agent, type_in};

const TABLES: &str = "SELECT oid::regclass FROM pg_class WHERE relkind IN ('r', 'p') AND NOT relispartition
                      AND relnamespace::regnamespace::text !~ '^(pg_.*|information_schema|cdc_internal)$' ORDER BY oid::regclass::text";

/// A function of the dump's own that a generated column of table $1 calls. Functions are not replicated.
const GENERATING_FUNCTION: &str = "
    SELECT d.refobjid::regprocedure::text
    FROM pg_attribute JOIN pg_attrdef a ON (adrelid, adnum) = (attrelid, attnum)
    JOIN pg_depend d ON (d.classid, d.objid, d.refclassid) = (a.tableoid, a.oid, 'pg_proc'::regclass)
    WHERE attrelid = $1::text::regclass AND attgenerated <> ''
      AND NOT EXISTS (SELECT FROM pg_depend e WHERE (e.classid, e.objid, e.deptype) = (d.refclassid, d.refobjid, 'e')) LIMIT 1";

/// Changes one row of a table in whatever way the table allows, and says how. The dump's own triggers and
/// foreign keys are kept out of it, since they know nothing of such a change.
const CHANGE_A_ROW: &str = r#"
    SET session_replication_role = replica;
    CREATE FUNCTION pg_temp.change_a_row(t regclass, OUT change text, OUT changed_column text) LANGUAGE plpgsql AS $$
    DECLARE
        c       record;
        columns text := (SELECT string_agg(quote_ident(attname), ', ') FROM pg_attribute
                         WHERE attrelid = t AND attnum > 0 AND NOT attisdropped AND attgenerated = '');
        hit     bigint;
    BEGIN
        FOR c IN SELECT quote_ident(attname) AS name, format(CASE typcategory WHEN 'S' THEN 'upper(%I)' ELSE '%I + 1' END, attname) AS value
                 FROM pg_attribute JOIN pg_type ON pg_type.oid = atttypid
                 WHERE attrelid = t AND attnum > 0 AND typcategory IN ('S', 'N')
                   AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = t AND attnum = ANY (conkey))
                 ORDER BY typcategory DESC, attnum
        LOOP
            BEGIN
                EXECUTE format('UPDATE %1$s SET %2$s = %3$s WHERE (tableoid, ctid) = (SELECT tableoid, ctid FROM %1$s WHERE %2$s <> %3$s LIMIT 1)',
                               t, c.name, c.value);
                GET DIAGNOSTICS hit = ROW_COUNT;
                change := 'updated ' || c.name;
                changed_column := c.name;
                IF hit = 1 THEN RETURN; END IF;
            EXCEPTION WHEN OTHERS THEN
                NULL;  -- try the next column
            END;
        END LOOP;
        EXECUTE format('WITH gone AS (DELETE FROM %1$s WHERE (tableoid, ctid) = (SELECT tableoid, ctid FROM %1$s LIMIT 1) RETURNING *) '
                       'INSERT INTO %1$s (%2$s) OVERRIDING SYSTEM VALUE SELECT %2$s FROM gone', t, columns);
        GET DIAGNOSTICS hit = ROW_COUNT;
        change := CASE hit WHEN 0 THEN 'none: it is empty' ELSE 'deleted, put back' END;
        changed_column := NULL;
    EXCEPTION WHEN integrity_constraint_violation THEN
        change := 'none: a constraint refuses';
        changed_column := NULL;
    END $$"#;

pub fn show(dump: &Path, publisher: &Server, subscriber: &Server) -> Result<()> {
    load(dump, &publisher.create_database("demo")?)?;

    // A dump may create databases of its own, and connect to them.
    let mut is_shown = false;
    for name in
        publisher.database("template1").rows("SELECT datname FROM pg_database WHERE NOT datistemplate ORDER BY 1")?
    {
        let database = publisher.database(&name);
        if !database.rows(TABLES)?.is_empty() {
            show_database(&database, &subscriber.create_database(&format!("copy of {name}"))?)?;
            is_shown = true;
        }
    }
    ensure!(is_shown, "{} made no table; it should be plain SQL, as pg_dump writes by default", dump.display());
    Ok(())
}

fn load(dump: &Path, database: &Database) -> Result<()> {
    let could_not_read = || format!("could not read {}", dump.display());
    let mut text = DecodeReaderBytes::new(File::open(dump).with_context(could_not_read)?);
    let mut messages = tempfile::tempfile()?;
    let mut psql = database.server().client("psql");
    psql.args(["-Xq", "-v", "VERBOSITY=terse", "-d", database.name(), "-f", "-"]).env("PGCLIENTENCODING", "UTF8");
    let mut psql = psql.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(messages.try_clone()?).spawn()?;
    let fed = std::io::copy(&mut text, &mut psql.stdin.take().context("psql has no input")?);
    let status = psql.wait()?;

    let mut bytes = Vec::new();
    messages.rewind().and_then(|()| messages.read_to_end(&mut bytes))?;
    let messages = String::from_utf8_lossy(&bytes).replace("psql:<stdin>", &dump.to_string_lossy());
    // The dump's roles are not on this server, and are not needed.
    let is_about_role = |line: &str| line.contains("ERROR:  role \"") && line.ends_with("does not exist");
    let errors: Vec<_> =
        messages.lines().filter(|line| line.to_lowercase().contains("error: ") && !is_about_role(line)).collect();
    if !errors.is_empty() {
        heading(&format!("{} statements of the dump failed, and what they would have made is missing", errors.len()));
        errors.iter().take(5).for_each(|line| println!("{line:.200}"));
    }
    ensure!(
        status.success(),
        "psql could not load {}: {}",
        dump.display(),
        messages.lines().last().unwrap_or("is it plain SQL?")
    );
    fed.map(drop).with_context(could_not_read)
}

/// A table that is captured and published.
struct Table {
    name: String,
    instance: String,
}

fn show_database(publisher: &Database, subscriber: &Database) -> Result<()> {
    heading(&format!("Capture and publish every table of {}", publisher.name()));
    publisher.enable()?;
    let mut session = publisher.session()?;
    session.run("SET search_path = public")?;
    let tables = capture_all(&mut session)?;
    ensure!(!tables.is_empty(), "pg_cdc can follow none of these tables");
    let names: Vec<_> = tables.iter().map(|table| table.name.as_str()).collect();
    session.0.execute("CALL cdc.create_publication('everything', $1::text[]::regclass[])", &[&names])?;
    publisher.subscribe("copy", "everything", subscriber)?;
    run_agent(publisher)?;

    heading("Change a row of each");
    session.run(CHANGE_A_ROW)?;
    let mut changes = Vec::new();
    for table in &tables {
        let row = session.0.query_one("SELECT * FROM pg_temp.change_a_row($1::text::regclass)", &[&table.name])?;
        changes.push((row.try_get::<_, String>(0)?, row.try_get::<_, Option<String>>(1)?));
    }
    run_agent(publisher)?;

    heading("Operations in the history and in the net effect: 1 is a delete, 2 an insert, 4 an update");
    let width = names.iter().map(|name| name.chars().count()).fold(5, usize::max);
    let change_width = changes.iter().map(|(change, _)| change.chars().count()).fold(6, usize::max);
    println!("{:width$}  {:>9}  {:change_width$}  history  net     subscriber", "table", "rows", "change");
    for (table, (change, _)) in tables.iter().zip(&changes) {
        let rows = session.value(&format!("SELECT count(*) FROM {}", table.name))?;
        let mut operations = |kind| match query_function(&mut session, kind, table)? {
            Some(function) => Ok(session.rows(&format!(r#"SELECT "__$operation" FROM {function}()"#))?.join(", ")),
            None => anyhow::Ok("no key".into()),
        };
        let (all, net) = (operations("all")?, operations("net")?);
        publisher.ensure_equal(subscriber, &[&table.name])?;
        println!("{:width$}  {rows:>9}  {change:change_width$}  {all:7}  {net:6}  equal", table.name);
    }

    if let Some((table, column)) = tables.iter().zip(changes).find_map(|(table, (_, column))| Some((table, column?))) {
        heading(&format!("The change to {}, before (3) and after (4); then its net effect", table.name));
        for (kind, filter) in [("all", "all update old"), ("net", "all with mask")] {
            if let Some(function) = query_function(&mut session, kind, table)? {
                let columns = format!(r#""__$operation", "__$update_mask", left({column}::text, 60)"#);
                type_in(publisher, &format!("SELECT {columns} AS {column} FROM {function}(row_filter => '{filter}')"))?;
            }
        }
    }
    println!("The subscriber is equal to the publisher in all {} tables.", tables.len());
    Ok(())
}

/// Enables every table that can be both captured and published, and says why the others cannot.
fn capture_all(session: &mut Session) -> Result<Vec<Table>> {
    let mut tables = Vec::new();
    for name in session.rows(TABLES)? {
        if let Some(row) = session.0.query_opt(GENERATING_FUNCTION, &[&name])? {
            println!("{name} is left out. A subscriber would need function {} first.", row.try_get::<_, &str>(0)?);
            continue;
        }
        if let Err(error) =
            session.0.execute("CALL cdc.enable_table($1::text::regclass, if_not_exists => true)", &[&name])
        {
            let refusal = error.as_db_error().with_context(|| error.to_string())?;
            println!("{name} is left out. {}", refusal.detail().unwrap_or(refusal.message()));
            continue;
        }
        let instance = "SELECT name FROM cdc_internal.instances i JOIN cdc_internal.sources s ON s.id = source_id
                        WHERE relation = $1::text::regclass ORDER BY i.id DESC LIMIT 1";
        tables.push(Table { instance: session.0.query_one(instance, &[&name])?.try_get(0)?, name });
    }
    Ok(tables)
}

fn query_function(session: &mut Session, kind: &str, table: &Table) -> Result<Option<String>> {
    let sql = "SELECT to_regproc(format('cdc.%I', $1::text))::text";
    Ok(session.0.query_one(sql, &[&format!("get_{kind}_changes_{}", table.instance)])?.try_get(0)?)
}
