//! Reads a fragment's inputs and brings their rows to its groups: a few as array parameters, many in scratch tables.

use super::render::Renderer;
use super::route::{Place, Placed, Routed};
use super::scratch::Scratch;
use super::shapes::Layout;
use super::{Execution, Executor, Flight, Formats, Piece, Usage};
use bytes::{BufMut, BytesMut};
use howdah_common::catalog::Shard;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{Access, Command, Input, Parameter};
use howdah_proto::tasks::Cut;
use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::Arc;

/// An input goes to a scratch table once it has this much for one group, and then in batches of this size.
const ARRAY_BYTES: usize = 1 << 20;
const BATCH_BYTES: usize = 64 << 10;
/// `RETURNING` is put back in the source's order, for which the coordinator must hold its rows, up to this many.
const MAX_ORDERED_ROWS: usize = 100_000;

/// An input as one group has it.
pub struct Delivered {
    layout: Arc<Layout>,
    store: Store,
}

enum Store {
    /// One for each column.
    Arrays(Vec<Parameter>),
    Table(String),
}

/// An input on its way.
struct Delivery {
    layout: Arc<Layout>,
    /// One for each place.
    bins: Vec<Bin>,
}

#[derive(Default)]
struct Bin {
    /// As in `DataRow` and in a binary `COPY`: the number of values, and then each.
    rows: BytesMut,
    scratch: Option<Scratch>,
}

/// Where the rows of a fragment's inputs go.
struct Destinations<'a> {
    places: &'a [Place],
    /// Each shard, in order of hash, with its place and whether any row has come for it.
    shards: Vec<(Shard, usize, bool)>,
    /// The place and the shard of each row that went by hash, unless there are too many.
    arrivals: Vec<(usize, usize)>,
}

impl Delivered {
    pub fn empty(layout: Arc<Layout>) -> Self {
        Delivered { store: Store::Arrays(arrays(&layout, &[])), layout }
    }

    pub fn is_scratch(&self) -> bool {
        matches!(self.store, Store::Table(_))
    }

    pub fn arrays(&self) -> &[Parameter] {
        if let Store::Arrays(arrays) = &self.store { arrays } else { &[] }
    }

    /// Writes the subquery that reads it. Its arrays are the parameters from `first` on.
    pub fn write(&self, out: &mut String, first: usize, shard: Option<&Shard>) {
        write!(out, "(SELECT {} FROM ", self.layout.restored).ok();
        match &self.store {
            Store::Table(name) => {
                write!(out, "(SELECT * FROM howdah.{name} WHERE howdah.is_intact('howdah.{name}')) AS input").ok()
            }
            Store::Arrays(arrays) => {
                let calls: Vec<_> =
                    (first..first + arrays.len()).map(|number| format!("pg_catalog.unnest(${number})")).collect();
                write!(out, "ROWS FROM ({}) AS input ({})", calls.join(", "), self.layout.names()).ok()
            }
        };
        if let Some(Shard { min_hash, max_hash, .. }) = shard.filter(|_| self.layout.is_hashed) {
            write!(out, " WHERE c{} BETWEEN {min_hash} AND {max_hash}", self.layout.columns.len()).ok();
        }
        out.push(')');
    }
}

/// Turns rows into one binary array for each column.
fn arrays(layout: &Layout, mut rows: &[u8]) -> Vec<Parameter> {
    const HEADER: usize = 20;
    let mut columns: Vec<_> = layout.columns.iter().map(|_| BytesMut::zeroed(HEADER)).collect();
    let mut count = 0;
    while rows.split_off(..2).is_some() {
        columns.iter_mut().for_each(|column| frame::put_value(column, frame::take_value(&mut rows).flatten()));
        count += 1;
    }
    let arrays = columns.into_iter().zip(&layout.columns).map(|(mut array, shape)| {
        let mut header = &mut array[..HEADER];
        // One dimension, perhaps NULLs, the type, the length and the first subscript.
        [1, 1, shape.carrier().element, count, 1].into_iter().for_each(|word| header.put_u32(word));
        Parameter { type_id: shape.carrier().array, binary: true, value: Some(array.freeze()) }
    });
    arrays.collect()
}

impl<'a> Destinations<'a> {
    fn new(places: &'a [Place]) -> Self {
        let shards = places
            .iter()
            .enumerate()
            .flat_map(|(index, place)| place.shards.iter().map(move |&shard| (shard, index, false)));
        let mut shards: Vec<_> = shards.collect();
        shards.sort_by_key(|(shard, ..)| shard.min_hash);
        Destinations { places, shards, arrivals: Vec::new() }
    }

