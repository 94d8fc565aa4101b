//! What administrators ask for. Any coordinator serves it.

use super::{point, reports};
use crate::Coordinator;
use howdah_backup::{Archive, Kind, PointId, api, format_time};
use howdah_catalog::BackupCommand;
use howdah_common::backups::{Backups, Moment, Policy};
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_proto::backups::{self as proto, BackupStatus, GroupStatus};
use std::time::Duration;

const DAY: Duration = Duration::from_hours(24);
const DEFAULT_POINT_INTERVAL: Duration = Duration::from_secs(60);
const DEFAULT_BACKLOG_LIMIT: u64 = 16 << 30;
/// With less, a group would give up WAL whose segment is still being filled or sent.
const LEAST_BACKLOG_LIMIT: u64 = 64 << 20;
/// As for `pg_create_restore_point`.
const LONGEST_NAME: usize = 63;
/// How late an automatic point may be before that is a problem.
const POINT_GRACE: Duration = Duration::from_secs(60);
const QUORUM_PATIENCE: Duration = Duration::from_secs(1);
const STORE_PATIENCE: Duration = Duration::from_secs(30);

pub async fn configure(coordinator: &Coordinator, asked: proto::Policy) -> SqlResult<()> {
    let invalid = |message: String| SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message);
    let backups = coordinator.catalog.refresh().await?.backups.clone();
    let given = asked.store.map(api::access).transpose().map_err(|error| invalid(format!("{error:#}")))?;
    let store = given.clone().or_else(|| Some(backups.policy.as_ref()?.store.clone())).ok_or_else(turned_off)?;
    let mut policy = match backups.policy.or(backups.former_policy) {
        Some(known) => Policy { store, ..known },
        None => Policy {
            store,
            backup_interval: DAY,
            point_interval: DEFAULT_POINT_INTERVAL,
            retention: 7 * DAY,
            backlog_limit: DEFAULT_BACKLOG_LIMIT,
        },
    };
    policy.backup_interval = asked.backup_interval_seconds.map_or(policy.backup_interval, Duration::from_secs);
    policy.point_interval = asked.point_interval_seconds.map_or(policy.point_interval, Duration::from_secs);
    policy.retention = asked.retention_seconds.map_or(policy.retention, Duration::from_secs);
    policy.backlog_limit = asked.backlog_limit_bytes.unwrap_or(policy.backlog_limit);
    if policy.backlog_limit < LEAST_BACKLOG_LIMIT {
        return Err(invalid(format!("the backlog limit must be at least {} MB", LEAST_BACKLOG_LIMIT >> 20)));
    }
    if let Some(store) = &given {
        let identify = BackupCommand::Identify { owner: rand::random::<u64>().max(1) };
        let owner = coordinator.catalog.change_backups(identify).await?.owner;
        let claimed = tokio::time::timeout(STORE_PATIENCE, Archive::claim(store, owner)).await;
        claimed.unwrap_or_else(|_| Err(anyhow::anyhow!("{} does not answer", store.location))).map_err(failed)?;
    }
    coordinator
        .catalog
        .change_backups(BackupCommand::Configure { policy: Box::new(policy), now: Moment::now() })
        .await?;
    Ok(())
}

pub async fn start(coordinator: &Coordinator) -> SqlResult<Moment> {
    let backups = coordinator.catalog.change_backups(BackupCommand::Begin { now: Moment::now() }).await?;
    backups.policy.map(|_| backups.begun).ok_or_else(turned_off)
}

/// Also returns its place in the home group's WAL.
pub async fn create_restore_point(coordinator: &Coordinator, name: &str) -> SqlResult<(PointId, String)> {
    if !(1..=LONGEST_NAME).contains(&name.len()) || name.contains(char::is_control) {
        let message = format!("a restore point's name must have 1 to {LONGEST_NAME} bytes, and no control character");
        return Err(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message));
    }
    coordinator.catalog.refresh().await?.backups.policy.as_ref().ok_or_else(turned_off)?;
    let taken = point::take_with_place(coordinator, Kind::Named(name.into())).await;
    taken.map_err(|error| failed(error.context("cannot take a restore point")))
}

pub async fn archive(coordinator: &Coordinator) -> SqlResult<Archive> {
    let backups = &coordinator.catalog.refresh().await?.backups;
    Archive::open_own(&backups.policy.as_ref().ok_or_else(turned_off)?.store, backups.owner).await.map_err(failed)
}

pub async fn status(coordinator: &Coordinator) -> BackupStatus {
    let mut status = BackupStatus::default();
    let catalog = tokio::time::timeout(QUORUM_PATIENCE, coordinator.catalog.refresh()).await;
    let catalog = catalog.ok().and_then(Result::ok).unwrap_or_else(|| {
        status.problems.push("no quorum of coordinators answers".into());
        coordinator.catalog.current()
    });
    let backups @ Backups { policy: Some(policy), .. } = &catalog.backups else { return status };
    status.policy = Some(proto::Policy {
        store: Some(api::store(&policy.store)),
        backup_interval_seconds: Some(policy.backup_interval.as_secs()),
        point_interval_seconds: Some(policy.point_interval.as_secs()),
        retention_seconds: Some(policy.retention.as_secs()),
        backlog_limit_bytes: Some(policy.backlog_limit),
    });
    status.running_backup = backups.running().map(format_time);
    status.newest_backup = backups.finished.map(format_time);
    status.newest_point = backups.newest_point.map(format_time);
    status.problems.extend(backups.problem.clone());
    let overdue = policy.point_interval.saturating_add(POINT_GRACE);
    if let Some(point) = backups.newest_point.filter(|it| !policy.point_interval.is_zero() && it.age() > overdue) {
        status.problems.push(format!("the newest restore point is {} s old", point.age().as_secs()));
    }
    for (group, report) in reports(coordinator, &catalog).await {
        match report {
            Err(error) => status.problems.push(format!("group {group}: its worker does not report: {error:#}")),
            Ok(report) => {
                status.problems.extend(report.problems.iter().map(|problem| format!("group {group}: {problem}")));
                status.groups.push(GroupStatus {
                    group: group.0,
                    base: report.base.map(format_time),
                    copied_bytes: report.copied_bytes,
                    archived_lsn: report.archived.map(|lsn| lsn.to_string()),
                    backlog_bytes: report.backlog_bytes,
                });
            }
        }
    }
    status
}

pub fn failed(error: anyhow::Error) -> SqlError {
    SqlError::raised(SqlState::SYSTEM_ERROR, format!("{error:#}"))
}

fn turned_off() -> SqlError {
    let error = SqlError::raised(
        SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE,
        "backups are off, because no store has been given",
    );
    error.into_diagnostic().with(field::HINT, "Turn them on with: howdah backup --to FOLDER").into()
}
