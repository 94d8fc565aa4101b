//! The public gRPC API: through the SDK, bare, and through `howdah status`.

use futures::{StreamExt, TryStreamExt};
use howdah_client::admin::Sharding;
use howdah_client::types::{FromSql, Kind, Type};
use howdah_client::{Admin, Client, Error};
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, eventually, howdah, url_as};
use howdah_proto::query::query_client::QueryClient;
use howdah_proto::query::{Statement, Value, metadata, value};
use std::time::Duration;
use tonic::Code;

const SLEEP: &str = "SELECT pg_sleep(600)";

/// A cluster with 100 rows in the distributed table `accounts`.
async fn start() -> (Cluster, Client) {
    let cluster = Cluster::start().await;
    let mut client = Client::connect(cluster.url()).await.unwrap();
    let schema = "
        CREATE TABLE accounts (id bigint PRIMARY KEY, name text, tags text[]);
        SELECT create_distributed_table('accounts', 'id', shard_count => 4);
        INSERT INTO accounts SELECT id, 'account ' || id FROM generate_series(1, 100) AS id";
    for statement in schema.split(';') {
        client.execute(statement, &[]).await.unwrap();
    }
    (cluster, client)
}

async fn count(client: &mut Client) -> i64 {
    client.query_one("SELECT count(*) FROM accounts", &[]).await.unwrap().get(0).unwrap()
}

async fn add(client: &mut Client, id: i64) -> howdah_client::Result<u64> {
    client.execute("INSERT INTO accounts (id) VALUES ($1)", &[&id]).await
}

async fn wait_for_backends(home: &mut Connection, wait_event: &str, expected: &str) {
    let sql = format!("SELECT count(*) FROM pg_stat_activity WHERE wait_event = '{wait_event}'");
    eventually(&format!("{expected} backends are in {wait_event}"), async || {
        anyhow::ensure!(home.value(&sql).await == expected);
        Ok(())
    })
    .await;
}

#[tokio::test]
async fn values_keep_their_types() {
    let (_cluster, mut client) = start().await;
    let tags = vec!["a'\\", "ü"];
    let insert = "INSERT INTO accounts VALUES ($1, $2, $3)";
    assert_eq!(client.execute(insert, &[&-1i64, &None::<&str>, &tags]).await.unwrap(), 1);
    let select = "SELECT * FROM accounts WHERE id = $1";
    let row = client.query_one(select, &[&-1i64]).await.unwrap();
    assert_eq!(row.get::<i64>(0).unwrap(), -1);
    assert_eq!(row.get::<Option<&str>>("name").unwrap(), None);
    assert_eq!(row.get::<Vec<&str>>("tags").unwrap(), tags);
    assert_eq!(client.execute("UPDATE accounts SET name = '' WHERE id > $1", &[&90i64]).await.unwrap(), 10);

    assert!(matches!(row.get::<&str>("name"), Err(Error::Column { .. })));
    assert!(matches!(row.get::<i32>("id"), Err(Error::Column { .. })));
    assert!(matches!(row.get::<i32>(3), Err(Error::NoSuchColumn(_))));
    assert!(matches!(client.query(select, &[&"1"]).await, Err(Error::Parameter { number: 1, .. })));
    assert!(matches!(client.query(select, &[]).await, Err(Error::ParameterCount { expected: 1, given: 0 })));
    assert!(matches!(client.query_one(select, &[&0i64]).await, Err(Error::RowCount(0))));

    let large = "x".repeat(9 << 20);
    client.execute(insert, &[&-2i64, &large, &tags]).await.unwrap();
    assert!(client.query_one(select, &[&-2i64]).await.unwrap().get::<&str>("name").unwrap() == large);
}

#[tokio::test]
async fn users_types_are_looked_up_and_changes_of_type_are_followed() {
    #[derive(Debug, PartialEq)]
    struct Label(String);
    impl FromSql<'_> for Label {
        fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn std::error::Error + Sync + Send>> {
            Ok(Label(String::from_utf8(raw.into())?))
        }
        fn accepts(data_type: &Type) -> bool {
            *data_type.kind() == Kind::Enum(vec!["sad".into(), "glad".into()])
        }
    }
    let (_cluster, mut client) = start().await;
    client.execute_script("CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE TABLE notes (id int)").await.unwrap();
    let row = client.query_one("SELECT ARRAY['glad'::mood] FROM accounts WHERE id = 1", &[]).await.unwrap();
    assert_eq!(row.get::<Vec<Label>>(0).unwrap(), [Label("glad".into())]);

    let insert = "INSERT INTO notes VALUES ($1) RETURNING id";
    client.execute(insert, &[&1i32]).await.unwrap();
    client.execute("ALTER TABLE notes ALTER id TYPE bigint", &[]).await.unwrap();
    assert_eq!(client.query_one(insert, &[&i64::MAX]).await.unwrap().get::<i64>(0).unwrap(), i64::MAX);
}

