//! Standbys come and go: by zone, by failure and on request.

use super::{entries, log_of, start};
use howdah_common::process;
use howdah_integration_tests::{Cluster, GroupStatus, eventually};

const FIRST: &str = "worker-1";
const NEAR: &str = "worker-1-standby-1";
const FAR: &str = "worker-1-standby-2";

async fn await_group(cluster: &Cluster, primary: &str, synchronous: &[&str]) -> GroupStatus {
    let is_so = |it: &GroupStatus| it.name == primary && it.is_reachable && it.synchronous() == synchronous;
    let what = format!("{primary} has the synchronous standbys {synchronous:?}");
    cluster.await_groups(&what, |groups| is_so(&groups[0])).await.remove(0)
}

async fn refusal(cluster: &Cluster, arguments: &[&str]) -> String {
    cluster.administer(arguments).await.expect_err("it was accepted").to_string()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_group_makes_the_best_of_the_standbys_that_it_has() {
    let mut cluster = start(1, 1, &["--standbys=2", "--without-standby=stop-writes"]).await;
    cluster.connect().await.execute("INSERT INTO diary (body) VALUES ('first')").await;
    assert!(refusal(&cluster, &["switchover", "nobody"]).await.contains("there is no worker named \"nobody\""));
    assert!(refusal(&cluster, &["remove-standby", FIRST]).await.contains("is the primary of worker group 1"));

    // The whole group restarts, with zones and with one synchronous standby.
    for (worker, zone) in [(NEAR, "east"), (FAR, "west"), (FIRST, "east")] {
        cluster.kill(worker).await;
        let command = cluster.command_mut(worker);
        let count = command.iter().position(|argument| argument == "--synchronous-standbys").unwrap() + 1;
        command[count] = "1".into();
        command.extend(["--zone".into(), zone.into()]);
    }
    cluster.restart_the_dead().await;
    eventually("the first worker is the primary", async || {
        if cluster.primaries().await != [FIRST] {
            cluster.administer(&["switchover", FIRST]).await?;
        }
        Ok(())
    })
    .await;
    await_group(&cluster, FIRST, &[FAR]).await;
    let zones = "SELECT noderack FROM pg_dist_node ORDER BY noderole, noderack";
    assert_eq!(cluster.connect().await.execute(zones).await.lines(), ["east", "east", "west"]);

    // A primary that comes straight back with an empty disk becomes a copy of its standby.
    cluster.lose_disk(FIRST).await;
    cluster.restart(FIRST).await;
    assert_eq!(entries(&mut cluster.connect().await).await, ["first"]);
    let is_whole = |it: &GroupStatus| it.name == FAR && it.standbys.iter().all(|standby| standby.lag_bytes.is_some());
    cluster.await_groups("the first primary has a copy", |groups| is_whole(&groups[0])).await;
    assert!(log_of(&cluster, FIRST).contains("copied the primary's data"));

    cluster.administer(&["remove-standby", NEAR]).await.unwrap();
    let (removed, mut behind) = (cluster.process(NEAR).pid(), cluster.await_postgres(FAR).await);
    eventually("the removed standby and its slot have gone", async || {
        anyhow::ensure!(!process::is_running(removed));
        anyhow::ensure!(behind.value("SELECT count(*) FROM pg_replication_slots").await == "1");
        Ok(())
    })
    .await;
    await_group(&cluster, FAR, &[FIRST]).await;

    cluster.kill_machine(FIRST).await;
    assert!(await_group(&cluster, FAR, &[]).await.stops_writes);
    let mut session = cluster.connect().await;
    eventually("writes are refused", async || {
        anyhow::ensure!(session.value("SHOW default_transaction_read_only").await == "on");
        Ok(())
    })
    .await;
    assert_eq!(session.error("INSERT INTO diary (body) VALUES ('refused')").await.code, "25006");
    assert_eq!(entries(&mut session).await, ["first"]);
    a_standby_that_was_dropped_is_promoted_only_by_force(&mut cluster).await;
}

async fn a_standby_that_was_dropped_is_promoted_only_by_force(cluster: &mut Cluster) {
    for worker in [FIRST, FAR] {
        cluster.command_mut(worker).retain(|argument| !argument.starts_with("--without-standby"));
    }
    cluster.kill(FAR).await;
    cluster.command_mut(FAR).push("--without-standby=continue".into());
    cluster.restart(FAR).await;
    cluster.connect().await.execute("INSERT INTO diary (body) VALUES ('on one copy')").await;

    cluster.kill_machine(FAR).await;
    cluster.restart(FIRST).await;
    let is_up = |groups: &[GroupStatus]| groups[0].standbys[0].is_healthy;
    assert_eq!(cluster.await_groups("the standby is up", is_up).await[0].name, FAR);
    assert!(refusal(cluster, &["switchover", FIRST]).await.contains("may lack commits"));
    cluster.administer(&["switchover", FIRST, "--accept-data-loss"]).await.unwrap();
    assert_eq!(entries(&mut cluster.connect().await).await, ["first"]);
    cluster.restart(FAR).await;
    await_group(cluster, FIRST, &[FAR]).await;
    assert_eq!(entries(&mut cluster.await_postgres(FAR).await).await, ["first"]);
}
