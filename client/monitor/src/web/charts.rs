//! The last hour or day of a leg, which `assets/charts.js` draws.

use maud::{Markup, html};
use pgcdc_distributor::Distributor;
use pgcdc_error::Result;
use serde::{Deserialize, Serialize};
use serde_json::json;

const SERIES: &str = "
    SELECT json_build_object(
        'utc_offset', extract(timezone FROM now()), 'times', json_agg(extract(epoch FROM ending)::bigint),
        'lag_seconds', json_agg(lag), 'rate', json_agg(rate), 'bytes', json_agg(bytes))
    FROM json_to_record($1::json) a(leg text, name text, span text),
         cdc_internal.series(cdc_internal.caller(), leg, name, ('1 ' || span)::interval)";

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Span {
    #[default]
    Hour,
    Day,
}

type Values = Vec<Option<f64>>;

/// The highest values in each step, which ends at its time.
#[derive(Serialize, Deserialize)]
pub struct Series {
    /// Of the zone that the pages have their times in, in seconds.
    utc_offset: f64,
    times: Vec<i64>,
    pub lag_seconds: Values,
    pub rate: Values,
    pub bytes: Values,
}

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Unit {
    Seconds,
    Bytes,
    BytesPerSecond,
    PerSecond,
}

impl Series {
    /// `name` is empty for the whole leg.
    pub async fn read(distributor: &Distributor, leg: &str, name: &str, span: Span) -> Result<Self> {
        distributor.look(SERIES, json!({"leg": leg, "name": name, "span": span})).await
    }

    /// A chart of some lines over this one's times.
    pub fn chart(&self, title: &str, unit: Unit, lines: &[(&str, &Values)]) -> Markup {
        let chart = json!({"times": self.times, "offset": self.utc_offset, "unit": unit, "lines": lines});
        html! {
            figure.card id={ "chart-" (title.to_lowercase().replace(' ', "-")) } {
                figcaption { (title) }
                div.plot data-chart=(chart) {}
            }
        }
    }
}

/// The charts under their heading. `address_of` gives the page's address with another span.
pub fn section(span: Span, address_of: impl Fn(&str) -> String, charts: Markup) -> Markup {
    html! {
        div.bar {
            h2 { "Over time" }
            nav.switch aria-label="Span" {
                @for (other, field, words) in [(Span::Hour, "", "Last hour"), (Span::Day, "day", "Last day")] {
                    a href=(address_of(field)) aria-current=[(other == span).then_some("true")] { (words) }
                }
            }
        }
        div #charts .charts { (charts) }
    }
}
