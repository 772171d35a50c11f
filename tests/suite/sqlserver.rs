//! `pg_cdc_sqlserver`: SQL Server's names, arguments and defaults.

use anyhow::Result;
use pg_cdc_tests::{Database, Server};

use crate::stage::{assert_error, captured, server};

tag_module!(NotOrdered, "they have no subscriber");

const RANGE: &str = "sys.fn_cdc_get_min_lsn('DBO_PRODUCTS'), sys.fn_cdc_get_max_lsn()";

fn shop(server: &Server) -> Result<Database<'_>> {
    let db = server.create_database("shop")?;
    db.run(r#"CREATE SCHEMA dbo; CREATE TABLE dbo.products (id int PRIMARY KEY, name varchar(50), "unit, price" numeric(6, 2))"#)?;
    if !db.is_local() {
        db.enable()?;
    }
    db.distributor().run("CREATE EXTENSION pg_cdc_sqlserver CASCADE")?;
    let is_enabled = "SELECT is_cdc_enabled FROM sys.databases WHERE name = 'shop'";
    assert_eq!(db.value(is_enabled)?, if db.is_local() { "0" } else { "1" });
    db.run("CALL sys.sp_cdc_enable_db_change_data_capture()")?;
    assert_eq!(db.value(is_enabled)?, "1");
    db.run("CALL sys.sp_cdc_enable_table_change_data_capture(source_schema => 'DBO', source_name => 'Products', role_name => 'cdc_admin')")?;
    Ok(db)
}

#[test]
fn a_script_for_sql_server_gives_its_results() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    for sql in [
        "INSERT INTO dbo.products VALUES (1, 'Office')",
        "ALTER TABLE dbo.products ADD later int",
        "UPDATE dbo.products SET later = 1",
        "UPDATE dbo.products SET name = 'Office 2007'",
    ] {
        db.run(sql)?;
    }
    db.run("CALL sys.sp_cdc_scan()")?;
    assert_eq!(
        db.rows(&format!(
            r#"SELECT "__$operation", name, sys.fn_cdc_is_bit_set(sys.fn_cdc_get_column_ordinal('dbo_products', 'ID'), "__$update_mask"),
                      sys.fn_cdc_has_column_changed('dbo_Products', 'Name', "__$update_mask")
               FROM cdc.fn_cdc_get_all_changes_dbo_Products({RANGE}, 'all update old')"#
        ))?,
        ["2|Office|1|1", "3|Office|0|1", "4|Office 2007|0|1"]
    );
    let net = db.value(&format!("SELECT * FROM cdc.fn_cdc_get_net_changes_dbo_products({RANGE}, 'all with merge')"))?;
    assert_eq!(
        net,
        format!("{}|5|NULL|1|Office 2007|NULL", db.value("SELECT max(start_lsn) FROM cdc.lsn_time_mapping")?)
    );
    assert_error(db.error("TRUNCATE dbo.products")?, "0A000", &["truncate"]);

    for (query, expected) in [
        ("SELECT is_tracked_by_cdc FROM sys.tables", "1"),
        ("SELECT capture_instance, supports_net_changes, role_name, index_name FROM cdc.change_tables", "dbo_products|1|cdc_admin|products_pkey"),
        ("SELECT column_name, index_ordinal FROM cdc.index_columns JOIN cdc.change_tables USING (object_id)", "id|1"),
        ("SELECT captured_column_list FROM sys.sp_cdc_help_change_data_capture('dbo', 'products')", "[id], [name], [unit, price]"),
        ("SELECT data_type, character_maximum_length FROM sys.sp_cdc_get_captured_columns('dbo_products') WHERE column_ordinal = 2", "character varying|50"),
        ("SELECT required_column_update, ddl_command FROM sys.sp_cdc_get_ddl_history('dbo_products')", if db.has_event_triggers() { "0|ALTER TABLE dbo.products ADD later int" } else { "0|NULL" }),
        ("SELECT scan_phase, (SELECT count(*) FROM sys.dm_cdc_errors) FROM sys.dm_cdc_log_scan_sessions", "running|0"),
        (
            "SELECT sys.fn_cdc_decrement_lsn(sys.fn_cdc_increment_lsn(l)) = sys.fn_cdc_map_time_to_lsn('largest less than or equal', sys.fn_cdc_map_lsn_to_time(l))
             FROM sys.fn_cdc_get_max_lsn() l",
            "t",
        ),
    ] {
        assert_eq!(db.value(query)?, expected);
    }

    db.run("DO $$ BEGIN CALL sys.sp_cdc_cleanup_change_table('dbo_products', NULL); END $$")?;
    assert_eq!(db.value("CALL sys.sp_cdc_cleanup_change_table('dbo_products', cdc.get_max_lsn(), 5000, NULL)")?, "0");
    assert_eq!(
        db.value(&format!("SELECT count(*) FROM cdc.fn_cdc_get_all_changes_dbo_products({RANGE}, 'all')"))?,
        "1"
    );
    db.run("CALL sys.sp_cdc_disable_table('dbo', 'products', 'all')")?;
    assert_eq!(db.value("SELECT is_tracked_by_cdc FROM sys.tables")?, "0");
    db.run("CALL sys.sp_cdc_disable_db()")?;
    db.distributor().run("DROP EXTENSION pg_cdc_sqlserver, pg_cdc")
}

