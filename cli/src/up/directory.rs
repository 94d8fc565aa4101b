//! The files of a local cluster.

use super::layout::workers;
use anyhow::{Context, bail, ensure};
use howdah_common::files;
use howdah_common::group::MOST_STANDBYS;
use howdah_common::tls::Authority;
use howdah_worker::roster;
use rand::distr::{Alphanumeric, SampleString};
use serde::{Deserialize, Serialize};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

const FORMAT: u64 = 1;
const DEFAULT_SIZE: Size = Size { workers: 2, coordinators: 1, standbys: 0, removed_groups: 0 };
const PASSWORD_LENGTH: usize = 24;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    /// The highest group's number. Some groups may have been removed.
    pub workers: u32,
    pub coordinators: u32,
    /// In each group.
    pub standbys: u32,
    /// A restored cluster has gaps where its source had removed groups. The lowest bit stands for group 1.
    #[serde(default)]
    pub removed_groups: u64,
}

impl Size {
    pub fn groups(self) -> impl Iterator<Item = u32> {
        let is_present = move |group: &u32| self.removed_groups.unbounded_shr(group - 1) & 1 == 0;
        (1..).filter(is_present).take(self.workers as usize)
    }
}

#[derive(Serialize)]
struct Manifest {
    format: u64,
    #[serde(flatten)]
    size: Size,
}

/// A directory that no other `howdah up` uses for as long as this value lives.
pub struct ClusterDirectory {
    path: PathBuf,
    /// The size of the cluster that is already here.
    stored: Option<Size>,
    _lock: File,
}

impl ClusterDirectory {
    pub fn open(path: &Path) -> anyhow::Result<ClusterDirectory> {
        fs::create_dir_all(path).with_context(|| format!("cannot create the directory {}", path.display()))?;
        let path = path.canonicalize()?;
        let lock = files::lock(&path.join("up.lock"))?
            .with_context(|| format!("another `howdah up` is already running in {}", path.display()))?;
        let mut directory = ClusterDirectory { path, stored: None, _lock: lock };
        let manifest = directory.manifest();
        directory.stored = files::read_if_present(&manifest)?
            .map(|text| parse_manifest(&text).with_context(|| format!("cannot use {}", manifest.display())))
            .transpose()?;
        Ok(directory)
    }

    /// An existing cluster keeps its size, but may get more workers and standbys.
    pub fn size(&self, workers: Option<u32>, coordinators: Option<u32>, standbys: Option<u32>) -> anyhow::Result<Size> {
        let choose = |flag, asked: Option<u32>, count: fn(Size) -> u32| match (asked, self.stored.map(count)) {
            (Some(asked), Some(stored)) if asked != stored => bail!(
                "the cluster in {} was made with --{flag} {stored}, not {asked}; leave the option out, or use another --dir",
                self.path.display()
            ),
            (asked, stored) => Ok(asked.or(stored).unwrap_or(count(DEFAULT_SIZE))),
        };
        Ok(Size {
            workers: match self.stored.zip(workers) {
                Some((stored, asked)) => self.grown(stored, asked)?,
                None => choose("workers", workers, |size| size.workers)?,
            },
            coordinators: choose("coordinators", coordinators, |size| size.coordinators)?,
            removed_groups: self.stored.map_or(0, |stored| stored.removed_groups),
            standbys: match standbys {
                Some(more) if self.stored.is_some_and(|stored| stored.standbys < more) => more,
                _ => choose("standbys", standbys, |size| size.standbys)?,
            },
        })
    }

    /// The highest group's number once there are so many groups. No number is used twice.
    fn grown(&self, stored: Size, asked: u32) -> anyhow::Result<u32> {
        let present = (1..=stored.workers).filter(|&group| !self.was_removed(group, stored)).count() as u32;
        let added = asked.checked_sub(present).with_context(|| {
            format!(
                "the cluster in {} has --workers {present}, not {asked}; remove workers with `howdah nodes` while it runs",
                self.path.display()
            )
        })?;
        let mut unused = (stored.workers + 1..=super::MOST_WORKERS as u32).filter(|&it| !self.was_removed(it, stored));
        let last = added.checked_sub(1).map_or(Some(stored.workers), |skipped| unused.nth(skipped as usize));
        last.with_context(|| format!("`howdah up` has only the group numbers up to {}", super::MOST_WORKERS))
    }

    pub fn was_removed(&self, group: u32, size: Size) -> bool {
        let mut members = workers(Size { workers: group, ..size }).filter(|(own, ..)| *own == group);
        members.any(|(.., name)| roster::was_removed(&self.data(&name)))
    }

    /// Whether this run adds workers to a cluster that was here.
    pub fn grows_to(&self, size: Size) -> bool {
        self.stored.is_some_and(|stored| stored.workers < size.workers)
    }

    /// Writes what the daemons need. Their certificates are new on each run, and so never expire unnoticed.
    pub fn prepare<'a>(&self, size: Size, names: impl Iterator<Item = &'a str>) -> anyhow::Result<()> {
        if self.stored != Some(size) {
            files::write_private(&self.manifest(), serde_json::to_string(&Manifest { format: FORMAT, size })? + "\n")?;
        }
        fs::create_dir_all(self.logs()).with_context(|| format!("cannot create {}", self.logs().display()))?;
        let authority = Authority::load_or_create(&self.path.join("tls"))?;
        for name in names {
            authority.issue(&self.tls(name), name, &["localhost", "127.0.0.1"])?;
        }
        Ok(())
    }

    /// The superuser's password, made on the first call for a new cluster.
    pub fn password(&self) -> anyhow::Result<String> {
        let file = self.password_file();
        if let Some(text) = files::read_if_present(&file)? {
            return Ok(text.lines().next().unwrap_or_default().to_owned());
        }
        ensure!(self.is_new(), "{} is missing; put the superuser's password back there", file.display());
        let password = Alphanumeric.sample_string(&mut rand::rng(), PASSWORD_LENGTH);
        files::write_private(&file, format!("{password}\n"))?;
        Ok(password)
    }

    /// Whether there was no cluster here when this run began.
    pub fn is_new(&self) -> bool {
        self.stored.is_none()
    }

    pub fn password_file(&self) -> PathBuf {
        self.path.join("password")
    }

    pub fn processes_file(&self) -> PathBuf {
        self.path.join("processes.json")
    }

    pub fn data(&self, daemon: &str) -> PathBuf {
        self.path.join(daemon)
    }

    pub fn tls(&self, daemon: &str) -> PathBuf {
        self.path.join("tls").join(daemon)
    }

    pub fn log(&self, daemon: &str) -> PathBuf {
        self.logs().join(format!("{daemon}.log"))
    }

    pub fn logs(&self) -> PathBuf {
        self.path.join("logs")
    }

    fn manifest(&self) -> PathBuf {
        self.path.join("cluster.json")
    }
}

fn parse_manifest(text: &str) -> anyhow::Result<Size> {
    let manifest: serde_json::Value = serde_json::from_str(text)?;
    ensure!(manifest["format"] == FORMAT, "it has format {}, and this version reads {FORMAT}", manifest["format"]);
    let size: Size = serde_json::from_value(manifest)?;
    let possible = (1..=super::MOST_WORKERS).contains(&size.workers.into()) && [1, 3, 5].contains(&size.coordinators);
    ensure!(possible, "no cluster has {} workers and {} coordinators", size.workers, size.coordinators);
    ensure!(size.standbys <= MOST_STANDBYS, "no group has {} standbys", size.standbys);
    Ok(size)
}
