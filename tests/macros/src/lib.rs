//! `#[test]`, `#[tag]` and `tag_module!`, which register what they stand beside with `tests/suite/runner.rs`.

#![forbid(unsafe_code)]

use proc_macro::TokenStream;

/// Takes the place of the built-in attribute.
#[proc_macro_attribute]
pub fn test(_: TokenStream, function: TokenStream) -> TokenStream {
    let name = name_of(&function);
    let run = format!("|| std::process::Termination::report({name}())");
    [register("Test", &format!("::{name}"), &format!("run: {run}")), function].into_iter().collect()
}

/// `#[tag(Slow, "the reason")]` says which passes run a test.
#[proc_macro_attribute]
pub fn tag(arguments: TokenStream, function: TokenStream) -> TokenStream {
    [register_tag(&format!("::{}", name_of(&function)), &arguments), function].into_iter().collect()
}

/// `tag_module!(Slow, "the reason");` tags every test in a module and below it.
#[proc_macro]
pub fn tag_module(arguments: TokenStream) -> TokenStream {
    register_tag("", &arguments)
}

fn name_of(function: &TokenStream) -> String {
    let mut words = function.clone().into_iter().map(|token| token.to_string());
    words.find(|word| word == "fn").and_then(|_| words.next()).expect("the attribute belongs on a function")
}

fn register_tag(below_module: &str, arguments: &TokenStream) -> TokenStream {
    register("Tagged", below_module, &format!("with: (crate::tags::Tag::{arguments})"))
}

fn register(kind: &str, below_module: &str, field: &str) -> TokenStream {
    let path = format!("concat!(module_path!(), {below_module:?})");
    format!("inventory::submit! {{ crate::runner::{kind} {{ path: {path}, {field} }} }}").parse().expect("it is valid")
}
