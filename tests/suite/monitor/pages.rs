//! What a person sees and does in the browser.

use anyhow::Result;
use pg_cdc_tests::{Agent, Monitor, wait_for};

use super::PAGES;
use super::browser::{Browser, ENTER, TAB};
use crate::stage::{Pair, assert_omits, server};

const PRODUCTS: &str = "CREATE TABLE products (id int PRIMARY KEY, name text, price numeric);
                        INSERT INTO products VALUES (1, 'Lamp', 30), (2, 'Desk', 250), (3, 'Chair', 90)";

#[test]
#[tag(MainPath, "a stop, and its repair")]
fn a_stop_is_shown_and_repaired() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, PRODUCTS)?;
    let (db, subscriber) = (&pair.publisher, &pair.subscriber);
    let (_agent, monitor) = (Agent::start(db, &[])?, Monitor::start(db, &[])?);
    let browser = Browser::open(&monitor.address)?;
    pair.catch_up()?;
    browser.see("main", &["All is well", "streaming"])?;

    subscriber.run("DELETE FROM products WHERE id < 3")?;
    db.run("UPDATE products SET price = 35 WHERE id = 1")?;
    db.run("UPDATE products SET price = 260 WHERE id = 2")?;
    browser.see("main", &["1 problem", "the row to update is not on the subscriber", "resume_subscription"])?;
    browser.see("#flow .error", &["s", "stopped"])?;
    browser.click("subscription s")?;
    browser.see("#stop", &[&pair.status("error_lsn")?, "public.products", "(id)=(1)", "price = '35'"])?;
    browser.click("2 transactions")?;
    browser.click(&pair.status("error_lsn")?)?;
    browser.see("main", &["Queued transaction", "UPDATE public.products SET id = '1'"])?;
    browser.back()?;
    browser.see("h1", &["Waiting transactions"])?;
    browser.back()?;

    browser.click("Overwrite…")?;
    browser.see("main", &["Force this transaction through?", "is lost", "(id)=(1)"])?;
    assert_eq!(pair.status("state, error_key")?, "stopped|(id)=(1)");
    browser.click("Overwrite")?;
    browser.see("#stop", &["(id)=(2)"])?;
    browser.click("Skip…")?;
    browser.see("main", &["Skip this transaction?", "price = '260'"])?;
    browser.click("Skip it")?;
    browser.see("h1", &["streaming"])?;
    assert_eq!(subscriber.rows("SELECT id, price FROM products ORDER BY id")?, ["1|35", "3|90"]);

    browser.click("Validate")?;
    browser.see("#validation", &["1 rows differ", "(id)=(2) missing"])?;
    browser.click("Copy again…")?;
    browser.see("h1", &["Copy public.products again?"])?;
    browser.click("Copy again")?;
    subscriber.wait_until("SELECT count(*) = 3 FROM products")?;
    browser.see("#events", &["overwrite", "skip", "validate", "reinitialize", "copy"])?;
    browser.click("Overview")?;
    browser.see("h1", &["All is well"])?;
    assert_eq!(browser.errors()?, [0; 0]);
    pair.ensure_equal()
}

#[test]
fn a_subscription_is_paused_traced_and_reinitialized_by_keyboard() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, PRODUCTS)?;
    let (_agent, monitor) = (Agent::start(&pair.publisher, &[])?, Monitor::start(&pair.publisher, &[])?);
    let browser = Browser::open(&monitor.address)?;
    let choose = |words: &str| {
        browser.see("main", &[words])?;
        wait_for(words, || browser.press(TAB).and_then(|()| Ok(browser.text(":focus")?.starts_with(words))))?;
        browser.press(ENTER)
    };
    choose("s streaming")?;
    choose("Pause")?;
    browser.see("main", &["paused", "Resume"])?;
    assert_eq!(pair.status("state")?, "paused");
    choose("Send a tracer token")?;
    browser.see("#figures", &["1 transaction"])?;
    assert_eq!(browser.text(":focus")?, "Send a tracer token", "a refresh keeps the focus");
    choose("Resume")?;
    browser.see("#figures", &["0 transactions"])?;
    wait_for("the token's times", || Ok(!browser.see("#latency tbody", &[":"])?.contains('–')))?;

    pair.subscriber.run("UPDATE products SET price = 0")?;
    choose("Reinitialize…")?;
    browser.see("main", &["Reinitialize s?", "1 table", "are lost"])?;
    choose("Copy again")?;
    pair.subscriber.wait_until("SELECT min(price) > 0 FROM products")?;
    choose("Overview")?;
    browser.click("Copies")?;
    browser.see("tbody", &["for subscription s", "done"])?;
    pair.ensure_equal()
}

