//! The query functions: what they return, and which ranges they refuse.

use anyhow::Result;
use pg_cdc_tests::Server;

use crate::stage::{BIG, T, assert_error, captured, publisher, server};

tag_module!(MainPath, "every user depends on them");
tag_module!(NotOrdered, "they have no subscriber");

const ALL: &str = r#"SELECT "__$operation", "__$update_mask", id, v FROM cdc.get_all_changes_public_t"#;
const NET: &str = r#"SELECT "__$operation", "__$update_mask", id, v FROM cdc.get_net_changes_public_t"#;
const ENABLE: &str = "CALL cdc.enable_table('t')";

#[test]
fn sql_servers_worked_example_comes_out_row_for_row() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE SCHEMA dbo; CREATE TABLE dbo.products (id int PRIMARY KEY, name varchar(50));
         INSERT INTO dbo.products VALUES (1, 'Office'), (2, 'SQL Server'), (3, 'Visio')",
    )?;
    db.run("CALL cdc.enable_table('dbo.products', role_name => 'cdc_admin')")?;
    let mut lsns = Vec::new();
    for transaction in [
        "UPDATE dbo.products SET name = 'Office 2007' WHERE id = 1;
         UPDATE dbo.products SET name = 'SQL Server 2008' WHERE id = 2",
        "INSERT INTO dbo.products VALUES (4, 'Office SharePoint Server 2007')",
        "UPDATE dbo.products SET name = '2007 Office System' WHERE id = 1",
    ] {
        db.run(transaction)?;
        lsns.push(db.value("SELECT cdc.wait_for_capture()")?);
    }

    let [first, second, third] = &lsns[..] else { unreachable!() };
    let range = "cdc.get_min_lsn('dbo_products'), cdc.get_max_lsn(), 'all'";
    assert_eq!(
        db.rows(&format!("SELECT * FROM cdc.get_all_changes_dbo_products({range})"))?,
        [
            format!(r"{first}|1|4|\x02|1|Office 2007"),
            format!(r"{first}|2|4|\x02|2|SQL Server 2008"),
            format!(r"{second}|1|2|\x03|4|Office SharePoint Server 2007"),
            format!(r"{third}|1|4|\x02|1|2007 Office System"),
        ]
    );
    assert_eq!(
        db.rows(&format!("SELECT * FROM cdc.get_net_changes_dbo_products({range})"))?,
        [
            format!("{first}|4|NULL|2|SQL Server 2008"),
            format!("{second}|2|NULL|4|Office SharePoint Server 2007"),
            format!("{third}|4|NULL|1|2007 Office System"),
        ]
    );
    assert_eq!(db.distributor().value("SELECT rolcanlogin FROM pg_roles WHERE rolname = 'cdc_admin'")?, "f");
    Ok(())
}

#[test]
fn all_changes_show_each_operation_under_each_filter() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run(ENABLE)?;
    for statement in [
        "INSERT INTO t VALUES (1, 'a')",
        "UPDATE t SET v = NULL",
        "UPDATE t SET v = NULL, id = id",
        "UPDATE t SET id = 2, v = 'b'",
        "DELETE FROM t",
    ] {
        db.run(statement)?;
    }
    let (insert, before, after) = (r"2|\x03|1|a", r"3|\x02|1|a", r"4|\x02|1|NULL");
    let rest = [r"1|\x03|1|NULL", r"2|\x03|2|b", r"1|\x03|2|b"];
    assert_eq!(captured(&db, &format!("{ALL}()"))?, [&[insert, after][..], &rest].concat());
    assert_eq!(
        db.rows(&format!("{ALL}(row_filter => ' All Update Old ')"))?,
        [&[insert, before, after][..], &rest].concat()
    );
    Ok(())
}

