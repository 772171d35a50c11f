//! pyarrow, deltalake and DuckDB read what we write, and write what we read.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use anyhow::Result;
use pg_cdc_tests::Program;

use super::{Desk, ENGINES};

#[test]
fn they_read_our_files() -> Result<()> {
    let desk = Desk::new(
        r#"CREATE TABLE t (id int PRIMARY KEY, ok bool, small int2, big int8, single real, precise float8, price numeric(12, 2), any_size numeric,
                           day date, local timestamp, instant timestamptz, words text, bytes bytea, key uuid, numbers int[]);
           INSERT INTO t VALUES (1, true, -32768, 9007199254740993, 1.5, 0.1::float8 + 0.2, -1234.5, 1.500, '2031-04-03', '2031-04-03 12:30:15.123456',
                                 '2031-04-03 14:30:15.123456+02', E'a,"b"\nü', '\x00ff', 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', '{1,NULL,3}');
           INSERT INTO t (id, words) VALUES (2, '')"#,
    )?;
    for engine in ENGINES {
        for to in ["t.csv", "t.parquet", "lake --to-format delta"] {
            desk.copy(&format!("--from DB --table t --to {to} --mode replace --fast {engine}"))?;
        }
        desk.peer(&["read_exports"])?;
    }
    Ok(())
}

