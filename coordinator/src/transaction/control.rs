//! Modes, savepoints and rollbacks.

use super::{Block, Isolation, Milestone, Participant, Savepoint, savepoint_sql};
use crate::executor::{Executor, Flight, Member, Origin, fixed};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_proto::tasks::Task;
use std::sync::Arc;

impl Executor {
    pub async fn set_transaction_mode(&mut self, mode: String, isolation: Option<Isolation>) -> SqlResult<()> {
        self.add_mode(format!("SET TRANSACTION {mode}")).await?;
        if self.transaction.is_open() {
            self.transaction.isolation = isolation.or(self.transaction.isolation);
        }
        Ok(())
    }

    /// Runs `sql` in every group that takes part now or later. Those that do now say whether it comes too late.
    pub async fn add_mode(&mut self, sql: String) -> SqlResult<()> {
        let transaction = &mut self.transaction;
        if !transaction.is_open() {
            return Ok(());
        }
        let mut groups: Vec<_> = transaction.participants.iter().map(|participant| participant.group).collect();
        if groups.is_empty() && transaction.history.iter().any(|it| matches!(it, Milestone::Savepoint(_))) {
            groups.push(GroupId::HOME);
        }
        transaction.history.push(Milestone::Mode(sql));
        self.brief_now(groups).await
    }

    /// Brings these groups into the transaction, and up to date with it.
    pub(super) async fn brief_now(&mut self, groups: Vec<GroupId>) -> SqlResult<()> {
        self.begin_regardless();
        let works =
            groups.into_iter().map(|group| crate::executor::Work::new(group, Origin::InternalControl, Vec::new()));
        self.collect_work(works.collect()).await.map(drop)
    }

    pub fn savepoint(&mut self, name: &str) {
        let (settings, changes) = (self.settings.clone(), self.transaction.changes.as_ref().map(Vec::len));
        self.transaction.history.push(Milestone::Savepoint(Savepoint { name: name.into(), settings, changes }));
    }

    pub async fn release_savepoint(&mut self, name: &str) -> SqlResult<()> {
        let (position, _) = self.find_savepoint(name)?;
        self.tell_briefed(position, &savepoint_sql("RELEASE", position)).await?;
        // SET CONSTRAINTS outlasts it, and SET TRANSACTION does not.
        let lasts =
            |milestone: &Milestone| matches!(milestone, Milestone::Mode(sql) if !sql.starts_with("SET TRANSACTION"));
        let transaction = &mut self.transaction;
        let later = transaction.history.split_off(position - 1);
        for participant in transaction.participants.iter_mut().filter(|participant| participant.briefed > position) {
            let heard = later.iter().take(participant.briefed - position);
            participant.briefed = position + heard.filter(|milestone| lasts(milestone)).count();
        }
        transaction.history.extend(later.into_iter().filter(lasts));
        Ok(())
    }

    pub fn savepoints(&self) -> usize {
        self.transaction.history.iter().filter(|milestone| matches!(milestone, Milestone::Savepoint(_))).count()
    }

    /// How many savepoints and modes the transaction has.
    pub fn milestones(&self) -> usize {
        self.transaction.history.len()
    }

    pub async fn roll_back_to(&mut self, name: &str) -> SqlResult<()> {
        let (position, savepoint) = self.find_savepoint(name)?;
        let (settings, changes) = (savepoint.settings.clone(), savepoint.changes);
        self.tell_briefed(position, &savepoint_sql("ROLLBACK TO", position)).await?;
        self.restore_settings(&settings);
        let transaction = &mut self.transaction;
        transaction.history.truncate(position);
        transaction
            .participants
            .iter_mut()
            .for_each(|participant| participant.briefed = participant.briefed.min(position + 1));
        transaction.changes = transaction.changes.take().zip(changes).map(|(made, kept)| made[..kept].to_vec());
        transaction.has_failed = false;
        if transaction.has_own_names {
            self.forget_names();
        }
        Ok(())
    }

