//! Gives every group the same `now()`.

use super::{Supplies, keep_label};
use crate::analysis::{Query, analyse, calls, labels};
use crate::facts::Facts;
use crate::hash::oid;
use crate::plan::{Part, Supplied};
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use crate::{Context, PlanError, Statement, local};
use pg_query::NodeEnum;
use pg_query::protobuf::{SqlValueFunctionOp, Token};

/// The time that a node reads and, unless it is `timestamptz`, the type that it gives it.
pub fn reading(node: &NodeEnum, facts: &Facts) -> Option<(Supplied, Option<String>)> {
    use SqlValueFunctionOp::*;
    let value = match node {
        NodeEnum::FuncCall(call) if call.args.is_empty() => {
            return match calls::builtin(call, facts)? {
                "now" | "transaction_timestamp" => Some((Supplied::TransactionTime, None)),
                "statement_timestamp" => Some((Supplied::StatementTime, None)),
                _ => None,
            };
        }
        NodeEnum::SqlvalueFunction(value) => value,
        _ => return None,
    };
    let name = match value.op() {
        SvfopCurrentTimestamp => return Some((Supplied::TransactionTime, None)),
        SvfopCurrentTimestampN => "timestamptz",
        SvfopCurrentDate => "date",
        SvfopCurrentTime | SvfopCurrentTimeN => "timetz",
        SvfopLocaltime | SvfopLocaltimeN => "time",
        SvfopLocaltimestamp | SvfopLocaltimestampN => "timestamp",
        _ => return None,
    };
    let precision = if value.typmod >= 0 { format!("({})", value.typmod) } else { String::new() };
    Some((Supplied::TransactionTime, Some(format!("pg_catalog.{name}{precision}"))))
}

/// A default for the home group to evaluate, once the executor has shared the transaction's time.
pub fn with_shared_time(default: &str, context: &Context) -> Result<String, PlanError> {
    let statement = crate::reparse(&format!("VALUES ({default})"))?;
    let mut edits = Edits::new(&statement);
    supply(&analyse(&statement, *context)?, &Supplies::new(0), &mut edits);
    Ok(local::template(&edits.render(1..statement.span().end), &["howdah.now()".into()]))
}

pub fn supply(query: &Query, supplies: &Supplies, edits: &mut Edits) {
    let (statement, facts) = (query.statement, query.context.facts);
    let is_distributed = query.sharded().next().is_some();
    let time = |supplied| {
        let own = if supplied == Supplied::TransactionTime { "now" } else { "statement_timestamp" };
        sql!["coalesce(", Part::Parameter(supplies.parameter(supplied)), format!(", pg_catalog.{own}())")]
    };
    let span_of = |node: &NodeEnum| match node {
        NodeEnum::FuncCall(call) => Some(statement.call(call)),
        _ => {
            let start = statement.tokens.at(tree::location(node)?);
            let has_precision = statement.tokens.kind(start + 1) == Token::Ascii40;
            Some(start..if has_precision { statement.tokens.after(start + 1) } else { start + 1 })
        }
    };
    tree::walk(&statement.node, &mut |node| {
        let supplies_statement = is_distributed && !query.effects.code.reads_session;
        let read = reading(node, facts).filter(|(time, _)| supplies_statement || *time == Supplied::TransactionTime);
        if let (Some((supplied, cast)), Some(span), Some(location)) = (read, span_of(node), tree::location(node)) {
            edits.replace(
                span,
                cast.map_or_else(|| time(supplied), |it| sql!["CAST(", time(supplied), " AS ", it, ")"]),
            );
            keep_label(query, location, edits);
        }
        match node {
            // `timestamp 'now'` has no room for an expression, so only the forms with a cast are changed.
            NodeEnum::TypeCast(cast) if is_distributed && cast.location >= 0 => {
                let to = cast.type_name.as_ref().and_then(|name| facts.types.get(&calls::type_name(name)));
                let is_time = to.is_some_and(|to| [oid::TIMESTAMP, oid::TIMESTAMPTZ, oid::DATE].contains(&to.id));
                let says_now =
                    |it: &&NodeEnum| tree::string_constant(it).is_some_and(|it| it.eq_ignore_ascii_case("now"));
                if let Some(span) = child(&cast.arg).filter(says_now).filter(|_| is_time).and_then(span_of) {
                    edits.replace(span, time(Supplied::TransactionTime));
                    keep_label(query, cast.location, edits);
                }
            }
            // In `FROM` it also names its column.
            NodeEnum::RangeFunction(from) if from.alias.is_none() && !from.is_rowsfrom && !from.ordinality => {
                let call = nodes(&from.functions).find_map(|pair| match pair {
                    NodeEnum::List(pair) => nodes(&pair.items).next().filter(|call| reading(call, facts).is_some()),
                    _ => None,
                });
                if let Some((span, (name, _))) =
                    call.and_then(|call| span_of(call).zip(labels::implied(call, &|_| None)))
                {
                    edits.label(&span, name);
                }
            }
            _ => {}
        }
        true
    });
}

/// Whether a `DO` block has `now()` or one of its kin in its own text.
pub fn block_reads_clock(block: &Statement) -> bool {
    let mut words = block.text.split(|letter: char| !letter.is_alphanumeric() && letter != '_' && letter != '(');
    let names = ["now(", "transaction_timestamp(", "current_date", "current_time", "localtime"];
    words.any(|word| names.iter().any(|name| word.to_ascii_lowercase().contains(name)))
}
