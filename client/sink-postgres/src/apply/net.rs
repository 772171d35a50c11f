//! The net effect of one table's commands.
//!
//! Each row is followed through the commands, by its key or, without one, by all its values. What is left of its *life*
//! is the first command, which says what the subscriber must have had, and the last, which says what it must have now.
//!
//! The effect is applied as deletes, then updates, then inserts. A delete only frees the values of a unique index, and
//! an insert brings final ones, so neither can meet a conflict that the publisher did not. Updates can, among
//! themselves. So a *stretch* of commands ends before one that changes a key, or that takes back a value which the
//! stretch may have put in a second unique index.

use foldhash::HashMap;
use pg_cdc_protocol::segment::Command;
use pg_cdc_protocol::{Row, Value};
use typed_arena::Arena;

use super::statements::identifying_row;

/// Holds the rows that are put together from several commands.
pub type Merged = Arena<Vec<u8>>;

/// How a table's rows are told apart. Both lists have an entry for each column.
pub struct Identity {
    pub has_key: bool,
    pub identifies: Vec<bool>,
    /// In a unique or exclusion index other than the key's.
    pub is_constrained: Vec<bool>,
    /// No row is followed past its first command, since the subscriber must check each of its versions.
    pub keeps_versions: bool,
}

/// Each list is in the order in which its rows were first touched.
#[derive(Debug, Default, PartialEq)]
pub struct Net<'a> {
    /// The length of the stretch.
    pub commands: usize,
    pub deletes: Vec<Command<'a>>,
    /// The deletes of keys that came and went. Their inserts would have failed if the subscriber had such a row.
    pub passing: Vec<Command<'a>>,
    pub updates: Vec<Command<'a>>,
    pub inserts: Vec<Command<'a>>,
}

/// Places in the stretch.
struct Life {
    first: usize,
    last: usize,
    /// Another life whose row has the same values now.
    equal: Option<usize>,
}

struct Reducer<'r, 'a> {
    identity: &'r Identity,
    commands: &'r [Command<'a>],
    /// For each command that has been taken, the one before it in its life.
    earlier: Vec<Option<usize>>,
    lives: Vec<Life>,
    /// The lives that have not ended, by the encoded values that identify their rows.
    living: HashMap<Vec<u8>, usize>,
    key: Vec<u8>,
}

impl<'a> Net<'a> {
    /// Reduces the longest stretch that `commands` start with, which may be empty.
    pub fn of(commands: &[Command<'a>], identity: &Identity, merged: &'a Merged) -> Self {
        let (earlier, lives, living, key) = Default::default();
        let mut reducer = Reducer { identity, commands, earlier, lives, living, key };
        let mut net =
            Self { commands: (0..commands.len()).take_while(|&at| reducer.take(at)).count(), ..Self::default() };
        for &Life { first, last, .. } in &reducer.lives {
            match (commands[first], commands[last]) {
                (Command::Insert(_), Command::Delete(_)) if !identity.has_key => {}
                (Command::Insert(_), Command::Delete(_)) => net.passing.push(commands[last]),
                (was, Command::Delete(_)) => net.deletes.push(Command::Delete(identifying_row(was))),
                (Command::Update(old, _), _) => net.updates.push(Command::Update(old, reducer.row_after(last, merged))),
                _ => net.inserts.push(Command::Insert(reducer.row_after(last, merged))),
            }
        }
        net
    }
}

impl<'a> Reducer<'_, 'a> {
    /// False where the command cannot join those before it.
    fn take(&mut self, at: usize) -> bool {
        let (command, has_key) = (self.commands[at], self.identity.has_key);
        self.set_key(identifying_row(command).values());
        let found = self.living.get(&self.key).copied();
        let life = match command {
            Command::Update(..) | Command::Delete(_) if found.is_some() && self.identity.keeps_versions => {
                return false;
            }
            Command::Insert(_) | Command::Update(Some(_), _) if has_key && (found.is_some() || is_update(command)) => {
                return false;
            }
            Command::Update(old, new) if self.overtakes(found, old, new) => return false,
            Command::Delete(_) if found.is_some() && self.identity.is_constrained.contains(&true) => return false,
            Command::Insert(_) => None,
            Command::Update(..) | Command::Delete(_) => found,
        };

        self.earlier.push(life.map(|life| self.lives[life].last));
        let life = life.unwrap_or_else(|| {
            self.lives.push(Life { first: at, last: at, equal: None });
            self.lives.len() - 1
        });
        self.lives[life].last = at;
        match command {
            Command::Update(None, _) if found.is_some() => {}
            Command::Insert(_) | Command::Update(None, _) => self.enter(life),
            Command::Delete(_) => self.leave(life),
            Command::Update(Some(old), new) => {
                self.leave(life);
                self.set_key(new.values().zip(old.values()).map(|(new, old)| new.or(old)));
                self.enter(life);
            }
        }
        true
    }

    /// Whether a constrained value would move out of its turn. Only updates by key are applied in their order.
    fn overtakes(&self, life: Option<usize>, old: Option<Row>, new: Row) -> bool {
        let is_constrained = &self.identity.is_constrained;
        let life = life.map(|life| &self.lives[life]);
        if !is_constrained.contains(&true) {
            return false;
        }
        old.or(life.map(|life| identifying_row(self.commands[life.last]))).is_some_and(|old| {
            let mut columns = old.values().zip(new.values()).zip(is_constrained);
            columns.any(|((old, new), &is_constrained)| is_constrained && new.or(old) != old)
        })
    }

    fn set_key<'v>(&mut self, values: impl Iterator<Item = Value<'v>>) {
        Row::encode(self.identity.pick(values), &mut self.key);
    }

    fn enter(&mut self, life: usize) {
        self.lives[life].equal = self.living.insert(self.key.clone(), life);
    }

    fn leave(&mut self, life: usize) {
        match self.lives[life].equal.take() {
            Some(equal) => self.living.insert(self.key.clone(), equal),
            None => self.living.remove(&self.key),
        };
    }

    /// A row with each large value that its last command left alone taken from the latest that has it.
    fn row_after(&self, last: usize, merged: &'a Merged) -> Row<'a> {
        let mut rows =
            std::iter::successors(Some(last), |&at| self.earlier[at]).flat_map(|at| match self.commands[at] {
                Command::Update(old, new) => [Some(new), old],
                command => [Some(identifying_row(command)), None],
            });
        let row = rows.next().flatten().unwrap_or(identifying_row(self.commands[last]));
        if row.values().all(|value| value != Value::Unchanged) {
            return row;
        }
        let mut values: Vec<_> = row.values().collect();
        for earlier in rows.flatten() {
            values.iter_mut().zip(earlier.values()).for_each(|(value, was)| *value = value.or(was));
        }
        Row::encode(values, merged.alloc(Vec::new()))
    }
}

impl Identity {
    /// The values that identify a row.
    pub fn pick<'v>(&self, values: impl Iterator<Item = Value<'v>>) -> impl Iterator<Item = Value<'v>> {
        let width = self.identifies.iter().rposition(|&identifies| identifies).map_or(0, |last| last + 1);
        self.identifies[..width].iter().zip(values).filter(|(identifies, _)| **identifies).map(|(_, value)| value)
    }
}

fn is_update(command: Command) -> bool {
    matches!(command, Command::Update(..))
}
