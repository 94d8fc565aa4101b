//! The statements that sessions have prepared, shared so that the usual statement is neither parsed nor planned.

use super::prepare::Prepared;
use hashlink::LinkedHashMap;
use howdah_planner::Lifting;
use parking_lot::Mutex;
use std::sync::Arc;

/// How much statement text each cache holds. A plan takes a small multiple of its text.
const KEPT_BYTES: usize = 8 << 20;
/// What an entry counts for besides its text.
const ENTRY_BYTES: usize = 512;
const LONGEST_KEPT: usize = 256 << 10;

#[derive(Default)]
pub struct PlanCache {
    statements: Mutex<Recent<Arc<Prepared>>>,
    liftings: Mutex<Recent<Arc<Lifting>>>,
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
