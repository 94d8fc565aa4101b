//! `Admin.Check`. The worker's `inspection.sql` does the looking.

use super::admin::{column, query};
use super::sql_session::SqlSession;
use crate::Coordinator;
use howdah_proto::admin::{CheckReport, Problem};
use std::time::Duration;
use tonic::Status;

const TABLES: &str = "
    SELECT logicalrelid::text FROM pg_catalog.pg_dist_partition
    WHERE $1::regclass IS NULL OR logicalrelid = $1::regclass ORDER BY 1";
/// With no schema on the path, each name is written in full.
const SETTINGS: &str = "SELECT pg_catalog.set_config('search_path', '', false)";
const PROBLEMS: &str = "SELECT * FROM pg_catalog.howdah_problems($1)";
const EXISTS: &str = "SELECT WHERE pg_catalog.to_regclass($1) IS NOT NULL";

const TRIES: usize = 20;
const PAUSE: Duration = Duration::from_millis(100);
/// A difference that outlasts this many schema changes is not one of theirs.
const CONFIRMATIONS: usize = 3;

/// Each table has a transaction of its own, so DDL waits for no more than one.
pub async fn run(
    coordinator: &Coordinator,
    session: &mut SqlSession,
    table: Option<&str>,
) -> Result<CheckReport, Status> {
    let id =
        query(session, "SELECT $1::regclass::oid", &[table]).await?.first().and_then(|row| column::<String>(row, 0));
    query(session, SETTINGS, &[]).await?;
    let tables: Vec<String> =
        query(session, TABLES, &[id.as_deref()]).await?.iter().filter_map(|row| column(row, 0)).collect();
    let mut problems = match table {
        Some(table) if tables.is_empty() => {
            return Err(Status::invalid_argument(format!("table \"{table}\" is not distributed")));
        }
        Some(_) => Vec::new(),
        None => confirmed_problems(coordinator, session, None).await?,
    };
    for table in &tables {
        problems.extend(confirmed_problems(coordinator, session, Some(table)).await?);
    }
    Ok(CheckReport { tables, problems })
}

/// PostgreSQL describes objects as they are now and not as the snapshot has them, so DDL can make up a difference.
async fn confirmed_problems(
    coordinator: &Coordinator,
    session: &mut SqlSession,
    table: Option<&str>,
) -> Result<Vec<Problem>, Status> {
    let (mut last, mut repeats) = (Ok(Vec::new()), 0);
    for _ in 0..TRIES {
        let (version, was_building) = (coordinator.view().schema_version, is_building(coordinator).await);
        let mut found = problems(session, table).await;
        query(session, "ROLLBACK", &[]).await?;
        let catalog = coordinator.view();
        let is_undisturbed = catalog.schema_version == version && catalog.pending.is_none();
        match &mut found {
            Ok(problems) => {
                if was_building || is_building(coordinator).await {
                    problems.retain(|it| !it.detail.contains("lacks index ") && !it.detail.contains("an extra index "));
                }
                repeats = if last.as_ref().is_ok_and(|last| last == problems) { repeats + 1 } else { 1 };
                if problems.is_empty() || is_undisturbed || repeats == CONFIRMATIONS {
                    return found;
                }
            }
            Err(_) if table.is_some() && query(session, EXISTS, &[table]).await?.is_empty() => return Ok(Vec::new()),
            Err(status) if is_undisturbed && !is_transient(status) => return found,
            Err(_) => {}
        }
        last = found;
        tokio::time::sleep(PAUSE).await;
    }
    last
}

fn is_transient(status: &Status) -> bool {
    status.code() == tonic::Code::Aborted
}

/// Concurrent index commands reach the shards one by one.
async fn is_building(coordinator: &Coordinator) -> bool {
    let sessions = coordinator.all_sessions().await;
    sessions.iter().any(|session| session.state == "active" && session.query.to_lowercase().contains("concurrently"))
}

async fn problems(session: &mut SqlSession, table: Option<&str>) -> Result<Vec<Problem>, Status> {
    query(session, "BEGIN ISOLATION LEVEL REPEATABLE READ, READ ONLY", &[]).await?;
    if let Some(table) = table {
        query(session, &format!("LOCK TABLE {table} IN ACCESS SHARE MODE"), &[]).await?;
    }
    let rows = query(session, PROBLEMS, &[table]).await?;
    let problems = rows.iter().map(|row| Problem {
        table: table.map(Into::into),
        kind: column(row, 0).unwrap_or_default(),
        worker: column(row, 1),
        detail: column(row, 2).unwrap_or_default(),
    });
    Ok(problems.collect())
}
