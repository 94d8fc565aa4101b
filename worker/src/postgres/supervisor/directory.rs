//! A worker's directory: its lock, its format, PostgreSQL's data and the socket.

use super::account::Account;
use super::processes::end_postgres;
use super::programs::Programs;
use anyhow::{Context, bail, ensure};
use howdah_common::files;
use std::fs::{self, DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

const FORMAT: &str = "howdah worker 1";
const STAGING_PREFIX: &str = "postgres.new-";
const SOCKET_PREFIX: &str = "howdah-socket-";
/// A socket's path has at most 107 bytes, and PostgreSQL adds its name.
const LONGEST_SOCKET_DIRECTORY: usize = 107 - "/.s.PGSQL.65535".len();

/// Where the worker of `directory` keeps PostgreSQL's data.
pub fn data_directory(directory: &Path) -> PathBuf {
    directory.join("postgres")
}

/// A directory that no other worker uses for as long as this value lives.
pub struct Directory {
    path: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn open(path: &Path) -> anyhow::Result<Directory> {
        fs::create_dir_all(path).with_context(|| format!("cannot create {}", path.display()))?;
        let path = path.canonicalize()?;
        let lock = files::lock(&path.join("worker.lock"))?
            .with_context(|| format!("another worker is already running in {}", path.display()))?;
        let format_file = path.join("format");
        match files::read_if_present(&format_file)? {
            Some(format) if format.trim() == FORMAT => {}
            Some(format) => {
                bail!("{} has the format {:?}; this version reads {FORMAT:?}", path.display(), format.trim())
            }
            None => files::write_private(&format_file, format!("{FORMAT}\n"))?,
        }
        Ok(Directory { path, _lock: lock })
    }

    pub fn data(&self) -> PathBuf {
        data_directory(&self.path)
    }

    pub fn log(&self) -> PathBuf {
        self.path.join("postgres.log")
    }

    /// The major version that made the data, if there is any yet.
    pub fn postgres_version(&self) -> anyhow::Result<Option<u32>> {
        let data = self.data();
        if !data.exists() {
            return Ok(None);
        }
        let version = files::read_if_present(&data.join("PG_VERSION"))?.and_then(|text| text.trim().parse().ok());
        version.map(Some).with_context(|| format!("{} does not hold PostgreSQL's data", data.display()))
    }

    /// Runs initdb beside the data's place and renames the result, so the data is either whole or absent.
    /// `private` is a directory that only `account` can read.
    pub fn initialize(
        &self,
        programs: &Programs,
        account: &Account,
        password_file: Option<&Path>,
        private: &Path,
    ) -> anyhow::Result<()> {
        let staging = self.make_staging(account)?;
        let mut initdb = account.command_on(&programs.path("initdb"), &staging)?;
        initdb.args(["--username=postgres", "--encoding=UTF8", "--auth-local=trust", "--no-instructions"]);
        initdb.arg(if password_file.is_some() { "--auth-host=scram-sha-256" } else { "--auth-host=reject" });

        let password_copy = private.join("password");
        if let Some(file) = password_file {
            let password = fs::read(file).with_context(|| format!("cannot read {}", file.display()))?;
            ensure!(!password.trim_ascii().is_empty(), "the password file {} is empty", file.display());
            files::write_private(&password_copy, password)?;
            account.take_ownership(&password_copy)?;
            initdb.arg("--pwfile").arg(&password_copy);
        }
        let output = initdb.output();
        files::remove_if_present(&password_copy)?;
        let output = output.with_context(|| format!("cannot run {}", programs.path("initdb").display()))?;
        ensure!(output.status.success(), "initdb failed:\n{}", String::from_utf8_lossy(&output.stderr).trim());
        self.adopt(&staging)
    }

    /// An empty place for data that is not whole yet. It replaces any earlier one.
    pub fn make_staging(&self, account: &Account) -> anyhow::Result<PathBuf> {
        self.remove_unfinished_data()?;
        make_private(self.new_staging_path(), account)
    }

    /// Moves the data to where it counts as not whole.
    pub fn set_data_aside(&self) -> anyhow::Result<PathBuf> {
        let staging = self.new_staging_path();
        files::rename_durably(&self.data(), &staging)?;
        Ok(staging)
    }

    /// Makes what is at `staging` the data, in place of any other.
    pub fn adopt(&self, staging: &Path) -> anyhow::Result<()> {
        if self.data().exists() {
            self.set_data_aside()?;
        }
        files::rename_durably(staging, &self.data())?;
        self.remove_unfinished_data()
    }

    /// The programs of a killed worker may still be writing, so no name is used twice.
    fn new_staging_path(&self) -> PathBuf {
        self.path.join(random_name(STAGING_PREFIX))
    }

    pub fn remove_unfinished_data(&self) -> anyhow::Result<()> {
        for entry in fs::read_dir(&self.path)? {
            let path = entry?.path();
            if has_prefix(&path, STAGING_PREFIX) {
                end_postgres(&path)?;
                if let Err(error) = fs::remove_dir_all(&path) {
                    tracing::warn!("cannot remove {}: {error}", path.display());
                }
            }
        }
        Ok(())
    }

    /// Makes `socket`, or, where that path would not do for a socket, a directory in `/tmp` that `socket` links to.
    pub fn make_socket_directory(&self, account: &Account) -> anyhow::Result<PathBuf> {
        self.remove_socket_directory();
        let socket = self.socket();
        if suits_a_socket(&socket) && account.can_enter(&self.path) {
            return make_private(socket, account);
        }
        let elsewhere = make_private(Path::new("/tmp").join(random_name(SOCKET_PREFIX)), account)?;
        std::os::unix::fs::symlink(&elsewhere, &socket).with_context(|| format!("cannot make {}", socket.display()))?;
        Ok(elsewhere)
    }

    /// What cannot be removed does no harm, or is reported when the directory is next made.
    pub fn remove_socket_directory(&self) {
        let socket = self.socket();
        // A copy of a running worker's directory links to a socket that is still in use.
        let in_use = |target: &Path| {
            let mut entries = fs::read_dir(target).into_iter().flatten().flatten();
            entries.any(|entry| std::os::unix::net::UnixStream::connect(entry.path()).is_ok())
        };
        if let Ok(target) = fs::read_link(&socket)
            && has_prefix(&target, SOCKET_PREFIX)
            && !in_use(&target)
        {
            fs::remove_dir_all(target).ok();
        }
        fs::remove_dir_all(socket).ok();
    }

    fn socket(&self) -> PathBuf {
        self.path.join("socket")
    }
}

/// PostgreSQL and its clients both read a comma as the end of a directory's name.
fn suits_a_socket(directory: &Path) -> bool {
    directory.to_str().is_some_and(|text| text.len() <= LONGEST_SOCKET_DIRECTORY && !text.contains([',', '\n']))
}

fn make_private(path: PathBuf, account: &Account) -> anyhow::Result<PathBuf> {
    DirBuilder::new().mode(0o700).create(&path).with_context(|| format!("cannot create {}", path.display()))?;
    account.take_ownership(&path)?;
    Ok(path)
}

fn random_name(prefix: &str) -> String {
    format!("{prefix}{:016x}", rand::random::<u64>())
}

fn has_prefix(path: &Path, prefix: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes()))
}
