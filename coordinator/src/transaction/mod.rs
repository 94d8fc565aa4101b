//! A session's transaction, which holds one lease on each group that it has used.
//!
//! A group hears of `BEGIN`, modes and savepoints only with its next task, so they cost no round trip of their own.

mod commit;
mod control;
mod deadlock;
mod isolation;
mod schema_change;

pub use deadlock::watch_waits;
pub use isolation::{Isolation, TAKE_SNAPSHOT};

use crate::executor::{Settings, TransactionClock, Writing, fixed};
use crate::link::LeaseId;
use crate::schema::Transfers;
use howdah_common::catalog::{Catalog, Change};
use howdah_common::ids::{GroupId, TransactionId};
use howdah_proto::tasks::Statement;
use std::sync::Arc;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Block {
    /// A statement that runs in one group commits by itself.
    None,
    /// It ends with the client's query string, or at its next Sync.
    Implicit,
    Explicit,
}

pub struct Transaction {
    pub id: TransactionId,
    pub block: Block,
    pub has_failed: bool,
    pub clock: TransactionClock,
    /// The catalog when it took a snapshot that lasts.
    pub snapshot: Option<Arc<Catalog>>,
    /// Present if it has changed the schema, even in a way that Raft does not record.
    pub changes: Option<Vec<Change>>,
    /// It sees names that other sessions do not.
    pub has_own_names: bool,
    pub settings_at_start: Arc<Settings>,
    pub setting_changes: SettingChanges,
    pub scratch_leases: Vec<LeaseId>,
    /// The tables that it has run `ANALYZE` on.
    pub analysed: Vec<String>,
    /// The roles as they were before the code that is running, which may change them.
    pub surveyed_roles: String,
    /// What is to become a job once it has committed.
    pub transfers: Option<Box<Transfers>>,
    isolation: Option<Isolation>,
    /// The one group of a serializable transaction.
    serial_group: Option<GroupId>,
    /// What each group must hear after `BEGIN`, in order.
    history: Vec<Milestone>,
    /// The modes of the transaction before, for `AND CHAIN`.
    last_modes: (Vec<Milestone>, Option<Isolation>),
    /// In the order in which they joined.
    participants: Vec<Participant>,
}

#[derive(Clone, Copy, Default)]
pub struct SettingChanges {
    /// Some may end with the transaction.
    pub local: bool,
    /// Some may outlast it.
    pub lasting: bool,
}

enum Milestone {
    Mode(String),
    Savepoint(Savepoint),
}

struct Savepoint {
    name: String,
    settings: Arc<Settings>,
    /// How many changes to the schema came before it, if any did.
    changes: Option<usize>,
}

pub struct Participant {
    group: GroupId,
    lease: LeaseId,
    /// How many statements it has run of `BEGIN` and then the history.
    briefed: usize,
    wrote: Wrote,
    /// The mask of the shards that it may have written.
    shards: u64,
    is_lost: bool,
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Wrote {
    No,
    Perhaps,
    Yes,
}

/// Savepoints are named by their place in the history, so users' names never reach a worker.
fn savepoint_sql(verb: &str, position: usize) -> String {
    format!("{verb} howdah_{position}")
}

impl Transaction {
    pub fn new(id: TransactionId, settings: Arc<Settings>) -> Self {
        Transaction {
            id,
            block: Block::None,
            has_failed: false,
            clock: TransactionClock::default(),
            snapshot: None,
            changes: None,
            has_own_names: false,
            settings_at_start: settings,
            setting_changes: SettingChanges::default(),
            scratch_leases: Vec::new(),
            analysed: Vec::new(),
            surveyed_roles: String::new(),
            transfers: None,
            isolation: None,
            serial_group: None,
            history: Vec::new(),
            last_modes: Default::default(),
            participants: Vec::new(),
        }
    }

    /// Begins the next one.
    pub fn renew(&mut self, id: TransactionId, settings: Arc<Settings>) {
        (self.id, self.settings_at_start, self.setting_changes) = (id, settings, SettingChanges::default());
        (self.clock, self.has_own_names) = Default::default();
        self.analysed.clear();
        self.transfers = None;
    }

    pub fn is_open(&self) -> bool {
        self.block != Block::None
    }

    pub fn open_implicitly(&mut self) {
        if self.block == Block::None {
            self.block = Block::Implicit;
        }
    }

    pub fn overlay(&self, mut catalog: Arc<Catalog>) -> Arc<Catalog> {
        self.changes.iter().flatten().for_each(|change| Arc::make_mut(&mut catalog).apply(change));
        catalog
    }

    pub fn participant(&mut self, group: GroupId) -> Option<&mut Participant> {
        self.participants.iter_mut().find(|participant| participant.group == group)
    }

    pub fn first_group(&self) -> Option<GroupId> {
        self.participants.first().map(|participant| participant.group)
    }

    /// Whether another connection sees the same rows as this transaction, and waits for none of its locks.
    pub fn has_only_read(&self) -> bool {
        self.changes.is_none() && self.participants.iter().all(|participant| participant.wrote == Wrote::No)
    }

    /// Where work that any group can do costs least.
    pub fn preferred_group(&self) -> Option<GroupId> {
        self.serial_group.or_else(|| self.first_group())
    }

    pub fn admit(&mut self, group: GroupId, lease: LeaseId) {
        self.participants.push(Participant { group, lease, briefed: 0, wrote: Wrote::No, shards: 0, is_lost: false });
    }

    /// If the group takes part, puts what it has yet to hear before `statements`. Returns its lease and their number.
    pub fn brief(&mut self, group: GroupId, statements: &mut Vec<Statement>) -> Option<(LeaseId, usize)> {
        let &mut Participant { lease, briefed, .. } = self.participant(group)?;
        let unheard =
            (briefed..=self.history.len()).map(|position| match position.checked_sub(1).map(|at| &self.history[at]) {
                None => fixed("BEGIN"),
                Some(Milestone::Mode(sql)) => fixed(sql),
                Some(Milestone::Savepoint(_)) => fixed(&savepoint_sql("SAVEPOINT", position)),
            });
        let before = statements.len();
        statements.splice(0..0, unheard);
        Some((lease, statements.len() - before))
    }

    fn is_briefed(&self, group: GroupId) -> bool {
        self.participants
            .iter()
            .any(|participant| participant.group == group && participant.briefed > self.history.len())
    }

    pub fn note_briefed(&mut self, lease: LeaseId) {
        self.participants
            .iter_mut()
            .filter(|participant| participant.lease == lease)
            .for_each(|participant| participant.briefed += 1);
    }

    pub fn note_work(&mut self, group: GroupId, writing: Writing, shards: u64) {
        if let Some(participant) = self.participant(group).filter(|_| writing != Writing::No) {
            participant.shards |= shards;
            if writing == Writing::Perhaps && participant.wrote == Wrote::No {
                participant.wrote = Wrote::Perhaps;
            }
        }
    }

    pub fn note_written(&mut self, group: GroupId) {
        self.participant(group).into_iter().for_each(|participant| participant.wrote = Wrote::Yes);
    }

    pub fn is_begun_on(&self, lease: LeaseId) -> bool {
        self.participants.iter().any(|participant| participant.lease == lease && participant.briefed > 0)
    }

    /// A lease has ended. Unless that was before its `BEGIN`, the transaction can only roll back.
    pub fn note_ended(&mut self, lease: LeaseId) {
        self.participants.retain_mut(|participant| {
            participant.is_lost |= participant.lease == lease;
            participant.lease != lease || participant.briefed > 0
        });
    }
}
