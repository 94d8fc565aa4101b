//! `MERGE` on many shards. Each source row must meet all its matches, and be inserted at most once.

use super::insert::with_hash;
use super::modify::{self, refuse_key_change};
use super::one_shard::{Stored, inserted_keys, keeps_hash};
use super::stages::{Kept, Stages};
use super::{Planner, inputs, retained, run};
use crate::analysis::{ItemId, Placement, Sharded, Source, TOP, Test, Var, Write, calls, merge_clauses};
use crate::expand::defaults;
use crate::expand::insert::{self, Row};
use crate::hash::{family, oid};
use crate::locality::Driver;
use crate::locality::pins::{compared_pairs, has_star};
use crate::locality::positions::compared_hash;
use crate::plan::{Access, Delivery, Input, Part, Step, Target};
use crate::rewrite::relations;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::{Span, Tokens};
use crate::syntax::tree::child;
use crate::{PlanError, identifier, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::{AExprKind, CmdType, MergeMatchKind, MergeStmt, MergeWhenClause, Token};

struct Merge<'p, 'q, 'a> {
    planner: &'p Planner<'q, 'a>,
    node: &'a MergeStmt,
    write: &'q Write<'a>,
    target: Sharded<'a>,
}

pub fn plan<'a>(planner: &Planner<'_, 'a>, node: &'a MergeStmt) -> Result<Step, PlanError> {
    let query = planner.query;
    let (write, target) = planner.target()?;
    if !modify::keeps_key(planner, write, target) {
        return refuse_key_change(target);
    }
    let merge = Merge { planner, node, write, target };
    let (inserted, source_keys) = (inserted_keys(query, TOP, target), merge.source_keys());
    let acts_on_unmatched_targets = merge.has(MergeMatchKind::MergeWhenNotMatchedBySource);
    // A row that moves cannot match the same source row again if the match depends on its key.
    let is_keyed = !source_keys.is_empty() || planner.flow.pin(target.key).is_some() || !query.kept.is_empty();
    let is_keyed = is_keyed || target.appended().is_some();
    let driver = match inserted.as_deref() {
        Some([]) if is_keyed || acts_on_unmatched_targets => Driver::of(query, &planner.flow, target, TOP),
        Some(keys @ [_, ..]) if !acts_on_unmatched_targets => merge.colocated_source(keys),
        _ => None,
    };
    if let Some(driver) = driver.filter(|_| !query.levels[TOP].traits.needs_home || !merge.inserts()) {
        return modify::in_place(planner, &driver);
    }
    let Some(layout) = merge.layout().filter(|_| !acts_on_unmatched_targets) else {
        return refuse(
            "a MERGE that is not co-located needs one table or subquery with known columns as its source",
            "Put the source in a subquery that lists its columns, and leave out WHEN NOT MATCHED BY SOURCE.",
        );
    };
    let is_inserted = |key: &&Var| inserted.iter().flatten().all(|it| matches!(it, Stored::Column(var) if var == *key));
    match source_keys.iter().find(is_inserted).filter(|_| inserted.is_some() && merge.rest_is_local(&layout)) {
        Some(&key) => merge.repartitioned(&layout, key),
        None => merge.in_stages(&layout),
    }
}

/// Its syntax needs PostgreSQL 17, which is also the first to allow that.
pub fn may_stand_in_with(node: &MergeStmt, write: &Write) -> bool {
    !write.returning.is_empty() || acts_on_unmatched_target(node)
}

/// Whether it has `WHEN NOT MATCHED BY SOURCE`.
pub fn acts_on_unmatched_target(node: &MergeStmt) -> bool {
    merge_clauses(node).any(|clause| clause.match_kind() == MergeMatchKind::MergeWhenNotMatchedBySource)
}

/// The statement's own tokens from `start` on, without those in parentheses or in a `CASE`.
pub fn outside_cases(tokens: &Tokens, start: usize) -> Vec<usize> {
    let mut open_cases = 0;
    let is_outside_case = |&index: &usize| {
        open_cases += i32::from(tokens.kind(index) == Token::Case) - i32::from(tokens.kind(index) == Token::EndP);
        open_cases == 0
    };
    tokens.outermost(start..tokens.len()).filter(is_outside_case).collect()
}

/// The tokens of the statement's parts.
struct Layout<'a> {
    with: Span,
    target: Span,
    source: Span,
    item: ItemId,
    condition: Span,
    clauses: Vec<Clause<'a>>,
}

struct Clause<'a> {
    node: &'a MergeWhenClause,
    span: Span,
    /// Empty if it has none.
    condition: Span,
}

