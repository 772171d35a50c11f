//! Dates and times as people spell them.
//!
//! A date is three numbers, or two and a month's name, with anything usual between them. It is read only where it
//! can mean one day: by itself, or under the order that its column or the user has given.
//! Only the user can give a century.

use std::fmt;
use std::str::FromStr;

use chrono::{Datelike, Month, NaiveDate};

use super::spelling::{Order, Spelling};
use super::unfit::Unfit;

const SECOND: i64 = 1_000_000;
pub const DAY: i64 = 86_400 * SECOND;

/// The calendar repeats after 400 years, which takes us past the years that chrono knows.
const DAYS_IN_400_YEARS: i64 = 146_097;

#[derive(Clone, Copy)]
pub struct DateFormat {
    pub order: Order,
    /// POSIX defines `%y` as a year from 1969 to 2068.
    pub century: Option<i64>,
}

/// From `DMY`, `DD/MM/YYYY` or `%d/%m/%Y`.
impl FromStr for DateFormat {
    type Err = &'static str;

    fn from_str(format: &str) -> Result<Self, Self::Err> {
        let century = format.contains("%y").then_some(1969);
        let format = format.to_ascii_lowercase().replace("%f", "ymd").replace("iso", "ymd");
        match (format.find(['d', 'e']), format.find(['m', 'b']), format.find('y')) {
            (Some(day), Some(month), Some(year)) if day < month && month < year => Ok(Order::Day),
            (Some(day), Some(month), Some(year)) if month < day && day < year => Ok(Order::Month),
            (Some(day), Some(month), Some(year)) if year < month && month < day => Ok(Order::Year),
            _ => Err("give DMY, MDY or YMD, or a pattern in one of those orders, such as %d/%m/%Y"),
        }
        .map(|order| Self { order, century })
    }
}

pub struct Moment {
    days: i64,
    /// Microseconds since midnight.
    pub time: Option<i64>,
    /// Microseconds east of Greenwich.
    pub offset: Option<i64>,
    /// The order that its spelling proves.
    pub proves: Order,
}

impl Moment {
    fn is_infinite(&self) -> bool {
        matches!(self.days, i64::MIN | i64::MAX)
    }

    pub fn date(&self) -> Result<i32, Unfit> {
        match (self.time, self.offset) {
            _ if self.is_infinite() => Ok(if self.days < 0 { i32::MIN } else { i32::MAX }),
            (Some(1..), _) => Err(Unfit::Inexact),
            (_, None | Some(0)) => self.days.try_into().map_err(|_| Unfit::OutOfRange),
            _ => Err(Unfit::Zoned),
        }
    }

    pub fn timestamp(&self, digits: u32) -> Result<i64, Unfit> {
        if matches!(self.offset, None | Some(0)) { self.instant(digits) } else { Err(Unfit::Zoned) }
    }

    /// One with no offset is in UTC.
    pub fn instant(&self, digits: u32) -> Result<i64, Unfit> {
        if self.is_infinite() {
            return Ok(self.days);
        }
        let time = with_digits(self.time.unwrap_or(0), digits)? - self.offset.unwrap_or(0);
        let micros = self.days.checked_mul(DAY).and_then(|midnight| midnight.checked_add(time));
        micros.filter(|&micros| micros != i64::MAX).ok_or(Unfit::OutOfRange)
    }
}

pub fn with_digits(micros: i64, digits: u32) -> Result<i64, Unfit> {
    (digits == 6 || micros % 10_i64.pow(6 - digits) == 0).then_some(micros).ok_or(Unfit::Inexact)
}

/// What is left of a text.
struct Cursor<'t>(&'t [u8]);

#[derive(Clone, Copy)]
enum Piece {
    /// With its number of digits.
    Number(i64, usize),
    Month(i64),
}

