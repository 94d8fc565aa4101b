//! `howdah backup` and `howdah restore`.

mod report;
pub mod restore;
mod store;

use crate::check::FOUND_PROBLEMS;
use crate::cluster::Cluster;
use anyhow::{Context, ensure};
use howdah_backup::{Damage, api};
use howdah_client::Backups;
use howdah_client::backups::{BackupStatus, Policy};
use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;
use store::BucketOptions;

const WARNING_PATIENCE: Duration = Duration::from_secs(4);

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct Arguments {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Turn backups on or change how they are made, and do not wait for one
    Configure(Settings),
    /// Show how backups are going. Exits with 3 if something needs attention
    Status {
        #[command(flatten)]
        cluster: Cluster,
        /// Print JSON in place of text
        #[arg(long)]
        json: bool,
    },
    /// Take a named restore point
    Point {
        name: String,
        #[command(flatten)]
        cluster: Cluster,
    },
    /// List the backups and restore points
    List {
        /// Show each automatic point, not only where they begin and end
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        source: Source,
    },
    /// Read all that the restore points need. Exits with 3 if anything is missing or altered
    Verify {
        /// Verify only the point with this name or time
        #[arg(long)]
        point: Option<String>,
        #[command(flatten)]
        source: Source,
    },
    /// Turn backups off. Nothing is deleted from the store
    Stop {
        #[command(flatten)]
        cluster: Cluster,
    },
}

/// What is left out stays as it is.
#[derive(clap::Args)]
struct Settings {
    #[command(flatten)]
    cluster: Cluster,
    /// Where backups go from now on: a folder that every machine shares, or s3://bucket/prefix
    #[arg(long = "to", id = "store", value_name = "STORE")]
    store: Option<String>,
    /// How often to take a backup, such as 12h; 0 for never [at first: 1d]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    every: Option<u64>,
    /// How often to take a restore point; 0 for never [at first: 1m]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    point_every: Option<u64>,
    /// For how long to keep every restore point [at first: 7d]
    #[arg(long, value_name = "TIME", value_parser = parse_seconds)]
    keep: Option<u64>,
    /// How much WAL a group keeps for a store that does not take it, such as 500MB [at first: 16GB]
    #[arg(long, value_name = "SIZE", value_parser = crate::size::parse)]
    backlog_limit: Option<u64>,
    #[command(flatten)]
    bucket: BucketOptions,
}

#[derive(clap::Args)]
struct Source {
    #[command(flatten)]
    cluster: Cluster,
    /// Print JSON in place of text
    #[arg(long)]
    json: bool,
    /// Read this folder or s3://bucket/prefix, and ask no cluster
    #[arg(long = "from", id = "store", value_name = "STORE", conflicts_with_all = ["url", "dir"])]
    store: Option<String>,
    #[command(flatten)]
    bucket: BucketOptions,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    exit_code(act(arguments).await)
}

/// Damage has a status of its own, so that a script can tell it from a store that is out of reach.
fn exit_code(is_well: anyhow::Result<bool>) -> anyhow::Result<ExitCode> {
    match Damage::sift(is_well)? {
        Ok(true) => return Ok(ExitCode::SUCCESS),
        Ok(false) => {}
        Err(damage) => eprintln!("error: the backup is damaged: {damage}"),
    }
    Ok(FOUND_PROBLEMS.into())
}

/// Returns whether all is well.
async fn act(arguments: Arguments) -> anyhow::Result<bool> {
    let (text, is_well) = match arguments.action {
        None => (back_up(arguments.settings).await?, true),
        Some(Action::Configure(settings)) => (report::status(&configure(settings).await?.1, false), true),
        Some(Action::Status { cluster, json }) => {
            let status = connect(cluster).await?.status().await?;
            (report::status(&status, json), status.problems.is_empty())
        }
        Some(Action::Point { name, cluster }) => {
            (connect(cluster).await?.create_restore_point(&name).await?.time, true)
        }
        Some(Action::List { all, source }) => {
            let points = match source.store {
                Some(store) => api::list(&source.bucket.open(&store).await?).await?.points,
                None => connect(source.cluster).await?.restore_points().await?,
            };
            (report::points(&points, all, source.json), true)
        }
        Some(Action::Verify { point, source }) => {
            let found = match source.store {
                Some(store) => api::verify(&source.bucket.open(&store).await?, point).await?,
                None => connect(source.cluster).await?.verify(point.as_deref()).await?,
            };
            (report::verification(&found, source.json), found.damage.is_empty())
        }
        Some(Action::Stop { cluster }) => {
            connect(cluster).await?.stop().await?;
            ("Backups are off. The store keeps what it has.".into(), true)
        }
    };
    writeln!(std::io::stdout(), "{text}")?;
    Ok(is_well)
}

/// For `howdah status`, whose own report must not wait for a cluster in trouble.
pub async fn warn_of_problems(url: &str) {
    let status = async { Backups::connect(url).await?.status().await };
    if let Ok(Ok(BackupStatus { policy: Some(_), problems, .. })) = tokio::time::timeout(WARNING_PATIENCE, status).await
    {
        problems.iter().for_each(|problem| eprintln!("warning: backups: {problem}"));
    }
}

async fn connect(cluster: Cluster) -> anyhow::Result<Backups> {
    Ok(Backups::connect(&cluster.url()?).await?)
}

async fn configure(settings: Settings) -> anyhow::Result<(Backups, BackupStatus)> {
    let policy = Policy {
        store: settings.store.map(|location| settings.bucket.store(&location)).transpose()?,
        backup_interval_seconds: settings.every,
        point_interval_seconds: settings.point_every,
        retention_seconds: settings.keep,
        backlog_limit_bytes: settings.backlog_limit,
    };
    let backups = connect(settings.cluster).await?;
    let status = if policy == Policy::default() { backups.status().await? } else { backups.configure(policy).await? };
    ensure!(status.policy.is_some(), "backups are off; say with --to where they are to go");
    Ok((backups, status))
}

async fn back_up(settings: Settings) -> anyhow::Result<String> {
    let (backups, status) = configure(settings).await?;
    let backup = match status.running_backup {
        Some(running) => running,
        None => backups.start().await?,
    };
    let mut progress = report::Progress::default();
    backups.wait(&backup, |status| progress.show(&backup, status)).await?;
    let points = backups.restore_points().await?;
    let point = points.iter().find(|point| point.backup.as_ref() >= Some(&backup)).context("the backup has gone")?;
    Ok(format!("The backup is complete. Its restore point is {}", point.time))
}

fn parse_seconds(text: &str) -> anyhow::Result<u64> {
    let duration = humantime::parse_duration(text)?;
    ensure!(duration == Duration::from_secs(duration.as_secs()), "it must be whole seconds");
    Ok(duration.as_secs())
}
