//! The manual's examples run as they are printed, and its reference is what the product says of itself.

use std::fmt::Write;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use pg_cdc_tests::{Broker, Database, Program, Server, pgcdc};
use regex::Regex;

use crate::stage::{T, captured, publisher, server};

tag_module!(NotRemote, "they choose their own kind of publisher");

fn path_of(page: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(page)
}

/// Types a page's `sql` blocks into psql, and its `sh` blocks that use `pgcdc` into a shell. A `text` block is output that
/// must have just been shown. `places` say what stands for the hosts and stores that the page names.
fn follow(db: &Database, page: &str, places: &[(&str, &str)]) -> Result<()> {
    let (text, folder) = (fs::read_to_string(path_of(page))?, tempfile::tempdir()?);
    let (mut shown, mut count) = (String::new(), 0);
    for block in text.split("```").skip(1).step_by(2) {
        let (language, code) = block.split_once('\n').context("a block has no line")?;
        let code = places.iter().fold(code.to_owned(), |code, (theirs, ours)| code.replace(theirs, ours));
        let script = match language {
            "sql" => format!("psql -Xq -v ON_ERROR_STOP=1 -P footer=off {} <<'END'\n{code}END", db.name()),
            "sh" if code.contains("pgcdc ") => format!("trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{code}"),
            "text" => {
                let lines: Vec<_> = shown.lines().map(str::trim_end).collect();
                ensure!(lines.join("\n").contains(code.trim_end()), "{page} has\n{code}in place of\n{shown}");
                continue;
            }
            _ => continue,
        };
        shown = db
            .server()
            .shell()?
            .current_dir(&folder)
            .args(["-ec", &script])
            .end_with(0)
            .with_context(|| format!("in {page}"))?;
        count += 1;
    }
    ensure!(count > 0, "{page} has no example");
    Ok(())
}

#[test]
fn the_readme() -> Result<()> {
    let server = server()?;
    let shop = server.create_database("shop")?;
    follow(&shop, "README.md", &[])?;
    assert_eq!(server.database("reports").value("TABLE products")?, "1|Desk lamp");
    shop.ensure_equal(&server.database("reports"), &["products"])
}

#[test]
fn the_tutorial() -> Result<()> {
    let server = server()?;
    follow(&server.create_database("shop")?, "docs/tutorial.md", &[])?;
    assert_eq!(server.database("postgres").value("SELECT count(*) FROM pg_replication_slots")?, "0");
    Ok(())
}

