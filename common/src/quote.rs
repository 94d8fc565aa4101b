//! Quoting for the few places where SQL text cannot take a bound value.

/// Quotes an identifier.
pub fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}

/// Quotes a string so that it reads the same whatever `standard_conforming_strings` says.
pub fn literal(text: &str) -> String {
    format!("E'{}'", text.replace('\\', "\\\\").replace('\'', "''"))
}

/// Writes the text form of an array, for a bound parameter.
pub fn array<'a>(elements: impl IntoIterator<Item = Option<&'a str>>) -> String {
    let quote = |element: &str| format!("\"{}\"", element.replace('\\', "\\\\").replace('"', "\\\""));
    let elements: Vec<_> = elements.into_iter().map(|element| element.map_or_else(|| "NULL".into(), quote)).collect();
    format!("{{{}}}", elements.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotes_and_backslashes_stay_text() {
        assert_eq!(identifier(r#"a"b"#), r#""a""b""#);
        assert_eq!(literal(r"it's \"), r"E'it''s \\'");
        assert_eq!(array([Some(r#"a"\"#), None, Some("NULL")]), r#"{"a\"\\",NULL,"NULL"}"#);
    }
}
