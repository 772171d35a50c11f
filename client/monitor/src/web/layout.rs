//! What stands around every page.

use std::time::Duration;

use maud::{DOCTYPE, Markup, html};

use super::page::Viewer;

#[derive(Clone, Copy, PartialEq)]
pub enum Section {
    Overview,
    History,
    Consumers,
    Copies,
}

const SECTIONS: [(Section, &str, &str); 4] = [
    (Section::Overview, "Overview", "/"),
    (Section::History, "History", "/history"),
    (Section::Consumers, "Consumers", "/consumers"),
    (Section::Copies, "Copies", "/copies"),
];

#[derive(Default)]
pub struct Frame<'a> {
    pub title: &'a str,
    pub section: Option<Section>,
    pub viewer: Option<&'a Viewer>,
    pub is_read_only: bool,
    /// For a page that stays current: what it has cost the server, by which the script paces itself.
    pub cost: Option<Duration>,
}

impl Frame<'_> {
    pub fn around(&self, content: Markup) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    title {
                        @if !self.title.is_empty() { (self.title) " · " }
                        (self.viewer.map_or("pg_cdc", |viewer| &viewer.database))
                    }
                    link rel="icon" href="/assets/icon.svg";
                    link rel="stylesheet" href="/assets/vendor/uplot/uPlot.min.css";
                    link rel="stylesheet" href="/assets/monitor.css";
                    script defer src="/assets/vendor/uplot/uPlot.iife.min.js" {}
                    script defer src="/assets/vendor/idiomorph/idiomorph.min.js" {}
                    script type="module" src="/assets/monitor.js" {}
                }
                body {
                    a.skip href="#content" { "Skip to the content" }
                    div #outage role="alert" {}
                    div #page data-cost=[self.cost.map(|cost| cost.as_secs_f64() * 1e3)] {
                        (self.header())
                        main #content tabindex="-1" { (content) }
                        @if let Some(viewer) = self.viewer { footer { "Times are in " (viewer.zone) "." } }
                    }
                    div #notice role="status" {}
                }
            }
        }
    }

    fn header(&self) -> Markup {
        html! {
            header.top {
                a.brand href="/" { img src="/assets/icon.svg" alt="" width="22" height="22"; "pg_cdc" }
                nav aria-label="Sections" {
                    @for (section, name, path) in SECTIONS {
                        a href=(path) aria-current=[(self.section == Some(section)).then_some("page")] { (name) }
                    }
                }
                p.viewer {
                    @if let Some(viewer) = self.viewer {
                        @if self.cost.is_some() { span.live { "Live" } }
                        span { b { (viewer.database) } " as " (viewer.role) }
                    }
                    @if self.is_read_only { span.badge { "read-only" } }
                }
            }
        }
    }
}

/// For a request without the token. A browser that has kept it asks again, and does not show this.
pub fn locked() -> Markup {
    Frame { title: "Token needed", ..Frame::default() }.around(html! {
        section #locked .empty {
            h1 { "This monitor needs its token" }
            p { "Open the address that " code { "pgcdc monitor" } " printed when it started, or paste that here." }
            form.fields {
                label.wide { "Address or token" input name="token" type="password" required autocomplete="off"; }
                button.primary { "Open" }
            }
        }
    })
}
