//! One subscription: how it is doing, what has happened to it, and what can be done.

use maud::{Markup, html};
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};

use super::details::{Article, Details, Status};
use super::flow::state_of;
use super::stop::Stop;
use super::validation;
use crate::web::actions::form;
use crate::web::charts::{self, Series, Span, Unit};
use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{
    PAGE_SIZE, Time, address, advice, badge, count, counted, duration, fact, finding, or_unknown, pager, per_second,
    sentence,
};
use crate::web::table::Column::{Number, Prose, Word};
use crate::web::table::{cell, table};

const RATE: &str = "SELECT to_json(rate) FROM cdc_internal.rates(cdc_internal.caller())
                    WHERE (leg, name) = ('subscriber', $1::json #>> '{}')";

const TRACERS: &str = "
    SELECT to_json(ARRAY(
        SELECT json_build_object('posted_at', posted_at, 'queue_seconds', extract(epoch FROM queue_latency),
                                 'subscriber_seconds', extract(epoch FROM subscriber_latency),
                                 'total_seconds', extract(epoch FROM total_latency))
        FROM cdc.tracer_tokens WHERE subscription = $1::json #>> '{}' ORDER BY token DESC LIMIT 3))";

#[derive(Clone, Deserialize)]
pub struct Query {
    name: String,
    #[serde(default)]
    span: Span,
    #[serde(default)]
    articles: u32,
    #[serde(default)]
    events: u32,
}

#[derive(Serialize)]
pub struct Subscription {
    #[serde(flatten)]
    details: Details,
    stop: Option<Stop>,
    rate: Option<f64>,
    tracers: Vec<Tracer>,
    series: Series,
}

#[derive(Serialize, Deserialize)]
struct Tracer {
    posted_at: Time,
    queue_seconds: Option<f64>,
    subscriber_seconds: Option<f64>,
    total_seconds: Option<f64>,
}

impl Page for Subscription {
    type Query = Query;
    const SECTION: Section = Section::Overview;
    const IS_LIVE: bool = true;

    fn title(query: &Query) -> String {
        query.name.clone()
    }

    async fn read(
        distributor: &Distributor,
        _: &Context,
        Query { name, span, articles, events }: &Query,
    ) -> Result<Self> {
        let details = Details::read(distributor, name, *articles, *events).await?;
        Ok(Self {
            stop: Stop::read(distributor, &details).await?,
            rate: distributor.look(RATE, name).await?,
            tracers: distributor.look(TRACERS, name).await?,
            series: Series::read(distributor, "subscriber", name, *span).await?,
            details,
        })
    }

    fn heading(_: &Query) -> Markup {
        html! { p.crumbs { a href="/" { "Overview" } " / Subscription" } }
    }

    fn render(&self, context: &Context, query: &Query) -> Markup {
        let (name, series) = (query.name.as_str(), &self.series);
        let Status { publication, subscriber, format, figures, .. } = &self.details.status;
        let charts = html! {
            (series.chart("Lag", Unit::Seconds, &[("In the queue", &series.lag_seconds)]))
            (series.chart("Changes", Unit::PerSecond, &[("Applied", &series.rate)]))
            (series.chart("Waiting", Unit::Bytes, &[("In the queue", &series.bytes)]))
        };
        html! {
            div.bar {
                h1 { (name) " " (badge(state_of(figures))) }
                @if context.may_control() { div.buttons { (self.controls(name)) } }
            }
            p.lead {
                "Publication " b { (publication) } " goes to "
                @match format.as_str() { "delta" => "Delta tables", "kafka" => "Kafka", _ => "PostgreSQL" }
                @if let Some(address) = subscriber { " at " code { (address) } } @else { ", at an address that its agent is given" } "."
            }
            div #findings .stack { (self.problems(context, name)) }
            (self.figures(name))
            (charts::section(query.span, |span| address("/subscription", &[("name", name), ("span", span)]), charts))
            div.halves { (self.validation(context, name)) (self.latency(context, name)) }
            (self.articles(context, query))
            (self.events(query))
        }
    }
}

impl Subscription {
    fn controls(&self, name: &str) -> Markup {
        html! {
            @match self.details.status.figures.state.as_str() {
                "paused" | "stopped" => (form("resume", &[("name", name)], html! { button.primary { "Resume" } })),
                "expired" => {},
                _ => (form("pause", &[("name", name)], html! { button { "Pause" } })),
            }
            a.button href=(address("/repair", &[("name", name), ("by", "reinitialize")])) { "Reinitialize…" }
        }
    }

    /// A stop at a transaction is shown in full, in place of its finding.
    fn problems(&self, context: &Context, name: &str) -> Markup {
        let Details { status, findings, .. } = &self.details;
        let is_the_stop =
            |problem: &str| self.stop.is_some() && status.error_message.iter().any(|it| problem.contains(it));
        let offer = |by, words| html! { a.button href=(address("/repair", &[("name", name), ("by", by)])) { (words) } };
        html! {
            @if let Some(stop) = &self.stop {
                section #stop .finding.error {
                    h2 { "It has stopped" }
                    (stop.render(status))
                    (advice(&status.error_hint))
                    @if context.may_control() {
                        div.buttons {
                            @if self.details.has_conflict() {
                                (offer("overwrite", "Overwrite…"))
                                @if status.conflicts.is_some() { (offer("keep", "Keep…")) }
                            }
                            (offer("skip", "Skip…"))
                        }
                    }
                }
            }
            @for found in findings.iter().filter(|found| !is_the_stop(&found.problem)) { (finding(html! { (found.object) }, found)) }
        }
    }

    fn figures(&self, name: &str) -> Markup {
        let Status { figures, last_sync_time, .. } = &self.details.status;
        let waiting = figures.pending_transactions.map(|transactions| {
            html! { a href=(address("/pending", &[("name", name)])) { (counted(transactions, "transaction")) } }
        });
        html! {
            @if let Some((rows, percent)) = figures.snapshot_rows.zip(figures.snapshot_percent) {
                section #snapshot .card {
                    h2 { @if percent < 100 { "Copying: " (percent) "%" } @else { "Finishing the copy" } }
                    progress max="100" value=(percent) aria-label="Copied" {}
                    p.quiet { (counted(rows, "row")) " have been read." }
                }
            }
            dl #figures .card.figures {
                (fact("Lag", or_unknown(figures.lag_seconds.map(duration))))
                (fact("Changes", or_unknown(self.rate.map(per_second))))
                (fact("Waiting", or_unknown(waiting)))
                (fact("Delivered", counted(figures.delivered_commands, "change")))
                (fact("Last confirmed", or_unknown(last_sync_time.as_ref())))
            }
        }
    }

    fn validation(&self, context: &Context, name: &str) -> Markup {
        let Status { format, subscriber, .. } = &self.details.status;
        let ours = context.monitor.validations.last(name);
        html! {
            section #validation {
                div.bar {
                    h2 { "Last validation" }
                    @if context.may_act() && format != "kafka" && subscriber.is_some() {
                        (form("validate", &[("name", name)], html! { button { "Validate" } }))
                    }
                }
                div.stack { (validation::render(self.details.last_validation.as_ref(), ours.as_deref())) }
            }
        }
    }

    fn latency(&self, context: &Context, name: &str) -> Markup {
        let rows = self.tracers.iter().map(|it| {
            let [queue, subscriber, total] =
                [it.queue_seconds, it.subscriber_seconds, it.total_seconds].map(|leg| or_unknown(leg.map(duration)));
            [cell(&it.posted_at), queue, subscriber, total]
        });
        let columns = [Word("Sent"), Number("To queue"), Number("To subscriber"), Number("In all")];
        html! {
            section #latency {
                div.bar {
                    h2 { "Latency" }
                    @if context.may_act() { (form("trace", &[("name", name)], html! { button { "Send a tracer token" } })) }
                }
                @if self.tracers.is_empty() {
                    p.quiet { "None measured yet. A token takes the way of a change, timed on each leg." }
                } @else {
                    (table("Tracer tokens", columns, rows))
                }
            }
        }
    }

    fn articles(&self, context: &Context, &Query { ref name, articles: page, .. }: &Query) -> Markup {
        let Details { articles, article_count, .. } = &self.details;
        let rows =
            articles.iter().map(|Article { source, destination, state, rows_copied, copied_at, differences }| {
                let again = address("/repair", &[("name", name), ("by", "reinitialize"), ("article", source)]);
                let validation = differences.map(|rows| match rows {
                    0 => badge("equal"),
                    _ => html! { (badge("differs")) " in " (counted(rows, "row")) },
                });
                [
                    html! { (destination) @if source != destination { span.quiet { " from " (source) } } },
                    badge(state),
                    or_unknown(rows_copied.map(count)),
                    or_unknown(copied_at.as_ref()),
                    or_unknown(validation),
                    or_unknown(context.may_control().then(|| html! { a href=(again) { "Copy again…" } })),
                ]
            });
        let columns = [
            Prose("Table"),
            Word("State"),
            Number("Rows copied"),
            Word("Copied at"),
            Word("Last validation"),
            Number("Action"),
        ];
        let has_more = (u64::from(page) + 1) * (PAGE_SIZE as u64) < *article_count;
        html! {
            section #articles {
                h2 { (counted(*article_count, "article")) }
                (table("Articles", columns, rows))
                (pager(page, has_more, |page| address("/subscription", &[("name", name), ("articles", page)])))
            }
        }
    }

    fn events(&self, &Query { ref name, events: page, .. }: &Query) -> Markup {
        let events = &self.details.events;
        let rows = events.iter().take(PAGE_SIZE).map(|it| {
            let places = [&it.table_name, &it.key].into_iter().flatten();
            let words = html! { (sentence(&it.message)) @for place in places { " " code { (place) } } };
            [cell(&it.happened_at), badge(&it.event), words, cell(&it.caused_by)]
        });
        html! {
            section #events {
                h2 { "Events" }
                (table("Events", [Word("Time"), Word("Event"), Prose("What happened"), Word("By")], rows))
                (pager(page, events.len() > PAGE_SIZE, |page| address("/subscription", &[("name", name), ("events", page)])))
            }
        }
    }
}
