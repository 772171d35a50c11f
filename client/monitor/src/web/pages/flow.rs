//! The overview's picture of a change's way: publisher, log reader, queues and subscribers.

use maud::{Markup, html};
use pg_cdc_protocol::documents::{Finding, LogStatus, Onward, QueueStatus, StatusViews, SubscriptionStatus};
use serde::{Deserialize, Serialize};

use crate::shapes::Shape;
use crate::web::page::Viewer;
use crate::web::parts::{badge, count, duration, fact, or_unknown, per_second, size, subscription_address};

/// A busy agent reports every 2 s, so less than this is no news.
const NOTABLE_LAG: f64 = 5.0;

/// So many of a queue's subscribers are shown before the rest is folded away.
const SUBSCRIBERS_SHOWN: usize = 8;

/// A row of `cdc_internal.rates()`.
#[derive(Serialize, Deserialize)]
pub struct Rate {
    leg: String,
    name: String,
    rate: f64,
}

pub struct Flow<'a> {
    pub viewer: &'a Viewer,
    pub views: &'a StatusViews,
    pub log: &'a LogStatus,
    pub rates: &'a [Rate],
}

/// A subscription's state, or what keeps that from being the whole truth.
pub fn state_of(subscription: &SubscriptionStatus) -> &str {
    match subscription.state.as_str() {
        _ if subscription.blocked_by.is_some() => "blocked",
        "new" | "snapshot" | "streaming" if !subscription.agent_is_running => "no agent",
        state => state,
    }
}

