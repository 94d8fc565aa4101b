//! Calls of declared functions. Each shard has a copy of one, which refuses whatever it cannot do right there. So
//! sending a call to the wrong shard can cause a refusal, and never a wrong answer.

use super::{Rewriter, template};
use crate::analysis::{Query, calls};
use crate::facts::{Delegation, Facts, Function, Name, Request};
use crate::plan::{Part, Sql};
use crate::syntax::splice::{Edits, sql};
use crate::syntax::tokens::Tokens;
use crate::syntax::tree;
use crate::{PlanError, identifier};
use howdah_common::ids::ColocationId;
use howdah_common::quote;
use pg_query::NodeEnum;
use pg_query::protobuf::{FuncCall, Token};

/// Present if every function that a call may mean has its copies in the same schemas.
fn common<'a>(overloads: impl Iterator<Item = &'a Function>) -> Option<&'a Delegation> {
    let mut delegations = overloads.map(|function| function.delegation.as_ref());
    let first = delegations.next()??;
    let is_alike = |other: &Delegation| (other.colocation, other.namespace) == (first.colocation, first.namespace);
    delegations.all(|other| other.is_some_and(is_alike)).then_some(first)
}

pub fn delegation<'a>(call: &FuncCall, facts: &'a Facts) -> Option<&'a Delegation> {
    common(calls::overloads(call, facts))
}

/// The statement's calls of declared functions.
pub fn delegated<'a>(query: &Query<'a>) -> Vec<(&'a FuncCall, &'a Delegation)> {
    let mut found = Vec::new();
    tree::walk(&query.statement.node, &mut |node| {
        if let NodeEnum::FuncCall(call) = node {
            found.extend(delegation(call, query.context.facts).map(|delegation| (&**call, delegation)));
        }
        true
    });
    found
}

fn copy_name(delegation: &Delegation, name: &str) -> Sql {
    sql![Part::ShardSchema(delegation.namespace), ".", identifier(name)]
}

/// Points the calls at the copies of the shard of `colocation` that runs the statement.
pub fn name_copies(query: &Query, colocation: ColocationId, edits: &mut Edits) {
    for (call, delegation) in delegated(query).into_iter().filter(|(_, it)| it.colocation == colocation) {
        let name = tree::strings(&call.funcname).pop().unwrap_or_default();
        edits.replace(query.statement.tokens.name(call.location, call.funcname.len()), copy_name(delegation, name));
    }
}

/// Stored text whose calls go to the copies.
#[derive(Default)]
pub(super) struct Redirected {
    pub text: String,
    /// That which was asked for, or else that of the first function called.
    pub colocation: Option<ColocationId>,
    pub has_calls: bool,
    /// Conditions that the search path still finds the same functions.
    pub name_checks: Vec<String>,
    pub changes_indexes: bool,
}

impl Rewriter<'_> {
    pub(super) fn redirect_calls(&self, text: &str, colocation: Option<ColocationId>) -> Result<Redirected, PlanError> {
        self.redirect_calls_if(text, colocation, |_| true)
    }

    /// It goes by tokens, because PL/pgSQL has calls outside its queries too.
    pub(super) fn redirect_calls_if(
        &self,
        text: &str,
        colocation: Option<ColocationId>,
        is_wanted: impl Fn(&Delegation) -> bool,
    ) -> Result<Redirected, PlanError> {
        let tokens = Tokens::scan(text).unwrap_or_default();
        let word = |index| word(text, &tokens, index);
        let (mut redirected, mut request, mut copied) =
            (Redirected { colocation, ..Redirected::default() }, Request::default(), 0);
        for open in (1..tokens.len()).filter(|&index| tokens.kind(index) == Token::Ascii40) {
            let is_qualified = open >= 3 && tokens.kind(open - 2) == Token::Ascii46;
            let start = if is_qualified { open - 3 } else { open - 1 };
            let name = Name::new(&if is_qualified { word(start) } else { String::new() }, &word(open - 1));
            // A table, an alias or a CTE may have a list of columns.
            let names_columns = matches!(tokens.kind_before(start), Token::Into | Token::As | Token::With)
                || tokens.kind(tokens.after(open)) == Token::As
                    && tokens.kind(tokens.after(open) + 1) == Token::Ascii40;
            if names_columns || !self.declared.contains(&name.name) {
                continue;
            }
            let Some(all) = self.context.facts.functions.get(&name) else {
                request.functions.insert(name);
                continue;
            };
            let count = tokens.items(open).len();
            let found = common(all.iter().filter(|function| function.takes(count))).filter(|it| is_wanted(it));
            let Some(found) = found.filter(|it| *redirected.colocation.get_or_insert(it.colocation) == it.colocation)
            else {
                continue;
            };
            let bytes = tokens.bytes(start..open);
            redirected.text += &text[copied..bytes.start];
            redirected.text += &template(&copy_name(found, &name.name), &[]);
            copied = bytes.end;
            redirected.has_calls = true;
            redirected.changes_indexes |= found.changes_indexes;
            if !is_qualified {
                let signature = format!("{}({})", identifier(&name.name), found.argument_types);
                redirected.name_checks.push(name_check(&found.schema, &signature, "regprocedure"));
            }
        }
        redirected.text += &text[copied..];
        request.check().map(|()| redirected)
    }
}

/// PostgreSQL folds it to a constant, and parses it again when the search path changes.
pub(super) fn name_check(schema: &str, name: &str, alias_type: &str) -> String {
    let [bare, qualified] = [name, &format!("{}.{name}", identifier(schema))].map(quote::literal);
    format!("{bare}::pg_catalog.{alias_type} OPERATOR(pg_catalog.=) {qualified}::pg_catalog.{alias_type}")
}

/// A token as the name that it would be.
pub(super) fn word(text: &str, tokens: &Tokens, index: usize) -> String {
    let token = &text[tokens.bytes(index..index + 1)];
    match token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')) {
        Some(quoted) => quoted.replace("\"\"", "\""),
        None => token.to_ascii_lowercase(),
    }
}
