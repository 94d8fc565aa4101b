//! Inflicts faults on a cluster, and undoes them.

use super::network::Network;
use super::plan::{self, Blow, Harm, Trap};
use crate::{Cluster, PATIENCE, eventually};
use howdah_common::process::{self, Pid, Signal};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const OTHER_BACKENDS: &str = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
/// How long a worker is given to meet a doubt, before another is made.
const DOUBT_PATIENCE: Duration = Duration::from_millis(500);

pub struct Saboteur {
    pub cluster: Cluster,
    pub random: StdRng,
    network: Network,
    paused: Vec<Pid>,
    /// The sockets of PostgreSQL that have been moved aside.
    detached: Vec<PathBuf>,
}

impl Saboteur {
    pub async fn new(mut cluster: Cluster, random: StdRng) -> Saboteur {
        let network = Network::interpose(&mut cluster).await;
        Saboteur { cluster, random, network, paused: Vec::new(), detached: Vec::new() }
    }

    /// Returns once the daemon has stopped at the step. It is restarted first, because only its environment arms it.
    pub async fn spring(&mut self, Trap { step, daemon }: &Trap) {
        self.cluster.arm(daemon, step).await;
        let deadline = Instant::now() + PATIENCE;
        while *step == "worker-after-resolution" && !self.cluster.is_paused(daemon) && Instant::now() < deadline {
            self.leave_a_doubt(daemon).await;
        }
        self.cluster.await_pause(daemon).await;
    }

    async fn leave_a_doubt(&mut self, worker: &str) {
        let coordinator = plan::daemon("coordinator", &mut self.random);
        self.cluster.arm(&coordinator, "coordinator-after-vote").await;
        eventually("a coordinator has its votes", async || {
            anyhow::ensure!(self.cluster.is_paused(&coordinator) || self.cluster.is_paused(worker));
            Ok(())
        })
        .await;
        self.cluster.kill(&coordinator).await;
        self.cluster.restart(&coordinator).await;
        tokio::time::sleep(DOUBT_PATIENCE).await;
    }

    pub async fn strike(&mut self, Blow { harm, victim }: &Blow) {
        let cluster = &self.cluster;
        match harm {
            Harm::Kill => cluster.kill(victim).await,
            Harm::Pause => self.pause(vec![cluster.process(victim).pid()]),
            Harm::Isolate | Harm::Split => {
                let mut others: Vec<_> = cluster.processes().iter().filter(|it| it.name != *victim).cloned().collect();
                if *harm == Harm::Split {
                    others.shuffle(&mut self.random);
                    others.truncate(self.random.random_range(1..others.len()));
                }
                self.network.partition([vec![cluster.process(victim).clone()], others], self.random.random());
            }
            Harm::KillPostgres => cluster.kill_postgres(victim).await,
            Harm::KillBackend => {
                let mut behind = cluster.await_postgres(victim).await;
                let backends = behind.execute(&format!("SELECT pid {OTHER_BACKENDS}")).await.lines();
                let backend = backends.choose(&mut self.random).map(|pid| Pid::from_raw(pid.parse().unwrap()));
                process::signal(backend.as_slice(), Signal::SIGKILL);
            }
            Harm::PausePostgres => self.pause(cluster.postgres_pids(victim)),
            Harm::DetachPostgres => {
                let mut behind = cluster.await_postgres(victim).await;
                let socket = cluster.directory().join(victim).join("socket/.s.PGSQL.5432");
                std::fs::rename(&socket, socket.with_extension("aside")).expect("cannot move a socket aside");
                self.detached.push(socket);
                behind.execute(&format!("SELECT pg_terminate_backend(pid) {OTHER_BACKENDS}")).await;
            }
            Harm::KillEverything => cluster.kill_daemons_and_postgres().await,
        }
    }

    fn pause(&mut self, pids: Vec<Pid>) {
        process::signal(&pids, Signal::SIGSTOP);
        self.paused.extend(pids);
    }

    /// Lets a daemon go on from its failpoint, unless a blow has paused it too.
    pub fn release(&self, trap: &Trap) {
        if self.cluster.is_paused(&trap.daemon) && !self.paused.contains(&self.cluster.process(&trap.daemon).pid()) {
            self.cluster.resume(&trap.daemon);
        }
    }

    pub async fn heal(&mut self) {
        self.network.heal();
        process::signal(&std::mem::take(&mut self.paused), Signal::SIGCONT);
        for socket in self.detached.drain(..) {
            std::fs::rename(socket.with_extension("aside"), socket).expect("cannot put a socket back");
        }
        self.cluster.restart_the_dead().await;
    }
}
