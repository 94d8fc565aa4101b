//! The daemons of a local cluster, with their ports and command lines.

use super::Config;
use super::directory::{ClusterDirectory, Size};
use anyhow::Context;
use howdah_common::port::ReservedPort;
use howdah_common::process;
use howdah_worker::postgres::supervisor::data_directory;
use serde::Serialize;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

pub const COORDINATOR: &str = "coordinator";
pub const WORKER: &str = "worker";
/// A process that has just been killed takes a moment to close its sockets.
const PORT_PATIENCE: Duration = Duration::from_millis(300);

pub fn daemon_name(role: &str, number: u32) -> String {
    format!("{role}-{number}")
}

/// Each worker's group, its number among the group's standbys or 0, and its name.
pub fn workers(size: Size) -> impl Iterator<Item = (u32, u32, String)> {
    size.groups().flat_map(move |group| {
        (0..=size.standbys).map(move |standby| match standby {
            0 => (group, standby, daemon_name(WORKER, group)),
            _ => (group, standby, format!("{}-standby-{standby}", daemon_name(WORKER, group))),
        })
    })
}

#[derive(Serialize)]
pub struct Daemon {
    pub name: String,
    #[serde(flatten)]
    pub role: Role,
    /// Starts this daemon alone, from any working directory. It holds no secret.
    pub command: Vec<String>,
    /// Where other daemons reach it.
    #[serde(skip)]
    pub address: SocketAddr,
}

#[derive(Serialize)]
#[serde(tag = "role", rename_all = "lowercase")]
pub enum Role {
    Coordinator { sql_url: String },
    Worker { postgres_data: PathBuf },
}

pub struct Layout {
    pub daemons: Vec<Daemon>,
    /// The first coordinator's.
    pub url: String,
    pub size: Size,
    _ports: Ports,
}

impl Layout {
    pub fn new(directory: &ClusterDirectory, size: Size, config: &Config) -> anyhow::Result<Layout> {
        let mut ports = Ports { given: config.port, reserved: Vec::new() };
        let first_sql = ports.given()?;
        let peers = (0..size.coordinators).map(|_| ports.free()).collect::<anyhow::Result<Vec<_>>>()?;
        let password = directory.password()?;
        let mut daemons = Vec::new();

        for (id, &address) in (1..).zip(&peers) {
            let name = daemon_name(COORDINATOR, id);
            let sql = if id == 1 { first_sql } else { ports.free()? };
            let mut command = CommandLine::new(COORDINATOR, &name, address, directory)?;
            command.option("--id", id).option("--sql-listen", sql);
            for (peer, address) in (1..).zip(&peers) {
                command.option("--peer", format!("{peer}={address}"));
            }
            let role = Role::Coordinator { sql_url: sql_url(sql, &password)? };
            daemons.push(Daemon { name, role, command: command.0, address });
        }

        for (group, standby, name) in workers(size).filter(|(group, ..)| !directory.was_removed(*group, size)) {
            let address = ports.free()?;
            let mut command = CommandLine::new(WORKER, &name, address, directory)?;
            command.option("--name", &name).option("--group", group);
            command.option("--superuser-password-file", text(&directory.password_file())?);
            for peer in &peers {
                command.option("--coordinator", peer);
            }
            // The workers share this machine, and a read of many shards already runs in all of them.
            let helpers = (std::thread::available_parallelism()?.get() / size.workers as usize).saturating_sub(1);
            command.option("--pg-setting", format!("max_parallel_workers_per_gather={helpers}"));
            if size.standbys > 0 {
                // It lets a former primary be rewound instead of copied.
                command.option("--pg-setting", "wal_log_hints=on").option("--synchronous-standbys", size.standbys);
            }
            command.0.extend(config.failure.flags().into_iter().chain((standby > 0).then(|| "--standby".into())));
            for setting in &config.settings {
                command.option("--pg-setting", setting);
            }
            if let Some(pg_bin) = &config.pg_bin {
                command.option("--pg-bin", text(&std::path::absolute(pg_bin)?)?);
            }
            let role = Role::Worker { postgres_data: data_directory(&directory.data(&name)) };
            daemons.push(Daemon { name, role, command: command.0, address });
        }
        Ok(Layout { daemons, url: sql_url(first_sql, &password)?, size, _ports: ports })
    }
}

struct Ports {
    given: u16,
    reserved: Vec<ReservedPort>,
}

impl Ports {
    fn given(&mut self) -> anyhow::Result<SocketAddr> {
        if self.given == 0 {
            return self.free();
        }
        let address = SocketAddr::from((Ipv4Addr::LOCALHOST, self.given));
        process::wait_until(PORT_PATIENCE, || TcpListener::bind(address).is_ok());
        TcpListener::bind(address).with_context(|| format!("cannot listen on {address} (choose another --port)"))?;
        Ok(address)
    }

    fn free(&mut self) -> anyhow::Result<SocketAddr> {
        loop {
            let port = ReservedPort::any()?;
            let number = port.number();
            self.reserved.push(port);
            if number != self.given {
                return Ok((Ipv4Addr::LOCALHOST, number).into());
            }
        }
    }
}

struct CommandLine(Vec<String>);

impl CommandLine {
    fn new(role: &str, name: &str, address: SocketAddr, directory: &ClusterDirectory) -> anyhow::Result<CommandLine> {
        let program = std::env::current_exe().context("cannot find this program's own file")?;
        let mut command = CommandLine(vec![text(&program)?, role.to_owned()]);
        command.option("--dir", text(&directory.data(name))?);
        command.option("--tls-dir", text(&directory.tls(name))?).option("--listen", address);
        Ok(command)
    }

    fn option(&mut self, name: &str, value: impl ToString) -> &mut Self {
        self.0.extend([name.to_owned(), value.to_string()]);
        self
    }
}

fn text(path: &Path) -> anyhow::Result<String> {
    path.to_str().map(str::to_owned).with_context(|| format!("the path {} is not UTF-8", path.display()))
}

fn sql_url(address: SocketAddr, password: &str) -> anyhow::Result<String> {
    let mut url = url::Url::parse(&format!("postgresql://postgres@{address}/postgres"))?;
    // `Url` takes a percent sign for the start of an escape.
    url.set_password(Some(&password.replace('%', "%25"))).ok().context("cannot put the password in a URL")?;
    Ok(url.into())
}
