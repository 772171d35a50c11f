//! Schema changes reach subscribers in stream order, and a table whose changes are not in the WAL is copied again.

use anyhow::Result;
use pg_cdc_tests::Agent;

use crate::dump::public_schema;
use crate::pgbench::{Load, advance, bank};
use crate::replica::{Replica, follow};
use crate::stage::{
    COPIED, DELIVERED, T, assert_mentions, assert_omits, server, server_with_absent_standby, while_commit_is_held,
};

tag_module!(MainPath, "every user depends on them");

#[test]
fn an_added_column_has_the_publishers_value_in_old_rows() -> Result<()> {
    let steps = [
        "INSERT INTO t VALUES (1, 'a'), (2, 'b'); INSERT INTO keyless VALUES (1), (2)",
        "ALTER TABLE t ADD c timestamptz NOT NULL DEFAULT now(), ADD a text[] DEFAULT '{\"x,\",NULL}', ADD e text DEFAULT '', ADD d d;
         ALTER TABLE t ALTER c DROP DEFAULT; ALTER TABLE keyless ADD c timestamptz DEFAULT now()",
        "UPDATE t SET v = 'z' WHERE id = 1; DELETE FROM keyless WHERE i = 1; ALTER TABLE t ADD g int GENERATED ALWAYS AS (id * 2) STORED",
    ];
    let schema = format!("{T} CREATE TABLE keyless (i int); CREATE DOMAIN d AS int DEFAULT txid_current() % 1000");
    follow(
        &server()?,
        &schema,
        &steps,
        0,
        ("SELECT count(DISTINCT c), min(a), min(e), sum(g) FROM t", &[r#"1|{"x,",NULL}||6"#]),
    )
}

#[test]
fn a_rewrite_that_changes_values_has_the_table_copied_and_no_other_does() -> Result<()> {
    let steps = [
        "INSERT INTO t VALUES (1, 'a')",
        "VACUUM FULL t",
        "CLUSTER t USING t_pkey",
        "ALTER TABLE t ALTER id TYPE bigint; INSERT INTO t VALUES (1e10, 'b')",
        "ALTER TABLE t ALTER v TYPE text USING upper(v); UPDATE t SET v = v || '!'",
        "ALTER TABLE t ADD r float8 DEFAULT random(), ADD n int GENERATED ALWAYS AS IDENTITY; INSERT INTO t VALUES (3, '3')",
        "DELETE FROM t WHERE id <> 3; ALTER TABLE t ALTER v TYPE int USING v::int",
    ];
    follow(&server()?, T, &steps, 3, ("SELECT id, pg_typeof(id), v + 1 FROM t", &["3|bigint|4"]))
}

#[test]
fn rows_and_ddl_in_one_transaction_keep_their_order() -> Result<()> {
    let steps = [
        "INSERT INTO t VALUES (1, 'old'); ALTER TABLE t DROP v; ALTER TABLE t ADD v text; INSERT INTO t VALUES (2, 'new');
         ALTER TABLE t RENAME v TO w; INSERT INTO t VALUES (3, 'w')",
        "SAVEPOINT s; ALTER TABLE t DROP w; ROLLBACK TO s; ALTER TABLE t DROP CONSTRAINT t_pkey; UPDATE t SET id = 1",
        "UPDATE t SET id = 1 + coalesce(4 - length(w), 0) * 2 / 3 + (w IS NOT NULL AND w = 'new')::int; ALTER TABLE t ADD PRIMARY KEY (id)",
    ];
    let steps = steps.map(|step| format!("BEGIN; {step}; COMMIT"));
    follow(
        &server()?,
        T,
        &steps.each_ref().map(String::as_str),
        0,
        ("SELECT id, w FROM t ORDER BY id", &["1|NULL", "2|new", "3|w"]),
    )
}

#[test]
fn a_table_that_takes_anothers_name_takes_it_on_the_subscriber_too() -> Result<()> {
    let steps = [
        "INSERT INTO t VALUES (1, 'first'); CREATE TABLE t2 (LIKE t INCLUDING ALL)",
        "ALTER TABLE t RENAME TO t_old; ALTER TABLE t2 RENAME TO t; INSERT INTO t VALUES (2, 'second')",
        "CREATE TABLE t3 (LIKE t INCLUDING ALL); DROP TABLE t; ALTER TABLE t3 RENAME TO t; ALTER INDEX t3_pkey RENAME TO t2_pkey",
        "DROP TABLE t; CREATE TABLE t (v int, id text PRIMARY KEY); INSERT INTO t VALUES (4, 'fourth')",
        "ALTER SCHEMA public RENAME TO shop; INSERT INTO shop.t VALUES (5, 'fifth')",
    ];
    let (server, query) = (server()?, "SELECT v FROM shop.t_old UNION ALL SELECT min(id) FROM shop.t");
    if !server.database("postgres").has_event_triggers() {
        // A new table is then copied, so a late subscriber never gets one that has been dropped since.
        return follow(&server, T, &steps, 0, (query, &["first", "fifth"]));
    }
    let query = format!("{query} UNION ALL SELECT v FROM t_former_2");
    follow(&server, T, &steps, 0, (&query, &["first", "fifth", "second"]))
}

#[test]
fn types_change_with_the_rows_that_use_them() -> Result<()> {
    let schema = "CREATE TYPE e AS ENUM ('a'); CREATE DOMAIN de AS e; CREATE DOMAIN nn AS int NOT NULL CONSTRAINT small CHECK (VALUE < 5);
                  CREATE TYPE pair AS (a int, b e); CREATE TABLE u (k de PRIMARY KEY, x e[], n nn, p pair); CREATE TABLE other (e e, r u)";
    let steps = [
        "INSERT INTO u VALUES ('a', '{a}', 1, '(1,a)'); INSERT INTO other SELECT 'a', u FROM u",
        "ALTER TYPE e RENAME VALUE 'a' TO 'z'; ALTER TYPE e ADD VALUE 'a'; ALTER TYPE e ADD VALUE 'it''s' BEFORE 'z'",
        "INSERT INTO u VALUES ('a', '{z,it''s}', 2); UPDATE u SET n = 3 WHERE k::e = 'z'",
        "ALTER TYPE pair ADD ATTRIBUTE c int, DROP ATTRIBUTE a; ALTER TYPE pair RENAME ATTRIBUTE b TO a; UPDATE u SET p.c = 9",
        "ALTER DOMAIN nn DROP CONSTRAINT small; ALTER DOMAIN nn DROP NOT NULL; INSERT INTO u VALUES ('it''s', NULL, NULL); UPDATE u SET n = n * 10",
        "ALTER TYPE e RENAME TO mood; DELETE FROM u WHERE k::mood = 'a'; ALTER TABLE u ADD later int; UPDATE other SET e = 'a'",
    ];
    follow(
        &server()?,
        schema,
        &steps,
        0,
        ("SELECT enum_range(NULL::mood), n, p FROM u WHERE n > 0", &["{it's,z,a}|30|(z,9)"]),
    )
}

#[test]
fn labels_are_added_and_used_while_a_copy_is_waited_for() -> Result<()> {
    let steps = [
        "INSERT INTO t VALUES (1, 'a'); ALTER TABLE t ADD r float8 DEFAULT random()",
        "ALTER TYPE e RENAME VALUE 'a' TO 'b'; ALTER TYPE e ADD VALUE 'a'; CREATE TYPE fresh AS ENUM ('x'); ALTER TABLE u ADD f fresh",
        "ALTER TYPE fresh ADD VALUE 'w' BEFORE 'x'",
        "INSERT INTO u VALUES ('a', 'w'), ('b', 'x')",
        "CREATE TYPE e2 AS ENUM ('a', 'b', 'c'); ALTER TABLE u ALTER e TYPE e2 USING e::text::e2; DROP TYPE e; ALTER TYPE e2 RENAME TO e",
    ];
    let schema = format!("{T} CREATE TYPE e AS ENUM ('a'); CREATE TABLE u (e e)");
    follow(&server()?, &schema, &steps, 2, ("SELECT enum_range(NULL::e), enum_range(NULL::fresh)", &["{a,b,c}|{w,x}"]))
}

#[test]
fn indexes_defaults_and_constraints_end_as_pg_dump_describes_them() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        &format!("{T} CREATE TABLE c (id serial PRIMARY KEY, t_id int REFERENCES t, n int CHECK (n > 0))"),
    )?;
    replica.deliver("INSERT INTO t VALUES (1, 'a'); INSERT INTO c (t_id, n) VALUES (1, 1)")?;
    for ddl in [
        "CREATE UNIQUE INDEX CONCURRENTLY by_v ON t (lower(v)) WHERE id > 0",
        "ALTER INDEX by_v RENAME TO by_lower",
        "ALTER TABLE t RENAME v TO w",
        "REINDEX TABLE CONCURRENTLY t",
        "ALTER TABLE t ALTER id TYPE bigint, ALTER w SET NOT NULL, ALTER w SET DEFAULT 'x'",
        "ALTER TABLE c DROP CONSTRAINT c_n_check, ADD UNIQUE (n) DEFERRABLE; UPDATE c SET n = -1",
        "ALTER TABLE t ALTER id ADD GENERATED BY DEFAULT AS IDENTITY; ALTER TABLE t ALTER id SET GENERATED ALWAYS",
        "ALTER TABLE t DROP CONSTRAINT t_pkey CASCADE, ADD PRIMARY KEY (w, id); ALTER TABLE t ADD UNIQUE (id)",
        "ALTER TABLE c ADD CONSTRAINT again FOREIGN KEY (t_id) REFERENCES t (id) ON DELETE SET NULL (t_id) NOT VALID",
        "ALTER TABLE c VALIDATE CONSTRAINT again; ALTER TABLE t ALTER id DROP IDENTITY; ALTER TABLE t ALTER w TYPE text COLLATE \"C\"",
        "DROP INDEX CONCURRENTLY by_lower",
    ] {
        let index = "SELECT max(oid) FROM pg_class WHERE relname ~ '^by_'";
        let before = replica.subscriber.value(index)?;
        let log = replica.deliver(ddl)?;
        if replica.publisher.has_event_triggers() {
            assert_omits(&log, DELIVERED, COPIED);
        }
        assert_eq!(public_schema(&replica.subscriber)?, public_schema(&replica.publisher)?, "after {ddl}");
        if ddl.contains("RENAME") {
            assert_ne!(before, "NULL");
            assert_eq!(replica.subscriber.value(index)?, before, "{ddl} rebuilt an index");
        }
    }
    Ok(())
}

