//! Gives the steps of a statement one snapshot, inside a `READ COMMITTED` transaction that may have written.
//!
//! Each group retains the snapshot of one cut, and later reads run there as cursors. `retention.sql` says how.

use super::render::Renderer;
use super::{Execution, Executor, Flight, Formats, Origin, Routed, Rows, Usage, Work, fixed, statement};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Command, Retained, Step};
use howdah_proto::tasks::{Action, Cut, Statement};
use std::collections::{BTreeMap, BTreeSet};

const RETAIN: &str = "SELECT howdah.retain_snapshot()";
const RELEASE: &str = "SELECT howdah.release_snapshot()";

#[derive(Default)]
pub enum Retention {
    #[default]
    Unwanted,
    /// The next step takes the snapshot. A table that is rewritten later would look empty in it, so `locks` come first.
    Due {
        groups: BTreeSet<GroupId>,
        locks: BTreeMap<GroupId, Vec<Statement>>,
    },
    Taken,
}

/// Which snapshot a read has.
#[derive(Clone, Copy, PartialEq)]
pub enum Sight {
    Own,
    /// Its own, which its group then retains.
    Retaining,
    Retained,
}

impl Retention {
    pub fn is_wanted(&self) -> bool {
        !matches!(self, Retention::Unwanted)
    }
}

impl Sight {
    /// The statements that give the rows of the read that `write` renders.
    pub(super) fn read(
        self,
        mut renderer: Renderer,
        formats: &Formats,
        write: impl FnOnce(&mut Renderer),
    ) -> SqlResult<Vec<Statement>> {
        match self {
            Sight::Own => write(&mut renderer),
            Sight::Retaining => {
                renderer.text("SELECT * FROM (");
                write(&mut renderer);
                renderer.text(&format!(") AS retaining OFFSET ({RETAIN})"));
            }
            Sight::Retained => {
                renderer.text("SELECT howdah.open_retained('howdah_read', ");
                renderer.quoted(write);
                renderer.text(")");
                let quiet = |statement| Statement { quiet: true, ..statement };
                let fetch = statement("FETCH ALL FROM howdah_read", &[], formats, 0);
                return Ok(vec![
                    quiet(renderer.finish(&Formats::default())?),
                    fetch,
                    quiet(fixed("CLOSE howdah_read")),
                ]);
            }
        }
        Ok(vec![renderer.finish(formats)?])
    }
}

impl Executor {
    pub(super) async fn start_retained(
        &mut self,
        retained: &Retained,
        command: Command,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        let mut groups = BTreeSet::new();
        self.find_groups(&retained.step, run, &mut groups).await?;
        // DDL needs every group, so a lock in one keeps it out.
        let lock = statement(&retained.locks, &[], &Formats::default(), 0);
        let lock = Statement { action: Action::Describe.into(), quiet: true, ..lock };
        let locks = groups.first().map(|&group| (group, vec![lock])).into_iter().collect();
        self.start_retaining(Retention::Due { groups, locks }, &retained.step, command, run, formats, usage).await
    }

    pub(super) async fn start_retaining(
        &mut self,
        due: Retention,
        step: &Step,
        command: Command,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        self.transaction.open_implicitly();
        run.retention = due;
        let routed = self.route(step, command, run).await?;
        let rows = self.start_step(routed, run, formats, usage).await;
        run.retention = Retention::Unwanted;
        rows
    }

    async fn find_groups(
        &mut self,
        step: &Step,
        run: &mut Execution<'_>,
        found: &mut BTreeSet<GroupId>,
    ) -> SqlResult<()> {
        if found.len() == self.planned.serving_groups().count() {
            return Ok(());
        }
        let mut inner = Vec::new();
        match self.route(step, Command::Select, run).await? {
            Routed::Fragment(placed) => {
                found.extend(placed.places.iter().map(|place| place.group));
                inner.extend(placed.inputs.iter().map(|input| &input.source));
            }
            Routed::Rows { shards, .. } => found.extend(shards.iter().map(|(shard, _)| shard.group)),
            Routed::Staged(staged) => {
                inner.extend(staged.stages.iter().flat_map(|it| it.work.steps()).chain([staged.last]))
            }
            Routed::Spread { .. } | Routed::Retained(..) => found.extend(self.groups()),
            Routed::Kept(_) => {}
        }
        for step in inner {
            Box::pin(self.find_groups(step, run, found)).await?;
        }
        Ok(())
    }

    /// Comes before each flight of a plan. `readers` are its groups if it is a plain read, which may take the snapshot
    /// that is due along with its rows.
    pub(super) async fn sight(
        &mut self,
        readers: Option<BTreeSet<GroupId>>,
        run: &mut Execution<'_>,
    ) -> SqlResult<Sight> {
        if let Retention::Due { groups, .. } = &run.retention {
            if readers.as_ref().is_some_and(|readers| readers.is_superset(groups)) {
                return Ok(Sight::Retaining);
            }
            let work = |&group| Work::new(group, Origin::Fragment, vec![fixed(RETAIN)]);
            let mut flight = self.launch_seeing(groups.iter().map(work).collect(), Cut::AtBind, run).await?;
            self.drain(&mut flight).await?;
        }
        Ok(if run.retention.is_wanted() && readers.is_some() { Sight::Retained } else { Sight::Own })
    }

    /// Launches works that were made for the [`Executor::sight`] just given.
    pub(super) async fn launch_seeing(
        &mut self,
        mut works: Vec<Work>,
        cut: Cut,
        run: &mut Execution<'_>,
    ) -> SqlResult<Flight> {
        if let Retention::Due { locks, .. } = &mut run.retention {
            for work in &mut works {
                work.statements.splice(0..0, locks.remove(&work.group).unwrap_or_default());
            }
            // With no cut, the snapshot waits for the commits on whichever shards the later steps may read.
            if let [only] = &mut works[..] {
                only.shards = u64::MAX;
            }
            run.retention = Retention::Taken;
            self.attempt.retainers = works.iter().map(|work| work.group).collect();
        }
        self.launch(works, cut).await
    }

    pub fn has_retained(&self) -> bool {
        !self.attempt.retainers.is_empty()
    }

    /// A snapshot would hold back vacuum and forbid `COPY FREEZE`. `is_last` says that an implicit transaction ends next.
    pub async fn release_retained(&mut self, is_last: bool) -> SqlResult<()> {
        let groups = std::mem::take(&mut self.attempt.retainers);
        if self.in_block() || !is_last {
            let close = |group| Work::new(group, Origin::Planning, vec![fixed(RELEASE)]);
            self.collect_work(groups.into_iter().map(close).collect()).await?;
        }
        Ok(())
    }
}
