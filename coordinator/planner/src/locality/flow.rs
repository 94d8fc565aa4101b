//! How bounds travel between columns.

use super::pins::{Pin, Pinner, compared_pairs, has_star};
use super::separates;
use crate::analysis::{Condition, ItemId, LevelId, Query, Sharded, Source, Test, Var, calls};
use crate::facts::Name;
use crate::hash::family;
use crate::plan::Target;
use crate::skipping::Filter;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, SubLink, SubLinkType};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

#[derive(Clone, Default)]
pub struct Flow {
    /// Whatever bounds a column also bounds these.
    edges: HashMap<Var, Vec<Var>>,
    pins: HashMap<Var, Rc<Pin>>,
    /// For each distributed table whose key has no pin.
    filters: HashMap<ItemId, Vec<Filter>>,
}

impl Flow {
    pub fn of(pinner: Pinner) -> Flow {
        let query = pinner.query;
        let mut flow = Flow::default();
        query.conditions.iter().for_each(|condition| flow.add_equalities(query, condition));
        flow.add_subqueries(query);

        let useful = flow.leading_to(query.sharded().map(|sharded| sharded.key));
        let mut seeds = Vec::new();
        for condition in &query.conditions {
            if let Test::Expression(node) = condition.test {
                seeds.extend(pinner.condition(node, &|var| useful.contains(&var) && filters(query, condition, var)));
            }
        }
        seeds.sort_by_cached_key(|(_, pin)| pin.cost());
        for (var, pin) in seeds {
            if !flow.pins.contains_key(&var) {
                let pin = Rc::new(pin.without_repeats());
                flow.reach(var).into_iter().for_each(|reached| _ = flow.pins.entry(reached).or_insert(pin.clone()));
            }
        }
        flow.filters = super::filters::of(pinner, &flow);
        flow
    }

    /// The constants that bound a column.
    pub fn pin(&self, var: Var) -> Option<&Pin> {
        self.pins.get(&var).map(|pin| &**pin)
    }

    /// The shards of a table that may hold rows that count.
    pub fn target(&self, sharded: Sharded) -> Target {
        let keys = self.pin(sharded.key).map(|pin| pin.keys_of(sharded));
        let filters = self.filters.get(&sharded.key.item).cloned().unwrap_or_default();
        Target::Shards { colocation: sharded.colocation, keys, filters }
    }

    /// The columns that a bound on one column bounds, itself included.
    pub fn reach(&self, from: Var) -> HashSet<Var> {
        closure(&self.edges, [from])
    }

    /// Each column that passes its bounds on, with one to which it passes them.
    pub fn edges(&self) -> impl Iterator<Item = (Var, Var)> {
        self.edges.iter().flat_map(|(&from, targets)| targets.iter().map(move |&to| (from, to)))
    }

    fn leading_to(&self, keys: impl IntoIterator<Item = Var>) -> HashSet<Var> {
        let mut reversed: HashMap<Var, Vec<Var>> = HashMap::new();
        for (&from, targets) in &self.edges {
            targets.iter().for_each(|&to| reversed.entry(to).or_default().push(from));
        }
        closure(&reversed, keys)
    }

    fn add(&mut self, from: Var, to: Var) {
        self.edges.entry(from).or_default().push(to);
    }

    fn add_equalities(&mut self, query: &Query, condition: &Condition) {
        if let Test::Expression(NodeEnum::SubLink(link)) = condition.test {
            return self.add_membership(query, condition, link).unwrap_or_default();
        }
        for (a, b) in equalities(query, condition) {
            for (from, to) in [(a, b), (b, a)].into_iter().filter(|&(_, to)| filters(query, condition, to)) {
                self.add(from, to);
            }
        }
    }

    /// `a IN (SELECT b …)` acts as a join on `a = b`.
    fn add_membership(&mut self, query: &Query, condition: &Condition, link: &SubLink) -> Option<()> {
        let level = query.level_of(child(&link.subselect)?).filter(|_| is_membership(query, link))?;
        let tested: Vec<_> = match child(&link.testexpr)? {
            NodeEnum::RowExpr(row) if !has_star(&row.args) => nodes(&row.args).collect(),
            single => vec![single],
        };
        for (outer, output) in tested.into_iter().zip(&query.levels[level].outputs) {
            let Some((outer, inner)) = query.var(outer).zip(output.var).filter(|&(a, b)| hash_alike(query, a, b))
            else {
                continue;
            };
            if filters(query, condition, outer) {
                self.add(inner, outer);
            }
            if can_filter_inside(query, level, inner) {
                self.add(outer, inner);
            }
        }
        Some(())
    }

    /// A bound always comes out of a subquery. It goes in only if nothing else reads the subquery.
    fn add_subqueries(&mut self, query: &Query) {
        for (item, own) in query.items.iter().enumerate() {
            let Some(level) = query.body(item) else { continue };
            let is_shared = matches!(own.source, Source::Cte(cte) if query.ctes[cte].uses.len() > 1);
            for (column, output) in query.levels[level].outputs.iter().enumerate() {
                let Some(inner) = output.var else { continue };
                self.add(inner, Var { item, column });
                if !is_shared && can_filter_inside(query, level, inner) {
                    self.add(Var { item, column }, inner);
                }
            }
        }
    }
}

/// The pairs of columns that a condition calls equal, if equal values of theirs hash alike.
pub fn equalities(query: &Query, condition: &Condition) -> Vec<(Var, Var)> {
    let mut pairs = match condition.test {
        Test::Using(left, right) if has_standard_equality(query) => vec![(left, right)],
        Test::Expression(NodeEnum::AExpr(test))
            if test.kind() == AExprKind::AexprOp && calls::is_equality(test, query.context.facts) =>
        {
            let pairs = child(&test.lexpr).zip(child(&test.rexpr)).into_iter().flat_map(|(a, b)| compared_pairs(a, b));
            pairs.filter_map(|(a, b)| query.var(a).zip(query.var(b))).collect()
        }
        _ => Vec::new(),
    };
    pairs.retain(|&(a, b)| hash_alike(query, a, b));
    pairs
}

/// Whether a subquery is the right side of a plain `IN`.
pub fn is_membership(query: &Query, link: &SubLink) -> bool {
    let is_equality = matches!(tree::strings(&link.oper_name)[..], [] | ["="]) && has_standard_equality(query);
    link.sub_link_type() == SubLinkType::AnySublink && is_equality
}

fn has_standard_equality(query: &Query) -> bool {
    calls::is_standard(&Name::new("", "="), query.context.facts)
}

pub fn hash_alike(query: &Query, a: Var, b: Var) -> bool {
    let family = |var| query.origin(var).filter(|column| column.deterministic).map(|column| family(column.base_type));
    family(a).is_some() && family(a) == family(b)
}

pub(super) fn filters(query: &Query, condition: &Condition, var: Var) -> bool {
    condition.filters.contains(&var.item) && query.items[var.item].level == condition.level
}

fn can_filter_inside(query: &Query, level: LevelId, var: Var) -> bool {
    query.items[var.item].level == level && separates(query, level, Some(var))
}

fn closure(edges: &HashMap<Var, Vec<Var>>, from: impl IntoIterator<Item = Var>) -> HashSet<Var> {
    let mut pending: Vec<Var> = from.into_iter().collect();
    let mut reached = HashSet::new();
    while let Some(var) = pending.pop() {
        if reached.insert(var) {
            pending.extend(edges.get(&var).into_iter().flatten());
        }
    }
    reached
}
