//! Has the workers archive, and takes the backups and restore points that are due.
//!
//! Raft holds the policy and the newest backup that was begun. Each step can be repeated, so any leader resumes here.

mod point;
pub mod requests;
mod tending;

use crate::Coordinator;
use futures::future::join_all;
use howdah_backup::Kind;
use howdah_backup::messages::{self, Direction, Report};
use howdah_catalog::BackupCommand;
use howdah_common::backups::Moment;
use howdah_common::catalog::Catalog;
use howdah_common::failpoint;
use howdah_common::ids::GroupId;
use howdah_proto::archiving::archiving_client::ArchivingClient;
use parking_lot::Mutex;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;
use tending::Tender;
use tokio::time::{sleep, timeout};

const TICK: Duration = Duration::from_millis(500);
const REPORT_PATIENCE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(2);

/// What fails at present, by goal.
type Problems = Mutex<BTreeMap<&'static str, String>>;

pub async fn drive(coordinator: Arc<Coordinator>) {
    let (problems, tender) = (Problems::default(), Tender::new(&coordinator));
    // A point or a deletion may wait long for the store, and a worker that has restarted needs its orders meanwhile.
    tokio::join!(
        repeat(&coordinator, &problems, "direct the workers", TICK, |catalog| direct(&coordinator, catalog)),
        repeat(&coordinator, &problems, "take a restore point", TICK, |catalog| advance(&coordinator, catalog)),
        repeat(&coordinator, &problems, "keep the archive in order", TICK, |catalog| tender.tend(catalog)),
    );
}

async fn repeat<F: Future<Output = anyhow::Result<()>>>(
    coordinator: &Coordinator,
    problems: &Problems,
    goal: &'static str,
    pause: Duration,
    attempt: impl Fn(Arc<Catalog>) -> F,
) {
    loop {
        sleep(pause).await;
        let catalog = coordinator.catalog.current();
        let is_idle = catalog.backups.policy.is_none() && !catalog.backups.is_stopping;
        if is_idle || coordinator.catalog.status().leader != Some(coordinator.id) {
            problems.lock().clear();
            continue;
        }
        let failure = attempt(catalog).await.err().map(|error| format!("cannot {goal}: {error:#}"));
        match &failure {
            None => drop(problems.lock().remove(goal)),
            Some(problem) if problems.lock().insert(goal, problem.clone()).is_none() => tracing::warn!("{problem}"),
            Some(_) => {}
        }
        let problem = problems.lock().values().next().cloned();
        if problem != coordinator.catalog.current().backups.problem {
            coordinator.catalog.change_backups(BackupCommand::Troubled { problem }).await.ok();
        }
        if failure.is_some() {
            sleep(RETRY_PAUSE).await;
        }
    }
}

/// Tells each group's primary what the catalog wants.
async fn reports(coordinator: &Coordinator, catalog: &Catalog) -> BTreeMap<GroupId, anyhow::Result<Report>> {
    let direction = &messages::encode(&Direction::from(&catalog.backups));
    let ask = |group| async move {
        let mut worker = ArchivingClient::new(coordinator.links.channel(group, catalog)?);
        let reply = timeout(REPORT_PATIENCE, worker.direct(direction.clone())).await;
        messages::decode(reply.map_err(|_| anyhow::anyhow!("no answer"))?.map_err(cause)?.get_ref())
    };
    let groups = catalog.groups.keys().copied();
    groups.clone().zip(join_all(groups.map(ask)).await).collect()
}

fn cause(status: tonic::Status) -> anyhow::Error {
    anyhow::anyhow!("{}", status.message())
}

async fn direct(coordinator: &Coordinator, catalog: Arc<Catalog>) -> anyhow::Result<()> {
    let backups = &catalog.backups;
    let have_obeyed = reports(coordinator, &catalog).await.values().all(Result::is_ok);
    let command = match &backups.policy {
        None if have_obeyed => BackupCommand::Stopped { revision: backups.revision },
        Some(policy) if backups.running().is_none() && is_due(backups.begun, policy.backup_interval) => {
            BackupCommand::Begin { now: Moment::now() }
        }
        _ => return Ok(()),
    };
    coordinator.catalog.change_backups(command).await?;
    Ok(())
}

fn is_due(last: Moment, interval: Duration) -> bool {
    !interval.is_zero() && last.age() >= interval
}

/// Completes the running backup with a restore point once every group has its base, or takes an automatic one.
async fn advance(coordinator: &Coordinator, catalog: Arc<Catalog>) -> anyhow::Result<()> {
    let backups = &catalog.backups;
    let Some(policy) = &backups.policy else { return Ok(()) };
    if let Some(backup) = backups.running() {
        let reports = reports(coordinator, &catalog).await;
        let has_base = |group| reports[&group].as_ref().is_ok_and(|report| report.base == Some(backup));
        if point::groups(&catalog).into_iter().all(has_base) {
            failpoint::reach("coordinator-before-backup-point");
            return point::take(coordinator, Kind::Backup(backup)).await.map(drop);
        }
    }
    if backups.newest_point.is_some_and(|point| is_due(point, policy.point_interval)) {
        point::take(coordinator, Kind::Automatic).await?;
    }
    Ok(())
}