#[test]
fn net_changes_count_only_a_keys_first_and_last_operation() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!("{T} INSERT INTO t SELECT g, 'old' FROM generate_series(4, 12) g UNION SELECT 15, 'older'"),
    )?;
    db.run(ENABLE)?;
    // Each history is the key's operations, in transactions of their own.
    let histories = "i iu id u ur ud d did di diu udi k  idi ru";
    for (id, history) in (1..).zip(histories.split(' ')) {
        for operation in history.chars() {
            db.run(&match operation {
                'i' => format!("INSERT INTO t VALUES ({id}, 'old')"),
                'u' => format!("UPDATE t SET v = 'new' WHERE id = {id}"),
                'r' => format!("UPDATE t SET v = 'old' WHERE id = {id}"),
                'k' => format!("UPDATE t SET id = 13 WHERE id = {id}"),
                _ => format!("DELETE FROM t WHERE id = {id}"),
            })?;
        }
    }

    // Key, value, the operation under 'all', and the mask under 'all with mask'.
    let expected = [
        (1, "old", 2, "NULL"),
        (2, "new", 2, "NULL"),
        (4, "new", 4, r"\x02"),
        (5, "old", 4, r"\x02"),
        (6, "new", 1, "NULL"),
        (7, "old", 1, "NULL"),
        (8, "old", 1, "NULL"),
        (9, "old", 4, r"\x03"),
        (10, "new", 4, r"\x03"),
        (11, "old", 4, r"\x03"),
        (12, "old", 1, "NULL"),
        (13, "old", 2, "NULL"),
        (14, "old", 2, "NULL"),
        (15, "new", 4, r"\x02"),
    ];
    assert_eq!(captured(&db, &format!("{NET}()"))?, expected.map(|(id, v, op, _)| format!("{op}|NULL|{id}|{v}")));
    assert_eq!(
        db.rows(&format!("{NET}(row_filter => 'all with mask')"))?,
        expected.map(|(id, v, op, mask)| format!("{op}|{mask}|{id}|{v}"))
    );
    assert_eq!(
        db.rows(&format!("{NET}(row_filter => 'all with merge')"))?,
        expected.map(|(id, v, op, _)| format!("{}|NULL|{id}|{v}", if op == 1 { 1 } else { 5 }))
    );
    Ok(())
}

#[test]
fn the_mask_is_one_big_endian_number_over_the_captured_columns() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE w (c1 int, gone int, c2 int, c3 int, c4 int, c5 int PRIMARY KEY, c6 int, c7 int, c8 int, c9 int, c10 int);
         ALTER TABLE w DROP gone",
    )?;
    db.run("CALL cdc.enable_table('w', 'three', captured_columns => '{c1,c2,c5}')")?;
    db.run("CALL cdc.enable_table('w'); INSERT INTO w (c5) VALUES (0)")?;
    let start = db.value("SELECT cdc.increment_lsn(cdc.wait_for_capture())")?;
    db.run("UPDATE w SET c1 = 1; UPDATE w SET c9 = 1; UPDATE w SET c2 = 1, c10 = 1")?;
    for (changes, masks) in [
        ("all_changes_public_w()", &[r"\x03ff", r"\x0001", r"\x0100", r"\x0202"][..]),
        (
            "all_changes_public_w(row_filter => 'all update old')",
            &[r"\x03ff", r"\x0001", r"\x0001", r"\x0100", r"\x0100", r"\x0202", r"\x0202"],
        ),
        (&format!("net_changes_public_w('{start}', row_filter => 'all with mask')"), &[r"\x0303"]),
        (&format!("net_changes_public_w('{start}', row_filter => 'all with merge')"), &["NULL"]),
        (&format!("net_changes_public_w('{start}')"), &["NULL"]),
        ("all_changes_three()", &[r"\x07", r"\x01", r"\x02"]),
    ] {
        assert_eq!(captured(&db, &format!(r#"SELECT "__$update_mask" FROM cdc.get_{changes}"#))?, masks, "{changes}");
    }
    let read = r"SELECT cdc.changed_columns('public_w', '\x0202'), cdc.changed_columns('public_w', NULL),
                        cdc.has_column_changed('public_w', 'c9', '\x0100'), cdc.has_column_changed('public_w', 'c9', '\xff')";
    assert_eq!(db.value(read)?, "{c2,c10}|NULL|t|f");
    Ok(())
}

#[test]
fn both_images_are_whole_with_large_values_and_defaults_that_were_never_stored() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        &format!(
            "{BIG} CREATE TABLE d (id int PRIMARY KEY, n int, body text); INSERT INTO d VALUES (1, 0, big());
             ALTER TABLE d ADD later text DEFAULT 'default'; ALTER TABLE d ALTER later DROP DEFAULT"
        ),
    )?;
    db.run("CALL cdc.enable_table('d'); UPDATE d SET n = 1; UPDATE d SET id = 2; UPDATE d SET body = NULL")?;
    let digest = db.value("SELECT md5(big())")?;
    let query = &format!(
        r#"SELECT "__$operation", "__$update_mask", id, md5(body) = '{digest}', later
                   FROM cdc.get_all_changes_public_d(row_filter => 'all update old')"#
    );
    assert_eq!(
        captured(&db, query)?,
        [
            r"3|\x02|1|t|default",
            r"4|\x02|1|t|default",
            r"1|\x0f|1|t|default",
            r"2|\x0f|2|t|default",
            r"3|\x04|2|t|default",
            r"4|\x04|2|NULL|default"
        ]
    );
    Ok(())
}

