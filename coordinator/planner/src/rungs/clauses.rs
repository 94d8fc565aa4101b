//! Finds the clauses of a statement that is one plain `SELECT`.

use crate::Statement;
use pg_query::protobuf::Token;

/// The token at which each clause starts. One that is absent starts where the next does.
pub struct Clauses {
    pub select: usize,
    pub from: usize,
    pub group: usize,
    pub having: usize,
    /// `ORDER BY`.
    pub order: usize,
    /// `LIMIT`, `OFFSET`, `FETCH` and `FOR`.
    pub tail: usize,
}

impl Clauses {
    /// None if the `SELECT` stands in parentheses or has no `FROM`.
    pub fn of(statement: &Statement) -> Option<Clauses> {
        use Token::{
            As, Collation, Distinct, Fetch, For, From, GroupP, Having, Limit, Offset, Order, Select, Window, Within,
        };
        let tokens = &statement.tokens;
        let find = |after: usize, kinds: &[Token]| {
            tokens.outermost(after..tokens.len()).find(|&index| {
                // Keywords also occur as labels, in `IS DISTINCT FROM`, `WITHIN GROUP` and `COLLATION FOR`.
                kinds.contains(&tokens.kind(index))
                    && !matches!(tokens.kind_before(index), As | Distinct | Within | Collation)
            })
        };
        let select = find(0, &[Select])?;
        let from = find(select, &[From])?;
        let tail = find(from, &[Limit, Offset, Fetch, For]).unwrap_or(tokens.len());
        let order = find(from, &[Order]).unwrap_or(tail);
        let having = find(from, &[Having, Window]).unwrap_or(order);
        Some(Clauses { select, from, group: find(from, &[GroupP]).unwrap_or(having), having, order, tail })
    }
}
