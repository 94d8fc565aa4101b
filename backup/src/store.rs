//! Reads and writes objects, on a thread of its own so that a daemon's tasks never wait for a transfer.

use anyhow::{Context, anyhow, bail};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt};
use howdah_common::backups::{Credentials, Location, StoreAccess};
use howdah_common::files;
use object_store::aws::AmazonS3Builder;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::prefix::PrefixStore;
use object_store::{ClientOptions, ObjectStore, ObjectStoreExt, RetryConfig};
use std::sync::{Arc, LazyLock};
use std::time::Duration;
use tokio::runtime::{Builder, Runtime};
use tokio_util::task::AbortOnDropHandle;

/// Enough for one part on a slow link.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// Few, so that an outage soon shows in the status. The daemons then try again for ever.
const RETRIES: usize = 3;

static RUNTIME: LazyLock<std::io::Result<Runtime>> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).thread_name("archive").enable_all().build());

#[derive(Clone)]
pub struct Store {
    objects: Arc<dyn ObjectStore>,
    access: Arc<StoreAccess>,
}

impl Store {
    pub async fn open(access: &StoreAccess) -> anyhow::Result<Store> {
        let access = Arc::new(access.clone());
        let shared = access.clone();
        let objects = blocking(move || connect(&shared)).await?;
        Ok(Store { objects: objects.map_err(|error| explain(&access, "open", &error))?, access })
    }

    pub fn location(&self) -> &Location {
        &self.access.location
    }

    pub async fn put(&self, path: &str, bytes: Bytes) -> anyhow::Result<()> {
        let (objects, path) = (self.objects.clone(), Path::from(path));
        self.run("write to", async move { objects.put(&path, bytes.into()).await.map(drop) }).await
    }

    pub async fn get(&self, path: &str) -> anyhow::Result<Option<Bytes>> {
        let (objects, path) = (self.objects.clone(), Path::from(path));
        let get = async move {
            match objects.get(&path).await {
                Err(object_store::Error::NotFound { .. }) => Ok(None),
                found => found?.bytes().await.map(Some),
            }
        };
        self.run("read from", get).await
    }

    /// The paths of up to `limit` objects below a folder, at any depth and in no order.
    pub async fn list(&self, folder: &str, limit: usize) -> anyhow::Result<Vec<String>> {
        let (objects, folder) = (self.objects.clone(), Path::from(folder));
        let list =
            async move { objects.list(Some(&folder)).take(limit).map_ok(|it| it.location.into()).try_collect().await };
        self.run("list", list).await
    }

    pub async fn is_empty(&self) -> anyhow::Result<bool> {
        let Location::Folder(path) = self.location().clone() else { return Ok(self.list("", 1).await?.is_empty()) };
        Ok(blocking(move || files::names_in(&path)).await??.is_empty())
    }

    pub async fn delete(&self, paths: Vec<String>) -> anyhow::Result<()> {
        let objects = self.objects.clone();
        let delete = async move {
            let mut outcomes = objects.delete_stream(futures::stream::iter(paths).map(|path| Ok(path.into())).boxed());
            while let Some(outcome) = outcomes.next().await {
                if !matches!(outcome, Err(object_store::Error::NotFound { .. })) {
                    outcome?;
                }
            }
            Ok(())
        };
        self.run("delete from", delete).await
    }

    async fn run<T: Send + 'static>(
        &self,
        verb: &str,
        work: impl Future<Output = object_store::Result<T>> + Send + 'static,
    ) -> anyhow::Result<T> {
        AbortOnDropHandle::new(runtime()?.spawn(work))
            .await?
            .map_err(|error| explain(&self.access, verb, &error.into()))
    }
}

fn runtime() -> anyhow::Result<&'static Runtime> {
    RUNTIME.as_ref().map_err(|error| anyhow!("cannot start a thread: {error}"))
}

/// For work on a folder. One that is remote may hang, which must use up none of the daemon's own threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> anyhow::Result<T> {
    Ok(runtime()?.spawn_blocking(work).await?)
}

#[allow(deprecated, reason = "ring lacks post-quantum key exchange, but is the provider that tonic is built with")]
fn connect(access: &StoreAccess) -> anyhow::Result<Arc<dyn ObjectStore>> {
    let (name, prefix, endpoint, region) = match &access.location {
        Location::Folder(path) => {
            return Ok(Arc::new(LocalFileSystem::new_with_prefix(path)?.with_fsync(true).with_automatic_cleanup(true)));
        }
        Location::Bucket { name, prefix, endpoint, region } => (name, prefix, endpoint, region),
    };
    let mut builder = match &access.credentials {
        // Without keys the library would ask a cloud's metadata service.
        Credentials::None => bail!("a bucket needs an access key and its secret, or leave to use each machine's own"),
        Credentials::Machine => AmazonS3Builder::from_env(),
        Credentials::Keys { id, secret, session_token } => {
            let builder = AmazonS3Builder::new().with_access_key_id(&id.0).with_secret_access_key(&secret.0);
            session_token.iter().fold(builder, |builder, token| builder.with_token(&token.0))
        }
    };
    if let Some(endpoint) = endpoint {
        builder = builder.with_endpoint(endpoint);
    }
    if let Some(region) = region {
        builder = builder.with_region(region);
    }
    rustls::crypto::ring::default_provider().install_default().ok();
    let is_plain = endpoint.as_ref().is_some_and(|endpoint| endpoint.starts_with("http://"));
    let options = ClientOptions::new().with_timeout(REQUEST_TIMEOUT).with_allow_http(is_plain);
    // A machine that needs no authorities may have none, and loading them would then fail.
    let options = options.with_no_system_certificates(is_plain && access.credentials != Credentials::Machine);
    let retry = RetryConfig { max_retries: RETRIES, ..RetryConfig::default() };
    let bucket = builder.with_bucket_name(name).with_client_options(options).with_retry(retry).build()?;
    Ok(Arc::new(PrefixStore::new(bucket, Path::parse(prefix).context("its path is not valid")?)))
}

/// A store that refuses a request may quote it, keys and all.
fn explain(access: &StoreAccess, verb: &str, error: &anyhow::Error) -> anyhow::Error {
    let (mut text, root) = (error.to_string(), error.root_cause().to_string());
    if verb == "open" {
        text = root;
    } else if !text.contains(&root) {
        text = format!("{text}: {root}");
    }
    if let Credentials::Keys { id, secret, session_token } = &access.credentials {
        for hidden in session_token.iter().chain([secret, id]) {
            text = text.replace(&hidden.0, "(hidden)");
        }
    }
    // Amazon also quotes it in hexadecimal.
    let text = text.split("</Message>").next().unwrap_or_default().replace('\n', " ");
    anyhow!("cannot {verb} {}: {text}", access.location)
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_common::catalog::Secret;

    #[test]
    fn an_error_shows_no_key() {
        let secret = |text: &str| Secret(text.into());
        let credentials = Credentials::Keys { id: secret("AKIA1"), secret: secret("s3cr3t"), session_token: None };
        let access = StoreAccess { location: Location::Folder("/b".into()), credentials };
        let reply = anyhow!("<Message>AKIA1 is not s3cr3t</Message><CanonicalRequestBytes>41 4b");
        assert_eq!(explain(&access, "list", &reply).to_string(), "cannot list /b: <Message>(hidden) is not (hidden)");
    }
}
