//! Finds a global index whose values bound all of a statement's distributed tables.

use super::matching::{self, Matcher};
use crate::analysis::{Sharded, TOP, Test, calls};
use crate::facts::{Column, GlobalIndex};
use crate::hash::{family, oid};
use crate::indexed::{Case, IndexKey, LookUp, OneRow};
use crate::locality::pins::{Pin, compared_pairs};
use crate::plan::{KeyValue, Part, Sql};
use crate::rungs::Planner;
use crate::syntax::splice::sql;
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, Token};

pub fn plan(planner: &Planner) -> Option<LookUp> {
    let query = planner.query;
    if !may_run_twice(planner) || !keeps_rows_in_place(planner) {
        return None;
    }
    let bounds_all = |sharded: &Sharded| {
        let reached = planner.flow.reach(sharded.key);
        let is_bounded = |other: Sharded| other.colocation == sharded.colocation && reached.contains(&other.key);
        query.sharded().all(|other| is_bounded(other) && planner.flow.pin(other.key).is_none())
    };
    let candidates = query.sharded().filter(bounds_all).flat_map(|sharded| {
        let indexes = sharded.table.relation.global_indexes().iter();
        indexes.filter_map(move |index| Some((!index.unique, Finder { planner, sharded, index }.look_up()?)))
    });
    let rank = |(is_loose, found): &(bool, LookUp)| (found.one_row.is_none(), *is_loose, usize::MAX - found.keys.len());
    candidates.min_by_key(rank).map(|(_, found)| found)
}

/// A try that proves wrong is rolled back, which would not undo what it did to the session.
fn may_run_twice(planner: &Planner) -> bool {
    let effects = &planner.query.effects;
    planner.runs_in_any_group() && !effects.uses_sequences && effects.settings.is_none() && !effects.reads_metadata
}

/// Rows that are inserted or moved may belong to any shard.
fn keeps_rows_in_place(planner: &Planner) -> bool {
    let query = planner.query;
    query.writes().all(|(level, write)| {
        let key = query.as_sharded(write.target).map(|target| &*target.key_column().name);
        level == TOP
            && matches!(query.levels[level].node, Some(NodeEnum::UpdateStmt(_) | NodeEnum::DeleteStmt(_)))
            && key.is_some_and(|key| write.assignments.iter().all(|(name, _)| *name != key))
    })
}

struct Finder<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    sharded: Sharded<'a>,
    index: &'a GlobalIndex,
}

/// The values that a condition allows one key of the index.
struct Bound {
    key: IndexKey,
    is_single: bool,
}

