//! What `EXPLAIN ANALYZE` measures, and the exchange that it reports on.

use howdah_integration_tests::faults::await_tidiness;
use howdah_integration_tests::{Connection, Twins};
use serde_json::Value;

async fn measured(session: &mut Connection, sql: &str) -> Value {
    let report = session.value(&format!("EXPLAIN (ANALYZE, VERBOSE, FORMAT JSON) {sql}")).await;
    serde_json::from_str::<Value>(&report).unwrap()[0]["Plan"].take()
}

#[tokio::test]
async fn it_shows_what_moved_and_the_slowest_tasks_plan() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    both.execute(
        "CREATE TABLE t (id int, note text); SELECT create_distributed_table('t', 'id', shard_count => 4);
         CREATE TABLE copied (note text, id int); SELECT create_distributed_table('copied', 'note', shard_count => 4);
         INSERT INTO t SELECT id, repeat(md5(id::text), 4) FROM generate_series(1, 100000) id",
    )
    .await;

    let plan = measured(&mut both.howdah, "SELECT id FROM t WHERE id <= 10 ORDER BY ARRAY[id]").await;
    let scan = &plan["Plans"][0];
    assert_eq!([&plan["Actual Rows"], &scan["Task Count"], &scan["Rows Moved"]], [10, 4, 10]);
    assert_eq!(scan["Bytes Sent Directly"], 0);
    assert!(scan["Task Plan"]["Plan"]["Actual Rows"].is_number(), "{scan}");

    // A write is measured as it runs, and runs once.
    let copy = "INSERT INTO copied SELECT note, id FROM t";
    let scan = measured(&mut both.howdah, copy).await["Plans"][0].take();
    both.oracle.execute(copy).await;
    assert_eq!(scan["Rows Moved"], 100_000);
    let [moved, direct] = ["Bytes Moved", "Bytes Sent Directly"].map(|name| scan[name].as_u64().unwrap());
    assert!(moved > 128 * 100_000 && direct > moved / 2, "{direct} of {moved}");
    both.execute("SELECT count(*), sum(id), sum(hashtext(note)) FROM copied").await;

    // It fails while rows are on their way.
    both.assert_same("INSERT INTO copied SELECT note, 1 / (id - 99999) FROM t; SELECT count(*) FROM copied").await;
    // It is cancelled with its inputs in place, and its session goes on.
    let endless = "SELECT count(*) FROM t a JOIN t b ON a.note < b.note";
    both.assert_same(&format!("SET statement_timeout = '3s'; {endless}; RESET statement_timeout")).await;
    await_tidiness(&twins.cluster).await;
}
