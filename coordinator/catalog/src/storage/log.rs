//! Raft's log.

use super::{LOG, Store, get, key, put};
use crate::Types;
use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::type_config::alias::{EntryOf, LogIdOf, VoteOf};
use openraft::{LogState, RaftLogReader};
use redb::ReadableTable;
use std::io;
use std::ops::RangeBounds;

impl RaftLogReader<Types> for Store {
    async fn try_get_log_entries<R: RangeBounds<u64> + Send>(&mut self, range: R) -> io::Result<Vec<EntryOf<Types>>> {
        let range = (range.start_bound().cloned(), range.end_bound().cloned());
        self.read(move |transaction| {
            let log = transaction.open_table(LOG)?;
            log.range(range)?.map(|row| Ok(serde_json::from_slice(row?.1.value())?)).collect()
        })
        .await
    }

    async fn read_vote(&mut self) -> io::Result<Option<VoteOf<Types>>> {
        self.get(key::VOTE).await
    }
}

impl RaftLogStorage<Types> for Store {
    type LogReader = Store;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.read(|transaction| {
            let last_purged_log_id = get(transaction, key::PURGED)?;
            let last_log_id = match transaction.open_table(LOG)?.last()? {
                Some((_, json)) => Some(serde_json::from_slice::<EntryOf<Types>>(json.value())?.log_id),
                None => last_purged_log_id,
            };
            Ok(LogState { last_purged_log_id, last_log_id })
        })
        .await
    }

    async fn get_log_reader(&mut self) -> Store {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &VoteOf<Types>) -> io::Result<()> {
        self.put(key::VOTE, *vote).await
    }

    /// A restart replays the log up to here, so it needs no quorum to reach the catalog that it last served.
    async fn save_committed(&mut self, committed: Option<LogIdOf<Types>>) -> io::Result<()> {
        self.put(key::COMMITTED, committed).await
    }

    async fn read_committed(&mut self) -> io::Result<Option<LogIdOf<Types>>> {
        Ok(self.get(key::COMMITTED).await?.flatten())
    }

    async fn append<I>(&mut self, entries: I, flushed: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = EntryOf<Types>> + Send,
    {
        let entries: Vec<_> = entries.into_iter().collect();
        self.write(move |transaction| {
            let mut log = transaction.open_table(LOG)?;
            for entry in entries {
                log.insert(entry.log_id.index, serde_json::to_vec(&entry)?.as_slice())?;
            }
            Ok(())
        })
        .await?;
        flushed.io_completed(Ok(()));
        Ok(())
    }

    async fn truncate_after(&mut self, kept: Option<LogIdOf<Types>>) -> io::Result<()> {
        let first_removed = kept.map_or(0, |kept| kept.index + 1);
        self.write(move |transaction| Ok(transaction.open_table(LOG)?.retain_in(first_removed.., |_, _| false)?)).await
    }

    async fn purge(&mut self, last_removed: LogIdOf<Types>) -> io::Result<()> {
        self.write(move |transaction| {
            transaction.open_table(LOG)?.retain_in(..=last_removed.index, |_, _| false)?;
            put(transaction, key::PURGED, &last_removed)
        })
        .await
    }
}
