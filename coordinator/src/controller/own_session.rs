//! Lets the controller run transactions as a client's session does.

use crate::Coordinator;
use crate::executor::{Executor, Settings};
use crate::wire::Client;
use howdah_common::ids::DatabaseId;
use std::sync::Arc;

const SUPERUSER: &str = "postgres";
/// They override whatever users have set for the role or the database.
const SETTINGS: [(&str, &str); 7] = [
    ("search_path", "pg_catalog"),
    ("role", "none"),
    ("statement_timeout", "0"),
    ("lock_timeout", "0"),
    ("idle_in_transaction_session_timeout", "0"),
    ("default_transaction_read_only", "off"),
    ("default_transaction_isolation", "read committed"),
];

impl Executor {
    /// A superuser's, with no client. Dropping it rolls back what it has not committed.
    pub fn own(coordinator: Arc<Coordinator>, database: DatabaseId, name: &str) -> Executor {
        let mut settings = Settings::default();
        SETTINGS.iter().for_each(|(name, value)| settings.assign(name, Some(&value.to_string())));
        let nobody = Client::new(Box::new(tokio::io::empty()));
        let mut executor = Executor::new(coordinator, nobody, SUPERUSER.into(), name.into(), settings);
        executor.complete_login(database);
        executor
    }
}