#[tokio::test]
async fn errors_notices_and_notifications_arrive_whole() {
    let (cluster, mut client) = start().await;
    let error = add(&mut client, 1).await.unwrap_err();
    let error = error.diagnostic().unwrap();
    assert_eq!((&*error.sqlstate, error.constraint(), error.table()), ("23505", "accounts_pkey", "accounts"));
    assert_eq!(error.detail(), "Key (id)=(1) already exists.");
    let error = client.query("SELECT nothing", &[]).await.unwrap_err();
    assert_eq!(error.diagnostic().unwrap().position, Some(8));
    assert_eq!(client.execute_script("SELECT 1\0; SELECT 2").await.unwrap_err().sqlstate(), Some("22021"));

    let (sender, notices) = std::sync::mpsc::channel();
    client.on_notice(move |notice| sender.send((notice.severity, notice.message)).unwrap());
    client.execute_script("DO $$ BEGIN RAISE WARNING 'careful'; END $$").await.unwrap();
    assert_eq!(notices.try_recv().unwrap(), ("WARNING".into(), "careful".into()));

    client.execute("LISTEN news", &[]).await.unwrap();
    cluster.connect().await.execute("NOTIFY news, 'hello'").await;
    let notification = tokio::time::timeout(howdah_integration_tests::PATIENCE, client.notification()).await;
    assert_eq!(notification.unwrap().unwrap().payload, "hello");
}

#[tokio::test]
async fn copy_goes_out_but_not_in() {
    let (_cluster, mut client) = start().await;
    let copy_in = "COPY accounts FROM STDIN";
    assert_eq!(client.execute(copy_in, &[]).await.unwrap_err().sqlstate(), Some("0A000"));
    assert_eq!(client.execute_script(copy_in).await.unwrap_err().sqlstate(), Some("0A000"));
    let line = client.query_one("COPY (SELECT id, name FROM accounts WHERE id = 7) TO STDOUT", &[]).await.unwrap();
    assert_eq!(line.get::<&[u8]>("data").unwrap(), b"7\taccount 7\n");
}

#[tokio::test]
async fn a_transaction_counts_only_if_it_is_committed() {
    let (_cluster, mut client) = start().await;
    let mut dropped = client.transaction().await.unwrap();
    add(&mut dropped, 101).await.unwrap();
    drop(dropped);
    assert_eq!(count(&mut client).await, 100);

    let mut failed = client.transaction().await.unwrap();
    add(&mut failed, 101).await.unwrap();
    add(&mut failed, 1).await.unwrap_err();
    assert!(matches!(failed.commit().await, Err(Error::RolledBack)));
    assert_eq!(count(&mut client).await, 100);

    let mut outer = client.transaction().await.unwrap();
    for id in 101..=110 {
        add(&mut outer, id).await.unwrap();
    }
    let mut inner = outer.transaction().await.unwrap();
    add(&mut inner, 111).await.unwrap();
    add(&mut inner, 1).await.unwrap_err();
    inner.rollback().await.unwrap();
    drop(outer.query_stream("SELECT * FROM accounts", &[]).await.unwrap());
    outer.commit().await.unwrap();
    assert_eq!(count(&mut client).await, 110);
}

#[tokio::test]
async fn an_unread_stream_holds_postgresql_back() {
    let (cluster, mut client) = start().await;
    let mut home = cluster.connect_behind("worker-1", "postgres").await.unwrap();
    let endless = "SELECT generate_series(1, 2000000000), repeat('x', 1000)";
    let mut rows = client.query_stream(endless, &[]).await.unwrap();
    assert_eq!(rows.try_next().await.unwrap().unwrap().get::<i32>(0).unwrap(), 1);
    wait_for_backends(&mut home, "ClientWrite", "1").await;
    assert_eq!(rows.skip(20_000).try_next().await.unwrap().unwrap().get::<i32>(0).unwrap(), 20_002);
    assert_eq!(count(&mut client).await, 100);
}

#[tokio::test]
async fn dropping_a_call_or_its_client_cancels_the_statement() {
    let (cluster, mut client) = start().await;
    let mut home = cluster.connect_behind("worker-1", "postgres").await.unwrap();
    tokio::select! {
        result = client.execute(SLEEP, &[]) => panic!("{result:?}"),
        () = wait_for_backends(&mut home, "PgSleep", "1") => {}
    }
    wait_for_backends(&mut home, "PgSleep", "0").await;
    // However early the cancel comes, it hits its own statement and never the next.
    for delay in 0..20 {
        tokio::time::timeout(Duration::from_millis(delay / 4), client.execute(SLEEP, &[])).await.unwrap_err();
        assert_eq!(count(&mut client).await, 100);
    }

    // Inside a transaction the SDK sends no cancel, so this is the coordinator's doing.
    client.execute("BEGIN", &[]).await.unwrap();
    let sleeper = tokio::spawn(async move { client.execute(SLEEP, &[]).await });
    wait_for_backends(&mut home, "PgSleep", "1").await;
    sleeper.abort();
    wait_for_backends(&mut home, "PgSleep", "0").await;
}

