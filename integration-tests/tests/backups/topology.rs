//! Restore points across a failover, and while workers come and go.

use super::faults::{FIRST_BALANCE, TRANSFER, await_status};
use super::{assert_balanced, files, folder, restored, store_beside, text, without_fsync};
use crate::check::assert_sound;
use anyhow::ensure;
use howdah_client::scaling::Pace;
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
    let one_group = ClusterOptions { workers: 1, ..without_fsync() };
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

#[tokio::test]
#[ignore = "slow"]
async fn points_cover_a_new_group_a_move_under_way_and_a_removed_group() {
    let options = without_fsync();
    let mut cluster = Cluster::start_with(options.clone()).await;
    let (store, backups) = (store_beside(&cluster), start_backups(&cluster).await);
    let ballast = "CREATE TABLE ballast AS SELECT k::bigint, md5(k::text) FROM generate_series(1, 20000) k;
        SELECT create_distributed_table('ballast', 'k', shard_count => 2)";
    cluster.connect().await.execute(ballast).await;
    let admin = Admin::connect(cluster.url()).await.unwrap();
    cluster.add_worker(3, &[]).await;
    admin.add_worker("worker-3").await.unwrap();
    take_point(&backups, "grown").await;

    let slowly = Pace { bytes_per_second: Some(50_000), parallelism: Some(1) };
    let job = admin.start_drain("worker-2", slowly).await.unwrap().unwrap();
    let mut source = cluster.await_postgres("worker-2").await;
    eventually("a move is under way", async || {
        ensure!(
            source.value("SELECT count(*) FROM pg_replication_slots WHERE slot_type = 'logical'").await != "0",
            "none"
        );
        Ok(())
    })
    .await;
    cluster.connect().await.execute(TRANSFER).await;
    take_point(&backups, "moving").await;
    admin.await_job(job).await.unwrap();
    admin.remove_worker("worker-2").await.unwrap();
    take_point(&backups, "shrunk").await;
    assert_eq!(backups.verify(None).await.unwrap().damage, []);
    cluster.stop().await;

    for (point, workers) in [("moving", 3), ("shrunk", 2)] {
        let copy = restored(&store, &["--point", point], ClusterOptions { workers, ..options.clone() }).await;
        Admin::connect(copy.url()).await.unwrap().await_job(job).await.unwrap();
        let mut session = copy.connect().await;
        assert_eq!(session.value(FIRST_BALANCE).await, "1000009");
        assert_eq!(session.value("SELECT count(*) FROM ballast").await, "20000");
        assert_eq!(session.value("SELECT count(*) FROM pg_dist_placement WHERE groupid = 2 AND shardid IN (SELECT shardid FROM pg_dist_shard WHERE shardminvalue IS NOT NULL)").await, "0");
        assert_eq!(Bank::default().check(&copy).await, [""; 0]);
        assert_sound(copy.url()).await;
    }
}
