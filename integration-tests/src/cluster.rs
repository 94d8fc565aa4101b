//! A cluster run by the real `howdah up`, and faults to inflict on it.

mod growth;

use crate::{Connection, PATIENCE, eventually, howdah, howdah_binary};
use howdah_common::files;
use howdah_common::process::{self, Pid, Signal};
use howdah_worker::postgres::supervisor::{end_postgres, postgres_processes};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{ChildStdout, Command, Stdio};
use tempfile::TempDir;
use tokio::io::{AsyncBufReadExt, BufReader};

#[derive(Clone, Debug)]
pub struct ClusterOptions {
    pub workers: u32,
    pub coordinators: u32,
    /// More for `howdah up`, such as `--standbys=1`.
    pub flags: Vec<String>,
    /// Each is `name=value`.
    pub pg_settings: Vec<String>,
    /// For every daemon, such as `HOWDAH_LOG` or `FAILPOINTS`.
    pub environment: Vec<(String, String)>,
}

impl Default for ClusterOptions {
    fn default() -> Self {
        ClusterOptions {
            workers: 2,
            coordinators: 1,
            flags: Vec::new(),
            pg_settings: Vec::new(),
            environment: Vec::new(),
        }
    }
}

/// An entry of `processes.json`.
#[derive(Clone, Debug, serde::Deserialize)]
pub struct Process {
    pub name: String,
    pub role: String,
    pub pid: i32,
    pub command: Vec<String>,
    pub sql_url: Option<String>,
    pub postgres_data: Option<PathBuf>,
}

impl Process {
    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.pid)
    }

    /// The value of an option on its command line.
    pub fn option(&self, name: &str) -> &str {
        let pair = self.command.windows(2).find(|pair| pair[0] == name);
        &pair.unwrap_or_else(|| panic!("{} has no {name}", self.name))[1]
    }

    fn data(&self) -> &Path {
        self.postgres_data.as_deref().unwrap_or_else(|| panic!("{} is not a worker", self.name))
    }
}

pub struct Cluster {
    options: ClusterOptions,
    directory: PathBuf,
    up: Option<Pid>,
    url: String,
    processes: Vec<Process>,
    scratch: TempDir,
}

impl Cluster {
    /// Two workers and one coordinator.
    pub async fn start() -> Cluster {
        Cluster::start_with(ClusterOptions::default()).await
    }

    pub async fn start_with(options: ClusterOptions) -> Cluster {
        Cluster::start_in(tempfile::tempdir().expect("cannot make a temporary directory"), options).await
    }

    pub async fn start_in(scratch: TempDir, options: ClusterOptions) -> Cluster {
        let directory = scratch.path().canonicalize().expect("no temporary directory").join("cluster");
        let mut cluster = Cluster { options, directory, up: None, url: String::new(), processes: Vec::new(), scratch };
        cluster.up().await;
        cluster
    }

    /// Runs `howdah up` on this cluster's directory, on a new port, and returns when it has printed its URL.
    pub async fn up(&mut self) {
        let mut command = howdah();
        command.args(["up", "--port=0", "--dir"]).arg(&self.directory);
        command.arg(format!("--workers={}", self.options.workers));
        command.arg(format!("--coordinators={}", self.options.coordinators));
        command.args(&self.options.flags);
        command.args(self.options.pg_settings.iter().map(|setting| format!("--pg-setting={setting}")));
        command.envs(self.options.environment.iter().cloned()).stdout(Stdio::piped());
        let (pid, stdout) = self.spawn(command, &self.up_log());
        self.up = Some(pid);

        let stdout = tokio::process::ChildStdout::from_std(stdout.expect("piped")).expect("cannot read from up");
        let line = tokio::time::timeout(PATIENCE, BufReader::new(stdout).lines().next_line()).await;
        self.url = line.expect("howdah up is not ready in time").ok().flatten().expect("howdah up printed no URL");
        let listed = std::fs::read(self.directory.join("processes.json")).expect("cannot read processes.json");
        self.processes = serde_json::from_slice(&listed).expect("cannot understand processes.json");
    }

    /// Sends SIGTERM to `howdah up` and waits until it has gone.
    pub async fn stop(&mut self) {
        self.signal_up(Signal::SIGTERM).await;
    }

    /// Sends `howdah up` alone a signal that ends it, and waits until it has gone.
    pub async fn signal_up(&mut self, signal: Signal) {
        let up = self.up.take().expect("howdah up is not running");
        process::signal(&[up], signal);
        wait_until_gone(&[up]).await;
    }

    /// The superuser's URL for the first coordinator.
    pub fn url(&self) -> &str {
        &self.url
    }

