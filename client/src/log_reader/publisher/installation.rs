//! Installing `sql/publisher` and a slot on the publisher, and removing them.

use pg_cdc_protocol::Lsn;
use postgres_protocol::escape::escape_literal;
use tokio_postgres::error::SqlState;
use tracing::info;

use super::{Facts, Publisher, there, unfit};
use crate::Failure;
use crate::connection::Walsender;
use crate::log_reader::distributor::Former;
use crate::name::Quoted;

/// What `cdc_internal.service` must say.
const FORMAT: u32 = 1;

macro_rules! script {
    ($($file:literal),*) => { concat!($(include_str!(concat!("../../../../sql/", $file, ".sql")), "\n"),*) };
}

const SCRIPT: &str = script!(
    "publisher/schemas",
    "plain/catalog",
    "publisher/catalog",
    "plain/settings",
    "plain/control",
    "plain/slot",
    "plain/types",
    "plain/description",
    "plain/leaves",
    "plain/locking",
    "plain/guard",
    "plain/bounds",
    "plain/definition",
    "plain/inventory",
    "publisher/portraits",
    "publisher/following",
    "publisher/triggers",
    "publisher/polling",
    "publisher/service",
    "publisher/grants"
);

impl Publisher {
    /// Whose the objects there are, and whether that one's slot exists.
    pub(super) async fn holder(&self) -> Result<Option<(String, bool)>, Failure> {
        if !self.facts.is_installed {
            return Ok(None);
        }
        let sql = "SELECT json_build_array(format, slot_name, cdc_internal.is_at_home()) FROM cdc_internal.service";
        let found = self.session.alone(self.session.read(sql, &[])).await.map_err(|failure| {
            there(failure).hint("pg_cdc's objects there belong to another role. Connect as that one, or have it CALL cdc.remove_pg_cdc().")
        })?;
        match found {
            Some((FORMAT, slot, is_live)) => Ok(Some((slot, is_live))),
            Some((format, ..)) => {
                Err(unfit(format!("pg_cdc's objects on the publisher have format {format}"), "Upgrade pgcdc."))
            }
            None => Ok(None),
        }
    }

    /// Fails unless the publisher is free for this distributor.
    pub async fn check_vacancy(&self, slot: &str) -> Result<(), Failure> {
        let Facts { database, role, may_create, is_installed, has_extension, in_the_way, .. } = &self.facts;
        if let Some((theirs, true)) = self.holder().await?.filter(|(theirs, _)| theirs != slot) {
            let hint = format!(
                "Call cdc.disable_db() on that one. If it is gone, run SELECT pg_drop_replication_slot('{theirs}') on the publisher."
            );
            Err(unfit(format!("the publisher serves another distributor, through slot {theirs}"), hint))
        } else if *has_extension {
            let hint = "Check the address. If it is right, run DROP EXTENSION pg_cdc there, or capture there without a distributor.";
            Err(unfit("the publisher's database has the pg_cdc extension".into(), hint))
        } else if let Some(name) = in_the_way.as_ref().filter(|_| !is_installed) {
            Err(unfit(format!("on the publisher, {name} is in the way"), "Rename or drop it."))
        } else if !may_create {
            let grant =
                format!("Run GRANT CREATE ON DATABASE {} TO {} there.", Quoted::new(database), Quoted::new(role));
            Err(Failure::new(
                &SqlState::INSUFFICIENT_PRIVILEGE,
                "permission denied to create a schema and a publication on the publisher",
            )
            .hint(grant))
        } else {
            Ok(())
        }
    }

    /// Makes our objects, or empties those that are there, and then a slot. It returns where that starts, and the default collation.
    pub async fn prepare(&self, walsender: &mut Walsender, slot: &str) -> Result<(Lsn, String), Failure> {
        let session = &self.session;
        let installed = async {
            if self.facts.is_installed {
                session.run("CALL cdc_internal.clear()").await?;
            }
            session.begin().await?;
            if !self.facts.is_installed {
                session.run(SCRIPT).await?;
            }
            session.run(&format!("SELECT cdc_internal.prepare({})", escape_literal(slot))).await?;
            session.commit().await
        };
        installed.await.map_err(|failure| failure.context("could not prepare the publisher"))?;
        self.drop_slot(slot).await?;

        info!("making slot {slot}, which waits for the publisher's open transactions");
        let made = walsender
            .query(&format!("CREATE_REPLICATION_SLOT {slot} LOGICAL pgoutput (SNAPSHOT 'nothing')"))
            .await
            .map_err(there)?;
        Ok((made.get(1).map_or("", String::as_str).parse()?, self.fetch("default_collation()", &[]).await?))
    }

    /// For one that has outlived our other objects.
    async fn drop_slot(&self, slot: &str) -> Result<(), Failure> {
        let sql = "SELECT NULL::json FROM pg_replication_slots, pg_drop_replication_slot(slot_name) WHERE slot_name = $1 AND database = current_database()";
        self.session.alone(self.session.read(sql, &[slot])).await.map_err(there)
    }

    /// Removes all that a distributor has there.
    pub async fn leave(self, former: &Former) -> Result<(), Failure> {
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
