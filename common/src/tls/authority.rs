//! A certificate authority for clusters that bring none of their own.

use super::{AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, NODE_NAME};
use anyhow::Context;
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use time::{Duration, OffsetDateTime};

const AUTHORITY_KEY_FILE: &str = "ca.key";
const AUTHORITY_NAME: &str = "Howdah cluster authority";
const AUTHORITY_VALIDITY: Duration = Duration::days(3650);
/// The longest that Apple's TLS clients accept for a server.
const NODE_VALIDITY: Duration = Duration::days(825);
const CLOCK_SKEW: Duration = Duration::days(1);
const PRIVATE: u32 = 0o600;
const PUBLIC: u32 = 0o644;

pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
}

impl Authority {
    /// Reads `ca.crt` and `ca.key` in `directory`, making them first if there is no certificate.
    pub fn load_or_create(directory: &Path) -> anyhow::Result<Self> {
        if !directory.join(AUTHORITY_FILE).exists() {
            let key = KeyPair::generate()?;
            // The certificate goes last: once it exists, so does its key.
            write(directory, AUTHORITY_KEY_FILE, &key.serialize_pem(), PRIVATE)?;
            write(directory, AUTHORITY_FILE, &authority_params().self_signed(&key)?.pem(), PUBLIC)?;
        }
        let read = |name| {
            let path = directory.join(name);
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let key = KeyPair::from_pem(&read(AUTHORITY_KEY_FILE)?)
            .with_context(|| format!("{} is not a private key", directory.join(AUTHORITY_KEY_FILE).display()))?;
        Ok(Authority { certificate: read(AUTHORITY_FILE)?, issuer: Issuer::new(authority_params(), key) })
    }

    /// Writes what [`NodeIdentity::load`](super::NodeIdentity::load) reads, replacing any earlier certificate.
    /// `hosts` are the names and IP addresses by which SQL clients know the node.
    pub fn issue(&self, node_directory: &Path, name: &str, hosts: &[&str]) -> anyhow::Result<()> {
        let names: Vec<_> = [NODE_NAME].iter().chain(hosts).map(|host| host.to_string()).collect();
        let mut params = params(name, NODE_VALIDITY);
        params.subject_alt_names = CertificateParams::new(names)
            .with_context(|| format!("{hosts:?} are not all host names or IP addresses"))?
            .subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &self.issuer)?;
        write(node_directory, AUTHORITY_FILE, &self.certificate, PUBLIC)?;
        write(node_directory, KEY_FILE, &key.serialize_pem(), PRIVATE)?;
        write(node_directory, CERTIFICATE_FILE, &certificate.pem(), PUBLIC)
    }
}

fn authority_params() -> CertificateParams {
    let mut params = params(AUTHORITY_NAME, AUTHORITY_VALIDITY);
    params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn params(name: &str, validity: Duration) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = OffsetDateTime::now_utc() - CLOCK_SKEW;
    params.not_after = params.not_before + validity;
    params
}

/// Replaces a file in one step, so that a crash leaves no half of it.
fn write(directory: &Path, name: &str, text: &str, mode: u32) -> anyhow::Result<()> {
    let (draft, path) = (directory.join(format!("{name}.new")), directory.join(name));
    let attempt = || {
        std::fs::create_dir_all(directory)?;
        let mut file = std::fs::File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        std::fs::rename(&draft, &path)
    };
    attempt().with_context(|| format!("cannot write {}", path.display()))
}
