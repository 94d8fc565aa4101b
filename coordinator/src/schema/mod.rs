//! Utility statements, and the work around statements that distribute tables or write reference tables.
//!
//! The home group runs the client's statement first, so locks are taken in one order and errors are PostgreSQL's own.
//! The functions in the schema `howdah` then say what it did, and bring the other groups and the shards into line.

mod block;
mod calls;
pub mod change;
mod code;
mod database;
mod distribute;
pub mod filling;
mod global_index;
mod index;
mod maintenance;
mod metadata;
mod partitions;
mod reading;
mod reference;
mod relations;
mod restore_point;
mod rewrites;
mod roles;
mod rows;
mod scaling;
mod transfers;
mod unqueued;
mod worker_command;

pub use block::{after_administration, before_administration};
pub use code::{confirm_copies, install_code};
pub use distribute::complete_distribution;
pub use maintenance::listed_names;
pub use metadata::provide_metadata;
pub use reference::{after_reference_write, before_reference_write};
pub use roles::{repeat_role_changes, survey_roles};
pub use scaling::carry_out_orders;
pub use transfers::{Transfers, may_restart_copies, run_transfers};

use crate::executor::Executor;
use howdah_common::catalog::ShardSchema;
use howdah_common::error::{SqlError, SqlResult};
use howdah_planner::Statement;
use pg_query::NodeEnum;
use pg_query::protobuf::{ObjectType, ReindexObjectType};

/// Whether PostgreSQL refuses the statement inside a transaction block.
pub fn runs_outside_transaction(statement: &Statement) -> bool {
    use NodeEnum::*;
    match &statement.node {
        VacuumStmt(vacuum) => vacuum.is_vacuumcmd,
        ClusterStmt(cluster) => cluster.relation.is_none(),
        IndexStmt(index) => index.concurrent,
        DropStmt(drop) => drop.concurrent,
        ReindexStmt(reindex) => {
            reading::option(&reindex.params, "concurrently").is_some()
                || !matches!(
                    reindex.kind(),
                    ReindexObjectType::ReindexObjectIndex | ReindexObjectType::ReindexObjectTable
                )
        }
        AlterTableStmt(alter) => reading::detaches_concurrently(alter),
        CreatedbStmt(_) | DropdbStmt(_) | AlterSystemStmt(_) => true,
        _ => false,
    }
}

/// Runs a utility statement and returns its command tag.
pub async fn run(executor: &mut Executor, statement: &Statement) -> SqlResult<String> {
    use NodeEnum::*;
    check_supported(statement)?;
    let template = match &statement.node {
        _ if !runs_outside_transaction(statement) => return dispatch(executor, statement).await,
        // The home group raises the error.
        _ if executor.in_transaction() => return calls::run_at_home(executor, &calls::marked(&statement.text)).await,
        VacuumStmt(_) | ClusterStmt(_) | ReindexStmt(_) => return dispatch(executor, statement).await,
        CreatedbStmt(create) => Some(database::template(create)),
        _ => None,
    };
    let hold = executor.hold_groups_apart(template).await?;
    let outcome = dispatch(executor, statement).await;
    executor.leases.close(hold);
    outcome
}

async fn dispatch(executor: &mut Executor, statement: &Statement) -> SqlResult<String> {
    use NodeEnum::*;
    let text = &statement.text;
    match &statement.node {
        DoStmt(_) => block::run(executor, statement).await,
        TruncateStmt(truncate) => maintenance::truncate(executor, text, truncate).await,
        VacuumStmt(vacuum) => maintenance::vacuum(executor, text, vacuum).await,
        ReindexStmt(reindex) => maintenance::reindex(executor, text, reindex).await,
        ClusterStmt(cluster) => maintenance::cluster(executor, text, cluster).await,
        IndexStmt(index) if index.concurrent => index::create_concurrently(executor, text, index).await,
        DropStmt(drop) if drop.concurrent => index::drop_concurrently(executor, text, drop).await,
        AlterTableStmt(alter) if reading::detaches_concurrently(alter) => {
            partitions::detach_concurrently(executor, statement).await
        }
        CreatedbStmt(create) => database::create(executor, text, create).await,
        DropdbStmt(drop) => database::drop(executor, text, drop).await,
        RenameStmt(rename) if rename.rename_type() == ObjectType::ObjectDatabase => {
            database::vacate(executor, &rename.subname).await?;
            change::run(executor, statement).await
        }
        CreateExtensionStmt(create) if create.extname == "citus" => {
            change::create_citus_extension(executor, create.if_not_exists).await
        }
        AlterSystemStmt(_) | CheckPointStmt(_) => calls::run_everywhere(executor, text).await,
        RefreshMatViewStmt(_) | LoadStmt(_) => calls::run_at_home(executor, text).await,
        _ => change::run(executor, statement).await,
    }
}

fn check_supported(statement: &Statement) -> SqlResult<()> {
    use NodeEnum::*;
    let (what, hint) = match &statement.node {
        CreateEventTrigStmt(_) | AlterEventTrigStmt(_) => {
            ("event triggers are not supported", "They would also fire for each shard and worker group.")
        }
        CreatePublicationStmt(_) | CreateSubscriptionStmt(_) => {
            ("logical replication is not supported", "Use COPY to move rows into or out of the cluster.")
        }
        CreateTableSpaceStmt(_) => ("tablespaces are not supported", "Add workers for more storage."),
        _ if statement.text.to_ascii_lowercase().contains(ShardSchema::PREFIX) => {
            ("the schemas of shards are internal to Howdah", "Name the table in its own schema.")
        }
        _ => return Ok(()),
    };
    Err(SqlError::unsupported(what, hint))
}
