//! Carries the state from a restore point into a new cluster.
//!
//! A restore leaves it in each coordinator's directory as a **seed**. The leader writes that to the log before anything
//! else, so the new cluster may have any number of coordinators, and one that joins later learns it like any command.

use crate::state::{Applied, Command, Request, State};
use crate::{CatalogNode, FORMAT};
use anyhow::{Context, ensure};
use howdah_common::catalog::{Catalog, Secret};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::files;
use howdah_common::group::Group;
use howdah_common::roster::Standing;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use tokio::sync::OnceCell;

const SEED_FILE: &str = "restored-catalog.json";

/// The whole state at one place in the log.
#[derive(Serialize, Deserialize)]
pub struct Export {
    format: u32,
    state: State,
}

impl Export {
    pub fn catalog(&self) -> &Catalog {
        &self.state.catalog
    }

    /// Without the store's keys, or anything else by which a restored cluster would act on its source.
    pub fn to_json(mut self) -> serde_json::Result<String> {
        self.state.recent.clear();
        let catalog = Arc::make_mut(&mut self.state.catalog);
        catalog.backups = Default::default();
        (catalog.roster.coordinators, catalog.roster.former_coordinators) = Default::default();
        // A restore point does not cover those that are joining or leaving.
        for group in Vec::from_iter(catalog.groups.keys().copied().filter(|&group| !catalog.is_serving(group))) {
            catalog.groups.remove(&group);
            catalog.roster.standings.insert(group, Standing::Removed);
        }
        for group in catalog.groups.values_mut() {
            let (platform, system_id) = (std::mem::take(&mut group.platform), group.system_id);
            *group = Group { platform, system_id, ..Group::default() };
        }
        serde_json::to_string(&self)
    }

    /// The state of a cluster that is restored to the point with this marker.
    ///
    /// Its key follows from the source's and the marker. So nodes that are restored apart agree on it, and a worker of the
    /// source, or of another point, is refused.
    pub fn restored(json: &str, marker: &str) -> anyhow::Result<Export> {
        let mut export = Export::parse(json)?;
        let catalog = Arc::make_mut(&mut export.state.catalog);
        catalog.cluster_key =
            Secret(hex::encode(Sha256::new().chain_update(&catalog.cluster_key.0).chain_update(marker).finalize()));
        Ok(export)
    }

    pub fn sow(&self, directory: &Path) -> anyhow::Result<()> {
        std::fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        files::write_private(&directory.join(SEED_FILE), serde_json::to_vec(self)?)
    }

    fn parse(json: &str) -> anyhow::Result<Export> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let Version { format } = serde_json::from_str(json).context("cannot understand the catalog")?;
        ensure!(
            format == FORMAT,
            "the catalog has format {format}, and this version of Howdah reads only format {FORMAT}"
        );
        serde_json::from_str(json).context("cannot understand the catalog")
    }
}

pub(crate) struct Seed {
    path: PathBuf,
    planted: OnceCell<()>,
}

impl Seed {
    pub(crate) fn in_directory(directory: &Path) -> anyhow::Result<Arc<Seed>> {
        let seed = Seed { path: directory.join(SEED_FILE), planted: OnceCell::new() };
        seed.read()?;
        Ok(Arc::new(seed))
    }

    fn read(&self) -> anyhow::Result<Option<Export>> {
        let export = files::read_if_present(&self.path)?.as_deref().map(Export::parse).transpose();
        export.with_context(|| format!("cannot use {}", self.path.display()))
    }
}

impl CatalogNode {
    /// It has every write that any coordinator finished before this call.
    pub async fn export(&self) -> SqlResult<Export> {
        self.refresh().await?;
        let state = self.raft.with_state_machine(|machine| Box::pin(std::future::ready(machine.state().clone()))).await;
        Ok(Export { format: FORMAT, state: state.map_err(|error| SqlError::CatalogUnavailable(error.to_string()))? })
    }

    /// Comes before all that a leader serves.
    pub(crate) async fn plant_seed(&self) -> anyhow::Result<()> {
        let plant = async || {
            if let Some(Export { state, .. }) = self.seed.read()? {
                self.raft
                    .client_write(Request { id: rand::random(), command: Command::Restore(Box::new(state)) })
                    .await?;
                files::remove_if_present(&self.seed.path)?;
            }
            anyhow::Ok(())
        };
        self.seed.planted.get_or_try_init(plant).await.copied()
    }
}

/// Only a cluster that no worker has joined takes a seed. Later leaders offer theirs too.
pub fn apply(state: &mut State, seed: State) -> Applied {
    if state.catalog.cluster_key.0.is_empty() {
        *state = seed;
    }
    Applied::Recorded
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::groups::{Arrival, GroupRejected};
    use crate::state::{Outcome, Rejected};
    use howdah_common::ids::GroupId;

    fn run(state: &mut State, command: Command) -> Outcome {
        state.apply(Request { id: rand::random(), command })
    }

    fn register(state: &mut State, name: &str, system_id: u64) -> Outcome {
        let (address, key) = (format!("{name}:7002"), Secret(format!("key {system_id}")));
        let arrival = Arrival { group: GroupId::HOME, name: name.into(), address, key, ..Arrival::default() };
        run(state, Command::Register(Arrival { system_id: Some(system_id), ..arrival }))
    }

    #[test]
    fn a_restored_catalog_forgets_the_sources_workers_and_takes_only_restored_ones() {
        let mut source = State::default();
        register(&mut source, "old", 7).unwrap();
        let json = Export { format: FORMAT, state: source }.to_json().unwrap();
        assert!(!json.contains("old:7002"));
        let seed = |marker| Command::Restore(Box::new(Export::restored(&json, marker).unwrap().state));
        let key = |marker| Export::restored(&json, marker).unwrap().catalog().cluster_key.clone();
        assert!(key("a") != key("b") && key("a").0 != "key 7");

        let mut state = State::default();
        run(&mut state, seed("a")).unwrap();
        assert_eq!(register(&mut state, "new", 8), Err(Rejected::Group(GroupRejected::NotRestored(GroupId::HOME))));
        register(&mut state, "new", 7).unwrap();
        run(&mut state, seed("b")).unwrap();
        assert_eq!(
            (&state.catalog.cluster_key, state.catalog.groups[&GroupId::HOME].name.as_str()),
            (&key("a"), "new")
        );
    }
}
