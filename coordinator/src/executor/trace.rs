//! What `EXPLAIN ANALYZE` measures. Steps and inputs are known by where they stand in memory.

use super::delivered::Delivered;
use super::retention::Sight;
use super::spread::address;
use super::steps::fragment_work;
use super::{Execution, Executor, Flight, Formats, Origin, Placed, Usage, Work};
use crate::link::LeaseId;
use bytes::Bytes;
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Access, Input, Sql};
use howdah_proto::tasks::{Cut, Statement};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

#[derive(Default)]
pub struct Trace {
    tasks: Vec<TracedTask>,
    moved: FxHashMap<usize, Moved>,
}

/// What an input's source sent, each row counted once.
#[derive(Clone, Copy, Default)]
pub struct Moved {
    pub rows: u64,
    pub bytes: u64,
    /// Those of them that did not pass through the coordinator.
    pub direct_bytes: u64,
}

/// One group's part of a step.
#[derive(Clone)]
pub struct TracedTask {
    step: usize,
    pub group: GroupId,
    lease: LeaseId,
    began: Instant,
    pub time: Duration,
    has_ended: bool,
    statement: Statement,
    /// Running it again would change nothing.
    pub is_repeatable: bool,
    /// Its lease is a spread's, and still has the snapshot.
    is_spread: bool,
}

impl Trace {
    pub(super) fn note_moved(&mut self, input: &Input, moved: Moved) {
        self.moved.insert(address(input), moved);
    }

    pub(super) fn note_end(&mut self, lease: LeaseId) {
        let running = self.tasks.iter_mut().filter(|task| task.lease == lease && !task.has_ended);
        running.for_each(|task| (task.time, task.has_ended) = (task.began.elapsed(), true));
    }

    pub fn moved(&self, input: &Input) -> Option<Moved> {
        self.moved.get(&address(input)).copied()
    }

    pub fn slowest(&self, step: &Sql) -> Option<&TracedTask> {
        self.tasks.iter().filter(|task| task.step == std::ptr::from_ref(step).addr()).max_by_key(|task| task.time)
    }
}

impl Executor {
    /// `inputs` has those of each place, unless there are none.
    pub(super) fn trace_tasks(
        &mut self,
        placed: &Placed,
        inputs: &[Vec<Delivered>],
        flight: &Flight,
        run: &Execution,
        usage: Usage,
    ) -> SqlResult<()> {
        let Some(trace) = &mut self.trace else { return Ok(()) };
        let effects = run.effects;
        for (index, place) in placed.places.iter().enumerate().filter(|(_, place)| !place.is_idle) {
            // Its plan is asked for later, when a seal may have broken.
            let place = &super::Place { seals: Vec::new(), ..place.clone() };
            let inputs = inputs.get(index).map_or(&[][..], Vec::as_slice);
            let mut work =
                fragment_work(placed, place, inputs, run, &Formats::default(), usage, (Cut::None, Sight::Own))?;
            let member = flight.members.iter().find(|member| member.group == place.group);
            trace.tasks.extend(member.zip(work.statements.pop()).map(|(member, statement)| TracedTask {
                step: std::ptr::from_ref(placed.sql).addr(),
                group: place.group,
                lease: member.lease,
                began: Instant::now(),
                time: Duration::ZERO,
                has_ended: false,
                statement,
                is_repeatable: placed.access == Access::Read && !work.has_effects() && effects.settings.is_none(),
                is_spread: self.spread.lease(place.group).is_some(),
            }));
        }
        Ok(())
    }

    /// PostgreSQL's plan for a task that has run, with the inputs that it had. `prefix` is the `EXPLAIN`.
    pub async fn explain_traced(&mut self, task: &TracedTask, prefix: &str) -> SqlResult<Vec<String>> {
        let parse = Bytes::from([prefix.as_bytes(), &task.statement.parse].concat());
        let statements = vec![Statement { parse, reuse: 0, ..task.statement.clone() }];
        let replies = if task.is_spread {
            let member = super::Member::new(task.lease, task.group, Origin::Planning);
            self.send_task(&member, Box::new(howdah_proto::tasks::Task { statements, ..Default::default() }));
            self.collect(Flight::of(vec![member])).await?
        } else {
            self.collect_work(vec![Work::new(task.group, Origin::Planning, statements)]).await?
        };
        Ok(replies.into_iter().flat_map(|reply| reply.rows).flatten().flatten().collect())
    }
}
