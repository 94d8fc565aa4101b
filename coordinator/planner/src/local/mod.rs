//! Rewrites the functions, views and policies that name distributed tables, so that they can run on one shard.
//!
//! Whatever is left as it was still names a shell, whose guard refuses it when it runs. So a rewrite may always decline.

mod body;
pub(crate) mod calls;
mod confine;
mod definitions;

use crate::plan::{Part, Sql};
use crate::{Context, PlanError};
use howdah_common::catalog::ShardSchema;
use howdah_common::ids::{ColocationId, TableId};
use howdah_common::layout::Layout;
use serde::{Deserialize, Serialize};
use std::collections::HashSet;

/// `howdah.wanted_copies` puts a shard's lowest and highest position in place of these.
const SHARD_RANGE: &str = "BETWEEN howdah_shard_min AND howdah_shard_max";

#[derive(Deserialize)]
pub struct StoredCode {
    #[serde(flatten)]
    definition: Definition,
    /// The names of all declared functions.
    declared: Vec<String>,
}

#[derive(Deserialize)]
#[serde(tag = "kind", rename_all = "lowercase")]
enum Definition {
    Function(body::Function),
    /// It has no definition if its owner could not make the copies.
    View {
        definition: Option<String>,
    },
    Policy {
        table: String,
        using: Option<String>,
        check: Option<String>,
    },
}

#[derive(Serialize)]
pub struct LocalCode {
    colocation: ColocationId,
    /// A function's body, a view's query or a policy's clauses, with a shard's id and range left open.
    text: String,
    /// The position of the view's column that is a shard key.
    key: Option<usize>,
    below: Option<Below>,
    /// The function writes a table that has a global index.
    changes_indexes: bool,
}

/// Where a write to a view goes.
#[derive(Serialize)]
struct Below {
    table: TableId,
    /// For each of the view's columns, the number of the table's that it is.
    columns: Vec<Option<i16>>,
}

impl StoredCode {
    pub fn kind(&self) -> &'static str {
        match self.definition {
            Definition::Function(_) => "function",
            Definition::View { .. } => "view",
            Definition::Policy { .. } => "policy",
        }
    }
}

impl LocalCode {
    fn new(colocation: ColocationId, text: String) -> Self {
        LocalCode { colocation, text, key: None, below: None, changes_indexes: false }
    }
}

/// None if nothing in it can use a shard. `asked` has the requests for facts that have been answered: what they name
/// and the facts still lack does not exist yet, as a temporary table may not.
pub fn localise(code: &StoredCode, context: &Context, asked: &HashSet<String>) -> Result<Option<LocalCode>, PlanError> {
    let rewriter = Rewriter { context: *context, asked, declared: &code.declared };
    match &code.definition {
        Definition::Function(function) => rewriter.function(function),
        Definition::View { definition: None } => Ok(None),
        Definition::View { definition: Some(definition) } => rewriter.attempt(rewriter.view(definition)),
        Definition::Policy { table, using, check } => rewriter.attempt(rewriter.policy(table, [using, check])),
    }
}

struct Rewriter<'a> {
    context: Context<'a>,
    asked: &'a HashSet<String>,
    declared: &'a [String],
}

impl Rewriter<'_> {
    /// Turns every error but a new request for facts into a decline.
    fn attempt<T>(&self, outcome: Result<Option<T>, PlanError>) -> Result<Option<T>, PlanError> {
        match outcome {
            Err(PlanError::NeedFacts(request)) if !self.asked.contains(&request) => Err(PlanError::NeedFacts(request)),
            outcome => Ok(outcome.unwrap_or(None)),
        }
    }

    /// An append table gains shards as it is written, and they would have no copies.
    fn is_fixed(&self, colocation: ColocationId) -> bool {
        let found = self.context.database.colocations.get(&colocation);
        found.is_some_and(|found| !matches!(found.layout, Layout::Append { .. }))
    }
}

/// Writes SQL for any shard. `variables` has the text of each parameter.
pub(crate) fn template(sql: &Sql, variables: &[String]) -> String {
    let text = |part: &Part| match part {
        Part::ShardSchema(namespace) => format!("{}id_{namespace}", ShardSchema::PREFIX),
        Part::Parameter(index) if let Some(variable) = variables.get(*index) => variable.clone(),
        part => Sql::from(part.clone()).to_string(),
    };
    sql.0.iter().map(text).collect()
}
