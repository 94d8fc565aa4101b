//! From a statement's text to what can be run.
//!
//! The home group analyses the client's own text against the shells. So errors, parameter types and result columns
//! are PostgreSQL's, and the planner sees only valid statements.

use super::Session;
use super::columns::Columns;
use crate::executor::{Call, Formats, KnownSequences, Origin, Piece, Shapes, Work, statement};
use crate::wire::truncated;
use bytes::Buf;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame::{self, backend};
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Parameter, Plan};
use howdah_planner::{Consulted, Consulting, Context, FACTS_SQL, ParseError, PlanError, Statement, plan_call};
use howdah_proto::tasks::{self, Action, Cut};
use pg_query::NodeEnum;
use std::sync::Arc;

/// Each round of facts can bring views that name more relations.
const MAX_VIEW_DEPTH: usize = 100;

pub struct Prepared {
    /// The scope in which it holds. Without one it must be prepared again for each use.
    scope: Option<u64>,
    pub text: String,
    pub declared_types: Vec<u32>,
    pub parameter_types: Vec<u32>,
    pub columns: Option<Arc<Columns>>,
    pub body: Body,
}

pub enum Body {
    Empty,
    Query(Box<Query>),
    Utility(Box<Statement>),
}

pub struct Query {
    pub plan: Plan,
    pub shapes: Shapes,
    pub consulted: Consulted,
    pub sequences: KnownSequences,
}

impl Body {
    fn query(plan: Plan, consulted: Consulted) -> Body {
        Body::Query(Box::new(Query {
            plan,
            shapes: Shapes::default(),
            consulted,
            sequences: KnownSequences::default(),
        }))
    }
}

#[derive(Default)]
pub struct Description {
    pub parameter_types: Vec<u32>,
    pub columns: Option<Arc<Columns>>,
}

impl Prepared {
    pub fn column_types(&self) -> &[u32] {
        self.columns.as_ref().map_or(&[], |columns| &columns.types)
    }

    /// Whether it may run in a transaction that has failed.
    pub fn ends_failure(&self) -> bool {
        match &self.body {
            Body::Empty => true,
            Body::Query(_) => false,
            Body::Utility(statement) => super::control::ends_failure(statement),
        }
    }
}

pub fn failed_transaction() -> SqlError {
    let message = "current transaction is aborted, commands ignored until end of transaction block";
    SqlError::raised(SqlState::IN_FAILED_SQL_TRANSACTION, message)
}

impl Session {
    pub(super) fn cached(&mut self, text: &str, declared_types: &[u32]) -> Option<Arc<Prepared>> {
        let scope = self.executor.scope().id;
        self.executor
            .coordinator
            .plans
            .statement(scope, text, declared_types)
            .filter(|it| self.has_current_statistics(it))
    }

    fn has_current_statistics(&self, prepared: &Prepared) -> bool {
        let Body::Query(query) = &prepared.body else { return true };
        let executor = &self.executor;
        query.consulted.is_empty()
            || query.consulted.is_current(&executor.planned_catalog().database(executor.database()))
    }

    /// `text` holds at most one statement.
    pub(super) async fn prepare(&mut self, text: &str, declared_types: &[u32]) -> SqlResult<Arc<Prepared>> {
        if let Some(prepared) = self.cached(text, declared_types) {
            return Ok(prepared);
        }
        Box::pin(self.prepare_missing(text, declared_types)).await
    }

    async fn prepare_missing(&mut self, text: &str, declared_types: &[u32]) -> SqlResult<Arc<Prepared>> {
        let (coordinator, scope) = (self.executor.coordinator.clone(), self.executor.scope().id);
        let turn = coordinator.plans.take_turn(scope, text, declared_types).await;
        if turn.is_none()
            && let Some(prepared) = self.cached(text, declared_types)
        {
            return Ok(prepared);
        }
        let mut statements = self.split(text).await?;
        if statements.len() > 1 {
            return Err(SqlError::raised(
                SqlState::SYNTAX_ERROR,
                "cannot insert multiple commands into a prepared statement",
            ));
        }
        self.prepare_parsed(text, statements.pop(), declared_types, 0).await
    }

    pub(super) fn is_current(&mut self, prepared: &Prepared) -> bool {
        prepared.scope == Some(self.executor.scope().id) && self.has_current_statistics(prepared)
    }

