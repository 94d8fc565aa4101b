//! The settings that a worker's PostgreSQL runs with.

use super::PostgresConfig;
use anyhow::{Context, ensure};
use std::fmt;
use std::path::Path;
use std::str::FromStr;

const DEFAULT_MAX_CONNECTIONS: &str = "300";

/// A worker must know where its PostgreSQL is, that nobody else can reach it, and whom it replicates with.
const RESERVED: &[&str] = &[
    "config_file",
    "data_directory",
    "hba_file",
    "hot_standby",
    "listen_addresses",
    "port",
    "primary_conninfo",
    "primary_slot_name",
    "synchronous_standby_names",
    "unix_socket_directories",
    "unix_socket_permissions",
];

/// One `name=value`. PostgreSQL itself judges the name and the value when it starts.
#[derive(Clone, Debug, PartialEq)]
pub struct Setting {
    name: String,
    value: String,
}

impl Setting {
    pub fn new(name: &str, value: impl Into<String>) -> Self {
        Setting { name: name.to_owned(), value: value.into() }
    }

    pub(super) fn value_of(&self, name: &str) -> Option<&str> {
        (self.name == name).then_some(&self.value)
    }
}

impl FromStr for Setting {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (name, value) = text.split_once('=').context("expected name=value")?;
        // PostgreSQL's command line ignores case and takes dashes for underscores.
        let setting = Setting::new(&name.trim().to_ascii_lowercase().replace('-', "_"), value.trim());
        let name = setting.name.as_str();
        ensure!(!name.is_empty(), "expected name=value");
        ensure!(!RESERVED.contains(&name), "{name} is set by the worker and cannot be changed");
        ensure!(
            name != "max_prepared_transactions" || setting.value.parse() != Ok(0),
            "commits across workers need prepared transactions"
        );
        Ok(setting)
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}={}", self.name, self.value)
    }
}

/// Our defaults, then the user's settings: of two with one name, PostgreSQL takes the later.
pub fn for_server(config: &PostgresConfig, socket_directory: &Path, port: u16) -> Vec<Setting> {
    let chosen = config.settings.iter().rfind(|setting| setting.name == "max_connections");
    let connections = chosen.map_or(DEFAULT_MAX_CONNECTIONS, |setting| &setting.value);
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut settings = vec![
        Setting::new("listen_addresses", if config.loopback_port.is_some() { "127.0.0.1" } else { "" }),
        Setting::new("port", port.to_string()),
        Setting::new("unix_socket_directories", socket_directory.to_string_lossy()),
        Setting::new("max_connections", connections),
        Setting::new("max_prepared_transactions", connections),
        // The lock table is shared: with the defaults above it holds about 150,000 shards and indexes.
        Setting::new("max_locks_per_transaction", "256"),
        Setting::new("wal_level", "logical"),
        // Each replica of a shard takes one of each at its source, and a second while it is compared.
        Setting::new("max_replication_slots", "128"),
        Setting::new("max_wal_senders", "128"),
        // A load goes on filling these while a finished segment of the log is flushed.
        Setting::new("wal_buffers", "32MB"),
        // A group's shards are the branches of one statement, which can use only so many cores.
        Setting::new("max_parallel_workers_per_gather", (cores - 1).max(2).to_string()),
        Setting::new("max_parallel_workers", cores.max(8).to_string()),
        Setting::new("max_worker_processes", cores.max(8).to_string()),
        // A statement has a copy of each expression for each shard, and compiling them all takes seconds.
        Setting::new("jit", "off"),
        // The planner's settings, which every session shows to its coordinator.
        Setting::new("howdah.count_distinct_error_rate", "0"),
        Setting::new("howdah.join_strategy", "auto"),
        Setting::new("howdah.max_replica_staleness", "0"),
        Setting::new("howdah.max_shard_size", "1GB"),
        // Applications written for Citus may show these before they set them.
        Setting::new("citus.multi_shard_modify_mode", "parallel"),
        Setting::new("citus.shard_count", "32"),
        Setting::new("citus.shard_replication_factor", "1"),
    ];
    settings.extend(config.settings.iter().cloned());
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn prepared_transactions_follow_the_users_connections() {
        let config = PostgresConfig { settings: vec!["Max-Connections = 40".parse().unwrap()], ..Default::default() };
        let settings = for_server(&config, Path::new("/run/x"), 5432);
        assert!(settings.contains(&Setting::new("max_prepared_transactions", "40")));
    }

    #[test]
    fn settings_that_would_break_the_worker_are_refused() {
        for text in ["fsync", "=on", "LISTEN-ADDRESSES=*", "port=1", "max_prepared_transactions=0"] {
            assert!(text.parse::<Setting>().is_err(), "{text}");
        }
        assert_eq!("search_path=a=b".parse::<Setting>().unwrap(), Setting::new("search_path", "a=b"));
    }
}
