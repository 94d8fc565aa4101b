//! `howdah up`: a cluster of real daemons on loopback.

mod directory;
mod layout;
mod readiness;
pub mod restored;
mod shutdown;

use anyhow::{Context, bail};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use directory::ClusterDirectory;
use howdah_common::files;
use howdah_common::group::MOST_STANDBYS;
use howdah_worker::postgres::supervisor::Setting;
use howdah_worker::roster;
use layout::{Daemon, Layout};
use shutdown::StopSignals;
use std::io::Write;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use tokio::task::JoinSet;

/// Each worker runs a PostgreSQL, so a larger number on one machine is a slip of the finger.
const MOST_WORKERS: i64 = 64;

#[derive(clap::Args)]
pub struct Config {
    /// Where the cluster keeps its data, secrets and logs
    #[arg(long, default_value = "howdah-data")]
    dir: PathBuf,

    /// The first coordinator's SQL port; 0 picks a free one
    #[arg(long, default_value_t = 5433)]
    port: u16,

    /// Number of workers; more than before adds to the cluster [default: as before in this directory, else 2]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=MOST_WORKERS))]
    workers: Option<u32>,

    /// Number of coordinators [default: as before in this directory, else 1]
    #[arg(long, value_name = "M", value_parser = PossibleValuesParser::new(["1", "3", "5"]).try_map(|m| m.parse::<u32>()))]
    coordinators: Option<u32>,

    /// Number of synchronous standbys in each worker's group [default: as before in this directory, else 0]
    #[arg(long, value_name = "K", value_parser = clap::value_parser!(u32).range(0..=i64::from(MOST_STANDBYS)))]
    standbys: Option<u32>,

    #[command(flatten)]
    failure: howdah_worker::FailureConfig,

    /// A setting for every worker's PostgreSQL, for this run; may be repeated
    #[arg(long = "pg-setting", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,

    /// Directory of PostgreSQL's programs [default: found on PATH, through pg_config or in the usual places]
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
}

#[tokio::main(flavor = "current_thread")]
pub async fn run(config: Config) -> anyhow::Result<()> {
    let mut stop = StopSignals::listen()?;
    let directory = ClusterDirectory::open(&config.dir)?;
    let size = directory.size(config.workers, config.coordinators, config.standbys)?;
    shutdown::end_cluster(&directory, size).context("cannot end what is left of an earlier run")?;
    let layout = Layout::new(&directory, size, &config)?;
    directory.prepare(size, layout.daemons.iter().map(|daemon| daemon.name.as_str()))?;

    let mut exits = JoinSet::new();
    let outcome = tokio::select! {
        // Ctrl-C reaches the daemons too, and their leaving is then no failure.
        biased;
        () = stop.received() => Ok(()),
        outcome = serve(&directory, &layout, &mut exits) => outcome,
    };
    let ended = shutdown::end_cluster(&directory, size);
    if ended.is_ok() {
        exits.join_all().await;
    }
    outcome.and(ended)
}

struct Exit {
    name: String,
    status: ExitStatus,
    log_start: u64,
}

/// An entry of `processes.json`.
#[derive(serde::Serialize)]
struct Process<'a> {
    #[serde(flatten)]
    daemon: &'a Daemon,
    pid: u32,
}

/// Starts the daemons, announces the cluster and then reports their exits. Returns only if the start fails.
async fn serve(
    directory: &ClusterDirectory,
    layout: &Layout,
    exits: &mut JoinSet<std::io::Result<Exit>>,
) -> anyhow::Result<()> {
    let processes = layout.daemons.iter().map(|daemon| spawn(directory, daemon, exits));
    let processes = processes.collect::<anyhow::Result<Vec<_>>>()?;
    files::write_private(&directory.processes_file(), serde_json::to_string_pretty(&processes)? + "\n")?;

    let failure = async {
        while let Some(exit) = exits.join_next().await {
            let Exit { name, status, log_start } = exit??;
            let log = directory.log(&name);
            // A worker that was down when it was removed learns of it now.
            if !roster::was_removed(&directory.data(&name)) {
                bail!(
                    "{name} did not start ({status}). The end of {}:\n{}",
                    log.display(),
                    files::last_lines(&log, log_start)
                );
            }
        }
        anyhow::Ok(())
    };
    tokio::select! {
        outcome = failure => outcome?,
        () = readiness::wait(directory, layout) => {}
    }
    writeln!(std::io::stdout(), "{}", layout.url).context("cannot print the URL")?;

    while let Some(exit) = exits.join_next().await {
        let Exit { name, status, .. } = exit??;
        tracing::warn!(
            "{name} has exited ({status}) and is not restarted. Its log is {} and its command is in {}",
            directory.log(&name).display(),
            directory.processes_file().display()
        );
    }
    // Daemons that were started again by hand are still ours to stop.
    std::future::pending().await
}

fn spawn<'a>(
    directory: &ClusterDirectory,
    daemon: &'a Daemon,
    exits: &mut JoinSet<std::io::Result<Exit>>,
) -> anyhow::Result<Process<'a>> {
    let name = daemon.name.clone();
    let log = files::append_private(&directory.log(&name))?;
    let log_start = log.metadata()?.len();
    let mut child = tokio::process::Command::new(&daemon.command[0])
        .args(&daemon.command[1..])
        .stdin(Stdio::null())
        .stdout(log.try_clone()?)
        .stderr(log)
        .spawn()
        .with_context(|| format!("cannot start {name}"))?;
    let pid = child.id().with_context(|| format!("{name} has no process id"))?;
    exits.spawn(async move { Ok(Exit { name, status: child.wait().await?, log_start }) });
    Ok(Process { daemon, pid })
}
