//! Large transactions, from the blocks in which they are decoded to one whole at their commit.
//!
//! Each has a file of LZ4 frames in the slot's folder, where PostgreSQL would otherwise spill it. So ingest gets it like any other
//! transaction, but the work of printing has been done while it ran. For as long as it runs, its changes are also sent
//! *ahead*, for subscribers to start on. Nothing relies on those: see `client/delivery/src/ahead.rs`.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::PathBuf;

use lz4_flex::frame::{BlockSize, FrameDecoder, FrameEncoder, FrameInfo};
use pg_cdc_protocol::Value;
use pg_cdc_protocol::pgoutput::encode;

use crate::postgres::output::{Commit, Event};

pub struct Spools {
    folder: PathBuf,
    transactions: HashMap<u32, Spool>,
    /// The transaction whose block is being decoded, and its file from the block's first message on.
    block: (u32, Option<FrameEncoder<File>>),
}

struct Spool {
    has_file: bool,
    /// Whether all of it so far has been sent ahead, and the next change may be.
    goes_ahead: bool,
}

impl Spools {
    pub fn new(folder: PathBuf) -> Self {
        Self { folder, transactions: HashMap::new(), block: (0, None) }
    }

    /// Turns an event into any number of messages for ingest.
    pub fn take(&mut self, event: Event, send: &mut impl FnMut(&[u8])) -> io::Result<()> {
        match event {
            Event::Message(message) => send(message),
            Event::StreamStart { xid, is_running } => {
                self.transactions.entry(xid).or_insert(Spool { has_file: false, goes_ahead: true }).goes_ahead &=
                    is_running;
                self.block = (xid, None);
            }
            Event::StreamMessage { subxid, message } => self.append(subxid, message, send)?,
            Event::StreamStop => {
                if let Some(file) = self.block.1.take() {
                    file.finish()?;
                    send(encode::AHEAD_END);
                }
            }
            Event::StreamAbort { xid, subxid } if subxid != xid => {
                if let Some(spool) = self.transactions.get_mut(&xid).filter(|spool| spool.has_file) {
                    spool.goes_ahead = false;
                    send(&encode::withdraw(xid));
                }
            }
            Event::StreamAbort { xid, .. } => self.end(xid, None, send)?,
            Event::StreamCommit(commit) => self.end(commit.xid, Some(commit), send)?,
        }
        Ok(())
    }

    fn path(&self, xid: u32) -> PathBuf {
        self.folder.join(format!("xid-{xid}.spool"))
    }

    fn append(&mut self, subxid: u32, message: &[u8], send: &mut impl FnMut(&[u8])) -> io::Result<()> {
        let xid = self.block.0;
        let is_first = self.block.1.is_none();
        if is_first {
            let file = File::options().append(true).create(true).open(self.path(xid))?;
            let format = FrameInfo::new().block_size(BlockSize::Max256KB).block_checksums(true);
            self.block.1 = Some(FrameEncoder::with_frame_info(format, file));
        }
        let (Some(file), Some(spool)) = (&mut self.block.1, self.transactions.get_mut(&xid)) else {
            return Err(io::Error::other("a change is outside any block"));
        };
        for part in [&subxid.to_ne_bytes(), &(message.len() as u32).to_ne_bytes(), message] {
            file.write_all(part)?;
        }
        // A huge row is not worth copying through every process twice.
        (spool.has_file, spool.goes_ahead) = (true, spool.goes_ahead && message.len() < Value::HUGE);
        if spool.goes_ahead {
            if is_first {
                send(&encode::ahead(xid));
            }
            send(message);
        }
        Ok(())
    }

    fn end(&mut self, xid: u32, commit: Option<Commit>, send: &mut impl FnMut(&[u8])) -> io::Result<()> {
        if !self.transactions.remove(&xid).is_some_and(|spool| spool.has_file) {
            return Ok(());
        }
        let path = self.path(xid);
        if let Some(commit) = commit {
            replay(File::open(&path)?, &commit, send)?;
        }
        send(&encode::withdraw(xid));
        fs::remove_file(path)
    }
}

/// Sends a transaction as pgoutput would have sent it whole. The commit record says which changes count.
fn replay(file: File, commit: &Commit, send: &mut impl FnMut(&[u8])) -> io::Result<()> {
    let committed: HashSet<_> = commit.subxids.iter().collect();
    let mut has_begun = false;
    // A Relation message waits for a change that counts. If all were rolled back, others may have altered the table.
    let mut relations = HashMap::new();
    read_messages(file, |subxid, message| match *message {
        [b'R', a, b, c, d, ..] => _ = relations.insert([a, b, c, d], message.to_vec()),
        [tag, a, b, c, d, ..] if tag != b'Y' && (subxid == commit.xid || committed.contains(&subxid)) => {
            if !std::mem::replace(&mut has_begun, true) {
                send(&encode::begin(commit.lsn, commit.time, commit.xid));
                commit.origin.inspect(|name| send(&encode::origin(name)));
            }
            if tag != b'T' && !relations.is_empty() {
                relations.remove(&[a, b, c, d]).inspect(|relation| send(relation));
            }
            send(message);
        }
        _ => {}
    })?;
    if has_begun {
        send(encode::COMMIT);
    }
    Ok(())
}

fn read_messages(file: File, mut take: impl FnMut(u32, &[u8])) -> io::Result<()> {
    let (mut frames, mut message) = (FrameDecoder::new(BufReader::new(file)), Vec::new());
    while !frames.get_mut().fill_buf()?.is_empty() {
        while !frames.fill_buf()?.is_empty() {
            let (subxid, length) = (read_number(&mut frames)?, read_number(&mut frames)?);
            message.resize(length as usize, 0);
            frames.read_exact(&mut message)?;
            take(subxid, &message);
        }
    }
    Ok(())
}

fn read_number(file: &mut impl Read) -> io::Result<u32> {
    let mut bytes = [0; 4];
    file.read_exact(&mut bytes).map(|()| u32::from_ne_bytes(bytes))
}
