//! Walks a statement's levels and builds its [`Query`].

use super::labels::{self, Unlabelled};
use super::scope::Frame;
use super::{Condition, Cte, ItemId, Level, LevelId, Output, Query, Source, TOP, Term, Test};
use crate::expand::view_copies;
use crate::facts::Request;
use crate::plan::Effects;
use crate::syntax::tree::{self, child, nodes, strings};
use crate::{Context, PlanError, Statement};
use pg_query::protobuf::{BoolExprType, CoercionForm, LockingClause, SelectStmt, WithClause, a_const::Val};
use pg_query::{Node, NodeEnum};
use std::ops::Range;

pub(super) struct Binder<'a> {
    pub query: Query<'a>,
    pub frames: Vec<Frame<'a>>,
    /// The level of each column reference so far, which tells whose an aggregate is.
    pub referenced_levels: Vec<LevelId>,
    pub request: Request,
    /// The first reason to refuse the statement.
    pub refusal: Option<PlanError>,
}

/// Fails with [`PlanError::NeedFacts`] until every name in the statement is known.
pub fn analyse<'a>(statement: &'a Statement, context: Context<'a>) -> Result<Query<'a>, PlanError> {
    let query = Query {
        statement,
        context,
        levels: Vec::new(),
        items: Vec::new(),
        ctes: Vec::new(),
        conditions: Vec::new(),
        references: Default::default(),
        unlabelled: Default::default(),
        effects: Effects::default(),
        kept: Vec::new(),
    };
    let mut binder =
        Binder { query, frames: Vec::new(), referenced_levels: Vec::new(), request: Request::default(), refusal: None };
    binder.statement(&statement.node);
    match binder.refusal {
        Some(refusal) => Err(refusal),
        None => {
            binder.request.check()?;
            view_copies::place(&mut binder.query);
            crate::provisions::noted(binder.query)
        }
    }
}

impl<'a> Binder<'a> {
    pub fn level(&self) -> LevelId {
        self.frames.last().map_or(TOP, |frame| frame.level)
    }

