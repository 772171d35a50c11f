//! A value means at its destination what it meant at its source, whatever the server would make of it.

use anyhow::Result;

use super::{Desk, ENGINES};

#[test]
fn a_time_with_no_zone_is_read_as_copy_reads_it() -> Result<()> {
    let desk = Desk::new(
        "ALTER DATABASE postgres SET TimeZone = 'Europe/Warsaw';
         CREATE TABLE spelt (at text, many text); CREATE TABLE t (at timestamptz, many timestamptz[]);
         INSERT INTO spelt SELECT at, ARRAY[at] FROM unnest(ARRAY[
             '2031-01-15 12:00', '2031-07-15 12:00', '2031-03-30 02:30', '2031-10-26 02:30', '2031-07-15', 'infinity']) at;
         CREATE TABLE local AS SELECT at::timestamp, many::timestamp[] FROM spelt",
    )?;
    desk.db().run("CREATE TABLE expected AS SELECT at::timestamptz, many::timestamptz[] FROM spelt")?;
    desk.copy("--from DB --table spelt --to t.csv")?;
    for engine in ENGINES {
        for from in ["t.csv", "DB --table spelt", "DB --table local", "DB --table expected"] {
            desk.copy(&format!("--from {from} --to DB --into t --mode replace --fast {engine}"))?;
            assert_eq!(desk.db().digest("t")?, desk.db().digest("expected")?, "{from}");
        }
    }
    desk.write("t.csv", "at\n2031-07-15 12:00\n2031-07-15 12:00Z\n")?;
    desk.copy("--from t.csv --to DB --into new --cast at=timestamptz --fast require")?;
    assert_eq!(desk.db().rows("TABLE new")?, ["2031-07-15 12:00:00+02", "2031-07-15 14:00:00+02"]);
    desk.write("t.csv", "at\n2031-01-01 00:30\n")?;
    let filtered = "--from t.csv --to DB --into t --mode replace --where";
    desk.refuse(&format!("{filtered} `at >= '2031-01-01 00:00Z'`"), &["line 2", "--where", "offset"])?;
    assert_eq!(desk.copy(&format!("{filtered} `at >= '2031-01-01'`"))?["rows"], 1);

    let back = "--from DB --table new --to DB --into local --mode replace";
    desk.refuse(back, &["\"at\"", "UTC or in local time", "--cast"])?;
    desk.copy(&format!("{back} --cast at=timestamp"))?;
    assert_eq!(desk.db().rows("SELECT at FROM local")?, ["2031-07-15 10:00:00", "2031-07-15 12:00:00"]);
    Ok(())
}

