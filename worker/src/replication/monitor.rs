//! What replication asks of PostgreSQL. It has connections of its own, which no commit that waits for a standby can use up.

use crate::postgres::admin::{Admin, AdminClient, FIRST_DATABASE};
use crate::postgres::supervisor::Supervisor;
use howdah_common::group::{Group, Standby};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use parking_lot::Mutex;
use std::collections::HashMap;
use std::time::Duration;
use tokio::time::Instant;
use tokio_postgres::Error;
use tokio_postgres::types::Type;

/// Names that no standby has, so that commits wait: a primary's that is to stop writes, and a standby's own.
const STOPPED: &str = "howdah_no_standby";
const UNPROMOTED: &str = "howdah_unpromoted";
/// For how long the usual database is left alone, once it is about to be dropped, renamed or copied.
const ABSENCE: Duration = Duration::from_secs(30);
const EXIT_POLL: Duration = Duration::from_millis(5);

/// A standby on a timeline of its own may report any position, but it is sent nothing beyond the fork.
const PROGRESS: &str = "
    SELECT (pg_current_wal_flush_lsn() - '0/0')::int8, application_name, (least(sent_lsn, flush_lsn) - '0/0')::int8,
           sync_priority > 0
    FROM (SELECT) one LEFT JOIN pg_stat_replication ON flush_lsn IS NOT NULL";
const RECEIVED: &str =
    "SELECT (coalesce(greatest(pg_last_wal_receive_lsn(), pg_last_wal_replay_lsn()), '0/0') - '0/0')::int8";
const REPLAYED: &str = "SELECT (coalesce(pg_last_wal_replay_lsn(), '0/0') - '0/0')::int8";
const MAKE_SLOT: &str = "SELECT pg_create_physical_replication_slot($1::name, true)::text \
    WHERE NOT EXISTS (SELECT FROM pg_replication_slots WHERE slot_name = $1 AND restart_lsn IS NOT NULL)";
/// A standby that has lost its slot is copied anew. A full disk would stop the primary.
const DROP_SLOTS: &str = "
    SELECT CASE WHEN active THEN pg_terminate_backend(active_pid)::text ELSE pg_drop_replication_slot(slot_name)::text END
    FROM pg_replication_slots
    WHERE starts_with(slot_name, $1) AND (slot_name <> ALL ($2) OR NOT active AND (restart_lsn IS NULL
        OR pg_current_wal_lsn() - restart_lsn > 4 * pg_size_bytes(current_setting('max_wal_size'))))";
const FREE_SLOT: &str =
    "SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots WHERE slot_name = $1 AND active";

pub struct Monitor {
    admin: Admin,
    absent_until: Mutex<Instant>,
}

/// How far a primary's log has got, and its standbys with it.
pub struct Progress {
    pub flushed: u64,
    /// By label.
    pub standbys: HashMap<String, Sender>,
}

pub struct Sender {
    pub flushed: u64,
    pub is_awaited: bool,
}

/// The value of `synchronous_standby_names` for a group's primary.
pub fn awaited_names(group: &Group) -> String {
    let labels: Vec<_> = group.awaited().map(Standby::label).collect();
    match labels.len() {
        0 if group.policy.stops_writes && group.has_standbys() => STOPPED.into(),
        0 => String::new(),
        count => format!("FIRST {count} ({})", labels.join(", ")),
    }
}

impl Monitor {
    pub fn new(supervisor: &Supervisor, group: GroupId) -> Monitor {
        let admin = Admin::new(supervisor.socket_directory(), supervisor.port(), group);
        Monitor { admin, absent_until: Mutex::new(Instant::now()) }
    }

    pub fn disconnect(&self, database: &str) {
        if database == FIRST_DATABASE {
            *self.absent_until.lock() = Instant::now() + ABSENCE;
            self.admin.disconnect(database);
        }
    }

    /// For a monitor that the coordinators cannot ask to leave a database.
    pub fn disconnect_all(&self) {
        self.admin.disconnect(FIRST_DATABASE);
    }

