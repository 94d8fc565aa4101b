//! Inflicts faults on a cluster, and undoes them.

use super::disk;
use super::network::Network;
use super::plan::{Blow, Fault, Harm, STANDBY, Trap, role_of};
use super::traps::{SetTrap, Traps};
use crate::{Cluster, Connection, GroupStatus, eventually};
use anyhow::{Context, ensure};
use howdah_common::process::{self, Pid, Signal};
use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, SliceRandom};
use std::path::PathBuf;
use std::time::Duration;

const OTHER_BACKENDS: &str = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()";
const USE_UP_LOG: &str = "SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal();";
/// How long a worker is given to meet a doubt, before another is made.
const DOUBT_PATIENCE: Duration = Duration::from_millis(300);

pub struct Saboteur {
    pub cluster: Cluster,
    pub random: StdRng,
    network: Network,
    traps: Traps,
    paused: Vec<Pid>,
    /// The daemons that are to be restarted.
    killed: Vec<String>,
    /// The sockets of PostgreSQL that have been moved aside.
    detached: Vec<PathBuf>,
    ballast: Vec<PathBuf>,
}

impl Saboteur {
    pub async fn new(mut cluster: Cluster, traps: Traps, random: StdRng) -> Saboteur {
        let network = Network::interpose(&mut cluster).await;
        let (paused, killed, detached, ballast) = Default::default();
        Saboteur { cluster, random, network, traps, paused, killed, detached, ballast }
    }

    /// Names the workers that have the parts which the fault is aimed at.
    pub async fn aim(&mut self, fault: &Fault) -> Fault {
        let mut fault = fault.clone();
        if !self.cluster.has_standbys() || fault.blows.iter().all(|blow| role_of(&blow.victim) != "worker") {
            return fault;
        }
        // Any other blow may find its group still recovering from the last fault.
        let needs_copy = |name: &str| {
            let mut blows = fault.blows.iter().filter(|blow| matches!(blow.harm, Harm::LoseDisk | Harm::Switchover));
            blows.any(|blow| origin_of(&blow.victim) == origin_of(name))
        };
        let is_ready = |group: &GroupStatus| group.is_whole() || !needs_copy(&group.name);
        let groups = self.cluster.await_groups("the victim's group is whole", |it| it.iter().all(is_ready)).await;
        let names = fault.blows.iter_mut().map(|blow| &mut blow.victim);
        for name in names.chain(fault.trap.iter_mut().map(|trap| &mut trap.daemon)) {
            if let Some(group) = groups.iter().find(|group| origin_of(&group.name) == origin_of(name)) {
                let standby = group.standbys.choose(&mut self.random).expect("the group has no standby");
                *name = if name.ends_with(STANDBY) { &standby.name } else { &group.name }.clone();
            }
        }
        fault
    }

    /// Returns once a daemon has stopped at the step, and says which. `urge` keeps the clients busy meanwhile.
    pub async fn spring(&mut self, trap: &Trap, urge: impl Fn()) -> String {
        // A group's primary may change while the trap is set.
        let may_stop = |name: &str| match trap.takes_any_daemon() {
            true => role_of(name) == role_of(&trap.daemon),
            false => origin_of(name) == origin_of(&trap.daemon),
        };
        let set = self.set_trap(trap.step, may_stop);
        eventually(&format!("a daemon has reached {}", trap.step), async || {
            if trap.step == "worker-after-resolution" && set.catch(&self.cluster).is_none() {
                self.leave_a_doubt(&set, &urge).await;
            }
            urge();
            set.catch(&self.cluster).context("they all still run")
        })
        .await
    }

    fn set_trap(&self, step: &str, may_stop: impl Fn(&str) -> bool) -> SetTrap {
        let names = self.cluster.processes().iter().map(|daemon| daemon.name.clone());
        self.traps.set(&self.cluster, step, names.filter(|name| may_stop(name)).collect())
    }

