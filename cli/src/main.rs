//! The one binary: the daemons, a local cluster of them, and the admin commands.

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
    /// Run a coordinator, which takes clients' connections
    Coordinator(howdah_coordinator::Config),
    /// Run a worker and its PostgreSQL, which hold the data
    Worker(howdah_worker::Config),
}

fn main() -> ExitCode {
    let command = Command::parse();
    howdah_common::telemetry::init();
    let outcome = match command {
        Command::Up(config) => up::run(config),
        Command::Coordinator(config) => howdah_coordinator::run(config),
        Command::Worker(config) => howdah_worker::run(config),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
