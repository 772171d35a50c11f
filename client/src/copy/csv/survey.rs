//! What a column's values show of its type and its spelling.
//!
//! A type is given only if every value is of it, and would come back with the same meaning: `007` and `+4930` are text.

use super::records::Field;
use crate::copy::source::Column;
use crate::copy::value::moment::{self, Order};
use crate::copy::value::number::{self, Mark};
use crate::copy::value::{Spelling, Type, Unfit};

/// Facts that hold if they hold of any one value, so that chunks can be surveyed side by side.
#[derive(Clone, Copy, Default)]
pub struct Evidence {
    facts: u32,
    /// Of its numbers, read with a decimal point and with a decimal comma.
    shapes: [Shape; 2],
}

#[derive(Clone, Copy, Default)]
struct Shape {
    whole_digits: usize,
    decimals: usize,
}

const VALUE: u32 = 1 << 0;
const BARE_VALUE: u32 = 1 << 1;
const QUOTED_BLANK: u32 = 1 << 2;
const NOT_BOOLEAN: u32 = 1 << 3;
const NOT_NUMBER: u32 = 1 << 4;
const NOT_DATE: u32 = 1 << 5;
const NOT_BIGINT: u32 = 1 << 6;
/// An exponent, NaN or an infinity.
const FLOAT: u32 = 1 << 7;
/// Points or spaces between digits, which an address or a telephone number has too.
const ODD_GROUPS: u32 = 1 << 8;
const DECIMAL_POINT: u32 = 1 << 9;
const DECIMAL_COMMA: u32 = 1 << 10;
const EITHER_COMMA: u32 = 1 << 11;
const DAY_FIRST: u32 = 1 << 12;
const MONTH_FIRST: u32 = 1 << 13;
const EITHER_FIRST: u32 = 1 << 14;
const TIME: u32 = 1 << 15;
const OFFSET: u32 = 1 << 16;
const NO_OFFSET: u32 = 1 << 17;
const NOT_DOUBLE: u32 = 1 << 18;

impl Evidence {
    fn has(&self, facts: u32) -> bool {
        self.facts & facts != 0
    }

    fn note(&mut self, fact: u32, holds: bool) {
        self.facts |= if holds { fact } else { 0 };
    }

    pub fn merge(&mut self, other: &Self) {
        self.facts |= other.facts;
        self.shapes.iter_mut().zip(other.shapes).for_each(|(shape, other)| shape.widen(other));
    }

    pub fn has_values(&self) -> bool {
        self.has(VALUE | QUOTED_BLANK)
    }

    /// `known` is the column's type, if only its spelling is open. Then a value that is not of it proves nothing.
    pub fn add(&mut self, field: &Field, known: Option<&Type>, given: Spelling) {
        let text = field.text.trim_ascii();
        if text.is_empty() {
            return self.note(QUOTED_BLANK, field.is_quoted);
        }
        self.facts |= VALUE | if field.is_quoted { 0 } else { BARE_VALUE };
        if !self.has(NOT_BOOLEAN) {
            self.note(NOT_BOOLEAN, !text.eq_ignore_ascii_case("true") && !text.eq_ignore_ascii_case("false"));
        }
        if known.map_or(!self.has(NOT_NUMBER), Type::is_number) {
            self.add_number(text, given.mark);
        }
        if known.map_or(!self.has(NOT_DATE), Type::has_date) {
            self.add_date(text, Spelling { century: Some(2000), ..given });
        }
    }

    fn add_number(&mut self, text: &str, given: Mark) {
        let digits = text.strip_prefix('-').unwrap_or(text).as_bytes();
        self.note(NOT_NUMBER, matches!(digits, [b'0', b'0'..=b'9', ..] | [b'+', ..]));
        if digits.len() <= f64::DIGITS as usize && !digits.is_empty() && digits.iter().all(u8::is_ascii_digit) {
            let shape = Shape { whole_digits: digits.len(), decimals: 0 };
            return self.shapes.iter_mut().for_each(|known| known.widen(shape));
        }

        // Most numbers with a point can be told from those with thousands at a glance.
        let may_have_comma =
            !text.contains('.') || text.contains(',') || text.rsplit('.').next().is_some_and(|last| last.len() == 3);
        let point = (given != Mark::Comma).then(|| number::plain(text, Mark::Point).ok()).flatten();
        let comma = (given != Mark::Point && may_have_comma).then(|| number::plain(text, Mark::Comma).ok()).flatten();
        self.facts |= match (&point, &comma) {
            (None, None) => NOT_NUMBER,
            (Some(_), None) => DECIMAL_POINT,
            (None, Some(_)) => DECIMAL_COMMA,
            (Some(point), Some(comma)) if point != comma && text.contains(',') => EITHER_COMMA,
            _ => 0,
        };
        self.note(FLOAT, text.bytes().any(|byte| byte.is_ascii_alphabetic()));
        self.note(ODD_GROUPS, text.contains(' ') || point.is_none() && !text.contains(','));
        for (shape, plain) in
            self.shapes.iter_mut().zip([point, comma]).filter_map(|(shape, plain)| Some((shape, plain?)))
        {
            let (whole, decimals) = number::split(&plain);
            shape.widen(Shape { whole_digits: whole.len(), decimals: decimals.len() });
            self.facts |= if number::float::<f64>(&plain, Mark::Point, f64::DIGITS).is_err() { NOT_DOUBLE } else { 0 };
            self.facts |= if whole.len() >= 19 && plain.parse::<i64>().is_err() { NOT_BIGINT } else { 0 };
        }
    }

