//! `pgcdc cutover --reverse`.

use anyhow::Result;
use pg_cdc_tests::{Agent, Server};

use crate::replica::{PUBLISH_SCHEMA, Replica, command};
use crate::stage::{T, assert_error, assert_mentions, assert_omits, publisher, server};

const SHOP: &str = "CREATE TABLE t (id serial PRIMARY KEY, v text); INSERT INTO t (v) VALUES ('first');
                    CREATE VIEW shown AS TABLE t";
const REVERSE: &[&str] = &["cutover", "--subscription", "s", "--reverse"];
const SNAPSHOTS: &str = "SELECT message FROM cdc.agent_history WHERE event IN ('snapshot', 'copy')";

#[test]
#[tag(NotRemote, "the new server needs the extension")]
fn a_move_is_undone_and_done_again_with_no_copy_and_no_write_lost() -> Result<()> {
    let (one, other) = (server()?, server()?);
    let (old, new) = (one.create_database("shop")?, other.create_database("shop")?);
    old.run(SHOP)?;
    let report = command(&old, 0, &["move", "--to", &new.conninfo(), "--cutover", "--reverse"])?;
    assert_mentions(&report, &["\"move_reverse\" feeds the former publisher"]);

    for (live, former, name) in [(&new, &old, "move_reverse"), (&old, &new, "move"), (&new, &old, "move_reverse")] {
        assert_error(former.error("DELETE FROM t")?, "25006", &["read-only copy", name]);
        assert_eq!(former.value("SELECT count(*) FROM cdc.publications")?, "0");
        live.run(&format!("INSERT INTO t (v) VALUES ('{name}'); UPDATE t SET v = v || '+'"))?;
        Agent::once(live)?;
        live.ensure_equal(former, &["t", "shown"])?;
        assert_omits(&live.value(SNAPSHOTS)?, "on trust", "copied");
        live.run("INSERT INTO t (v) VALUES ('last')")?;
        command(live, 0, &["cutover", "--subscription", name, "--reverse"])?;
    }
    assert_eq!(old.value("SELECT count(*), max(id) FROM t")?, "7|7");
    old.ensure_equal(&new, &["t"])
}

#[test]
#[tag(NotRemote, "the new server needs the extension")]
fn tables_go_back_under_their_own_names_and_no_others_do() -> Result<()> {
    let server = server()?;
    let calls = format!("{PUBLISH_SCHEMA}; CALL cdc.alter_article('p', 't', destination => 'copies.u')");
    let replica @ Replica { publisher: old, subscriber: new } = &Replica::declare(&server, SHOP, &calls)?;
    new.run("CREATE TABLE own (id int)").and_then(|()| replica.deliver(""))?;
    replica.command(0, REVERSE)?;
    new.run("INSERT INTO copies.u (v) VALUES ('second'); CREATE TABLE later AS SELECT 1 AS id")
        .and_then(|()| Agent::once(new))?;
    assert_eq!(old.rows("SELECT * FROM t ORDER BY id")?, ["1|first", "2|second"]);
    assert_eq!(old.value("SELECT to_regclass('own'), id FROM later")?, "NULL|1");
    Ok(())
}

#[test]
#[tag(NotRemote, "the new server needs the extension")]
fn after_an_earlier_cutover_it_copies_what_has_been_written_since() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, SHOP)?;
    replica.command(0, &REVERSE[..3])?;
    replica.subscriber.run("INSERT INTO t (v) VALUES ('since')")?;
    replica.command(0, REVERSE)?;
    assert_eq!(replica.publisher.rows("SELECT v FROM t ORDER BY id")?, ["first", "since"]);
    Ok(())
}

#[test]
fn where_there_can_be_no_way_back_nothing_is_cut_over() -> Result<()> {
    let (server, plain) = (server()?, Server::builder().remote(None).without_pg_cdc().start()?);
    let replica = Replica { publisher: publisher(&server, T)?, subscriber: plain.create_database("new")? };
    replica.publisher.run(PUBLISH_SCHEMA).and_then(|()| replica.publisher.subscribe("s", "p", &replica.subscriber))?;
    replica.deliver("")?;
    assert_mentions(
        &replica.command(1, REVERSE)?,
        &["cannot feed the former one", "the new server", "Nothing was changed"],
    );
    replica.deliver("CALL cdc.alter_article('p', 't', where_clause => 'id > 0')")?;
    assert_mentions(&replica.command(1, REVERSE)?, &["only a part of public.t"]);
    replica.deliver("INSERT INTO t VALUES (1)").map(drop)
}
