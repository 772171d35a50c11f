//! The `pgcdc` program: arguments, logging, signals and the exit status.

#![forbid(unsafe_code)]

use std::io::IsTerminal;
use std::process::ExitCode;

use clap::{Args, Parser, Subcommand};
use pgcdc::agent;
use pgcdc::connection::{ConnectionError, Target};
use tokio::signal::unix::{SignalKind, signal};
use tracing_subscriber::EnvFilter;

const WRONG_USAGE: u8 = 2;

/// Transactional replication for PostgreSQL databases that have the pg_cdc extension.
#[derive(Parser)]
#[command(version, after_help = "Exit status: 0 done, 1 failed, 2 wrong usage.")]
struct Arguments {
    /// The database that holds the extension, as psql takes it: a name, keywords or a URL
    #[arg(short, long, global = true, value_name = "CONN", default_value = "", hide_default_value = true)]
    dbname: String,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Fill subscribers and feed them from the queue
    Agent(AgentArguments),
}

#[derive(Args)]
struct AgentArguments {
    /// Serve this subscription only, rather than every one that has an address
    #[arg(long, value_name = "NAME")]
    subscription: Option<String>,

    /// Where that subscription's subscriber is, in place of its stored address
    #[arg(long, value_name = "CONN", requires = "subscription")]
    subscriber: Option<String>,

    /// Deliver all that committed before the start, then exit
    #[arg(long)]
    once: bool,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Arguments { dbname, command: Command::Agent(arguments) } = Arguments::parse();
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::try_from_env("PGCDC_LOG").unwrap_or_else(|_| "info".into()))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();

    let once = arguments.once;
    let options = match agent_options(&dbname, arguments) {
        Ok(options) => options,
        Err(error) => {
            tracing::error!("{}", pgcdc::Failure::from(error));
            return ExitCode::from(WRONG_USAGE);
        }
    };
    tokio::select! {
        outcome = agent::run(options) => match outcome {
            Ok(()) => ExitCode::SUCCESS,
            Err(failure) => {
                tracing::error!("{failure}");
                ExitCode::FAILURE
            }
        },
        // Nothing needs winding down: a subscriber rolls back what it has not committed.
        Ok(()) = told_to_stop() => {
            tracing::info!("stopping");
            if once { ExitCode::FAILURE } else { ExitCode::SUCCESS }
        }
    }
}

fn agent_options(dbname: &str, arguments: AgentArguments) -> Result<agent::Options, ConnectionError> {
    Ok(agent::Options {
        distributor: Target::parse(dbname)?,
        subscription: arguments.subscription,
        subscriber: arguments.subscriber.as_deref().map(Target::parse).transpose()?,
        once: arguments.once,
    })
}

async fn told_to_stop() -> std::io::Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}
