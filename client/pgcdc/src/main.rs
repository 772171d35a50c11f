//! The `pgcdc` program: arguments, logging, signals and the exit status.

#![forbid(unsafe_code)]

mod agent;
mod monitor;
mod moving;
mod reverse;
mod subscribers;

use std::fmt::Display;
use std::io::{IsTerminal, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand};
use futures_util::future::LocalBoxFuture;
#[cfg(feature = "copy")]
use pgcdc_bulk_copy as copy;
use pgcdc_connection::Target;
use pgcdc_distributor::Address;
use pgcdc_error::Result;
use pgcdc_log_reader as log_reader;
use pgcdc_monitor::Status;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

use self::subscribers::Addresses;

const WRONG_USAGE: u8 = 2;
const WATCH_INTERVAL: Duration = Duration::from_secs(2);

/// Transactional replication for PostgreSQL databases that have the pg_cdc extension, and bulk copy for any.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 done, 1 failed or found a difference, 2 wrong usage.")]
struct Arguments {
    /// The database that holds the extension, as psql takes it: a name, keywords or a URL
    #[arg(short, long, global = true, value_name = "CONN")]
    dbname: Option<String>,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fill subscribers and feed them from the queue
    Agent {
        /// Serve this subscription only, rather than every one that has an address
        #[arg(long, value_name = "NAME")]
        subscription: Option<String>,

        /// Where that subscription's subscriber is, in place of its stored address
        #[arg(long, value_name = "CONN", requires = "subscription")]
        subscriber: Option<String>,

        /// Deliver all that committed before the start, then exit
        #[arg(long)]
        once: bool,

        /// Serve Prometheus metrics at this host:port; :port is on every interface
        #[arg(long, value_name = "ADDR", value_parser = parse_address)]
        metrics: Option<SocketAddr>,

        /// Let this machine's metadata service be asked for an object store's credentials
        #[arg(long)]
        cloud_identity: bool,

        /// A file of librdkafka's properties for subscribers that are Kafka, a name=value on each line
        #[cfg(feature = "copy")]
        #[arg(long, value_name = "FILE")]
        kafka_config: Option<PathBuf>,
    },

    /// Feed a distributor from its remote publisher
    LogReader {
        /// Carry out the pending calls, store all that committed before the start, then exit
        #[arg(long)]
        once: bool,
    },

    /// Show the WAL, the queues and the subscribers, and which of them is behind and why
    Status {
        /// Show it again every two seconds
        #[arg(long, conflicts_with = "check")]
        watch: bool,

        /// Exit with 1 if there is a problem
        #[arg(long)]
        check: bool,

        /// Count a lag past this as a problem: 30s, 5min, 1h
        #[arg(long, value_name = "T", value_parser = parse_duration)]
        max_lag: Option<Duration>,

        /// Report in JSON
        #[arg(long)]
        json: bool,
    },

    /// Serve a web page that shows replication and history, and can repair a subscription
    Monitor(monitor::Options),

    /// Print the history of captured tables, in commit order
    Changes {
        /// Only this table's
        #[arg(long, value_name = "TABLE")]
        table: Option<String>,

        /// Start at a time, at an LSN, or so long ago: 30s, 5min, 1h
        #[arg(long, value_name = "T")]
        since: Option<String>,

        /// Go on with what comes later
        #[arg(long)]
        follow: bool,

        /// Print what this consumer has yet to read, and acknowledge it
        #[arg(long, value_name = "NAME", conflicts_with_all = ["table", "since"])]
        consumer: Option<String>,

        /// Print a line of JSON for each
        #[arg(long)]
        json: bool,
    },

    /// Compare a subscriber's rows with the publisher's, while writes go on
    Validate {
        #[command(flatten)]
        one: OneSubscription,

        /// Give the subscriber the publisher's rows where they differ
        #[arg(long)]
        repair: bool,

        /// Let this machine's metadata service be asked for an object store's credentials
        #[arg(long)]
        cloud_identity: bool,
    },

    /// Check that writes have stopped, drain the queue, set the sequences, and list what was never published
    Cutover {
        #[command(flatten)]
        one: OneSubscription,

        /// Only check and list; change nothing
        #[arg(long)]
        check: bool,

        /// Afterwards have the new server feed the former one, with no copy
        #[arg(long)]
        reverse: bool,
    },

