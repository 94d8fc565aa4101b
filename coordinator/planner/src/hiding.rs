//! Makes the system catalogs read as one server's. Shards and helper objects are left out, and the columns that they
//! affect are computed. The worker's `disguises.sql` says how, and its `hiding.sql` sees to `information_schema`.

use crate::facts::Relation;
use crate::provisions::Figures;
use serde::Deserialize;
use std::collections::HashMap;

#[derive(Debug, Deserialize)]
pub struct Disguise {
    /// What is read in the catalog's place, under the catalog's own name.
    pub source: String,
    /// The condition that the visible rows of that pass.
    pub filter: String,
    /// What clients see in place of these columns.
    pub columns: HashMap<String, String>,
    pub figures: Option<Figures>,
    /// Its column `pid` is shown as that of the session which the backend serves.
    pub lists_backends: bool,
}

pub fn is_catalog(relation: &Relation) -> bool {
    ["pg_catalog", "information_schema"].contains(&&*relation.schema)
}
