//! Finds the cheapest plan of a statement and of the queries that it is cut into.

use super::prices::Prices;
use super::{MOST_ITEMS, Subject, placement, rewrites};
use crate::analysis::{Query, analyse};
use crate::estimate::Estimates;
use crate::plan::Step;
use crate::rewrite::{self, Supplies};
use crate::rungs::{Planner, home, pushdown};
use crate::{Context, PlanError, Statement};
use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};
use std::rc::Rc;

/// How deep steps may nest, and how many statements are looked at before no more rewrites are tried.
const MOST_DEPTH: usize = 12;
const MOST_STATEMENTS: usize = 120;
/// A rewrite must save this share of the cost, or it would only follow the errors of the estimates.
const LEAST_SAVING: f64 = 0.1;
/// No rewrite is tried of a plan that costs as little as this many steps.
const FEW_STEPS: f64 = 10.0;

/// What the rows of a query must be.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Goal {
    Whole,
    /// Its reader combines groups, or ignores duplicates, so those of different shards need not be merged.
    Partial,
    /// The same for the rows of one table, which are read where they are.
    Scan,
}

#[derive(Clone)]
pub struct Planned {
    pub step: Step,
    /// Without that of delivering its rows.
    pub cost: f64,
    pub rows: f64,
    /// It does nothing that the last rung does not.
    pub only_gathers: bool,
    pub has_grid: bool,
}

/// None where no right plan was found. The only errors are requests for facts.
pub type Found<T> = Result<Option<T>, PlanError>;

/// By a query's text.
type Plans = HashMap<(String, Goal), Option<Rc<Planned>>>;

pub struct Search<'s> {
    context: Context<'s>,
    supplies: &'s Supplies,
    pub prices: Prices,
    known: RefCell<Plans>,
    depth: Cell<usize>,
    statements: Cell<usize>,
    /// The user's aliases, and those of the subqueries that may give the groups or the first rows of each shard.
    taken: HashSet<String>,
    partial: RefCell<HashSet<String>>,
}

impl<'s> Search<'s> {
    pub fn new(planner: &Planner<'s, 's>, prices: Prices) -> Self {
        Search {
            context: planner.query.context,
            supplies: planner.supplies,
            prices,
            known: RefCell::default(),
            depth: Cell::default(),
            statements: Cell::default(),
            taken: planner.query.items.iter().map(|item| item.alias.to_owned()).collect(),
            partial: RefCell::default(),
        }
    }

    /// An alias that neither the user nor `query` has.
    pub fn alias(&self, query: &Query, stem: &str) -> String {
        let is_free = |alias: &String| !self.taken.contains(alias) && query.items.iter().all(|it| it.alias != alias);
        (1..).map(|number| format!("{stem}_{number}")).find(is_free).unwrap_or_default()
    }

    pub fn partial_alias(&self, query: &Query) -> String {
        let alias = self.alias(query, "partial");
        self.partial.borrow_mut().insert(alias.clone());
        alias
    }

    pub fn is_partial(&self, alias: &str) -> bool {
        self.partial.borrow().contains(alias)
    }

    /// Whether the statement at hand is the whole one, and not a query that it was cut into.
    pub fn is_outermost(&self) -> bool {
        self.depth.get() == 0
    }

    /// Plans a query whose rows another reads.
    pub fn plan(&self, text: String, goal: Goal) -> Found<Rc<Planned>> {
        let key = (text, goal);
        if let Some(known) = self.known.borrow().get(&key) {
            return Ok(known.clone());
        }
        if self.depth.get() >= MOST_DEPTH {
            return Ok(None);
        }
        // A query cannot be a part of its own plan.
        self.known.borrow_mut().insert(key.clone(), None);
        self.depth.set(self.depth.get() + 1);
        let planned = self.with_planner(&key.0, |planner| match planner.query {
            query if pushdown::may_yield_records(query) => Ok(None),
            query if query.sharded().next().is_none() => {
                let (step, rows) = (home::plan(query, planner.edits), Estimates::new(query).result(0));
                Ok(Some(Planned { step, cost: 0.0, rows, only_gathers: false, has_grid: false }))
            }
            _ => self.improve(planner, goal),
        });
        self.depth.set(self.depth.get() - 1);
        let planned = planned?.map(Rc::new);
        self.known.borrow_mut().insert(key, planned.clone());
        Ok(planned)
    }

    /// Takes the best rewrite for as long as that saves enough.
    pub fn improve(&self, planner: &Planner, goal: Goal) -> Found<Planned> {
        let inlined = rewrites::inline_ctes(planner.query).filter(|_| self.has_budget());
        if let Some(text) = inlined
            && let Some(planned) = self.with_planner(&text, |planner| self.improve(planner, goal))?
        {
            return Ok(Some(planned));
        }
        let subject = self.subject(planner, goal);
        self.improve_on(&subject, placement::best(&subject)?)
    }

    fn improve_on(&self, subject: &Subject, current: Option<Planned>) -> Found<Planned> {
        let cost = current.as_ref().map_or(f64::INFINITY, |planned| planned.cost);
        if subject.goal == Goal::Scan || cost <= FEW_STEPS * self.prices.step() {
            return Ok(current);
        }
        let mut best: Option<(String, Planned)> = None;
        for text in rewrites::candidates(subject).into_iter().take_while(|_| self.has_budget()) {
            let planned = self.with_planner(&text, |planner| placement::best(&self.subject(planner, subject.goal)))?;
            let bar = best.as_ref().map_or(cost * (1.0 - LEAST_SAVING), |(_, best)| best.cost);
            best = planned.filter(|planned| planned.cost < bar).map(|planned| (text, planned)).or(best);
        }
        let Some((text, planned)) = best else { return Ok(current) };
        self.with_planner(&text, |planner| self.improve_on(&self.subject(planner, subject.goal), Some(planned)))
    }

    fn has_budget(&self) -> bool {
        self.statements.get() < MOST_STATEMENTS
    }

    fn subject<'q, 'a>(&'s self, planner: &'s Planner<'q, 'a>, goal: Goal) -> Subject<'s, 'q, 'a> {
        Subject { search: self, planner, query: planner.query, estimates: Estimates::new(planner.query), goal }
    }

    fn with_planner(&self, text: &str, plan: impl FnOnce(&Planner) -> Found<Planned>) -> Found<Planned> {
        self.statements.set(self.statements.get() + 1);
        let Ok(statement) = Statement::parse_one(text) else { return Ok(None) };
        let planned = analyse(&statement, self.context).and_then(|query| {
            if query.items.len() > 2 * MOST_ITEMS {
                return Ok(None);
            }
            let edits = rewrite::common(&query, self.supplies)?;
            plan(&Planner::new(&query, self.supplies, &edits, true))
        });
        if let Err(PlanError::Sql(_)) = planned { Ok(None) } else { planned }
    }
}
