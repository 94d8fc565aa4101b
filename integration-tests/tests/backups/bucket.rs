//! A backup in a real S3-compatible server on loopback, over HTTPS, restored node by node.

use super::{assert_balanced, assert_fails, backup, command, files, finish, restore, succeed, text, without_fsync};
use howdah_backup::{Archive, api};
use howdah_client::backups::{Keys, Store};
use howdah_common::port::ReservedPort;
use howdah_common::{process, tls};
use howdah_integration_tests::load::Workload;
use howdah_integration_tests::workloads::Bank;
use howdah_integration_tests::{Cluster, ClusterOptions, eventually};
use std::fs;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use tempfile::TempDir;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};

const KEY_ID: &str = "HOWDAHTESTKEY";
const SECRET: &str = "fixed-secret-of-the-tests";
const STORE: &str = "s3://backups/shop";

struct Minio {
    server: Child,
    address: String,
    /// It leads there through TLS, with a certificate of [`Minio::authority`].
    endpoint: String,
    data: TempDir,
    _port: ReservedPort,
}

impl Minio {
    async fn start() -> Minio {
        let (data, port) = (tempfile::tempdir().unwrap(), ReservedPort::any().unwrap());
        let objects = data.path().join("objects");
        fs::create_dir_all(objects.join("backups")).unwrap();
        let address = format!("127.0.0.1:{}", port.number());
        let mut command = Command::new(Minio::program());
        command.args(["server", "--quiet", "--address", &address]).arg(objects).env_clear().stdout(Stdio::null());
        command.envs([("MINIO_ROOT_USER", KEY_ID), ("MINIO_ROOT_PASSWORD", SECRET)]).env("HOME", data.path());
        command.envs([("MINIO_BROWSER", "off"), ("MINIO_UPDATE", "off"), ("MINIO_CI_CD", "on")]);
        // SAFETY: between fork and exec the closure makes one system call and allocates nothing.
        unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(process::Signal::SIGKILL)?)) };
        let server = command.spawn().expect("cannot run minio, which deploy/test installs");
        let endpoint = add_tls(address.clone(), &data.path().join("tls")).await;
        Minio { server, address, endpoint, data, _port: port }
    }

    fn authority(&self) -> String {
        text(&self.data.path().join("tls").join(tls::AUTHORITY_FILE)).into()
    }

    /// Where `deploy/dependencies.sh` puts it, or else on `PATH`.
    fn program() -> PathBuf {
        let cache = std::env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or(std::env::home_dir().map(|home| home.join(".cache")));
        let mut places = cache.into_iter().chain(["/opt".into()]).map(|place| place.join("howdah-minio/bin/minio"));
        places.find(|program| program.exists()).unwrap_or("minio".into())
    }

    fn reached_by(&self, mut command: Command, secret: &str) -> Command {
        command
            .args(["--endpoint", &self.endpoint])
            .env("SSL_CERT_FILE", self.authority())
            .env("AWS_ACCESS_KEY_ID", KEY_ID)
            .env("AWS_SECRET_ACCESS_KEY", secret);
        command
    }
}

impl Drop for Minio {
    fn drop(&mut self) {
        self.server.kill().and_then(|()| self.server.wait()).ok();
    }
}

/// Returns the URL of a relay to `address`.
#[allow(deprecated, reason = "ring is the only provider that is built")]
async fn add_tls(address: String, directory: &Path) -> String {
    tls::Authority::load_or_create(directory).unwrap().issue(directory, "store", &["127.0.0.1"]).unwrap();
    let certificate = CertificateDer::from_pem_file(directory.join(tls::CERTIFICATE_FILE)).unwrap();
    let key = PrivateKeyDer::from_pem_file(directory.join(tls::KEY_FILE)).unwrap();
    let config = ServerConfig::builder().with_no_client_auth().with_single_cert(vec![certificate], key).unwrap();
    let (acceptor, listener) = (TlsAcceptor::from(Arc::new(config)), TcpListener::bind("127.0.0.1:0").await.unwrap());
    let url = format!("https://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((client, _)) = listener.accept().await {
            let (handshake, server) = (acceptor.accept(client), TcpStream::connect(address.clone()));
            tokio::spawn(async move { copy_bidirectional(&mut handshake.await?, &mut server.await?).await });
        }
    });
    url
}

