//! A server's messages, out of what has been read from its socket.

use bytes::{Buf, BytesMut};
use postgres_protocol::message::backend::{DataRowBody, ErrorFields, Header, Message};
use tokio_postgres::fallible_iterator::FallibleIterator;

use crate::error::ConnectionError;

/// How much is asked of the socket at once.
pub const READ_BYTES: usize = 256 << 10;

/// PostgreSQL can allocate no larger CopyData. It sends us no other message that is large.
const LARGEST_DATA: usize = 1 << 30;
const LARGEST_OTHER: usize = 16 << 20;

pub enum Incoming<'a> {
    Data(&'a [u8]),
    /// CopyBothResponse, which postgres-protocol does not know.
    CopyBoth,
    Error(ConnectionError),
    Other(Message),
}

#[derive(Default)]
pub struct Inbox {
    bytes: BytesMut,
    /// The length of the message that was last lent out.
    lent: usize,
}

impl Inbox {
    /// Where to read to. It grows with what arrives, never by what a header claims.
    pub fn room(&mut self) -> &mut BytesMut {
        self.bytes.advance(std::mem::take(&mut self.lent));
        if self.bytes.capacity() > 16 * READ_BYTES && self.bytes.len() < READ_BYTES {
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        if self.bytes.capacity() - self.bytes.len() < READ_BYTES / 4 {
            self.bytes.reserve(READ_BYTES);
        }
        &mut self.bytes
    }

    /// `None` until the next is all there.
    pub fn next(&mut self) -> Result<Option<Incoming<'_>>, ConnectionError> {
        self.bytes.advance(std::mem::take(&mut self.lent));
        let Some(header) = Header::parse(&self.bytes).map_err(malformed)? else { return Ok(None) };
        let length = header.len().unsigned_abs() as usize + 1;
        if length > if header.tag() == b'd' { LARGEST_DATA + 5 } else { LARGEST_OTHER } {
            return Err(malformed(format!("it claims to have {length} bytes")));
        } else if self.bytes.len() < length {
            return Ok(None);
        } else if matches!(header.tag(), b'd' | b'W') {
            self.lent = length;
            return Ok(Some(if header.tag() == b'd' {
                Incoming::Data(&self.bytes[5..length])
            } else {
                Incoming::CopyBoth
            }));
        }
        Ok(match Message::parse(&mut self.bytes).map_err(malformed)? {
            Some(Message::ErrorResponse(error)) => Some(Incoming::Error(server_error(error.fields())?)),
            message => message.map(Incoming::Other),
        })
    }
}

pub fn malformed(cause: impl std::fmt::Display) -> ConnectionError {
    ConnectionError::failed(format!("a message from the server is malformed: {cause}")).with_sqlstate("08P01")
}

/// A row's values, with NULL as empty.
pub fn values(row: &DataRowBody) -> Result<Vec<String>, ConnectionError> {
    let text = |range: Option<_>| {
        String::from_utf8_lossy(range.and_then(|range| row.buffer().get(range)).unwrap_or_default()).into()
    };
    row.ranges().map(|range| Ok(text(range))).collect().map_err(malformed)
}

fn server_error(fields: ErrorFields) -> Result<ConnectionError, ConnectionError> {
    let fields = fields.map(|field| Ok((field.type_(), String::from_utf8_lossy(field.value_bytes()).into_owned())));
    let fields: Vec<_> = fields.collect().map_err(malformed)?;
    let field = |wanted| fields.iter().find(|(kind, _)| *kind == wanted).map(|(_, text)| text.as_str());
    let message = field(b'M').into_iter().chain(field(b'D')).collect::<Vec<_>>().join(": ");
    let mut error = ConnectionError::failed(message).with_sqlstate(field(b'C').unwrap_or("XX000"));
    error.file = field(b'F').map(Into::into);
    Ok(field(b'H').into_iter().fold(error, ConnectionError::with_hint))
}

#[cfg(test)]
mod tests {
    use pg_cdc_protocol::{pgoutput, walsender};

    use super::*;

    fn framed(tag: u8, body: &[u8]) -> Vec<u8> {
        [&[tag][..], &(body.len() as u32 + 4).to_be_bytes(), body].concat()
    }

    /// What is read of `bytes`, which arrive in pieces, up to the first error.
    fn read(bytes: &[u8], piece: usize) -> Vec<String> {
        let (mut inbox, mut read) = (Inbox::default(), Vec::new());
        for piece in bytes.chunks(piece) {
            inbox.room().extend_from_slice(piece);
            while let Some(incoming) = inbox.next().transpose() {
                read.push(match incoming {
                    Ok(Incoming::Data(data)) => match walsender::Message::parse(data) {
                        Ok(walsender::Message::Data(_, message)) => format!("{:?}", pgoutput::Message::parse(message)),
                        other => format!("{other:?}"),
                    },
                    Ok(Incoming::CopyBoth) => "copy".into(),
                    Ok(Incoming::Error(error)) => error.to_string(),
                    Ok(Incoming::Other(Message::DataRow(row))) => format!("{:?}", values(&row).ok()),
                    Ok(Incoming::Other(_)) => "other".into(),
                    Err(error) => return [read, vec![error.to_string()]].concat(),
                });
            }
        }
        read
    }

    #[test]
    fn messages_are_read_in_any_pieces_and_damage_is_an_error() {
        let data = |message: &[u8]| framed(b'd', &[&b"w"[..], &[0; 24], message].concat());
        let messages = [
            framed(b'R', b"\0\0\0\x0aSCRAM-SHA-256\0\0"),
            framed(b'D', b"\0\x02\0\0\0\x01a\xff\xff\xff\xff"),
            framed(b'W', b"\0\0\0"),
            data(b"R\0\0\0\x01s\0t\0f\0\x01\x01c\0\0\0\0\x17\xff\xff\xff\xff"),
            data(b"I\0\0\0\x01N\0\x01t\0\0\0\x017"),
            framed(b'd', &[&b"k"[..], &[1; 17]].concat()),
            framed(b'E', b"C57P01\0Mgone\0Dfor now\0\0"),
        ];
        let (bytes, mut random) = (messages.concat(), fastrand::Rng::with_seed(1));
        let whole = read(&bytes, bytes.len());
        assert_eq!((whole.len(), &*whole[1], &*whole[6]), (7, r#"Some(["a", ""])"#, "gone: for now"));
        assert!(whole[3..6].iter().all(|message| message.starts_with("Ok(")), "{whole:?}");

        for _ in 0..20_000 {
            assert_eq!(read(&bytes, random.usize(1..40)), whole);
            let (mut damaged, at) = (bytes.clone(), random.usize(..bytes.len()));
            damaged[at..].iter_mut().take(random.usize(1..5)).for_each(|byte| *byte = random.u8(..));
            let ends = messages.iter().scan(0, |end, message| Some(*end + message.len()).inspect(|next| *end = *next));
            let intact = ends.take_while(|&end| end <= at).count();
            assert_eq!(read(&damaged, random.usize(1..40))[..intact], whole[..intact]);
        }
        assert!(read(b"d\x7f\xff\xff\xff", 5)[0].contains("claims to have"));
    }
}
