//! One group's base backups and WAL in the archive.

use crate::wal::Lsn;
use crate::{Archive, Damage};
use howdah_common::backups::Moment;
use howdah_common::ids::GroupId;
use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// A **run** is WAL that one worker archived without a break, on one timeline. No other worker writes to it, so a deposed
/// primary cannot spoil what its successor archives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    pub timeline: u32,
    pub start: Lsn,
    /// The run that has the WAL before `start`. It may go on beyond that, with WAL that a failover discarded.
    pub parent: Option<RunId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct RunId(pub u64);

impl RunId {
    pub fn header(self, group: GroupId) -> String {
        format!("groups/{group}/wal/{:016x}/header", self.0)
    }

    /// A chunk lies within one segment.
    pub fn chunk(self, group: GroupId, range: &Range<Lsn>) -> String {
        format!("groups/{group}/wal/{:016x}/{:016X}-{:016X}", self.0, range.start.0, range.end.0)
    }
}

/// A copy of a group's data directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Base {
    pub run: RunId,
    /// The start of the first segment that recovery reads.
    pub start: Lsn,
    /// The copy is consistent once the WAL up to here is replayed.
    pub end: Lsn,
    pub parts: u32,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BaseId {
    /// The cluster's newest backup when it was taken.
    pub backup: Moment,
    pub attempt: Moment,
}

impl BaseId {
    pub fn folder(self, group: GroupId) -> String {
        format!("groups/{group}/bases/{}-{}", self.backup.0, self.attempt.0)
    }

    pub fn manifest(self, group: GroupId) -> String {
        format!("{}/manifest", self.folder(group))
    }

    pub fn part(self, group: GroupId, number: u32) -> String {
        format!("{}/{number:06}", self.folder(group))
    }
}

/// The part of a chunk that is wanted.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub path: String,
    chunk_start: Lsn,
    pub range: Range<Lsn>,
}

impl Piece {
    pub async fn read(&self, archive: &Archive) -> anyhow::Result<Vec<u8>> {
        let offset = |lsn: Lsn| (lsn.0 - self.chunk_start.0) as usize;
        let chunk = archive.read(&self.path).await?;
        let wanted = chunk.get(offset(self.range.start)..offset(self.range.end));
        Ok(wanted.ok_or_else(|| Damage(format!("{} is too short", self.path)))?.to_vec())
    }
}

#[derive(Default)]
pub struct Inventory {
    pub group: GroupId,
    pub runs: BTreeMap<RunId, Result<Run, Damage>>,
    /// Each chunk's end by its start. After a write that seemed to fail, two may start alike; this has the longer.
    pub chunks: BTreeMap<RunId, BTreeMap<Lsn, Lsn>>,
    pub bases: BTreeMap<BaseId, Result<Base, Damage>>,
    /// Every object, with what it is.
    pub(crate) objects: BTreeMap<String, Object>,
}

#[derive(Clone, Copy)]
pub(crate) enum Object {
    Header(RunId),
    Chunk { run: RunId, start: Lsn, end: Lsn },
    Manifest(BaseId),
    Part(BaseId),
}

impl Object {
    fn at(path: &str) -> Option<Object> {
        let ["groups", _, kind, folder, name] = path.split('/').collect::<Vec<_>>()[..] else { return None };
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let base = || {
            let (backup, attempt) = folder.split_once('-')?;
            Some(BaseId { backup: Moment(backup.parse().ok()?), attempt: Moment(attempt.parse().ok()?) })
        };
        Some(match (kind, name) {
            ("wal", "header") => Object::Header(RunId(hex(folder)?)),
            ("wal", _) => {
                let (start, end) = name.split_once('-')?;
                Object::Chunk { run: RunId(hex(folder)?), start: Lsn(hex(start)?), end: Lsn(hex(end)?) }
            }
            ("bases", "manifest") => Object::Manifest(base()?),
            ("bases", _) => Object::Part(base()?),
            _ => return None,
        })
    }
}

impl Inventory {
    pub async fn load(archive: &Archive, group: GroupId) -> anyhow::Result<Inventory> {
        Inventory::of(archive, group, archive.list(&format!("groups/{group}")).await?).await
    }

    /// Of every group that has anything in the archive.
    pub async fn load_all(archive: &Archive) -> anyhow::Result<BTreeMap<GroupId, Inventory>> {
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for path in archive.list("groups").await? {
            if let Some(group) = path.split('/').nth(1).and_then(|number| number.parse().ok()) {
                listed.entry(GroupId(group)).or_default().push(path);
            }
        }
        let mut all = BTreeMap::new();
        for (group, paths) in listed {
            all.insert(group, Inventory::of(archive, group, paths).await?);
        }
        Ok(all)
    }

    async fn of(archive: &Archive, group: GroupId, paths: Vec<String>) -> anyhow::Result<Inventory> {
        let mut inventory = Inventory { group, ..Inventory::default() };
        for path in paths {
            let Some(object) = Object::at(&path) else { continue };
            match object {
                Object::Header(run) => drop(inventory.runs.insert(run, Damage::sift(archive.read_json(&path).await)?)),
                Object::Manifest(id) => drop(inventory.bases.insert(id, Damage::sift(archive.read_json(&path).await)?)),
                Object::Chunk { run, start, end } => {
                    let known = inventory.chunks.entry(run).or_default().entry(start).or_default();
                    *known = end.max(*known);
                }
                Object::Part(_) => {}
            }
            inventory.objects.insert(path, object);
        }
        Ok(inventory)
    }

