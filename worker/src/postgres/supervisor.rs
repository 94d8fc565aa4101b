//! Starts a worker's own PostgreSQL and keeps it running.

mod account;
mod directory;
mod processes;
mod programs;
mod settings;
mod standby;

pub(crate) use account::Account;
pub use directory::data_directory;
pub use processes::{end_postgres, postgres_processes};
pub use programs::Programs;
pub use settings::Setting;

use anyhow::{Context, bail};
use directory::Directory;
use howdah_common::files;
use parking_lot::Mutex;
use processes::PidFile;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use tokio::process::Child;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;

/// Without TCP the port only names the socket, and each server has a socket directory of its own.
const SOCKET_PORT: u16 = 5432;
const READY_POLL: Duration = Duration::from_millis(5);
const RESTART_DELAY: Duration = Duration::from_millis(200);
const LONGEST_RESTART_DELAY: Duration = Duration::from_secs(5);

/// How a worker runs its PostgreSQL.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct PostgresConfig {
    /// File whose first line becomes the password of the superuser `postgres` when the data is first made
    #[arg(long, value_name = "FILE")]
    pub superuser_password_file: Option<PathBuf>,

    /// A PostgreSQL setting; may be repeated
    #[arg(long = "pg-setting", value_name = "NAME=VALUE")]
    pub settings: Vec<Setting>,

    /// Directory of PostgreSQL's programs [default: found on PATH, through pg_config or in the usual places]
    #[arg(long, value_name = "DIR")]
    pub pg_bin: Option<PathBuf>,

    /// Also accept password logins on this loopback port.
    #[arg(skip)]
    pub loopback_port: Option<u16>,
}

/// A worker's PostgreSQL. Dropping it shuts the server down, as [`Supervisor::stop`] does, but blocks meanwhile.
pub struct Supervisor {
    server: Arc<Server>,
    /// Ends the present run, if there is one.
    stopping: Mutex<Option<CancellationToken>>,
    is_running: AtomicBool,
}

impl Supervisor {
    /// Returns once PostgreSQL accepts connections, on data that it makes if there is none.
    pub async fn start(directory: &Path, config: &PostgresConfig) -> anyhow::Result<Supervisor> {
        let supervisor = Supervisor::open(directory, config).await?;
        supervisor.initialize(config).await?;
        supervisor.run(Vec::new()).await?;
        Ok(supervisor)
    }

    /// Takes the directory and ends any process left of an earlier run on it. Nothing runs yet.
    pub async fn open(directory: &Path, config: &PostgresConfig) -> anyhow::Result<Supervisor> {
        let (directory, config) = (directory.to_owned(), config.clone());
        let server = Arc::new(spawn_blocking(move || Server::prepare(&directory, &config)).await??);
        Ok(Supervisor { server, stopping: Mutex::default(), is_running: false.into() })
    }

    pub fn has_data(&self) -> bool {
        self.server.directory.data().exists()
    }

    /// Makes the data if there is none.
    pub async fn initialize(&self, config: &PostgresConfig) -> anyhow::Result<()> {
        if self.has_data() {
            return Ok(());
        }
        let (server, password_file) = (self.server.clone(), config.superuser_password_file.clone());
        spawn_blocking(move || {
            let Server { directory, programs, account, socket_directory, .. } = &*server;
            directory.initialize(programs, account, password_file.as_deref(), socket_directory)
        })
        .await?
    }

    /// Starts PostgreSQL afresh, with these settings too, and keeps it running. Returns once it accepts connections.
    pub async fn run(&self, settings: Vec<Setting>) -> anyhow::Result<()> {
        self.halt().await?;
        let run = Run { settings, stopping: self.stopping.lock().insert(CancellationToken::new()).clone() };
        let postmaster = self.server.launch(&run).await?;
        tokio::spawn(self.server.clone().keep_running(postmaster, run));
        self.is_running.store(true, SeqCst);
        Ok(())
    }

    /// Shuts PostgreSQL down until the next [`Supervisor::run`].
    pub async fn halt(&self) -> anyhow::Result<()> {
        let Some(stopping) = self.stopping.lock().clone() else { return Ok(()) };
        stopping.cancel();
        self.is_running.store(false, SeqCst);
        let server = self.server.clone();
        spawn_blocking(move || server.shut_down()).await??;
        *self.stopping.lock() = None;
        Ok(())
    }

    /// Whether it has been started, and is restarted if it dies.
    pub fn is_running(&self) -> bool {
        self.is_running.load(SeqCst)
    }

    /// The major version.
    pub fn version(&self) -> u32 {
        self.server.programs.version()
    }

    /// Any role may log in through the socket here without a password. Only this account and PostgreSQL's can reach it.
    pub fn socket_directory(&self) -> &Path {
        &self.server.socket_directory
    }

    pub fn programs(&self) -> &Programs {
        &self.server.programs
    }

