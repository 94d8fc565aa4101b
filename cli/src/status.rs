//! `howdah status`: the coordinators and workers of a running cluster.

use crate::cluster::Cluster;
use anyhow::Context;
use comfy_table::{Table, presets};
use howdah_client::admin::ClusterStatus;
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
        json!({
            "name": worker.name,
            "group": worker.group,
            "address": worker.address,
            "is_reachable": worker.is_reachable,
            "postgres_version": worker.postgres_version,
            "shard_count": worker.shard_count,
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
            if worker.is_reachable { "up" } else { "unreachable" }.into(),
            worker.group.to_string(),
            worker.shard_count.to_string(),
            worker.postgres_version.clone().unwrap_or_default(),
        ]
    });
    format!(
        "{}\n\n{}\n\n Schema version {}",
        table(["COORDINATOR", "ADDRESS", "STATE", "APPLIED"], coordinators),
        table(["WORKER", "ADDRESS", "STATE", "GROUP", "SHARDS", "POSTGRESQL"], workers),
        status.schema_version
    )
}

pub fn table<const COLUMNS: usize>(header: [&str; COLUMNS], rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}