    /// Its position counts `BEGIN`.
    fn find_savepoint(&self, name: &str) -> SqlResult<(usize, &Savepoint)> {
        let mut milestones = self.transaction.history.iter().enumerate().rev();
        let found = milestones.find_map(|(index, milestone)| match milestone {
            Milestone::Savepoint(savepoint) if savepoint.name == name => Some((index + 1, savepoint)),
            _ => None,
        });
        found.ok_or_else(|| {
            SqlError::raised(SqlState::INVALID_SAVEPOINT, format!("savepoint \"{name}\" does not exist"))
        })
    }

    /// Runs `sql` in the groups that have heard of the savepoint. The others have done nothing since.
    async fn tell_briefed(&mut self, position: usize, sql: &str) -> SqlResult<()> {
        self.check_participants()?;
        let briefed = self.transaction.participants.iter().filter(|participant| participant.briefed > position);
        let members = briefed.map(Participant::member).collect();
        self.run_in_each(members, sql, false).await
    }

    pub(super) fn check_participants(&self) -> SqlResult<()> {
        let mut participants = self.transaction.participants.iter();
        match participants.find(|participant| participant.is_lost || self.leases.is_lost(participant.lease)) {
            Some(lost) => Err(SqlError::WorkerUnavailable {
                group: lost.group,
                cause: "the transaction's connection has ended".into(),
            }),
            None => Ok(()),
        }
    }

    /// Nothing interrupts it, and every group has ended its task when it returns.
    pub(super) async fn run_in_each(&mut self, members: Vec<Member>, sql: &str, release: bool) -> SqlResult<()> {
        for member in &members {
            self.send_task(member, Box::new(Task { statements: vec![fixed(sql)], release, ..Task::default() }));
        }
        let mut outcome = Ok(());
        for member in members {
            outcome = outcome.and(self.see_through(&mut Flight::uninterruptible(vec![member])).await);
        }
        outcome
    }

    /// After an error.
    pub async fn fail_transaction(&mut self) {
        self.quiesce().await;
        let transaction = &mut self.transaction;
        if transaction.block != Block::Explicit {
            return self.roll_back().await;
        }
        transaction.has_failed = true;
        // As in PostgreSQL, locks go at once unless a savepoint may still save them.
        if !transaction.history.iter().any(|milestone| matches!(milestone, Milestone::Savepoint(_))) {
            self.release_participants().await;
        }
    }

    pub async fn roll_back(&mut self) {
        self.release_participants().await;
        self.restore_settings(&self.transaction.settings_at_start.clone());
        self.transaction.setting_changes = Default::default();
        self.end_transaction();
    }

    async fn release_participants(&mut self) {
        let participants = std::mem::take(&mut self.transaction.participants);
        let members = participants.iter().filter(|participant| !participant.is_lost).map(Participant::member).collect();
        // A group that is lost has rolled back by itself.
        self.run_in_each(members, "ROLLBACK", true).await.ok();
    }

    fn restore_settings(&mut self, earlier: &Arc<crate::executor::Settings>) {
        if !Arc::ptr_eq(earlier, &self.settings) {
            self.settings = Arc::new(earlier.remembering(&self.settings));
        }
    }

    pub(super) fn end_transaction(&mut self) {
        let transaction = &mut self.transaction;
        let mut modes = std::mem::take(&mut transaction.history);
        modes.retain(|milestone| matches!(milestone, Milestone::Mode(sql) if sql.starts_with("SET TRANSACTION")));
        transaction.last_modes = (modes, transaction.isolation.take());
        (transaction.block, transaction.has_failed) = (Block::None, false);
        (transaction.snapshot, transaction.changes, transaction.serial_group) = (None, None, None);
        if std::mem::take(&mut transaction.has_own_names) {
            self.forget_names();
        }
        self.drop_scratch_tables();
    }

    /// Begins a transaction with the modes of the one that has just ended.
    pub fn chain_transaction(&mut self) {
        self.begin_statement();
        let transaction = &mut self.transaction;
        (transaction.history, transaction.isolation) = std::mem::take(&mut transaction.last_modes);
        transaction.block = Block::Explicit;
    }
}

impl Participant {
    pub(super) fn member(&self) -> Member {
        Member::new(self.lease, self.group, Origin::InternalControl)
    }
}
