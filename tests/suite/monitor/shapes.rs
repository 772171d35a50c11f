//! What lies around a subscriber.

use anyhow::Result;
use pg_cdc_tests::{Agent, Monitor};

use super::browser::Browser;
use crate::shapes::two_way::{exchange, join, pair};
use crate::shapes::{node, subscribe};
use crate::stage::{T, server};

#[test]
#[tag(NotRemote, "only the extension tells an agent what it feeds")]
fn the_overview_draws_each_shape() -> Result<()> {
    let (one, other) = (server()?, server()?);
    let (north, south, west) = (node(&one, "north", T)?, node(&one, "south", T)?, node(&one, "west", "")?);
    let (hub, tokyo) = (node(&other, "hub", "")?, other.create_database("tokyo")?);
    for shop in [&south, &north] {
        subscribe(shop, shop.name(), &hub, ", origin_column => 'shop'").and_then(|()| Agent::once(shop))?;
    }
    subscribe(&hub, "far", &tokyo, "").and_then(|()| Agent::once(&hub))?;
    subscribe(&north, "west", &west, ", two_way => true, conflicts => 'latest'")?;

    let (_agent, monitor) = (Agent::start(&north, &[])?, Monitor::start(&north, &[])?);
    let browser = Browser::open(&monitor.address)?;
    browser.see("#flow", &["its rows have shop = north", "also fed by south", "far", "from end to end"])?;
    browser.see("#flow .both", &["west", "the latest change wins"])?;
    assert_eq!(browser.errors()?, [0; 0]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a node needs the extension")]
fn a_conflict_between_nodes_is_settled_from_both_sides() -> Result<()> {
    let server = server()?;
    let nodes @ [a, b] = &pair(&server, "error")?;
    for db in nodes {
        db.run(&format!("UPDATE t SET v = '{}' WHERE id = 1", db.name()))?;
    }
    for (db, page, offer, answer) in [(a, "b", "Overwrite…", "Overwrite"), (b, "a", "Keep…", "Keep them")] {
        let (_agent, monitor) = (Agent::start(db, &[])?, Monitor::start(db, &[])?);
        let browser = Browser::open(&monitor.address)?;
        browser.click(&format!("subscription {page}"))?;
        browser.click(offer)?;
        browser.see("main", &["in this transaction only", "(id)=(1)"])?;
        browser.click(answer)?;
        browser.see("h1", &["streaming"])?;
    }
    assert_eq!(exchange(nodes)?, ["1|a", "2|old", "3|old"]);
    Ok(())
}

#[test]
#[tag(NotRemote, "a node needs the extension")]
fn an_orphan_can_be_let_in() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int PRIMARY KEY, up int REFERENCES t); INSERT INTO t VALUES (1)";
    let nodes @ [a, b] = &[node(&server, "a", schema)?, node(&server, "b", "")?];
    join(nodes, "error").and_then(|()| a.run("INSERT INTO t VALUES (2, 1)")).and_then(|()| b.run("DELETE FROM t"))?;
    let (_agent, monitor) = (Agent::start(a, &[])?, Monitor::start(a, &[])?);
    let browser = Browser::open(&monitor.address)?;
    ["subscription b", "Overwrite…", "Overwrite"].into_iter().try_for_each(|words| browser.click(words))?;
    b.wait_until("SELECT EXISTS (SELECT FROM t WHERE id = 2)")?;
    assert_eq!(b.rows("SELECT conflict FROM pgcdc.conflicts")?, ["parent_missing"]);
    Ok(())
}
