//! A worker group, as the catalog records it.

use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group {
    /// The name of its primary worker.
    pub name: String,
    /// `host:port` of that worker's gRPC service.
    pub address: String,
    /// Its PostgreSQL's version, encoding and locale, which are those of every group.
    pub platform: BTreeMap<String, String>,
}
