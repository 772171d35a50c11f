//! The formats read back what was written, and survive any other bytes.

use pg_cdc_protocol::batch::{Batch, BatchWriter, Progress};
use pg_cdc_protocol::pgoutput::{Change, Message};
use pg_cdc_protocol::segment::{Command, Entry, Head, Relay, Segment};
use pg_cdc_protocol::{ArticleId, FormatError, Lsn, RelationId, Row, Transaction, Value, Xid};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const TRANSACTION: Transaction = Transaction { lsn: Lsn(0x30), xid: Xid(1 << 32 | 7), commit_time: -5 };

/// `None` is unchanged, `Some(None)` is NULL.
type OwnedValue = Option<Option<Vec<u8>>>;

fn borrowed(value: &OwnedValue) -> Value<'_> {
    match value {
        None => Value::Unchanged,
        Some(None) => Value::Null,
        Some(Some(text)) => Value::Text(text),
    }
}

fn every_entry<'a>(old: Row<'a>, new: Row<'a>) -> Vec<Entry<'a>> {
    let article = ArticleId(9);
    vec![
        Entry::Relay(Relay { first_time: -7, is_echo: false }),
        Entry::Relay(Relay { first_time: 7, is_echo: true }),
        Entry::Time(8),
        Entry::Transaction(TRANSACTION),
        Entry::Table(article, b"{}"),
        Entry::Command(article, Command::Insert(new)),
        Entry::Command(article, Command::Update(None, new)),
        Entry::Command(article, Command::Update(Some(old), new)),
        Entry::Command(article, Command::Delete(old)),
        Entry::Truncate(vec![article, ArticleId(10)]),
        Entry::Remove(article, "id < 5"),
        Entry::Attach(article, RelationId(16_384)),
        Entry::Partition(article, RelationId(u32::MAX)),
        Entry::Gap(article, "why"),
        Entry::Alter(article, "{}"),
        Entry::Tracer(7),
        Entry::Origin(b"pg_16384"),
        Entry::Ordinal(1 << 40),
        Entry::OldRow(old),
        Entry::Author("{}"),
        Entry::Seen("[]"),
        Entry::Commit,
    ]
}

fn segment_of(entries: &[Entry]) -> Segment {
    let mut segment = Segment::following(Head::default());
    entries.iter().for_each(|entry| segment.push(entry));
    segment
}

/// One of each kind that pgoutput sends.
const MESSAGES: [&[u8]; 6] = [
    b"B\0\0\0\0\0\0\0\x30\0\0\0\0\0\0\0\x05\0\0\0\x07",
    b"R\0\0\0\x07public\0t\0f\0\x02\x01id\0\0\0\0\x17\xff\xff\xff\xff\0v\0\0\0\0\x19\xff\xff\xff\xff",
    b"I\0\0\0\x07N\0\x02t\0\0\0\x011n",
    b"U\0\0\0\x07O\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x012u",
    b"D\0\0\0\x07K\0\x02t\0\0\0\x011n",
    b"T\0\0\0\x02\0\0\0\0\x07\0\0\0\x08",
];

/// Some bytes, each with what takes its place.
fn damage() -> impl Strategy<Value = Vec<(prop::sample::Index, u8)>> {
    vec((any::<prop::sample::Index>(), prop_oneof![any::<u8>(), Just(0xff), Just(0)]), 1..4)
}

