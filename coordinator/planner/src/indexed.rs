//! The part of a plan that goes through global indexes.

use crate::plan::{Keys, Parameter, Sql, Step};
use howdah_common::ids::ColocationId;

/// Names a global index in every group.
pub type IndexId = u32;

#[derive(Clone, Debug, PartialEq)]
pub enum Indexed {
    /// A cheaper way than the plan's step, which still runs if this one cannot show that its answer is right.
    LookUp(LookUp),
    /// It stands in for the plan's step.
    Upsert(Upsert),
}

/// Only rows that an index has under certain values count for the statement, in all its distributed tables.
/// So each fragment that would run on all shards needs only the shards of those rows.
#[derive(Clone, Debug, PartialEq)]
pub struct LookUp {
    pub index: IndexId,
    pub name: String,
    pub colocation: ColocationId,
    /// For each key of the index. An entry's hash is the XOR of one hash of each.
    pub keys: Vec<IndexKey>,
    /// The whole statement, for when one shard has all the rows.
    pub one_shard: Sql,
    pub one_row: Option<OneRow>,
    /// The client may read every row, so `EXPLAIN` may show how many shards have the value.
    pub may_be_shown: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct IndexKey {
    pub values: Keys,
    /// The one value is this text parameter in another case, which the coordinator can work out if it is ASCII.
    pub folded: Option<(usize, Case)>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Case {
    Lower,
    Upper,
}

/// For when the index has at most one row. If the statement then counts a row, its answer is right whatever has
/// happened since the look-up. If it counts none, it has had no effect.
#[derive(Clone, Debug, PartialEq)]
pub enum OneRow {
    /// Run `one_shard`. No other row can have the value.
    Unique,
    /// This sees only row versions from before a transaction id, which is the parameter after the supplied ones.
    Settled(Sql),
}

/// `INSERT … ON CONFLICT` with global indexes among its arbiters. Each row goes to the shard of the row that it conflicts
/// with, or else to its own, where PostgreSQL does the rest.
#[derive(Clone, Debug, PartialEq)]
pub struct Upsert {
    pub colocation: ColocationId,
    /// In the order in which they were made.
    pub arbiters: Vec<(IndexId, String)>,
    /// Gives for each proposed row its SQL, the hash of its shard key, and its entry or NULL for each arbiter.
    pub source: Step,
    pub head: Sql,
    pub tail: Sql,
    /// The statement with no rows, which still has its privileges and its conflict target checked.
    pub without_rows: Sql,
    /// With a conflict target, a row's conflicts must all be in one shard.
    pub has_target: bool,
    /// A trigger may change a row after its entries were worked out.
    pub has_trigger: bool,
    /// `DO UPDATE` may change an entry, and so violate an arbiter.
    pub updates_arbiter: bool,
}

impl Case {
    /// None unless the text is ASCII.
    pub(crate) fn hash(self, text: &[u8]) -> Option<i32> {
        let folded = if self == Case::Lower { text.to_ascii_lowercase() } else { text.to_ascii_uppercase() };
        crate::hash::of_value(crate::hash::oid::TEXT, 0, false, Some(&folded)).filter(|_| text.is_ascii())
    }
}

impl IndexKey {
    pub fn folded_hash(&self, parameters: &[Parameter]) -> Option<i32> {
        let (parameter, case) = self.folded?;
        case.hash(parameters.get(parameter)?.value.as_deref()?)
    }
}
