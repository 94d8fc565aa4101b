//! Binds `INSERT`, `UPDATE`, `DELETE` and `MERGE`.

use super::bind::Binder;
use super::{ItemId, Placement, Source, TOP, Write, calls};
use crate::syntax::tree::{self, child, nodes};
use pg_query::protobuf::{CmdType, InsertStmt, MergeMatchKind, MergeStmt, MergeWhenClause, RangeVar};
use pg_query::{Node, NodeEnum};

impl<'a> Binder<'a> {
    pub fn write(&mut self, node: &'a NodeEnum) {
        let (with, target, returning) = match node {
            NodeEnum::InsertStmt(it) => (&it.with_clause, &it.relation, &it.returning_clause),
            NodeEnum::UpdateStmt(it) => (&it.with_clause, &it.relation, &it.returning_clause),
            NodeEnum::DeleteStmt(it) => (&it.with_clause, &it.relation, &it.returning_clause),
            NodeEnum::MergeStmt(it) => (&it.with_clause, &it.relation, &it.returning_clause),
            _ => return,
        };
        let Some(target) = target else { return };
        self.query.effects.locks_rows |= self.level() != TOP;
        self.with(with);
        let source = match node {
            NodeEnum::InsertStmt(insert) => child(&insert.select_stmt).map(|source| self.statement(source)),
            _ => None,
        };
        let mut write = Write {
            target: self.add_target(target, matches!(node, NodeEnum::DeleteStmt(_))),
            source,
            merge_source: 0..0,
            returning: returning.as_ref().map_or(&[], |returning| &returning.exprs),
            excluded: None,
            assignments: Vec::new(),
        };
        match node {
            NodeEnum::InsertStmt(insert) => self.insert(insert, &mut write),
            NodeEnum::UpdateStmt(update) => {
                self.joined(write.target, &update.from_clause, &update.where_clause);
                self.assignments(&update.target_list, &mut write);
            }
            NodeEnum::DeleteStmt(delete) => self.joined(write.target, &delete.using_clause, &delete.where_clause),
            NodeEnum::MergeStmt(merge) => self.merge(merge, &mut write),
            _ => {}
        }
        self.select_list(write.returning);
        // What is returned is not what was read.
        self.current().outputs.iter_mut().for_each(|output| output.var = None);
        self.current().write = Some(write);
    }

    fn add_target(&mut self, node: &'a RangeVar, only_deletes: bool) -> ItemId {
        let item = self.add_table(node, None, true);
        if let Some(table) = self.query.table(item) {
            let (code, effects) = (&table.relation.write_code, &mut self.query.effects);
            calls::add_code(code, effects);
            let is_sharded = matches!(table.placement, Placement::Sharded { .. });
            effects.uses_sequences |= code.uses_sequences && !is_sharded && !only_deletes;
            if table.placement == Placement::Reference && !effects.reference_targets.contains(&table.relation.id) {
                effects.reference_targets.push(table.relation.id);
            }
        }
        item
    }

    fn joined(&mut self, target: ItemId, from: &'a [Node], condition: &'a Option<Box<Node>>) {
        nodes(from).for_each(|item| self.add_from(item));
        self.conditions(child(condition), target..self.query.items.len());
    }

    fn assignments(&mut self, list: &'a [Node], write: &mut Write<'a>) {
        for target in tree::targets(list) {
            nodes(&target.indirection).for_each(|subscript| self.expression(subscript));
            let value = match child(&target.val) {
                // Each column of `SET (a, b) = …` has a copy of the source.
                Some(NodeEnum::MultiAssignRef(multiple)) => {
                    let source = child(&multiple.source);
                    source.filter(|_| multiple.colno == 1).into_iter().for_each(|source| self.expression(source));
                    tree::assigned(target)
                }
                value => value.inspect(|value| self.expression(value)),
            };
            write.assignments.push((&target.name, value.filter(|_| target.indirection.is_empty())));
        }
    }

    fn insert(&mut self, insert: &'a InsertStmt, write: &mut Write<'a>) {
        tree::targets(&insert.cols)
            .flat_map(|it| nodes(&it.indirection))
            .for_each(|subscript| self.expression(subscript));
        let Some(conflict) = &insert.on_conflict_clause else { return };
        if let Some(arbiter) = &conflict.infer {
            nodes(&arbiter.index_elems).chain(child(&arbiter.where_clause)).for_each(|node| self.expression(node));
        }
        let Some(table) = self.query.table(write.target) else { return };
        let columns = self.query.items[write.target].columns.clone();
        write.excluded = Some(self.add_item(Source::Excluded(table), "excluded", &None, (columns, false)));
        self.assignments(&conflict.target_list, write);
        child(&conflict.where_clause).into_iter().for_each(|condition| self.expression(condition));
        self.frame().entries.pop();
    }

    fn merge(&mut self, merge: &'a MergeStmt, write: &mut Write<'a>) {
        let target = std::mem::take(&mut self.frame().entries);
        child(&merge.source_relation).into_iter().for_each(|source| self.add_from(source));
        let source = self.frame().entries.clone();
        write.merge_source = write.target + 1..self.query.items.len();
        let both = [&*target, &source].concat();

        // A side whose unmatched rows are acted on is not filtered by the join.
        let has = |kind| merge_clauses(merge).any(|clause| clause.match_kind() == kind);
        let first = write.target + usize::from(has(MergeMatchKind::MergeWhenNotMatchedBySource));
        let end =
            if has(MergeMatchKind::MergeWhenNotMatchedByTarget) { write.target + 1 } else { write.merge_source.end };
        self.frame().entries = both.clone();
        self.conditions(child(&merge.join_condition), first..end);

        for clause in merge_clauses(merge) {
            self.frame().entries = match clause.match_kind() {
                MergeMatchKind::MergeWhenNotMatchedByTarget => source.clone(),
                MergeMatchKind::MergeWhenNotMatchedBySource => target.clone(),
                _ => both.clone(),
            };
            child(&clause.condition).into_iter().for_each(|condition| self.expression(condition));
            nodes(&clause.values).for_each(|value| _ = self.list_item(value));
            if clause.command_type() == CmdType::CmdUpdate {
                self.assignments(&clause.target_list, write);
            }
        }
        self.frame().entries = both;
    }
}

pub fn merge_clauses(merge: &MergeStmt) -> impl Iterator<Item = &MergeWhenClause> {
    nodes(&merge.merge_when_clauses).filter_map(|node| match node {
        NodeEnum::MergeWhenClause(clause) => Some(&**clause),
        _ => None,
    })
}
