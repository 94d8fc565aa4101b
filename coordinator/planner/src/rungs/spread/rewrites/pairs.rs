//! Finds the matches of an outer join or a correlated subquery that has no equality, such as a spatial one, beforehand.
//!
//! As it is written, its inner table would have to move and leave its indexes behind. The matching pairs are an inner
//! join, for which the outer table can move instead. They carry its primary key, by which each finds its outer row:
//!
//! `a LEFT JOIN b ON near(a, b)` becomes `a LEFT JOIN (SELECT a.id, b.* FROM a, b WHERE near(a, b)) b ON b.id = a.id`.
//!
//! If the subquery takes only the first rows of an order, each shard gives its own first rows for each outer row.

use super::block::ConditionId;
use crate::analysis::{ItemId, LevelId, Meaning, Placement, Query, Sharded, Table, Test, Var};
use crate::identifier;
use crate::rewrite::relations;
use crate::rungs::inputs::where_clause;
use crate::rungs::merge_rows::{Limit, direction};
use crate::rungs::probes::joined_columns;
use crate::rungs::spread::Subject;
use crate::rungs::spread::sources::{has_plain_references, listed, name_in_from, own_conditions, used_columns};
use crate::syntax::clauses::Clauses;
use crate::syntax::splice::Edits;
use crate::syntax::tree::{self, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::SubLinkType;
use std::collections::BTreeSet;

const OUTER: &str = "howdah_outer";
const INNER: &str = "howdah_inner";

struct Pairs<'p, 's, 'q, 'a> {
    subject: &'p Subject<'s, 'q, 'a>,
    query: &'q Query<'a>,
    inner: ItemId,
    outer: ItemId,
    /// Those that use no other item. They move into the new subquery.
    conditions: Vec<&'a NodeEnum>,
}

pub fn candidates(subject: &Subject) -> Vec<String> {
    subject.query.sharded().filter_map(|inner| Pairs::of(subject, inner)?.statement()).collect()
}

impl<'p, 's, 'q, 'a> Pairs<'p, 's, 'q, 'a> {
    fn of(subject: &'p Subject<'s, 'q, 'a>, table: Sharded) -> Option<Self> {
        let (query, inner) = (subject.query, table.key.item);
        let (own, level) = (&query.items[inner], query.items[inner].level);
        let is_in_exists = query.levels[level].link.is_some_and(|it| it.sub_link_type() == SubLinkType::ExistsSublink);
        let is_inner_side = own.nullable_from.is_some() || query.is_correlated(level);
        let is_replaceable = has_plain_references(query, inner) && (!own.starred || is_in_exists);
        if !is_inner_side || !is_replaceable || own.alias == INNER || joined_columns(query, inner).next().is_some() {
            return None;
        }
        let is_filter = |&index: &ConditionId| {
            let condition = &query.conditions[index];
            condition.level == level && condition.filters.contains(&inner) && !query.sees_padding(index, inner)
        };
        let tests =
            (0..query.conditions.len()).filter(is_filter).filter_map(|index| match query.conditions[index].test {
                Test::Expression(node) => Some((node, items_in(query, node)?)),
                Test::Using(..) => None,
            });
        let tests: Vec<_> = tests.filter(|(_, items)| items.contains(&inner)).collect();
        let order = query.levels[level].sort.iter().filter_map(|term| items_in(query, term.node?));
        let linked = tests.iter().map(|(_, items)| items.clone()).chain(order).filter(|items| items.len() == 2);
        let outer = linked.filter(|items| items.contains(&inner)).flatten().find(|&item| item != inner)?;
        let is_own = |items: &BTreeSet<ItemId>| items.iter().all(|item| [inner, outer].contains(item));
        let conditions = tests.iter().filter(|(_, items)| is_own(items)).map(|(node, _)| *node).collect();
        Some(Pairs { subject, query, inner, outer, conditions })
    }

    fn level(&self) -> LevelId {
        self.query.items[self.inner].level
    }

    fn statement(&self) -> Option<String> {
        let (query, table) = (self.query, self.query.table(self.inner)?);
        let (key, first_rows) = (self.outer_key()?, self.first_rows());
        let keys = || key.iter().zip(1..).map(|(&var, number)| (var, format!("{OUTER}_{}_{number}", self.outer)));
        let alias = |item: ItemId| identifier(query.items[item].alias);
        let same_row = keys().map(|(var, name)| {
            let column = identifier(query.items[self.outer].columns[var.column]);
            format!("{}.{name} = {}.{column}", alias(self.inner), alias(self.outer))
        });
        let mut same_row = Some(same_row.collect::<Vec<_>>().join(" AND "));

        let mut edits = Edits::new(query.statement);
        for node in &self.conditions {
            let is_link = items_in(query, node)?.contains(&self.outer);
            edits.replace(query.statement.expression(node)?, same_row.take_if(|_| is_link).unwrap_or("true".into()));
        }
        if let Some(same_row) = same_row {
            first_rows.as_ref()?;
            Clauses::within(query.statement, query.span_of_level(self.level())?)?.add_condition(&same_row, &mut edits);
        }

        let (columns, renamed) = (self.exported(), relations::renamed_columns(query, self.inner, table));
        let list = |prefix: &str| columns.iter().map(|&it| format!("{prefix}{}", renamed[it])).collect::<Vec<_>>();
        let conditions: Option<Vec<_>> =
            self.conditions.iter().map(|it| Some(format!("({})", self.text(it)?))).collect();
        let matches = format!("{} AS {INNER}{}", name_in_from(table), where_clause(conditions?));
        let (values, matches) = match first_rows {
            None => (list(&format!("{INNER}.")), matches),
            Some(tail) => {
                let first = self.subject.search.partial_alias(query);
                let values = listed(list(&format!("{INNER}.")).into_iter());
                (vec![format!("{first}.*")], format!("LATERAL (SELECT {values} FROM {matches}{tail}) AS {first}"))
            }
        };
        let keys = keys().map(|(var, name)| Some(format!("{} AS {name}", self.column(var)?)));
        let list = listed(keys.collect::<Option<Vec<_>>>()?.into_iter().chain(values));
        let pairs = format!("(SELECT {list} FROM {} AS {OUTER}, {matches})", self.outer_rows()?);
        relations::substitute(query, self.inner, table, pairs.into(), &mut edits);
        relations::restate_dependent_columns(query, self.inner, table, &mut edits).ok()?;
        Some(edits.render_all().to_string())
    }

    /// None unless the outer table's primary key is at hand wherever the two are compared.
    fn outer_key(&self) -> Option<Vec<Var>> {
        let (query, own) = (self.query, &self.query.items[self.outer]);
        // The children of an undistributed table can repeat its keys.
        let relation = query.table(self.outer).filter(|table| table.placement != Placement::Home)?.relation;
        let is_named = |item: ItemId| {
            let is_rival = |other: ItemId| other != item && query.items[other].alias == query.items[item].alias;
            !query.items[item].alias_hidden && !(0..query.items.len()).any(is_rival)
        };
        let inside = query.levels[self.level()].node.map(|node| query.references_in(node)).unwrap_or_default();
        let is_grouped = own.level != self.level()
            && query.levels[own.level].is_grouped()
            && inside.iter().any(|it| it.meaning.item() == Some(self.outer) && it.after_grouping);
        let is_usable = own.nullable_from.is_none() && relation.may_select && !is_grouped;
        let key = relation.primary_key.iter().map(|&number| {
            let var = Var { item: self.outer, column: relation.column_numbered(number)? };
            query.hashed_column(var).map(|_| var)
        });
        let key: Vec<_> = key.collect::<Option<_>>()?;
        (is_usable && is_named(self.inner) && is_named(self.outer) && !key.is_empty()).then_some(key)
    }

    fn outer_rows(&self) -> Option<String> {
        let table = self.query.table(self.outer)?;
        let conditions = own_conditions(self.query, self.outer, table);
        if conditions.is_empty() {
            return Some(name_in_from(table));
        }
        let key = self.outer_key()?;
        let is_used = |&(column, _): &(usize, _)| {
            self.query.items[self.outer].needed[column] || key.iter().any(|var| var.column == column)
        };
        let list =
            listed(table.relation.columns.iter().enumerate().filter(is_used).map(|(_, it)| identifier(&it.name)));
        Some(format!("(SELECT {list} FROM {}{})", name_in_from(table), where_clause(conditions)))
    }

    /// The `ORDER BY` and `LIMIT` for each shard, if they are all that the subquery does with the matches.
    fn first_rows(&self) -> Option<String> {
        let (query, own) = (self.query, &self.query.levels[self.level()]);
        let is_plain = !own.is_grouped() && !own.is_distinct() && own.windows.is_empty() && !own.traits.returns_set;
        let is_alone = query.items_of(self.level()).count() == 1
            && query.conditions.iter().filter(|it| it.level == self.level()).count() == self.conditions.len();
        let select = own.select.filter(|_| is_plain && is_alone)?;
        let term = |(term, sort): (&crate::analysis::Term, _)| {
            let is_own = |items: BTreeSet<_>| {
                items.contains(&self.inner) && items.iter().all(|item| [self.inner, self.outer].contains(item))
            };
            let node = term.node.filter(|node| items_in(query, node).is_some_and(is_own))?;
            Some(self.text(node)? + &direction(sort)?)
        };
        let order: Vec<_> = own.sort.iter().zip(nodes(&select.sort_clause)).map(term).collect::<Option<_>>()?;
        let order = if order.is_empty() { String::new() } else { format!(" ORDER BY {}", order.join(", ")) };
        let counts = [&select.limit_count, &select.limit_offset].into_iter().filter_map(tree::child);
        counts.map(|count| query.references_in(count).is_empty().then_some(())).collect::<Option<()>>()?;
        Some(order + &Limit::of(self.subject.planner, select)?.on_shard()?.to_string())
    }

    /// The inner table's columns that the rest of the statement uses.
    fn exported(&self) -> Vec<usize> {
        let query = self.query;
        let moved: Vec<_> = self.conditions.iter().flat_map(|node| query.references_in(node)).collect();
        let uses = |column, references: &mut dyn Iterator<Item = Meaning>| {
            references.filter(|it| matches!(it, Meaning::Column(var) | Meaning::Widened(var) if *var == Var { item: self.inner, column })).count()
        };
        let is_merged = |column| {
            let var = Var { item: self.inner, column };
            query.conditions.iter().any(|it| matches!(it.test, Test::Using(a, b) if a == var || b == var))
        };
        let is_used = |&column: &usize| {
            let here = uses(column, &mut moved.iter().map(|it| it.meaning));
            here == 0 || is_merged(column) || uses(column, &mut query.references.values().map(|it| it.meaning)) > here
        };
        used_columns(query, self.inner).into_iter().filter(is_used).collect()
    }

    /// As the new subquery calls it.
    fn column(&self, var: Var) -> Option<String> {
        let table: Table = self.query.table(var.item)?;
        let alias = if var.item == self.inner { INNER } else { OUTER };
        Some(format!("{alias}.{}", identifier(&table.relation.columns[var.column].name)))
    }

    fn text(&self, node: &NodeEnum) -> Option<String> {
        let mut edits = Edits::new(self.query.statement);
        for reference in self.query.references_in(node) {
            let Meaning::Column(var) = reference.meaning else { return None };
            edits.replace(self.query.span_of(reference), self.column(var)?);
        }
        Some(edits.render(self.query.statement.expression(node)?).to_string())
    }
}

/// The items whose columns an expression uses. None unless it can be evaluated wherever those are.
fn items_in(query: &Query, node: &NodeEnum) -> Option<BTreeSet<ItemId>> {
    if !query.traits_of(node).is_repeatable() || tree::contains(node, |it| matches!(it, NodeEnum::SubLink(_))) {
        return None;
    }
    let item = |meaning| if let Meaning::Column(var) = meaning { Some(var.item) } else { None };
    query.references_in(node).into_iter().map(|reference| item(reference.meaning)).collect()
}
