//! Estimates the share of rows that pass a condition.

use super::{Estimates, constants};
use crate::analysis::{ItemId, LevelId, Test, Var};
use crate::locality::Restriction;
use crate::syntax::tree::{self, child, nodes, strings};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExpr, AExprKind, BoolExprType, NullTestType, SubLink, SubLinkType};
use std::collections::BTreeMap;

/// The shares that are assumed where statistics say nothing.
const EQUAL: f64 = 0.02;
const PATTERN: f64 = 0.05;
const RANGE: f64 = 0.1;
const UNKNOWN: f64 = 1.0 / 3.0;
const SUBQUERY: f64 = 0.5;
/// Of the pairs of rows that pass a function of both, such as a spatial test.
const PAIRING: f64 = 0.001;

/// The shares of a column's rows that lie below its bounds. The inner None is a bound whose value is unknown.
#[derive(Default)]
struct Bounds {
    lower: Option<Option<f64>>,
    upper: Option<Option<f64>>,
}

impl Bounds {
    fn share(&self) -> f64 {
        match (self.lower, self.upper) {
            (Some(Some(lower)), Some(Some(upper))) => (upper - lower).max(0.0),
            (Some(_), Some(_)) => RANGE,
            (Some(Some(lower)), None) => 1.0 - lower,
            (None, Some(Some(upper))) => upper,
            _ => UNKNOWN,
        }
    }
}

fn any(shares: impl Iterator<Item = f64>) -> f64 {
    1.0 - shares.map(|share| 1.0 - share).product::<f64>()
}

fn negated_if(is_negated: bool, share: f64) -> f64 {
    if is_negated { 1.0 - share } else { share }
}

/// In all of these, the columns of other levels than `level` count as unknown constants.
impl Estimates<'_, '_> {
    pub(super) fn of_restriction(&self, restriction: &Restriction) -> f64 {
        let level_of = |node| self.vars_in(Some(node)).first().map(|var| self.query.items[var.item].level);
        match restriction {
            Restriction::Test(node) => level_of(node).map_or(1.0, |level| self.of_node(node, level)),
            Restriction::Any(parts) => any(parts.iter().map(|part| self.of_restriction(part))),
            Restriction::All(parts) => {
                let (mut tests, mut level, mut share) = (Vec::new(), None, 1.0);
                for part in parts {
                    match part {
                        Restriction::Test(node) if let Some(own) = level_of(node) => {
                            level = Some(own);
                            tests.push(Test::Expression(node));
                        }
                        other => share *= self.of_restriction(other),
                    }
                }
                share * level.map_or(1.0, |level| self.of_tests(&tests, level))
            }
        }
    }

    /// Of all the tests together. Those on the same columns are not independent.
    pub(super) fn of_tests(&self, tests: &[Test], level: LevelId) -> f64 {
        let mut share = 1.0;
        let mut ranges: BTreeMap<Var, Bounds> = BTreeMap::new();
        let mut joins: BTreeMap<[ItemId; 2], Vec<f64>> = BTreeMap::new();
        for &test in tests {
            if let Some((a, b)) = self.joined_columns(test, level) {
                let pair = [a.item.min(b.item), a.item.max(b.item)];
                joins.entry(pair).or_default().push(1.0 / self.distinct(a).max(self.distinct(b)));
            } else if let Test::Expression(node) = test
                && self.add_bounds(node, level, &mut ranges).is_none()
            {
                share *= self.of_one(node, level);
            }
        }
        for (pair, shares) in joins {
            // Several equalities are likely to be one foreign key.
            let of_key = shares.iter().fold(1.0 / self.stored(pair[0]).min(self.stored(pair[1])), |a, &b| a.min(b));
            share *= shares.iter().product::<f64>().max(of_key);
        }
        (share * ranges.values().map(Bounds::share).product::<f64>()).clamp(0.0, 1.0)
    }

    pub(super) fn of_node(&self, node: &NodeEnum, level: LevelId) -> f64 {
        self.of_tests(&[Test::Expression(node)], level)
    }

    fn own_column(&self, node: &NodeEnum, level: LevelId) -> Option<Var> {
        self.query.var(node).filter(|var| self.query.items[var.item].level == level)
    }

    fn own_items(&self, node: &NodeEnum, level: LevelId) -> Vec<ItemId> {
        let mut items: Vec<_> = self.vars_in(Some(node)).iter().map(|var| var.item).collect();
        items.retain(|&item| self.query.items[item].level == level);
        items.sort_unstable();
        items.dedup();
        items
    }

    fn joined_columns(&self, test: Test, level: LevelId) -> Option<(Var, Var)> {
        let (a, b) = match test {
            Test::Using(left, right) => (left, right),
            Test::Expression(NodeEnum::AExpr(test)) if test.kind() == AExprKind::AexprOp && symbol(test) == "=" => {
                (self.own_column(child(&test.lexpr)?, level)?, self.own_column(child(&test.rexpr)?, level)?)
            }
            Test::Expression(_) => return None,
        };
        (a.item != b.item).then_some((a, b))
    }

