//! Finds the shard that takes an append table's new rows, and opens the next when it is full.
//!
//! The size limit is soft: rather than wait for a lock or for Raft, a writer goes on with the full shard.

use super::spool::Spool;
use super::{Call, Executor, Origin};
use crate::transaction::Isolation;
use bytes::BytesMut;
use howdah_common::catalog::{Change, Shard};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame;
use howdah_common::ids::{GroupId, ShardId};
use howdah_common::layout::Layout;
use howdah_planner::plan::Appended;

/// What PostgreSQL stores with each row.
const ROW_OVERHEAD: i64 = 28;
/// Single rows are not weighed. A shard is measured again after as many as could fill it if they were this large.
const LARGE_ROW: i64 = 2048;
const MOST_UNMEASURED_ROWS: i64 = 1000;
/// A shard that could not be closed is tried again after this share of its size.
const GRACE: i64 = 16;

/// One statement's view of the shard that it fills.
pub struct Filling {
    table: Appended,
    pub shard: Shard,
    /// In bytes.
    room: i64,
    most: i64,
    /// They may look empty, because their rows have yet to be written.
    filled: Vec<ShardId>,
}

impl Filling {
    /// False if the shard is full.
    pub fn take(&mut self, row_bytes: usize) -> bool {
        let has_room = self.room > 0;
        self.room -= if has_room { row_bytes as i64 + ROW_OVERHEAD } else { 0 };
        has_room
    }
}

fn unreadable() -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, "a shard's size is unreadable")
}

impl Executor {
    pub async fn start_filling(&mut self, table: Appended) -> SqlResult<Filling> {
        let colocation = self.colocation(table.colocation)?;
        let shard = *colocation.open_shard();
        if colocation.layout == Layout::Single {
            return Ok(Filling { table, shard, room: i64::MAX, most: i64::MAX, filled: Vec::new() });
        }
        let ask =
            Call::new(Origin::Planning, "SELECT * FROM howdah.room_in($1, $2)").bind(table.colocation).bind(shard.id);
        let reply = self.call(shard.group, ask.staying_prepared()).await?;
        let numbers: Vec<i64> = reply.rows.iter().flatten().flatten().filter_map(|text| text.parse().ok()).collect();
        let [room, most] = numbers[..] else { return Err(unreadable()) };
        Ok(Filling { table, shard, room, most, filled: Vec::new() })
    }

    /// The position of the shard for the rows of a `VALUES` list.
    pub(super) async fn position_for(&mut self, table: Appended, rows: usize) -> SqlResult<i32> {
        let (shard, scope) = (*self.colocation(table.colocation)?.open_shard(), self.scope());
        if let Some(allowed) = scope.unmeasured_rows.lock().get_mut(&shard.id).filter(|allowed| **allowed > 0) {
            *allowed -= rows as i64;
            return Ok(shard.min_hash);
        }
        let mut filling = self.start_filling(table).await?;
        if filling.room <= 0 {
            self.move_on(&mut filling).await?;
        }
        let allowed = (filling.room / LARGE_ROW).min(MOST_UNMEASURED_ROWS) - rows as i64;
        scope.unmeasured_rows.lock().insert(filling.shard.id, allowed);
        Ok(filling.shard.min_hash)
    }

    /// Puts its shard's position in the last column of each row.
    pub(super) async fn assign_shards(&mut self, table: Appended, mut rows: Spool) -> SqlResult<Spool> {
        let (mut filling, mut assigned) = (self.start_filling(table).await?, Spool::default());
        for index in 0.. {
            let Some(chunk) = rows.chunk(index).await? else { break };
            let mut copy = BytesMut::with_capacity(chunk.len());
            for row in frame::frames(&chunk) {
                while !filling.take(row.body().len()) {
                    self.move_on(&mut filling).await?;
                }
                copy.extend_from_slice(&row.0[..row.0.len() - size_of::<i32>()]);
                copy.extend_from_slice(&filling.shard.min_hash.to_be_bytes());
            }
            assigned.push(&copy).await?;
        }
        Ok(assigned)
    }

    /// There is room afterwards.
    pub async fn move_on(&mut self, filling: &mut Filling) -> SqlResult<()> {
        filling.filled.push(filling.shard.id);
        (filling.shard, filling.room) = match Box::pin(self.open_next(filling)).await? {
            Some(next) => (next, filling.most),
            None => (filling.shard, filling.most / GRACE),
        };
        Ok(())
    }

    async fn open_next(&mut self, filling: &Filling) -> SqlResult<Option<Shard>> {
        let Appended { colocation: id, namespace, .. } = filling.table;
        if self.isolation() == Isolation::Serializable {
            return Ok(None);
        }
        self.transaction.open_implicitly();
        let key = self.planned.cluster_key.0.clone();
        let keyed = |sql: &str| Call::internal(sql).bind(&key).bind(id);
        let claim = keyed("SELECT howdah.claim_growth($1, $2, $3)").bind(filling.shard.id);
        let is_claimed = self.call(GroupId::HOME, claim).await?.value() == "t";
        // A fixed snapshot would build the shard from an older shell.
        let seen = self.transaction.snapshot.as_ref().map(|catalog| catalog.schema_version);
        if !is_claimed || seen.is_some_and(|seen| seen < self.newest_version.max(self.planned.schema_version)) {
            return Ok(None);
        }

        self.hold_groups(Call::internal("SELECT howdah.hold_groups(true)")).await?;
        let (groups, colocation) = (self.groups(), self.colocation(id)?);
        let ask = Call::internal("SELECT howdah.empty_shards($1)").bind(id);
        let replies = self.call_each(groups.iter().map(|&group| (group, ask.clone())).collect()).await?;
        let empty: Vec<_> = replies.into_iter().flat_map(|reply| reply.rows).flatten().flatten().collect();
        let is_free = |shard: &&Shard| {
            let is_accepted = self.planned.placing_groups().any(|group| group == shard.group);
            is_accepted && empty.contains(&shard.id.to_string()) && !filling.filled.contains(&shard.id)
        };
        let (shard, is_new) = match colocation.shards.iter().find(is_free) {
            Some(&shard) => (shard, false),
            None => {
                let Ok(reserved) = self.coordinator.catalog.reserve_shard().await else { return Ok(None) };
                let last = colocation.shards.last().unwrap_or(&filling.shard).group;
                let turns = self.planned.placing_groups().filter(|&group| group > last);
                let group = turns.chain(self.planned.placing_groups()).next().unwrap_or(GroupId::HOME);
                (Shard::appended(reserved, group), true)
            }
        };
        let open = keyed("SELECT howdah.open_shard($1, $2, $3, $4, $5, $6)").bind(shard.id);
        let open = open.bind(colocation.shards.len() + usize::from(is_new)).bind(namespace);
        let call = |&group| {
            let own: Vec<_> = (is_new && group == shard.group).then_some(shard).into_iter().collect();
            (group, open.clone().bind(serde_json::json!(own)))
        };
        self.call_each(groups.iter().map(call).collect()).await?;
        self.change_schema(vec![Change::OpenShard { database: self.database, colocation: id, shard }]);
        Ok(Some(shard))
    }
}
