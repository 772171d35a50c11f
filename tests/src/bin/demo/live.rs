//! `make demo LIVE=1`: a small shop that keeps selling, with its subscribers and the monitor.

use std::io::stdin;
use std::thread::{sleep, spawn};
use std::time::Duration;

use anyhow::Result;
use pg_cdc_tests::{Agent, Monitor, Server};

const SHOP: &str = "
    CREATE TABLE products (id int PRIMARY KEY, name text, price numeric(8, 2), stock int);
    CREATE TABLE orders (id serial PRIMARY KEY, product int REFERENCES products, quantity int, status text DEFAULT 'new',
                         placed timestamptz(0) DEFAULT now());
    INSERT INTO products VALUES (1, 'Lamp', 30, 90000), (2, 'Desk', 250, 90000), (3, 'Chair', 90, 90000), (4, 'Shelf', 60, 90000);
    CREATE ROLE checkout LOGIN; GRANT ALL ON products, orders, orders_id_seq TO checkout";

const PUBLISHING: &str = "
    CALL cdc.enable_schema('public');
    CALL cdc.create_consumer('billing', '{public_orders}');
    CALL cdc.create_publication('sales', tables => '{products, orders}');
    CALL cdc.create_publication('catalog', tables => '{products}')";

const SALE: &str = "
    WITH sold AS (INSERT INTO orders (product, quantity) VALUES (1 + random() * 3, 1 + random() * 2) RETURNING *)
    UPDATE products SET stock = stock - quantity FROM sold WHERE products.id = product;
    UPDATE orders SET status = 'shipped' WHERE id = currval('orders_id_seq') - 20";

pub fn show(publisher: &Server, subscriber: &Server) -> Result<()> {
    let shop = publisher.create_database("shop")?;
    shop.run(SHOP)?;
    shop.enable()?;
    shop.run(PUBLISHING)?;
    for (name, publication) in [("reports", "sales"), ("warehouse", "sales"), ("website", "catalog")] {
        shop.subscribe(name, publication, &subscriber.create_database(name)?)?;
    }
    let (_agent, monitor) = (Agent::start(&shop, &[])?, Monitor::start(&shop, &[])?);
    shop.wait_until("SELECT bool_and(state = 'streaming') FROM cdc.subscription_status")?;
    println!("A shop is taking orders, and feeds three subscribers. Its monitor is at\n\n    {}\n", monitor.address);
    println!("The shop itself is at\n\n    psql \"{}\"\n", shop.conninfo());
    println!("To see a subscription stop, take a row from its subscriber:\n");
    println!("    psql \"{}\" -c 'DELETE FROM products WHERE id = 1'\n", subscriber.database("website").conninfo());
    println!("Press Enter to end it all.");

    let (entered, mut checkout, mut pause) = (spawn(|| stdin().lines().next()), shop.session()?, 100);
    checkout.run("SET SESSION AUTHORIZATION checkout; SET application_name = webshop")?;
    while !entered.is_finished() {
        checkout.run(SALE)?;
        pause = (pause + fastrand::u64(0..=10) - 5).clamp(40, 250);
        sleep(Duration::from_millis(pause));
    }
    Ok(())
}
