//! Finds and ends the PostgreSQL processes of one data directory.
//!
//! A pid file proves nothing after a crash, and names no backends. But every server process works in its data
//! directory, so that is what identifies it.

use howdah_common::process::{self, Pid, Signal};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};
use std::fs::Metadata;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

/// Time for the last checkpoint. Cutting it short loses nothing, but the next start must replay the log.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(20);
const STANDBY_PATIENCE: Duration = Duration::from_secs(1);
const QUIT_PATIENCE: Duration = Duration::from_secs(2);
const STARTUP_PATIENCE: Duration = Duration::from_secs(2);

/// What the postmaster says of itself.
pub struct PidFile {
    pub pid: Pid,
    pub ready: bool,
}

impl PidFile {
    pub const NAME: &str = "postmaster.pid";
    const STATUS_LINE: usize = 7;

    pub fn read(data: &Path) -> Option<PidFile> {
        let bytes = std::fs::read(data.join(Self::NAME)).ok()?;
        let text = String::from_utf8_lossy(&bytes);
        let pid = Pid::from_raw(text.lines().next()?.parse().ok()?);
        Some(PidFile { pid, ready: text.lines().nth(Self::STATUS_LINE).is_some_and(|line| line.trim() == "ready") })
    }
}

/// Returns once no PostgreSQL process is left on `data`. A live postmaster gets the chance to shut down cleanly.
pub fn end_postgres(data: &Path) -> anyhow::Result<()> {
    let Ok(directory) = data.metadata() else { return Ok(()) };
    let find = || postgres_processes(data);
    if let Some(postmaster) = PidFile::read(data).map(|file| file.pid).filter(|pid| find().contains(pid)) {
        process::signal(&find(), Signal::SIGCONT);
        process::signal(&[postmaster], Signal::SIGINT);
        let has_ended = || !works_in(postmaster, &directory);
        process::wait_until(STANDBY_PATIENCE, has_ended);
        if !find().into_iter().any(awaits_standby) {
            process::wait_until(SHUTDOWN_PATIENCE, has_ended);
        }
    }
    process::end(find, Signal::SIGQUIT, QUIT_PATIENCE)
}

/// A backend drops its temporary tables as it exits, and no signal but SIGQUIT ends that commit's wait for a standby.
fn awaits_standby(pid: Pid) -> bool {
    let title = String::from_utf8_lossy(&process::read(pid, "cmdline").unwrap_or_default()).into_owned();
    title.contains("[local]") && title.contains(" waiting for ")
}

/// A postmaster that has only just been spawned has yet to enter its data directory and sign it.
pub fn wait_until_findable(pid: u32, data: &Path) {
    let pid = Pid::from_raw(pid.cast_signed());
    process::wait_until(STARTUP_PATIENCE, || PidFile::read(data).is_some() || !process::is_running(pid));
}

/// The postmaster of `data` and its children, or those of them that are still alive.
pub fn postgres_processes(data: &Path) -> Vec<Pid> {
    let Ok(directory) = &data.metadata() else { return Vec::new() };
    let is_postgres = |pid| process::read(pid, "comm").is_some_and(|name| name == b"postgres\n");
    process::all().filter(|&pid| is_postgres(pid) && works_in(pid, directory)).collect()
}

fn works_in(pid: Pid, directory: &Metadata) -> bool {
    let look = || std::fs::metadata(format!("/proc/{pid}/cwd"));
    let found = match look() {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied && Uid::effective().is_root() => {
            as_owner_of(directory, look)
        }
        found => found,
    };
    found.is_ok_and(|found| (found.dev(), found.ino()) == (directory.dev(), directory.ino()))
}

/// Root in a container lacks `CAP_SYS_PTRACE` and may look only at processes of the user that it poses as.
/// The pose affects this thread alone.
fn as_owner_of<T>(directory: &Metadata, look: impl Fn() -> T) -> T {
    let (gid, uid) = (setfsgid(Gid::from_raw(directory.gid())), setfsuid(Uid::from_raw(directory.uid())));
    let seen = look();
    setfsuid(uid);
    setfsgid(gid);
    seen
}
