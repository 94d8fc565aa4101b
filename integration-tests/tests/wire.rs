//! Sends the same raw messages to a cluster and to one PostgreSQL, and compares all that comes back.

use bytes::{BufMut, BytesMut};
use howdah_common::error::{Diagnostic, field};
use howdah_common::frame::{self, Frame, backend, frontend};
use howdah_integration_tests::{Cluster, ClusterOptions, Connection, Twins, eventually};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

const SCHEMA: &str = "
    CREATE TABLE items (id int PRIMARY KEY, name text, price numeric(6, 2));
    SELECT create_distributed_table('items', 'id', shard_count => 4);
    INSERT INTO items SELECT id, 'item ' || id, id * 1.5 FROM generate_series(1, 10) AS id;
    CREATE FUNCTION noisy(id int) RETURNS int IMMUTABLE LANGUAGE plpgsql
        AS $$ BEGIN RAISE NOTICE 'saw %', id; RETURN id; END $$";
const END_MARK: &str = "end of the case";

/// Reads `\xNN` escapes.
fn unescape(text: &str) -> Vec<u8> {
    let mut parts = text.split("\\x");
    let mut bytes = parts.next().unwrap_or_default().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..2], 16).unwrap());
        bytes.extend(part[2..].bytes());
    }
    bytes
}

fn put_text(body: &mut BytesMut, text: &str) {
    body.put_slice(&unescape(if text == "-" { "" } else { text }));
    body.put_u8(0);
}

/// Writes the message that one line of `wire.txt` stands for.
fn encode(line: &str) -> BytesMut {
    let (command, rest) = line.split_once(' ').unwrap_or((line, ""));
    let (name, tail) = rest.split_once(' ').unwrap_or((rest, ""));
    let mut body = BytesMut::new();
    let tag = match command {
        "Query" | "CopyFail" => {
            put_text(&mut body, rest);
            if command == "Query" { frontend::QUERY } else { frontend::COPY_FAIL }
        }
        "Parse" => {
            [name, tail].iter().for_each(|text| put_text(&mut body, text));
            body.put_u16(0);
            frontend::PARSE
        }
        "Bind" | "BindBinary" => {
            let words: Vec<_> = rest.split(' ').collect();
            let one_format = [0, 1, 0, u8::from(command == "BindBinary")];
            words[..2].iter().for_each(|text| put_text(&mut body, text));
            body.put_slice(&one_format);
            body.put_u16(words.len() as u16 - 2);
            for &word in &words[2..] {
                frame::put_value(&mut body, (word != "NULL").then(|| unescape(word)).as_deref());
            }
            body.put_slice(&one_format);
            frontend::BIND
        }
        "Describe" | "Close" => {
            body.put_slice(name.as_bytes());
            put_text(&mut body, tail);
            if command == "Close" { frontend::CLOSE } else { frontend::DESCRIBE }
        }
        "Execute" => {
            put_text(&mut body, name);
            body.put_u32(tail.parse().unwrap_or(0));
            frontend::EXECUTE
        }
        "CopyData" => {
            body.put_slice(&unescape(rest));
            frontend::COPY_DATA
        }
        "CopyDone" => frontend::COPY_DONE,
        "Flush" => frontend::FLUSH,
        "Sync" => frontend::SYNC,
        "Raw" => {
            body.put_slice(&unescape(tail));
            name.as_bytes()[0]
        }
        _ => panic!("cannot understand {line:?}"),
    };
    let mut message = BytesMut::new();
    frame::write(&mut message, tag, |out| out.put_slice(&body));
    message
}

/// A reply, without the ids and source lines that two servers cannot share.
fn show(reply: Frame<'_>) -> String {
    let text = match reply.tag() {
        backend::ERROR | backend::NOTICE => {
            let fields = Diagnostic::parse(reply.body());
            let shown = [field::SEVERITY, field::CODE, field::MESSAGE, field::POSITION, field::SCHEMA];
            shown.map(|code| fields.get(code).unwrap_or_default()).join(" ")
        }
        backend::ROW_DESCRIPTION => {
            let (mut rest, mut text) = (&reply.body()[2..], String::new());
            while let Some(end) = rest.iter().position(|&byte| byte == 0) {
                let column = rest.split_off(..end + 19).unwrap();
                text += &format!("{} {:?} ", column[..end].escape_ascii(), &column[end + 7..]);
            }
            text
        }
        _ => reply.body().escape_ascii().to_string(),
    };
    format!("{} {text}", reply.tag() as char)
}

