//! Daemons that are started on a running cluster. `howdah up` knows nothing of them.

use super::{Cluster, Process};
use howdah_common::port::ReservedPort;

impl Cluster {
    /// Starts the worker of a new group, which then joins by itself. Returns its name.
    pub async fn add_worker(&mut self, group: u32, environment: &[(&str, &str)]) -> String {
        let name = format!("worker-{group}");
        let (mut worker, _port) = self.like("worker-1", &name);
        worker.set_option("--name", &name);
        worker.set_option("--group", &group.to_string());
        worker.postgres_data = Some(self.directory.join(&name).join("postgres"));
        self.launch(worker, environment).await;
        name
    }

    /// Starts a coordinator that waits to be added. Returns the address for that.
    pub async fn add_coordinator(&mut self, id: u64) -> String {
        let (mut coordinator, _port) = self.like("coordinator-1", &format!("coordinator-{id}"));
        let (address, sql_port) =
            (coordinator.option("--listen").to_owned(), ReservedPort::any().expect("no free port"));
        let sql_address = format!("127.0.0.1:{}", sql_port.number());
        coordinator.sql_url =
            coordinator.sql_url.take().map(|url| url.replace(coordinator.option("--sql-listen"), &sql_address));
        coordinator.set_option("--sql-listen", &sql_address);
        coordinator.set_option("--id", &id.to_string());
        coordinator.remove_options("--peer");
        coordinator.command.extend(["--join".into(), "--peer".into(), format!("{id}={address}")]);
        self.launch(coordinator, &[]).await;
        address
    }

    /// Leaves a daemon that has been removed out of all that is done to each.
    pub fn forget(&mut self, name: &str) {
        self.processes.remove(self.position(name));
    }

    /// The next [`Cluster::up`] asks for so many.
    pub fn set_workers(&mut self, workers: u32) {
        self.options.workers = workers;
    }

    fn like(&self, model: &str, name: &str) -> (Process, ReservedPort) {
        let (mut daemon, port) = (self.process(model).clone(), ReservedPort::any().expect("no free port"));
        daemon.name = name.into();
        daemon.set_option("--dir", &self.directory.join(name).to_string_lossy());
        daemon.set_option("--listen", &format!("127.0.0.1:{}", port.number()));
        daemon.remove_options("--advertise");
        (daemon, port)
    }

    async fn launch(&mut self, daemon: Process, environment: &[(&str, &str)]) {
        let name = daemon.name.clone();
        self.processes.push(daemon);
        self.restart_with(&name, environment).await;
    }
}

impl Process {
    fn set_option(&mut self, name: &str, value: &str) {
        self.remove_options(name);
        self.command.extend([name.into(), value.into()]);
    }

    fn remove_options(&mut self, name: &str) {
        while let Some(position) = self.command.iter().position(|argument| argument == name) {
            self.command.drain(position..position + 2);
        }
    }
}
