//! Finding and ending the processes of this machine, through Linux's `/proc`.

pub use nix::sys::signal::Signal;
pub use nix::unistd::Pid;

use std::time::{Duration, Instant};

const POLL: Duration = Duration::from_millis(10);
const KILL_PATIENCE: Duration = Duration::from_secs(30);

pub fn all() -> impl Iterator<Item = Pid> {
    let entries = std::fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Pid::from_raw)
}

/// One of the process's files in `/proc`, unless it has gone or is not ours to see.
pub fn read(pid: Pid, file: &str) -> Option<Vec<u8>> {
    std::fs::read(format!("/proc/{pid}/{file}")).ok()
}

/// A line of a file such as `status` or `smaps_rollup`, without its name.
pub fn field(pid: Pid, file: &str, name: &str) -> Option<String> {
    let text = read(pid, file)?;
    let text = String::from_utf8_lossy(&text);
    text.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// A zombie does not count: in a container there may be nobody to reap it. But a process shows as one as soon as its
/// first thread has ended, while the others still hold its files and ports.
pub fn is_running(pid: Pid) -> bool {
    field(pid, "status", "State").is_some_and(|state| !state.starts_with(['Z', 'X']))
        || field(pid, "status", "Threads").is_some_and(|threads| threads.parse().is_ok_and(|count: u32| count > 1))
}

/// A process that has gone meanwhile is no error.
pub fn signal(pids: &[Pid], signal: Signal) {
    for &pid in pids {
        nix::sys::signal::kill(pid, signal).ok();
    }
}

/// Blocks until `done`, or for `patience` at most. Says whether it is done.
pub fn wait_until(patience: Duration, mut done: impl FnMut() -> bool) -> bool {
    let deadline = Instant::now() + patience;
    while !done() {
        if Instant::now() >= deadline {
            return false;
        }
        std::thread::sleep(POLL);
    }
    true
}

/// Sends `request` to what `find` finds, paused or not, and kills what is left after `patience`.
pub fn end(find: impl Fn() -> Vec<Pid>, request: Signal, patience: Duration) -> anyhow::Result<()> {
    let found = find();
    signal(&found, request);
    signal(&found, Signal::SIGCONT);
    let kill_the_rest = || {
        let left = find();
        signal(&left, Signal::SIGKILL);
        left.is_empty()
    };
    let ended =
        found.is_empty() || wait_until(patience, || find().is_empty()) || wait_until(KILL_PATIENCE, kill_the_rest);
    anyhow::ensure!(ended, "cannot end the processes {:?}", find().into_iter().map(Pid::as_raw).collect::<Vec<_>>());
    Ok(())
}
