//! What a statement needs to know that the home group alone cannot tell it.

use crate::analysis::{ItemId, Query, Table, calls};
use crate::facts::Relation;
use crate::plan::Effects;
use crate::syntax::tree::{self, nodes, strings};
use crate::{PlanError, hiding, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::FuncCall;
use serde::Deserialize;

/// The coordinator gathers each before the statement runs, and hands it to the home group under its topic.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub enum Provision {
    /// The workers, and where the cluster's catalog puts each shard.
    Layout,
    /// The replicas of shards, and how stale each is.
    Replicas,
    /// An id that no shard has.
    ShardId,
    /// The size of each shard.
    Shards,
    /// The planner's statistics.
    Statistics,
    /// The bytes in the files of each distributed table's shards, and perhaps of each reference table's copies.
    Files {
        with_copies: bool,
    },
    /// The size of each database outside the home group.
    Databases,
    Figures(Figures),
    /// The locks outside the home group.
    Locks,
    /// The rows of this view, which code names and only the planner can filter. They cannot be provided.
    Unfiltered(String),
    /// A new exported snapshot of every group.
    Snapshot,
    /// The outcome of `run_command_on_workers` with these arguments, which are SQL.
    Command(String),
    /// A new restore point, with the name that these arguments give.
    RestorePoint(String),
    /// What each group finds of the table that this SQL names.
    Inspection(String),
    /// An empty list of orders about workers and the rebalancer, which are carried out after the statement.
    Orders,
    /// The rebalancer's latest job.
    Jobs,
    /// The rebalancer's answer to what this SQL returns.
    Rebalance(String),
}

/// Columns of a catalog that are added up over each table's shards.
#[derive(Clone, Debug, PartialEq, Deserialize)]
pub struct Figures {
    pub catalog: String,
    /// The column that names the relation.
    pub id: String,
    pub columns: Vec<String>,
}

const ORDERS: &[Provision] = &[Provision::Orders, Provision::Layout];
const COPIES: Provision = Provision::Files { with_copies: true };

/// The views and functions that Howdah adds to `pg_catalog`.
const NEEDS: &[(&str, &[Provision])] = &[
    ("citus_add_node", ORDERS),
    ("citus_drain_node", ORDERS),
    ("citus_get_active_worker_nodes", &[Provision::Layout]),
    ("citus_rebalance_status", &[Provision::Jobs]),
    ("citus_rebalance_stop", ORDERS),
    ("citus_rebalance_wait", ORDERS),
    ("citus_relation_size", &[COPIES]),
    ("citus_remove_node", ORDERS),
    ("citus_schemas", &[Provision::Layout, Provision::Shards]),
    ("citus_set_node_property", ORDERS),
    ("citus_shards", &[Provision::Layout, Provision::Shards]),
    ("citus_table_size", &[COPIES]),
    ("citus_tables", &[Provision::Layout, Provision::Shards]),
    ("citus_total_relation_size", &[COPIES]),
    ("get_shard_id_for_distribution_column", &[Provision::Layout]),
    ("howdah_distribution", &[Provision::Layout]),
    ("howdah_replicas", &[Provision::Layout, Provision::Replicas]),
    ("isolate_tenant_to_new_shard", &[Provision::Layout, Provision::ShardId]),
    ("howdah_statistics", &[Provision::Statistics]),
    ("master_add_node", ORDERS),
    ("master_get_active_worker_nodes", &[Provision::Layout]),
    ("pg_dist_node", &[Provision::Layout]),
    ("pg_dist_placement", &[Provision::Layout]),
    ("pg_dist_shard", &[Provision::Layout]),
    ("pg_dist_shard_placement", &[Provision::Layout]),
    ("rebalance_table_shards", ORDERS),
];

impl Provision {
    pub fn topic(&self) -> &str {
        match self {
            Provision::Layout => "layout",
            Provision::Shards => "shards",
            Provision::Replicas => "replicas",
            Provision::ShardId => "shard_id",
            Provision::Statistics => "statistics",
            Provision::Files { with_copies: false } => "files",
            Provision::Files { with_copies: true } => "copies",
            Provision::Databases => "databases",
            Provision::Figures(figures) => &figures.catalog,
            Provision::Locks => "locks",
            Provision::Unfiltered(view) => view,
            Provision::Snapshot => "snapshot",
            Provision::Command(_) => "commands",
            Provision::RestorePoint(_) => "restore_points",
            Provision::Inspection(_) => "inspection",
            Provision::Orders => "orders",
            Provision::Jobs => "jobs",
            Provision::Rebalance(_) => "rebalance",
        }
    }

    /// SQL for its value, which is then parsed only once.
    pub(crate) fn provided(&self) -> String {
        format!("(SELECT howdah.provided('{}'))", self.topic())
    }
}

/// Whether a relation is one of Howdah's views, or a user's view that seems to use that view or function.
fn uses(relation: &Relation, name: &str) -> bool {
    hiding::is_catalog(relation) && relation.name == name
        || relation.view.as_ref().is_some_and(|view| view.definition.contains(name))
}

