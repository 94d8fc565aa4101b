//! Finds what a statement's conditions say about the rows of one item.

use crate::analysis::{ItemId, Meaning, Query, Test, calls};
use crate::plan::Sql;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, BoolExprType, NullTestType};

/// A test of one item's columns. The rows that fail it can be dropped as they are read.
pub enum Restriction<'a> {
    Test(&'a NodeEnum),
    All(Vec<Restriction<'a>>),
    Any(Vec<Restriction<'a>>),
}

impl<'a> Restriction<'a> {
    /// One for each condition that implies any.
    pub fn of(query: &Query<'a>, item: ItemId) -> Vec<Self> {
        let own = &query.items[item];
        let applicable =
            query.conditions.iter().enumerate().filter(|(_, it)| it.level == own.level && it.filters.contains(&item));
        let implied = applicable.filter_map(|(index, condition)| match condition.test {
            Test::Expression(node) => Self::implied(query, item, node, query.sees_padding(index, item)),
            Test::Using(..) => None,
        });
        implied.collect()
    }

    /// Dropping a row below an outer join adds a row of NULLs, which the condition must then drop too.
    fn implied(query: &Query<'a>, item: ItemId, node: &'a NodeEnum, sees_padding: bool) -> Option<Self> {
        let is_foreign = |inner: &NodeEnum| match (inner, query.meaning(inner)) {
            (_, Some(Meaning::Column(var))) => var.item != item,
            (inner, _) => matches!(inner, NodeEnum::ColumnRef(_) | NodeEnum::SubLink(_)),
        };
        if !tree::contains(node, is_foreign) {
            let is_safe = query.traits_of(node).is_repeatable() && (!sees_padding || rejects_nulls(query, node));
            return is_safe.then_some(Restriction::Test(node));
        }
        let NodeEnum::BoolExpr(logic) = node else { return None };
        let operands = nodes(&logic.args).map(|operand| Self::implied(query, item, operand, sees_padding));
        match logic.boolop() {
            BoolExprType::AndExpr => {
                let known: Vec<_> = operands.flatten().collect();
                (!known.is_empty()).then_some(Restriction::All(known))
            }
            BoolExprType::OrExpr => operands.collect::<Option<_>>().map(Restriction::Any),
            _ => None,
        }
    }

    /// Those of an item, each in parentheses. `name` gives the SQL for one of its columns.
    pub fn render_all(query: &Query, item: ItemId, edits: &Edits, name: &dyn Fn(usize) -> String) -> Vec<Sql> {
        Restriction::of(query, item).iter().filter_map(|it| it.render(query, edits, name)).collect()
    }

    fn render(&self, query: &Query, edits: &Edits, name: &dyn Fn(usize) -> String) -> Option<Sql> {
        let join = |parts: &[Restriction], operator| {
            let parts: Option<Vec<_>> = parts.iter().map(|part| part.render(query, edits, name)).collect();
            Some(Sql::join(parts?, operator))
        };
        let inner = match self {
            Restriction::All(parts) => join(parts, " AND ")?,
            Restriction::Any(parts) => join(parts, " OR ")?,
            Restriction::Test(node) => {
                let whole = query.statement.expression(node)?;
                let mut edits = edits.within(whole.clone());
                for reference in query.references_in(node) {
                    let Meaning::Column(var) = reference.meaning else { return None };
                    edits.replace(query.span_of(reference), name(var.column));
                }
                edits.render(whole)
            }
        };
        Some(sql!["(", inner, ")"])
    }
}

/// Whether a condition is certainly not true when all its columns are NULL.
fn rejects_nulls(query: &Query, node: &NodeEnum) -> bool {
    let is_column = |side| matches!(child(side), Some(NodeEnum::ColumnRef(_)));
    match node {
        NodeEnum::ColumnRef(_) => true,
        NodeEnum::NullTest(test) => test.nulltesttype() == NullTestType::IsNotNull && is_column(&test.arg),
        NodeEnum::BoolExpr(logic) => match logic.boolop() {
            BoolExprType::AndExpr => nodes(&logic.args).any(|operand| rejects_nulls(query, operand)),
            BoolExprType::OrExpr => nodes(&logic.args).all(|operand| rejects_nulls(query, operand)),
            _ => false,
        },
        NodeEnum::AExpr(test) => {
            let name = crate::facts::Name::from_parts(&tree::strings(&test.name));
            let compares = ["=", "<>", "<", "<=", ">", ">=", "~~", "~~*"].contains(&&*name.name)
                && calls::is_standard(&name, query.context.facts);
            match test.kind() {
                // Under `transform_null_equals`, `a = NULL` is a test for NULL.
                _ if [&test.lexpr, &test.rexpr].into_iter().filter_map(child).any(tree::is_null) => false,
                AExprKind::AexprOp => compares && (is_column(&test.lexpr) || is_column(&test.rexpr)),
                AExprKind::AexprIn | AExprKind::AexprOpAny | AExprKind::AexprLike | AExprKind::AexprIlike => {
                    compares && is_column(&test.lexpr)
                }
                AExprKind::AexprBetween => is_column(&test.lexpr),
                _ => false,
            }
        }
        _ => false,
    }
}
