//! What `howdah restore` needs to make a directory for `howdah up`.

use super::directory::{ClusterDirectory, Size};
use super::layout::{COORDINATOR, WORKER, daemon_name};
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
    let directory = ClusterDirectory::open(path)?;
    let password = directory.password()?;
    directory.prepare(Size { workers: groups.len() as u32, coordinators, standbys: 0 }, std::iter::empty())?;
    Ok(password)
}