impl<'t> Cursor<'t> {
    fn take(&mut self, wanted: impl Fn(&u8) -> bool) -> &'t [u8] {
        let (taken, rest) = self.0.split_at(self.0.iter().position(|byte| !wanted(byte)).unwrap_or(self.0.len()));
        self.0 = rest;
        taken
    }

    fn skip(&mut self, word: &str) -> bool {
        let found =
            self.0.split_at_checked(word.len()).filter(|(start, _)| start.eq_ignore_ascii_case(word.as_bytes()));
        found.map(|(_, rest)| self.0 = rest).is_some()
    }

    fn skip_spaces(&mut self) {
        while self.skip(" ") || self.skip("\u{202f}") {}
    }

    fn number(&mut self) -> Result<(i64, usize), Unfit> {
        let digits = self.take(u8::is_ascii_digit);
        (1..=8).contains(&digits.len()).then(|| (value_of(digits), digits.len())).ok_or(Unfit::Malformed)
    }

    fn piece(&mut self) -> Result<Piece, Unfit> {
        let name = self.take(u8::is_ascii_alphabetic);
        if name.is_empty() {
            let (number, length) = self.number()?;
            let _ = self.0.first().is_some_and(u8::is_ascii_lowercase)
                && ["st", "nd", "rd", "th"].iter().any(|end| self.skip(end));
            return Ok(Piece::Number(number, length));
        }
        let name = if name.eq_ignore_ascii_case(b"sept") { &name[..3] } else { name };
        let month = str::from_utf8(name).ok().and_then(|name| name.parse::<Month>().ok());
        month.map(|month| Piece::Month(month.number_from_month().into())).ok_or(Unfit::Malformed)
    }

    fn separator(&mut self) -> Result<u8, Unfit> {
        self.take(|byte| b"-/., ".contains(byte)).first().copied().ok_or(Unfit::Malformed)
    }

    fn sixtieths(&mut self) -> Result<i64, Unfit> {
        if let (count @ 0..60, 2) = self.number()? { Ok(count) } else { Err(Unfit::Malformed) }
    }

    fn time(&mut self) -> Result<i64, Unfit> {
        let (hour, _) = self.number()?;
        let minute = if self.skip(":") { self.sixtieths()? } else { return Err(Unfit::Malformed) };
        let mut micros = if self.skip(":") { self.sixtieths()? * SECOND } else { 0 };
        if self.skip(".") || self.skip(",") {
            let digits = self.take(u8::is_ascii_digit);
            let (kept, beyond) = digits.split_at(digits.len().min(6));
            if beyond.iter().any(|&digit| digit != b'0') {
                return Err(Unfit::Inexact);
            }
            micros += value_of(kept) * 10_i64.pow(6 - kept.len() as u32);
        }
        self.skip_spaces();
        let hour = match hour {
            1..=12 if self.skip("am") => hour % 12,
            1..=12 if self.skip("pm") => hour % 12 + 12,
            _ => hour,
        };
        Some((hour * 60 + minute) * 60 * SECOND + micros).filter(|&time| time <= DAY).ok_or(Unfit::Malformed)
    }

    fn offset(&mut self) -> Result<Option<i64>, Unfit> {
        self.skip_spaces();
        if self.skip("z") || self.skip("utc") || self.skip("gmt") {
            return Ok(Some(0));
        }
        let Some(sign) = self.skip("+").then_some(1).or_else(|| self.skip("-").then_some(-1)) else { return Ok(None) };
        let minutes = match self.number()? {
            (both @ ..1600, 4) if both % 100 < 60 => both / 100 * 60 + both % 100,
            (hours @ ..16, ..=2) => hours * 60 + if self.skip(":") { self.sixtieths()? } else { 0 },
            _ => return Err(Unfit::Malformed),
        };
        Ok(Some(sign * (minutes * 60 + if self.skip(":") { self.sixtieths()? } else { 0 }) * SECOND))
    }

    /// Year, month and day, and the order that they prove.
    fn date(&mut self, Spelling { order, century, .. }: Spelling) -> Result<([i64; 3], Order), Unfit> {
        use Piece::{Month, Number};

        let first = self.piece()?;
        if let Number(all, 8) = first {
            let date = match order {
                // Digits that could be a month and a day are not a year.
                Order::Day if all % 10_000 > 1231 => [all % 10_000, all / 10_000 % 100, all / 1_000_000],
                Order::Month if all % 10_000 > 1231 => [all % 10_000, all / 1_000_000, all / 10_000 % 100],
                _ => [all / 10_000, all / 100 % 100, all % 100],
            };
            return Ok((date, Order::Unknown));
        }
        let (separator, second, _, third) = (self.separator()?, self.piece()?, self.separator()?, self.piece()?);
        let full = |year: i64, length| match century {
            _ if length > 2 => Ok(year),
            Some(first) => Ok(first + (year - first).rem_euclid(100)),
            None => Err(Unfit::NoCentury),
        };
        let date = match (first, second, third, order) {
            (Number(year, 4..), Number(month, ..=2) | Month(month), Number(day, ..=2), _) => [year, month, day],
            (Number(day, ..=2), Month(month), Number(year, 4), _) => [year, month, day],
            (Month(month), Number(day, ..=2), Number(year, length @ (2 | 4)), _) => [full(year, length)?, month, day],
            (Number(day, ..=2), Number(month, ..=2) | Month(month), Number(year, length @ (2 | 4)), Order::Day)
            | (Number(month, ..=2), Number(day, ..=2), Number(year, length @ (2 | 4)), Order::Month)
            | (Number(day, ..=2), Month(month), Number(year, length @ 2), Order::Month)
            | (Number(year, length @ 2), Number(month, ..=2) | Month(month), Number(day, ..=2), Order::Year) => {
                [full(year, length)?, month, day]
            }
            (Number(one, ..=2), Number(other, ..=2), Number(year, 4), Order::Unknown) => match (one, other) {
                (13.., _) => return Ok(([year, other, one], Order::Day)),
                _ if one == other => [year, other, one],
                // Those who write points put the day first. One date that does not must not turn the others round.
                (_, ..=12) if separator == b'.' => return Ok(([year, other, one], Order::Day)),
                (_, 13..) if separator != b'.' => return Ok(([year, one, other], Order::Month)),
                _ => return Err(Unfit::AmbiguousDate),
            },
            (Number(_, ..=2), Number(..=31, ..=2) | Month(_), Number(_, 2), Order::Unknown) => {
                return Err(Unfit::AmbiguousDate);
            }
            _ => return Err(Unfit::Malformed),
        };
        Ok((date, Order::Unknown))
    }

    fn end<T>(&self, read: T) -> Result<T, Unfit> {
        self.0.is_empty().then_some(read).ok_or(Unfit::Malformed)
    }
}

