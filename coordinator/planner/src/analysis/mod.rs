//! What a statement means: which relation each name is, which column each reference is, and what its calls do.
//!
//! The statement is known to be valid, so nothing is checked here. Where the meaning is unknown, the model says so and
//! the rungs assume the worst.

mod bind;
pub mod calls;
mod expressions;
mod from;
pub mod labels;
mod nesting;
mod scope;
mod writes;

pub use bind::analyse;
pub use writes::merge_clauses;

use crate::facts::{Column, Relation};
use crate::plan::{Appended, Effects};
use crate::{Context, Statement};
use calls::Traits;
use howdah_common::ids::ColocationId;
use howdah_common::layout::Layout;
use pg_query::protobuf::{ColumnRef, CommonTableExpr, FuncCall, RangeTableSample, RangeVar, SelectStmt, WindowDef};
use pg_query::{Node, NodeEnum};
use std::collections::BTreeMap;
use std::ops::Range;

/// Levels are numbered in the order in which they are entered, so those inside a level follow it.
pub type LevelId = usize;
pub type ItemId = usize;

pub const TOP: LevelId = 0;

/// In a statement that the planner has written, `howdah.kept(n) AS alias (columns)` stands for the rows of a stage.
/// No such function exists, so no client's statement has it.
pub const KEPT_FUNCTION: &str = "howdah.kept";

pub struct Query<'a> {
    pub statement: &'a Statement,
    pub context: Context<'a>,
    pub levels: Vec<Level<'a>>,
    pub items: Vec<Item<'a>>,
    pub ctes: Vec<Cte<'a>>,
    pub conditions: Vec<Condition<'a>>,
    /// By location.
    pub references: BTreeMap<i32, Reference<'a>>,
    /// Items of select lists that take their name from the node at a location.
    pub unlabelled: BTreeMap<i32, labels::Unlabelled<'a>>,
    pub effects: Effects,
    /// The calls of [`KEPT_FUNCTION`], each with its stage.
    pub kept: Vec<(&'a FuncCall, usize)>,
}

/// One `SELECT`, set operation, `VALUES` list or write.
#[derive(Default)]
pub struct Level<'a> {
    /// None for an arm of a set operation.
    pub node: Option<&'a NodeEnum>,
    pub select: Option<&'a SelectStmt>,
    pub write: Option<Write<'a>>,
    /// The expression whose subquery it is.
    pub link: Option<&'a pg_query::protobuf::SubLink>,
    /// The first level that is not inside it.
    pub end: LevelId,
    pub outputs: Vec<Output<'a>>,
    /// More columns follow `outputs`, of which nothing is known.
    pub open: bool,
    /// What every grouping set has.
    pub group: Vec<Term<'a>>,
    /// What any has, each as it is written.
    pub grouped: Vec<(&'a NodeEnum, Term<'a>)>,
    pub has_grouping_sets: bool,
    pub distinct_on: Vec<Term<'a>>,
    pub sort: Vec<Term<'a>>,
    pub aggregates: Vec<&'a FuncCall>,
    pub windows: Vec<&'a WindowDef>,
    /// Of its own expressions, without those of the levels inside it.
    pub traits: Traits,
    /// One of its aggregates is not in `aggregates`: it stands in a subquery or has special syntax.
    pub has_hidden_aggregate: bool,
    /// A function in its `FROM` is volatile.
    pub has_volatile_source: bool,
    /// The outermost level whose columns it uses, and whose CTEs it uses. Levels inside it count.
    pub column_reach: LevelId,
    pub cte_reach: LevelId,
}

pub struct Write<'a> {
    pub target: ItemId,
    /// The level that gives an `INSERT` its rows.
    pub source: Option<LevelId>,
    /// The `USING` side of a `MERGE`.
    pub merge_source: Range<ItemId>,
    /// Empty without `RETURNING`.
    pub returning: &'a [Node],
    /// The row that `ON CONFLICT DO UPDATE` calls `excluded`.
    pub excluded: Option<ItemId>,
    /// What `SET` gives each column. None where that is not one whole expression.
    pub assignments: Vec<(&'a str, Option<&'a NodeEnum>)>,
}

#[derive(Clone)]
pub struct Output<'a> {
    pub name: &'a str,
    /// None where it comes from `*` or a set operation.
    pub node: Option<&'a NodeEnum>,
    /// The column that it plainly is.
    pub var: Option<Var>,
}

/// An item of `GROUP BY`, `ORDER BY` or `DISTINCT ON`.
#[derive(Clone, Copy, Default)]
pub struct Term<'a> {
    pub node: Option<&'a NodeEnum>,
    pub var: Option<Var>,
    /// The output that it names or numbers.
    pub output: Option<usize>,
}

/// A column of an item.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Var {
    pub item: ItemId,
    pub column: usize,
}

