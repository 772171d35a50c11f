//! Taking the subscriber's views off a table whose columns change their types, and putting them back.

use pg_cdc_protocol::name::{Quoted, list};
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_sandbox::{OWNER, Owner};
use serde::Deserialize;
use serde_json::json;

#[derive(Deserialize)]
struct View {
    name: String,
    owner: Owner,
    creation: String,
    /// Its grants and comments.
    properties: String,
}

/// Each after those that it reads.
#[derive(Deserialize)]
pub struct Views(Vec<View>);

impl Views {
    /// Drops all that read these columns. If one has more than we could put back, none is, and the change fails.
    pub async fn take_off(subscriber: &Session, table: &Quoted, columns: &[&str]) -> Result<Self> {
        if columns.is_empty() {
            return Ok(Self(Vec::new()));
        }
        let sql = include_str!("views.sql").replace("{owner}", OWNER);
        let views: Self = subscriber.read(&sql, &[table.as_str(), &json!(columns).to_string()]).await?;
        let names = list(views.0.iter().map(|view| &view.name));
        let is_dropped = !names.is_empty() && subscriber.try_to(&format!("DROP VIEW {names}")).await?.is_ok();
        Ok(if is_dropped { views } else { Self(Vec::new()) })
    }

    pub async fn put_back(self, subscriber: &Session) -> Result<()> {
        for View { name, owner, creation, properties } in self.0 {
            let made = async {
                subscriber.run(&owner.script(&creation)).await?;
                let sql = "SELECT to_json(format('REVOKE ALL ON %s FROM %s', $1,
                               string_agg(coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), ', ')))
                           FROM pg_class, aclexplode(relacl) WHERE oid = $1::regclass::oid AND grantee <> relowner
                           HAVING count(*) > 0";
                let by_default: Option<String> = subscriber.read(sql, &[&name]).await?;
                subscriber.run(&format!("{}; {properties}", by_default.unwrap_or_default())).await
            };
            made.await.map_err(|error| {
                error
                    .context(format_args!("view {name} does not fit the column's new type"))
                    .hint("Drop it on the subscriber, and create it again afterwards.")
            })?;
        }
        Ok(())
    }
}
