//! The folders in `workloads/`. Each has `schema.sql`, `distribute.sql`, `load.sql`, and pgbench scripts,
//! queries or moves. TPC-H's rows and queries are generated.

use anyhow::Context;
use howdah_integration_tests::tpch;
use pg_query::NodeEnum;
use std::path::{Path, PathBuf};

const TPCH: &str = "tpch";

pub struct Workload {
    pub name: String,
    pub scripts: Vec<Script>,
    pub queries: Vec<Query>,
    /// psql scripts. A drain moves all that the peer has, so they run only when they are named in full.
    pub moves: Vec<Query>,
    directory: PathBuf,
    scale: f64,
}

pub struct Script {
    /// `workload/script`
    pub name: String,
    pub path: PathBuf,
}

pub struct Query {
    /// `workload/query`
    pub name: String,
    pub sql: String,
}

impl Workload {
    /// The workloads with the scripts and queries that `chosen` names, or with all if it is empty.
    pub fn choose(chosen: &[String], scale: f64) -> anyhow::Result<Vec<Workload>> {
        let directories = entries(Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/workloads")))?;
        let mut workloads =
            directories.into_iter().map(|it| Workload::at(it, scale)).collect::<anyhow::Result<Vec<_>>>()?;
        let known: Vec<_> = workloads.iter().flat_map(Workload::names).collect();
        if let Some(unknown) = chosen.iter().find(|choice| !known.iter().any(|script| covers(choice, script))) {
            anyhow::bail!("there is no workload {unknown:?}; there are {}", known.join(", "));
        }
        let is_chosen = |name: &str| chosen.is_empty() || chosen.iter().any(|choice| covers(choice, name));
        for workload in &mut workloads {
            workload.scripts.retain(|script| is_chosen(&script.name));
            workload.queries.retain(|query| is_chosen(&query.name));
            workload.moves.retain(|script| chosen.contains(&script.name));
        }
        workloads.retain(|workload| workload.names().next().is_some());
        Ok(workloads)
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        let others = self.queries.iter().chain(&self.moves).map(|query| &*query.name);
        self.scripts.iter().map(|script| &*script.name).chain(others)
    }

    /// The pgbench script that a move's first line names.
    pub fn load_during(&self, script: &Query) -> Option<PathBuf> {
        Some(self.directory.join(script.sql.lines().next()?.strip_prefix("-- During ")?))
    }

    /// The psql scripts that fill its tables, each with its name. They may read files that this writes into `folder`.
    pub fn loading(&self, folder: &Path) -> anyhow::Result<Vec<(&'static str, String)>> {
        if self.name != TPCH {
            return Ok(vec![("load", self.read("load.sql")?)]);
        }
        Ok(vec![("COPY", tpch::generate(self.scale, folder)?), ("index, analyse", self.read("after_load.sql")?)])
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

    fn at(directory: PathBuf, scale: f64) -> anyhow::Result<Workload> {
        let name = stem(&directory);
        let (mut scripts, mut queries, mut moves) = (Vec::new(), Vec::new(), Vec::new());
        for path in entries(&directory)? {
            let name = format!("{name}/{}", stem(&path));
            match path.extension().and_then(|extension| extension.to_str()) {
                Some("pgbench") => scripts.push(Script { name, path }),
                Some("query") => queries.push(Query { name, sql: std::fs::read_to_string(path)? }),
                Some("move") => moves.push(Query { name, sql: std::fs::read_to_string(path)? }),
                _ => {}
            }
        }
        if name == TPCH {
            let numbered = tpch::queries(scale).into_iter().zip(1..);
            queries.extend(numbered.map(|(sql, number)| Query { name: format!("{name}/q{number}"), sql }));
        }
        Ok(Workload { name, scripts, queries, moves, directory, scale })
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
