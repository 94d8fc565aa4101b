//! Statements that a session has named, by `PREPARE` or by the protocol. No worker's connection knows these names.

use super::Session;
use super::dispatch::{Completion, Manner, Portal};
use super::prepare::Prepared;
use crate::executor::{Call, Formats, Origin};
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::Statement;
use howdah_planner::plan::Parameter;
use pg_query::NodeEnum;
use std::sync::Arc;

const MAX_STATEMENTS: usize = 100_000;

pub struct Named {
    pub prepared: Arc<Prepared>,
    /// The SQL names of its parameters' types, once `EXECUTE` has needed them.
    pub type_names: Option<Vec<String>>,
    /// Code has prepared it in the home group.
    pub is_adopted: bool,
    /// The `PREPARE` that made it, unless the protocol did.
    pub source: Option<String>,
    /// In microseconds since 1970.
    pub time: u64,
    pub uses: u64,
}

impl Named {
    pub fn new(prepared: Arc<Prepared>, source: Option<String>) -> Self {
        Named { prepared, type_names: None, is_adopted: false, source, time: crate::coordinator::now(), uses: 0 }
    }
}

fn no_statement(name: &str) -> SqlError {
    let message = match name {
        "" => "unnamed prepared statement does not exist".into(),
        name => format!("prepared statement \"{name}\" does not exist"),
    };
    SqlError::raised(SqlState::INVALID_SQL_STATEMENT_NAME, message)
}

impl Session {
    pub(super) fn named(&self, name: &str) -> SqlResult<&Named> {
        self.statements.get(name).ok_or_else(|| no_statement(name))
    }

    pub(super) fn use_named(&mut self, name: &str) -> SqlResult<Arc<Prepared>> {
        let named = self.statements.get_mut(name).ok_or_else(|| no_statement(name))?;
        named.uses += 1;
        Ok(named.prepared.clone())
    }

