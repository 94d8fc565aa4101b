//! Streams `pg_basebackup` into the archive. Nothing is staged on the disk.

use super::archiver::{Archiver, State};
use crate::postgres::supervisor::Programs;
use anyhow::{Context, ensure};
use futures::{TryStreamExt, stream};
use howdah_backup::wal::Lsn;
use howdah_backup::{Archive, Base, BaseId, Inventory, TRANSFERS};
use howdah_common::backups::Moment;
use howdah_common::failpoint;
use std::io::Read;
use std::process::Stdio;
use tokio::io::AsyncReadExt;
use tokio::process::{Child, ChildStdout, Command};
use tokio::task::spawn_blocking;

const PART_BYTES: u64 = 16 << 20;

pub async fn take_when_due(archiver: &Archiver) -> anyhow::Result<()> {
    let is_due = |state: &State| state.run.is_some() && state.base.is_none_or(|base| base.backup < state.orders.backup);
    let (run, backup) = {
        let mut state = archiver.state.subscribe();
        let state = state.wait_for(is_due).await?;
        (state.run.clone().context("no WAL is being archived")?, state.orders.backup)
    };
    let (archive, group) = (archiver.archive().await?, archiver.server.worker.group);
    delete_loose_parts(archiver).await?;
    // Every base needs these two, however old they are. So a new backup also makes up for their loss.
    archive.write_label().await?;
    archive.write_json(&run.id.header(group), &run.header).await?;

    let id = BaseId { backup, attempt: Moment::now() };
    archiver.state.send_modify(|state| state.copied_bytes = Some(0));
    let copied = copy(archiver, archive, id).await;
    let mut bytes = 0;
    archiver.state.send_modify(|state| bytes = state.copied_bytes.take().unwrap_or(0));
    if copied.is_err() {
        // In a store that is full they would keep the WAL out until the next attempt.
        delete_loose_parts(archiver).await.ok();
    }
    let (start, parts) = copied?;
    failpoint::reach("worker-before-manifest");

    // PostgreSQL has logged the backup's end, and flushed that by starting a new segment.
    let end = archiver.server.position().await?.flushed;
    archiver.await_archived(run.id, end).await?;
    let stored = archiver.archive().await?.list(&id.folder(group)).await?.len();
    ensure!(stored == parts as usize, "the store has {stored} of its {parts} parts");
    let base = Base { run: run.id, start: run.history.segment_start(start), end, parts, bytes };
    archive.write_json(&id.manifest(group), &base).await?;
    archiver.state.send_modify(|state| {
        if state.run.as_ref().is_some_and(|open| open.id == run.id) {
            state.base = Some(id);
        }
    });
    tracing::info!(bytes, "took a base backup");
    Ok(())
}

async fn delete_loose_parts(archiver: &Archiver) -> anyhow::Result<()> {
    let archive = archiver.archive().await?;
    archive.delete(Inventory::load(archive, archiver.server.worker.group).await?.loose_parts()).await
}

/// Returns where recovery starts, and the number of parts.
async fn copy(archiver: &Archiver, archive: &Archive, id: BaseId) -> anyhow::Result<(Lsn, u32)> {
    let mut child = start_pg_basebackup(archiver).await?;
    let output = child.stdout.take().context("pg_basebackup has no output")?;
    let (mut start, mut parts) = (None, 0);
    let upload = stream::try_unfold(output, next_part).map_ok(|part| {
        if parts == 0 {
            start = recovery_start(&part);
        }
        let (path, bytes) = (id.part(archiver.server.worker.group, parts), part.len() as u64);
        parts += 1;
        async move {
            archive.write(&path, part).await?;
            archiver.state.send_modify(|state| state.copied_bytes = state.copied_bytes.map(|sum| sum + bytes));
            anyhow::Ok(())
        }
    });
    let upload = upload.try_buffer_unordered(TRANSFERS).try_collect::<()>();
    let ((), ended) = tokio::try_join!(upload, async { Ok(child.wait_with_output().await?) })?;
    let said = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "pg_basebackup failed ({}): {}", ended.status, said.trim().replace('\n', " "));
    Ok((start.context("pg_basebackup wrote no backup_label")?, parts))
}

async fn start_pg_basebackup(archiver: &Archiver) -> anyhow::Result<Child> {
    let server = &archiver.server;
    let (directory, version) = (server.pg_bin.clone(), server.version().await?);
    let program =
        spawn_blocking(move || Programs::find(directory.as_deref(), Some(version))).await??.path("pg_basebackup");
    let mut command = Command::from(Programs::command(&program));
    command.args([
        "--pgdata=-",
        "--format=tar",
        "--wal-method=none",
        "--checkpoint=fast",
        "--no-manifest",
        "--no-password",
    ]);
    command.args(["--username=postgres", "--host", &server.setting("unix_socket_directories").await?]);
    command.args(["--port", &server.setting("port").await?]);
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
    command.spawn().with_context(|| format!("cannot run {}", program.display()))
}

async fn next_part(mut output: ChildStdout) -> anyhow::Result<Option<(Vec<u8>, ChildStdout)>> {
    let mut part = Vec::with_capacity(PART_BYTES as usize);
    (&mut output).take(PART_BYTES).read_to_end(&mut part).await?;
    Ok((!part.is_empty()).then_some((part, output)))
}

/// The first file is `backup_label`, which begins "START WAL LOCATION: 0/2000028 (file …)".
fn recovery_start(tar: &[u8]) -> Option<Lsn> {
    let mut label = String::new();
    tar::Archive::new(tar).entries().ok()?.next()?.ok()?.read_to_string(&mut label).ok()?;
    label.strip_prefix("START WAL LOCATION: ")?.split(' ').next()?.parse().ok()
}