    /// The position in their source of the rows that went by hash, as the places and their shards take them.
    fn order(&self) -> Vec<usize> {
        let mut order: Vec<_> = (0..self.arrivals.len()).filter(|_| self.arrivals.len() <= MAX_ORDERED_ROWS).collect();
        order.sort_by_key(|&row| self.arrivals[row]);
        order
    }

    /// `values` are one row's, without their number.
    fn add(&mut self, delivery: &mut Delivery, values: &[u8]) -> Option<()> {
        let width = delivery.layout.columns.len() as u16;
        let put = |bin: &mut Bin| {
            bin.rows.put_u16(width);
            bin.rows.put_slice(values);
        };
        if !delivery.layout.is_hashed {
            delivery.bins.iter_mut().for_each(put);
            return Some(());
        }
        let hash = i32::from_be_bytes(*values.last_chunk()?);
        let position = self.shards.partition_point(|(shard, ..)| shard.max_hash < hash);
        let (_, place, has_rows) = self.shards.get_mut(position).filter(|(shard, ..)| shard.min_hash <= hash)?;
        *has_rows = true;
        if self.arrivals.len() <= MAX_ORDERED_ROWS {
            self.arrivals.push((*place, position));
        }
        put(&mut delivery.bins[*place]);
        Some(())
    }
}

/// Picks one input's values out of a row that has a tag and then a place for each of these inputs.
fn untag<'a>(mut values: &'a [u8], deliveries: &[Delivery], read: &[usize]) -> Option<(usize, &'a [u8])> {
    let tag = usize::try_from(i32::from_be_bytes(frame::take_value(&mut values)??.try_into().ok()?)).ok()?;
    let mut start = values;
    for &input in read.get(..=tag)? {
        start = values;
        for _ in &deliveries[input].layout.columns {
            frame::take_value(&mut values)?;
        }
    }
    Some((read[tag], &start[..start.len() - values.len()]))
}

impl Executor {
    pub(super) async fn route_input<'a>(&mut self, input: &'a Input, run: &mut Execution<'_>) -> SqlResult<Routed<'a>> {
        self.route(&input.source, Command::Select, run).await
    }

