//! The subscriber's copy of a table that the publisher drops.

use anyhow::Result;

use crate::replica::Replica;
use crate::stage::{assert_mentions, server};

const TABLES: &str =
    "SELECT relname FROM pg_class WHERE relnamespace = 'public'::regnamespace AND relkind IN ('r', 'S') ORDER BY 1";

const WARNINGS: &str = "SELECT problem FROM cdc.diagnose() WHERE leg = 'schema'";

#[test]
fn it_is_kept_and_named_until_on_drop_says_otherwise() -> Result<()> {
    let server = server()?;
    let schema = "CREATE TABLE t (id int); CREATE TABLE early (id serial); CREATE TABLE late (id int); CREATE TABLE filled (id int);
                  CREATE TABLE viewed (id int); CREATE TABLE withdrawn (id int); INSERT INTO early VALUES (1); INSERT INTO filled VALUES (1)";
    let replica = Replica::of_schema(&server, schema)?;
    replica.subscriber.run("INSERT INTO filled VALUES (2); CREATE VIEW own AS TABLE viewed")?;
    replica.deliver("DROP TABLE early, filled")?;
    replica.deliver("CALL cdc.drop_article('p', 'withdrawn')")?;
    assert_eq!(replica.subscriber.value("SELECT count(*) FROM early")?, "1");
    assert_mentions(&replica.publisher.value(WARNINGS)?, &["public.early, public.filled."]);

    replica.deliver("CALL cdc.alter_subscription('s', on_drop => 'drop')")?;
    replica.deliver("DROP TABLE late, viewed")?;
    assert_eq!(replica.subscriber.rows(TABLES)?, ["filled", "t", "viewed", "withdrawn"]);
    assert_mentions(&replica.publisher.value(WARNINGS)?, &["public.filled, public.viewed."]);

    replica.subscriber.run("DROP TABLE filled, viewed CASCADE")?;
    replica.deliver("CALL cdc.resume_subscription('s')")?;
    assert_eq!(replica.publisher.rows(WARNINGS)?, [""; 0]);
    Ok(())
}