    pub(super) fn add_named(&mut self, name: String, named: Named) -> SqlResult<()> {
        if self.statements.contains_key(&name) {
            let message = format!("prepared statement \"{name}\" already exists");
            return Err(SqlError::raised(SqlState::DUPLICATE_PREPARED_STATEMENT, message));
        }
        if self.statements.len() >= MAX_STATEMENTS {
            let message = format!("a session can have at most {MAX_STATEMENTS} prepared statements");
            return Err(SqlError::raised(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        self.statements.insert(name, named);
        Ok(())
    }

    pub(super) async fn refresh_named(&mut self, name: &str) -> SqlResult<Arc<Prepared>> {
        let known = self.named(name)?.prepared.clone();
        let Some(fresh) = self.refresh(&known).await? else { return Ok(known) };
        self.statements
            .entry(name.into())
            .and_modify(|named| (named.prepared, named.type_names) = (fresh.clone(), None));
        Ok(fresh)
    }

    pub(super) async fn prepare_named(
        &mut self,
        name: &str,
        statement: &Statement,
        portal: &Portal,
    ) -> SqlResult<&'static str> {
        self.adopt_statements(name).await?;
        let prepared = self.prepare_declared(statement).await?;
        self.add_named(name.into(), Named::new(prepared, Some(portal.prepared.text.clone())))?;
        Ok("PREPARE")
    }

    /// The query of a `PREPARE`, with the types that it declares.
    pub(super) async fn prepare_declared(&mut self, statement: &Statement) -> SqlResult<Arc<Prepared>> {
        let casts =
            statement.prepare_types().into_iter().enumerate().map(|(index, name)| format!("${}::{name}", index + 1));
        let casts: Vec<_> = casts.collect();
        let mut types = Vec::new();
        if !casts.is_empty() {
            let described = self.analyse(&format!("SELECT {}", casts.join(", ")), &[], Origin::Analysis).await;
            types = described.map_err(without_position)?.parameter_types;
        }
        self.prepare_inner(statement, &types).await
    }

    /// The query inside `PREPARE`, `EXPLAIN`, `DECLARE` or `COPY`.
    pub(super) async fn prepare_inner(&mut self, statement: &Statement, types: &[u32]) -> SqlResult<Arc<Prepared>> {
        let inner = statement.inner().ok_or_else(|| {
            SqlError::unsupported("could not find the query inside this statement", "Run the query by itself.")
        })?;
        let offset = statement.text.find(&inner.text).map_or(0, |start| statement.text[..start].chars().count());
        self.prepare(&inner.text, types).await.map_err(|error| super::prepare::shift(error, offset))
    }

    pub(super) async fn deallocate(&mut self, name: &str) -> SqlResult<&'static str> {
        self.deallocate_at_home(name).await?;
        if name.is_empty() {
            self.statements.retain(|name, _| name.is_empty());
            return Ok("DEALLOCATE ALL");
        }
        self.named(name)?;
        self.statements.remove(name);
        Ok("DEALLOCATE")
    }

    pub(super) async fn execute_named(
        &mut self,
        statement: &Statement,
        portal: &Portal,
        manner: Manner,
    ) -> SqlResult<Completion> {
        let mut inner = self.bind_named(statement, portal.formats.clone()).await?;
        Box::pin(self.run_portal(&mut inner, manner)).await
    }

    /// Evaluates the arguments of an `EXECUTE` in the home group.
    pub(super) async fn bind_named(&mut self, statement: &Statement, formats: Formats) -> SqlResult<Portal> {
        let name = if let NodeEnum::ExecuteStmt(execute) = &statement.node { execute.name.as_str() } else { "" };
        self.adopt_statements(name).await?;
        self.refresh_named(name).await?;
        let prepared = self.use_named(name)?;
        let types = &prepared.parameter_types;
        if types.is_empty() {
            return Ok(Portal::new(prepared, Vec::new(), formats));
        }
        let arguments = statement.execute_arguments();
        if arguments.len() != types.len() {
            let message = format!("wrong number of parameters for prepared statement \"{name}\"");
            let detail = format!("Expected {} parameters but got {}.", types.len(), arguments.len());
            return Err(SqlError::raised(SqlState::SYNTAX_ERROR, message)
                .into_diagnostic()
                .with(field::DETAIL, detail)
                .into());
        }
        let casts =
            arguments.iter().zip(self.type_names(name).await?).map(|(value, name)| format!("({value}\n)::{name}"));
        let call = Call::new(Origin::Aside, format!("SELECT {}", casts.collect::<Vec<_>>().join(", ")));
        let values = self.executor.call(GroupId::HOME, call).await?.rows.into_iter().flatten();
        let parameters = values.zip(types).map(|(value, &type_id)| Parameter {
            type_id,
            binary: false,
            value: value.map(Into::into),
        });
        let parameters = parameters.collect();
        self.executor.allow_replanning();
        Ok(Portal::new(prepared, parameters, formats))
    }

    pub(super) async fn name_types(&mut self, types: &[u32]) -> SqlResult<Vec<String>> {
        let ids: Vec<_> = types.iter().map(u32::to_string).collect();
        let sql = "SELECT howdah.qualified_type_name(id) FROM pg_catalog.unnest($1::pg_catalog.oid[]) id";
        let call = Call::new(Origin::Planning, sql).bind(quote::array(ids.iter().map(|id| Some(id.as_str()))));
        Ok(self.executor.call(GroupId::HOME, call).await?.rows.into_iter().flatten().flatten().collect())
    }

    async fn type_names(&mut self, name: &str) -> SqlResult<Vec<String>> {
        let named = self.named(name)?;
        if let Some(names) = &named.type_names {
            return Ok(names.clone());
        }
        let names = self.name_types(&named.prepared.parameter_types.clone()).await?;
        self.statements.entry(name.into()).and_modify(|named| named.type_names = Some(names.clone()));
        Ok(names)
    }
}

fn without_position(error: SqlError) -> SqlError {
    match error {
        SqlError::Postgres(error) => error.without(&[field::POSITION]).into(),
        error => error,
    }
}
