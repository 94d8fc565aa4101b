//! What `howdah restore` needs to make a directory for `howdah up`.

use super::MOST_WORKERS;
use super::directory::{ClusterDirectory, Size};
use super::layout::{COORDINATOR, WORKER, daemon_name};
use anyhow::ensure;
use howdah_common::ids::GroupId;
use std::path::{Path, PathBuf};

pub fn worker_path(group: GroupId) -> PathBuf {
    daemon_name(WORKER, group.0).into()
}

pub fn coordinator_path(id: u32) -> PathBuf {
    daemon_name(COORDINATOR, id).into()
}

/// Records the cluster's size. Returns the superuser's password, which is new, as the backup has only its verifier.
pub fn describe(path: &Path, groups: &[GroupId], coordinators: u32) -> anyhow::Result<String> {
    let last = groups.last().map_or(0, |group| group.0);
    ensure!(i64::from(last) <= MOST_WORKERS, "`howdah up` runs no group above {MOST_WORKERS}; restore node by node");
    let removed_groups =
        (1..last).filter(|&group| !groups.contains(&GroupId(group))).map(|group| 1 << (group - 1)).sum();
    let directory = ClusterDirectory::open(path)?;
    let password = directory.password()?;
    directory.prepare(
        Size { workers: groups.len() as u32, coordinators, standbys: 0, removed_groups },
        std::iter::empty(),
    )?;
    Ok(password)
}