    /// Move a whole database to another server, with a pause of seconds for the application
    Move {
        /// The database to move to, as psql takes it. It must exist
        #[arg(long, value_name = "CONN")]
        to: String,

        /// The name of the publication and the subscription
        #[arg(long, value_name = "NAME", default_value = "move")]
        name: String,

        /// The application has been stopped, so cut over without asking
        #[arg(long)]
        cutover: bool,

        /// Afterwards have the new server feed the former one, with no copy
        #[arg(long)]
        reverse: bool,
    },

    /// Copy rows between databases, files and Delta Lake, all or nothing; with -d it is recorded there
    #[cfg(feature = "copy")]
    Copy(Box<copy::Options>),

    /// Print the script that has a shell complete these commands
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },

    /// Write the man pages into a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
}

#[derive(Args)]
struct OneSubscription {
    /// The subscription
    #[arg(long, value_name = "NAME")]
    subscription: String,

    /// Where its subscriber is, in place of its stored address
    #[arg(long, value_name = "CONN")]
    subscriber: Option<String>,

    /// Report in JSON
    #[arg(long)]
    json: bool,
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let text = if text.starts_with(':') { format!("0.0.0.0{text}") } else { text.into() };
    let found = text.to_socket_addrs().map_err(|error| format!("{error}; give host:port, such as 127.0.0.1:9187"))?;
    found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| "the host has no address".into())
}

/// A bare number is seconds.
fn parse_duration(text: &str) -> Result<Duration, humantime::DurationError> {
    humantime::parse_duration(&if text.parse::<f64>().is_ok() { format!("{text}s") } else { text.into() })
}

/// A connection that is given without `-d` would be quoted back, with any password.
fn without_secrets(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidArg, ContextKind::InvalidSubcommand] {
        if error
            .get(kind)
            .map(ToString::to_string)
            .is_some_and(|text| !text.starts_with('-') && text.contains(['=', '@']))
        {
            error.insert(kind, ContextValue::String("(a connection, which goes after -d or --subscriber)".into()));
        }
    }
    error
}

