//! As much of S3 as a copy uses, on loopback, with the faults that a test asks for. It checks no signature.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};

pub struct Request {
    pub method: String,
    /// Empty for a listing.
    pub key: String,
    pub query: BTreeMap<String, String>,
    pub headers: BTreeMap<String, String>,
    body: Vec<u8>,
}

/// What becomes of a request.
pub enum Fate {
    Served,
    Status(u16),
    /// The connection is closed with no answer.
    Cut,
    /// It takes effect, and is never answered.
    Unanswered,
}

type Objects = BTreeMap<String, Vec<u8>>;
type Judge = Box<dyn FnMut(&Request, &Objects) -> Fate + Send>;

struct State {
    objects: Objects,
    parts: BTreeMap<u32, Vec<u8>>,
    judge: Judge,
}

/// It has one bucket, `lake`.
pub struct Mock(Arc<Mutex<State>>);

impl Mock {
    /// It also returns the variables that lead a copy to it.
    pub fn start() -> Result<(Self, Vec<(&'static str, String)>)> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let variables = vec![
            ("AWS_ENDPOINT_URL", format!("http://{}", listener.local_addr()?)),
            ("AWS_ACCESS_KEY_ID", "test".into()),
            ("AWS_SECRET_ACCESS_KEY", "test".into()),
        ];
        let judge = Box::new(|_: &Request, _: &Objects| Fate::Served);
        let state = Arc::new(Mutex::new(State { objects: Objects::new(), parts: BTreeMap::new(), judge }));
        let mock = Self(Arc::clone(&state));
        std::thread::spawn(move || {
            for client in listener.incoming().map_while(Result::ok) {
                let state = Arc::clone(&state);
                std::thread::spawn(move || serve(&client, &state));
            }
        });
        Ok((mock, variables))
    }

    /// From now on, `judge` decides on each request.
    pub fn obey(&self, judge: impl FnMut(&Request, &Objects) -> Fate + Send + 'static) {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).judge = Box::new(judge);
    }

    pub fn object(&self, key: &str) -> Option<Vec<u8>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).objects.get(key).cloned()
    }
}

fn serve(mut client: &TcpStream, state: &Mutex<State>) -> Result<()> {
    let request = read(client)?;
    let mut guard = state.lock().unwrap_or_else(PoisonError::into_inner);
    let state = &mut *guard;
    let fate = (state.judge)(&request, &state.objects);
    let (status, headers, body) = match fate {
        Fate::Served | Fate::Unanswered => state.answer(&request)?,
        Fate::Status(status) => (status, String::new(), Vec::new()),
        Fate::Cut => return Ok(()),
    };
    drop(guard);
    if matches!(fate, Fate::Unanswered) {
        return Ok(client.read(&mut [0]).map(drop)?);
    }
    let fixed = "Connection: close\r\nETag: \"1\"\r\nLast-Modified: Thu, 01 Jan 2026 00:00:00 GMT";
    write!(client, "HTTP/1.1 {status} \r\n{fixed}\r\n{headers}Content-Length: {}\r\n\r\n", body.len())?;
    Ok(client.write_all(if request.method == "HEAD" { &[] } else { &body })?)
}

fn read(client: &TcpStream) -> Result<Request> {
    let mut reader = BufReader::new(client);
    let head: Vec<_> = (&mut reader).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let (method, target) = head.first().and_then(|line| line.split_once(' ')).context("no request")?;
    let target = target.trim_end_matches(" HTTP/1.1").replace("%2F", "/");
    let (path, query) = target.split_once('?').unwrap_or((&target, ""));
    let pair = |text: &str, between| {
        let (name, value) = text.split_once(between).unwrap_or((text, ""));
        (name.to_owned(), value.to_owned())
    };
    let headers: BTreeMap<_, _> = head.iter().map(|line| pair(line, ": ")).collect();
    let mut body = vec![0; headers.get("content-length").map_or(Ok(0), |length| length.parse())?];
    reader.read_exact(&mut body)?;
    let key = path.trim_start_matches("/lake").trim_start_matches('/').into();
    Ok(Request {
        method: method.into(),
        key,
        query: query.split('&').map(|text| pair(text, "=")).collect(),
        headers,
        body,
    })
}

impl State {
    /// A status, further headers, and a body.
    fn answer(&mut self, Request { method, key, query, headers, body }: &Request) -> Result<(u16, String, Vec<u8>)> {
        let plain = |status, body: &str| Ok((status, String::new(), body.into()));
        match (method.as_str(), self.objects.get(key)) {
            ("GET", _) if key.is_empty() => plain(200, &self.listing(query)),
            ("GET" | "HEAD", None) => plain(404, ""),
            ("GET" | "HEAD", Some(object)) => {
                let Some(range) = headers.get("range") else { return Ok((200, String::new(), object.clone())) };
                let (first, last) = range.trim_start_matches("bytes=").split_once('-').context("no range")?;
                let part = object[first.parse()?..=last.parse()?].to_vec();
                Ok((206, format!("Content-Range: bytes {first}-{last}/{}\r\n", object.len()), part))
            }
            ("POST", _) if query.contains_key("uploads") => plain(200, "<Result><UploadId>1</UploadId></Result>"),
            ("PUT", _) if query.contains_key("partNumber") => {
                self.parts.insert(query["partNumber"].parse()?, body.clone());
                plain(200, "")
            }
            ("PUT" | "POST", Some(_)) if headers.contains_key("if-none-match") => plain(412, ""),
            ("PUT", _) => {
                self.objects.insert(key.clone(), body.clone());
                plain(200, "")
            }
            ("POST", _) if query.contains_key("uploadId") => {
                self.objects.insert(key.clone(), std::mem::take(&mut self.parts).into_values().flatten().collect());
                plain(200, "<Result><ETag>\"1\"</ETag></Result>")
            }
            ("DELETE", _) if query.contains_key("uploadId") => plain(204, ""),
            _ => plain(400, ""),
        }
    }

    fn listing(&self, query: &BTreeMap<String, String>) -> String {
        let [prefix, after] = ["prefix", "start-after"].map(|name| query.get(name).map_or("", String::as_str));
        let found = self.objects.iter().filter(|(key, _)| key.starts_with(prefix) && key.as_str() > after);
        let entries = found.map(|(key, object)| {
            let modified = "<LastModified>2026-01-01T00:00:00Z</LastModified>";
            format!("<Contents><Key>{key}</Key><Size>{}</Size>{modified}</Contents>", object.len())
        });
        format!("<ListBucketResult>{}</ListBucketResult>", entries.collect::<String>())
    }
}
