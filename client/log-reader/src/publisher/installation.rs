//! Installing `sql/publisher` and a slot on the publisher, upgrading the former, and removing both.

use pg_cdc_protocol::Lsn;
use pg_cdc_protocol::documents::FormerPublisher;
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Walsender;
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use tracing::info;

use super::calls::{Facts, Publisher, there, unfit};

macro_rules! script {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../../../../sql/", $file, ".sql")), "\n"),*) };
}

const TABLES: &str = script!("publisher/1-catalog/schemas", "plain/1-catalog/tables", "publisher/1-catalog/tables");

/// Routines, views and grants. They hold no state, so an upgrade makes them anew from these same files.
const CODE: &str = script!(
    "publisher/1-catalog/bindings",
    "plain/1-catalog/settings",
    "plain/2-descriptions/types",
    "plain/2-descriptions/description",
    "plain/2-descriptions/functions",
    "plain/2-descriptions/definition",
    "plain/3-sources/reach",
    "plain/3-sources/control",
    "plain/3-sources/slot",
    "plain/3-sources/closing",
    "plain/3-sources/leaves",
    "plain/3-sources/locking",
    "plain/3-sources/guard",
    "plain/3-sources/bounds",
    "plain/4-replication/inventory",
    "publisher/3-sources/parents",
    "publisher/3-sources/full_descriptions",
    "publisher/3-sources/following",
    "publisher/3-sources/unlogging",
    "publisher/6-entry-points/triggers",
    "publisher/6-entry-points/polling",
    "publisher/6-entry-points/service",
    "publisher/6-entry-points/grants"
);

/// Each takes the tables from one format to the next, starting at 1.
const MIGRATIONS: [&str; 1] = [script!("publisher/upgrades/1--2")];

/// What `cdc_internal.service` says of this release's objects.
const FORMAT: usize = MIGRATIONS.len() + 1;

/// A restore of the schema alone leaves no row, and then the column's default tells.
const READ_FORMAT: &str = "
    SELECT to_json(coalesce((SELECT format FROM cdc_internal.service), pg_get_expr(adbin, adrelid)::integer))
    FROM pg_attrdef JOIN pg_attribute ON (attrelid, attnum) = (adrelid, adnum)
    WHERE adrelid = 'cdc_internal.service'::regclass AND attname = 'format'";

/// The script that brings objects of an earlier format up to date.
fn upgrade_from(format: usize) -> String {
    let code = ["FUNCTION", "PROCEDURE", "VIEW"].iter().fold(CODE.to_owned(), |code, kind| {
        code.replace(&format!("\nCREATE {kind} "), &format!("\nCREATE OR REPLACE {kind} "))
    });
    let migrations: String = MIGRATIONS.into_iter().skip(format.saturating_sub(1)).collect();
    [&migrations, script!("publisher/upgrades/drop_routines"), &code, script!("publisher/upgrades/finish")].concat()
}

impl Publisher {
    /// The format of the objects there. It fails on one that is later than ours.
    async fn format(&self) -> Result<usize> {
        match self.session.read(READ_FORMAT, &[]).await.map_err(there)? {
            format @ ..=FORMAT => Ok(format),
            format => Err(unfit(format!("pg_cdc's objects on the publisher have format {format}"), "Upgrade pgcdc.")),
        }
    }

    /// Whose the objects there are, and whether that one's slot exists.
    pub async fn holder(&self) -> Result<Option<(String, bool)>> {
        if !self.facts.is_installed {
            return Ok(None);
        }
        self.session.alone(self.format()).await?;
        let sql = "SELECT json_build_array(slot_name, cdc_internal.is_at_home()) FROM cdc_internal.service";
        self.session.fetch(sql, &[]).await.map_err(|error| {
            there(error).hint(
                "pg_cdc's objects there belong to another role. Connect as that one, or have it CALL \
                 cdc.remove_pg_cdc().",
            )
        })
    }

    /// Brings the objects that an earlier release made up to date, in one transaction. The slot, the publication and
    /// the users' tables stay as they are, so the stream goes on where it was.
    pub async fn upgrade(&self) -> Result<()> {
        let session = &self.session;
        if !self.facts.is_installed || session.alone(self.format()).await? == FORMAT {
            return Ok(());
        }
        let upgraded = async {
            session.begin().await?;
            session.run(script!("publisher/upgrades/lock")).await?;
            // Another log reader may have done it while we waited for the locks.
            let format = self.format().await?;
            if format == FORMAT {
                return session.roll_back().await;
            }
            session.run(&upgrade_from(format)).await?;
            session.commit().await?;
            info!("upgraded pg_cdc's objects on the publisher from format {format} to {FORMAT}");
            Ok(())
        };
        upgraded.await.map_err(|error| {
            let hint = if error.is(&SqlState::LOCK_NOT_AVAILABLE) {
                "A pg_dump, a snapshot or a transaction that has run DDL is open there. Let it finish."
            } else {
                "They are unchanged, and the publisher keeps its WAL meanwhile."
            };
            let error = error.context("could not upgrade pg_cdc's objects on the publisher");
            if error.is(&SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE) { error } else { error.hint(hint) }
        })
    }

