//! Recognises the PostGIS tests that are false unless the boxes of two geometries meet.

use crate::analysis::{Query, calls};
use crate::facts::Name;
use crate::syntax::tree::{child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::AExprKind;

const RELATIONS: [&str; 9] = [
    "st_contains",
    "st_containsproperly",
    "st_coveredby",
    "st_covers",
    "st_crosses",
    "st_intersects",
    "st_overlaps",
    "st_touches",
    "st_within",
];

/// It says nothing unless both operands are geometries.
#[derive(Clone, Copy)]
pub struct Overlap<'a> {
    pub operands: [&'a NodeEnum; 2],
    pub kind: OverlapKind<'a>,
}

#[derive(Clone, Copy)]
pub enum OverlapKind<'a> {
    /// `&&`
    Boxes,
    /// A test of the shapes themselves, such as `ST_Intersects`.
    Relation,
    /// `ST_DWithin`, whose boxes need only come within this distance.
    Within(&'a NodeEnum),
}

impl<'a> Overlap<'a> {
    pub fn of(query: &Query, node: &'a NodeEnum) -> Option<Self> {
        let facts = query.context.facts;
        let (operands, kind) = match node {
            NodeEnum::AExpr(test) if test.kind() == AExprKind::AexprOp && strings(&test.name) == ["&&"] => {
                calls::is_standard(&Name::new("", "&&"), facts).then_some(())?;
                ([child(&test.lexpr)?, child(&test.rexpr)?], OverlapKind::Boxes)
            }
            NodeEnum::FuncCall(call) => {
                let found = match (strings(&call.funcname).pop()?, &nodes(&call.args).collect::<Vec<_>>()[..]) {
                    (name, &[a, b]) if RELATIONS.contains(&name) => ([a, b], OverlapKind::Relation),
                    ("st_dwithin", &[a, b, distance]) => ([a, b], OverlapKind::Within(distance)),
                    _ => return None,
                };
                let mut overloads = calls::overloads(call, facts).peekable();
                let is_postgis = overloads.peek().is_some()
                    && overloads.all(|function| function.extension.as_deref() == Some("postgis"));
                let is_named = nodes(&call.args).any(|argument| matches!(argument, NodeEnum::NamedArgExpr(_)));
                (is_postgis && !is_named).then_some(found)?
            }
            _ => return None,
        };
        Some(Overlap { operands, kind })
    }

    pub fn distance(self) -> Option<&'a NodeEnum> {
        if let OverlapKind::Within(distance) = self.kind { Some(distance) } else { None }
    }
}
