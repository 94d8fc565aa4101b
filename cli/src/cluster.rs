//! How the admin commands find a running cluster.

use anyhow::Context;
use howdah_client::Admin;
use std::path::{Path, PathBuf};

const URL_VARIABLE: &str = "HOWDAH_URL";
const DEFAULT_DIRECTORY: &str = "howdah-data";

#[derive(clap::Args)]
pub struct Cluster {
    /// A superuser's postgresql:// URL. To keep its password out of the process list, set HOWDAH_URL or PGPASSWORD
    url: Option<String>,
    /// The directory of a cluster that `howdah up` runs [default: howdah-data, unless HOWDAH_URL is set]
    #[arg(long, conflicts_with = "url")]
    dir: Option<PathBuf>,
}

/// For the commands that look at one database.
#[derive(clap::Args)]
pub struct Database {
    #[command(flatten)]
    cluster: Cluster,
    /// A database other than the URL's
    #[arg(long)]
    database: Option<String>,
}

impl Cluster {
    pub async fn connect(self) -> anyhow::Result<Admin> {
        Ok(Admin::connect(&self.url()?).await?)
    }

    pub fn url(self) -> anyhow::Result<String> {
        match (self.url, self.dir, std::env::var(URL_VARIABLE).ok().filter(|url| !url.is_empty())) {
            (Some(url), _, _) | (None, None, Some(url)) => Ok(url),
            (None, directory, _) => local_url(&directory.unwrap_or_else(|| DEFAULT_DIRECTORY.into())),
        }
    }
}

impl Database {
    pub async fn connect(self) -> anyhow::Result<Admin> {
        let Some(database) = self.database else { return self.cluster.connect().await };
        let mut url = url::Url::parse(&self.cluster.url()?).context("the URL is not valid")?;
        url.path_segments_mut().ok().context("the URL has no host")?.clear().push(&database);
        Ok(Admin::connect(url.as_str()).await?)
    }
}

fn local_url(directory: &Path) -> anyhow::Result<String> {
    #[derive(serde::Deserialize)]
    struct Process {
        sql_url: Option<String>,
    }
    let file = directory.join("processes.json");
    let unusable = || format!("give a URL, set {URL_VARIABLE} or use --dir; cannot use {}", file.display());
    let text = std::fs::read(&file).with_context(unusable)?;
    let processes: Vec<Process> = serde_json::from_slice(&text).with_context(unusable)?;
    processes.into_iter().find_map(|process| process.sql_url).context("it lists no coordinator").with_context(unusable)
}