/// A relation, subquery or function in `FROM`, or the target of a write.
pub struct Item<'a> {
    pub level: LevelId,
    pub alias: &'a str,
    pub source: Source<'a>,
    /// Under their aliases.
    pub columns: Vec<&'a str>,
    /// More columns follow, of which nothing is known.
    pub open: bool,
    /// The first level that comes after it in the text.
    pub later_levels: LevelId,
    /// Which columns the statement uses.
    pub needed: Vec<bool>,
    /// The conditions from this index on may see it padded with NULLs by an outer join.
    pub nullable_from: Option<usize>,
    /// A `*` covers it.
    pub starred: bool,
    /// It is inside a join with an alias, which hides its own.
    pub alias_hidden: bool,
}

#[derive(Clone, Copy)]
pub enum Source<'a> {
    Table(Table<'a>),
    /// The proposed row of an upsert into this table.
    Excluded(Table<'a>),
    Subquery(LevelId),
    Cte(usize),
    Function,
}

#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub node: &'a RangeVar,
    pub sample: Option<&'a RangeTableSample>,
    pub relation: &'a Relation,
    pub placement: Placement,
    pub is_target: bool,
    pub is_locked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Only the home group has its rows.
    Home,
    Reference,
    /// `key` is a position among the relation's columns.
    Sharded {
        colocation: ColocationId,
        key: usize,
    },
}

pub struct Cte<'a> {
    pub node: &'a CommonTableExpr,
    pub name: &'a str,
    pub owner: LevelId,
    /// None until its body has been bound, so a recursive reference sees None.
    pub body: Option<LevelId>,
    pub aliases: Vec<&'a str>,
    pub uses: Vec<ItemId>,
    pub recursive: bool,
}

/// One operand of the `AND` in a `WHERE` or `ON`, or one column of a `USING`.
pub struct Condition<'a> {
    pub level: LevelId,
    pub test: Test<'a>,
    /// The items of its level whose rows count for nothing unless they pass it.
    pub filters: Range<ItemId>,
}

#[derive(Clone, Copy)]
pub enum Test<'a> {
    Expression(&'a NodeEnum),
    Using(Var, Var),
}

pub struct Reference<'a> {
    pub node: &'a ColumnRef,
    pub meaning: Meaning<'a>,
    /// It is evaluated after its own level has formed groups.
    pub after_grouping: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Meaning<'a> {
    Column(Var),
    /// A column of `USING` that has this one's value and perhaps a wider type.
    Widened(Var),
    System(ItemId, &'a str),
    WholeRow(ItemId),
    /// `t.*` where it stands for each column.
    EachColumn(ItemId),
    /// `t.f`, where `f` is a function of the row.
    RowFunction(ItemId),
    Unknown,
}

impl Meaning<'_> {
    pub fn item(self) -> Option<ItemId> {
        match self {
            Meaning::Column(var) | Meaning::Widened(var) => Some(var.item),
            Meaning::System(item, _)
            | Meaning::WholeRow(item)
            | Meaning::EachColumn(item)
            | Meaning::RowFunction(item) => Some(item),
            Meaning::Unknown => None,
        }
    }
}

/// One use of a distributed table.
#[derive(Clone, Copy)]
pub struct Sharded<'a> {
    pub table: Table<'a>,
    pub colocation: ColocationId,
    /// Rows of the co-location that have equal keys are in one shard. No column of an append table is like that, so
    /// its key is a column past its last, which nothing can name.
    pub key: Var,
    /// Rows can be sent to its shards by the hash of a value only if it [`Sharded::is_hashed`].
    pub layout: &'a Layout,
    declared_key: usize,
}

impl<'a> Sharded<'a> {
    /// The distribution column.
    pub fn key_column(&self) -> &'a Column {
        &self.table.relation.columns[self.declared_key]
    }

    pub fn is_hashed(&self) -> bool {
        *self.layout == Layout::Hash
    }

    /// Present for an append or single-shard table, whose rows go where there is room.
    pub fn appended(&self) -> Option<Appended> {
        let (relation, colocation) = (self.table.relation, self.colocation);
        let table = Appended { id: relation.id, namespace: relation.namespace, colocation };
        (!self.layout.has_key()).then_some(table)
    }
}

impl<'a> Level<'a> {
    /// Those of its `WINDOW` clause.
    pub fn named_windows(&self) -> impl Iterator<Item = &'a WindowDef> + use<'a> {
        let clause = self.select.into_iter().flat_map(|select| crate::syntax::tree::nodes(&select.window_clause));
        clause.filter_map(|node| if let NodeEnum::WindowDef(window) = node { Some(&**window) } else { None })
    }

    pub fn is_grouped(&self) -> bool {
        let has_clause = self.select.is_some_and(|it| !it.group_clause.is_empty() || it.having_clause.is_some());
        has_clause || self.has_hidden_aggregate || !self.aggregates.is_empty()
    }

