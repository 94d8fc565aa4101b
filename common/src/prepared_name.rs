//! The name of a prepared transaction, which tells a worker with no other state whom to ask for the outcome.

use crate::ids::{CoordinatorId, GroupId, TransactionId};
use std::fmt;
use std::str::FromStr;

/// PostgreSQL stores these names, so the prefix carries the format's version.
pub const PREFIX: &str = "howdah1:";

#[derive(Clone, Debug, PartialEq)]
pub struct PreparedName {
    pub transaction: TransactionId,
    pub decider: GroupId,
    /// The SHA-256, in hex, of the token in the decision row. Any role can read this name and insert a row, but none
    /// can forge a decision without the token.
    pub digest: String,
    pub database: String,
}

impl fmt::Display for PreparedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{PREFIX}{}:{}:{}:{}", self.transaction, self.decider, self.digest, self.database)
    }
}

impl FromStr for PreparedName {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        let parse = || {
            let mut parts = name.strip_prefix(PREFIX)?.splitn(4, ':');
            let (coordinator, started) = parts.next()?.split_once('.')?;
            let coordinator = CoordinatorId(coordinator.parse().ok()?);
            Some(PreparedName {
                transaction: TransactionId { coordinator, started: started.parse().ok()? },
                decider: GroupId(parts.next()?.parse().ok()?),
                digest: parts.next()?.to_owned(),
                database: parts.next()?.to_owned(),
            })
        };
        parse().ok_or_else(|| anyhow::anyhow!("{name:?} is not the name of a distributed transaction"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_reads_back() {
        let stored = "howdah1:3.1700000000000000:2:ab12:odd:name";
        let name: PreparedName = stored.parse().unwrap();
        assert_eq!((name.decider, name.database.as_str()), (GroupId(2), "odd:name"));
        assert_eq!(name.to_string(), stored);
        assert!("howdah2:3.1:2:ab12:db".parse::<PreparedName>().is_err());
    }
}
