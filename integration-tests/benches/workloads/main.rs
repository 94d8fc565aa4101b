//! Runs the scripts in `workloads/` with pgbench, by turns on Howdah, one PostgreSQL and a peer.

mod memory;
mod pgbench;
mod report;
mod system;
mod workload;

use anyhow::Context;
use clap::Parser;
use howdah_integration_tests::{Cluster, ClusterOptions, PlainPostgres};
use howdah_worker::postgres::supervisor::Setting;
use pgbench::{Load, Protocol};
use report::{Cell, Report};
use std::num::NonZeroU32;
use system::System;
use tokio::signal::unix::{SignalKind, signal};
use workload::{Script, Workload};

/// Compares Howdah's throughput, latency and memory with one PostgreSQL's and a peer's
#[derive(Parser)]
#[command(name = "workloads", bin_name = "cargo bench --bench workloads --")]
struct Options {
    /// Workloads or single scripts, such as `tenant` or `bank/point_read` [default: all]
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

    /// Runs of each script on each system; the medians are reported
    #[arg(long, default_value = "3")]
    rounds: NonZeroU32,

    /// Length of the unmeasured run that precedes each script's rounds
    #[arg(long, value_name = "SECONDS", default_value_t = 1)]
    warm_up: u32,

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

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    if !std::env::args().any(|argument| argument == "--bench") {
        return Ok(());
    }
    let options = Options::parse();
    let workloads = Workload::choose(&options.chosen)?;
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
        outcome = measure_all(&options, &workloads, &mut systems, &mut report) => outcome,
        _ = interrupt.recv() => Err(anyhow::anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow::anyhow!("terminated")),
    };
    let Options { workers, protocol, seconds, rounds, .. } = options;
    let cores = std::thread::available_parallelism()?;
    println!("{workers} workers, {cores} cores, {protocol} statements, medians of {rounds} rounds of {seconds} s");
    println!("{report}");
    if let Some(peer) = systems.get_mut(2) {
        outcome = outcome.and(peer.leave().await.context("cannot clean up on the peer"));
    }
    outcome.and(report.check())
}

async fn measure_all(
    options: &Options,
    workloads: &[Workload],
    systems: &mut [System<'_>],
    report: &mut Report,
) -> anyhow::Result<()> {
    for workload in workloads {
        for system in systems.iter_mut() {
            let name = system.name;
            eprintln!("loading {} into {name}", workload.name);
            system.load(workload).await.with_context(|| format!("cannot load {} into {name}", workload.name))?;
        }
        for script in &workload.scripts {
            for &clients in &options.clients {
                report.add(&script.name, clients.get(), measure(options, script, clients.get(), systems).await);
            }
        }
        // Otherwise autovacuum would work on these tables during the next workload.
        for system in systems.iter_mut() {
            system.unload().await?;
        }
    }
    Ok(())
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
