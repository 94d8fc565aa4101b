//! The one binary: the daemons, a local cluster of them, and the admin commands.

mod status;
mod up;

use clap::Parser;
use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Scale-out PostgreSQL
#[derive(Parser)]
#[command(name = "howdah", version)]
enum Command {
    /// Run a whole cluster on this machine, and print its URL
    Up(up::Config),
    /// Run a coordinator
    Coordinator(howdah_coordinator::Config),
    /// Run a worker and its PostgreSQL
    Worker(howdah_worker::Config),
    /// Show the coordinators and workers of a running cluster
    Status(status::Arguments),
}

fn main() -> ExitCode {
    let command = Command::parse();
    howdah_common::telemetry::init();
    // Tests name in FAILPOINTS the steps at which a daemon is to stop.
    let _failpoints = fail::FailScenario::setup();
    let outcome = match command {
        Command::Up(config) => up::run(config),
        Command::Coordinator(config) => howdah_coordinator::run(config),
        Command::Worker(config) => howdah_worker::run(config),
        Command::Status(arguments) => block_on(status::run(arguments)),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn block_on(command: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
