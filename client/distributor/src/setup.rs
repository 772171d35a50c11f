//! Getting a database published whole, from whatever state it is in.

use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;

use crate::distributor::Distributor;
use crate::remote;

/// What keeps a database that is not enabled yet from being so.
const OBSTACLES: &str = "
    SELECT to_json(ARRAY(SELECT problem FROM (VALUES
        (NOT current_setting('is_superuser')::boolean, format('role %I is no superuser on the publisher',
            session_user)),
        (pg_is_in_recovery(), 'the publisher is a standby: connect to its primary'),
        (NOT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_cdc'),
         'pg_cdc is not installed on the publisher: install it, or enable a distributor and name that with -d'),
        (current_setting('pg_cdc.is_own_ddl', true) IS NULL,
         'pg_cdc is not in the publisher''s shared_preload_libraries: add it, and restart the server'),
        (current_setting('wal_level') <> 'logical',
         'the publisher''s wal_level is not logical: set it, and restart the server'),
        ((SELECT count(*) FROM pg_replication_slots) >= current_setting('max_replication_slots')::integer,
         'the publisher has no replication slot left: raise max_replication_slots')
    ) checks(holds, problem) WHERE holds))";

/// A connection to a database that may not have the extension yet.
pub struct Setup {
    target: Target,
    session: Session,
    is_enabled: bool,
}

impl Setup {
    /// It changes nothing.
    pub async fn open(target: &Target) -> Result<Self> {
        let session = Session::connect(target, &[]).await?;
        let is_enabled = session.fetch("SELECT to_json(to_regproc('cdc.is_enabled') IS NOT NULL)", &[]).await?
            && session.fetch("SELECT to_json(cdc.is_enabled())", &[]).await?;
        Ok(Self { target: target.clone(), session, is_enabled })
    }

    /// All that the server lacks, each with what to do about it.
    pub async fn missing(&self) -> Result<Vec<String>> {
        if self.is_enabled { Ok(Vec::new()) } else { self.session.fetch(OBSTACLES, &[]).await }
    }

    /// The database itself, unless it is a distributor.
    pub async fn publisher(&self) -> Result<Target> {
        if self.is_enabled {
            let distributor = Distributor::connect(&self.target).await?;
            let publisher = distributor.remote().await?;
            distributor.close().await;
            if let Some(publisher) = publisher {
                return remote::parse_address(&publisher.address);
            }
        }
        Ok(self.target.clone())
    }

    /// Makes whatever is missing of the extension, and of a publication and a subscription of that `name`.
    pub async fn publish_all(&self, name: &str) -> Result<()> {
        let (session, literal) = (&self.session, escape_literal(name));
        if !self.is_enabled {
            session.run("CREATE EXTENSION IF NOT EXISTS pg_cdc").await?;
            session.run("CALL cdc.enable_db()").await?;
        }
        let distributor = Distributor::connect(&self.target).await?;
        let existing = distributor.subscriptions().await?.into_iter().find(|subscription| subscription.name == name);
        distributor.close().await;
        match existing {
            Some(subscription) if subscription.is_whole => Ok(()),
            Some(_) => Err(Error::new(
                &SqlState::DUPLICATE_OBJECT,
                format!("subscription {name:?} is not of the whole database"),
            )
            .hint("Give another --name.")),
            None => {
                let calls = format!(
                    "CALL cdc.create_publication({literal}, whole_database => true);
                     CALL cdc.create_subscription({literal}, {literal})"
                );
                session.alone(session.run(&calls)).await
            }
        }
    }

    /// Whether a validation has found the subscriber equal.
    pub async fn is_validated(&self, name: &str) -> Result<bool> {
        let sql =
            "SELECT to_json(coalesce(max(differences) = 0, false)) FROM cdc.article_status WHERE subscription = $1";
        self.session.fetch(sql, &[name]).await
    }

    /// Says goodbye.
    pub async fn close(self) {
        self.session.close().await;
    }
}
