//! Runs a bound statement, whichever protocol it came by.

use super::Session;
use super::portals::Birth;
use super::prepare::{Body, Prepared, failed_transaction};
use super::query::Suspended;
use crate::executor::{EVERY_SHARD, Formats, Origin, Piece, Work, statement};
use crate::schema;
use crate::transaction::Block;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame::backend;
use howdah_common::ids::GroupId;
use howdah_planner::Statement;
use howdah_planner::plan::Parameter;
use howdah_proto::tasks::{Cut, Residue};
use pg_query::NodeEnum;
use std::sync::Arc;

/// After this many tries a statement has seen every schema change from before it arrived, and goes ahead.
const CHECKED_TRIES: usize = 3;
/// An unchecked try can still find a shard gone. The error may also be the statement's own, so there is an end.
const MOST_TRIES: usize = 8;

pub struct Portal {
    pub prepared: Arc<Prepared>,
    pub parameters: Vec<Parameter>,
    pub formats: Formats,
    pub progress: Progress,
    /// Only the protocol's portals have one.
    pub name: Option<String>,
    pub birth: Birth,
}

pub enum Progress {
    Fresh,
    Suspended(Suspended),
    /// With the tag of a run that finds no more rows.
    Finished(String),
}

/// How the client wants a statement's rows.
#[derive(Clone, Copy, Default)]
pub struct Manner {
    /// The simple protocol describes rows before it sends them.
    pub describes: bool,
    /// 0 for no limit.
    pub limit: u32,
    /// No other statement follows it in its implicit transaction.
    pub is_last: bool,
    /// It wants no rows yet, but the query is to take its snapshot.
    pub only_opens: bool,
}

pub enum Completion {
    Empty,
    Tag(String),
    Suspended(Suspended),
}

/// A statement's tries. It is planned again when a schema change overtakes it.
pub struct Tries {
    count: usize,
    /// The transaction holds nothing, so it can be rolled back with the client none the wiser.
    was_blank: bool,
    block: Block,
}

/// A task that waited for a lock can find a shard gone, or a table turned into a shell.
pub fn may_be_stale(error: &SqlError) -> bool {
    ["0A", "42"].iter().any(|class| error.code().starts_with(class))
}

/// `EXECUTE` claims them as the query that it runs.
fn may_use_shards(statement: &Statement) -> bool {
    use NodeEnum::*;
    !matches!(statement.node, TransactionStmt(_) | VariableSetStmt(_) | VariableShowStmt(_) | ExecuteStmt(_))
}

impl Portal {
    pub fn new(prepared: Arc<Prepared>, parameters: Vec<Parameter>, formats: Formats) -> Self {
        Portal { prepared, parameters, formats, progress: Progress::Fresh, name: None, birth: Birth::default() }
    }
}

impl Session {
    pub(super) fn first_try(&mut self) -> Tries {
        self.executor.release_claims();
        self.executor.begin_statement();
        let block = self.executor.transaction.block;
        Tries { count: 1, was_blank: block == Block::None, block }
    }

    /// Readies another try, or returns the error.
    pub(super) async fn try_again(&mut self, tries: &mut Tries, error: SqlError) -> SqlResult<()> {
        let executor = &mut self.executor;
        executor.quiesce().await;
        executor.end_spread();
        executor.client.held_from = None;
        let was_refused = error.is(SqlState::SERIALIZATION_FAILURE) && !executor.is_under_way();
        let met_change = tries.was_blank && executor.is_repeatable() && may_be_stale(&error);
        // A read and DDL can take a table's locks in different orders of groups, where one PostgreSQL has just one lock.
        let gave_way = tries.was_blank && executor.has_only_read() && error.is(SqlState::DEADLOCK_DETECTED);
        let was_displaced = executor.was_displaced();
        let is_stale = executor.was_overtaken()
            && (was_refused && tries.count <= CHECKED_TRIES || met_change && tries.count < MOST_TRIES);
        let lost_primary = tries.was_blank && tries.count <= CHECKED_TRIES && executor.may_outlive_primary(&error);
        if !(gave_way || was_displaced || is_stale || lost_primary) {
            return Err(executor.unless_shard_moved(error).await);
        }
        if tries.was_blank {
            executor.roll_back().await;
        }
        executor.catch_up().await?;
        executor.begin_statement();
        executor.transaction.block = tries.block;
        tries.count += usize::from(!was_displaced);
        if tries.count > CHECKED_TRIES {
            executor.begin_regardless();
        }
        Ok(())
    }

    pub(super) async fn run_portal(&mut self, portal: &mut Portal, manner: Manner) -> SqlResult<Completion> {
        if self.executor.transaction.has_failed && !portal.prepared.ends_failure() {
            return Err(failed_transaction());
        }
        if self.postponed_modes.are_waiting() {
            Box::pin(self.apply_postponed_modes(&portal.prepared)).await?;
        }
        if self.read_back.may_lack_names {
            Box::pin(self.read_named_settings(portal)).await?;
        }
        if let Some(fresh) = self.refresh(&portal.prepared).await? {
            portal.prepared = fresh;
        }
        let stands_alone =
            matches!(&portal.prepared.body, Body::Utility(statement) if schema::runs_outside_transaction(statement));
        if !manner.is_last && (manner.describes || !stands_alone) {
            self.executor.transaction.open_implicitly();
        }
        let completion = match &portal.prepared.body {
            Body::Empty => Completion::Empty,
            Body::Query(query) => self.run_query(query, portal, manner).await?,
            Body::Utility(statement) => Box::pin(self.run_utility(statement, portal, manner)).await?,
        };
        if self.executor.has_retained() {
            Box::pin(self.executor.release_retained(manner.is_last)).await?;
        }
        self.executor.end_statement();
        Ok(completion)
    }

