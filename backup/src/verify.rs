//! Reads all that restore points need, to find what is missing or altered.

use crate::{Archive, Choice, Damage, Inventory, Mark, Point, PointId, TRANSFERS};
use futures::{StreamExt, TryStreamExt, stream};
use howdah_common::ids::GroupId;
use std::collections::{BTreeMap, BTreeSet, HashMap};

pub struct Report {
    pub points: Vec<PointId>,
    pub objects: usize,
    /// With the points that it spoils, oldest first.
    pub damage: BTreeMap<Damage, Vec<PointId>>,
}

/// Verifies one point, or all.
pub async fn verify(archive: &Archive, choice: Option<&Choice>) -> anyhow::Result<Report> {
    let all = archive.points().await?;
    let chosen = choice.unwrap_or(&Choice::Newest).among(&all)?;
    let points = if choice.is_some() { vec![chosen] } else { all };
    let mut inventories = Inventory::load_all(archive).await?;
    let (mut findings, mut damage) = (HashMap::new(), BTreeMap::<_, Vec<_>>::new());
    for id in &points {
        let (mut found, mut paths) = (BTreeSet::new(), Vec::new());
        match Damage::sift(archive.point(id).await)? {
            Err(damage) => found.extend([damage]),
            Ok(point) => {
                for (&group, mark) in &point.groups {
                    let inventory =
                        inventories.entry(group).or_insert_with(|| Inventory { group, ..Default::default() });
                    for listed in needs(inventory, mark) {
                        listed.map_or_else(|damage| found.extend([damage]), |listed| paths.extend(listed));
                    }
                }
            }
        }
        let unread: Vec<_> = paths.iter().filter(|path| !findings.contains_key(*path)).cloned().collect();
        let read = stream::iter(unread).map(|path| inspect(archive, path)).buffer_unordered(TRANSFERS);
        findings.extend(read.try_collect::<Vec<_>>().await?);
        found.extend(paths.iter().filter_map(|path| findings[path].clone()));
        found.into_iter().for_each(|found| damage.entry(found).or_default().push(id.clone()));
    }
    if choice.is_none() && !damage.is_empty() {
        // Retention may have deleted some points meanwhile, and then their data.
        let left = archive.points().await?;
        damage.values_mut().for_each(|spoilt| spoilt.retain(|id| left.binary_search(id).is_ok()));
        damage.retain(|_, spoilt| !spoilt.is_empty());
    }
    Ok(Report { objects: findings.len() + points.len(), points, damage })
}

/// What the newest point lacks, as far as a listing shows it.
pub async fn find_loss(archive: &Archive) -> anyhow::Result<Option<Damage>> {
    let Some(newest) = archive.points().await?.pop() else { return Ok(None) };
    let survey = async { survey(archive, &archive.point(&newest).await?).await };
    Ok(Damage::sift(survey.await)?.err())
}

/// The inventory of each of a point's groups. It fails with [`Damage`] if a listing shows any.
pub async fn survey(archive: &Archive, point: &Point) -> anyhow::Result<BTreeMap<GroupId, Inventory>> {
    let mut inventories = BTreeMap::new();
    for (&group, mark) in &point.groups {
        let inventory = Inventory::load(archive, group).await?;
        check_listing(&inventory, mark)?;
        inventories.insert(group, inventory);
    }
    Ok(inventories)
}

pub(crate) fn check_listing(inventory: &Inventory, mark: &Mark) -> Result<(), Damage> {
    needs(inventory, mark).into_iter().try_for_each(|paths| paths.map(drop))
}

/// The paths of its base's parts, and those of its WAL.
fn needs(inventory: &Inventory, mark: &Mark) -> [Result<Vec<String>, Damage>; 2] {
    let wal = inventory.wal(mark.base, mark.run, mark.end);
    [inventory.parts(mark.base), wal.map(|pieces| pieces.into_iter().map(|piece| piece.path).collect())]
}

async fn inspect(archive: &Archive, path: String) -> anyhow::Result<(String, Option<Damage>)> {
    let damage = Damage::sift(archive.read(&path).await)?.err();
    Ok((path, damage))
}
