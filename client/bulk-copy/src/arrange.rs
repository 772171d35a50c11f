//! Fitting a source to a destination, before any row is read.

use encoding_rs::UTF_8;
use pgcdc_error::Result;
use pgcdc_tabular::column::Column;
use pgcdc_tabular::error::refusal;
use pgcdc_tabular::value::{Spelling, Type};

use crate::destination::Destination;
use crate::filter::Filter;
use crate::options::Options;
use crate::selection::{self, Pick};
use crate::source::Source;
use crate::steps::{Output, Steps};

/// Decides which columns go where, and as what.
pub fn arrange(
    options: &Options,
    source: &mut dyn Source,
    destination: &dyn Destination,
    jobs: usize,
) -> Result<Steps> {
    let mut picks = selection::select(source.columns(), options)?;
    if let Some(targets) = destination.columns() {
        selection::aim(&mut picks, targets, options.no_header && source.is_spelt() && options.rename.is_empty())?;
        if picks.iter().filter_map(|pick| pick.target).any(|place| !targets[place].is_nullable) {
            source.rule_out_null_rows();
        }
    }
    let is_new_table = destination.has_defaults() && destination.columns().is_none();
    if let Some((_, name)) = picks
        .iter()
        .filter_map(|pick| pick.cast.as_ref())
        .find(|(kind, _)| matches!(kind, Type::Other) && !is_new_table)
    {
        let hint = "It knows boolean, smallint, integer, bigint, real, double, numeric, date, time, timestamp, \
                    timestamptz, text, varchar, bytea, uuid, json and their arrays. A new table may have any type of \
                    its server's.";
        return Err(refusal(format!("--cast does not know the type {name}"), hint));
    }

    // A database does the filtering itself.
    let filter = options.filter.as_deref().filter(|_| source.as_database().is_none());
    let filtered = filter.map(|text| Filter::survey(text, source.columns())).transpose()?.unwrap_or_default();
    source.settle(&selection::needs(source.columns().len(), &picks, destination.columns(), &filtered), jobs)?;
    let filter = filter.map(|text| Filter::new(text, source.columns())).transpose()?;
    let steps = steps(source, picks, filter, destination, options.spelling())?;
    if !source.is_spelt() {
        refuse_idle_flags(options, &steps, destination)?;
    }
    destination.check(&steps).map(|()| steps)
}

fn steps(
    source: &dyn Source,
    picks: Vec<Pick>,
    filter: Option<Filter>,
    destination: &dyn Destination,
    spelling: Spelling,
) -> Result<Steps> {
    let (sources, is_spelt) = (source.columns(), source.is_spelt());
    let output = |pick: &Pick, target| -> Result<Output> {
        let (from, cast) = (&sources[pick.source], pick.cast.clone().map(|cast| cast.0));
        let is_instant = |column: &Column| matches!(column.kind.element(), Type::Instant(_));
        let is_local = destination.has_local_time() && is_instant(&target) && (is_spelt || !is_instant(from));
        refuse_other_currency(from, cast.is_some(), &target)?;
        let mut output = Output::new(target, Some((pick.source, from)), cast, is_spelt);
        output.is_local = is_local;
        Ok(output)
    };
    let mut outputs = Vec::new();
    for (place, target) in destination.columns().unwrap_or_default().iter().enumerate() {
        match picks.iter().find(|pick| pick.target == Some(place)) {
            Some(pick) => outputs.push(output(pick, target.clone())?),
            None if destination.has_defaults() => {}
            None if target.is_nullable => outputs.push(Output::new(target.clone(), None, None, false)),
            None => {
                let message =
                    format!("the destination's column {:?} takes no NULL, and the source has none for it", target.name);
                return Err(refusal(message, "Give it one with --rename."));
            }
        }
    }
    for pick in picks.iter().filter(|pick| pick.target.is_none()) {
        let mut column = Column { name: pick.name.clone(), limit: None, ..sources[pick.source].clone() };
        if let Some((kind, spelling)) = pick.cast.clone() {
            let is_servers_name = matches!(kind, Type::Other) || spelling.to_lowercase().starts_with("char");
            column = Column { declared: is_servers_name.then_some(spelling), kind, stored: None, ..column };
        }
        outputs.push(output(pick, destination.declare(column, pick.cast.is_some())?)?);
    }
    Ok(Steps::new(sources, filter, outputs, spelling))
}

/// Money is a count of a currency's least unit, so 1234 yen would arrive as 12.34 anywhere else.
fn refuse_other_currency(from: &Column, is_cast: bool, into: &Column) -> Result<()> {
    match from.currency().or(into.currency()) {
        Some(decimals) if is_cast || from.currency() != into.currency() => Err(refusal(
            format!("column {:?} is money with {decimals} decimals at one end, and not at the other", from.name),
            "Copy it as numeric: cast it in --query, or load it into a numeric column and convert that.",
        )),
        _ => Ok(()),
    }
}

/// Refuses a flag for CSV that a source of another format leaves with no effect.
fn refuse_idle_flags(options: &Options, steps: &Steps, destination: &dyn Destination) -> Result<()> {
    let (writes_csv, needs_mark) = (destination.is_csv(), destination.needs_decimal_mark());
    let of_source = "It tells how a source is spelt. A new CSV file is in UTF-8, with decimal points and ISO dates.";
    let (of_csv, reads_dates) = ("Neither end is CSV. Leave it out.", steps.parses(Type::has_date));
    let flags = [
        ("--encoding", options.encoding.is_some_and(|encoding| encoding != UTF_8), of_source),
        ("--decimal-comma", options.decimal_comma && !needs_mark && !steps.parses(Type::is_number), of_source),
        ("--date-format", options.date_format.is_some() && !reads_dates, of_source),
        ("--century", options.century.is_some() && !reads_dates, of_source),
        ("--skip", options.skip.is_some(), "The source is not CSV. --where chooses rows."),
        ("--delimiter", options.delimiter.is_some() && !writes_csv, of_csv),
        ("--no-header", options.no_header && !writes_csv, of_csv),
        ("--null", options.null.is_some() && !writes_csv, of_csv),
    ];
    let idle = flags.into_iter().find(|(_, is_idle, _)| *is_idle);
    idle.map_or(Ok(()), |(flag, _, hint)| Err(refusal(format!("{flag} has no effect on this copy"), hint)))
}