    pub fn has_locking_clause(&self) -> bool {
        self.select.is_some_and(|select| !select.locking_clause.is_empty())
    }

    pub fn is_limited(&self) -> bool {
        self.select.is_some_and(|select| select.limit_count.is_some() || select.limit_offset.is_some())
    }

    pub fn is_distinct(&self) -> bool {
        self.select.is_some_and(|select| !select.distinct_clause.is_empty())
    }
}

impl<'a> Query<'a> {
    pub fn table(&self, item: ItemId) -> Option<Table<'a>> {
        if let Source::Table(table) = self.items[item].source { Some(table) } else { None }
    }

    pub fn tables(&self) -> impl Iterator<Item = (ItemId, Table<'a>)> {
        (0..self.items.len()).filter_map(|item| Some((item, self.table(item)?)))
    }

    pub fn as_sharded(&self, item: ItemId) -> Option<Sharded<'a>> {
        let table = self.table(item)?;
        let Placement::Sharded { colocation, key } = table.placement else { return None };
        let layout = self.context.database.colocations.get(&colocation).map_or(&Layout::Hash, |it| &it.layout);
        // The copies of a view that hides the key hold rows as an append table's shards do: anywhere.
        let (layout, key) =
            if key < table.relation.columns.len() { (layout, key) } else { (&Layout::Append { open: None }, 0) };
        let column = if layout.has_key() { key } else { table.relation.columns.len() };
        Some(Sharded { table, colocation, key: Var { item, column }, layout, declared_key: key })
    }

    pub fn sharded(&self) -> impl Iterator<Item = Sharded<'a>> {
        (0..self.items.len()).filter_map(|item| self.as_sharded(item))
    }

    pub fn writes(&self) -> impl Iterator<Item = (LevelId, &Write<'a>)> {
        self.levels.iter().enumerate().filter_map(|(id, level)| Some((id, level.write.as_ref()?)))
    }

    pub fn meaning(&self, node: &NodeEnum) -> Option<Meaning<'a>> {
        let NodeEnum::ColumnRef(reference) = node else { return None };
        Some(self.references.get(&reference.location)?.meaning)
    }

    /// The column whose value an expression plainly has.
    pub fn var(&self, node: &NodeEnum) -> Option<Var> {
        if let Meaning::Column(var) | Meaning::Widened(var) = self.meaning(node)? { Some(var) } else { None }
    }

    /// The level whose outputs are an item's columns.
    pub fn body(&self, item: ItemId) -> Option<LevelId> {
        match self.items[item].source {
            Source::Subquery(level) => Some(level),
            Source::Cte(cte) => self.ctes[cte].body.filter(|_| !self.ctes[cte].recursive),
            Source::Table(_) | Source::Excluded(_) | Source::Function => None,
        }
    }

    /// The table's column that a column is, through any subqueries.
    pub fn origin(&self, mut var: Var) -> Option<&'a Column> {
        loop {
            match self.table(var.item) {
                Some(table) => return table.relation.columns.get(var.column),
                None => var = self.levels[self.body(var.item)?].outputs.get(var.column)?.var?,
            }
        }
    }

    /// The same, if its equal values have equal hashes.
    pub fn hashed_column(&self, var: Var) -> Option<&'a Column> {
        self.origin(var).filter(|column| column.hashable && column.deterministic)
    }

    /// How many shards a co-location has, and in how many groups.
    pub fn spread_of(&self, colocation: ColocationId) -> (f64, f64) {
        let shards = self.context.database.colocations.get(&colocation).map_or(&[][..], |it| &it.shards);
        let groups: std::collections::BTreeSet<_> = shards.iter().map(|shard| shard.group).collect();
        (shards.len().max(1) as f64, groups.len().max(1) as f64)
    }

    pub fn level_of(&self, node: &NodeEnum) -> Option<LevelId> {
        self.levels.iter().position(|level| level.node.is_some_and(|own| std::ptr::eq(own, node)))
    }

    /// A level and those inside it.
    pub fn inside(&self, level: LevelId) -> Range<LevelId> {
        level..self.levels[level].end
    }

    pub fn is_correlated(&self, level: LevelId) -> bool {
        self.levels[level].column_reach < level
    }

    /// Whether a level means the same when it stands alone.
    pub fn is_closed(&self, level: LevelId) -> bool {
        !self.is_correlated(level) && self.levels[level].cte_reach >= level
    }

    /// Of every expression in the statement.
    pub fn traits(&self) -> Traits {
        self.levels.iter().fold(Traits::default(), |all, level| all | level.traits)
    }

    pub fn traits_of(&self, node: &NodeEnum) -> Traits {
        calls::traits_within(node, self.context.facts)
    }
}
