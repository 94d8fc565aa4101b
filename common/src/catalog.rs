//! The cluster's catalog, as Raft stores it.
//!
//! It says where rows live and nothing more. Names, columns and types stay in PostgreSQL's own catalogs.

use crate::backups::Backups;
use crate::group::Group;
use crate::ids::{ColocationId, DatabaseId, GroupId, NamespaceId, SchemaVersion, ShardId, TableId};
use crate::jobs::{Goal, Jobs, Transfer, TransferState};
use crate::layout::Layout;
use crate::roster::{Roster, RosterChange};
use crate::seal::Seal;
use crate::statistics::TableStatistics;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Catalog {
    /// Proves to the helper functions inside PostgreSQL that a call comes from a daemon. Empty until the first worker
    /// registers.
    pub cluster_key: Secret,
    /// Also those that are joining or leaving. Statements use [`Catalog::serving_groups`].
    pub groups: BTreeMap<GroupId, Group>,
    pub roster: Roster,
    /// A database with no distributed or reference table may be absent.
    pub databases: BTreeMap<DatabaseId, Arc<Database>>,
    pub backups: Backups,
    pub schema_version: SchemaVersion,
    /// The last version that did more than move shards, so plans outlast a rebalance.
    pub plan_version: SchemaVersion,
    pub jobs: Arc<Jobs>,
    /// The one schema change that is being committed.
    pub pending: Option<PendingChange>,
    /// Rises each time a worker starts, so that its stamps exceed all earlier ones.
    pub era: u64,
}

