//! The changes of a two-way subscription, whose rows the subscriber may have changed too.
//!
//! Their rows are locked and looked at, and the `Rule` says for each change whether it wins. The loser is kept in
//! `pgcdc.conflicts`. The subscriber's own changes get their versions a moment after they commit. So where they settle
//! conflicts, they are read again once ours are made and hold their locks, and if there are more, all is done anew.

use std::rc::Rc;

use foldhash::HashMap;
use pg_cdc_protocol::documents::KeyDigest;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{FormatError, RelationId, Row, Value};
use pgcdc_connection::Session;
use pgcdc_delivery::Manner;
use pgcdc_error::{Error, Result, SqlState, literal};
use uuid::Uuid;

use super::applier::Held;
use super::lookup::{Present, Probe, key_of, look_up};
use super::net::Merged;
use super::ordered::Pipeline;
use super::orphans::Touched;
use super::prepared::Prepared;
use crate::conflicts::{Conflict, Kind, Side};
use crate::two_way::{Decisions, RowVersion, Rule, Verdict, Versions};

/// What a change does to one key. One that changes a row's key is two of these.
#[derive(Clone, Copy)]
struct Effect<'a> {
    /// Among the keys of all the changes.
    place: usize,
    old: Option<Row<'a>>,
    new: Option<Row<'a>>,
}

/// One table's changes, while they are judged.
struct Contest<'c, 'a> {
    table: &'c Rc<Prepared>,
    rule: &'c Rule,
    subscription: &'c str,
    touched: &'c mut Touched<'a>,
    /// For each key, the row that the changes so far have left, and whether the subscriber had one to lock.
    present: Vec<Option<Present<'a>>>,
    is_locked: Vec<bool>,
    outcome: Outcome,
    /// A winning delete has found no row, so that only the table's lock can keep an earlier insert from coming late.
    needs_table: bool,
}

/// What is left to do once the changes have been sent.
#[derive(Default)]
pub struct Outcome {
    relation: RelationId,
    pub conflicts: Vec<Conflict>,
    /// For each key, on a node.
    digests: Vec<KeyDigest>,
    versions: Versions,
    decisions: Decisions,
    /// By place, the last change that has won.
    won: HashMap<usize, RowVersion>,
}

/// Puts right the `changes` of a table that has a key.
pub async fn settle<'a>(
    pipeline: &mut Pipeline<'a>,
    (table, changes): (&Rc<Prepared>, &mut [&mut Held<'a>]),
    (rule, subscription): (&Rule, &str),
    (merged, touched): (&'a Merged, &mut Touched<'a>),
) -> Result<Outcome> {
    let (effects, probes) = effects(table, changes, merged)?;
    let mut outcome = Outcome { relation: RelationId(table.destination.oid), ..Outcome::default() };
    if let Some(time) = changes.last().map(|last| last.stamp.transaction.commit_time).filter(|_| rule.is_by_time) {
        Versions::await_time(pipeline.as_agent().await?, time).await?;
    }
    let present = look_up(pipeline, table, &probes, merged).await?;
    if let Some(sender) = &rule.sender {
        let digester = table.destination.digester();
        let digest = |probe: &Probe| digester.digest(|place| probe.row.values().nth(place).unwrap_or(Value::Null));
        outcome.digests = probes.iter().filter_map(digest).collect();
        let differs = probes
            .iter()
            .zip(&present)
            .any(|(probe, found)| found.as_ref().map(|it| it.row) != probe.is_there.then_some(probe.row));
        let subscriber = pipeline.as_agent().await?;
        if differs && rule.needs_all_versions() {
            Versions::await_own_briefly(subscriber).await?;
        }
        outcome.versions = Versions::read(subscriber, outcome.relation, &outcome.digests).await?;
        refuse_unmigrated((table, changes), (rule, subscription), &outcome.versions)?;
        if changes.iter().any(|change| change.manner.is_decided()) {
            outcome.decisions = Decisions::read(subscriber, sender, outcome.relation, &outcome.digests).await?;
        }
    }

    let is_locked = present.iter().map(Option::is_some).collect();
    let mut contest = Contest { table, rule, subscription, touched, present, is_locked, outcome, needs_table: false };
    for (change, effects) in changes.iter_mut().zip(effects) {
        contest.judge(change, effects)?;
    }
    if contest.needs_table {
        pipeline.as_agent().await?.run(&format!("LOCK {} IN SHARE ROW EXCLUSIVE MODE", table.destination.rows)).await?;
    }
    Ok(contest.outcome)
}

/// The same as `Touched::note` for a change to a table that has no key, whose old row is the subscriber's.
pub fn note_keyless<'a>(change: &Held<'a>, (merged, touched): (&'a Merged, &mut Touched<'a>)) {
    let (old, new) = match change.command {
        Command::Insert(new) => (None, Some(new)),
        Command::Update(old, new) => (old, Some(old.map_or(new, |old| whole(new, old, merged)))),
        Command::Delete(old) => (Some(old), None),
    };
    touched.note(&change.table, old, new);
}

