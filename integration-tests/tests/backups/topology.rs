//! Restore points across a failover.

use super::faults::{FIRST_BALANCE, TRANSFER, await_status};
use super::{assert_balanced, files, folder, restored, store_beside, text};
use anyhow::ensure;
use howdah_client::{Admin, Backups};
use howdah_common::process::{self, Pid, Signal};
use howdah_integration_tests::load::Workload;
use howdah_integration_tests::workloads::Bank;
use howdah_integration_tests::{Cluster, ClusterOptions, eventually, number_from_environment};

async fn start_backups(cluster: &Cluster) -> Backups {
    Bank::default().set_up(cluster).await;
    let backups = Backups::connect(cluster.url()).await.unwrap();
    backups.configure(folder(&store_beside(cluster))).await.unwrap();
    await_status(&backups, "the backup is complete", |status| status.newest_backup.is_some()).await;
    backups
}

async fn take_point(backups: &Backups, name: &str) {
    eventually("a point can be taken", async || Ok(backups.create_restore_point(name).await?)).await;
}

#[tokio::test]
async fn the_archive_follows_a_failover_and_leaves_out_what_that_discarded() {
    let one_group = ClusterOptions { workers: 1, pg_settings: vec!["fsync=off".into()], ..Default::default() };
    let flags = vec!["--standbys=1".into(), "--failure-timeout=4000".into()];
    let mut cluster = Cluster::start_with(ClusterOptions { flags: flags.clone(), ..one_group.clone() }).await;
    let (store, backups) = (store_beside(&cluster), start_backups(&cluster).await);
    cluster.connect().await.execute(TRANSFER).await;
    take_point(&backups, "before").await;

    // The primary archives a commit that its standby never receives.
    let mut behind = cluster.await_postgres("worker-1").await;
    let chunks = || files(&store.join("groups/1/wal")).len();
    let known = chunks();
    let sender = behind.value("SELECT pid FROM pg_stat_replication").await.parse().unwrap();
    process::signal(&[Pid::from_raw(sender)], Signal::SIGSTOP);
    behind.execute("SET synchronous_commit = local; CREATE ROLE discarded").await;
    behind.execute("SELECT pg_switch_wal()").await;
    eventually("the segment is archived", async || {
        ensure!(chunks() > known, "not yet");
        Ok(())
    })
    .await;
    cluster.kill("worker-1").await;
    cluster.kill_postgres("worker-1").await;

    take_point(&backups, "promoted").await;
    cluster.connect().await.execute(TRANSFER).await;
    // A switchover back to the former primary makes a third timeline.
    cluster.restart("worker-1").await;
    let admin = Admin::connect(cluster.url()).await.unwrap();
    eventually("it is the primary again", async || Ok(admin.switchover("worker-1").await?)).await;
    cluster.connect().await.execute(TRANSFER).await;
    take_point(&backups, "after").await;
    assert_eq!(files(&store.join("groups/1/bases")).iter().filter(|path| text(path).ends_with("manifest")).count(), 1);
    assert_eq!(backups.verify(None).await.unwrap().damage, []);
    let slots = "SELECT count(*) FROM pg_replication_slots WHERE slot_name = 'howdah_archive'";
    assert_eq!(cluster.await_postgres("worker-1-standby-1").await.value(slots).await, "0");
    cluster.stop().await;

    let copy = restored(&store, &["--point", "after"], ClusterOptions { flags, ..one_group.clone() }).await;
    let mut session = copy.connect().await;
    assert_eq!(session.value("SELECT to_regrole('discarded') IS NULL").await, "t");
    session.execute(TRANSFER).await;
    assert_eq!(session.value(FIRST_BALANCE).await, "1000036");
    if number_from_environment("HOWDAH_RESTORES", 0) > 0 {
        for point in ["before", "promoted"] {
            let copy = restored(&store, &["--point", point], one_group.clone()).await;
            assert_balanced(&copy).await;
            assert_eq!(copy.connect().await.value(FIRST_BALANCE).await, "1000009");
        }
    }
}
