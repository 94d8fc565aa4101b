//! Which part each worker of a cluster has now, as `howdah status` shows it.

use crate::{Cluster, eventually, howdah};
use anyhow::{Context, ensure};
use howdah_common::process::{self, Signal};
use serde::Deserialize;

#[derive(Debug, Deserialize)]
pub struct GroupStatus {
    /// The primary's.
    pub name: String,
    pub is_reachable: bool,
    pub transition: Option<String>,
    pub stops_writes: bool,
    pub standbys: Vec<StandbyStatus>,
}

#[derive(Debug, Deserialize)]
pub struct StandbyStatus {
    pub name: String,
    pub state: String,
    pub is_healthy: bool,
    pub lag_bytes: Option<u64>,
}

impl GroupStatus {
    /// It serves, and every standby is up and synchronous.
    pub fn is_whole(&self) -> bool {
        let is_ready = |standby: &StandbyStatus| standby.is_healthy && standby.state == "synchronous";
        self.is_reachable && self.transition.is_none() && self.standbys.iter().all(is_ready)
    }

    pub fn synchronous(&self) -> Vec<&str> {
        let synchronous = self.standbys.iter().filter(|standby| standby.state == "synchronous");
        synchronous.map(|standby| standby.name.as_str()).collect()
    }
}

impl Cluster {
    /// Runs an admin command through a coordinator that runs. Its output, or its complaint as the error.
    pub async fn administer(&self, arguments: &[&str]) -> anyhow::Result<String> {
        let mut running =
            self.processes().iter().filter(|it| process::is_running(it.pid()) && !self.is_paused(&it.name));
        let url = running.find_map(|daemon| daemon.sql_url.as_ref()).context("no coordinator runs")?;
        let mut command = tokio::process::Command::from(howdah());
        let output = command.args(arguments).env("HOWDAH_URL", url).kill_on_drop(true).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// In the order of their numbers, once they are as `holds` wants them.
    pub async fn await_groups(&self, what: &str, holds: impl Fn(&[GroupStatus]) -> bool) -> Vec<GroupStatus> {
        eventually(what, async || {
            let mut status: serde_json::Value = serde_json::from_str(&self.administer(&["status", "--json"]).await?)?;
            let groups: Vec<GroupStatus> = serde_json::from_value(status["workers"].take())?;
            ensure!(holds(&groups), "{groups:#?}");
            Ok(groups)
        })
        .await
    }

    pub async fn await_standbys(&self) -> Vec<GroupStatus> {
        self.await_groups("every standby is synchronous", |groups| groups.iter().all(GroupStatus::is_whole)).await
    }

    pub fn has_standbys(&self) -> bool {
        self.processes().iter().any(|daemon| daemon.command.iter().any(|argument| argument == "--standby"))
    }

    /// One worker of each group.
    pub async fn primaries(&self) -> Vec<String> {
        if !self.has_standbys() {
            return self.worker_names();
        }
        self.await_groups("the primaries are known", |_| true).await.into_iter().map(|group| group.name).collect()
    }

    /// `kill -9` of a worker and its PostgreSQL at once.
    pub async fn kill_machine(&self, worker: &str) {
        process::signal(&[self.postgres_pids(worker), vec![self.process(worker).pid()]].concat(), Signal::SIGKILL);
        self.kill(worker).await;
        self.kill_postgres(worker).await;
    }

    /// Kills a worker and deletes all that it has stored.
    pub async fn lose_disk(&self, worker: &str) {
        self.kill_machine(worker).await;
        std::fs::remove_dir_all(self.directory().join(worker).join("postgres")).expect("cannot delete the data");
    }
}
