//! Before an action that loses or changes a subscriber's data: what will happen, and the question.

use maud::{Markup, html};
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};

use super::details::Details;
use super::stop::Stop;
use crate::web::actions::{form, refuse_if_read_only};
use crate::web::failure;
use crate::web::layout::Section;
use crate::web::page::{Context, Page};
use crate::web::parts::{counted, next_steps, subscription_address};

#[derive(Clone, Deserialize)]
pub struct Query {
    name: String,
    by: Means,
    article: Option<String>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Means {
    Overwrite,
    Keep,
    Skip,
    Reinitialize,
}

#[derive(Serialize)]
pub struct Repair {
    #[serde(flatten)]
    details: Details,
    stop: Option<Stop>,
}

impl Page for Repair {
    type Query = Query;
    const SECTION: Section = Section::Overview;

    fn title(Query { name, by, article }: &Query) -> String {
        match (by, article) {
            (Means::Overwrite, _) => "Force this transaction through?".into(),
            (Means::Keep, _) => "Keep the subscriber's rows?".into(),
            (Means::Skip, _) => "Skip this transaction?".into(),
            (Means::Reinitialize, None) => format!("Reinitialize {name}?"),
            (Means::Reinitialize, Some(article)) => format!("Copy {article} again?"),
        }
    }

    async fn read(distributor: &Distributor, _: &Context, query: &Query) -> Result<Self> {
        let details = Details::read(distributor, &query.name, 0, 0).await?;
        Ok(Self { stop: Stop::read(distributor, &details).await?, details })
    }

    fn heading(query: &Query) -> Markup {
        html! {
            p.crumbs { a href="/" { "Overview" } " / " a href=(subscription_address(&query.name)) { (query.name) } }
            h1 { (Self::title(query)) }
        }
    }

    fn render(&self, context: &Context, Query { name, by, article }: &Query) -> Markup {
        if let Err(refusal) = refuse_if_read_only(&context.monitor) {
            return failure::as_html(&refusal);
        }
        let ask = |action, field, words| {
            let buttons = html! { button.danger { (words) } a.button href=(subscription_address(name)) { "Cancel" } };
            form(action, &[("name", name), field], html! { div.buttons { (buttons) } })
        };
        let Some(stop) = self.stop.as_ref().filter(|_| !matches!(by, Means::Reinitialize)) else {
            return match by {
                Means::Reinitialize => html! {
                    (self.effects_of_a_copy(article.as_deref()))
                    (ask("reinitialize", ("article", article.as_deref().unwrap_or_default()), "Copy again"))
                },
                _ => next_steps("It is not stopped at a transaction", "So there is none to force or to skip.", ""),
            };
        };
        let lsn = stop.lsn.to_string();
        let (effects, question) = match by {
            Means::Skip => (SKIPPING, ask("skip", ("lsn", &lsn), "Skip it")),
            _ if !self.details.has_conflict() => {
                return next_steps("That would not help", "It settles only a row that is missing or in the way.", "");
            }
            Means::Keep => (KEEPING, ask("keep", ("lsn", &lsn), "Keep them")),
            _ if self.details.status.conflicts.is_some() => (PREVAILING, ask("overwrite", ("lsn", &lsn), "Overwrite")),
            _ => (OVERWRITING, ask("overwrite", ("lsn", &lsn), "Overwrite")),
        };
        html! {
            ul.effects { @for effect in effects { li { (effect) } } }
            section.card.stack { (stop.render(&self.details.status)) }
            (question)
        }
    }
}

const OVERWRITING: [&str; 3] = [
    "The publisher's rows win, in this transaction only. What the subscriber has in their place is lost.",
    "An insert replaces the row with its key, an update inserts a missing row, and a delete ignores one.",
    "If that is not enough, as when a row collides in another unique index, the table is copied again.",
];

const PREVAILING: [&str; 3] = [
    "The publisher's rows win, in this transaction only. An orphan is let in.",
    "The subscriber's rows that lose are kept in pgcdc.conflicts there.",
    "If the other direction has stopped too, the nodes are equal again once you have chosen Keep there.",
];

const KEEPING: [&str; 3] = [
    "The subscriber's rows win, in this transaction only. Its changes that meet no conflict are applied.",
    "The publisher's rows that lose are kept in pgcdc.conflicts on the subscriber.",
    "The nodes are equal again once you have overwritten in the other direction.",
];

const SKIPPING: [&str; 3] = [
    "The subscriber never gets any row of this transaction, also those that would have applied.",
    "It then differs from the publisher, and a later change to one of those rows can stop it again.",
    "The transaction's schema changes are still made where possible.",
];

impl Repair {
    fn effects_of_a_copy(&self, article: Option<&str>) -> Markup {
        let Details { status, article_count, .. } = &self.details;
        let tables = article.map_or_else(|| counted(*article_count, "table"), Into::into);
        html! {
            ul.effects {
                li { "The agent reads " b { (tables) } " from the publisher again, and later transactions wait for that." }
                @if status.figures.state == "paused" { li { "It starts only once the subscription is resumed." } }
                @match status.format.as_str() {
                    "kafka" => li { "Each topic gets a truncation, which voids all its earlier rows, and then every row again." },
                    "delta" => li { "The rows in Delta are replaced by the publisher's." },
                    _ => {
                        li { "The subscriber's rows are replaced by the publisher's. Changes that were made to them there are lost." }
                        li { "Rows that may be the subscriber's own are set aside, in a table of its schema " code { "pgcdc" } "." }
                        li { "Its views, grants and triggers stay, and missing tables and columns come back." }
                    },
                }
            }
        }
    }
}
