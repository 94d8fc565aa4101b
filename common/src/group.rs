//! A worker group, as the catalog records it, and the changes that Raft's leader makes to it.
//!
//! The primary acknowledges a commit only once *every* awaited standby has it, and serves only under a lease from every
//! one of them. So any synchronous standby has all acknowledged commits, and stops the primary by leaving its term.
//! The catalog is always the more cautious: a standby counts as synchronous only after the primary has begun to await
//! it, and no longer before the primary ceases to.

use serde::{Deserialize, Serialize};
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

/// Each is sent the whole log by the primary.
pub const MOST_STANDBYS: u32 = 4;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The name of its primary worker.
    pub name: String,
    /// `host:port` of that worker's gRPC service.
    pub address: String,
    pub zone: Option<String>,
    /// Its PostgreSQL's version, encoding and locale, which are those of every group.
    pub platform: BTreeMap<String, String>,
    /// PostgreSQL's identifier of the primary's data, which its physical copies share.
    pub system_id: Option<u64>,
    /// By name.
    pub standbys: BTreeMap<String, Standby>,
    pub policy: Policy,
    pub transition: Option<Transition>,
    /// Rises when a primary is deposed or appointed. Standbys follow only the primary of the newest term that they know.
    pub term: u64,
    /// The last term whose primary was appointed though it might lack commits. Data from before it cannot be rewound.
    pub forced_term: u64,
    /// Rises with every change.
    pub revision: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Standby {
    /// Unique in the cluster, and never used again.
    pub number: u64,
    pub address: String,
    pub zone: Option<String>,
    pub state: StandbyState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum StandbyState {
    /// Commits do not wait for it.
    Asynchronous,
    /// The primary is to await it, but it may lack earlier commits.
    Joining,
    /// It has every acknowledged commit, so it may be promoted.
    Synchronous,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Policy {
    /// How many standbys are to be synchronous.
    pub synchronous_standbys: u32,
    /// Whether the primary refuses writes while it awaits no standby.
    pub stops_writes: bool,
    /// For how long a member must fail before the group goes on without it. A lease lasts as long.
    pub failure_timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Transition {
    /// The primary is to finish its transactions and shut down, once this standby is synchronous.
    Switching { successor: String },
    /// The group has no primary. `Group::name` is the last one. An operator may have forced the choice of the next.
    Deposed { successor: Option<String> },
}

/// Each holds only for the revision that it was decided on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum GroupChange {
    SetStates(BTreeMap<String, StandbyState>),
    BeginSwitch {
        successor: String,
    },
    CancelSwitch,
    Depose {
        successor: Option<String>,
    },
    /// Gives the deposed primary a new term.
    Reinstate,
    /// The new primary awaits `joining` from its first commit on.
    Promote {
        name: String,
        joining: BTreeSet<String>,
    },
    Remove {
        name: String,
    },
}

impl Default for Policy {
    fn default() -> Self {
        Policy { synchronous_standbys: 1, stops_writes: false, failure_timeout: Duration::from_secs(2) }
    }
}

impl Standby {
    pub const LABEL_PREFIX: &str = "howdah_standby_";

    /// The name of its replication slot, and of its connection to the primary.
    pub fn label(&self) -> String {
        format!("{}{}", Self::LABEL_PREFIX, self.number)
    }

    pub fn is_awaited(&self) -> bool {
        self.state != StandbyState::Asynchronous
    }

    pub fn is_synchronous(&self) -> bool {
        self.state == StandbyState::Synchronous
    }
}

impl StandbyState {
    pub fn name(self) -> &'static str {
        match self {
            StandbyState::Asynchronous => "asynchronous",
            StandbyState::Joining => "joining",
            StandbyState::Synchronous => "synchronous",
        }
    }
}

impl Group {
    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("all its keys are text")
    }

    pub fn has_standbys(&self) -> bool {
        !self.standbys.is_empty()
    }

    pub fn is_deposed(&self) -> bool {
        matches!(self.transition, Some(Transition::Deposed { .. }))
    }

    pub fn awaited(&self) -> impl Iterator<Item = &Standby> {
        self.standbys.values().filter(|standby| standby.is_awaited())
    }

    /// The name and address of each worker, the primary first.
    pub fn members(&self) -> impl Iterator<Item = (&String, &String)> {
        let standbys = self.standbys.iter().map(|(name, standby)| (name, &standby.address));
        [(&self.name, &self.address)].into_iter().chain(standbys)
    }

    /// `number` is for a primary that becomes a standby.
    pub fn apply(&mut self, change: GroupChange, number: u64) {
        self.revision += 1;
        match change {
            GroupChange::SetStates(states) => {
                for (name, standby) in &mut self.standbys {
                    standby.state = states.get(name).copied().unwrap_or(standby.state);
                }
            }
            GroupChange::BeginSwitch { successor } => self.transition = Some(Transition::Switching { successor }),
            GroupChange::CancelSwitch => self.transition = None,
            GroupChange::Depose { successor } => self.begin_term(Some(Transition::Deposed { successor })),
            GroupChange::Reinstate => self.begin_term(None),
            GroupChange::Promote { name, joining } => self.promote(name, &joining, number),
            GroupChange::Remove { name } => drop(self.standbys.remove(&name)),
        }
    }

    fn begin_term(&mut self, transition: Option<Transition>) {
        (self.term, self.transition) = (self.term + 1, transition);
    }

    /// No standby stays synchronous: one that has not followed the new timeline would choose its number for another.
    fn promote(&mut self, name: String, joining: &BTreeSet<String>, number: u64) {
        let Some(mut successor) = self.standbys.remove(&name) else { return };
        self.begin_term(None);
        if !successor.is_synchronous() {
            self.forced_term = self.term;
        }
        std::mem::swap(&mut self.address, &mut successor.address);
        std::mem::swap(&mut self.zone, &mut successor.zone);
        self.standbys.insert(std::mem::replace(&mut self.name, name), Standby { number, ..successor });
        for (name, standby) in &mut self.standbys {
            standby.state = if joining.contains(name) { StandbyState::Joining } else { StandbyState::Asynchronous };
        }
    }
}
