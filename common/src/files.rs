//! Small files that must survive a crash or stay private. Every error names the path.

use anyhow::Context;
use std::ffi::OsString;
use std::fs::{self, File, OpenOptions, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

/// A holder that has just been killed takes a moment to let go.
const LOCK_PATIENCE: Duration = Duration::from_secs(1);
const TAIL_BYTES: u64 = 8 << 10;
const TAIL_LINES: usize = 12;

/// Replaces `path` with a file that only its owner can read. After a crash it is the old file or the new one.
pub fn write_private(path: &Path, contents: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let staging = path.with_added_extension("new");
    remove_if_present(&staging)?;
    let write = || {
        let mut file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&staging)?;
        file.write_all(contents.as_ref())?;
        file.sync_all()
    };
    write().with_context(|| format!("cannot write {}", path.display()))?;
    rename_durably(&staging, path)
}

pub fn rename_durably(from: &Path, to: &Path) -> anyhow::Result<()> {
    let rename = || {
        fs::rename(from, to)?;
        File::open(to.with_file_name("."))?.sync_all()
    };
    rename().with_context(|| format!("cannot rename {} to {}", from.display(), to.display()))
}

/// What a directory holds, besides the `lost+found` of a file system's root.
pub fn names_in(directory: &Path) -> anyhow::Result<Vec<OsString>> {
    let list = || fs::read_dir(directory)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>();
    let names = list().with_context(|| format!("cannot list {}", directory.display()))?;
    Ok(names.into_iter().filter(|name| name != "lost+found").collect())
}

/// Opens a log, creating it readable by its owner alone.
pub fn append_private(path: &Path) -> anyhow::Result<File> {
    let file = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
    file.with_context(|| format!("cannot open {}", path.display()))
}

pub fn read_if_present(path: &Path) -> anyhow::Result<Option<String>> {
    unless_missing(fs::read_to_string(path)).with_context(|| format!("cannot read {}", path.display()))
}

pub fn remove_if_present(path: &Path) -> anyhow::Result<()> {
    unless_missing(fs::remove_file(path)).map(drop).with_context(|| format!("cannot remove {}", path.display()))
}

/// Takes a lock that lasts until the file is closed or the process dies. `None` means that another holds it.
pub fn lock(path: &Path) -> anyhow::Result<Option<File>> {
    let file = append_private(path)?;
    let mut outcome = Ok(());
    crate::process::wait_until(LOCK_PATIENCE, || {
        outcome = file.try_lock();
        !matches!(outcome, Err(TryLockError::WouldBlock))
    });
    match outcome {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", path.display())),
    }
}

/// The last few lines of a log from byte `start` on, to explain a failure.
pub fn last_lines(path: &Path, start: u64) -> String {
    let read = || -> io::Result<Vec<u8>> {
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(start.max(file.metadata()?.len().saturating_sub(TAIL_BYTES))))?;
        let mut tail = Vec::new();
        file.take(TAIL_BYTES).read_to_end(&mut tail)?;
        Ok(tail)
    };
    match read() {
        Ok(tail) => {
            let text = String::from_utf8_lossy(&tail);
            let lines: Vec<_> = text.lines().collect();
            lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n")
        }
        Err(error) => format!("(cannot read {}: {error})", path.display()),
    }
}

fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