#[test]
fn partitions_come_and_go() -> Result<()> {
    let schema = "CREATE SCHEMA away; CREATE TABLE p (id int PRIMARY KEY, v text) PARTITION BY RANGE (id);
                  CREATE TABLE away.p1 (v text, id int NOT NULL); INSERT INTO away.p1 VALUES ('a', 1)";
    let steps = [
        "ALTER TABLE p ATTACH PARTITION away.p1 FOR VALUES FROM (0) TO (10); INSERT INTO p VALUES (2, 'b')",
        "CREATE TABLE p2 PARTITION OF p FOR VALUES FROM (10) TO (20); CREATE TABLE rest PARTITION OF p DEFAULT;
         INSERT INTO p VALUES (11, 'before'), (12, 'c'), (25, 'd'); DELETE FROM p WHERE id = 11",
        "UPDATE p SET id = 13 WHERE id = 2; TRUNCATE away.p1; INSERT INTO p VALUES (3, 'c')",
        "ALTER TABLE p DETACH PARTITION away.p1; INSERT INTO p VALUES (4, 'in the rest'); ALTER TABLE p RENAME id TO k",
        "CREATE TABLE p3 PARTITION OF p FOR VALUES FROM (30) TO (40); INSERT INTO p VALUES (33, 'stays'); TRUNCATE rest",
        "DROP TABLE p2",
        "CREATE TABLE branch PARTITION OF p FOR VALUES FROM (50) TO (60) PARTITION BY LIST (k); CREATE TABLE twig PARTITION OF branch DEFAULT",
        "DROP TABLE twig; DROP TABLE branch; INSERT INTO p VALUES (55); TRUNCATE rest",
    ];
    follow(&server()?, schema, &steps, 1, ("TABLE p", &["33|stays"]))
}

