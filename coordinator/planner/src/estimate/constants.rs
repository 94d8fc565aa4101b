//! Reads roughly what value a constant expression has.

use crate::plan::Parameter;
use crate::syntax::tree::{self, child, nodes, strings};
use howdah_common::statistics;
use pg_query::NodeEnum;
use pg_query::protobuf::{TypeName, a_const::Val};

/// Each unit of an interval with its seconds, and with the modifier that `interval '1' unit` has.
const UNITS: [(&str, f64, i32); 7] = [
    ("year", 31_557_600.0, 1 << 2),
    ("mon", 2_629_800.0, 1 << 1),
    ("week", 604_800.0, 0),
    ("day", 86_400.0, 1 << 3),
    ("hour", 3600.0, 1 << 10),
    ("min", 60.0, 1 << 11),
    ("sec", 1.0, 1 << 12),
];

/// The text of a literal, under any casts.
pub fn literal(node: &NodeEnum, examples: &[Parameter]) -> Option<String> {
    match (node, tree::constant(node)) {
        (NodeEnum::TypeCast(cast), _) => literal(child(&cast.arg)?, examples),
        (NodeEnum::ParamRef(parameter), _) => {
            let example = examples.get(usize::try_from(parameter.number - 1).ok()?)?;
            String::from_utf8(example.value.as_deref()?.to_vec()).ok()
        }
        (_, Some(Val::Ival(number))) => Some(number.ival.to_string()),
        (_, Some(Val::Fval(number))) => Some(number.fval.clone()),
        (_, Some(Val::Sval(text))) => Some(text.sval.clone()),
        _ => None,
    }
}

/// The [`statistics::position`] of a literal, or of a sum or a difference of them.
pub fn position(node: &NodeEnum, examples: &[Parameter]) -> Option<f64> {
    match node {
        NodeEnum::TypeCast(cast) if cast.type_name.as_ref().is_some_and(is_interval) => {
            seconds(&literal(node, examples)?, cast.type_name.as_ref()?)
        }
        NodeEnum::AExpr(sum) => {
            let (left, right) = (position(child(&sum.lexpr)?, examples)?, position(child(&sum.rexpr)?, examples)?);
            match strings(&sum.name)[..] {
                ["+"] => Some(left + right),
                ["-"] => Some(left - right),
                _ => None,
            }
        }
        _ => statistics::position(&literal(node, examples)?),
    }
}

fn is_interval(name: &TypeName) -> bool {
    strings(&name.names).last() == Some(&"interval")
}

fn seconds(text: &str, name: &TypeName) -> Option<f64> {
    let (count, unit) = text.trim().split_once(' ').unwrap_or((text, ""));
    let modifier = nodes(&name.typmods).next().and_then(|node| literal(node, &[]));
    let is_meant = |&(start, _, mask): &(&str, f64, i32)| unit.starts_with(start) || modifier == Some(mask.to_string());
    Some(statistics::position(count)? * UNITS.into_iter().find(is_meant)?.1).filter(|seconds| seconds.is_finite())
}
