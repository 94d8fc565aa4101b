//! Feeds committed entries to the state machine, which lives in memory between snapshots.

use super::{Store, VALUES, key, put};
use crate::Types;
use crate::state::State;
use futures::{Stream, TryStreamExt};
use howdah_common::catalog::Catalog;
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, Snapshot, StoredMembership};
use redb::ReadableTable;
use std::io;
use std::sync::Arc;
use tokio::sync::watch;

/// A state and its place in the log.
type Image = (SnapshotMetaOf<Types>, State);

pub struct Machine {
    store: Store,
    position: SnapshotMetaOf<Types>,
    state: State,
    published: watch::Sender<Arc<Catalog>>,
}

impl Machine {
    pub async fn load(store: Store) -> io::Result<Self> {
        let (position, state): Image = store.get(key::SNAPSHOT).await?.unwrap_or_default();
        Ok(Machine { store, position, published: watch::Sender::new(state.catalog.clone()), state })
    }

    pub fn published(&self) -> watch::Sender<Arc<Catalog>> {
        self.published.clone()
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    fn publish(&self) {
        if !Arc::ptr_eq(&self.published.borrow(), &self.state.catalog) {
            self.published.send_replace(self.state.catalog.clone());
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = State;
    type SnapshotBuilder = SnapshotWriter;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        Ok((self.position.last_log_id, self.position.last_membership.clone()))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        while let Some((entry, responder)) = entries.try_next().await? {
            self.position.last_log_id = Some(entry.log_id);
            let outcome = match entry.payload {
                EntryPayload::Blank => None,
                EntryPayload::Normal(request) => Some(self.state.apply(request)),
                EntryPayload::Membership(members) => {
                    self.position.last_membership = StoredMembership::new(Some(entry.log_id), members);
                    None
                }
            };
            self.publish();
            if let Some(responder) = responder {
                responder.send(outcome);
            }
        }
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> SnapshotWriter {
        SnapshotWriter { store: self.store.clone(), image: (self.position.clone(), self.state.clone()) }
    }

    async fn install_snapshot(&mut self, position: &SnapshotMetaOf<Types>, state: State) -> io::Result<()> {
        (self.position, self.state) = (position.clone(), state);
        self.get_snapshot_builder().await.build_snapshot().await?;
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, State>>> {
        Ok(self.store.get(key::SNAPSHOT).await?.map(|(meta, snapshot)| Snapshot { meta, snapshot }))
    }
}

pub struct SnapshotWriter {
    store: Store,
    image: Image,
}

impl RaftSnapshotBuilder<Types> for SnapshotWriter {
    type SnapshotData = State;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, State>> {
        let image = self.image.clone();
        self.store
            .write(move |transaction| {
                // The leader's snapshot may have been installed meanwhile, and the log before it purged.
                let stored_until = match transaction.open_table(VALUES)?.get(key::SNAPSHOT)? {
                    Some(json) => serde_json::from_slice::<Image>(json.value())?.0.last_log_id,
                    None => None,
                };
                if stored_until > image.0.last_log_id { Ok(()) } else { put(transaction, key::SNAPSHOT, &image) }
            })
            .await?;
        let (meta, snapshot) = self.image.clone();
        Ok(Snapshot { meta, snapshot })
    }
}
