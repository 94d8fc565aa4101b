//! One parsed statement, and the text of its parts.

use super::depth;
use super::tokens::{Span, Tokens};
use super::tree;
use pg_query::NodeEnum;
use pg_query::protobuf::Token;
use std::sync::Arc;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ParseError {
    /// The parser's message. It has no position, so the home group's own error is the better one to show.
    Syntax(String),
    /// It nests more than about a thousand levels deep.
    TooComplex,
}

impl From<pg_query::Error> for ParseError {
    fn from(error: pg_query::Error) -> Self {
        match error {
            pg_query::Error::Parse(message) | pg_query::Error::Scan(message) => ParseError::Syntax(message),
            other => ParseError::Syntax(other.to_string()),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Statement {
    /// This statement alone, from its first token to its last.
    pub text: String,
    /// Its locations count from the start of `text`.
    pub node: NodeEnum,
    /// The byte at which `text` starts in the text that was parsed.
    pub offset: usize,
    pub(crate) tokens: Arc<Tokens>,
}

/// Parses the statements of a text. Empty ones are left out.
pub fn parse(text: &str) -> Result<Vec<Statement>, ParseError> {
    let tokens = Arc::new(Tokens::scan(text)?);
    if depth::is_too_deep(&tokens) {
        return Err(ParseError::TooComplex);
    }
    let mut statements = Vec::new();
    for raw in pg_query::parse(text, 0)?.protobuf.stmts {
        let end = if raw.stmt_len == 0 { tokens.len() } else { tokens.at(raw.stmt_location + raw.stmt_len) };
        let bytes = tokens.bytes(tokens.at(raw.stmt_location)..end);
        let (offset, own) = (bytes.start, &text[bytes]);
        if offset == 0 {
            let tokens = if end == tokens.len() { tokens.clone() } else { Arc::new(Tokens::scan(own)?) };
            let node = raw.stmt.and_then(|stmt| stmt.node);
            statements.extend(node.map(|node| Statement { text: own.to_owned(), node, offset, tokens }));
        } else {
            statements.extend(parse(own)?.into_iter().map(|statement| Statement { offset, ..statement }));
        }
    }
    Ok(statements)
}

impl Statement {
    pub(crate) fn parse_one(text: &str) -> Result<Statement, ParseError> {
        let [statement] = parse(text)?.try_into().map_err(|_| ParseError::Syntax("expected one statement".into()))?;
        Ok(statement)
    }

    /// Whether [`crate::plan`] takes it: `SELECT` without `INTO`, `VALUES`, `INSERT`, `UPDATE`, `DELETE` or `MERGE`.
    pub fn is_query(&self) -> bool {
        match &self.node {
            NodeEnum::SelectStmt(select) => std::iter::successors(Some(select), |select| select.larg.as_ref())
                .all(|select| select.into_clause.is_none()),
            NodeEnum::InsertStmt(_) | NodeEnum::UpdateStmt(_) | NodeEnum::DeleteStmt(_) | NodeEnum::MergeStmt(_) => {
                true
            }
            _ => false,
        }
    }

    /// The statement inside `EXPLAIN`, `DECLARE`, `PREPARE`, `COPY (…) TO` or `CREATE TABLE … AS`, and the query of
    /// `SELECT … INTO`. Its `offset` counts from the start of this statement.
    pub fn inner(&self) -> Option<Statement> {
        let tokens = &self.tokens;
        let after = |kind| tokens.find(self.span(), kind).map(|index| index + 1);
        let span = match &self.node {
            NodeEnum::ExplainStmt(explain) if tokens.kind(1) == Token::Ascii40 && !explain.options.is_empty() => {
                tokens.after(1)..tokens.len()
            }
            NodeEnum::ExplainStmt(explain) => 1 + explain.options.len()..tokens.len(),
            NodeEnum::DeclareCursorStmt(_) => after(Token::For)?..tokens.len(),
            NodeEnum::PrepareStmt(_) => after(Token::As)?..tokens.len(),
            NodeEnum::CopyStmt(copy) if copy.query.is_some() => tokens.inside(1),
            NodeEnum::CreateTableAsStmt(_) => {
                let last = tokens.len() - 1;
                let with = last - if tokens.kind_before(last) == Token::No { 2 } else { 1 };
                let has_data_clause = tokens.kind(last) == Token::DataP && tokens.kind(with) == Token::With;
                after(Token::As)?..if has_data_clause { with } else { tokens.len() }
            }
            NodeEnum::SelectStmt(select) => {
                let leftmost = std::iter::successors(Some(select), |select| select.larg.as_ref()).last()?;
                let name = self.relation_name(leftmost.into_clause.as_ref()?.rel.as_ref()?);
                let into = (0..name.start).rfind(|&index| tokens.kind(index) == Token::Into)?;
                let (before, after) = (self.slice(0..into), self.slice(name.end..tokens.len()));
                return Statement::parse_one(&format!("{before} {after}")).ok();
            }
            _ => return None,
        };
        let offset = tokens.bytes(span.clone()).start;
        Some(Statement { offset, ..Statement::parse_one(self.slice(span)).ok()? })
    }

    /// The text of each argument of `EXECUTE`.
    pub fn execute_arguments(&self) -> Vec<String> {
        if matches!(self.node, NodeEnum::ExecuteStmt(_)) { self.list_after_name() } else { Vec::new() }
    }

    /// The text of each type that `PREPARE` declares.
    pub fn prepare_types(&self) -> Vec<String> {
        if matches!(self.node, NodeEnum::PrepareStmt(_)) { self.list_after_name() } else { Vec::new() }
    }

    fn list_after_name(&self) -> Vec<String> {
        let open = self.tokens.after_identifier(1);
        self.tokens.items(open).into_iter().map(|item| self.slice(item).to_owned()).collect()
    }

    pub(crate) fn span(&self) -> Span {
        0..self.tokens.len()
    }

    pub(crate) fn slice(&self, span: Span) -> &str {
        &self.text[self.tokens.bytes(span)]
    }

    pub(crate) fn relation_name(&self, relation: &pg_query::protobuf::RangeVar) -> Span {
        let qualifiers = [&relation.catalogname, &relation.schemaname].into_iter().filter(|part| !part.is_empty());
        self.tokens.name(relation.location, 1 + qualifiers.count())
    }

    /// The tokens of an expression that is a whole list item, clause or operand of `AND`. They are parsed again, and
    /// None is returned unless they mean the same.
    pub(crate) fn expression(&self, node: &NodeEnum) -> Option<Span> {
        let tokens = &self.tokens;
        let (first, last) = tree::extent(node)?;
        let (mut start, last) = (tokens.at(first), tokens.at(last));
        while let Some(open) = tokens.parent(start).filter(|&open| tokens.after(open) <= last) {
            start = open;
        }
        let mut end = start;
        let mut open_cases = 0;
        loop {
            match tokens.kind(end) {
                Token::Case => open_cases += 1,
                Token::EndP if open_cases > 0 => open_cases -= 1,
                // The tree has no location for the field in `(a).b`.
                Token::Ascii41 if tokens.kind(end + 1) == Token::Ascii46 && tokens.parent(start).is_some() => {
                    start = tokens.parent(start)?;
                }
                Token::Nul | Token::Ascii41 | Token::Ascii93 => break,
                kind if end > last && open_cases == 0 && ends_expression(kind) => break,
                _ => {}
            }
            end = tokens.after(end);
        }
        let outline = tree::outline(node);
        let means_the_same = |span: &Span| {
            let Ok(parsed) = Statement::parse_one(&format!("VALUES ({})", self.slice(span.clone()))) else {
                return false;
            };
            let NodeEnum::SelectStmt(select) = &parsed.node else { return false };
            tree::rows(select).flat_map(tree::nodes).map(tree::outline).eq([outline.clone()])
        };
        // The last token may be a label without `AS`.
        [start..end, start..end - 1].into_iter().find(means_the_same)
    }

    /// The tokens of a query that stands in parentheses, checked as those of an expression are.
    pub(crate) fn subquery(&self, node: &NodeEnum) -> Option<Span> {
        let tokens = &self.tokens;
        let (first, last) = tree::extent(node)?;
        let outline = tree::outline(node);
        std::iter::successors(tokens.parent(tokens.at(first)), |&open| tokens.parent(open))
            .map(|open| tokens.inside(open))
            .filter(|span| span.contains(&tokens.at(last)))
            .take(4)
            .find(|span| {
                Statement::parse_one(self.slice(span.clone())).is_ok_and(|q| tree::outline(&q.node) == outline)
            })
    }

    /// The tokens of an arm of a set operation, checked likewise.
    pub(crate) fn arm(&self, select: &pg_query::protobuf::SelectStmt) -> Option<Span> {
        use Token::{Ascii41, Except, Fetch, For, Intersect, Limit, Offset, Order, Select, Union};
        let (tokens, node) = (&self.tokens, NodeEnum::SelectStmt(Box::new(select.clone())));
        let bare = || {
            let start = (0..tokens.at(tree::extent(&node)?.0)).rfind(|&index| tokens.kind(index) == Select)?;
            let ends = [Ascii41, Except, Fetch, For, Intersect, Limit, Offset, Order, Union];
            let end = tokens.outermost(start..tokens.len()).find(|&index| ends.contains(&tokens.kind(index)));
            let span = start..end.unwrap_or(tokens.len());
            let parsed = Statement::parse_one(self.slice(span.clone())).ok()?;
            (tree::outline(&parsed.node) == tree::outline(&node)).then_some(span)
        };
        bare().or_else(|| self.subquery(&node))
    }
}

fn ends_expression(kind: Token) -> bool {
    use Token::*;
    let of_list = matches!(kind, Ascii44 | And | Or | As | Asc | Desc | NullsP | Using | When | Then | Row | Rows);
    let of_join = matches!(kind, Join | InnerP | Left | Right | Full | Cross | Natural | On);
    let of_query = matches!(kind, Union | Intersect | Except | Order | Limit | Offset | Fetch | For | Returning);
    of_list || of_join || of_query || matches!(kind, From | Into | Where | GroupP | Having | Window)
}

impl Statement {
    /// The tokens of an ordinary call, up to its closing parenthesis.
    pub(crate) fn call(&self, call: &pg_query::protobuf::FuncCall) -> Span {
        let name = self.tokens.name(call.location, call.funcname.len());
        name.start..self.tokens.after(name.end)
    }

    /// The same with its `FILTER`.
    pub(crate) fn filtered_call(&self, call: &pg_query::protobuf::FuncCall) -> Span {
        let own = self.call(call);
        own.start..if call.agg_filter.is_some() { self.tokens.after(own.end + 1) } else { own.end }
    }
}