#[test]
fn a_table_that_is_published_again_and_again_gets_its_partitions_each_time() -> Result<()> {
    let server = server()?;
    let schema = "CREATE SCHEMA away; CREATE TABLE p (id int PRIMARY KEY) PARTITION BY LIST (id);
                  CREATE TABLE away.part PARTITION OF p DEFAULT; INSERT INTO p VALUES (1)";
    let replica = Replica::declare(&server, schema, "CALL cdc.create_publication('p', tables => '{p}')")?;
    replica.deliver("")?;
    for copy in ["second", "third", "fourth"] {
        replica.deliver_no_article("CALL cdc.drop_article('p', 'p')")?;
        replica.deliver(&format!("CALL cdc.add_article('p', 'p', destination => 'public.{copy}')"))?;
    }
    replica.deliver("ALTER TABLE away.part RENAME TO renamed")?;
    assert_eq!(replica.subscriber.rows("SELECT tableoid::regclass FROM fourth")?, ["away.renamed"]);
    Ok(())
}

#[test]
fn a_partition_whose_bound_cannot_travel_has_the_table_copied() -> Result<()> {
    let schema = "CREATE TABLE h (a int, b text) PARTITION BY HASH (a); CREATE TABLE h0 PARTITION OF h FOR VALUES WITH (MODULUS 2, REMAINDER 0);
                  CREATE TABLE h1 PARTITION OF h FOR VALUES WITH (MODULUS 2, REMAINDER 1)";
    let steps =
        ["INSERT INTO h SELECT g FROM generate_series(1, 20) g; UPDATE h SET b = 'x'", "TRUNCATE h0", "TRUNCATE h"];
    follow(&server()?, schema, &steps, 1, ("TABLE h", &[]))
}