fn damaged(whole: &[u8], damage: &[(prop::sample::Index, u8)]) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    damage.iter().for_each(|(place, byte)| *place.get_mut(&mut bytes) = *byte);
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_segment_reads_back(old in vec(any::<OwnedValue>(), 0..9), new in vec(any::<OwnedValue>(), 0..9)) {
        let (mut old_buffer, mut new_buffer) = (Vec::new(), Vec::new());
        let old_row = Row::encode(old.iter().map(borrowed), &mut old_buffer);
        let new_row = Row::encode(new.iter().map(borrowed), &mut new_buffer);
        prop_assert!(new_row.values().eq(new.iter().map(borrowed)));

        let entries = every_entry(old_row, new_row);
        let read = Segment::decode(&segment_of(&entries).encode())?;
        prop_assert_eq!(read.entries().collect::<Result<Vec<_>, _>>()?, entries);
        let lsn = TRANSACTION.lsn;
        prop_assert_eq!(read.after, Head { segments: 1, transactions: 1, commands: 9, complete_lsn: lsn, last_lsn: lsn, last_commit_time: -5 });
    }

    #[test]
    fn a_cut_off_segment_is_an_error(values in vec(any::<OwnedValue>(), 0..9), cut in any::<prop::sample::Index>()) {
        let mut buffer = Vec::new();
        let row = Row::encode(values.iter().map(borrowed), &mut buffer);
        let stored = segment_of(&every_entry(row, row)).encode();
        prop_assert!(Segment::decode(&stored[..cut.index(stored.len())]).is_err());
    }

    #[test]
    fn a_damaged_segment_is_an_error(values in vec(any::<OwnedValue>(), 0..9), damage in damage()) {
        let mut buffer = Vec::new();
        let row = Row::encode(values.iter().map(borrowed), &mut buffer);
        let stored = segment_of(&every_entry(row, row)).encode();
        let bytes = damaged(&stored, &damage);
        prop_assert_eq!(Segment::decode(&bytes).is_ok(), bytes == stored);
    }

    #[test]
    fn a_damaged_batch_is_an_error_or_has_whole_rows(damage in damage()) {
        let mut writer = BatchWriter::default();
        MESSAGES.iter().for_each(|message| writer.push(message));
        let bytes = damaged(&writer.finish(Progress { read_lsn: Lsn(1), recent_xid: Xid(3), releases_log: false }), &damage);
        for message in Batch::split(&bytes).flatten().flat_map(|batch| batch.messages()).flatten() {
            match message {
                Message::Change(_, Change::Insert(row) | Change::Update(_, row)) => prop_assert_eq!(row.values().count(), row.width()),
                Message::Truncate(relations) => prop_assert!(4 * relations.len() < bytes.len()),
                _ => {}
            }
        }
    }

    #[test]
    fn every_kind_of_message_is_read_whole_or_not_at_all(message in prop::sample::select(&MESSAGES[..]), cut in any::<prop::sample::Index>()) {
        prop_assert!(Message::parse(message).is_ok());
        prop_assert_eq!(Message::parse(&message[..cut.index(message.len())]), Err(FormatError::CutOff));
    }

    #[test]
    fn a_cut_off_message_is_an_error(text in vec(any::<u8>(), 0..40), cut in any::<prop::sample::Index>()) {
        let message = [b"I\0\0\0\x07N\0\x02nt", &(text.len() as u32).to_be_bytes()[..], &text].concat();
        let Message::Change(RelationId(7), Change::Insert(row)) = Message::parse(&message)? else {
            return Err(TestCaseError::fail("not the insert that was written"));
        };
        prop_assert!(row.values().eq([Value::Null, Value::Text(&text)]));
        prop_assert_eq!(Message::parse(&message[..cut.index(message.len())]), Err(FormatError::CutOff));
    }
}

#[test]
fn a_segment_of_a_later_release_is_named_as_such() {
    let mut stored = segment_of(&[Entry::Commit]).encode();
    stored[0] = 3;
    assert_eq!(Segment::decode(&stored), Err(FormatError::NewerVersion(3)));
}

#[test]
fn a_segment_that_claims_an_impossible_size_is_refused() {
    let mut stored = segment_of(&[Entry::Commit]).encode();
    stored[97..101].fill(0xff);
    let (sealed, sum) = stored.split_last_chunk_mut().unwrap();
    *sum = crc32fast::hash(sealed).to_be_bytes();
    assert_eq!(Segment::decode(&stored), Err(FormatError::CutOff));
}

#[test]
fn joined_batches_come_apart_again() {
    let progress = |lsn| Progress { read_lsn: Lsn(lsn), recent_xid: Xid(3), releases_log: lsn == 2 };
    let mut writer = BatchWriter::default();
    writer.push(b"C");
    let joined = [writer.finish(progress(1)), writer.finish(progress(2))].concat();

    let batches: Vec<_> = Batch::split(&joined).collect::<Result<_, _>>().unwrap();
    assert_eq!(batches.iter().map(|batch| batch.progress).collect::<Vec<_>>(), [progress(1), progress(2)]);
    assert_eq!(batches[0].messages().collect::<Vec<_>>(), [Ok(Message::Commit)]);
    assert!(batches[1].is_empty());
}
