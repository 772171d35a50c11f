//! The small things that pages are made of. All text goes through `html!`, which escapes it.

use std::sync::LazyLock;
use std::time::Duration;

use indicatif::HumanCount;
use maud::{Markup, Render, html};
use pg_cdc_protocol::documents::Finding;
use regex::Regex;
use serde::{Deserialize, Serialize};

/// How many rows a list has on one page.
pub const PAGE_SIZE: usize = 25;

const UNKNOWN: &str = "–";

/// A time as PostgreSQL writes it in JSON.
#[derive(Clone, Serialize, Deserialize)]
pub struct Time(String);

impl Render for Time {
    fn render(&self) -> Markup {
        let to_the_second = self.0.get(..19).unwrap_or(&self.0);
        html! { time datetime=(self.0) { (to_the_second.replace('T', " ")) } }
    }
}

/// An address of ours. Fields that are empty are left out.
pub fn address(path: &str, fields: &[(&str, &str)]) -> String {
    let filled: Vec<_> = fields.iter().filter(|(_, value)| !value.is_empty()).collect();
    match serde_urlencoded::to_string(filled) {
        Ok(query) if !query.is_empty() => format!("{path}?{query}"),
        _ => path.into(),
    }
}

pub fn subscription_address(name: &str) -> String {
    address("/subscription", &[("name", name)])
}

pub fn or_unknown(value: Option<impl Render>) -> Markup {
    html! { @if let Some(value) = value { (value) } @else { (UNKNOWN) } }
}

pub fn duration(seconds: f64) -> String {
    match seconds {
        ..0.0005 => "0 s".into(),
        ..0.9995 => format!("{:.0} ms", seconds * 1e3),
        ..59.95 => format!("{seconds:.1} s"),
        ..3600.0 => humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string(),
        _ => humantime::format_duration(Duration::from_secs(seconds as u64 / 60 * 60)).to_string(),
    }
}

pub fn size(bytes: u64) -> String {
    bytesize::ByteSize(bytes).to_string()
}

pub fn count(number: u64) -> String {
    HumanCount(number).to_string()
}

/// `noun` is one whose plural ends in s.
pub fn counted(number: u64, noun: &str) -> String {
    format!("{} {noun}{}", count(number), if number == 1 { "" } else { "s" })
}

pub fn per_second(rate: f64) -> String {
    if rate > 0.0 && rate < 10.0 { format!("{rate:.1}/s") } else { format!("{}/s", count(rate.round() as u64)) }
}

/// A message in PostgreSQL's style, as people write.
pub fn sentence(message: &str) -> String {
    let mut letters = message.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters).chain((!message.ends_with(['.', '?', '!'])).then_some('.')).collect()
}

/// A state in words, and in the colour of what it means.
pub fn badge(state: &str) -> Markup {
    let tone = match state {
        "ok" | "running" | "streaming" | "equal" | "done" => "good",
        "new" | "snapshot" | "copying" | "starting" => "busy",
        "paused" | "standby" | "behind" | "warning" | "retry" | "skip" | "overwrite" | "keep" | "set aside"
        | "reload" => "warning",
        "stopped" | "retrying" | "expired" | "blocked" | "no agent" | "failing" | "needs restart" => "error",
        "error" | "failed" | "stop" | "expire" | "differs" => "error",
        _ => "plain",
    };
    html! { span.badge.(tone) { (state) } }
}

/// A label with its figure, for a `dl`.
pub fn fact(label: &str, value: impl Render) -> Markup {
    html! { div { dt { (label) } dd { (value) } } }
}

/// What to do, with the calls and commands in it set apart.
pub fn advice(words: &Option<String>) -> Markup {
    static TO_TYPE: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"(CALL )?cdc\.\w+(\([^()]*\))?|pgcdc [a-z-]+( --\S*[^\s.,])*").ok());
    let Some((words, pattern)) = words.as_ref().zip(TO_TYPE.as_ref()) else { return html! {} };
    let mut commands = pattern.find_iter(words);
    html! { p.advice { @for prose in pattern.split(words) { (prose) @if let Some(it) = commands.next() { code { (it.as_str()) } } } } }
}

/// A problem with its cause and what to do. `heading` names its object.
pub fn finding(heading: Markup, Finding { severity, problem, advice, .. }: &Finding) -> Markup {
    html! {
        section.finding.(severity) {
            h2 { (heading) " " (badge(severity)) }
            p { (problem) }
            (self::advice(advice))
        }
    }
}

/// Links to the pages around `page`, which counts from 0.
pub fn pager(page: u32, has_more: bool, address_of: impl Fn(&str) -> String) -> Markup {
    html! {
        @if page > 0 || has_more {
            p.pager {
                @if page > 0 { a.button href=(address_of(&(page - 1).to_string())) { "Previous" } }
                @if has_more { a.button href=(address_of(&page.saturating_add(1).to_string())) { "Next" } }
            }
        }
    }
}

/// What a page says in place of a list that is empty, with the statements that would fill it.
pub fn next_steps(heading: &str, words: &str, statements: &str) -> Markup {
    html! { section.empty { h2 { (heading) } p { (words) } @if !statements.is_empty() { pre { (statements) } } } }
}

pub fn not_enabled() -> Markup {
    let words = "As a superuser, enable it. That takes wal_level = logical, and pg_cdc in shared_preload_libraries.";
    next_steps(
        "pg_cdc is not enabled in this database",
        words,
        "CREATE EXTENSION IF NOT EXISTS pg_cdc;\nCALL cdc.enable_db();",
    )
}