fn value_of(digits: &[u8]) -> i64 {
    digits.iter().fold(0, |sum, digit| sum * 10 + i64::from(digit - b'0'))
}

/// A date, perhaps with a time and an offset.
pub fn parse(text: &str, spelling: Spelling) -> Result<Moment, Unfit> {
    if text.strip_prefix('-').unwrap_or(text).eq_ignore_ascii_case("infinity") {
        let days = if text.starts_with('-') { i64::MIN } else { i64::MAX };
        return Ok(Moment { days, time: None, offset: None, proves: Order::Unknown });
    }
    let before_christ = text.strip_suffix(" BC");
    let mut cursor = Cursor(before_christ.unwrap_or(text).as_bytes());
    let ([year, month, day], proves) = cursor.date(spelling)?;
    let has_time = !cursor.take(|byte| b"T, ".contains(byte)).is_empty();
    let (time, offset) = if has_time { (Some(cursor.time()?), cursor.offset()?) } else { (None, None) };

    let astronomical = if before_christ.is_some() { 1 - year } else { year };
    let date =
        NaiveDate::from_ymd_opt(astronomical.rem_euclid(400) as i32, month as u32, day as u32).filter(|_| year > 0);
    let days =
        i64::from(date.ok_or(Unfit::Malformed)?.to_epoch_days()) + astronomical.div_euclid(400) * DAYS_IN_400_YEARS;
    cursor.end(Moment { days, time, offset, proves })
}

/// Microseconds since midnight.
pub fn time(text: &str) -> Result<i64, Unfit> {
    let mut cursor = Cursor(text.as_bytes());
    cursor.time().and_then(|time| cursor.end(time))
}

pub fn print(out: &mut impl fmt::Write, days: i64, nanos: Option<i64>, zone: &str) -> fmt::Result {
    let date = NaiveDate::from_epoch_days(days.rem_euclid(DAYS_IN_400_YEARS) as i32).unwrap_or_default();
    let year = i64::from(date.year()) + days.div_euclid(DAYS_IN_400_YEARS) * 400;
    write!(out, "{:04}-{:02}-{:02}", if year > 0 { year } else { 1 - year }, date.month(), date.day())?;
    if let Some(nanos) = nanos {
        out.write_char(' ')?;
        print_time(out, nanos)?;
    }
    out.write_str(zone)?;
    out.write_str(if year > 0 { "" } else { " BC" })
}

pub fn print_time(out: &mut impl fmt::Write, nanos: i64) -> fmt::Result {
    let (seconds, mut fraction, mut width) = (nanos / 1_000_000_000, nanos % 1_000_000_000, 9);
    write!(out, "{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)?;
    if fraction == 0 {
        return Ok(());
    }
    while fraction % 10 == 0 {
        (fraction, width) = (fraction / 10, width - 1);
    }
    write!(out, ".{fraction:0width$}")
}
