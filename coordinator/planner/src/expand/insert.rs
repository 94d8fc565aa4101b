//! Finds the parts of an `INSERT`.

use crate::analysis::{LevelId, Query, Table};
use crate::facts::Column;
use crate::syntax::splice::Edits;
use crate::syntax::tokens::Span;
use crate::syntax::tree::{self, nodes};
use crate::{PlanError, refuse};
use pg_query::NodeEnum;
use pg_query::protobuf::{InsertStmt, OverridingKind, Token};

pub struct Insert<'a> {
    pub node: &'a InsertStmt,
    pub level: Option<LevelId>,
    /// From `INSERT` to the table's name or alias.
    pub head: Span,
    /// With its parentheses. Empty if there is none.
    pub column_list: Span,
    /// The rows or the query, or `DEFAULT VALUES`.
    pub source: Span,
    /// The column of each source column, or None for a field or element of one. None if their number is unknown.
    pub columns: Option<Vec<Option<&'a Column>>>,
}

/// One row of `VALUES`.
pub struct Row<'a> {
    /// With its parentheses.
    pub span: Span,
    pub items: Vec<(&'a NodeEnum, Span)>,
}

impl<'a> Row<'a> {
    pub fn at(query: &Query, open: usize, items: &'a [pg_query::Node]) -> Self {
        let tokens = &query.statement.tokens;
        Row { span: open..tokens.after(open), items: nodes(items).zip(tokens.items(open)).collect() }
    }
}

impl<'a> Insert<'a> {
    pub fn of(query: &Query<'a>, level: LevelId) -> Option<Self> {
        let (Some(NodeEnum::InsertStmt(node)), Some(write)) = (query.levels[level].node, &query.levels[level].write)
        else {
            return None;
        };
        let (table, tokens) = (query.table(write.target)?, &query.statement.tokens);
        let name = query.statement.relation_name(table.node);
        let head =
            name.start - 2..if table.node.alias.is_some() { tokens.after_identifier(name.end + 1) } else { name.end };
        let column_list = head.end..if node.cols.is_empty() { head.end } else { tokens.after(head.end) };
        let start = column_list.end + if tokens.kind(column_list.end) == Token::Overriding { 3 } else { 0 };
        let end = tokens.parent(name.start).map_or(tokens.len(), |open| tokens.inside(open).end);
        let is_returning =
            |&index: &usize| tokens.kind(index) == Token::Returning && tokens.kind_before(index) != Token::As;
        let conflict = node.on_conflict_clause.as_ref().map(|conflict| tokens.at(conflict.location));
        let source = start..conflict.or_else(|| tokens.outermost(start..end).find(is_returning)).unwrap_or(end);
        let width = write
            .source
            .map_or(Some(0), |source| Some(&query.levels[source]).filter(|it| !it.open).map(|it| it.outputs.len()));
        Some(Insert {
            node,
            level: write.source,
            head,
            column_list,
            source,
            columns: columns(table, &node.cols, width),
        })
    }

    pub fn known_columns(&self) -> Result<&[Option<&'a Column>], PlanError> {
        match &self.columns {
            Some(columns) => Ok(columns),
            None => {
                refuse("cannot tell how many columns this INSERT gives", "List the columns after the table's name.")
            }
        }
    }

    /// The position of a column in the source.
    pub fn position(&self, wanted: &Column) -> Option<usize> {
        self.columns.as_ref()?.iter().position(|column| column.is_some_and(|column| column.number == wanted.number))
    }

    /// None unless the source is a bare `VALUES` with one item for each column.
    pub fn rows(&self, query: &Query) -> Option<Vec<Row<'a>>> {
        let tokens = &query.statement.tokens;
        let keyword = self.source.clone().find(|&index| tokens.kind(index) == Token::Values)?;
        let opens = std::iter::successors(Some(keyword + 1), |&open| Some(tokens.after(open) + 1));
        let rows =
            tree::rows(tree::inserted_values(self.node)?).zip(opens).map(|(items, open)| Row::at(query, open, items));
        let (rows, width): (Vec<_>, _) = (rows.collect(), self.columns.as_ref()?.len());
        rows.iter().all(|row| row.items.len() == width).then_some(rows)
    }

    /// A bare string or NULL in the select list takes its column's type. In a subquery it would become text.
    pub fn type_literals(&self, query: &Query, edits: &mut Edits) {
        let outputs = self.level.map_or(&[][..], |level| &query.levels[level].outputs);
        for (output, column) in outputs.iter().zip(self.columns.iter().flatten()) {
            let literal = output.node.filter(|node| tree::is_null(node) || tree::string_constant(node).is_some());
            if let (Some(span), Some(column)) = (literal.and_then(|node| query.statement.expression(node)), column) {
                edits.replace(span.clone(), format!("CAST({} AS {})", query.statement.slice(span), column.plain_type));
            }
        }
    }

    pub fn ignores_given_identity(&self) -> bool {
        self.node.r#override() == OverridingKind::OverridingUserValue
    }
}

/// The columns that a list names or, without one, the first `width`.
pub fn columns<'a>(
    table: Table<'a>,
    listed: &[pg_query::Node],
    width: Option<usize>,
) -> Option<Vec<Option<&'a Column>>> {
    let relation = table.relation;
    if listed.is_empty() {
        return Some(relation.columns.iter().take(width?).map(Some).collect());
    }
    let whole = |target: &pg_query::protobuf::ResTarget| {
        relation.column(&target.name).filter(|_| target.indirection.is_empty())
    };
    Some(tree::targets(listed).map(|target| Some(&relation.columns[whole(target)?])).collect())
}
