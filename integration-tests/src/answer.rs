//! What a server says to a statement, and when two servers have said the same.

use std::fmt;

const FEATURE_NOT_SUPPORTED: &str = "0A000";
/// Floats agree to nine digits: their sums depend on the order of the rows.
const FLOAT_TOLERANCE: f64 = 1e-9;
const ROWS_SHOWN: usize = 5;

/// Values in text form.
pub type Row = Vec<Option<String>>;

#[derive(Clone, Debug, Default)]
pub struct Answer {
    pub columns: Vec<Column>,
    pub rows: Vec<Row>,
    /// One for each statement that completed.
    pub tags: Vec<String>,
    pub error: Option<Failure>,
    pub notices: Vec<String>,
    /// `I` outside a transaction, `T` inside one and `E` in a failed one.
    pub transaction_status: char,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Column {
    pub name: String,
    /// By name, because two servers give a user's type different ids.
    pub type_name: String,
    pub type_modifier: i32,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Failure {
    pub code: String,
    pub message: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
    pub context: Option<String>,
    pub constraint: Option<String>,
}

impl std::error::Error for Failure {}

impl fmt::Display for Failure {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "ERROR {}: {}", self.code, self.message)?;
        let fields = [
            ("constraint", &self.constraint),
            ("detail", &self.detail),
            ("hint", &self.hint),
            ("context", &self.context),
        ];
        for (name, value) in fields {
            if let Some(value) = value {
                write!(formatter, " ({name}: {value})")?;
            }
        }
        Ok(())
    }
}

impl Answer {
    /// Whether this is the one way in which Howdah may differ from PostgreSQL.
    pub fn is_refusal(&self) -> bool {
        self.error.as_ref().is_some_and(|error| error.code == FEATURE_NOT_SUPPORTED && error.hint.is_some())
    }

    /// The rows as `psql -At` prints them, but with `NULL` spelled out.
    pub fn lines(&self) -> Vec<String> {
        self.rows.iter().map(line).collect()
    }

    /// How Howdah's answer, `self`, differs from PostgreSQL's. The order of the rows counts only if `ordered`.
    pub fn difference_from(&self, expected: &Answer, ordered: bool) -> Option<String> {
        let contrast = |what, ours, theirs| Some(format!("{what}\n  Howdah:     {ours}\n  PostgreSQL: {theirs}"));
        let identity = |answer: &Answer| answer.error.clone().map(|error| (error.code, error.constraint));
        if identity(self) != identity(expected) {
            return contrast("the outcomes differ", self.outcome(), expected.outcome());
        }
        // How many rows precede an error is chance.
        if self.error.is_none() {
            if self.columns != expected.columns {
                return contrast("the columns differ", self.heading(), expected.heading());
            }
            if let Some(difference) = self.difference_in_rows(expected, ordered) {
                return Some(difference);
            }
        }
        if self.tags != expected.tags {
            return contrast("the command tags differ", self.tags.join("; "), expected.tags.join("; "));
        }
        if self.transaction_status != expected.transaction_status {
            let (ours, theirs) = (self.transaction_status.to_string(), expected.transaction_status.to_string());
            return contrast("the transaction statuses differ", ours, theirs);
        }
        None
    }

    fn difference_in_rows(&self, expected: &Answer, ordered: bool) -> Option<String> {
        let (ours, theirs) = (self.arranged(ordered), expected.arranged(ordered));
        let agreeing = ours.iter().zip(&theirs).take_while(|(ours, theirs)| self.rows_agree(ours, theirs)).count();
        if agreeing == ours.len() && agreeing == theirs.len() {
            return None;
        }
        let show = |server, rows: &[&Row]| {
            let shown: String =
                rows[agreeing..].iter().take(ROWS_SHOWN).map(|row| format!("\n    {}", line(row))).collect();
            format!("\n  {server} has {} rows; from there:{shown}", rows.len())
        };
        let order = if ordered { "in the order sent" } else { "after sorting" };
        Some(format!(
            "the rows differ at row {}, {order}{}{}",
            agreeing + 1,
            show("Howdah", &ours),
            show("PostgreSQL", &theirs)
        ))
    }

