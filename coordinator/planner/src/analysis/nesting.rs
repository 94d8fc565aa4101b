//! How the levels, items and references of a statement lie within each other.

use super::{ItemId, LevelId, Query, Reference, Source, TOP, Test, Var};
use crate::syntax::tokens::Span;
use crate::syntax::tree;
use pg_query::NodeEnum;

impl<'a> Query<'a> {
    pub fn parent(&self, level: LevelId) -> Option<LevelId> {
        (0..level).rfind(|&outer| self.levels[outer].end > level)
    }

    /// Those in a level's own `FROM`.
    pub fn items_of(&self, level: LevelId) -> impl Iterator<Item = ItemId> + Clone {
        (0..self.items.len()).filter(move |&item| self.items[item].level == level)
    }

    pub fn is_inside(&self, item: ItemId, level: LevelId) -> bool {
        self.inside(level).contains(&self.items[item].level)
    }

    /// The item through which a level's rows are read, if there is just one.
    pub fn reader(&self, level: LevelId) -> Option<ItemId> {
        let item = (0..self.items.len()).find(|&item| self.body(item) == Some(level))?;
        let is_shared = matches!(self.items[item].source, Source::Cte(cte) if self.ctes[cte].uses.len() > 1);
        (!is_shared).then_some(item)
    }

    /// The tokens of a level that is a query.
    pub fn span_of_level(&self, level: LevelId) -> Option<Span> {
        match self.levels[level].node {
            _ if level == TOP => Some(self.statement.span()),
            Some(node) => self.statement.subquery(node),
            None => self.statement.arm(self.levels[level].select?),
        }
    }

    pub fn span_of(&self, reference: &Reference) -> Span {
        self.statement.tokens.name(reference.node.location, reference.node.fields.len())
    }

    /// Those in an expression and in its subqueries.
    pub fn references_in(&self, node: &NodeEnum) -> Vec<&Reference<'a>> {
        let mut found = Vec::new();
        tree::walk(node, &mut |inner| {
            if let NodeEnum::ColumnRef(reference) = inner {
                found.extend(self.references.get(&reference.location));
            }
            true
        });
        found
    }

    /// The items of its own level that a condition uses.
    pub fn items_tested(&self, condition: usize) -> Vec<ItemId> {
        let condition = &self.conditions[condition];
        let mut items = match condition.test {
            Test::Using(left, right) => vec![left.item, right.item],
            Test::Expression(node) => self.references_in(node).iter().filter_map(|it| it.meaning.item()).collect(),
        };
        items.retain(|&item| self.items[item].level == condition.level);
        items.sort_unstable();
        items.dedup();
        items
    }

    /// Whether an outer join may have padded an item with NULLs before a condition sees it.
    pub fn sees_padding(&self, condition: usize, item: ItemId) -> bool {
        self.items[item].nullable_from.is_some_and(|first| first <= condition)
    }

    /// The column of a table, or of a computed output, that a column is through any subqueries.
    pub fn root(&self, var: Var) -> Var {
        let inner = self.body(var.item).and_then(|level| self.levels[level].outputs.get(var.column)?.var);
        inner.map_or(var, |inner| self.root(inner))
    }
}
