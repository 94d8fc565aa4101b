//! One group's part in a restore point.
//!
//! A restore point is a cut that writes a marker to the WAL in place of taking a snapshot. Every distributed commit at
//! or below its stamp has committed before the marker in each group, and none above it has in any. So a restore rolls
//! back whatever is still prepared at the marker, and needs no decision row, which may long have been forgotten.

use super::Service;
use super::archiver::{Archiver, State};
use super::server::timeline_of;
use anyhow::{Context, bail, ensure};
use howdah_backup::Mark;
use howdah_backup::messages::{self, Progress, Step};
use howdah_common::failpoint;
use howdah_proto::archiving::Json;
use std::time::Duration;
use tokio::sync::mpsc::UnboundedSender;
use tokio::time::timeout;
use tonic::{Status, Streaming};

/// For an archiver that has only just been started to find its place.
const START_PATIENCE: Duration = Duration::from_secs(2);
const MARK: &str = "SELECT lsn::text, pg_walfile_name(lsn), ARRAY(SELECT datname::text FROM pg_database ORDER BY 1) \
    FROM pg_create_restore_point($1) lsn";
/// Its commit flushes the marker and waits for the standbys, which a deposed primary no longer has.
const SECURE: &str = "SELECT pg_logical_emit_message(true, 'howdah', '')";

pub async fn take_part(
    service: &Service,
    mut steps: Streaming<Json>,
    progress: &UnboundedSender<Result<Json, Status>>,
) -> anyhow::Result<()> {
    let tell = |message: Progress| progress.send(Ok(messages::encode(&message))).ok();
    let Step::Prepare { direction, marker, patience } = next(&mut steps).await? else { bail!(OUT_OF_ORDER) };
    let archiver = service.obey(*direction).await?.context("backups have been turned off")?;
    let (server, worker) = (&archiver.server, &archiver.server.worker);
    let mut mark = prepare(&archiver).await?;
    // A statement that is abandoned must not hold up the connection's next user.
    let client = worker.admin.connect_anywhere().await?.once();
    let statement = client.prepare(MARK).await?;
    ensure!(
        server.worker.recovered.initialized(),
        "it is finishing the transactions that were prepared before it started"
    );
    tell(Progress::Ready);

    let Step::Propose = next(&mut steps).await? else { bail!(OUT_OF_ORDER) };
    let in_cut = async {
        let cut = worker.gate.register_cut().await;
        tell(Progress::Proposal(cut.proposal));
        let Step::Stamp(stamp) = next(&mut steps).await? else { bail!(OUT_OF_ORDER) };
        cut.stamp(if failpoint::is_planted("planted-torn-point") { Default::default() } else { stamp });
        let Step::Mark = next(&mut steps).await? else { bail!(OUT_OF_ORDER) };
        cut.await_turn().await;
        let row = client.query_one(&statement, &[&marker]).await?;
        ensure!(cut.finish(), "its cut held up a commit for too long");
        Ok(row)
    };
    let row = timeout(patience, in_cut).await.ok().context("its cut took too long")??;
    tell(Progress::Marked { databases: row.try_get(2)? });

    ensure!(timeline_of(row.try_get(1)?)? == mark.history.timeline, "its timeline has just changed");
    mark.end = row.try_get::<_, &str>(0)?.parse()?;
    client.batch_execute(SECURE).await?;
    drop(client);
    archiver.await_archived(mark.run, mark.end).await?;
    tell(Progress::Archived(mark));
    Ok(())
}

/// All of a mark but its end.
async fn prepare(archiver: &Archiver) -> anyhow::Result<Mark> {
    let mut state = archiver.state.subscribe();
    timeout(START_PATIENCE, state.wait_for(|state| state.run.is_some())).await.ok();
    let ready = |state: &State| state.run.clone().zip(state.base);
    let Some((run, base)) = ready(&state.borrow()) else {
        bail!([vec!["it has no base backup yet".into()], archiver.report().problems].concat().join("; "));
    };
    Ok(Mark {
        base,
        run: run.id,
        end: run.end,
        history: run.history,
        settings: archiver.server.altered_settings()?,
        postgres_version: archiver.server.version().await?,
        max_prepared_transactions: archiver.server.setting("max_prepared_transactions").await?.parse()?,
    })
}

const OUT_OF_ORDER: &str = "the coordinator sent a step out of order";

async fn next(steps: &mut Streaming<Json>) -> anyhow::Result<Step> {
    messages::decode(&steps.message().await?.context("the coordinator has given up")?)
}
