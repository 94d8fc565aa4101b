//! `howdah restore`: a new cluster, or one node of it, at a restore point.
//!
//! It fills only an empty directory. All is built in a folder within that, and moved up once it is whole.

use super::store::BucketOptions;
use crate::up;
use anyhow::{Context, bail, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use howdah_backup::{Archive, Choice, Inventory, Point, TRANSFERS, api, verify};
use howdah_catalog::Export;
use howdah_common::backups::Moment;
use howdah_common::files;
use howdah_common::ids::GroupId;
use howdah_worker::backup::restore::{self, Identity};
use howdah_worker::postgres::supervisor::{PostgresConfig, Programs, Setting, data_directory, end_postgres};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

const STAGING: &str = "restoring";
const LOCK: &str = "restore.lock";

#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("choice"))]
pub struct Arguments {
    /// The folder or s3://bucket/prefix that holds the backups
    #[arg(long = "from", id = "store", value_name = "STORE")]
    store: String,
    /// A new or empty directory: for `howdah up`, or with --group or --coordinator for that daemon
    #[arg(long)]
    dir: PathBuf,
    /// The restore point's name, or its time as `howdah backup list` shows it [default: the newest]
    #[arg(long, group = "choice")]
    point: Option<String>,
    /// Take the last restore point before this time, such as "2027-01-08 14:30:00" (UTC)
    #[arg(long, group = "choice", value_name = "TIME", value_parser = api::parse_time)]
    before: Option<Moment>,
    /// Restore only the worker of this group. Every node must be given the same point
    #[arg(long, requires = "choice", value_name = "N")]
    group: Option<u32>,
    /// Restore only a coordinator. Every node must be given the same point
    #[arg(long, requires = "choice", conflicts_with = "group")]
    coordinator: bool,
    /// Number of coordinators for `howdah up`
    #[arg(long, value_name = "M", default_value_t = 1, conflicts_with_all = ["group", "coordinator"])]
    coordinators: u32,
    /// A setting for PostgreSQL while it replays the WAL; may be repeated
    #[arg(long = "pg-setting", value_name = "NAME=VALUE")]
    settings: Vec<Setting>,
    /// Directory of PostgreSQL's programs [default: found on PATH, through pg_config or in the usual places]
    #[arg(long, value_name = "DIR")]
    pg_bin: Option<PathBuf>,
    #[command(flatten)]
    bucket: BucketOptions,
}

/// What is to be built, by paths within the directory.
struct Plan {
    workers: Vec<(GroupId, PathBuf)>,
    coordinators: Vec<PathBuf>,
    is_local_cluster: bool,
}

pub async fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    super::exit_code(restore(arguments).await.map(|()| true))
}

async fn restore(arguments: Arguments) -> anyhow::Result<()> {
    let Arguments { store, dir, point, before, group, coordinator, coordinators, settings, pg_bin, bucket } = arguments;
    ensure!([1, 3, 5].contains(&coordinators), "a cluster starts with 1, 3 or 5 coordinators, not {coordinators}");
    let archive = bucket.open(&store).await?;
    let choice = point.map(Choice::Exactly).or(before.map(Choice::Before)).unwrap_or(Choice::Newest);
    let id = choice.among(&archive.points().await?)?;
    let point = archive.point(&id).await?;
    let groups: Vec<_> = point.groups.keys().copied().collect();
    let listed = groups.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ");
    let plan = match group.map(GroupId) {
        Some(group) if !groups.contains(&group) => {
            bail!("the restore point has the groups {listed}, and no group {group}")
        }
        Some(group) => {
            Plan { workers: vec![(group, PathBuf::new())], coordinators: Vec::new(), is_local_cluster: false }
        }
        None if coordinator => {
            Plan { workers: Vec::new(), coordinators: vec![PathBuf::new()], is_local_cluster: false }
        }
        None => Plan {
            workers: groups.iter().map(|&group| (group, up::restored::worker_path(group))).collect(),
            coordinators: (1..=coordinators).map(up::restored::coordinator_path).collect(),
            is_local_cluster: true,
        },
    };

    // Each node looks for gaps in all groups, so that no node is restored to a point that another cannot reach.
    let inventories = verify::survey(&archive, &point).await?;
    for (group, _) in &plan.workers {
        Programs::find(pg_bin.as_deref(), Some(point.groups[group].postgres_version))?;
    }
    let stop = howdah_common::daemon::stop_signal()?;
    let target = Target::claim(&dir)?;
    let staging = target.staging();
    eprintln!("Restoring to {id}");
    let config = PostgresConfig { settings, pg_bin, ..PostgresConfig::default() };
    tokio::select! {
        outcome = build(&archive, &point, &plan, &inventories, &staging, &config) => outcome?,
        () = stop => bail!("interrupted"),
    }
    target.publish()?;
    let next = match plan.is_local_cluster {
        true => format!("Start it with: howdah up --dir {}", dir.display()),
        false => format!("Restore every coordinator and the groups {listed} to that point, and then start them"),
    };
    Ok(writeln!(std::io::stdout(), "Restored to {id}. {next}")?)
}