impl Flow<'_> {
    /// Says which leg is behind.
    pub fn summary(&self) -> Markup {
        let behind = self.views.subscriptions.iter().filter_map(|it| Some((it, notable(it.lag_seconds)?)));
        let (others, furthest) = (behind.clone().count().saturating_sub(1), behind.max_by(|a, b| a.1.total_cmp(&b.1)));
        html! {
            @if let Some(lag) = notable(self.log.lag_seconds) { "The log reader is " (duration(lag)) " behind. " }
            @if let Some((it, lag)) = furthest {
                "Subscriber " a href=(subscription_address(&it.subscription)) { (it.subscription) } " is " (duration(lag)) " behind"
                @if others > 0 { ", the furthest of " (others + 1) } "."
            } @else if self.log.state == "running" && notable(self.log.lag_seconds).is_none() {
                @if self.viewer.is_replicator && self.views.subscriptions.iter().all(|it| it.lag_seconds.is_some()) {
                    "No leg is more than " (NOTABLE_LAG) " seconds behind."
                } @else {
                    "The log reader keeps up."
                }
            }
        }
    }

    pub fn render(&self) -> Markup {
        let LogStatus { state, slot_name, publisher, lag_seconds, unread_log_bytes, retained_log_bytes, .. } = self.log;
        let of_publisher = self.worst(|it| it.leg == "log" && it.object != "log reader");
        let of_reader = self.worst(|it| it.object == "log reader").or(notable(*lag_seconds).map(|_| "behind"));
        html! {
            section #flow .flow aria-label="The way of a change" {
                div.leg {
                    h2 { "Publisher" }
                    div.card.node.(of_publisher.unwrap_or_default()) {
                        h3 { span { (publisher.as_ref().unwrap_or(&self.viewer.database)) } (badge(of_publisher.unwrap_or("ok"))) }
                        dl { (fact("WAL kept", or_unknown(retained_log_bytes.map(size)))) (fact("Slot", or_unknown(slot_name.as_ref()))) }
                    }
                }
                div.leg {
                    h2 { "Log reader" }
                    div #reader .card.node.fed.(of_reader.unwrap_or_default()) {
                        h3 { span { @if publisher.is_some() { "remote" } @else { "in the server" } } (badge(state)) }
                        dl {
                            (fact("Lag", lag(*lag_seconds)))
                            (fact("WAL read", or_unknown(self.rate("log", "").map(|rate| size(rate as u64) + "/s"))))
                            (fact("Unread", or_unknown(unread_log_bytes.map(size))))
                        }
                    }
                }
                div.queues {
                    div.branch { h2 { "Queues" } h2 { "Subscribers" } }
                    @for queue in &self.views.queues { (self.queue(queue)) }
                    @if self.views.queues.is_empty() {
                        p.card.node.fed.quiet {
                            @if self.viewer.is_replicator { "Nothing is published. " code { "cdc.create_publication()" } " makes a queue." }
                            @else { "Only superusers and REPLICATION roles see queues and subscribers." }
                        }
                    }
                }
            }
        }
    }

    fn queue(&self, QueueStatus { publication, queue_size, queue_age_seconds, .. }: &QueueStatus) -> Markup {
        let is_ours =
            |it: &&SubscriptionStatus| it.rest.get("publication").is_some_and(|name| name == publication.as_str());
        let mut subscriptions: Vec<_> =
            self.views.subscriptions.iter().filter(is_ours).map(|it| (self.tone_of(it), it)).collect();
        subscriptions.sort_by_key(|&(tone, _)| (tone != Some("error"), tone.is_none()));
        let (first, rest) = subscriptions.split_at(subscriptions.len().min(SUBSCRIBERS_SHOWN));
        let tone = self.worst(|it| it.object.strip_prefix("publication ") == Some(publication));
        html! {
            div.branch {
                div.card.node.fed.(tone.unwrap_or_default()) data-kind="Queue" {
                    h3 { span { (publication) } (badge(tone.unwrap_or("ok"))) }
                    dl {
                        (fact("Holds", size(*queue_size)))
                        (fact("Changes", or_unknown(self.rate("queue", publication).map(per_second))))
                        (fact("Oldest", duration(*queue_age_seconds)))
                    }
                }
                div.subscribers {
                    @for &(tone, it) in first { (self.subscriber(tone, it)) }
                    @if !rest.is_empty() {
                        details {
                            summary { (rest.len()) " more" }
                            div.subscribers { @for &(tone, it) in rest { (self.subscriber(tone, it)) } }
                        }
                    }
                    @if first.is_empty() {
                        p.card.node.fed.quiet { "No subscriber yet. " code { "cdc.create_subscription()" } " adds one." }
                    }
                }
            }
        }
    }

    fn subscriber(&self, tone: Option<&str>, it: &SubscriptionStatus) -> Markup {
        let shape = Shape::of(it);
        html! {
            a.card.node.fed.subscriber.both[it.conflicts.is_some()].(tone.unwrap_or_default()) href=(subscription_address(&it.subscription)) {
                h3 { span { (it.subscription) } (badge(state_of(it))) }
                @if let Some(percent) = it.snapshot_percent {
                    progress max="100" value=(percent) aria-label="Copied" {}
                }
                dl {
                    (fact("Lag", lag(it.lag_seconds)))
                    (fact("Changes", or_unknown(self.rate("subscriber", &it.subscription).map(per_second))))
                    (fact("Waiting", or_unknown(it.pending_commands.map(count))))
                }
                @if let Some(shape) = &shape { (draw(shape)) }
            }
        }
    }

    fn tone_of(&self, it: &SubscriptionStatus) -> Option<&str> {
        let is_about_it = |finding: &Finding| finding.object.strip_prefix("subscription ") == Some(&it.subscription);
        self.worst(is_about_it).or(notable(it.lag_seconds).map(|_| "behind"))
    }

    /// The severity of the worst of some findings. They come in that order.
    fn worst(&self, is_wanted: impl Fn(&Finding) -> bool) -> Option<&str> {
        self.views.findings.iter().find(|finding| is_wanted(finding)).map(|finding| finding.severity.as_str())
    }

    fn rate(&self, leg: &str, name: &str) -> Option<f64> {
        self.rates.iter().find(|it| it.leg == leg && it.name == name).map(|it| it.rate)
    }
}

/// What else leads into a subscriber, and out of it.
fn draw(Shape { kinds, feeders, onward, .. }: &Shape) -> Markup {
    html! {
        ul.shape {
            @for (kind, words) in kinds { li { strong { (kind) } " " (words) } }
            @for feeder in *feeders { li.inward { "also fed by " strong { (feeder) } } }
            @for Onward { path, state, lag_seconds, .. } in *onward {
                li.outward {
                    strong { @for (place, (name, _)) in path.iter().enumerate() { @if place > 0 { " › " } (name) } }
                    " " (badge(state)) " " (lag(*lag_seconds)) " from end to end"
                }
            }
        }
    }
}

fn notable(lag: Option<f64>) -> Option<f64> {
    lag.filter(|&seconds| seconds > NOTABLE_LAG)
}

fn lag(seconds: Option<f64>) -> Markup {
    html! { span.late[notable(seconds).is_some()] { (or_unknown(seconds.map(duration))) } }
}
