//! What a queue holds: the changes alone, or their details too.

use anyhow::{Context, Result};
use pg_cdc_protocol::documents::Author;
use pg_cdc_protocol::segment::{Command, Entry, Segment};
use pg_cdc_protocol::{Row, Value};
use pg_cdc_tests::Database;

use crate::stage::{BIG, Pair, captured, publisher, server};

const TABLES: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, large text); INSERT INTO t VALUES (1, 'a', big());";

/// A line for each entry about rows, and for each detail.
fn entries(database: &Database) -> Result<Vec<String>> {
    let shown = |row: Row| {
        let values = row.values().map(|value| match value {
            Value::Text(text) if text.len() > 100 => "large".into(),
            Value::Text(text) => String::from_utf8_lossy(text).into_owned(),
            Value::Bytea(_) => "huge".into(),
            Value::Null => "null".into(),
            Value::Unchanged => "-".into(),
        });
        values.collect::<Vec<_>>().join(",")
    };
    database.run("SELECT cdc.wait_for_capture()")?;
    let mut lines = Vec::new();
    let segments = "SELECT encode(segment, 'hex') FROM cdc_internal.queue WHERE segment IS NOT NULL ORDER BY segments";
    for hex in database.distributor().rows(segments)? {
        let bytes = (0..hex.len()).step_by(2).map(|at| u8::from_str_radix(&hex[at..at + 2], 16));
        for entry in Segment::decode(&bytes.collect::<Result<Vec<_>, _>>()?)?.entries() {
            lines.push(match entry? {
                Entry::Command(_, Command::Insert(new)) => format!("insert {}", shown(new)),
                Entry::Command(_, Command::Update(_, new)) => format!("update {}", shown(new)),
                Entry::Command(_, Command::Delete(old)) => format!("delete {}", shown(old)),
                Entry::Truncate(_) => "truncate".into(),
                Entry::OldRow(old) => format!("old {}", shown(old)),
                Entry::Ordinal(ordinal) => format!("ordinal {ordinal}"),
                Entry::Origin(name) => format!("origin {}", String::from_utf8_lossy(name)),
                Entry::Author(author) => {
                    let Author { changed_by, context, .. } = serde_json::from_str(author)?;
                    format!("by {changed_by:?} with {context:?}")
                }
                _ => continue,
            });
        }
    }
    Ok(lines)
}

/// Table `other` is captured and not published, so its change has an ordinal and is not in the queue.
const WRITES: &str = r#"BEGIN; SELECT cdc.set_context('{"ticket": 7}');
                        UPDATE t SET v = 'b'; INSERT INTO t VALUES (2, 'c'); INSERT INTO other VALUES (1);
                        DELETE FROM t WHERE id = 2; COMMIT"#;
const AUTHOR: &str = r#"by Some("postgres") with Some("{\"ticket\": 7}")"#;

#[test]
fn a_queue_has_no_details_unless_its_publication_needs_them() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, &format!("{BIG} {TABLES}"))?;
    let db = &pair.publisher;
    db.run("CREATE TABLE other (id int PRIMARY KEY)").and_then(|()| db.run("CALL cdc.enable_table('other')"))?;
    db.run(WRITES)?;
    assert_eq!(entries(db)?, ["update 1,b,-", "insert 2,c,null", "delete 2,-,-", AUTHOR]);
    Ok(())
}

#[test]
#[tag(NotLimited, "that role may not make a replication origin")]
fn with_details_it_has_ordinals_old_rows_origins_and_authors_and_is_delivered_as_before() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, &format!("{BIG} {TABLES}"))?;
    let pair = Pair::between(db, server.create_database("subscriber")?, false)?;
    let db = &pair.publisher;
    db.run("CREATE TABLE other (id int PRIMARY KEY)").and_then(|()| db.run("CALL cdc.enable_table('other')"))?;
    db.distributor().run("SELECT cdc_internal.require_details(id) FROM cdc_internal.publications")?;
    pair.deliver()?;

    db.run(WRITES)?;
    let mut replayer = db.session()?;
    replayer.run("SELECT pg_replication_origin_create('upstream')")?;
    replayer.run("SELECT pg_replication_origin_session_setup('upstream')")?;
    replayer.run("TRUNCATE t")?;
    // This one is decoded in blocks, and starts with a change to the catalog.
    replayer.run("CREATE TEMP TABLE first (); INSERT INTO other SELECT generate_series(2, 50000); TRUNCATE t")?;
    let known = db.is_local().then_some(r#"by Some("postgres") with None"#);
    let first =
        ["ordinal 1", "old 1,a,large", "update 1,b,-", "insert 2,c,null", "ordinal 4", "old 2,c,null", "delete 2,-,-"];
    let replayed = |ordinal| ["origin upstream", ordinal, "truncate"].into_iter().chain(known);
    let expected = first.into_iter().chain([AUTHOR]).chain(replayed("ordinal 1")).chain(replayed("ordinal 50000"));
    assert_eq!(entries(db)?, expected.collect::<Vec<_>>());
    let in_history = captured(db, r#"SELECT "__$seqval" FROM cdc.get_all_changes_public_other()"#)?;
    assert_eq!(in_history.first().context("the other table has no history")?, "3");
    pair.deliver()
}
