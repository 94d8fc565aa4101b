//! Keeps `docs/refusals.md` true: it lists exactly the refusals in the source, and each of its examples is refused so.

mod source;

use bytes::BytesMut;
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Failure, Protocol};
use postgres_protocol::message::frontend;
use std::path::Path;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

const PAGE: &str = "docs/refusals.md";
/// How the cell begins of an entry that has no example to run.
const EXCUSES: [&str; 2] = ["None known", "Too large to run"];
const CONNECTIONS: usize = 44;

fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

fn page() -> String {
    std::fs::read_to_string(root().join(PAGE)).unwrap()
}

/// Each row's message and example.
fn entries(page: &str) -> Vec<(&str, String)> {
    let rows = page.lines().filter_map(|line| line.strip_prefix("| ")?.strip_suffix(" |")?.split_once(" | "));
    rows.filter(|(message, _)| *message != "Message")
        .map(|(message, cell)| (message, cell.replace("\\|", "|")))
        .collect()
}

fn fits(message: &str, pattern: &str) -> bool {
    match pattern.split_once('…') {
        None => message == pattern,
        Some((start, rest)) => message.strip_prefix(start).is_some_and(|tail| {
            (0..=tail.len()).filter_map(|skipped| tail.get(skipped..)).any(|tail| fits(tail, rest))
        }),
    }
}

#[test]
fn the_page_lists_every_refusal_and_no_other() {
    let (page, in_source) = (page(), source::refusals(root()));
    let listed: Vec<_> = entries(&page).into_iter().map(|(message, _)| message).collect();
    let missing = in_source.iter().filter(|(message, _)| !listed.contains(&message.as_str()));
    let additions =
        missing.map(|(message, place)| format!("Add this row, for {place}:\n| {message} | `SQL that is refused` |"));
    let stale = listed.iter().filter(|&&message| !in_source.contains_key(message));
    let removals =
        stale.map(|message| format!("Remove the row of this message, which the source no longer has:\n| {message} |"));
    let changes: Vec<_> = additions.chain(removals).collect();
    assert!(changes.is_empty(), "{PAGE} is out of date.\n\n{}\n", changes.join("\n\n"));
}

/// An error's SQLSTATE, message and hint.
type Outcome = Result<(), [String; 3]>;

fn outcome(failure: Option<Failure>) -> Outcome {
    failure.map_or(Ok(()), |it| Err([it.code, it.message, it.hint.unwrap_or_default()]))
}

/// A refusal before the last statement is no example.
async fn run_script(session: &mut Connection, script: &str, line: Option<&str>) -> Outcome {
    if !["BEGIN ISOLATION", "BEGIN;", "COMMIT", "CONCURRENTLY"].iter().any(|word| script.contains(word)) {
        session.execute("BEGIN").await;
    }
    let mut statements = pg_query::split_with_parser(script).unwrap_or_else(|error| panic!("{script}: {error}"));
    let last = statements.pop().unwrap();
    for sql in statements {
        let answer = session.ask(sql, Protocol::Simple).await.unwrap();
        outcome(answer.error)
            .map_err(|[code, message, hint]| [format!("at \"{}\": {code}", sql.trim()), message, hint])?;
    }
    let answer = match line {
        Some(line) => session.copy_in(last, [line.as_bytes(), b"\n"].into_iter()).await,
        None => session.ask(last, Protocol::Simple).await,
    };
    outcome(answer.unwrap().error)
}

async fn start_up(cluster: &Cluster, version: u32, parameter: &str) -> Outcome {
    let url = url::Url::parse(cluster.url()).unwrap();
    let mut stream = tokio::net::TcpStream::connect((url.host_str().unwrap(), url.port().unwrap())).await.unwrap();
    let body = format!("user\0postgres\0{}\0\0", parameter.replace('=', "\0"));
    let packet = [&(body.len() as u32 + 8).to_be_bytes(), &(version << 16).to_be_bytes(), body.as_bytes()].concat();
    stream.write_all(&packet).await.unwrap();
    let (tag, length) = (stream.read_u8().await.unwrap(), stream.read_u32().await.unwrap());
    let mut reply = vec![0; length as usize - 4];
    stream.read_exact(&mut reply).await.unwrap();
    let error = howdah_common::error::Diagnostic::parse(&reply);
    if tag == b'E' { Err(b"CMH".map(|field| error.get(field).unwrap_or_default().into())) } else { Ok(()) }
}

