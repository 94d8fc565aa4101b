//! The catalog's statistics, as `howdah_statistics` shows them.

use anyhow::ensure;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, eventually};

const TABLES: &str = "
    SET citus.shard_count = 6;
    CREATE TABLE events (id int, kind text, account int, day date, note text);
    CREATE TABLE kinds (kind text);
    SELECT create_distributed_table('events', 'id'), create_reference_table('kinds');
    INSERT INTO kinds VALUES ('a'), ('b'), ('c')";
const LOAD: &str = "
    INSERT INTO events
    SELECT n, 'kind ' || n % 5, hashint4(n) & 1023, date '2024-01-01' + n % 100, CASE WHEN n % 4 = 0 THEN 'note' END
    FROM generate_series(1, 6000) n";

async fn shown(connection: &mut Connection, list: &str, filter: &str) -> Vec<String> {
    connection.execute(&format!("SELECT {list} FROM howdah_statistics WHERE {filter}")).await.lines()
}

#[tokio::test]
async fn statistics_follow_the_rows() {
    let pg_settings = vec!["autovacuum_naptime=1".to_owned()];
    let cluster = Cluster::start_with(ClusterOptions { pg_settings, coordinators: 3, ..Default::default() }).await;
    let mut client = cluster.connect().await;
    client.execute(TABLES).await;
    client.execute(LOAD).await;

    client.execute("ANALYZE events, kinds").await;
    assert_eq!(shown(&mut client, "table_name, row_count", "column_name IS NULL").await, ["events|6000", "kinds|3"]);
    let list = "column_name, average_width, round(null_fraction::numeric, 2), distinct_values";
    let columns = shown(&mut client, list, "table_name = 'events'::regclass AND column_name <> 'account'").await;
    assert_eq!(columns, ["id|4|0.00|6000", "kind|7|0.00|5", "day|4|0.00|100", "note|5|0.75|1"]);
    assert_eq!(shown(&mut client, "distinct_values BETWEEN 900 AND 1200", "column_name = 'account'").await, ["t"]);

    // A role sees the columns that it may read.
    client.execute("CREATE ROLE reader; GRANT SELECT (kind) ON events TO reader; SET ROLE reader").await;
    assert_eq!(shown(&mut client, "table_name, column_name", "column_name IS NOT NULL").await, ["events|kind"]);
    client.execute("RESET ROLE").await;

    // With no ANALYZE, and on another coordinator.
    client.execute(&LOAD.replace("n % 5", "n % 50")).await;
    let mut other = Connection::open(&cluster.coordinator_urls()[2]).await.unwrap();
    eventually("the statistics have caught up", async || {
        let filter = "table_name = 'events'::regclass AND column_name = 'kind'";
        let found = shown(&mut other, "row_count > 10000, distinct_values > 40", filter).await;
        ensure!(found == ["t|t"], "{found:?}");
        Ok(())
    })
    .await;

    client.execute("DROP TABLE events").await;
    assert_eq!(shown(&mut client, "table_name", "column_name IS NULL").await, ["kinds"]);
}