#[test]
fn the_pages_on_capture_replication_and_copy() -> Result<()> {
    let server = server()?;
    let [shop, reports, branch, new] = ["shop", "reports", "branch", "new"].map(|name| server.create_database(name));
    let shop = shop?;
    shop.run(
        "CREATE TABLE orders (id int PRIMARY KEY, total numeric); CREATE TABLE order_items (id int PRIMARY KEY);
         CREATE TABLE customers (id int PRIMARY KEY, name text, region text); INSERT INTO orders VALUES (1, 250);
         CREATE SCHEMA dbo; CREATE TABLE dbo.products (id int PRIMARY KEY)",
    )?;
    follow(&shop, "docs/capture.md", &[])?;
    follow(&shop, "docs/history.md", &[("now() - interval '1 hour'", "now()")])?;
    follow(&shop, "docs/sqlserver.md", &[])?;
    let places = [
        ("host=reports dbname=shop", "dbname=reports"),
        ("host=shop", "dbname=shop"),
        ("pgcdc agent ", "pgcdc agent --once "),
    ];
    follow(&shop, "docs/replication.md", &places)?;
    let exporting = r#"mkdir exports; printf 'id,total\n2,5\n' >exports/a.csv; pgcdc copy --from "exports"#;
    let places = [
        (r#"pgcdc copy --from "exports"#, exporting),
        ("s3://lake", "lake"),
        ("//old/shop", "///shop"),
        ("//new/shop", "///new"),
    ];
    follow(&shop, "docs/copy.md", &places)?;
    ["docs/nightly.md", "docs/formats.md", "docs/undo.md"].into_iter().try_for_each(|page| follow(&shop, page, &[]))?;
    reports?.ensure_equal(&branch?, &["orders"])?;
    shop.ensure_equal(&new?, &["orders"])
}

#[test]
fn the_page_on_delta_tables() -> Result<()> {
    let (server, lake) = (server()?, tempfile::tempdir()?);
    let shop = server.create_database("shop")?;
    shop.run("CREATE TABLE orders (id int PRIMARY KEY, total numeric(9, 2)); INSERT INTO orders VALUES (1, 5)")?;
    shop.enable()?;
    follow(&shop, "docs/delta.md", &[("/lake/shop", &lake.path().to_string_lossy())])
}

#[test]
fn the_page_on_kafka() -> Result<()> {
    let (server, broker) = (server()?, Broker::start()?);
    let shop = server.create_database("shop")?;
    shop.run("CREATE TABLE orders (id int PRIMARY KEY, status text); INSERT INTO orders VALUES (1, 'new')")?;
    shop.enable()?;
    let topic = format!("{}.public", broker.prefix);
    let address = format!("{}/{}", broker.address, broker.prefix);
    follow(
        &shop,
        "docs/kafka.md",
        &[("kafka1:9092/shop", &address), ("kafka1:9092", &broker.address), ("shop.public", &topic)],
    )
}

#[test]
fn the_page_on_shapes() -> Result<()> {
    let server = Server::builder().set("max_worker_processes", "16").start()?;
    follow(&server.database("postgres"), "docs/shapes.md", &[])?;
    server.database("east").ensure_equal(&server.database("west"), &["prices"])?;
    server.database("hub").ensure_equal(&server.database("tokyo"), &["orders"])
}

#[test]
fn the_page_on_moving() -> Result<()> {
    let server = server()?;
    let (shop, new) = (server.create_database("shop")?, server.create_database("new")?);
    shop.run("CREATE TABLE orders (id serial); INSERT INTO orders DEFAULT VALUES; CREATE VIEW open AS TABLE orders")?;
    follow(&shop, "docs/moving.md", &[("host=new dbname=shop", "dbname=new")])?;
    shop.ensure_equal(&new, &["open"])
}

#[test]
#[tag(Slow, "it waits for a remote log reader")]
fn the_page_on_a_remote_publisher() -> Result<()> {
    let server = server()?;
    let (shop, distributor) = (server.create_database("shop")?, server.create_database("shop_distribution")?);
    shop.run(
        "CREATE ROLE shop_owner; CREATE TABLE orders (id int PRIMARY KEY); ALTER TABLE orders OWNER TO shop_owner",
    )?;
    let places = [
        ("host=shop.example.com ", ""),
        (" sslmode=verify-full", ""),
        (
            "pgcdc log-reader -d shop_distribution &",
            "timeout 100 pgcdc log-reader -d shop_distribution >log 2>&1 & disown",
        ),
        // At once, it could come before the log reader has connected.
        (
            "CALL cdc.enable_table",
            "DO $$ BEGIN WHILE NOT cdc_internal.has_remote_reader() LOOP COMMIT; END LOOP; END $$; CALL cdc.enable_table",
        ),
    ];
    follow(&distributor, "docs/remote.md", &places)?;
    shop.run("INSERT INTO orders VALUES (1)")?;
    assert_eq!(captured(&distributor, "SELECT id FROM cdc.get_all_changes_public_orders()")?, ["1"]);
    distributor.run("CALL cdc.disable_db()")
}

/// Those that `pgcdc --help` lists.
pub fn commands() -> Result<Vec<String>> {
    let help = pgcdc()?.arg("-h").succeed()?;
    let listed =
        help.lines().skip_while(|line| *line != "Commands:").skip(1).map_while(|line| line.split_whitespace().next());
    let names: Vec<_> = listed.filter(|name| *name != "help").map(String::from).collect();
    ensure!(names.contains(&"agent".into()), "no commands were found in:\n{help}");
    Ok(names)
}

/// The head of each table of the reference, and a query for its rows.
const OBJECTS: [(&str, &str); 3] = [
    (
        "Procedures\n\n| procedure | does |\n|---|---|",
        r"SELECT format('| `%s(%s)` | %s |', proname, pg_get_function_arguments(oid), obj_description(oid))
          FROM pg_proc WHERE pronamespace = 'cdc'::regnamespace AND prokind = 'p' ORDER BY proname, pronargs",
    ),
    (
        "Functions\n\n| function | returns | gives |\n|---|---|---|",
        r"SELECT format('| `%s(%s)` | `%s` | %s |', proname, pg_get_function_arguments(oid), pg_get_function_result(oid), obj_description(oid))
          FROM pg_proc WHERE pronamespace = 'cdc'::regnamespace AND prokind = 'f' ORDER BY proname, proargtypes",
    ),
    (
        "Views and types\n\n| name | holds | columns |\n|---|---|---|",
        r"SELECT format('| `%s` | %s | %s |', relname, coalesce(obj_description(c.oid), obj_description(reltype)),
                        (SELECT string_agg(format('`%s`', attname), ', ' ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid))
          FROM pg_class c WHERE relnamespace = 'cdc'::regnamespace ORDER BY relname",
    ),
];

/// `make reference` rewrites it.
#[test]
fn the_reference_is_current() -> Result<()> {
    let (server, path) = (server()?, path_of("docs/reference.md"));
    let (db, printed) = (publisher(&server, T)?, fs::read_to_string(&path)?);
    db.run("CALL cdc.enable_table('t', 'instance')")?;
    let mut text = printed.split("## Procedures").next().unwrap_or_default().to_owned();
    let (noise, bare_flag) =
        (Regex::new(r"\bIN |::[a-z_]+(\[\])?")?, Regex::new(r"(?m)^ +(-\w, )?--[a-z-]+( <\S+>)? *$")?);
    for (heading, query) in OBJECTS {
        let rows =
            db.rows(query)?.join("\n").replace("timestamp with time zone", "timestamptz").replace(" DEFAULT ", " = ");
        writeln!(text, "## {heading}\n{}\n", noise.replace_all(&rows, ""))?;
    }
    text += "## pgcdc\n";
    for command in commands()? {
        let help = pgcdc()?.args([&command, "-h"]).succeed()?;
        ensure!(!bare_flag.is_match(&help), "a flag has no help:\n{help}");
        write!(text, "\n### {command}\n\n```\n{help}```\n")?;
    }
    if std::env::var_os("PG_CDC_REWRITE").is_some() {
        return Ok(fs::write(path, text)?);
    }
    ensure!(
        text == printed,
        "run make reference: {:?}",
        text.lines().zip(printed.lines()).find(|(now, was)| now != was)
    );
    Ok(())
}

#[test]
fn every_public_object_has_a_comment() -> Result<()> {
    let server = server()?;
    let db = publisher(&server, T)?;
    db.run("CREATE EXTENSION pg_cdc_sqlserver; CALL cdc.enable_table('t'); CREATE VIEW cdc.uncommented AS SELECT")?;
    let bare = "
        WITH public AS (SELECT oid FROM pg_namespace WHERE nspname IN ('cdc', 'sys'))
        SELECT oid::regprocedure::text FROM pg_proc WHERE pronamespace IN (TABLE public) AND obj_description(oid, 'pg_proc') IS NULL
        UNION ALL
        SELECT oid::regclass::text FROM pg_class
        WHERE relnamespace IN (TABLE public) AND coalesce(obj_description(oid, 'pg_class'), obj_description(reltype, 'pg_type')) IS NULL
        UNION ALL
        SELECT oid::regnamespace::text FROM public WHERE obj_description(oid, 'pg_namespace') IS NULL";
    assert_eq!(db.rows(&format!("SELECT * FROM ({bare}) bare(name) WHERE name !~ '^sys.cdc_'"))?, ["cdc.uncommented"]);
    Ok(())
}

#[test]
fn every_link_leads_somewhere() -> Result<()> {
    let link = Regex::new(r"\]\(([^)#:]*)(?:#([^)]+))?\)")?;
    let files = fs::read_dir(path_of("docs"))?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let mut links = 0;
    for page in files.into_iter().filter(|file| file.extension() == Some("md".as_ref())).chain([path_of("README.md")]) {
        for found in link.captures_iter(&fs::read_to_string(&page)?) {
            let target = if found[1].is_empty() { page.clone() } else { page.with_file_name(&found[1]) };
            let bytes = fs::read(target).with_context(|| format!("{} in {}", &found[0], page.display()))?;
            let text = String::from_utf8_lossy(&bytes);
            let anchor = |heading: &str| {
                let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
                words.replace(|c: char| !c.is_alphanumeric() && !"-_".contains(c), "")
            };
            let has = |wanted: &str| text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted);
            ensure!(found.get(2).is_none_or(|wanted| has(wanted.as_str())), "{} in {}", &found[0], page.display());
            links += 1;
        }
    }
    ensure!(links > 0, "no link was found");
    Ok(())
}
