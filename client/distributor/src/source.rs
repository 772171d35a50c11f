//! The calls by which delivery reads a subscription's queue, and reports on it.

use std::sync::Arc;

use pg_cdc_protocol::documents::{Article, ArticleReport, DeliveryReport, Note, Subscription, SubscriptionState};
use pg_cdc_protocol::{ArticleId, Lsn, Xid};
use pgcdc_delivery::{Blocker, Part, Source};
use pgcdc_error::{Error, Result, SqlState};
use serde_json::json;

use crate::distributor::{Address, Distributor};
use crate::publisher::Publisher;
use crate::snapshot::Snapshot;

impl Source for Publisher {
    type Address = Address;
    type Snapshot = Snapshot;

    async fn connect(address: &Address, subscription: &Subscription) -> Result<Self> {
        let distributor = Distributor::connect(&address.target).await?;
        let (subscription, address) = (subscription.clone(), address.clone());
        Ok(Self {
            subscription,
            distributor,
            address,
            queue: Default::default(),
            remote: None,
            polling: Default::default(),
        })
    }

    async fn refresh(&mut self) -> Result<()> {
        let now = self.subscriptions().await?.into_iter().find(|now| now.id == self.subscription.id);
        let dropped = || Error::new(&SqlState::UNDEFINED_OBJECT, "it has been dropped").hint("Create it again.");
        self.subscription = now.ok_or_else(dropped)?;
        self.remote = self.distributor.remote().await?;
        Ok(())
    }

    fn subscription(&self) -> &Subscription {
        &self.subscription
    }

    async fn state(&self, applied: Lsn) -> Result<SubscriptionState> {
        self.ask("agent_start", ", $3::pg_lsn", &[&applied.to_string()]).await
    }

    async fn articles(&self) -> Result<Vec<Article>> {
        self.ask_until_known("agent_articles", "", &[]).await
    }

    async fn open_snapshot(&self, wanted: Option<&[ArticleId]>) -> Result<Result<Snapshot, Blocker>> {
        Snapshot::open(self, wanted).await
    }

    async fn record_snapshot(&self) -> Result<String> {
        let id = uuid::Uuid::new_v4().to_string();
        // True where capture must pass this point too: for a remote publisher, or for a standby to have it.
        if self.ask("agent_record_snapshot", ", $3::uuid", &[&id]).await? {
            self.wait_for_capture().await?;
        }
        Ok(id)
    }

    async fn wait_for_capture(&self) -> Result<Lsn> {
        self.distributor.wait_for_capture(&self.address).await
    }

    async fn read(&self, after: (Lsn, i64)) -> Result<Option<Vec<Arc<[u8]>>>> {
        self.read_queue(after).await
    }

    fn may_have_segments(&self) -> bool {
        self.may_have_more()
    }

    async fn wait_for_segments(&self) -> Result<()> {
        self.wait_for_more().await
    }

    async fn running(&self, known: &[Xid]) -> Result<Vec<Xid>> {
        self.wait_for_running(known).await
    }

    async fn read_ahead(&self, xid: Xid, commands: u64, applied: Lsn) -> Result<Part> {
        self.fetch_part(xid, commands, applied).await
    }

    async fn awaited(&self) {
        self.wait_for_waiter().await;
    }

    async fn report(&self, report: &DeliveryReport<'_>) -> Result<()> {
        let Subscription { id, revision, .. } = &self.subscription;
        let arguments = [id.as_str(), &revision.to_string(), &json!(report).to_string()];
        let sql =
            "SELECT NULL::json FROM cdc_internal.agent_report(cdc_internal.caller(), $1::uuid, $2::integer, $3::jsonb)";
        self.distributor.session.write_often("SET LOCAL synchronous_commit = off", sql, &arguments).await
    }

    async fn report_blocker(&self, blocker: Option<&str>) -> Result<()> {
        let arguments = [&self.subscription.id, blocker.unwrap_or("")];
        self.distributor.tell("agent_report_block", "$1::uuid, nullif($2, '')", &arguments).await
    }

    async fn report_articles(&self, reports: &[ArticleReport]) -> Result<()> {
        if reports.is_empty() {
            return Ok(());
        }
        let arguments = [self.subscription.id.as_str(), &self.subscription.epoch, &json!(reports).to_string()];
        self.distributor.tell("agent_report_articles", "$1::uuid, $2::uuid, $3::jsonb", &arguments).await
    }

    async fn note(&self, notes: &[Note]) -> Result<()> {
        if notes.is_empty() {
            return Ok(());
        }
        let arguments = [self.subscription.id.as_str(), &json!(notes).to_string()];
        self.distributor.tell("agent_note", "$1::uuid, $2::jsonb", &arguments).await
    }

    async fn close(self) {
        tokio::join!(self.distributor.close(), self.queue.close());
    }
}
