//! Carries the changes that a statement's triggers noted on the shards to the groups that hold the entries.

use super::{Entry, number, shares, text_array, unreadable, work};
use crate::executor::{Call, Executor, Origin, Work, Writing};
use howdah_common::error::SqlResult;
use howdah_common::ids::{ColocationId, GroupId};
use howdah_planner::indexed::IndexId;
use std::collections::{BTreeSet, HashMap};
use std::hash::{DefaultHasher, Hash, Hasher};

/// How many changes are read from a group at a time.
const PAGE: usize = 10_000;
const WATCH: &str = "SELECT pg_catalog.set_config('howdah.index_batch', $1, true), \
                     pg_catalog.set_config('howdah.visiting', $2, true)";
const TAKE: &str = "SELECT * FROM howdah.take_index_changes($1, $2, $3, $4)";
const APPLY: &str = "SELECT howdah.apply_index_changes($1, $2, $3, $4, pg_catalog.current_setting('search_path'))";

/// The changes of the running statement. Without one, the shards refuse to change an indexed value.
#[derive(Default)]
pub struct Batch {
    /// Those that may have noted some.
    groups: BTreeSet<GroupId>,
    /// Rows may be sent to shards that are not their own, in order to conflict there.
    pub(super) has_visitors: bool,
}

struct Change {
    index: IndexId,
    colocation: ColocationId,
    entry: Entry,
    key_hash: i32,
    /// Negative for a removal.
    rows: i64,
    /// The entry that an update put in its place, or empty.
    successor: String,
}

/// One group's changes, removals first.
struct Reader {
    group: GroupId,
    page: Vec<Change>,
    has_more: bool,
}

impl Executor {
    /// Precedes a statement that may change a global index. [`Executor::apply_index_changes`] must follow it.
    pub fn watch_indexes(&mut self) -> &mut Batch {
        self.transaction.open_implicitly();
        self.attempt.index_batch.get_or_insert_default()
    }

    /// Lets the work's group note changes, if the statement may make any.
    pub(in crate::executor) fn watched(&mut self, work: Work) -> Work {
        let may_write = work.origin.joins() && work.writing != Writing::No;
        if let Some(batch) = self.attempt.index_batch.as_mut().filter(|_| may_write) {
            batch.groups.insert(work.group);
            return work.preceded_by(Call::internal(WATCH).bind(self.attempt.began).bind(batch.has_visitors));
        }
        work
    }

    pub async fn apply_index_changes(&mut self) -> SqlResult<()> {
        self.apply_batch("add").await
    }

    /// Likewise for the first entries of a new index, whose duplicates are reported in other words.
    pub async fn fill_new_index(&mut self) -> SqlResult<()> {
        self.apply_batch("build").await
    }

    /// Every removal comes before any addition, since a value may pass from a row in one group to a row in another.
    async fn apply_batch(&mut self, adding: &str) -> SqlResult<()> {
        let Some(batch) = self.attempt.index_batch.take() else { return Ok(()) };
        let reader = |group| Reader { group, page: Vec::new(), has_more: true };
        let mut readers: Vec<_> = batch.groups.into_iter().map(reader).collect();
        self.turn_pages(&mut readers, true).await?;

        let mut successors = HashMap::new();
        while let Some(removals) = self.next_changes(&mut readers, |change| change.rows < 0).await? {
            let updated = removals.iter().filter(|change| !change.successor.is_empty());
            successors.extend(updated.map(|it| (digest(it.index, &it.entry.text), digest(it.index, &it.successor))));
            self.write_entries("remove", removals, None).await?;
        }
        let swapped = find_cycle(successors);
        while let Some(additions) = self.next_changes(&mut readers, |_| true).await? {
            self.write_entries(adding, additions, swapped).await?;
        }
        Ok(())
    }

