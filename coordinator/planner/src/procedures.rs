//! Plans `CALL` as the query that calls a function of the same name.

use crate::plan::{Access, Command, Fragment, Part, Plan, Sql, Step, Target};
use crate::{Context, PlanError, Statement, reparse};
use pg_query::NodeEnum;

/// None if the home group can run it unchanged, or it is no `CALL`.
pub fn plan_call(statement: &Statement, context: &Context) -> Result<Option<Plan>, PlanError> {
    if !matches!(statement.node, NodeEnum::CallStmt(_)) {
        return Ok(None);
    }
    let query = reparse(&format!("SELECT {}", statement.slice(1..statement.span().end)))?;
    let mut plan = crate::plan(&query, context)?;
    let effects = &plan.effects;
    let asks_about_cluster = effects.code.reads_session || effects.reads_activity || effects.reads_metadata;
    let needs_plan =
        effects.administers || effects.code.changes_roles.is_some() || asks_about_cluster || !plan.supplied.is_empty();
    match &mut plan.step {
        Step::IfOneShard { sql, .. } => restore_keyword(sql),
        Step::Run(Fragment { sql, access, target: Target::Home, .. }) if needs_plan => {
            restore_keyword(sql);
            *access = Access::TopLevelWrite;
        }
        _ => return Ok(None),
    }
    plan.effects.opaque = true;
    Ok(Some(Plan { command: Command::Call, ..plan }))
}

fn restore_keyword(sql: &mut Sql) {
    if let Some(Part::Text(text)) = sql.0.first_mut() {
        *text = text.replacen("SELECT", "CALL", 1);
    }
}
