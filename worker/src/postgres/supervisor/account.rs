//! The account that PostgreSQL runs as. It refuses to run as root.

use super::Programs;
use anyhow::Context;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::unistd::{Uid, User};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

pub enum Account {
    Ours,
    Other { uid: u32, gid: u32 },
}

impl Account {
    /// Under root: the owner of existing data, else `postgres`, else `nobody`.
    pub fn for_data(data: &Path) -> anyhow::Result<Account> {
        if !Uid::effective().is_root() {
            return Ok(Account::Ours);
        }
        if let Some(existing) = data.metadata().ok().filter(|existing| existing.uid() != 0) {
            return Ok(Account::Other { uid: existing.uid(), gid: existing.gid() });
        }
        let user = ["postgres", "nobody"].into_iter().find_map(|name| User::from_name(name).ok().flatten());
        let user =
            user.context("PostgreSQL cannot run as root, and there is no user postgres or nobody to run it as")?;
        Ok(Account::Other { uid: user.uid.as_raw(), gid: user.gid.as_raw() })
    }

    pub fn take_ownership(&self, path: &Path) -> anyhow::Result<()> {
        match *self {
            Account::Ours => Ok(()),
            Account::Other { uid, gid } => std::os::unix::fs::lchown(path, Some(uid), Some(gid))
                .with_context(|| format!("cannot give {} to user {uid}", path.display())),
        }
    }

    /// Asks the kernel, which alone knows about access lists and security modules.
    pub fn can_enter(&self, directory: &Path) -> bool {
        match self {
            Account::Ours => true,
            // A child changes its directory after it has changed its user.
            Account::Other { .. } => self.command(Path::new("/bin/true")).current_dir(directory).status().is_ok(),
        }
    }

    /// `program -D data`, run as this account.
    ///
    /// The account may own `data` and yet be barred from a directory above it, such as `/root`. It then inherits `data`
    /// already open and names it through `/proc`, which skips the directories above and opens up nothing else.
    pub fn command_on(&self, program: &Path, data: &Path) -> anyhow::Result<Command> {
        let mut command = self.command(program);
        if self.can_enter(data) {
            command.arg("-D").arg(data);
            return Ok(command);
        }
        let handle = File::open(data).with_context(|| format!("cannot open {}", data.display()))?;
        let alias = format!("/proc/self/fd/{}", handle.as_raw_fd());
        anyhow::ensure!(
            Path::new(&alias).is_dir(),
            "PostgreSQL's user cannot reach {}; choose a directory that it can, or do not run as root",
            data.display()
        );
        command.arg("-D").arg(alias);
        // SAFETY: between fork and exec the closure makes one async-signal-safe call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(fcntl(&handle, FcntlArg::F_SETFD(FdFlag::empty())).map(drop)?)) };
        Ok(command)
    }

    fn command(&self, program: &Path) -> Command {
        let mut command = Programs::command(program);
        command.current_dir("/");
        if let Account::Other { uid, gid } = *self {
            command.uid(uid).gid(gid);
        }
        command
    }
}
