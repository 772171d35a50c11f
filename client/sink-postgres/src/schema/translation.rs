//! A definition in the subscriber's terms, where the publisher's SQL would mean something else there, or nothing.

use std::collections::HashSet;
use std::sync::LazyLock;

use pg_cdc_protocol::documents::{Definition, Form, Need, NeedKind};
use pg_cdc_protocol::name::Quoted;
use pgcdc_error::Result;
use regex::{Captures, Regex};

use super::needs::extension_schema;
use super::objects::Objects;
use super::{archive, hub};
use crate::connections::Connections;

/// A string, or a name with what may qualify it. A type's name has its cast, and an operator counts as a name.
static TOKEN: LazyLock<Result<Regex, regex::Error>> = LazyLock::new(|| {
    Regex::new(
        r#"(?x) (?<string> '(?:[^']|'')*') (?<lookup> ::reg\w+)?
              | (?<cast> ::)? (?:(?<schema> (?:"[^"]*")+ | \w+) \.)?
                (?<name> (?:"[^"]*")+ | [\w$]+ | [-+*/<>=~!@\#%^&|`?]+)
                (?<rest> \ (?:varying|precision|with(?:out)?\ time\ zone) | \()?"#,
    )
});

/// The names of an extension's members, as SQL spells them without their schema.
const MEMBERS: &str = r#"
    SELECT to_json(ARRAY(
        SELECT substring(substr(o.identity, length(o.schema) + 2) FROM '^("[^"]*"|[^ (\[]+)')
        FROM pg_extension e JOIN pg_depend ON (refclassid, refobjid, deptype) = (e.tableoid, e.oid, 'e'),
             pg_identify_object(classid, objid, 0) o
        WHERE extname = $1 AND o.schema IS NOT NULL))"#;

/// What may depend on the order or the case of text.
const COLLATING: [&str; 11] =
    [" < ", " <= ", " > ", " >= ", "~", "lower(", "upper(", "initcap(", "regexp_", "LEAST(", "GREATEST("];

fn rewrite(sql: &str, replace: &mut impl FnMut(&Captures) -> Option<String>) -> String {
    let Ok(token) = &*TOKEN else { return sql.into() };
    token.replace_all(sql, |found: &Captures| replace(found).unwrap_or_else(|| found[0].into())).into()
}

fn part<'t>(found: &Captures<'t>, name: &str) -> &'t str {
    found.name(name).map_or("", |part| part.as_str())
}

fn unquoted(name: &str) -> String {
    name.strip_prefix('"')
        .and_then(|name| name.strip_suffix('"'))
        .map_or(name.into(), |name| name.replace("\"\"", "\""))
}

/// The name of a column, if that is what was found.
fn column_in(found: &Captures) -> Option<String> {
    ["string", "cast", "schema", "rest"]
        .iter()
        .all(|it| found.name(it).is_none())
        .then(|| unquoted(part(found, "name")))
}

/// Whether an expression reads a column.
pub fn mentions(sql: &str, column: &str) -> bool {
    TOKEN.iter().flat_map(|token| token.captures_iter(sql)).any(|found| column_in(&found).as_deref() == Some(column))
}

impl Objects {
    pub async fn translate(&self, connections: &Connections, original: &Definition) -> Result<Definition> {
        let mut definition = original.clone();
        for extension in original.needs(NeedKind::Extension) {
            self.relocate(connections, &mut definition, extension).await?;
        }
        // 15 prints this name without quotes, and later versions read that as a function.
        if original.columns.iter().any(|column| column.name == "system_user") {
            for sql in definition.sql_mut() {
                *sql = rewrite(sql, &mut |found| (&found[0] == "system_user").then(|| r#""system_user""#.into()));
            }
        }
        definition.is_two_way = connections.nodes.is_some();
        archive::loosen(&mut definition);
        if let Some(column) = &connections.subscription.origin_column {
            hub::add_origin(&mut definition, column, &connections.subscription.name)?;
        }
        collate(connections, &mut definition).await.map(|()| definition)
    }

    /// For an extension that the subscriber has in another schema, unless it is about to follow the publisher's there.
    async fn relocate(&self, connections: &Connections, definition: &mut Definition, extension: &Need) -> Result<()> {
        let subscriber = &connections.subscriber;
        let is_elsewhere =
            |own: &String| *own != extension.schema && self.needs.get(extension).is_none_or(|old| old.schema != *own);
        let Some(own) = extension_schema(subscriber, extension).await?.filter(is_elsewhere) else { return Ok(()) };
        let own: String = subscriber.read("SELECT to_json(quote_ident($1))", &[&own]).await?;
        let members: HashSet<String> = subscriber.read(MEMBERS, &[&extension.name]).await?;
        let mut moved = |found: &Captures| {
            let (name, schema) = (part(found, "name"), part(found, "schema"));
            (unquoted(schema) == extension.schema && members.contains(name))
                .then(|| format!("{}{own}.{name}{}", part(found, "cast"), part(found, "rest")))
        };
        for sql in definition.sql_mut() {
            *sql = rewrite(sql, &mut |found| match found.name("lookup") {
                Some(cast) => Some(format!(
                    "'{}'{}",
                    rewrite(part(found, "string").trim_matches('\''), &mut moved),
                    cast.as_str()
                )),
                None => moved(found),
            });
        }
        Ok(())
    }
}

/// Where the two default collations differ, what decides a row's values or whether it is let in gets the publisher's.
/// The columns keep the subscriber's, and so do queries.
async fn collate(connections: &Connections, definition: &mut Definition) -> Result<()> {
    let Definition { columns, types, parts, partition_key, locale, schema, .. } = definition;
    let is_text = |name: &str| name.starts_with("text") || name.starts_with("character");
    let mut domains: Vec<_> = (types.iter_mut())
        .filter_map(|used| match &mut used.form {
            Form::Domain(domain) if is_text(&domain.base) && domain.collate.is_empty() => Some(domain),
            _ => None,
        })
        .collect();
    let mut texts: Vec<_> =
        columns.iter().filter(|it| is_text(&it.type_name) && it.collate.is_empty()).map(|it| it.name.clone()).collect();
    texts.push("VALUE".into());

    // Each with how many parentheses deep a column must be. An index's plain columns only ever test for equality.
    let generated = columns.iter_mut().flat_map(|column| &mut column.generated);
    let checks = domains.iter_mut().flat_map(|domain| domain.checks.values_mut().flatten());
    let mut expressions: Vec<_> = generated.chain(checks).map(|sql| (sql, 0)).collect();
    let constraints = parts.iter_mut().filter(|part| part.kind == "check" || part.is_unique);
    expressions.extend(constraints.filter_map(|part| Some((part.body.as_mut()?, if part.is_unique { 2 } else { 0 }))));
    expressions.retain(|(sql, _)| COLLATING.iter().any(|word| sql.contains(word)) && !sql.contains(" COLLATE "));
    expressions.extend(partition_key.iter_mut().filter(|key| key.starts_with("RANGE")).map(|key| (key, 0)));

    let marked = |sql: &str, least: usize, collation: &str| {
        rewrite(sql, &mut |found| {
            let before = &sql[..found.get(0)?.start()];
            let depth = before.matches('(').count().saturating_sub(before.matches(')').count());
            (depth >= least && texts.contains(&column_in(found)?))
                .then(|| format!("({} COLLATE {collation})", &found[0]))
        })
    };
    expressions.retain(|(sql, least)| marked(sql, *least, "") != **sql);
    let Some(options) = locale.as_ref().filter(|_| !expressions.is_empty()) else { return Ok(()) };
    let subscriber = &connections.subscriber;
    let [(_, theirs), (_, ours)] = connections.publisher.locales(subscriber).await?;
    if theirs == ours {
        return Ok(());
    }
    let name = format!("pgcdc {theirs}");
    let collation = Quoted::qualified(schema, &name[..name.floor_char_boundary(63)]);
    super::ddl::provide_schema(subscriber, schema).await?;
    // The subscriber's system may lack that locale. Then `generated` tells whether that matters.
    if subscriber.try_to(&format!("CREATE COLLATION IF NOT EXISTS {collation} ({options})")).await?.is_ok() {
        for (sql, least) in expressions {
            *sql = marked(sql, least, collation.as_str());
        }
    }
    Ok(())
}