/// For a table that has no key. Its rows cannot be told apart, so they have no versions, and no rule applies.
pub async fn check_keyless<'a>(
    pipeline: &mut Pipeline<'a>,
    (table, changes): (&Rc<Prepared>, &[&mut Held<'a>]),
    rule: (&Rule, &str),
) -> Result<()> {
    let versions = Versions::read(pipeline.as_agent().await?, RelationId(table.destination.oid), &[]).await?;
    refuse_unmigrated((table, changes), rule, &versions)
}

fn refuse_unmigrated(
    (table, changes): (&Prepared, &[&mut Held]),
    (rule, subscription): (&Rule, &str),
    versions: &Versions,
) -> Result<()> {
    let lacks_columns = table.adapter.is_some() || !table.destination.extra_names.is_empty();
    let is_unmigrated = |change: &&mut Held| {
        change.manner != Manner::Overwrite
            && !matches!(change.command, Command::Delete(_))
            && rule.misses_migration(&change.stamp, table.destination.source(), &versions.table, lacks_columns)
    };
    if !changes.iter().any(is_unmigrated) {
        return Ok(());
    }
    let message = "conflict: a row was written without a migration that has given the table other values";
    Err(Error::new(&SqlState::DATA_EXCEPTION, message).remedy(format!(
        "Stop the other nodes' writes to the table until they have the migration. CALL cdc.resume_subscription({}, \
         on_conflict => 'overwrite') takes this transaction's rows as they are, for you to correct on the node that \
         migrated.",
        literal(subscription)
    )))
}

/// A change's effect on its row's key, and on a new key if it gives it one.
type Effects<'a> = (Effect<'a>, Option<Effect<'a>>);

/// Those of each change, and for each key what the first change to it expects.
fn effects<'a>(
    table: &Prepared,
    changes: &[&mut Held<'a>],
    merged: &'a Merged,
) -> Result<(Vec<Effects<'a>>, Vec<Probe<'a>>)> {
    let (mut places, mut probes) = (HashMap::default(), Vec::new());
    let mut effect = |row: Row<'a>, old: Option<Row<'a>>, new| {
        let place = *places.entry(key_of(table, row)).or_insert(probes.len());
        if place == probes.len() {
            probes.push(Probe { row, is_there: old.is_some() });
        }
        Effect { place, old, new }
    };
    let of_change = |change: &&mut Held<'a>| match (change.command, change.old_row) {
        (Command::Insert(new), _) => Ok((effect(new, None, Some(new)), None)),
        (Command::Delete(_), Some(old)) => Ok((effect(old, Some(old), None), None)),
        (Command::Update(former, new), Some(old)) => {
            let new = whole(new, old, merged);
            Ok(match former.is_none() || key_of(table, old) == key_of(table, new) {
                true => (effect(old, Some(old), Some(new)), None),
                false => (effect(old, Some(old), None), Some(effect(new, None, Some(new)))),
            })
        }
        (_, None) => Err(FormatError::Malformed("a two-way change lacks its old row".into())),
    };
    let effects = changes.iter().map(of_change).collect::<Result<_, _>>()?;
    Ok((effects, probes))
}

/// An update's `new` row, with the large values that it has left alone.
fn whole<'a>(new: Row<'a>, old: Row<'a>, merged: &'a Merged) -> Row<'a> {
    if new.values().all(|value| value != Value::Unchanged) {
        return new;
    }
    Row::encode(new.values().zip(old.values()).map(|(new, old)| new.or(old)), merged.alloc(Vec::new()))
}

