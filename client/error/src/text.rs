//! Users' text inside a message or a hint.

use postgres_protocol::escape::escape_literal;

/// A string constant, for a call that a person is to type.
pub fn literal(text: &str) -> String {
    escape_literal(text).trim_start().into()
}

/// Users' text for a line of a terminal, on which it must not start another line or move the cursor.
pub fn printable(text: &str) -> String {
    text.chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() })
        .collect()
}
