//! The password file: lines of `host:port:database:user:password`, of which the first to match counts.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{fs, io};

/// What there is to answer a server with. It has no `Debug`.
#[derive(Clone)]
pub(super) enum Password {
    /// From the text, a service or `PGPASSWORD`.
    Given(Vec<u8>),
    /// From this password file.
    Filed(Vec<u8>, PathBuf),
    /// None, and why a file that might have one could not be used, if so.
    Missing(Option<String>),
}

impl Password {
    pub fn bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Given(bytes) | Self::Filed(bytes, _) => Some(bytes),
            Self::Missing(_) => None,
        }
    }
}

/// Looks for the host, port, database and user in `key`.
pub(super) fn look_up(file: &Path, key: [&str; 4]) -> Password {
    match read(file) {
        Ok(contents) => {
            find(&contents, key).map_or(Password::Missing(None), |found| Password::Filed(found, file.into()))
        }
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Password::Missing(None)
        }
        Err(error) => {
            let warning = format!("password file \"{}\" is ignored: {error}", file.display());
            tracing::warn!("{warning}");
            Password::Missing(Some(warning))
        }
    }
}

fn read(file: &Path) -> io::Result<Vec<u8>> {
    let metadata = fs::metadata(file)?;
    if !metadata.is_file() {
        return Err(io::Error::other("it is not a plain file"));
    }
    if metadata.permissions().mode() & 0o077 != 0 {
        return Err(io::Error::other("others have access to it, so it needs chmod 600"));
    }
    fs::read(file)
}

fn find(contents: &[u8], key: [&str; 4]) -> Option<Vec<u8>> {
    let mut lines = contents.split(|&byte| byte == b'\n').filter(|line| !line.starts_with(b"#"));
    let password = lines.find_map(|mut line| {
        while let Some(shorter) = line.strip_suffix(b"\r") {
            line = shorter;
        }
        for wanted in key {
            let (value, rest) = field(line);
            line = rest.filter(|_| line.starts_with(b"*:") || value == wanted.as_bytes())?;
        }
        Some(field(line).0)
    });
    password.filter(|password| !password.is_empty())
}

/// The first field without its escapes, and what follows its colon if it has one.
fn field(line: &[u8]) -> (Vec<u8>, Option<&[u8]>) {
    let mut value = Vec::new();
    let mut bytes = line.iter();
    while let Some(byte) = bytes.next() {
        match byte {
            b':' => return (value, Some(bytes.as_slice())),
            b'\\' => value.push(*bytes.next().unwrap_or(byte)),
            _ => value.push(*byte),
        }
    }
    (value, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcards_escapes_and_line_ends() {
        for (contents, expected) in [
            ("h:1:d:u:p", Some("p")),
            ("#h:1:d:u:no\nh:2:d:u:no\n*:*:*:*:first\r\nh:1:d:u:second", Some("first")),
            (r"h:1:d:u:a\:b\\c :comment", Some(r"a:b\c ")),
            (r"\h:1:d:u:ends\", Some(r"ends\")),
            (r"\*:1:d:u:p", None),
            ("h*:1:d:u:p", None),
            ("h:1:d:u", None),
            ("h:1:d:u:\n*:*:*:*:p", None),
        ] {
            assert_eq!(find(contents.as_bytes(), ["h", "1", "d", "u"]), expected.map(Vec::from), "{contents}");
        }
        assert_eq!(find(br"\:\:1:1:d:u:p", ["::1", "1", "d", "u"]), Some(b"p".into()));
    }
}
