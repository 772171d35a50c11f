//! Set apply: where it is chosen, and what merging and reordering could get wrong.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server};

use crate::replica::{command, ensure_articles_equal};
use crate::stage::{BIG, DELIVERED, SET_FAILED, T, assert_mentions, assert_omits, publisher, server};

/// Schema `public`, copied to a subscriber in each mode. Each subscription is named after its database.
pub struct BothModes<'s> {
    pub publisher: Database<'s>,
    pub sets: Database<'s>,
    pub ordered: Database<'s>,
}

impl<'s> BothModes<'s> {
    pub fn new(server: &'s Server, schema: &str) -> Result<Self> {
        let publisher = publisher(server, schema)?;
        publisher.run("CALL cdc.create_publication('p', schemas => '{public}')")?;
        let (sets, ordered) = (server.create_database("sets")?, server.create_database("ordered")?);
        publisher.run(&format!(
            "CALL cdc.create_subscription('sets', 'p', $${}$$); CALL cdc.create_subscription('ordered', 'p', $${}$$, apply_mode => 'ordered')",
            sets.conninfo(),
            ordered.conninfo()
        ))?;
        Agent::once(&publisher).map(|_| Self { publisher, sets, ordered })
    }

    pub fn on_subscribers(&self, sql: &str) -> Result<()> {
        self.sets.run(sql).and_then(|()| self.ordered.run(sql))
    }

    /// Runs `sql` and then the agent. Both subscribers must be equal, and no set may have failed on the way.
    fn deliver(&self, sql: &str) -> Result<()> {
        self.publisher.run(sql)?;
        assert_omits(&Agent::once(&self.publisher)?, DELIVERED, SET_FAILED);
        [&self.sets, &self.ordered]
            .into_iter()
            .try_for_each(|subscriber| ensure_articles_equal(&self.publisher, subscriber))
    }

    /// A counter of the table's on each subscriber, once the agent's sessions have ended.
    fn counted(&self, counter: &str, table: &str) -> Result<[u64; 2]> {
        self.publisher
            .wait_until("SELECT NOT EXISTS (SELECT FROM pg_stat_activity WHERE datname IN ('sets', 'ordered'))")?;
        let query = format!("SELECT {counter} FROM pg_stat_user_tables WHERE relname = '{table}'");
        Ok([self.sets.value(&query)?.parse()?, self.ordered.value(&query)?.parse()?])
    }
}

fn hundred_updates(table: &str) -> String {
    format!("DO $$ BEGIN FOR n IN 1 .. 100 LOOP UPDATE {table} SET v = n; COMMIT; END LOOP; END $$")
}

#[test]
fn changes_are_merged_only_where_the_subscriber_cannot_tell() -> Result<()> {
    let trigger = "CREATE TRIGGER x AFTER UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION nothing()";
    let cases = [
        ("plain", String::new(), 1),
        ("dormant", trigger.into(), 1),
        ("stamped", "ALTER TABLE {} ADD at timestamptz DEFAULT now()".into(), 1),
        ("replica", format!("{trigger}; ALTER TABLE {{}} ENABLE REPLICA TRIGGER x"), 100),
        ("always", format!("{trigger}; ALTER TABLE {{}} ENABLE ALWAYS TRIGGER x"), 100),
        (
            "ruled",
            "CREATE RULE x AS ON UPDATE TO {} DO ALSO NOTIFY x; ALTER TABLE {} ENABLE REPLICA RULE x".into(),
            100,
        ),
        ("published", "CREATE PUBLICATION onward FOR TABLE {}".into(), 100),
        ("numbered", "ALTER TABLE {} ADD n serial".into(), 100),
        ("loose", "ALTER TABLE {} DROP CONSTRAINT {}_pkey".into(), 100),
    ];
    let server = server()?;
    let create = |(table, ..): &(&str, _, _)| {
        format!("CREATE TABLE {table} (id int PRIMARY KEY, v text); INSERT INTO {table} VALUES (1);")
    };
    let both = BothModes::new(&server, &cases.iter().map(create).collect::<String>())?;
    both.on_subscribers("CREATE FUNCTION nothing() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'")?;
    for (table, on_subscriber, _) in &cases {
        both.on_subscribers(&on_subscriber.replace("{}", table))?;
        both.publisher.run(&hundred_updates(table))?;
    }
    both.deliver("")?;
    for (table, _, updates) in cases {
        assert_eq!(both.counted("n_tup_upd", table)?, [updates, 100], "in {table}");
    }

    both.publisher.run(&hundred_updates("plain"))?;
    both.deliver("CALL cdc.alter_subscription('sets', apply_mode => 'ordered'); CALL cdc.alter_subscription('ordered', apply_mode => 'auto')")?;
    assert_eq!(both.counted("n_tup_upd", "plain")?, [101, 101]);
    assert_eq!(
        both.publisher.rows("SELECT subscription, apply_mode FROM cdc.subscription_status")?,
        ["ordered|auto", "sets|ordered"]
    );
    Ok(())
}

