//! What makes a subscription more than a line from a publisher to its copy, for `pgcdc status` and the overview to draw.

use pg_cdc_protocol::documents::{Conflicts, Onward, SubscriptionStatus};

pub struct Shape<'s> {
    pub is_two_way: bool,
    /// The name of its database, if an agent has said it.
    pub subscriber: Option<&'s str>,
    /// Each kind that it is of, with what there is to say of that.
    pub kinds: Vec<(&'static str, String)>,
    /// The other subscriptions that feed the same tables.
    pub feeders: &'s [String],
    pub onward: &'s [Onward],
}

impl<'s> Shape<'s> {
    /// `None` for a plain one.
    pub fn of(subscription: &'s SubscriptionStatus) -> Option<Self> {
        let SubscriptionStatus { subscription: name, origin_column, conflicts, surroundings, .. } = subscription;
        let mut kinds = Vec::new();
        kinds.extend(origin_column.as_ref().map(|column| ("hub", format!("its rows have {column} = {name}"))));
        kinds.extend(subscription.is_archive.then(|| ("archive", "it keeps the rows that are removed".into())));
        kinds.extend(conflicts.map(|rule| match rule {
            Conflicts::Error => ("two-way", "a conflict stops it".into()),
            Conflicts::Latest => ("two-way", "the latest change wins".into()),
            Conflicts::Publisher => ("two-way", "the first node wins".into()),
        }));
        if let Some(count @ 1..) = surroundings.as_ref().map(|it| it.conflicts) {
            kinds.push(("conflicts", format!("{count} in the last day, kept in pgcdc.conflicts there")));
        }
        let upstream =
            subscription.end_to_end_lag_seconds.zip(subscription.lag_seconds).filter(|(all, own)| all - own >= 1.0);
        kinds.extend(upstream.map(|(all, _)| ("chain", format!("{all:.0}s behind the first publisher"))));

        let (feeders, onward) = surroundings.as_ref().map_or((&[][..], &[][..]), |it| (&it.feeders, &it.onward));
        let subscriber = surroundings.as_ref().map(|it| it.subscriber.as_str());
        (!kinds.is_empty() || !onward.is_empty()).then_some(Self {
            is_two_way: conflicts.is_some(),
            subscriber,
            kinds,
            feeders,
            onward,
        })
    }

    /// A picture in text, under the subscription's `name`.
    pub fn lines(&self, publisher: &str, name: &str) -> Vec<String> {
        let start = format!("{publisher} {}-- {name} --> ", if self.is_two_way { "<" } else { "" });
        let (margin, subscriber) = (" ".repeat(start.chars().count()), self.subscriber.unwrap_or("subscriber"));
        let words: Vec<_> = self.kinds.iter().map(|(kind, words)| format!("{kind}: {words}")).collect();
        let mut lines = vec![format!("{start}{subscriber}   {}", words.join("; ")).trim_end().into()];
        lines.extend(self.feeders.iter().map(|feeder| format!("{margin}^-- {feeder}")));
        for Onward { path, state, lag_seconds, .. } in self.onward {
            let Some((name, subscriber)) = path.last() else { continue };
            let (indent, lag) = ("    ".repeat(path.len() - 1), lag_seconds.unwrap_or_default());
            let subscriber = if subscriber.is_empty() { "subscriber" } else { subscriber };
            lines.push(format!("{margin}{indent}`-- {name} --> {subscriber}   {state}, {lag:.0}s from end to end"));
        }
        lines
    }
}
