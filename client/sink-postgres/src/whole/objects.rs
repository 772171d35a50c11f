//! From the two ends' dumps to the statements that make them alike.
//!
//! What differs is dropped, with all that depends on it, and made from the publisher's entry. That cannot be done to a
//! table with rows, nor to what one depends on: these are *pinned*. What the subscriber had before we came stays.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use pg_cdc_protocol::documents::{Definition, NeedKind};
use pg_cdc_protocol::name::Quoted;
use pgcdc_connection::Session;
use pgcdc_error::Result;
use pgcdc_sandbox::{Owner, with_users_path};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::entry::{Dump, Entry};
use super::{Outcome, Stage};
use crate::sink::PostgresSink;

/// The parts of a table that the stream keeps up, as far as it can.
const PARTS: [&str; 5] = ["INDEX", "CONSTRAINT", "FK CONSTRAINT", "TABLE ATTACH", "INDEX ATTACH"];

/// What would act beside the stream, or on what it makes.
#[rustfmt::skip]
const LAST: [&str; 8] = [
    "FK CONSTRAINT", "EVENT TRIGGER", "DEFAULT ACL", "PUBLICATION", "PUBLICATION TABLE", "PUBLICATION TABLES IN SCHEMA",
    "SUBSCRIPTION", "SUBSCRIPTION TABLE",
];

/// What can hold an expression or a constant.
#[rustfmt::skip]
const WITH_EXPRESSIONS: [&str; 15] = [
    "AGGREGATE", "CONSTRAINT", "DEFAULT", "DOMAIN", "FOREIGN TABLE", "FUNCTION", "INDEX", "MATERIALIZED VIEW", "POLICY",
    "PROCEDURE", "RULE", "STATISTICS", "TABLE", "TABLE ATTACH", "VIEW",
];

/// What the subscriber remembers of earlier comparisons, by the entries' keys.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    /// It had these of its own at the first.
    own: BTreeSet<String>,
    /// The publisher's statements for each that we have made. Another version prints the result otherwise.
    made: HashMap<String, String>,
}

/// Whether the subscriber has a foreign key as the publisher does, only not valid.
fn awaits_validation(ours: &Entry, theirs: &Entry) -> bool {
    ours.is(&["FK CONSTRAINT"])
        && theirs.0.defn != ours.0.defn
        && theirs.0.defn.replace(" NOT VALID;", ";") == ours.0.defn
}

struct Comparison<'c> {
    ours: &'c Dump,
    theirs: &'c Dump,
    stage: Stage,
    record: Record,
    /// The articles' tables and their partitions.
    fed: HashSet<Quoted>,
    /// Those of them whose partitions have several owners on the publisher. The stream alters all as one role.
    mixed: HashSet<Quoted>,
    /// The types, sequences, functions and collations that those need.
    needed: HashSet<Quoted>,
    /// The subscriber's tables that hold rows which are not ours to delete.
    filled: HashSet<Quoted>,
    /// The roles that lack the agent's rights.
    lesser: HashMap<String, Owner>,
    is_denied_replica_role: bool,
}

