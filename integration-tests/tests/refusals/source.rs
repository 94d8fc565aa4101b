//! Finds the messages of the refusals in the product's Rust and SQL.

use std::collections::BTreeMap;
use std::path::Path;

const PRODUCT: &[&str] = &["cli", "client", "common", "coordinator", "worker"];
/// What comes just before a refusal's message.
const OPENINGS: &[&str] = &["unsupported(", "refuse(", "Refuse { what:", "feature_not_supported USING MESSAGE ="];
/// The places that only pass on a message made elsewhere: the start of what follows the opening, in each file.
const RELAYS: &[(&str, &str)] = &[
    ("common/src/error.rs", "what: impl"),
    ("coordinator/planner/src/lib.rs", "what, hint)"),
    ("coordinator/src/executor/faults.rs", "what, error.get"),
    ("coordinator/src/executor/route.rs", "what, hint)"),
    ("worker/src/schema/sql/base.sql", "what text"),
    // PostgreSQL raises this itself, with no hint.
    ("worker/src/schema/sql/session.sql", "format('cannot call function %s via fastpath"),
];

/// Each message, with `…` for what varies, and a place where it is made.
pub fn refusals(root: &Path) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    let mut paths: Vec<_> = PRODUCT.iter().map(|folder| root.join(folder)).collect();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|it| it == "rs" || it == "sql") && !path.ends_with("tests.rs") {
            let name = path.strip_prefix(root).unwrap().to_str().unwrap();
            found.extend(refusals_in(name, &std::fs::read_to_string(&path).unwrap()));
        }
    }
    found
}

pub fn refusals_in(file: &str, text: &str) -> Vec<(String, String)> {
    let text = text.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let starts = OPENINGS.iter().flat_map(|opening| text.match_indices(opening).map(|(at, it)| (at, at + it.len())));
    let mut found = Vec::new();
    for (at, start) in starts.filter(|(at, _)| !text[..*at].ends_with(|it: char| it == '_' || it.is_alphanumeric())) {
        let (before, argument) = (&text[..at], text[start..].trim_start());
        if RELAYS.iter().any(|(relay, start)| *relay == file && argument.starts_with(start)) {
            continue;
        }
        let place = format!("{file}:{}", before.lines().count());
        let messages = messages(before, argument, if file.ends_with(".sql") { '\'' } else { '"' });
        assert!(
            !messages.is_empty(),
            "{place}: cannot tell this refusal's message. Write it as a literal or a format, in the call or in a `let` or \
             `const` before it. If the call only passes a message on, add it to RELAYS in {}",
            file!()
        );
        found.extend(messages.into_iter().map(|message| (message, place.clone())));
    }
    found
}

/// The argument is a literal, or a name that was last bound to one or to a choice among pairs that begin with one.
fn messages(before: &str, argument: &str, quote: char) -> Vec<String> {
    if let Some(message) = literal(argument, quote) {
        return vec![message];
    }
    let name = argument.split(|it: char| it != '_' && !it.is_alphanumeric()).next().unwrap();
    let bindings = [format!("let {name} ="), format!("const {name}: &str ="), format!("let ({name}, ")];
    let Some((at, binding)) = bindings.iter().filter_map(|it| Some((before.rfind(it)?, it))).max() else {
        return Vec::new();
    };
    let bound = &before[at + binding.len()..];
    if binding.starts_with("let") && bound.contains("fn ") {
        Vec::new()
    } else if binding.ends_with('=') {
        literal(bound, quote).into_iter().collect()
    } else {
        let pairs = bound.match_indices('(').filter(|(at, _)| bound[..*at].ends_with(char::is_whitespace));
        pairs.filter_map(|(at, _)| literal(&bound[at + 1..], quote)).collect()
    }
}

/// The string or the format with which `code` begins.
fn literal(code: &str, quote: char) -> Option<String> {
    let formats = ["format!(", "format(", "pg_catalog.format("];
    let format = formats.iter().find_map(|it| code.trim_start().strip_prefix(it));
    let mut rest = format.unwrap_or(code).trim_start().strip_prefix(quote)?.chars().peekable();
    let mut message = String::new();
    loop {
        match (rest.next()?, quote) {
            ('\'', '\'') if rest.next_if_eq(&quote).is_some() => message.push(quote),
            (end, _) if end == quote => return Some(message),
            ('\\', '"') if rest.peek() == Some(&'\n') => while rest.next_if(|it| it.is_whitespace()).is_some() {},
            ('\\', '"') => message.push(rest.next()?),
            ('{', '"') if format.is_some() => message.extend(rest.find(|it| *it == '}').map(|_| '…')),
            ('%', '\'') if format.is_some() => message.extend(rest.find(char::is_ascii_alphabetic).map(|_| '…')),
            (other, _) => message.push(other),
        }
    }
}

#[test]
fn messages_are_found_however_they_are_written() {
    let found = |file, text| refusals_in(file, text).into_iter().map(|(message, _)| message).collect::<Vec<_>>();
    let rust = r#"
        fn one() { let what = format!("no \"{name}\" \
                                       here"); refuse(what, "Hint."); }
        fn two() { let (what, hint) = match it { A => ("first", "Hint."), B if f("x") => { ("second", "Hint.") } };
                   SqlError::unsupported(what, hint) }"#;
    assert_eq!(found("a.rs", rust), ["first", "second", "no \"…\" here"]);
    assert_eq!(found("a.sql", "PERFORM howdah.refuse(\n format('%s isn''t %1$I', a), 'Hint.')"), ["… isn't …"]);
}