impl<'a> Merge<'_, '_, 'a> {
    fn has(&self, kind: MergeMatchKind) -> bool {
        merge_clauses(self.node).any(|clause| clause.match_kind() == kind)
    }

    fn inserts(&self) -> bool {
        merge_clauses(self.node).any(|clause| clause.command_type() == CmdType::CmdInsert)
    }

    /// The source's columns that `ON` equates with the target's key.
    fn source_keys(&self) -> Vec<Var> {
        let query = self.planner.query;
        let conditions =
            query.conditions.iter().filter(|it| it.level == TOP && it.filters.contains(&self.write.target));
        let sides = conditions.filter_map(|condition| match condition.test {
            Test::Expression(NodeEnum::AExpr(test))
                if test.kind() == AExprKind::AexprOp && calls::is_equality(test, query.context.facts) =>
            {
                child(&test.lexpr).zip(child(&test.rexpr))
            }
            _ => None,
        });
        let pairs = sides.flat_map(|(left, right)| compared_pairs(left, right)).flat_map(|(a, b)| [(a, b), (b, a)]);
        let others =
            pairs.filter(|(own, _)| query.var(own) == Some(self.target.key)).filter_map(|(_, it)| query.var(it));
        // Whatever equals an integer or a uuid can be cast to it. Strings have several notions of equality.
        let key = family(self.target.key_column().base_type);
        let casts_exactly = |var: &Var| match query.origin(*var) {
            Some(origin) => origin.deterministic && family(origin.base_type) == key,
            None => [oid::INT8, oid::UUID].contains(&key),
        };
        others.filter(|var| self.write.merge_source.contains(&var.item) && casts_exactly(var)).collect()
    }

