//! Sequences that would give two nodes the same keys.

use std::collections::BTreeMap;

use num_integer::Integer;
use pgcdc_delivery::Articles;
use pgcdc_error::Result;
use serde::Deserialize;
use serde_json::json;

use super::{Nodes, ask, call};
use crate::connections::Connections;

#[derive(Deserialize)]
struct Sequence {
    increment: i64,
    least: i64,
    most: i64,
    last: i64,
}

impl Sequence {
    /// The least and the greatest value that it has yet to give.
    fn ahead(&self) -> (i64, i64) {
        if self.increment > 0 { (self.last, self.most) } else { (self.least, self.last) }
    }

    fn meets(&self, other: &Self) -> bool {
        let ((from, to), (other_from, other_to)) = (self.ahead(), other.ahead());
        let step = i128::from(self.increment).gcd(&other.increment.into());
        from <= other_to && other_from <= to && (i128::from(self.last) - i128::from(other.last)).is_multiple_of(&step)
    }
}

/// In words, the statements that keep the two ends' sequences apart, unless they are.
pub async fn collisions((connections, nodes): (&Connections, &Nodes), articles: &Articles) -> Result<Option<String>> {
    let names =
        json!(articles.live().map(|(_, table)| table.destination().to_string()).collect::<Vec<_>>()).to_string();
    let (sql, arguments) = (call("sequences", ", $1::jsonb"), [names.as_str()]);
    let (theirs, ours): (BTreeMap<String, Sequence>, BTreeMap<String, Sequence>) = tokio::try_join!(
        connections.publisher.fetch(&sql, &arguments),
        ask(&connections.subscriber, &sql, &arguments)
    )?;
    let own = nodes.subscriber.borrow().clone();
    // Until both have heard of each other, the later one has a place that is too early.
    let is_later = own.since.is_none_or(|since| Some(since) > nodes.publisher.since);
    let places = match (nodes.publisher.place, own.place) {
        (theirs, ours) if is_later => [theirs, ours.max(theirs + 1)],
        (theirs, ours) => [theirs.max(ours + 1), ours],
    };

    let mut statements = [String::new(), String::new()];
    for (name, pair) in theirs.iter().filter_map(|(name, theirs)| Some((name, [theirs, ours.get(name)?]))) {
        let start = (i128::from(pair[0].last.max(pair[1].last)) / 1000 + 2) * 1000;
        for ((sequence, place), statements) in pair.iter().zip(places).zip(&mut statements) {
            if pair[0].meets(pair[1]) && (sequence.increment, sequence.last % 10) != (10, place) {
                *statements += &format!(" ALTER SEQUENCE {name} INCREMENT 10 RESTART {};", start + i128::from(place));
            }
        }
    }
    let ends = ["publisher", "subscriber"].iter().zip(statements).filter(|(_, statements)| !statements.is_empty());
    Ok(ends.map(|(end, statements)| format!("On the {end}:{statements}")).reduce(|one, other| one + "  " + &other))
}
