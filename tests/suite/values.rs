//! Values arrive as they are, by every path and under any settings.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use crate::stage::{Pair, assert_mentions, captured, server};

/// Defaults under which values print or read differently. No two databases get the same.
const ON_PUBLISHER: &[&str] = &[
    "DateStyle = 'SQL, DMY'",
    "IntervalStyle = sql_standard",
    "extra_float_digits = -3",
    "bytea_output = escape",
    "TimeZone = 'Asia/Kolkata'",
    "client_encoding = LATIN1",
    "quote_all_identifiers = on",
];
const ON_SUBSCRIBER: &[&str] = &[
    "DateStyle = 'Postgres, YMD'",
    "IntervalStyle = iso_8601",
    "array_nulls = off",
    "xmloption = document",
    "standard_conforming_strings = off",
    "search_path = nowhere",
];

/// Sends `rows` through the snapshot, INSERT, COPY, matching by whole row, and the change table.
fn carry(types: &str, columns: &str, rows: &str) -> Result<()> {
    let server = server()?;
    let schema = format!("{types} CREATE TABLE x ({columns}); INSERT INTO x VALUES {rows}");
    let pair = Pair::new(&server, &schema)?;
    let mut writer = pair.publisher.session()?;
    writer.run("CREATE TEMP TABLE original AS TABLE x")?;
    for (database, settings) in [(&pair.publisher, ON_PUBLISHER), (&pair.subscriber, ON_SUBSCRIBER)] {
        for setting in settings {
            writer.run(&format!("ALTER DATABASE {} SET {setting}", database.name()))?;
        }
    }
    crate::stage::signal_worker(&pair.publisher, "pg_terminate_backend", "log reader")?;
    pair.deliver()?;

    for step in [
        "INSERT INTO x TABLE original",
        "DELETE FROM x",
        "INSERT INTO x SELECT original.* FROM original, generate_series(1, 40)",
    ] {
        writer.run(step)?;
        pair.deliver()?;
    }

    let names = writer.value("SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = 'x'::regclass AND attnum > 0")?;
    writer.run("SET search_path = pg_catalog")?;
    let distinct = |from| format!("SELECT DISTINCT ROW({names})::text FROM {from} ORDER BY 1");
    assert_eq!(writer.rows(&distinct("cdc.get_all_changes_public_x()"))?, writer.rows(&distinct("public.x"))?);
    Ok(())
}

#[test]
fn numbers_and_dates_keep_every_digit_and_special_value() -> Result<()> {
    carry(
        "",
        "f float8, r float4, n numeric, d date, z timestamptz, b bigint",
        "('NaN', 'Infinity', 'NaN', '0300-05-01 BC', 'infinity', 9007199254740993),
         ('-0', 1e-45, 'Infinity', '-infinity', '20000-01-01', 0),
         ('5e-324', 0.1, 1e-40, NULL, '1850-01-01 12:00:00.000001', 0),
         (0.1::float8 + 0.2::float8, NULL, 1.500, NULL, NULL, -9223372036854775808)",
    )
}

#[test]
fn settings_do_not_change_what_a_value_means() -> Result<()> {
    carry(
        "",
        "d date, i interval, f float8, b bytea, m money, x xml, t timetz, c regclass, s text",
        r"(make_date(2031, 4, 5), '-1 day -2 hours', pi(), '\x00ff5c', 1234.56, 'text <b/> only', '01:02+03', 'x', '€ 漢')",
    )
}

#[test]
fn money_keeps_its_amount_between_locales() -> Result<()> {
    let server = Server::builder().create()?;
    server.add_locale("ja_JP.UTF-8")?;
    server.add_locale("de_DE.UTF-8")?;
    server.start()?;
    let (publisher, subscriber) = (server.create_database("publisher")?, server.create_database("subscriber")?);
    publisher.run("ALTER DATABASE publisher SET lc_monetary = 'ja_JP.UTF-8'; ALTER DATABASE subscriber SET lc_monetary = 'de_DE.UTF-8'")?;
    publisher.run("CREATE TABLE t (m money); INSERT INTO t VALUES (1234)")?;
    publisher.enable()?;
    let pair = Pair::between(publisher, subscriber, true)?;
    pair.deliver()?;
    pair.publisher.run("UPDATE t SET m = m * 2")?;
    pair.deliver()?;
    let shown = if pair.publisher.is_local() { "￥2,468" } else { "$24.68" };
    assert_eq!(pair.publisher.value("SELECT m FROM cdc.get_all_changes_public_t()")?, shown);
    Ok(())
}

#[test]
fn null_is_not_confused_with_what_looks_like_it() -> Result<()> {
    carry(
        "CREATE TYPE pair AS (a int, b int);",
        "s text, j jsonb, p pair",
        r#"(NULL, NULL, NULL), ('', 'null', '(,)'), ('null', '"null"', '(1,)'), ('\N', '{}', NULL),
           (E'a\t\n\\.\n\r', '[]', NULL), ('\.', NULL, NULL), (NULL, NULL, '(,)')"#,
    )
}

