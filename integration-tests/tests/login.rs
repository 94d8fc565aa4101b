//! Who gets in, and how: TLS, passwords and start-up packets.

use bytes::BytesMut;
use howdah_client::{Admin, Client};
use howdah_common::error::Diagnostic;
use howdah_common::frame::{self, backend};
use howdah_common::tls::{Authority, NODE_NAME, NodeIdentity};
use howdah_integration_tests::{Cluster, Connection, Failure, PATIENCE, Psql, Twins, url_as, url_of_database};
use howdah_proto::cluster::GroupsRequest;
use howdah_proto::cluster::cluster_client::ClusterClient;
use postgres_protocol::message::frontend;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore};
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint};

const PROTOCOL_3_0: u32 = 3 << 16;

fn authority_file(cluster: &Cluster) -> String {
    cluster.directory().join("tls/ca.crt").display().to_string()
}

fn sql_address(cluster: &Cluster) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, url::Url::parse(cluster.url()).unwrap().port().unwrap()).into()
}

/// A URL that reaches the cluster through a relay, which connects from this machine's own address off loopback.
async fn url_from_outside(cluster: &Cluster) -> String {
    let addresses =
        String::from_utf8(std::process::Command::new("hostname").arg("-I").output().unwrap().stdout).unwrap();
    let own: Ipv4Addr = addresses.split(' ').find_map(|word| word.parse().ok()).expect("no address but loopback");
    let (listener, target) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), sql_address(cluster));
    let mut url = url::Url::parse(cluster.url()).unwrap();
    url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
    tokio::spawn(async move {
        while let Ok((mut client, _)) = listener.accept().await {
            let socket = TcpSocket::new_v4().unwrap();
            socket.bind((own, 0).into()).unwrap();
            let mut server = socket.connect(target).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut client, &mut server).await });
        }
    });
    url.into()
}

fn packet(code: u32, body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32 + 8).to_be_bytes(), &code.to_be_bytes(), body].concat()
}

/// All that the coordinator says to `bytes` before it hangs up.
async fn answer_to(cluster: &Cluster, bytes: &[u8]) -> Vec<u8> {
    let mut socket = TcpStream::connect(sql_address(cluster)).await.unwrap();
    socket.write_all(bytes).await.unwrap();
    socket.shutdown().await.ok();
    let mut answer = Vec::new();
    // Hanging up on bytes that were never read is a reset.
    tokio::time::timeout(PATIENCE, socket.read_to_end(&mut answer)).await.expect("the connection stays open").ok();
    answer
}

async fn refusal(url: &str) -> (String, String) {
    let failure: Failure = Connection::open(url).await.err().expect("the login succeeded").downcast().unwrap();
    (failure.code, failure.message)
}

#[tokio::test]
async fn psql_and_the_sdk_verify_the_certificate_as_far_as_they_are_asked() {
    let cluster = Cluster::start().await;
    let (url, authority) = (cluster.url(), authority_file(&cluster));
    let stranger = tempfile::tempdir().unwrap();
    Authority::load_or_create(stranger.path()).unwrap();
    for (parameters, is_accepted) in [
        ("sslmode=disable".to_owned(), true),
        ("sslmode=require".to_owned(), true),
        (format!("sslmode=verify-ca&sslrootcert={authority}"), true),
        (format!("sslmode=verify-full&sslrootcert={authority}"), true),
        (format!("sslmode=verify-ca&sslrootcert={}/ca.crt", stranger.path().display()), false),
        ("sslmode=verify-full".to_owned(), false),
    ] {
        let url = format!("{url}?{parameters}");
        assert_eq!(Psql::run(&url, "SELECT 1").await.succeeded, is_accepted, "psql, {parameters}");
        assert_eq!(Client::connect(&url).await.is_ok(), is_accepted, "the SDK, {parameters}");
    }
    for binding in ["require", "disable"] {
        let url = format!("{url}?sslmode=require&channel_binding={binding}");
        assert_eq!(Psql::output(&url, "SELECT current_user").await, "postgres\n");
    }
}

#[tokio::test]
async fn a_certificate_for_another_host_passes_only_verify_ca() {
    let mut cluster = Cluster::start().await;
    cluster.kill("coordinator-1").await;
    let tls = cluster.directory().join("tls");
    Authority::load_or_create(&tls).unwrap().issue(&tls.join("coordinator-1"), "other", &["other.test"]).unwrap();
    cluster.restart("coordinator-1").await;

    let url = |mode| format!("{}?sslmode={mode}&sslrootcert={}", cluster.url(), authority_file(&cluster));
    Admin::connect(&url("verify-ca")).await.unwrap();
    let error = Admin::connect(&url("verify-full")).await.err().unwrap().to_string();
    assert!(error.contains("not valid for name"), "{error}");
}

