//! The proof that the changes which were applied `ahead` are the first ones of the transaction that committed. No I/O.

use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};

use foldhash::HashMap;
use pg_cdc_protocol::ArticleId;
use pg_cdc_protocol::segment::Entry;
use pgcdc_error::{Error, Result};

/// A hash of commands, in their order, each with the description of its table. Its keys are random, so nobody can
/// write rows that pass for others.
pub struct Digest {
    keys: RandomState,
    hasher: DefaultHasher,
    descriptions: HashMap<ArticleId, u64>,
    commands: u64,
}

impl Default for Digest {
    fn default() -> Self {
        Self::with(RandomState::new())
    }
}

impl Digest {
    fn with(keys: RandomState) -> Self {
        Self { hasher: keys.build_hasher(), keys, descriptions: HashMap::default(), commands: 0 }
    }

    pub fn commands(&self) -> u64 {
        self.commands
    }

    pub fn articles(&self) -> impl Iterator<Item = ArticleId> {
        self.descriptions.keys().copied()
    }

    /// It fails at an entry that changes more than a row, or ends the transaction.
    pub fn add(&mut self, entry: &Entry) -> Result<()> {
        match entry {
            Entry::Table(id, description) => _ = self.descriptions.insert(*id, self.keys.hash_one(description)),
            Entry::Command(id, command) => {
                (id, self.descriptions.get(id), command).hash(&mut self.hasher);
                self.commands += 1;
            }
            Entry::Relay(_) | Entry::Time(_) | Entry::Transaction(_) | Entry::Partition(..) | Entry::Tracer(_) => {}
            Entry::Origin(_) | Entry::Ordinal(_) | Entry::OldRow(_) => {}
            Entry::Truncate(_) | Entry::Remove(..) | Entry::Attach(..) | Entry::Gap(..) | Entry::Alter(..) => {
                return Err(Error::restart("a transaction does more than change rows"));
            }
            Entry::Seen(_) | Entry::Author(_) | Entry::Commit => return Err(differs()),
        }
        Ok(())
    }
}

/// The start of a transaction in the stream, for as long as the subscriber already has its changes.
pub struct Overlap {
    applied: Digest,
    committed: Digest,
}

impl Overlap {
    /// `described` are the tables that the stream need not describe again.
    pub fn new<'d>(applied: Digest, described: impl Iterator<Item = (ArticleId, &'d [u8])>) -> Result<Self> {
        let mut committed = Digest::with(applied.keys.clone());
        described.map(|(id, description)| Entry::Table(id, description)).try_for_each(|entry| committed.add(&entry))?;
        Ok(Self { applied, committed })
    }

    /// Takes the stream's next entry. True if the overlap ends with it.
    pub fn pass(&mut self, entry: &Entry) -> Result<bool> {
        let Self { applied, committed } = self;
        committed.add(entry)?;
        match committed.commands == applied.commands {
            true if committed.hasher.finish() != applied.hasher.finish() => Err(differs()),
            is_over => Ok(is_over),
        }
    }
}

fn differs() -> Error {
    Error::restart("a transaction has committed other changes than were applied ahead")
}
