//! The command line.

mod check;
mod dead_letters;
#[cfg(feature = "sandbox")]
mod drill;
mod init;
mod output;
mod rebuild;
mod reconcile;
mod report;
mod resend;
#[cfg(feature = "sandbox")]
mod running_dev;
mod send;
mod simulate;
mod status;
mod warnings;

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::{Parser, Subcommand};

use crate::config::{Config, FILE_VARIABLE, Layers, asks_for_json_logs};
use crate::db::{Plans, Pool, schema};
use crate::reconcile::Job;
use crate::replica::logging;
use crate::replica::signals::Signals;
#[cfg(feature = "sandbox")]
use crate::sandbox;
use crate::server::{self, Options, Role};
use output::say;
#[cfg(feature = "sandbox")]
use running_dev::config_or_dev;

const PATIENCE: Duration = Duration::from_mins(1);
const REPORT_PATIENCE: Duration = Duration::from_mins(10);
const BULK_PATIENCE: Duration = Duration::from_hours(2);
const SETTINGS_HELP: &str = "\
Without a config file, DATABASE_URL and STRIPE_WEBHOOK_SECRET (and optionally STRIPE_API_KEY) give
a source named `stripe`. Any setting can come from the environment, as in TALLYHOOK_SERVER__LISTEN,
or from a file that a variable names, as in DATABASE_URL_FILE.";