    async fn leave_a_doubt(&mut self, for_worker: &SetTrap, urge: impl Fn()) {
        let set = self.set_trap("coordinator-after-vote", |name| role_of(name) == "coordinator");
        let caught = eventually("a coordinator has its votes", async || {
            urge();
            let caught = set.catch(&self.cluster);
            ensure!(caught.is_some() || for_worker.catch(&self.cluster).is_some() && set.remove());
            Ok(caught)
        });
        if let Some(coordinator) = caught.await {
            self.cluster.kill(&coordinator).await;
            self.cluster.restart(&coordinator).await;
            tokio::time::sleep(DOUBT_PATIENCE).await;
        }
    }

    pub async fn strike(&mut self, Blow { harm, victim }: &Blow) {
        let cluster = &self.cluster;
        let is_killed = |name: &String| match harm {
            Harm::Kill | Harm::KillMachine | Harm::LoseDisk => name == victim,
            _ => *harm == Harm::KillEverything,
        };
        self.killed.extend(cluster.processes().iter().map(|daemon| daemon.name.clone()).filter(is_killed));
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
                let Some(mut behind) = self.behind(victim).await else { return };
                let listed = behind.try_execute(&format!("SELECT pid {OTHER_BACKENDS}")).await;
                let backends = listed.map(|answer| answer.lines()).unwrap_or_default();
                let backend = backends.choose(&mut self.random).map(|pid| Pid::from_raw(pid.parse().unwrap()));
                process::signal(backend.as_slice(), Signal::SIGKILL);
            }
            Harm::PausePostgres => self.pause(cluster.postgres_pids(victim)),
            Harm::DetachPostgres => {
                let Some(mut behind) = self.behind(victim).await else { return };
                let socket = cluster.directory().join(victim).join("socket/.s.PGSQL.5432");
                // It is gone if PostgreSQL has just been shut down.
                if std::fs::rename(&socket, socket.with_extension("aside")).is_ok() {
                    self.detached.push(socket);
                }
                behind.try_execute(&format!("SELECT pg_terminate_backend(pid) {OTHER_BACKENDS}")).await.ok();
            }
            Harm::KillEverything => cluster.kill_daemons_and_postgres().await,
            Harm::KillMachine => cluster.kill_machine(victim).await,
            Harm::PauseMachine => {
                self.pause([cluster.postgres_pids(victim), vec![cluster.process(victim).pid()]].concat())
            }
            Harm::LoseDisk => cluster.lose_disk(victim).await,
            // It may be called off.
            Harm::Switchover => {
                let said = cluster.administer(&["switchover", victim]).await;
                eprintln!("    {}", said.unwrap_or_else(|complaint| complaint.to_string()).trim());
            }
            Harm::FillDisk => {
                let behind = self.behind(victim).await;
                self.ballast.push(disk::fill(&cluster.directory().join(victim)));
                // Otherwise only tables fail to grow, for the log has room ahead.
                if let Some(mut behind) = behind.filter(|_| self.random.random()) {
                    behind.try_execute(&USE_UP_LOG.repeat(8)).await.ok();
                }
            }
        }
    }

    /// A worker that is rejoining its group has no PostgreSQL to harm.
    async fn behind(&self, worker: &str) -> Option<Connection> {
        let connected = self.cluster.connect_behind(worker, "postgres").await;
        connected.inspect_err(|error| eprintln!("    the PostgreSQL of {worker} is down already: {error:#}")).ok()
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
        self.assert_none_has_exited();
        self.killed.clear();
        self.cluster.restart_the_dead().await;
    }

    /// No fault is a reason for a daemon to exit, and restarting it would hide that.
    pub fn assert_none_has_exited(&self) {
        for daemon in self.cluster.processes().iter().filter(|daemon| !self.killed.contains(&daemon.name)) {
            assert!(process::is_running(daemon.pid()), "{} has exited by itself", daemon.name);
        }
    }
}

/// The name of the first primary of a worker's group, or a coordinator's own.
fn origin_of(name: &str) -> &str {
    name.split(STANDBY).next().unwrap_or(name)
}
