//! TLS towards clients, with the node's own certificate.

use howdah_common::tls::NodeIdentity;
use pgwire::api::auth::sasl::scram::ScramServerAuth;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use std::sync::Arc;
use tokio_rustls::TlsAcceptor;

pub const HTTP2: &[u8] = b"h2";
const POSTGRESQL: &[u8] = b"postgresql";

pub struct ClientTls {
    /// For a client that opens with a handshake, which must name its protocol.
    pub direct: TlsAcceptor,
    /// For a client that has sent an `SSLRequest`.
    pub requested: TlsAcceptor,
    /// Binds a login to the certificate.
    pub scram: ScramServerAuth,
}

impl ClientTls {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is the provider that tonic is built with")]
    pub fn new(identity: &NodeIdentity) -> anyhow::Result<Self> {
        let chain = CertificateDer::pem_slice_iter(&identity.certificate).collect::<Result<_, _>>()?;
        let config = ServerConfig::builder_with_provider(Arc::new(rustls::crypto::ring::default_provider()))
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, PrivateKeyDer::from_pem_slice(&identity.key)?)?;
        let acceptor = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
            TlsAcceptor::from(Arc::new(config))
        };
        let mut scram = ScramServerAuth::new();
        if let Err(error) = scram.configure_certificate(&identity.certificate) {
            tracing::warn!("this node's certificate does not allow channel binding: {error}");
        }
        Ok(ClientTls { direct: acceptor(&[POSTGRESQL, HTTP2]), requested: acceptor(&[POSTGRESQL]), scram })
    }
}
