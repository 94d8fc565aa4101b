//! The archive: a cluster's base backups, WAL and restore points in a folder or a bucket.
//!
//! ```text
//! archive.json                                the format's version, and the cluster that may write here
//! points/<time>-<kind>                        a restore point: the catalog, and a place in each group's WAL
//! groups/<group>/bases/<backup>-<time>/<n>    a tar of PostgreSQL's data, in parts
//! groups/<group>/bases/<backup>-<time>/manifest
//! groups/<group>/wal/<run>/header
//! groups/<group>/wal/<run>/<start>-<end>      those bytes of the WAL
//! ```
//!
//! An object is written only after all that it refers to, and is never changed.

pub mod api;
mod archive;
mod inventory;
pub mod messages;
mod point;
pub mod retention;
mod store;
pub mod verify;
pub mod wal;

pub use archive::{Archive, Damage};
pub use inventory::{Base, BaseId, Inventory, Piece, Run, RunId};
pub use point::{Choice, Kind, Mark, Point, PointId, format_time};

/// How many objects are read or written at once.
pub const TRANSFERS: usize = 4;
