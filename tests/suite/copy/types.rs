//! Values arrive as they were, or not at all.

use anyhow::Result;

use super::{Desk, ENGINES};

#[test]
fn a_value_that_a_file_cannot_hold_is_an_error_with_its_row_and_column() -> Result<()> {
    let desk = Desk::new("")?;
    for (kind, value) in [
        ("numeric(5, 2)", "NaN"),
        ("date", "infinity"),
        ("timestamptz", "-infinity"),
        ("timestamp", "294276-01-01"),
        ("int[]", "{{1,2},{3,4}}"),
        ("int[]", "[0:1]={1,2}"),
        ("date[]", "{infinity}"),
    ] {
        desk.db().run(&format!(
            "DROP TABLE IF EXISTS t, back; CREATE TABLE t (id int PRIMARY KEY, v {kind}); CREATE TABLE back (LIKE t);
             INSERT INTO t SELECT g, CASE g WHEN 900 THEN '{value}'::{kind} END FROM generate_series(1, 1000) g"
        ))?;
        for (to, engine) in ["t.parquet", "t.delta"].iter().zip(ENGINES) {
            desk.refuse(
                &format!("--from DB --table t --to {to} --fast {engine}"),
                &["row 900", "column \"v\"", "id = 900", "--cast"],
            )?;
        }
        assert!(!desk.path("t.parquet").exists() && !desk.path("t.delta/_delta_log").exists());
        if kind != "timestamp" {
            desk.copy("--from DB --table t --to text.parquet --cast v=text --mode replace")?;
            desk.copy("--from text.parquet --to DB --into back --mode append")?;
            assert_eq!(desk.db().digest("back")?, desk.db().digest("t")?, "{value}");
        }
    }
    Ok(())
}

#[test]
fn a_column_that_would_change_a_value_refuses_it() -> Result<()> {
    let desk = Desk::new("CREATE DOMAIN cents AS numeric(6, 2)")?;
    for (from, into, fits, changes) in [
        ("numeric", "numeric(6, 2)", "1.500", "1.505"),
        ("numeric", "cents", "1.5", "1.505"),
        ("numeric", "integer", "7.0", "7.5"),
        ("numeric", "money", "7.25", "7.255"),
        ("bigint", "smallint", "32767", "32768"),
        ("bigint", "float8", "9007199254740992", "9007199254740993"),
        ("float8", "real", "0.5", "0.123456789"),
        ("timestamp", "date", "2031-04-03", "2031-04-03 00:00:01"),
        ("timestamp", "timestamp(0)", "2031-04-03 01:02:03", "2031-04-03 01:02:03.5"),
        ("interval", "interval(0)", "00:00:01", "00:00:01.5"),
        ("text", "varchar(3)", "äöü", "abc "),
        ("text", "timestamp", "2031-04-03 01:02", "2031-04-03 01:02+05"),
        ("numeric[]", "numeric(3, 1)[]", "{{1.5},{2}}", "{{1.5},{2.25}}"),
    ] {
        desk.db().run(&format!(
            "DROP TABLE IF EXISTS t, narrow; CREATE TABLE t (id int, v {from}); CREATE TABLE narrow (id int, v {into});
             INSERT INTO t VALUES (1, '{fits}'), (2, '{changes}')"
        ))?;
        desk.refuse("--from DB --table t --to DB --into narrow --mode append", &["row 2", "column \"v\""])?;
        desk.copy("--from DB --table t --to DB --into narrow --mode append --where id=1 --fast require")?;
        assert_eq!(desk.db().value(&format!("SELECT v = '{fits}'::{from}::{into} FROM narrow"))?, "t", "{into}");
    }

    desk.write("a.csv", "x\n1.23456789\n")?;
    for kind in ["cents", "float(24)"] {
        desk.refuse(&format!("--from a.csv --to DB --cast x={kind}"), &["line 2", "rounded"])?;
    }
    let other = desk.server.create_database("other")?;
    other.run("CREATE DOMAIN cents AS numeric(6, 0)")?;
    desk.db().run("CREATE TABLE prices AS SELECT 1.23::cents AS price")?;
    desk.refuse(&format!("--from DB --table prices --to `{}`", other.conninfo()), &["row 1", "rounded"])
}

