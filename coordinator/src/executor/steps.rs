//! Turns a routed step into work for each of its groups.

use super::delivered::Delivered;
use super::render::Renderer;
use super::retention::{Retention, Sight};
use super::route::{CurrentRow, Place, Placed, Routed};
use super::spool::Spool;
use super::supplied::Clock;
use super::types::{TypeMap, is_users};
use super::{Executor, Formats, Origin, Rows, Shapes, Work, Writing, rows};
use howdah_common::catalog::Shard;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Access, Effects, Merge, Parameter, Sql};
use howdah_proto::tasks::{Action, Cut, Residue, Statement, UNSHARDED, shard_bit};
use std::sync::Arc;

/// One run of a plan.
pub struct Execution<'a> {
    /// The statement's own, and then the supplied ones.
    pub parameters: Vec<Parameter>,
    pub effects: &'a Effects,
    pub shapes: &'a Shapes,
    /// The types that the client was told, if the rows are for the client.
    pub column_types: &'a [u32],
    /// For `WHERE CURRENT OF`.
    pub current_row: Option<CurrentRow>,
    /// The rows of the stages that have run, by their numbers.
    pub(super) kept: Vec<(usize, Spool)>,
    /// Hashes whose shards stand for all shards, because a global index has rows in no other.
    pub bound: Option<Vec<i32>>,
    pub(super) retention: Retention,
    pub(super) reuse: u64,
    /// For the groups whose type numbers it needs.
    pub(super) types: Vec<(GroupId, Arc<TypeMap>)>,
    pub(super) clocks: Vec<Clock>,
    /// Parameters that stand for `nextval` itself, and their sequences.
    pub(super) undrawn: Vec<(usize, u32)>,
}

