//! Seeded writes, migrations and crashes on three servers, in each shape.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use fastrand::Rng;
use pg_cdc_tests::{Agent, Database, Server};

use super::hub::{ORIGIN, ensure_share};
use super::two_way::join;
use super::{columns, node, subscribe};
use crate::replica::command;
use crate::stage::{for_seeds, server};

const SCHEMA: &str = "CREATE TABLE t (id int PRIMARY KEY, v text, n int); CREATE TABLE log (v text)";
const TABLES: &[&str] = &["t", "log"];
const ROUNDS: usize = 60;

/// Migrations of `t`, to be taken from the end.
fn migrations(random: &mut Rng) -> Vec<String> {
    let (mut names, mut steps) = (vec![String::from("n")], Vec::new());
    for number in 0..ROUNDS {
        let (new, old) = (format!("c{number}"), random.usize(..names.len()));
        let (kind, column) = (random.u8(..9), names[old].clone());
        steps.push(match kind {
            0 => format!("ALTER TABLE t ADD {new} int"),
            1 => format!("ALTER TABLE t ADD {new} int DEFAULT {number}"),
            2 => format!("ALTER TABLE t ADD {new} int DEFAULT random() * 9"),
            3 | 4 => format!("ALTER TABLE t RENAME {column} TO {new}"),
            5 if names.len() > 1 => format!("ALTER TABLE t DROP {}", names.remove(old)),
            6 => format!("ALTER TABLE t ALTER {column} TYPE bigint"),
            7 => format!("ALTER TABLE t ALTER {column} TYPE int USING {column} + 1"),
            _ => format!("CREATE INDEX {new} ON t ({column})"),
        });
        match kind {
            0..=2 => names.push(new),
            3 | 4 => names[old] = new,
            _ => {}
        }
    }
    steps.reverse();
    steps
}

/// Three servers, with an agent for each that publishes.
struct Sites<'s> {
    random: Rng,
    nodes: &'s [Database<'s>; 3],
    agents: Vec<Option<Agent>>,
}

impl<'s> Sites<'s> {
    /// The first so many have `agents`.
    fn new(seed: u64, nodes: &'s [Database<'s>; 3], agents: usize) -> Result<Self> {
        let agents = nodes[..agents].iter().map(|db| Agent::start(db, &[]).map(Some)).collect::<Result<_>>()?;
        let mut sites = Self { random: Rng::with_seed(seed), nodes, agents };
        sites.catch_up().map(|()| sites)
    }

    fn run(&self, node: usize, sql: &str) -> Result<()> {
        println!("{}: {sql}", self.nodes[node].name());
        self.nodes[node].run(sql)
    }

    /// A transaction on the rows whose keys are `first`, and so on by `step`, and on those of `author` in the log.
    /// A column that it names may be about to go.
    fn write(&mut self, node: usize, (first, step): (usize, usize), author: usize) -> Result<()> {
        let (db, random) = (&self.nodes[node], &mut self.random);
        let names =
            "SELECT attname FROM pg_attribute WHERE attrelid = 't'::regclass AND attnum > 1 AND NOT attisdropped
                     ORDER BY attname";
        let names = db.rows(names)?;
        let mut statement = || {
            let [id, other] = [(); 2].map(|()| first + step * random.usize(..8));
            let (column, value) = (&names[random.usize(..names.len())], random.u8(..4));
            match random.u8(..12) {
                0..4 => format!("INSERT INTO t (id, {column}) VALUES ({id}, '{value}') ON CONFLICT DO NOTHING"),
                4..8 => format!("UPDATE t SET {column} = '{value}' WHERE id IN ({id}, {other})"),
                8 => format!(
                    "UPDATE t SET id = {other} WHERE id = {id} AND NOT EXISTS (SELECT FROM t WHERE id = {other})"
                ),
                9 => format!("DELETE FROM t WHERE id = {id}"),
                10 => format!("INSERT INTO log VALUES ('{author} {value}')"),
                _ => format!("DELETE FROM log WHERE v = '{author} {value}'"),
            }
        };
        let sql = [statement(), statement(), statement()].join("; ");
        let is_race = |error: &anyhow::Error| {
            let code = error.downcast_ref::<postgres::Error>().and_then(postgres::Error::code);
            code.is_some_and(|code| ["42703", "23505", "40P01"].contains(&code.code()))
        };
        self.run(node, &sql).or_else(|error| if is_race(&error) { Ok(()) } else { Err(error) })
    }

    /// Now and then kills or starts an agent, or crashes a server.
    fn disturb(&mut self) -> Result<()> {
        let node = self.random.usize(..3);
        match (self.random.u8(..20), self.agents.get_mut(node)) {
            (0, _) => {
                println!("{} crashes", self.nodes[node].name());
                self.nodes[node].server().crash().and_then(|()| self.nodes[node].server().start())?;
            }
            (1..3, Some(agent)) => *agent = None,
            (3..9, Some(agent @ None)) => *agent = Some(Agent::start(&self.nodes[node], &[])?),
            _ => {}
        }
        Ok(())
    }

    /// Has all agents run until each subscriber has what its publisher had.
    fn catch_up(&mut self) -> Result<()> {
        for (agent, db) in self.agents.iter_mut().zip(self.nodes).filter(|(agent, _)| agent.is_none()) {
            *agent = Some(Agent::start(db, &[])?);
        }
        let wait = "SELECT cdc.wait_for_subscription(subscription, '80 s') FROM cdc.subscription_status";
        self.nodes[..self.agents.len()].iter().try_for_each(|db| db.run(wait))
    }
}

