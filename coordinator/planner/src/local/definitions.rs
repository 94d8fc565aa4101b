//! Views and policies whose rows in a shard depend on that shard alone.

use super::{Below, LocalCode, Rewriter, template};
use crate::analysis::{Placement, Query, TOP, analyse};
use crate::locality::pins::Pinner;
use crate::locality::{Driver, Flow, groups_by, is_unstable, keeps_apart};
use crate::rewrite::relations;
use crate::syntax::splice::Edits;
use crate::syntax::tree;
use crate::{PlanError, reparse};
use pg_query::protobuf::Token;

impl Rewriter<'_> {
    pub(super) fn view(&self, definition: &str) -> Result<Option<LocalCode>, PlanError> {
        let statement = reparse(definition)?;
        let query = &analyse(&statement, self.context)?;
        let top = &query.levels[TOP];
        let key = |driver: &Driver| top.outputs.iter().position(|it| it.var.is_some() && it.var == driver.key);
        let is_whole = |driver: &Driver| groups_by(query, TOP, driver.key) && keeps_apart(query, TOP, driver.key);
        let driver = self.drivers(query).into_iter().filter(is_whole).min_by_key(|driver| key(driver).is_none());
        let Some(driver) = driver.filter(|_| top.sort.is_empty() && !top.is_limited()) else { return Ok(None) };

        let below = query.table(driver.item).filter(|_| query.items.iter().filter(|it| it.level == TOP).count() == 1);
        let below = below.map(|table| {
            let columns = top.outputs.iter().map(|output| Some(query.origin(output.var?)?.number));
            Below { table: table.relation.id, columns: columns.collect() }
        });
        let text = template(&on_shards(query)?.render_all(), &[]);
        let text = self.redirect_calls(&text, Some(driver.table.colocation))?.text;
        Ok(Some(LocalCode { key: key(&driver), below, ..LocalCode::new(driver.table.colocation, text) }))
    }

    pub(super) fn policy(&self, table: &str, conditions: [&Option<String>; 2]) -> Result<Option<LocalCode>, PlanError> {
        let mut clauses = None;
        for (keyword, condition) in ["USING", "WITH CHECK"].into_iter().zip(conditions) {
            let Some(condition) = condition else { continue };
            let statement = reparse(&format!("SELECT FROM {table} WHERE ({condition})"))?;
            let query = &analyse(&statement, self.context)?;
            // A view's copy is dropped and made anew, which a policy would not survive.
            let names_copy = query.sharded().any(|sharded| sharded.table.relation.view.is_some());
            let driver = self.drivers(query).into_iter().find(|driver| driver.table.key.item == 0 && !names_copy);
            let Some((driver, start)) = driver.zip(statement.tokens.find(statement.span(), Token::Where)) else {
                return Ok(None);
            };
            let local = template(&on_shards(query)?.render(start + 1..statement.span().end), &[]);
            let colocation = driver.table.colocation;
            let clauses = clauses.get_or_insert_with(|| LocalCode::new(colocation, String::new()));
            clauses.text += &format!(" {keyword} {}", self.redirect_calls(&local, Some(colocation))?.text);
        }
        Ok(clauses)
    }

    /// The tables by whose shards the query can be divided, so that each needs only its own rows and reference tables.
    fn drivers<'a>(&self, query: &Query<'a>) -> Vec<Driver<'a>> {
        let flow = Flow::of(Pinner { query, edits: &Edits::new(query.statement) });
        let uses_system_column = tree::contains(
            &query.statement.node,
            |node| matches!(query.meaning(node), Some(crate::analysis::Meaning::System(_, name)) if name == "ctid"),
        );
        let is_portable = query.tables().all(|(_, table)| table.placement != Placement::Home && !table.is_locked)
            && !query.traits().needs_home
            && !uses_system_column;
        let is_enough = |driver: &Driver| {
            self.is_fixed(driver.table.colocation)
                && query.sharded().all(|other| driver.covers(other))
                && !(TOP..query.levels.len()).any(|level| is_unstable(query, driver, level))
        };
        let tables = query.sharded().filter(|_| is_portable);
        tables.filter_map(|table| Driver::of(query, &flow, table, TOP)).filter(is_enough).collect()
    }
}

fn on_shards<'a>(query: &Query<'a>) -> Result<Edits<'a>, PlanError> {
    let mut edits = Edits::new(query.statement);
    relations::detach_sharded(query, &mut edits)?;
    relations::name_shards(query, &mut edits);
    Ok(edits)
}
