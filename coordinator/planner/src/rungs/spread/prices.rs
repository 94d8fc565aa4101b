//! What the optimiser minimises. The unit is one narrow row moved from one group to another.

use crate::analysis::Query;
use crate::{Context, PlanError};
use howdah_common::error::{SqlError, SqlState};

const SETTING: &str = "howdah.join_strategy";

/// The bytes that cost as much to move as one more row.
const BYTES_PER_ROW: f64 = 100.0;
/// The round trips of one more step.
const STEP: f64 = 500.0;
/// PostgreSQL reading a row, and putting one in a hash table.
pub const READ: f64 = 0.05;
pub const HASH: f64 = 0.1;
/// Putting a row in an index, or finding one there.
pub const PROBE: f64 = 1.0;
/// Searching a spatial index, which compares a box with every entry of each page that it reads.
pub const SPATIAL_PROBE: f64 = 20.0;
/// Finding a row's cells and the boxes in them, and putting one box in a grid.
pub const ROW_IN_GRID: f64 = 1.0;
pub const BOX_IN_GRID: f64 = 10.0;
/// Rows that all go to one group also leave the others idle.
const GATHERED: f64 = 1.5;
/// Outweighs any difference in rows.
const UNWANTED: f64 = 1e9;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Strategy {
    Auto,
    Broadcast,
    Repartition,
    Gather,
}

impl Strategy {
    pub fn chosen(context: Context) -> Result<Strategy, PlanError> {
        match &*context.setting(SETTING).to_ascii_lowercase() {
            "" | "auto" => Ok(Strategy::Auto),
            "broadcast" => Ok(Strategy::Broadcast),
            "repartition" => Ok(Strategy::Repartition),
            "gather" => Ok(Strategy::Gather),
            other => {
                let message = format!("{SETTING} is \"{other}\", and must be auto, broadcast, repartition or gather");
                Err(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, message).into())
            }
        }
    }
}

/// Some rows.
#[derive(Clone, Copy)]
pub struct Size {
    pub rows: f64,
    pub width: f64,
}

impl Size {
    /// The price of moving them once.
    pub fn moved(self) -> f64 {
        self.rows * (1.0 + self.width / BYTES_PER_ROW)
    }
}

pub struct Prices {
    pub strategy: Strategy,
    /// How many groups hold the statement's tables.
    pub groups: f64,
    /// How many of a group's shards can be read at once.
    pub processes: f64,
}

impl Prices {
    pub fn new(strategy: Strategy, query: &Query) -> Prices {
        let groups = query.sharded().map(|it| query.spread_of(it.colocation).1).fold(1.0, f64::max);
        let helpers: u16 = query.context.setting("max_parallel_workers_per_gather").parse().unwrap_or_default();
        Prices { strategy, groups, processes: f64::from(helpers) + 1.0 }
    }

    /// A strategy that is forced applies to tables of any size.
    pub fn step(&self) -> f64 {
        if self.strategy == Strategy::Auto { STEP } else { 0.0 }
    }

    pub fn partitioned(&self, size: Size) -> f64 {
        self.step() + size.moved()
    }

    pub fn broadcast(&self, size: Size) -> f64 {
        self.step() + size.moved() * self.groups + if self.strategy == Strategy::Repartition { UNWANTED } else { 0.0 }
    }

    /// The tables that are gathered are all read in one step.
    pub fn gathered(&self, size: Size, is_table: bool) -> f64 {
        let extra = match is_table {
            true if self.strategy == Strategy::Auto => 0.0,
            true => UNWANTED * MOST_BROADCASTS,
            false => self.step(),
        };
        size.moved() * GATHERED + extra
    }
}

const MOST_BROADCASTS: f64 = super::MOST_ITEMS as f64;
