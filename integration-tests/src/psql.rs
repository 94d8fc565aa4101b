//! PostgreSQL's own clients.

use crate::PATIENCE;
use howdah_worker::postgres::supervisor::Programs;
use percent_encoding::percent_decode_str;
use std::path::Path;
use std::process::Stdio;
use std::sync::LazyLock;
use std::time::Duration;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

/// `psql`, `pgbench`, `pg_dump` or the like, with `options` and then `url`. The password stays off the command line.
pub fn client_program<'a>(program: &str, options: impl IntoIterator<Item = &'a str>, url: &str) -> Command {
    static PROGRAMS: LazyLock<Programs> = LazyLock::new(|| Programs::find(None, None).expect("no PostgreSQL"));
    let mut command = Command::new(PROGRAMS.path(program));
    let mut url = url::Url::parse(url).expect("not a URL");
    if let Some(password) = url.password() {
        command.env("PGPASSWORD", percent_decode_str(password).decode_utf8_lossy().as_ref());
    }
    url.set_password(None).ok();
    command.args(options).arg(url.as_str()).stdin(Stdio::null()).kill_on_drop(true);
    command
}

/// What `psql` made of a script. Rows are unaligned and have no header; errors show their SQLSTATE.
#[derive(Debug, PartialEq)]
pub struct Psql {
    pub succeeded: bool,
    pub stdout: String,
    pub stderr: String,
}

impl Psql {
    /// Feeds `script` to `psql`, which stops at the first error.
    pub async fn run(url: &str, script: impl AsRef<[u8]>) -> Psql {
        Psql::run_within(url, script, PATIENCE).await
    }

    pub async fn run_within(url: &str, script: impl AsRef<[u8]>, patience: Duration) -> Psql {
        let options = ["-XAtw", "--set=ON_ERROR_STOP=1", "--set=VERBOSITY=verbose", "--file=-"];
        let mut command = client_program("psql", options, url);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().expect("cannot run psql");
        let mut stdin = child.stdin.take().expect("piped");
        // psql stops reading at an error, which its output then explains.
        let feed = async move { stdin.write_all(script.as_ref()).await.ok() };
        let finished = tokio::time::timeout(patience, async { tokio::join!(feed, child.wait_with_output()).1 }).await;
        let output = finished.expect("psql did not finish in time").expect("cannot read from psql");
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Psql { succeeded: output.status.success(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
    }

    /// The output of a script that must succeed.
    pub async fn output(url: &str, script: impl AsRef<[u8]>) -> String {
        Psql::try_output(url, script).await.unwrap_or_else(|error| panic!("{error}"))
    }

    pub async fn try_output(url: &str, script: impl AsRef<[u8]>) -> anyhow::Result<String> {
        Psql::run(url, script).await.into_output()
    }

    pub fn into_output(self) -> anyhow::Result<String> {
        anyhow::ensure!(self.succeeded, "psql failed: {}", self.stderr.trim());
        Ok(self.stdout)
    }

    /// The line of a script after which `\copy` finds its files in `folder`.
    pub fn change_directory(folder: &Path) -> String {
        format!("\\cd '{}'\n", folder.to_string_lossy().replace('\\', "\\\\").replace('\'', "''"))
    }
}
