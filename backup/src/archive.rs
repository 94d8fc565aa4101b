//! Whose archive a store holds, and the seal on each of its objects.

use crate::point;
use crate::store::{Store, blocking};
use anyhow::{Context, bail, ensure};
use bytes::Bytes;
use howdah_common::backups::{Location, StoreAccess};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use tokio::task::spawn_blocking;

/// The version of the layout and of every object in it.
const FORMAT: u64 = 1;
const LABEL: &str = "archive.json";
/// No cluster has this id.
const NOBODY: u64 = 0;
const DIGEST_BYTES: usize = 32;

/// Something is missing from the archive or altered in it, as against the store being out of reach.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
#[error("{0}")]
pub struct Damage(pub String);

impl Damage {
    pub fn missing(path: &str) -> Damage {
        Damage(format!("{path} is missing"))
    }

    /// Tells damage from the errors that say nothing about the archive.
    pub fn sift<T>(outcome: anyhow::Result<T>) -> anyhow::Result<Result<T, Damage>> {
        match outcome {
            Ok(value) => Ok(Ok(value)),
            Err(error) => error.downcast().map(Err),
        }
    }
}

#[derive(Clone)]
pub struct Archive {
    store: Store,
    owner: u64,
}

impl Archive {
    /// For reading, whichever cluster wrote it.
    pub async fn open(access: &StoreAccess) -> anyhow::Result<Archive> {
        let store = Store::open(access).await?;
        match read_owner(&store).await? {
            Some(owner) => Ok(Archive { store, owner }),
            None if store.list(point::FOLDER, 1).await?.is_empty() => {
                bail!("{} holds no backup: it has no {LABEL}", access.location)
            }
            None => bail!(Damage(format!("{LABEL} is missing; to read the rest, write {} to it", label(NOBODY)))),
        }
    }

    pub async fn open_own(access: &StoreAccess, owner: u64) -> anyhow::Result<Archive> {
        let archive = Archive { store: Store::open(access).await?, owner };
        archive.confirm().await?;
        Ok(archive)
    }

    /// Makes an empty store this cluster's, or finds that it is already. Either way it proves that it can be written.
    pub async fn claim(access: &StoreAccess, owner: u64) -> anyhow::Result<()> {
        let location = &access.location;
        if let Location::Folder(path) = location.clone() {
            let made = blocking(|| std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path)).await?;
            made.with_context(|| format!("cannot create {location}"))?;
        }
        let store = Store::open(access).await?;
        match read_owner(&store).await? {
            Some(known) => ensure!(known == owner, foreign(location)),
            None => ensure!(store.is_empty().await?, "{location} is not empty, and holds no backup"),
        }
        if let Location::Folder(path) = location.clone() {
            let closed = blocking(move || close_to_others(&path)).await?;
            closed.with_context(|| format!("cannot close {location} to other users"))?;
        }
        Archive { store, owner }.write_label().await
    }

    /// It is written again with each backup, because a bucket may have a rule that deletes old objects.
    pub async fn write_label(&self) -> anyhow::Result<()> {
        self.store.put(LABEL, label(self.owner).into()).await
    }

    /// Comes before writing. A folder that has been unmounted would otherwise be made anew, on the local disk.
    pub async fn confirm(&self) -> anyhow::Result<()> {
        let location = self.store.location();
        match (read_owner(&self.store).await?, location) {
            (Some(owner), _) if owner == self.owner => Ok(()),
            (Some(_), _) => bail!(foreign(location)),
            (None, Location::Folder(_)) => {
                bail!("{location} has no {LABEL}: every machine must mount the same folder there")
            }
            (None, Location::Bucket { .. }) => {
                bail!("{location} has lost its {LABEL}, which held {}", label(self.owner))
            }
        }
    }

    /// Stores a SHA-256 and then the bytes, compressed.
    pub async fn write(&self, path: &str, bytes: Vec<u8>) -> anyhow::Result<()> {
        let digest = digest(path);
        let seal = move || {
            let packed = lz4_flex::block::compress_prepend_size(&bytes);
            Bytes::from([&digest.chain_update(&packed).finalize()[..], &packed].concat())
        };
        self.store.put(path, spawn_blocking(seal).await?).await
    }

    /// May fail with [`Damage`].
    pub async fn read(&self, path: &str) -> anyhow::Result<Vec<u8>> {
        let (sealed, digest) = (self.store.get(path).await?.ok_or_else(|| Damage::missing(path))?, digest(path));
        let unseal = move || {
            let (stated, packed) = sealed.split_at_checked(DIGEST_BYTES)?;
            let is_intact = digest.chain_update(packed).finalize()[..] == *stated;
            is_intact.then(|| lz4_flex::block::decompress_size_prepended(packed).ok())?
        };
        Ok(spawn_blocking(unseal).await?.ok_or_else(|| Damage(format!("{path} has been altered")))?)
    }

    pub async fn write_json(&self, path: &str, value: &impl Serialize) -> anyhow::Result<()> {
        self.write(path, serde_json::to_vec(value)?).await
    }

    pub async fn read_json<T: DeserializeOwned>(&self, path: &str) -> anyhow::Result<T> {
        serde_json::from_slice(&self.read(path).await?).with_context(|| format!("cannot understand {path}"))
    }

    pub async fn list(&self, folder: &str) -> anyhow::Result<Vec<String>> {
        self.store.list(folder, usize::MAX).await
    }

    pub async fn delete(&self, paths: Vec<String>) -> anyhow::Result<()> {
        self.store.delete(paths).await
    }
}

/// It covers the path, so an object that is put in another's place does not pass.
fn digest(path: &str) -> Sha256 {
    Sha256::new().chain_update(path).chain_update([0])
}

fn label(owner: u64) -> String {
    serde_json::json!({ "format": FORMAT, "owner": owner }).to_string()
}

async fn read_owner(store: &Store) -> anyhow::Result<Option<u64>> {
    let Some(json) = store.get(LABEL).await? else { return Ok(None) };
    let altered = || Damage(format!("{LABEL} has been altered"));
    let label: serde_json::Value = serde_json::from_slice(&json).map_err(|_| altered())?;
    let (location, format) = (store.location(), label["format"].as_u64().ok_or_else(altered)?);
    ensure!(format == FORMAT, "{location} has format {format}, and this version of Howdah reads only format {FORMAT}");
    Ok(Some(label["owner"].as_u64().ok_or_else(altered)?))
}

fn close_to_others(folder: &std::path::Path) -> std::io::Result<()> {
    let mode = folder.metadata()?.permissions().mode();
    if mode & 0o007 == 0 { Ok(()) } else { std::fs::set_permissions(folder, PermissionsExt::from_mode(mode & !0o007)) }
}

fn foreign(location: &Location) -> String {
    format!("{location} holds the backups of another cluster; a restored cluster too needs a place of its own")
}