fn servers() -> Result<[Server; 3]> {
    Ok([server()?, server()?, server()?])
}

#[test]
#[tag(NotRemote, "it crashes each server by itself")]
fn a_hub_has_each_shops_rows() -> Result<()> {
    for_seeds(1, 8, |seed| {
        let [one, two, three] = &servers()?;
        let nodes @ [north, south, hub] =
            &[node(one, "north", SCHEMA)?, node(two, "south", SCHEMA)?, three.create_database("hub")?];
        [north, south].into_iter().try_for_each(|shop| subscribe(shop, shop.name(), hub, ORIGIN))?;
        let mut sites = Sites::new(seed, nodes, 2)?;
        let steps = migrations(&mut sites.random);
        let mut due = [steps.clone(), steps];
        for _ in 0..2 * ROUNDS {
            let shop = sites.random.usize(..2);
            match sites.random.u8(..20) {
                0..4 => sites.run(shop, &due[shop].pop().unwrap_or_default())?,
                4 => sites.run(shop, "TRUNCATE t, log")?,
                5 => sites.run(shop, &format!("CALL cdc.reinitialize_subscription('{}')", nodes[shop].name()))?,
                _ => sites.write(shop, (0, 1), 0)?,
            }
            sites.disturb()?;
        }
        sites.catch_up()?;
        for shop in [north, south] {
            TABLES.iter().try_for_each(|table| ensure_share(hub, shop, table))?;
            command(shop, 0, &["validate", "--subscription", shop.name()])?;
        }
        Ok(())
    })
}

#[test]
#[tag(NotRemote, "it crashes each server by itself")]
fn an_archive_has_every_row_that_there_ever_was() -> Result<()> {
    for_seeds(1, 8, |seed| {
        let [one, two, three] = &servers()?;
        let nodes @ [shop, live, late] =
            &[node(one, "shop", SCHEMA)?, two.create_database("live")?, three.create_database("late")?];
        shop.run("CALL cdc.alter_article('p', 't', operations => '{insert,update}')")?;
        [live, late].into_iter().try_for_each(|archive| subscribe(shop, archive.name(), archive, ""))?;
        let mut sites = Sites::new(seed, nodes, 1)?;
        let (mut due, mut deleted) = (migrations(&mut sites.random), BTreeSet::new());
        shop.run("CALL cdc.pause_subscription('late')")?;
        for round in 0..ROUNDS {
            match sites.random.u8(..20) {
                0..4 => sites.run(0, &due.pop().unwrap_or_default())?,
                4 => sites.run(0, "CALL cdc.reinitialize_subscription('live', 't')")?,
                5..9 => {
                    // No other row ever has this value.
                    sites.run(0, &format!("UPDATE t SET v = '{round} ' || id"))?;
                    deleted.extend(shop.rows("DELETE FROM t WHERE id % 2 = 0 RETURNING v")?);
                }
                _ => sites.write(0, (0, 1), 0)?,
            }
            sites.disturb()?;
        }
        shop.run("CALL cdc.resume_subscription('late')").and_then(|()| sites.catch_up())?;
        ensure!(!deleted.is_empty(), "no row was deleted");
        for archive in [live, late] {
            command(shop, 0, &["validate", "--subscription", archive.name()])?;
            let kept = BTreeSet::from_iter(
                archive.rows("SELECT v FROM t UNION SELECT losing_row->>'v' FROM pgcdc.conflicts")?,
            );
            ensure!(deleted.is_subset(&kept), "{} lacks {:?}", archive.name(), deleted.difference(&kept));
        }
        Ok(())
    })
}

