//! The one binary: the daemons, a local cluster of them, and the admin commands.

mod backup;
mod check;
mod cluster;
mod distribution;
mod scaling;
mod size;
mod standbys;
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
    /// Make a standby its group's primary, with no statement lost
    Switchover(standbys::Switchover),
    /// Take a standby out of its group
    RemoveStandby(standbys::Removal),
    /// Add, drain and remove workers and coordinators
    #[command(subcommand)]
    Nodes(scaling::nodes::Command),
    /// Move shards until the workers' shares are even. Shows its plan first
    Rebalance(scaling::rebalance::Arguments),
    /// List, move, copy and split shards
    #[command(subcommand)]
    Shards(scaling::shards::Command),
    /// List, watch and stop the jobs that move shards
    Jobs(scaling::jobs::Arguments),
    /// Verify a database's shards, reference copies and global indexes. Exits with 3 if any is damaged
    Check(check::Arguments),
    /// Back up a running cluster, and manage its backups and restore points
    Backup(backup::Arguments),
    /// Build a new cluster, or one node of it, from a backup
    Restore(backup::restore::Arguments),
    /// Print the SQL that distributes a database's tables again after a restore
    Distribution(distribution::Arguments),
}

fn main() -> ExitCode {
    let command = Command::parse();
    howdah_common::telemetry::init();
    // Tests name in FAILPOINTS the steps at which a daemon is to stop.
    let _failpoints = fail::FailScenario::setup();
    let ended = |()| ExitCode::SUCCESS;
    let outcome = match command {
        Command::Up(config) => up::run(config).map(ended),
        Command::Coordinator(config) => howdah_coordinator::run(config).map(ended),
        Command::Worker(config) => howdah_worker::run(config).map(ended),
        Command::Status(arguments) => block_on(status::run(arguments)),
        Command::Switchover(arguments) => block_on(standbys::switch_over(arguments)),
        Command::RemoveStandby(arguments) => block_on(standbys::remove(arguments)),
        Command::Nodes(command) => block_on(scaling::nodes::run(command)),
        Command::Rebalance(arguments) => block_on(scaling::rebalance::run(arguments)),
        Command::Shards(command) => block_on(scaling::shards::run(command)),
        Command::Jobs(arguments) => block_on(scaling::jobs::run(arguments)),
        Command::Check(arguments) => block_on(check::run(arguments)),
        Command::Backup(arguments) => block_on(backup::run(arguments)),
        Command::Restore(arguments) => block_on(backup::restore::run(arguments)),
        Command::Distribution(arguments) => block_on(distribution::run(arguments)),
    };
    outcome.unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        ExitCode::FAILURE
    })
}

fn block_on(command: impl Future<Output = anyhow::Result<ExitCode>>) -> anyhow::Result<ExitCode> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(command)
}
