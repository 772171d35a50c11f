//! How status and the monitor draw each shape.

use anyhow::Result;
use pg_cdc_tests::Agent;

use super::hub::ORIGIN;
use super::two_way::join;
use super::{node, subscribe};
use crate::replica::command;
use crate::stage::{T, assert_mentions, assert_omits, server};

#[test]
#[tag(NotRemote, "only the extension tells an agent what it feeds")]
fn status_draws_what_lies_around_each_subscriber() -> Result<()> {
    let (server, other, third) = (server()?, server()?, server()?);
    let (north, south, hub) = (node(&server, "north", T)?, node(&server, "south", T)?, node(&server, "hub", "")?);
    let (tokyo, vault) = (node(&other, "tokyo", "")?, server.create_database("vault")?);
    subscribe(&south, "south", &hub, ORIGIN).and_then(|()| subscribe(&north, "north", &hub, ORIGIN))?;
    subscribe(&hub, "far", &tokyo, "").and_then(|()| subscribe(&tokyo, "keep", &vault, ""))?;
    for db in [&south, &north, &hub] {
        Agent::once(db)?;
    }
    tokyo.run("CALL cdc.alter_article('p', 't', operations => '{insert,update}')")?;
    Agent::once(&tokyo).and_then(|_| Agent::once(&hub))?;
    north
        .run("INSERT INTO t VALUES (1)")
        .and_then(|()| north.run("SELECT pg_sleep(2)"))
        .and_then(|()| Agent::once(&north))?;
    hub.run("SELECT cdc.wait_for_capture()").and_then(|()| Agent::once(&north))?;

    let status = command(&north, 0, &["status"])?;
    let hub_lines = ["north -- north --> hub   hub: its rows have shop = north", "^-- south"];
    assert_mentions(&status, &hub_lines);
    assert_mentions(&status, &["`-- far --> tokyo   no agent, ", "    `-- keep --> vault   no agent, "]);
    assert_omits(&status, "from end to end", " 0s from end to end");
    assert_mentions(&command(&hub, 0, &["status"])?, &["behind the first publisher"]);
    assert_mentions(&command(&tokyo, 0, &["status"])?, &["tokyo -- keep --> vault   archive"]);

    let nodes @ [a, b] = &[node(&third, "a", T)?, node(&third, "b", "")?];
    join(nodes, "latest")?;
    b.run("INSERT INTO t VALUES (1)").and_then(|()| a.run("INSERT INTO t VALUES (1)")).and_then(|()| Agent::once(a))?;
    assert_mentions(&command(a, 0, &["status"])?, &["a <-- b --> b   two-way: the latest change wins; conflicts: 1"]);
    Ok(())
}
