//! Declaring and dropping publications and subscriptions.

mod dependencies;
mod dropped;
mod feeders;
mod locks;
mod own_rows;
mod partitions;
mod running;
mod swaps;

use anyhow::Result;
use pg_cdc_tests::Program;

use crate::stage::{T, assert_error, assert_omits, publisher, server};

#[test]
fn a_bad_declaration_names_what_is_wrong() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.create_publication('p', tables => '{t,t}'); CALL cdc.create_subscription('s', 'p')")?;
    for (call, sqlstate, words) in [
        ("create_publication('p', '{t}')", "42710", "already exists"),
        ("create_publication('q', max_queue_size => 'big')", "22023", "invalid size"),
        ("create_publication('q', max_queue_age => '0')", "22023", "more than zero"),
        ("create_subscription('z', 'p', if_not_empty => 'drop')", "22023", "'truncate'"),
        ("alter_subscription('s', apply_mode => 'set')", "22023", "'ordered'"),
        ("resume_subscription('s', on_conflict => 'ignore')", "22023", "'overwrite'"),
        ("pause_subscription('z')", "42704", "does not exist"),
        ("create_publication('q', '{t,NULL}')", "22023", "no null"),
        ("create_publication(NULL, '{t}')", "22023", "name"),
        ("create_publication(repeat('x', 64), '{t}')", "22023", "63 bytes"),
        ("create_subscription('s', 'p')", "42710", "already exists"),
        ("create_subscription('z', 'q')", "42704", "There are: p."),
        ("create_subscription('z', 'p', ' ')", "22023", "must not be empty"),
        ("drop_publication('p')", "2BP01", "They are: s."),
        ("drop_publication('q')", "42704", "does not exist"),
        ("drop_subscription('z')", "42704", "does not exist"),
    ] {
        assert_error(db.error(&format!("CALL cdc.{call}"))?, sqlstate, &[words]);
    }
    db.run("CALL cdc.drop_subscription('z', if_exists => true); CALL cdc.drop_publication('q', if_exists => true)")?;
    assert_eq!(db.value("SELECT subscription, publication, state, lag FROM cdc.subscription_status")?, "s|p|new|NULL");
    Ok(())
}

#[test]
fn an_address_with_a_password_is_refused_without_repeating_it() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.create_publication('p', '{t}')")?;
    for address in [
        "host=h password=hush",
        "password = hush",
        "host=h pasword=hush",
        "host= password=hush",
        "sslpassword=hush",
        "dbname=postgresql://u:hush@h/d",
        "postgresql://u:hu/shush@/d",
        "postgresql://h/d?pass%77ord=hush",
        "postgresql://u:hush@h/d",
        "postgressql://u:hush@h/d",
        "postgres://h/d?sslmode=require&password=hush",
    ] {
        let error = db.error(&format!("CALL cdc.create_subscription('s', 'p', '{address}')"))?;
        assert!(!error.to_string().contains("hush"));
        assert_error(error, "22023", &["password file"]);
    }
    db.run("CALL cdc.create_subscription('s', 'p')")?;
    for address in [
        "postgresql://u@h:5432/password?passfile=/x",
        "postgres://[::1]:5432,h:5433/d?user=a@b&sslmode=require",
        "postgresql:///d?host=%2Ftmp",
        r"  host = h dbname='a \' b' options='-c x=1' application_name=a\ b user=",
        "my shop",
    ] {
        db.run(&format!("CALL cdc.alter_subscription('s', $${address}$$)"))?;
    }
    let refusal = pg_cdc_tests::pgcdc()?.args(["status", "dbname=shop password=hush"]).end_with(2)?;
    assert_omits(&refusal, "--help", "hush");
    Ok(())
}

#[test]
#[tag(NotLimited, "it expects a keyed table to keep its own replica identity")]
fn a_table_has_full_identity_only_while_something_needs_it() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{T} CREATE TABLE keyless (i int)"))?;
    for (call, identities) in [
        ("create_publication('p', '{t,keyless}')", "f,d"),
        ("enable_table('t')", "f,f"),
        ("enable_table('keyless')", "f,f"),
        ("disable_table('t')", "f,d"),
        ("disable_table('keyless')", "f,d"),
        ("drop_publication('p')", "d,d"),
    ] {
        db.run(&format!("CALL cdc.{call}"))?;
        let query =
            "SELECT string_agg(relreplident, ',' ORDER BY relname) FROM pg_class WHERE relname IN ('keyless', 't')";
        assert_eq!(db.value(query)?, identities, "after {call}");
    }
    assert_eq!(db.rows("SELECT tablename FROM pg_publication_tables")?, ["control"]);

    // What the owner chooses meanwhile stays.
    db.run("CALL cdc.create_publication('p', '{t}'); CALL cdc.enable_table('t'); CALL cdc.disable_table('t')")?;
    db.run("ALTER TABLE t REPLICA IDENTITY FULL; CALL cdc.drop_publication('p')")?;
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 't'")?, "f");
    Ok(())
}
