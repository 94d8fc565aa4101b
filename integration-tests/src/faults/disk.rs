//! Small disks for the workers, which can be filled without harm to the machine.

use std::io::{ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use tempfile::TempDir;

const SIZE: &str = "size=320m";
/// They keep the log within a disk.
pub const SETTINGS: [&str; 3] = ["max_wal_size=48MB", "min_wal_size=32MB", "wal_keep_size=48MB"];

/// Runs `test` in a thread with mounts of its own, which vanish with it and its processes. In the directory that it is
/// given, each of `paths` is a small file system in memory. It needs the right to mount.
pub fn with_small_disks<T: Send>(paths: &[PathBuf], test: impl FnOnce(TempDir) -> T + Send) -> T {
    // Only the threads outside can remove the mount points.
    let mut outer = tempfile::tempdir().expect("cannot make a temporary directory");
    let inside = || {
        // SAFETY: it takes no pointer, and affects only this thread and what it starts.
        let has_own_mounts = unsafe { nix::libc::unshare(nix::libc::CLONE_NEWNS) } == 0;
        assert!(has_own_mounts, "a full disk needs a mount namespace: {}", std::io::Error::last_os_error());
        mount(&["--make-rprivate"], Path::new("/"));
        let scratch = tempfile::tempdir_in(outer.path()).expect("cannot make a temporary directory");
        for path in paths.iter().map(|path| scratch.path().join(path)) {
            std::fs::create_dir_all(&path).expect("cannot make a mount point");
            mount(&["-t", "tmpfs", "-o", SIZE, "tmpfs"], &path);
        }
        test(scratch)
    };
    let outcome = std::thread::scope(|scope| scope.spawn(inside).join());
    outer.disable_cleanup(outcome.is_err() && std::env::var_os("HOWDAH_KEEP").is_some());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn mount(arguments: &[&str], path: &Path) {
    let status = Command::new("mount").arg("--no-mtab").args(arguments).arg(path).status();
    assert!(status.is_ok_and(|status| status.success()), "cannot mount {}", path.display());
}

/// Fills one of the small disks. Returns the file that does it.
pub fn fill(disk: &Path) -> PathBuf {
    let device = |path: &Path| path.metadata().expect("the disk is missing").dev();
    assert_ne!(device(disk), device(&disk.join("..")), "{} is no disk of its own", disk.display());
    let (path, block) = (disk.join("ballast"), vec![0; 1 << 20]);
    let mut ballast = std::fs::File::options().create(true).append(true).open(&path).expect("cannot fill a disk");
    let error = std::iter::repeat_with(|| ballast.write_all(&block)).find_map(Result::err);
    assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::StorageFull));
    path
}
