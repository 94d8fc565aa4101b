//! A proxy on loopback in front of each daemon, through which the others reach it until a partition comes between.

use crate::{Cluster, Process};
use howdah_common::port::ReservedPort;
use std::collections::HashSet;
use std::net::Ipv4Addr;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{JoinSet, block_in_place};

pub struct Network {
    partitions: watch::Sender<Vec<Partition>>,
    _proxies: JoinSet<()>,
}

/// The state of such a socket in `/proc/net/tcp`.
const ESTABLISHED: &str = " 01 ";

/// A connection's, from the caller to the callee.
type Ports = (u16, u16);

struct Partition {
    sides: [Vec<Process>; 2],
    /// Each side's when it began. Looking them up one by one would stall every proxy for longer than a failure timeout.
    first_connections: [HashSet<Ports>; 2],
    /// It breaks connections. Otherwise it holds their bytes back, and delivers them when it ends.
    resets: bool,
}

impl Network {
    /// Restarts the daemons with the proxies' addresses in place of each other's.
    pub async fn interpose(cluster: &mut Cluster) -> Network {
        let (partitions, mut proxies, mut detours) = (watch::Sender::default(), JoinSet::new(), Vec::new());
        for daemon in cluster.processes() {
            let port = ReservedPort::any().expect("no free port");
            let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.number())).await.expect("cannot listen");
            let detour = listener.local_addr().expect("the proxy has no address").to_string();
            detours.push((daemon.option("--listen").to_owned(), detour));
            proxies.spawn(serve(listener, daemon.clone(), partitions.subscribe()));
        }
        for (daemon, (_, own_detour)) in cluster.processes().to_vec().iter().zip(&detours) {
            cluster.kill(&daemon.name).await;
            let command = cluster.command_mut(&daemon.name);
            for (argument, option) in command[1..].iter_mut().zip(&daemon.command) {
                let detour = detours.iter().find(|(direct, _)| argument.ends_with(direct));
                if let Some((direct, detour)) = detour.filter(|_| option != "--listen") {
                    *argument = argument.replace(direct, detour);
                }
            }
            if daemon.postgres_data.is_some() {
                command.extend(["--advertise".to_owned(), own_detour.clone()]);
            }
        }
        cluster.restart_the_dead().await;
        Network { partitions, _proxies: proxies }
    }

    /// Cuts each daemon on one side off from those on the other. Clients still reach every coordinator.
    pub fn partition(&self, sides: [Vec<Process>; 2], resets: bool) {
        let first_connections = sides.each_ref().map(|side| connections_of(side, ESTABLISHED));
        self.partitions.send_modify(|partitions| partitions.push(Partition { sides, first_connections, resets }));
    }

    pub fn heal(&self) {
        self.partitions.send_modify(Vec::clear);
    }
}

async fn serve(listener: TcpListener, daemon: Process, partitions: watch::Receiver<Vec<Partition>>) {
    let mut relays = JoinSet::new();
    while let Ok((caller, _)) = listener.accept().await {
        while relays.try_join_next().is_some() {}
        relays.spawn(relay(caller, daemon.clone(), partitions.clone()));
    }
}

async fn relay(mut caller: TcpStream, callee: Process, mut partitions: watch::Receiver<Vec<Partition>>) -> Option<()> {
    let ports = (caller.peer_addr().ok()?.port(), caller.local_addr().ok()?.port());
    let copy = async {
        let mut onward = TcpStream::connect(callee.option("--listen")).await?;
        caller.set_nodelay(true).and(onward.set_nodelay(true))?;
        tokio::io::copy_bidirectional(&mut caller, &mut onward).await
    };
    tokio::pin!(copy);
    loop {
        let resets = partitions.borrow_and_update().iter().find(|it| it.separates(&callee, ports)).map(|it| it.resets);
        if resets == Some(true) {
            return None;
        }
        tokio::select! {
            _ = &mut copy, if resets.is_none() => return None,
            changed = partitions.changed() => changed.ok()?,
        }
    }
}

impl Partition {
    fn separates(&self, callee: &Process, ports: Ports) -> bool {
        let Some(side) = self.sides.iter().position(|side| side.iter().any(|it| it.name == callee.name)) else {
            return false;
        };
        match self.first_connections.iter().position(|connections| connections.contains(&ports)) {
            Some(callers_side) => callers_side != side,
            None => {
                block_in_place(|| connections_of(&self.sides[1 - side], &format!(":{:04X}", ports.0))).contains(&ports)
            }
        }
    }
}

/// Every daemon calls from the same address, so a caller is known by who owns its socket. Only the lines of the kernel's
/// table that have `clue` are read, for there may be thousands.
fn connections_of(daemons: &[Process], clue: &str) -> HashSet<Ports> {
    let descriptors = daemons.iter().filter_map(|it| std::fs::read_dir(format!("/proc/{}/fd", it.pid)).ok()).flatten();
    let owned: Vec<_> = descriptors.filter_map(|descriptor| descriptor.ok()?.path().read_link().ok()).collect();
    let port = |address: &str| u16::from_str_radix(address.rsplit(':').next()?, 16).ok();
    let table = std::fs::read_to_string("/proc/net/tcp").expect("cannot list the sockets");
    let connection = |line: &str| {
        let fields: Vec<_> = line.split_whitespace().take(10).collect();
        let socket = format!("socket:[{}]", fields[9]);
        owned.iter().any(|target| target.as_os_str() == &*socket).then(|| port(fields[1]).zip(port(fields[2])))?
    };
    table.lines().filter(|line| line.contains(clue)).filter_map(connection).collect()
}
