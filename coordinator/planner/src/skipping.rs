//! What a shard's bounds must allow for it to hold a row that counts.

use crate::ordinal::Ordinal;
use crate::plan::{Parameter, Sql};
use howdah_common::ids::TableId;

#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    pub source: Source,
    pub test: Test,
}

/// Where a shard's bounds come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    /// Those on either side of it. The upper one is not reached.
    SplitPoints,
    /// This table's seal, if the shard has one.
    Seal(TableId),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Test {
    All(Vec<Test>),
    Any(Vec<Test>),
    Column(ColumnTest),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ColumnTest {
    pub name: String,
    /// Names the column's bounds in a seal.
    pub signature: i64,
    pub check: Check,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Check {
    IsNull,
    IsNotNull,
    /// Some value between the bounds passes.
    Values {
        /// A condition on the `text` columns `low` and `high`, either of which may be NULL for unknown. It is false
        /// only if no value passes.
        sql: Sql,
        /// The same, for where the coordinator can read the operand and the bounds.
        comparison: Option<Comparison>,
    },
}

/// The column stands on the left.
#[derive(Clone, Debug, PartialEq)]
pub struct Comparison {
    pub column_type: u32,
    pub operator: Operator,
    pub operand: Operand,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    Less,
    AtMost,
    Equal,
    AtLeast,
    Greater,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operand {
    /// With its type, or 0 if it takes the column's.
    Literal(u32, String),
    Parameter(usize),
}

impl Comparison {
    /// Whether a value between each pair of bounds may pass. None if only PostgreSQL can tell.
    pub fn may_pass<'a>(
        &self,
        source: Source,
        parameters: &[Parameter],
        bounds: impl Iterator<Item = [Option<&'a str>; 2]>,
    ) -> Option<Vec<bool>> {
        let operand = match &self.operand {
            Operand::Literal(type_id, text) => Ordinal::read(self.column_type, *type_id, false, text.as_bytes())?,
            Operand::Parameter(index) => {
                let Parameter { type_id, binary, value } = parameters.get(*index)?;
                Ordinal::read(self.column_type, *type_id, *binary, value.as_deref()?)?
            }
        };
        let holds = |bound: Option<&str>, test: fn(std::cmp::Ordering) -> bool| match bound {
            Some(text) => Some(test(Ordinal::read(self.column_type, 0, false, text.as_bytes())?.cmp(&operand))),
            None => Some(true),
        };
        use std::cmp::Ordering as Order;
        let reaches = if source == Source::SplitPoints { Order::is_gt } else { Order::is_ge };
        let passes = |[low, high]: [Option<&str>; 2]| match self.operator {
            Operator::Less => holds(low, Order::is_lt),
            Operator::AtMost => holds(low, Order::is_le),
            Operator::Equal => Some(holds(low, Order::is_le)? && holds(high, reaches)?),
            Operator::AtLeast => holds(high, reaches),
            Operator::Greater => holds(high, Order::is_gt),
        };
        bounds.map(passes).collect()
    }
}

impl Test {
    /// The tests of single columns, from left to right.
    pub fn leaves<'a>(&'a self, found: &mut Vec<&'a ColumnTest>) {
        match self {
            Test::All(tests) | Test::Any(tests) => tests.iter().for_each(|test| test.leaves(found)),
            Test::Column(test) => found.push(test),
        }
    }

    /// The name of a column that rules a shard out. `passes` says for each of [`Test::leaves`] whether it may pass.
    pub fn failure(&self, passes: &mut dyn Iterator<Item = bool>) -> Option<&str> {
        // Each branch is visited, so that it takes its own verdicts.
        match self {
            Test::All(tests) => tests.iter().fold(None, |first, test| first.or(test.failure(passes))),
            Test::Any(tests) => {
                tests.iter().map(|test| test.failure(passes)).reduce(|first, next| next.and(first)).flatten()
            }
            Test::Column(test) => (passes.next() == Some(false)).then_some(&test.name),
        }
    }
}