    fn arranged(&self, ordered: bool) -> Vec<&Row> {
        let mut rows: Vec<_> = self.rows.iter().collect();
        if !ordered {
            // Floats sort last and rounded, so that their noise does not shuffle the rows.
            rows.sort_by_cached_key(|row| {
                let cells = || row.iter().enumerate().map(|(index, cell)| (cell, self.float(index, cell)));
                let exact: Row = cells().filter(|(_, float)| float.is_none()).map(|(cell, _)| cell.clone()).collect();
                (
                    exact,
                    cells()
                        .map(|(cell, float)| float.map(|float| format!("{float:.8e}")).or(cell.clone()))
                        .collect::<Row>(),
                )
            });
        }
        rows
    }

    fn rows_agree(&self, ours: &Row, theirs: &Row) -> bool {
        let cells_agree = |(index, (ours, theirs))| match (self.float(index, ours), self.float(index, theirs)) {
            (Some(ours), Some(theirs)) => (ours - theirs).abs() <= FLOAT_TOLERANCE * theirs.abs(),
            _ => ours == theirs,
        };
        ours.len() == theirs.len() && ours.iter().zip(theirs).enumerate().all(cells_agree)
    }

    fn float(&self, index: usize, cell: &Option<String>) -> Option<f64> {
        self.columns.get(index).filter(|column| matches!(column.type_name.as_str(), "float4" | "float8"))?;
        cell.as_ref()?.parse().ok().filter(|float: &f64| float.is_finite())
    }

    fn outcome(&self) -> String {
        self.error.as_ref().map_or_else(|| self.tags.join("; "), Failure::to_string)
    }

    fn heading(&self) -> String {
        let describe = |Column { name, type_name, type_modifier }: &Column| match type_modifier {
            -1 => format!("{name} {type_name}"),
            _ => format!("{name} {type_name} (typmod {type_modifier})"),
        };
        self.columns.iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}

fn line(row: &Row) -> String {
    row.iter().map(|cell| cell.as_deref().unwrap_or("NULL")).collect::<Vec<_>>().join("|")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(type_name: &str, values: &[&str]) -> Answer {
        Answer {
            columns: vec![Column { name: "x".into(), type_name: type_name.into(), type_modifier: -1 }],
            rows: values.iter().map(|value| vec![Some(value.to_string())]).collect(),
            ..Answer::default()
        }
    }

    fn agree(ours: &Answer, theirs: &Answer) -> bool {
        ours.difference_from(theirs, false).is_none()
    }

    #[test]
    fn order_counts_only_when_asked_for_and_duplicates_always_do() {
        let (ours, theirs) = (answer("int4", &["1", "2", "2"]), answer("int4", &["2", "1", "2"]));
        assert!(agree(&ours, &theirs));
        assert!(ours.difference_from(&theirs, true).is_some());
        assert!(!agree(&ours, &answer("int4", &["1", "1", "2"])));
        assert!(!agree(&ours, &answer("int4", &["1", "2"])));
        assert!(!agree(&ours, &answer("int8", &["1", "2", "2"])));
    }

    #[test]
    fn only_floats_may_differ_after_nine_digits() {
        assert!(agree(&answer("float8", &["0.30000000000000004", "NaN"]), &answer("float8", &["NaN", "0.3"])));
        assert!(!agree(&answer("float8", &["0.30000001"]), &answer("float8", &["0.3"])));
        assert!(!agree(&answer("numeric", &["0.30"]), &answer("numeric", &["0.3"])));
    }

    #[test]
    fn errors_agree_by_code_and_constraint() {
        let failed = |code: &str, constraint: &str, message: &str| {
            let constraint = Some(constraint.into());
            let error = Failure { code: code.into(), message: message.into(), constraint, ..Failure::default() };
            Answer { error: Some(error), ..Answer::default() }
        };
        assert!(agree(&failed("23505", "a", "one"), &failed("23505", "a", "other")));
        assert!(!agree(&failed("23505", "a", ""), &failed("23505", "b", "")));
        assert!(!agree(&failed("23505", "a", ""), &failed("23514", "a", "")));
        assert!(!failed("0A000", "", "has no hint").is_refusal());
    }
}