#[test]
fn lists_and_names_are_taken_as_sql_server_takes_them() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    db.run(r#"CALL sys.sp_cdc_enable_table('dbo', 'products', 'Priced ', 0, NULL, captured_column_list => ' "ID" ,[unit, price]')"#)?;
    let shown =
        "SELECT captured_columns, supports_net_changes FROM cdc.capture_instances WHERE capture_instance = 'Priced'";
    assert_eq!(db.value(shown)?, r#"{id,"unit, price"}|f"#);
    for (call, code, word) in [
        ("CALL sys.sp_cdc_enable_table('dbo', 'products', 'x')", "22023", "role_name"),
        ("CALL sys.sp_cdc_enable_table('dbo', 'nope', role_name => NULL)", "42P01", "nope"),
        ("CALL sys.sp_cdc_enable_table('dbo', 'products', 'x', 2, NULL)", "22023", "0 or 1"),
        ("CALL sys.sp_cdc_enable_table('dbo', 'products', 'x', 1, NULL, NULL, 'id, nope')", "22023", "nope"),
        ("CALL sys.sp_cdc_enable_table('dbo', 'products', 'x', 1, NULL, NULL, 'id, [name')", "22023", "[name"),
        ("CALL sys.sp_cdc_disable_table('dbo', 'products', 'nope')", "22023", "nope"),
        ("SELECT sys.sp_cdc_help_change_data_capture('dbo')", "42P01", "both"),
        ("SELECT sys.fn_cdc_get_min_lsn('nope')", "22023", "nope"),
        ("CALL sys.sp_cdc_change_job('capture', retention => 5)", "22023", "'cleanup'"),
        ("CALL sys.sp_cdc_start_job('nope')", "22023", "job_type"),
    ] {
        assert_error(db.error(call)?, code, &[word]);
    }
    Ok(())
}

#[test]
fn the_jobs_steer_the_log_reader_and_retention() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    db.run("CALL sys.sp_cdc_stop_job(); INSERT INTO dbo.products VALUES (1)")?;
    db.run("CALL sys.sp_cdc_scan()")?;
    assert_eq!(db.value("SELECT id, state FROM cdc.get_all_changes_dbo_products(), cdc.capture_status")?, "1|paused");
    db.run("CALL sys.sp_cdc_start_job(); CALL sys.sp_cdc_change_job('cleanup', retention => 90)")?;
    db.run("CALL sys.sp_cdc_enable_table('dbo', 'products', 'second', role_name => NULL)")?;
    let retention = "SELECT DISTINCT i.retention, j.retention FROM cdc.capture_instances i, sys.sp_cdc_help_jobs() j WHERE job_name = 'cdc.shop_cleanup'";
    assert_eq!(captured(&db, retention)?, ["01:30:00|90"]);
    assert_eq!(db.value(&format!("CALL sys.sp_cdc_drop_job('cleanup'); {retention}"))?, "NULL|NULL");
    assert_eq!(db.value(&format!("CALL sys.sp_cdc_add_job('cleanup'); {retention}"))?, "72:00:00|4320");
    Ok(())
}

