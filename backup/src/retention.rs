//! Deletes what no restore point within the retention needs.

use crate::inventory::Object;
use crate::wal::Lsn;
use crate::{Archive, Inventory, Kind};
use howdah_common::backups::Moment;
use howdah_common::ids::GroupId;
use std::collections::BTreeSet;
use std::time::Duration;

/// Keeps the newest backup that is older than `retention`, and all that came after it. Each of `groups`, the cluster's
/// present ones, must have finished a base. Returns how many objects it deleted.
///
/// Points go first, so a crash leaves no point without its data, and the next call takes the rest.
pub async fn prune(archive: &Archive, retention: Duration, groups: &BTreeSet<GroupId>) -> anyhow::Result<usize> {
    let points = archive.points().await?;
    let oldest_kept =
        points.iter().rev().filter(|point| point.time.age() >= retention).find_map(|point| match point.kind {
            Kind::Backup(backup) => Some((point.time, backup)),
            Kind::Automatic | Kind::Named(_) => None,
        });
    let Some((time, backup)) = oldest_kept else { return Ok(0) };
    let (expired, kept): (Vec<_>, Vec<_>) = points.iter().partition(|point| point.time < time);
    // A point that was under way while that backup finished may still rest on the bases before it.
    let mut backup = backup;
    for id in kept.iter().take_while(|point| point.time.0 - time.0 < OVERLAP.as_micros() as u64) {
        backup = archive.point(id).await?.groups.values().fold(backup, |oldest, mark| oldest.min(mark.base.backup));
    }
    let mut count = expired.len();
    archive.delete(expired.iter().map(|point| point.path()).collect()).await?;
    for inventory in Inventory::load_all(archive).await?.into_values() {
        let unneeded = unneeded(&inventory, backup, groups.contains(&inventory.group));
        count += unneeded.len();
        archive.delete(unneeded).await?;
    }
    Ok(count)
}

/// Far more than a point takes, and than the coordinators' clocks differ.
const OVERLAP: Duration = Duration::from_secs(300);

fn unneeded(inventory: &Inventory, oldest_backup: Moment, is_in_cluster: bool) -> Vec<String> {
    // Where a manifest is damaged, nobody knows which WAL its base needs.
    let kept = inventory.bases.iter().filter(|(id, _)| id.backup >= oldest_backup);
    let first_needed = kept.map(|(_, base)| base.as_ref().map_or(Lsn(0), |base| base.start)).min();
    let first_needed = first_needed.unwrap_or(Lsn(if is_in_cluster { 0 } else { u64::MAX }));
    let is_unneeded = |object: &Object| match *object {
        Object::Manifest(id) | Object::Part(id) => id.backup < oldest_backup,
        Object::Chunk { end, .. } => end <= first_needed,
        Object::Header(run) => {
            let is_early = inventory.runs[&run].as_ref().is_ok_and(|run| run.start < first_needed);
            is_early && inventory.chunks.get(&run).into_iter().flatten().all(|(_, end)| *end <= first_needed)
        }
    };
    inventory.objects.iter().filter(|(_, object)| is_unneeded(object)).map(|(path, _)| path.clone()).collect()
}
