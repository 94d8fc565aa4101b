//! `SELECT … FOR UPDATE` and its like on many shards. It locks the rows that one PostgreSQL would, in the same order.

use super::inputs::{self, Inputs};
use super::merge_rows::{Limit, column_name, direction};
use super::stages::{self, Stages};
use super::{Planner, beside, row_ids, run};
use crate::analysis::{ItemId, Query, TOP, Term, Var};
use crate::locality::positions::row_hash;
use crate::locality::{Driver, equalities};
use crate::plan::{Access, Input, Locking, Part, Sql, Step, Supplied, Target};
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::nodes;
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::{LockClauseStrength, LockWaitPolicy, LockingClause, SelectStmt};

/// None unless the statement's own locking clause reaches a distributed table.
pub fn plan(planner: &Planner) -> Result<Option<Step>, PlanError> {
    let query = planner.query;
    let top = &query.levels[TOP];
    let Some(select) = top.select.filter(|_| top.has_locking_clause() && query.writes().next().is_none()) else {
        return Ok(None);
    };
    let locked = || query.sharded().filter(|sharded| sharded.table.is_locked);
    let drivers: Vec<_> = locked().filter_map(|table| Driver::of(query, &planner.flow, table, TOP)).collect();
    let Some(first) = drivers.first() else { return Ok(None) };
    if !top.is_limited() && top.sort.is_empty() {
        let inputs = beside::inputs(planner, first)?;
        let sql = inputs.edits.render_all();
        return Ok(Some(beside::fragment(planner, first, inputs, sql, Access::Read)));
    }
    let driver = drivers.iter().find(|driver| determines_each_row(query, driver));
    let inputs = beside::inputs(planner, driver.unwrap_or(first))?;
    let planned = match driver.filter(|_| locking_clauses(select).all(keeps_row_still)) {
        Some(driver) if top.is_limited() || driver.table.table.relation.may_select => {
            row_ids::check_readable(driver.table.table)?;
            in_turn(planner, select, driver, inputs)
        }
        None if top.is_limited() => {
            return refuse(
                "a query that locks the first rows of many shards must give at most one row for each row of a locked \
                 table, and cannot use FOR KEY SHARE",
                "Test the other tables with EXISTS, or filter on one shard key value.",
            );
        }
        _ => all_at_once(planner, select, first, inputs),
    };
    match planned {
        Some(step) => Ok(Some(step)),
        None => refuse(
            "the order or the limit of this locking query cannot be applied across shards",
            "Use a plain ORDER BY, and a constant or a parameter as the limit.",
        ),
    }
}

fn locking_clauses(select: &SelectStmt) -> impl Iterator<Item = &LockingClause> {
    nodes(&select.locking_clause)
        .filter_map(|node| if let NodeEnum::LockingClause(it) = node { Some(it) } else { None })
}

/// Under the weakest lock a row can still be updated, which gives it another `ctid`.
fn keeps_row_still(clause: &LockingClause) -> bool {
    clause.strength() != LockClauseStrength::LcsForkeyshare
}

fn locking_text(select: &SelectStmt) -> String {
    let text = |clause: &LockingClause| {
        let strength = match clause.strength() {
            LockClauseStrength::LcsForkeyshare => "KEY SHARE",
            LockClauseStrength::LcsForshare => "SHARE",
            LockClauseStrength::LcsFornokeyupdate => "NO KEY UPDATE",
            _ => "UPDATE",
        };
        let names = nodes(&clause.locked_rels).filter_map(|node| match node {
            NodeEnum::RangeVar(named) => Some(identifier(&named.relname)),
            _ => None,
        });
        let (of, names) = (if clause.locked_rels.is_empty() { "" } else { " OF " }, Sql::join(names, ", "));
        let policy = match clause.wait_policy() {
            LockWaitPolicy::LockWaitSkip => " SKIP LOCKED",
            LockWaitPolicy::LockWaitError => " NOWAIT",
            _ => "",
        };
        format!(" FOR {strength}{of}{names}{policy}")
    };
    locking_clauses(select).map(text).collect()
}