/// For a change that has met another row's unique value, or that finds no row in a table without a key.
pub fn refused<'a>(change: &Held<'a>, table: &Prepared, conflict: Kind, merged: &'a Merged) -> Conflict {
    let (Command::Insert(row) | Command::Update(_, row) | Command::Delete(row)) = change.command;
    let (row, destination) =
        (Present::from(change.old_row.map_or(row, |old| whole(row, old, merged))), &table.destination);
    Conflict {
        table_name: destination.shown(),
        key: Some(row.key(destination)),
        conflict,
        lsn: Some(change.stamp.transaction.lsn),
        winner: Side::Subscriber,
        losing_row: (!matches!(change.command, Command::Delete(_))).then(|| row.values(destination)),
        winning_row: None,
    }
}

impl<'a> Contest<'_, 'a> {
    /// Leaves the change as it is unless it meets a conflict. Then it becomes whatever makes the winner the row.
    fn judge(&mut self, change: &mut Held<'a>, (first, second): Effects<'a>) -> Result<()> {
        if let Some((old, Effect { place, .. })) = first.old.zip(second) {
            // A key that is only spelt otherwise now has found its own row.
            self.present[place].take_if(|found| key_of(self.table, found.row) == key_of(self.table, old));
        }
        let (old, new) = (first.old, second.unwrap_or(first).new);
        let (first, second) =
            (self.decide(change, first)?, second.map(|effect| self.decide(change, effect)).transpose()?);
        if first.1 || second.is_some_and(|(_, is_conflict)| is_conflict) {
            let (before, command) = match second {
                Some((command, _)) => {
                    self.touched.note(self.table, old, None);
                    self.touched.note(self.table, None, new);
                    (first.0, command)
                }
                None => (None, first.0),
            };
            (change.before, change.command, change.is_left_out) =
                (before, command.unwrap_or(change.command), command.is_none());
        } else {
            self.touched.note(self.table, old, new);
        }
        Ok(())
    }

    /// The command that has this effect if it wins, and whether there was a conflict.
    fn decide(
        &mut self,
        change: &mut Held<'a>,
        Effect { place, old, new }: Effect<'a>,
    ) -> Result<(Option<Command<'a>>, bool)> {
        let (destination, Outcome { conflicts, digests, versions, decisions, won, .. }) =
            (&self.table.destination, &mut self.outcome);
        let (found, digest) = (self.present[place].take(), digests.get(place).copied());
        let is_as_expected = found.as_ref().map(|found| found.row) == old;
        let known = (digest.map_or(&[][..], |digest| versions.of_row(digest)), &versions.table[..]);
        let source = destination.source();
        let mut verdict = self.rule.judge(&change.stamp, source, known, is_as_expected);
        let is_conflict = !is_as_expected || verdict != Verdict::Wins;
        if is_conflict {
            let kind = Kind::of(old.is_some(), new.is_some(), found.is_some());
            // A person settles only what the rule leaves open, since the other direction goes by the rule.
            if verdict == Verdict::Stops {
                let stop = |error| Err(destination.blame(error, old.or(new)));
                verdict = match change.manner {
                    Manner::Overwrite => Verdict::Wins,
                    Manner::Keep => Verdict::Loses,
                    _ => return stop(unsettled(kind, self.rule, self.subscription)),
                };
                if digest.is_some_and(|key| decisions.clash_with(verdict, &change.stamp, source, key)) {
                    return stop(clash(kind, verdict, self.subscription));
                }
            }
            let ours = found.as_ref().map(|found| found.values(destination));
            let theirs = new.map(|new| Present::from(new).values(destination));
            let (winner, losing_row, winning_row) = if verdict == Verdict::Wins {
                (Side::Publisher, ours, theirs)
            } else {
                (Side::Subscriber, theirs, ours)
            };
            let (table_name, lsn) = (destination.shown(), Some(change.stamp.transaction.lsn));
            let key = old.or(new).map(|row| Present::from(row).key(destination));
            conflicts.push(Conflict { table_name, key, conflict: kind, lsn, winner, losing_row, winning_row });
        }
        if verdict == Verdict::Loses {
            self.present[place] = found;
            return Ok((None, true));
        }

        if let Some((digest, node)) = digest.zip(self.rule.sender.as_ref()).filter(|_| self.rule.records_versions) {
            let (key, node, it) = (Uuid::from_bytes(digest), node.clone(), change.stamp.transaction);
            won.insert(place, RowVersion { key, node, lsn: it.lsn, xid: it.xid, time: it.commit_time });
        }
        if new.is_none() && !self.is_locked[place] && self.rule.needs_all_versions() {
            // The row that an earlier change inserts locks its key, unless the two are merged away.
            self.needs_table |= found.is_none();
            (self.is_locked[place], change.manner) =
                (true, if change.manner == Manner::Merged { Manner::Ordered } else { change.manner });
        }
        if is_conflict {
            self.touched.note(self.table, found.as_ref().map(|found| found.row), new);
        }
        let extras = found.as_ref().map(|found| Rc::clone(&found.extras)).unwrap_or_default();
        self.present[place] = new.map(|row| Present { row, extras });
        let command = match (found, new) {
            (Some(_), Some(new)) => Some(Command::Update(None, new)),
            (None, Some(new)) => Some(Command::Insert(new)),
            (found, None) => found.map(|found| Command::Delete(found.row)),
        };
        Ok((command, is_conflict))
    }
}

