//! Binds expressions.

use super::bind::Binder;
use super::calls;
use crate::locality::positions::{HASH_FUNCTION, SHARD_FUNCTION};
use crate::syntax::tree::{self, nodes, strings};
use pg_query::NodeEnum;

impl<'a> Binder<'a> {
    pub fn expression(&mut self, node: &'a NodeEnum) {
        let traits = self.note(node);
        match node {
            NodeEnum::SelectStmt(_) => _ = self.statement(node),
            NodeEnum::ColumnRef(reference) => self.column_reference(reference),
            NodeEnum::RowExpr(row) => nodes(&row.args).for_each(|item| _ = self.list_item(item)),
            _ if traits.aggregate => self.aggregate(node),
            _ => self.operands(node),
        }
        if let NodeEnum::SubLink(link) = node
            && let Some(level) = tree::child(&link.subselect).and_then(|inner| self.query.level_of(inner))
        {
            self.query.levels[level].link = Some(link);
        }
        if let NodeEnum::FuncCall(call) = node {
            self.current().windows.extend(call.over.as_deref());
        }
    }

    /// Records what one node does, without its operands.
    pub fn note(&mut self, node: &'a NodeEnum) -> calls::Traits {
        let facts = self.query.context.facts;
        let name = match node {
            NodeEnum::FuncCall(call) => strings(&call.funcname),
            NodeEnum::TypeCast(cast) => cast.type_name.as_ref().map(|it| strings(&it.names)).unwrap_or_default(),
            _ => Vec::new(),
        };
        if let [.., schema, _] = name[..]
            && ![HASH_FUNCTION, SHARD_FUNCTION, calls::SUM_FUNCTION, calls::SUMMAND_FUNCTION]
                .contains(&&*name.join("."))
        {
            self.checked(crate::check_schema(schema));
        }
        calls::request_names(node, facts, &mut self.request);
        calls::add_effects(node, facts, &mut self.query.effects);
        let traits = calls::traits(node, facts);
        self.current().traits = self.current().traits | traits;
        traits
    }

    pub fn operands(&mut self, node: &'a NodeEnum) {
        tree::each_child(node, &mut |operand| self.expression(operand));
    }

    /// An aggregate belongs to the innermost level whose columns it uses.
    fn aggregate(&mut self, node: &'a NodeEnum) {
        let (level, first_reference) = (self.level(), self.referenced_levels.len());
        let after_grouping = std::mem::replace(&mut self.frame().after_grouping, false);
        self.operands(node);
        self.frame().after_grouping = after_grouping;
        let used = self.referenced_levels[first_reference..].iter().copied();
        let owner = used.filter(|&used| used <= level).max().unwrap_or(level);
        match node {
            NodeEnum::FuncCall(call) if owner == level => self.current().aggregates.push(call),
            _ => self.query.levels[owner].has_hidden_aggregate = true,
        }
        // A column whose level is uncertain may be this level's own.
        self.current().has_hidden_aggregate |= owner != level;
    }
}
