//! The memory of a system's processes.

use howdah_common::process::{self, Pid};
use std::collections::BTreeSet;
use std::path::PathBuf;

const LOOPBACK_HOSTS: [&str; 3] = ["localhost", "127.0.0.1", "[::1]"];
const LISTENING: &str = "0A";

/// The sum of the processes' PSS, in which a page that several share counts once.
pub fn proportional_size(pids: &[Pid]) -> Option<u64> {
    sum_of(pids, "smaps_rollup", "Pss")
}

/// The sum of the most that each has ever had resident.
pub fn peak_size(pids: &[Pid]) -> Option<u64> {
    sum_of(pids, "status", "VmHWM")
}

fn sum_of(pids: &[Pid], file: &str, field: &str) -> Option<u64> {
    let kibibytes = |&pid| process::field(pid, file, field)?.strip_suffix(" kB")?.parse::<u64>().ok();
    pids.iter().filter_map(kibibytes).reduce(|sum, size| sum + size).map(|sum| sum << 10)
}

/// The processes that listen on these hosts and ports, unless one is elsewhere or cannot be seen.
pub fn local_servers(servers: &[(&str, u16)]) -> Option<Vec<Pid>> {
    servers.iter().map(|&(host, port)| LOOPBACK_HOSTS.contains(&host).then(|| listener(port)).flatten()).collect()
}

pub fn with_descendants(roots: &[Pid]) -> Vec<Pid> {
    let parent = |pid| Some((pid, Pid::from_raw(process::field(pid, "status", "PPid")?.parse().ok()?)));
    let parents: Vec<_> = process::all().filter_map(parent).collect();
    let (mut family, mut unvisited) = (BTreeSet::new(), roots.to_vec());
    while let Some(pid) = unvisited.pop() {
        if family.insert(pid) {
            unvisited.extend(parents.iter().filter(|(_, parent)| *parent == pid).map(|(child, _)| child));
        }
    }
    family.into_iter().collect()
}

fn listener(port: u16) -> Option<Pid> {
    let tables = ["/proc/net/tcp", "/proc/net/tcp6"].map(|table| std::fs::read_to_string(table).unwrap_or_default());
    let socket = tables.iter().flat_map(|table| table.lines()).find_map(|line| {
        let [_, address, _, state, _, _, _, _, _, inode, ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            return None;
        };
        (state == LISTENING && address.ends_with(&format!(":{port:04X}")))
            .then(|| PathBuf::from(format!("socket:[{inode}]")))
    })?;
    process::all().find(|pid| {
        let mut descriptors = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        descriptors.any(|descriptor| descriptor.path().read_link().is_ok_and(|target| target == socket))
    })
}