/// Whether every other item of `FROM` is joined to the driver by its whole primary key.
fn determines_each_row(query: &Query, driver: &Driver) -> bool {
    let conditions = || query.conditions.iter().filter(|condition| condition.level == TOP);
    let mut open: Vec<_> =
        (0..query.items.len()).filter(|&it| query.items[it].level == TOP && it != driver.item).collect();
    let is_determined = |item: ItemId, open: &[ItemId]| {
        let Some(table) = query.table(item).filter(|table| !table.relation.primary_key.is_empty()) else {
            return false;
        };
        let pairs = conditions().filter(|it| it.filters.contains(&item)).flat_map(|it| equalities(query, it));
        let pairs: Vec<_> = pairs.flat_map(|(a, b)| [(a, b), (b, a)]).collect();
        table.relation.primary_key.iter().all(|&number| {
            let own = table.relation.column_numbered(number).map(|column| Var { item, column });
            pairs.iter().any(|&(a, b)| Some(a) == own && !open.contains(&b.item))
        })
    };
    while let Some(position) = open.iter().position(|&item| is_determined(item, &open)) {
        open.remove(position);
    }
    driver.path == [TOP] && open.is_empty() && !query.items[driver.item].alias_hidden
}

/// The pieces of the statement, as a shard runs them.
struct Pieces {
    with: Sql,
    /// From `SELECT` to the end of its list, followed by what is sorted by.
    list: Sql,
    /// What is sorted by, each after a comma.
    sorted: Sql,
    directions: Vec<String>,
    from: Sql,
    condition: Option<Sql>,
    width: usize,
    limit: Limit,
}

impl Pieces {
    fn of(planner: &Planner, select: &SelectStmt, edits: &Edits) -> Option<Pieces> {
        let query = planner.query;
        let (top, clauses) = (&query.levels[TOP], Clauses::of(query.statement)?);
        let term = |term: &Term| match (term.node, term.var) {
            (Some(node), _) => Some(edits.render(query.statement.expression(node)?)),
            (None, var) => var.map(|Var { item, column }| {
                format!("{}.{}", identifier(query.items[item].alias), identifier(query.items[item].columns[column]))
                    .into()
            }),
        };
        let terms: Vec<_> = top.sort.iter().map(|it| Some(sql![", ", term(it)?])).collect::<Option<_>>()?;
        let sorted = Sql::join(terms, "");
        let own = if top.outputs.is_empty() {
            "SELECT true".into()
        } else {
            edits.render_clauses(clauses.select..clauses.from)
        };
        Some(Pieces {
            with: sql![edits.render_clauses(0..clauses.select), if clauses.select > 0 { " " } else { "" }],
            list: sql![own, sorted.clone()],
            sorted,
            directions: nodes(&select.sort_clause).map(direction).collect::<Option<_>>()?,
            from: sql![" ", edits.render_clauses(clauses.from..clauses.filter)],
            condition: (clauses.filter < clauses.group)
                .then(|| edits.render_clauses(clauses.filter + 1..clauses.group)),
            width: (!top.open).then_some(top.outputs.len())?,
            limit: Limit::of(planner, select).filter(|limit| !limit.with_ties)?,
        })
    }

    fn filter(&self, more: Option<Sql>) -> Sql {
        let own = self.condition.clone().map(|condition| sql!["(", condition, ")"]);
        let all = Sql::join(own.into_iter().chain(more), " AND ");
        sql![if all.0.is_empty() { "" } else { " WHERE " }, all]
    }

    /// Sorts by the columns from this position on, which `name` names.
    fn order(&self, first: usize, name: fn(usize) -> String) -> String {
        let terms: Vec<_> = self.directions.iter().zip(first..).map(|(direction, at)| name(at) + direction).collect();
        if terms.is_empty() { String::new() } else { format!(" ORDER BY {}", terms.join(", ")) }
    }

    fn first_sorted(&self) -> usize {
        self.width.max(1)
    }

    fn columns(&self) -> usize {
        self.first_sorted() + self.directions.len()
    }

    /// Sorts and limits the locked rows.
    fn result(&self, rows: Sql) -> Sql {
        let order = self.order(self.first_sorted(), column_name);
        sql!["SELECT ", inputs::numbered(self.width).join(", "), " FROM ", rows, order, self.limit.sql()]
    }
}

