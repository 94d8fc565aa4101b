//! Where a transfer's rows come from and go to, as the catalog has it now.

use howdah_common::catalog::{Catalog, Colocation, Shard};
use howdah_common::ids::GroupId;
use howdah_common::jobs::{Goal, Piece, Transfer};
use howdah_proto::sync::Replica;
use serde_json::{Value, json};

pub struct Ends {
    pub source: GroupId,
    /// Absent for a table of the home group.
    pub shard: Option<Shard>,
    pub targets: Vec<Target>,
}

pub struct Target {
    pub group: GroupId,
    /// Its database and bandwidth are left to fill in.
    pub replica: Replica,
    /// The hashes whose entries of global indexes it takes over.
    pub entries: Vec<[i32; 2]>,
}

pub fn multirange<'a>(ranges: impl IntoIterator<Item = &'a [i32; 2]>) -> String {
    format!("{{{}}}", Vec::from_iter(ranges.into_iter().map(|[low, high]| format!("[{low},{high}]"))).join(","))
}

impl Ends {
    /// `None` once its shard or its database is gone.
    pub fn of(transfer: &Transfer, catalog: &Catalog) -> Option<Ends> {
        let (order, database) = (&transfer.order, catalog.databases.get(&transfer.order.database)?);
        let colocation = database.colocations.get(&order.colocation)?;
        let shard = match order.goal.source() {
            Some(id) => Some(*colocation.shards.iter().find(|shard| shard.id == id)?),
            None => None,
        };
        let source = shard.map_or(GroupId::HOME, |shard| shard.group);
        let address = &catalog.groups.get(&source)?.address;
        let target = |(group, pieces): (GroupId, Vec<Piece>)| {
            let entries = if group == source { Vec::new() } else { entries(&order.goal, colocation, &pieces) };
            let described = |Piece { copy, shard }: &Piece| json!({ "copy": copy, "id": shard.id, "min_hash": shard.min_hash, "max_hash": shard.max_hash });
            let mut description = json!({
                "id": pieces[0].copy, "colocation": order.colocation, "shard": order.goal.source(),
                "pieces": Value::from_iter(pieces.iter().map(described)), "is_divided": transfer.pieces.len() > 1,
                "entries": multirange(&entries),
            });
            if let Goal::Distribute { plan, .. } = &order.goal {
                description["plan"] = serde_json::from_str(plan).unwrap_or_default();
            }
            let (id, source, description) = (pieces[0].copy.0, address.clone(), description.to_string());
            let cuts_over = !matches!(order.goal, Goal::Replicate { .. });
            Target { group, entries, replica: Replica { id, source, description, cuts_over, ..Replica::default() } }
        };
        Some(Ends { source, shard, targets: transfer.pieces_by_group().into_iter().map(target).collect() })
    }
}

fn entries(goal: &Goal, colocation: &Colocation, pieces: &[Piece]) -> Vec<[i32; 2]> {
    let hashes = |piece: &Piece| match goal {
        Goal::Move { .. } | Goal::Split { .. } => colocation.entry_hashes(&piece.shard),
        Goal::Replicate { .. } | Goal::Distribute { .. } => None,
    };
    pieces.iter().filter_map(hashes).collect()
}
