//! The consumers of history, and how far behind each is.

use maud::{Markup, html};
use pg_cdc_protocol::Lsn;
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{Time, address, badge, duration, next_steps, not_enabled, or_unknown};
use crate::web::table::Column::{Number, Prose, Word};
use crate::web::table::{cell, table};

const CONSUMERS: &str = "
    SELECT json_build_object('consumers', ARRAY(
        SELECT to_jsonb(c) || jsonb_build_object('lag_seconds', extract(epoch FROM lag)) FROM cdc.consumers c))";

#[derive(Serialize, Deserialize)]
pub struct Consumers {
    consumers: Vec<Consumer>,
}

/// A row of `cdc.consumers`.
#[derive(Serialize, Deserialize)]
struct Consumer {
    consumer: String,
    owner: String,
    capture_instances: Vec<String>,
    acknowledged_at: Option<Time>,
    oldest_pending_lsn: Option<Lsn>,
    lag_seconds: Option<f64>,
    reload: Vec<String>,
}

impl Page for Consumers {
    type Query = IgnoredAny;
    const SECTION: Section = Section::Consumers;
    const IS_LIVE: bool = true;

    fn title(_: &IgnoredAny) -> String {
        "Consumers".into()
    }

    async fn read(distributor: &Distributor, _: &Context, _: &IgnoredAny) -> Result<Self> {
        distributor.look(CONSUMERS, ()).await
    }

    fn render(&self, context: &Context, _: &IgnoredAny) -> Markup {
        if !context.viewer.is_enabled {
            return not_enabled();
        } else if self.consumers.is_empty() {
            let words = "A consumer keeps a job's place in history, so that the job reads each change once:";
            return next_steps(
                "You have no consumer",
                words,
                "CALL cdc.create_consumer('warehouse', '{public_orders}');",
            );
        }
        let rows = self.consumers.iter().map(|it| {
            let state = match (it.reload.as_slice(), it.oldest_pending_lsn.map(|lsn| lsn.to_string())) {
                ([], None) => badge("ok"),
                ([], Some(lsn)) => html! { "goes on at " a href=(address("/transaction", &[("lsn", &lsn)])) { (lsn) } },
                (instances, _) => html! { (badge("reload")) " " (instances.join(", ")) },
            };
            let (lag, acknowledged) =
                (or_unknown(it.lag_seconds.map(duration)), or_unknown(it.acknowledged_at.as_ref()));
            [cell(&it.consumer), state, lag, acknowledged, cell(it.capture_instances.join(", ")), cell(&it.owner)]
        });
        let columns =
            [Word("Consumer"), Prose("State"), Number("Lag"), Word("Last acknowledged"), Prose("Reads"), Word("Owner")];
        table("Consumers", columns, rows)
    }
}