#[tokio::test]
async fn a_bare_call_needs_only_metadata_and_text() {
    let (cluster, _client) = start().await;
    let url = url::Url::parse(cluster.url()).unwrap();
    let mut service = QueryClient::connect(format!("http://127.0.0.1:{}", url.port().unwrap())).await.unwrap();
    let text = |text: &str| Value { format: Some(value::Format::Text(text.into())) };
    let request = |id: &str, password: &str| {
        let sql = "SELECT name, tags FROM accounts WHERE id = $1".into();
        let mut request = tonic::Request::new(Statement { sql, parameters: vec![text(id)], ..Statement::default() });
        request.metadata_mut().insert(metadata::ROLE, "postgres".parse().unwrap());
        request.metadata_mut().insert(metadata::PASSWORD, password.parse().unwrap());
        request
    };
    let password = url.password().unwrap();
    let outcome = service.run(request("7", password)).await.unwrap().into_inner();
    assert_eq!((&*outcome.tag, &*outcome.columns[0].name), ("SELECT 1", "name"));
    assert_eq!(outcome.rows[0].values, [text("account 7"), Value::default()]);

    assert_eq!(service.run(request(&"x".repeat(50_000), password)).await.unwrap_err().code(), Code::InvalidArgument);
    assert_eq!(service.run(request("7", "wrong")).await.unwrap_err().code(), Code::Unauthenticated);
    assert_eq!(service.run(Statement::default()).await.unwrap_err().code(), Code::Unauthenticated);
}

#[tokio::test]
async fn only_a_superuser_administers_tables() {
    let (cluster, mut client) = start().await;
    let schema =
        r#"CREATE TABLE "Orders" (account bigint); CREATE TABLE kinds (id int); CREATE ROLE ann LOGIN PASSWORD 'a'"#;
    client.execute_script(schema).await.unwrap();
    let ann = Admin::connect(&url_as(cluster.url(), "ann", "a")).await.unwrap();
    let errors = [
        ann.status().await.err(),
        ann.tables().await.err(),
        ann.shards(None).await.err(),
        ann.distribute_table("kinds", "id", Sharding::Default).await.err(),
        ann.create_reference_table("kinds").await.err(),
    ];
    assert!(errors.iter().all(|error| error.as_ref().and_then(Error::sqlstate) == Some("42501")), "{errors:?}");

    let admin = client.admin();
    let orders = admin.distribute_table(r#""Orders""#, "account", Sharding::ColocatedWith("accounts")).await.unwrap();
    assert_eq!((orders.distribution_column(), orders.shard_count, &*orders.owner), ("account", 4, "postgres"));
    assert_eq!(admin.create_reference_table("kinds").await.unwrap().distribution_column, None);
    assert_eq!(admin.create_reference_table("nothing").await.unwrap_err().sqlstate(), Some("42P01"));
    let tables = admin.tables().await.unwrap();
    assert_eq!(tables.len(), 3);
    assert_eq!(tables.iter().filter(|table| table.colocation_id == orders.colocation_id).count(), 2);

    let (shards, workers) = (admin.shards(Some("accounts")).await.unwrap(), admin.status().await.unwrap().workers);
    assert_eq!((shards.len(), workers.len()), (4, 2));
    for worker in workers {
        assert_eq!(shards.iter().filter(|shard| shard.worker == worker.address).count(), 2);
        assert_eq!(worker.shard_count, 4);
    }
}

#[tokio::test]
async fn status_shows_what_is_down() {
    let mut cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..ClusterOptions::default() }).await;
    let status = |variable: &str, arguments: &[&str]| {
        let output = howdah().arg("status").args(arguments).env("HOWDAH_URL", variable).output().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
    };
    let (url, directory) = (cluster.url().to_owned(), cluster.directory().display().to_string());
    let tables = status(&url, &[]).unwrap();
    assert!(
        tables.contains("coordinator-3") && tables.contains("worker-2") && !tables.contains("unreachable"),
        "{tables}"
    );
    assert!(status("", &[&url_as(&url, "postgres", "wrong")]).unwrap_err().contains("password authentication failed"));
    assert!(status(&url, &["--dir", &format!("{directory}/none")]).unwrap_err().contains("processes.json"));

    cluster.kill("coordinator-3").await;
    cluster.kill("worker-2").await;
    eventually("the status shows a leader and both losses", async || {
        let report: serde_json::Value = serde_json::from_str(&status("", &["--dir", &directory, "--json"]).unwrap())?;
        let flags = |list: &str, flag: &str| {
            Vec::from_iter(report[list].as_array().unwrap().iter().map(|node| node[flag] == true))
        };
        anyhow::ensure!(flags("coordinators", "is_reachable") == [true, true, false], "{report}");
        anyhow::ensure!(flags("workers", "is_reachable") == [true, false], "{report}");
        anyhow::ensure!(flags("coordinators", "is_leader").contains(&true), "{report}");
        Ok(())
    })
    .await;

    cluster.stop().await;
    let error = status(&url, &[]).unwrap_err();
    assert!(error.contains("cannot connect to 127.0.0.1") && error.contains("refused"), "{error}");
}