#[test]
fn a_range_that_is_not_all_there_is_an_error() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.pause_capture()")?;
    db.run(ENABLE)?;

    db.run("CALL cdc.resume_capture(); INSERT INTO t VALUES (1, 'a')")?;
    let max = db.value("SELECT cdc.wait_for_capture()")?;
    let min = db.value("SELECT cdc.get_min_lsn('public_t')")?;

    for function in [ALL, NET] {
        assert_eq!(db.rows(&format!("{function}('{max}', '{max}')"))?.len(), 1, "both bounds are included");
        assert_eq!(db.rows(&format!("{function}('{min}', cdc.decrement_lsn('{max}'))"))?, [""; 0]);
        assert_eq!(db.rows(&format!("{function}(cdc.increment_lsn('{max}'))"))?, [""; 0], "an idle poll");
        let range = format!("{min} to {max}");
        assert_error(db.error(&format!("{function}(cdc.decrement_lsn('{min}'))"))?, "ZC001", &[&range]);
        assert_error(db.error(&format!("{function}(to_lsn => cdc.increment_lsn('{max}'))"))?, "ZC002", &[&range]);
        assert_error(db.error(&format!("{function}(NULL)"))?, "22023", &["from_lsn"]);
        assert_error(db.error(&format!("{function}(to_lsn => NULL)"))?, "22023", &["to_lsn"]);
        assert_error(db.error(&format!("{function}(row_filter => NULL)"))?, "22023", &["row_filter"]);
    }
    assert_error(db.error(&format!("{ALL}(row_filter => 'all with mask')"))?, "22023", &["'all update old'"]);
    assert_error(db.error(&format!("{NET}(row_filter => 'all update old')"))?, "22023", &["'all with merge'"]);
    assert_error(db.error("SELECT cdc.get_min_lsn('nope')")?, "22023", &["nope"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect while capture is paused")]
fn an_instance_that_the_log_reader_has_not_seen_has_no_changes_yet() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.pause_capture()")?;
    db.run(ENABLE).and_then(|()| db.run("INSERT INTO t VALUES (1, 'a')"))?;
    assert_eq!(db.rows(&format!("{ALL}()"))?, [""; 0]);
    db.run("CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, &format!("{ALL}()"))?, [r"2|\x03|1|a"]);
    Ok(())
}

#[test]
fn truncate_is_a_marker_that_a_reader_must_ask_for() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, "CREATE TABLE t (id int PRIMARY KEY, v varchar(5))")?;
    db.run(ENABLE)?;
    db.run("INSERT INTO t VALUES (1, 'a')")?;
    let before = db.value("SELECT cdc.wait_for_capture()")?;
    db.run("TRUNCATE t; INSERT INTO t VALUES (2, 'b'); TRUNCATE t; INSERT INTO t VALUES (1, 'c')")?;

    let marker = "6|NULL|NULL|NULL";
    let all = captured(&db, &format!("{ALL}(markers => true)"))?;
    assert_eq!(all, [r"2|\x03|1|a", marker, r"2|\x03|2|b", marker, r"2|\x03|1|c"]);
    assert_eq!(db.rows(&format!("{NET}(markers => true)"))?, [marker, "2|NULL|1|c"]);
    for function in [ALL, NET] {
        assert_error(db.error(&format!("{function}()"))?, "ZC003", &["markers => true"]);
        assert_eq!(db.rows(&format!("{function}(to_lsn => '{before}')"))?.len(), 1);
    }
    Ok(())
}