    /// The statement as it reads now, which a schema change or a setting may have altered.
    pub(super) async fn refresh(&mut self, prepared: &Arc<Prepared>) -> SqlResult<Option<Arc<Prepared>>> {
        if self.is_current(prepared) {
            return Ok(None);
        }
        // Its parameters keep the types that the client was told.
        let fresh = self.prepare(&prepared.text, &prepared.parameter_types).await?;
        if let (Body::Query(_), Some(known), Some(columns)) = (&fresh.body, &prepared.columns, &fresh.columns)
            && !known.is_like(columns)
        {
            // Drivers prepare the statement again when they see this routine's name.
            let error =
                SqlError::unsupported("cached plan must not change result type", "Prepare the statement again.");
            return Err(error
                .into_diagnostic()
                .with(howdah_common::error::field::ROUTINE, "RevalidateCachedQuery")
                .into());
        }
        Ok(Some(fresh))
    }

    pub(super) async fn split(&mut self, text: &str) -> SqlResult<Vec<Statement>> {
        match howdah_planner::parse(text) {
            Ok(statements) => Ok(statements),
            Err(ParseError::TooComplex) => {
                Err(SqlError::raised(SqlState::STATEMENT_TOO_COMPLEX, "the statement is nested too deeply"))
            }
            // Only PostgreSQL's own error has the position and the SQLSTATE.
            Err(ParseError::Syntax(message)) => match self.analyse(text, &[], Origin::ControlAnalysis).await {
                Err(error @ SqlError::Postgres(_)) => Err(error),
                Err(error) if self.executor.was_overtaken() => Err(error),
                _ => Err(SqlError::raised(SqlState::SYNTAX_ERROR, message)),
            },
        }
    }

    /// `offset` is how many characters the client sent before `text`.
    pub(super) async fn prepare_parsed(
        &mut self,
        text: &str,
        statement: Option<Statement>,
        declared_types: &[u32],
        offset: usize,
    ) -> SqlResult<Arc<Prepared>> {
        if self.executor.transaction.has_failed
            && statement.as_ref().is_some_and(|it| !super::control::ends_failure(it))
        {
            return Err(failed_transaction());
        }
        let scope = self.executor.scope().id;
        let declared = || Description { parameter_types: declared_types.into(), columns: None };
        let (body, description, is_lasting) = match statement {
            None => (Body::Empty, declared(), true),
            Some(statement) if statement.is_query() => {
                let description =
                    self.analyse(text, declared_types, Origin::Analysis).await.map_err(|it| shift(it, offset))?;
                let planner =
                    |context: &Context| Ok((howdah_planner::plan(&statement, context)?, context.consulting.take()));
                let (plan, consulted) = self.consult(&description.parameter_types, planner).await?;
                let is_lasting = !plan.effects.parse_time_literals;
                (Body::query(plan, consulted), description, is_lasting)
            }
            Some(statement) => {
                let description =
                    self.describe_utility(&statement, text, declared_types).await.map_err(|it| shift(it, offset))?;
                let description = description.unwrap_or_else(declared);
                let is_lasting = !matches!(statement.node, NodeEnum::FetchStmt(_) | NodeEnum::ExecuteStmt(_));
                match self.consult(&description.parameter_types, |it| plan_call(&statement, it)).await? {
                    Some(plan) => {
                        let is_lasting = !plan.effects.parse_time_literals;
                        (Body::query(plan, Consulted::default()), description, is_lasting)
                    }
                    None => (Body::Utility(Box::new(statement)), description, is_lasting),
                }
            }
        };
        let is_shared = match &body {
            Body::Empty | Body::Query(_) => is_lasting,
            // The others are seldom repeated, and may hold passwords.
            Body::Utility(statement) => {
                matches!(statement.node, NodeEnum::TransactionStmt(_) | NodeEnum::VariableShowStmt(_))
            }
        };
        let Description { parameter_types, columns } = description;
        let declared_types = declared_types.into();
        let scope_held = is_lasting.then_some(scope);
        let prepared =
            Arc::new(Prepared { scope: scope_held, text: text.into(), declared_types, parameter_types, columns, body });
        if is_shared {
            self.executor.coordinator.plans.keep_statement(scope, &prepared);
        }
        Ok(prepared)
    }

