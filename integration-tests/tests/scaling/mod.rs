//! Workers and coordinators come and go, and shards follow.

mod coordinators;
mod rebalancer;
mod workers;

use howdah_client::Admin;
use howdah_integration_tests::{Cluster, howdah};
use std::process::Output;

/// The arguments by which Citus's functions name a worker.
fn node(cluster: &Cluster, worker: &str) -> String {
    let (host, port) = cluster.process(worker).option("--listen").rsplit_once(':').unwrap();
    format!("'{host}', {port}")
}

async fn run(url: &str, arguments: &[&str]) -> Output {
    let mut command = howdah();
    command.args(arguments).env("HOWDAH_URL", url).stdin(std::process::Stdio::null());
    tokio::process::Command::from(command).output().await.unwrap()
}

/// Returns what the command prints.
async fn succeed(url: &str, arguments: &[&str]) -> String {
    let output = run(url, arguments).await;
    assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn assert_fails(url: &str, arguments: &[&str], cause: &str) {
    let output = run(url, arguments).await;
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && said.contains(cause), "{arguments:?}: {said}");
}

async fn assert_sound(url: &str) {
    assert_eq!(Admin::connect(url).await.unwrap().check(None).await.unwrap().problems, []);
}
