//! The folders in `workloads/`. Each has `schema.sql`, `distribute.sql`, `load.sql` and pgbench scripts.

use anyhow::Context;
use pg_query::NodeEnum;
use std::path::{Path, PathBuf};

pub struct Workload {
    pub name: String,
    pub scripts: Vec<Script>,
    directory: PathBuf,
}

pub struct Script {
    /// `workload/script`
    pub name: String,
    pub path: PathBuf,
}

impl Workload {
    /// The workloads with the scripts that `chosen` names, or with all if it is empty.
    pub fn choose(chosen: &[String]) -> anyhow::Result<Vec<Workload>> {
        let directories = entries(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/workloads")))?;
        let mut workloads = directories.into_iter().map(Workload::at).collect::<anyhow::Result<Vec<_>>>()?;
        let known: Vec<_> = workloads.iter().flat_map(|workload| &workload.scripts).map(|s| s.name.as_str()).collect();
        if let Some(unknown) = chosen.iter().find(|choice| !known.iter().any(|script| covers(choice, script))) {
            anyhow::bail!("there is no workload {unknown:?}; there are {}", known.join(", "));
        }
        for workload in &mut workloads {
            workload.scripts.retain(|script| chosen.is_empty() || chosen.iter().any(|c| covers(c, &script.name)));
        }
        workloads.retain(|workload| !workload.scripts.is_empty());
        Ok(workloads)
    }

    pub fn read(&self, file: &str) -> anyhow::Result<String> {
        std::fs::read_to_string(self.directory.join(file)).with_context(|| format!("cannot read {}/{file}", self.name))
    }

    /// The tables that `schema.sql` creates.
    pub fn tables(&self) -> anyhow::Result<Vec<String>> {
        let parsed = pg_query::parse(&self.read("schema.sql")?, pg_query::ParserOptions::default())?;
        let tables = parsed.protobuf.stmts.into_iter().filter_map(|statement| match statement.stmt?.node? {
            NodeEnum::CreateStmt(create) => Some(create.relation?.relname),
            _ => None,
        });
        Ok(tables.collect())
    }

    fn at(directory: PathBuf) -> anyhow::Result<Workload> {
        let name = stem(&directory);
        let paths = entries(&directory)?.into_iter().filter(|path| path.extension().is_some_and(|e| e == "pgbench"));
        let scripts = paths.map(|path| Script { name: format!("{name}/{}", stem(&path)), path }).collect();
        Ok(Workload { name, scripts, directory })
    }
}

fn covers(choice: &str, script: &str) -> bool {
    Path::new(script).starts_with(choice)
}

fn entries(directory: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths =
        std::fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    paths.sort();
    Ok(paths)
}

fn stem(path: &Path) -> String {
    path.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}