#[test]
#[tag(NotRemote, "it crashes each server by itself")]
fn a_chain_ends_as_it_begins() -> Result<()> {
    for_seeds(1, 8, |seed| {
        let [one, two, three] = &servers()?;
        let nodes @ [first, middle, last] =
            &[node(one, "first", SCHEMA)?, node(two, "middle", "")?, three.create_database("last")?];
        subscribe(first, "near", middle, "").and_then(|()| subscribe(middle, "far", last, ""))?;
        let mut sites = Sites::new(seed, nodes, 2)?;
        let mut due = migrations(&mut sites.random);
        for _ in 0..ROUNDS {
            match sites.random.u8(..20) {
                0..4 => sites.run(0, &due.pop().unwrap_or_default())?,
                4 => sites.run(0, "TRUNCATE t, log")?,
                5 => sites.run(0, "CALL cdc.reinitialize_subscription('near')")?,
                _ => sites.write(0, (0, 1), 0)?,
            }
            sites.disturb()?;
        }
        sites.catch_up()?;
        ensure_alike(nodes)
    })
}

#[test]
#[tag(NotRemote, "it crashes each server by itself")]
fn a_database_that_moves_to_and_fro_loses_no_write() -> Result<()> {
    for_seeds(1, 4, |seed| {
        let [one, two, three] = &servers()?;
        let nodes = &[node(one, "old", SCHEMA)?, two.create_database("new")?, three.create_database("oracle")?];
        nodes[1]
            .enable()
            .and_then(|()| nodes[2].run(SCHEMA))
            .and_then(|()| subscribe(&nodes[0], "s", &nodes[1], ""))?;
        let mut sites = Sites::new(seed, nodes, 2)?;
        let mut due = migrations(&mut sites.random);
        due.iter_mut().for_each(|step| *step = step.replace("random()", "0.5"));
        for (live, name) in [(0, "s"), (1, "s_reverse"), (0, "s")] {
            for _ in 0..ROUNDS / 3 {
                let (migration, state) =
                    (if sites.random.u8(..5) == 0 { due.pop() } else { None }, sites.random.clone());
                for node in [live, 2] {
                    sites.random = state.clone();
                    match &migration {
                        Some(migration) => sites.run(node, migration)?,
                        None => sites.write(node, (0, 1), 0)?,
                    }
                }
                sites.disturb()?;
            }
            command(&nodes[live], 0, &["cutover", "--subscription", name, "--reverse"])?;
        }
        ensure_alike(nodes)
    })
}

/// Under `error` each node has keys of its own, and under a rule they all fight over the same few.
fn check_mesh(seed: u64, rule: &str) -> Result<()> {
    let [one, two, three] = &servers()?;
    let nodes = &[node(one, "a", SCHEMA)?, node(two, "b", "")?, node(three, "c", "")?];
    join(nodes, rule)?;
    let mut sites = Sites::new(seed, nodes, 3)?;
    let mut due = migrations(&mut sites.random);
    for _ in 0..2 * ROUNDS {
        let node = sites.random.usize(..3);
        match sites.random.u8(..40) {
            // One node migrates at a time, and the others do not write while it gives the rows new values.
            0..3 => {
                let migration = due.pop().unwrap_or_default();
                sites.catch_up().and_then(|()| sites.run(node, &migration))?;
                if migration.contains("USING") || migration.contains("random()") {
                    sites.catch_up()?;
                }
            }
            3 if rule != "error" => sites.catch_up().and_then(|()| sites.run(node, "TRUNCATE t"))?,
            _ => sites.write(node, if rule == "error" { (node, 3) } else { (0, 1) }, node)?,
        }
        sites.disturb()?;
    }
    sites.catch_up()?;
    let conflicts = nodes[0].value("SELECT count(*) > 0 FROM pgcdc.conflicts")?;
    ensure!((conflicts == "t") == (rule != "error"), "it is {conflicts} that there were conflicts");
    ensure_alike(nodes)
}

#[test]
#[tag(NotRemote, "a node needs the extension")]
fn a_mesh_whose_nodes_have_their_own_rows_never_stops() -> Result<()> {
    for_seeds(1, 8, |seed| check_mesh(seed, "error"))
}

#[test]
#[tag(NotRemote, "a node needs the extension")]
fn a_mesh_ends_equal_where_the_latest_wins() -> Result<()> {
    for_seeds(1, 8, |seed| check_mesh(seed, "latest"))
}

#[test]
#[tag(NotRemote, "a node needs the extension")]
fn a_mesh_ends_equal_where_the_first_node_wins() -> Result<()> {
    for_seeds(1, 8, |seed| check_mesh(seed, "publisher"))
}

fn ensure_alike([first, others @ ..]: &[Database; 3]) -> Result<()> {
    for other in others {
        assert_eq!(columns(other, "t")?, columns(first, "t")?, "in {}", other.name());
        let rows =
            |db: &Database| db.rows("SELECT to_jsonb(t) FROM t UNION ALL SELECT to_jsonb(log) FROM log ORDER BY 1");
        assert_eq!(rows(other)?, rows(first)?, "in {} and {}", other.name(), first.name());
    }
    Ok(())
}
