//! Makes a worker's data that of a standby. PostgreSQL must not be running meanwhile.

use super::{Server, Setting, Supervisor};
use anyhow::{Context, ensure};
use howdah_common::files;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::task::spawn_blocking;

const SIGNAL_FILE: &str = "standby.signal";

/// A standby does not start with less of these than its primary had. Each comes with its name in `pg_controldata`.
const CAPACITIES: [(&str, &str); 5] = [
    ("max_connections", "max_connections"),
    ("max_worker_processes", "max_worker_processes"),
    ("max_wal_senders", "max_wal_senders"),
    ("max_prepared_transactions", "max_prepared_xacts"),
    ("max_locks_per_transaction", "max_locks_per_xact"),
];

impl Supervisor {
    pub fn is_standby(&self) -> bool {
        self.server.is_standby()
    }

    /// What the data has in common with its physical copies, and with no other.
    pub fn system_id(&self) -> Option<u64> {
        let mut id = [0; 8];
        let control = std::fs::File::open(self.server.directory.data().join("global/pg_control"));
        control.and_then(|mut control| control.read_exact(&mut id)).ok()?;
        Some(u64::from_ne_bytes(id))
    }

    /// Listens at the socket to which clients of `port` connect. Only PostgreSQL's account can reach it.
    pub fn listen_beside(&self, port: u16) -> anyhow::Result<tokio::net::UnixListener> {
        let path = self.socket_directory().join(format!(".s.PGSQL.{port}"));
        let listener =
            tokio::net::UnixListener::bind(&path).with_context(|| format!("cannot make {}", path.display()))?;
        self.server.account.take_ownership(&path)?;
        Ok(listener)
    }

    /// For a former primary whose log holds nothing that its successor's lacks.
    pub fn make_standby(&self) -> anyhow::Result<()> {
        self.server.mark_as_standby(&self.server.directory.data())
    }

    /// Undoes what the data has and `source` has not. If that fails halfway, the data is gone.
    pub async fn rewind(&self, source: &str) -> anyhow::Result<()> {
        let server = &self.server;
        let rewind = |data: &Path| {
            let mut command = server.tool("pg_rewind", data)?;
            command.args(["--no-ensure-shutdown", "--source-server", source]);
            anyhow::Ok(command)
        };
        let mut trial = rewind(&server.directory.data())?;
        trial.args(["--dry-run", "--progress"]);
        // From there on even a dry run fetches every file, and the whole log.
        run_tool_until(trial, |line| line.starts_with("pg_rewind: need to copy")).await?;
        let staging = server.directory.set_data_aside()?;
        run_tool(rewind(&staging)?).await?;
        self.adopt(staging).await
    }

    /// Takes a base backup of `source`. The old data stays until that is whole, unless the disk cannot hold both.
    pub async fn copy(&self, source: &str, slot: &str) -> anyhow::Result<()> {
        let server = self.server.clone();
        let staging = spawn_blocking(move || server.directory.make_staging(&server.account)).await??;
        let mut command = self.server.tool("pg_basebackup", &staging)?;
        command.args(["--checkpoint=fast", "--no-manifest", "--no-password", "--slot", slot, "--dbname", source]);
        match run_tool(command).await {
            Ok(()) => self.adopt(staging).await,
            Err(error) if self.has_data() && error.to_string().contains("No space left on device") => {
                self.server.directory.set_data_aside().and(Err(error))
            }
            Err(error) => Err(error),
        }
    }

    async fn adopt(&self, staging: PathBuf) -> anyhow::Result<()> {
        let server = self.server.clone();
        spawn_blocking(move || server.mark_as_standby(&staging).and_then(|()| server.directory.adopt(&staging))).await?
    }
}

impl Server {
    fn is_standby(&self) -> bool {
        self.directory.data().join(SIGNAL_FILE).exists()
    }

    /// Nobody reads a former primary's slots any more, so they would keep its log for ever.
    fn mark_as_standby(&self, data: &Path) -> anyhow::Result<()> {
        for slot in std::fs::read_dir(data.join("pg_replslot"))? {
            let slot = slot?.path();
            std::fs::remove_dir_all(&slot).with_context(|| format!("cannot remove {}", slot.display()))?;
        }
        files::write_private(&data.join(SIGNAL_FILE), "")?;
        self.account.take_ownership(&data.join(SIGNAL_FILE))
    }

    /// The capacities in which a standby's `settings` fall short of its primary's.
    pub(super) fn capacities_of_primary(&self, settings: &[Setting]) -> anyhow::Result<Vec<Setting>> {
        if !self.is_standby() {
            return Ok(Vec::new());
        }
        let output =
            self.tool("pg_controldata", &self.directory.data())?.output().context("cannot run pg_controldata")?;
        let control = String::from_utf8_lossy(&output.stdout);
        let raised = CAPACITIES.into_iter().filter_map(|(name, label)| {
            let line = control.lines().find_map(|line| line.strip_prefix(label)?.strip_prefix(" setting:"))?;
            let needed: u32 = line.trim().parse().ok()?;
            let own = settings.iter().rev().find_map(|setting| setting.value_of(name)?.parse().ok());
            (own < Some(needed)).then(|| Setting::new(name, needed.to_string()))
        });
        Ok(raised.collect())
    }

    fn tool(&self, program: &str, data: &Path) -> anyhow::Result<Command> {
        let mut command = self.account.command_on(&self.programs.path(program), data)?;
        // Its output is read.
        command.env("LC_ALL", "C");
        Ok(command)
    }
}

async fn run_tool(command: Command) -> anyhow::Result<()> {
    run_tool_until(command, |_| false).await
}

/// Kills the program, and counts that as its success, once a line that it logs `suffices`.
async fn run_tool_until(command: Command, suffices: fn(&str) -> bool) -> anyhow::Result<()> {
    let program = Path::new(command.get_program()).display().to_string();
    let mut command = tokio::process::Command::from(command);
    let child = command.stdout(Stdio::null()).stderr(Stdio::piped()).kill_on_drop(true).spawn();
    let mut child = child.with_context(|| format!("cannot run {program}"))?;
    let (mut lines, mut said) = (BufReader::new(child.stderr.take().expect("it is piped")).split(b'\n'), Vec::new());
    while let Some(line) = lines.next_segment().await? {
        let line = String::from_utf8_lossy(&line).into_owned();
        if suffices(&line) {
            return Ok(child.kill().await?);
        }
        said.push(line);
    }
    ensure!(child.wait().await?.success(), "{program} failed: {}", said.join("\n"));
    Ok(())
}
