//! A worker's part in its group: primary or standby, and the way from one to the other.
//!
//! `parts` runs the worker's PostgreSQL as the catalog says, and its services in one `shift` for each part. A primary's
//! `keeper` tends its standbys and says, through `mandate`, whether it may serve. A standby is kept `following`
//! through a `tunnel`. `howdah_common::group` has the argument why no acknowledged commit is lost.

mod assurance;
mod config;
mod following;
mod handover;
mod keeper;
mod mandate;
mod member;
mod monitor;
mod parts;
mod reads;
mod service;
mod shift;
mod tunnel;

pub use config::{FailureConfig, ReplicationConfig, WithoutStandby};
pub use keeper::Keeper;
pub use mandate::{Door, Mandate};
pub use member::Member;
pub use monitor::Monitor;
pub use parts::{Site, run};
pub use reads::Freshness;
pub use service::new as service;

/// How long a task waits for its worker to be allowed to serve.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(30);
