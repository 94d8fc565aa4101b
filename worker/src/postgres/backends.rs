//! Which session each backend serves.

use super::pool::Pool;
use howdah_common::frame::{self, backend};
use howdah_proto::tasks::Backend;
use tokio_postgres::Row;

/// An idle one serves nobody, unless it is kept for a session's advisory locks.
pub const BUSY: &str = "SELECT pid, wait_event_type, wait_event FROM pg_stat_activity \
    WHERE state <> 'idle' OR pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')";

/// Takes a row of [`BUSY`].
pub fn describe(pool: &Pool, row: &Row) -> Option<Backend> {
    let pid = row.get(0);
    let wait = [1, 2].into_iter().filter_map(|column| row.get::<_, Option<String>>(column)).collect();
    Some(Backend { pid, session: pool.owner_of(pid)?.session, wait })
}

/// Makes each notification among the messages name the session that sent it.
pub fn name_notifiers(pool: &Pool, messages: &[u8]) -> Vec<u8> {
    let (mut named, mut start) = (messages.to_vec(), 0);
    for message in frame::frames(messages) {
        let pid = message.body().first_chunk().filter(|_| message.tag() == backend::NOTIFICATION);
        if let Some(owner) = pid.and_then(|&pid| pool.owner_of(i32::from_be_bytes(pid))) {
            named[start + frame::HEADER..][..4].copy_from_slice(&owner.session.to_be_bytes());
        }
        start += message.0.len();
    }
    named
}