    pub fn port(&self) -> u16 {
        self.server.port
    }

    pub async fn stop(self) {
        if let Err(error) = spawn_blocking(move || drop(self)).await {
            tracing::error!("could not stop PostgreSQL: {error}");
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.stopping.lock().iter().for_each(CancellationToken::cancel);
        match self.server.shut_down() {
            Ok(()) => self.server.directory.remove_socket_directory(),
            Err(error) => tracing::error!("could not stop PostgreSQL: {error:#}"),
        }
    }
}

/// The launches from one [`Supervisor::run`] to the next halt.
struct Run {
    settings: Vec<Setting>,
    stopping: CancellationToken,
}

/// All that it takes to launch the postmaster, any number of times.
struct Server {
    directory: Directory,
    programs: Programs,
    account: Account,
    socket_directory: PathBuf,
    port: u16,
    settings: Vec<Setting>,
    /// Held from the check for a stop until the new postmaster is recorded, so that no launch slips past a stop.
    postmaster_pid: Mutex<Option<u32>>,
}

impl Server {
    fn prepare(path: &Path, config: &PostgresConfig) -> anyhow::Result<Server> {
        let directory = Directory::open(path)?;
        let programs = Programs::find(config.pg_bin.as_deref(), directory.postgres_version()?)?;
        let account = Account::for_data(&directory.data())?;
        end_postgres(&directory.data())?;
        directory.remove_unfinished_data()?;
        let socket_directory = directory.make_socket_directory(&account)?;
        let port = config.loopback_port.unwrap_or(SOCKET_PORT);
        let settings = settings::for_server(config, &socket_directory, port);
        Ok(Server { directory, programs, account, socket_directory, port, settings, postmaster_pid: None.into() })
    }

    /// Starts a postmaster and waits, however long crash recovery takes, until it accepts connections.
    async fn launch(&self, run: &Run) -> anyhow::Result<Child> {
        let log = files::append_private(&self.directory.log())?;
        let log_start = log.metadata()?.len();
        let mut command = self.account.command_on(&self.programs.path("postgres"), &self.directory.data())?;
        let settings = [&self.settings[..], &run.settings].concat();
        for setting in settings.iter().chain(&self.capacities_of_primary(&settings)?) {
            command.arg("-c").arg(setting.to_string());
        }
        command.stdout(Stdio::null()).stderr(log);

        let mut postmaster = {
            let mut recorded = self.postmaster_pid.lock();
            anyhow::ensure!(!run.stopping.is_cancelled(), "the worker is stopping");
            self.remove_lock_files()?;
            let postmaster = tokio::process::Command::from(command).spawn().context("cannot run postgres")?;
            *recorded = postmaster.id();
            postmaster
        };
        while !PidFile::read(&self.directory.data()).is_some_and(|file| file.ready) {
            if let Ok(status) = tokio::time::timeout(READY_POLL, postmaster.wait()).await {
                *self.postmaster_pid.lock() = None;
                let said = files::last_lines(&self.directory.log(), log_start);
                bail!("PostgreSQL did not start ({}):\n{said}", status?);
            }
        }
        tracing::info!(pid = postmaster.id(), version = self.programs.version(), "PostgreSQL is ready");
        Ok(postmaster)
    }

    /// PostgreSQL believes a lock file whenever its pid exists, be that a zombie or a stranger. We know better.
    fn remove_lock_files(&self) -> anyhow::Result<()> {
        files::remove_if_present(&self.directory.data().join(PidFile::NAME))?;
        files::remove_if_present(&self.socket_directory.join(format!(".s.PGSQL.{}.lock", self.port)))
    }

    async fn keep_running(self: Arc<Self>, mut postmaster: Child, run: Run) {
        loop {
            let status = postmaster.wait().await;
            if run.stopping.is_cancelled() {
                return;
            }
            *self.postmaster_pid.lock() = None;
            tracing::warn!(?status, "PostgreSQL has exited; starting it again");
            match run.stopping.run_until_cancelled(self.relaunch(&run)).await {
                Some(restarted) => postmaster = restarted,
                None => return,
            }
        }
    }

    async fn relaunch(&self, run: &Run) -> Child {
        let mut delay = RESTART_DELAY;
        loop {
            tokio::time::sleep(delay).await;
            let attempt = async {
                let data = self.directory.data();
                spawn_blocking(move || end_postgres(&data)).await??;
                self.launch(run).await
            };
            match attempt.await {
                Ok(postmaster) => return postmaster,
                Err(error) => tracing::error!("{error:#}"),
            }
            delay = (delay * 2).min(LONGEST_RESTART_DELAY);
        }
    }

    fn shut_down(&self) -> anyhow::Result<()> {
        let data = self.directory.data();
        if let Some(pid) = self.postmaster_pid.lock().take() {
            processes::wait_until_findable(pid, &data);
        }
        end_postgres(&data)
    }
}