    pub fn base(&self, id: BaseId) -> Result<&Base, Damage> {
        self.bases.get(&id).ok_or_else(|| Damage::missing(&id.manifest(self.group)))?.as_ref().map_err(Clone::clone)
    }

    /// The paths of a base's parts, in order.
    pub fn parts(&self, id: BaseId) -> Result<Vec<String>, Damage> {
        let present =
            |path: String| if self.objects.contains_key(&path) { Ok(path) } else { Err(Damage::missing(&path)) };
        (0..self.base(id)?.parts).map(|number| present(id.part(self.group, number))).collect()
    }

    /// The parts of bases that were never finished.
    pub fn loose_parts(&self) -> Vec<String> {
        let is_loose = |object: &Object| matches!(object, Object::Part(id) if !self.bases.contains_key(id));
        self.objects.iter().filter(|(_, object)| is_loose(object)).map(|(path, _)| path.clone()).collect()
    }

    /// The WAL that leads from a base to `end` in `run`.
    pub fn wal(&self, id: BaseId, mut run: RunId, mut end: Lsn) -> Result<Vec<Piece>, Damage> {
        let (base, mut pieces, mut visited) = (self.base(id)?, Vec::new(), BTreeSet::new());
        let mut passes_base = false;
        while visited.insert(run) {
            let header = self.runs.get(&run).ok_or_else(|| Damage::missing(&run.header(self.group)))?;
            let header = header.as_ref().map_err(Clone::clone)?;
            passes_base |= run == base.run && base.end <= end;
            pieces.splice(..0, self.pieces(run, header.start.max(base.start)..end)?);
            match header.parent {
                _ if header.start <= base.start && passes_base => return Ok(pieces),
                Some(parent) if header.start > base.start => (run, end) = (parent, header.start),
                _ => break,
            }
        }
        Err(Damage(format!("the WAL of group {} does not lead back to {}", self.group, id.folder(self.group))))
    }

    pub fn pieces(&self, run: RunId, wanted: Range<Lsn>) -> Result<Vec<Piece>, Damage> {
        let (none, mut pieces, mut next) = (BTreeMap::new(), Vec::new(), wanted.start);
        let chunks = self.chunks.get(&run).unwrap_or(&none);
        while next < wanted.end {
            let Some((&start, &end)) = chunks.range(..=next).next_back().filter(|(_, end)| **end > next) else {
                let resumes = chunks.range(next..).next().map_or(wanted.end, |(start, _)| wanted.end.min(*start));
                return Err(Damage(format!("the WAL of group {} has a gap from {next} to {resumes}", self.group)));
            };
            let path = run.chunk(self.group, &(start..end));
            pieces.push(Piece { path, chunk_start: start, range: next..end.min(wanted.end) });
            next = end;
        }
        Ok(pieces)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const EARLY: BaseId = BaseId { backup: Moment(1), attempt: Moment(1) };
    const DISCARDED: BaseId = BaseId { backup: Moment(2), attempt: Moment(2) };

    /// Run 2 took over from run 1 at 250, though that had archived up to 400.
    fn after_failover() -> Inventory {
        let run = |timeline, start, parent| Ok(Run { timeline, start: Lsn(start), parent });
        let chunks = |ends: &[u64]| ends.windows(2).map(|pair| (Lsn(pair[0]), Lsn(pair[1]))).collect();
        let base = |start, end| Ok(Base { run: RunId(1), start: Lsn(start), end: Lsn(end), parts: 0, bytes: 0 });
        Inventory {
            group: GroupId(1),
            runs: [(RunId(1), run(1, 0, None)), (RunId(2), run(2, 250, Some(RunId(1))))].into(),
            chunks: [(RunId(1), chunks(&[0, 100, 200, 300, 400])), (RunId(2), chunks(&[250, 300, 380]))].into(),
            bases: [(EARLY, base(100, 150)), (DISCARDED, base(200, 290))].into(),
            objects: BTreeMap::new(),
        }
    }

    #[test]
    fn wal_that_a_failover_discarded_is_not_replayed() {
        let inventory = after_failover();
        let pieces = inventory.wal(EARLY, RunId(2), Lsn(350)).unwrap();
        let ranges: Vec<_> = pieces.iter().map(|piece| piece.range.start.0..piece.range.end.0).collect();
        assert_eq!(ranges, [100..200, 200..250, 250..300, 300..350]);
        assert_eq!(pieces[2].path, RunId(2).chunk(GroupId(1), &(Lsn(250)..Lsn(300))));
        assert!(inventory.wal(DISCARDED, RunId(2), Lsn(350)).unwrap_err().0.contains("does not lead back"));
        assert!(inventory.wal(DISCARDED, RunId(1), Lsn(350)).is_ok());
    }

    #[test]
    fn a_gap_is_named() {
        let mut inventory = after_failover();
        inventory.chunks.get_mut(&RunId(1)).unwrap().remove(&Lsn(100));
        let damage = inventory.wal(EARLY, RunId(2), Lsn(350)).unwrap_err();
        assert_eq!(damage.0, "the WAL of group 1 has a gap from 0/64 to 0/C8");
    }
}
