//! Stops a local cluster, whoever started its processes.

use super::directory::{ClusterDirectory, Size};
use super::layout::{COORDINATOR, WORKER, daemon_name, workers};
use howdah_common::process::{self, Pid, Signal};
use howdah_worker::postgres::supervisor::{data_directory, end_postgres};
use std::path::PathBuf;
use std::time::Duration;
use tokio::signal::unix::{self, SignalKind};

const COORDINATOR_PATIENCE: Duration = Duration::from_secs(3);
/// A worker that is killed after this leaves its PostgreSQL, which is then given time of its own.
const WORKER_PATIENCE: Duration = Duration::from_secs(5);

pub struct StopSignals(Vec<unix::Signal>);

impl StopSignals {
    pub fn listen() -> anyhow::Result<StopSignals> {
        let mut kinds = vec![SignalKind::terminate(), SignalKind::interrupt()];
        if !under_nohup() {
            kinds.push(SignalKind::hangup());
        }
        Ok(StopSignals(kinds.into_iter().map(unix::signal).collect::<Result<_, _>>()?))
    }

    pub async fn received(&mut self) {
        futures::future::select_all(self.0.iter_mut().map(|signal| Box::pin(signal.recv()))).await;
    }
}

fn under_nohup() -> bool {
    let ignored = process::field(Pid::this(), "status", "SigIgn").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    ignored.is_some_and(|mask| mask & (1 << (Signal::SIGHUP as u32 - 1)) != 0)
}

/// Ends the coordinators, then the workers that their last commits need, then any PostgreSQL that has lost its worker.
///
/// Daemons are found by the `--dir` on their command lines and not by pid. That covers those restarted by hand and
/// those left by a killed `howdah up`, and never takes a stranger that was given an old pid.
pub fn end_cluster(directory: &ClusterDirectory, size: Size) -> anyhow::Result<()> {
    let coordinators: Vec<_> =
        (1..=size.coordinators).map(|id| directory.data(&daemon_name(COORDINATOR, id))).collect();
    let workers: Vec<_> = workers(size).map(|(_, _, name)| directory.data(&name)).collect();
    let mut outcome = process::end(|| daemons(COORDINATOR, &coordinators), Signal::SIGTERM, COORDINATOR_PATIENCE);
    outcome = outcome.and(process::end(|| daemons(WORKER, &workers), Signal::SIGTERM, WORKER_PATIENCE));
    for worker in &workers {
        outcome = outcome.and(end_postgres(&data_directory(worker)));
    }
    outcome
}

fn daemons(role: &str, directories: &[PathBuf]) -> Vec<Pid> {
    let is_ours = |directory: &[u8]| directories.iter().any(|ours| ours.as_os_str().as_encoded_bytes() == directory);
    let is_daemon = |line: Vec<u8>| {
        let arguments: Vec<_> = line.split(|&byte| byte == 0).collect();
        arguments.get(1) == Some(&role.as_bytes())
            && arguments.windows(2).any(|pair| pair[0] == b"--dir" && is_ours(pair[1]))
    };
    process::all().filter(|&pid| process::read(pid, "cmdline").is_some_and(is_daemon)).collect()
}
