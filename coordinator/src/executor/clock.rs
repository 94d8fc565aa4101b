//! A transaction's one `now()`.
//!
//! While it stays in one group, that group's own clock will do. In a database whose stored code reads the clock, the
//! time is the home group's, because only there that code cannot be rewritten. See `clock.sql`.

use super::{Call, Executor, Origin, Work};
use crate::coordinator::now;
use crate::transaction::Isolation;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::CodeEffects;
use sha2::{Digest, Sha256};

/// Microseconds from 1970 to 2000, where PostgreSQL's times begin.
const EPOCH: u64 = 946_684_800_000_000;
const NOW: &str = "SELECT pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.now()), 'hex')";
const SET_CLOCK: &str = "SELECT pg_catalog.set_config('howdah.clock', $1, true)";
const INTRODUCE: &str = "SELECT howdah.introduce($1, $2, $3, true)";
const INTRODUCE_FOR_GOOD: &str = "SELECT howdah.introduce($1, $2, $3, false)";

#[derive(Default)]
pub struct TransactionClock {
    /// In microseconds since 2000, once it is needed in more than one group.
    time: Option<u64>,
    /// The group whose own `now()` it is. None if it is the coordinator's, or nothing has read it.
    source: Option<GroupId>,
    needs_home: bool,
    is_read_by_code: bool,
    /// Its code may ask for the session's process id, or a statement's time.
    introduces_session: bool,
}

impl TransactionClock {
    pub fn note(&mut self, code: &CodeEffects) {
        self.needs_home |= code.needs_home_clock;
        self.is_read_by_code |= code.reads_clock;
        self.introduces_session |= code.reads_session;
    }

    pub fn introduce_session(&mut self) {
        self.introduces_session = true;
    }
}

pub fn since_2000(since_1970: u64) -> u64 {
    since_1970.saturating_sub(EPOCH)
}

impl Executor {
    /// The group that has the transaction's time, or must give it.
    fn clock_source(&self) -> Option<GroupId> {
        let transaction = &self.transaction;
        match transaction.clock {
            TransactionClock { source, time: Some(_), .. } | TransactionClock { source: source @ Some(_), .. } => {
                source
            }
            TransactionClock { needs_home: true, .. }
                if transaction.is_open() && self.isolation() != Isolation::Serializable =>
            {
                Some(GroupId::HOME)
            }
            _ => transaction.first_group(),
        }
    }

    /// Whether a statement that runs in this one group can use its clock, which is then the transaction's.
    pub(super) fn keeps_clock(&mut self, only_group: Option<GroupId>) -> bool {
        let source = self.clock_source().or(only_group.filter(|_| self.transaction.clock.time.is_none()));
        let keeps = only_group.is_some() && source == only_group;
        if keeps {
            self.transaction.clock.source = source;
        }
        keeps
    }

    pub(super) async fn transaction_time(&mut self) -> SqlResult<u64> {
        if let Some(known) = self.transaction.clock.time {
            return Ok(known);
        }
        if self.transaction.clock.is_read_by_code {
            self.transaction.open_implicitly();
        }
        let source = self.clock_source();
        let value = match source {
            None => since_2000(self.attempt.began),
            Some(group) => {
                let reply = self.call(group, Call::new(Origin::Fragment, NOW).staying_prepared()).await?;
                let unreadable = |_| SqlError::raised(SqlState::INTERNAL_ERROR, "a worker's time is unreadable");
                u64::from_str_radix(reply.value(), 16).map_err(unreadable)?
            }
        };
        self.transaction.clock.source = source;
        Ok(*self.transaction.clock.time.insert(value))
    }

    /// Precedes work on any shards that is not planned as a query, and whose code may read the clock.
    pub async fn share_clock(&mut self, code: &CodeEffects) -> SqlResult<()> {
        self.transaction.clock.note(code);
        if code.reads_clock && self.isolation() != Isolation::Serializable {
            self.transaction_time().await?;
        }
        Ok(())
    }

    /// Precedes text that reads the clock, and that the home group runs as it is.
    pub fn take_clock_from_home(&mut self) -> SqlResult<()> {
        let clock = &mut self.transaction.clock;
        if clock.source.map_or(clock.time.is_some(), |source| source != GroupId::HOME) {
            return Err(SqlError::unsupported(
                "a DO block cannot read the time once its transaction has read it in another worker group",
                "Run the block before the transaction's other statements, or make it a procedure.",
            ));
        }
        clock.source = Some(GroupId::HOME);
        Ok(())
    }

    /// Tells the work's group the time, if its code may ask. Each task does, since a savepoint may have undone it.
    pub(super) fn timed(&self, mut work: Work) -> Work {
        let clock = &self.transaction.clock;
        if !(clock.is_read_by_code || clock.introduces_session) || !work.origin.joins() || !work.origin.takes_snapshot()
        {
            return work;
        }
        if clock.introduces_session {
            let keeps_time = self.clock_source().map_or(clock.time.is_none(), |source| source == work.group);
            work = work.preceded_by(self.introduction(Call::internal(INTRODUCE), keeps_time));
        }
        match clock.time.filter(|_| clock.source != Some(work.group)) {
            Some(time) => work.preceded_by(Call::internal(SET_CLOCK).bind(self.signed(time, since_2000(now())))),
            None => work,
        }
    }

    /// With `keeps_time`, the group's own clock is the transaction's.
    fn introduction(&self, call: Call, keeps_time: bool) -> Call {
        let began = since_2000(self.attempt.began);
        call.bind(self.leases.handle.number).bind(self.signed(began, began)).bind(keeps_time)
    }

    /// Precedes a `CALL` outside a transaction. From PostgreSQL 18 on it can commit only if it is first in its task.
    pub async fn introduce_to_procedure(&mut self, group: GroupId) -> SqlResult<()> {
        self.transaction.clock.introduces_session = false;
        // No other session gets a connection on which opaque work has run.
        let work = self.introduction(Call::internal(INTRODUCE_FOR_GOOD), true).into_work(group).opaque();
        self.collect_work(vec![work]).await?;
        self.allow_replanning();
        Ok(())
    }

    /// What `howdah.signed_times` reads.
    fn signed(&self, time: u64, sent: u64) -> String {
        format!("{time} {sent} {}", self.digest(&format!("clock {time} {sent}")))
    }

    /// The same as `howdah.digest`, which only the holders of the cluster's key can compute.
    pub(super) fn digest(&self, message: &str) -> String {
        hex::encode(Sha256::digest(format!("{message} {}", self.planned.cluster_key.0)))
    }

    /// Follows a statement whose code has run dynamic SQL on shards, in its transaction.
    pub async fn check_roles_untouched(&mut self) -> SqlResult<()> {
        let check = Call::new(Origin::Fragment, "SELECT howdah.check_roles_untouched()").staying_prepared();
        let mut groups = self.groups();
        groups.retain(|&group| self.transaction.participant(group).is_some());
        self.call_each(groups.into_iter().map(|group| (group, check.clone())).collect()).await.map(drop)
    }
}