impl<'q, 'a> Finder<'_, 'q, 'a> {
    fn look_up(&self) -> Option<LookUp> {
        let (index, relation) = (self.index, self.sharded.table.relation);
        let is_deterministic =
            |number| relation.column_numbered(number).is_some_and(|at| relation.columns[at].deterministic);
        if !index.is_hashed
            || !index.inputs.iter().all(|input| is_deterministic(input.number))
            || !self.covers_rows()?
        {
            return None;
        }
        let bounds =
            index.keys.iter().zip(&index.columns).map(|(key, column)| self.bound(&matching::parse(key)?, column));
        let bounds: Vec<_> = bounds.collect::<Option<_>>()?;
        Some(LookUp {
            index: index.id,
            name: index.name.clone(),
            colocation: self.sharded.colocation,
            one_shard: self.planner.on_shards.render_all(),
            one_row: bounds.iter().all(|bound| bound.is_single).then(|| self.one_row()).flatten(),
            keys: bounds.into_iter().map(|bound| bound.key).collect(),
            may_be_shown: relation.indexing.as_ref()?.sees_all,
        })
    }

    fn matcher(&self) -> Matcher<'q, 'a> {
        Matcher { query: self.planner.query, item: self.sharded.key.item }
    }

    /// Those that every row of the table must pass in order to count.
    fn conditions(&self) -> impl Iterator<Item = &'a NodeEnum> {
        let (query, item) = (self.planner.query, self.sharded.key.item);
        let own =
            query.conditions.iter().filter(move |it| it.level == query.items[item].level && it.filters.contains(&item));
        own.filter_map(|condition| if let Test::Expression(node) = condition.test { Some(node) } else { None })
    }

    /// A partial index does if the statement repeats its predicate.
    fn covers_rows(&self) -> Option<bool> {
        let Some(predicate) = &self.index.predicate else { return Some(true) };
        let is_repeated = |part| self.conditions().any(|given| self.matcher().is_same(part, given));
        Some(matching::conjuncts(&matching::parse(predicate)?).into_iter().all(is_repeated))
    }

    fn bound(&self, key: &NodeEnum, column: &Column) -> Option<Bound> {
        let single = self.conditions().find_map(|condition| self.equated(condition, key, column));
        let several = || self.conditions().find_map(|condition| self.listed(condition, key, column));
        single.map(|key| Bound { key, is_single: true }).or_else(|| {
            Some(Bound { key: IndexKey { values: several()?.keys(column), folded: None }, is_single: false })
        })
    }

    fn equated(&self, condition: &NodeEnum, key: &NodeEnum, column: &Column) -> Option<IndexKey> {
        let (left, right) = self.operands(condition, AExprKind::AexprOp)?;
        let sides = compared_pairs(left, right).into_iter().flat_map(|(a, b)| [(a, b), (b, a)]);
        sides.filter(|(side, _)| self.matcher().is_same(key, side)).find_map(|(_, value)| self.value(value, column))
    }

    fn listed(&self, condition: &NodeEnum, key: &NodeEnum, column: &Column) -> Option<Pin> {
        let pinner = self.planner.pinner();
        if let Some(own) = self.matcher().column(key) {
            return pinner.condition(condition, &|var| var == own).pop().map(|(_, pin)| pin);
        }
        let (left, NodeEnum::List(list)) = self.operands(condition, AExprKind::AexprIn)? else { return None };
        let values = nodes(&list.items).map(|item| pinner.compared(item, column));
        self.matcher().is_same(key, left).then(|| values.collect()).flatten()
    }

    fn operands<'n>(&self, condition: &'n NodeEnum, kind: AExprKind) -> Option<(&'n NodeEnum, &'n NodeEnum)> {
        let NodeEnum::AExpr(test) = condition else { return None };
        let is_wanted = test.kind() == kind && calls::is_equality(test, self.planner.query.context.facts);
        child(&test.lexpr).zip(child(&test.rexpr)).filter(|_| is_wanted)
    }

    fn value(&self, node: &NodeEnum, column: &Column) -> Option<IndexKey> {
        let context = self.planner.query.context;
        let mut key = IndexKey { values: self.planner.pinner().compared(node, column)?.keys(column), folded: None };
        match self.folding(node).filter(|_| family(column.base_type) == oid::TEXT) {
            Some((NodeEnum::ParamRef(parameter), case))
                if context.parameter_type(parameter).map(family) == Some(oid::TEXT) =>
            {
                key.folded = Some((parameter.number as usize - 1, case));
            }
            Some((argument, case)) => {
                if let Some(hash) = tree::string_constant(argument).and_then(|text| case.hash(text.as_bytes())) {
                    key.values.values = vec![KeyValue::Hashed(hash)];
                }
            }
            None => {}
        }
        Some(key)
    }

    /// The argument of `lower` or `upper`, which case-insensitive look-ups nearly always apply to their value.
    fn folding<'n>(&self, node: &'n NodeEnum) -> Option<(&'n NodeEnum, Case)> {
        let NodeEnum::FuncCall(call) = node else { return None };
        let case = match calls::builtin(call, self.planner.query.context.facts)? {
            "lower" => Case::Lower,
            "upper" => Case::Upper,
            _ => return None,
        };
        let folds_ascii = self.sharded.table.relation.indexing.as_ref()?.folds_ascii;
        Some((nodes(&call.args).next().filter(|_| folds_ascii)?, case))
    }

    /// None unless the statement counts a row only if it has found one in the table, and does nothing otherwise.
    fn one_row(&self) -> Option<OneRow> {
        let query = self.planner.query;
        let is_simple = query.levels.len() == 1 && query.items.len() == 1 && !query.levels[TOP].is_grouped();
        // A second try would give the row a second chance.
        let is_chancy = self.sharded.table.sample.is_some() || self.conditions().any(|it| query.traits_of(it).volatile);
        if !is_simple || is_chancy || query.effects.opaque {
            return None;
        }
        if self.index.unique { Some(OneRow::Unique) } else { self.settled().map(OneRow::Settled) }
    }

    /// The equalities are operands of the outermost `AND`, so another can go in front of them.
    fn settled(&self) -> Option<Sql> {
        let statement = self.planner.query.statement;
        // Reading xmin takes the privilege on the whole table.
        let may_read = self.sharded.table.relation.indexing.as_ref()?.may_select;
        let keyword = statement.tokens.find(statement.span(), Token::Where).filter(|_| may_read)?;
        let horizon = Part::Parameter(self.planner.supplies.end());
        let mut edits = self.planner.on_shards.clone();
        let test = sql!["WHERE pg_catalog.age(xmin) OPERATOR(pg_catalog.>) pg_catalog.age(", horizon, ") AND "];
        edits.replace(keyword..keyword + 1, test);
        Some(edits.render_all())
    }
}
