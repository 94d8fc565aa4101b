//! Inflicts faults on a cluster, and undoes them.

use super::disk;
use super::network::Network;
use super::plan::{self, Blow, Fault, Harm, STANDBY, Trap};
use crate::{Cluster, PATIENCE, eventually};
use anyhow::Context;
use howdah_client::Admin;
use howdah_common::process::{self, Pid, Signal};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use std::path::PathBuf;
use std::time::{Duration, Instant};

const OTHER_BACKENDS: &str = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
const USE_UP_LOG: &str = "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal();";
/// How long a worker is given to meet a doubt, before another is made.
const DOUBT_PATIENCE: Duration = Duration::from_millis(500);

const ELECTION_TIME: Duration = Duration::from_millis(2200);

pub struct Saboteur {
    pub cluster: Cluster,
    pub random: StdRng,
    network: Network,
    paused: Vec<Pid>,
    /// The sockets of PostgreSQL that have been moved aside.
    detached: Vec<PathBuf>,
    ballast: Vec<PathBuf>,
}

impl Saboteur {
    pub async fn new(mut cluster: Cluster, random: StdRng) -> Saboteur {
        let network = Network::interpose(&mut cluster).await;
        Saboteur { cluster, random, network, paused: Vec::new(), detached: Vec::new(), ballast: Vec::new() }
    }

    /// Names the workers that have the parts which the fault is aimed at.
    pub async fn aim(&mut self, fault: &Fault) -> Fault {
        let mut fault = fault.clone();
        if !self.cluster.has_standbys() {
            return fault;
        }
        // Otherwise the group may still be recovering from the last fault.
        let groups = match fault.trap.is_some() || fault.blows.iter().any(|blow| blow.harm == Harm::LoseDisk) {
            true => self.cluster.await_standbys().await,
            false => self.cluster.await_groups("the parts are known", |_| true).await,
        };
        for (group, name) in groups.iter().zip((1..).map(|number| format!("worker-{number}"))) {
            let standby = &group.standbys.choose(&mut self.random).expect("the group has no standby").name;
            // A standby is armed and then promoted, because restarting the primary would depose it.
            let trap = fault.trap.as_mut().filter(|trap| trap.daemon == name);
            let primary = trap.map_or(&group.name, |trap| {
                trap.daemon = standby.clone();
                standby
            });
            for blow in &mut fault.blows {
                if blow.victim == name {
                    blow.victim = primary.clone();
                } else if blow.victim == name.clone() + STANDBY {
                    blow.victim = standby.clone();
                }
            }
        }
        fault
    }

    /// Returns once the daemon has stopped at the step. It is restarted first, because only its environment arms it.
    pub async fn spring(&mut self, Trap { step, daemon }: &Trap) {
        self.cluster.arm(daemon, step).await;
        if self.cluster.has_standbys() && daemon.starts_with("worker") {
            self.promote(daemon).await;
        }
        if step.contains("cut-over") {
            self.elect(daemon).await;
        }
        let deadline = Instant::now() + PATIENCE;
        while *step == "worker-after-resolution" && !self.cluster.is_paused(daemon) && Instant::now() < deadline {
            self.leave_a_doubt(daemon).await;
        }
        self.cluster.await_pause(daemon).await;
    }

    /// Restarts each leader until it is this one.
    async fn elect(&mut self, coordinator: &str) {
        while !self.cluster.is_paused(coordinator) {
            let find_leader = eventually("there is a leader", async || {
                let status = Admin::connect(self.cluster.url()).await?.status().await?;
                let leader = status.coordinators.iter().find(|it| it.is_leader && it.is_reachable);
                Ok(format!("coordinator-{}", leader.context("there is none")?.id))
            });
            let leader = tokio::select! {
                leader = find_leader => leader,
                () = self.cluster.await_pause(coordinator) => return,
            };
            if leader == coordinator {
                return;
            }
            self.cluster.kill(&leader).await;
            tokio::time::sleep(ELECTION_TIME).await;
            self.cluster.restart(&leader).await;
        }
    }

    async fn promote(&self, worker: &str) {
        let cluster = &self.cluster;
        let promoted = eventually("the armed standby is promoted", async || {
            if !cluster.primaries().await.iter().any(|primary| primary == worker) {
                cluster.administer(&["switchover", worker]).await?;
            }
            Ok(())
        });
        tokio::select! {
            () = promoted => {}
            () = cluster.await_pause(worker) => {}
        }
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
                let listed = behind.try_execute(&format!("SELECT pid {OTHER_BACKENDS}")).await;
                let backends = listed.map(|answer| answer.lines()).unwrap_or_default();
                let backend = backends.choose(&mut self.random).map(|pid| Pid::from_raw(pid.parse().unwrap()));
                process::signal(backend.as_slice(), Signal::SIGKILL);
            }
            Harm::PausePostgres => self.pause(cluster.postgres_pids(victim)),
            Harm::DetachPostgres => {
                let mut behind = cluster.await_postgres(victim).await;
                let socket = cluster.directory().join(victim).join("socket/.s.PGSQL.5432");
                std::fs::rename(&socket, socket.with_extension("aside")).expect("cannot move a socket aside");
                self.detached.push(socket);
                behind.try_execute(&format!("SELECT pg_terminate_backend(pid) {OTHER_BACKENDS}")).await.ok();
            }
            Harm::KillEverything => cluster.kill_daemons_and_postgres().await,
            Harm::KillMachine => cluster.kill_machine(victim).await,
            Harm::PauseMachine => {
                self.pause([cluster.postgres_pids(victim), vec![cluster.process(victim).pid()]].concat())
            }
            Harm::LoseDisk => cluster.lose_disk(victim).await,
            // It may be called off, or refused while the last fault's victim catches up.
            Harm::Switchover => drop(cluster.administer(&["switchover", victim]).await),
            Harm::FillDisk => {
                let mut behind = cluster.await_postgres(victim).await;
                self.ballast.push(disk::fill(&cluster.directory().join(victim)));
                // Otherwise only tables fail to grow, for the log has room ahead.
                if self.random.random() {
                    behind.try_execute(&USE_UP_LOG.repeat(8)).await.ok();
                }
            }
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
        // A PostgreSQL that has been restarted meanwhile has made another.
        for socket in self.detached.drain(..) {
            std::fs::hard_link(socket.with_extension("aside"), &socket).ok();
            std::fs::remove_file(socket.with_extension("aside")).ok();
        }
        for ballast in self.ballast.drain(..) {
            std::fs::remove_file(ballast).expect("cannot free a disk");
        }
        self.cluster.restart_the_dead().await;
    }
}
