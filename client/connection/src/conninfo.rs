//! The text that `psql -d` takes: a URL, `keyword=value` pairs, or the name of a database.

use crate::error::ConnectionError;
use crate::keywords::{Keywords, unknown_keyword};
use crate::url;

const QUOTING: &str = "Write keyword=value, and put a value that has spaces in single quotes.";

pub(super) fn parse(text: &str) -> Result<Keywords, ConnectionError> {
    if let Some(rest) = text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://")) {
        return url::parse(rest);
    }
    if text.contains('=') {
        return pairs(text);
    }
    let mut keywords = Keywords::default();
    if !text.is_empty() {
        keywords.insert("dbname", text);
    }
    Ok(keywords)
}

fn pairs(text: &str) -> Result<Keywords, ConnectionError> {
    let mut keywords = Keywords::default();
    let mut rest = text.trim_start_matches(is_space);
    while !rest.is_empty() {
        let position = text[..text.len() - rest.len()].chars().count() + 1;
        let malformed = |problem: &str| {
            ConnectionError::invalid(format!("invalid connection string: {problem} at character {position}"))
                .with_hint(QUOTING)
        };
        let (name, after_name) = rest.split_at(rest.find(|c| c == '=' || is_space(c)).unwrap_or(rest.len()));
        let after_sign = after_name.trim_start_matches(is_space).strip_prefix('=');
        let after_sign = after_sign.ok_or_else(|| malformed("no \"=\" follows the word"))?;
        let (value, after_value) = value(after_sign.trim_start_matches(is_space))
            .ok_or_else(|| malformed("a quote is not closed in the setting"))?;
        if keywords.set(name, &value).is_err() {
            return Err(malformed(&unknown_keyword(name, &keywords)));
        }
        rest = after_value.trim_start_matches(is_space);
    }
    Ok(keywords)
}

/// The value at the start of `text` and what follows it, or `None` if its quote is not closed.
fn value(text: &str) -> Option<(String, &str)> {
    let quoted = text.strip_prefix('\'');
    let mut characters = quoted.unwrap_or(text).chars();
    let mut value = String::new();
    loop {
        match (characters.next(), quoted.is_some()) {
            (None, true) => return None,
            (None, false) | (Some('\''), true) => break,
            (Some(character), false) if is_space(character) => break,
            (Some('\\'), _) => value.extend(characters.next()),
            (Some(character), _) => value.push(character),
        }
    }
    Some((value, characters.as_str()))
}

/// C's `isspace`, which unlike Rust's takes the vertical tab.
fn is_space(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\x0b'
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_and_pairs() {
        for (text, expected) in [
            ("", ""),
            ("my shop", "dbname=my shop"),
            ("  host = a\tport=1\n", "host=a|port=1"),
            ("user=a user=b", "user=b"),
            (r"password='it\'s a \\ b'user=é", r"password=it's a \ b|user=é"),
            (r"dbname=a\ b'c host=", "dbname=a b'c|host="),
            ("host='' options=-cx=y", "host=|options=-cx=y"),
            (r"user=a\", "user=a"),
            ("requiressl=1", "sslmode=require"),
        ] {
            assert_eq!(parse(text).unwrap().listed(), expected, "{text}");
        }
    }

    #[test]
    fn errors_give_the_place() {
        for (text, expected) in [
            ("user=é port", "no \"=\" follows the word at character 8"),
            ("user='a", "a quote is not closed in the setting at character 1"),
            ("host=a prot=1", "unknown keyword \"prot\" at character 8"),
            ("password=a prot=1", "unknown keyword at character 12"),
        ] {
            assert_eq!(parse(text).err().unwrap().to_string(), format!("invalid connection string: {expected}"));
        }
    }
}