/// Whether its rows come from the coordinators' sessions.
pub(crate) fn is_activity(relation: &Relation) -> bool {
    ["citus_stat_activity", "citus_lock_waits", "pg_cursors", "pg_prepared_statements"]
        .iter()
        .any(|name| uses(relation, name))
        || hiding::is_catalog(relation) && ["pg_stat_activity", "pg_locks"].contains(&&*relation.name)
}

/// What a built-in function needs that answers for one group only. The function of its name in the schema `howdah` takes
/// that as its first argument, and answers for the cluster.
pub(crate) fn of_builtin(call: &FuncCall, query: &Query) -> Option<Provision> {
    match calls::builtin(call, query.context.facts)? {
        "pg_relation_size" | "pg_table_size" | "pg_indexes_size" | "pg_total_relation_size" if query.has_shards() => {
            Some(Provision::Files { with_copies: false })
        }
        "pg_database_size" => Some(Provision::Databases),
        "pg_export_snapshot" => Some(Provision::Snapshot),
        _ => None,
    }
}

fn of_call(call: &FuncCall, query: &Query) -> Result<Vec<Provision>, PlanError> {
    let statement = query.statement;
    let arguments = |name: &str| {
        let is_late = |node: &NodeEnum| matches!(node, NodeEnum::ColumnRef(_) | NodeEnum::SubLink(_));
        if nodes(&call.args).any(|argument| tree::contains(argument, is_late)) {
            let what = format!("{name} needs an argument that is known before the statement runs");
            return refuse(what, "Pass a constant or a parameter.");
        }
        let open = statement.tokens.name(call.location, call.funcname.len()).end;
        Ok(statement.slice(statement.tokens.inside(open)).to_owned())
    };
    let rebalance = |name| arguments(name).map(|arguments| Provision::Rebalance(format!("howdah.{name}({arguments})")));
    let is_conditional = |node: &NodeEnum| {
        matches!(node, NodeEnum::CaseExpr(_)) || matches!(node, NodeEnum::SelectStmt(it) if it.where_clause.is_some())
    };
    let ([name] | ["pg_catalog", name]) = strings(&call.funcname)[..] else { return Ok(Vec::new()) };
    Ok(match (name, NEEDS.iter().find(|(known, _)| *known == name)) {
        ("citus_create_restore_point", _) => vec![Provision::RestorePoint(arguments(name)?)],
        ("howdah_problems", _) => vec![Provision::Layout, Provision::Inspection(arguments(name)?)],
        ("get_rebalance_table_shards_plan", _) => vec![Provision::Layout, Provision::Shards, rebalance(name)?],
        // It starts before the statement does.
        ("citus_rebalance_start", _) if tree::contains(&statement.node, is_conditional) => {
            return refuse("citus_rebalance_start cannot be called under a condition", "Call it by itself.");
        }
        ("citus_rebalance_start", _) => vec![Provision::Orders, rebalance(name)?],
        ("run_command_on_workers", _) => vec![Provision::Layout, Provision::Command(arguments(name)?)],
        (_, Some((_, needs))) => needs.to_vec(),
        (_, None) => of_builtin(call, query).into_iter().collect(),
    })
}

/// Adds what a statement needs to its effects, each thing once.
pub(crate) fn noted(mut query: Query) -> Result<Query, PlanError> {
    for provision in needed(&query)? {
        query.effects.provide(provision);
    }
    let reads_pids = query.tables().any(|(item, table)| {
        table.relation.disguise.as_ref().is_some_and(|it| it.lists_backends) && is_read(&query, item, table, "pid")
    });
    query.effects.reads_activity |= reads_pids;
    Ok(query)
}

impl Effects {
    pub(crate) fn provide(&mut self, provision: Provision) {
        if !self.provisions.contains(&provision) {
            self.provisions.push(provision);
        }
        self.reads_metadata = true;
    }
}

fn is_read(query: &Query, item: ItemId, table: Table, name: &str) -> bool {
    table.relation.column(name).is_some_and(|column| query.items[item].needed[column])
}

fn needed(query: &Query) -> Result<Vec<Provision>, PlanError> {
    let mut all = Vec::new();
    for (item, table) in query.tables() {
        let relation = table.relation;
        all.extend(NEEDS.iter().filter(|(name, _)| uses(relation, name)).flat_map(|(_, needs)| needs.to_vec()));
        all.extend((relation.disguise.is_some() && relation.name == "pg_locks").then_some(Provision::Locks));
        if let Some(disguise) = relation.disguise.as_ref().filter(|_| query.has_shards()) {
            let is_wanted = |it: &Figures| it.columns.iter().any(|name| is_read(query, item, table, name));
            all.extend(disguise.figures.clone().filter(is_wanted).map(Provision::Figures));
            all.extend((relation.name == "pg_stats").then_some(Provision::Statistics));
        }
    }
    for call in calls_in(query) {
        all.extend(of_call(call, query)?);
    }
    Ok(all)
}

pub(crate) fn calls_in<'a>(query: &Query<'a>) -> Vec<&'a FuncCall> {
    let mut calls = Vec::new();
    tree::walk(&query.statement.node, &mut |node| {
        if let NodeEnum::FuncCall(call) = node {
            calls.push(&**call);
        }
        true
    });
    calls
}

impl Query<'_> {
    /// Whether its database has any distributed or reference table.
    pub fn has_shards(&self) -> bool {
        !self.context.database.tables.is_empty()
    }
}
