//! Finds in a history of appends and reads the anomalies that Howdah's isolation forbids. Their names are Adya's.
//!
//! The final lists give each key's order of writes. A snapshot is one statement's reads, or under `REPEATABLE READ` a
//! whole transaction's. It must hold every commit that was acknowledged before it, all of each commit that it holds, and
//! whatever those came after in a group that they wrote. Commits with no group in common have no promised order, and
//! write skew is allowed.

use crate::load::{Miss, Outcome};
use std::collections::{BTreeMap, BTreeSet};

/// Each key's elements.
pub type Lists = BTreeMap<u64, Vec<u64>>;

#[derive(Clone, Debug)]
pub struct Transaction {
    pub is_repeatable_read: bool,
    pub statements: Vec<Statement>,
    pub outcome: Outcome,
    pub ended: u64,
}

#[derive(Clone, Debug)]
pub struct Statement {
    /// No two statements have the same, so it also serves as the element that is appended.
    pub began: u64,
    pub action: Action,
}

#[derive(Clone, Debug)]
pub enum Action {
    Append(Vec<u64>),
    Read(Lists),
}

/// Transactions are known by their place in it.
pub struct History<'a> {
    pub transactions: &'a [Transaction],
    /// As they were at the end.
    pub lists: &'a Lists,
    /// The worker group of each key.
    pub groups: &'a BTreeMap<u64, usize>,
}

struct Snapshot {
    reader: usize,
    began: u64,
    /// How long each list was in it.
    lengths: BTreeMap<u64, usize>,
}

/// For each transaction, those that come directly before it.
type Graph = Vec<BTreeSet<usize>>;

impl Transaction {
    /// Each key and element, in order.
    fn appends(&self) -> impl Iterator<Item = (u64, u64)> {
        self.statements.iter().flat_map(|statement| {
            let keys = if let Action::Append(keys) = &statement.action { &keys[..] } else { &[] };
            keys.iter().map(|&key| (key, statement.began))
        })
    }
}

