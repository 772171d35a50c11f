//! Whether an interval's text has anything finer than its column keeps.
//!
//! An interval is months, days and microseconds. The server hands a fraction of one down to the next, but carries
//! nothing up: `interval day` drops all of `48 hours`. Each quantity in the text must fit by itself.

use super::unfit::Unfit;

const SECOND: i128 = 1_000_000;
const MINUTE: i128 = 60 * SECOND;
const HOUR: i128 = 60 * MINUTE;
const DAY: i128 = 24 * HOUR;
const MONTH: i128 = 30 * DAY;
const YEAR: i128 = 12 * MONTH;

/// The least step of a type such as `interval day to hour`, which keeps so many `digits` if it has seconds.
pub fn step(name: &str, digits: u32) -> i128 {
    let last_field = name.rsplit(' ').next().and_then(unit);
    last_field.filter(|&field| field > SECOND).unwrap_or(10_i128.pow(6 - digits))
}

fn unit(word: &str) -> Option<i128> {
    Some(match word {
        "us" | "usec" | "usecs" | "usecond" | "useconds" | "microsecond" | "microseconds" => 1,
        "ms" | "msec" | "msecs" | "msecond" | "mseconds" | "millisecond" | "milliseconds" => 1000,
        "s" | "sec" | "secs" | "second" | "seconds" => SECOND,
        "m" | "min" | "mins" | "minute" | "minutes" => MINUTE,
        "h" | "hr" | "hrs" | "hour" | "hours" => HOUR,
        "d" | "day" | "days" => DAY,
        "w" | "week" | "weeks" => 7 * DAY,
        "mon" | "mons" | "month" | "months" => MONTH,
        "y" | "yr" | "yrs" | "year" | "years" => YEAR,
        "dec" | "decs" | "decade" | "decades" => 10 * YEAR,
        "c" | "cent" | "century" | "centuries" => 100 * YEAR,
        "mil" | "mils" | "millennium" | "millennia" => 1000 * YEAR,
        _ => return None,
    })
}

pub fn check(text: &str, step: i128) -> Result<(), Unfit> {
    if step == 1 && !text.contains('.') && !text.contains("e-") && !text.contains("E-") {
        return Ok(());
    }
    let text = text.trim_ascii().to_ascii_lowercase();
    // ISO 8601 has M for months before its T, and for minutes after it.
    let iso = text.strip_prefix('p').map(|rest| rest.split_once('t').unwrap_or((rest, "")));
    let spelt_out = iso.map(|(date, time)| format!("{} {time}", date.replace('m', "mon")));
    let mut rest = spelt_out.as_deref().unwrap_or(&text);
    while let Some(start) = rest.find(|letter: char| letter.is_ascii_digit() || letter == '.') {
        let (number, after) = leading(&rest[start..], |letter| letter.is_ascii_digit() || ".:-".contains(letter));
        let word;
        (word, rest) = leading(after.trim_ascii_start(), |letter| letter.is_ascii_alphabetic());
        let units: &[i128] = match (number.matches(':').count(), word) {
            (1, _) if number.contains('.') => &[MINUTE, SECOND],
            (1.., _) => &[HOUR, MINUTE, SECOND],
            _ if number.contains('-') => &[YEAR, MONTH, DAY],
            // A number by itself counts days before a time, and otherwise the type's last field.
            (_, "") if iso.is_none() && rest.contains(':') => &[DAY],
            (_, "" | "ago") if iso.is_none() => &[step.max(SECOND)],
            _ => &[unit(word).ok_or(Unfit::Malformed)?],
        };
        number.split([':', '-']).zip(units).try_for_each(|(number, &unit)| quantity(number, unit, step))?;
    }
    Ok(())
}

fn leading(text: &str, is_wanted: impl Fn(char) -> bool) -> (&str, &str) {
    text.split_at(text.find(|letter| !is_wanted(letter)).unwrap_or(text.len()))
}

fn quantity(number: &str, unit: i128, step: i128) -> Result<(), Unfit> {
    let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
    let decimals = decimals.trim_end_matches('0');
    let count: i128 = format!("0{whole}{decimals}").parse().map_err(|_| Unfit::Malformed)?;
    // A fraction of a year is rounded to months.
    let least = if unit >= YEAR { step.max(MONTH) } else { step };
    let is_dropped = [DAY, MONTH].iter().any(|&field| unit < field && step >= field);
    let divisor = 10_i128.checked_pow(decimals.len() as u32).and_then(|scale| scale.checked_mul(least));
    let is_whole = count.checked_mul(unit).zip(divisor).is_some_and(|(size, divisor)| size % divisor == 0);
    (count == 0 || is_whole && !is_dropped).then_some(()).ok_or(Unfit::Inexact)
}
