//! `read_only`: a trigger on each table that refuses every writer but the agent.

use pg_cdc_protocol::documents::Definition;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde_json::json;

/// The statements that give the tables in `$1`, and their partitions, the trigger of subscription `$2`, or none for ''.
/// Where a table has an origin, a trigger that names another stays. An agent and a cutover may do this at once.
const PLAN: &str = "
    SELECT to_json(coalesce(string_agg(CASE WHEN $2 = '' THEN format('DROP TRIGGER IF EXISTS pgcdc_read_only ON %s', guarded)
        ELSE format('CREATE OR REPLACE TRIGGER pgcdc_read_only BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s '
                    'EXECUTE FUNCTION pgcdc.refuse_writer(%L)', guarded, $2) END, '; '), ''))
    FROM json_to_recordset($1::json) tables(name text, origin text), to_regclass(name) root,
         LATERAL (SELECT root UNION SELECT relid FROM pg_partition_tree(root)) tree(guarded)
    WHERE guarded IS NOT NULL
      AND ($2 = '') = EXISTS (
          SELECT FROM pg_trigger WHERE tgrelid = guarded AND tgname = 'pgcdc_read_only'
             AND ($2 <> '' OR origin IS NULL OR tgargs = convert_to(origin, getdatabaseencoding()) || decode('00', 'hex')))";

/// With a subscription's name it adds what is missing, and with none it takes the triggers away.
pub async fn set(subscriber: &Session, tables: &[&Definition], subscription: Option<&str>) -> Result<()> {
    let tables = tables.iter().map(|table| json!({ "name": table.destination().as_str(), "origin": table.origin }));
    let tables = json!(tables.collect::<Vec<_>>()).to_string();
    let statements: String = subscriber.read(PLAN, &[&tables, subscription.unwrap_or("")]).await?;
    subscriber.run(&statements).await.map_err(|error| error.context("could not change whether tables are read-only"))
}
