//! What a sink may ask of a subscription's publisher, wherever that is, beside what delivery hands it.

use std::cell::RefCell;
use std::time::Duration;

use pg_cdc_protocol::documents::{Article, RemotePublisher, Subscription, Surroundings};
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::{Session, Target};
use pgcdc_error::{Error, Result, SqlState};
use pgcdc_pgcopy::Progress;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tracing::debug;

use crate::distributor::{Address, Distributor};
use crate::queue::Queue;
use crate::remote;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);

/// The database's encoding, and its locale as `cdc_internal.default_collation()` spells it.
const LOCALE: &str = "
    SELECT json_build_array(getdatabaseencoding(), replace(lower(concat_ws(
               ' ', datcollate, datctype, nullif(datlocprovider, 'c'),
               fields->>'daticulocale', fields->>'datlocale', fields->>'daticurules')), '-', ''))
    FROM pg_database d, to_jsonb(d) fields WHERE datname = current_database()";

/// The publisher and its distributor, on behalf of one subscription.
pub struct Publisher {
    pub(crate) subscription: Subscription,
    pub(crate) distributor: Distributor,
    pub(crate) address: Address,
    pub(crate) queue: Queue,
    /// `None` where the publisher is the distributor's own database.
    pub(crate) remote: Option<RemotePublisher>,
    /// To a remote publisher, once it has been polled.
    pub(crate) polling: RefCell<Option<Session>>,
}

impl Publisher {
    /// Calls a function that takes the caller, the subscription and its revision, and then `more`, made of `$3` on.
    pub(crate) async fn ask<T: DeserializeOwned>(&self, function: &str, more: &str, arguments: &[&str]) -> Result<T> {
        let Subscription { id, revision, .. } = &self.subscription;
        let sql = format!("SELECT cdc_internal.{function}(cdc_internal.caller(), $1::uuid, $2::integer{more})");
        self.distributor.fetch(&sql, &[&[id, revision.to_string().as_str()], arguments].concat()).await
    }

    /// The same for one that gives NULL until a remote publisher has carried out the calls that were made so far.
    pub(crate) async fn ask_until_known<T: DeserializeOwned>(
        &self,
        function: &str,
        more: &str,
        arguments: &[&str],
    ) -> Result<T> {
        loop {
            match self.ask(function, more, arguments).await? {
                Some(answer) => return Ok(answer),
                None => _ = self.distributor.wait_for_capture(&self.address).await?,
            }
        }
    }

    /// The articles, once the distributor has heard of all DDL that has committed.
    pub(crate) async fn latest_articles<T: DeserializeOwned>(&self) -> Result<T> {
        if self.is_remote() {
            self.distributor.wait_for_capture(&self.address).await?;
        }
        self.ask_until_known("agent_articles", "", &[]).await
    }

    /// Whether it is another database than the distributor, and so can be away while its queue is delivered.
    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Where it is.
    pub fn target(&self) -> Result<Target> {
        self.remote.as_ref().map_or_else(|| Ok(self.address.target.clone()), |it| remote::parse_address(&it.address))
    }

    /// The JSON of a query on the publisher.
    pub async fn fetch<T: DeserializeOwned>(&self, sql: &str, arguments: &[&str]) -> Result<T> {
        match &self.remote {
            Some(publisher) => remote::fetch(publisher, sql, arguments).await,
            None => self.distributor.fetch(sql, arguments).await,
        }
    }

    /// The same for a query that is run for every transaction, so that a connection is worth keeping.
    pub async fn poll<T: DeserializeOwned>(&self, sql: &str) -> Result<T> {
        let Some(publisher) = &self.remote else { return self.distributor.fetch(sql, &[]).await };
        let session = match self.polling.take() {
            Some(session) => session,
            None => remote::connect(publisher).await?,
        };
        let answer = session.fetch(sql, &[]).await.map_err(|error| error.context("publisher"))?;
        self.polling.replace(Some(session));
        Ok(answer)
    }

    /// The encoding and locale of the publisher, and those of a `subscriber` that has a transaction open.
    pub async fn locales(&self, subscriber: &Session) -> Result<[(String, String); 2]> {
        // A remote publisher is not asked, since its queue must be delivered even when it is down.
        let (encoding, locale) = self.distributor.fetch(LOCALE, &[]).await?;
        let locale = self.remote.as_ref().and_then(|remote| remote.default_collation.clone()).unwrap_or(locale);
        Ok([(encoding, locale), subscriber.read(LOCALE, &[]).await?])
    }