#[test]
fn a_snapshot_shows_its_progress() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, PRODUCTS)?;
    pair.subscriber
        .run("CREATE TABLE products (id int PRIMARY KEY, name text, price numeric CHECK (pg_sleep(60) IS NOT NULL))")?;
    let (_agent, monitor) = (Agent::start(&pair.publisher, &[])?, Monitor::start(&pair.publisher, &[])?);
    let browser = Browser::open(&format!("{}/subscription?name=s&token={}", monitor.origin, monitor.token))?;
    browser.see("#snapshot", &["have been read"])?;
    browser.see("#articles", &["public.products copying"]).map(drop)
}

#[test]
#[tag(NotRemote, "a distributor cannot undo")]
fn a_mistake_is_found_in_history_and_undone() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, PRODUCTS)?;
    let db = &pair.publisher;
    db.run(
        "CREATE ROLE clerk; GRANT ALL ON products TO clerk;
         CREATE FUNCTION public.noted() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN PERFORM FROM products; RETURN NULL; END';
         CREATE TRIGGER noted AFTER UPDATE ON products EXECUTE FUNCTION noted()",
    )?;
    db.run("UPDATE products SET name = 'Reading lamp' WHERE id = 1")?;
    db.run("ALTER TABLE products ADD stock int")?;
    let mut clerk = db.session()?;
    clerk.run("SET SESSION AUTHORIZATION clerk")?;
    clerk.run("UPDATE products SET price = 0")?;
    db.run("SELECT cdc.wait_for_capture()")?;
    let monitor = Monitor::start(db, &[])?;
    let browser = Browser::open(&monitor.address)?;

    browser.click("History")?;
    browser.click("id = 1")?;
    browser.see("h1", &["A row of public.products"])?;
    let story = browser.see("#entries", &["by clerk", "price 30 0", "ADD stock int", "name Lamp Reading lamp"])?;
    assert!(story.find("price 30 0") < story.find("ADD stock") && story.find("ADD stock") < story.find("name Lamp"));
    assert_omits(&story, "id = 1", "id = 2");

    // The address has no token, and leads to the same page.
    browser.fill("key", "2")?;
    browser.fill("user", &format!("clerk{ENTER}"))?;
    browser.see("#entries", &["price 250 0"])?;
    let shared = format!("{}/history?table=public.products&key=2&user=clerk", monitor.origin);
    assert_eq!(browser.evaluate("location.href")?, shared);
    browser.go(&shared)?;
    browser.see("#entries", &["price 250 0"])?;

    browser.click("0/")?;
    browser.click("Undo…")?;
    browser.see("main", &["Undo transaction", "price 0 30", "price 0 250", "price 0 90"])?;
    db.run("UPDATE products SET price = 1 WHERE id = 3")?;
    browser.click("Undo it")?;
    browser.see("#notice", &["changed since", "(id)=(3)"])?;
    db.run("UPDATE products SET price = 0 WHERE id = 3")?;
    browser.click("Close")?;
    browser.click("Undo it")?;
    browser.see("#notice", &["is undone"])?;
    assert_eq!(db.rows("SELECT price FROM products ORDER BY id")?, ["30", "250", "90"]);
    browser.see("h1", &["History"])?;
    browser.back()?;
    browser.see("h1", &["Transaction 0/"])?;
    assert_eq!(browser.errors()?, [0; 0]);
    Ok(())
}

#[test]
#[tag(NotRemote, "it enables the database itself")]
fn an_empty_database_says_what_comes_next_and_a_lost_server_is_noticed() -> Result<()> {
    let server = server()?;
    let db = server.create_database("shop")?;
    let monitor = Monitor::start(&db, &[])?;
    let browser = Browser::open(&monitor.address)?;
    browser.see("main", &["extension is not in", "CREATE EXTENSION pg_cdc"])?;
    db.run("CREATE EXTENSION pg_cdc")?;
    browser.see("main", &["not enabled", "CALL cdc.enable_db()"])?;
    db.enable()?;
    browser.see("main", &["No table is captured or published yet", "cdc.enable_table"])?;

    server.stop()?;
    browser.see("#outage", &["Lost the server", "as of"])?;
    server.start()?;
    wait_for("the page to recover", || Ok(browser.text("#outage")?.is_empty()))?;
    for (section, words) in [("History", "enable_table"), ("Consumers", "create_consumer"), ("Copies", "pgcdc copy")] {
        browser.click(section)?;
        browser.see("main", &[words])?;
    }
    browser.click("Overview")?;
    browser.see("main", &["No table is captured"])?;
    drop(monitor);
    browser.see("#outage", &["Lost pgcdc monitor"]).map(drop)
}

