//! Several publishers that feed one table.

use anyhow::Result;
use pg_cdc_tests::{Agent, Database, Server};

use super::{ONCE, columns, node, subscribe};
use crate::replica::command;
use crate::stage::{T, assert_error, assert_mentions, server};

pub const ORIGIN: &str = ", origin_column => 'shop'";

/// Two shops that have the same keys, and their hub.
struct Shops<'s> {
    north: Database<'s>,
    south: Database<'s>,
    hub: Database<'s>,
}

impl<'s> Shops<'s> {
    fn new(server: &'s Server) -> Result<Self> {
        let hub = server.create_database("hub")?;
        let shop = |name| {
            let db = node(server, name, &format!("{T} INSERT INTO t VALUES (1, '{name}'), (2, '{name}')"))?;
            subscribe(&db, name, &hub, ORIGIN).and_then(|()| Agent::once(&db)).map(|_| db)
        };
        let shops = Self { north: shop("north")?, south: shop("south")?, hub };
        shops.ensure_equal().map(|()| shops)
    }

    fn deliver(&self, shop: &Database, sql: &str) -> Result<()> {
        shop.step(sql).and_then(|()| Agent::once(shop))?;
        self.ensure_equal().map_err(|error| error.context(format!("after: {sql}")))
    }

    fn ensure_equal(&self) -> Result<()> {
        [&self.north, &self.south].into_iter().try_for_each(|shop| ensure_share(&self.hub, shop, "t"))
    }
}

/// Checks that the hub has a shop's rows, under the name of its database.
pub fn ensure_share(hub: &Database, shop: &Database, table: &str) -> Result<()> {
    let names = format!(
        "SELECT attname FROM pg_attribute WHERE attrelid = '{table}'::regclass AND attnum > 0 AND NOT attisdropped"
    );
    let rows = format!("SELECT ROW({})::text COLLATE \"C\" FROM {table}", shop.rows(&names)?.join(", "));
    let share = hub.rows(&format!("{rows} WHERE shop = '{}' ORDER BY 1", shop.name()))?;
    assert_eq!(share, shop.rows(&format!("{rows} ORDER BY 1"))?, "{table} of {}", shop.name());
    Ok(())
}

#[test]
fn each_shop_touches_only_its_own_rows() -> Result<()> {
    let server = server()?;
    let shops @ Shops { north, hub, .. } = &Shops::new(&server)?;
    assert_eq!(
        hub.value("SELECT pg_get_constraintdef(oid) FROM pg_constraint WHERE conname = 't_pkey'")?,
        "PRIMARY KEY (shop, id)"
    );
    for sql in [
        "UPDATE t SET v = 'new' WHERE id = 1; UPDATE t SET id = 3 WHERE id = 2; INSERT INTO t VALUES (2, 'x')",
        "DELETE FROM t WHERE id = 1",
        "TRUNCATE t; INSERT INTO t SELECT generate_series(1, 100)",
        "UPDATE t SET v = id; DELETE FROM t WHERE id > 50",
        "ALTER TABLE t ALTER v TYPE text USING v || '!'",
        "CALL cdc.reinitialize_subscription('north', 't')",
        "CALL cdc.reinitialize_subscription('north')",
    ] {
        shops.deliver(north, sql)?;
    }
    assert_eq!(hub.value("SELECT count(*) FROM pg_tables WHERE tablename ~ 'aside'")?, "0");
    Ok(())
}

#[test]
fn validate_and_repair_see_only_the_shops_own_rows() -> Result<()> {
    let server = server()?;
    let shops @ Shops { north, south, hub } = &Shops::new(&server)?;
    command(north, 0, &["validate", "--subscription", "north"])?;
    hub.run("UPDATE t SET v = 'spoilt' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES ('north', 9)")?;
    assert_mentions(&command(north, 1, &["validate", "--subscription", "north"])?, &["3 rows differ"]);
    command(north, 0, &["validate", "--subscription", "north", "--repair"])?;
    assert_eq!(hub.rows("SELECT id, v FROM t WHERE shop = 'south'")?, ["1|spoilt"]);
    command(south, 0, &["validate", "--subscription", "south", "--repair"])?;
    shops.ensure_equal()
}

