//! What a subscriber of the whole database must have before anything is copied.

use std::collections::BTreeSet;

use pg_cdc_protocol::name::list;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use serde::Deserialize;

use super::dump::PgDump;
use crate::connections::Connections;

/// What belongs to a server, and not to one of its databases.
#[derive(Deserialize)]
struct Globals {
    roles: BTreeSet<String>,
    extensions: BTreeSet<String>,
    tablespaces: BTreeSet<String>,
}

/// Those that this database uses for other objects than ours. The first superuser is in no dependency.
const USED: &str = "
    SELECT json_build_object(
        'roles', ARRAY(
            SELECT refobjid::regrole FROM pg_shdepend, pg_identify_object(classid, objid, 0) o
            WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())
              AND refclassid = 'pg_authid'::regclass::oid AND deptype <> 'i' AND o.type <> 'extension'
              AND coalesce(o.schema, o.name, '') !~ '^(cdc$|cdc_internal$|pgcdc$|pg_cdc|pg_temp)'
            UNION SELECT relowner::regrole FROM pg_class c
                  WHERE oid >= 16384::oid AND relkind IN ('r', 'p', 'v')
                    AND relnamespace::regnamespace::text !~ '^(cdc$|cdc_internal$|pgcdc$|pg_temp)'
                    AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))),
        'extensions', ARRAY(SELECT extname FROM pg_extension WHERE extname !~ '^pg_cdc'),
        'tablespaces', ARRAY(SELECT DISTINCT spcname FROM pg_class JOIN pg_tablespace s ON s.oid = reltablespace
                             WHERE NOT relisshared AND relnamespace::regnamespace::text <> 'cdc_internal'))";

const OFFERED: &str = "
    SELECT json_build_object('roles', ARRAY(SELECT oid::regrole FROM pg_roles),
                             'extensions', ARRAY(SELECT name FROM pg_available_extensions),
                             'tablespaces', ARRAY(SELECT spcname FROM pg_tablespace))";

async fn globals(database: &Target, sql: &str) -> Result<Globals> {
    let session = Session::connect(database, &[]).await?;
    let globals = session.fetch(sql, &[]).await?;
    session.close().await;
    Ok(globals)
}

/// All that is lacking, each with what to do about it.
pub async fn missing(publisher: &Target, subscriber: &Target) -> Result<Vec<String>> {
    let (used, offered) = tokio::try_join!(globals(publisher, USED), globals(subscriber, OFFERED))?;
    let mut missing = Vec::new();
    for (used, offered, kind, advice) in [
        (used.roles, offered.roles, "roles", "pg_dumpall --roles-only on the publisher gives the statements"),
        (used.extensions, offered.extensions, "extensions", "install their packages there"),
        (used.tablespaces, offered.tablespaces, "tablespaces", "create them there"),
    ] {
        if !used.is_subset(&offered) {
            missing.push(format!(
                "the subscriber's server lacks the {kind} {}: {advice}",
                list(used.difference(&offered))
            ));
        }
    }
    match PgDump::find(&[publisher, subscriber]).await {
        Err(error) if error.is(&SqlState::UNDEFINED_FILE) => {
            missing.push(format!("{}: {}", error.report().message, error.own_hint().unwrap_or_default()));
        }
        outcome => _ = outcome?,
    }
    Ok(missing)
}

pub async fn require_ready(connections: &Connections) -> Result<()> {
    let missing = missing(&connections.publisher.target()?, &connections.subscriber_address).await?;
    if missing.is_empty() {
        return Ok(());
    }
    let message = format!("the whole database cannot be brought over: {}", missing.join("; "));
    Err(Error::new(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message)
        .hint("Nothing was changed. Provide what is missing."))
}
