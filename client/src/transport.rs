//! The connection to a coordinator, which signs every call.

use crate::config::{Config, Security};
use crate::error::root_cause;
use crate::tls::Verifier;
use crate::{Error, Result};
use howdah_proto::query::metadata;
use std::sync::Arc;
use std::time::Duration;
use tonic::metadata::{BinaryMetadataKey, BinaryMetadataValue};
use tonic::service::Interceptor;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::{Channel, ClientTlsConfig, Endpoint};
use tonic::{Request, Status};

/// How far the rows of a stream may run ahead of their reader.
const STREAM_WINDOW: u32 = 2 << 20;
/// Larger, so that an unread stream leaves room for admin calls.
const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const PING_INTERVAL: Duration = Duration::from_secs(30);

pub(crate) type Transport = InterceptedService<Channel, Credentials>;

#[derive(Clone)]
pub(crate) struct Credentials(Vec<(BinaryMetadataKey, BinaryMetadataValue)>);

impl Credentials {
    fn new(config: &Config) -> Self {
        let entry = |(key, text): (&str, &String)| {
            let key = format!("{key}-bin").parse().expect("the keys are valid header names");
            let mut value = BinaryMetadataValue::from_bytes(text.as_bytes());
            value.set_sensitive(true);
            (key, value)
        };
        let texts = [
            (metadata::ROLE, &config.role),
            (metadata::PASSWORD, &config.password),
            (metadata::DATABASE, &config.database),
            (metadata::OPTIONS, &config.options),
        ];
        Credentials(texts.map(entry).into())
    }
}

impl Interceptor for Credentials {
    fn call(&mut self, mut request: Request<()>) -> std::result::Result<Request<()>, Status> {
        for (key, value) in &self.0 {
            request.metadata_mut().insert_bin(key, value.clone());
        }
        Ok(request)
    }
}

/// Connects to `url` and runs `open` on the connection, both within the URL's `connect_timeout`.
pub(crate) async fn connect<T>(url: &str, open: impl AsyncFnOnce(Transport) -> Result<T>) -> Result<T> {
    let config = Config::parse(url, |name| std::env::var(name).ok())?;
    let attempt = async {
        let channel = endpoint(&config)?.connect().await.map_err(|error| Error::Disconnected(root_cause(&error)))?;
        open(InterceptedService::new(channel, Credentials::new(&config))).await
    };
    let cause = match tokio::time::timeout(config.connect_timeout, attempt).await {
        Ok(Err(Error::Disconnected(cause))) => cause,
        Ok(result) => return result,
        Err(_) => format!("no answer within {} s", config.connect_timeout.as_secs()),
    };
    Err(Error::Connect { address: config.address(), cause })
}

fn endpoint(config: &Config) -> Result<Endpoint> {
    let bad_host = |_| Error::Config(format!("{:?} is not a host name or address", config.host));
    let endpoint = if config.security == Security::Plaintext {
        Endpoint::from_shared(format!("http://{}", config.address()))
    } else {
        let tls = ClientTlsConfig::new().domain_name(config.host.trim_matches(['[', ']']));
        let verifier = Arc::new(Verifier::new(config)?);
        Endpoint::from_shared(format!("https://{}", config.address()))
            .and_then(|endpoint| endpoint.tls_config_with_verifier(tls, verifier))
    };
    Ok(endpoint
        .map_err(bad_host)?
        .tcp_nodelay(true)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .http2_keep_alive_interval(PING_INTERVAL))
}
