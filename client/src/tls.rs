//! Checks a coordinator's certificate as far as `sslmode` asks.

use crate::config::{Config, Security};
use crate::{Error, Result};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{DigitallySignedStruct, RootCertStore, SignatureScheme};

type Verdict<T> = std::result::Result<T, rustls::Error>;

#[derive(Debug)]
pub(crate) struct Verifier {
    /// `None` accepts any certificate.
    authorities: Option<RootCertStore>,
    checks_host: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is the provider that tonic is built with")]
    pub fn new(config: &Config) -> Result<Self> {
        let is_verified = config.security != Security::Unverified;
        Ok(Verifier {
            authorities: is_verified.then(|| authorities(config.root_certificate.as_deref())).transpose()?,
            checks_host: config.security == Security::VerifyHost,
            algorithms: rustls::crypto::ring::default_provider().signature_verification_algorithms,
        })
    }
}

fn authorities(file: Option<&str>) -> Result<RootCertStore> {
    let certificates = match file {
        Some(file) => CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .map_err(|error| Error::Config(format!("cannot read sslrootcert {file}: {error}")))?,
        None => rustls_native_certs::load_native_certs().certs,
    };
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates);
    if store.is_empty() {
        let source = file.unwrap_or("the system's store");
        return Err(Error::Config(format!("{source} holds no certificate; set sslrootcert to the cluster's ca.crt")));
    }
    Ok(store)
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        host: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if let Some(authorities) = &self.authorities {
            let parsed = ParsedCertificate::try_from(certificate)?;
            verify_server_cert_signed_by_trust_anchor(&parsed, authorities, intermediates, now, self.algorithms.all)?;
            if self.checks_host {
                verify_server_name(&parsed, host)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