#[test]
fn the_shops_migrate_on_different_days() -> Result<()> {
    let server = server()?;
    let shops @ Shops { north, south, hub } = &Shops::new(&server)?;
    for (migration, between, after) in [
        (
            "ADD n int NOT NULL DEFAULT 7",
            "id integer, n integer, shop text, v text",
            "id integer, n integer, shop text, v text",
        ),
        (
            "RENAME v TO w",
            "id integer, n integer, shop text, v text, w text",
            "id integer, n integer, shop text, w text",
        ),
        ("ALTER n TYPE bigint", "id integer, n bigint, shop text, w text", "id integer, n bigint, shop text, w text"),
        (
            "ALTER n DROP DEFAULT, ALTER n TYPE bool USING n > 0",
            "id integer, n text, shop text, w text",
            "id integer, n boolean, shop text, w text",
        ),
        ("DROP w", "id integer, n boolean, shop text, w text", "id integer, n boolean, shop text"),
    ] {
        let write = "UPDATE t SET id = id + 10 WHERE id = (SELECT min(id) FROM t)";
        shops.deliver(north, &format!("ALTER TABLE t {migration}; {write}"))?;
        assert_eq!(columns(hub, "t")?, between);
        shops.deliver(south, write)?;
        shops.deliver(south, &format!("ALTER TABLE t {migration}; {write}"))?;
        assert_eq!(columns(hub, "t")?, after);
    }

    shops.deliver(north, "ALTER TABLE t ADD CHECK (id < 1000)")?;
    shops.deliver(south, "INSERT INTO t VALUES (1000, true)")?;
    for shop in [north, south] {
        shop.run("ALTER TABLE t RENAME TO u").and_then(|()| Agent::once(shop))?;
        ensure_share(hub, shop, "u")?;
    }
    ensure_share(hub, north, "u")?;
    assert_eq!(hub.value("SELECT to_regclass('t')")?, "NULL");
    Ok(())
}

#[test]
fn a_table_is_shared_only_under_one_column_and_different_names() -> Result<()> {
    let server = server()?;
    let shops @ Shops { north, hub, .. } = &Shops::new(&server)?;
    let west = node(&server, "west", &format!("{T} INSERT INTO t VALUES (1, 'west')"))?;
    for (name, options) in [("west", ""), ("west", ", origin_column => 'site'"), ("north", ORIGIN)] {
        subscribe(&west, name, hub, options)?;
        assert_mentions(&command(&west, 1, ONCE)?, &["already feeds public.t", "origin_column"]);
        west.run(&format!("CALL cdc.drop_subscription('{name}')"))?;
    }
    assert_error(west.error("CALL cdc.create_subscription('w', 'p', origin_column => 'v')")?, "42701", &["public.t"]);
    assert_mentions(&command(north, 1, &["cutover", "--subscription", "north"])?, &["shares its tables"]);
    shops.ensure_equal()
}

#[test]
fn a_column_has_its_new_type_once_every_shop_has() -> Result<()> {
    let server = server()?;
    let shops @ Shops { north, south, hub } = &Shops::new(&server)?;
    for sql in [
        "ALTER TABLE t ADD at timestamp DEFAULT '2020-01-01'",
        "SET TimeZone = UTC; ALTER TABLE t ALTER at TYPE timestamptz",
    ] {
        [north, south].into_iter().try_for_each(|shop| shop.step(sql).and_then(|()| Agent::once(shop).map(drop)))?;
    }
    assert_eq!(columns(hub, "t")?, "at timestamp with time zone, id integer, shop text, v text");
    shops.ensure_equal()
}
