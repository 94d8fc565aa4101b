//! Runs a planned query and passes its rows to the client.

use super::Session;
use super::cursors::gathered;
use super::dispatch::{Completion, Manner, Portal, may_be_stale};
use super::firing::fire;
use super::prepare::Query;
use crate::executor::{EVERY_SHARD, Execution, Origin, Routed, Rows, Shapes, Usage, Work};
use crate::{activity, schema};
use bytes::{BufMut, Bytes, BytesMut};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::Provision;
use howdah_planner::plan::{Access, Command, Effects, Plan, Step};
use howdah_proto::tasks::{Action, Cut, Statement};

/// A query that has more rows than the client has asked for so far.
pub struct Suspended {
    command: Command,
    rest: Rest,
}

enum Rest {
    /// The groups that still have rows in their portal of this name. The last is read first.
    Open { portal: String, groups: Vec<GroupId> },
    /// A write runs to its end at once.
    Held(Bytes),
}

impl Suspended {
    pub fn held(command: Command, rows: Bytes) -> Self {
        Suspended { command, rest: Rest::Held(rows) }
    }
}

pub fn command_tag(command: Command, count: u64) -> String {
    let verb = match command {
        Command::Select => "SELECT",
        Command::Insert => "INSERT 0",
        Command::Update => "UPDATE",
        Command::Delete => "DELETE",
        Command::Merge => "MERGE",
        Command::Call => return "CALL".into(),
    };
    format!("{verb} {count}")
}

/// Whether the coordinator has work to do in the statement's transaction, before or after it.
fn is_attended(effects: &Effects) -> bool {
    effects.administers
        || effects.code.changes_roles.is_some()
        || effects.code.notifies
        || effects.code.checks_roles
        || !effects.firings.is_empty()
        || effects.reads_metadata
        || effects.reads_activity
        || !effects.reference_targets.is_empty()
}

impl Query {
    /// Whether it can be begun before its client asks for rows.
    pub(super) fn can_wait_in_portal(&self) -> bool {
        let Plan { command, effects, indexed, .. } = &self.plan;
        let has_effects = effects.locks_rows || effects.settings.is_some() || is_attended(effects);
        *command == Command::Select && indexed.is_none() && !has_effects
    }
}

impl Session {
    pub(super) async fn run_query(&mut self, query: &Query, portal: &Portal, manner: Manner) -> SqlResult<Completion> {
        let (plan, prepared) = (&query.plan, &portal.prepared);
        let is_indexed = plan.indexed.is_some() || plan.effects.code.draws;
        if is_indexed || plan.effects.changes_indexes || is_attended(&plan.effects) {
            if plan.effects.changes_tables {
                Box::pin(self.executor.yield_to_transfers()).await?;
            }
            self.executor.claim(EVERY_SHARD).await?;
        }
        if is_indexed && let Some(completion) = Box::pin(self.run_indexed(query, portal, manner)).await? {
            return Ok(completion);
        }
        let (whole, shapes);
        let (mut run, mut routed) = self.begin_query(query, portal, true).await?;
        self.executor.claim(routed.reach()).await?;
        if self.executor.settings.reads_replicas
            && let Some(count) = Box::pin(self.read_stale(&routed, &mut run, portal, manner)).await?
        {
            return Ok(Completion::Tag(command_tag(plan.command, count)));
        }
        let limit = if prepared.columns.is_some() { manner.limit } else { 0 };
        // The snapshot of several steps ends with the statement, so a portal's rows must be somewhere else by then.
        if limit > 0 && matches!(routed, Routed::Spread { .. } | Routed::Retained(_, Command::Select)) {
            (whole, shapes) = (Box::new(gathered(&plan.step, run.column_types.len())), Box::<Shapes>::default());
            run.shapes = &shapes;
            routed = Box::pin(self.executor.route(&whole, Command::Select, &mut run)).await?;
        }
        let is_read = matches!(&routed, Routed::Fragment(placed) if placed.access == Access::Read);
        if limit > 0 && is_read && !is_attended(&plan.effects) && plan.effects.settings.is_none() {
            return Box::pin(self.open_portals(routed, &mut run, portal, manner)).await;
        }

        let mut rows = self.executor.start_step(routed, &mut run, &portal.formats, Usage::Relay).await?;
        let mut held = BytesMut::new();
        if limit > 0 {
            while let Some((data, _)) = self.executor.next_rows(&mut rows).await? {
                held.put_slice(&data);
            }
        } else {
            self.pass_rows(&mut rows, portal, manner).await?;
        }
        self.end_query(query, portal).await?;
        if limit > 0 {
            return Box::pin(self.resume_unless_opening(Suspended::held(plan.command, held.freeze()), portal, manner))
                .await;
        }
        Ok(Completion::Tag(command_tag(plan.command, rows.count())))
    }