impl Comparison<'_> {
    fn is_fed(&self, entry: &Entry) -> bool {
        entry.is(&["TABLE"]) && self.fed.contains(&entry.name())
    }

    fn is_on_fed(&self, dump: &Dump, entry: &Entry) -> bool {
        dump.dependencies(entry).any(|other| self.is_fed(other))
    }

    fn is_needed(&self, entry: &Entry) -> bool {
        let bare_name = entry.0.tag.split('(').next().unwrap_or_default();
        entry.is(&["TYPE", "DOMAIN", "SEQUENCE", "FUNCTION", "COLLATION"])
            && self.needed.contains(&Quoted::qualified(&entry.0.namespace, bare_name))
    }

    /// Whether it is left to `properties`, or has to wait for the cutover.
    fn is_out_of_reach(&self, dump: &Dump, entry: &Entry) -> bool {
        let is_on_fed = self.is_on_fed(dump, entry);
        if entry.is(&["DEFAULT", "CHECK CONSTRAINT"]) && is_on_fed {
            return true;
        }
        let defn = &entry.0.defn;
        let acts = self.is_denied_replica_role || defn.contains(" ENABLE ALWAYS ") || defn.contains(" ENABLE REPLICA ");
        self.stage == Stage::Streaming
            && (entry.is(&LAST)
                || entry.is(&PARTS) && is_on_fed
                || entry.is(&["INDEX ATTACH", "TABLE ATTACH", "SEQUENCE OWNED BY", "CHECK CONSTRAINT"])
                || entry.is(&["TABLE"]) && !entry.is_unlogged()
                || entry.is(&["TRIGGER", "RULE"]) && acts
                || self.is_needed(entry))
    }

    fn is_same(&self, ours: &Entry, theirs: &Entry) -> bool {
        (&ours.0.defn, &ours.0.tablespace) == (&theirs.0.defn, &theirs.0.tablespace)
            || !ours.is(&["ACL"]) && self.record.made.get(&ours.key()) == Some(&ours.0.defn)
            || awaits_validation(ours, theirs)
            // The stream has made it, and a cutover sets a sequence's options with its position.
            || ours.is(&["SEQUENCE", "EXTENSION", "SCHEMA"])
            || ours.is(&["INDEX", "CONSTRAINT"]) && self.is_on_fed(self.ours, ours)
    }

    /// The ids of the subscriber's entries that cannot be dropped.
    fn pinned(&self) -> HashSet<i64> {
        let is_root = |entry: &&Entry| {
            self.is_fed(entry)
                || entry.is(&["TABLE"]) && self.filled.contains(&entry.name())
                || !entry.is(&PARTS) && self.is_out_of_reach(self.theirs, entry)
        };
        let (mut pinned, mut next): (_, Vec<_>) =
            (HashSet::new(), self.theirs.entries.iter().filter(is_root).collect());
        while let Some(entry) = next.pop() {
            if pinned.insert(entry.0.id) {
                next.extend(self.theirs.dependencies(entry));
            }
        }
        pinned
    }

    /// The subscriber's entries that are to go, each after those that it depends on.
    fn stale(&self, pinned: &HashSet<i64>) -> Vec<&Entry> {
        let mut stale = HashSet::new();
        let is_stale = |entry: &&Entry| {
            let ours = self.ours.counterpart(entry);
            let differs = ours.map_or_else(|| !self.record.own.contains(&entry.key()), |it| !self.is_same(it, entry));
            let is_reachable = !pinned.contains(&entry.0.id)
                && !self.is_out_of_reach(self.theirs, entry)
                && self.is_due(self.theirs, entry);
            (differs && is_reachable || entry.0.dependencies.iter().any(|id| stale.contains(id)))
                && stale.insert(entry.0.id)
        };
        self.theirs.entries.iter().filter(is_stale).collect()
    }

    /// Whether an object may get its owner now. Code of a lesser role's must stay in a sandbox while rows flow.
    fn takes_owner(&self, entry: &Entry) -> bool {
        self.stage == Stage::Cutover
            || !self.is_needed(entry)
                && (!self.is_fed(entry)
                    || self.lesser.contains_key(&entry.0.owner) && !self.mixed.contains(&entry.name()))
    }

    /// Grants are given by the owner, so they wait for it. Those of a schema are also how a guest gets in.
    fn is_due(&self, dump: &Dump, entry: &Entry) -> bool {
        let is_guests = self.theirs.counterpart(entry).is_some_and(|it| it.0.defn.contains(" TO pgcdc_"));
        let keeps_owner = |object: &Entry| {
            let owner = |dump: &Dump| dump.counterpart(object).map(|found| found.0.owner.clone());
            self.takes_owner(object) || owner(self.ours) == owner(self.theirs)
        };
        !entry.is(&["ACL"]) || self.stage == Stage::Cutover || !is_guests && dump.dependencies(entry).all(keeps_owner)
    }

    /// The ids of the publisher's entries that depend on a lesser role's code. Merely to parse a constant can run it.
    fn tainted(&self) -> HashSet<i64> {
        let mut tainted = HashSet::new();
        for entry in &self.ours.entries {
            let is_code = |other: &Entry| other.is(&["FUNCTION", "DOMAIN"]) && self.lesser.contains_key(&other.0.owner);
            if self.ours.dependencies(entry).any(|other| is_code(other) || tainted.contains(&other.0.id)) {
                tainted.insert(entry.0.id);
            }
        }
        tainted
    }

    /// Has an entry's owner run statements that could call that owner's code, as validating a constraint always can.
    fn confined(&self, entry: &Entry, statements: String, is_tainted: bool) -> String {
        let is_validated = entry.is(&["FK CONSTRAINT", "CHECK CONSTRAINT"]);
        let has_expression = entry.is(&WITH_EXPRESSIONS) || entry.is(&["TRIGGER"]) && statements.contains(" WHEN (");
        match self.lesser.get(&entry.0.owner) {
            Some(owner) if is_validated || is_tainted && has_expression => {
                owner.script_in(&entry.0.namespace, &statements)
            }
            _ if is_validated || entry.is(&["TABLE", "INDEX", "CONSTRAINT"]) => with_users_path(&statements),
            _ => statements,
        }
    }

    /// The publisher's entries that are to be made or given their owner, each with its statements.
    fn wanted(&self, gone: &HashSet<String>, pinned: &HashSet<i64>) -> Vec<(&Entry, String)> {
        let (mut wanted, mut absent, tainted) = (Vec::new(), HashSet::new(), self.tainted());
        for entry in &self.ours.entries {
            let found = self.theirs.counterpart(entry).filter(|_| !gone.contains(&entry.key()));
            let confined = |statements| self.confined(entry, statements, tainted.contains(&entry.0.id));
            let is_held = self.is_out_of_reach(self.ours, entry)
                || !self.is_due(self.ours, entry)
                || entry.0.dependencies.iter().any(|id| absent.contains(id));
            let creation = match found {
                None if is_held => {
                    absent.insert(entry.0.id);
                    continue;
                }
                None => confined(entry.creation()),
                Some(found) if entry.is(&["FUNCTION"]) && pinned.contains(&found.0.id) && !is_held => {
                    match self.is_same(entry, found) {
                        true => String::new(),
                        false => {
                            // Only its owner may replace it.
                            let replacement = entry.0.defn.replacen("CREATE FUNCTION", "CREATE OR REPLACE FUNCTION", 1);
                            format!("{}; {}", entry.ownership().unwrap_or_default(), confined(replacement))
                        }
                    }
                }
                // It does not wait for the cutover, whose pause must not grow with the tables.
                Some(found) if awaits_validation(entry, found) => {
                    confined(entry.0.drop_stmt.replacen(" DROP CONSTRAINT ", " VALIDATE CONSTRAINT ", 1))
                }
                Some(_) => String::new(),
            };
            // A sequence that a table owns goes with that table.
            let is_bound =
                entry.is(&["SEQUENCE"]) && found.is_some() && self.ours.dependencies(entry).any(|it| it.is(&["TABLE"]));
            let is_owned = found.is_some_and(|found| found.0.owner == entry.0.owner) || is_bound;
            let ownership = entry.ownership().filter(|_| !is_owned && self.takes_owner(entry)).unwrap_or_default();
            if !creation.is_empty() || !ownership.is_empty() {
                wanted.push((entry, format!("{creation};\n{ownership}")));
            }
        }
        wanted
    }
}

