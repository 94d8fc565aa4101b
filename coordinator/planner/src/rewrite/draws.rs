//! Lets `currval` and `lastval` find what the session drew on a connection that it has since given up.

use crate::analysis::{Query, calls};
use crate::syntax::splice::Edits;
use crate::syntax::tree;
use pg_query::NodeEnum;

pub fn redirect(query: &Query, edits: &mut Edits) {
    tree::walk(&query.statement.node, &mut |node| {
        if let NodeEnum::FuncCall(call) = node
            && let Some(name @ ("currval" | "lastval")) = calls::builtin(call, query.context.facts)
        {
            edits.replace(query.statement.tokens.name(call.location, call.funcname.len()), format!("howdah.{name}"));
        }
        true
    });
}
