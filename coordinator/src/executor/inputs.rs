//! Reads a fragment's inputs and brings their rows to its groups.

use super::delivered::Delivered;
use super::delivery::Delivery;
use super::render::Renderer;
use super::retention::Sight;
use super::route::{Place, Placed, Routed};
use super::shapes::Layout;
use super::{Execution, Executor, Flight, Formats, Piece, Usage};
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::{self, Access, Command, Input};
use howdah_proto::tasks::Cut;
use rustc_hash::FxHashSet;
use std::collections::BTreeMap;
use std::fmt::Write;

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

    /// Returns the inputs of each place, and the order for [`super::Rows`]. Where rows go by hash, the shards that get
    /// none leave `placed`.
    pub(super) async fn deliver(
        &mut self,
        placed: &mut Placed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<(Vec<Vec<Delivered>>, Vec<usize>)> {
        let column_types = std::mem::take(&mut run.column_types);
        let delivered = if self.spread.is_running() {
            self.deliver_in_turn(placed, run).await?
        } else {
            self.deliver_together(placed, run).await?
        };
        run.column_types = column_types;
        Ok(delivered)
    }

    /// In a spread every read has the same snapshot, so each input can go by itself.
    async fn deliver_in_turn(
        &mut self,
        placed: &Placed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<(Vec<Vec<Delivered>>, Vec<usize>)> {
        let mut delivered: Vec<_> = placed.places.iter().map(|_| Vec::new()).collect();
        for input in placed.inputs {
            let source = self.route_input(input, run).await?;
            let layout = self.layout(input, &source, run).await?;
            let places = if self.spread.is_shared(input) { &self.every_group() } else { &placed.places };
            let stores = match self.spread.shared_rows(input) {
                Some(stores) => stores,
                None => {
                    let mut delivery = Delivery::new(layout.clone(), places, false);
                    self.read_source(input, source, &mut delivery, run).await?;
                    self.trace.iter_mut().for_each(|trace| trace.note_moved(input, delivery.moved));
                    let stores = self.complete(delivery).await?;
                    self.spread.share(input, &stores);
                    stores
                }
            };
            for (own, inputs) in placed.places.iter().zip(&mut delivered) {
                let found = places.iter().zip(&stores).filter(|(place, _)| place.group == own.group);
                inputs.extend(found.map(|(_, store)| store.renamed(layout.clone())));
            }
        }
        Ok((delivered, Vec::new()))
    }

    async fn deliver_together(
        &mut self,
        placed: &mut Placed<'_>,
        run: &mut Execution<'_>,
    ) -> SqlResult<(Vec<Vec<Delivered>>, Vec<usize>)> {
        let keeps_order = placed.access == Access::Write { returning: true };
        let (mut deliveries, mut leaves, mut nested) = (Vec::new(), Vec::new(), Vec::new());
        for (index, input) in placed.inputs.iter().enumerate() {
            let source = self.route_input(input, run).await?;
            deliveries.push(Delivery::new(self.layout(input, &source, run).await?, &placed.places, keeps_order));
            match source {
                Routed::Fragment(leaf @ Placed { access: Access::Read, inputs: [], sql, .. })
                    if !sql.consults_retained() =>
                {
                    leaves.push((index, leaf))
                }
                source => nested.push((index, source)),
            }
        }
        if leaves.len() > 1 {
            let mut flight = self.start_leaves(&leaves, &deliveries, run).await?;
            let read: Vec<_> = leaves.iter().map(|(index, _)| *index).collect();
            while let Some(piece) = self.pull(&mut flight).await? {
                if let Piece::Rows { rows, .. } = piece {
                    self.absorb(&rows, &read, &mut deliveries).await?;
                }
            }
        } else {
            nested.splice(0..0, leaves.pop().map(|(index, leaf)| (index, Routed::Fragment(leaf))));
        }
        for (index, source) in nested {
            self.read_source(&placed.inputs[index], source, &mut deliveries[index], run).await?;
        }

        let order = deliveries.iter().find_map(Delivery::order).unwrap_or_default();
        let mut used: FxHashSet<_> = deliveries.iter().flat_map(Delivery::shards_with_rows).collect();
        let mut delivered: Vec<_> = placed.places.iter().map(|_| Vec::new()).collect();
        for (input, delivery) in placed.inputs.iter().zip(deliveries) {
            self.trace.iter_mut().for_each(|trace| trace.note_moved(input, delivery.moved));
            let stores = self.complete(delivery).await?;
            delivered.iter_mut().zip(stores).for_each(|(inputs, store)| inputs.push(store));
        }
        if placed.inputs.iter().any(|input| input.delivery == plan::Delivery::ByHash) {
            // With no rows at all one shard still runs, which checks the privileges.
            if used.is_empty() {
                used.insert(placed.places[0].shards[0].id);
            }
            placed.places.iter_mut().for_each(|place| place.shards.retain(|shard| used.contains(&shard.id)));
            let pairs = placed.places.drain(..).zip(delivered).filter(|(place, _)| !place.shards.is_empty());
            (placed.places, delivered) = pairs.unzip();
        }
        Ok((delivered, order))
    }

    async fn read_source(
        &mut self,
        input: &Input,
        source: Routed<'_>,
        delivery: &mut Delivery,
        run: &mut Execution<'_>,
    ) -> SqlResult<()> {
        if let Routed::Kept(stage) = source {
            for chunk in 0.. {
                let Some(rows) = run.kept_rows(stage, chunk).await? else { break };
                self.absorb(&rows, &[0], std::slice::from_mut(delivery)).await?;
            }
            return Ok(());
        }
        let formats = delivery.layout.formats();
        let mut flight = Box::pin(self.start_step(source, run, &formats, Usage::Run)).await?.flight;
        // Diverted rows overtake those that the coordinator still has, and one task's rows may have an order.
        let may_divert = flight.members.len() > 1 || input.delivery == plan::Delivery::Partitioned;
        while let Some(piece) = self.pull(&mut flight).await? {
            if let Piece::Rows { rows, .. } = piece {
                self.absorb(&rows, &[0], std::slice::from_mut(delivery)).await?;
            }
            if may_divert && delivery.wants_diversion() {
                self.divert(delivery, &flight);
            }
        }
        delivery.moved.rows = flight.count();
        delivery.moved.direct_bytes = flight.members.iter().map(|member| member.diverted_bytes).sum();
        delivery.moved.bytes += delivery.moved.direct_bytes;
        Ok(())
    }

    /// Each group reads its part of all these inputs in one statement, so that they share a snapshot.
    async fn start_leaves(
        &mut self,
        leaves: &[(usize, Placed<'_>)],
        deliveries: &[Delivery],
        run: &mut Execution<'_>,
    ) -> SqlResult<Flight> {
        let layouts: Vec<_> = leaves.iter().map(|(index, _)| &*deliveries[*index].layout).collect();
        let formats = layouts.iter().flat_map(|layout| &layout.columns).map(|shape| shape.is_binary());
        let formats = Formats([true].into_iter().chain(formats).collect());
        let mut by_group: BTreeMap<GroupId, Vec<(usize, &Place)>> = BTreeMap::new();
        for (tag, (_, leaf)) in leaves.iter().enumerate() {
            leaf.places.iter().for_each(|place| by_group.entry(place.group).or_default().push((tag, place)));
        }
        let sight = self.sight(Some(by_group.keys().copied().collect()), run).await?;
        let mut works = Vec::new();
        for (group, parts) in by_group {
            self.load_types(run, group, &formats).await?;
            let statements = sight.read(Renderer::new(run, group, &[]), &formats, |renderer| {
                for (index, &(tag, place)) in parts.iter().enumerate() {
                    renderer.text(if index == 0 { "" } else { " UNION ALL " });
                    renderer.text(&format!("SELECT {tag}{} FROM (", padded_columns(&layouts, tag)));
                    renderer.union(&leaves[tag].1, place);
                    renderer.text(&format!(") AS input ({})", layouts[tag].names()));
                }
            })?;
            let shards = parts.iter().fold(0, |mask, (_, place)| mask | place.mask());
            works.push(run.work(group, shards, Access::Read, statements));
        }
        let flight =
            self.launch_seeing(works, if sight == Sight::Retained { Cut::None } else { Cut::AtBind }, run).await?;
        if self.trace.is_some() {
            leaves.iter().try_for_each(|(_, leaf)| self.trace_tasks(leaf, &[], &flight, run, Usage::Run))?;
        }
        Ok(flight)
    }

    /// Takes rows of the inputs in `read`, which are tagged if there are several.
    async fn absorb(&mut self, rows: &[u8], read: &[usize], deliveries: &mut [Delivery]) -> SqlResult<()> {
        for row in frame::frames(rows) {
            let values = row.body().get(2..).unwrap_or_default();
            let own = if let [only] = *read { Some((only, values)) } else { untag(values, deliveries, read) };
            own.and_then(|(input, values)| deliveries[input].add(values))
                .ok_or_else(|| SqlError::raised(SqlState::INTERNAL_ERROR, "a row of an input has no place to go"))?;
        }
        for delivery in deliveries {
            self.spill(delivery).await?;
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
