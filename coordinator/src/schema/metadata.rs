//! Gathers what a statement needs to know of the whole cluster, and hands it to the home group.

use super::calls::{other_groups, unexpected};
use super::{restore_point, scaling, worker_command};
use crate::executor::{Call, Executor, Formats, Origin, Work, statement};
use howdah_common::catalog::Distribution;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_common::roster::Standing;
use howdah_planner::Provision;
use howdah_planner::plan::Parameter;
use serde_json::{Map, Value, json};
use std::collections::BTreeMap;

/// Precedes the statement, in its transaction. One that will not run gets nothing that has an effect.
pub async fn provide_metadata(
    executor: &mut Executor,
    provisions: &[Provision],
    parameters: &[Parameter],
    will_run: bool,
) -> SqlResult<()> {
    let groups = executor.groups();
    let (mut commands, mut points, mut answers) = (Map::new(), Map::new(), Map::new());
    for provision in provisions {
        let (function, value) = match provision {
            Provision::Layout => ("provide", layout(executor)),
            Provision::Statistics => ("provide_statistics", crate::statistics::as_json(executor)),
            Provision::Shards => ("provide", json!(gather(executor, &groups, question("report_shards()")).await?)),
            Provision::Files { with_copies } => (
                "provide_figures",
                listed(gather(executor, &groups, question("report_files($1)").bind(with_copies)).await?),
            ),
            Provision::Databases => {
                ("provide", listed(gather(executor, &other_groups(executor), question("report_databases()")).await?))
            }
            Provision::Locks => {
                ("provide", json!(gather(executor, &other_groups(executor), question("report_locks()")).await?))
            }
            Provision::Unfiltered(view) => {
                return Err(SqlError::unsupported(
                    format!("a function or DO block cannot use view \"{view}\", which needs a catalog itself"),
                    "Make the view do without the catalog's system columns, key and row type.",
                ));
            }
            Provision::Figures(figures) => {
                let columns = quote::array(figures.columns.iter().map(|name| Some(name.as_str())));
                let call =
                    question("report_figures($1, $2, $3)").bind(&figures.catalog).bind(&figures.id).bind(columns);
                ("provide_figures", listed(gather(executor, &groups, call).await?))
            }
            Provision::Snapshot | Provision::Command(_) | Provision::Inspection(_) if !will_run => continue,
            Provision::RestorePoint(_) if !will_run => continue,
            Provision::RestorePoint(arguments) => {
                points.extend(restore_point::create(executor, arguments, parameters).await?);
                ("provide", json!(points))
            }
            Provision::Replicas => ("provide", super::transfers::describe_replicas(executor).await),
            Provision::ShardId => ("provide", json!(super::transfers::reserve_shard(executor).await?)),
            Provision::Orders | Provision::Jobs | Provision::Rebalance(_) if !will_run => continue,
            Provision::Orders => ("provide", scaling::check_alone(executor).map(|()| json!([]))?),
            Provision::Jobs => ("provide", scaling::status(executor).await?),
            Provision::Rebalance(sql) => {
                let asked = evaluate(executor, sql, parameters).await?.unwrap_or_default();
                answers.insert(asked.clone(), scaling::answer(executor, &asked).await?);
                ("provide", json!(answers))
            }
            Provision::Snapshot => ("provide", json!(executor.export_snapshot().await?)),
            Provision::Command(arguments) => {
                let Some(command) = first_argument(executor, arguments, parameters).await? else { continue };
                commands.insert(command.clone(), json!(worker_command::run(executor, &command).await?));
                ("provide", json!(commands))
            }
            Provision::Inspection(arguments) => {
                let call = match first_argument(executor, arguments, parameters).await? {
                    Some(table) => Call::internal("SELECT howdah.inspect($1, $2)").bind(table),
                    None => Call::internal("SELECT howdah.inspect($1, $2)").bind_null(),
                };
                ("provide", json!(gather(executor, &groups, call.bind(layout(executor))).await?))
            }
        };
        let call = Call::new(Origin::Fragment, format!("SELECT howdah.{function}($1, $2)"));
        executor.call(GroupId::HOME, call.bind(provision.topic()).bind(value)).await?;
    }
    Ok(())
}

/// A call that brings no group into the transaction, which a serializable one would not allow.
fn question(call: &str) -> Call {
    Call::new(Origin::Planning, format!("SELECT howdah.{call}"))
}

/// Each group's answer to a call that returns JSON.
async fn gather(executor: &mut Executor, groups: &[GroupId], call: Call) -> SqlResult<BTreeMap<GroupId, Value>> {
    let replies = super::calls::call_all(executor, groups, call).await?;
    let answers = replies.iter().map(|reply| serde_json::from_str(reply.value()).map_err(unexpected));
    groups.iter().zip(answers).map(|(&group, answer)| Ok((group, answer?))).collect()
}

fn listed(answers: BTreeMap<GroupId, Value>) -> Value {
    answers.into_values().collect()
}

async fn first_argument(executor: &mut Executor, sql: &str, parameters: &[Parameter]) -> SqlResult<Option<String>> {
    evaluate(executor, &format!("howdah.first_argument({sql})"), parameters).await
}

/// An expression with parts of the client's statement, in the home group.
pub async fn evaluate(executor: &mut Executor, sql: &str, parameters: &[Parameter]) -> SqlResult<Option<String>> {
    let query = statement(&format!("SELECT {sql}"), parameters, &Formats::default(), 0);
    let replies = executor.collect_work(vec![Work::new(GroupId::HOME, Origin::Fragment, vec![query]).opaque()]).await?;
    Ok(replies.into_iter().flat_map(|reply| reply.rows).flatten().next().flatten())
}

fn layout(executor: &Executor) -> Value {
    let catalog = executor.planned_catalog();
    let database = catalog.database(executor.database());
    let nodes = catalog.groups.iter().map(|(id, group)| {
        let (host, port) = group.address.rsplit_once(':').unzip();
        let standing = catalog.standing(*id).map(Standing::name);
        (
            catalog.is_serving(*id),
            json!({ "id": id, "name": group.name, "host": host, "port": port, "standing": standing }),
        )
    });
    let serving = nodes.clone().filter_map(|(is_serving, node)| is_serving.then_some(node));
    let tables = database.tables.iter().map(|(table, distribution)| match distribution {
        Distribution::Sharded { colocation, .. } => (table, Some(colocation)),
        Distribution::Reference => (table, None),
    });
    json!({
        "nodes": Vec::from_iter(serving),
        "roster": Vec::from_iter(nodes.map(|(_, node)| node)),
        "zones": BTreeMap::from_iter(catalog.groups.iter().map(|(id, group)| (id, &group.zone))),
        "standbys": standbys(&catalog),
        "tables": BTreeMap::from_iter(tables),
        "colocations": database.colocations,
    })
}

/// A primary's node id is its group's, so those of standbys begin far above.
fn standbys(catalog: &howdah_common::catalog::Catalog) -> Value {
    let all = catalog.groups.iter().flat_map(|(id, group)| group.standbys.values().map(move |standby| (id, standby)));
    let node = |(group, standby): (_, &howdah_common::group::Standby)| {
        let (host, port) = standby.address.rsplit_once(':').unzip();
        json!({ "id": 1_000_000 + standby.number, "group": group, "host": host, "port": port, "zone": standby.zone })
    };
    all.map(node).collect()
}
