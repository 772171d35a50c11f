//! What `pgcdc cutover` does to sequences.

use anyhow::Result;
use pg_cdc_tests::Role;

use super::{CHECK, CUTOVER};
use crate::replica::{PUBLISH_SCHEMA, Replica};
use crate::stage::{assert_mentions, server};

const OPTIONS: &str =
    "SELECT sequencename, data_type, start_value, min_value, max_value, increment_by, cycle, cache_size
                       FROM pg_sequences WHERE schemaname = 'public' ORDER BY 1";

#[test]
fn a_sequence_arrives_with_its_type_and_options() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE SEQUENCE turned; CREATE SEQUENCE lowered START 1000;
         CREATE TABLE t (id serial PRIMARY KEY, n int GENERATED ALWAYS AS IDENTITY, small smallserial,
                         a int DEFAULT nextval('turned'), b int DEFAULT nextval('lowered'))",
    )?;
    replica.deliver(
        "ALTER TABLE t ALTER id TYPE bigint; ALTER SEQUENCE t_id_seq AS bigint INCREMENT 50;
         ALTER TABLE t ALTER n SET INCREMENT 7 SET CACHE 1 SET MINVALUE -5 SET START 3;
         ALTER SEQUENCE t_small_seq MAXVALUE 9 CYCLE; ALTER SEQUENCE turned INCREMENT -1 RESTART 500;
         ALTER SEQUENCE lowered RESTART 5; INSERT INTO t DEFAULT VALUES",
    )?;
    let before = replica.subscriber.rows(OPTIONS)?;
    assert_eq!(before.len(), 5, "{before:?}");
    assert_mentions(&replica.command(0, &[CHECK, &["--json"]].concat())?, &[r#""unpublished":[]"#]);
    assert_eq!(replica.subscriber.rows(OPTIONS)?, before);

    replica.command(0, CUTOVER)?;
    assert_eq!(replica.subscriber.rows(OPTIONS)?, replica.publisher.rows(OPTIONS)?);
    assert_eq!(replica.subscriber.value("INSERT INTO t DEFAULT VALUES RETURNING *")?, "51|8|2|499|6");
    Ok(())
}

#[test]
fn a_sequence_is_never_put_back_nor_narrowed_under_a_wider_column() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE SEQUENCE down INCREMENT -1;
         CREATE TABLE t (id serial PRIMARY KEY, past smallserial, wide serial, d int DEFAULT nextval('down'))",
    )?;
    replica.deliver("INSERT INTO t SELECT FROM generate_series(1, 3); ALTER SEQUENCE t_past_seq MAXVALUE 50")?;
    replica.subscriber.run(
        "ALTER SEQUENCE t_id_seq RESTART 5000; ALTER SEQUENCE down RESTART -70; SELECT setval('t_past_seq', 100);
         ALTER TABLE t ALTER wide TYPE bigint; ALTER SEQUENCE t_wide_seq AS bigint",
    )?;
    let text = replica.command(0, CUTOVER)?;
    assert_mentions(&text, &["at 5000, not yet used", "  sequence public.t_past_seq", "  sequence public.t_wide_seq"]);
    assert_eq!(replica.subscriber.value("INSERT INTO t DEFAULT VALUES RETURNING *")?, "5000|101|4|-70");
    assert_eq!(replica.subscriber.value("SELECT setval('t_wide_seq', 5000000000)")?, "5000000000");
    Ok(())
}

#[test]
fn a_sequence_that_no_column_uses_is_set_by_name_or_else_listed() -> Result<()> {
    let server = server()?;
    let replica = Replica::declare(&server, "CREATE SEQUENCE hidden; SELECT setval('hidden', 7)", PUBLISH_SCHEMA)?;
    replica.deliver_no_article("")?;
    replica.subscriber.run("CREATE SEQUENCE hidden")?;
    replica.publisher.run("REVOKE ALL ON hidden FROM CURRENT_USER")?;
    let is_readable = replica.publisher.role() != Some(Role::Limited);
    let expected = if is_readable { "Sequence public.hidden is at 7." } else { "  value of sequence public.hidden" };
    assert_mentions(&replica.command(0, CUTOVER)?, &[expected]);
    Ok(())
}
