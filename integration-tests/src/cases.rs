//! The files in `cases/`: SQL whose results must equal one PostgreSQL's.

use crate::{Comparison, Difference};
use std::path::Path;

const SET_UP_FILES: [&str; 3] = ["schema.sql", "distribute.sql", "load.sql"];
const IN_FAILED_TRANSACTION: &str = "25P02";
const AUTOCOMMIT_MARK: &str = "[autocommit]";

/// A comment and the statements under it, one on each line.
#[derive(Debug)]
pub struct Case {
    /// `file.sql: comment`
    pub name: String,
    /// It runs outside a transaction, and so may leave things behind.
    pub autocommit: bool,
    statements: Vec<String>,
}

impl Case {
    /// Runs on a new session, up to the first difference.
    pub async fn run(&self, mut both: Comparison) -> Result<(), Difference> {
        let wrap = |sql| (!self.autocommit).then_some(sql);
        for sql in wrap("BEGIN").into_iter().chain(self.statements.iter().map(String::as_str)).chain(wrap("ROLLBACK")) {
            let error = both.compare(sql).await?.error;
            let is_ignored = error.is_some_and(|error| error.code == IN_FAILED_TRANSACTION);
            assert!(!is_ignored, "{}: an earlier error keeps this from being tested\n{sql}", self.name);
        }
        Ok(())
    }
}

pub fn all() -> Vec<Case> {
    let entries = std::fs::read_dir(directory()).expect("cannot list the cases");
    let mut files: Vec<_> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    files.retain(|file| file.ends_with(".sql") && !SET_UP_FILES.contains(&file.as_str()));
    files.sort();
    files.iter().flat_map(|file| parse(file, &read(file))).collect()
}

/// The names of the cases that Howdah still refuses.
pub fn refused() -> Vec<String> {
    read("refused.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')).map(str::to_owned).collect()
}

pub fn read(file: &str) -> String {
    std::fs::read_to_string(directory().join(file)).unwrap_or_else(|error| panic!("cannot read {file}: {error}"))
}

fn directory() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/cases"))
}

fn parse(file: &str, text: &str) -> Vec<Case> {
    let mut cases = Vec::new();
    for line in text.lines().map(str::trim).filter(|line| !line.is_empty()) {
        match line.strip_prefix("--") {
            Some(comment) => {
                let title = comment.strip_suffix(AUTOCOMMIT_MARK);
                let name = format!("{file}: {}", title.unwrap_or(comment).trim());
                cases.push(Case { name, autocommit: title.is_some(), statements: Vec::new() });
            }
            None => cases.last_mut().expect("a case starts with a comment").statements.push(line.to_owned()),
        }
    }
    if let Some(empty) = cases.iter().find(|case| case.statements.is_empty()) {
        panic!("{} has no statements", empty.name);
    }
    cases
}
