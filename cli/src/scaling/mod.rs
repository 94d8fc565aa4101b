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
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    bandwidth: Option<u64>,
}

impl PaceArguments {
    fn pace(&self) -> Pace {
        Pace { parallelism: self.parallelism, bytes_per_second: self.bandwidth }
    }
}

/// With PostgreSQL's units, each 1024 times the one before.
fn parse_size(text: &str) -> Result<u64, String> {
    let number = text.trim_end_matches(char::is_alphabetic);
    let power = ["", "kb", "mb", "gb"].iter().position(|unit| text[number.len()..].eq_ignore_ascii_case(unit));
    let size =
        number.trim().parse::<u64>().ok().zip(power).and_then(|(number, power)| number.checked_mul(1 << (10 * power)));
    size.filter(|&size| size > 0).ok_or_else(|| "expected a whole number above 0, perhaps with kB, MB or GB".into())
}
