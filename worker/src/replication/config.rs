//! A worker's flags for standbys and failover.

use clap::ValueEnum;
use howdah_common::group::MOST_STANDBYS;

#[derive(Clone, Debug, clap::Args)]
pub struct ReplicationConfig {
    /// Join the group as a standby. Once the group knows the worker, the catalog says which part it has
    #[arg(long)]
    pub standby: bool,
    /// Where it runs. Synchronous standbys are chosen from different zones
    #[arg(long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub zone: Option<String>,
    /// How many of the group's standbys each commit waits for [default: as before, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=i64::from(MOST_STANDBYS)))]
    pub synchronous_standbys: Option<u32>,
    #[command(flatten)]
    pub failure: FailureConfig,
}

#[derive(Clone, Debug, clap::Args)]
pub struct FailureConfig {
    /// What a group does while none of its standbys is up [default: as before, else continue]
    #[arg(long, value_enum)]
    pub without_standby: Option<WithoutStandby>,
    /// For how long a primary or standby must fail before its group goes on without it [default: as before, else 2000]
    #[arg(long, value_name = "MILLISECONDS", value_parser = clap::value_parser!(u64).range(1000..=600_000))]
    pub failure_timeout: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum WithoutStandby {
    /// Go on with one copy
    Continue,
    /// Refuse writes
    StopWrites,
}

impl FailureConfig {
    /// The flags that give another process the same.
    pub fn flags(&self) -> Vec<String> {
        let policy = self.without_standby.and_then(|policy| policy.to_possible_value());
        let policy = policy.map(|policy| format!("--without-standby={}", policy.get_name()));
        policy.into_iter().chain(self.failure_timeout.map(|timeout| format!("--failure-timeout={timeout}"))).collect()
    }
}
