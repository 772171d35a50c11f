//! `read_only`: a trigger on each table that refuses every writer but the agent.

use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use serde_json::json;

/// The statements that give the tables in `$1`, and their partitions, the trigger of subscription `$2`, or none for ''.
const PLAN: &str = "
    SELECT to_json(coalesce(string_agg(CASE WHEN $2 = '' THEN format('DROP TRIGGER pgcdc_read_only ON %s', guarded)
        ELSE format('CREATE TRIGGER pgcdc_read_only BEFORE INSERT OR UPDATE OR DELETE OR TRUNCATE ON %s '
                    'EXECUTE FUNCTION pgcdc.refuse_writer(%L)', guarded, $2) END, '; '), ''))
    FROM json_array_elements_text($1::json) name, to_regclass(name) root,
         LATERAL (SELECT root UNION SELECT relid FROM pg_partition_tree(root)) tree(guarded)
    WHERE guarded IS NOT NULL
      AND EXISTS (SELECT FROM pg_trigger WHERE tgrelid = guarded AND tgname = 'pgcdc_read_only') = ($2 = '')";

/// With a subscription's name it adds what is missing, and with none it takes the triggers away.
pub async fn set(subscriber: &Session, tables: &[Quoted], subscription: Option<&str>) -> Result<()> {
    let tables = json!(tables.iter().map(Quoted::as_str).collect::<Vec<_>>()).to_string();
    let statements: String = subscriber.read(PLAN, &[&tables, subscription.unwrap_or("")]).await?;
    subscriber.run(&statements).await.map_err(|error| error.context("could not change whether tables are read-only"))
}
