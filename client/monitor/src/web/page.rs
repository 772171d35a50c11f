//! What a page is, and how one is answered.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::extract::{RawQuery, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use maud::{Markup, html};
use pgcdc_distributor::Distributor;
use pgcdc_error::{Error, Result, SqlState};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::layout::{Frame, Section};
use super::{Monitor, failure};

const VIEWER: &str = "SELECT json_build_object(
                          'database', current_database(), 'role', rolname, 'zone', current_setting('TimeZone'),
                          'is_superuser', rolsuper, 'is_replicator', rolsuper OR rolreplication,
                          'is_enabled', cdc.is_enabled())
                      FROM pg_roles WHERE rolname = current_user";

/// Its JSON is the value itself.
pub trait Page: Serialize + Sized + Send + 'static {
    /// What its address may say after the `?`.
    type Query: DeserializeOwned + Clone + Send + 'static;

    const SECTION: Section;

    /// Whether the browser keeps it current.
    const IS_LIVE: bool = false;

    fn title(query: &Self::Query) -> String;

    async fn read(distributor: &Distributor, context: &Context, query: &Self::Query) -> Result<Self>;

    /// What stands above its content, and above an error too.
    fn heading(query: &Self::Query) -> Markup {
        html! { h1 { (Self::title(query)) } }
    }

    fn render(&self, context: &Context, query: &Self::Query) -> Markup;
}

/// The database, and our role in it.
#[derive(Deserialize)]
pub struct Viewer {
    pub database: String,
    pub role: String,
    pub zone: String,
    pub is_superuser: bool,
    pub is_replicator: bool,
    pub is_enabled: bool,
}

/// What a page is read and rendered for.
pub struct Context {
    pub monitor: Arc<Monitor>,
    pub viewer: Viewer,
}

/// These only hide buttons. The database checks the rights.
impl Context {
    pub fn may_act(&self) -> bool {
        !self.monitor.is_read_only
    }

    pub fn may_control(&self) -> bool {
        self.may_act() && self.viewer.is_superuser
    }
}

/// Serves a page at `path`, and its JSON at `api`.
pub fn routes<P: Page>(path: &str, api: &str) -> Router<Arc<Monitor>> {
    Router::new().route(path, get(as_html::<P>)).route(api, get(as_json::<P>))
}

/// Reads the part of an address after the `?`, or a form. An empty field counts as none.
pub fn parse<T: DeserializeOwned>(fields: &str) -> Result<T> {
    let filled: Vec<_> =
        fields.split('&').filter(|field| field.split_once('=').is_some_and(|it| !it.1.is_empty())).collect();
    serde_urlencoded::from_str(&filled.join("&"))
        .map_err(|error| Error::new(&SqlState::INVALID_PARAMETER_VALUE, format!("the request is malformed: {error}")))
}

pub fn json_response(value: &impl Serialize) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], format!("{}\n", serde_json::json!(value))).into_response()
}

/// The last is the time that it has cost the server.
async fn read<P: Page>(monitor: Arc<Monitor>, query: P::Query) -> Result<(Context, P, Duration)> {
    let pool = Arc::clone(&monitor.pool);
    let work = async move |distributor: &Distributor| {
        distributor.take_time_spent();
        let context = Context { monitor, viewer: distributor.look(VIEWER, ()).await? };
        let page = P::read(distributor, &context, &query).await?;
        Ok((context, page, distributor.take_time_spent()))
    };
    pool.with(work).await
}

async fn as_json<P: Page>(State(monitor): State<Arc<Monitor>>, RawQuery(query): RawQuery) -> Response {
    let page = async { read::<P>(monitor, parse(&query.unwrap_or_default())?).await };
    page.await.map_or_else(|error| failure::as_json(&error), |(_, page, _)| json_response(&page))
}

async fn as_html<P: Page>(State(monitor): State<Arc<Monitor>>, RawQuery(query): RawQuery) -> Response {
    let frame = Frame { section: Some(P::SECTION), is_read_only: monitor.is_read_only, ..Frame::default() };
    let query: P::Query = match parse(&query.unwrap_or_default()) {
        Ok(query) => query,
        Err(error) => return (failure::status_of(&error), frame.around(failure::as_html(&error))).into_response(),
    };
    let (title, heading) = (P::title(&query), P::heading(&query));
    let frame = Frame { title: &title, ..frame };
    match read::<P>(monitor, query.clone()).await {
        Ok((context, page, cost)) => {
            let content = page.render(&context, &query);
            let frame = Frame { viewer: Some(&context.viewer), cost: P::IS_LIVE.then_some(cost), ..frame };
            frame.around(html! { (heading) (content) }).into_response()
        }
        Err(error) => {
            let frame = Frame { cost: P::IS_LIVE.then_some(Duration::ZERO), ..frame };
            let content = html! { (heading) (failure::as_html(&error)) };
            (failure::status_of(&error), frame.around(content)).into_response()
        }
    }
}