    /// A source table whose rows are in the shard of their matches and of the rows that they insert.
    fn colocated_source(&self, inserted: &[Stored]) -> Option<Driver<'a>> {
        let (query, target) = (self.planner.query, self.target);
        let drivers = query.sharded().filter_map(|table| Driver::of(query, &self.planner.flow, table, TOP));
        let is_its_key = |driver: &Driver, value: &Stored| match *value {
            Stored::Column(var) => driver.key == Some(var) && keeps_hash(query, var, target.key_column()),
            Stored::Expression(_) => false,
        };
        let mut sources = drivers.filter(|driver| self.write.merge_source.contains(&driver.item));
        sources.find(|driver| driver.covers(target) && inserted.iter().all(|value| is_its_key(driver, value)))
    }

    /// None unless the source is one item whose columns are all known.
    fn layout(&self) -> Option<Layout<'a>> {
        let query = self.planner.query;
        let tokens = &query.statement.tokens;
        let mut items = self.write.merge_source.clone().filter(|&item| query.items[item].level == TOP);
        let item = items.next().filter(|&item| items.next().is_none() && !query.items[item].open)?;
        if !relations::system_columns(query, item).is_empty() || !self.write.returning.is_empty() {
            return None;
        }
        let target = relations::extent(query, self.target.table).0;
        let on = tokens.find(target.end..tokens.len(), Token::On)?;
        let outside = outside_cases(tokens, on);
        let find =
            |from: usize, kind| outside.iter().copied().find(|&index| index >= from && tokens.kind(index) == kind);
        let first = find(on, Token::When)?;
        let mut start = first;
        let clause = |node: &'a MergeWhenClause| {
            let then = find(start, Token::Then)?;
            let condition = find(start, Token::And).filter(|&and| and < then).map_or(then, |and| and + 1)..then;
            let end = find(then, Token::When).unwrap_or(tokens.len());
            Some(Clause { node, span: std::mem::replace(&mut start, end)..end, condition })
        };
        let clauses = merge_clauses(self.node).map(clause).collect::<Option<_>>()?;
        Some(Layout {
            with: 0..target.start - 2,
            source: target.end + 1..on,
            target,
            item,
            condition: on + 1..first,
            clauses,
        })
    }

    /// Whether a shard can evaluate all but the source.
    fn rest_is_local(&self, layout: &Layout) -> bool {
        let query = self.planner.query;
        let first = query.items[layout.item].later_levels;
        let is_local = |level: usize| {
            let own = &query.levels[level];
            !own.traits.needs_home && (query.is_correlated(level) || !own.traits.volatile && !own.is_limited())
        };
        let is_copied = |source| match source {
            Source::Table(table) => table.placement == Placement::Reference && !table.is_locked,
            Source::Cte(cte) => query.ctes[cte].owner != TOP,
            Source::Excluded(_) | Source::Subquery(_) | Source::Function => true,
        };
        !query.levels[TOP].traits.needs_home
            && (first..query.levels.len()).all(is_local)
            && query.items.iter().filter(|item| item.level >= first).all(|item| is_copied(item.source))
    }

    /// A read of the source, and the positions of the columns that it gives. It has one at least.
    fn source(&self, layout: &Layout) -> Result<(Step, Vec<usize>), PlanError> {
        let (statement, item) = (self.planner.query.statement, &self.planner.query.items[layout.item]);
        let mut needed: Vec<_> = (0..item.columns.len()).filter(|&column| item.needed[column]).collect();
        needed.extend((needed.is_empty() && !item.columns.is_empty()).then_some(0));
        let is_unique = |&at: &usize| item.columns.iter().filter(|&&name| name == item.columns[at]).count() == 1;
        if needed.is_empty() || !needed.iter().all(is_unique) {
            return refuse("the columns of this MERGE's source need names of their own", "Label each with AS.");
        }
        let list: Vec<_> = needed.iter().map(|&column| identifier(item.columns[column])).collect();
        let (with, source) = (statement.slice(layout.with.clone()), statement.slice(layout.source.clone()));
        // A subquery on its own can be divided among its shards.
        let query = self.planner.query;
        let is_whole = layout.with.is_empty() && needed.len() == item.columns.len();
        let body = query
            .body(layout.item)
            .filter(|_| is_whole)
            .and_then(|level| statement.subquery(query.levels[level].node?));
        let text = body.map_or_else(
            || format!("{with} SELECT {} FROM {source}", list.join(", ")),
            |span| statement.slice(span).into(),
        );
        Ok((self.planner.subplan(&text)?, needed))
    }

    fn source_alias(&self, layout: &Layout) -> String {
        identifier(Some(self.planner.query.items[layout.item].alias).filter(|it| !it.is_empty()).unwrap_or("source"))
    }

    /// Each source row goes to the one shard that can hold its matches.
    fn repartitioned(&self, layout: &Layout, key: Var) -> Result<Step, PlanError> {
        let query = self.planner.query;
        let (source, needed) = self.source(layout)?;
        let position = needed.iter().take_while(|&&column| column != key.column).count();
        let hash = compared_hash(&format!("c{}", position + 1), self.target);
        let source = with_hash(source, needed.len(), &hash);
        let columns = needed.iter().map(|&column| query.items[layout.item].columns[column].to_owned()).collect();
        let input = Input { delivery: Delivery::ByHash, ..inputs::whole(source, columns) };

        let mut edits = self.planner.on_shards.clone();
        relations::detach_references_to(query, layout.item, &mut edits)?;
        edits.forget(layout.source.clone());
        edits.replace(layout.source.clone(), sql![Part::Input(0), " AS ", self.source_alias(layout)]);
        let later = query.items[layout.item].later_levels;
        let is_moved = |item: ItemId| item != self.write.target && query.items[item].level < later;
        retained::adapt(self.planner, &mut edits, &is_moved, false)?;
        let sql = edits.render_clauses(layout.with.end..query.statement.span().end);
        let shards = Target::all_shards(self.target.colocation);
        Ok(run(shards, sql, Access::TopLevelWrite, vec![input]))
    }

    /// The matches are found and locked. Matched source rows are then merged, and the others inserted.
    fn in_stages(&self, layout: &Layout) -> Result<Step, PlanError> {
        let (planner, query) = (self.planner, self.planner.query);
        let (matched, unmatched): (Vec<_>, Vec<_>) =
            layout.clauses.iter().partition(|clause| clause.node.match_kind() == MergeMatchKind::MergeWhenMatched);
        self.check_repeatable(layout, &unmatched)?;
        let mut edits = Edits::new(query.statement);
        relations::detach_references_to(query, layout.item, &mut edits)?;
        let text = |span: &Span| edits.render_clauses(span.clone()).to_string();
        let (with, target, condition) = (text(&layout.with), text(&layout.target), text(&layout.condition));
        // Only the source has used the statement's CTEs, unless a later subquery does.
        let later = query.items[layout.item].later_levels..query.levels.len();
        let with =
            if later.into_iter().any(|level| query.levels[level].cte_reach == TOP) { with } else { String::new() };

        let (source, needed) = self.source(layout)?;
        let width = needed.len();
        let numbered = sql!["SELECT *, pg_catalog.row_number() OVER () FROM ", Part::Input(0), " AS source"];
        let numbered =
            run(Target::AnyGroup, numbered, Access::Read, vec![inputs::whole(source, inputs::numbered(width))]);
        let mut stages = Stages::new(planner);
        let source = stages.read(numbered, width + 1);

        let alias = self.source_alias(layout);
        let names = || needed.iter().map(|&column| query.items[layout.item].columns[column]);
        let columns: Vec<_> = names().map(identifier).chain(["howdah_number".to_owned()]).collect();
        let acts = matched.iter().any(|clause| clause.node.command_type() != CmdType::CmdNothing);
        let lock = format!("FOR NO KEY UPDATE OF {}", identifier(query.items[self.write.target].alias));
        let (joined, lock) = (source.text_as(&alias, &columns), if acts { &*lock } else { "" });
        let matches = format!("{with} SELECT howdah_number FROM {target}, {joined} WHERE {condition} {lock}");
        let matches = stages.read(planner.subplan(&matches)?, 1);
        let rows = |test: &str| {
            let found = format!("SELECT FROM {} WHERE found.number = kept.c{}", found_text(matches), width + 1);
            format!("({} WHERE {test} ({found})) AS {alias}", source.renamed(names()))
        };

        if acts {
            let clauses: Vec<_> = matched.iter().map(|clause| text(&clause.span)).collect();
            let merge =
                format!("{with} MERGE INTO {target} USING {} ON {condition} {}", rows("EXISTS"), clauses.join(" "));
            stages.counted_write(planner.subplan(&merge)?, None);
        }
        let mut earlier = String::new();
        for clause in unmatched {
            let own = if clause.condition.is_empty() { "true".to_owned() } else { text(&clause.condition) };
            if clause.node.command_type() == CmdType::CmdInsert {
                let (head, rows) = (self.insert_text(clause, &edits)?, rows("NOT EXISTS"));
                stages.counted_write(
                    planner.subplan(&format!("{with} {head} FROM {rows} WHERE {earlier}({own})"))?,
                    None,
                );
            }
            earlier += &format!("({own}) IS NOT TRUE AND ");
        }
        Ok(stages.returning(&[]))
    }

    /// The stages evaluate the conditions again, and each sees what the earlier ones wrote.
    fn check_repeatable(&self, layout: &Layout, unmatched: &[&Clause]) -> Result<(), PlanError> {
        let query = self.planner.query;
        let conditions = unmatched.iter().filter_map(|clause| child(&clause.node.condition));
        let is_volatile = conditions.chain(child(&self.node.join_condition)).any(|node| query.traits_of(node).volatile);
        let first = query.items[layout.item].later_levels;
        let relation = self.target.table.relation;
        let is_changed = |id| id == relation.id || relation.dependents.contains(&id);
        let reads_changes = query.items.iter().filter(|item| item.level >= first).any(|item| match item.source {
            Source::Table(table) => is_changed(table.relation.id),
            Source::Cte(cte) => query.ctes[cte].owner == TOP,
            Source::Excluded(_) | Source::Subquery(_) | Source::Function => false,
        });
        if is_volatile || reads_changes {
            return refuse(
                "the clauses of a MERGE that does not join on the shard key cannot have volatile conditions, or read \
                 its target or a CTE",
                "Compute those values in the source.",
            );
        }
        Ok(())
    }

    /// An `INSERT … SELECT` up to its `FROM`.
    fn insert_text(&self, clause: &Clause, edits: &Edits) -> Result<String, PlanError> {
        let (query, node) = (self.planner.query, clause.node);
        let columns = insert::columns(self.target.table, &node.target_list, Some(node.values.len()));
        let columns: Option<Vec<_>> = columns.and_then(|columns| columns.into_iter().collect());
        let values = query.statement.tokens.find(clause.condition.end..clause.span.end, Token::Values);
        let Some((columns, values)) = columns.zip(values).filter(|_| !has_star(&node.values)) else {
            return refuse("this MERGE must give each inserted column a value of its own", "List the values.");
        };
        let row = Row::at(query, values + 1, &node.values);
        let stored = columns.iter().zip(row.items).filter(|(column, _)| !column.generated);
        let (names, values): (Vec<_>, Vec<_>) = stored
            .map(|(column, (value, span))| match value {
                NodeEnum::SetToDefault(_) => (identifier(&column.name), defaults::text(column).to_owned()),
                _ => (identifier(&column.name), edits.render(span).to_string()),
            })
            .unzip();
        let table = self.target.table.relation.qualified_name();
        Ok(format!("INSERT INTO {table} ({}) SELECT {}", names.join(", "), values.join(", ")))
    }
}

fn found_text(matches: Kept) -> String {
    matches.text_as("found", &["number".to_owned()])
}
