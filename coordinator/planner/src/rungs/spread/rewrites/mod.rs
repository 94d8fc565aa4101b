//! Other texts with the same answer as a statement's, which may have cheaper placements.

mod block;
mod bundle;
mod ctes;
mod decorrelate;
mod pairs;
mod partial;
mod windows;

pub use ctes::inline_one as inline_ctes;

use super::{Subject, spatial};
use crate::analysis::{Source, TOP};
use crate::rungs::aggregates::regroup::Key;
use block::Block;

pub fn candidates(subject: &Subject) -> Vec<String> {
    let query = subject.query;
    let mut texts = pairs::candidates(subject);
    // Any other level is planned by itself if it moves.
    let mut levels = vec![TOP];
    while let Some(level) = levels.pop() {
        levels.extend(query.items_of(level).filter_map(|item| match query.items[item].source {
            Source::Subquery(inner) if !query.levels[inner].is_limited() => Some(inner),
            _ => None,
        }));
        if let Some(block) = Block::of(subject, level) {
            texts.extend(decorrelate::candidates(&block));
            texts.extend(bundle::candidates(&block));
            texts.extend(windows::candidate(&block));
            texts.extend(without_stars(&block));
        }
    }
    texts
}

/// A grid adds columns to the items that it joins, and rows are regrouped by an expression only under known names.
fn without_stars(block: &Block) -> Option<String> {
    let (query, level) = (block.query, block.level);
    let is_regrouped = level == TOP && Key::of(query).is_some_and(Key::is_computed);
    let is_changed = is_regrouped || spatial::joins(query).any(|join| join.condition.level == level);
    query.items_of(level).find(|&item| is_changed && query.items[item].starred)?;
    block.writer(&|var| block.name(var))?.statement(&block.joins)
}