/// Adds replies to `transcript` up to one that `is_last` picks, or to the end of the connection.
async fn read_until(connection: &mut Connection, transcript: &mut Vec<String>, is_last: impl Fn(&str) -> bool) -> bool {
    while let Ok(reply) = connection.receive_frame().await {
        transcript.push(show(Frame(&reply)));
        if transcript.last().is_some_and(|shown| is_last(shown)) {
            return true;
        }
    }
    false
}

async fn transcript(url: &str, case: &str) -> Vec<String> {
    let mut connection = Connection::open(url).await.unwrap();
    let (mut unsent, mut transcript) = (BytesMut::new(), Vec::new());
    for line in case.lines().filter(|line| !line.starts_with('#')) {
        let Some(tag) = line.strip_prefix("await ") else {
            unsent.extend(encode(line));
            continue;
        };
        connection.send(&unsent.split()).await.unwrap();
        if !read_until(&mut connection, &mut transcript, |shown| shown.starts_with(tag)).await {
            return transcript;
        }
    }
    for line in ["Sync", "Query ROLLBACK", &format!("Query SELECT '{END_MARK}'")] {
        unsent.extend(encode(line));
    }
    connection.send(&unsent).await.unwrap();
    read_until(&mut connection, &mut transcript, |shown| shown.ends_with(END_MARK)).await;
    transcript
}

#[tokio::test]
async fn replies_are_postgresqls() {
    let twins = Twins::start().await;
    twins.connect().await.execute(SCHEMA).await;
    let mut differences = Vec::new();
    for case in include_str!("wire.txt").split("\n\n").skip(1) {
        let (ours, expected) =
            tokio::join!(transcript(twins.cluster.url(), case), transcript(twins.oracle.url(), case));
        if ours != expected {
            let same = ours.iter().zip(&expected).take_while(|(ours, expected)| ours == expected).count();
            let from_there = |replies: &[String]| replies[same..replies.len().min(same + 4)].join("\n    ");
            let (ours, expected) = (from_there(&ours), from_there(&expected));
            differences
                .push(format!("{case}\n  after {same} replies, Howdah:\n    {ours}\n  PostgreSQL:\n    {expected}"));
        }
    }
    assert!(differences.is_empty(), "{}", differences.join("\n\n"));
}

/// Returns when the coordinator at `url` has dealt with the request.
async fn cancel(url: &str, (process_id, secret): (i32, i32)) {
    let mut socket = TcpStream::connect(("127.0.0.1", url::Url::parse(url).unwrap().port().unwrap())).await.unwrap();
    let mut request = BytesMut::new();
    postgres_protocol::message::frontend::cancel_request(process_id, secret, &mut request);
    socket.write_all(&request).await.unwrap();
    assert_eq!(socket.read_to_end(&mut Vec::new()).await.unwrap(), 0);
}

#[tokio::test]
async fn any_coordinator_takes_a_cancel_with_the_right_key() {
    let cluster = Cluster::start_with(ClusterOptions { coordinators: 3, ..ClusterOptions::default() }).await;
    let mut connection = cluster.connect().await;
    connection.execute(SCHEMA).await;
    let key = connection.cancel_key();
    let mut workers = Vec::new();
    for name in cluster.worker_names() {
        workers.push(cluster.connect_behind(&name, "postgres").await.unwrap());
    }
    let mut is_sleeping = async || {
        let counts = workers
            .iter_mut()
            .map(|worker| worker.value("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"));
        futures::future::join_all(counts).await.iter().any(|count| count != "0")
    };
    for (url, filter) in cluster.coordinator_urls().iter().zip(["id = 1", "id = 2", "true"]) {
        connection.send(&encode(&format!("Query SELECT pg_sleep(600) FROM items WHERE {filter}"))).await.unwrap();
        eventually("the statement runs", async || is_sleeping().await.then_some(()).ok_or(anyhow::anyhow!("no"))).await;
        cancel(url, (key.0, key.1 ^ 1)).await;
        assert!(is_sleeping().await);

        cancel(url, key).await;
        let mut replies = Vec::new();
        read_until(&mut connection, &mut replies, |shown| shown == "Z I").await;
        assert!(replies.iter().any(|shown| shown.starts_with("E ERROR 57014")), "{replies:?}");
        eventually("every task ends", async || (!is_sleeping().await).then_some(()).ok_or(anyhow::anyhow!("no"))).await;

        // A cancel that finds nothing running is not kept for later.
        cancel(url, key).await;
        assert_eq!(connection.value("SELECT count(*) FROM items").await, "10");
    }
}
