//! Commands that act on a table's storage, and so have to name its shards: `TRUNCATE`, `VACUUM` and their like.

use super::calls::{call_all, complete_rows, keyed, marked, run_at_home, run_everywhere, run_scripts};
use super::reading::{self, deparse, node};
use super::relations::{self, Kind, NAMED, Relation};
use super::{change, global_index};
use crate::executor::{Call, Executor};
use howdah_common::error::SqlResult;
use howdah_common::ids::GroupId;
use pg_query::protobuf::{
    ClusterStmt, DropBehavior, RangeVar, ReindexObjectType, ReindexStmt, TruncateStmt, VacuumRelation, VacuumStmt,
};
use pg_query::{Node, NodeEnum};

/// Each group truncates shells and shards in one statement, because foreign keys tie them together.
pub async fn truncate(executor: &mut Executor, text: &str, truncate: &TruncateStmt) -> SqlResult<String> {
    let cascades = truncate.behavior() == DropBehavior::DropCascade;
    let reached = format!("howdah.{}({NAMED})", if cascades { "with_referrers" } else { "with_all_partitions" });
    let names = listed_names(&truncate.relations);
    let tables = relations::describe_query(executor, &reached, names).await?;
    if !relations::any(&tables, Kind::Distributed) && !relations::any(&tables, Kind::Reference) {
        return run_at_home(executor, text).await;
    }
    relations::are_temporary(&tables)?;

    executor.hold_groups(Call::internal("SELECT howdah.hold_groups(false)")).await?;
    let (groups, names): (_, Vec<_>) = (executor.groups(), tables.iter().map(|table| &table.name).collect());
    let names = relations::text_array(&names);
    executor.call(GroupId::HOME, keyed(executor, "SELECT howdah.await_growth($1, $2)").bind(&names)).await?;
    call_all(executor, &groups, keyed(executor, "SELECT howdah.begin_truncation($1, $2)").bind(&names)).await?;
    let mut elsewhere = Vec::new();
    let mut tag = String::new();
    for (group, shards) in relations::counterparts(executor, &tables, false).await? {
        let mut own = truncate.clone();
        own.relations.extend(shards.into_iter().map(range_node));
        own.restart_seqs &= group == GroupId::HOME;
        let sql = marked(&deparse(NodeEnum::TruncateStmt(own))?);
        if group == GroupId::HOME {
            tag = run_at_home(executor, &sql).await?;
        } else {
            elsewhere.push((group, Call::internal(sql)));
        }
    }
    executor.call_each(elsewhere).await?;
    let end = keyed(executor, "SELECT howdah.truncate_entries($1, $2), howdah.set_mode($1, NULL)");
    call_all(executor, &groups, end.bind(names)).await?;
    Ok(tag)
}

/// The names of some relations, as a `text[]`.
pub fn listed_names(named: &[Node]) -> String {
    relations::text_array(&relations::names(reading::relations(named)))
}

pub async fn vacuum(executor: &mut Executor, text: &str, vacuum: &VacuumStmt) -> SqlResult<String> {
    let target = |shard| node(NodeEnum::VacuumRelation(VacuumRelation { relation: Some(shard), ..Default::default() }));
    let for_shards = |shards: Vec<RangeVar>| {
        vec![NodeEnum::VacuumStmt(VacuumStmt { rels: shards.into_iter().map(target).collect(), ..vacuum.clone() })]
    };
    let tag = run_on_named(executor, text, reading::relations(&vacuum.rels), for_shards).await?;
    if !vacuum.is_vacuumcmd || reading::option(&vacuum.options, "analyze").is_some() {
        let names = listed_names(&vacuum.rels);
        let named = relations::describe_query(executor, &format!("howdah.with_all_partitions({NAMED})"), names).await?;
        let placed = named.into_iter().filter(|table| matches!(table.kind, Kind::Distributed | Kind::Reference));
        let names = (!vacuum.rels.is_empty()).then(|| placed.map(|table| table.name).collect());
        crate::statistics::after_analysis(executor, names).await?;
    }
    Ok(tag)
}

/// The leaves of a partitioned table or index. PostgreSQL would take a transaction for each, which it cannot inside the
/// statement's own. None for any other relation, and where PostgreSQL's error about that is the right answer.
async fn leaves(executor: &mut Executor, name: Option<String>) -> SqlResult<Option<Vec<[String; 3]>>> {
    let Some(name) = name.filter(|_| executor.in_transaction() && !executor.in_block()) else { return Ok(None) };
    let ask = Call::internal("SELECT * FROM howdah.name_leaves(pg_catalog.to_regclass($1))").bind(name);
    let rows = executor.call(GroupId::HOME, ask).await?;
    Ok((!rows.rows.is_empty()).then(|| complete_rows(rows).collect()))
}

