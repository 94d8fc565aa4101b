//! `howdah status`: the coordinators and workers of a running cluster.

use crate::cluster::Cluster;
use anyhow::Context;
use comfy_table::{Table, presets};
use howdah_client::admin::{ClusterStatus, Replication};
use serde_json::json;
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cluster: Cluster,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let url = arguments.cluster.url()?;
    let admin = howdah_client::Admin::connect(&url).await?;
    let status = tokio::time::timeout(ANSWER_TIMEOUT, admin.status()).await;
    let status = status.ok().context("the coordinator did not answer in time")??;
    let report = if arguments.json { format!("{:#}", as_json(&status)) } else { as_tables(&status) };
    writeln!(std::io::stdout(), "{report}")?;
    crate::backup::warn_of_problems(&url).await;
    Ok(ExitCode::SUCCESS)
}

fn as_json(status: &ClusterStatus) -> serde_json::Value {
    let coordinators = status.coordinators.iter().map(|coordinator| {
        json!({
            "id": coordinator.id,
            "address": coordinator.address,
            "is_leader": coordinator.is_leader,
            "is_reachable": coordinator.is_reachable,
            "applied_index": coordinator.applied_index,
        })
    });
    let workers = status.workers.iter().map(|worker| {
        let replication = worker.replication.clone().unwrap_or_default();
        let standbys = replication.standbys.iter().map(|standby| {
            json!({
                "name": standby.name,
                "address": standby.address,
                "zone": standby.zone,
                "state": standby.state,
                "is_reachable": standby.is_reachable,
                "is_healthy": standby.is_healthy,
                "lag_bytes": standby.lag_bytes,
            })
        });
        json!({
            "name": worker.name,
            "group": worker.group,
            "address": worker.address,
            "is_reachable": worker.is_reachable,
            "postgres_version": worker.postgres_version,
            "shard_count": worker.shard_count,
            "standing": worker.standing,
            "obstacle": worker.obstacle,
            "zone": replication.zone,
            "transition": replication.transition,
            "stops_writes": replication.stops_writes,
            "standbys": Vec::from_iter(standbys),
        })
    });
    json!({
        "coordinators": Vec::from_iter(coordinators),
        "workers": Vec::from_iter(workers),
        "schema_version": status.schema_version,
    })
}

fn as_tables(status: &ClusterStatus) -> String {
    let coordinators = status.coordinators.iter().map(|coordinator| {
        let state = match (coordinator.is_reachable, coordinator.is_leader) {
            (false, _) => "unreachable",
            (true, true) => "leader",
            (true, false) => "follower",
        };
        let applied = coordinator.applied_index.map(|index| index.to_string()).unwrap_or_default();
        [format!("coordinator-{}", coordinator.id), coordinator.address.clone(), state.into(), applied]
    });
    let workers = status.workers.iter().map(|worker| {
        [
            worker.name.clone(),
            worker.address.clone(),
            match &worker.replication {
                Some(Replication { transition: Some(transition), .. }) => transition,
                _ if !worker.is_reachable => "unreachable",
                Some(Replication { stops_writes: true, .. }) => "read-only",
                _ if worker.standing != "active" => &worker.standing,
                _ => "up",
            }
            .into(),
            worker.group.to_string(),
            worker.shard_count.to_string(),
            worker.postgres_version.clone().unwrap_or_default(),
        ]
    });
    let obstacles = status
        .workers
        .iter()
        .filter_map(|it| Some(format!(" {} cannot join yet: {}\n\n", it.name, it.obstacle.as_ref()?)));
    format!(
        "{}\n\n{}\n\n{}{} Schema version {}",
        table(["COORDINATOR", "ADDRESS", "STATE", "APPLIED"], coordinators),
        table(["WORKER", "ADDRESS", "STATE", "GROUP", "SHARDS", "POSTGRESQL"], workers),
        standby_table(status).map(|table| table + "\n\n").unwrap_or_default(),
        obstacles.collect::<String>(),
        status.schema_version
    )
}

fn standby_table(status: &ClusterStatus) -> Option<String> {
    let groups = status.workers.iter().filter_map(|worker| Some((worker.group, worker.replication.as_ref()?)));
    let standbys = groups.flat_map(|(group, replication)| replication.standbys.iter().map(move |it| (group, it)));
    let rows = standbys.map(|(group, standby)| {
        let state = match (standby.is_reachable, standby.is_healthy) {
            (false, _) => "unreachable",
            (true, false) => "catching up",
            (true, true) => "up",
        };
        [
            standby.name.clone(),
            standby.address.clone(),
            state.into(),
            group.to_string(),
            standby.zone.clone().unwrap_or_default(),
            standby.state.clone(),
            standby.lag_bytes.map(|bytes| format!("{bytes} B")).unwrap_or_default(),
        ]
    });
    let mut rows = rows.peekable();
    rows.peek().is_some().then(|| table(["STANDBY", "ADDRESS", "STATE", "GROUP", "ZONE", "REPLICATION", "LAG"], rows))
}

pub fn table<const COLUMNS: usize>(header: [&str; COLUMNS], rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}
