//! Runs PostgreSQL's dump and restore programs against the worker's own server.

use crate::postgres::admin::OPTIONS;
use crate::postgres::supervisor::{Programs, Supervisor};
use anyhow::{Context, ensure};
use howdah_common::catalog::ShardSchema;
use std::collections::HashSet;
use std::io::Write;
use std::path::PathBuf;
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

impl Archive {
    /// What is in the database, in order, but for `hidden`.
    pub fn objects(&self, hidden: &[String]) -> Vec<Entry<'_>> {
        let hidden: HashSet<_> = hidden.iter().map(String::as_str).collect();
        self.entries().filter(|entry| !entry.describes_database() && !hidden.contains(entry.object)).collect()
    }

    fn entries(&self) -> impl Iterator<Item = Entry<'_>> {
        self.contents.lines().filter_map(Entry::parse)
    }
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
        let entries: Vec<_> = archive.entries().filter(Entry::describes_database).collect();
        self.restore(archive, from, "--create", &entries).await
    }

    pub async fn fill_database(&self, archive: &Archive, database: &str, entries: &[Entry<'_>]) -> anyhow::Result<()> {
        self.restore(archive, database, "--no-tablespaces", entries).await
    }

    async fn restore(
        &self,
        archive: &Archive,
        database: &str,
        option: &str,
        entries: &[Entry<'_>],
    ) -> anyhow::Result<()> {
        let list = file_with(Vec::from_iter(entries.iter().map(|entry| entry.line)).join("\n").as_bytes())?;
        let (list, file) = (list.path().to_string_lossy(), archive.file.path().to_string_lossy());
        // An empty name stands for PGDATABASE. A given one could be taken for a connection string.
        let arguments = ["--dbname", "", "--exit-on-error", option, "--use-list", &list, &file];
        self.run("pg_restore", Some(database), &arguments).await.map(drop)
    }

    async fn run(&self, program: &str, database: Option<&str>, arguments: &[&str]) -> anyhow::Result<Vec<u8>> {
        let path = self.programs.path(program);
        let mut command = Command::from(Programs::command(&path));
        command.args(arguments).kill_on_drop(true);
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
pub struct Entry<'a> {
    line: &'a str,
    /// The ids of its catalog and of itself.
    pub object: &'a str,
    description: &'a str,
}

impl Entry<'_> {
    fn parse(line: &str) -> Option<Entry<'_>> {
        let (number, rest) = line.split_once("; ")?;
        let (second_space, _) = rest.match_indices(' ').nth(1).filter(|_| number.parse::<u32>().is_ok())?;
        Some(Entry { line, object: &rest[..second_space], description: &rest[second_space + 1..] })
    }

    fn describes_database(&self) -> bool {
        let starts = ["DATABASE ", "ACL - DATABASE ", "COMMENT - DATABASE ", "SECURITY LABEL - DATABASE "];
        starts.iter().any(|start| self.description.starts_with(start))
    }
}