#[test]
fn inheriting_tables_keep_their_own_rows() -> Result<()> {
    let schema = format!(
        "{T} CREATE TABLE kid (e int) INHERITS (t); ALTER TABLE kid ADD PRIMARY KEY (id);
         INSERT INTO t VALUES (1, 'p'); INSERT INTO kid VALUES (1, 'c', 5)"
    );
    let steps = [
        "DELETE FROM ONLY t",
        "INSERT INTO t VALUES (1, 'again'); UPDATE ONLY t SET v = 'x'; TRUNCATE ONLY t",
        "ALTER TABLE t ADD w int DEFAULT 3, ADD CHECK (id > 0); ALTER TABLE t RENAME v TO name; ALTER TABLE t ALTER id TYPE bigint",
    ];
    follow(&server()?, &schema, &steps, 0, ("SELECT tableoid::regclass, * FROM t", &["kid|1|c|3"]))
}

#[test]
fn a_second_copy_under_load_shows_only_whole_states() -> Result<()> {
    let server = server()?;
    let replica = Replica { publisher: bank(&server)?, subscriber: server.create_database("subscriber")? };
    let db = &replica.publisher;
    db.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
    db.subscribe("s", "p", &replica.subscriber)?;
    replica.deliver("")?;
    let (load, _agent) = (Load::start(db)?, Agent::start(db, &[])?);
    for change in [
        "CALL cdc.reinitialize_subscription('s', 'pgbench_history')",
        "ALTER TABLE pgbench_accounts ALTER filler TYPE char(84) USING 'rewritten'",
        "CALL cdc.reinitialize_subscription('s', 'pgbench_tellers')",
    ] {
        db.run(change)?;
        advance(&replica.subscriber, 600)?;
        db.run("SELECT cdc.wait_for_subscription('s')")?;
    }
    load.stop(db)?;
    replica.catch_up()?;
    assert_eq!(db.value("SELECT count(*) FROM cdc.agent_history WHERE event = 'copy'")?, "3");
    Ok(())
}

