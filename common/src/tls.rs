//! Mutual TLS between daemons.

mod authority;

pub use authority::Authority;

use anyhow::Context;
use std::path::Path;
use std::time::Duration;
use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity, Server, ServerTlsConfig};

/// Every node certificate carries this name, so a daemon keeps its identity when its address changes.
pub const NODE_NAME: &str = "node.howdah";
pub const AUTHORITY_FILE: &str = "ca.crt";
pub const CERTIFICATE_FILE: &str = "node.crt";
pub const KEY_FILE: &str = "node.key";

/// Tasks have their own flow control, so HTTP/2's must never be what holds a shared stream back.
const WINDOW: u32 = 64 << 20;
const PING_INTERVAL: Duration = Duration::from_secs(2);
const PING_TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// A daemon's certificate and key, and the authority that it trusts, in PEM.
#[derive(Clone)]
pub struct NodeIdentity {
    pub authority: Vec<u8>,
    pub certificate: Vec<u8>,
    pub key: Vec<u8>,
}

impl NodeIdentity {
    pub fn load(directory: &Path) -> anyhow::Result<Self> {
        let read = |name| {
            let path = directory.join(name);
            std::fs::read(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        Ok(NodeIdentity {
            authority: read(AUTHORITY_FILE)?,
            certificate: read(CERTIFICATE_FILE)?,
            key: read(KEY_FILE)?,
        })
    }

    /// A gRPC server that admits only other daemons of this cluster.
    pub fn server(&self) -> anyhow::Result<Server> {
        let tls = ServerTlsConfig::new().identity(self.identity()).client_ca_root(self.authority());
        Ok(Server::builder()
            .tls_config(tls.timeout(PING_TIMEOUT))?
            .tcp_nodelay(true)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .http2_keepalive_interval(Some(PING_INTERVAL))
            .http2_keepalive_timeout(Some(PING_TIMEOUT)))
    }

    /// The way to another daemon at `host:port`.
    pub fn endpoint(&self, address: &str) -> anyhow::Result<Endpoint> {
        let tls =
            ClientTlsConfig::new().domain_name(NODE_NAME).identity(self.identity()).ca_certificate(self.authority());
        Ok(Endpoint::from_shared(format!("https://{address}"))
            .with_context(|| format!("{address:?} is not a host and port"))?
            // No other timeout covers a peer that accepts the connection and then says nothing.
            .tls_config(tls.timeout(PING_TIMEOUT))?
            .tcp_nodelay(true)
            .connect_timeout(CONNECT_TIMEOUT)
            .initial_stream_window_size(WINDOW)
            .initial_connection_window_size(WINDOW)
            .http2_keep_alive_interval(PING_INTERVAL)
            .keep_alive_timeout(PING_TIMEOUT))
    }

    fn identity(&self) -> Identity {
        Identity::from_pem(&self.certificate, &self.key)
    }

    fn authority(&self) -> Certificate {
        Certificate::from_pem(&self.authority)
    }
}