    pub fn coordinator_urls(&self) -> Vec<String> {
        self.processes.iter().filter_map(|process| process.sql_url.clone()).collect()
    }

    pub async fn connect(&self) -> Connection {
        Connection::open(&self.url).await.expect("cannot connect to the cluster")
    }

    /// A superuser's connection straight to a worker's PostgreSQL, to see what clients cannot.
    pub async fn connect_behind(&self, worker: &str, database: &str) -> anyhow::Result<Connection> {
        connect_behind(&self.directory.join(worker), database).await
    }

    /// As [`Cluster::connect_behind`], once that PostgreSQL accepts connections.
    pub async fn await_postgres(&self, worker: &str) -> Connection {
        eventually("PostgreSQL accepts connections", async || self.connect_behind(worker, "postgres").await).await
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.directory.join(format!("logs/{name}.log"))
    }

    /// What [`Cluster::restart`] will run.
    pub fn command_mut(&mut self, name: &str) -> &mut Vec<String> {
        let position = self.position(name);
        &mut self.processes[position].command
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    pub fn processes(&self) -> &[Process] {
        &self.processes
    }

    /// `name` is `coordinator-1`, `worker-2` and so on.
    pub fn process(&self, name: &str) -> &Process {
        &self.processes[self.position(name)]
    }

    pub fn worker_names(&self) -> Vec<String> {
        self.processes.iter().filter(|process| process.role == "worker").map(|process| process.name.clone()).collect()
    }

    /// A worker's postmaster and all its children.
    pub fn postgres_pids(&self, worker: &str) -> Vec<Pid> {
        postgres_processes(self.process(worker).data())
    }

    /// Every live process of the cluster: `howdah up`, the daemons and PostgreSQL's.
    pub fn pids(&self) -> Vec<Pid> {
        let mut pids = self.howdah_pids();
        pids.extend(self.worker_names().iter().flat_map(|worker| self.postgres_pids(worker)));
        pids
    }

    /// `kill -9` of one daemon. A worker's PostgreSQL lives on.
    pub async fn kill(&self, name: &str) {
        kill(|| self.howdah_pids().into_iter().filter(|&pid| pid == self.process(name).pid()).collect()).await;
    }

    /// `kill -9` of a worker's postmaster and its children. The worker lives on.
    pub async fn kill_postgres(&self, worker: &str) {
        let pids = self.postgres_pids(worker);
        process::signal(&pids, Signal::SIGKILL);
        wait_until_gone(&pids).await;
    }

    /// `kill -9` of every process at once. [`Cluster::up`] brings the cluster back.
    pub async fn kill_everything(&mut self) {
        self.up = None;
        kill(|| self.pids()).await;
    }

    /// Spares `howdah up`, which keeps the ports for [`Cluster::restart_the_dead`].
    pub async fn kill_daemons_and_postgres(&self) {
        kill(|| self.pids().into_iter().filter(|&pid| Some(pid) != self.up).collect()).await;
    }

    /// Restarts a daemon so that it pauses itself when it first reaches a failpoint.
    pub async fn arm(&mut self, name: &str, step: &str) {
        self.kill(name).await;
        self.restart_with(name, &[("FAILPOINTS", &format!("{step}=1*return"))]).await;
    }

    pub fn is_paused(&self, name: &str) -> bool {
        process::field(self.process(name).pid(), "status", "State").is_some_and(|state| state.starts_with('T'))
    }

    pub async fn await_pause(&self, name: &str) {
        eventually(&format!("{name} has reached its failpoint"), async || {
            anyhow::ensure!(self.is_paused(name), "it still runs");
            Ok(())
        })
        .await;
    }

    pub fn pause(&self, name: &str) {
        process::signal(&[self.process(name).pid()], Signal::SIGSTOP);
    }

    pub fn resume(&self, name: &str) {
        process::signal(&[self.process(name).pid()], Signal::SIGCONT);
    }

    /// Starts a dead daemon by its `command` in `processes.json`, and waits until it listens.
    pub async fn restart(&mut self, name: &str) {
        self.restart_with(name, &[]).await;
    }

    /// As [`Cluster::restart`], with more environment variables for this daemon alone.
    pub async fn restart_with(&mut self, name: &str, environment: &[(&str, &str)]) {
        self.start_daemon(name, environment);
        self.await_listening(name).await;
    }

    /// Restarts every daemon that has died, all at once.
    pub async fn restart_the_dead(&mut self) {
        let dead = self.processes.iter().filter(|daemon| !process::is_running(daemon.pid()));
        let dead: Vec<_> = dead.map(|daemon| daemon.name.clone()).collect();
        dead.iter().for_each(|name| self.start_daemon(name, &[]));
        for name in &dead {
            self.await_listening(name).await;
        }
    }

    fn start_daemon(&mut self, name: &str, environment: &[(&str, &str)]) {
        let position = self.position(name);
        let mut command = Command::new(&self.processes[position].command[0]);
        command.args(&self.processes[position].command[1..]);
        command.envs(self.options.environment.iter().cloned()).envs(environment.iter().copied());
        let (pid, _) = self.spawn(command, &self.log(name));
        self.processes[position].pid = pid.as_raw();
    }

    async fn await_listening(&self, name: &str) {
        let daemon = self.process(name);
        let address = daemon.option(if daemon.sql_url.is_some() { "--sql-listen" } else { "--listen" });
        eventually(&format!("{name} listens"), async || {
            assert!(process::is_running(daemon.pid()), "{name} did not start");
            Ok(tokio::net::TcpStream::connect(address).await?)
        })
        .await;
    }

    fn position(&self, name: &str) -> usize {
        self.processes.iter().position(|process| process.name == name).unwrap_or_else(|| panic!("there is no {name}"))
    }

    fn up_log(&self) -> PathBuf {
        self.scratch.path().join("up.log")
    }

    /// The child gets SIGTERM if the test run is killed. Linux sends that when the spawning *thread* ends, so each
    /// child has a thread of its own, which also reaps it.
    fn spawn(&self, mut command: Command, log: &Path) -> (Pid, Option<ChildStdout>) {
        command.stdin(Stdio::null()).stderr(files::append_private(log).expect("cannot open a log"));
        // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGTERM)?)) };
        let (sender, receiver) = std::sync::mpsc::channel();
        std::thread::spawn(move || {
            let mut child = command.spawn().expect("cannot run howdah");
            sender.send((Pid::from_raw(child.id().cast_signed()), child.stdout.take())).ok();
            child.wait()
        });
        receiver.recv().expect("cannot run howdah")
    }

    /// The processes of our binary that have this cluster's directory on their command line.
    fn howdah_pids(&self) -> Vec<Pid> {
        let is_ours = |line: Vec<u8>| {
            let line = String::from_utf8_lossy(&line);
            let mut arguments = line.split('\0').map(Path::new);
            arguments.next() == Some(howdah_binary()) && arguments.any(|path| path.starts_with(&self.directory))
        };
        process::all().filter(|&pid| process::read(pid, "cmdline").is_some_and(is_ours)).collect()
    }

    fn print_logs(&self) {
        let daemons = entries(&self.directory.join("logs"));
        let servers = entries(&self.directory).map(|directory| directory.join("postgres.log"));
        for log in [self.up_log()].into_iter().chain(daemons).chain(servers).filter(|log| log.exists()) {
            eprintln!("---- the end of {}\n{}", log.display(), files::last_lines(&log, 0));
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.print_logs();
            if std::env::var_os("HOWDAH_KEEP").is_some() {
                self.scratch.disable_cleanup(true);
                // A worker's directory may be a disk that goes with the test.
                for worker in self.worker_names() {
                    let log = self.directory.join(&worker).join("postgres.log");
                    std::fs::copy(log, self.log(&format!("{worker}-postgres"))).ok();
                }
            }
        }
        let daemons = process::end(|| self.howdah_pids(), Signal::SIGTERM, PATIENCE);
        let servers = entries(&self.directory).map(|directory| end_postgres(&directory.join("postgres")));
        for error in servers.chain([daemons]).filter_map(Result::err) {
            eprintln!("cannot clean up: {error:#}");
        }
    }
}

pub(crate) async fn connect_behind(worker_directory: &Path, database: &str) -> anyhow::Result<Connection> {
    let socket_directory = worker_directory.join("socket").canonicalize()?;
    Connection::open_with(tokio_postgres::Config::new().host_path(socket_directory).user("postgres").dbname(database))
        .await
}

pub(crate) fn entries(directory: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let mut paths: Vec<_> = std::fs::read_dir(directory).into_iter().flatten().flatten().map(|e| e.path()).collect();
    paths.sort();
    paths.into_iter()
}

/// Looks again after each round, because a process may have forked meanwhile.
async fn kill(find: impl Fn() -> Vec<Pid>) {
    while let pids @ [_, ..] = &find()[..] {
        process::signal(pids, Signal::SIGKILL);
        wait_until_gone(pids).await;
    }
}

async fn wait_until_gone(pids: &[Pid]) {
    eventually("the processes have gone", async || match pids.iter().find(|&&pid| process::is_running(pid)) {
        Some(pid) => anyhow::bail!("{pid} is still running"),
        None => Ok(()),
    })
    .await;
}