#[test]
fn a_wrappers_end_is_its_next_start() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    db.run("INSERT INTO dbo.products VALUES (1, 'a')")?;
    let time = captured(&db, "SELECT cdc.map_lsn_to_time(cdc.get_max_lsn())")?.concat();
    db.run("UPDATE dbo.products SET name = 'b'")?;
    for (is_closed, before, after) in [(1, &["I|NULL"][..], &["UN|1"][..]), (0, &[], &["I|NULL", "UN|1"])] {
        let mut session = db.distributor().session()?;
        let scripts = session.rows(&format!(
            "SELECT create_script FROM sys.sp_cdc_generate_wrapper_function('dbo_products', {is_closed}, 'id', 'name')"
        ))?;
        session.run(&format!("BEGIN; {}", scripts.join("; ")))?;
        let all = r#"SELECT "__CDC_OPERATION", name_uflag FROM fn_all_changes_dbo_products"#;
        assert_eq!(session.rows(&format!("{all}('{time}', now(), 'all')"))?, after);
        assert_eq!(session.rows(&format!("{all}(NULL, '{time}', 'all')"))?, before);
        assert_eq!(
            session.rows("SELECT * FROM fn_net_changes_dbo_products(NULL, NULL, 'all with merge')")?,
            ["1|M|NULL"]
        );
        assert_error(session.error(&format!("{all}('2001-01-01', NULL, 'all')"))?, "ZC001", &["readable range"]);
    }
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn a_wrapper_does_not_take_a_gap_for_a_quiet_time() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    db.run(&db.rows("SELECT create_script FROM sys.sp_cdc_generate_wrapper_function()")?.join("; "))?;
    db.run("SELECT cdc.wait_for_capture()")?;
    db.run("CALL cdc.pause_capture()")?;
    db.wait_until("SELECT NOT active FROM pg_replication_slots")?;
    let start = db.value("SELECT pg_drop_replication_slot(cdc_internal.slot_name()); SELECT clock_timestamp()")?;
    let end = db.value("INSERT INTO dbo.products VALUES (1, 'a'); COMMIT; SELECT clock_timestamp()")?;
    db.run("CALL cdc.restart_capture()")?;
    let after = db.value("SELECT clock_timestamp()")?;
    db.run("INSERT INTO dbo.products VALUES (2, 'b')")?;
    for start in [&format!("'{start}'"), "NULL"] {
        assert_error(
            db.error(&format!("SELECT fn_all_changes_dbo_products({start}, '{end}', 'all')"))?,
            "ZC001",
            &["gap"],
        );
    }
    assert_eq!(db.rows(&format!("SELECT id FROM fn_all_changes_dbo_products('{after}', now(), 'all')"))?, ["2"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it needs the extension in the database of the tables")]
fn its_functions_come_and_go_with_the_extension() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    let count = "SELECT count(*) FROM pg_proc WHERE proname ~ '^fn_cdc_get_.*_dbo_products'";
    assert_eq!(db.value(&format!("DROP EXTENSION pg_cdc_sqlserver; {count}"))?, "0");
    assert_eq!(db.value(&format!("CREATE EXTENSION pg_cdc_sqlserver; {count}"))?, "2");
    assert_eq!(db.value(&format!("ALTER TABLE dbo.products ALTER id TYPE bigint; {count}"))?, "2");
    db.run("DROP TABLE dbo.products")?;
    assert_eq!(db.rows("SELECT DISTINCT has_drop_pending FROM cdc.change_tables")?, ["1"]);
    assert_eq!(db.value(&format!("CALL cdc.disable_table(capture_instance => 'dbo_products'); {count}"))?, "0");
    Ok(())
}

#[test]
#[tag(NotRemote, "it is about the local workers or their slot")]
fn each_spelling_enables_and_disables() -> Result<()> {
    let server = server()?;
    let db = shop(&server)?;
    let state = "SELECT is_cdc_enabled, is_tracked_by_cdc FROM sys.databases d, sys.tables WHERE d.name = 'shop'";
    for (call, expected) in [
        ("sp_cdc_disable_table_change_data_capture('dbo', 'products', 'dbo_products')", "1|0"),
        ("sp_cdc_disable_db_change_data_capture()", "0|0"),
        ("sp_cdc_enable_db()", "1|0"),
        ("sp_cdc_enable_table('dbo', 'products', role_name => NULL)", "1|1"),
        ("sp_cdc_disable_db()", "0|0"),
    ] {
        db.run(&format!("CALL sys.{call}"))?;
        assert_eq!(db.value(state)?, expected, "after {call}");
    }
    Ok(())
}
