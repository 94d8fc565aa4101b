//! Replaces built-in functions that answer for one backend by those of the same names in the schema `howdah`.

use crate::analysis::{Query, calls};
use crate::provisions::calls_in;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;

/// Theirs find what the session drew on a connection that it has since given up.
const DRAWS: [&str; 2] = ["currval", "lastval"];

/// The call's name, if it has a stand-in.
fn replaced<'a>(call: &'a FuncCall, query: &Query) -> Option<&'a str> {
    let is_computed = |node: &NodeEnum| tree::string_constant(node).is_none() && !matches!(node, NodeEnum::ParamRef(_));
    calls::builtin(call, query.context.facts).filter(|&name| match name {
        "pg_backend_pid" | "pg_get_functiondef" | "pg_get_function_sqlbody" => true,
        "set_config" => nodes(&call.args).next().is_some_and(is_computed),
        "current_setting" => nodes(&call.args).next().and_then(tree::string_constant) == Some("synchronous_commit"),
        // It must agree with what the statement's code is told.
        "statement_timestamp" => query.effects.code.reads_session,
        _ => DRAWS.contains(&name) || calls::ON_OTHER_SESSIONS.contains(&name),
    })
}

/// Whether the statement's own text would give another answer.
pub fn are_needed(query: &Query) -> bool {
    calls_in(query).into_iter().filter_map(|call| replaced(call, query)).any(|name| !DRAWS.contains(&name))
}

pub fn redirect(query: &Query, edits: &mut Edits) {
    for call in calls_in(query) {
        if let Some(name) = replaced(call, query) {
            edits.replace(query.statement.tokens.name(call.location, call.funcname.len()), format!("howdah.{name}"));
        }
    }
}