    /// Does what must come before a query's step, and routes it.
    pub(super) async fn begin_query<'a>(
        &mut self,
        query: &'a Query,
        portal: &'a Portal,
        will_run: bool,
    ) -> SqlResult<(Execution<'a>, Routed<'a>)> {
        let mut run = self.begin_run(query, portal, will_run).await?;
        let routed = self.executor.route(&query.plan.step, query.plan.command, &mut run).await?;
        if query.plan.effects.code.reads_session
            && query.plan.command == Command::Call
            && !self.executor.in_transaction()
        {
            Box::pin(self.executor.introduce_to_procedure(routed.only_group().unwrap_or(GroupId::HOME))).await?;
        }
        Ok((run, routed))
    }

    pub(super) async fn begin_run<'a>(
        &mut self,
        query: &'a Query,
        portal: &'a Portal,
        will_run: bool,
    ) -> SqlResult<Execution<'a>> {
        let current_row = match &query.plan.step {
            Step::CurrentOf(current) => Some(Box::pin(self.current_row(current)).await?),
            Step::Retained(retained) if let Step::CurrentOf(current) = &retained.otherwise => {
                Some(Box::pin(self.current_row(current)).await?)
            }
            _ => None,
        };
        if query.plan.effects.reads_activity {
            Box::pin(self.provide_listing(portal)).await?;
        }
        let (plan, executor) = (&query.plan, &mut self.executor);
        if plan.effects.code.reads_session {
            executor.transaction.clock.introduce_session();
        }
        if is_attended(&plan.effects) {
            Box::pin(async {
                executor.transaction.open_implicitly();
                if will_run {
                    fire(executor, &plan.effects.firings.before).await?;
                }
                if plan.effects.administers {
                    schema::before_administration(executor).await?;
                }
                if plan.effects.code.changes_roles.is_some() {
                    schema::survey_roles(executor).await?;
                }
                if plan.effects.reads_activity {
                    activity::provide(executor).await?;
                }
                if plan.effects.reads_metadata {
                    schema::provide_metadata(executor, &plan.effects.provisions, &portal.parameters, will_run).await?;
                }
                if !plan.effects.reference_targets.is_empty() {
                    schema::before_reference_write(executor).await?;
                }
                SqlResult::Ok(())
            })
            .await?;
        }
        let mut run = Execution::new(executor, portal.parameters.clone(), &plan.effects, &query.shapes);
        (run.column_types, run.current_row) = (portal.prepared.column_types(), current_row);
        if plan.command == Command::Call {
            executor.forbid_repetition();
        }
        if !plan.supplied.is_empty() {
            Box::pin(executor.supply(&mut run, plan, will_run)).await?;
        }
        if plan.effects.changes_indexes {
            executor.watch_indexes();
        }
        Ok(run)
    }

    /// Does what must follow a query's step.
    pub(super) async fn end_query(&mut self, query: &Query, portal: &Portal) -> SqlResult<()> {
        let effects = &query.plan.effects;
        if !effects.reference_targets.is_empty() {
            Box::pin(schema::after_reference_write(&mut self.executor)).await?;
        }
        if effects.changes_indexes {
            Box::pin(self.executor.apply_index_changes()).await?;
        }
        // The commit of a plain write flushes the home group's log.
        if effects.uses_sequences && !(query.plan.is_plain && query.plan.command != Command::Select) {
            Box::pin(self.executor.secure_draws()).await?;
        }
        if effects.code.notifies {
            Box::pin(self.executor.relay_notifications()).await?;
        }
        if effects.reloads_settings {
            Box::pin(self.reload_other_groups()).await?;
        }
        if effects.code.checks_roles {
            Box::pin(self.executor.check_roles_untouched()).await?;
        }
        if effects.reads_activity {
            Box::pin(self.executor.await_signals()).await;
        }
        if effects.code.changes_roles.is_some() {
            Box::pin(schema::repeat_role_changes(&mut self.executor)).await?;
        }
        if effects.administers {
            Box::pin(schema::after_administration(&mut self.executor)).await?;
        }
        if !effects.firings.after.is_empty() {
            Box::pin(fire(&mut self.executor, &effects.firings.after)).await?;
        }
        if let Some(changes) = &effects.settings {
            Box::pin(self.read_settings_after_query(changes, portal)).await?;
        }
        if effects.provisions.contains(&Provision::Orders) {
            Box::pin(schema::carry_out_orders(&mut self.executor)).await?;
        }
        Ok(())
    }

    /// Streams rows to the client, and returns their number.
    pub(super) async fn pass_rows(&mut self, rows: &mut Rows, portal: &Portal, manner: Manner) -> SqlResult<u64> {
        // The description waits for the first rows, because until then the statement can be planned again.
        let start = self.executor.client.position();
        let first = self.executor.next_rows(rows).await;
        let has_run = first.as_ref().err().is_none_or(|error| {
            matches!(error, SqlError::Postgres(_)) && !error.came_before_execution() && !may_be_stale(error)
        });
        if let Some(columns) = portal.prepared.columns.as_ref().filter(|_| manner.describes && has_run) {
            let client = self.executor.client();
            let notices = client.retract(start);
            columns.encode(&portal.formats, &mut client.unsent);
            client.unsent.put_slice(&notices);
        }
        let (mut next, mut total) = (first?, 0);
        while let Some((data, count)) = next {
            self.executor.client().forward(&data).await?;
            total += count;
            next = self.executor.next_rows(rows).await?;
        }
        Ok(total)
    }

    /// Starts a read of which the client wants only some rows for now.
    async fn open_portals(
        &mut self,
        routed: Routed<'_>,
        run: &mut Execution<'_>,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Completion> {
        let name = format!("howdah_{:016x}", rand::random::<u64>());
        let is_single = !manner.only_opens && matches!(&routed, Routed::Fragment(placed) if placed.places.len() == 1);
        if !is_single {
            self.executor.transaction.open_implicitly();
        }
        let usage = if is_single {
            Usage::Limited { portal: &name, limit: manner.limit }
        } else {
            Usage::Open { portal: &name }
        };
        let mut rows = self.executor.start_step(routed, run, &portal.formats, usage).await?;
        let count = self.pass_rows(&mut rows, portal, manner).await?;
        let groups = rows.flight.members.iter().map(|member| member.group).collect();
        let suspended = Suspended { command: Command::Select, rest: Rest::Open { portal: name, groups } };
        if !is_single {
            self.resume_unless_opening(suspended, portal, manner).await
        } else if rows.flight.members[0].is_suspended {
            Ok(Completion::Suspended(suspended))
        } else {
            self.close_suspended(suspended).await?;
            Ok(Completion::Tag(command_tag(Command::Select, count)))
        }
    }

    async fn resume_unless_opening(
        &mut self,
        rest: Suspended,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Completion> {
        if manner.only_opens { Ok(Completion::Suspended(rest)) } else { self.resume(rest, portal, manner.limit).await }
    }

    /// Sends up to `limit` more rows, or all if it is 0. As in PostgreSQL, the tag counts only these.
    pub(super) async fn resume(
        &mut self,
        mut suspended: Suspended,
        portal: &Portal,
        limit: u32,
    ) -> SqlResult<Completion> {
        let mut count = 0;
        match &mut suspended.rest {
            Rest::Held(rows) => {
                let wanted = frame::frames(rows).take(if limit == 0 { usize::MAX } else { limit as usize });
                let size = wanted.inspect(|_| count += 1).map(|row| row.0.len()).sum();
                self.executor.client().forward(&rows.split_to(size)).await?;
            }
            Rest::Open { portal: name, groups } => {
                while let Some(&group) = groups.last().filter(|_| limit == 0 || count < u64::from(limit)) {
                    let row_limit = limit.saturating_sub(count as u32);
                    let fetch = Statement {
                        action: Action::Fetch.into(),
                        portal: name.clone(),
                        row_limit,
                        ..Statement::default()
                    };
                    let mut rows = self.read_on(group, fetch, portal).await?;
                    count += self.pass_rows(&mut rows, portal, Manner::default()).await?;
                    if !rows.flight.members[0].is_suspended {
                        self.close_portal(name, &groups.split_off(groups.len() - 1)).await?;
                    }
                }
            }
        }
        let is_full = limit > 0 && count == u64::from(limit);
        Ok(if is_full {
            Completion::Suspended(suspended)
        } else {
            Completion::Tag(command_tag(suspended.command, count))
        })
    }

    /// Goes on with a portal or a cursor on a group. Its query may lock rows or call anything.
    pub(super) async fn read_on(&mut self, group: GroupId, statement: Statement, portal: &Portal) -> SqlResult<Rows> {
        let (effects, shapes) = (Effects::default(), Shapes::default());
        let mut run = Execution::new(&mut self.executor, Vec::new(), &effects, &shapes);
        run.column_types = portal.prepared.column_types();
        self.executor.begin_regardless();
        self.executor.load_types(&mut run, group, &portal.formats).await?;
        let work = Work::new(group, Origin::ClientControl, vec![statement]).opaque();
        Ok(Rows::of(self.executor.launch(vec![work], Cut::None).await?, &run, &portal.formats))
    }

    pub(super) async fn close_suspended(&mut self, suspended: Suspended) -> SqlResult<()> {
        match suspended.rest {
            Rest::Open { portal, groups } => self.close_portal(&portal, &groups).await,
            Rest::Held(_) => Ok(()),
        }
    }

    /// An open portal would stop its tables being altered or dropped in the same transaction.
    async fn close_portal(&mut self, portal: &str, groups: &[GroupId]) -> SqlResult<()> {
        let close = Statement { action: Action::Close.into(), portal: portal.into(), ..Statement::default() };
        let held = groups.iter().filter(|&&group| self.executor.transaction.participant(group).is_some());
        let works = held.map(|&group| Work::new(group, Origin::InternalControl, vec![close.clone()])).collect();
        self.executor.begin_regardless();
        self.executor.collect_work(works).await.map(drop)
    }
}