/// What is done with a step's statement.
#[derive(Clone, Copy)]
pub enum Usage<'a> {
    Run,
    /// The same, for rows that are read only by [`Executor::next_rows`].
    Relay,
    /// It is one of the sorted streams of a merge.
    Merged(&'a Merge),
    /// It runs in a portal, for so many rows.
    Limited {
        portal: &'a str,
        limit: u32,
    },
    /// It is only bound to a portal.
    Open {
        portal: &'a str,
    },
    /// It follows this text, as in `DECLARE`.
    After(&'a str),
}

impl<'a> Execution<'a> {
    pub fn new(executor: &mut Executor, parameters: Vec<Parameter>, effects: &'a Effects, shapes: &'a Shapes) -> Self {
        executor.attempt.is_query = true;
        let reuse = if effects.parse_time_literals { 0 } else { executor.scope().reuse };
        Execution {
            parameters,
            effects,
            shapes,
            column_types: &[],
            current_row: None,
            kept: Vec::new(),
            bound: None,
            retention: Retention::Unwanted,
            reuse,
            types: Vec::new(),
            clocks: Vec::new(),
            undrawn: Vec::new(),
        }
    }

    /// Work that is part of this plan.
    pub(super) fn work(&self, group: GroupId, shards: u64, access: Access, statements: Vec<Statement>) -> Work {
        let writing = match access {
            _ if self.effects.locks_rows || self.effects.uses_sequences => Writing::Perhaps,
            Access::Read => Writing::No,
            Access::Write { .. } | Access::TopLevelWrite => Writing::Rows,
        };
        let residue = match group {
            _ if self.effects.settings.is_some() => Residue::Settings,
            GroupId::HOME if self.effects.uses_sequences || !self.undrawn.is_empty() => Residue::Draws,
            _ => Residue::None,
        };
        let shards = shards | if self.effects.reference_targets.is_empty() { 0 } else { UNSHARDED };
        let work = Work { writing, shards, residue, ..Work::new(group, Origin::Fragment, statements) };
        if self.effects.opaque { work.opaque() } else { work }
    }
}

impl Executor {
    pub async fn start_step(
        &mut self,
        routed: Routed<'_>,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        let only_group = routed.only_group();
        if only_group.is_none() {
            self.span_groups(&routed, run);
        }
        if !run.clocks.is_empty() && !self.keeps_clock(only_group) {
            Box::pin(self.fix_clock(run)).await?;
        }
        if let (Routed::Fragment(placed @ Placed { merge: Some(_), .. }), Usage::Relay) = (&routed, usage)
            && let Some(merger) = Box::pin(self.merger(placed, run)).await?
        {
            return Box::pin(self.start_merge(merger, run, formats)).await;
        }
        match routed {
            Routed::Fragment(placed) => self.start_fragment(placed, run, formats, usage).await,
            Routed::Staged(staged) => Box::pin(self.start_stages(staged, run, formats, usage)).await,
            Routed::Spread { step, otherwise } => {
                Box::pin(self.start_spread(step, otherwise, run, formats, usage)).await
            }
            Routed::Retained(retained, command) => {
                Box::pin(self.start_retained(retained, command, run, formats, usage)).await
            }
            Routed::Kept(_) => Err(SqlError::raised(SqlState::INTERNAL_ERROR, "a stage's rows are only an input")),
            Routed::Rows { head, rows, tail, shards } => {
                self.start_insert([head, tail], rows, &shards, run, formats).await
            }
        }
    }

    /// A statement that involves several groups needs a transaction, unless it only reads.
    fn span_groups(&mut self, routed: &Routed, run: &Execution) {
        let is_read = matches!(routed, Routed::Fragment(Placed { access: Access::Read, .. }) | Routed::Spread { .. });
        if !is_read || run.effects.opaque || run.effects.locks_rows || self.isolation().fixes_snapshot() {
            self.transaction.open_implicitly();
        }
    }

    pub(super) async fn start_fragment(
        &mut self,
        mut placed: Placed<'_>,
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        let (mut inputs, mut order) = (Vec::new(), Vec::new());
        if !placed.inputs.is_empty() {
            (inputs, order) = Box::pin(self.deliver(&mut placed, run)).await?;
        }
        let may_skip = placed.access == Access::Read && matches!(usage, Usage::Run | Usage::Relay | Usage::Merged(_));
        if may_skip
            && !placed.filters.is_empty()
            && let Some(fewer) = Box::pin(self.without_sealed(&placed, run)).await?
        {
            let mut rows = Box::pin(self.launch_fragment(&fewer, &inputs, run, formats, usage)).await?;
            if Box::pin(self.seals_hold(&fewer, &mut rows.flight)).await? {
                return Ok(rows);
            }
        }
        let mut rows = self.launch_fragment(&placed, &inputs, run, formats, usage).await?;
        rows.order = order;
        Ok(rows)
    }

    async fn launch_fragment(
        &mut self,
        placed: &Placed<'_>,
        inputs: &[Vec<Delivered>],
        run: &mut Execution<'_>,
        formats: &Formats,
        usage: Usage<'_>,
    ) -> SqlResult<Rows> {
        let cut = match placed.access {
            _ if placed.places.len() == 1 => Cut::None,
            Access::Read => Cut::AtBind,
            Access::Write { .. } => Cut::AtMark,
            Access::TopLevelWrite => Cut::None,
        };
        let mut sight = Sight::Own;
        if run.retention.is_wanted() {
            let is_plain = placed.access == Access::Read && !placed.sql.consults_retained();
            let readers = is_plain.then(|| placed.places.iter().map(|place| place.group).collect());
            sight = Box::pin(self.sight(readers, run)).await?;
        }
        let cut = if sight == Sight::Retained { Cut::None } else { cut };
        let mut works = Vec::with_capacity(placed.places.len());
        for (index, place) in placed.places.iter().enumerate() {
            self.load_types(run, place.group, formats).await?;
            let inputs = inputs.get(index).map_or(&[][..], Vec::as_slice);
            works.push(fragment_work(placed, place, inputs, run, formats, usage, (cut, sight))?);
        }
        let rows = Rows::of(self.launch_seeing(works, cut, run).await?, run, formats);
        if self.trace.is_some() {
            self.trace_tasks(placed, inputs, &rows.flight, run, usage)?;
        }
        Ok(rows)
    }

    /// Each shard has a statement of its own, whose text recurs whenever it gets as many rows.
    async fn start_insert(
        &mut self,
        [head, tail]: [&Sql; 2],
        rows: &[Sql],
        shards: &[(Shard, Vec<usize>)],
        run: &mut Execution<'_>,
        formats: &Formats,
    ) -> SqlResult<Rows> {
        if run.retention.is_wanted() {
            Box::pin(self.sight(None, run)).await?;
        }
        let mut works = Vec::new();
        for local in shards.chunk_by(|(one, _), (next, _)| one.group == next.group) {
            let group = local[0].0.group;
            self.load_types(run, group, formats).await?;
            let (mut statements, mut mask) = (Vec::with_capacity(local.len()), 0);
            for (shard, positions) in local {
                let mut renderer = Renderer::new(run, group, &[]);
                renderer.sql(head, Some(shard));
                for (index, &position) in positions.iter().enumerate() {
                    renderer.text(if index == 0 { "" } else { ", " });
                    renderer.sql(&rows[position], Some(shard));
                }
                renderer.sql(tail, Some(shard));
                statements.push(renderer.finish(formats)?);
                mask |= shard_bit(shard.id.0);
            }
            works.push(run.work(group, mask, Access::TopLevelWrite, statements));
        }
        let mut returned = Rows::of(self.launch(works, Cut::None).await?, run, formats);
        if shards.len() > 1 {
            returned.order = shards.iter().flat_map(|(_, positions)| positions).copied().collect();
        }
        Ok(returned)
    }

    /// Fetches the group's type numbers, if the parameters or the binary results have any that differ from home's.
    pub async fn load_types(&mut self, run: &mut Execution<'_>, group: GroupId, formats: &Formats) -> SqlResult<()> {
        let has_users = || run.parameters.iter().any(|parameter| is_users(parameter.type_id));
        let is_loaded = group == GroupId::HOME || run.types.iter().any(|(known, _)| *known == group);
        if !is_loaded && (has_users() || !rows::embedding(run, formats).is_empty()) {
            run.types.push((group, Box::pin(self.type_map(group)).await?));
        }
        Ok(())
    }

    /// PostgreSQL's plan for the first task of a fragment that has no inputs. `prefix` is the `EXPLAIN`.
    pub async fn explain_one_task(
        &mut self,
        placed: &Placed<'_>,
        run: &mut Execution<'_>,
        prefix: &str,
    ) -> SqlResult<Vec<String>> {
        let place = placed.places.iter().find(|place| !place.is_idle).unwrap_or(&placed.places[0]);
        self.load_types(run, place.group, &Formats::default()).await?;
        let mut renderer = Renderer::new(run, place.group, &[]);
        renderer.text(prefix);
        renderer.sql(placed.sql, place.shards.first());
        let explain = Statement { reuse: 0, ..renderer.finish(&Formats::default())? };
        let replies = self.collect_work(vec![Work::new(place.group, Origin::Planning, vec![explain])]).await?;
        Ok(replies.into_iter().flat_map(|reply| reply.rows).flatten().flatten().collect())
    }
}

pub(super) fn fragment_work(
    placed: &Placed,
    place: &Place,
    inputs: &[Delivered],
    run: &Execution,
    formats: &Formats,
    usage: Usage,
    (cut, sight): (Cut, Sight),
) -> SqlResult<Work> {
    let renderer = || Renderer::new(run, place.group, inputs);
    let work = |statements| run.work(place.group, place.mask(), placed.access, statements);
    let is_alone = place.shards.len() <= 1 && cut == Cut::None && placed.recheck.is_none() && place.growth.is_none();
    match placed.access {
        Access::Write { returning } if !is_alone => {
            let mut renderer = renderer();
            renderer.writes(placed, place, returning, cut == Cut::AtMark);
            let statement = if returning { renderer.finish(formats) } else { renderer.finish(&Formats::default()) };
            Ok(Work { counts_in_row: !returning, ..work(vec![statement?]) })
        }
        Access::Write { .. } | Access::TopLevelWrite => {
            let statements = place.tasks().map(|shard| {
                let mut renderer = renderer();
                renderer.sql(placed.sql, shard);
                renderer.finish(formats)
            });
            Ok(work(statements.collect::<SqlResult<_>>()?))
        }
        Access::Read => {
            let mut statements = sight.read(renderer(), formats, |renderer| {
                match usage {
                    Usage::After(prefix) => renderer.text(prefix),
                    Usage::Merged(merge) => renderer.sql(&merge.head, None),
                    _ => {}
                }
                renderer.union(placed, place);
                if let Usage::Merged(merge) = usage {
                    renderer.sql(&merge.tail, None);
                }
            })?;
            let statement = &mut statements[0];
            match usage {
                Usage::Run | Usage::Relay | Usage::Merged(_) => {}
                Usage::Limited { portal, limit } => (statement.portal, statement.row_limit) = (portal.into(), limit),
                Usage::Open { portal } => (statement.action, statement.portal) = (Action::Open.into(), portal.into()),
                // A held cursor outlives its transaction.
                Usage::After(_) => statement.reuse = 0,
            }
            Ok(if matches!(usage, Usage::After(_)) { work(statements).opaque() } else { work(statements) })
        }
    }
}
