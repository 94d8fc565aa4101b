//! Wraps some items of a join in a subquery, so that they are joined first and their result moves as one.
//!
//! This is how the optimiser orders joins across workers. The order within a fragment is left to PostgreSQL.

use super::block::{Block, ConditionId, Joins};
use super::partial::Partial;
use crate::analysis::{ItemId, Meaning, Query, TOP, Test, Var};
use crate::identifier;
use crate::locality::equalities;
use crate::rungs::spread::Goal;
use crate::rungs::spread::sources::listed;
use crate::syntax::tree;
use pg_query::NodeEnum;
use std::collections::{BTreeMap, BTreeSet};

type Members = BTreeSet<ItemId>;

pub fn candidates(block: &Block) -> Vec<String> {
    let query = block.query;
    let mut peers = Vec::new();
    find_peers(&block.joins, &mut peers);
    let clusters: Vec<_> = peers.iter().map(|items| clusters(block, items)).collect();
    let count = clusters.iter().flatten().count();
    let has_subquery = |cluster| {
        let mut tests = own_conditions(block, cluster).into_iter().map(|index| query.conditions[index].test);
        tests.any(|it| matches!(it, Test::Expression(node) if tree::contains(node, is_subquery)))
    };

    let mut texts = Vec::new();
    for clusters in &clusters {
        for (index, cluster) in clusters.iter().enumerate().filter(|_| count > 1) {
            if cluster.len() > 1 || has_subquery(cluster) {
                texts.extend(bundle(block, cluster, None));
            }
            texts.extend(Partial::of(block, cluster).and_then(|it| bundle(block, cluster, Some(it))));
            let pairs = clusters[..index].iter().filter(|other| count > 2 && are_joined(block, cluster, other));
            texts.extend(pairs.filter_map(|other| bundle(block, &(cluster | other), None)));
        }
    }
    // What cannot be merged from parts can still be given the joined rows instead of the tables.
    let own = &query.levels[block.level];
    let is_merged = own.is_grouped() || !own.windows.is_empty() || !own.sort.is_empty() || own.is_distinct();
    if let [all] = &peers[..]
        && is_merged
        && all.len() > 1
        && block.level == TOP
        && block.subject.goal == Goal::Whole
    {
        texts.extend(bundle(block, all, None));
    }
    texts
}

fn is_subquery(node: &NodeEnum) -> bool {
    matches!(node, NodeEnum::SubLink(_))
}

/// The sets of items that may be joined to each other in any order.
fn find_peers(joins: &Joins, found: &mut Vec<Members>) {
    let item = |joins: &Joins| if let Joins::Item(item) = joins { Some(*item) } else { None };
    let items = joins.operands().iter().filter_map(item);
    match joins {
        Joins::Inner(..) => found.push(items.collect()),
        _ => found.extend(items.map(|item| Members::from([item]))),
    }
    joins.operands().iter().for_each(|operand| find_peers(operand, found));
}

/// Groups the items that read distributed tables into those that are joined on co-located keys.
fn clusters(block: &Block, items: &Members) -> Vec<Members> {
    let query = block.query;
    let is_distributed = |&&item: &&ItemId| match query.body(item) {
        Some(level) => query.is_closed(level) && query.sharded().any(|table| query.is_inside(table.key.item, level)),
        None => query.as_sharded(item).is_some(),
    };
    let mut clusters: Vec<_> = items.iter().filter(is_distributed).map(|&item| Members::from([item])).collect();
    let layout =
        |var| query.as_sharded(query.root(var).item).filter(|it| it.key == query.root(var)).map(|it| it.colocation);
    let pairs = query.conditions.iter().filter(|it| it.level == block.level).flat_map(|it| equalities(query, it));
    for (a, b) in pairs.filter(|&(a, b)| layout(a).is_some() && layout(a) == layout(b)) {
        let positions = [a, b].map(|var| clusters.iter().position(|cluster| cluster.contains(&var.item)));
        if let [Some(one), Some(other)] = positions
            && one != other
        {
            let later = clusters.remove(one.max(other));
            clusters[one.min(other)].extend(later);
        }
    }
    clusters
}

fn are_joined(block: &Block, one: &Members, other: &Members) -> bool {
    let tested = |index| Members::from_iter(block.query.items_tested(index));
    own_conditions(block, &(one | other)).into_iter().map(tested).any(|it| !it.is_subset(one) && !it.is_subset(other))
}

