//! Statements as text, tokens and trees. Nothing is ever deparsed: plans splice the user's own text.

pub(crate) mod clauses;
mod depth;
pub(crate) mod splice;
pub(crate) mod statement;
pub(crate) mod tokens;
pub(crate) mod tree;
