//! Hands statistics to the planner, and remembers which a plan rests on.

use crate::Context;
use howdah_common::catalog::Database;
use howdah_common::ids::TableId;
use howdah_common::statistics::TableStatistics;
use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::Arc;

/// The statistics that were asked for, as they were then.
#[derive(Default)]
pub struct Consulted(BTreeMap<TableId, Option<Arc<TableStatistics>>>);

impl Consulted {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether they are all as they were. The catalog replaces a table's only after `ANALYZE` or a large change.
    pub fn is_current(&self, database: &Database) -> bool {
        let address = |statistics: Option<&Arc<TableStatistics>>| statistics.map(Arc::as_ptr);
        self.0.iter().all(|(table, seen)| address(seen.as_ref()) == address(database.statistics.get(table)))
    }
}

/// Where a [`Context`] notes them.
pub type Consulting = RefCell<Consulted>;

impl<'a> Context<'a> {
    /// None for an undistributed table, and for another until it has been measured. The statement is planned again
    /// when the answer changes.
    pub fn statistics(&self, table: TableId) -> Option<&'a TableStatistics> {
        let found = self.database.statistics.get(&table);
        self.consulting.borrow_mut().0.insert(table, found.cloned());
        found.map(|statistics| &**statistics)
    }
}