#[test]
fn a_trigger_counts_from_the_moment_that_it_is_enabled() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(&server, &format!("{T} INSERT INTO t VALUES (1)"))?;
    let _agent = Agent::start(&both.publisher, &[])?;
    let deliver = || {
        both.publisher.run("UPDATE t SET v = 'a'; UPDATE t SET v = 'b'; UPDATE t SET v = 'c'")?;
        both.publisher.run("SELECT cdc.wait_for_subscription('sets', '80 s')")
    };
    deliver()?;
    both.sets.run(
        "CREATE TABLE seen (v text);
         CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (NEW.v); RETURN NULL; END';
         CREATE TRIGGER see AFTER UPDATE ON t FOR EACH ROW EXECUTE FUNCTION see(); ALTER TABLE t ENABLE REPLICA TRIGGER see",
    )?;
    deliver()?;
    assert_eq!(both.sets.rows("TABLE seen")?, ["a", "b", "c"]);
    Ok(())
}

#[test]
fn large_values_outlast_merging_and_a_moving_key() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(
        &server,
        &format!(
            "{BIG} CREATE TABLE d (id int PRIMARY KEY, n int, body text); CREATE TABLE k (id text PRIMARY KEY, n int, body text);
             ALTER TABLE k ALTER id SET STORAGE EXTERNAL"
        ),
    )?;
    both.deliver(
        "INSERT INTO d VALUES (1, 0, big()), (3, 0, big()); UPDATE d SET n = 1; UPDATE d SET id = 2 WHERE id = 1;
         UPDATE d SET body = NULL WHERE id = 3; UPDATE d SET n = 2;
         INSERT INTO k SELECT g || left(big(), 2500), 0, big() FROM generate_series(1, 3) g; UPDATE k SET n = 1",
    )?;
    both.deliver("UPDATE d SET body = big() || id; UPDATE d SET n = 3; UPDATE d SET n = 4; UPDATE k SET n = 2; UPDATE k SET n = 3")?;
    both.deliver("UPDATE d SET n = 5; UPDATE d SET body = big() WHERE id = 2; UPDATE k SET id = 'x' || id WHERE id < '2'; UPDATE k SET n = 4")?;
    assert_eq!(both.sets.rows("SELECT id, n, length(body) FROM d ORDER BY id")?, ["2|5|128000", "3|5|128001"]);
    Ok(())
}

#[test]
fn keys_and_unique_values_can_be_swapped() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(&server, &format!("{T} CREATE UNIQUE INDEX ON t (v)"))?;
    both.deliver(
        "INSERT INTO t VALUES (1, 'a'), (2, 'b'); UPDATE t SET id = 0 WHERE id = 1; UPDATE t SET id = 1 WHERE id = 2;
         UPDATE t SET id = 2 WHERE id = 0; INSERT INTO t VALUES (9, 'x'); DELETE FROM t WHERE id = 9",
    )?;
    assert_eq!(both.sets.rows("TABLE t ORDER BY id")?, ["1|b", "2|a"]);
    both.deliver(
        "UPDATE t SET v = 'tmp' WHERE id = 1; UPDATE t SET v = 'b' WHERE id = 2; UPDATE t SET v = 'a' WHERE id = 1",
    )?;
    both.deliver("INSERT INTO t VALUES (3, 'c'); UPDATE t SET v = 'd' WHERE id = 2; UPDATE t SET v = 'b' WHERE id = 1; UPDATE t SET v = 'a' WHERE id = 3")?;
    assert_eq!(both.sets.rows("TABLE t ORDER BY id")?, ["1|b", "2|d", "3|a"]);
    Ok(())
}

#[test]
fn large_sets_neither_outgrow_a_statement_nor_scan_for_each_row() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(
        &server,
        "CREATE TABLE w (a int, b int, PRIMARY KEY (a, b)); CREATE TABLE h (a int, b text);
         CREATE TABLE whole (a int PRIMARY KEY, b text); ALTER TABLE whole REPLICA IDENTITY FULL",
    )?;
    both.on_subscribers("ANALYZE")?;
    both.deliver("INSERT INTO w SELECT g, g FROM generate_series(1, 40000) g; INSERT INTO h SELECT g % 500, 'x' FROM generate_series(1, 1000) g")?;
    both.deliver(
        "DELETE FROM w; UPDATE h SET b = 'y'; INSERT INTO whole VALUES (-1), (-2); TRUNCATE w; UPDATE whole SET b = 'y'; TRUNCATE w;
         DO $$ BEGIN FOR n IN 1 .. 2000 LOOP BEGIN INSERT INTO whole VALUES (n); EXCEPTION WHEN others THEN END; END LOOP; END $$;
         TRUNCATE w; UPDATE whole SET b = 'z'; INSERT INTO h VALUES (0, repeat('x', 5000000))",
    )?;
    for (table, rows) in [("h", 1000), ("whole", 2000)] {
        let [read, _] = both.counted("seq_tup_read + coalesce(idx_tup_fetch, 0)", table)?;
        assert!(read < 10 * rows, "{read} rows of {table} were read");
    }
    Ok(())
}