fn range_var(schemaname: String, relname: String) -> Option<RangeVar> {
    Some(RangeVar { schemaname, relname, inh: true, ..Default::default() })
}

pub async fn cluster(executor: &mut Executor, text: &str, cluster: &ClusterStmt) -> SqlResult<String> {
    let table = cluster.relation.as_ref().filter(|_| !cluster.indexname.is_empty());
    let index = table.map(|table| relations::quoted([&*table.schemaname, &cluster.indexname]));
    if let Some(leaves) = leaves(executor, index).await? {
        for [schema, indexname, table] in leaves {
            let own = ClusterStmt { relation: range_var(schema, table), indexname, ..cluster.clone() };
            Box::pin(self::cluster(executor, &deparse(NodeEnum::ClusterStmt(own.clone()))?, &own)).await?;
        }
        return Ok("CLUSTER".into());
    }
    let for_shard = |shard| NodeEnum::ClusterStmt(ClusterStmt { relation: Some(shard), ..cluster.clone() });
    let tag =
        run_on_named(executor, text, &cluster.relation, |shards| shards.into_iter().map(for_shard).collect()).await?;
    // The table remembers the index, so the other groups' shells must too.
    if let Some(table) = relations::names(table).pop() {
        let index = relations::quoted([&*cluster.indexname]);
        change::run_text(executor, &format!("ALTER TABLE {table} CLUSTER ON {index}")).await?;
    }
    Ok(tag)
}

pub async fn reindex(executor: &mut Executor, text: &str, reindex: &ReindexStmt) -> SqlResult<String> {
    if let Some(leaves) = leaves(executor, relations::names(&reindex.relation).pop()).await? {
        for [schema, name, _] in leaves {
            let own = ReindexStmt { relation: range_var(schema, name), ..reindex.clone() };
            Box::pin(self::reindex(executor, &deparse(NodeEnum::ReindexStmt(own.clone()))?, &own)).await?;
        }
        return Ok("REINDEX".into());
    }
    let is_schema = reindex.kind() == ReindexObjectType::ReindexObjectSchema;
    let kind = if is_schema { ReindexObjectType::ReindexObjectTable.into() } else { reindex.kind };
    let for_shard = |shard| NodeEnum::ReindexStmt(ReindexStmt { kind, relation: Some(shard), ..reindex.clone() });
    let for_shards = |shards: Vec<RangeVar>| shards.into_iter().map(for_shard).collect();
    if !is_schema {
        let tag = run_on_named(executor, text, &reindex.relation, for_shards).await?;
        if executor.in_transaction() {
            let named = relations::describe(executor, &relations::names(&reindex.relation)).await?;
            global_index::rebuild(executor, &named).await?;
        }
        return Ok(tag);
    }
    let tag = run_at_home(executor, &marked(text)).await?;
    let tables = relations::describe_query(executor, "howdah.placed_tables_in($1)", reindex.name.clone()).await?;
    run_on_counterparts(executor, &tables, for_shards).await?;
    Ok(tag)
}

/// Runs the client's statement at home and then its like on the shards. One that names nothing means every table, so
/// it runs unchanged in each group.
async fn run_on_named<'a>(
    executor: &mut Executor,
    text: &str,
    named: impl IntoIterator<Item = &'a RangeVar>,
    for_shards: impl Fn(Vec<RangeVar>) -> Vec<NodeEnum>,
) -> SqlResult<String> {
    let names = relations::names(named);
    if names.is_empty() {
        return run_everywhere(executor, &marked(text)).await;
    }
    let tag = run_at_home(executor, &marked(text)).await?;
    let relations = relations::describe(executor, &names).await?;
    run_on_counterparts(executor, &relations, for_shards).await?;
    Ok(tag)
}

/// Runs statements on the shards of the relations, and on the other groups' copies of those that are reference tables.
async fn run_on_counterparts(
    executor: &mut Executor,
    relations: &[Relation],
    for_shards: impl Fn(Vec<RangeVar>) -> Vec<NodeEnum>,
) -> SqlResult<()> {
    let mut scripts = Vec::new();
    for (group, shards) in relations::counterparts(executor, relations, true).await? {
        if !shards.is_empty() {
            scripts.push((group, for_shards(shards).into_iter().map(deparse).collect::<SqlResult<_>>()?));
        }
    }
    run_scripts(executor, &scripts).await
}

fn range_node(relation: RangeVar) -> Node {
    node(NodeEnum::RangeVar(relation))
}
