//! The jobs that move shards, as Raft stores them. They say what is wanted; the workers know how far it has come.

use crate::catalog::Shard;
use crate::ids::{ColocationId, DatabaseId, GroupId, JobId, ShardId, TableId};
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Jobs {
    /// The unfinished ones, and the latest that have ended.
    pub all: BTreeMap<JobId, Job>,
    /// The finished transfers whose copies are kept up to date for readers.
    pub replicas: Vec<Transfer>,
    /// No copy has a higher id yet, so a worker that hears this from a deposed leader spares the newer ones.
    pub last_copy: ShardId,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    /// What people call it, such as `rebalance`.
    pub purpose: String,
    /// They begin in this order.
    pub transfers: Vec<Transfer>,
    pub pace: Pace,
    /// In microseconds since 1970.
    pub started: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pace {
    /// How many transfers run at once.
    pub parallelism: u32,
    /// For all of them together.
    pub bytes_per_second: Option<u64>,
}

impl Default for Pace {
    fn default() -> Self {
        Pace { parallelism: 4, bytes_per_second: None }
    }
}

/// What a job is asked to do with one shard, or one table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub database: DatabaseId,
    pub colocation: ColocationId,
    pub goal: Goal,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Goal {
    Move {
        shard: ShardId,
        to: GroupId,
    },
    /// Keeps a copy for readers.
    Replicate {
        shard: ShardId,
        on: GroupId,
    },
    /// Replaces a shard by these, which own its hashes between them. One whose id is 0 gets a new one.
    Split {
        shard: ShardId,
        into: Vec<Shard>,
    },
    /// Spreads a table of the home group over the co-location's shards.
    Distribute {
        table: TableId,
        /// What `howdah.distribution_plan` has made of the request, in JSON.
        plan: String,
    },
}

/// An order, and the copies that carry it out.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Transfer {
    pub order: Order,
    /// At least one, in order of hash.
    pub pieces: Vec<Piece>,
    pub state: TransferState,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Piece {
    /// The id that it has while it is a copy. So no task for the shard can reach it.
    pub copy: ShardId,
    /// What it becomes.
    pub shard: Shard,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum TransferState {
    Pending,
    Done,
    Stopped,
    /// With the cause. Nothing has changed.
    Failed(String),
}

impl Goal {
    /// The shard that the rows come from.
    pub fn source(&self) -> Option<ShardId> {
        match *self {
            Goal::Move { shard, .. } | Goal::Replicate { shard, .. } | Goal::Split { shard, .. } => Some(shard),
            Goal::Distribute { .. } => None,
        }
    }
}

impl Transfer {
    /// Names it across the cluster.
    pub fn id(&self) -> ShardId {
        self.pieces.first().map(|piece| piece.copy).unwrap_or_default()
    }

    pub fn is_pending(&self) -> bool {
        self.state == TransferState::Pending
    }

    /// One group's pieces make one replica, which has the id of the first.
    pub fn pieces_by_group(&self) -> BTreeMap<GroupId, Vec<Piece>> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.pieces.iter().for_each(|piece| groups.entry(piece.shard.group).or_default().push(*piece));
        groups
    }
}

impl Job {
    pub fn is_finished(&self) -> bool {
        !self.transfers.iter().any(Transfer::is_pending)
    }

    pub fn running(&self) -> impl Iterator<Item = &Transfer> {
        self.transfers.iter().filter(|transfer| transfer.is_pending()).take(self.pace.parallelism as usize)
    }

    /// The cause of its first failure.
    pub fn failure(&self) -> Option<&str> {
        self.transfers.iter().find_map(|transfer| match &transfer.state {
            TransferState::Failed(cause) => Some(cause.as_str()),
            _ => None,
        })
    }
}

impl Jobs {
    pub fn is_pending(&self, transfer: ShardId) -> bool {
        self.pending().any(|pending| pending.id() == transfer)
    }

    pub fn pending(&self) -> impl Iterator<Item = &Transfer> {
        self.all.values().flat_map(|job| &job.transfers).filter(|transfer| transfer.is_pending())
    }

    /// Whether a group holds a replica, or is to receive a shard.
    pub fn involve(&self, group: GroupId) -> bool {
        self.pending().chain(&self.replicas).flat_map(|it| &it.pieces).any(|piece| piece.shard.group == group)
    }

    pub fn transfer_mut(&mut self, id: ShardId) -> Option<&mut Transfer> {
        self.all.values_mut().flat_map(|job| &mut job.transfers).find(|transfer| transfer.id() == id)
    }
}
