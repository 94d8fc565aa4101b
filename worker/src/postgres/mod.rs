//! The worker's PostgreSQL: its process and the connections to it.

pub mod admin;
pub(crate) mod backends;
pub(crate) mod connection;
pub(crate) mod platform;
pub(crate) mod pool;
pub(crate) mod script;
pub(crate) mod settings;
pub mod supervisor;