#[test]
fn special_values_go_through_csv_whatever_the_databases_settings() -> Result<()> {
    let desk = Desk::new(
        r#"CREATE TYPE mood AS ENUM ('ok', 'a,b'); CREATE TYPE pair AS (a int, b text);
           CREATE TABLE t (f float8, n numeric, d date, z timestamptz, i interval, m money, b bytea, e mood, p pair, a text[], j json);
           INSERT INTO t VALUES
               ('NaN', 'NaN', '0300-05-01 BC', 'infinity', '-1 day -2 hours', -1234.56, '', 'a,b', '(,)', '[-2:0]={a,NULL,"NULL"}', '{"k":1,  "k":2}'),
               ('-0', '-Infinity', '-infinity', '20000-01-01', NULL, 0, '\x00ff', 'ok', '(1,"")', '{{a,b},{c,d}}', 'null'),
               ('5e-324', 1e-40, '5874897-12-31', '0001-01-01 00:00:00.5 BC', '1 mon', NULL, NULL, NULL, NULL, '{""," "}', '""');
           CREATE TABLE back (LIKE t); CREATE TABLE simple AS SELECT f, n, d, z, b, j FROM t;
           ALTER DATABASE postgres SET DateStyle = 'SQL, DMY'; ALTER DATABASE postgres SET extra_float_digits = -3;
           ALTER DATABASE postgres SET bytea_output = escape; ALTER DATABASE postgres SET TimeZone = 'Asia/Kolkata';
           ALTER DATABASE postgres SET IntervalStyle = sql_standard"#,
    )?;
    for (table, engine) in ["t", "simple"].iter().flat_map(|table| ENGINES.map(|engine| (table, engine))) {
        desk.db().run(&format!("DROP TABLE back; CREATE TABLE back (LIKE {table})"))?;
        desk.copy(&format!("--from DB --table {table} --to t.csv --mode replace --fast {engine}"))?;
        desk.copy(&format!("--from t.csv --to DB --into back --mode append --fast {engine}"))?;
        assert_eq!(desk.db().digest("back")?, desk.db().digest(table)?, "{table}, {engine}");
    }
    let as_in_psql = "SELECT date '03/04/2031' AS day, (timestamptz '2031-01-01 20:00Z')::date AS there";
    assert_eq!(desk.show(&format!("DB --query `{as_in_psql}`"))?, "day,there\n2031-04-03,2031-01-02\n");
    Ok(())
}

#[test]
fn odd_names_stay_names() -> Result<()> {
    let desk = Desk::new(
        r#"CREATE TABLE "A.b""c" ("select" int PRIMARY KEY, "x'$1 %s""; --" text, "Ü" text); INSERT INTO "A.b""c" VALUES (1, 'a', 'b')"#,
    )?;
    for file in ["t.csv", "t.parquet"] {
        desk.copy(&format!(r#"--from DB --table "A.b""c" --to {file}"#))?;
        desk.copy(&format!(r#"--from {file} --to DB --into `"New; one"` --mode replace"#))?;
        assert_eq!(desk.columns(r#""New; one""#)?, "select bigint, x'$1 %s\"; -- text, Ü text");
    }
    desk.refuse("--from t.csv --to DB --into u --cast `select=int); DROP TABLE u; --`", &["has no type"])?;
    desk.refuse("--from t.csv --to u.parquet --cast select=interger", &["--cast", "interger"])?;
    desk.refuse(&format!("--from t.csv --to DB --into u --rename select={}", "x".repeat(64)), &["63 bytes", "--rename"])
}
