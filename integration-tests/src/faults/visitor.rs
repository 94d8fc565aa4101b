//! One worker after another joins the cluster, is given shards and is drained, all while the faults go on.

use crate::{Cluster, eventually};
use anyhow::ensure;
use howdah_client::Admin;
use howdah_common::process;
use std::time::Duration;
use tokio::task::JoinHandle;

/// For so many faults it serves before it is drained.
const STAY: u32 = 3;
const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub struct Visitor {
    group: u32,
    stage: Stage,
}

enum Stage {
    Absent,
    Joining(JoinHandle<()>),
    Serving { faults_left: u32 },
    Draining(JoinHandle<()>),
}

impl Visitor {
    pub fn new(first_group: u32) -> Visitor {
        Visitor { group: first_group, stage: Stage::Absent }
    }

    /// Begins the next stage if this one is over. No fault may be in force.
    pub async fn advance(&mut self, cluster: &mut Cluster) {
        let name = format!("worker-{}", self.group);
        self.stage = match &self.stage {
            Stage::Absent => {
                cluster.add_worker(self.group, &[]).await;
                Stage::Joining(insist(cluster, name, |admin, name| async move { admin.add_worker(&name).await }))
            }
            Stage::Joining(call) | Stage::Draining(call) if !call.is_finished() => return,
            Stage::Joining(_) => Stage::Serving { faults_left: STAY },
            Stage::Serving { faults_left: 0 } => Stage::Draining(insist(cluster, name, |admin, name| async move {
                admin.drain_worker(&name, Default::default()).await
            })),
            Stage::Serving { faults_left } => Stage::Serving { faults_left: faults_left - 1 },
            // A move may have brought it another shard.
            Stage::Draining(_) if cluster.administer(&["nodes", "remove-worker", &name]).await.is_err() => {
                Stage::Serving { faults_left: 0 }
            }
            Stage::Draining(_) => {
                eventually("the removed worker has stopped", async || {
                    ensure!(!process::is_running(cluster.process(&name).pid()), "it still runs");
                    Ok(())
                })
                .await;
                eprintln!("    {name} has left");
                cluster.forget(&name);
                std::fs::remove_dir_all(cluster.directory().join(&name)).expect("cannot delete a worker's directory");
                self.group += 1;
                Stage::Absent
            }
        };
    }

    /// Returns once the present one has left.
    pub async fn see_off(&mut self, cluster: &mut Cluster) {
        eventually("the visiting worker has left", async || {
            if !matches!(self.stage, Stage::Absent) {
                self.advance(cluster).await;
            }
            ensure!(matches!(self.stage, Stage::Absent), "worker-{} is still there", self.group);
            Ok(())
        })
        .await;
    }
}

/// Repeats a call about a worker, on one coordinator after another, until it succeeds.
fn insist<F>(cluster: &Cluster, worker: String, call: fn(Admin, String) -> F) -> JoinHandle<()>
where
    F: Future<Output = howdah_client::Result<()>> + Send + 'static,
{
    let urls = cluster.coordinator_urls();
    tokio::spawn(async move {
        for url in urls.iter().cycle() {
            match async { call(Admin::connect(url).await?, worker.clone()).await }.await {
                Ok(()) => return,
                Err(_) => tokio::time::sleep(RETRY_PAUSE).await,
            }
        }
    })
}