impl History<'_> {
    pub fn anomalies(&self) -> Vec<String> {
        let mut found = Vec::new();
        let writers = self.writers(&mut found);
        // The rest relies on lists whose every element has a writer.
        if !found.is_empty() {
            return found;
        }
        let snapshots: Vec<_> = (0..self.transactions.len()).flat_map(|it| self.snapshots(it, &mut found)).collect();

        let mut dependencies: Graph = vec![BTreeSet::new(); self.transactions.len()];
        for pair in writers.values().flat_map(|writers| writers.windows(2)).filter(|pair| pair[0] != pair[1]) {
            dependencies[pair[1]].insert(pair[0]);
        }
        let mut promised = dependencies.clone();
        for snapshot in &snapshots {
            for (key, writer) in latest_writers(snapshot, &writers).filter(|&(_, writer)| writer != snapshot.reader) {
                dependencies[snapshot.reader].insert(writer);
                let mut appends = self.transactions[snapshot.reader].appends();
                if appends.any(|(written, _)| self.groups[&written] == self.groups[&key]) {
                    promised[snapshot.reader].insert(writer);
                }
            }
        }
        let is_in_cycle = |&it: &usize| ancestors(&dependencies, dependencies[it].iter().copied()).contains(&it);
        if let Some(member) = (0..dependencies.len()).find(is_in_cycle) {
            found.push(format!("circular information flow (G0 or G1c): {:?}", self.transactions[member]));
        }
        found.extend(snapshots.iter().filter_map(|snapshot| self.gap(snapshot, &writers, &promised)));
        found
    }

    /// The writer of each element of the final lists.
    fn writers(&self, found: &mut Vec<String>) -> BTreeMap<u64, Vec<usize>> {
        let mut unclaimed = BTreeMap::new();
        for (index, transaction) in self.transactions.iter().enumerate() {
            let kept = transaction.appends().filter(|&append| self.position(append).is_some()).count();
            let is_whole = kept == transaction.appends().count();
            match transaction.outcome {
                Ok(()) if !is_whole => found.push(format!("lost write: {transaction:?}")),
                Err(Miss::Failed) if kept > 0 => found.push(format!("aborted write: {transaction:?}")),
                Err(Miss::Unknown) if kept > 0 && !is_whole => found.push(format!("half a commit: {transaction:?}")),
                _ => {}
            }
            unclaimed.extend(transaction.appends().map(|append| (append, index)));
        }
        let mut writers = BTreeMap::<_, Vec<_>>::new();
        for (&key, list) in self.lists {
            for &element in list {
                match unclaimed.remove(&(key, element)) {
                    Some(writer) => writers.entry(key).or_default().push(writer),
                    None => found.push(format!("repeated or stray element: {element} in list {key}")),
                }
            }
        }
        writers
    }

    fn snapshots(&self, reader: usize, found: &mut Vec<String>) -> Vec<Snapshot> {
        let transaction = &self.transactions[reader];
        let (mut snapshots, mut own) = (Vec::<Snapshot>::new(), Lists::new());
        for Statement { began, action } in &transaction.statements {
            if snapshots.is_empty() || !transaction.is_repeatable_read {
                snapshots.push(Snapshot { reader, began: *began, lengths: BTreeMap::new() });
            }
            let lengths = &mut snapshots.last_mut().expect("one was just added").lengths;
            let mut saw = |key, length| *lengths.entry(key).or_insert(length) == length;
            match action {
                Action::Append(keys) => {
                    for &key in keys {
                        own.entry(key).or_default().push(*began);
                        // Under REPEATABLE READ a write succeeds only on the version that is in the snapshot.
                        let position = self.position((key, own[&key][0])).filter(|_| transaction.is_repeatable_read);
                        if position.is_some_and(|position| !saw(key, position)) {
                            found.push(format!("lost update (P4): list {key} in {transaction:?}"));
                        }
                    }
                }
                Action::Read(lists) => {
                    for (&key, list) in lists {
                        let anomaly = match list.strip_suffix(own.get(&key).map_or(&[][..], Vec::as_slice)) {
                            None => "missed its own write",
                            Some(others) if !self.lists[&key].starts_with(others) => "aborted or reordered read (G1a)",
                            Some(others) if !saw(key, others.len()) => "non-repeatable read",
                            Some(_) => continue,
                        };
                        found.push(format!("{anomaly}: list {key} in {transaction:?}"));
                    }
                }
            }
        }
        snapshots
    }

    /// A commit that the snapshot must hold and does not.
    fn gap(&self, snapshot: &Snapshot, writers: &BTreeMap<u64, Vec<usize>>, promised: &Graph) -> Option<String> {
        let seen: BTreeSet<_> = latest_writers(snapshot, writers).map(|(_, writer)| writer).collect();
        let implied = ancestors(promised, seen.iter().copied());
        snapshot.lengths.iter().find_map(|(key, &length)| {
            let mut missed = writers.get(key)?[length..].iter().filter(|&&writer| writer != snapshot.reader);
            missed.find_map(|writer| {
                let missed = &self.transactions[*writer];
                let anomaly = match missed.outcome {
                    _ if seen.contains(writer) => "fractured or intermediate read (G1b)",
                    _ if implied.contains(writer) => "read skew (G-single)",
                    Ok(()) if missed.ended < snapshot.began => "stale read",
                    _ => return None,
                };
                Some(format!("{anomaly}: in list {key}, {:?} missed {missed:?}", self.transactions[snapshot.reader]))
            })
        })
    }

    fn position(&self, (key, element): (u64, u64)) -> Option<usize> {
        self.lists[&key].iter().position(|&kept| kept == element)
    }
}

/// Who wrote the last element of each list in a snapshot.
fn latest_writers(snapshot: &Snapshot, writers: &BTreeMap<u64, Vec<usize>>) -> impl Iterator<Item = (u64, usize)> {
    snapshot.lengths.iter().filter_map(|(&key, length)| Some((key, writers.get(&key)?[length.checked_sub(1)?])))
}