    /// Returns `None` for a statement that has neither parameters nor rows.
    async fn describe_utility(
        &mut self,
        statement: &Statement,
        text: &str,
        types: &[u32],
    ) -> SqlResult<Option<Description>> {
        let with = |columns| Ok(Some(Description { parameter_types: types.into(), columns }));
        let origin = match &statement.node {
            NodeEnum::FetchStmt(fetch) if fetch.ismove => return Ok(None),
            NodeEnum::FetchStmt(fetch) => match self.cursors.get(&fetch.portalname) {
                Some(cursor) => return with(Some(cursor.columns.clone())),
                None if let Some(portal) = self.portals.get(&fetch.portalname) => {
                    return with(portal.prepared.columns.clone());
                }
                None => Origin::ControlAnalysis,
            },
            NodeEnum::ExecuteStmt(execute) => {
                Box::pin(self.adopt_statements(&execute.name)).await?;
                return with(self.named(&execute.name)?.prepared.columns.clone());
            }
            NodeEnum::VariableShowStmt(_) => Origin::ControlAnalysis,
            NodeEnum::ExplainStmt(_) | NodeEnum::DeclareCursorStmt(_) | NodeEnum::CallStmt(_) => Origin::Analysis,
            NodeEnum::CreateTableAsStmt(_) | NodeEnum::SelectStmt(_) if text.contains('$') => Origin::Analysis,
            _ => return Ok(None),
        };
        self.analyse(text, types, origin).await.map(Some)
    }

    /// Has the home group parse and describe a statement, which plans and runs nothing.
    pub(super) async fn analyse(
        &mut self,
        text: &str,
        declared_types: &[u32],
        origin: Origin,
    ) -> SqlResult<Description> {
        let typed: Vec<_> =
            declared_types.iter().map(|&type_id| Parameter { type_id, binary: false, value: None }).collect();
        let describe =
            tasks::Statement { action: Action::Describe.into(), ..statement(text, &typed, &Formats::default(), 0) };
        let mut flight =
            self.executor.launch(vec![Work::new(GroupId::HOME, origin, vec![describe])], Cut::None).await?;
        let mut description = Description::default();
        while let Some(piece) = self.executor.pull(&mut flight).await? {
            let Piece::Message(message) = piece else { continue };
            let mut body = message.slice(frame::HEADER..);
            match message[0] {
                backend::ROW_DESCRIPTION => description.columns = Some(Arc::new(Columns::parse(body)?)),
                backend::PARAMETER_DESCRIPTION => {
                    body.try_get_u16().map_err(truncated)?;
                    description.parameter_types = std::iter::from_fn(|| body.try_get_u32().ok()).collect();
                }
                _ => {}
            }
        }
        Ok(description)
    }

    /// Calls the planner, and fetches from the home group the facts that it asks for.
    pub(super) async fn consult<T>(
        &mut self,
        parameter_types: &[u32],
        planner: impl Fn(&Context) -> Result<T, PlanError>,
    ) -> SqlResult<T> {
        let scope = self.executor.scope();
        let database = self.executor.planned_catalog().database(self.executor.database());
        for _ in 0..MAX_VIEW_DEPTH {
            let planned = planner(&Context {
                facts: &scope.facts.lock(),
                database: &database,
                parameter_types,
                examples: &self.examples,
                settings: &self.executor.settings.effective,
                consulting: &Consulting::default(),
            });
            let request = match planned {
                Ok(planned) => return Ok(planned),
                Err(PlanError::Sql(error)) => return Err(error),
                Err(PlanError::NeedFacts(request)) => request,
            };
            let reply = self
                .executor
                .call(GroupId::HOME, Call::new(Origin::Planning, FACTS_SQL).bind(request).staying_prepared())
                .await?;
            scope.facts.lock().absorb(reply.value())?;
        }
        Err(SqlError::raised(
            SqlState::STATEMENT_TOO_COMPLEX,
            format!("views are nested more than {MAX_VIEW_DEPTH} deep"),
        ))
    }
}

/// Makes an error's position count from the start of what the client sent.
pub fn shift(error: SqlError, offset: usize) -> SqlError {
    use howdah_common::error::field::POSITION;
    match error {
        SqlError::Postgres(error) => match error.get(POSITION).and_then(|position| position.parse::<usize>().ok()) {
            Some(position) => error.with(POSITION, (position + offset).to_string()).into(),
            None => SqlError::Postgres(error),
        },
        error => error,
    }
}
