//! Drops the join of a write that looks up its own rows' key, as in `WITH g AS (SELECT key FROM t WHERE c) UPDATE t …
//! FROM g WHERE t.key = g.key AND c`. Each row that passes `c` is its own partner, so the second probe of each shard is waste.

use super::Planner;
use crate::analysis::{ItemId, Query, Sharded, TOP, Test, Var};
use crate::locality::{Restriction, equalities};
use crate::plan::{Part, Sql, Step};
use crate::syntax::clauses::WriteClauses;
use crate::syntax::splice::Edits;
use crate::{PlanError, identifier};

/// `joined` is the plan of the statement as it is written. Drivers often bind one value to two parameters.
pub fn without_join(planner: &Planner, target: Sharded, joined: Step) -> Result<Step, PlanError> {
    let Some((text, pairs)) = plain_form(planner, target) else { return Ok(joined) };
    Ok(Step::IfEqual { pairs, step: Box::new(planner.subplan(&text)?), otherwise: Box::new(joined) })
}

/// The statement without the join, and the parameters that must be equal for it to mean the same.
fn plain_form(planner: &Planner, target: Sharded) -> Option<(String, Vec<(usize, usize)>)> {
    let (query, own) = (planner.query, target.key.item);
    let (keys, searched) = look_up_of_keys(query, target)?;
    let is_join = |&(a, b): &(Var, Var)| {
        [(a, b), (b, a)].into_iter().any(|(outer, inner)| {
            outer == target.key && inner.item == keys && query.root(inner) == Var { item: searched, ..outer }
        })
    };
    let join = query.conditions.iter().find_map(|condition| match condition.test {
        Test::Expression(node) if condition.level == TOP && equalities(query, condition).iter().any(is_join) => {
            Some(node)
        }
        _ => None,
    })?;
    let uses = query.references.values().filter(|it| it.meaning.item().is_none_or(|item| item == keys)).count();
    if uses != 1 || query.references_in(join).len() != 2 || query.items[keys].starred {
        return None;
    }

    let tests = |item| Restriction::render_all(query, item, planner.edits, &|column| format!("c{column}"));
    let (wanted, given) = (tests(searched), tests(own));
    let is_whole = Restriction::of(query, searched).iter().all(|it| matches!(it, Restriction::Test(_)));
    if !is_whole || wanted.len() != query.conditions.iter().filter(|it| it.level != TOP).count() {
        return None;
    }
    let pairs = wanted.iter().map(|wanted| given.iter().find_map(|given| differing_parameters(wanted, given)));
    let pairs = pairs.collect::<Option<Vec<_>>>()?.concat();

    let (clauses, mut edits) = (WriteClauses::of(query, target.table), Edits::new(query.statement));
    let key = format!("{}.{}", identifier(query.items[own].alias), identifier(&target.key_column().name));
    edits.replace(query.statement.expression(join)?, format!("{key} IS NOT NULL"));
    edits.replace(clauses.from..clauses.filter, " ");
    Some((edits.render(clauses.verb..clauses.end).to_string(), pairs))
}

/// The statement's one other item, if it only selects columns of the target's table, and that table inside it.
fn look_up_of_keys(query: &Query, target: Sharded) -> Option<(ItemId, ItemId)> {
    let [_, inner] = &query.levels[..] else { return None };
    let (keys, searched) = (query.reader(1)?, query.items_of(1).next()?);
    let table = query.table(searched)?;
    let is_plain = !inner.is_grouped() && !inner.is_limited() && inner.distinct_on.is_empty() && !table.is_locked;
    let is_same = table.relation.id == target.table.relation.id && table.node.inh == target.table.node.inh;
    let gives_columns = inner.outputs.iter().all(|output| output.var.is_some()) && inner.traits.is_repeatable();
    // Otherwise the look-up could be denied, or see other rows than the write.
    let sees_all = table.relation.may_select && !table.relation.has_policies && table.sample.is_none();
    (query.items.len() == 3 && is_plain && is_same && gives_columns && sees_all).then_some((keys, searched))
}

/// None if they differ in more than that.
fn differing_parameters(one: &Sql, other: &Sql) -> Option<Vec<(usize, usize)>> {
    let mut pairs = Vec::new();
    for parts in one.0.iter().zip(&other.0) {
        match parts {
            (one, other) if one == other => {}
            (Part::Parameter(one), Part::Parameter(other)) => pairs.push((*one, *other)),
            _ => return None,
        }
    }
    (one.0.len() == other.0.len()).then_some(pairs)
}