    /// None unless it compares a column's order with constants.
    fn add_bounds(&self, node: &NodeEnum, level: LevelId, ranges: &mut BTreeMap<Var, Bounds>) -> Option<()> {
        let NodeEnum::AExpr(test) = node else { return None };
        let (left, right) = (child(&test.lexpr)?, child(&test.rexpr)?);
        let is_turned = self.own_column(left, level).is_none();
        let (column, value) = if is_turned { (right, left) } else { (left, right) };
        let var = self.own_column(column, level).filter(|_| self.own_items(value, level).is_empty())?;
        let (lower, upper) = match (test.kind(), symbol(test), value) {
            (AExprKind::AexprBetween, _, NodeEnum::List(ends)) => {
                (nodes(&ends.items).next(), nodes(&ends.items).nth(1))
            }
            (AExprKind::AexprOp, order @ ("<" | "<=" | ">" | ">="), _) if order.starts_with('<') == is_turned => {
                (Some(value), None)
            }
            (AExprKind::AexprOp, "<" | "<=" | ">" | ">=", _) => (None, Some(value)),
            _ => return None,
        };
        let below =
            |value| self.statistics(var)?.fraction_below(constants::position(value, self.query.context.examples)?);
        let bounds = ranges.entry(var).or_default();
        (bounds.lower, bounds.upper) = (lower.map(below).or(bounds.lower), upper.map(below).or(bounds.upper));
        Some(())
    }

    fn of_one(&self, node: &NodeEnum, level: LevelId) -> f64 {
        match node {
            NodeEnum::BoolExpr(logic) => match logic.boolop() {
                BoolExprType::OrExpr => any(nodes(&logic.args).map(|operand| self.of_node(operand, level))),
                operator => {
                    let operands: Vec<_> = nodes(&logic.args).map(Test::Expression).collect();
                    let share = self.of_tests(&operands, level);
                    // Two estimates that each keep every row do not prove that their difference is empty.
                    if operator == BoolExprType::NotExpr { (1.0 - share).max(RANGE) } else { share }
                }
            },
            NodeEnum::NullTest(test) => {
                let var = child(&test.arg).and_then(|node| self.own_column(node, level));
                let is_padded = var.is_some_and(|var| self.query.items[var.item].nullable_from.is_some());
                let measured = var.and_then(|var| self.statistics(var)).map_or(RANGE, |it| it.null_fraction);
                negated_if(test.nulltesttype() == NullTestType::IsNotNull, if is_padded { SUBQUERY } else { measured })
            }
            NodeEnum::SubLink(link) => self.of_membership(link, level).unwrap_or(SUBQUERY),
            NodeEnum::AExpr(test) if let Some(share) = self.of_comparison(test, level) => share,
            _ if self.own_items(node, level).len() > 1 => PAIRING,
            _ => UNKNOWN,
        }
    }

    fn of_comparison(&self, test: &AExpr, level: LevelId) -> Option<f64> {
        use AExprKind::{AexprBetween, AexprDistinct, AexprIlike, AexprIn, AexprLike, AexprNotDistinct};
        use AExprKind::{AexprOp, AexprOpAny, AexprSimilar};
        let (left, right) = (child(&test.lexpr)?, child(&test.rexpr)?);
        let is_negated = ["<>", "!~", "!~*", "!~~", "!~~*"].contains(&symbol(test)) || test.kind() == AexprDistinct;
        let share = match (test.kind(), symbol(test), right) {
            (AexprIn, _, NodeEnum::List(list)) => {
                nodes(&list.items).map(|item| self.of_equality(left, item, level)).sum::<f64>().min(1.0)
            }
            (AexprOpAny, "=", _) => (self.of_equality(left, right, level) / RANGE).min(SUBQUERY),
            (AexprOp | AexprDistinct | AexprNotDistinct, "=" | "<>", _) => self.of_equality(left, right, level),
            (AexprLike | AexprIlike | AexprSimilar, ..) | (AexprOp, "~" | "~*" | "!~" | "!~*", _) => PATTERN,
            (AexprOp, "<" | "<=" | ">" | ">=", _) => UNKNOWN,
            (AexprBetween, ..) => RANGE,
            _ => return None,
        };
        Some(negated_if(is_negated, share))
    }

    fn of_equality(&self, left: &NodeEnum, right: &NodeEnum, level: LevelId) -> f64 {
        let items = [left, right].map(|side| self.own_items(side, level));
        if let [[a, ..], [b, ..]] = [&items[0][..], &items[1][..]] {
            return if a == b { EQUAL } else { 1.0 / self.stored(*a).min(self.stored(*b)) };
        }
        let (column, value) = if items[0].is_empty() { (right, left) } else { (left, right) };
        let Some(var) = self.own_column(column, level) else { return EQUAL };
        match self.statistics(var) {
            _ if tree::is_null(value) => 0.0,
            Some(statistics) => {
                statistics.fraction_equal(constants::literal(value, self.query.context.examples).as_deref())
            }
            None => 1.0 / self.distinct(var),
        }
    }

    /// Of `column IN (subquery)`.
    fn of_membership(&self, link: &SubLink, level: LevelId) -> Option<f64> {
        let inner = self.query.level_of(child(&link.subselect)?)?;
        let tested = self.own_column(child(&link.testexpr)?, level)?;
        let found = self.query.levels[inner].outputs.first()?.var?;
        let values = self.distinct(found);
        let is_plain = link.sub_link_type() == SubLinkType::AnySublink && !self.query.is_correlated(inner);
        is_plain.then(|| self.result(inner).min(values) / values.max(self.distinct(tested)))
    }
}

fn symbol(test: &AExpr) -> &str {
    strings(&test.name).pop().unwrap_or_default()
}
