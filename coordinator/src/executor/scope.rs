//! A scope is where a statement's text has one meaning: one database, schema version, role and set of settings. What is
//! learnt from the groups' catalogs is kept with it.

use super::types::TypeMap;
use super::{Executor, Settings};
use hashlink::LruCache;
use howdah_common::ids::{DatabaseId, GroupId, SchemaVersion, ShardId};
use howdah_planner::Facts;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

const KEPT_SCOPES: usize = 1024;

pub struct Scope {
    pub id: u64,
    /// Lets workers reuse prepared statements. Every coordinator gives a shared scope the same number.
    pub reuse: u64,
    pub facts: Mutex<Facts>,
    pub types: Mutex<FxHashMap<GroupId, Arc<TypeMap>>>,
    /// Whether the database has any constraint that can be deferred.
    pub can_defer: OnceLock<bool>,
    /// How many more rows each shard of an append table may take before it is measured again.
    pub unmeasured_rows: Mutex<FxHashMap<ShardId, i64>>,
    /// For each sequence, values that a crash cannot make it give out again.
    pub secured_draws: Mutex<FxHashMap<u32, RangeInclusive<i64>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct Key {
    database: DatabaseId,
    version: SchemaVersion,
    role: String,
    settings: Vec<u8>,
}

pub struct Scopes {
    shared: Mutex<LruCache<Key, Arc<Scope>>>,
    made: AtomicU64,
}

impl Default for Scopes {
    fn default() -> Self {
        Scopes { shared: Mutex::new(LruCache::new(KEPT_SCOPES)), made: AtomicU64::new(0) }
    }
}

impl Scopes {
    fn make(&self, reuse: u64) -> Arc<Scope> {
        let id = self.made.fetch_add(1, Ordering::Relaxed);
        Arc::new(Scope {
            id,
            reuse,
            facts: Mutex::default(),
            types: Mutex::default(),
            can_defer: OnceLock::new(),
            unmeasured_rows: Mutex::default(),
            secured_draws: Mutex::default(),
        })
    }

    fn shared(&self, key: Key) -> Arc<Scope> {
        let mut shared = self.shared.lock();
        shared.get(&key).cloned().unwrap_or_else(|| {
            let scope = self.make(BuildHasherDefault::<DefaultHasher>::new().hash_one(&key));
            shared.insert(key, scope.clone());
            scope
        })
    }
}

/// A session's scope, and what it was found for.
#[derive(Default)]
pub struct Names {
    current: Option<(Arc<Scope>, SchemaVersion, Arc<Settings>)>,
    has_temporary_objects: bool,
}

impl Executor {
    pub fn scope(&mut self) -> Arc<Scope> {
        let version = self.planned.plan_version;
        if let Some((scope, known, settings)) = &self.names.current
            && *known == version
            && Arc::ptr_eq(settings, &self.settings)
        {
            return scope.clone();
        }
        let sees_old_schema = self.transaction.snapshot.as_ref().is_some_and(|old| old.plan_version != version);
        self.transaction.has_own_names |= sees_old_schema;
        let scopes = &self.coordinator.scopes;
        let scope = if self.names.has_temporary_objects || self.transaction.has_own_names {
            scopes.make(rand::random())
        } else {
            scopes.shared(Key {
                database: self.database,
                version,
                role: self.role.clone(),
                settings: self.settings.meaningful(),
            })
        };
        self.names.current = Some((scope.clone(), version, self.settings.clone()));
        scope
    }

    /// For when names may have changed their meaning for this session alone.
    pub fn forget_names(&mut self) {
        self.names.current = None;
    }

    pub fn has_temporary_objects(&self) -> bool {
        self.names.has_temporary_objects
    }

    pub fn note_temporary_objects(&mut self) {
        self.names.has_temporary_objects = true;
        self.transaction.has_own_names = true;
        self.forget_names();
    }
}
