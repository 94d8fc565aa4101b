//! Turns SQL and a catalog into a distributed plan. It does no I/O.
#![allow(dead_code, unused_imports)]

mod copy;
mod display;
mod facts;
pub mod hash;
pub mod lift;
pub mod plan;
mod syntax;

pub use copy::{CopyDefault, CopyIn, CopyKey, CopyPlan, plan_copy};
pub use facts::{FACTS_SQL, Facts};
pub use lift::{Lifting, Shape};
pub use syntax::statement::{ParseError, Statement, parse};

use facts::{Name, Relation, Request};
use howdah_common::catalog::{Database, ShardSchema};
use howdah_common::error::{SqlError, SqlState};
use plan::Plan;

/// What a statement is planned against.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub facts: &'a Facts,
    pub database: &'a Database,
    /// The types that the home group gave the statement's parameters.
    pub parameter_types: &'a [u32],
}

#[derive(Clone, Debug)]
pub enum PlanError {
    /// Run [`FACTS_SQL`] with this parameter, absorb the reply and plan again.
    NeedFacts(String),
    Sql(SqlError),
}

impl From<SqlError> for PlanError {
    fn from(error: SqlError) -> Self {
        PlanError::Sql(error)
    }
}

/// Plans a query that the home group has found valid.
pub fn plan(statement: &Statement, context: &Context) -> Result<Plan, PlanError> {
    use plan::*;
    let command = match statement.node {
        pg_query::NodeEnum::InsertStmt(_) => Command::Insert,
        pg_query::NodeEnum::UpdateStmt(_) => Command::Update,
        pg_query::NodeEnum::DeleteStmt(_) => Command::Delete,
        pg_query::NodeEnum::MergeStmt(_) => Command::Merge,
        _ => Command::Select,
    };
    let sql = statement.text.as_str().into();
    let step = Step::Run(Fragment { target: Target::Home, sql, access: Access::TopLevelWrite, inputs: Vec::new() });
    let effects = Effects { opaque: true, ..Effects::default() };
    Ok(Plan {
        step,
        command,
        supplied: Vec::new(),
        own_parameters: context.parameter_types.len(),
        is_plain: true,
        effects,
    })
}

fn default_needs(column: &facts::Column, _: &Context, _: &mut Request) -> Result<bool, PlanError> {
    Ok(column.default.is_some())
}

impl<'a> Context<'a> {
    /// None if the name has yet to be asked about, in which case it joins `request`.
    fn relation(&self, name: Name, request: &mut Request) -> Result<Option<&'a Relation>, PlanError> {
        let found = self.facts.relations.get(&name);
        check_schema(found.map_or(&name.schema, |relation| &relation.schema))?;
        if found.is_none() {
            request.relations.insert(name);
        }
        Ok(found.map(|relation| &**relation))
    }
}

fn check_schema(schema: &str) -> Result<(), PlanError> {
    if schema == "howdah" || schema.starts_with(ShardSchema::PREFIX) {
        return refuse(format!("schema \"{schema}\" is internal to Howdah"), "Name the table in its own schema.");
    }
    Ok(())
}

/// The position of a distributed table's key among its columns.
fn key_column(table: &Relation, number: i16) -> Result<usize, SqlError> {
    let lost =
        || SqlError::raised(SqlState::INTERNAL_ERROR, format!("table \"{}\" has lost its shard key", table.name));
    table.column_numbered(number).ok_or_else(lost)
}

fn refuse<T>(what: impl Into<String>, hint: impl Into<String>) -> Result<T, PlanError> {
    Err(SqlError::unsupported(what, hint).into())
}

/// Quotes a name unless it plainly needs no quotes, which keeps `EXPLAIN` readable.
fn identifier(name: &str) -> String {
    let is_simple = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_bare = is_simple
        && pg_query::scan_tokens(name)
            .is_ok_and(|tokens| matches!(tokens[..], [only] if only.token() == pg_query::protobuf::Token::Ident));
    if is_bare { name.to_owned() } else { howdah_common::quote::identifier(name) }
}
