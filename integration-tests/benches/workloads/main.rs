//! Runs the pgbench scripts and the queries in `workloads/`, by turns on Howdah, one PostgreSQL and a peer.

mod memory;
mod moves;
mod pgbench;
mod queries;
mod report;
mod system;
mod workload;

use anyhow::Context;
use clap::Parser;
use howdah_integration_tests::{Cluster, ClusterOptions, PlainPostgres, Process};
use howdah_worker::postgres::supervisor::Setting;
use pgbench::{Load, Protocol};
use queries::Timings;
use report::{Cell, Report};
use std::num::NonZeroU32;
use std::time::Duration;
use system::System;
use tokio::signal::unix::{SignalKind, signal};
use workload::{Script, Workload};

/// Compares Howdah's throughput, latency and memory with one PostgreSQL's and a peer's
#[derive(Parser)]
#[command(name = "workloads", bin_name = "cargo bench --bench workloads --")]
struct Options {
    /// Workloads or single scripts and queries, such as `tenant`, `bank/point_read` or `tpch/q9` [default: all but the
    /// moves]
    #[arg(value_name = "WORKLOAD")]
    chosen: Vec<String>,

    /// A running system to compare with. The workloads' tables are made in the URL's database and dropped afterwards
    #[arg(long, value_name = "URL", env = "HOWDAH_PEER", hide_env_values = true)]
    peer: Option<url::Url>,

    /// Work in a new database on the peer, and drop it afterwards. The peer must be able to shard in any database
    #[arg(long, requires = "peer")]
    peer_new_database: bool,

    #[arg(long, value_name = "N,…", value_delimiter = ',', default_value = "1,32")]
    clients: Vec<NonZeroU32>,

    #[arg(long, value_enum, default_value = "prepared")]
    protocol: Protocol,

    /// Length of each run
    #[arg(long, default_value = "5")]
    seconds: NonZeroU32,

    /// Runs of each script and query on each system; the medians are reported
    #[arg(long, default_value = "3")]
    rounds: NonZeroU32,

    /// Length of the unmeasured run that precedes each script's rounds
    #[arg(long, value_name = "SECONDS", default_value_t = 1)]
    warm_up: u32,

    /// TPC-H's scale factor: about this many gigabytes of rows
    #[arg(long, default_value = "1", value_parser = scale)]
    scale: f64,

    /// How long one query may take
    #[arg(long, value_name = "SECONDS", default_value = "60")]
    timeout: NonZeroU32,

    /// Workers in Howdah's cluster
    #[arg(long, default_value_t = 2)]
    workers: u32,

    /// A setting for Howdah's workers and the plain PostgreSQL alike; may be repeated
    #[arg(long = "pg-setting", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,

    /// Given by `cargo bench`. Without it, as under `cargo test --all-targets`, nothing is run.
    #[arg(long, hide = true)]
    bench: bool,
}

fn scale(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|scale| (0.01..=100_000.0).contains(scale)).ok_or("expected a number from 0.01 to 100000")
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let options = Options::parse();
    let workloads = Workload::choose(&options.chosen, options.scale)?;
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);

    let pg_settings: Vec<_> = options.settings.iter().map(Setting::to_string).collect();
    let plain = PlainPostgres::start(&pg_settings).await;
    let cluster =
        Cluster::start_with(ClusterOptions { workers: options.workers, pg_settings, ..Default::default() }).await;
    let mut systems = vec![System::howdah(&cluster), System::plain(&plain)];
    if let Some(url) = &options.peer {
        systems.push(System::peer(url, options.peer_new_database).await.context("cannot use the peer")?);
    }

    let mut report = Report::default();
    let mut outcome = tokio::select! {
        outcome = measure_all(&options, &workloads, &cluster, &mut systems, &mut report) => outcome,
        _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow::anyhow!("terminated")),
    };
    let Options { workers, protocol, seconds, rounds, scale, .. } = options;
    let cores = std::thread::available_parallelism()?;
    println!("{workers} workers, {cores} cores, medians of {rounds} rounds");
    println!("Scripts run {seconds} s with {protocol} statements. TPC-H is at scale {scale}.");
    print!("{report}");
    if let Some(peer) = systems.get_mut(2) {
        outcome = outcome.and(peer.leave().await.context("cannot clean up on the peer"));
    }
    outcome.and(report.check())
}

async fn measure_all(
    options: &Options,
    workloads: &[Workload],
    cluster: &Cluster,
    systems: &mut [System<'_>],
    report: &mut Report,
) -> anyhow::Result<()> {
    for workload in workloads {
        let mut timings = load(workload, systems).await?;
        for query in &workload.queries {
            let timeout = Duration::from_secs(options.timeout.get().into());
            timings.measure(query, systems, options.rounds.get(), timeout).await;
        }
        timings.daemon_memory = memory::peak_size(&cluster.processes().iter().map(Process::pid).collect::<Vec<_>>());
        report.timings.extend((!workload.queries.is_empty()).then_some(timings));
        for script in &workload.scripts {
            for &clients in &options.clients {
                report.add(&script.name, clients.get(), measure(options, script, clients.get(), systems).await);
            }
        }
        for script in &workload.moves {
            let (path, clients) = (workload.load_during(script), options.clients.last().map_or(1, |it| it.get()));
            let (seconds, protocol) = (options.seconds.get(), options.protocol);
            let load = path.as_deref().map(|script| Load { script, clients, seconds, protocol });
            for system in systems.iter().filter(|system| system.distributes) {
                let measured = report.moves.measure(script, load.as_ref(), system).await;
                measured.with_context(|| format!("{} failed on {}", script.name, system.name))?;
            }
        }
        // Otherwise autovacuum would work on these tables during the next workload.
        for system in systems.iter_mut() {
            system.unload().await?;
        }
    }
    Ok(())
}

async fn load(workload: &Workload, systems: &mut [System<'_>]) -> anyhow::Result<Timings> {
    let (folder, mut timings) = (tempfile::tempdir()?, Timings::default());
    let scripts = workload.loading(folder.path())?;
    for system in systems {
        let (name, what) = (system.name, &workload.name);
        eprintln!("loading {what} into {name}");
        let times = system.load(workload, &scripts).await.with_context(|| format!("cannot load {what} into {name}"))?;
        for ((step, _), time) in scripts.iter().zip(times) {
            timings.add_preparation(format!("{what}: {step}"), name, time);
        }
    }
    Ok(timings)
}

/// One cell for each system. A system on which pgbench fails is not tried again for this script.
async fn measure(options: &Options, script: &Script, clients: u32, systems: &[System<'_>]) -> Vec<Cell> {
    let mut cells: Vec<_> = systems.iter().map(|system| Cell::new(system.name)).collect();
    let first_round = u32::from(options.warm_up == 0);
    for round in first_round..=options.rounds.get() {
        let seconds = if round == 0 { options.warm_up } else { options.seconds.get() };
        let load = Load { script: &script.path, clients, seconds, protocol: options.protocol };
        // Each round starts with another system, so that none always inherits another's background work.
        for index in (0..systems.len()).map(|turn| (turn + round as usize) % systems.len()) {
            let (system, cell) = (&systems[index], &mut cells[index]);
            if cell.error.is_some() {
                continue;
            }
            match load.run_on(system).await {
                Ok(_) if round == 0 => {}
                Ok(sample) => {
                    eprintln!("{} ×{clients}, round {round}: {} {:.0}/s", script.name, system.name, sample.per_second);
                    cell.samples.push(sample);
                }
                Err(error) => cell.error = Some(format!("{error:#}")),
            }
        }
    }
    cells
}
