//! Getting a database published, from whatever state it is in.

use pg_cdc_protocol::documents::Subscription;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use postgres_protocol::escape::escape_literal;
use serde_json::Value;

use crate::distributor::Distributor;
use crate::remote;

/// What keeps a database that is not enabled yet from being so. `$1` is what to call its server.
const OBSTACLES: &str = "
    SELECT to_json(ARRAY(SELECT format(problem, $1, session_user) FROM (VALUES
        (NOT current_setting('is_superuser')::boolean, 'role %2$I is no superuser on %1$s'),
        (pg_is_in_recovery(), '%s is a standby: connect to its primary'),
        (NOT EXISTS (SELECT FROM pg_available_extensions WHERE name = 'pg_cdc'), 'pg_cdc is not installed on %s: '
         || CASE $1 WHEN 'the publisher' THEN 'install it, or enable a distributor and name that with -d'
                    ELSE 'install it' END),
        (current_setting('pg_cdc.is_own_ddl', true) IS NULL,
         'pg_cdc is not in %s''s shared_preload_libraries: add it, and restart the server'),
        (current_setting('wal_level') <> 'logical', '%s''s wal_level is not logical: set it, and restart the server'),
        ((SELECT count(*) FROM pg_replication_slots) >= current_setting('max_replication_slots')::integer,
         '%s has no replication slot left: raise max_replication_slots')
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
        if self.is_enabled { Ok(Vec::new()) } else { self.session.fetch(OBSTACLES, &["the publisher"]).await }
    }

    /// The same for a subscriber that is to publish its own tables.
    pub async fn missing_to_publish_back(&self) -> Result<Vec<String>> {
        if !self.is_enabled {
            return self.session.fetch(OBSTACLES, &["the new server"]).await;
        }
        let sql = "SELECT to_json(CASE
                       WHEN NOT current_setting('is_superuser')::boolean
                           THEN format('role %I is no superuser on the new server', session_user)
                       WHEN (SELECT publisher IS NOT NULL FROM cdc.capture_status)
                           THEN 'the new database is a distributor, and so cannot publish its own tables' END)";
        self.session.fetch::<Option<String>>(sql, &[]).await.map(Vec::from_iter)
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

    /// Enables the database, unless it is. It returns the subscription of that `name`, if there is one.
    async fn enable(&self, name: &str) -> Result<Option<Subscription>> {
        if !self.is_enabled {
            self.session.run("CREATE EXTENSION IF NOT EXISTS pg_cdc").await?;
            self.session.run("CALL cdc.enable_db()").await?;
        }
        let distributor = Distributor::connect(&self.target).await?;
        let existing = distributor.subscriptions().await?.into_iter().find(|subscription| subscription.name == name);
        distributor.close().await;
        Ok(existing)
    }

    /// Has a subscriber that was cut over feed its former publisher at `address`, through a subscription of that `name`.
    /// That needs no copy, unless the two `may_differ`.
    pub async fn publish_back(&self, name: &str, address: &str, forward: &Value, may_differ: bool) -> Result<()> {
        match self.enable(name).await? {
            Some(existing) if existing.subscriber.as_deref() == Some(address) => return Ok(()),
            Some(_) => {
                let message = format!("the new server already has a subscription {name:?}");
                return Err(Error::new(&SqlState::DUPLICATE_OBJECT, message).hint("Drop it, and run this again."));
            }
            None => {}
        }
        let session = &self.session;
        let declared = async {
            let sql = "SELECT cdc_internal.publish_back($1, $2::jsonb)";
            let publication: String = session.read(sql, &[name, &forward.to_string()]).await?;
            let sql = "CALL cdc.create_subscription($1, $2, $3, snapshot => $4::boolean, if_not_empty => 'truncate',
                                                    read_only => true)";
            session.read::<()>(sql, &[name, &publication, address, &may_differ.to_string()]).await?;
            session.read("CALL cdc.take_over_subscriber($1)", &[name]).await
        };
        session.alone(declared).await
    }

    /// Makes whatever is missing of the extension, and of a publication and a subscription of that `name`.
    pub async fn publish_all(&self, name: &str) -> Result<()> {
        let (session, literal) = (&self.session, escape_literal(name));
        match self.enable(name).await? {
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
