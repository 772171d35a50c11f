//! The files of `assets/`, which are part of the program. They hold no data, and need no token.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;

macro_rules! files {
    ($($name:literal: $kind:literal),*) => {
        [$((concat!("/assets/", $name), $kind, include_str!(concat!("../../assets/", $name)))),*]
    };
}

pub fn routes<S: Clone + Send + Sync + 'static>() -> Router<S> {
    let files = files!(
        "monitor.js": "text/javascript",
        "charts.js": "text/javascript",
        "monitor.css": "text/css",
        "icon.svg": "image/svg+xml",
        "vendor/uplot/uPlot.iife.min.js": "text/javascript",
        "vendor/uplot/uPlot.min.css": "text/css",
        "vendor/uplot/LICENSE": "text/plain",
        "vendor/idiomorph/idiomorph.min.js": "text/javascript",
        "vendor/idiomorph/LICENSE": "text/plain"
    );
    files
        .into_iter()
        .fold(Router::new(), |router, (path, kind, text)| router.route(path, get(([(CONTENT_TYPE, kind)], text))))
}