    fn add_date(&mut self, text: &str, given: Spelling) {
        match moment::parse(text, given) {
            Ok(moment) => {
                self.note(DAY_FIRST, moment.proves == Order::Day);
                self.note(MONTH_FIRST, moment.proves == Order::Month);
                self.note(TIME, moment.time.is_some());
                self.note(if moment.offset.is_some() { OFFSET } else { NO_OFFSET }, !text.ends_with(['y', 'Y']));
            }
            // 1.2.10 and 12-34-56 are more often something else.
            Err(Unfit::AmbiguousDate)
                if text.len() > 8 || !text.contains(['.', '-']) || text.contains(char::is_alphabetic) =>
            {
                self.facts |= EITHER_FIRST;
                let first_or_last = moment::parse(text, Spelling { order: Order::Day, ..given })
                    .or_else(|_| moment::parse(text, Spelling { order: Order::Month, ..given }));
                self.note(
                    NOT_DATE,
                    first_or_last.is_err() && moment::parse(text, Spelling { order: Order::Year, ..given }).is_err(),
                );
                first_or_last.iter().for_each(|moment| {
                    self.note(TIME, moment.time.is_some());
                    self.note(if moment.offset.is_some() { OFFSET } else { NO_OFFSET }, true);
                });
            }
            Err(_) => self.facts |= NOT_DATE,
        }
    }

    /// Whether more of the file could change how a column of this type is read, other than by an error.
    pub fn is_enough(&self, kind: &Type, given: Spelling, delimiter: u8) -> bool {
        if kind.is_number() && given.mark == Mark::LikelyPoint {
            self.has(DECIMAL_POINT | DECIMAL_COMMA) || delimiter == b',' && !self.has(EITHER_COMMA)
        } else if kind.has_date() && given.order == Order::Unknown {
            self.has(DAY_FIRST | MONTH_FIRST) || self.has(VALUE) && !self.has(EITHER_FIRST)
        } else {
            true
        }
    }

    /// What it adds to the evidence of its file. A column of text shows nothing.
    pub fn of_file(&self, known: Option<&Type>) -> Self {
        let numbers =
            known.map_or(!self.has(NOT_NUMBER | ODD_GROUPS), Type::is_number).then_some(DECIMAL_POINT | DECIMAL_COMMA);
        let dates = known.map_or(!self.has(NOT_DATE), Type::has_date).then_some(DAY_FIRST | MONTH_FIRST);
        Self { facts: self.facts & (numbers.unwrap_or(0) | dates.unwrap_or(0)), ..Self::default() }
    }

    /// What the user has given; else what the column shows; else what all of its file does.
    pub fn spelling(&self, file: &Self, given: Spelling, delimiter: u8) -> Spelling {
        let shown = |facts| if self.has(facts) { self.facts & facts } else { file.facts & facts };
        let mark = match shown(DECIMAL_POINT | DECIMAL_COMMA) {
            _ if given.mark != Mark::LikelyPoint => given.mark,
            DECIMAL_POINT => Mark::Point,
            DECIMAL_COMMA => Mark::Comma,
            0 if delimiter != b';' => Mark::LikelyPoint,
            _ => Mark::Unknown,
        };
        let order = match shown(DAY_FIRST | MONTH_FIRST) {
            DAY_FIRST => Order::Day,
            MONTH_FIRST => Order::Month,
            _ => given.order,
        };
        Spelling { mark, order, ..given }
    }

    /// The column that holds all its values.
    pub fn infer(&self, name: &str, spelling: Spelling, delimiter: u8) -> Column {
        let Shape { whole_digits, decimals } = self.shapes[usize::from(spelling.mark == Mark::Comma)];
        let has_both_marks = self.has(DECIMAL_POINT) && self.has(DECIMAL_COMMA);
        let are_groups_thousands =
            !self.has(ODD_GROUPS) || decimals > 0 || delimiter == b';' && spelling.mark == Mark::Comma;
        let is_number = !self.has(NOT_NUMBER) && !has_both_marks && are_groups_thousands;
        let is_float = self.has(FLOAT) || decimals > 9;
        let kind = match () {
            // Where only text is quoted, "" is the empty string, and this is text.
            _ if !self.has(VALUE) || self.has(QUOTED_BLANK) && self.has(BARE_VALUE) => Type::TEXT,
            _ if !self.has(NOT_BOOLEAN) => Type::Boolean,
            _ if is_number && is_float && !self.has(NOT_DOUBLE) => Type::Double,
            _ if is_number && decimals == 0 && !self.has(NOT_BIGINT | FLOAT) => Type::BIGINT,
            _ if is_number => {
                Type::Numeric((whole_digits + decimals <= 38 && !self.has(FLOAT)).then_some((38, decimals as i32)))
            }
            _ if self.has(NOT_DATE) || self.has(OFFSET) && self.has(NO_OFFSET) => Type::TEXT,
            _ if self.has(OFFSET) => Type::Instant(6),
            _ if self.has(TIME) => Type::Timestamp(6),
            _ => Type::Date,
        };
        Column { declared: matches!(kind, Type::Numeric(_)).then(|| "numeric".into()), ..Column::new(name, kind) }
    }
}

impl Shape {
    fn widen(&mut self, other: Self) {
        self.whole_digits = self.whole_digits.max(other.whole_digits);
        self.decimals = self.decimals.max(other.decimals);
    }
}
