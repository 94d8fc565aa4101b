//! `CREATE DATABASE` and `DROP DATABASE`, which no transaction can hold.

use super::calls::{ask_home, call_all, call_others, run_at_home, unexpected};
use super::reading;
use crate::executor::{Call, Executor};
use howdah_common::catalog::Change;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::ids::DatabaseId;
use howdah_common::quote;
use pg_query::protobuf::{CreatedbStmt, DropdbStmt};
use std::time::Duration;
use tokio::time::Instant;

const OBJECT_IN_USE: SqlState = SqlState("55006");
/// As long as PostgreSQL waits for the sessions of a database to end.
const PATIENCE: Duration = Duration::from_secs(5);

pub fn template(create: &CreatedbStmt) -> &str {
    let named = reading::option(&create.options, "template").and_then(|option| reading::string(option.arg.as_ref()?));
    named.unwrap_or("template1")
}

pub async fn create(executor: &mut Executor, text: &str, create: &CreatedbStmt) -> SqlResult<String> {
    let template = vacate(executor, template(create)).await?;
    let tag = run_at_home(executor, text).await?;
    if let Err(error) = complete(executor, text, &create.dbname, template).await {
        if let Err(error) = call_all(executor, &executor.groups(), drop_if_exists(&create.dbname)).await {
            tracing::warn!(%error, database = create.dbname, "could not drop a database that only some groups have");
        }
        return Err(error);
    }
    Ok(tag)
}

async fn complete(executor: &mut Executor, text: &str, name: &str, template: Option<DatabaseId>) -> SqlResult<()> {
    call_others(executor, Call::internal(text)).await?;
    let copy = template.zip(find(executor, name).await?);
    let changes = copy.map(|(template, database)| Change::CopyDatabase { template, database });
    executor.publish_schema_change(changes.into_iter().collect()).await
}

pub async fn drop(executor: &mut Executor, text: &str, drop: &DropdbStmt) -> SqlResult<String> {
    let database = if reading::option(&drop.options, "force").is_some() {
        find(executor, &drop.dbname).await?
    } else {
        vacate(executor, &drop.dbname).await?
    };
    let tag = run_at_home(executor, text).await?;
    // Even if the home group had no such database, so that IF EXISTS finishes a statement that was cut short.
    call_others(executor, drop_if_exists(&drop.dbname)).await?;
    executor
        .publish_schema_change(database.map(|database| Change::DropDatabase { database }).into_iter().collect())
        .await?;
    Ok(tag)
}

fn drop_if_exists(name: &str) -> Call {
    Call::internal(format!("DROP DATABASE IF EXISTS {} WITH (FORCE)", quote::identifier(name)))
}

/// Closes the workers' idle connections to a database that no other client uses, which PostgreSQL would count as users.
pub async fn vacate(executor: &mut Executor, name: &str) -> SqlResult<Option<DatabaseId>> {
    let Some(database) = find(executor, name).await? else { return Ok(None) };
    let own = usize::from(database == executor.database());
    let deadline = Instant::now() + PATIENCE;
    while executor.coordinator().sessions_in(database) > own {
        if Instant::now() >= deadline {
            return Err(SqlError::raised(
                OBJECT_IN_USE,
                format!("database \"{name}\" is being accessed by other users"),
            ));
        }
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
    executor.disconnect_database(name).await?;
    Ok(Some(database))
}

async fn find(executor: &mut Executor, name: &str) -> SqlResult<Option<DatabaseId>> {
    let call =
        Call::internal("SELECT oid FROM pg_catalog.pg_database WHERE datname OPERATOR(pg_catalog.=) $1").bind(name);
    ask_home(executor, call).await?.map(|id| id.parse().map(DatabaseId).map_err(unexpected)).transpose()
}