/// The conditions that can be applied to the members' join alone.
fn own_conditions(block: &Block, members: &Members) -> Vec<ConditionId> {
    let query = block.query;
    let is_own = |&index: &ConditionId| {
        let (condition, tested) = (&query.conditions[index], query.items_tested(index));
        let is_filtered =
            |item| members.contains(item) && condition.filters.contains(item) && !query.sees_padding(index, *item);
        condition.level == block.level && !tested.is_empty() && tested.iter().all(is_filtered)
    };
    (0..query.conditions.len()).filter(is_own).collect()
}

fn bundle(block: &Block, members: &Members, partial: Option<Partial>) -> Option<String> {
    let (query, search) = (block.query, block.subject.search);
    let conditions = own_conditions(block, members);
    let exported = exported(block, members, &conditions, partial.as_ref());
    let alias = if partial.is_some() { search.partial_alias(query) } else { search.alias(query, "joined") };

    let own_name = |var| block.name(var);
    let inside = block.writer(&own_name)?;
    let new_name = |var| exported.get(&var).map_or_else(|| block.name(var), |name| (alias.clone(), name.clone()));
    let mut outside = block.writer(&new_name)?;
    members.iter().try_for_each(|&item| outside.restate_dependent_columns(item))?;

    let mut list: Vec<_> =
        exported.iter().map(|(&var, name)| format!("{} AS {}", inside.column(var), identifier(name))).collect();
    let mut group_by = String::new();
    if let Some(partial) = partial {
        group_by = partial.group_by(exported.keys().copied().collect())?;
        list.extend(partial.split(&alias, &inside, &mut outside)?);
    }
    let from = inside.from(&Joins::Inner(members.iter().copied().map(Joins::Item).collect(), conditions.clone()))?;
    let mut subquery = Some(format!("(SELECT {} {from}{group_by}) AS {alias}", listed(list.into_iter())));
    outside.statement(&without(&block.joins, members, &conditions, &mut subquery)?)
}

/// The members' columns that are used outside the subquery, with their names there.
fn exported(block: &Block, members: &Members, own: &[ConditionId], partial: Option<&Partial>) -> BTreeMap<Var, String> {
    let query = block.query;
    let mut inside: Vec<_> = partial.into_iter().flat_map(Partial::operands).collect();
    let mut vars: BTreeSet<_> =
        query.levels[block.level].outputs.iter().filter(|it| it.node.is_none()).filter_map(|it| it.var).collect();
    for (index, condition) in query.conditions.iter().enumerate() {
        match condition.test {
            Test::Expression(node) if own.contains(&index) => inside.push(node),
            Test::Using(left, right) if !own.contains(&index) => vars.extend([left, right]),
            _ => {}
        }
    }
    let hidden: BTreeSet<_> =
        inside.into_iter().flat_map(|node| query.references_in(node)).map(|it| it.node.location).collect();
    for (_, reference) in query.references.iter().filter(|(location, _)| !hidden.contains(location)) {
        if let Meaning::Column(var) = reference.meaning {
            vars.insert(var);
        }
    }
    vars.retain(|var| members.contains(&var.item));
    vars.iter().zip(1..).map(|(&var, number)| (var, unique_name(query, &vars, var, number))).collect()
}

fn unique_name(query: &Query, all: &BTreeSet<Var>, var: Var, number: usize) -> String {
    let name = |var: Var| query.items[var.item].columns[var.column];
    let is_shared =
        name(var).starts_with("howdah_") || all.iter().any(|&other| other != var && name(other) == name(var));
    if is_shared { format!("howdah_c{number}") } else { name(var).to_owned() }
}

/// The joins with `subquery` in place of the first member, and without the others and their conditions.
fn without(joins: &Joins, members: &Members, own: &[ConditionId], subquery: &mut Option<String>) -> Option<Joins> {
    let rest = |conditions: &[ConditionId]| conditions.iter().copied().filter(|it| !own.contains(it)).collect();
    let operands: Vec<_> = joins.operands().iter().filter_map(|it| without(it, members, own, subquery)).collect();
    match joins {
        Joins::Item(item) if members.contains(item) => subquery.take().map(Joins::Text),
        Joins::Item(_) | Joins::Text(_) => Some(joins.clone()),
        Joins::Inner(_, conditions) => Some(Joins::Inner(operands, rest(conditions))),
        Joins::Outer(kind, _, conditions) => Some(Joins::Outer(kind, operands.try_into().ok()?, rest(conditions))),
    }
}
