//! Runs the tests that this pass is for, and shows the others as ignored, with the reason.
//!
//! Rust's own runner decides at compile time what is ignored, whereas one binary serves all our passes. libtest-mimic
//! decides at run time, but captures no output, so each test runs in a process of its own.

use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::thread::available_parallelism;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::Parser;
use libtest_mimic::{Arguments, Completion, Trial};

use crate::tags::{Tag, group};

/// Tells such a process the path of its test.
const CHILD: &str = "PG_CDC_TEST";

/// How long each test has taken.
static TIMES: Mutex<Vec<(Duration, &str)>> = Mutex::new(Vec::new());

/// What `#[test]` registers.
pub struct Test {
    pub path: &'static str,
    pub run: fn() -> ExitCode,
}

/// What `#[tag]` and `tag_module!` register: the path of a test or a module, with a tag and the reason for it.
pub struct Tagged {
    pub path: &'static str,
    pub with: (Tag, &'static str),
}

inventory::collect!(Test);
inventory::collect!(Tagged);

#[derive(Parser)]
struct Options {
    #[command(flatten)]
    arguments: Arguments,
    /// Further filters. A test runs if it matches any.
    more_filters: Vec<String>,
}

impl Test {
    fn name(&self) -> &'static str {
        self.path.split_once("::").map_or(self.path, |(_crate, name)| name)
    }

    fn tags(&self) -> impl Iterator<Item = (Tag, &'static str)> {
        let is_below =
            |path| self.path.strip_prefix(path).is_some_and(|rest| rest.is_empty() || rest.starts_with("::"));
        inventory::iter::<Tagged>().filter(move |tagged| is_below(tagged.path)).map(|tagged| tagged.with)
    }

    fn reason_to_ignore(&self, is_asked_for: bool) -> Result<Option<String>> {
        for (tag, reason) in self.tags() {
            if !tag.lets_run(is_asked_for)? {
                return Ok(Some(format!("{tag:?}: {reason}")));
            }
        }
        Ok(None)
    }

    fn run_apart(&self, captures: bool) -> Result<()> {
        // A pipe would stay open for as long as any program lives that the test has left behind.
        let output = tempfile::NamedTempFile::new()?;
        let mut child = Command::new(env::current_exe()?);
        if captures {
            child.stdout(output.as_file().try_clone()?).stderr(output.as_file().try_clone()?);
        }
        let started = Instant::now();
        let status = child.env(CHILD, self.path).stdin(Stdio::null()).status()?;
        TIMES.lock().unwrap().push((started.elapsed(), self.name()));
        ensure!(status.success(), "{}The test ended with {status}.", String::from_utf8_lossy(&fs::read(&output)?));
        Ok(())
    }
}

/// Takes the usual arguments of a test binary. `--list` names only the tests that would run.
pub fn run() -> Result<ExitCode> {
    let mut tests: Vec<_> = inventory::iter::<Test>().collect();
    if let Ok(path) = env::var(CHILD) {
        return Ok((tests.iter().find(|test| test.path == path).context("there is no such test")?.run)());
    }

    let Options { mut arguments, more_filters: mut filters } = Options::parse();
    filters.extend(arguments.filter.take());
    // A test spends a part of its time waiting for its servers.
    let threads = env::var("RUST_TEST_THREADS").map_or(Ok(2 * available_parallelism()?.get()), |text| text.parse())?;
    arguments.test_threads.get_or_insert(threads);

    let matches = |name: &str, filter: &str| if arguments.exact { name == filter } else { name.contains(filter) };
    tests.retain(|test| filters.is_empty() || filters.iter().any(|filter| matches(test.name(), filter)));
    tests.retain(|test| group().is_none() || test.tags().any(|(tag, _)| tag.is_the_group()));
    tests.sort_by_key(|test| test.name());
    ensure!(!tests.is_empty(), "no test has that name or is in that group");

    let (is_asked_for, captures) = (!filters.is_empty() || group().is_some(), !arguments.nocapture);
    let mut trials = Vec::new();
    for test in tests {
        match test.reason_to_ignore(is_asked_for)? {
            None => trials.push(Trial::test(test.name(), move || Ok(test.run_apart(captures)?))),
            Some(_) if arguments.list => {}
            reason => trials.push(Trial::ignorable_test(test.name(), || Ok(Completion::Ignored { reason }))),
        }
    }
    let conclusion = libtest_mimic::run(&arguments, trials);
    let mut times = TIMES.lock().unwrap();
    times.sort();
    for (time, name) in times.iter().rev().take(times.len() / 20) {
        println!("among the slowest, {time:5.1?}: {name}");
    }
    Ok(conclusion.exit_code())
}
