//! Puts a CTE's query where it is read, so that it can be divided, or move, like any subquery.

use crate::analysis::{Cte, Level, Query};
use crate::identifier;
use crate::syntax::splice::Edits;
use crate::syntax::tree;
use pg_query::NodeEnum;
use pg_query::protobuf::{CteMaterialize, Token};

pub fn inline_one(query: &Query) -> Option<String> {
    query.ctes.iter().filter(|cte| can_inline(query, cte)).find_map(|cte| inline(query, cte))
}

/// Whether two evaluations could pick different rows, or add floats in different orders.
pub fn may_vary(level: &Level) -> bool {
    level.is_grouped() || level.is_limited() || level.is_distinct() || !level.windows.is_empty()
}

fn can_inline(query: &Query, cte: &Cte) -> bool {
    let Some(body) = cte.body.filter(|&body| !cte.recursive && !query.is_correlated(body)) else { return false };
    let may_vary = query.levels[query.inside(body)].iter().any(may_vary);
    let others = || query.ctes.iter().filter(|other| !std::ptr::eq(*other, cte));
    let is_captured = query.tables().any(|(item, table)| {
        query.is_inside(item, body)
            && table.node.schemaname.is_empty()
            && others().any(|it| it.name == table.node.relname)
    });
    let has_twins =
        query.ctes.iter().enumerate().any(|(at, it)| query.ctes[..at].iter().any(|other| other.name == it.name));
    cte.node.ctematerialized() != CteMaterialize::Always
        && (cte.uses.len() <= 1 || !may_vary)
        && !is_captured
        && !has_twins
}

fn inline(query: &Query, cte: &Cte) -> Option<String> {
    let (statement, tokens) = (query.statement, &query.statement.tokens);
    let span = query.span_of_level(cte.body?)?;
    let (body, name) = (statement.slice(span.clone()), identifier(cte.name));
    let columns: Vec<_> = cte.aliases.iter().map(|alias| identifier(alias)).collect();
    let columns = if columns.is_empty() { String::new() } else { format!(" ({})", columns.join(", ")) };

    let mut edits = Edits::new(statement);
    tree::walk(&statement.node, &mut |node| {
        if let NodeEnum::RangeVar(named) = node
            && named.relname == cte.name
            && named.schemaname.is_empty()
            && !query.tables().any(|(_, table)| std::ptr::eq(table.node, named))
        {
            let subquery = match &named.alias {
                None => format!("({body}) AS {name}{columns}"),
                Some(_) if columns.is_empty() => format!("({body})"),
                Some(_) => format!("(SELECT * FROM ({body}) AS {name}{columns})"),
            };
            edits.replace(statement.relation_name(named), subquery);
        }
        true
    });

    let start = tokens.at(cte.node.location);
    let open =
        std::iter::successors(Some(span.start), |&inner| tokens.parent(inner)).take_while(|&it| it > start).last()?;
    let end = tokens.after(open);
    let definition = match (tokens.kind_before(start), tokens.kind(end)) {
        (_, Token::Ascii44) => start..end + 1,
        (Token::Recursive, _) => start - 2..end,
        _ => start - 1..end,
    };
    edits.replace(definition, "");
    Some(edits.render_all().to_string())
}
