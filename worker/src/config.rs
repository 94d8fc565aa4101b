//! A worker's flags.

use crate::postgres::supervisor::PostgresConfig;
use crate::replication::ReplicationConfig;
use crate::sync::SyncConfig;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(Clone, Debug, clap::Args)]
pub struct Config {
    /// This worker's name
    #[arg(long)]
    pub name: String,
    /// The worker group that it serves, from 1. Group 1 is the home group
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..))]
    pub group: u32,
    /// Where its PostgreSQL's data is kept
    #[arg(long)]
    pub dir: PathBuf,
    /// The folder with ca.crt, node.crt and node.key
    #[arg(long)]
    pub tls_dir: PathBuf,
    /// The address for other daemons
    #[arg(long)]
    pub listen: SocketAddr,
    /// Where other daemons reach that address [default: the same]
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// The --listen address of each coordinator
    #[arg(long = "coordinator", value_name = "HOST:PORT", required = true)]
    pub coordinators: Vec<String>,
    /// How many threads relay tasks
    #[arg(long, default_value_t = howdah_common::daemon::default_threads())]
    pub threads: NonZeroUsize,
    #[command(flatten)]
    pub replication: ReplicationConfig,
    #[command(flatten)]
    pub postgres: PostgresConfig,
    #[command(flatten)]
    pub sync: SyncConfig,
}
