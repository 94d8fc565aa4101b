//! Finds a table by whose shards a level's rows can be divided.

use super::{Flow, separates};
use crate::analysis::{ItemId, LevelId, Query, Sharded, Source, Var};
use std::collections::HashSet;

/// The rows that a level's `FROM` and `WHERE` give are the union of those for each shard of this table.
pub struct Driver<'a> {
    pub table: Sharded<'a>,
    /// The item of that level through which the table enters it.
    pub item: ItemId,
    /// The column of that level that is the table's key, if one is.
    pub key: Option<Var>,
    /// That level and those between it and the table.
    pub path: Vec<LevelId>,
    reached: HashSet<Var>,
}

impl<'a> Driver<'a> {
    /// None if an outer join, a limit or a group on the way to `root` mixes the rows of different shards.
    pub fn of(query: &Query<'a>, flow: &Flow, table: Sharded<'a>, root: LevelId) -> Option<Self> {
        Self::dividing(query, flow, table, &[table.key], root, &|_| false)
    }

    /// The same for rows that are sent to the shards of `table` by the hash of a column. Two columns are those that a
    /// full join compares, each of which divides its own side. A level that `is_partial` may give each shard's own first rows.
    pub fn dividing(
        query: &Query<'a>,
        flow: &Flow,
        table: Sharded<'a>,
        by: &[Var],
        root: LevelId,
        is_partial: &dyn Fn(LevelId) -> bool,
    ) -> Option<Self> {
        let (mut item, mut key, mut path) = (by.first()?.item, (by.len() == 1).then_some(by[0]), Vec::new());
        loop {
            let level = query.items[item].level;
            let is_full_join = path.is_empty() && by.len() > 1;
            path.push(level);
            if query.items[item].nullable_from.is_some() && !is_full_join {
                return None;
            }
            if level == root {
                let reached = by.iter().flat_map(|&var| flow.reach(var)).collect();
                return Some(Driver { table, item, key, path, reached });
            }
            // People rely on the order of a subquery, and PostgreSQL keeps it.
            if !(separates(query, level, key) && query.levels[level].sort.is_empty() || is_partial(level)) {
                return None;
            }
            item = (0..query.items.len()).find(|&reader| query.body(reader) == Some(level))?;
            if matches!(query.items[item].source, Source::Cte(cte) if query.ctes[cte].uses.len() > 1) {
                return None;
            }
            let column = query.levels[level].outputs.iter().position(|output| key.is_some() && output.var == key);
            key = column.map(|column| Var { item, column });
        }
    }

    /// Whether the rows that count in a shard are those whose value in this column belongs there.
    pub fn reaches(&self, var: Var) -> bool {
        self.reached.contains(&var)
    }

    /// Whether another table's rows that count are in the same shard as the driver's.
    pub fn covers(&self, other: Sharded) -> bool {
        other.colocation == self.table.colocation && self.reached.contains(&other.key)
    }
}

/// Whether shards could disagree on a level that PostgreSQL would evaluate once.
pub fn is_unstable(query: &Query, driver: &Driver, level: LevelId) -> bool {
    let own = &query.levels[level];
    let picks_rows = own.is_limited() || !own.distinct_on.is_empty() || !own.windows.is_empty();
    let is_per_row = driver.path.contains(&level) || query.is_correlated(level);
    let has_random_sample = || {
        let mut tables =
            query.tables().filter(|&(item, _)| query.items[item].level == level && item != driver.table.key.item);
        tables.any(|(item, table)| table.sample.is_some() && query.as_sharded(item).is_none())
    };
    own.has_volatile_source || has_random_sample() || !is_per_row && (own.traits.volatile || picks_rows)
}
