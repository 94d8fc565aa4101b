//! Cuts a grouped query into what the shards select and what is made of that.

use crate::analysis::labels::Unlabelled;
use crate::analysis::{Meaning, TOP, calls};
use crate::locality::Driver;
use crate::plan::{Input, Sql};
use crate::rewrite::keep_label;
use crate::rungs::Planner;
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tree::{self, child, nodes};
use pg_query::NodeEnum;
use serde_json::Value;

pub struct Split<'p, 'q, 'a> {
    pub planner: &'p Planner<'q, 'a>,
    pub driver: &'p Driver<'a>,
    pub clauses: &'p Clauses,
    /// Equal distinct values will meet in one bucket, which counts them.
    pub counts_in_buckets: bool,
    pub may_read_twice: bool,
    /// What the shards select.
    pub columns: Vec<Column>,
    /// The aggregates of distinct values that the buckets evaluate.
    pub counted: Vec<String>,
    /// The inputs that follow the partial groups.
    pub percentiles: Vec<Input>,
    /// Turn the statement's select list and later clauses into those of the last step.
    edits: Edits<'a>,
    /// Each `GROUP BY` expression, its outline and its column's position.
    groups: Vec<(&'a NodeEnum, Value, usize)>,
}

#[derive(PartialEq)]
pub struct Column {
    sql: Sql,
    pub role: Role,
}

#[derive(PartialEq)]
pub enum Role {
    Group,
    /// Two shards may have the same value of a `DISTINCT` aggregate, so they return the values themselves.
    Values,
    /// The text around it that makes one of several, with the same type.
    State([String; 2]),
}

impl Role {
    pub fn is_grouped(&self) -> bool {
        !matches!(self, Role::State(_))
    }
}

fn name(position: usize) -> String {
    format!("part.c{}", position + 1)
}

fn group_by(terms: impl Iterator<Item = String>) -> String {
    terms.reduce(|list, term| list + ", " + &term).map(|list| format!(" GROUP BY {list}")).unwrap_or_default()
}

/// The statement's `WITH`, a select list, and its `FROM` and `WHERE`.
pub fn select_on_shards(planner: &Planner, clauses: &Clauses, list: Sql) -> Sql {
    let edits = &planner.on_shards;
    sql![edits.render_clauses(0..clauses.select + 1), " ", list, " ", edits.render_clauses(clauses.from..clauses.group)]
}

/// Drops the statement's `WITH`, and puts `source` in place of its clauses from `FROM` up to the token `end`.
pub fn read_from(clauses: &Clauses, end: usize, source: Sql, edits: &mut Edits) {
    for (span, sql) in [(0..clauses.select + 1, "SELECT".into()), (clauses.from..end, sql!["FROM ", source])] {
        edits.forget(span.clone());
        edits.replace(span, sql);
    }
}

impl<'p, 'q, 'a> Split<'p, 'q, 'a> {
    pub fn new(planner: &'p Planner<'q, 'a>, driver: &'p Driver<'a>, clauses: &'p Clauses) -> Self {
        Split {
            planner,
            driver,
            clauses,
            counts_in_buckets: false,
            may_read_twice: false,
            columns: Vec::new(),
            counted: Vec::new(),
            percentiles: Vec::new(),
            edits: planner.edits.clone(),
            groups: Vec::new(),
        }
    }

    /// None if the statement needs more than partial groups can hold.
    pub fn rewrite_statement(&mut self) -> Option<()> {
        let (query, top) = (self.planner.query, &self.planner.query.levels[TOP]);
        let select = top.select?;
        for &(written, term) in &top.grouped {
            let node = term.node?;
            let position = match self.group_position(node) {
                Some(position) => position,
                None => self.position(self.render(node)?, Role::Group),
            };
            self.groups.push((node, tree::outline(node), position));
            // A number still names the same output.
            if top.has_grouping_sets && tree::constant(written).is_none() {
                self.edits.replace(self.span(written)?, name(position));
            }
        }
        if top.has_grouping_sets && !self.has_distinct_groups() {
            return None;
        }
        let terms = || top.sort.iter().chain(&top.distinct_on);
        let hidden = terms().filter(|term| term.output.is_none()).map(|term| term.node);
        top.outputs.iter().map(|output| output.node).chain(hidden).try_for_each(|node| self.rewrite(node?))?;
        let single = [&select.having_clause, &select.limit_count, &select.limit_offset].into_iter().filter_map(child);
        single.chain(nodes(&select.window_clause)).try_for_each(|node| self.rewrite(node))?;
        // `ORDER BY` may use an output's name.
        let names_output = |(_, it): &(_, &Unlabelled)| {
            let position = tree::targets(&select.target_list).position(|target| std::ptr::eq(target, it.target));
            position.is_some() && terms().any(|term| term.output == position)
        };
        query.unlabelled.iter().filter(names_output).for_each(|(&at, _)| keep_label(query, at, &mut self.edits));
        Some(())
    }

