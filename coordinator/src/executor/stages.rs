//! Runs the stages of a plan in turn, and keeps their rows for the steps that follow.

use super::spool::Spool;
use super::{Execution, Executor, Formats, Routed, Rows, Usage};
use bytes::Bytes;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_planner::plan::{Command, Input, Stage, StageWork, Step};
use std::sync::Arc;

/// Stages, and the step that follows them.
pub struct Staged<'a> {
    pub stages: &'a [Arc<Stage>],
    pub last: &'a Step,
    pub command: Command,
}

impl Execution<'_> {
    /// The whole `DataRow` messages in one chunk of a stage's rows. `None` after the last chunk.
    pub(super) async fn kept_rows(&mut self, stage: &Stage, chunk: usize) -> SqlResult<Option<Bytes>> {
        match self.kept.iter_mut().rfind(|(number, _)| *number == stage.number) {
            Some((_, spool)) => spool.chunk(chunk).await,
            None => Err(SqlError::raised(SqlState::INTERNAL_ERROR, "a stage is read before it has run")),
        }
    }
}

impl Executor {
    pub(super) async fn start_stages(
        &mut self,
        staged: Staged<'_>,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        let column_types = std::mem::take(&mut run.column_types);
        let mut counted = None;
        for stage in staged.stages {
            let count = self.run_stage(stage, run).await?;
            if stage.is_counted {
                *counted.get_or_insert(0) += count;
            }
        }
        run.column_types = column_types;
        // A counted stage has done the writing.
        let command = if counted.is_some() { Command::Select } else { staged.command };
        let last = self.route(staged.last, command, run).await?;
        let mut rows = self.start_step(last, run, formats, usage).await?;
        rows.counted = counted.or(rows.counted);
        Ok(rows)
    }

    /// Returns the number of rows that it wrote or read.
    async fn run_stage(&mut self, stage: &Stage, run: &mut Execution<'_>) -> SqlResult<u64> {
        let formats = match stage.rows() {
            Some(rows) => self.travel_formats(rows, run).await?,
            None => Formats::default(),
        };
        let mut spool = Spool::default();
        let routed = match &stage.work {
            StageWork::Read(rows) => self.route_input(rows, run).await?,
            StageWork::Write { step, .. } => self.route(step, Command::Update, run).await?,
            StageWork::Lock(locking) => {
                let count = self.lock_in_turn(locking, run, &formats, &mut spool).await?;
                run.kept.push((stage.number, spool));
                return Ok(count);
            }
        };
        let mut rows = self.start_step(routed, run, &formats, Usage::Run).await?;
        while let Some((data, _)) = self.next_rows(&mut rows).await? {
            if stage.rows().is_some() {
                spool.push(&data).await?;
            }
        }
        if let Some(table) = stage.appends_to {
            spool = Box::pin(self.assign_shards(table, spool)).await?;
        }
        run.kept.push((stage.number, spool));
        Ok(rows.count())
    }

    async fn travel_formats(&mut self, input: &Input, run: &mut Execution<'_>) -> SqlResult<Formats> {
        let source = self.route_input(input, run).await?;
        Ok(self.layout(input, &source, run).await?.formats())
    }

    /// The read whose columns a source has, for finding their types without running any stage.
    pub(super) async fn route_past_stages<'a>(
        &mut self,
        source: &Routed<'a>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Option<Routed<'a>>> {
        let step = match *source {
            Routed::Staged(Staged { last, .. }) => Some(last),
            Routed::Spread { step, .. } => Some(step),
            Routed::Retained(retained, _) => Some(&retained.step),
            Routed::Kept(stage) => stage.rows().map(|rows| &rows.source),
            Routed::Fragment(_) | Routed::Rows { .. } => None,
        };
        match step {
            Some(step) => self.route(step, Command::Select, run).await.map(Some),
            None => Ok(None),
        }
    }
}
