//! Takes a restore point: a cut of every group, as `worker/src/backup/mark.rs` explains, and the catalog that goes with it.
//!
//! The catalog is read after the stamp is known and before any marker is written. By then every schema change at or below
//! the stamp has been proposed, and none above it can have committed. One that shows as pending is settled from home's
//! decision row. In all else the catalog can only lag behind the workers, as it does after any crash.
//!
//! The home group writes its marker last, so it has logged each sequence value that another group has stored.

use super::cause;
use crate::Coordinator;
use anyhow::{Context, bail, ensure};
use futures::future::try_join_all;
use howdah_backup::messages::{self, Direction, Progress, Step};
use howdah_backup::{Archive, Kind, Point, PointId};
use howdah_catalog::{BackupCommand, Export};
use howdah_common::backups::Moment;
use howdah_common::catalog::Catalog;
use howdah_common::ids::GroupId;
use howdah_proto::archiving::Json;
use howdah_proto::archiving::archiving_client::ArchivingClient;
use std::collections::BTreeMap;
use std::time::Duration;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

/// For how long each attempt may hold up distributed commits, should a group be slow.
const CUT_PATIENCE_MS: [u64; 6] = [100, 100, 200, 400, 800, 1600];
const RETRY_PAUSE: Duration = Duration::from_millis(100);
const PREPARE_PATIENCE: Duration = Duration::from_secs(10);
const ARCHIVE_PATIENCE: Duration = Duration::from_secs(60);
const PROBLEM_POLL: Duration = Duration::from_secs(2);

/// The groups that a restore point covers. The home group comes first.
pub fn groups(catalog: &Catalog) -> Vec<GroupId> {
    catalog.serving_groups().collect()
}

pub async fn take(coordinator: &Coordinator, kind: Kind) -> anyhow::Result<PointId> {
    Ok(take_with_place(coordinator, kind).await?.0)
}

/// Also returns its place in the home group's WAL.
pub async fn take_with_place(coordinator: &Coordinator, kind: Kind) -> anyhow::Result<(PointId, String)> {
    let catalog = coordinator.catalog.refresh().await?;
    let (backups, policy) = (&catalog.backups, catalog.backups.policy.as_ref().context("backups are off")?);
    let archive = timeout(PREPARE_PATIENCE, Archive::open_own(&policy.store, backups.owner)).await;
    let archive = archive.ok().context("the store does not answer")??;
    let Marked { marker, mut parts, export } = mark(coordinator).await?;
    let is_same_store = export.catalog().backups.policy.as_ref().is_some_and(|now| now.store == policy.store);
    ensure!(is_same_store, "the store has just been changed");
    let id = PointId { time: Moment::now(), kind };

    let store = async {
        let mut groups = BTreeMap::new();
        for part in &mut parts {
            let Progress::Archived(mark) = part.hear().await? else { bail!(OUT_OF_ORDER) };
            groups.insert(part.group, mark);
        }
        let place = groups[&GroupId::HOME].end.to_string();
        let catalog = tokio::task::spawn_blocking(move || export.to_json()).await??;
        archive.write_json(&id.path(), &Point { marker, groups, catalog }).await?;
        Ok(place)
    };
    let place = tokio::select! {
        place = timeout(ARCHIVE_PATIENCE, store) => place.ok().context("the WAL did not reach the store in time")??,
        problem = await_problem(coordinator, &catalog) => bail!(problem),
    };
    let backup = if let Kind::Backup(backup) = id.kind { Some(backup) } else { None };
    coordinator.catalog.change_backups(BackupCommand::Reached { point: id.time, backup }).await?;
    Ok((id, place))
}

/// Returns once some group cannot archive, which says more than a timeout would.
async fn await_problem(coordinator: &Coordinator, catalog: &Catalog) -> String {
    loop {
        sleep(PROBLEM_POLL).await;
        let mut reports = super::reports(coordinator, catalog).await;
        let failure = |group| Some(format!("group {group}: {}", reports.remove(&group)?.ok()?.shipping_failure?));
        if let Some(problem) = groups(catalog).into_iter().find_map(failure) {
            return problem;
        }
    }
}

struct Marked {
    marker: String,
    parts: Vec<Part>,
    export: Export,
}