    /// Fails if a `subscriber` is the publisher or the distributor.
    pub async fn refuse_itself(&self, subscriber: &Session) -> Result<()> {
        // A physical copy of a server has its identifier, but not its start time.
        let sql = "SELECT to_json(concat_ws(' ', (pg_control_system()).system_identifier, pg_postmaster_start_time(),
                                            current_database()))";
        let there: String = subscriber.fetch(sql, &[]).await.map_err(|error| error.context("subscriber"))?;
        let is_here = there == self.distributor.fetch::<String>(sql, &[]).await?;
        let itself = match &self.remote {
            None if is_here => "publisher",
            Some(_) if is_here => "distributor",
            Some(publisher) if remote::is_publisher(subscriber, publisher).await? => "publisher",
            _ => return Ok(()),
        };
        Err(Error::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the subscriber is the {itself} itself"))
            .remedy("Nothing was changed. Give the subscription another database with cdc.alter_subscription()."))
    }

    /// All of its subscriptions.
    pub async fn subscriptions(&self) -> Result<Vec<Subscription>> {
        self.distributor.subscriptions().await
    }

    /// Runs a snapshot's `copy`, and meanwhile tells the log and `cdc.subscription_status` how far it is.
    pub async fn reporting<T>(&self, progress: &Progress, copy: impl Future<Output = T>) -> T {
        let tell = async {
            loop {
                tokio::time::sleep(REPORT_INTERVAL).await;
                self.report_progress(progress)
                    .await
                    .unwrap_or_else(|error| debug!("could not report progress: {error}"));
            }
        };
        tokio::select! {
            biased;
            copied = copy => copied,
            never = progress.show() => match never {},
            never = tell => never,
        }
    }

    /// Has whichever agent serves the subscription copy an article again.
    pub async fn request_copy(&self, article: &Article) -> Result<()> {
        let table = Quoted::qualified(&article.schema, &article.name);
        let sql = "CALL cdc.reinitialize_subscription($1, article => $2::regclass)";
        self.distributor.fetch(sql, &[&self.subscription.name, table.as_str()]).await
    }

    async fn report_progress(&self, progress: &Progress) -> Result<()> {
        let (rows, percent) = (progress.rows().to_string(), progress.percent().unwrap_or(0).to_string());
        let arguments = [self.subscription.id.as_str(), &rows, &percent];
        self.distributor.tell("agent_report_progress", "$1::uuid, $2::bigint, $3::integer", &arguments).await
    }

    /// The subscriber's copies of tables that the publisher has dropped, for `cdc.diagnose()`.
    pub async fn report_dropped(&self, tables: &[String]) -> Result<()> {
        let arguments = [self.subscription.id.as_str(), &json!(tables).to_string()];
        self.distributor.tell("agent_report_dropped", "$1::uuid, $2::jsonb", &arguments).await
    }

    /// For status and `cdc.diagnose()`. `None` where there is nothing to draw but the subscriber.
    pub async fn report_surroundings(&self, surroundings: Option<&Surroundings>) -> Result<()> {
        let arguments = [self.subscription.id.as_str(), &json!(surroundings).to_string()];
        self.distributor.tell("agent_report_surroundings", "$1::uuid, nullif($2, 'null')::jsonb", &arguments).await
    }

    /// Why the subscriber may differ from the publisher, if there is a reason.
    pub async fn doubt(&self) -> Result<Option<String>> {
        self.ask("cutover_doubt", "", &[]).await
    }

    /// How many commands the queue has had.
    pub async fn commands(&self) -> Result<u64> {
        self.ask("cutover_commands", "", &[]).await
    }

    /// In words, the open transactions that have written to published tables.
    pub async fn writers(&self) -> Result<Vec<String>> {
        self.survey("writers").await
    }

    /// The publisher's sequences, and what else a cutover must know of it.
    pub async fn inventory<T: DeserializeOwned>(&self) -> Result<T> {
        self.survey("inventory").await
    }

    async fn survey<T: DeserializeOwned>(&self, function: &str) -> Result<T> {
        if !self.is_remote() {
            return self.ask(&format!("cutover_{function}"), "", &[]).await;
        }
        let articles = self.latest_articles::<Value>().await?.to_string();
        self.fetch(&format!("SELECT cdc_internal.{function}($1::jsonb)"), &[&articles]).await
    }

    /// Has the published tables refuse all writes, or take them again. False where our role may not do that.
    pub async fn close_tables(&self, is_closed: bool) -> Result<bool> {
        if !self.is_remote() {
            return self.ask("cutover_close", ", $3::boolean", &[&is_closed.to_string()]).await;
        }
        let articles = self.latest_articles::<Value>().await?.to_string();
        let sql = "SELECT to_json(cdc_internal.close_articles($1::jsonb, $2::boolean))";
        self.fetch(sql, &[&articles, &is_closed.to_string()]).await
    }

    /// What [`Setup::publish_back`](crate::Setup::publish_back) takes. It fails where there can be no way back.
    pub async fn forward(&self) -> Result<Value> {
        self.ask("cutover_forward", "", &[]).await
    }

    /// Drops the subscription, and its publication unless that has others.
    pub async fn unsubscribe(&self) -> Result<()> {
        let Self { distributor, subscription: Subscription { name, .. }, .. } = self;
        let sql = "SELECT to_json(publication) FROM cdc.subscription_status JOIN cdc.publications USING (publication)
                   WHERE subscription = $1 AND subscriptions = 1";
        let unused: Option<String> = distributor.fetch(sql, &[name]).await?;
        distributor.fetch::<()>("CALL cdc.drop_subscription($1)", &[name]).await?;
        match unused {
            Some(publication) => distributor.fetch("CALL cdc.drop_publication($1)", &[&publication]).await,
            None => Ok(()),
        }
    }

    /// Records a cutover, and turns `read_only` off.
    pub async fn finish_cutover(&self, summary: &str) -> Result<()> {
        let Subscription { id, revision, .. } = &self.subscription;
        self.distributor.tell("cutover_done", "$1::uuid, $2::integer, $3", &[id, &revision.to_string(), summary]).await
    }
}
