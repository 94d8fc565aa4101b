//! The ways in which a statement's rows can be divided among the groups.

use super::prices::Strategy;
use super::{Goal, Subject};
use crate::analysis::{ItemId, LevelId, Query, Sharded, TOP, Var};
use crate::hash::family;
use crate::locality::{Driver, equalities, groups_by};
use crate::syntax::tree::{child, nodes};
use pg_query::NodeEnum;
use pg_query::protobuf::JoinType;

/// The statement's rows are the union of those for each range of a column's hashes.
pub struct Anchor<'a> {
    pub driver: Driver<'a>,
    /// That column, or the two that a full join compares.
    pub columns: Vec<Var>,
    /// The ranges are those of the shards of the driver's table. Otherwise each group has one, and no table stays.
    pub on_shards: bool,
}

impl Anchor<'_> {
    /// Whether a distributed table is read where it is.
    pub fn keeps(&self, table: Sharded) -> bool {
        let is_sent = self.columns.iter().any(|var| var.item == table.key.item && *var != table.key);
        self.on_shards && !is_sent && self.driver.covers(table)
    }
}

pub fn all<'a>(subject: &Subject<'_, '_, 'a>) -> Vec<Anchor<'a>> {
    let (query, flow) = (subject.query, &subject.planner.flow);
    let is_partial = |level: LevelId| {
        let is_marked = |item: ItemId| subject.search.is_partial(query.items[item].alias);
        query.levels[level].is_limited() && query.reader(level).is_some_and(is_marked)
    };
    let anchor = |table, columns: &[Var], on_shards| {
        let driver = Driver::dividing(query, flow, table, columns, TOP, &is_partial)?;
        Some(Anchor { driver, columns: columns.to_vec(), on_shards })
    };
    let mut anchors: Vec<_> = query.sharded().filter_map(|table| anchor(table, &[table.key], true)).collect();
    let may_repartition = subject.goal != Goal::Scan && subject.search.prices.strategy != Strategy::Broadcast;
    let Some(any) = query.sharded().next().filter(|_| may_repartition) else { return anchors };

    let mut joined: Vec<_> = flow.edges().map(|(from, _)| vec![from]).collect();
    joined.extend((0..query.levels.len()).flat_map(|level| full_join_columns(query, level)));
    let regrouped = regrouped_columns(query);
    joined.extend(regrouped.iter().map(|&var| vec![var]));
    joined.retain(|columns| columns.iter().all(|&var| query.hashed_column(var).is_some() && can_send(query, var.item)));
    joined.sort_unstable();
    joined.dedup();
    for columns in joined {
        let Some(in_buckets) = anchor(any, &columns, false) else { continue };
        let mut hosts: Vec<_> = query.sharded().filter(|table| in_buckets.driver.reaches(table.key)).collect();
        hosts.retain(|table| can_receive(query, *table, columns[0]));
        hosts.sort_by_key(|table| table.colocation);
        hosts.dedup_by_key(|table| table.colocation);
        // A table's own key on its own shards is among the first anchors.
        let is_known = |host: &Sharded| {
            query.as_sharded(columns[0].item).is_some_and(|it| columns == [it.key] && it.colocation == host.colocation)
        };
        anchors.extend(hosts.iter().filter(|host| !is_known(host)).filter_map(|&host| anchor(host, &columns, true)));
        let is_other = |var: Var| var.item != query.root(columns[0]).item && query.as_sharded(var.item).is_some();
        let meets_another = columns.len() > 1 || flow.reach(columns[0]).into_iter().any(is_other);
        anchors.extend(((meets_another || regrouped.contains(&columns[0])) && hosts.is_empty()).then_some(in_buckets));
    }
    anchors
}

/// The columns by which any aggregate or window of the statement can be finished in each bucket.
fn regrouped_columns(query: &Query) -> Vec<Var> {
    let top = &query.levels[TOP];
    let partitions =
        top.windows.iter().copied().chain(top.named_windows()).flat_map(|window| nodes(&window.partition_clause));
    let columns = top.group.iter().filter_map(|term| term.var).chain(partitions.filter_map(|node| query.var(node)));
    columns.filter(|&var| groups_by(query, TOP, Some(var))).collect()
}

/// Whether rows that are sent by the hash of a column arrive at the shards that have the equal keys.
pub fn can_receive(query: &Query, table: Sharded, by: Var) -> bool {
    table.is_hashed()
        && query.hashed_column(by).is_some_and(|it| family(it.base_type) == family(table.key_column().base_type))
}

/// Whether an item can be read by itself, and its rows sent anywhere.
fn can_send(query: &Query, item: ItemId) -> bool {
    let Some(level) = query.body(item) else { return query.table(item).is_some() };
    // People rely on the order of a subquery that is joined to nothing.
    let is_ordered = query.inside(level).any(|inner| !query.levels[inner].sort.is_empty());
    let is_joined = query.items_of(query.items[item].level).nth(1).is_some();
    query.is_closed(level) && query.reader(level).is_some() && (is_joined || !is_ordered)
}

/// The pairs of columns that a level's first two items compare in a full join, if no later join pads them.
fn full_join_columns(query: &Query, level: LevelId) -> Vec<Vec<Var>> {
    let is_join = |side| matches!(child(side), Some(NodeEnum::JoinExpr(_)));
    let mut first = query.levels[level].select.and_then(|select| nodes(&select.from_clause).next());
    loop {
        let Some(NodeEnum::JoinExpr(join)) = first else { return Vec::new() };
        match join.jointype() {
            JoinType::JoinInner | JoinType::JoinLeft => first = child(&join.larg),
            JoinType::JoinFull if !is_join(&join.larg) && !is_join(&join.rarg) => break,
            _ => return Vec::new(),
        }
    }
    let sides: Vec<_> = query.items_of(level).take(2).collect();
    let conditions = query.conditions.iter().filter(|it| it.level == level && it.filters.is_empty());
    let pairs = conditions.flat_map(|condition| equalities(query, condition)).map(|(a, b)| vec![a.min(b), a.max(b)]);
    pairs.filter(|pair| pair.iter().map(|var| var.item).eq(sides.iter().copied())).collect()
}
