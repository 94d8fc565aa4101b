//! Partitioned distributed tables.

use super::run_script;
use howdah_integration_tests::Twins;

#[tokio::test]
async fn partitioned_tables_behave_as_on_one_server() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    run_script(&twins, &mut both, "partitions.sql").await;

    let session = &mut both.howdah;
    session.execute("SET TimeZone = 'Europe/Berlin'").await;
    session
        .execute(
            "CREATE TABLE ticks (k int, at timestamptz) PARTITION BY RANGE (at);
             SELECT create_distributed_table('ticks', 'k', shard_count => 2)",
        )
        .await;
    let create = |from, to| {
        format!("SELECT create_time_partitions('ticks', '1 month', end_at := '{to}', start_from := '{from}')")
    };
    assert_eq!(session.value(&create("2024-02-15", "2024-04-01")).await, "t");
    assert_eq!(session.value(&create("2024-03-02", "2024-03-20")).await, "f");
    assert_eq!(session.value(&create("2024-01-31", "2024-04-02")).await, "t");
    let listed = "SELECT string_agg(concat_ws(' ', partition, from_value), ', ') FROM time_partitions
                  WHERE parent_table = 'ticks'::regclass";
    assert_eq!(
        session.value(listed).await,
        "ticks_p2024_01 2024-01-01 00:00:00+01, ticks_p2024_02 2024-02-01 00:00:00+01, \
         ticks_p2024_03 2024-03-01 00:00:00+01, ticks_p2024_04 2024-04-01 00:00:00+02"
    );
    session.execute("INSERT INTO ticks SELECT n, date '2024-01-01' + n FROM generate_series(0, 99) n").await;
    assert_eq!(session.value("SELECT count(*) FROM ticks_p2024_02").await, "29");
    session.execute("CALL drop_old_time_partitions('ticks', older_than => '2024-03-31')").await;
    assert_eq!(session.value("SELECT count(*) FROM ticks").await, "40");
}
