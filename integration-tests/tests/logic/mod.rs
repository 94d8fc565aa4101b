//! Functions, triggers, views, policies and foreign keys on distributed tables, compared with one PostgreSQL.
//!
//! Each file here is a script. Every statement must succeed on both sides with the same answer, unless it ends with
//! `-- fails`, for the same error on both, or with `-- refused`, for `0A000` from Howdah alone.

use howdah_integration_tests::{ClusterOptions, Comparison, Connection, Protocol, Twins, url_of_database};
use postgres_protocol::message::backend::Message;

const SCRIPTS: [(&str, &str); 7] = [
    ("clock", include_str!("clock.sql")),
    ("roles", include_str!("roles.sql")),
    ("functions", include_str!("functions.sql")),
    ("errands", include_str!("errands.sql")),
    ("views", include_str!("views.sql")),
    ("policies", include_str!("policies.sql")),
    ("keys", include_str!("keys.sql")),
];

#[tokio::test]
async fn stored_code_gives_the_answers_of_one_postgresql() {
    let twins = Twins::start_with(ClusterOptions { workers: 3, ..ClusterOptions::default() }).await;
    let mut differences = Vec::new();
    for ((name, script), protocol) in SCRIPTS.into_iter().zip([Protocol::Extended, Protocol::Simple].iter().cycle()) {
        differences.extend(run_script(&twins, name, script, *protocol).await);
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
    for name in ["clock", "errands", "policies"] {
        crate::check::assert_sound(&url_of_database(twins.cluster.url(), name)).await;
    }
    copy_reads_the_transactions_time(&url_of_database(twins.cluster.url(), "clock")).await;
    triggers_on_shards_notify_listeners(&url_of_database(twins.cluster.url(), "errands")).await;
}

/// Runs it in a new database of its name, and returns what differs.
pub async fn run_script(twins: &Twins, name: &str, script: &str, protocol: Protocol) -> Vec<String> {
    twins.connect().await.execute(&format!("CREATE DATABASE {name}")).await;
    let [howdah, oracle] = [twins.cluster.url(), twins.oracle.url()].map(|url| url_of_database(url, name));
    let mut both = Comparison::open(&howdah, &oracle, protocol).await;
    both.execute("SET citus.shard_count = 6").await;
    let mut differences = Vec::new();
    for (sql, expectation) in statements(script) {
        differences.extend(check(&mut both, &sql, expectation).await.err().map(|it| format!("{name}.sql: {it}")));
    }
    differences
}

async fn triggers_on_shards_notify_listeners(url: &str) {
    let (mut listener, mut writer) = (Connection::open(url).await.unwrap(), Connection::open(url).await.unwrap());
    listener.execute(r#"LISTEN orders; LISTEN "Orders""#).await;
    writer.execute("BEGIN; INSERT INTO orders SELECT n, 900 FROM generate_series(1, 6) n; ROLLBACK").await;
    writer.execute("INSERT INTO orders SELECT n, 901 FROM generate_series(1, 6) n").await;
    let mut heard = Vec::new();
    while heard.len() < 7 {
        if let Message::NotificationResponse(body) = listener.receive().await.unwrap() {
            heard.push(format!("{} {}", body.channel().unwrap(), body.message().unwrap()));
        }
    }
    heard.sort();
    let each = (1..=6).map(|tenant| format!("orders {tenant}/901"));
    assert_eq!(heard, Vec::from_iter(["Orders it's changed".to_owned()].into_iter().chain(each)));
}

async fn copy_reads_the_transactions_time(url: &str) {
    let mut howdah = Connection::open(url).await.unwrap();
    let rows: String = (100..140).map(|key| format!("{key}\n")).collect();
    for key in 1..=6 {
        let began = howdah.value(&format!("BEGIN; SELECT now() FROM stamped WHERE k = {key}")).await;
        let loaded = howdah.copy_in("COPY stamped (k) FROM STDIN", [rows.as_bytes()].into_iter()).await.unwrap();
        assert_eq!(loaded.tags, ["CopyInResponse", "COPY 40"]);
        let times =
            "SELECT string_agg(DISTINCT at::text, ',') FROM stamped, unnest(ARRAY[made, changed]) at WHERE k >= 100";
        assert_eq!(howdah.value(times).await, began);
        howdah.execute("ROLLBACK").await;
    }
}

/// A statement starts in the first column, and its other lines are indented.
fn statements(script: &str) -> Vec<(String, &str)> {
    let mut statements: Vec<(String, &str)> = Vec::new();
    for line in script.lines().filter(|line| !line.is_empty() && !line.starts_with("--")) {
        let (sql, expectation) = line.rsplit_once("; -- ").unwrap_or((line, ""));
        match statements.last_mut().filter(|_| line.starts_with(' ')) {
            Some(last) => *last = (format!("{}\n{sql}", last.0), expectation),
            None => statements.push((sql.to_owned(), expectation)),
        }
    }
    statements
}

async fn check(both: &mut Comparison, sql: &str, expectation: &str) -> Result<(), String> {
    let answer = match expectation {
        "refused" => both.howdah.ask(sql, both.protocol).await.map_err(|error| format!("{sql}\n{error:#}"))?,
        _ => both.compare(sql).await.map_err(|difference| difference.to_string())?,
    };
    let is_expected = match expectation {
        "" => answer.error.is_none(),
        "fails" => answer.error.is_some(),
        "refused" => answer.is_refusal(),
        _ => panic!("{sql}\nhas the unknown expectation {expectation}"),
    };
    if is_expected {
        Ok(())
    } else {
        Err(format!("{sql}\nexpected '{expectation}': {:?} {:?}", answer.tags, answer.error))
    }
}
