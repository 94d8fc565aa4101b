//! Runs the programs in `clients/` against a cluster and against one PostgreSQL. They must print the same.

use howdah_integration_tests::{Psql, Twins, client_program, url_of_database};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;
use tokio::process::Command;

const SCHEMA: &str = include_str!("../clients/schema.sql");
const PATIENCE: Duration = Duration::from_secs(300);
const JDBC_DRIVER: &str = "/usr/share/java/postgresql.jar";

fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("clients").join(path)
}

fn installed(path: &str) -> PathBuf {
    let program = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/clients").join(path);
    assert!(program.exists(), "{} is missing: run deploy/install-clients", program.display());
    program
}

/// The command that runs a file of `clients/` in the database at `url`.
fn command(file: &str, url: &str) -> Command {
    let (path, name) = (source(file), Path::new(file).file_stem().unwrap().to_string_lossy());
    let mut command = match path.extension().and_then(|extension| extension.to_str()) {
        Some("psql") => {
            return client_program("psql", ["-X", "--set=ON_ERROR_STOP=1", "-f", path.to_str().unwrap()], url);
        }
        Some("py") => Command::new(installed("python/bin/python")),
        Some("ts") => Command::new(installed("node/bin/node")),
        Some("java") => Command::new("java"),
        _ => Command::new(installed(&format!("rust/debug/{name}"))),
    };
    command.arg(path).env("DATABASE_URL", url).env("CLASSPATH", JDBC_DRIVER).env("PYTHONDONTWRITEBYTECODE", "1");
    command
}

/// It must succeed. It runs in a folder of its own.
async fn output(mut command: Command) -> Result<String, String> {
    let folder = tempfile::tempdir().unwrap();
    let running = command.current_dir(&folder).stdin(Stdio::null()).kill_on_drop(true).output();
    let ended = tokio::time::timeout(PATIENCE, running).await.map_err(|_| "it did not end")?;
    let output = ended.map_err(|error| format!("it cannot be run: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// Gives each program a database with `schema`, and reports all that fail.
async fn assert_same_output(schema: &str, files: &[&str]) {
    let twins = Twins::start().await;
    let wanted = std::env::var("HOWDAH_CASE").unwrap_or_default();
    let mut failures = Vec::new();
    for (number, file) in files.iter().enumerate().filter(|(_, file)| file.contains(&wanted)) {
        let run = async |server| {
            let url = url_of_database(server, &format!("client_{number}"));
            Psql::output(server, format!("CREATE DATABASE client_{number}")).await;
            Psql::output(&url, schema).await;
            output(command(file, &url)).await
        };
        let (ours, expected) = tokio::join!(run(twins.cluster.url()), run(twins.oracle.url()));
        let expected = expected.unwrap_or_else(|error| panic!("{file} fails on PostgreSQL: {error}"));
        assert!(expected.lines().count() > 10, "{file} has printed too little:\n{expected}");
        match ours {
            Ok(ours) if ours == expected => {}
            Ok(ours) => {
                let same = ours.lines().zip(expected.lines()).take_while(|(ours, expected)| ours == expected).count();
                let [ours, expected] = [&ours, &expected].map(|text| text.lines().nth(same).unwrap_or("<the end>"));
                failures.push(format!(
                    "{file}, line {} of its output\n  Howdah: {ours}\n  PostgreSQL: {expected}",
                    same + 1
                ));
            }
            Err(error) => failures.push(format!("{file}: {error}")),
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

#[tokio::test]
async fn drivers_get_postgresqls_answers() {
    let files = [
        "session.psql",
        "python/with_psycopg.py",
        "python/with_asyncpg.py",
        "java/WithJdbc.java",
        "node/with-node-postgres.ts",
        "node/with-postgres-js.ts",
        "rust/src/bin/with-tokio-postgres.rs",
        "rust/src/bin/with-sqlx.rs",
    ];
    assert_same_output(SCHEMA, &files).await;
}

#[tokio::test]
async fn frameworks_migrate_introspect_run_and_roll_back() {
    assert_same_output("", &["python/with_django.py", "python/with_sqlalchemy.py"]).await;
}

#[tokio::test]
async fn pgbench_fills_distributed_tables_and_runs_its_own_scripts() {
    const DISTRIBUTE: &str = "
        SELECT create_distributed_table('pgbench_accounts', 'aid', shard_count => 4);
        SELECT create_distributed_table('pgbench_history', 'aid', colocate_with => 'pgbench_accounts');
        SELECT create_distributed_table('pgbench_tellers', 'tid', shard_count => 3);
        SELECT create_reference_table('pgbench_branches')";
    const BALANCES: &str = "
        SELECT count(*), sum(abalance) FROM pgbench_accounts;
        SELECT count(*), sum(delta) FROM pgbench_history;
        SELECT aid, abalance FROM pgbench_accounts WHERE abalance <> 0 ORDER BY aid;
        SELECT tid, tbalance, bbalance FROM pgbench_tellers JOIN pgbench_branches USING (bid) ORDER BY tid;
        SELECT conname FROM pg_constraint WHERE conname LIKE 'pgbench%key' ORDER BY 1";
    let run = async |url| {
        let pgbench = async |options: &str| {
            output(client_program("pgbench", options.split(' '), url)).await.unwrap_or_else(|error| panic!("{error}"))
        };
        pgbench("--initialize --init-steps=dt").await;
        Psql::output(url, DISTRIBUTE).await;
        pgbench("--initialize --init-steps=Ggvp").await;
        for (seed, protocol) in ["simple", "extended", "prepared"].iter().enumerate() {
            // With one script at a time, the seed fixes what each client does.
            for script in ["tpcb-like", "simple-update", "select-only"] {
                let report = pgbench(&format!("-b {script} -M {protocol} -c 4 -t 15 --random-seed={seed}")).await;
                assert!(report.contains("processed: 60/60"), "{report}");
            }
        }
        let balances = Psql::output(url, BALANCES).await;
        pgbench("--initialize --init-steps=d").await;
        balances
    };
    let twins = Twins::start().await;
    let (ours, expected) = tokio::join!(run(twins.cluster.url()), run(twins.oracle.url()));
    assert_eq!(ours, expected);
}
