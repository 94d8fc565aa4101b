//! What one group is asked to run.

use bytes::{BufMut, BytesMut};
use howdah_common::error::{Diagnostic, field};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::Parameter;
use howdah_proto::tasks::{Residue, Statement, UNSHARDED};

/// Whose SQL it is, which decides how it takes part in the transaction and what the client hears of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Origin {
    /// The client's own text.
    Client,
    /// The client's own text, of a kind that takes no snapshot, such as `SET`.
    ClientControl,
    /// The client's text, only parsed and described.
    Analysis,
    ControlAnalysis,
    /// Part of a plan.
    Fragment,
    /// Howdah's own, as part of the transaction.
    Internal,
    InternalControl,
    /// A question that has no effect, so it does not bring its group into the transaction.
    Planning,
    /// Likewise outside the transaction, but it draws from sequences, which no rollback undoes.
    Aside,
}

impl Origin {
    /// Whether it brings its group into an open transaction.
    pub fn joins(self) -> bool {
        use Origin::*;
        matches!(self, Client | ClientControl | Fragment | Internal | InternalControl)
    }

    pub fn takes_snapshot(self) -> bool {
        !matches!(self, Origin::ClientControl | Origin::ControlAnalysis | Origin::InternalControl)
    }

    /// Whether the position in an error counts in the client's text.
    pub fn is_clients_text(self) -> bool {
        matches!(self, Origin::Client | Origin::ClientControl | Origin::Analysis | Origin::ControlAnalysis)
    }

    /// The other groups only repeat what the home group has done, and would repeat its notices. What is logged of
    /// Howdah's own statements may show the cluster's key.
    pub fn shows_notice(self, group: GroupId, notice: &Diagnostic) -> bool {
        use Origin::*;
        let is_for_users = matches!(notice.get(field::SEVERITY_UNTRANSLATED), Some("NOTICE" | "WARNING"));
        matches!(self, Client | ClientControl | Fragment | Aside)
            || self == Internal && group == GroupId::HOME && is_for_users
    }
}

/// Whether work gives its transaction an id in PostgreSQL, and so a part in the commit.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Writing {
    No,
    /// Only PostgreSQL can tell.
    Perhaps,
    /// If it counts any row.
    Rows,
}

pub struct Work {
    pub group: GroupId,
    pub origin: Origin,
    pub statements: Vec<Statement>,
    pub writing: Writing,
    /// The mask of the shards that it may read or write.
    pub shards: u64,
    pub residue: Residue,
    /// Its one row holds its count.
    pub counts_in_row: bool,
}

impl Work {
    pub fn new(group: GroupId, origin: Origin, statements: Vec<Statement>) -> Self {
        let (writing, shards) = match origin {
            Origin::Client | Origin::Internal => (Writing::Perhaps, u64::MAX),
            Origin::Aside => (Writing::Perhaps, UNSHARDED),
            _ => (Writing::No, UNSHARDED),
        };
        let residue = if origin == Origin::Aside { Residue::Draws } else { Residue::None };
        Work { group, origin, statements, writing, shards, residue, counts_in_row: false }
    }

    /// For work that may run code which the planner cannot see.
    pub fn opaque(self) -> Self {
        let shards = self.shards | if self.group == GroupId::HOME { UNSHARDED } else { 0 };
        Work { writing: Writing::Perhaps, shards, residue: self.residue.max(Residue::Any), ..self }
    }

    /// Whether running it twice could differ from running it once.
    pub fn has_effects(&self) -> bool {
        self.writing != Writing::No || matches!(self.origin, Origin::ClientControl | Origin::InternalControl)
    }
}

/// Which values are binary: none, all as the one says, or each as its own says.
#[derive(Clone, Default)]
pub struct Formats(pub Vec<bool>);

impl Formats {
    pub fn is_binary(&self, position: usize) -> bool {
        self.0.get(if self.0.len() == 1 { 0 } else { position }).is_some_and(|&binary| binary)
    }
}

/// A connection reuses what it has prepared from the same text with the same `reuse`, unless that is 0.
pub fn statement(sql: &str, parameters: &[Parameter], formats: &Formats, reuse: u64) -> Statement {
    let values: usize =
        parameters.iter().map(|parameter| parameter.value.as_ref().map_or(0, |value| value.len())).sum();
    let mut out = BytesMut::with_capacity(sql.len() + values + 10 * parameters.len() + 2 * formats.0.len() + 9);
    let count = parameters.len() as u16;
    frame::put_cstr(&mut out, sql);
    out.put_u16(count);
    parameters.iter().for_each(|parameter| out.put_u32(parameter.type_id));
    let parse_length = out.len();

    out.put_u16(count);
    parameters.iter().for_each(|parameter| out.put_u16(parameter.binary.into()));
    out.put_u16(count);
    parameters.iter().for_each(|parameter| frame::put_value(&mut out, parameter.value.as_deref()));
    out.put_u16(formats.0.len() as u16);
    formats.0.iter().for_each(|&binary| out.put_u16(binary.into()));
    let mut bind = out.freeze();
    Statement { parse: bind.split_to(parse_length), bind, reuse, ..Statement::default() }
}

/// One of Howdah's own few fixed statements, such as `COMMIT`.
pub fn fixed(sql: &str) -> Statement {
    statement(sql, &[], &Formats::default(), 1)
}