#[test]
fn commit_times_map_to_lsns_and_back() -> Result<()> {
    let server = pg_cdc_tests::Server::builder().set("track_commit_timestamp", "on").start()?;
    let db = publisher(&server, T)?;
    db.run(ENABLE)?;
    let mut lsns = Vec::new();
    for id in 1..=3 {
        db.run(&format!("INSERT INTO t VALUES ({id})"))?;
        lsns.push(db.value("SELECT cdc.wait_for_capture()")?);
    }
    let times = db.rows("SELECT quote_literal(pg_xact_commit_timestamp(xmin)) FROM t ORDER BY id")?;
    let time = |id: usize| &times[id - 1];
    for (id, lsn) in (1..).zip(&lsns) {
        assert_eq!(db.value(&format!("SELECT cdc.map_lsn_to_time('{lsn}') = {}", time(id)))?, "t");
    }
    assert_eq!(db.value(&format!("SELECT cdc.map_lsn_to_time(cdc.increment_lsn('{}'))", lsns[0]))?, "NULL");

    let map = |operator, id| db.value(&format!("SELECT cdc.map_time_to_lsn('{operator}', {})", time(id)));
    assert_eq!(map("largest less than", 2)?, lsns[0]);
    assert_eq!(map("largest less than or equal", 2)?, lsns[1]);
    assert_eq!(map("smallest greater than or equal", 2)?, lsns[1]);
    assert_eq!(map("smallest greater than", 2)?, lsns[2]);
    assert_eq!(map("smallest greater than", 3)?, "NULL");
    assert_error(db.error("SELECT cdc.map_time_to_lsn('near', now())")?, "22023", &["largest less than"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a call must take effect in the transaction of a write, or while capture is paused")]
fn enabling_takes_effect_at_its_place_in_the_transaction() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("BEGIN; CALL cdc.enable_table('t', 'undone'); INSERT INTO t VALUES (0); ROLLBACK")?;
    assert_eq!(db.value("SELECT relreplident FROM pg_class WHERE relname = 't'")?, "d");

    db.run("CALL cdc.pause_capture()")?;
    db.run(
        "INSERT INTO t VALUES (1); CALL cdc.enable_table('t');
         INSERT INTO t VALUES (2); CALL cdc.enable_table('t', 'second'); INSERT INTO t VALUES (3)",
    )?;
    db.run("CALL cdc.resume_capture()")?;
    assert_eq!(captured(&db, "SELECT id FROM cdc.get_all_changes_public_t()")?, ["2", "3"]);
    assert_eq!(db.rows("SELECT id FROM cdc.get_all_changes_second()")?, ["3"]);
    Ok(())
}

#[test]
fn disabling_drops_the_history_and_gives_the_table_its_identity_back() -> Result<()> {
    let server = server()?;
    let db = publisher(
        &server,
        "CREATE TABLE t (id int NOT NULL, v text); CREATE UNIQUE INDEX by_id ON t (id);
         ALTER TABLE t REPLICA IDENTITY USING INDEX by_id",
    )?;
    let identity =
        "SELECT relreplident, indisreplident FROM pg_class c JOIN pg_index ON indrelid = c.oid WHERE relname = 't'";
    db.run("CALL cdc.enable_table('t'); CALL cdc.enable_table('t', 'other'); INSERT INTO t VALUES (1, 'a')")?;
    db.run("CALL cdc.disable_table('t', 'other'); UPDATE t SET v = 'b'")?;
    assert_eq!(captured(&db, &format!("{NET}()"))?, ["2|NULL|1|b"]);
    assert_eq!(db.value(identity)?, "f|f");
    assert_error(db.error("SELECT cdc.get_all_changes_other()")?, "42883", &[]);

    db.run("CREATE VIEW mine AS SELECT * FROM cdc.get_all_changes_public_t()")?;
    assert_error(db.error("CALL cdc.disable_table('t')")?, "2BP01", &["view public.mine"]);
    db.distributor().run("DROP VIEW mine")?;
    db.run("CALL cdc.disable_table('t')")?;
    assert_eq!(db.value(identity)?, "i|t");
    db.distributor().wait_until("SELECT count(*) = 0 FROM pg_class WHERE relname ~ '^changes_'")?;
    assert_error(db.error("CALL cdc.disable_table('t')")?, "22023", &["if_exists"]);

    db.run("CALL cdc.disable_table('t', if_exists => true); ALTER TABLE t ADD w int; CALL cdc.enable_table('t')")?;
    db.run("DELETE FROM t")?;
    assert_eq!(captured(&db, &format!("{ALL}()"))?, [r"1|\x07|1|b"]);
    Ok(())
}

#[test]
fn instance_names_are_adjusted_or_refused() -> Result<()> {
    let server = server()?;
    let long = "é".repeat(30);
    let db = publisher(
        &server,
        &format!(
            r#"{T} CREATE SCHEMA a; CREATE SCHEMA a_b; CREATE TABLE a.b_c (i int); CREATE TABLE a_b.c (i int);
               CREATE TABLE "{long}1" (i int); CREATE TABLE "{long}2" (i int); CREATE TABLE m ("__$operation" int)"#
        ),
    )?;
    for table in ["a.b_c", "a_b.c", &format!("{long}1"), &format!("{long}2")] {
        db.run(&format!("CALL cdc.enable_table('{table}')"))?;
    }
    assert_eq!(
        db.distributor()
            .rows("SELECT substr(proname, 17) FROM pg_proc WHERE proname ~ '^get_(all|net)_changes_' ORDER BY oid")?,
        ["a_b_c", "a_b_c_2", &format!("public_{}", "é".repeat(16)), &format!("public_{}_2", "é".repeat(15))]
    );

    assert_error(db.error("CALL cdc.enable_table('a_b.c')")?, "42710", &["a_b_c_2", "capture_instance"]);
    db.run("CALL cdc.enable_table('a_b.c', if_not_exists => true)")?;
    assert_error(db.error("CALL cdc.enable_table('t', 'a_b_c', if_not_exists => true)")?, "42710", &[]);
    assert_error(db.error("CALL cdc.enable_table('t', repeat('x', 41))")?, "22023", &["40 bytes"]);
    assert_error(db.error("CALL cdc.enable_table('t', role_name => '')")?, "22023", &["role_name"]);
    assert_error(db.error("CALL cdc.enable_table('m')")?, "42701", &["another name"]);
    assert_error(
        db.error("CALL cdc.enable_table('a.b_c', 'n', supports_net_changes => true)")?,
        "22023",
        &["primary key"],
    );
    db.run("CALL cdc.enable_table('t', supports_net_changes => false)")?;
    assert_error(db.error(&format!("{NET}()"))?, "42883", &[]);
    Ok(())
}

#[test]
fn keys_that_were_filled_by_the_page_are_sound_after_a_crash() -> Result<()> {
    let server = Server::builder().set("wal_consistency_checking", "generic").start()?;
    let db = publisher(&server, T)?;
    db.run("CALL cdc.enable_table('t')")?;
    db.distributor().run("CREATE EXTENSION amcheck")?;
    db.run("INSERT INTO t SELECT generate_series(1, 20000); UPDATE t SET v = 'x' WHERE id % 3 = 0")?;
    db.run("DO $$ BEGIN FOR n IN 1 .. 2000 LOOP DELETE FROM t WHERE id = n; COMMIT; END LOOP; END $$")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let server = db.distributor().server();
    server.crash().and_then(|()| server.start())?;
    let check =
        "SELECT count(bt_index_parent_check(indexrelid, heapallindexed => true, rootdescend => true)) FROM pg_index
                 WHERE indisprimary AND indrelid::regclass::text ~ '^cdc_internal.(changes_|transactions)'";
    assert_eq!(db.value(check)?, "2");
    assert_eq!(captured(&db, "SELECT count(*) FROM cdc.get_all_changes_public_t()")?, ["28666"]);
    Ok(())
}
