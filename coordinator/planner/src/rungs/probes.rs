//! Finds the inputs that PostgreSQL reads again for each outer row. Without an index that takes quadratic time.

use crate::analysis::{ItemId, LevelId, Query, Test, Var};
use crate::facts::Column;
use crate::locality::equalities;
use crate::syntax::tree::nodes;
use pg_query::NodeEnum;
use pg_query::protobuf::{BoolExprType, SubLinkType};

/// A level and those around it that are evaluated for each row of their parents. Empty if they become hash joins.
pub fn per_row_levels(query: &Query, level: LevelId) -> Vec<LevelId> {
    let outwards = std::iter::successors(Some(level), |&level| query.parent(level));
    let levels: Vec<_> = outwards.take_while(|&level| query.is_correlated(level)).collect();
    if levels.iter().all(|&level| becomes_join(query, level)) { Vec::new() } else { levels }
}

/// The column by which each of those evaluations finds its rows of an item.
pub fn probed_column(query: &Query, item: ItemId) -> Option<Var> {
    let level = query.items[item].level;
    per_row_levels(query, level).first()?;
    let indexable = joined_columns(query, item).filter(|&(own, _)| query.origin(own).is_some_and(Column::is_exact));
    indexable.min_by_key(|(_, other)| query.items[other.item].level).map(|(own, _)| own)
}

/// Each column of an item that its level equates with another item's, and that other.
pub fn joined_columns(query: &Query, item: ItemId) -> impl Iterator<Item = (Var, Var)> {
    let conditions = query.conditions.iter().filter(move |it| it.level == query.items[item].level);
    let pairs = conditions.flat_map(|condition| equalities(query, condition)).flat_map(|(a, b)| [(a, b), (b, a)]);
    pairs.filter(move |(own, other)| own.item == item && other.item != item)
}

/// Whether PostgreSQL turns a correlated subquery into a hash join.
fn becomes_join(query: &Query, level: LevelId) -> bool {
    let own = &query.levels[level];
    let is_simple = !own.is_grouped() && !own.is_limited() && !own.is_distinct() && own.windows.is_empty();
    let mut pairs = query.items_of(level).flat_map(|item| joined_columns(query, item));
    let has_equality = pairs.any(|(_, other)| query.items[other.item].level != level);
    let is_joined = own.link.is_none_or(|link| {
        let is_it = |node: &NodeEnum| matches!(node, NodeEnum::SubLink(other) if std::ptr::eq(link, &**other));
        let is_condition = query.conditions.iter().any(|condition| match condition.test {
            Test::Expression(NodeEnum::BoolExpr(not)) if not.boolop() == BoolExprType::NotExpr => {
                nodes(&not.args).any(is_it)
            }
            Test::Expression(node) => is_it(node),
            Test::Using(..) => false,
        });
        link.sub_link_type() == SubLinkType::ExistsSublink && is_condition
    });
    is_simple && has_equality && is_joined
}
