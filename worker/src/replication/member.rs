//! What a worker knows of its group, and what it has promised it. It outlasts the worker's changes of part.

use anyhow::Context;
use howdah_common::files;
use howdah_common::group::{Group, Standby, Transition};
use howdah_proto::replication::{Assignment, Handover, Report};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use tokio::sync::watch;
use tokio::time::Instant;

const FORMAT: u32 = 1;

pub struct Member {
    pub name: String,
    /// The log that a standby has been sent holds no schema change beyond this version.
    pub streamed_version: AtomicU64,
    group: watch::Sender<Arc<Group>>,
    /// Held while a revision is adopted, so that no promise is made under one that has passed.
    promises: Mutex<Promises>,
    lineage_file: PathBuf,
}

struct Promises {
    leased_until: Instant,
    first_grant: Option<Instant>,
    /// Its data is missing, foreign or being replaced.
    lacks_data: bool,
    handover: Handover,
    lineage: Lineage,
}

/// What PostgreSQL's data does not say of itself.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Lineage {
    format: u32,
    /// The group's, when the data was last copied or was the primary's.
    forced_term: u64,
    /// PostgreSQL records only whether it logs hint bits now, and a rewind needs it to have done so all along.
    pub is_rewindable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Primary,
    /// It was the primary, and the group has no other yet.
    Deposed,
    Standby,
    Removed,
}

pub fn parse_group(json: &str) -> anyhow::Result<Group> {
    serde_json::from_str(json).context("cannot understand the group's entry in the catalog")
}

pub fn assignment(recipient: &str, group: &Group) -> Assignment {
    Assignment { recipient: recipient.into(), group: group.to_json() }
}

impl Member {
    pub fn new(name: &str, directory: &Path, group: Group, system_id: Option<u64>) -> anyhow::Result<Member> {
        let lineage_file = directory.join("lineage.json");
        let stored = files::read_if_present(&lineage_file)?.map(|text| serde_json::from_str(&text)).transpose();
        let lineage = stored.with_context(|| format!("cannot use {}", lineage_file.display()))?;
        let lineage = lineage.unwrap_or(Lineage { format: FORMAT, forced_term: 0, is_rewindable: false });
        anyhow::ensure!(
            lineage.format == FORMAT,
            "{} has the unknown format {}",
            lineage_file.display(),
            lineage.format
        );
        let promises = Promises {
            // An earlier run may have granted one.
            leased_until: Instant::now() + group.policy.failure_timeout,
            first_grant: None,
            lacks_data: system_id != group.system_id,
            handover: Handover::None,
            lineage,
        };
        Ok(Member {
            name: name.into(),
            streamed_version: AtomicU64::new(0),
            group: watch::Sender::new(Arc::new(group)),
            promises: Mutex::new(promises),
            lineage_file,
        })
    }

    pub fn group(&self) -> Arc<Group> {
        self.group.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<Arc<Group>> {
        self.group.subscribe()
    }

    pub async fn await_group(&self, holds: impl Fn(&Group) -> bool) -> Arc<Group> {
        self.watch().wait_for(|group| holds(group)).await.expect("the member holds the sender").clone()
    }

    pub fn adopt(&self, group: Group) {
        let _promises = self.promises.lock();
        if group.revision > self.group().revision {
            self.group.send_replace(Arc::new(group));
        }
    }

    pub fn part_in(&self, group: &Group) -> Part {
        match (group.name == self.name, group.is_deposed()) {
            (true, false) => Part::Primary,
            (true, true) => Part::Deposed,
            (false, _) if group.standbys.contains_key(&self.name) => Part::Standby,
            (false, _) => Part::Removed,
        }
    }

    /// Promises the primary of `term` that this standby lets no other be appointed for so long.
    pub fn grant_lease(&self, term: u64, duration: std::time::Duration) -> bool {
        let (mut promises, group) = (self.promises.lock(), self.group());
        let is_of_use = !promises.lacks_data && promises.lineage.forced_term == group.forced_term;
        let is_granted =
            is_of_use && group.term == term && !group.is_deposed() && self.part_in(&group) == Part::Standby;
        if is_granted {
            promises.leased_until = promises.leased_until.max(Instant::now() + duration);
            promises.first_grant.get_or_insert_with(Instant::now);
        }
        is_granted
    }

    /// All but what only PostgreSQL can say.
    pub fn report(&self) -> Report {
        let (promises, group) = (self.promises.lock(), self.group());
        Report {
            revision: group.revision,
            is_healthy: !promises.lacks_data,
            // The leader may not have heard yet from a primary that has only just come up.
            has_met_primary: promises.first_grant.is_some_and(|first| first.elapsed() >= group.policy.failure_timeout),
            is_fenced: group.is_deposed() && Instant::now() >= promises.leased_until,
            handover: promises.handover.into(),
            ..Report::default()
        }
    }

    pub fn lacks_data(&self) -> bool {
        self.promises.lock().lacks_data
    }

    pub fn is_dispensable_in(&self, group: &Group) -> bool {
        !group.standbys.get(&self.name).is_none_or(Standby::is_awaited)
    }

    /// Returns once the data may be replaced. A standby becomes synchronous only after it has granted a lease as an
    /// awaited one, so from here on it cannot.
    pub async fn give_up_data(&self) {
        let is_dispensable = |group: &Group| self.is_dispensable_in(group);
        loop {
            self.await_group(is_dispensable).await;
            let mut promises = self.promises.lock();
            if is_dispensable(&self.group()) {
                promises.lacks_data = true;
                return;
            }
        }
    }

    pub fn note_data(&self, system_id: Option<u64>) {
        self.promises.lock().lacks_data = system_id != self.group().system_id;
    }

    pub fn lineage(&self) -> Lineage {
        self.promises.lock().lineage
    }

    /// Whether the data may have a timeline whose number the primary has used for another.
    pub fn predates_forced_term(&self) -> bool {
        self.lineage().forced_term < self.group().forced_term
    }

    pub fn record_lineage(&self, forced_term: u64, is_rewindable: bool) -> anyhow::Result<()> {
        let lineage = Lineage { format: FORMAT, forced_term, is_rewindable };
        if lineage != self.lineage() {
            files::write_private(&self.lineage_file, serde_json::to_string(&lineage)?)?;
            self.promises.lock().lineage = lineage;
        }
        Ok(())
    }

    pub fn note_handover(&self, handover: Handover) {
        self.promises.lock().handover = handover;
    }

    /// Returns once the switchover has happened or has been called off. Until then the primary may be reported as gone.
    pub async fn await_end_of_switch(&self) {
        let is_over = |group: &Group| !matches!(group.transition, Some(Transition::Switching { .. }));
        loop {
            self.await_group(is_over).await;
            let mut promises = self.promises.lock();
            if is_over(&self.group()) {
                promises.handover = Handover::None;
                return;
            }
        }
    }
}
