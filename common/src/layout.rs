//! How a co-location's rows are divided among its shards.
//!
//! Every row has a *position*, an `int4` that the code also calls its hash, and every shard owns a range of positions.

use crate::ids::ShardId;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Layout {
    /// A row's position is PostgreSQL's hash of its key, or 0 for NULL.
    Hash,
    /// A row's position is the number of split points at or below its key, or 0 for NULL.
    Range(SplitPoints),
    /// A row's position is the id of the shard that it was put in. Its key says nothing about that.
    Append {
        /// The shard that takes new rows. The last one if none is named.
        open: Option<ShardId>,
    },
    /// There is one shard, and no key.
    Single,
}

impl Layout {
    /// Whether a column decides a row's position.
    pub fn has_key(&self) -> bool {
        matches!(self, Layout::Hash | Layout::Range(_))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SplitPoints {
    /// In SQL: a type that holds every key, and the collation that orders them.
    pub sql_type: String,
    pub collation: Option<String>,
    /// Ascending, as text that reads the same under any settings. Each is the lowest key of a shard.
    pub values: Vec<String>,
}
