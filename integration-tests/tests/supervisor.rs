//! A worker's PostgreSQL, without the rest of a cluster.

use howdah_common::process::{self, Pid, Signal};
use howdah_integration_tests::{Connection, eventually};
use howdah_worker::postgres::supervisor::{PostgresConfig, Supervisor, data_directory, postgres_processes};
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

async fn start(directory: &Path, settings: &[&str]) -> anyhow::Result<Supervisor> {
    let settings = settings.iter().map(|setting| setting.parse().unwrap()).collect();
    Supervisor::start(directory, &PostgresConfig { settings, ..Default::default() }).await
}

async fn refusal(directory: &Path, settings: &[&str]) -> String {
    format!("{:#}", start(directory, settings).await.err().expect("it should not start"))
}

async fn connect(supervisor: &Supervisor) -> anyhow::Result<Connection> {
    let mut config = tokio_postgres::Config::new();
    Connection::open_with(config.host_path(supervisor.socket_directory()).port(supervisor.port()).user("postgres"))
        .await
}

fn postmaster(directory: &Path) -> Pid {
    let text = fs::read_to_string(data_directory(directory).join("postmaster.pid")).unwrap();
    Pid::from_raw(text.lines().next().unwrap().parse().unwrap())
}

#[tokio::test]
async fn runs_in_a_deep_directory_that_only_its_owner_can_enter() {
    let scratch = tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir().unwrap();
    let directory = scratch.path().join("a long name, with a comma ".repeat(5));
    let supervisor = start(&directory, &["work_mem=5MB", "max_connections=40"]).await.unwrap();
    let shown = "SELECT name, setting FROM pg_settings WHERE name IN
        ('fsync', 'listen_addresses', 'max_prepared_transactions', 'server_encoding', 'work_mem') ORDER BY name";
    assert_eq!(
        connect(&supervisor).await.unwrap().execute(shown).await.lines(),
        ["fsync|on", "listen_addresses|", "max_prepared_transactions|40", "server_encoding|UTF8", "work_mem|5120"]
    );

    let socket_directory = supervisor.socket_directory().to_owned();
    for private in [scratch.path(), &socket_directory] {
        assert_eq!(private.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    }
    supervisor.stop().await;
    assert_eq!(postgres_processes(&data_directory(&directory)), []);
    assert!(!socket_directory.exists());
}

#[tokio::test]
async fn a_killed_postmaster_is_replaced_once_its_backends_are_gone() {
    let scratch = tempfile::tempdir().unwrap();
    let supervisor = start(scratch.path(), &[]).await.unwrap();
    let mut session = connect(&supervisor).await.unwrap();
    session.execute("CREATE TABLE kept AS SELECT 7 AS n").await;
    // A paused backend cannot notice that its postmaster has died.
    let backend = Pid::from_raw(session.value("SELECT pg_backend_pid()").await.parse().unwrap());
    process::signal(&[backend], Signal::SIGSTOP);
    process::signal(&[postmaster(scratch.path())], Signal::SIGKILL);

    let mut session = eventually("PostgreSQL is back", async || connect(&supervisor).await).await;
    assert_eq!(session.value("TABLE kept").await, "7");
    assert!(!process::is_running(backend));
}

#[tokio::test]
async fn a_stale_pid_file_harms_no_stranger() {
    let (ours, theirs) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let stranger = start(theirs.path(), &[]).await.unwrap();
    let mut strangers_session = connect(&stranger).await.unwrap();
    fs::create_dir(ours.path().join("postgres.new-interrupted")).unwrap();
    start(ours.path(), &[]).await.unwrap().stop().await;
    assert!(!ours.path().join("postgres.new-interrupted").exists());

    let pid_file = |directory: &Path| data_directory(directory).join("postmaster.pid");
    fs::copy(pid_file(theirs.path()), pid_file(ours.path())).unwrap();
    let supervisor = start(ours.path(), &[]).await.unwrap();
    assert_eq!(connect(&supervisor).await.unwrap().value("SELECT 1").await, "1");
    assert_eq!(strangers_session.value("SELECT 1").await, "1");
}

#[tokio::test]
async fn each_refusal_names_its_cause() {
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path();
    assert!(refusal(directory, &["no_such_setting=1"]).await.contains("no_such_setting"));
    assert!(refusal(directory, &["work_mem=plenty"]).await.contains("plenty"));

    let supervisor = start(directory, &[]).await.unwrap();
    assert!(refusal(directory, &[]).await.contains("another worker"));
    assert_eq!(connect(&supervisor).await.unwrap().value("SELECT 1").await, "1");
    supervisor.stop().await;

    fs::write(data_directory(directory).join("PG_VERSION"), "12\n").unwrap();
    assert!(refusal(directory, &[]).await.contains("PostgreSQL 12"));
    fs::write(directory.join("format"), "howdah worker 99\n").unwrap();
    assert!(refusal(directory, &[]).await.contains("howdah worker 99"));
}