#[test]
fn arrays_keep_bounds_dimensions_and_nulls() -> Result<()> {
    carry(
        "CREATE TYPE e AS ENUM ('a b'); CREATE DOMAIN ints AS int[];",
        "a text[], b box[], e e[], nested ints[]",
        r#"('[-2:0]={a,NULL,"NULL"}', '{(1,1),(0,0);(3,3),(2,2)}', '{"a b",NULL}', '{"{1,2}","{3}"}'),
           ('{{a,b},{c,d}}', NULL, '{}', NULL), ('{}', NULL, NULL, NULL), ('{""}', NULL, NULL, NULL)"#,
    )
}

#[test]
fn lengths_are_not_cut_and_rarer_types_come_through() -> Result<()> {
    carry(
        "CREATE EXTENSION hstore; CREATE TYPE span AS RANGE (subtype = float8); CREATE DOMAIN code AS char(4) NOT NULL;",
        r#"c char(5), cs char(2)[], b bit(4), vb varbit, v varchar(3), o "char", n name, k code, t boolean, i inet, u uuid,
           h hstore, s span, ms span_multirange, r tstzrange, ts tsvector, l pg_lsn, iv int2vector, y interval year, acl aclitem"#,
        "('ab', '{a,bc}', '1010', '101', 'a  ', 'x', 'nm', 'zz', true, '10.0.0.1', gen_random_uuid(),
          'a=>NULL', '[1.5,2)', '{[1,2),[3,4)}', '[2020-01-01,)', 'a:1 b:2', '1/A', '1 2', '3 years', 'postgres=r/postgres')",
    )
}

#[test]
fn every_built_in_type_comes_through() -> Result<()> {
    // Each type takes the first of these that it can read. Those that can read none are the catalogs' own.
    let schema = r#"DO $$ DECLARE t regtype; sample text; columns text[]; BEGIN
        FOR t IN SELECT oid FROM pg_type WHERE typnamespace = 'pg_catalog'::regnamespace AND typtype IN ('b', 'r', 'm') AND typarray <> 0
                                           AND typname !~ '^(pg_(node|ndis|depe|mcv|brin)|gtsvector)' LOOP
            FOREACH sample IN ARRAY ARRAY['2020-02-03 04:05:06+01', '((1,2),(3,5))', '<(1,2),3>', '(1,2)', '1:5:3', '08:00:2b:01:02:03', '10.0.0.0/8',
                                          'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'postgres=r/postgres', '1/A', '1', 'empty', '{}', NULL] LOOP
                ASSERT sample IS NOT NULL, t;
                BEGIN
                    EXECUTE format('SELECT %L::%s', sample, t);
                    columns := columns || format('%L::%2$s AS c%3$s, ARRAY[%1$L::%2$s] AS a%3$s', sample, t, t::oid);
                    EXIT;
                EXCEPTION WHEN OTHERS THEN NULL; END;
            END LOOP;
        END LOOP;
        EXECUTE format('CREATE TABLE x AS SELECT %s', array_to_string(columns, ', '));
    END $$"#;
    let server = server()?;
    let replica = crate::replica::Replica::of_schema(&server, schema)?;
    replica.deliver("INSERT INTO x TABLE x; INSERT INTO x SELECT x.* FROM x, generate_series(1, 20)")?;
    replica.deliver("UPDATE x SET c23 = 2 WHERE ctid = '(0,1)'; DELETE FROM x WHERE ctid = '(0,2)'")?;
    assert_mentions(&replica.command(0, &["validate", "--subscription", "s"])?, &["41 rows, equal"]);
    Ok(())
}

#[test]
fn bytes_that_are_no_text_are_captured_and_stop_a_subscriber() -> Result<()> {
    let server = server()?;
    server.database("postgres").run("CREATE DATABASE raw TEMPLATE template0 ENCODING SQL_ASCII LOCALE 'C'")?;
    let raw = server.database("raw");
    raw.run("CREATE TABLE t (v text)")?;
    raw.enable()?;
    let pair = Pair::between(raw.clone(), server.create_database("subscriber")?, true)?;
    Agent::once(&raw)?;
    raw.run("INSERT INTO t VALUES ('é')")?;
    pair.deliver()?;

    raw.run(r"INSERT INTO t VALUES (E'\xe9')")?;
    assert_eq!(
        captured(&raw, "SELECT convert_to(v, 'SQL_ASCII') FROM cdc.get_all_changes_public_t()")?,
        [r"\xc3a9", r"\xe9"]
    );
    assert_mentions(&pair.fail()?, &["invalid byte sequence", "public.t"]);
    Ok(())
}

#[test]
fn the_sql_pins_what_the_log_reader_does() -> Result<()> {
    let server = server()?;
    let db = crate::stage::publisher(&server, "")?.distributor();
    let pinned = db.rows("SELECT unnest(proconfig) FROM pg_proc WHERE proname = 'follow_source'")?;
    let of_values: Vec<_> = pg_cdc_protocol::settings::PINNED.iter().take_while(|(name, _)| *name != "role").collect();
    assert!(of_values.iter().any(|(name, _)| name.eq_ignore_ascii_case("DateStyle")), "{of_values:?}");
    for (name, value) in of_values {
        assert!(
            pinned.iter().any(|pin| pin.eq_ignore_ascii_case(&format!("{name}={value}"))),
            "{name} is not in {pinned:?}"
        );
    }
    Ok(())
}
