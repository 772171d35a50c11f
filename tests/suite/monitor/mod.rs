//! `pgcdc monitor`, in Chromium and over HTTP.

mod access;
mod browser;
mod history;
mod pages;
mod samples;
mod shapes;

tag_module!(NotOrdered, "the monitor applies nothing");

/// A page of each kind, for a subscription `s`.
const PAGES: [&str; 9] = [
    "/",
    "/?span=day",
    "/subscription?name=s",
    "/pending?name=s",
    "/repair?name=s&by=skip",
    "/repair?name=s&by=reinitialize",
    "/history",
    "/consumers",
    "/copies",
];