#[tokio::test]
async fn tls_is_required_off_loopback() {
    let cluster = Cluster::start().await;
    let url = url_from_outside(&cluster).await;
    let (code, message) = refusal(&url).await;
    assert!(code == "28000" && message.contains("must use TLS"), "{code} {message}");
    assert_eq!(Client::connect(&url).await.err().unwrap().sqlstate(), Some("28000"));

    let url = format!("{url}?sslmode=verify-full&sslrootcert={}", authority_file(&cluster));
    assert_eq!(Psql::output(&url, "SELECT 1").await, "1\n");
    assert_eq!(Client::connect(&url).await.unwrap().execute("SELECT 1", &[]).await.unwrap(), 1);
}

#[tokio::test]
async fn logins_are_refused_as_postgresql_refuses_them() {
    let twins = Twins::start().await;
    let roles = "
        CREATE ROLE ann LOGIN PASSWORD 'right';
        CREATE ROLE barred SUPERUSER NOLOGIN PASSWORD 'right';
        CREATE ROLE expired LOGIN PASSWORD 'right' VALID UNTIL '2000-01-01';
        CREATE ROLE passwordless LOGIN;
        CREATE DATABASE private;
        REVOKE CONNECT ON DATABASE private FROM PUBLIC";
    twins.connect().await.execute(roles).await;
    for (role, password, database) in [
        ("ann", "wrong", "postgres"),
        ("ann", "wrong", "nowhere"),
        ("nobody", "right", "postgres"),
        ("barred", "right", "postgres"),
        ("barred", "wrong", "postgres"),
        ("expired", "right", "postgres"),
        ("passwordless", "right", "postgres"),
        ("ann", "right", "nowhere"),
        ("ann", "right", "private"),
    ] {
        let url = |url| url_of_database(&url_as(url, role, password), database);
        let (ours, expected) = (url(twins.cluster.url()), refusal(&url(twins.oracle.url())).await);
        assert_eq!(refusal(&ours).await, expected);
        let error = Client::connect(&ours).await.err().unwrap();
        assert_eq!(error.diagnostic().map(|error| (error.sqlstate.clone(), error.message.clone())), Some(expected));
        assert!(Admin::connect(&ours).await.unwrap().status().await.is_err(), "{role} may use the admin API");
    }
}