#[test]
fn we_read_their_types() -> Result<()> {
    let desk = Desk::new("")?;
    desk.peer(&["write_kinds"])?;
    desk.copy("--from kinds.parquet --to kinds.delta")?;
    desk.copy("--from kinds.parquet --to again.parquet --fast require")?;
    let wide = "1".repeat(45);
    for (from, table) in [("kinds.parquet", "a"), ("kinds.delta", "b"), ("again.parquet", "c")] {
        desk.copy(&format!("--from {from} --to DB --into {table}"))?;
        assert_eq!(
            desk.db().value(&format!("SET TimeZone = UTC; TABLE {table}"))?,
            format!(
                r#"-128|18446744073709551615|2031-04-03 12:30:15.123+00|2031-04-03 12:30:15.123456|12:30:15.123456|red|long|{wide}.5|{{"x": 1, "y": "NaN", "tags": ["a"]}}|{{"a": 1}}|NULL"#
            )
        );
    }
    assert_eq!(desk.show("spark.parquet")?, "until\n9999-12-31 23:59:59+00\n");
    desk.refuse("--from nanos.parquet --to DB", &["row 2", "column \"at\"", "rounded"])?;
    assert_eq!(desk.show("nanos.parquet")?, "at\n1970-01-01 00:00:00\n1970-01-01 00:00:00.000000001\n");
    assert_eq!(desk.show("arrow.csv --columns id,v")?, "id,v\n1,\"\"\n2,\n3,\"a,b\"\n");

    desk.refuse("--from interval.parquet --to DB", &["\"span\"", "INTERVAL", "--columns"])?;
    assert_eq!(desk.show("interval.parquet --columns keys")?, "keys\n{a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11}\n");
    for to in ["places.parquet", "places.delta"] {
        for from in ["both", "turned", "fewer"] {
            desk.copy(&format!("--from {from}.parquet --to {to} --mode append"))?;
        }
        desk.refuse(&format!("--from more.parquet --to {to} --mode append"), &["no field \"alt\""])?;
        desk.refuse(&format!("--from finer.parquet --to {to} --mode append"), &["\"lat\" cannot hold 1.5"])?;
        desk.copy(&format!("--from {to} --to DB --mode replace"))?;
        assert_eq!(desk.db().rows("SELECT at->'lat', at->'lon' FROM places ORDER BY 1")?, ["null|6", "1|2", "3|4"]);
    }

    desk.copy("--from duck.parquet --to DB")?;
    assert_eq!(desk.columns("duck")?, "key uuid, doc jsonb, n numeric(4,1)");
    desk.copy("--from DB --table duck --to duck.parquet --mode append")?;
    assert_eq!(
        desk.show("duck.parquet")?,
        format!("key,doc,n\n{}", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11,[1],12.5\n".repeat(2))
    );
    Ok(())
}

#[test]
fn we_read_and_write_their_tables() -> Result<()> {
    let desk = Desk::new(
        "CREATE TABLE expected AS SELECT g::int8 AS id, (ARRAY['EU', 'a b/c=d'])[g % 3 + 1] AS region, date '2031-01-01' + g % 2 AS day
         FROM generate_series(0, 99) g",
    )?;
    desk.peer(&["write_lakes"])?;
    for from in ["sales", "hive"] {
        desk.copy(&format!("--from {from} --to DB --columns id,region,day --fast require"))?;
        assert_eq!(desk.db().digest(from)?, desk.db().digest("expected")?, "{from}");
    }
    desk.copy("--from DB --table expected --to sales --mode append --where id>=51")?;
    assert_eq!(
        desk.peer(&["summary", "sales"])?,
        "[('EU', 51, 2958), ('a b/c=d', 49, 2809), (None, 49, 2858)]\n[50, 51, 51, 52, 52]\n"
    );
    desk.refuse(
        "--from DB --query `SELECT 1 AS id, '' AS region` --to sales --mode append",
        &["row 1", "\"region\"", "partition"],
    )?;

    // Row groups that are kept as they are, under another name.
    desk.copy("--from groups.parquet --to spliced.delta --rename day=sold --fast require")?;
    desk.copy("--from groups.parquet --to sales --mode replace")?;
    for table in ["spliced.delta", "sales"] {
        assert_eq!(
            desk.peer(&["summary", table])?,
            "[('EU', 3000, 13495500), ('a b/c=d', 3000, 13498500), (None, 3000, 13501500)]\n[50, 51, 52]\n"
        );
    }

    for from in [". --from-format parquet", "sales/*/*/*.parquet", "sales/region=EU", "sales/region=EU/*/*.parquet"] {
        desk.refuse(&format!("--from {from} --to t.csv"), &["Delta table", "deleted rows"])?;
    }
    assert_eq!(desk.show("thinned")?, "id\n0\n2\n4\n");
    desk.refuse("--from thinned --to t.csv --fast require", &["read thinned", "deletion vectors"])?;
    desk.refuse("--from groups.parquet --to ledger --mode replace", &["ledger", "append"])?;
    desk.refuse("--from groups.parquet --to checked --mode append", &["checked", "onstraint"])?;
    for table in ["ledger", "checked"] {
        assert_eq!(desk.show(table)?, "id,region,day\n0,EU,2031-01-01\n", "{table}");
    }

    let whole = std::fs::read(desk.path("groups.parquet"))?;
    desk.write("cut.parquet", &whole[..whole.len() - 100])?;
    desk.write("damaged.parquet", [&whole[..2000], &[0xff; 50], &whole[2050..]].concat())?;
    for (file, engine) in
        ["cut.parquet", "damaged.parquet"].iter().flat_map(|file| ENGINES.map(|engine| (file, engine)))
    {
        desk.refuse(&format!("--from {file} --to out.parquet --fast {engine}"), &[file, "cut off or damaged"])?;
    }
    Ok(())
}

#[test]
fn a_column_in_another_form_does_not_have_the_others_encoded_again() -> Result<()> {
    let desk = Desk::new("")?;
    desk.peer(&["write_prices"])?;
    desk.copy("--from prices.parquet --to copy.parquet --fast require")?;
    assert_eq!(desk.peer(&["compare_prices", "copy.parquet"])?, "GZIP SNAPPY\n");
    Ok(())
}

#[test]
fn what_a_reader_could_take_for_something_else_is_read_right_or_refused() -> Result<()> {
    let desk = Desk::new(
        "CREATE TABLE t AS SELECT nullif(g, 2) AS n, timestamptz '2031-04-03 12:30:15.123456Z' AS at FROM generate_series(1, 3) g",
    )?;
    desk.peer(&["write_oddities"])?;
    desk.copy("--from nested.parquet --to DB")?;
    assert_eq!(
        desk.db().value("SET TimeZone = UTC; SELECT (s->>'t')::timestamptz, l[1] FROM nested")?,
        ["9999-12-31 00:00:00+00"; 2].join("|")
    );
    assert_eq!(desk.show("near")?, "t\n2031-04-03 12:30:15.123456+00\n");
    desk.refuse("--from far --to t.csv", &["INT96", "TIMESTAMP_MICROS"])?;
    desk.refuse("--from julian.parquet --to t.csv", &["\"early\"", "old calendar", "CORRECTED"])?;
    assert_eq!(desk.show("julian.parquet --columns late")?, "late\n2031-04-03\n");
    desk.refuse("--from variant.parquet --to t.csv", &["VARIANT", "--columns"])?;
    assert!(desk.show("variant.parquet --columns s")?.contains("a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"));
    assert_eq!(desk.show("enum.parquet")?, "e\nOPEN\n");

    let appended = desk.command("--from DB --query `SELECT 2 AS n` --to noted.parquet --mode append")?.end_with(0)?;
    crate::stage::assert_mentions(&appended, &["without its metadata \"geo\""]);
    assert_eq!(desk.show("noted.parquet")?, "n\n1\n2\n");

    assert_eq!(desk.show("bytes")?, "v,k\n1,\\x5c783431\n");
    desk.refuse("--from DB --query `SELECT 2 AS v, ''::bytea AS k` --to bytes --mode append", &["\"k\"", "partition"])?;
    desk.refuse("--from DB --query `SELECT 2 AS v` --to clustered --mode append", &["is clustered"])?;
    desk.copy("--from DB --table t --to t.delta")?;
    assert_eq!(desk.peer(&["count_filtered", "t.delta"])?, "1 3\n");

    desk.write("folder/a.csv", "n\n1\n")?;
    std::fs::write(desk.path("folder").join(OsStr::from_bytes(b"caf\xe9.csv")), "n\n2\n")?;
    desk.refuse("--from folder --to t.csv", &["is not UTF-8", "Rename"])
}
