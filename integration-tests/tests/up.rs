//! `howdah up`: what it prints and writes, how it stops, and how it comes back.

use howdah_common::process::{self, Signal};
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, PATIENCE, eventually, howdah, url_as};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

const TOTAL: &str = "SELECT count(*), sum(k) FROM numbers";

async fn fill(cluster: &Cluster) {
    let mut session = cluster.connect().await;
    session.execute("CREATE TABLE numbers (k int PRIMARY KEY)").await;
    session.execute("SELECT create_distributed_table('numbers', 'k')").await;
    session.execute("INSERT INTO numbers SELECT generate_series(1, 100)").await;
}

async fn assert_filled(cluster: &Cluster) {
    assert_eq!(cluster.connect().await.value(TOTAL).await, "100|5050");
}

/// What `howdah up` says when it cannot start.
async fn refusal(directory: &Path, options: &[&str]) -> String {
    let mut command = tokio::process::Command::from(howdah());
    command.args(["up", "--dir"]).arg(directory).args(options).kill_on_drop(true);
    let output = tokio::time::timeout(PATIENCE, command.output()).await.expect("it should not start").unwrap();
    assert!(!output.status.success());
    assert_eq!(output.stdout, b"");
    String::from_utf8(output.stderr).unwrap()
}

#[tokio::test]
async fn lists_its_processes_and_keeps_its_password_private() {
    let options = ClusterOptions { pg_settings: vec!["work_mem=7MB".into()], ..Default::default() };
    let cluster = Cluster::start_with(options).await;
    let names: Vec<_> = cluster.processes().iter().map(|process| [&process.name, &process.role]).collect();
    assert_eq!(names, [["coordinator-1", "coordinator"], ["worker-1", "worker"], ["worker-2", "worker"]]);
    assert_eq!(cluster.coordinator_urls(), [cluster.url()]);
    assert!(cluster.process("worker-2").postgres_data.as_ref().unwrap().join("PG_VERSION").exists());
    assert_eq!(cluster.connect().await.value("SELECT current_user, current_setting('work_mem')").await, "postgres|7MB");
    assert!(Connection::open(&url_as(cluster.url(), "postgres", "wrong")).await.is_err());

    let password = url::Url::parse(cluster.url()).unwrap().password().unwrap().to_owned();
    let logs = cluster.processes().iter().map(|process| cluster.directory().join(format!("logs/{}.log", process.name)));
    let command_lines = cluster.pids().into_iter().filter_map(|pid| process::read(pid, "cmdline"));
    for bytes in logs.map(|log| std::fs::read(log).unwrap()).chain(command_lines) {
        assert!(!String::from_utf8_lossy(&bytes).contains(&password));
    }
    for secret in ["password", "processes.json", "tls/ca.key", "tls/worker-1/node.key"] {
        assert_eq!(
            cluster.directory().join(secret).metadata().unwrap().permissions().mode() & 0o777,
            0o600,
            "{secret}"
        );
    }
}

#[tokio::test]
async fn comes_back_with_its_data_however_it_was_stopped() {
    let private = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap();
    let mut cluster = Cluster::start_in(private, ClusterOptions::default()).await;
    fill(&cluster).await;

    for signal in [Signal::SIGTERM, Signal::SIGINT] {
        let _open_session = cluster.connect().await;
        cluster.signal_up(signal).await;
        assert_eq!(cluster.pids(), []);
        cluster.up().await;
        assert_filled(&cluster).await;
    }

    cluster.kill_everything().await;
    cluster.up().await;
    assert_filled(&cluster).await;

    // Its daemons outlive it, and one PostgreSQL outlives its worker too.
    let leftovers = cluster.pids();
    cluster.signal_up(Signal::SIGKILL).await;
    cluster.kill("worker-2").await;
    cluster.up().await;
    assert!(!leftovers.into_iter().any(process::is_running));
    assert_filled(&cluster).await;
    cluster.stop().await;
}

#[tokio::test]
async fn outlives_a_child_whose_command_then_restarts_it() {
    let mut cluster = Cluster::start().await;
    fill(&cluster).await;
    cluster.kill("worker-2").await;
    assert!(cluster.connect().await.try_execute(TOTAL).await.is_err(), "half of the rows are out of reach");
    cluster.restart("worker-2").await;

    for name in ["coordinator-1", "worker-1"] {
        cluster.kill(name).await;
        cluster.restart(name).await;
    }
    cluster.kill_postgres("worker-2").await;
    let total =
        eventually("all rows are back", async || Connection::open(cluster.url()).await?.try_execute(TOTAL).await);
    assert_eq!(total.await.lines(), ["100|5050"]);

    // It stops what it did not start, and the PostgreSQL of a dead worker.
    cluster.kill("worker-1").await;
    cluster.stop().await;
    assert_eq!(cluster.pids(), []);
}

#[tokio::test]
async fn starts_after_the_password_has_been_changed() {
    let mut cluster = Cluster::start().await;
    cluster.connect().await.execute("ALTER ROLE postgres PASSWORD 'changed'").await;
    cluster.stop().await;
    cluster.up().await;
    let mut session = Connection::open(&url_as(cluster.url(), "postgres", "changed")).await.unwrap();
    assert_eq!(session.value("SELECT 1").await, "1");
}

#[tokio::test]
async fn a_worker_whose_postgres_differs_is_refused() {
    let environment = vec![("LC_ALL".to_owned(), "C.UTF-8".to_owned())];
    let cluster = Cluster::start_with(ClusterOptions { environment, ..Default::default() }).await;
    cluster.kill("worker-2").await;
    cluster.kill_postgres("worker-2").await;
    let worker = cluster.process("worker-2");
    std::fs::remove_dir_all(worker.postgres_data.as_ref().unwrap()).unwrap();
    let mut command = tokio::process::Command::from(howdah());
    command.args(&worker.command[1..]).env("LC_ALL", "C").kill_on_drop(true);
    let output = tokio::time::timeout(PATIENCE, command.output()).await.unwrap().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success(), "{said}");
    assert!(said.contains(r#"has the LC_COLLATE "C", but that of "worker-1" has "C.UTF-8""#), "{said}");
}

#[tokio::test]
async fn each_refusal_names_its_cause() {
    let mut cluster = Cluster::start().await;
    let directory = &cluster.directory().to_owned();
    assert!(refusal(directory, &["--port=0"]).await.contains("already running"));
    assert_eq!(cluster.connect().await.value("SELECT 1").await, "1");
    cluster.stop().await;

    let busy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let busy_address = busy.local_addr().unwrap();
    assert!(
        refusal(directory, &[&format!("--port={}", busy_address.port())]).await.contains(&busy_address.to_string())
    );
    for (option, cause) in [
        ("--workers=1", "--workers 2"),
        ("--workers=0", "--workers"),
        ("--coordinators=2", "1, 3, 5"),
        ("--pg-setting=fsync", "name=value"),
        ("--pg-setting=no_such_setting=1", "no_such_setting"),
        ("--pg-bin=/no/such/place", "/no/such/place"),
    ] {
        let said = refusal(directory, &["--port=0", option]).await;
        assert!(said.contains(cause), "{option}: {said}");
        assert_eq!(cluster.pids(), [], "{option}");
    }

    std::fs::write(directory.join("cluster.json"), r#"{"format": 99}"#).unwrap();
    assert!(refusal(directory, &["--port=0"]).await.contains("format 99"));
}
