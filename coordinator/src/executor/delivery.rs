//! One input on its way: a few rows become array parameters, and many go to scratch tables.

use super::delivered::Delivered;
use super::route::Place;
use super::scratch::Scratch;
use super::shapes::Layout;
use super::{Executor, Flight, Moved};
use bytes::{BufMut, BytesMut};
use howdah_common::error::SqlResult;
use howdah_common::frame;
use howdah_common::ids::{GroupId, ShardId};
use howdah_proto::tasks::request::Kind;
use howdah_proto::tasks::{BATCH_BYTES, Diversion, HashRange, Outlet, range_of};
use std::sync::Arc;

/// The arrays that one statement may hold of an input. PostgreSQL copies them for each shard that reads them.
const ARRAY_BYTES: usize = 1 << 20;
/// Below this a table costs more than those copies do.
const LEAST_TABLE_BYTES: usize = 128 << 10;
/// Arrays cannot have an index, so those that want one must be short.
const PROBED_ARRAY_BYTES: usize = 8 << 10;
/// `RETURNING` is put back in the source's order, for which the coordinator must hold its rows, up to this many.
const MAX_ORDERED_ROWS: usize = 100_000;

pub struct Delivery {
    pub layout: Arc<Layout>,
    /// One for each place.
    bins: Vec<Bin>,
    /// In order. Empty if every bin gets every row.
    ranges: Vec<HashRange>,
    /// The shard of each range, if they are shards', and whether it may have any rows.
    shards: Vec<(ShardId, bool)>,
    /// The bin and the range of each row, if their order is wanted and there are not too many.
    arrivals: Option<Vec<(usize, usize)>>,
    is_diverted: bool,
    pub moved: Moved,
}

struct Bin {
    group: GroupId,
    /// As in `DataRow` and in a binary `COPY`: the number of values, and then each.
    rows: BytesMut,
    count: usize,
    array_bytes: usize,
    scratch: Option<Scratch>,
}

/// The places' shards, or else an equal share of the hashes for each place.
fn ranges(places: &[Place]) -> (Vec<HashRange>, Vec<(ShardId, bool)>) {
    let shards = places.iter().zip(0..).flat_map(|(place, outlet)| place.shards.iter().map(move |it| (it, outlet)));
    let mut shards: Vec<_> = shards.collect();
    if shards.is_empty() {
        let bound = |position: u32| i64::from(i32::MIN) + (i64::from(position) << 32) / places.len() as i64;
        let share = |outlet| HashRange { min: bound(outlet) as i32, max: (bound(outlet + 1) - 1) as i32, outlet };
        return ((0..places.len() as u32).map(share).collect(), Vec::new());
    }
    shards.sort_by_key(|(shard, _)| shard.min_hash);
    let pairs = shards.into_iter();
    pairs.map(|(it, outlet)| (HashRange { min: it.min_hash, max: it.max_hash, outlet }, (it.id, false))).unzip()
}

impl Delivery {
    pub fn new(layout: Arc<Layout>, places: &[Place], keeps_order: bool) -> Self {
        let bin = |place: &Place| {
            let array_bytes = (ARRAY_BYTES / place.shards.len().max(1)).max(LEAST_TABLE_BYTES);
            let array_bytes = if layout.indexed.is_some() { PROBED_ARRAY_BYTES } else { array_bytes };
            Bin { group: place.group, rows: BytesMut::new(), count: 0, array_bytes, scratch: None }
        };
        let (ranges, shards) = if layout.is_hashed { ranges(places) } else { Default::default() };
        let arrivals = (keeps_order && layout.is_hashed).then(Vec::new);
        let bins = places.iter().map(bin).collect();
        Delivery { layout, bins, ranges, shards, arrivals, is_diverted: false, moved: Moved::default() }
    }

