//! A coordinator's flags.

use howdah_common::ids::CoordinatorId;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;

#[derive(Clone, Debug, clap::Args)]
pub struct Config {
    /// This coordinator's number, from 1
    #[arg(long)]
    pub id: u64,
    /// Where the Raft log is kept
    #[arg(long)]
    pub dir: PathBuf,
    /// The folder with ca.crt, node.crt and node.key
    #[arg(long)]
    pub tls_dir: PathBuf,
    /// The address for clients, of both PostgreSQL's protocol and gRPC
    #[arg(long)]
    pub sql_listen: SocketAddr,
    /// The address for other daemons
    #[arg(long)]
    pub listen: SocketAddr,
    /// This coordinator and others, each with its --listen address. At the first start, all that make the cluster
    #[arg(long = "peer", value_name = "ID=HOST:PORT", required = true, value_parser = parse_peer)]
    pub peers: Vec<(CoordinatorId, String)>,
    /// With an empty directory, wait to be added to a running cluster instead of making a new one
    #[arg(long)]
    pub join: bool,
    /// How many threads serve clients
    #[arg(long, default_value_t = howdah_common::daemon::default_threads())]
    pub threads: NonZeroUsize,
}

fn parse_peer(text: &str) -> Result<(CoordinatorId, String), String> {
    let peer = text.split_once('=').and_then(|(id, address)| Some((CoordinatorId(id.parse().ok()?), address.into())));
    peer.ok_or_else(|| "expected a number, `=` and an address, as in 1=10.0.0.1:7001".into())
}