    /// Keeps our publications from failing the application's updates, on a server that pg_upgrade has taken to 18.
    /// Capture has stopped there, and this must not wait until someone restarts it.
    pub async fn publish_generated_columns(&self, slot: &str) -> Result<()> {
        if self.facts.version < 180_000 || self.holder().await?.is_none_or(|(holder, _)| holder != slot) {
            return Ok(());
        }
        self.session.alone(self.session.run(include_str!("publish_generated.sql"))).await.map_err(there)
    }

    /// Fails unless the publisher is free for this distributor.
    pub async fn check_vacancy(&self, slot: &str) -> Result<()> {
        let Facts { database, role, may_create, is_installed, has_extension, in_the_way, .. } = &self.facts;
        if let Some((theirs, true)) = self.holder().await?.filter(|(theirs, _)| theirs != slot) {
            let hint = format!(
                "Call cdc.disable_db() on that one. If it is gone, run SELECT pg_drop_replication_slot('{theirs}') on \
                 the publisher."
            );
            Err(unfit(format!("the publisher serves another distributor, through slot {theirs}"), hint))
        } else if *has_extension {
            let hint = "Check the address. If it is right, run DROP EXTENSION pg_cdc there, or capture there without a \
                        distributor.";
            Err(unfit("the publisher's database has the pg_cdc extension".into(), hint))
        } else if let Some(name) = in_the_way.as_ref().filter(|_| !is_installed) {
            Err(unfit(format!("on the publisher, {name} is in the way"), "Rename or drop it."))
        } else if !may_create {
            let grant =
                format!("Run GRANT CREATE ON DATABASE {} TO {} there.", Quoted::new(database), Quoted::new(role));
            Err(Error::new(
                &SqlState::INSUFFICIENT_PRIVILEGE,
                "permission denied to create a schema and a publication on the publisher",
            )
            .hint(grant))
        } else {
            Ok(())
        }
    }

    /// Makes our objects, or empties those that are there, and then a slot. It returns where that starts, and the
    /// default collation.
    pub async fn prepare(&self, walsender: &mut Walsender, slot: &str) -> Result<(Lsn, String)> {
        self.upgrade().await?;
        let session = &self.session;
        let installed = async {
            if self.facts.is_installed {
                session.run("CALL cdc_internal.clear()").await?;
            }
            session.begin().await?;
            if !self.facts.is_installed {
                session.run(&[TABLES, CODE].concat()).await?;
            }
            session.run(&format!("SELECT cdc_internal.prepare({})", escape_literal(slot))).await?;
            session.commit().await
        };
        installed.await.map_err(|error| error.context("could not prepare the publisher"))?;
        self.drop_slot(slot).await?;

        info!("making slot {slot}, which waits for the publisher's open transactions");
        let made = walsender
            .query(&format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput (SNAPSHOT 'nothing')"))
            .await
            .map_err(there)?;
        Ok((made.get(1).map_or("", String::as_str).parse()?, self.fetch("default_collation()", &[]).await?))
    }

    /// For one that has outlived our other objects.
    async fn drop_slot(&self, slot: &str) -> Result<()> {
        let sql = "SELECT NULL::json FROM pg_replication_slots, pg_drop_replication_slot(slot_name)
                   WHERE slot_name = $1 AND database = current_database()";
        self.session.fetch(sql, &[slot]).await.map_err(there)
    }

    /// Removes all that a distributor has there.
    pub async fn leave(self, former: &FormerPublisher) -> Result<()> {
        if self.holder().await?.is_some_and(|(slot, _)| slot == former.slot_name) {
            self.session.run("CALL cdc.remove_pg_cdc()").await.map_err(there)?;
        } else if former
            .identity
            .as_ref()
            .is_some_and(|identity| identity.split('/').next() != Some(&self.facts.place.0))
        {
            return Err(unfit("another cluster is at the publisher's address".into(), ""));
        }
        self.drop_slot(&former.slot_name).await?;
        self.close().await;
        Ok(())
    }
}