    pub async fn connect(&self) -> Result<AdminClient<'_>, Error> {
        if Instant::now() < *self.absent_until.lock() {
            self.disconnect_all();
            return Ok(self.admin.connect("template1").await?.once());
        }
        self.admin.connect_anywhere().await
    }

    pub async fn value<T: for<'a> tokio_postgres::types::FromSql<'a>>(&self, query: &str) -> Result<T, Error> {
        self.connect().await?.query_typed_one(query, &[]).await?.try_get(0)
    }

    pub async fn progress(&self) -> Result<Progress, Error> {
        let mut progress = Progress { flushed: 0, standbys: HashMap::new() };
        for row in self.connect().await?.query_typed(PROGRESS, &[]).await? {
            progress.flushed = row.get::<_, i64>(0).cast_unsigned();
            if let (Some(label), Some(flushed)) = (row.get(1), row.get::<_, Option<i64>>(2)) {
                progress.standbys.insert(label, Sender { flushed: flushed.cast_unsigned(), is_awaited: row.get(3) });
            }
        }
        Ok(progress)
    }

    pub async fn received(&self) -> Result<u64, Error> {
        self.value(RECEIVED).await.map(i64::cast_unsigned)
    }

    pub async fn replayed(&self) -> Result<u64, Error> {
        self.value(REPLAYED).await.map(i64::cast_unsigned)
    }

    /// The postmaster starts a backend only after it has told every other process of a change to the settings.
    pub async fn names_in_force(&self) -> Result<String, Error> {
        self.disconnect_all();
        self.names().await
    }

    async fn names(&self) -> Result<String, Error> {
        self.value("SHOW synchronous_standby_names").await
    }

    /// Has commits wait for the standbys that the group names.
    pub async fn configure_primary(&self, group: &Group) -> Result<(), Error> {
        self.configure(&awaited_names(group)).await
    }

    /// Backends wait for standbys only once the checkpointer has seen that there are any. So a standby names one from
    /// the start, and is ready for its promotion.
    pub async fn configure_standby(&self) -> Result<(), Error> {
        self.configure(UNPROMOTED).await
    }

    async fn configure(&self, names: &str) -> Result<(), Error> {
        let present = self.names().await?;
        if present == names {
            return Ok(());
        }
        let client = self.connect().await?;
        if present == STOPPED {
            client.batch_execute("ALTER SYSTEM RESET default_transaction_read_only").await?;
        }
        client
            .batch_execute(&format!("ALTER SYSTEM SET synchronous_standby_names = {}", quote::literal(names)))
            .await?;
        if names == STOPPED {
            client.batch_execute("ALTER SYSTEM SET default_transaction_read_only = on").await?;
        }
        client.batch_execute("SELECT pg_reload_conf()").await
    }

    /// After a failover no slot keeps the log that the others need to rejoin. Hint bits are logged from the next start.
    pub async fn allow_rewinds(&self) -> Result<(), Error> {
        let client = self.connect().await?;
        let unset = "SELECT name FROM pg_settings \
            WHERE name IN ('wal_keep_size', 'wal_log_hints') AND source = 'default' AND NOT pending_restart";
        for row in client.query_typed(unset, &[]).await? {
            let name: &str = row.get(0);
            let value = if name == "wal_keep_size" { "1GB" } else { "on" };
            client.batch_execute(&format!("ALTER SYSTEM SET {name} = '{value}'")).await?;
            client.batch_execute("SELECT pg_reload_conf()").await?;
        }
        Ok(())
    }

    /// Returns once every other client's backend has gone.
    pub async fn end_other_backends(&self) -> Result<(), Error> {
        let client = self.connect().await?;
        let others = "SELECT ARRAY(SELECT pid FROM pg_stat_activity \
            WHERE backend_type = 'client backend' AND pid <> pg_backend_pid())";
        let others: Vec<i32> = client.query_typed_one(others, &[]).await?.get(0);
        let end = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = ANY ($1)";
        while !client.query_typed(end, &[(&others, Type::INT4_ARRAY)]).await?.is_empty() {
            tokio::time::sleep(EXIT_POLL).await;
        }
        Ok(())
    }

    pub async fn checkpoint(&self) -> Result<(), Error> {
        self.connect().await?.batch_execute("CHECKPOINT").await
    }

    /// A shutdown waits until every reader of the log has all of it. Only the awaited standbys are known to be quick.
    pub async fn dismiss_other_readers(&self) -> Result<(), Error> {
        let dismiss = "SELECT pg_terminate_backend(pid) FROM pg_stat_replication WHERE sync_priority = 0";
        self.connect().await?.batch_execute(dismiss).await
    }

    pub async fn make_slot(&self, label: &str) -> Result<(), Error> {
        self.connect().await?.query_typed(MAKE_SLOT, &[(&label, Type::TEXT)]).await.map(drop)
    }

    pub async fn free_slot(&self, label: &str) -> Result<(), Error> {
        self.connect().await?.query_typed(FREE_SLOT, &[(&label, Type::TEXT)]).await.map(drop)
    }

    /// Returns whether there were any to drop. One that is in use goes at the next call.
    pub async fn drop_needless_slots(&self, group: &Group) -> Result<bool, Error> {
        let labels: Vec<_> = group.standbys.values().map(Standby::label).collect();
        let client = self.connect().await?;
        let rows = client
            .query_typed(DROP_SLOTS, &[(&Standby::LABEL_PREFIX, Type::TEXT), (&labels, Type::TEXT_ARRAY)])
            .await?;
        Ok(!rows.is_empty())
    }
}