    /// The wanted changes at the start of each group's page. `None` once there are no more.
    async fn next_changes(
        &mut self,
        readers: &mut [Reader],
        wanted: fn(&Change) -> bool,
    ) -> SqlResult<Option<Vec<Change>>> {
        self.turn_pages(readers, false).await?;
        let changes = readers.iter_mut().flat_map(|reader| reader.page.drain(..reader.page.partition_point(wanted)));
        Ok(Some(changes.collect::<Vec<_>>()).filter(|changes| !changes.is_empty()))
    }

    async fn turn_pages(&mut self, readers: &mut [Reader], is_first: bool) -> SqlResult<()> {
        let due: Vec<_> = readers.iter_mut().filter(|reader| reader.page.is_empty() && reader.has_more).collect();
        if due.is_empty() {
            return Ok(());
        }
        let take = self.index_call(Origin::Internal, TAKE).bind(self.attempt.began).bind(is_first).bind(PAGE);
        let works = due.iter().map(|reader| work(take.clone(), reader.group, 0, Writing::Rows)).collect();
        for (reply, reader) in self.collect_work(works).await?.into_iter().zip(due) {
            reader.has_more = reply.rows.len() == PAGE;
            reader.page = reply.rows.into_iter().map(Change::parse).collect::<SqlResult<_>>()?;
        }
        Ok(())
    }

    /// One index at a time and in the order of their making, as PostgreSQL does. Two writers of one row's values then
    /// meet in the first index and cannot deadlock.
    ///
    /// PostgreSQL checks each row as it goes, so rows that swap values fail in any order. The `swapped` entry is added
    /// twice, which gives that error.
    async fn write_entries(&mut self, action: &str, mut changes: Vec<Change>, swapped: Option<u64>) -> SqlResult<()> {
        changes.sort_by(|a, b| (a.index, &a.entry.text).cmp(&(b.index, &b.entry.text)));
        for changes in changes.chunk_by(|a, b| a.index == b.index) {
            let (index, colocation) = (changes[0].index, self.colocation(changes[0].colocation)?);
            let is_swapped = |it: &&Change| swapped.is_some_and(|swapped| swapped == digest(index, &it.entry.text));
            let rows = changes.iter().chain(changes.iter().filter(is_swapped));
            let rows = rows.map(|change| (change.entry.hash, change.entry.row(change.key_hash, change.rows)));
            let apply = self.index_call(Origin::Internal, APPLY).bind(index).bind(action);
            let works = shares(&colocation, rows).into_iter().map(|(group, share)| {
                work(apply.clone().bind(text_array(&share.items)), group, share.shards, Writing::Rows)
            });
            self.collect_work(works.collect()).await?;
        }
        Ok(())
    }
}

impl Change {
    fn parse(row: Vec<Option<String>>) -> SqlResult<Change> {
        let Ok([index, colocation, Some(entry), key_hash, rows, Some(successor)]) = <[_; 6]>::try_from(row) else {
            return Err(unreadable());
        };
        Ok(Change {
            index: number(index.as_deref())?,
            colocation: ColocationId(number(colocation.as_deref())?),
            entry: Entry::parse(entry)?,
            key_hash: number(key_hash.as_deref())?,
            rows: number(rows.as_deref())?,
            successor,
        })
    }
}

fn digest(index: IndexId, entry: &str) -> u64 {
    let mut hasher = DefaultHasher::new();
    (index, entry).hash(&mut hasher);
    hasher.finish()
}

/// A value that leads back to itself. No two values have the same successor, or the statement fails anyway.
fn find_cycle(mut successors: HashMap<u64, u64>) -> Option<u64> {
    let starts: Vec<_> = successors.keys().copied().collect();
    starts.into_iter().find(|&start| {
        std::iter::successors(successors.remove(&start), |value| successors.remove(value)).any(|value| value == start)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_values_that_come_full_circle_are_swapped() {
        assert_eq!(find_cycle([(1, 2), (2, 3), (3, 4), (7, 8)].into()), None);
        assert!(matches!(find_cycle([(1, 2), (2, 3), (5, 6), (6, 7), (7, 5)].into()), Some(5..=7)));
    }
}
