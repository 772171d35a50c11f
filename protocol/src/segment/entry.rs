//! The entries of a segment. Each is a tag byte and its fields.

use crate::wire::{Cursor, put_counted};
use crate::{ArticleId, FormatError, Lsn, RelationId, Row, Table, Transaction, Xid};

/// One step of a publication's stream.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Entry<'a> {
    /// The transaction that starts next is an agent's, which has brought it from another publisher.
    Relay(Relay),
    /// History dates the transaction that starts next so, and not as it was logged. Those times never fall.
    Time(i64),
    /// What follows belongs to this transaction. A segment that continues one repeats it.
    Transaction(Transaction),
    /// The shape of an article's rows from here on, as a [`Table`] in JSON.
    Table(ArticleId, &'a [u8]),
    /// A row changed.
    Command(ArticleId, Command<'a>),
    /// One statement emptied these articles.
    Truncate(Vec<ArticleId>),
    /// The article lost the rows that meet this SQL condition, with a partition.
    Remove(ArticleId, &'a str),
    /// The article has got the rows of this partition, which must be copied.
    Attach(ArticleId, RelationId),
    /// The article's next commands are for rows of this partition. Each segment repeats it.
    Partition(ArticleId, RelationId),
    /// The WAL does not tell how the article's rows changed here, for this reason. It must be copied again.
    Gap(ArticleId, &'a str),
    /// The article has a new definition, or has left. This is a [`SchemaChange`](crate::documents::SchemaChange) in
    /// JSON.
    Alter(ArticleId, &'a str),
    /// A tracer token, which changes nothing.
    Tracer(u64),
    /// A detail: the transaction was replayed from the replication origin of this name. Each segment repeats it.
    Origin(&'a [u8]),
    /// A detail: the next change is at this place in its transaction, as `seqval` in history. Later ones count on from
    /// it.
    Ordinal(u64),
    /// A detail: the whole row that the next command updates or deletes. It has the large values that an update leaves
    /// alone.
    OldRow(Row<'a>),
    /// Who made the transaction, as an [`Author`](crate::documents::Author) in JSON. Only its end follows.
    Author(&'a str),
    /// With this echo, the publisher has got so much of other nodes' changes: a
    /// [`VersionVector`](crate::documents::VersionVector) in JSON.
    Seen(&'a str),
    /// The transaction ends.
    Commit,
}

/// What an agent says of a transaction that it applies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relay {
    /// When the earliest of its changes was committed where it was made, in microseconds since 2000.
    pub first_time: i64,
    /// It came by a two-way subscription, so no other may send it on.
    pub is_echo: bool,
}

/// What to do to a row. An old row holds the key's values, or all of them where there is no key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Command<'a> {
    /// The new row.
    Insert(Row<'a>),
    /// The old row, unless the new one holds the same key; and the new row.
    Update(Option<Row<'a>>, Row<'a>),
    /// The old row.
    Delete(Row<'a>),
}

impl Command<'_> {
    /// The bytes that its rows take.
    pub fn size(&self) -> usize {
        match self {
            Self::Insert(row) | Self::Delete(row) | Self::Update(None, row) => row.size(),
            Self::Update(Some(old), new) => old.size() + new.size(),
        }
    }

    /// Whether a key that the table had may be gone after it. Without a key, any update counts.
    pub fn removes_key(&self) -> bool {
        matches!(self, Self::Update(Some(_), _) | Self::Delete(_))
    }
}

impl Table {
    /// The form in which [`Entry::Table`] holds it.
    pub fn encode(&self) -> Result<Vec<u8>, FormatError> {
        serde_json::to_vec(self).map_err(malformed)
    }

    /// Reads that form.
    pub fn decode(bytes: &[u8]) -> Result<Self, FormatError> {
        serde_json::from_slice(bytes).map_err(malformed)
    }
}

impl<'a> Entry<'a> {
    pub(super) fn put(&self, out: &mut Vec<u8>) {
        let mut start = |tag, number: u32| {
            out.push(tag);
            out.extend(number.to_be_bytes());
        };
        match self {
            Self::Relay(Relay { first_time, is_echo }) => {
                out.push(if *is_echo { b'E' } else { b'F' });
                out.extend(first_time.to_be_bytes());
            }
            Self::Time(time) => {
                out.push(b'H');
                out.extend(time.to_be_bytes());
            }
            Self::Transaction(transaction) => {
                out.push(b'B');
                for field in [transaction.lsn.0, transaction.xid.0, transaction.commit_time.cast_unsigned()] {
                    out.extend(field.to_be_bytes());
                }
            }
            Self::Table(article, description) => {
                start(b'R', article.0);
                put_counted(out, description);
            }
            Self::Command(article, command) => {
                let (tag, old, new) = match *command {
                    Command::Insert(new) => (b'I', None, Some(new)),
                    Command::Update(None, new) => (b'U', None, Some(new)),
                    Command::Update(old, new) => (b'K', old, Some(new)),
                    Command::Delete(old) => (b'D', Some(old), None),
                };
                start(tag, article.0);
                old.iter().chain(&new).for_each(|row| row.put(out));
            }
            Self::Truncate(articles) => {
                start(b'T', articles.len() as u32);
                out.extend(articles.iter().flat_map(|article| article.0.to_be_bytes()));
            }
            Self::Remove(article, text) | Self::Gap(article, text) | Self::Alter(article, text) => {
                let tag = match self {
                    Self::Remove(..) => b'P',
                    Self::Gap(..) => b'G',
                    _ => b'A',
                };
                start(tag, article.0);
                put_counted(out, text.as_bytes());
            }
            Self::Attach(article, partition) | Self::Partition(article, partition) => {
                start(if matches!(self, Self::Attach(..)) { b'J' } else { b'L' }, article.0);
                out.extend(partition.0.to_be_bytes());
            }
            Self::Tracer(number) | Self::Ordinal(number) => {
                out.push(if matches!(self, Self::Tracer(_)) { b'M' } else { b'N' });
                out.extend(number.to_be_bytes());
            }
            Self::Origin(name) => {
                out.push(b'O');
                put_counted(out, name);
            }
            Self::OldRow(row) => {
                out.push(b'W');
                row.put(out);
            }
            Self::Author(json) | Self::Seen(json) => {
                out.push(if matches!(self, Self::Author(_)) { b'Y' } else { b'V' });
                put_counted(out, json.as_bytes());
            }
            Self::Commit => out.push(b'C'),
        }
    }

    pub(super) fn parse(cursor: &mut Cursor<'a>) -> Result<Self, FormatError> {
        let article = |cursor: &mut Cursor| cursor.u32().map(ArticleId);
        let text = |cursor: &mut Cursor<'a>| str::from_utf8(cursor.counted()?).map_err(malformed);
        Ok(match cursor.u8()? {
            tag @ (b'E' | b'F') => Self::Relay(Relay { first_time: cursor.u64()?.cast_signed(), is_echo: tag == b'E' }),
            b'H' => Self::Time(cursor.u64()?.cast_signed()),
            b'V' => Self::Seen(text(cursor)?),
            b'B' => Self::Transaction(Transaction {
                lsn: Lsn(cursor.u64()?),
                xid: Xid(cursor.u64()?),
                commit_time: cursor.u64()?.cast_signed(),
            }),
            b'R' => Self::Table(article(cursor)?, cursor.counted()?),
            b'I' => Self::Command(article(cursor)?, Command::Insert(Row::parse(cursor)?)),
            b'U' => Self::Command(article(cursor)?, Command::Update(None, Row::parse(cursor)?)),
            b'K' => Self::Command(article(cursor)?, Command::Update(Some(Row::parse(cursor)?), Row::parse(cursor)?)),
            b'D' => Self::Command(article(cursor)?, Command::Delete(Row::parse(cursor)?)),
            b'T' => Self::Truncate((0..cursor.u32()?).map(|_| article(cursor)).collect::<Result<_, _>>()?),
            b'P' => Self::Remove(article(cursor)?, text(cursor)?),
            b'J' => Self::Attach(article(cursor)?, RelationId(cursor.u32()?)),
            b'L' => Self::Partition(article(cursor)?, RelationId(cursor.u32()?)),
            b'G' => Self::Gap(article(cursor)?, text(cursor)?),
            b'A' => Self::Alter(article(cursor)?, text(cursor)?),
            b'M' => Self::Tracer(cursor.u64()?),
            b'O' => Self::Origin(cursor.counted()?),
            b'N' => Self::Ordinal(cursor.u64()?),
            b'W' => Self::OldRow(Row::parse(cursor)?),
            b'Y' => Self::Author(text(cursor)?),
            b'C' => Self::Commit,
            tag => return Err(FormatError::UnknownTag { what: "queue entry", tag }),
        })
    }
}

fn malformed(error: impl ToString) -> FormatError {
    FormatError::Malformed(error.to_string())
}
