//! All tests over real processes. They are one binary, because each binary takes long to link.

mod coordinators;
mod copy;
mod crash;
mod differential;
mod dml;
mod explain;
mod faults;
mod flights;
mod generated;
mod global_index;
mod joins;
mod locks;
mod login;
mod merge;
mod plans;
mod schema;
mod sdk;
mod sessions;
mod simulation;
mod spatial;
mod statistics;
mod supervisor;
mod up;
mod visibility;
mod wire;