#[test]
fn a_second_copy_waits_for_a_commit_that_the_stream_has_passed() -> Result<()> {
    let server = server_with_absent_standby()?;
    let replica = Replica::of_schema(&server, T)?;
    let mut agent = None;
    while_commit_is_held(&replica.publisher, "INSERT INTO t VALUES (1)", || {
        replica.publisher.run("CALL cdc.reinitialize_subscription('s', 't')")?;
        let agent = agent.insert(Agent::start(&replica.publisher, &[])?);
        pg_cdc_tests::wait_for("the agent to wait", || Ok(agent.log()?.contains("not yet visible")))
    })?;
    replica.catch_up()
}

#[test]
fn a_rewrite_or_a_new_label_does_not_spoil_a_snapshot_that_is_under_way() -> Result<()> {
    let server = server()?;
    let schema =
        format!("{T} INSERT INTO t VALUES (1); CREATE TYPE e AS ENUM ('a', 'b'); CREATE TABLE u AS SELECT 'a'::e");
    let replica = Replica::declare(&server, &schema, "CALL cdc.create_publication('p', '{t,u}')")?;
    let (mut rewriting, mut blocker) = (replica.publisher.session()?, replica.subscriber.session()?);
    blocker.run(&format!(
        "{T} CREATE FUNCTION stall() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END $$;
         CREATE TRIGGER stall AFTER INSERT ON t EXECUTE FUNCTION stall(); ALTER TABLE t ENABLE ALWAYS TRIGGER stall; SELECT pg_advisory_lock(1)"
    ))?;
    rewriting.run("BEGIN; ALTER TABLE t ADD r float8 DEFAULT random(); ALTER TABLE t DROP r")?;
    let _agent = Agent::start(&replica.publisher, &[])?;
    replica.publisher.wait_until("SELECT blocked_by ~ 'on the publisher' FROM cdc.subscription_status")?;
    rewriting.run("COMMIT")?;
    replica.publisher.wait_until("SELECT blocked_by ~ 'on the subscriber' FROM cdc.subscription_status")?;
    rewriting.run("ALTER TYPE e RENAME VALUE 'a' TO 'c'; ALTER TYPE e RENAME VALUE 'b' TO 'a'; ALTER TYPE e RENAME VALUE 'c' TO 'b'")?;
    drop(blocker);
    replica.catch_up()
}

#[test]
fn a_column_that_the_subscriber_had_first_gets_the_publishers_values() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    replica.subscriber.run("ALTER TABLE t ADD w int DEFAULT 1; CREATE VIEW mine AS SELECT id FROM t")?;
    assert_mentions(&replica.deliver("ALTER TABLE t ADD w int DEFAULT 2")?, &["a column \"w\" of its own"]);
    assert_eq!(replica.subscriber.rows("TABLE mine")?, ["1"]);
    Ok(())
}

#[test]
fn the_widest_table_and_the_longest_names_come_through() -> Result<()> {
    let columns: Vec<_> = (1..1599).map(|number| format!("c{number} boolean")).collect();
    let long = "x".repeat(62);
    let schema = format!(
        r#"CREATE TABLE wide (id int PRIMARY KEY, {}); CREATE TABLE {long}a (id int PRIMARY KEY); CREATE TABLE {long}b (LIKE {long}a INCLUDING ALL);
           CREATE TABLE "A.b""c" ("select" int PRIMARY KEY, "__$operation" int, rows int, hash int)"#,
        columns.join(", ")
    );
    let rows = format!(
        "INSERT INTO wide (id) VALUES (1); UPDATE wide SET c1598 = true; INSERT INTO {long}a VALUES (1); INSERT INTO {long}b VALUES (2)"
    );
    let ddl = r#"ALTER TABLE "A.b""c" ADD "x'$1 %s \" text DEFAULT E'it''s \\ $$'; ALTER TABLE "A.b""c" RENAME TO "d;e"; CREATE INDEX "i""" ON "d;e" (rows)"#;
    let steps = [&rows, r#"INSERT INTO "A.b""c" VALUES (1)"#, ddl, "ALTER TABLE wide ADD last int DEFAULT 1"];
    let server = server()?;
    follow(&server, &schema, &steps, 0, (r#"TABLE "d;e""#, &[r"1|NULL|NULL|NULL|it's \ $$"]))?;
    crate::replica::command(&server.database("publisher"), 0, &["validate", "--subscription", "s"]).map(drop)
}

#[test]
#[tag(NotLimited, "it expects DDL to be refused or to wait; see remote::following")]
fn a_type_that_is_altered_while_a_table_comes_to_use_it_is_not_put_back() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(
        &server,
        "CREATE TYPE e AS ENUM ('a'); CREATE DOMAIN d AS int NOT NULL; CREATE TABLE w AS SELECT 'a'::e, 1::d",
    )?;
    let db = &replica.publisher;
    for (first, second) in [
        ("CREATE TABLE x (e e)", "ALTER TYPE e RENAME VALUE 'a' TO 'z'"),
        ("ALTER TABLE x ADD d d", "ALTER DOMAIN d RENAME TO d2"),
        ("ALTER TYPE e RENAME VALUE 'z' TO 'y'", "CREATE TABLE y (e e)"),
    ] {
        let mut open = db.session()?;
        open.run(&format!("BEGIN; {first}"))?;
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| db.run(second));
            db.wait_until("SELECT count(*) = 1 FROM pg_locks WHERE NOT granted")?;
            open.run("COMMIT").and(waiting.join().expect("it panicked"))
        })?;
        replica.deliver("")?;
        replica.command(0, &["validate", "--subscription", "s"])?;
    }
    Ok(())
}