/// The second thread reads and writes the sockets, so that a server is fed while we prepare what follows.
#[tokio::main(worker_threads = 1)]
async fn main() -> ExitCode {
    let Arguments { dbname, command } = Arguments::try_parse().unwrap_or_else(|error| without_secrets(error).exit());
    // The other commands have a report to print, and their deliveries are not the news.
    let level = match command {
        Command::Agent { .. } | Command::LogReader { .. } => "warn,pgcdc=info",
        #[cfg(feature = "copy")]
        Command::Copy(_) => "off,pgcdc=info",
        _ => "warn",
    };
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("PGCDC_LOG").unwrap_or_else(|_| level.into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();

    let runs_until_stopped = matches!(
        command,
        Command::Agent { once: false, .. }
            | Command::LogReader { once: false }
            | Command::Status { watch: true, .. }
            | Command::Monitor(_)
            | Command::Changes { follow: true, .. }
    );
    let work = match prepare(command, dbname.as_deref()) {
        Ok(work) => work,
        Err(error) => {
            tracing::error!("{error}");
            return ExitCode::from(WRONG_USAGE);
        }
    };
    let is_done = tokio::select! {
        biased;
        // Nothing needs winding down: a subscriber rolls back what it has not committed, and a copy has shown nothing.
        Ok(()) = told_to_stop() => {
            tracing::info!("stopping");
            runs_until_stopped
        }
        outcome = work => outcome.inspect_err(|error| tracing::error!("{error}")).unwrap_or(false),
    };
    if is_done { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

/// Gives false where it ran, and found something wrong.
type Work = LocalBoxFuture<'static, Result<bool>>;

/// An error here is one of usage.
fn prepare(command: Command, dbname: Option<&str>) -> Result<Work> {
    let addresses = |subscriber: Option<&str>| {
        let target = Target::parse(dbname.unwrap_or_default())?;
        Addresses::new(Address::new(target, |target| Box::pin(log_reader::catch_up(target))), subscriber)
    };
    Ok(match command {
        Command::Agent {
            subscription,
            subscriber,
            once,
            metrics,
            cloud_identity,
            #[cfg(feature = "copy")]
            kafka_config,
        } => {
            let addresses = Addresses {
                may_ask_cloud: cloud_identity,
                #[cfg(feature = "copy")]
                kafka: kafka_config.as_deref().map(pgcdc_sink_kafka::Properties::read).transpose()?.unwrap_or_default(),
                ..addresses(subscriber.as_deref())?
            };
            let options = agent::Options { addresses, subscription, once, metrics };
            Box::pin(async { agent::run(options).await.map(|()| true) })
        }
        Command::LogReader { once } => {
            let distributor = addresses(None)?.distributor.target;
            Box::pin(async move { log_reader::run(&distributor, once).await.map(|()| true) })
        }
        Command::Status { watch: is_watched, check, max_lag, json } => {
            let distributor = addresses(None)?.distributor.target;
            Box::pin(async move {
                if is_watched {
                    return watch(&distributor, max_lag, json).await;
                }
                let status = Status::read(&distributor, max_lag).await?;
                Ok(print(&status, json) && (status.is_healthy || !check))
            })
        }
        Command::Monitor(options) => {
            let server = options.server(addresses(None)?)?;
            Box::pin(async { server.run().await.map(|never| match never {}) })
        }
        Command::Changes { table, since, follow, consumer, json } => {
            let distributor = addresses(None)?.distributor.target;
            let options = pgcdc_history::Options { table, since, consumer, follow, json };
            Box::pin(async move { pgcdc_history::run(&distributor, options).await.map(|()| true) })
        }
        Command::Validate { one, repair, cloud_identity } => {
            let addresses = Addresses { may_ask_cloud: cloud_identity, ..addresses(one.subscriber.as_deref())? };
            Box::pin(async move {
                let report = addresses.validate(agent::named(&addresses, &one.subscription).await?, repair).await?;
                Ok(print(&report, one.json) && report.is_equal)
            })
        }
        Command::Cutover { one, check, reverse } => {
            let addresses = addresses(one.subscriber.as_deref())?;
            Box::pin(async move {
                let report =
                    moving::cut_over(&addresses, &one.subscription, (check, reverse), Default::default()).await?;
                Ok(print(&report, one.json) && report.is_complete())
            })
        }
        Command::Move { to, name, cutover, reverse } => {
            let addresses = addresses(Some(&to))?;
            Box::pin(async move {
                let report = moving::run(&addresses, &name, cutover, reverse).await?;
                Ok(report.is_none_or(|report| print(&report, false) && report.is_complete()))
            })
        }
        #[cfg(feature = "copy")]
        Command::Copy(options) => {
            let (json, is_piped) = (options.json, options.writes_to_standard_output());
            let request = copy::Request::new(*options, dbname)?;
            let out: Box<dyn Write> = if is_piped { Box::new(std::io::stderr()) } else { Box::new(std::io::stdout()) };
            // A decoder's panic is caught, and reported as an error of its file.
            std::panic::set_hook(Box::new(|panic| tracing::debug!("{panic}")));
            // The copy has been made, whether or not anyone reads the report.
            Box::pin(async move { copy::run(request).await.map(|outcome| print_to(out, &outcome, json) | true) })
        }
        Command::Completions { shell } => Box::pin(async move {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "pgcdc", &mut script);
            Ok(std::io::stdout().write_all(&script).is_ok())
        }),
        Command::Man { folder } => Box::pin(async move {
            let written = clap_mangen::generate_to(Arguments::command(), &folder);
            Ok(written.inspect_err(|error| tracing::error!("could not write to {}: {error}", folder.display())).is_ok())
        }),
    })
}

/// It outlives a restart of the server, and ends when nobody reads.
async fn watch(distributor: &Target, max_lag: Option<Duration>, json: bool) -> Result<bool> {
    let clear = if !json && std::io::stdout().is_terminal() { "\x1b[2J\x1b[H" } else { "" };
    loop {
        match Status::read(distributor, max_lag).await {
            Ok(status) if write!(std::io::stdout(), "{clear}").is_ok() && print(&status, json) => {}
            Ok(_) => return Ok(true),
            Err(error) if error.is_transient() => tracing::warn!("{error}"),
            Err(error) => return Err(error),
        }
        tokio::time::sleep(WATCH_INTERVAL).await;
    }
}

/// False where it could not be written.
fn print(report: &(impl Serialize + Display), json: bool) -> bool {
    print_to(std::io::stdout(), report, json)
}

fn print_to(mut out: impl Write, report: &(impl Serialize + Display), json: bool) -> bool {
    let text = if json { format!("{}\n", serde_json::json!(report)) } else { report.to_string() };
    out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
}

async fn told_to_stop() -> std::io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