async fn mark(coordinator: &Coordinator) -> anyhow::Result<Marked> {
    let mut attempts = CUT_PATIENCE_MS.into_iter().map(Duration::from_millis).peekable();
    while let Some(patience) = attempts.next() {
        let (catalog, marker) = (coordinator.catalog.current(), format!("howdah-{:016x}", rand::random::<u64>()));
        let prepare = |group| Part::prepare(coordinator, &catalog, group, &marker, patience);
        let parts = timeout(PREPARE_PATIENCE, try_join_all(groups(&catalog).into_iter().map(prepare))).await;
        let mut parts = parts.ok().context("a worker does not answer")??;
        let outcome = timeout(patience, cut(coordinator, &catalog, &mut parts)).await;
        let is_last = attempts.peek().is_none();
        match outcome.ok().context("some group or commit was too slow").flatten() {
            // CREATE and DROP DATABASE go from group to group. Only one that was cut short leaves them unlike for long.
            Ok((export, has_same_databases)) if has_same_databases || is_last => {
                return Ok(Marked { marker, parts, export });
            }
            Err(error) if is_last => return Err(error),
            Ok(_) | Err(_) => drop(parts),
        }
        sleep(patience.max(RETRY_PAUSE)).await;
    }
    bail!("no attempt was made")
}

/// Returns the catalog, and whether the groups had the same databases.
async fn cut(coordinator: &Coordinator, planned: &Catalog, parts: &mut [Part]) -> anyhow::Result<(Export, bool)> {
    let proposals = try_join_all(parts.iter_mut().map(|part| part.ask(Step::Propose))).await?;
    let proposals = proposals.into_iter().map(|it| if let Progress::Proposal(stamp) = it { Some(stamp) } else { None });
    let stamp = proposals.collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max()).context(OUT_OF_ORDER)?;
    // Home hears it now too. Commits that the others wait for may wait for its cut, as long as that has a lower number.
    parts.iter().for_each(|part| part.tell(Step::Stamp(stamp)));

    let (home, others) = parts.split_first_mut().context("the cluster has no worker")?;
    let export = coordinator.catalog.export().await?;
    let databases = try_join_all(others.iter_mut().map(Part::mark)).await?;
    let at_home = home.mark().await?;

    let primaries = |catalog: &Catalog| {
        Vec::from_iter(groups(catalog).into_iter().map(|it| (it, catalog.groups[&it].address.clone())))
    };
    ensure!(primaries(export.catalog()) == primaries(planned), "the groups or their primaries are changing");
    let is_admitting = export.catalog().groups.keys().any(|&group| export.catalog().is_being_admitted(group));
    ensure!(!is_admitting, "a group is being added");
    Ok((export, databases.iter().all(|names| *names == at_home)))
}

const OUT_OF_ORDER: &str = "a worker answered out of order";

/// The call to one group. Dropping it ends that group's cut.
struct Part {
    group: GroupId,
    steps: UnboundedSender<Json>,
    progress: Streaming<Json>,
}

impl Part {
    async fn prepare(
        coordinator: &Coordinator,
        catalog: &Catalog,
        group: GroupId,
        marker: &str,
        patience: Duration,
    ) -> anyhow::Result<Part> {
        let (steps, outgoing) = unbounded_channel();
        let mut worker = ArchivingClient::new(coordinator.links.channel(group, catalog)?);
        let call = worker.mark(UnboundedReceiverStream::new(outgoing)).await;
        let mut part =
            Part { group, steps, progress: call.map_err(cause).context(format!("group {group}"))?.into_inner() };
        part.ask(Step::Prepare {
            direction: Box::new(Direction::from(&catalog.backups)),
            marker: marker.into(),
            patience,
        })
        .await?;
        Ok(part)
    }

    /// Returns the names of its databases.
    async fn mark(&mut self) -> anyhow::Result<Vec<String>> {
        let Progress::Marked { databases } = self.ask(Step::Mark).await? else { bail!(OUT_OF_ORDER) };
        Ok(databases)
    }

    async fn ask(&mut self, step: Step) -> anyhow::Result<Progress> {
        self.tell(step);
        self.hear().await
    }

    fn tell(&self, step: Step) {
        self.steps.send(messages::encode(&step)).ok();
    }

    async fn hear(&mut self) -> anyhow::Result<Progress> {
        let heard = self.progress.message().await.map_err(cause).and_then(|it| it.context("its worker has given up"));
        messages::decode(&heard.with_context(|| format!("group {}", self.group))?)
    }
}
