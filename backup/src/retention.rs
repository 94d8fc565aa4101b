//! Deletes what no restore point within the retention needs.

use crate::inventory::Object;
use crate::wal::Lsn;
use crate::{Archive, Damage, Inventory, Kind, Mark, PointId, verify};
use howdah_common::backups::Moment;
use howdah_common::ids::GroupId;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Keeps the newest backup that is older than `retention` and lacks no object, and all that came after it. Returns how many
/// objects it deleted.
///
/// Points go first, so a crash leaves no point without its data, and the next call takes the rest.
pub async fn prune(archive: &Archive, retention: Duration, removed: &[GroupId]) -> anyhow::Result<usize> {
    let points = archive.points().await?;
    let is_old_backup = |point: &&PointId| matches!(point.kind, Kind::Backup(_)) && point.time.age() >= retention;
    let old_backups: Vec<_> = points.iter().rev().filter(is_old_backup).collect();
    if old_backups.is_empty() {
        return Ok(0);
    }
    let inventories = Inventory::load_all(archive).await?;
    let Some(oldest_kept) = first_whole(archive, &old_backups, &inventories).await? else { return Ok(0) };
    let (expired, kept): (Vec<_>, Vec<_>) = points.iter().partition(|point| *point < oldest_kept);
    // A point that was under way while that backup finished may still rest on the bases before it.
    let mut backups = BTreeSet::new();
    for id in kept.iter().take_while(|point| point.time.0 - oldest_kept.time.0 < OVERLAP.as_micros() as u64) {
        let point = Damage::sift(archive.point(id).await)?;
        backups.extend(point.iter().flat_map(|point| point.groups.values()).map(|mark| mark.base.backup));
    }
    let Some(&oldest_backup) = backups.first() else { return Ok(0) };
    let mut count = expired.len();
    archive.delete(expired.iter().map(|point| point.path()).collect()).await?;
    for inventory in inventories.values() {
        let unneeded = unneeded(inventory, oldest_backup, removed.contains(&inventory.group));
        count += unneeded.len();
        archive.delete(unneeded).await?;
    }
    Ok(count)
}

async fn first_whole<'a>(
    archive: &Archive,
    points: &[&'a PointId],
    inventories: &BTreeMap<GroupId, Inventory>,
) -> anyhow::Result<Option<&'a PointId>> {
    let is_whole = |(group, mark): (&GroupId, &Mark)| {
        inventories.get(group).is_some_and(|inventory| verify::check_listing(inventory, mark).is_ok())
    };
    for &id in points {
        if Damage::sift(archive.point(id).await)?.is_ok_and(|point| point.groups.iter().all(is_whole)) {
            return Ok(Some(id));
        }
    }
    Ok(None)
}

/// Far more than a point takes, and than the coordinators' clocks differ.
const OVERLAP: Duration = Duration::from_secs(300);

fn unneeded(inventory: &Inventory, oldest_backup: Moment, is_removed: bool) -> Vec<String> {
    // Where a manifest is damaged, nobody knows which WAL its base needs.
    let kept = inventory.bases.iter().filter(|(id, _)| id.backup >= oldest_backup);
    let first_needed = kept.map(|(_, base)| base.as_ref().map_or(Lsn(0), |base| base.start)).min();
    let first_needed = first_needed.unwrap_or(Lsn(if is_removed { u64::MAX } else { 0 }));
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wal::History;
    use crate::{Base, BaseId, Point, Run, RunId};
    use howdah_common::backups::{Credentials, Location, StoreAccess};

    const HOME: GroupId = GroupId::HOME;

    /// A run with one chunk.
    async fn archive_wal(archive: &Archive, group: GroupId, number: u64) -> (RunId, Lsn, Lsn) {
        let (run, start, end) = (RunId(number), Lsn(number * 100), Lsn(number * 100 + 50));
        archive.write_json(&run.header(group), &Run { timeline: 1, start, parent: None }).await.unwrap();
        archive.write(&run.chunk(group, &(start..end)), vec![0; 50]).await.unwrap();
        (run, start, end)
    }

    async fn back_up(archive: &Archive, number: u64) -> BaseId {
        let (run, start, end) = archive_wal(archive, HOME, number).await;
        let time = Moment(number * 2 * OVERLAP.as_micros() as u64);
        let base = BaseId { backup: time, attempt: time };
        archive.write(&base.part(HOME, 0), vec![0]).await.unwrap();
        archive.write_json(&base.manifest(HOME), &Base { run, start, end, parts: 1, bytes: 1 }).await.unwrap();
        let history = History { timeline: 1, forks: String::new(), segment_bytes: 100 };
        let mark = Mark {
            base,
            run,
            end,
            history,
            settings: String::new(),
            postgres_version: 18,
            max_prepared_transactions: 1,
        };
        let point = Point { marker: String::new(), groups: [(HOME, mark)].into(), catalog: String::new() };
        archive.write_json(&PointId { time, kind: Kind::Backup(time) }.path(), &point).await.unwrap();
        base
    }

    #[tokio::test]
    async fn the_last_whole_backup_stays_and_so_does_the_wal_of_a_new_group() {
        let folder = tempfile::tempdir().unwrap();
        std::fs::create_dir(folder.path().join("lost+found")).unwrap();
        std::fs::write(folder.path().join("lost+found/#12"), "").unwrap();
        let access = StoreAccess { location: Location::Folder(folder.path().into()), credentials: Credentials::None };
        Archive::claim(&access, 7).await.unwrap();
        let archive = &Archive::open(&access).await.unwrap();
        let bases = [back_up(archive, 1).await, back_up(archive, 2).await, back_up(archive, 3).await];
        archive.delete(vec![bases[2].part(HOME, 0)]).await.unwrap();
        let (removed, new) = (GroupId(2), GroupId(3));
        for group in [removed, new] {
            archive_wal(archive, group, 1).await;
        }

        prune(archive, Duration::ZERO, &[removed]).await.unwrap();
        let report = verify::verify(archive, None).await.unwrap();
        assert_eq!(Vec::from_iter(report.points.iter().map(|point| point.time)), [bases[1].backup, bases[2].backup]);
        assert_eq!(Vec::from_iter(report.damage.into_values()), [&report.points[1..]]);
        let left = Inventory::load_all(archive).await.unwrap();
        assert_eq!(Vec::from_iter(left.iter().map(|(group, it)| (*group, it.objects.len()))), [(HOME, 7), (new, 2)]);
    }
}
