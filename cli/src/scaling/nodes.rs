//! `howdah nodes`: adds and removes workers and coordinators.

use super::{PaceArguments, progress};
use crate::cluster::Cluster;
use std::process::ExitCode;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Wait until a worker that has been started has joined
    AddWorker(Worker),
    /// Move all shards off a worker, and keep new ones away
    Drain {
        #[command(flatten)]
        worker: Worker,
        #[command(flatten)]
        pace: PaceArguments,
    },
    /// Let a drained worker have shards again
    Undrain(Worker),
    /// Remove a worker that holds no shard, with its standbys
    RemoveWorker(Worker),
    /// Add a coordinator that has been started with --join
    AddCoordinator {
        id: u64,
        /// Where other daemons reach it
        #[arg(value_name = "HOST:PORT")]
        address: String,
        /// Then remove this coordinator, which need not be running
        #[arg(long, value_name = "ID")]
        replaces: Option<u64>,
        #[command(flatten)]
        cluster: Cluster,
    },
    /// Remove a coordinator, which need not be running
    RemoveCoordinator {
        id: u64,
        #[command(flatten)]
        cluster: Cluster,
    },
}

#[derive(clap::Args)]
pub struct Worker {
    /// Its name, its address or its group's number
    worker: String,
    #[command(flatten)]
    cluster: Cluster,
}

pub async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::AddWorker(Worker { worker, cluster }) => cluster.connect().await?.add_worker(&worker).await?,
        Command::Drain { worker: Worker { worker, cluster }, pace } => {
            let admin = cluster.connect().await?;
            while let Some(job) = admin.start_drain(&worker, pace.pace()).await? {
                progress::watch(&admin, job).await?;
            }
        }
        Command::Undrain(Worker { worker, cluster }) => cluster.connect().await?.set_draining(&worker, false).await?,
        Command::RemoveWorker(Worker { worker, cluster }) => cluster.connect().await?.remove_worker(&worker).await?,
        Command::AddCoordinator { id, address, replaces, cluster } => {
            cluster.connect().await?.add_coordinator(id, &address, replaces).await?
        }
        Command::RemoveCoordinator { id, cluster } => cluster.connect().await?.remove_coordinator(id).await?,
    }
    Ok(ExitCode::SUCCESS)
}
