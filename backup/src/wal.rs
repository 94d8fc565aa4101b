//! Places in PostgreSQL's write-ahead log, and the files that hold them.

use serde::{Deserialize, Serialize};
use std::fmt;
use std::str::FromStr;

/// A byte's place in the WAL.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Lsn(pub u64);

impl fmt::Display for Lsn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:X}/{:X}", self.0 >> 32, self.0 as u32)
    }
}

impl FromStr for Lsn {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Lsn> {
        let half = |hex| u32::from_str_radix(hex, 16).ok().map(u64::from);
        let lsn = text.split_once('/').and_then(|(high, low)| Some(Lsn(half(high)? << 32 | half(low)?)));
        lsn.ok_or_else(|| anyhow::anyhow!("{text:?} is no place in the WAL"))
    }
}

/// One server's WAL. Its timelines join into a single sequence of bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub timeline: u32,
    /// That timeline's history file, which says where each earlier one ended.
    pub forks: String,
    pub segment_bytes: u64,
}

impl History {
    pub fn file_name(timeline: u32) -> String {
        format!("{timeline:08X}.history")
    }

    /// Up to where this WAL is that timeline's.
    pub fn end_of(&self, timeline: u32) -> Option<Lsn> {
        self.ends().find(|(known, _)| *known == timeline).map(|(_, end)| end)
    }

    pub fn segment_start(&self, lsn: Lsn) -> Lsn {
        Lsn(lsn.0 - lsn.0 % self.segment_bytes)
    }

    pub fn segment_end(&self, lsn: Lsn) -> Lsn {
        Lsn(self.segment_start(lsn).0 + self.segment_bytes)
    }

    /// The file in `pg_wal` that has this byte, and its offset there. A timeline's first file begins with a copy of
    /// what its parent had in that segment.
    pub fn locate(&self, lsn: Lsn) -> (String, u64) {
        let timeline = self.ends().find(|(_, end)| *end >= self.segment_end(lsn)).map_or(self.timeline, |(it, _)| it);
        let segment = u64::from(lsn.0 as u32) / self.segment_bytes;
        (format!("{timeline:08X}{:08X}{segment:08X}", lsn.0 >> 32), lsn.0 % self.segment_bytes)
    }

    fn ends(&self) -> impl Iterator<Item = (u32, Lsn)> {
        let fork = |line: &str| {
            let mut fields = line.split_whitespace();
            Some((fields.next()?.parse().ok()?, fields.next()?.parse().ok()?))
        };
        self.forks.lines().filter_map(fork).chain([(self.timeline, Lsn(u64::MAX))])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_segment_of_a_fork_belongs_to_the_later_timeline() {
        let forks = "1\t0/3000158\tno recovery target specified\n\n3\t1/5000000\tno recovery target specified\n";
        let history = History { timeline: 4, forks: forks.into(), segment_bytes: 16 << 20 };
        let locate = |lsn: &str| history.locate(lsn.parse().unwrap());
        assert_eq!(locate("0/2FFFFFF"), ("000000010000000000000002".into(), 0xFF_FFFF));
        assert_eq!(locate("0/3000000"), ("000000030000000000000003".into(), 0));
        assert_eq!(locate("1/4FFFFFF").0, "000000030000000100000004");
        assert_eq!(locate("1/5000028"), ("000000040000000100000005".into(), 0x28));
        assert_eq!((history.end_of(1), history.end_of(2)), (Some(Lsn(0x300_0158)), None));
    }
}
