//! The statements that sessions have prepared, shared so that the usual statement is neither parsed nor planned.

use super::prepare::Prepared;
use hashlink::LinkedHashMap;
use howdah_planner::Lifting;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::watch;

/// How much statement text each cache holds. A plan takes a small multiple of its text.
const KEPT_BYTES: usize = 8 << 20;
/// What an entry counts for besides its text.
const ENTRY_BYTES: usize = 512;
const LONGEST_KEPT: usize = 256 << 10;
/// The session that has the turn may be waiting for a lock of the one that waits for it.
const TURN_PATIENCE: Duration = Duration::from_millis(200);

#[derive(Default)]
pub struct PlanCache {
    statements: Mutex<Recent<Arc<Prepared>>>,
    liftings: Mutex<Recent<Arc<Lifting>>>,
    /// The statements that some session is planning. Each channel closes when it is done.
    planning: Mutex<FxHashMap<Vec<u8>, watch::Receiver<()>>>,
}

/// One session's turn to plan a statement.
pub struct Turn<'a> {
    cache: &'a PlanCache,
    key: Vec<u8>,
    _done: watch::Sender<()>,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.cache.planning.lock().remove(&self.key);
    }
}

/// Drops the least recently used.
struct Recent<T> {
    entries: LinkedHashMap<Box<[u8]>, T>,
    bytes: usize,
}

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Recent { entries: LinkedHashMap::new(), bytes: 0 }
    }
}

impl<T: Clone> Recent<T> {
    fn get(&mut self, key: &[u8]) -> Option<T> {
        self.entries.to_back(key).cloned()
    }

    fn insert(&mut self, key: &[u8], value: T) {
        if key.len() <= LONGEST_KEPT && self.entries.insert(key.into(), value).is_none() {
            self.bytes += key.len() + ENTRY_BYTES;
        }
        while self.bytes > KEPT_BYTES
            && let Some((oldest, _)) = self.entries.pop_front()
        {
            self.bytes -= oldest.len() + ENTRY_BYTES;
        }
    }
}

fn key(scope: u64, text: &str, declared_types: &[u32]) -> Vec<u8> {
    let mut key = Vec::with_capacity(9 + text.len() + 4 * declared_types.len());
    key.extend_from_slice(&scope.to_ne_bytes());
    key.extend_from_slice(text.as_bytes());
    key.push(0);
    key.extend(declared_types.iter().flat_map(|id| id.to_ne_bytes()));
    key
}

impl PlanCache {
    pub fn statement(&self, scope: u64, text: &str, declared_types: &[u32]) -> Option<Arc<Prepared>> {
        self.statements.lock().get(&key(scope, text, declared_types))
    }

    /// After a schema change every busy session misses the same few statements at once. So the first plans each, and the
    /// others get `None` when it may be in the cache.
    pub async fn take_turn(&self, scope: u64, text: &str, declared_types: &[u32]) -> Option<Turn<'_>> {
        let mut done = match self.planning.lock().entry(key(scope, text, declared_types)) {
            Entry::Occupied(taken) => taken.get().clone(),
            Entry::Vacant(free) => {
                let (key, (sender, receiver)) = (free.key().clone(), watch::channel(()));
                free.insert(receiver);
                return Some(Turn { cache: self, key, _done: sender });
            }
        };
        tokio::time::timeout(TURN_PATIENCE, done.changed()).await.ok();
        None
    }

    pub fn keep_statement(&self, scope: u64, prepared: &Arc<Prepared>) {
        self.statements.lock().insert(&key(scope, &prepared.text, &prepared.declared_types), prepared.clone());
    }

    pub fn lifting(&self, shape: &str) -> Option<Arc<Lifting>> {
        self.liftings.lock().get(shape.as_bytes())
    }

    pub fn keep_lifting(&self, shape: &str, lifting: Arc<Lifting>) {
        self.liftings.lock().insert(shape.as_bytes(), lifting);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures::FutureExt;

    #[tokio::test]
    async fn a_session_waits_only_for_one_that_plans_the_same_statement() {
        let cache = PlanCache::default();
        let first = cache.take_turn(1, "TABLE t", &[]).await.unwrap();
        assert!(cache.take_turn(2, "TABLE t", &[]).await.is_some());
        let mut second = Box::pin(cache.take_turn(1, "TABLE t", &[]));
        assert!(second.as_mut().now_or_never().is_none());
        // It does not wait for ever.
        assert!(cache.take_turn(1, "TABLE t", &[]).await.is_none());
        drop(first);
        assert!(matches!(second.now_or_never(), Some(None)));
        assert!(cache.take_turn(1, "TABLE t", &[]).await.is_some());
    }
}
