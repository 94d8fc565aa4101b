//! Runs PostgreSQL's dump and restore programs against the worker's own server.

use crate::postgres::admin::OPTIONS;
use crate::postgres::supervisor::{Programs, Supervisor};
use anyhow::{Context, ensure};
use howdah_common::catalog::ShardSchema;
use std::io::Write;
use std::path::PathBuf;
use std::process::Stdio;
use tempfile::NamedTempFile;
use tokio::process::Command;

/// Shorter than `deadlock_timeout`, so that a dump gives way to DDL before PostgreSQL picks a victim.
const LOCK_PATIENCE: &str = "--lock-wait-timeout=800";

pub struct Tools {
    programs: Programs,
    socket_directory: PathBuf,
    port: u16,
}

/// A dump of one database's schema, and its table of contents.
pub struct Archive {
    file: NamedTempFile,
    contents: String,
}

impl Tools {
    pub fn of(supervisor: &Supervisor) -> Tools {
        let socket_directory = supervisor.socket_directory().to_owned();
        Tools { programs: supervisor.programs().clone(), socket_directory, port: supervisor.port() }
    }

    /// Without passwords: clients log in against the home group alone.
    pub async fn dump_roles(&self) -> anyhow::Result<Vec<u8>> {
        self.run("pg_dumpall", None, &["--roles-only", "--no-role-passwords", "--encoding=UTF8"]).await
    }

    pub async fn dump_schema(&self, database: &str) -> anyhow::Result<Vec<u8>> {
        let shards = format!("--exclude-schema={}*", ShardSchema::PREFIX);
        let what = ["--schema-only", "--exclude-schema=howdah", &shards, "--no-publications", "--no-subscriptions"];
        self.run("pg_dump", Some(database), &[&what[..], &["--format=custom", LOCK_PATIENCE]].concat()).await
    }

    pub async fn open(&self, dump: &[u8]) -> anyhow::Result<Archive> {
        let file = file_with(dump)?;
        let contents = self.run("pg_restore", None, &["--list", "--create", &file.path().to_string_lossy()]).await?;
        Ok(Archive { file, contents: String::from_utf8(contents)? })
    }

    /// Makes the archive's database, empty, with its settings and privileges.
    pub async fn create_database(&self, archive: &Archive, from: &str) -> anyhow::Result<()> {
        self.restore(archive, from, "--create", |entry| entry.describes_database()).await
    }

    /// `hidden` lists objects to leave out, each as the ids of its catalog and of itself.
    pub async fn fill_database(&self, archive: &Archive, database: &str, hidden: &[String]) -> anyhow::Result<()> {
        let hidden: std::collections::HashSet<_> = hidden.iter().map(String::as_str).collect();
        let is_wanted = |entry: &Entry| !entry.describes_database() && !hidden.contains(entry.object);
        self.restore(archive, database, "--no-tablespaces", is_wanted).await
    }

    async fn restore(
        &self,
        archive: &Archive,
        database: &str,
        option: &str,
        is_wanted: impl Fn(&Entry) -> bool,
    ) -> anyhow::Result<()> {
        let lines = archive.contents.lines().filter(|line| Entry::parse(line).is_some_and(|entry| is_wanted(&entry)));
        let list = file_with(Vec::from_iter(lines).join("\n").as_bytes())?;
        let (list, file) = (list.path().to_string_lossy(), archive.file.path().to_string_lossy());
        // An empty name stands for PGDATABASE. A given one could be taken for a connection string.
        let arguments = ["--dbname", "", "--exit-on-error", option, "--use-list", &list, &file];
        self.run("pg_restore", Some(database), &arguments).await.map(drop)
    }

    async fn run(&self, program: &str, database: Option<&str>, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        let path = self.programs.path(program);
        let mut command = Command::new(&path);
        command.args(arguments).stdin(Stdio::null()).kill_on_drop(true);
        for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"PG")) {
            command.env_remove(name);
        }
        command.env("PGHOST", &self.socket_directory).env("PGPORT", self.port.to_string()).env("PGUSER", "postgres");
        command.env("PGOPTIONS", OPTIONS).envs(database.map(|database| ("PGDATABASE", database)));
        let output = command.output().await.with_context(|| format!("cannot run {}", path.display()))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(output.stdout)
    }
}

fn file_with(contents: &[u8]) -> anyhow::Result<NamedTempFile> {
    let mut file = NamedTempFile::new().context("cannot make a temporary file")?;
    file.write_all(contents).context("cannot write a temporary file")?;
    Ok(file)
}

/// A line of a table of contents, such as `3836; 2620 17246 TRIGGER public orders audit postgres`.
struct Entry<'a> {
    object: &'a str,
    description: &'a str,
}

impl Entry<'_> {
    fn parse(line: &str) -> Option<Entry<'_>> {
        let (number, rest) = line.split_once("; ")?;
        let (second_space, _) = rest.match_indices(' ').nth(1).filter(|_| number.parse::<u32>().is_ok())?;
        Some(Entry { object: &rest[..second_space], description: &rest[second_space + 1..] })
    }

    fn describes_database(&self) -> bool {
        let starts = ["DATABASE ", "ACL - DATABASE ", "COMMENT - DATABASE ", "SECURITY LABEL - DATABASE "];
        starts.iter().any(|start| self.description.starts_with(start))
    }
}
