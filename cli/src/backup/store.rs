//! How a command names a store. No key is ever an argument, which the process list would show.

use anyhow::{Context, ensure};
use howdah_backup::{Archive, api};
use howdah_client::backups::{Keys, Store};

#[derive(clap::Args)]
#[command(next_help_heading = "For a bucket, whose keys are AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")]
#[group(requires = "store", multiple = true)]
pub struct BucketOptions {
    /// The URL of an S3-compatible server other than Amazon's [default: AWS_ENDPOINT_URL]
    #[arg(long, value_name = "URL")]
    endpoint: Option<String>,
    /// [default: AWS_REGION, else us-east-1]
    #[arg(long)]
    region: Option<String>,
    /// Send no keys: each machine finds its own, in its environment or from its cloud's metadata service
    #[arg(long)]
    machine_credentials: bool,
}

impl BucketOptions {
    pub fn store(self, location: &str) -> anyhow::Result<Store> {
        let BucketOptions { endpoint, region, machine_credentials } = self;
        if !location.contains("://") {
            let path = std::path::absolute(location).context("the store's path is not valid")?;
            let location = path.components().collect::<std::path::PathBuf>().into_os_string().into_string().ok();
            let location = location.context("the store's path is not UTF-8")?;
            return Ok(Store { location, endpoint, region, keys: None, machine_credentials });
        }
        let keys =
            variable("AWS_ACCESS_KEY_ID").zip(variable("AWS_SECRET_ACCESS_KEY")).filter(|_| !machine_credentials);
        ensure!(
            keys.is_some() || machine_credentials || !location.starts_with("s3://"),
            "a bucket needs AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY in the environment, or --machine-credentials"
        );
        Ok(Store {
            location: location.into(),
            endpoint: endpoint.or_else(|| variable("AWS_ENDPOINT_URL")),
            region: region.or_else(|| variable("AWS_REGION")),
            keys: keys.map(|(access_key_id, secret_access_key)| Keys {
                access_key_id,
                secret_access_key,
                session_token: variable("AWS_SESSION_TOKEN"),
            }),
            machine_credentials,
        })
    }

    pub async fn open(self, location: &str) -> anyhow::Result<Archive> {
        Archive::open(&api::access(self.store(location)?)?).await
    }
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