#[tokio::test]
async fn a_changed_password_counts_at_once() {
    let cluster = Cluster::start().await;
    let mut superuser = cluster.connect().await;
    let url = |password| url_as(cluster.url(), "Änn: a", password);
    superuser.execute(r#"CREATE ROLE "Änn: a" LOGIN PASSWORD 'ﬁrst'"#).await;
    assert_eq!(Psql::output(&url("ﬁrst"), "SELECT current_user").await, "Änn: a\n");
    Client::connect(&url("ﬁrst")).await.unwrap();

    superuser.execute(r#"ALTER ROLE "Änn: a" PASSWORD 'second'"#).await;
    assert_eq!(refusal(&url("ﬁrst")).await.0, "28P01");
    Connection::open(&url("second")).await.unwrap();
}

#[tokio::test]
async fn start_up_options_become_settings() {
    let cluster = Cluster::start().await;
    let url =
        format!("{}?application_name=my%20app&options=-c%20search_path%3Da,%5C%20b%20--work-mem%3D7MB", cluster.url());
    let sql = "SELECT concat_ws('|', current_setting('application_name'), current_setting('search_path'), current_setting('work_mem'))";
    assert_eq!(Psql::output(&url, sql).await, "my app|a, b|7MB\n");
    let row = Client::connect(&url).await.unwrap().query_one(sql, &[]).await.unwrap();
    assert_eq!(row.get::<&str>(0).unwrap(), "my app|a, b|7MB");

    cluster.connect().await.execute("CREATE ROLE ann LOGIN PASSWORD 'right'").await;
    let with_setting = |setting| format!("{}?options=-c%20{setting}", url_as(cluster.url(), "ann", "right"));
    assert_eq!(refusal(&with_setting("no_such_setting%3D1")).await.0, "42704");
    assert_eq!(refusal(&with_setting("session_replication_role%3Dreplica")).await.0, "42501");
}

#[tokio::test]
async fn bad_start_up_packets_get_an_error_and_harm_nobody() {
    let cluster = Cluster::start().await;
    let startup = packet(PROTOCOL_3_0, b"user\0postgres\0\0");
    for (bytes, code) in [
        (b"\0\x10\0\0".to_vec(), "08P01"),
        (b"\xff\xff\xff\xff".to_vec(), "08P01"),
        (b"\0\0\0\x03".to_vec(), "08P01"),
        (b"GET ".to_vec(), "08P01"),
        (packet(PROTOCOL_3_0, b"user\0postgres"), "08P01"),
        (packet(PROTOCOL_3_0, b"\0"), "28000"),
        (packet(2 << 16, b"\0"), "0A000"),
        (packet(PROTOCOL_3_0, b"user\0postgres\0replication\0true\0\0"), "0A000"),
        ([&startup[..], b"Q\0\0\0\x04"].concat(), "08P01"),
        ([&startup[..], b"p\x7f\0\0\0"].concat(), "08P01"),
        ([&startup[..], b"p\0\0\0\x19SCRAM-SHA-256\0\0\0\0\x03???"].concat(), "08P01"),
    ] {
        let answer = answer_to(&cluster, &bytes).await;
        let last = frame::frames(&answer).last().filter(|last| last.tag() == backend::ERROR);
        assert_eq!(Diagnostic::parse(last.expect("no error").body()).code(), code, "{}", bytes.escape_ascii());
    }
    assert_eq!(cluster.connect().await.value("SELECT 1").await, "1");
}

#[tokio::test]
async fn a_newer_protocol_is_negotiated_down_after_gss_is_declined() {
    let cluster = Cluster::start().await;
    let packets = [packet(1234 << 16 | 5680, b""), packet(PROTOCOL_3_0 + 2, b"user\0postgres\0_pq_.new\0on\0\0")];
    let expected = b"Nv\0\0\0\x15\0\x03\0\0\0\0\0\x01_pq_.new\0R\0\0\0\x17\0\0\0\x0aSCRAM-SHA-256\0\0";
    assert_eq!(
        answer_to(&cluster, &packets.concat()).await.escape_ascii().to_string(),
        expected.escape_ascii().to_string()
    );
}

#[tokio::test]
async fn plaintext_behind_an_ssl_request_is_never_taken_for_a_login() {
    const TLS_ALERT: u8 = 0x15;
    let cluster = Cluster::start().await;
    let mut bytes = BytesMut::new();
    frontend::ssl_request(&mut bytes);
    frontend::startup_message([("user", "postgres")], &mut bytes).unwrap();
    let answer = answer_to(&cluster, &bytes).await;
    assert!(matches!(answer[..], [b'S'] | [b'S', TLS_ALERT, ..]), "{}", answer.escape_ascii());
}

#[tokio::test]
#[allow(deprecated, reason = "ring is the only provider that is built")]
async fn a_direct_handshake_must_name_its_protocol() {
    let cluster = Cluster::start().await;
    let mut authorities = RootCertStore::empty();
    authorities.add(CertificateDer::from_pem_file(authority_file(&cluster)).unwrap()).unwrap();
    let config = ClientConfig::builder_with_provider(rustls::crypto::ring::default_provider().into());
    let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(authorities);
    let first_reply = async |protocols: &[&[u8]]| {
        let mut config = config.clone().with_no_client_auth();
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
        let socket = TcpStream::connect(sql_address(&cluster)).await?;
        let mut stream = TlsConnector::from(Arc::new(config)).connect(Ipv4Addr::LOCALHOST.into(), socket).await?;
        stream.write_all(&packet(PROTOCOL_3_0, b"user\0postgres\0\0")).await?;
        stream.read_u8().await
    };
    assert_eq!(first_reply(&[b"postgresql"]).await.unwrap(), backend::AUTHENTICATION);
    assert!(first_reply(&[]).await.is_err() && first_reply(&[b"http/1.1"]).await.is_err());
}

#[tokio::test]
async fn a_daemons_port_admits_only_node_certificates() {
    let cluster = Cluster::start().await;
    // A coordinator lists the groups only once they are fixed.
    cluster.connect().await.execute("CREATE TABLE t ()").await;
    let node = NodeIdentity::load(&cluster.directory().join("tls/worker-1")).unwrap();
    let scratch = tempfile::tempdir().unwrap();
    Authority::load_or_create(scratch.path()).unwrap().issue(&scratch.path().join("node"), "stranger", &[]).unwrap();
    let stranger = NodeIdentity::load(&scratch.path().join("node")).unwrap();
    let stranger = NodeIdentity { authority: node.authority.clone(), ..stranger };
    let anonymous =
        ClientTlsConfig::new().domain_name(NODE_NAME).ca_certificate(Certificate::from_pem(&node.authority));

    // A worker does not know this call, but says so only to a caller that it has let in.
    let is_admitted = async |endpoint: Endpoint| {
        let answer = ClusterClient::new(endpoint.connect_lazy()).groups(GroupsRequest::default()).await;
        answer.err().is_none_or(|status| status.code() == tonic::Code::Unimplemented)
    };
    for daemon in ["coordinator-1", "worker-2"] {
        let address = cluster.process(daemon).option("--listen");
        let endpoint = |scheme| Endpoint::from_shared(format!("{scheme}://{address}")).unwrap();
        assert!(is_admitted(node.endpoint(address).unwrap()).await);
        assert!(!is_admitted(stranger.endpoint(address).unwrap()).await);
        assert!(!is_admitted(endpoint("https").tls_config(anonymous.clone()).unwrap()).await);
        assert!(!is_admitted(endpoint("http")).await);
    }
}
