//! Interleaves the groups' sorted rows for the client, and stops their tasks at its limit.
//!
//! A group is read only when its next row is needed, so the coordinator holds one batch of each.

use super::order::Order;
use super::{Execution, Executor, Formats, Placed, Routed, Rows, Usage};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use howdah_common::error::SqlResult;
use howdah_common::frame::{self, backend};
use howdah_planner::plan::{Access, Merge, Parameter, RowCount};
use std::time::Duration;

/// A cancel costs PostgreSQL a process, which is wasted on a task that is about to end.
const GRACE: Duration = Duration::from_millis(5);

/// A merge that the coordinator can do.
pub struct Merger<'a> {
    merge: &'a Merge,
    pub source: Placed<'a>,
    merging: Merging,
}

pub struct Merging {
    order: Order,
    to_skip: u64,
    to_pass: u64,
    /// The members that have rows at hand, and those rows. The last comes first.
    ready: Vec<(usize, Bytes)>,
    /// The members that have none, and have not been found to have ended.
    awaited: Vec<usize>,
}

/// `None` for a value that PostgreSQL must convert or refuse.
fn row_count(count: Option<RowCount>, default: u64, parameters: &[Parameter]) -> Option<u64> {
    let parameter = match count {
        None => return Some(default),
        Some(RowCount::Constant(count)) => return Some(count),
        Some(RowCount::Parameter(index)) => parameters.get(index)?,
    };
    let count = match (parameter.type_id, parameter.binary, parameter.value.as_deref()) {
        (_, _, None) => return Some(default),
        (20 | 21 | 23, false, Some(text)) => std::str::from_utf8(text).ok()?.parse().ok()?,
        (20 | 21 | 23, true, Some(mut bytes)) if matches!(bytes.len(), 2 | 4 | 8) => bytes.get_int(bytes.len()),
        _ => return None,
    };
    u64::try_from(count).ok()
}

fn first_row(rows: &[u8]) -> &[u8] {
    frame::frames(rows).next().map(|row| row.body()).unwrap_or_default()
}

impl Merging {
    fn add(&mut self, member: usize, rows: Bytes) {
        if rows.is_empty() {
            return self.awaited.push(member);
        }
        let row = first_row(&rows);
        let position = self.ready.partition_point(|(_, other)| self.order.compare(first_row(other), row).is_ge());
        self.ready.insert(position, (member, rows));
    }

    /// Whether no row that is still to come can precede those at hand.
    fn knows_next(&self) -> bool {
        self.awaited.is_empty() || self.order.width() == 0 && !self.ready.is_empty()
    }

    /// Takes rows for as long as the next is known, without their keys.
    fn take(&mut self) -> (Bytes, u64) {
        let (mut out, mut count) = (BytesMut::new(), 0);
        while self.to_pass > 0
            && self.knows_next()
            && let Some((member, mut rows)) = self.ready.pop()
        {
            let row = first_row(&rows);
            if self.to_skip > 0 {
                self.to_skip -= 1;
            } else {
                let mut values = row;
                let width = values.try_get_u16().unwrap_or(0).saturating_sub(self.order.width() as u16);
                for _ in 0..self.order.width() {
                    frame::take_value(&mut values);
                }
                frame::write(&mut out, backend::DATA_ROW, |body| {
                    body.put_u16(width);
                    body.put_slice(values);
                });
                (self.to_pass, count) = (self.to_pass - 1, count + 1);
            }
            rows.advance(frame::HEADER + row.len());
            self.add(member, rows);
        }
        (out.freeze(), count)
    }
}

impl Executor {
    /// `None` if the fragment has to run as it is.
    pub async fn merger<'a>(&mut self, gather: &Placed<'a>, run: &mut Execution<'_>) -> SqlResult<Option<Merger<'a>>> {
        let (Some(merge), [input]) = (gather.merge, gather.inputs) else { return Ok(None) };
        let source = self.route_input(input, run).await?;
        let order = match &merge.keys[..] {
            [] => Order::of(&[], &[]),
            keys => Order::of(keys, &self.layout(input, &source, run).await?.columns),
        };
        let Routed::Fragment(source @ Placed { access: Access::Read, .. }) = source else { return Ok(None) };
        let counts = row_count(merge.offset, 0, &run.parameters).zip(row_count(merge.count, u64::MAX, &run.parameters));
        Ok(order.zip(counts).map(|(order, (to_skip, to_pass))| {
            let awaited = (0..source.places.len()).collect();
            Merger { merge, source, merging: Merging { order, to_skip, to_pass, ready: Vec::new(), awaited } }
        }))
    }

    pub(super) async fn start_merge(
        &mut self,
        Merger { merge, source, merging }: Merger<'_>,
        run: &mut Execution<'_>,
        formats: &Formats,
    ) -> SqlResult<Rows> {
        let clients = (0..merge.width).map(|column| formats.is_binary(column));
        let sent = Formats(merge.keys.iter().map(|_| true).chain(clients).collect());
        for place in &source.places {
            self.load_types(run, place.group, formats).await?;
        }
        let flight = self.start_fragment(source, run, &sent, Usage::Merged(merge)).await?.flight;
        let mut rows = Rows::of(flight, run, formats);
        rows.expect_leading(merge.keys.len());
        (rows.merging, rows.counted) = (Some(Box::new(merging)), Some(0));
        Ok(rows)
    }

    pub(super) async fn merged_rows(&mut self, rows: &mut Rows) -> SqlResult<Option<(Bytes, u64)>> {
        let Some(mut merging) = rows.merging.take() else { return Ok(None) };
        loop {
            // Even with a limit of 0 a task must be heard, because it checks the privileges.
            if !merging.knows_next() {
                let awaited = &merging.awaited;
                match self.next_of_member(rows, |member| awaited.contains(&member)).await? {
                    Some((member, data, _)) => {
                        merging.awaited.retain(|&other| other != member);
                        merging.add(member, data);
                    }
                    None => merging.awaited.clear(),
                }
                continue;
            }
            let (data, count) = merging.take();
            let is_last = merging.to_pass == 0 || merging.ready.is_empty() && merging.awaited.is_empty();
            if is_last {
                self.stop_early(rows).await?;
            } else if count == 0 {
                continue;
            }
            rows.merging = (!is_last).then_some(merging);
            rows.counted = rows.counted.map(|before| before + count);
            return Ok((count > 0).then_some((data, count)));
        }
    }

    /// A cancel would abort a transaction, and a measured task is asked for its plan afterwards. Their tasks run to the
    /// group's own limit.
    async fn stop_early(&mut self, rows: &mut Rows) -> SqlResult<()> {
        if self.transaction.is_open() || self.trace.is_some() {
            return self.drain(&mut rows.flight).await;
        }
        let members = std::mem::replace(&mut rows.flight, super::Flight::of(Vec::new())).members;
        let ended = async {
            for member in &members {
                self.await_end(member.lease).await;
            }
        };
        if tokio::time::timeout(GRACE, ended).await.is_err() {
            self.quiesce().await;
        }
        Ok(())
    }
}