fn shows_key(bytes: &[u8]) -> bool {
    [KEY_ID, SECRET].iter().any(|key| memchr::memmem::find(bytes, key.as_bytes()).is_some())
}

#[tokio::test]
async fn a_bucket_restores_node_by_node_and_its_keys_show_nowhere() {
    let minio = Minio::start().await;
    let authority = &*minio.authority();
    let environment =
        [("HOWDAH_LOG", "debug,openraft=off,h2=off"), ("NO_PROXY", "127.0.0.1"), ("SSL_CERT_FILE", authority)];
    let environment = environment.map(|(name, value)| (name.into(), value.into())).into();
    let source = Cluster::start_with(ClusterOptions { environment, ..without_fsync() }).await;
    Bank::default().set_up(&source).await;
    eventually("the server is ready", async || {
        let (_, said) = finish(minio.reached_by(command(&["backup", "list", "--from", STORE]), SECRET)).await;
        anyhow::ensure!(said.contains("holds no backup"), said);
        Ok(())
    })
    .await;

    let mut distrustful = minio.reached_by(command(&["backup", "list", "--from", STORE]), SECRET);
    let stranger = minio.data.path().join("stranger");
    tls::Authority::load_or_create(&stranger).unwrap();
    distrustful.env("SSL_CERT_FILE", stranger.join(tls::AUTHORITY_FILE));
    assert_fails(distrustful, 1, "certificate").await;
    assert_fails(backup(&source, &["--to", STORE, "--endpoint", &minio.endpoint]), 1, "AWS_ACCESS_KEY_ID").await;
    let (status, said) = finish(minio.reached_by(backup(&source, &["--to", STORE]), "another-secret")).await;
    assert!(status == 1 && said.contains("403") && !shows_key(said.as_bytes()), "{said}");
    succeed(minio.reached_by(backup(&source, &["--to", STORE]), SECRET)).await;
    source.connect().await.execute("CREATE TABLE later AS SELECT 7 k").await;
    succeed(backup(&source, &["point", "release"])).await;
    succeed(backup(&source, &["verify"])).await;

    assert!(!shows_key(succeed(backup(&source, &["status", "--json"])).await.as_bytes()));
    let postgres_logs =
        source.worker_names().into_iter().map(|worker| source.directory().join(worker).join("postgres.log"));
    for log in files(&source.directory().join("logs")).into_iter().chain(postgres_logs) {
        assert!(!shows_key(&fs::read(&log).unwrap()), "{}", log.display());
    }
    for (pid, file) in source.pids().into_iter().flat_map(|pid| [(pid, "cmdline"), (pid, "environ")]) {
        assert!(!shows_key(&process::read(pid, file).unwrap_or_default()));
    }
    let keys = Keys { access_key_id: KEY_ID.into(), secret_access_key: SECRET.into(), session_token: None };
    let endpoint = Some(format!("http://{}", minio.address));
    let store = Store { location: STORE.into(), endpoint, keys: Some(keys), ..Store::default() };
    let archive = Archive::open(&api::access(store).unwrap()).await.unwrap();
    for path in [archive.list("points").await.unwrap(), archive.list("groups/1").await.unwrap()].concat() {
        assert!(!shows_key(&archive.read(&path).await.unwrap()), "{path}");
    }

    // `howdah up` serves only to start the daemons, on directories that were each restored alone.
    let scratch = tempfile::tempdir().unwrap();
    let directory = scratch.path().join("cluster");
    let node = |path: &Path, arguments: &[&str]| minio.reached_by(restore(STORE, path, arguments), SECRET);
    assert_fails(node(&directory, &["--group=1"]), 2, "--point").await;
    assert_fails(node(&directory, &["--group=3", "--point=release"]), 1, "no group 3").await;
    for (name, role) in [("coordinator-1", "--coordinator"), ("worker-1", "--group=1"), ("worker-2", "--group=2")] {
        succeed(node(&directory.join(name), &[role, "--point=release"])).await;
    }
    for file in ["cluster.json", "password"] {
        fs::copy(source.directory().join(file), directory.join(file)).unwrap();
    }
    let copy = Cluster::start_in(scratch, without_fsync()).await;
    assert_balanced(&copy).await;
    copy.connect().await.execute("UPDATE accounts SET balance = 0").await;
    assert_eq!(copy.connect().await.value("TABLE later").await, "7");
    assert_eq!(Bank::default().check(&source).await, [""; 0]);
}