fn conflict(kind: Kind) -> Error {
    let (code, message) = match kind {
        Kind::InsertExists | Kind::UpdateExists => {
            (SqlState::UNIQUE_VIOLATION, "the subscriber has a row with the key to insert")
        }
        Kind::UpdateDiffers => (SqlState::NO_DATA_FOUND, "the row to update has other values on the subscriber"),
        Kind::DeleteDiffers => (SqlState::NO_DATA_FOUND, "the row to delete has other values on the subscriber"),
        Kind::UpdateMissing => (SqlState::NO_DATA_FOUND, "the row to update is not on the subscriber"),
        Kind::DeleteMissing => (SqlState::NO_DATA_FOUND, "the row to delete is not on the subscriber"),
    };
    Error::new(&code, format!("conflict: {message}"))
}

fn resume(subscription: &str, choice: &str) -> String {
    format!("CALL cdc.resume_subscription({}, on_conflict => '{choice}')", literal(subscription))
}

fn unsettled(kind: Kind, rule: &Rule, subscription: &str) -> Error {
    let cause = match rule.is_by_time {
        true => "No change that is on record explains that, so the rule cannot settle it.",
        false => "Both ends have changed it, and they have no rule for that in common.",
    };
    conflict(kind).remedy(format!(
        "{cause} {} lets the publisher's rows win in this transaction, and {} the subscriber's. If the subscription in \
         the other direction has stopped too, make the opposite choice there.",
        resume(subscription, "overwrite"),
        resume(subscription, "keep")
    ))
}

fn clash(kind: Kind, verdict: Verdict, subscription: &str) -> Error {
    let (winner, opposite) = if verdict == Verdict::Wins { ("subscriber", "keep") } else { ("publisher", "overwrite") };
    conflict(kind).remedy(format!(
        "In the other direction the {winner}'s row has won, so this choice could leave the nodes different. {} agrees \
         with that. If the other direction has stopped with this message too, change only one, and resume the other. \
         If both choices are refused here, skip the transaction, and run pgcdc validate --repair on this publisher.",
        resume(subscription, opposite)
    ))
}

impl Outcome {
    /// Fails if the changes were judged without some of the versions, and records those of the winners.
    pub async fn confirm(self, subscriber: &Session, rule: &Rule) -> Result<()> {
        let now = match rule.needs_all_versions() && !rule.is_sender_main && !self.digests.is_empty() {
            true => Versions::read(subscriber, self.relation, &self.digests).await?,
            false => Versions::default(),
        };
        // Cleanup removes some meanwhile.
        let is_new = |version: &RowVersion| !self.versions.of_row(version.key.into_bytes()).contains(version);
        if now.rows.iter().any(is_new) {
            return Err(Error::restart("the subscriber has changed a row at the same time"));
        }
        Versions::add(subscriber, self.relation, &Vec::from_iter(self.won.into_values()), rule.is_sender_main).await
    }
}