#[test]
fn what_the_server_would_round_is_refused() -> Result<()> {
    let desk = Desk::new(
        "CREATE DOMAIN cents AS numeric(6, 2); CREATE TYPE prices AS RANGE (subtype = cents);
         CREATE TYPE item AS (label varchar(3), gone int, price numeric(6, 2)); ALTER TYPE item DROP ATTRIBUTE gone;
         CREATE TYPE sale AS (items item[], days daterange)",
    )?;
    let (short, long) = ("é".repeat(31), "é".repeat(32));
    for (kind, fits, changes) in [
        ("item", &[r#"("a,)",1.50)"#, "(,)", r#"("""",1)"#][..], &["(a,1.505)", r#"("abc ",1)"#][..]),
        ("item[]", &[r#"{"(a,1.5)",NULL}"#], &[r#"{"(a,1.505)"}"#]),
        ("sale", &[r#"("{""(a,1.5)""}",empty)"#], &[r#"("{""(a,1.505)""}",)"#, r#"(,"[2031-01-01 12:00,)")"#]),
        ("prices", &["[1.5,2)", "(,)"], &["[1,2.005)"]),
        (
            "tsrange",
            &[r#"["2031-01-01 10:00",infinity]"#],
            &["[2031-01-01 10:00+02,)", "[2031-01-01 10:00+00,)", "[2031-01-01 10:00:00.1234567,)"],
        ),
        ("datemultirange", &["{[2031-01-01,2031-01-05]}", "{}"], &["{(,2031-01-01),[2031-02-01 12:00,)}"]),
        ("daterange", &["[2031-04-03,)"], &["[03.04.2031,)"]),
        ("date[]", &["{{2031-04-03}}"], &["{{03.04.2031}}"]),
        ("interval month", &["1 mon"], &["45 00:00:00"]),
        ("interval day", &["3", "1 mon -3 days 00:00:00", "P1.5M"], &["1 day 02:00", "48 hours", "1.5", "PT1M"]),
        ("interval year", &["24 months", "2-0"], &["1 year 1 mon", "360 days", "1.5 years"]),
        ("interval day to hour", &["1.5 days", "@ 120 min ago"], &["1:30", "90 minutes"]),
        ("interval(0)[]", &[r#"{"1.5 min"}"#], &[r#"{"500 ms"}"#]),
        ("interval", &["1.5 years", "-1 days +02:03:04.000005"], &["1.01 years", "0.0000001", "PT1e-7S"]),
        ("timetz(0)", &["10:00:00.0+02"], &["10:00:00.5+02"]),
        ("\"char\"", &["a", r"\351"], &["ab", "é"]),
        ("name", &[&short], &[&long]),
    ] {
        let values: Vec<_> = fits.iter().chain(changes).map(|value| format!("('{value}')")).collect();
        desk.db().run(&format!(
            "DROP TABLE IF EXISTS spelt, t, expected; CREATE TABLE spelt (v text); INSERT INTO spelt VALUES {};
             CREATE TABLE t (v {kind}); CREATE TABLE expected (LIKE t); INSERT INTO expected VALUES {}",
            values.join(", "),
            values[..fits.len()].join(", ")
        ))?;
        let report = desk.copy("--from DB --table spelt --to DB --into t --mode append --rejects bad.csv")?;
        assert_eq!(report["rejected"], changes.len(), "{kind}: {}", desk.read("bad.csv")?);
        assert_eq!(desk.db().digest("t")?, desk.db().digest("expected")?, "{kind}");
    }

    let other = desk.server.create_database("other")?;
    other.run("CREATE TYPE item AS (label varchar(3), price numeric(6, 0))")?;
    desk.db().run("CREATE TABLE items AS SELECT '(a,1.25)'::item AS v")?;
    desk.refuse(&format!("--from DB --table items --to `{}`", other.conninfo()), &["row 1", "rounded"])
}

#[test]
fn a_built_in_type_is_not_taken_for_one_on_the_search_path() -> Result<()> {
    let desk = Desk::new(
        "CREATE TABLE t AS SELECT date '2031-04-03' AS day, 'long' AS v, inet '10.0.0.1' AS host, 1.5 AS n;
         CREATE DOMAIN public.date AS timestamp; CREATE DOMAIN public.text AS varchar(1); CREATE DOMAIN public.inet AS cidr;
         CREATE DOMAIN cents AS numeric(6, 2); ALTER DATABASE postgres SET search_path = public, pg_catalog",
    )?;
    desk.copy("--from DB --table t --to t.csv")?;
    desk.copy("--from t.csv --to DB --into a --cast n=cents")?;
    desk.copy("--from DB --table t --to DB --into b --cast n=cents")?;
    assert_eq!(desk.columns("a")?, "day pg_catalog.date, v pg_catalog.text, host pg_catalog.text, n cents");
    assert_eq!(desk.columns("b")?, "day pg_catalog.date, v pg_catalog.text, host pg_catalog.inet, n cents");
    Ok(())
}

#[test]
fn yen_are_not_taken_for_cents() -> Result<()> {
    let desk = Desk::new("CREATE TABLE t (price money)")?;
    desk.server.add_locale("ja_JP.UTF-8")?;
    desk.db().run("ALTER DATABASE postgres SET lc_monetary = 'ja_JP.UTF-8'")?;
    desk.db().run("INSERT INTO t VALUES (1234)")?;
    desk.write("a.csv", "price\n1234\n")?;
    for line in ["--from DB --table t --to t.csv", "--from a.csv --to DB --into t --mode append"] {
        desk.refuse(line, &["\"price\"", "0 decimals", "numeric"])?;
    }
    desk.refuse("--from DB --table t --where price>100::money --to DB --into u", &["\"price\"", "numeric"])?;
    assert_eq!(desk.show("DB --query `SELECT price::numeric FROM t`")?, "price\n1234\n");
    for engine in ENGINES {
        desk.copy(&format!("--from DB --table t --to DB --into {engine}_t --fast {engine}"))?;
        assert_eq!(desk.db().value(&format!("SELECT price::numeric FROM {engine}_t"))?, "1234");
    }
    Ok(())
}

#[test]
fn a_duration_keeps_its_unit() -> Result<()> {
    let desk =
        Desk::new("CREATE TABLE t (s interval, ms interval, us interval, ns interval, many interval[], nested jsonb)")?;
    desk.peer(&["write_unmarked"])?;
    desk.copy("--from durations.parquet --to again.parquet --fast require")?;
    desk.copy("--from durations.parquet --to again.parquet --mode append")?;
    desk.copy("--from durations.parquet --to lake.delta")?;
    for (number, from) in ["durations.parquet", "again.parquet", "lake.delta"].iter().enumerate() {
        for table in ["t".into(), format!("new{number}")] {
            desk.copy(&format!("--from {from} --to DB --into {table} --mode replace"))?;
            assert_eq!(desk.columns(&table)?, desk.columns("t")?);
            assert_eq!(
                desk.db().rows(&format!("SELECT DISTINCT * FROM {table}"))?,
                [r#"01:00:00|-00:00:01.5|01:00:00|50:00:00|{01:00:00}|{"took": "01:00:00"}"#]
            );
        }
    }
    desk.refuse("--from counts.parquet --columns us --to again.parquet --mode append", &["only its own type"])?;
    let append = "--to DB --into t --mode append";
    desk.refuse(&format!("--from counts.parquet --columns ns {append}"), &["\"ns\"", "rounded"])?;
    desk.refuse(&format!("--from counts.parquet --columns us {append}"), &["\"us\"", "no unit"])
}

#[test]
fn unmarked_bytes_go_into_text_as_the_text_that_they_are() -> Result<()> {
    let desk = Desk::new(r"CREATE TABLE t (v varchar(4), many text[]); CREATE TABLE b AS SELECT 'abc'::bytea AS v")?;
    desk.peer(&["write_unmarked"])?;
    desk.refuse("--from bytes.parquet --to DB --into t --mode append", &["row 2", "\"v\"", "UTF-8"])?;
    desk.copy("--from bytes.parquet --to DB --into t --mode append --rejects bad.csv")?;
    assert_eq!(desk.db().rows("TABLE t")?, ["abc|{é}"]);
    assert_eq!(desk.show("bytes.parquet --columns v --cast v=text --rejects bad.csv")?, "v\nabc\n");
    assert_eq!(desk.show("bytes.parquet --columns v --cast v=text --where `v LIKE 'a%'`")?, "v\nabc\n");

    // What is to stay bytes, or is known to have been, is written as hex.
    assert_eq!(desk.show("bytes.parquet --columns v")?, "v\n\\x616263\n\\xff\n");
    desk.copy("--from DB --table b --to b.parquet")?;
    assert_eq!(desk.show("b.parquet --cast v=text")?, "v\n\\x616263\n");
    Ok(())
}
