//! What is known of the values in a sealed shard. A read that relies on it has the shard's own group confirm it.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seal {
    /// Random, so that no other seal has it.
    pub version: i64,
    /// By a number that stands for a column's name, type and order.
    pub columns: BTreeMap<i64, Bounds>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Bounds {
    pub has_nulls: bool,
    pub has_values: bool,
    /// As text that reads the same in every session. Absent if unknown.
    pub low: Option<String>,
    pub high: Option<String>,
}
