//! Gives a read in several steps one snapshot.
//!
//! `READ COMMITTED` takes a snapshot for each statement, so the steps run apart from the session's transaction, in a
//! `REPEATABLE READ` one on each group. That is the same only for as long as the session has written nothing. Otherwise
//! its own transaction retains a snapshot, at the price of cached and parallel plans.

use super::delivered::Delivered;
use super::render::Renderer;
use super::retention::Retention;
use super::{Execution, Executor, Formats, Holding, Origin, Routed, Rows, Usage, Work, fixed};
use crate::link::LeaseId;
use crate::transaction::TAKE_SNAPSHOT;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Command, Delivery, Input, Step};
use howdah_proto::tasks::{Action, Cut, Statement};
use std::collections::BTreeMap;

const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY";
/// A group waits while a step runs in others.
const MAY_IDLE: &str = "SET LOCAL idle_in_transaction_session_timeout = 0";

#[derive(Default)]
pub struct Spread {
    /// Steps are being started, and not just their last rows read.
    is_running: bool,
    /// They hold the snapshot, unless the session's own transaction does.
    snapshot: Vec<(GroupId, LeaseId)>,
    holds_locks: bool,
    shared: Vec<Shared>,
    /// All that the statement has opened, for snapshots and scratch tables.
    leases: Vec<LeaseId>,
}

/// Inputs with equal sources.
struct Shared {
    /// Where each stands in memory.
    inputs: Vec<usize>,
    /// As each group has them, once they have been read.
    rows: Option<Vec<Delivered>>,
}

/// What is known of a spread before it runs.
#[derive(Default)]
struct Survey<'a> {
    /// Each is a source's whole inputs.
    equals: Vec<Vec<&'a Input>>,
    /// Parsing them locks one shard of each table, which is enough to keep DDL out.
    locks: BTreeMap<GroupId, Vec<Statement>>,
}

pub(super) fn address(input: &Input) -> usize {
    std::ptr::from_ref(input).addr()
}

impl Spread {
    pub fn is_running(&self) -> bool {
        self.is_running
    }

    /// Its tasks then need no cut, and no schema change can concern them.
    pub fn holds_locks(&self) -> bool {
        self.holds_locks
    }

    /// The lease on which all of a group's work runs for now.
    pub fn lease(&self, group: GroupId) -> Option<LeaseId> {
        self.snapshot.iter().find(|(own, _)| *own == group).map(|(_, lease)| *lease)
    }

    /// Takes on a lease that is needed no longer than the snapshot, if there is one.
    pub fn adopt(&mut self, lease: LeaseId) -> bool {
        self.leases.extend(self.holds_locks.then_some(lease));
        self.holds_locks
    }

    pub fn is_shared(&self, input: &Input) -> bool {
        self.shared.iter().any(|shared| shared.inputs.contains(&address(input)))
    }

    pub fn shared_rows(&self, input: &Input) -> Option<Vec<Delivered>> {
        self.shared.iter().find(|shared| shared.inputs.contains(&address(input)))?.rows.clone()
    }

    pub fn share(&mut self, input: &Input, rows: &[Delivered]) {
        let shared = self.shared.iter_mut().filter(|shared| shared.inputs.contains(&address(input)));
        shared.for_each(|shared| shared.rows = Some(rows.to_vec()));
    }

    /// Later work is the session's own again. The leases stay, because rows may still be read from them.
    fn leave(&mut self) {
        *self = Spread { leases: std::mem::take(&mut self.leases), ..Spread::default() };
    }
}

impl Executor {
    fn may_run_apart(&self, run: &Execution) -> bool {
        let effects = run.effects;
        let needs_session = effects.opaque
            || effects.uses_sequences
            || effects.settings.is_some()
            || effects.reads_metadata
            || effects.reads_activity
            || self.has_temporary_objects();
        self.transaction.has_only_read() && !needs_session
    }

    pub(super) async fn start_spread(
        &mut self,
        step: &Step,
        otherwise: &Step,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        self.spread.is_running = true;
        let mut survey = Survey::default();
        self.survey(step, run, &mut survey).await?;
        let equals = survey.equals.into_iter().filter(|inputs| inputs.len() > 1);
        let shared = equals.map(|inputs| Shared { inputs: inputs.into_iter().map(address).collect(), rows: None });
        self.spread.shared = shared.collect();
        let is_fixed = self.isolation().fixes_snapshot() || run.retention.is_wanted();
        if !is_fixed && !self.may_run_apart(run) {
            let due = Retention::Due { groups: self.groups().into_iter().collect(), locks: survey.locks };
            let rows = self.start_retaining(due, step, Command::Select, run, formats, usage).await;
            self.spread.leave();
            return rows;
        }
        let has_snapshot = is_fixed || self.hold_snapshot(survey.locks).await?;
        if !has_snapshot {
            // Their locks would hold up DDL, and the session's own connections would then queue behind that.
            let snapshot = std::mem::take(&mut self.spread.snapshot);
            snapshot.into_iter().for_each(|(_, lease)| self.leases.close(lease));
            self.spread.leave();
        }
        let routed = self.route(if has_snapshot { step } else { otherwise }, Command::Select, run).await?;
        let rows = self.start_step(routed, run, formats, usage).await;
        self.spread.leave();
        rows
    }

    async fn survey<'a>(&mut self, step: &'a Step, run: &mut Execution<'_>, survey: &mut Survey<'a>) -> SqlResult<()> {
        let Routed::Fragment(placed) = self.route(step, Command::Select, run).await? else { return Ok(()) };
        for input in placed.inputs {
            let is_equal = |other: &Input| other.source == input.source && other.probed == input.probed;
            if input.delivery == Delivery::Whole {
                if let Some(equals) = survey.equals.iter_mut().find(|equals| is_equal(equals[0])) {
                    equals.push(input);
                    continue;
                }
                survey.equals.push(vec![input]);
            }
            Box::pin(self.survey(&input.source, run, survey)).await?;
        }
        let (place, inputs) = (&placed.places[0], self.empty_inputs(&placed, run).await?);
        self.load_types(run, place.group, &Formats::default()).await?;
        let mut renderer = Renderer::new(run, place.group, &inputs);
        renderer.sql(placed.sql, place.shards.first());
        let lock = Statement { action: Action::Describe.into(), quiet: true, ..renderer.finish(&Formats::default())? };
        survey.locks.entry(place.group).or_default().push(lock);
        Ok(())
    }

    /// False if a schema change came first. It may have rewritten a table, of which the snapshot would see no rows.
    async fn hold_snapshot(&mut self, locks: BTreeMap<GroupId, Vec<Statement>>) -> SqlResult<bool> {
        let mut works = Vec::new();
        for group in self.groups() {
            let lease = self.open_lease(group, Holding::Apart)?;
            self.spread.snapshot.push((group, lease));
            self.spread.leases.push(lease);
            works.push(Work::new(group, Origin::Planning, [BEGIN, MAY_IDLE, TAKE_SNAPSHOT].map(fixed).into()));
        }
        let mut flight = self.launch(works, Cut::AtMark).await?;
        self.drain(&mut flight).await?;
        self.spread.holds_locks = true;
        let works = locks.into_iter().map(|(group, statements)| Work::new(group, Origin::Planning, statements));
        self.collect_work(works.collect()).await?;
        Ok(self.newest_version <= self.planned.schema_version)
    }

    pub fn end_spread(&mut self) {
        std::mem::take(&mut self.spread).leases.into_iter().for_each(|lease| self.leases.close(lease));
    }
}