#[test]
fn what_the_publisher_has_dropped_is_in_nobodys_way() -> Result<()> {
    let schema = "CREATE EXTENSION citext; CREATE TYPE status AS ENUM ('a'); CREATE DOMAIN d AS int;
                  CREATE TABLE t AS SELECT 'a'::status AS s, -1::d AS n, 'x'::citext AS c; CREATE TABLE old AS SELECT (-1)::d AS v, NULL::d AS w";
    let steps = [
        "ALTER TABLE t ALTER s TYPE text; DROP TYPE status; CREATE TABLE status (name text)",
        "DROP TABLE old; CREATE TYPE old AS ENUM ('b'); ALTER TABLE t ADD o old DEFAULT 'b'",
        "ALTER TABLE t ALTER n TYPE d USING abs(n); ALTER DOMAIN d ADD CHECK (VALUE > 0); ALTER DOMAIN d SET NOT NULL",
        "CREATE SCHEMA ext; ALTER EXTENSION citext SET SCHEMA ext; UPDATE t SET c = 'y'",
    ];
    follow(&server()?, schema, &steps, 2, ("TABLE t", &["a|1|y|b"]))
}

#[test]
fn a_reader_on_the_subscriber_holds_up_no_ddl_on_the_publisher() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let (db, _agent) = (&replica.publisher, Agent::start(&replica.publisher, &[])?);
    let mut reader = replica.subscriber.session()?;
    reader.run("BEGIN; TABLE t")?;
    db.run("ALTER TABLE t ADD u uuid DEFAULT gen_random_uuid()")?;
    db.wait_until("SELECT blocked_by ~ 'on the subscriber' FROM cdc.subscription_status")?;
    db.run("SET lock_timeout = '5s'; ALTER TABLE t ADD x int; INSERT INTO t VALUES (2)")?;
    drop(reader);
    replica.catch_up()
}

#[test]
fn a_copy_waits_for_a_partition_that_is_half_detached() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE p (i int) PARTITION BY LIST (i); CREATE TABLE p1 PARTITION OF p FOR VALUES IN (1); INSERT INTO p VALUES (1)";
    let replica = Replica::declare(&server, schema, "CALL cdc.create_publication('p', '{p}')")?;
    let (mut reader, mut detaching) = (replica.publisher.session()?, replica.publisher.session()?);
    reader.run("BEGIN; TABLE p")?;
    detaching.run("SET lock_timeout = '200ms'")?;
    detaching.error("ALTER TABLE p DETACH PARTITION p1 CONCURRENTLY")?;
    drop(reader);
    assert_mentions(&replica.fail("DELETE FROM p1")?, &["ALTER TABLE public.p DETACH PARTITION public.p1 FINALIZE"]);
    replica.deliver("ALTER TABLE p DETACH PARTITION p1 FINALIZE").map(drop)
}
