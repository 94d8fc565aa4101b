//! One run of pgbench.

use crate::system::System;
use anyhow::{Context, ensure};
use howdah_integration_tests::{PATIENCE, client_program};
use std::fmt;
use std::path::Path;
use std::time::Duration;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Protocol {
    Prepared,
    Extended,
    Simple,
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub struct Load<'a> {
    pub script: &'a Path,
    pub clients: u32,
    pub seconds: u32,
    pub protocol: Protocol,
}

pub struct Sample {
    pub per_second: f64,
    pub p99_milliseconds: f64,
    pub longest_milliseconds: f64,
    /// Serialization failures and deadlocks. Any other error ends the run.
    pub failed: u64,
    pub memory: Option<u64>,
}

impl Load<'_> {
    pub async fn run_on(&self, system: &System<'_>) -> anyhow::Result<Sample> {
        let logs = tempfile::tempdir()?;
        let options = [
            format!("--file={}", self.script.display()),
            format!("--client={}", self.clients),
            format!("--jobs={}", std::thread::available_parallelism()?.get().min(self.clients as usize)),
            format!("--time={}", self.seconds),
            format!("--protocol={}", self.protocol),
            format!("--log-prefix={}", logs.path().join("log").display()),
        ];
        let options = options.iter().map(String::as_str).chain(["--no-vacuum", "--log"]);
        let mut pgbench = client_program("pgbench", options, &system.url);
        // Clients would otherwise use TLS with just those systems that offer it. A URL's own sslmode still holds.
        pgbench.env("PGSSLMODE", "disable").env("LC_ALL", "C");

        let length = Duration::from_secs(self.seconds.into());
        let memory_under_load = async {
            tokio::time::sleep(length * 3 / 4).await;
            system.memory()
        };
        let (output, memory) =
            tokio::join!(tokio::time::timeout(length + PATIENCE, pgbench.output()), memory_under_load);
        let output = output.context("pgbench did not finish")?.context("cannot run pgbench")?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{}", complaint.lines().next().unwrap_or("pgbench failed"));

        let summary = String::from_utf8_lossy(&output.stdout);
        let [p99_milliseconds, longest_milliseconds] = latencies(logs.path())?.map(|micros| micros as f64 / 1000.0);
        Ok(Sample {
            per_second: figure(&summary, "tps = ")?,
            p99_milliseconds,
            longest_milliseconds,
            failed: figure(&summary, "number of failed transactions: ")?,
            memory,
        })
    }
}

fn figure<T: std::str::FromStr>(summary: &str, label: &str) -> anyhow::Result<T> {
    let figure = summary.lines().find_map(|line| line.strip_prefix(label)?.split(' ').next()?.parse().ok());
    figure.with_context(|| format!("pgbench did not print {label:?}"))
}

/// The 99th percentile and the longest, in microseconds.
///
/// Each thread logs a line for each transaction. The third field is its latency, or a word if it failed.
fn latencies(logs: &Path) -> anyhow::Result<[u64; 2]> {
    let mut latencies = Vec::new();
    for log in std::fs::read_dir(logs)? {
        let text = std::fs::read_to_string(log?.path())?;
        latencies.extend(text.lines().filter_map(|line| line.split(' ').nth(2)?.parse::<u64>().ok()));
    }
    ensure!(!latencies.is_empty(), "no transaction succeeded");
    let rank = (latencies.len() * 99).div_ceil(100);
    latencies.sort_unstable();
    Ok([latencies[rank - 1], latencies[latencies.len() - 1]])
}
