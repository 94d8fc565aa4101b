//! Bounds the depth of a statement's tree from its tokens, before anything recursive sees it.

use super::tokens::Tokens;
use pg_query::protobuf::Token;

/// The deepest nesting that is parsed. A thread that plans needs a 64 MB stack for it.
const MAX_DEPTH: usize = 1000;

/// The inside of one pair of brackets, or of one `CASE`.
#[derive(Default)]
struct Group {
    is_case: bool,
    /// Joins and set operations, each of which nests everything before it.
    chain: usize,
    /// Operators in the current list item, and the deepest group in it.
    operators: usize,
    inner: usize,
    deepest_item: usize,
    in_between: bool,
}

impl Group {
    fn end_item(&mut self) {
        self.deepest_item = self.deepest_item.max(self.operators + self.inner);
        (self.operators, self.inner) = (0, 0);
    }

    fn depth(&self) -> usize {
        self.chain + self.deepest_item.max(self.operators + self.inner)
    }
}

pub fn is_too_deep(tokens: &Tokens) -> bool {
    let mut outer: Vec<Group> = Vec::new();
    let mut group = Group::default();
    for index in 0..tokens.len() {
        match tokens.kind(index) {
            kind @ (Token::Ascii40 | Token::Ascii91 | Token::Case) => {
                outer.push(std::mem::replace(&mut group, Group { is_case: kind == Token::Case, ..Group::default() }));
            }
            Token::EndP if !group.is_case => {}
            Token::Ascii41 | Token::Ascii93 | Token::EndP => {
                let depth = group.depth() + 1;
                group = outer.pop().unwrap_or_default();
                group.inner = group.inner.max(depth);
            }
            Token::Ascii59 if outer.is_empty() => group = Group::default(),
            Token::And if group.in_between => group.in_between = false,
            Token::Ascii44 | Token::And | Token::Or | Token::When | Token::Select => group.end_item(),
            Token::Join | Token::Union | Token::Intersect | Token::Except => group.chain += 1,
            Token::Between => (group.in_between, group.operators) = (true, group.operators + 1),
            kind if is_operator(kind) => group.operators += 1,
            _ => {}
        }
        if outer.len() + group.depth() > MAX_DEPTH {
            return true;
        }
    }
    false
}

fn is_operator(kind: Token) -> bool {
    use Token::*;
    let symbol = matches!(kind, Ascii37 | Ascii42 | Ascii43 | Ascii45 | Ascii47 | Ascii94 | Op | Typecast);
    let comparison = matches!(kind, Ascii60 | Ascii61 | Ascii62 | LessEquals | GreaterEquals | NotEquals);
    symbol || comparison || matches!(kind, Not | Is | Isnull | Notnull | InP | Like | Ilike | Similar | Collate | At)
}
