//! `make demo`: capture and replication between two throw-away servers.

#![forbid(unsafe_code)]

mod dump;
mod live;

use std::path::Path;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use pg_cdc_tests::{Agent, Database, Server};

fn main() -> ExitCode {
    match run(std::env::args_os().nth(1).as_deref().map(Path::new)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("demo: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(dump: Option<&Path>) -> Result<()> {
    let (publisher, subscriber) = (Server::builder().start()?, Server::builder().without_pg_cdc().start()?);
    println!("Two servers are running in temporary folders, and will be removed. The second has no extension.");
    match dump {
        Some(flag) if flag == Path::new("--live") => live::show(&publisher, &subscriber),
        Some(dump) => dump::show(dump, &publisher, &subscriber),
        None => show_shop(&publisher.create_database("shop")?, &subscriber.create_database("reports")?),
    }
}

fn show_shop(shop: &Database, reports: &Database) -> Result<()> {
    shop.run(
        "CREATE TABLE products (id int PRIMARY KEY, name text, price numeric(8, 2));
         INSERT INTO products VALUES (1, 'Lamp', 30), (2, 'Desk', 250), (3, 'Chair', 90)",
    )?;

    heading("Capture a table of three products, and publish it");
    type_in(shop, "CREATE EXTENSION pg_cdc")?;
    type_in(shop, "CALL cdc.enable_db()")?;
    type_in(shop, "CALL cdc.enable_table('products')")?;
    type_in(shop, "CALL cdc.create_publication('catalog', tables => '{products}')")?;
    type_in(
        shop,
        &format!("CALL cdc.create_subscription('reports', 'catalog', subscriber => $${}$$)", reports.conninfo()),
    )?;
    run_agent(shop)?;

    heading("Change it");
    type_in(shop, "UPDATE products SET price = 35 WHERE id = 1")?;
    type_in(shop, "INSERT INTO products VALUES (4, 'Shelf', 60)")?;
    type_in(shop, "UPDATE products SET name = 'Reading lamp' WHERE id = 1")?;
    type_in(shop, "DELETE FROM products WHERE id = 3")?;
    type_in(shop, "SELECT cdc.wait_for_capture()")?;

    heading("Its history: 1 is a delete, 2 an insert, 4 an update; the mask has a bit for each changed column");
    type_in(shop, "SELECT * FROM cdc.get_all_changes_public_products()")?;
    heading("The net effect: a row for each key");
    type_in(shop, "SELECT * FROM cdc.get_net_changes_public_products()")?;

    heading("The subscriber");
    run_agent(shop)?;
    type_in(reports, "SELECT * FROM products ORDER BY id")?;
    shop.ensure_equal(reports, &["products"])?;
    println!("The subscriber is equal to the publisher.");
    Ok(())
}

fn heading(text: &str) {
    println!("\n-- {text}");
}

/// Shows a statement as if typed into psql, and its rows.
fn type_in(database: &Database, sql: &str) -> Result<()> {
    println!("{}=# {sql};", database.name());
    let mut psql = database.server().client("psql");
    let output = psql.args(["-Xq", "-P", "footer=off", "-d", &database.conninfo(), "-c", sql]).output()?;
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).lines().filter(|line| !line.is_empty()).for_each(|line| println!("{line}"));
    Ok(())
}

fn run_agent(distributor: &Database) -> Result<()> {
    println!("$ pgcdc agent -d {} --once", distributor.name());
    for line in Agent::once(distributor)?.lines().filter(|line| !line.contains("streaming from")) {
        println!("  {}", line.split_once("}: ").map_or(line, |(_, message)| message));
    }
    Ok(())
}
