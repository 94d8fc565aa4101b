//! Turns `nextval` in rows for a distributed table into parameters, because only the home group has sequences.

use crate::analysis::{Query, calls};
use crate::facts::{Name, RelationKind, Request};
use crate::hash::oid;
use crate::plan::Supplied;
use crate::rewrite::Supplies;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, child, nodes};
use crate::{PlanError, Statement};
use pg_query::NodeEnum;
use std::collections::HashMap;

/// Beyond this many parameters the home group evaluates the rows instead. The protocol allows 65,535.
const MAX_PARAMETERS: usize = 30_000;

pub fn supply(query: &Query, supplies: &Supplies, types: &mut Vec<u32>, edits: &mut Edits) -> Result<(), PlanError> {
    let mut found = Vec::new();
    for (level, write) in query.writes().filter(|(_, write)| query.as_sharded(write.target).is_some()) {
        let Some(NodeEnum::InsertStmt(insert)) = query.levels[level].node else { continue };
        let has_fixed_rows = write.source.is_some_and(|source| !query.levels[source].traits.returns_set);
        let rows = tree::inserted_values(insert).filter(|_| has_fixed_rows).into_iter().flat_map(tree::rows);
        for item in rows.flat_map(nodes) {
            tree::walk(item, &mut |node| {
                if let NodeEnum::FuncCall(call) = node
                    && calls::builtin(call, query.context.facts) == Some("nextval")
                {
                    found.extend(nodes(&call.args).next().and_then(sequence_text).map(|text| (&**call, text)));
                }
                // Only these always evaluate their operands.
                matches!(node, NodeEnum::FuncCall(_) | NodeEnum::AExpr(_) | NodeEnum::TypeCast(_))
            });
        }
    }
    let mut request = Request::default();
    let mut sequences = HashMap::new();
    for (_, text) in &found {
        if !sequences.contains_key(text) {
            let named = sequence_name(text).map(|name| query.context.relation(name, &mut request)).transpose()?;
            sequences.insert(*text, named.flatten().filter(|relation| relation.kind == RelationKind::Sequence));
        }
    }
    request.check()?;
    if types.len() + found.len() > MAX_PARAMETERS {
        return Ok(());
    }
    for (call, text) in found {
        if let Some(sequence) = sequences[text] {
            let index = supplies.parameter(Supplied::NextValue { sequence: sequence.id.0 });
            types.push(oid::INT8);
            edits.replace(query.statement.call(call), format!("${}", index + 1));
        }
    }
    Ok(())
}

fn sequence_text(argument: &NodeEnum) -> Option<&str> {
    match argument {
        NodeEnum::TypeCast(cast) if calls::type_name(cast.type_name.as_ref()?).name == "regclass" => {
            tree::string_constant(child(&cast.arg)?)
        }
        _ => tree::string_constant(argument),
    }
}

fn sequence_name(text: &str) -> Option<Name> {
    let NodeEnum::SelectStmt(select) = Statement::parse_one(&format!("TABLE {text}")).ok()?.node else { return None };
    let NodeEnum::RangeVar(named) = nodes(&select.from_clause).next()? else { return None };
    Some(Name::new(&named.schemaname, &named.relname))
}
