//! What coordinators and workers tell each other about the archive, as JSON in the calls of `archiving.proto`.

use crate::Mark;
use crate::wal::Lsn;
use howdah_common::backups::{Backups, Moment, StoreAccess};
use howdah_proto::archiving::Json;
use howdah_proto::tasks::Stamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// What a group's primary is to have in the archive: all its WAL, and a base of this backup that the WAL leads on from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Orders {
    pub store: StoreAccess,
    pub owner: u64,
    pub backup: Moment,
    pub backlog_limit: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Direction {
    pub revision: u64,
    /// With none, it stops archiving and keeps no more WAL for that.
    pub orders: Option<Orders>,
}

impl From<&Backups> for Direction {
    fn from(backups: &Backups) -> Direction {
        let orders = backups.policy.as_ref().map(|policy| Orders {
            store: policy.store.clone(),
            owner: backups.owner,
            backup: backups.begun,
            backlog_limit: policy.backlog_limit,
        });
        Direction { revision: backups.revision, orders }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// The backup of its newest base that the archived WAL leads on from.
    pub base: Option<Moment>,
    /// The progress of a base that is being taken.
    pub copied_bytes: Option<u64>,
    pub archived: Option<Lsn>,
    /// The WAL that PostgreSQL keeps only because it is not archived yet.
    pub backlog_bytes: u64,
    pub problems: Vec<String>,
    /// The one of them that keeps WAL from the archive.
    pub shipping_failure: Option<String>,
}

/// A coordinator's part in taking a restore point, in order.
#[derive(Serialize, Deserialize)]
pub enum Step {
    /// Answered with `Ready`, before anything is held up.
    Prepare {
        direction: Box<Direction>,
        marker: String,
        patience: Duration,
    },
    /// Registers a cut, which is dropped after `patience`. Answered with `Proposal`.
    Propose,
    Stamp(#[serde(with = "StampFields")] Stamp),
    /// Writes the marker once it is the cut's turn. Answered with `Marked` and then `Archived`.
    Mark,
}

#[derive(Serialize, Deserialize)]
pub enum Progress {
    Ready,
    Proposal(#[serde(with = "StampFields")] Stamp),
    Marked { databases: Vec<String> },
    Archived(Mark),
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "Stamp")]
struct StampFields {
    era: u64,
    number: u64,
}

pub fn encode(message: &impl Serialize) -> Json {
    Json { text: serde_json::to_string(message).expect("a message has no map, and its path came from text") }
}

pub fn decode<T: DeserializeOwned>(json: &Json) -> anyhow::Result<T> {
    // The parser's own error may quote a key.
    serde_json::from_str(&json.text).ok().ok_or_else(|| anyhow::anyhow!("the other daemon is of another version"))
}