#[test]
fn users_text_stays_text_and_every_page_fits_a_phone() -> Result<()> {
    const TEXT: &str = "<img src=x>&amp;</script>/..?#%+é";
    let server = server()?;
    let table = format!("\"{TEXT}\"");
    let pair = Pair::new(&server, &format!("CREATE TABLE {table} ({table} text PRIMARY KEY, long text)"))?;
    let db = &pair.publisher;
    db.subscribe(TEXT, "p", &server.create_database("other")?)?;
    pair.deliver()?;
    pair.subscriber.run(&format!("INSERT INTO {table} VALUES ('{TEXT}')"))?;
    db.run(&format!(
        "SELECT cdc.set_context(to_jsonb('{TEXT}'::text)); INSERT INTO {table} VALUES ('{TEXT}', repeat('w', 5000))"
    ))?;
    let instances = db.value("SELECT quote_literal(array_agg(capture_instance)) FROM cdc.capture_instances")?;
    db.run(&format!("CALL cdc.create_consumer('{TEXT}', {instances})"))?;
    pair.fail()?;

    let monitor = Monitor::start(db, &[])?;
    let browser = Browser::open(&monitor.address)?;
    browser.set_width(360)?;
    let check = |page: &str| {
        assert_eq!(browser.evaluate("document.querySelectorAll('main img, main script').length")?, 0, "{page}");
        assert_eq!(browser.evaluate("document.documentElement.scrollWidth <= innerWidth")?, true, "{page}");
        anyhow::Ok(())
    };
    for page in PAGES {
        browser.go(&format!("{}{page}", monitor.origin))?;
        browser.see("main", &[if page.contains("reinitialize") { "1 table" } else { TEXT }])?;
        check(page)?;
    }
    browser.click("History")?;
    browser.click(&format!("{TEXT} = {TEXT}"))?;
    browser.see("main", &["A row of", "(the start only)"])?;
    check("a row's story")?;
    browser.click("Overview")?;
    browser.click(TEXT)?;
    browser.click("Pause")?;
    assert_eq!(browser.see("h1", &["paused"])?, format!("{TEXT} paused"));
    assert_eq!(browser.evaluate("document.querySelectorAll('.plot canvas').length")?, 3);
    assert_eq!(browser.errors()?, [0; 0]);
    Ok(())
}

#[test]
fn another_site_in_the_same_browser_can_neither_read_nor_act() -> Result<()> {
    let server = server()?;
    let pair = Pair::new(&server, PRODUCTS)?;
    let agent = Agent::start(&pair.publisher, &["--metrics", "127.0.0.1:0"])?;
    let monitor = Monitor::start(&pair.publisher, &[])?;
    let (ours, browser) = (&monitor.origin, Browser::open(&monitor.origin)?);
    browser.see("main", &["needs its token"])?;
    browser.fill("token", &format!("{}{ENTER}", monitor.address))?;
    browser.see("main", &["streaming"])?;

    // Another port of the same host would get our cookies, if we had any.
    browser.go(&format!("http://{}/metrics", agent.metrics_address()?))?;
    assert_eq!(browser.evaluate("document.cookie + localStorage.length")?, "0");
    let attempt = |path: &str, options: &str| {
        let request = format!("fetch('{ours}{path}', {{credentials: 'include', {options}}})");
        browser.evaluate(&format!("{request}.then(response => response.text(), () => '')"))
    };
    assert_eq!(attempt("/api/status", "")?, "");
    assert_eq!(attempt("/api/pause", "mode: 'no-cors', method: 'POST', body: 'name=s'")?, "");
    assert_eq!(pair.status("state")?, "streaming");

    browser.go(&format!("{ours}/?token=wrong"))?;
    browser.see("main", &["streaming"]).map(drop)
}
