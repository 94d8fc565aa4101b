//! Turns SQL and a catalog into a distributed plan. It does no I/O.
//!
//! A statement is parsed (`syntax`), its names are resolved (`analysis`), and what it leaves implicit is spelled out
//! (`expand`). `locality` then finds the shards that it needs, and the first of the `rungs` that can do it right plans it.

mod analysis;
mod consulted;
mod copy;
mod display;
mod estimate;
mod expand;
mod facts;
mod firing;
pub mod hash;
mod hiding;
pub mod indexed;
pub mod lift;
pub mod local;
mod locality;
pub mod ordinal;
pub mod plan;
mod procedures;
mod provisions;
mod rewrite;
mod rungs;
pub mod skipping;
mod syntax;

pub use consulted::{Consulted, Consulting};
pub use copy::{CopyDefault, CopyIn, CopyKey, CopyPlan, plan_copy};
pub use facts::{CodeEffects, FACTS_SQL, Facts, Needs};
pub use firing::Firings;
pub use lift::{Lifting, Shape};
pub use procedures::plan_call;
pub use provisions::Provision;
pub use rewrite::clock::block_reads_clock;
pub use syntax::statement::{ParseError, Statement, parse};

use facts::{Name, Relation, Request};
use howdah_common::catalog::{Database, ShardSchema};
use howdah_common::error::{SqlError, SqlState};
use howdah_common::ids::TableId;
use pg_query::NodeEnum;
use plan::{Command, Plan};
use std::borrow::Cow;
use std::collections::BTreeMap;

/// What a statement is planned against.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub facts: &'a Facts,
    pub database: &'a Database,
    /// The types that the home group gave the statement's parameters.
    pub parameter_types: &'a [u32],
    /// The literals that its parameters were lifted from, if any were. They guide estimates, and nothing else.
    pub examples: &'a [plan::Parameter],
    /// The session's values of the settings that the coordinator observes. Plans are cached under them.
    pub settings: &'a BTreeMap<&'static str, String>,
    /// Notes each use of [`Context::statistics`].
    pub consulting: &'a Consulting,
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

/// Views may multiply a statement's text. It may grow by this much.
const MAX_GROWTH: usize = 4 << 20;

/// Plans a query that the home group has found valid.
pub fn plan(statement: &Statement, context: &Context) -> Result<Plan, PlanError> {
    plan_text(statement, context, false)
}

/// Plans the query of a cursor that locks rows of one distributed table, and names that table. Each row ends with two
/// more columns, the hash of its key and its `ctid`. None for any other query.
pub fn plan_with_row_ids(statement: &Statement, context: &Context) -> Result<Option<(Plan, TableId)>, PlanError> {
    let Some((text, table)) = rungs::cursors::with_row_ids(&analysis::analyse(statement, *context)?) else {
        return Ok(None);
    };
    Ok(Some((plan_text(&reparse(&text)?, context, true)?, table)))
}

fn plan_text(statement: &Statement, context: &Context, is_derived: bool) -> Result<Plan, PlanError> {
    let command = match statement.node {
        NodeEnum::InsertStmt(_) => Command::Insert,
        NodeEnum::UpdateStmt(_) => Command::Update,
        NodeEnum::DeleteStmt(_) => Command::Delete,
        NodeEnum::MergeStmt(_) => Command::Merge,
        _ => Command::Select,
    };
    let own_parameters = context.parameter_types.len();
    let supplies = rewrite::Supplies::new(own_parameters);
    let mut types = context.parameter_types.to_vec();
    let mut current = Cow::Borrowed(statement);
    loop {
        let parameter_types = &types.clone();
        let query = analysis::analyse(&current, Context { parameter_types, ..*context })?;
        let Some(expanded) = expand::step(&query, &supplies, &mut types)? else {
            let (step, indexed) = rungs::global_index::plan(&query, &supplies, is_derived)?;
            rewrite::code::check_visitors(&query, indexed.as_ref())?;
            let firings = Firings::of(&query)?;
            // A look-up that is of no use begins the statement again.
            let indexed = indexed.filter(|it| firings.before.is_empty() || matches!(it, indexed::Indexed::Upsert(_)));
            let changes_indexes = rungs::global_index::changes_indexes(&query);
            let is_hidden = rewrite::hides_rows(&query) || query.effects.reads_metadata || query.effects.reads_activity;
            let is_delegated = matches!(step, plan::Step::IfOneShard { .. });
            let is_plain = query.sharded().next().is_none()
                && !is_delegated
                && query.effects.reference_targets.is_empty()
                && !is_hidden;
            let mut effects = plan::Effects { changes_indexes, firings, ..query.effects.clone() };
            rewrite::code::settle(&query, &supplies, &mut effects)?;
            effects.locks_rows |= supplies.has_stages();
            return Ok(Plan {
                step,
                indexed: indexed.map(Box::new),
                command,
                supplied: supplies.into_list(),
                own_parameters,
                is_plain,
                effects,
            });
        };
        // Defaults are repeated in each row, so they may grow it in proportion.
        if expanded.text.len() > MAX_GROWTH + 64 * statement.text.len() {
            return Err(too_complex());
        }
        current = Cow::Owned(expanded);
    }
}

/// Parses text that the planner has put together.
fn reparse(text: &str) -> Result<Statement, PlanError> {
    Statement::parse_one(text).or_else(|error| match error {
        ParseError::TooComplex => Err(too_complex()),
        ParseError::Syntax(cause) => {
            refuse(format!("cannot rewrite this statement: {cause}"), "Write it in a simpler form.")
        }
    })
}

fn too_complex() -> PlanError {
    SqlError::raised(SqlState::STATEMENT_TOO_COMPLEX, "the statement is too complex once its views are expanded").into()
}

impl<'a> Context<'a> {
    /// Empty if it has no value.
    pub fn setting(&self, name: &str) -> &'a str {
        self.settings.get(name).map_or("", String::as_str)
    }

    fn parameter_type(&self, parameter: &pg_query::protobuf::ParamRef) -> Option<u32> {
        self.parameter_types.get(usize::try_from(parameter.number).ok()?.checked_sub(1)?).copied()
    }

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

/// The position of a distributed table's key among its columns. Any stored column stands in for a single-shard table's.
fn key_column(table: &Relation, number: i16) -> Result<usize, SqlError> {
    let lost =
        || SqlError::raised(SqlState::INTERNAL_ERROR, format!("table \"{}\" has lost its shard key", table.name));
    let found =
        if number == 0 { table.columns.iter().position(|it| !it.generated) } else { table.column_numbered(number) };
    found.ok_or_else(lost)
}

fn refuse<T>(what: impl Into<String>, hint: impl Into<String>) -> Result<T, PlanError> {
    Err(SqlError::unsupported(what, hint).into())
}

/// Quotes a name unless it plainly needs no quotes, which keeps `EXPLAIN` readable.
fn identifier(name: &str) -> String {
    let is_simple = name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_'));
    let is_bare = is_simple
        && syntax::tokens::scan(name)
            .is_ok_and(|tokens| matches!(tokens[..], [only] if only.token() == pg_query::protobuf::Token::Ident));
    if is_bare { name.to_owned() } else { howdah_common::quote::identifier(name) }
}
