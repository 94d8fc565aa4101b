//! The flags of replica sync.

use std::time::Duration;

#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Replica sync")]
pub struct SyncConfig {
    /// How long a sync window waits for a lock
    #[arg(long, env = "HOWDAH_SYNC_LOCK_TIMEOUT_MS", default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..=3_600_000))]
    pub sync_lock_timeout_ms: u32,
    /// How often a window is tried before its job shows who holds the lock
    #[arg(long, env = "HOWDAH_SYNC_ATTEMPTS", default_value_t = 5, value_parser = clap::value_parser!(u32).range(1..=16))]
    pub sync_attempts: u32,
    /// The pause after a window's first lock timeout. It doubles after each further one
    #[arg(long, env = "HOWDAH_SYNC_BACKOFF_MS", default_value_t = 200)]
    pub sync_backoff_ms: u32,
    /// The most that is added to each pause at random
    #[arg(long, env = "HOWDAH_SYNC_JITTER_MS", default_value_t = 400)]
    pub sync_jitter_ms: u32,
    /// A replica that falls this far behind this worker's log is built again, so that the log cannot fill the disk
    #[arg(long, env = "HOWDAH_SYNC_MAX_LAG_MB", default_value_t = 16_384)]
    pub sync_max_lag_mb: u32,
}

impl SyncConfig {
    /// One for each retry.
    pub fn pauses(&self) -> impl Iterator<Item = Duration> {
        let pause = |retry| (u64::from(self.sync_backoff_ms) << retry) + u64::from(self.jitter());
        (0..self.sync_attempts - 1).map(pause).map(Duration::from_millis)
    }

    fn jitter(&self) -> u32 {
        rand::random_range(0..=self.sync_jitter_ms)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use clap::Parser;

    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        sync: SyncConfig,
    }

    #[test]
    fn five_attempts_have_four_doubling_pauses() {
        let pauses: Vec<_> = Flags::parse_from(["worker"]).sync.pauses().map(|pause| pause.as_millis()).collect();
        assert_eq!(pauses.len(), 4);
        for (pause, least) in pauses.into_iter().zip([200, 400, 800, 1600]) {
            assert!((least..=least + 400).contains(&pause), "{pause}");
        }
    }
}