fn position(index: usize) -> String {
    (index + 1).to_string()
}

/// Every row is wanted, so the shards lock theirs side by side.
fn all_at_once(planner: &Planner, select: &SelectStmt, driver: &Driver, inputs: Inputs) -> Option<Step> {
    let pieces = Pieces::of(planner, select, &inputs.edits)?;
    let rows = sql![pieces.with.clone(), pieces.list.clone(), pieces.from.clone(), pieces.filter(None)];
    let sql = sql![rows, pieces.order(pieces.first_sorted(), position), locking_text(select)];
    let locked =
        inputs::whole(beside::fragment(planner, driver, inputs, sql, Access::Read), inputs::numbered(pieces.columns()));
    Some(run(Target::AnyGroup, pieces.result(sql![Part::Input(0), " AS locked"]), Access::Read, vec![locked]))
}

fn with_inputs(sql: Sql, inputs: &[Sql]) -> Sql {
    let parts = sql.0.into_iter().map(|part| match part {
        Part::Input(index) if index < inputs.len() => inputs[index].clone(),
        Part::Quoted(inner) => Part::Quoted(with_inputs(inner, inputs)).into(),
        other => other.into(),
    });
    Sql::join(parts, "")
}

fn in_turn(planner: &Planner, select: &SelectStmt, driver: &Driver, inputs: Inputs) -> Option<Step> {
    let query = planner.query;
    let pieces = Pieces::of(planner, select, &inputs.edits)?;
    // Inputs are read once, however many rounds the locking takes.
    let mut stages = Stages::new(planner);
    let keep = |input: Input| {
        let names = input.columns.clone();
        stages.input(input).renamed_sql(names.iter().map(String::as_str))
    };
    let kept: Vec<_> = inputs.list.into_iter().map(keep).collect();
    let resolve = |sql| with_inputs(sql, &kept);

    let [spare, rows] = [(); 2].map(|()| planner.supplies.parameter(Supplied::Variable));
    let alias = identifier(query.items[driver.item].alias);
    let (row, wanted) = (row_ids::within_shard(driver.table.table, &alias), pieces.limit.rows_needed());
    let limit = sql![" LIMIT greatest(", wanted.clone(), " + CAST(", Part::Parameter(spare), " AS bigint), 0)"];
    let list = sql![format!("SELECT {}, {row}", row_hash(query, driver.table)), pieces.sorted.clone()];
    let scan = sql![pieces.with.clone(), list, pieces.from.clone(), pieces.filter(None)];
    let scan = resolve(sql![scan, pieces.order(2, position), limit.clone()]);
    let scan = run(planner.flow.target(driver.table), scan, Access::Read, Vec::new());
    let merge = sql![
        "SELECT c1, c2, ",
        wanted,
        " FROM ",
        Part::Input(0),
        " AS candidates",
        pieces.order(2, column_name),
        limit
    ];
    let scanned = inputs::whole(scan, inputs::numbered(2 + pieces.directions.len()));

    let chosen = row_ids::is_among(driver.table.table, &alias, Part::Parameter(rows).into());
    let list = sql![pieces.list.clone(), format!(", CAST({row} AS pg_catalog.text)")];
    let lock = sql![pieces.with.clone(), list, pieces.from.clone(), pieces.filter(Some(chosen))];
    let lock = resolve(sql![lock, pieces.order(pieces.first_sorted(), position), locking_text(select)]);
    let shards = Target::all_shards(driver.table.colocation);
    let skips_locked = beside::skips_locked(planner, &driver.table);
    let locking = Locking {
        candidates: run(Target::AnyGroup, merge, Access::Read, vec![scanned]),
        spare,
        lock: stages::rows(run(shards, lock, Access::Read, Vec::new()), pieces.columns() + 1),
        rows,
        skips_locked,
        is_ordered: !skips_locked && !pieces.directions.is_empty(),
    };
    let locked = stages.lock(locking);
    Some(stages.then(stages::select(pieces.result(locked.sql()))))
}