    /// `values` are one row's, without their number.
    pub fn add(&mut self, values: &[u8]) -> Option<()> {
        let width = self.layout.columns.len() as u16;
        let put = |bin: &mut Bin| {
            bin.rows.put_u16(width);
            bin.rows.put_slice(values);
            bin.count += 1;
        };
        self.moved.rows += 1;
        self.moved.bytes += (frame::HEADER + 2 + values.len()) as u64;
        if !self.layout.is_hashed {
            self.bins.iter_mut().for_each(put);
            return Some(());
        }
        let position = range_of(&self.ranges, values)?;
        let bin = self.ranges[position].outlet as usize;
        self.shards.get_mut(position).into_iter().for_each(|(_, has_rows)| *has_rows = true);
        self.arrivals.take_if(|arrivals| arrivals.len() == MAX_ORDERED_ROWS);
        self.arrivals.iter_mut().for_each(|arrivals| arrivals.push((bin, position)));
        put(&mut self.bins[bin]);
        Some(())
    }

    /// The position in their source of the rows that went by hash, as the places and their shards take them.
    pub fn order(&self) -> Option<Vec<usize>> {
        let arrivals = self.arrivals.as_ref()?;
        let mut order: Vec<_> = (0..arrivals.len()).collect();
        order.sort_by_key(|&row| arrivals[row]);
        Some(order)
    }

    pub fn shards_with_rows(&self) -> impl Iterator<Item = ShardId> {
        self.shards.iter().filter(|(_, has_rows)| *has_rows || self.is_diverted).map(|(shard, _)| *shard)
    }

    /// Whether the coordinator should leave the rest of the rows to the workers.
    pub fn wants_diversion(&self) -> bool {
        let is_large = self.bins.iter().any(|bin| bin.scratch.is_some());
        is_large && !self.is_diverted && self.arrivals.is_none()
    }
}

impl Executor {
    /// Moves rows on to scratch tables, once there are enough.
    pub(super) async fn spill(&mut self, delivery: &mut Delivery) -> SqlResult<()> {
        // They are opened together, because the others will soon be as full.
        if delivery.bins.iter().any(|bin| bin.scratch.is_none() && bin.rows.len() > bin.array_bytes) {
            let groups: Vec<_> = delivery.bins.iter().map(|bin| bin.group).collect();
            let opened = self.open_scratches(&groups, &delivery.layout).await?;
            delivery.bins.iter_mut().zip(opened).for_each(|(bin, scratch)| bin.scratch = Some(scratch));
        }
        for bin in &mut delivery.bins {
            if let Some(scratch) = bin.scratch.as_mut().filter(|_| bin.rows.len() >= BATCH_BYTES) {
                self.feed_scratch(scratch, bin.rows.split().freeze()).await?;
            }
        }
        Ok(())
    }

    /// Has the source's workers send their further rows straight to the scratch tables.
    pub(super) fn divert(&mut self, delivery: &mut Delivery, source: &Flight) {
        let outlet = |bin: &Bin| {
            let address = self.planned.groups.get(&bin.group)?.address.clone();
            Some(Outlet { group: bin.group.0, address, scratch_table: bin.scratch.as_ref()?.name.clone() })
        };
        let Some(outlets) = delivery.bins.iter().map(outlet).collect() else { return };
        let diversion = Diversion { outlets, ranges: delivery.ranges.clone() };
        source.members.iter().for_each(|member| self.signal(member, Kind::Divert(diversion.clone())));
        delivery.is_diverted = true;
    }

    /// Returns the input as each place has it.
    pub(super) async fn complete(&mut self, delivery: Delivery) -> SqlResult<Vec<Delivered>> {
        let Delivery { layout, bins, .. } = delivery;
        if bins.iter().all(|bin| bin.scratch.is_none()) {
            return Ok(bins.iter().map(|bin| Delivered::in_arrays(layout.clone(), &bin.rows, bin.count)).collect());
        }
        let loads = bins.into_iter().filter_map(|bin| Some((bin.scratch?, bin.rows.freeze()))).collect();
        let delivered = |table: Option<String>| match table {
            Some(name) => Delivered::in_table(layout.clone(), name),
            None => Delivered::empty(layout.clone()),
        };
        Ok(self.finish_scratches(loads).await?.into_iter().map(delivered).collect())
    }
}
