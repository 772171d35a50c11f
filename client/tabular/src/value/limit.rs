//! What a type that only the server parses has room for.
//!
//! The server rounds or cuts such a value without a word, as it does the fields of a composite. So we take its text
//! apart as the server will, and hold each part to its own type.

use super::datum::Value;
use super::types::Type;
use super::unfit::Unfit;
use super::{array, interval};

#[derive(Clone, PartialEq)]
pub enum Limit {
    Of(Type),
    Bytes(usize),
    /// An interval, with the least step that it keeps, in microseconds.
    Interval(i128),
    /// A time with a zone, with its digits after the second.
    Decimals(usize),
    /// Money with so many decimals, other than two. Our sessions print and read the same units as cents.
    Currency(u32),
    /// A composite.
    Fields(Vec<Limit>),
    /// A range, or a multirange.
    Bounds(Box<Limit>),
    Elements(Box<Limit>),
}

impl Limit {
    /// For a type that is not made of others, as `format_type` prints it.
    pub fn named(name: &str) -> Self {
        let digits = name.split(['(', ')']).nth(1).and_then(|digits| digits.parse().ok()).unwrap_or(6).min(6);
        match name.split([' ', '(']).next() {
            Some("interval") => Self::Interval(interval::step(name, digits)),
            Some("time") if name.ends_with("with time zone") => Self::Decimals(digits as usize),
            _ if name == "\"char\"" => Self::Bytes(1),
            _ if name == "name" => Self::Bytes(63),
            _ => Self::Of(Type::named(name)),
        }
    }

    pub fn is_interval(&self) -> bool {
        matches!(self, Self::Interval(_)) || matches!(self, Self::Elements(element) if element.is_interval())
    }

    /// The decimals of any `Currency` in it.
    pub fn currency(&self) -> Option<u32> {
        match self {
            Self::Currency(decimals) => Some(*decimals),
            Self::Fields(limits) => limits.iter().find_map(Self::currency),
            Self::Bounds(limit) | Self::Elements(limit) => limit.currency(),
            _ => None,
        }
    }

    pub fn check(&self, text: &str) -> Result<(), Unfit> {
        match self {
            Self::Of(kind) => kind.check(Value::Text(text.into())),
            // So "char" prints a byte that is not ASCII.
            Self::Bytes(1) if matches!(text.as_bytes(), [b'\\', b'0'..=b'3', b'0'..=b'7', b'0'..=b'7']) => Ok(()),
            Self::Bytes(most) => (text.len() <= *most).then_some(()).ok_or(Unfit::TooLong),
            Self::Currency(_) => Ok(()),
            Self::Interval(step) => interval::check(text, *step),
            Self::Decimals(digits) => {
                let decimals = text.split_once('.').map_or("", |(_, decimals)| decimals);
                let mut beyond = decimals.bytes().take_while(u8::is_ascii_digit).skip(*digits);
                beyond.all(|digit| digit == b'0').then_some(()).ok_or(Unfit::Inexact)
            }
            Self::Fields(limits) => {
                let (fields, _) = parts(text.trim_ascii().strip_prefix('(').ok_or(Unfit::Malformed)?, &[')'])?;
                fields.iter().zip(limits).try_for_each(|(field, limit)| field.iter().try_for_each(|it| limit.check(it)))
            }
            Self::Bounds(limit) => {
                let mut rest = text;
                while let Some((_, inside)) = rest.split_once(['[', '(']) {
                    let bounds;
                    (bounds, rest) = parts(inside, &[']', ')'])?;
                    bounds.iter().flatten().try_for_each(|bound| limit.check(bound))?;
                }
                Ok(())
            }
            Self::Elements(limit) => array::parse(text.trim_ascii())?
                .elements
                .iter()
                .try_for_each(|element| if let Value::Text(element) = element { limit.check(element) } else { Ok(()) }),
        }
    }
}

/// The fields of a composite or the bounds of a range, up to one of `ends`, and what follows that. `None` is NULL.
fn parts<'t>(text: &'t str, ends: &[char]) -> Result<(Vec<Option<String>>, &'t str), Unfit> {
    let (mut parts, mut part, mut is_in_quotes, mut letters) = (Vec::new(), None::<String>, false, text.chars());
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => part.get_or_insert_default().extend(letters.next()),
            '"' if is_in_quotes && letters.as_str().starts_with('"') => {
                part.get_or_insert_default().extend(letters.next());
            }
            '"' => (is_in_quotes, part) = (!is_in_quotes, part.or(Some(String::new()))),
            ',' if !is_in_quotes => parts.push(part.take()),
            _ if !is_in_quotes && ends.contains(&letter) => {
                parts.push(part);
                return Ok((parts, letters.as_str()));
            }
            _ => part.get_or_insert_default().push(letter),
        }
    }
    Err(Unfit::Malformed)
}