/// Text that never shows in a log.
#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Secret(..)")
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Database {
    /// A table that is absent lives whole in the home group.
    pub tables: BTreeMap<TableId, Distribution>,
    /// Of those of `tables` that have been measured. They change without a new schema version.
    pub statistics: BTreeMap<TableId, Arc<TableStatistics>>,
    pub seals: BTreeMap<TableId, Arc<BTreeMap<ShardId, Seal>>>,
    /// How many transfers have cut over. A snapshot from before one would not show the rows in their new place.
    pub cut_overs: u64,
    pub colocations: BTreeMap<ColocationId, Arc<Colocation>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Distribution {
    /// A whole copy in every group.
    Reference,
    /// Rows go to shards as the co-location's [`Layout`] says.
    Sharded {
        colocation: ColocationId,
        /// The key's column number in the home group. 0 for a single-shard table.
        key: i16,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Colocation {
    /// Names the hash operator family of the keys, such as `integer_ops`. Equal keys of one family hash alike.
    pub key_family: String,
    pub layout: Layout,
    /// Whether tables join it when they ask for no co-location in particular.
    pub is_default: bool,
    /// In order of position. Together they own every position that a row can have.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Shard {
    pub id: ShardId,
    pub min_hash: i32,
    pub max_hash: i32,
    pub group: GroupId,
}

/// A schema change that Raft has recorded and the home group's decision row will settle.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PendingChange {
    /// The schema version that follows it, whether it commits or not.
    pub version: SchemaVersion,
    /// The name under which the transaction was prepared.
    pub prepared_name: String,
    pub changes: Vec<Change>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    /// Records or replaces how a table is distributed.
    Distribute {
        database: DatabaseId,
        table: TableId,
        distribution: Distribution,
    },
    /// The table was dropped, or is whole in the home group again.
    Forget {
        database: DatabaseId,
        table: TableId,
    },
    /// An append table's new rows go to this shard, which is added to it unless it has it.
    OpenShard {
        database: DatabaseId,
        colocation: ColocationId,
        shard: Shard,
    },
    /// A transfer's pieces take the place of its source.
    CutOver(Transfer),
    /// A database was made from a template, shards and all.
    CopyDatabase {
        template: DatabaseId,
        database: DatabaseId,
    },
    DropDatabase {
        database: DatabaseId,
    },
    Roster(RosterChange),
}

/// Whether a schema change with these does no more than say where shards are or may go. One with none is users' DDL.
pub fn only_rearrange(changes: &[Change]) -> bool {
    let rearranges = |change: &Change| match change {
        Change::CutOver(transfer) => matches!(transfer.order.goal, Goal::Move { .. }),
        Change::Roster(change) => matches!(change, RosterChange::Drain { .. } | RosterChange::Settle { .. }),
        _ => false,
    };
    !changes.is_empty() && changes.iter().all(rearranges)
}

impl Catalog {
    /// How many a database has had.
    pub fn cut_overs(&self, database: DatabaseId) -> u64 {
        self.databases.get(&database).map_or(0, |it| it.cut_overs)
    }

    pub fn database(&self, id: DatabaseId) -> Arc<Database> {
        self.databases.get(&id).cloned().unwrap_or_default()
    }

    pub fn apply(&mut self, change: &Change) {
        match *change {
            Change::Distribute { database, table, distribution } => {
                self.database_mut(database).tables.insert(table, distribution);
            }
            Change::Forget { database, table } => {
                self.database_mut(database).tables.remove(&table);
                self.database_mut(database).statistics.remove(&table);
                self.database_mut(database).seals.remove(&table);
            }
            Change::OpenShard { database, colocation, shard } => {
                if let Some(colocation) = self.database_mut(database).colocations.get_mut(&colocation) {
                    Arc::make_mut(colocation).open(shard);
                }
            }
            Change::CutOver(ref transfer) => self.cut_over(transfer),
            Change::CopyDatabase { template, database } => {
                self.databases.insert(database, self.database(template));
            }
            Change::DropDatabase { database } => {
                self.databases.remove(&database);
            }
            Change::Roster(change) => self.change_roster(change),
        }
    }

    /// Ends the pending change, if it is the one that leads to `version`.
    pub fn settle(&mut self, version: SchemaVersion, committed: bool) {
        let Some(pending) = self.pending.take_if(|pending| pending.version == version) else { return };
        self.schema_version = version;
        if !only_rearrange(&pending.changes) {
            self.plan_version = version;
        }
        if committed {
            pending.changes.iter().for_each(|change| self.apply(change));
        }
    }

    fn cut_over(&mut self, transfer: &Transfer) {
        let (order, jobs) = (&transfer.order, Arc::make_mut(&mut self.jobs));
        jobs.transfer_mut(transfer.id()).into_iter().for_each(|known| known.state = TransferState::Done);
        let Some(source) = order.goal.source() else { return };
        // A replica follows a shard that has moved, unless that has come to its own group.
        jobs.replicas.retain(|replica| match (&replica.order.goal, &order.goal) {
            (Goal::Replicate { shard, on }, Goal::Move { to, .. }) if *shard == source => on != to,
            (goal, _) => goal.source() != Some(source) || replica.order.database != order.database,
        });
        let database = self.database_mut(order.database);
        database.cut_overs += 1;
        for seals in database.seals.values_mut().filter(|seals| seals.contains_key(&source)) {
            Arc::make_mut(seals).remove(&source);
        }
        if let Some(colocation) = database.colocations.get_mut(&order.colocation)
            && let Some(index) = colocation.shards.iter().position(|shard| shard.id == source)
        {
            Arc::make_mut(colocation).shards.splice(index..=index, transfer.pieces.iter().map(|piece| piece.shard));
        }
    }

    pub fn database_mut(&mut self, id: DatabaseId) -> &mut Database {
        Arc::make_mut(self.databases.entry(id).or_default())
    }
}

impl Colocation {
    pub fn shard_for(&self, hash: i32) -> &Shard {
        &self.shards[self.shards.partition_point(|shard| shard.max_hash < hash).min(self.shards.len() - 1)]
    }

    /// The shard with which the entries of global indexes that have this hash live. For an append table that is always
    /// its first, so that none changes its place when the table grows.
    pub fn entry_shard(&self, hash: i32) -> &Shard {
        self.shard_for(if matches!(self.layout, Layout::Append { .. }) { i32::MIN } else { hash })
    }

    /// The lowest and the highest hash for which [`Colocation::entry_shard`] is this shard, or this part of one.
    pub fn entry_hashes(&self, shard: &Shard) -> Option<[i32; 2]> {
        let is_at = |hash| self.layout != Layout::Hash && self.entry_shard(hash).id == shard.id;
        let low = if is_at(i32::MIN) { i32::MIN } else { shard.min_hash };
        let high = if is_at(i32::MAX) { i32::MAX } else { shard.max_hash };
        (self.layout == Layout::Hash || is_at(low)).then_some([low, high])
    }

    /// The shard that takes an append table's new rows.
    pub fn open_shard(&self) -> &Shard {
        match self.layout {
            Layout::Append { open: Some(id) } => self.shard_for(id.0.cast_signed()),
            _ => self.shard_for(i32::MAX),
        }
    }

    fn open(&mut self, shard: Shard) {
        if let Err(index) = self.shards.binary_search_by_key(&shard.id, |known| known.id) {
            self.shards.insert(index, shard);
        }
        self.layout = Layout::Append { open: Some(shard.id) };
    }
}

impl Shard {
    /// A shard of an append table.
    pub fn appended(id: ShardId, group: GroupId) -> Shard {
        Shard { id, min_hash: id.0.cast_signed(), max_hash: id.0.cast_signed(), group }
    }
}

/// The hidden schema that holds one shard of each table in a user's schema. It needs no quoting.
#[derive(Clone, Copy, Debug)]
pub struct ShardSchema(pub ShardId, pub NamespaceId);

impl ShardSchema {
    pub const PREFIX: &str = "howdah_shard_";
}

impl std::fmt::Display for ShardSchema {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}_{}", Self::PREFIX, self.0, self.1)
    }
}