async fn build(
    archive: &Archive,
    point: &Point,
    plan: &Plan,
    inventories: &BTreeMap<GroupId, Inventory>,
    staging: &Path,
    config: &PostgresConfig,
) -> anyhow::Result<()> {
    let catalog = Export::restored(&point.catalog, &point.marker)?;
    // No PostgreSQL runs until every object has passed.
    for (group, path) in &plan.workers {
        restore::fetch(archive, &inventories[group], &point.groups[group], &staging.join(path)).await?;
    }
    let groups: Vec<_> = point.groups.keys().copied().collect();
    let password =
        plan.is_local_cluster.then(|| up::restored::describe(staging, &groups, plan.coordinators.len() as u32));
    let identity = &Identity::new(catalog.catalog().cluster_key.clone(), password.transpose()?.as_deref());
    let recover = async |(group, path): &(GroupId, PathBuf)| {
        let target = (point.marker.as_str(), &point.groups[group]);
        let outcome = restore::recover(&staging.join(path), *group, target, config, identity).await;
        outcome.with_context(|| format!("cannot replay the WAL of group {group}"))
    };
    stream::iter(&plan.workers).map(recover).buffer_unordered(TRANSFERS).try_collect::<()>().await?;
    plan.coordinators.iter().try_for_each(|path| catalog.sow(&staging.join(path)))
}

/// The directory that is being filled. Dropping it takes back whatever was not published.
struct Target {
    path: PathBuf,
    is_ours: bool,
    _lock: File,
}

impl Target {
    fn claim(path: &Path) -> anyhow::Result<Target> {
        let is_ours = !path.exists();
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let path = path.canonicalize()?;
        for name in files::names_in(&path)? {
            // The lock shows that the folder is what a restore left when it was killed.
            let is_harmless = name == LOCK || name == STAGING && path.join(LOCK).exists();
            ensure!(is_harmless, "{} is not empty, and a restore overwrites nothing", path.display());
        }
        let lock =
            files::lock(&path.join(LOCK))?.with_context(|| format!("another restore is filling {}", path.display()))?;
        let target = Target { path, is_ours, _lock: lock };
        target.remove_staging()?;
        fs::create_dir(target.staging())?;
        Ok(target)
    }

    fn staging(&self) -> PathBuf {
        self.path.join(STAGING)
    }

    fn publish(self) -> anyhow::Result<()> {
        for entry in fs::read_dir(self.staging())?.collect::<Result<Vec<_>, _>>()? {
            files::rename_durably(&entry.path(), &self.path.join(entry.file_name()))?;
        }
        Ok(())
    }

    fn remove_staging(&self) -> anyhow::Result<()> {
        let staging = self.staging();
        let Ok(entries) = fs::read_dir(&staging) else { return Ok(()) };
        for worker in entries.flatten().map(|entry| entry.path()).chain([staging.clone()]) {
            end_postgres(&data_directory(&worker))?;
        }
        fs::remove_dir_all(&staging).with_context(|| format!("cannot remove {}", staging.display()))
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        match self.remove_staging().and_then(|()| files::remove_if_present(&self.path.join(LOCK))) {
            // That fails if anything was published.
            Ok(()) if self.is_ours => drop(fs::remove_dir(&self.path)),
            Ok(()) => {}
            Err(error) => eprintln!("warning: {error:#}"),
        }
    }
}
