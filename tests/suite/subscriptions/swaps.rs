//! One table takes another's place, and the subscriber's own objects stay with the name.

use anyhow::Result;

use crate::replica::Replica;
use crate::stage::{assert_mentions, server};

const PRICE: &str = "CREATE TABLE price (id int PRIMARY KEY, v text); INSERT INTO price VALUES (1, 'first')";
const DROP_AND_RENAME: &str = "DROP TABLE price; ALTER TABLE fresh RENAME TO price";

fn prepare(replica: &Replica, value: &str) -> Result<()> {
    replica
        .deliver(&format!("CREATE TABLE fresh (id int PRIMARY KEY, v text); INSERT INTO fresh VALUES (1, '{value}')"))
        .map(drop)
}

#[test]
fn views_and_grants_go_to_the_table_that_has_the_name() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, PRICE)?;
    replica.subscriber.run(
        "CREATE ROLE reader; CREATE ROLE narrow; GRANT SELECT ON price TO reader; GRANT SELECT (v) ON price TO narrow;
         CREATE VIEW mine WITH (security_barrier) AS SELECT v FROM price; CREATE VIEW above AS TABLE mine",
    )?;
    for (value, swap) in [
        ("second", DROP_AND_RENAME),
        ("third", "ALTER TABLE price RENAME TO old; ALTER TABLE fresh RENAME TO price; DROP TABLE old"),
    ] {
        prepare(&replica, value)?;
        replica.deliver(swap)?;
        for query in ["TABLE above", "SET ROLE reader; SELECT v FROM price", "SET ROLE narrow; SELECT v FROM price"] {
            assert_eq!(replica.subscriber.value(query)?, value, "{query} after {swap}");
        }
    }
    let options = "SELECT reloptions FROM pg_class WHERE relname = 'mine'";
    assert_eq!(replica.subscriber.value(options)?, "{security_barrier=true}");
    assert_mentions(&replica.subscriber.error("SET ROLE narrow; TABLE price")?.to_string(), &["permission denied"]);
    Ok(())
}

#[test]
fn what_cannot_be_moved_stops_the_subscription_and_both_ways_out_work() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, PRICE)?;
    let objects = "CREATE MATERIALIZED VIEW kept AS TABLE price; CREATE POLICY few ON price USING (id < 0)";
    for (value, way_out) in [
        ("second", "DROP MATERIALIZED VIEW kept; DROP POLICY few ON price"),
        ("third", "ALTER TABLE price RENAME TO price_former_2"),
    ] {
        prepare(&replica, value)?;
        replica.subscriber.run(objects)?;
        let words =
            ["another table takes the place of", "materialized view public.kept", "policy few", "price_former_"];
        assert_mentions(&replica.fail(DROP_AND_RENAME)?, &words);
        replica.subscriber.run(way_out)?;
        replica.deliver("CALL cdc.resume_subscription('s')")?;
        assert_eq!(replica.subscriber.value("SELECT v FROM price")?, value);
    }
    Ok(())
}

#[test]
fn a_view_is_not_left_behind_by_a_swap_in_several_transactions() -> Result<()> {
    let server = server()?;
    let replica = Replica::of_schema(&server, PRICE)?;
    replica.subscriber.run("CREATE VIEW mine AS SELECT v FROM price")?;
    prepare(&replica, "second")?;
    replica.deliver("ALTER TABLE price RENAME TO old")?;
    replica.deliver("ALTER TABLE fresh RENAME TO price")?;
    assert_mentions(&replica.fail("DROP TABLE old")?, &["another table takes the place of", "view public.mine"]);
    replica.subscriber.run("CREATE OR REPLACE VIEW mine AS SELECT v FROM price")?;
    replica.deliver("CALL cdc.resume_subscription('s'); UPDATE price SET v = 'third'")?;
    assert_eq!(replica.subscriber.value("TABLE mine")?, "third");
    Ok(())
}
