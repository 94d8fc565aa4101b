//! A statement that names no distributed table, and calls declared functions, runs on the shard of their arguments.

use crate::analysis::{Placement, Query};
use crate::facts::Delegation;
use crate::local::calls;
use crate::locality::pins::{Pin, Pinner};
use crate::plan::Step;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;

/// None leaves it to the home group, whose guards refuse the functions.
pub fn plan(query: &Query, edits: &Edits) -> Option<Step> {
    let delegated = calls::delegated(query);
    let (_, first) = delegated.first()?;
    let (colocation, key) = (first.colocation, first.key.as_ref()?);
    let shards = query.context.database.colocations.get(&colocation)?;
    let is_portable =
        query.tables().all(|(_, it)| it.placement == Placement::Reference && !it.is_target && !it.is_locked);
    if !is_portable || query.traits().needs_home {
        return None;
    }
    let pinner = Pinner { query, edits };
    let routed = delegated.iter().filter(|(_, it)| it.colocation == colocation && shards.shards.len() > 1);
    let pins: Vec<_> = routed.filter_map(|(call, it)| pinner.stored(routing_argument(call, it)?, key)).collect();
    if pins.is_empty() && shards.shards.len() > 1 {
        return None;
    }
    let mut edits = edits.clone();
    calls::name_copies(query, colocation, &mut edits);
    Some(Step::IfOneShard {
        colocation,
        keys: pins.into_iter().collect::<Pin>().without_repeats().located(key, &shards.layout),
        sql: edits.render_all(),
        inputs: Vec::new(),
        otherwise: Box::new(Step::Refuse {
            what: "the distributed functions in this statement need different shards".into(),
            hint: "Call each in a statement of its own.".into(),
        }),
    })
}

fn routing_argument<'a>(call: &'a FuncCall, delegation: &Delegation) -> Option<&'a NodeEnum> {
    let wanted = delegation.argument.as_ref()?;
    nodes(&call.args).enumerate().find_map(|(position, argument)| match argument {
        NodeEnum::NamedArgExpr(named) => child(&named.arg).filter(|_| named.name == wanted.name),
        _ => (position == wanted.position).then_some(argument),
    })
}