    /// Each set pads its own terms with NULLs, so two spellings of one must not be taken for two terms.
    fn has_distinct_groups(&self) -> bool {
        let query = self.planner.query;
        let computed = || self.groups.iter().map(|(node, ..)| *node).filter(|node| query.var(node).is_none());
        let references: Vec<_> = computed().flat_map(|node| query.references_in(node)).collect();
        let holds_another =
            |node| tree::contains(node, |inner| !std::ptr::eq(inner, node) && self.group_position(inner).is_some());
        references.windows(2).all(|pair| pair[0].node.fields.len() == pair[1].node.fields.len())
            && !computed().any(holds_another)
    }

    pub fn on_shards(&self) -> Sql {
        let grouped = self.columns.iter().zip(1..).filter(|(column, _)| column.role.is_grouped());
        let list = Sql::join(self.columns.iter().map(|column| column.sql.clone()), ", ");
        sql![
            select_on_shards(self.planner, self.clauses, list),
            group_by(grouped.map(|(_, number): (_, usize)| number.to_string()))
        ]
    }

    /// Makes one of the partial groups that are alike. If it `counts`, what is counted follows the columns.
    pub fn combined(&self, part: Sql, counts: bool) -> Sql {
        let columns = || self.columns.iter().enumerate().map(|(position, column)| (name(position), &column.role));
        let is_counted = |role: &Role| counts && *role == Role::Values;
        let list = columns().map(|(name, role)| match role {
            Role::State([before, after]) => format!("{before}{name}{after}"),
            _ if is_counted(role) => "true".into(),
            _ => name,
        });
        let list = Sql::join(list.chain(self.counted.iter().filter(|_| counts).cloned()), ", ");
        let grouped = columns().filter(|(_, role)| role.is_grouped() && !is_counted(role));
        sql!["SELECT ", list, " FROM ", part, group_by(grouped.map(|(name, _)| name))]
    }

    pub fn counted_names(&self) -> impl Iterator<Item = String> {
        (1..=self.counted.len()).map(|number| format!("d{number}"))
    }

    /// Turn the statement into one that reads the partial groups.
    pub fn finished(&self, part: Sql) -> Edits<'a> {
        let (mut edits, clauses) = (self.edits.clone(), self.clauses);
        let groups = match self.planner.query.levels[TOP].has_grouping_sets {
            true => sql![" ", edits.render_clauses(clauses.group..clauses.having)],
            false => group_by(self.groups.iter().map(|&(.., position)| name(position))).into(),
        };
        read_from(clauses, clauses.having, sql![part, groups], &mut edits);
        edits
    }

    pub fn render(&self, node: &NodeEnum) -> Option<Sql> {
        Some(self.planner.on_shards.render(self.planner.query.statement.expression(node)?))
    }

    /// Has the shards select something, and returns the name under which it arrives.
    pub fn column(&mut self, sql: Sql, role: Role) -> String {
        name(self.position(sql, role))
    }

    fn position(&mut self, sql: Sql, role: Role) -> usize {
        let column = Column { sql, role };
        self.columns.iter().position(|known| *known == column).unwrap_or_else(|| {
            self.columns.push(column);
            self.columns.len() - 1
        })
    }

    fn span(&self, node: &NodeEnum) -> Option<std::ops::Range<usize>> {
        let statement = self.planner.query.statement;
        match node {
            NodeEnum::ColumnRef(it) => Some(statement.tokens.name(it.location, it.fields.len())),
            _ => statement.expression(node),
        }
    }

    /// Makes an expression read the partial groups.
    fn rewrite(&mut self, node: &'a NodeEnum) -> Option<()> {
        let query = self.planner.query;
        let (span, replacement) = match (node, self.group_position(node)) {
            (_, Some(position)) => (self.span(node)?, name(position).into()),
            (NodeEnum::ColumnRef(_) | NodeEnum::SubLink(_), _) => return None,
            (NodeEnum::FuncCall(call), _) if calls::traits(node, query.context.facts).aggregate => {
                if call.agg_within_group {
                    self.percentile(call)?
                } else {
                    (query.statement.filtered_call(call), self.aggregate(call)?.into())
                }
            }
            _ => {
                let mut outcome = Some(());
                tree::each_child(node, &mut |operand| outcome = outcome.and_then(|()| self.rewrite(operand)));
                return outcome;
            }
        };
        self.edits.replace(span, replacement);
        Some(())
    }

    pub fn group_position(&self, node: &NodeEnum) -> Option<usize> {
        let query = self.planner.query;
        let mut alike =
            self.groups.iter().filter(|(group, ..)| std::mem::discriminant(*group) == std::mem::discriminant(node));
        let found = match query.meaning(node) {
            Some(meaning @ Meaning::Column(_)) => alike.find(|(group, ..)| query.meaning(group) == Some(meaning)),
            _ if matches!(node, NodeEnum::AConst(_)) => None,
            _ => alike.find(|(_, outline, _)| *outline == tree::outline(node)),
        };
        found.map(|&(.., position)| position)
    }
}
