//! `howdah status`: the coordinators and workers of a running cluster.

use anyhow::Context;
use comfy_table::{Table, presets};
use howdah_client::Admin;
use howdah_client::admin::ClusterStatus;
use serde_json::json;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

const URL_VARIABLE: &str = "HOWDAH_URL";
const DEFAULT_DIRECTORY: &str = "howdah-data";
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Arguments {
    /// A superuser's postgresql:// URL. To keep its password out of the process list, set HOWDAH_URL or PGPASSWORD
    url: Option<String>,
    /// The directory of a cluster that `howdah up` runs [default: howdah-data, unless HOWDAH_URL is set]
    #[arg(long, conflicts_with = "url")]
    dir: Option<PathBuf>,
    /// Print JSON in place of tables
    #[arg(long)]
    json: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<()> {
    let url = match (arguments.url, arguments.dir, std::env::var(URL_VARIABLE).ok().filter(|url| !url.is_empty())) {
        (Some(url), _, _) | (None, None, Some(url)) => url,
        (None, directory, _) => local_url(&directory.unwrap_or_else(|| DEFAULT_DIRECTORY.into()))?,
    };
    let admin = Admin::connect(&url).await?;
    let status = tokio::time::timeout(ANSWER_TIMEOUT, admin.status()).await;
    let status = status.ok().context("the coordinator did not answer in time")??;
    let report = if arguments.json { format!("{:#}", as_json(&status)) } else { as_tables(&status) };
    Ok(writeln!(std::io::stdout(), "{report}")?)
}

fn local_url(directory: &Path) -> anyhow::Result<String> {
    #[derive(serde::Deserialize)]
    struct Process {
        sql_url: Option<String>,
    }
    let file = directory.join("processes.json");
    let unusable = || format!("give a URL, set {URL_VARIABLE} or use --dir; cannot use {}", file.display());
    let text = std::fs::read(&file).with_context(unusable)?;
    let processes: Vec<Process> = serde_json::from_slice(&text).with_context(unusable)?;
    processes.into_iter().find_map(|process| process.sql_url).context("it lists no coordinator").with_context(unusable)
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

fn table<const COLUMNS: usize>(header: [&str; COLUMNS], rows: impl Iterator<Item = [String; COLUMNS]>) -> String {
    Table::new().load_style(presets::NOTHING).set_header(header).add_rows(rows).trim_fmt()
}