    async fn run_utility(&mut self, statement: &Statement, portal: &Portal, manner: Manner) -> SqlResult<Completion> {
        // It may be a temporary table that is altered, as applications do in their everyday work.
        if schema::may_restart_copies(statement) && !self.executor.has_temporary_objects() {
            self.executor.yield_to_transfers().await?;
        }
        if may_use_shards(statement) {
            self.executor.claim(EVERY_SHARD).await?;
        }
        let tag = match &statement.node {
            NodeEnum::ExecuteStmt(_) => return self.execute_named(statement, portal, manner).await,
            NodeEnum::TransactionStmt(control) => self.control(control).await?.into(),
            NodeEnum::ConstraintsSetStmt(set) => self.set_constraints(set, statement).await?.into(),
            NodeEnum::VariableSetStmt(set) => self.set(set, statement).await?,
            NodeEnum::DiscardStmt(discard) => self.discard(discard, portal).await?,
            NodeEnum::PrepareStmt(prepare) => self.prepare_named(&prepare.name, statement, portal).await?.into(),
            NodeEnum::DeallocateStmt(deallocate) => self.deallocate(&deallocate.name).await?.into(),
            NodeEnum::DeclareCursorStmt(declare) => self.declare(declare, statement, portal).await?.into(),
            NodeEnum::FetchStmt(fetch) if self.portals.contains_key(&fetch.portalname) => {
                self.fetch_from_portal(fetch, portal, manner).await?
            }
            NodeEnum::FetchStmt(fetch) => self.fetch(&fetch.portalname, portal, manner).await?,
            NodeEnum::ClosePortalStmt(close) => self.close_cursor(&close.portalname).await?,
            NodeEnum::ExplainStmt(explain) => self.explain(explain, statement, portal, manner).await?,
            NodeEnum::CopyStmt(copy) => self.copy(copy, statement, portal).await?,
            NodeEnum::VariableShowStmt(show) => self.show_setting(&show.name, portal, manner).await?,
            NodeEnum::NotifyStmt(_) => self.relay_home(Origin::ClientControl, portal, manner).await?,
            NodeEnum::ListenStmt(_) | NodeEnum::UnlistenStmt(_) => {
                self.listening.may_have_changed = true;
                self.relay_home(Origin::ClientControl, portal, manner).await?
            }
            NodeEnum::CallStmt(_) => {
                let tag = self.relay_home(Origin::Client, portal, manner).await?;
                self.read_settings_after_code(&statement.text).await?;
                tag
            }
            NodeEnum::LockStmt(lock) => self.lock_tables(lock, portal).await?,
            NodeEnum::DoStmt(block) => Box::pin(self.run_block(block, statement)).await?,
            _ => self.run_schema_statement(statement, portal).await?,
        };
        Ok(Completion::Tag(tag))
    }

    async fn run_schema_statement(&mut self, statement: &Statement, portal: &Portal) -> SqlResult<String> {
        if let Some(tag) = Box::pin(self.materialise(statement, portal)).await? {
            return Ok(tag);
        }
        if !schema::runs_outside_transaction(statement) {
            self.executor.transaction.open_implicitly();
        }
        self.run_giving_way(statement).await
    }

    /// Runs the client's text unchanged in the home group, and returns its tag.
    pub(super) async fn relay_home(&mut self, origin: Origin, portal: &Portal, manner: Manner) -> SqlResult<String> {
        let mut relayed = statement(&portal.prepared.text, &portal.parameters, &portal.formats, 0);
        relayed.describe_rows = manner.describes;
        let work = Work::new(GroupId::HOME, origin, vec![relayed]);
        let work = match origin {
            Origin::Client => Work { residue: Residue::Settings, ..work }.opaque(),
            _ => Work { residue: Residue::Any, ..work },
        };
        let mut flight = self.executor.launch(vec![work], Cut::None).await?;
        while let Some(piece) = self.executor.pull(&mut flight).await? {
            match piece {
                Piece::Message(message) if message[0] == backend::NO_DATA => {}
                Piece::Message(output) | Piece::Rows { rows: output, .. } => {
                    self.executor.client().forward(&output).await?
                }
                Piece::Credit => {}
            }
        }
        Ok(flight.members[0].tag())
    }

    /// Tells the client how a statement ended. Its implicit transaction commits first if it was the last, so that the
    /// client never reads success and then a failed commit.
    pub(super) async fn complete(
        &mut self,
        portal: &mut Portal,
        completion: Completion,
        manner: Manner,
    ) -> SqlResult<()> {
        if manner.is_last {
            self.end_implicit_transaction().await?;
        }
        let client = &mut self.executor.client;
        match completion {
            Completion::Empty => client.send_empty(backend::EMPTY_QUERY),
            Completion::Tag(tag) => {
                client.send_completion(&tag);
                portal.progress = Progress::Finished(tag);
            }
            Completion::Suspended(suspended) => {
                client.send_empty(backend::PORTAL_SUSPENDED);
                portal.progress = Progress::Suspended(suspended);
            }
        }
        Ok(())
    }
}
