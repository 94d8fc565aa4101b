//! The commands that grow, shrink and rebalance a cluster.

pub mod jobs;
pub mod nodes;
mod progress;
pub mod rebalance;
pub mod shards;

use howdah_client::scaling::Pace;

#[derive(clap::Args)]
pub struct PaceArguments {
    /// How many shards move at once [default: 4]
    #[arg(long, value_name = "N")]
    parallelism: Option<u32>,
    /// How much all moves together may copy in a second, such as 50MB [default: no limit]
    #[arg(long, value_name = "SIZE", value_parser = crate::size::parse)]
    bandwidth: Option<u64>,
}

impl PaceArguments {
    fn pace(&self) -> Pace {
        Pace { parallelism: self.parallelism, bytes_per_second: self.bandwidth }
    }
}