/// Receives payment webhooks, and turns them into billing state in Postgres, exactly once
#[derive(Parser)]
#[command(name = "tallyhook", version, after_help = SETTINGS_HELP)]
struct Cli {
    /// Read settings from this TOML file
    #[arg(long, global = true, env = FILE_VARIABLE, value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run on loopback, on a private Postgres that is kept between runs
    #[cfg(feature = "sandbox")]
    Dev {
        /// Add sample traffic, in a database of its own that each run makes afresh
        #[arg(long)]
        demo: bool,
        /// Keep the database and the secrets here
        #[arg(long, env = sandbox::home::FOLDER_VARIABLE, value_name = "DIR")]
        data_dir: Option<PathBuf>,
    },
    /// Write a first config and the SQL for roles, and say what to set up at the processor
    Init(init::Arguments),
    /// Migrate the database, then receive and apply webhooks
    Serve {
        /// The part to run
        #[arg(long, value_enum, default_value_t, ignore_case = true)]
        role: Role,
        /// Do not migrate, as for a database role that may not
        #[arg(long)]
        no_migrate: bool,
    },
    /// Apply the migrations that the database lacks
    Migrate,
    /// Test the config, the database, the recipients' patterns, the API keys and the endpoints
    Check,
    /// Sign events as their processor would, and post them
    Send(send::Arguments),
    /// Send the test events of one step of a user's story, and wait for them
    Simulate(simulate::Arguments),
    /// Show the alerts, and the health of each source and recipient
    Status {
        /// Exit with 1 while there is an alert
        #[arg(long)]
        check: bool,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// List, show, replay or resolve what kept failing
    DeadLetters(dead_letters::Arguments),
    /// Send a handler, queue or destination its stored messages again
    Rerun {
        #[command(flatten)]
        arguments: resend::Arguments,
        #[command(flatten)]
        past: resend::Past,
    },
    /// Send a handler, queue or destination the present state, as if it were new
    CatchUp(resend::Arguments),
    /// Run the event sweep and the object sweep now
    Reconcile(reconcile::Arguments),
    /// Import every object from the processor's API
    Backfill(reconcile::Arguments),
    /// Add up a month's money, for each source and currency
    Report(report::Arguments),
    /// Derive billing state again from the stored events, sending no messages
    Rebuild(rebuild::Arguments),
    /// Rehearse the failure modes on a throwaway database, and report
    #[cfg(feature = "sandbox")]
    Drill(drill::Arguments),
    #[cfg(not(feature = "sandbox"))]
    #[command(name = "dev", alias = "drill", hide = true)]
    LeftOut {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
}

pub fn main() -> ExitCode {
    let cli = Cli::parse();
    let runtime = tokio::runtime::Runtime::new().expect("the system can start threads");
    let result = runtime.block_on(run(cli.command, cli.config.as_deref()));
    // A handler that blocks its thread must not keep the process alive.
    runtime.shutdown_background();
    result.map_or_else(
        |error| {
            logging::say_fatal(&format!("{error:#}"), asks_for_json_logs(cli.config.as_deref()));
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

async fn run(command: Command, file: Option<&Path>) -> Result<()> {
    match command {
        #[cfg(feature = "sandbox")]
        Command::Dev { demo, data_dir } => {
            sandbox::dev::run(Layers::read(file)?, data_dir, demo, say).await
        }
        Command::Serve { role, no_migrate } => {
            let config = Config::load(file)?;
            logging::start(&config);
            server::serve(
                config,
                Options { role, no_migrate, ..Options::default() },
                Signals::listen()?,
            )
            .await
        }
        Command::Migrate => {
            let layers = Layers { is_for_migrating: true, ..Layers::read(file)? };
            #[cfg(feature = "sandbox")]
            let config = running_dev::with_dev(layers, file)?;
            #[cfg(not(feature = "sandbox"))]
            let config = layers.resolve()?;
            logging::start(&config);
            say(&match schema::migrate(config.migrate_database()?).await? {
                0 => "The schema is up to date.".into(),
                count => format!("Migrations applied: {count}."),
            });
            Ok(())
        }
        Command::Check => check::run(&config_or_dev(file)?).await,
        Command::Init(arguments) => init::run(file, arguments),
        Command::Send(arguments) => {
            let config = config_or_dev(file)?;
            let pool = if arguments.wait { Some(connect(&config, PATIENCE).await?) } else { None };
            send::run(&config, pool.as_ref(), arguments).await
        }
        Command::Simulate(arguments) => {
            #[cfg(feature = "sandbox")]
            let config = running_dev::config_to_simulate(file, &arguments.target)?;
            #[cfg(not(feature = "sandbox"))]
            let config = Config::load(file)?;
            simulate::run(&config, &connect(&config, PATIENCE).await?, arguments).await
        }
        Command::Status { json, check } => {
            status::run(&open(file, PATIENCE).await?, json, check).await
        }
        Command::Rerun { arguments, past } => {
            resend::run(&open(file, BULK_PATIENCE).await?, arguments, Some(past)).await
        }
        Command::CatchUp(arguments) => {
            resend::run(&open(file, BULK_PATIENCE).await?, arguments, None).await
        }
        Command::DeadLetters(arguments) => {
            dead_letters::run(&open(file, PATIENCE).await?, arguments).await
        }
        Command::Reconcile(arguments) => {
            reconcile::run(config_or_dev(file)?, Job::Reconcile, arguments).await
        }
        Command::Backfill(arguments) => {
            reconcile::run(config_or_dev(file)?, Job::Backfill, arguments).await
        }
        Command::Report(arguments) => {
            report::run(&open(file, REPORT_PATIENCE).await?, arguments).await
        }
        Command::Rebuild(arguments) => rebuild::run(config_or_dev(file)?, arguments).await,
        #[cfg(feature = "sandbox")]
        Command::Drill(arguments) => drill::run(arguments).await,
        #[cfg(not(feature = "sandbox"))]
        Command::LeftOut { .. } => {
            anyhow::bail!("this build has no `dev` or `drill`; build with the feature `sandbox`")
        }
    }
}

#[cfg(not(feature = "sandbox"))]
fn config_or_dev(file: Option<&Path>) -> Result<Config> {
    Config::load(file)
}

async fn open(file: Option<&Path>, timeout: Duration) -> Result<Pool> {
    connect(&config_or_dev(file)?, timeout).await
}

async fn connect(config: &Config, timeout: Duration) -> Result<Pool> {
    schema::require_installed(config.database()?).await?;
    Ok(Pool::new(config.database()?, 2, timeout, Plans::Fresh))
}

/// For a command that does a stage's work, and takes that stage's share of it.
fn own_pool(config: &Config) -> Result<Pool> {
    Ok(Pool::new(
        config.database()?,
        config.max_connections,
        config.timeouts.statement,
        Plans::Fresh,
    ))
}
