//! Restore points.

use crate::wal::{History, Lsn};
use crate::{Archive, BaseId, RunId};
use anyhow::{Context, bail};
use howdah_common::backups::Moment;
use howdah_common::ids::GroupId;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::fmt;

pub(crate) const FOLDER: &str = "points";

#[derive(Serialize, Deserialize)]
pub struct Point {
    /// The name of its record in each group's WAL.
    pub marker: String,
    pub groups: BTreeMap<GroupId, Mark>,
    /// Raft's state, as the catalog exports it.
    pub catalog: String,
}

/// What it takes to bring one group to a restore point.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Mark {
    pub base: BaseId,
    pub run: RunId,
    /// The end of the marker's record.
    pub end: Lsn,
    pub history: History,
    /// The file of `ALTER SYSTEM`, whose changes are not in the WAL.
    pub settings: String,
    pub postgres_version: u32,
    /// Recovery fails with fewer than were in use.
    pub max_prepared_transactions: u32,
}

/// All that a list shows of a point is in its path, so listing reads no object.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct PointId {
    /// It holds no transaction that committed after this.
    pub time: Moment,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Automatic,
    Named(String),
    /// It completes the backup that began at this time.
    Backup(Moment),
}

/// How a user names a point.
#[derive(Clone, Debug)]
pub enum Choice {
    Newest,
    /// Its name, or its time as a list shows it.
    Exactly(String),
    Before(Moment),
}

pub fn format_time(time: Moment) -> String {
    // The formatter fails on a year of five digits.
    const LAST: Moment = Moment(253_402_300_799_999_999);
    humantime::format_rfc3339_micros(time.min(LAST).into()).to_string()
}

impl fmt::Display for PointId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format_time(self.time))
    }
}

impl PointId {
    pub fn path(&self) -> String {
        let time = self.time.0;
        match &self.kind {
            Kind::Automatic => format!("{FOLDER}/{time}-automatic"),
            Kind::Named(name) => format!("{FOLDER}/{time}-named-{}", hex::encode(name)),
            Kind::Backup(backup) => format!("{FOLDER}/{time}-backup-{}", backup.0),
        }
    }

    fn at(path: &str) -> Option<PointId> {
        let mut fields = path.strip_prefix(FOLDER)?.strip_prefix('/')?.splitn(3, '-');
        let time = Moment(fields.next()?.parse().ok()?);
        let kind = match (fields.next()?, fields.next()) {
            ("automatic", None) => Kind::Automatic,
            ("named", Some(name)) => Kind::Named(String::from_utf8(hex::decode(name).ok()?).ok()?),
            ("backup", Some(backup)) => Kind::Backup(Moment(backup.parse().ok()?)),
            _ => return None,
        };
        Some(PointId { time, kind })
    }
}

impl Archive {
    /// Oldest first.
    pub async fn points(&self) -> anyhow::Result<Vec<PointId>> {
        let mut points: Vec<_> = self.list(FOLDER).await?.iter().filter_map(|path| PointId::at(path)).collect();
        points.sort();
        Ok(points)
    }

    pub async fn point(&self, id: &PointId) -> anyhow::Result<Point> {
        self.read_json(&id.path()).await
    }
}

impl Choice {
    pub fn among(&self, points: &[PointId]) -> anyhow::Result<PointId> {
        let newest = points.last().context("the archive has no restore point: its first backup is incomplete")?;
        let chosen = match self {
            Choice::Newest => newest,
            Choice::Before(time) => points.iter().rfind(|point| point.time <= *time).with_context(|| {
                format!("there is no restore point before {}: the oldest is {}", format_time(*time), points[0])
            })?,
            Choice::Exactly(text) => {
                let fits = |point: &&PointId| point.to_string() == *text || point.kind == Kind::Named(text.clone());
                match points.iter().filter(fits).collect::<Vec<_>>()[..] {
                    [] => bail!("there is no restore point {text:?}"),
                    [only] => only,
                    ref several => {
                        let times: Vec<_> = several.iter().map(ToString::to_string).collect();
                        bail!("several restore points are named {text:?}; choose one of {}", times.join(", "))
                    }
                }
            }
        };
        Ok(chosen.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn points_are_found_by_name_and_time() {
        let point = |time, kind| PointId { time: Moment(time), kind };
        let named = |time, name: &str| point(time, Kind::Named(name.into()));
        let points = [
            point(10, Kind::Backup(Moment(5))),
            named(20, "../ü-1"),
            named(30, "b"),
            named(40, "b"),
            point(50, Kind::Automatic),
        ];
        for point in &points {
            assert_eq!(PointId::at(&point.path()).as_ref(), Some(point));
        }
        let choose =
            |choice: Choice| choice.among(&points).map(|point| point.time.0).map_err(|error| error.to_string());
        assert_eq!(choose(Choice::Newest), Ok(50));
        assert_eq!(choose(Choice::Before(Moment(39))), Ok(30));
        assert_eq!(choose(Choice::Exactly("../ü-1".into())), Ok(20));
        assert_eq!(choose(Choice::Exactly("1970-01-01T00:00:00.000040Z".into())), Ok(40));
        assert!(choose(Choice::Exactly("b".into())).unwrap_err().starts_with("several"));
        assert!(choose(Choice::Before(Moment(9))).unwrap_err().contains("the oldest is"));
    }
}
