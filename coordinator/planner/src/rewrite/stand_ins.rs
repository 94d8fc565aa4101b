//! Replaces built-in functions that answer for one backend by those of the same names in the schema `howdah`.

use crate::analysis::{Query, calls};
use crate::provisions::calls_in;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;

/// Theirs find what the session drew on a connection that it has since given up.
const DRAWS: [&str; 2] = ["currval", "lastval"];

fn may_be_durability(name: &NodeEnum) -> bool {
    match name {
        NodeEnum::TypeCast(cast) => tree::child(&cast.arg).is_none_or(may_be_durability),
        _ => tree::string_constant(name).is_none_or(|name| name.eq_ignore_ascii_case("synchronous_commit")),
    }
}

/// Whether it is one of the extension's functions that run their arguments as SQL.
fn is_crosstab(call: &FuncCall, query: &Query) -> bool {
    tree::strings(&call.funcname).pop().is_some_and(|name| name.starts_with("crosstab"))
        && calls::overloads(call, query.context.facts)
            .any(|function| function.extension.as_deref() == Some("tablefunc"))
}

/// The call's name, if it has a stand-in.
fn replaced<'a>(call: &'a FuncCall, query: &Query) -> Option<&'a str> {
    let is_computed = |node: &NodeEnum| tree::string_constant(node).is_none() && !matches!(node, NodeEnum::ParamRef(_));
    calls::builtin(call, query.context.facts).filter(|&name| match name {
        "pg_backend_pid" | "pg_get_functiondef" | "pg_get_function_sqlbody" | "pg_get_viewdef" | "pg_get_ruledef" => {
            true
        }
        "ts_stat" | "ts_rewrite" => true,
        _ if name.contains("_to_xml") => !name.starts_with("cursor_"),
        "set_config" => nodes(&call.args).next().is_some_and(is_computed),
        "current_setting" => nodes(&call.args).next().is_some_and(may_be_durability),
        // It must agree with what the statement's code is told.
        "statement_timestamp" => query.effects.code.reads_session,
        _ => DRAWS.contains(&name) || calls::ON_OTHER_SESSIONS.contains(&name),
    })
}

/// Whether the statement's own text would give another answer.
pub fn are_needed(query: &Query) -> bool {
    let differs = |call| is_crosstab(call, query) || replaced(call, query).is_some_and(|name| !DRAWS.contains(&name));
    calls_in(query).into_iter().any(differs)
}

pub fn redirect(query: &Query, edits: &mut Edits) {
    for call in calls_in(query) {
        if let Some(name) = replaced(call, query) {
            edits.replace(query.statement.tokens.name(call.location, call.funcname.len()), format!("howdah.{name}"));
        } else if is_crosstab(call, query) {
            let tokens = &query.statement.tokens;
            for argument in tokens.items(tokens.name(call.location, call.funcname.len()).end) {
                edits.prepend(&argument, "howdah.dynamic_sql(");
                edits.append(&argument, ", howdah.search_path())");
            }
        }
    }
}