    /// Returns the inputs of each place, and the order for [`super::Rows`]. Where rows go by hash, the shards that get none leave `placed`.
    pub(super) async fn deliver(
        &mut self,
        placed: &mut Placed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<(Vec<Vec<Delivered>>, Vec<usize>)> {
        let column_types = std::mem::take(&mut run.column_types);
        let (mut deliveries, mut leaves, mut nested) = (Vec::new(), Vec::new(), Vec::new());
        for (index, input) in placed.inputs.iter().enumerate() {
            let source = self.route_input(input, run).await?;
            let layout = self.layout(input, &source, run).await?;
            deliveries.push(Delivery { layout, bins: placed.places.iter().map(|_| Bin::default()).collect() });
            match source {
                Routed::Fragment(leaf @ Placed { access: Access::Read, inputs: [], .. }) => leaves.push((index, leaf)),
                source => nested.push((index, source)),
            }
        }

        let mut destinations = Destinations::new(&placed.places);
        if !leaves.is_empty() {
            let flight = self.start_leaves(&leaves, &deliveries, run).await?;
            let read: Vec<_> = leaves.iter().map(|(index, _)| *index).collect();
            self.absorb(flight, &read, &mut deliveries, &mut destinations).await?;
        }
        for (index, source) in nested {
            if let Routed::Kept(stage) = source {
                for chunk in 0.. {
                    let Some(rows) = run.kept_rows(stage, chunk).await? else { break };
                    self.absorb_rows(&rows, &[index], &mut deliveries, &mut destinations).await?;
                }
                continue;
            }
            let formats = deliveries[index].layout.formats();
            let rows = Box::pin(self.start_step(source, run, &formats, Usage::Run)).await?;
            self.absorb(rows.flight, &[index], &mut deliveries, &mut destinations).await?;
        }
        run.column_types = column_types;

        let is_hashed = deliveries.iter().any(|delivery| delivery.layout.is_hashed);
        let order =
            if placed.access == (Access::Write { returning: true }) { destinations.order() } else { Vec::new() };
        let used: Vec<_> =
            destinations.shards.iter().filter(|(.., has_rows)| *has_rows).map(|(shard, ..)| shard.id).collect();
        let mut delivered: Vec<_> = placed.places.iter().map(|_| Vec::new()).collect();
        for Delivery { layout, bins } in deliveries {
            for (inputs, bin) in delivered.iter_mut().zip(bins) {
                let store = match bin.scratch {
                    Some(scratch) => Store::Table(self.finish_scratch(scratch, bin.rows.freeze()).await?),
                    None => Store::Arrays(arrays(&layout, &bin.rows)),
                };
                inputs.push(Delivered { layout: layout.clone(), store });
            }
        }
        if is_hashed {
            // With no rows at all one shard still runs, which checks the privileges.
            let used = if used.is_empty() { vec![placed.places[0].shards[0].id] } else { used };
            placed.places.iter_mut().for_each(|place| place.shards.retain(|shard| used.contains(&shard.id)));
            let pairs = placed.places.drain(..).zip(delivered).filter(|(place, _)| !place.shards.is_empty());
            (placed.places, delivered) = pairs.unzip();
        }
        Ok((delivered, order))
    }

    /// Each group reads its part of all these inputs in one statement, so that they share a snapshot.
    async fn start_leaves(
        &mut self,
        leaves: &[(usize, Placed<'_>)],
        deliveries: &[Delivery],
        run: &mut Execution<'_>,
    ) -> SqlResult<Flight> {
        let layouts: Vec<_> = leaves.iter().map(|(index, _)| &*deliveries[*index].layout).collect();
        let is_tagged = leaves.len() > 1;
        let formats = layouts.iter().flat_map(|layout| &layout.columns).map(|shape| shape.is_binary());
        let formats = Formats(is_tagged.then_some(true).into_iter().chain(formats).collect());
        let mut by_group: BTreeMap<GroupId, Vec<(usize, &Place)>> = BTreeMap::new();
        for (tag, (_, leaf)) in leaves.iter().enumerate() {
            leaf.places.iter().for_each(|place| by_group.entry(place.group).or_default().push((tag, place)));
        }
        let mut works = Vec::new();
        for (group, parts) in by_group {
            self.load_types(run, group, &formats).await?;
            let mut renderer = Renderer::new(run, group, &[]);
            for (index, &(tag, place)) in parts.iter().enumerate() {
                if is_tagged {
                    renderer.text(if index == 0 { "" } else { " UNION ALL " });
                    renderer.text(&format!("SELECT {tag}{} FROM (", padded_columns(&layouts, tag)));
                }
                renderer.union(&leaves[tag].1, place);
                if is_tagged {
                    renderer.text(&format!(") AS input ({})", layouts[tag].names()));
                }
            }
            let shards = parts.iter().fold(0, |mask, (_, place)| mask | place.mask());
            works.push(run.work(group, shards, Access::Read, vec![renderer.finish(&formats)?]));
        }
        self.launch(works, Cut::AtBind).await
    }

    /// Reads a flight that has the rows of the inputs in `read`.
    async fn absorb(
        &mut self,
        mut flight: Flight,
        read: &[usize],
        deliveries: &mut [Delivery],
        destinations: &mut Destinations<'_>,
    ) -> SqlResult<()> {
        while let Some(piece) = self.pull(&mut flight).await? {
            if let Piece::Rows { rows, .. } = piece {
                self.absorb_rows(&rows, read, deliveries, destinations).await?;
            }
        }
        Ok(())
    }

    async fn absorb_rows(
        &mut self,
        rows: &[u8],
        read: &[usize],
        deliveries: &mut [Delivery],
        destinations: &mut Destinations<'_>,
    ) -> SqlResult<()> {
        for row in frame::frames(rows) {
            let values = row.body().get(2..).unwrap_or_default();
            let own = if let [only] = *read { Some((only, values)) } else { untag(values, deliveries, read) };
            own.and_then(|(input, values)| destinations.add(&mut deliveries[input], values))
                .ok_or_else(|| SqlError::raised(SqlState::INTERNAL_ERROR, "a row of an input has no place to go"))?;
        }
        for Delivery { layout, bins } in deliveries.iter_mut() {
            for (bin, place) in bins.iter_mut().zip(destinations.places) {
                if bin.scratch.is_none() && bin.rows.len() > ARRAY_BYTES {
                    bin.scratch = Some(self.open_scratch(place.group, layout).await?);
                }
                if let Some(scratch) = bin.scratch.as_mut().filter(|_| bin.rows.len() > BATCH_BYTES) {
                    self.feed_scratch(scratch, bin.rows.split().freeze()).await?;
                }
            }
        }
        Ok(())
    }
}

/// The columns of the input with this tag, among NULLs for those of the others.
fn padded_columns(layouts: &[&Layout], tag: usize) -> String {
    let mut list = String::new();
    for (other, layout) in layouts.iter().enumerate() {
        for (index, shape) in layout.columns.iter().enumerate() {
            let value = if other == tag { format!("c{}", index + 1) } else { "NULL".into() };
            write!(list, ", {value}::{}", shape.base_type()).ok();
        }
    }
    list
}
