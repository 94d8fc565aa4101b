//! Sends work to its groups, on the transaction's leases or on passing ones.

use super::events::Unfinished;
use super::flight::{Flight, Member};
use super::{Executor, Origin, Work, Writing};
use crate::link::LeaseId;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::{GroupId, ShardId};
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{self, Cut, Opening, ReplicaRead, Residue, Task, UNSHARDED};
use std::time::Duration;

/// What a lease is for.
#[derive(Clone, Copy, PartialEq)]
pub enum Holding {
    /// The transaction's own on its group.
    Transaction,
    /// For one task that needs whatever the session has left on its connection.
    Passing,
    /// Apart from the session, so that it can commit in the middle of the session's transaction.
    Apart,
}

impl Executor {
    /// With a `cut`, the groups' last statements see each distributed commit whole or not at all.
    pub async fn launch(&mut self, works: Vec<Work>, cut: Cut) -> SqlResult<Flight> {
        if let Some(interrupt) = self.attempt.interrupt {
            return Err(super::faults::interruption(interrupt));
        }
        let has_fixed_snapshot = self.transaction.is_open() && self.isolation().fixes_snapshot();
        if has_fixed_snapshot {
            Box::pin(self.fix_snapshot(&works)).await?;
        }
        self.send(works, if has_fixed_snapshot || self.spread.holds_locks() { Cut::None } else { cut })
    }

    /// As [`Executor::launch`], with no regard for the transaction's isolation.
    pub fn send(&mut self, works: Vec<Work>, cut: Cut) -> SqlResult<Flight> {
        let cut = if works.len() > 1 { cut } else { Cut::None };
        let is_checked = !self.attempt.is_under_way && !self.spread.holds_locks();
        // A declined offer is undone by a rollback.
        let may_undo = self.attempt.is_first && is_checked && works.iter().all(|work| work.residue == Residue::None);
        let offer = (cut != Cut::None && may_undo).then(|| self.coordinator.offers.stamp()).flatten();
        let mut flight = Flight::new(works.len(), cut, offer, is_checked);
        let keeps_copies = is_checked && works.len() > 1 && cut == Cut::None;
        for work in works {
            self.attempt.has_effects |= work.writing != Writing::No;
            self.attempt.is_under_way |= work.has_effects() && work.origin != Origin::Aside;
            let (mut member, mut task) = self.board(work)?;
            task.schema_version = is_checked.then_some(self.planned.schema_version.0);
            if cut != Cut::None {
                (task.cut, task.offer, task.shards) = (cut.into(), offer, UNSHARDED);
            }
            member.copy = keeps_copies.then(|| task.clone());
            self.send_task(&member, task);
            flight.members.push(member);
        }
        Ok(flight)
    }

    /// Finds the work a lease, and puts before it whatever the group has yet to hear of the transaction.
    fn board(&mut self, work: Work) -> SqlResult<(Member, Box<Task>)> {
        let work = self.stocked(work);
        let Work { group, origin, statements, writing, shards, residue, counts_in_row } =
            self.watched(self.timed(work));
        let mut task =
            Box::new(Task { statements, shards: shards | UNSHARDED, residue: residue.into(), ..Task::default() });
        if let Some(lease) = self.spread.lease(group) {
            task.settings = Some(self.settings.encoded());
            return Ok((Member::new(lease, group, origin), task));
        }
        let is_new = self.transaction.participant(group).is_none();
        if is_new && self.transaction.is_open() && origin.joins() {
            let lease = self.open_lease(group, Holding::Transaction)?;
            self.transaction.admit(group, lease);
        }
        // Applying settings takes a snapshot, and a statement that needs none runs where they were made.
        task.settings = (is_new || origin.takes_snapshot()).then(|| self.settings.encoded());
        let mut member = match self.transaction.brief(group, &mut task.statements) {
            Some((lease, briefing)) => Member { briefing, ..Member::new(lease, group, origin) },
            None => {
                task.release = true;
                Member {
                    commits: writing != Writing::No,
                    ..Member::new(self.open_lease(group, Holding::Passing)?, group, origin)
                }
            }
        };
        (member.writing, member.counts_in_row) = (writing, counts_in_row);
        self.transaction.note_work(group, writing, shards);
        Ok((member, task))
    }

    /// Sends a task again that its group refused for its schema version, though others have run theirs.
    pub(super) fn resend(&mut self, member: &mut Member, mut task: Box<Task>) -> SqlResult<()> {
        if task.release {
            member.lease = self.open_lease(member.group, Holding::Passing)?;
        } else if self.transaction.participant(member.group).is_none() {
            member.lease = self.open_lease(member.group, Holding::Transaction)?;
            self.transaction.admit(member.group, member.lease);
            self.transaction.note_work(member.group, member.writing, task.shards);
        }
        task.schema_version = None;
        self.send_task(member, task);
        Ok(())
    }

    pub fn open_lease(&mut self, group: GroupId, holding: Holding) -> SqlResult<LeaseId> {
        if self.leases.has_lost_parked(GroupId::HOME) {
            return Err(SqlError::session_lost());
        }
        let id = self.transaction.id;
        let replica = self.attempt.replica.filter(|(holder, ..)| *holder == group);
        let replica = replica.map(|(_, id, most)| ReplicaRead { id: id.0, staleness_ms: most.as_millis() as u64 });
        let opening = Opening {
            login: self.login.clone(),
            database_id: self.database.0,
            session: if holding == Holding::Apart { 0 } else { self.leases.session() },
            transaction: Some(tasks::Transaction { started: id.started, coordinator: id.coordinator.0 }),
            begins: holding == Holding::Transaction,
            session_number: self.leases.handle.number,
            needs_parked: group == GroupId::HOME,
            login_version: self.login_version.0,
            replica,
        };
        let link = match self.attempt.detour.as_ref().filter(|detour| detour.group == group) {
            Some(detour) => detour.link.clone(),
            None => self.coordinator.links.stream(group),
        };
        Ok(self.leases.open(link, opening))
    }

    pub fn allow_staleness(&mut self, replica: Option<(GroupId, ShardId, Duration)>) {
        self.attempt.replica = replica;
    }

    pub fn send_task(&mut self, member: &Member, mut task: Box<Task>) {
        task.commits = member.commits;
        task.staleness_milliseconds = self.attempt.detour.as_ref().map(|detour| detour.staleness.as_millis() as u64);
        let keeps_lease = !task.scratch_table.is_empty() || task.vote.is_some();
        self.unfinished.push(Unfinished { lease: member.lease, briefing: member.briefing, keeps_lease });
        self.leases.send_task(member.lease, task);
    }

    /// Sends a lease something other than a task, which it answers with its end.
    pub fn send_request(&mut self, lease: LeaseId, request: Kind) {
        self.unfinished.push(Unfinished { lease, briefing: 0, keeps_lease: false });
        self.leases.request(lease, request);
    }

    /// Runs one task on a lease that the caller holds, whatever the state of the transaction.
    pub async fn run_on(&mut self, lease: LeaseId, group: GroupId, task: Task) -> SqlResult<()> {
        let member = Member::new(lease, group, Origin::InternalControl);
        self.send_task(&member, Box::new(task));
        self.see_through(&mut Flight::uninterruptible(vec![member])).await
    }
}
