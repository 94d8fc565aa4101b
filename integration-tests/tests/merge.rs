//! Sorted rows that the coordinator interleaves, and limits that stop tasks.

use howdah_integration_tests::{Comparison, Protocol, Twins, driver};

/// Each type, with its edge values.
const KEYS: [(&str, &str); 16] = [
    ("bool", "t,f"),
    ("int2", "-32768,-256,-1,0,1,255,256,32767"),
    ("int4", "-2147483648,-1,0,1,128,2147483647"),
    ("int8", "-9223372036854775808,-1,0,4294967296,9223372036854775807"),
    ("oid", "0,1,2147483648,4294967295"),
    ("float4", "NaN,-Infinity,-1.5,-0,0,1e-30,2,Infinity"),
    ("float8", "NaN,-NaN,-Infinity,-1e300,-0,0,5e-324,Infinity"),
    ("numeric", "NaN,-Infinity,Infinity,0,0.000,-0.00001,-0.1,-1,-1.0001,-10000,1,1.00,1.00001,9999,10000,1e-20,1e40"),
    ("money", "-1,0,0.01,1000"),
    ("date", "-infinity,1999-12-31,2000-01-01,2030-01-01,infinity"),
    ("time", "00:00,12:00,24:00"),
    ("timestamptz", "-infinity,1999-12-31 23:59+00,2000-01-01 01:00+02,2000-01-01 00:00+00,infinity"),
    ("uuid", "00000000000000000000000000000001,80000000000000000000000000000000,7f000000000000000000000000000000"),
    ("bytea", r#""",a,ab,é"#),
    (r#"text COLLATE "C""#, r#""",a,"a ",ab,B,é,😀"#),
    (r#"bpchar COLLATE "C""#, "\"\",\" \",a,\"a \",\"a\t\",ab"),
];

async fn is_streamed(both: &mut Comparison, sql: &str) -> bool {
    both.howdah.execute(&format!("EXPLAIN {sql}")).await.lines()[0] == "Merge streams"
}

#[tokio::test]
async fn rows_come_in_postgresqls_order() {
    let twins = Twins::start().await;
    let mut both = twins.connect().await;
    let columns = KEYS.iter().enumerate().map(|(index, (kind, _))| format!(", k{index} {kind}"));
    let values =
        KEYS.map(|(kind, values)| format!(", ('{{{values}}}'::{}[])[id % 19]", kind.split(' ').next().unwrap_or(kind)));
    both.execute(&format!(
        "CREATE TABLE t (id int{}); SELECT create_distributed_table('t', 'id', shard_count => 6);
         INSERT INTO t SELECT id{} FROM generate_series(1, 20000) id",
        columns.collect::<String>(),
        values.concat()
    ))
    .await;
    for (index, (kind, _)) in KEYS.iter().enumerate() {
        for direction in ["", "DESC", "NULLS FIRST", "DESC NULLS LAST"] {
            let sql = format!("SELECT id FROM t WHERE id < 200 ORDER BY k{index} {direction}, id DESC");
            both.execute(&sql).await;
            assert!(!direction.is_empty() || is_streamed(&mut both, &sql).await, "{kind}");
        }
    }
    // Only PostgreSQL knows these orders.
    for key in ["k14 COLLATE \"en-x-icu\"", "ARRAY[k1]", "k1 * interval '1 day'"] {
        let sql = format!("SELECT id FROM t WHERE id < 200 ORDER BY {key}, id");
        both.execute(&sql).await;
        assert!(!is_streamed(&mut both, &sql).await, "{key}");
    }
    for protocol in [Protocol::Simple, Protocol::Extended] {
        both.protocol = protocol;
        both.assert_same(
            "SELECT * FROM t ORDER BY k7, id;
             SELECT id FROM t ORDER BY -id LIMIT 3 OFFSET 15000;
             SELECT id FROM t ORDER BY id OFFSET 19998;
             SELECT id FROM t ORDER BY id OFFSET 30000;
             SELECT id FROM t ORDER BY id LIMIT 0;
             SELECT 1 FROM t LIMIT 12000 OFFSET 9000;
             SELECT 1 FROM t WHERE id < 0 LIMIT 1;
             SELECT 1 / (id - 19999) FROM t ORDER BY 1;
             BEGIN; SELECT 1 FROM t LIMIT 11000; SELECT id FROM t ORDER BY id LIMIT 2; COMMIT",
        )
        .await;
    }
    both.protocol = Protocol::Simple;
    both.assert_same(
        "PREPARE page AS SELECT id FROM t WHERE id < 9 ORDER BY id LIMIT $1 OFFSET $2;
         EXECUTE page(2, 3); EXECUTE page(NULL, NULL); EXECUTE page(-1, 5); EXECUTE page(5, -1);
         COPY (SELECT id, k14 FROM t ORDER BY id DESC LIMIT 30) TO STDOUT",
    )
    .await;
    let client = driver(twins.cluster.url()).await;
    let page = client.query("SELECT id FROM t ORDER BY id LIMIT $1 OFFSET $2", &[&2i64, &7i64]).await.unwrap();
    assert_eq!(page.iter().map(|row| row.get(0)).collect::<Vec<i32>>(), [8, 9]);
}

#[tokio::test]
async fn a_limit_stops_the_tasks_that_it_does_not_need() {
    let twins = Twins::start().await;
    let mut session = twins.cluster.connect().await;
    session.execute("CREATE TABLE t (id int); SELECT create_distributed_table('t', 'id', shard_count => 2)").await;
    session.execute("INSERT INTO t VALUES (1), (2); SET statement_timeout = '30s'").await;
    // So each worker has one row.
    assert_eq!(session.value("SELECT (hashint4(1) < 0) <> (hashint4(2) < 0)").await, "t");
    for endless in [1, 2] {
        let rows = format!("SELECT generate_series(1, CASE id WHEN {endless} THEN 1e15 ELSE 1 END)");
        let sql = format!("SELECT id FROM t WHERE (SELECT count(*) FROM ({rows}) g) > 0 LIMIT 1");
        assert_eq!(session.value(&sql).await, (3 - endless).to_string());
    }
}