/// These transactions and all that come before them.
fn ancestors(graph: &Graph, from: impl Iterator<Item = usize>) -> BTreeSet<usize> {
    let (mut reached, mut open) = (BTreeSet::new(), Vec::from_iter(from));
    while let Some(next) = open.pop() {
        if reached.insert(next) {
            open.extend(&graph[next]);
        }
    }
    reached
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keys 0 and 1 share a group.
    const GROUPS: [(u64, usize); 4] = [(0, 0), (1, 0), (2, 1), (3, 2)];

    fn append(element: u64, keys: &[u64]) -> Statement {
        Statement { began: element, action: Action::Append(keys.into()) }
    }

    fn read(began: u64, lists: &[(u64, &[u64])]) -> Statement {
        Statement { began, action: Action::Read(lists.iter().map(|&(key, list)| (key, list.into())).collect()) }
    }

    /// It overlaps every other transaction.
    fn committed<const N: usize>(statements: [Statement; N]) -> Transaction {
        Transaction { is_repeatable_read: false, statements: statements.into(), outcome: Ok(()), ended: 99 }
    }

    fn repeatable<const N: usize>(statements: [Statement; N]) -> Transaction {
        Transaction { is_repeatable_read: true, ..committed(statements) }
    }

    #[track_caller]
    fn expect(anomaly: Option<&str>, transactions: &[Transaction], lists: [&[u64]; 4]) {
        let lists = &(0..).zip(lists.map(Vec::from)).collect();
        let found = History { transactions, lists, groups: &GROUPS.into() }.anomalies();
        let is_expected = anomaly.map_or(found.is_empty(), |name| found.iter().any(|it| it.starts_with(name)));
        assert!(is_expected, "{found:#?}");
    }

    #[test]
    fn writes_last_as_their_outcomes_say() {
        let ended = |outcome| [Transaction { outcome, ..committed([append(1, &[0, 2])]) }];
        expect(None, &ended(Ok(())), [&[1], &[], &[1], &[]]);
        expect(None, &ended(Err(Miss::Unknown)), [&[1], &[], &[1], &[]]);
        expect(None, &ended(Err(Miss::Unknown)), [&[], &[], &[], &[]]);
        expect(Some("lost write"), &ended(Ok(())), [&[1], &[], &[], &[]]);
        expect(Some("aborted write"), &ended(Err(Miss::Failed)), [&[1], &[], &[1], &[]]);
        expect(Some("half a commit"), &ended(Err(Miss::Unknown)), [&[], &[], &[1], &[]]);
        expect(Some("repeated"), &ended(Ok(())), [&[1, 1], &[], &[1], &[]]);
    }

    #[test]
    fn no_level_allows_these() {
        let (first, second) = (committed([append(1, &[0, 2])]), committed([append(2, &[0, 2])]));
        expect(Some("circular"), &[first.clone(), second], [&[1, 2], &[], &[2, 1], &[]]);
        let each_reads_the_other =
            [committed([append(1, &[0]), read(3, &[(2, &[2])])]), committed([append(2, &[2]), read(4, &[(0, &[1])])])];
        expect(Some("circular"), &each_reads_the_other, [&[1], &[], &[2], &[]]);

        let failed = Transaction { outcome: Err(Miss::Failed), ..first.clone() };
        expect(Some("aborted or"), &[failed, committed([read(2, &[(0, &[1])])])], [&[]; 4]);
        let twice = committed([append(1, &[0]), append(2, &[0])]);
        expect(Some("fractured"), &[twice, committed([read(3, &[(0, &[1])])])], [&[1, 2], &[], &[], &[]]);
        let half = committed([read(2, &[(0, &[1]), (2, &[])])]);
        expect(Some("fractured"), &[first.clone(), half], [&[1], &[], &[1], &[]]);
        let earlier = Transaction { ended: 2, ..first };
        expect(Some("stale"), &[earlier, committed([read(3, &[(2, &[])])])], [&[1], &[], &[1], &[]]);
        expect(Some("missed its own"), &[committed([append(1, &[0]), read(2, &[(0, &[])])])], [&[1], &[], &[], &[]]);
    }

    #[test]
    fn only_read_committed_allows_these() {
        for (anomaly, statements, lists) in [
            ("non-repeatable", [read(2, &[(0, &[])]), read(3, &[(0, &[1])])], [&[1][..], &[], &[1], &[]]),
            ("fractured", [read(2, &[(0, &[])]), read(3, &[(2, &[1])])], [&[1], &[], &[1], &[]]),
            ("lost update", [read(2, &[(0, &[])]), append(3, &[0])], [&[1, 3], &[], &[1], &[]]),
        ] {
            let writer = committed([append(1, &[0, 2])]);
            expect(None, &[writer.clone(), committed(statements.clone())], lists);
            expect(Some(anomaly), &[writer, repeatable(statements)], lists);
        }
    }

    #[test]
    fn a_commit_comes_with_what_it_followed_in_its_own_groups() {
        let (cause, reader) = (committed([append(1, &[0])]), committed([read(4, &[(0, &[]), (2, &[3])])]));
        let effect = |keys| committed([read(2, &[(0, &[1])]), append(3, keys)]);
        expect(Some("read skew"), &[cause.clone(), effect(&[1, 2]), reader.clone()], [&[1], &[3], &[3], &[]]);
        expect(None, &[cause, effect(&[2]), reader], [&[1], &[], &[3], &[]]);
    }

    #[test]
    fn write_skew_is_allowed() {
        let skew =
            [repeatable([read(1, &[(0, &[])]), append(3, &[2])]), repeatable([read(2, &[(2, &[])]), append(4, &[0])])];
        expect(None, &skew, [&[4], &[], &[3], &[]]);
    }
}