#[test]
fn a_row_edited_by_hand_stops_a_set_at_the_very_transaction() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(
        &server,
        &format!("{T} INSERT INTO t SELECT generate_series(1, 3); ALTER TABLE t ADD u int UNIQUE"),
    )?;
    let db = &both.publisher;
    for (by_hand, at_fault, afterwards, error) in [
        (
            "DELETE FROM t WHERE id = 2",
            "UPDATE t SET v = 'x' WHERE id = 2",
            "DELETE FROM t WHERE id = 2",
            "P0002|(id)=(2)",
        ),
        ("INSERT INTO t VALUES (9)", "INSERT INTO t VALUES (9)", "DELETE FROM t WHERE id = 9", "23505|(id)=(9)"),
        (
            "INSERT INTO t VALUES (50, '', 5)",
            "INSERT INTO t VALUES (9, '', 5)",
            "DELETE FROM t WHERE id = 9",
            "23505|(id)=(9)",
        ),
        (
            "INSERT INTO t VALUES (50, '', 5)",
            "INSERT INTO t VALUES (8, '', 5)",
            "UPDATE t SET u = 6 WHERE id = 8",
            "23505|(id)=(8)",
        ),
        ("DELETE FROM t WHERE id = 3", "DELETE FROM t WHERE id = 3", "INSERT INTO t VALUES (3)", "P0002|(id)=(3)"),
    ] {
        both.sets.run(by_hand)?;
        for sql in [
            &hundred_updates("t").replace("v = n", "v = n WHERE id = 1"),
            at_fault,
            afterwards,
            "UPDATE t SET v = 'later'",
        ] {
            db.run(sql)?;
        }
        command(db, 1, &["agent", "--once"])?;
        assert_eq!(
            db.value("SELECT error_sqlstate, error_key FROM cdc.subscription_status WHERE subscription = 'sets'")?,
            error
        );
        assert_eq!(
            db.value("SELECT pending_transactions FROM cdc.subscription_status WHERE subscription = 'sets'")?,
            "3"
        );
        assert_eq!(both.sets.value("SELECT v FROM t WHERE id = 1")?, "100");
        both.deliver("CALL cdc.reinitialize_subscription('sets')")?;
    }
    Ok(())
}

#[test]
fn a_set_that_has_no_room_goes_row_by_row() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(
        &server,
        "CREATE TABLE h (a int, b text); INSERT INTO h SELECT g, repeat('x', 500) FROM generate_series(1, 1000) g",
    )?;
    both.sets.run("ALTER DATABASE sets SET work_mem = '64kB'; ALTER DATABASE sets SET temp_file_limit = 0")?;
    both.publisher.run("UPDATE h SET a = -a")?;
    assert_mentions(&Agent::once(&both.publisher)?, &[SET_FAILED, "temp_file_limit"]);
    both.publisher.ensure_equal(&both.sets, &["h"])
}

#[test]
fn a_bulk_load_does_not_let_versions_of_a_hot_row_pile_up_in_one_commit() -> Result<()> {
    let server = server()?;
    let both = BothModes::new(
        &server,
        &format!("{T} CREATE TABLE hot (id int PRIMARY KEY, v text); INSERT INTO hot VALUES (1)"),
    )?;
    both.sets.run("CREATE PUBLICATION onward FOR TABLE hot")?;
    both.publisher.run("INSERT INTO t SELECT generate_series(1, 5000)")?;
    both.publisher.run(&hundred_updates("hot").replace("100", "6000"))?;
    both.deliver("")?;
    for subscriber in [&both.sets, &both.ordered] {
        assert_eq!(subscriber.value("SELECT turn >= 3 FROM pgcdc.subscriptions")?, "t");
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "it counts on where a worker ends a batch")]
fn a_table_that_joins_a_long_run_late_is_judged_by_itself() -> Result<()> {
    let server = server()?;
    let late = "CREATE TABLE late (id int PRIMARY KEY, v text); INSERT INTO late VALUES (1)";
    let both = BothModes::new(&server, &format!("{T} INSERT INTO t SELECT generate_series(1, 3000); {late}"))?;
    both.sets.run("CREATE PUBLICATION onward FOR TABLE late")?;
    // A table's very first change starts a new run.
    let updates = "UPDATE late SET v = 0; UPDATE t SET v = 'a'; UPDATE t SET v = 'b'; UPDATE t SET v = 'c';";
    both.deliver(&format!("{updates} {}", "UPDATE late SET v = random();".repeat(10)))?;
    assert_eq!(both.counted("n_tup_upd", "late")?, [11, 11]);
    assert_eq!(both.counted("n_tup_upd", "t")?, [6000, 9000], "once in the head start, and once in the rest");
    Ok(())
}