/// The words of an example's cell say how to send the code in it.
async fn run(cluster: &Cluster, cell: &str) -> Outcome {
    let mut session = cluster.connect().await;
    let outcome = match cell.split('`').collect::<Vec<_>>()[..] {
        ["", script, ""] => run_script(&mut session, script, None).await,
        ["", script, " with the line ", line, ""] => run_script(&mut session, script, Some(line)).await,
        ["", first, ", and once connections have run short ", second, ""] => {
            session.execute(first).await;
            let mut rivals = Vec::new();
            for _ in 0..CONNECTIONS {
                rivals.push_mut(cluster.connect().await).execute(first).await;
            }
            run_script(&mut session, second, None).await
        }
        ["At start-up: ", parameter, ""] => start_up(cluster, 3, parameter).await,
        ["At start-up, protocol version ", version, ""] => start_up(cluster, version.parse().unwrap(), "a=b").await,
        ["With a portal ", portal, " bound: ", sql, ""] => {
            session.execute("BEGIN").await;
            let mut bind = BytesMut::new();
            frontend::parse("", "TABLE orders", [], &mut bind).unwrap();
            let no_value = |(), _: &mut BytesMut| unreachable!();
            frontend::bind(portal, "", [], [], no_value, [], &mut bind).ok().unwrap();
            frontend::sync(&mut bind);
            session.send(&bind).await.unwrap();
            while session.receive_frame().await.unwrap()[0] != b'Z' {}
            outcome(session.ask(sql, Protocol::Simple).await.unwrap().error)
        }
        ["With a snapshot from a function: ", script, ""] => {
            let mut exporter = cluster.connect().await;
            let export = "BEGIN; CREATE FUNCTION pg_temp.export() RETURNS text RETURN pg_export_snapshot(); SELECT pg_temp.export()";
            run_script(&mut session, &script.replace('…', &exporter.value(export).await), None).await
        }
        ["Over gRPC: ", sql, ""] => {
            let mut client = howdah_client::Client::connect(cluster.url()).await.unwrap();
            client.execute_script(sql).await.map(drop).map_err(|error| {
                let error = error.diagnostic().unwrap().clone();
                [error.sqlstate, error.message, error.hint.unwrap_or_default()]
            })
        }
        _ => panic!("{PAGE}: the example {cell} must be SQL in backquotes, or have one of the forms in {}", file!()),
    };
    session.execute("ROLLBACK").await;
    outcome
}

#[tokio::test]
async fn each_example_is_refused_with_its_message_and_a_hint() {
    let options = ClusterOptions { pg_settings: vec![format!("max_connections={CONNECTIONS}")], ..Default::default() };
    let (page, cluster) = (page(), Cluster::start_with(options).await);
    let tables = page.split_once("```sql").and_then(|(_, rest)| rest.split_once("```")).unwrap().0;
    cluster.connect().await.execute(tables).await;
    let mut faults = Vec::new();
    for (pattern, cell) in entries(&page).into_iter().filter(|(_, cell)| !EXCUSES.iter().any(|it| cell.starts_with(it)))
    {
        let fault = match run(&cluster, &cell).await {
            Err([code, message, hint]) if code == "0A000" && fits(&message, pattern) && !hint.is_empty() => continue,
            Err([code, message, hint]) => format!("it fails with {code}: {message} (hint: {hint})"),
            Ok(()) => "it succeeds".into(),
        };
        faults.push(format!("| {pattern} | {cell} |\n{fault}"));
    }
    assert!(faults.is_empty(), "Give these rows of {PAGE} an example that is refused so:\n\n{}\n", faults.join("\n\n"));
}