fn tables_of(table: &Definition) -> impl Iterator<Item = Quoted> {
    table.partitions.values().map(|it| Quoted::qualified(&it.schema, &it.name)).chain([table.destination()])
}

/// Which of the subscriber's other tables have rows, unless the cutover is to replace those with the publisher's.
async fn filled(
    subscriber: &Session,
    (ours, theirs): (&Dump, &Dump),
    fed: &HashSet<Quoted>,
) -> Result<HashSet<Quoted>> {
    let mut filled = HashSet::new();
    let is_copied = |table: &Entry| table.is_unlogged() && ours.counterpart(table).is_some_and(Entry::is_unlogged);
    let tables = theirs.entries.iter().filter(|entry| entry.is(&["TABLE"]) && !is_copied(entry));
    for name in tables.map(Entry::name).filter(|name| !fed.contains(name)) {
        let sql = "SELECT to_json(coalesce(pg_relation_size(to_regclass($1)), 0) > 0)";
        if subscriber.read(sql, &[name.as_str()]).await? {
            filled.insert(name);
        }
    }
    Ok(filled)
}

pub async fn follow(
    sink: &mut PostgresSink,
    (ours, theirs): (&Dump, &Dump),
    stage: Stage,
    outcome: &mut Outcome,
) -> Result<()> {
    let connections = Rc::clone(&sink.connections);
    let (subscriber, id) = (&connections.subscriber, connections.subscription.id.as_str());
    let (mut fed, mut mixed, mut needed) = (HashSet::new(), HashSet::new(), HashSet::new());
    let tables = ours.entries.iter().filter(|entry| entry.is(&["TABLE"]));
    let owners: HashMap<_, _> = tables.map(|entry| (entry.name(), &entry.0.owner)).collect();
    for (_, table) in sink.replica.tables.live() {
        fed.extend(tables_of(table));
        if tables_of(table).any(|member| owners.get(&member) != owners.get(&table.destination())) {
            mixed.extend(tables_of(table));
        }
        needed.extend(table.types.iter().map(|used| used.qualified_name()));
        let needs = table.needs.iter().filter(|need| need.kind != NeedKind::Extension);
        needed.extend(needs.map(|need| Quoted::qualified(&need.schema, &need.bare_name)));
    }

    sink.begin_for_ddl().await?;
    let sql = "SELECT state FROM pgcdc.objects WHERE subscription = $1::uuid";
    let record = subscriber.read::<Option<Record>>(sql, &[id]).await?.unwrap_or_else(|| {
        let own = theirs.entries.iter().filter(|entry| ours.counterpart(entry).is_none());
        Record { own: own.map(Entry::key).collect(), ..Record::default() }
    });
    let (lesser, filled) = (Owner::lesser(subscriber, None).await?, filled(subscriber, (ours, theirs), &fed).await?);
    sink.replica.forget_unused_objects(&connections).await?;
    subscriber.commit().await?;
    let is_denied_replica_role = subscriber.is_denied_replica_role();
    let comparison =
        Comparison { ours, theirs, stage, record, fed, mixed, needed, filled, lesser, is_denied_replica_role };

    let pinned = comparison.pinned();
    let stale: Vec<_> = comparison.stale(&pinned).into_iter().rev().collect();
    let removals = stale.iter().map(|entry| (format!("could not drop {}", entry.shown()), entry.removal()));
    let mut gone = HashSet::new();
    for (entry, removed) in stale.iter().zip(sink.run_each(removals.collect()).await?) {
        // What belongs to an object that stays is told of with that.
        let is_object = !entry.0.drop_stmt.is_empty();
        match removed {
            Err(error) if is_object => outcome.failures.push(format!("{error:#}")),
            _ if is_object && ours.counterpart(entry).is_none() => outcome.dropped.push(entry.shown()),
            _ => _ = gone.insert(entry.key()),
        }
    }

    let wanted = comparison.wanted(&gone, &pinned);
    let creations = wanted.iter().map(|(entry, sql)| (format!("could not make {}", entry.shown()), sql.clone()));
    let mut made = comparison.record.made.clone();
    made.retain(|key, _| !gone.contains(key));
    for ((entry, _), created) in wanted.iter().zip(sink.run_each(creations.collect()).await?) {
        match created {
            Ok(())
                if entry.is(&["VIEW", "MATERIALIZED VIEW", "RULE", "FUNCTION", "PROCEDURE", "POLICY"])
                    && (gone.contains(&entry.key()) || theirs.counterpart(entry).is_none()) =>
            {
                made.insert(entry.key(), entry.0.defn.clone());
                outcome.made += 1;
            }
            Ok(()) => outcome.made += 1,
            Err(error) => outcome.failures.push(format!("{error:#}")),
        }
    }
    let record = json!(Record { own: comparison.record.own.clone(), made }).to_string();
    let sql = "INSERT INTO pgcdc.objects VALUES ($1::uuid, $2::json)
               ON CONFLICT (subscription) DO UPDATE SET state = excluded.state";
    subscriber.fetch(sql, &[id, &record]).await
}
