//! PostgreSQL's array literals.

use super::datum::Value;
use super::number;
use super::unfit::Unfit;

pub struct Literal {
    /// Of all dimensions, as text or NULL.
    pub elements: Vec<Value<'static>>,
    /// It has one dimension, which starts at 1.
    pub is_list: bool,
}

pub fn parse(text: &str) -> Result<Literal, Unfit> {
    let body = if text.starts_with('[') { text.split_once('=').map_or(text, |(_, body)| body) } else { text };
    let inside = body.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')).ok_or(Unfit::Malformed)?;
    let mut literal = Literal { elements: Vec::new(), is_list: body.len() == text.len() };
    if inside.trim_ascii().is_empty() {
        return Ok(literal);
    }

    // `kept` is the element's length without the spaces that trail it.
    let (mut element, mut kept, mut is_quoted, mut is_in_quotes) = (String::new(), 0, false, false);
    let mut letters = inside.chars().chain([',']);
    while let Some(letter) = letters.next() {
        match letter {
            '\\' => {
                element.extend(letters.next());
                (kept, is_quoted) = (element.len(), true);
            }
            '"' => (is_in_quotes, is_quoted) = (!is_in_quotes, true),
            '{' | '}' if !is_in_quotes => literal.is_list = false,
            ',' if !is_in_quotes => {
                element.truncate(std::mem::take(&mut kept));
                literal.elements.push(match (std::mem::take(&mut is_quoted), std::mem::take(&mut element)) {
                    (false, word) if word.is_empty() => return Err(Unfit::Malformed),
                    (false, word) if word.eq_ignore_ascii_case("null") => Value::Null,
                    (_, text) => Value::Text(text.into()),
                });
            }
            space if space.is_ascii_whitespace() && !is_in_quotes => element.extend((kept > 0).then_some(space)),
            other => {
                element.push(other);
                kept = element.len();
            }
        }
    }
    if is_quoted { Err(Unfit::Malformed) } else { Ok(literal) }
}

/// As `to_json` would give it.
pub fn json(value: &Value) -> String {
    let text = value.to_string();
    match value {
        Value::Null => "null".into(),
        Value::Boolean(_) | Value::Integer(_) => text,
        Value::Real(_) | Value::Double(_) | Value::Number(_) if number::is_finite(&text) => text,
        Value::List(values) => format!("[{}]", values.iter().map(json).collect::<Vec<_>>().join(",")),
        _ => serde_json::Value::from(text).to_string(),
    }
}