    pub fn current(&mut self) -> &mut Level<'a> {
        let level = self.level();
        &mut self.query.levels[level]
    }

    pub fn frame(&mut self) -> &mut Frame<'a> {
        self.frames.last_mut().expect("names are bound only inside a level")
    }

    /// Keeps the first error for the end, so that binding need not stop.
    pub fn checked<T>(&mut self, outcome: Result<T, PlanError>) -> Option<T> {
        outcome.map_err(|error| _ = self.refusal.get_or_insert(error)).ok()
    }

    pub fn statement(&mut self, node: &'a NodeEnum) -> LevelId {
        self.new_level(Some(node), |binder| match node {
            NodeEnum::SelectStmt(select) => binder.select(select),
            _ => binder.write(node),
        })
    }

    fn new_level(&mut self, node: Option<&'a NodeEnum>, bind: impl FnOnce(&mut Self)) -> LevelId {
        let level = self.query.levels.len();
        self.query.levels.push(Level { node, column_reach: level, cte_reach: level, ..Level::default() });
        self.frames.push(Frame { level, entries: Vec::new(), ctes: Vec::new(), after_grouping: false });
        bind(self);
        self.frames.pop();
        self.query.levels[level].end = self.query.levels.len();
        level
    }

    pub fn with(&mut self, with: &'a Option<WithClause>) {
        let Some(with) = with else { return };
        let first = self.query.ctes.len();
        let mut bodies = Vec::new();
        for node in nodes(&with.ctes) {
            let NodeEnum::CommonTableExpr(cte) = node else { continue };
            let (name, owner, aliases) = (&*cte.ctename, self.level(), strings(&cte.aliascolnames));
            self.query.ctes.push(Cte {
                node: cte,
                name,
                owner,
                body: None,
                aliases,
                uses: Vec::new(),
                recursive: false,
            });
            bodies.extend(child(&cte.ctequery));
        }
        if with.recursive {
            self.frame().ctes.extend(first..first + bodies.len());
        }
        for (cte, body) in (first..).zip(bodies) {
            self.query.ctes[cte].body = Some(self.statement(body));
            self.frame().ctes.extend((!with.recursive).then_some(cte));
        }
    }

    fn select(&mut self, select: &'a SelectStmt) {
        self.current().select = Some(select);
        self.with(&select.with_clause);
        let first_item = self.query.items.len();
        if let (Some(left), Some(right)) = (&select.larg, &select.rarg) {
            let [left, _] = [left, right].map(|arm| self.new_level(None, |binder| binder.select(arm)));
            let Level { outputs, open, .. } = &self.query.levels[left];
            let outputs = outputs.iter().map(|output| Output { name: output.name, node: None, var: None }).collect();
            let open = *open;
            (self.current().outputs, self.current().open) = (outputs, open);
        } else if !select.values_lists.is_empty() {
            self.values(select);
        } else {
            nodes(&select.from_clause).for_each(|item| self.add_from(item));
            self.conditions(child(&select.where_clause), first_item..self.query.items.len());
            self.frame().after_grouping = true;
            self.select_list(&select.target_list);
            self.group_by(&select.group_clause);
            child(&select.having_clause).into_iter().for_each(|having| self.expression(having));
            nodes(&select.window_clause).for_each(|window| self.expression(window));
        }
        self.current().distinct_on = nodes(&select.distinct_clause).map(|node| self.term(node, true)).collect();
        let sorted = nodes(&select.sort_clause).filter_map(|node| match node {
            NodeEnum::SortBy(sort) => child(&sort.node),
            _ => None,
        });
        self.current().sort = sorted.map(|node| self.term(node, true)).collect();
        [&select.limit_count, &select.limit_offset].into_iter().filter_map(child).for_each(|it| self.expression(it));
        for node in nodes(&select.locking_clause) {
            if let NodeEnum::LockingClause(clause) = node {
                self.lock(clause, first_item);
            }
        }
    }

    fn values(&mut self, select: &'a SelectStmt) {
        let mut width = Some(0);
        for row in tree::rows(select) {
            // Every item is bound, also after one whose width is unknown.
            let items: Vec<_> = nodes(row).map(|item| self.list_item(item)).collect();
            width = items.into_iter().map(|outputs| Some(outputs?.len())).sum();
        }
        let output = |index| Output { name: labels::values_column(index), node: None, var: None };
        self.current().outputs = (0..width.unwrap_or(0)).map(output).collect();
        self.current().open = width.is_none();
    }

    /// Binds an item of a list in which `*` expands. None if the columns that it gives are unknown.
    pub fn list_item(&mut self, node: &'a NodeEnum) -> Option<Vec<Output<'a>>> {
        let ends_in_star = |list: &[Node]| matches!(nodes(list).next_back(), Some(NodeEnum::AStar(_)));
        match node {
            NodeEnum::ColumnRef(reference) if ends_in_star(&reference.fields) => return self.star(reference),
            _ => self.expression(node),
        }
        let expands = matches!(node, NodeEnum::AIndirection(selected) if ends_in_star(&selected.indirection));
        (!expands).then(|| vec![Output { name: "?column?", node: Some(node), var: self.query.var(node) }])
    }

    pub fn select_list(&mut self, list: &'a [Node]) {
        for target in tree::targets(list) {
            let Some(node) = child(&target.val) else { continue };
            let mut outputs = self.list_item(node);
            if let Some([output @ Output { node: Some(_), .. }]) = outputs.as_deref_mut() {
                let query = &self.query;
                let first_output =
                    |subquery: &NodeEnum| Some(query.levels[query.level_of(subquery)?].outputs.first()?.name);
                if !target.name.is_empty() {
                    output.name = &target.name;
                } else if let Some((name, giver)) = labels::implied(node, &first_output) {
                    output.name = name;
                    self.query.unlabelled.extend(tree::location(giver).map(|at| (at, Unlabelled { target, name })));
                }
            }
            let level = self.current();
            level.open |= outputs.is_none();
            if !level.open {
                level.outputs.extend(outputs.into_iter().flatten());
            }
        }
    }

    fn group_by(&mut self, list: &'a [Node]) {
        for node in nodes(list) {
            match node {
                NodeEnum::RowExpr(row) if row.row_format() == CoercionForm::CoerceImplicitCast => {
                    self.group_by(&row.args)
                }
                NodeEnum::GroupingSet(set) => {
                    // `group` keeps only what every set has.
                    let common = self.current().group.len();
                    self.group_by(&set.content);
                    self.current().group.truncate(common);
                    self.current().has_grouping_sets = true;
                }
                _ => {
                    let term = self.term(node, false);
                    self.current().group.push(term);
                    self.current().grouped.push((node, term));
                }
            }
        }
    }

    /// A bare name means an output first in `ORDER BY`, and an input column first in `GROUP BY`.
    fn term(&mut self, node: &'a NodeEnum, prefers_output: bool) -> Term<'a> {
        let output = match (node, tree::constant(node)) {
            (_, Some(Val::Ival(position))) => Some(position.ival.max(1) as usize - 1),
            (NodeEnum::ColumnRef(reference), _) => match strings(&reference.fields)[..] {
                [name] if reference.fields.len() == 1 && (prefers_output || !self.has_own_column(name)) => {
                    self.current().outputs.iter().position(|output| output.name == name)
                }
                _ => None,
            },
            _ => None,
        };
        let Some(position) = output else {
            self.expression(node);
            return Term { node: Some(node), var: self.query.var(node), output };
        };
        // In `GROUP BY` a column of an entry whose columns are unknown would win over the output.
        let may_be_input = !prefers_output
            && matches!(node, NodeEnum::ColumnRef(_))
            && self.frame().entries.iter().any(|entry| entry.open);
        let named = self.current().outputs.get(position).filter(|_| !may_be_input);
        named.map_or(Term::default(), |named| Term { node: named.node, var: named.var, output })
    }

    /// Binds a `WHERE` or an `ON`.
    pub fn conditions(&mut self, node: Option<&'a NodeEnum>, filters: Range<ItemId>) {
        match node {
            Some(NodeEnum::BoolExpr(all)) if all.boolop() == BoolExprType::AndExpr => {
                nodes(&all.args).for_each(|operand| self.conditions(Some(operand), filters.clone()));
            }
            Some(node) => {
                self.expression(node);
                let level = self.level();
                self.query.conditions.push(Condition { level, test: Test::Expression(node), filters });
            }
            None => {}
        }
    }

    fn lock(&mut self, clause: &LockingClause, first_item: ItemId) {
        self.query.effects.locks_rows = true;
        let names = nodes(&clause.locked_rels).filter_map(|node| match node {
            NodeEnum::RangeVar(named) => Some(&*named.relname),
            _ => None,
        });
        let names: Vec<_> = names.collect();
        // A lock on a subquery in `FROM` reaches all its tables. They were bound before it, so this goes backwards.
        let mut locked_levels = Vec::new();
        let level = self.level();
        for item in self.query.items[first_item..].iter_mut().rev() {
            let is_named = item.level == level && (names.is_empty() || names.contains(&item.alias));
            match &mut item.source {
                _ if !is_named && !locked_levels.contains(&item.level) => {}
                Source::Table(table) => table.is_locked = true,
                Source::Subquery(inner) => locked_levels.push(*inner),
                Source::Excluded(_) | Source::Cte(_) | Source::Function => {}
            }
        }
    }
}
