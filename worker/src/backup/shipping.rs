//! Copies WAL to the archive as ranges of bytes. Forcing a new segment for each restore point would stall every writer.

use super::archiver::{Archiver, OpenRun};
use super::server::Position;
use howdah_backup::wal::{History, Lsn};
use howdah_backup::{Archive, Damage, Inventory, Run, RunId};
use std::time::Duration;
use tokio::time::{Instant, timeout};

const POLL: Duration = Duration::from_secs(1);
/// While someone waits for WAL that PostgreSQL has yet to flush.
const URGENT_POLL: Duration = Duration::from_millis(20);
/// How much of its end a run must share with this server's WAL, to be continued.
const COMPARED_BYTES: u64 = 8192;

/// Archives full segments, and the rest if someone waits for it. Without a restore point in it, it would be of no use.
pub async fn ship_when_due(archiver: &Archiver) -> anyhow::Result<()> {
    let position = archiver.server.position().await?;
    let (run, demand) = {
        let state = archiver.state.borrow();
        (state.run.clone().filter(|run| run.history.timeline == position.timeline), state.demand)
    };
    let Some(mut run) = run else { return start_run(archiver, &position).await };
    let due = if demand > run.end { position.flushed } else { run.history.segment_start(position.flushed) };
    while run.end < due {
        let (archive, range) = (archiver.archive().await?, run.end..due.min(run.history.segment_end(run.end)));
        let Some(bytes) = archiver.server.read(&run.history, range.clone()).await? else {
            tracing::warn!(from = %run.end, "WAL that was not archived is gone, so a new base backup is needed");
            archiver.state.send_modify(|state| (state.run, state.base) = (None, None));
            return Ok(());
        };
        archive.write(&run.id.chunk(archiver.server.worker.group, &range), bytes).await?;
        run.end = range.end;
        archiver.state.send_modify(|state| state.run = Some(run.clone()));
    }
    archiver.state.send_modify(|state| (state.caught_up, state.has_let_go) = (Instant::now(), false));
    timeout(if demand > run.end { URGENT_POLL } else { POLL }, archiver.urged.notified()).await.ok();
    Ok(())
}

/// Goes on from the archive's end if this server still has the WAL from there, and otherwise starts afresh.
async fn start_run(archiver: &Archiver, position: &Position) -> anyhow::Result<()> {
    archiver.state.send_modify(|state| (state.run, state.base, state.demand) = (None, None, Lsn(0)));
    let (archive, group) = (archiver.archive().await?, archiver.server.worker.group);
    let history = archiver.server.history(position.timeline).await?;
    let mut inventory = Inventory::load(archive, group).await?;
    let parent = find_parent(archiver, archive, &inventory, &history, position.flushed).await?;
    let start = parent.map_or(history.segment_start(position.flushed), |(end, _)| end);
    let (id, header) =
        (RunId(rand::random()), Run { timeline: history.timeline, start, parent: parent.map(|(_, id)| id) });
    archive.write_json(&id.header(group), &header).await?;
    inventory.runs.insert(id, Ok(header.clone()));

    // Retention may be about to delete the bases of earlier backups.
    let newest = inventory.bases.keys().next_back().map(|base| base.backup);
    let mut bases = inventory.bases.keys().rev().copied().filter(|base| Some(base.backup) == newest);
    let base = bases.find(|&base| inventory.parts(base).is_ok() && inventory.wal(base, id, start).is_ok());
    tracing::info!(timeline = history.timeline, from = %start, has_base = base.is_some(), "archiving WAL");
    archiver
        .state
        .send_modify(|state| (state.run, state.base) = (Some(OpenRun { id, header, history, end: start }), base));
    Ok(())
}

/// The run that has the most of this server's WAL, and up to where.
///
/// Timelines do not prove that: two standbys that are promoted one after the other may choose the same number.
async fn find_parent(
    archiver: &Archiver,
    archive: &Archive,
    inventory: &Inventory,
    history: &History,
    flushed: Lsn,
) -> anyhow::Result<Option<(Lsn, RunId)>> {
    let reach = |(id, run): (&RunId, &Result<Run, Damage>)| {
        let (run, archived) = (run.as_ref().ok()?, *inventory.chunks.get(id)?.values().max()?);
        let end = archived.min(history.end_of(run.timeline)?);
        (run.start < end && end <= flushed).then_some((end, *id, run.start))
    };
    let mut candidates: Vec<_> = inventory.runs.iter().filter_map(reach).collect();
    candidates.sort();
    for (end, id, start) in candidates.into_iter().rev() {
        let tail = start.max(history.segment_start(Lsn(end.0 - 1))).max(Lsn(end.0.saturating_sub(COMPARED_BYTES)))..end;
        let (Ok(pieces), Some(own)) = (inventory.pieces(id, tail.clone()), archiver.server.read(history, tail).await?)
        else {
            continue;
        };
        let mut archived = Vec::new();
        for piece in pieces {
            archived.extend(Damage::sift(piece.read(archive).await)?.unwrap_or_default());
        }
        if archived == own {
            return Ok(Some((end, id)));
        }
    }
    Ok(None)
}
