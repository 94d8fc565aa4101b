//! Reduces a table's changes to the rows that go and the rows that come, so that one statement can apply them all.

use howdah_common::quote;
use howdah_proto::sync::Value;
use std::collections::HashMap;

type Key = Vec<Option<String>>;

pub struct Fold {
    /// The positions of the columns that identify a row. With none, all of them do, and rows may repeat.
    key: Vec<usize>,
    removed: Vec<String>,
    added: HashMap<Key, Vec<Added>>,
}

struct Added {
    values: Vec<Value>,
    /// The removed row that has its unchanged values, counted from 1.
    origin: Option<usize>,
}

impl Fold {
    pub fn new(key: Vec<usize>) -> Self {
        Fold { key, removed: Vec::new(), added: HashMap::new() }
    }

    /// An empty `old` stands for a row with the key of `new`.
    pub fn change(&mut self, old: Option<Vec<Value>>, mut new: Option<Vec<Value>>) {
        let mut origin = None;
        if let Some(old) = old {
            // A logged value is never NULL if it was large enough to be left out of the new row.
            new.iter_mut().for_each(|new| inherit(new, &old, |value| value.text.is_some()));
            let identity = new.as_ref().filter(|_| old.is_empty()).unwrap_or(&old);
            match self.added.get_mut(&self.key_of(identity)).and_then(Vec::pop) {
                Some(earlier) => {
                    origin = earlier.origin;
                    new.iter_mut().for_each(|new| inherit(new, &earlier.values, |_| true));
                }
                None => {
                    let is_key = |index| self.key.is_empty() || self.key.contains(&index);
                    let values = identity.iter().enumerate().map(|(at, it)| it.text.as_deref().filter(|_| is_key(at)));
                    self.removed.push(quote::array(values));
                    origin = Some(self.removed.len());
                }
            }
        }
        if let Some(values) = new {
            self.added.entry(self.key_of(&values)).or_default().push(Added { values, origin });
        }
    }

    fn key_of(&self, values: &[Value]) -> Key {
        match self.key.is_empty() {
            true => values.iter().map(|value| value.text.clone()).collect(),
            false => self.key.iter().map(|&index| values[index].text.clone()).collect(),
        }
    }

    /// The two parameters of `howdah.applying_statement`.
    pub fn into_rows(self) -> (Vec<String>, Vec<String>) {
        let row = |Added { values, origin }| {
            let unchanged: String = values.iter().map(|value| if value.is_unchanged { '1' } else { '0' }).collect();
            let origin = origin.map(|origin| origin.to_string());
            quote::array(values.iter().map(|it| it.text.as_deref()).chain([origin.as_deref(), Some(&unchanged)]))
        };
        (self.removed, self.added.into_values().flatten().map(row).collect())
    }
}

fn inherit(new: &mut [Value], old: &[Value], is_known: impl Fn(&Value) -> bool) {
    for (new, old) in new.iter_mut().zip(old).filter(|(new, old)| new.is_unchanged && is_known(old)) {
        new.clone_from(old);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `-` is NULL, and `=` is unchanged.
    fn row(text: &str) -> Option<Vec<Value>> {
        let value = |it: &str| Value { text: (!["-", "="].contains(&it)).then(|| it.into()), is_unchanged: it == "=" };
        Some(text.split_whitespace().map(value).collect())
    }

    fn folded(key: Vec<usize>, changes: Vec<[Option<Vec<Value>>; 2]>) -> (Vec<String>, Vec<String>) {
        let mut fold = Fold::new(key);
        changes.into_iter().for_each(|[old, new]| fold.change(old, new));
        let (removed, added) = fold.into_rows();
        let plain = |rows: Vec<String>| Vec::from_iter(rows.iter().map(|row| row.replace('"', "")));
        let mut added = plain(added);
        added.sort();
        (plain(removed), added)
    }

    #[test]
    fn an_unchanged_value_follows_its_row_through_a_change_of_key() {
        let changes = vec![
            [row(""), row("1 a =")],
            [row("1 - -"), row("2 b =")],
            [None, row("1 c large")],
            [row(""), row("1 d =")],
            [None, row("3 e f")],
            [row("3 - -"), None],
        ];
        let (removed, added) = folded(vec![0], changes);
        assert_eq!(removed, ["{1,NULL,NULL}"]);
        assert_eq!(added, ["{1,d,large,NULL,000}", "{2,b,NULL,1,001}"]);
    }

    #[test]
    fn rows_without_a_key_are_counted() {
        let changes = vec![
            [None, row("a x")],
            [row("a x"), None],
            [row("a x"), None],
            [row("a x"), row("b =")],
            [None, row("b x")],
        ];
        let (removed, added) = folded(Vec::new(), changes);
        assert_eq!(removed, ["{a,x}", "{a,x}"]);
        assert_eq!(added, ["{b,x,2,00}", "{b,x,NULL,00}"]);
    }
}
