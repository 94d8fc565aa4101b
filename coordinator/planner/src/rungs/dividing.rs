//! Sends an input of an `UPDATE` or a `DELETE` by hash instead of whole, where its rows meet the target's on the key.
//! Shards that get none of them then do not run.

use super::Planner;
use super::inputs::{Inputs, Origin};
use super::insert::with_hash;
use crate::analysis::{LevelId, Sharded, Source, TOP, Test, Var, calls};
use crate::locality::pins::has_star;
use crate::locality::{hash_alike, is_membership, positions};
use crate::plan::Delivery;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, LimitOption, SubLinkType, a_const::Val};

pub fn divide_one(planner: &Planner, target: Sharded, inputs: &mut Inputs) {
    let key = target.key;
    // Constants have already chosen the shards.
    if planner.flow.pin(key).is_some() {
        return;
    }
    let mut columns =
        inputs.origins.iter().enumerate().map(|(index, &origin)| Some((index, key_column(planner, key, origin)?)));
    let Some((index, column)) = columns.find_map(|found| found) else { return };
    let input = &mut inputs.list[index];
    let hash = positions::of(target.layout, format!("c{}", column + 1));
    input.source = with_hash(input.source.clone(), input.columns.len(), &hash);
    input.delivery = Delivery::ByHash;
}

/// The position of an input's column that must equal the key for either row to count.
fn key_column(planner: &Planner, key: Var, origin: Origin) -> Option<usize> {
    let (query, flow) = (planner.query, &planner.flow);
    let bounded = flow.reach(key);
    let is_tied =
        |var: Var| query.items[var.item].level == TOP && bounded.contains(&var) && flow.reach(var).contains(&key);
    let level = match origin {
        Origin::Table(item) => {
            let own = &query.items[item];
            return (0..own.columns.len())
                .filter(|&it| own.needed[it])
                .position(|column| is_tied(Var { item, column }));
        }
        Origin::Subquery(level) => level,
    };
    let outputs = &query.levels[level].outputs;
    match (0..query.items.len()).find(|&item| query.body(item) == Some(level)) {
        Some(item) if matches!(query.items[item].source, Source::Cte(cte) if query.ctes[cte].uses.len() > 1) => None,
        Some(item) => (0..outputs.len()).find(|&column| is_tied(Var { item, column })),
        None => {
            let mut tests = query.conditions.iter().filter(|it| it.level == TOP && it.filters.contains(&key.item));
            let tested = tests.find_map(|condition| tested_against(planner, condition.test, level))?;
            let meets_key = |(node, inner): (&NodeEnum, Option<Var>)| {
                query.var(node) == Some(key) && inner.is_some_and(|inner| hash_alike(query, key, inner))
            };
            tested.into_iter().zip(outputs.iter().map(|output| output.var)).position(meets_key)
        }
    }
}

/// The left side of `… IN (subquery)`, or of `… = (subquery LIMIT 1)`.
fn tested_against<'a>(planner: &Planner<'_, 'a>, test: Test<'a>, level: LevelId) -> Option<Vec<&'a NodeEnum>> {
    let query = planner.query;
    let limit = child(&query.levels[level].select?.limit_count).and_then(tree::constant);
    let has_ties = query.levels[level].select?.limit_option() == LimitOption::WithTies;
    let is_one_row = matches!(limit, Some(Val::Ival(count)) if count.ival == 1) && !has_ties;
    let (tested, link) = match test {
        Test::Expression(NodeEnum::SubLink(link)) if is_membership(query, link) => (child(&link.testexpr)?, link),
        Test::Expression(NodeEnum::AExpr(test))
            if test.kind() == AExprKind::AexprOp
                && calls::is_equality(test, query.context.facts)
                && let Some(NodeEnum::SubLink(link)) = child(&test.rexpr)
                && link.sub_link_type() == SubLinkType::ExprSublink
                && is_one_row =>
        {
            (child(&test.lexpr)?, link)
        }
        _ => return None,
    };
    (query.level_of(child(&link.subselect)?) == Some(level)).then(|| match tested {
        NodeEnum::RowExpr(row) if !has_star(&row.args) => nodes(&row.args).collect(),
        single => vec![single],
    })
}
