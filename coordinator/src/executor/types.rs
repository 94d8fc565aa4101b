//! Each group numbers users' types in its own way, and clients know the home group's numbers. They stand in parameter
//! lists, and inside binary arrays and records.

use super::{Call, Executor, Origin};
use bytes::BytesMut;
use howdah_common::error::SqlResult;
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::Parameter;
use rustc_hash::FxHashMap;
use std::collections::HashMap;
use std::sync::Arc;

const FIRST_USER_TYPE: u32 = 16384;
const RECORD: u32 = 2249;
const RECORD_ARRAY: u32 = 2287;
/// Values nested deeper are passed on as they are, for PostgreSQL to refuse.
const MAX_DEPTH: usize = 200;

pub struct TypeMap {
    from_home: Translation,
    to_home: Translation,
}

/// By the number on the side that a value comes from.
#[derive(Default)]
struct Translation(FxHashMap<u32, Counterpart>);

struct Counterpart {
    id: u32,
    layout: Layout,
}

#[derive(Clone, Copy)]
enum Layout {
    Plain,
    Array,
    Record,
    /// A domain over this type.
    As(u32),
    /// With bounds of this type.
    Range(u32),
    /// With ranges of this type.
    Multirange(u32),
}

pub fn is_users(type_id: u32) -> bool {
    type_id >= FIRST_USER_TYPE
}

/// Whether a binary value of the type may hold the number of a user's type.
pub fn may_embed(type_id: u32) -> bool {
    is_users(type_id) || matches!(type_id, RECORD | RECORD_ARRAY)
}

impl TypeMap {
    pub fn parameter(&self, parameter: &Parameter) -> Parameter {
        let mut value = parameter.value.clone();
        if let Some(bytes) = value.as_mut().filter(|_| parameter.binary && may_embed(parameter.type_id)) {
            let mut copy = BytesMut::from(&bytes[..]);
            self.from_home.rewrite(&mut copy, parameter.type_id, 0);
            *bytes = copy.freeze();
        }
        Parameter { type_id: self.from_home.id(parameter.type_id), binary: parameter.binary, value }
    }

    /// `columns` has the home group's type of each binary column, and 0 for the others.
    pub fn rows(&self, mut rows: &mut [u8], columns: &[u32]) -> Option<()> {
        while !rows.is_empty() {
            rows.split_off_mut(..frame::HEADER + 2)?;
            for &type_id in columns {
                self.to_home.rewrite(take_value(&mut rows)?, self.from_home.id(type_id), 0);
            }
        }
        Some(())
    }
}

impl Translation {
    fn id(&self, type_id: u32) -> u32 {
        self.0.get(&type_id).map_or(type_id, |counterpart| counterpart.id)
    }

    /// Stops at anything malformed.
    fn rewrite(&self, mut value: &mut [u8], type_id: u32, depth: usize) -> Option<()> {
        let layout = match type_id {
            _ if depth > MAX_DEPTH => return None,
            RECORD => Layout::Record,
            RECORD_ARRAY => Layout::Array,
            _ => self.0.get(&type_id)?.layout,
        };
        match layout {
            Layout::Plain => {}
            Layout::As(base) => self.rewrite(value, base, depth + 1)?,
            Layout::Range(inner) | Layout::Multirange(inner) => {
                // Its flags, or its count.
                value.split_off_mut(..if matches!(layout, Layout::Range(_)) { 1 } else { 4 })?;
                while may_embed(inner) {
                    self.rewrite(take_value(&mut value)?, inner, depth + 1);
                }
            }
            Layout::Array => {
                let dimensions = u32::from_be_bytes(*value.split_off_mut(..8)?.first_chunk()?) as usize;
                let element = self.rewrite_id(&mut value)?;
                value.split_off_mut(..8 * dimensions)?;
                while may_embed(element) {
                    self.rewrite(take_value(&mut value)?, element, depth + 1);
                }
            }
            Layout::Record => {
                value.split_off_mut(..4)?;
                while let Some(field) = self.rewrite_id(&mut value) {
                    self.rewrite(take_value(&mut value)?, field, depth + 1);
                }
            }
        }
        Some(())
    }

    /// Returns the number that stood there.
    fn rewrite_id(&self, bytes: &mut &mut [u8]) -> Option<u32> {
        let place = bytes.split_off_mut(..4)?.first_chunk_mut()?;
        let id = u32::from_be_bytes(*place);
        *place = self.id(id).to_be_bytes();
        Some(id)
    }
}

/// NULL is empty.
fn take_value<'a>(bytes: &mut &'a mut [u8]) -> Option<&'a mut [u8]> {
    let length = i32::from_be_bytes(*bytes.split_off_mut(..4)?.first_chunk()?);
    bytes.split_off_mut(..usize::try_from(length).unwrap_or(0))
}

type Listing = HashMap<String, (u32, Layout)>;

fn translation(from: &Listing, to: &Listing) -> Translation {
    let pairs = from.iter().filter_map(|(name, &(id, layout))| Some((id, Counterpart { id: to.get(name)?.0, layout })));
    Translation(pairs.collect())
}

impl Executor {
    pub(super) async fn type_map(&mut self, group: GroupId) -> SqlResult<Arc<TypeMap>> {
        let scope = self.scope();
        if let Some(known) = scope.types.lock().get(&group) {
            return Ok(known.clone());
        }
        let (home, other) = (self.list_types(GroupId::HOME).await?, self.list_types(group).await?);
        let map = Arc::new(TypeMap { from_home: translation(&home, &other), to_home: translation(&other, &home) });
        scope.types.lock().insert(group, map.clone());
        Ok(map)
    }

    async fn list_types(&mut self, group: GroupId) -> SqlResult<Listing> {
        let reply = self.call(group, Call::new(Origin::Planning, "SELECT * FROM howdah.user_types()")).await?;
        let listed = reply.rows.iter().filter_map(|row| {
            let [Some(id), Some(name), Some(kind), Some(inner)] = &row[..] else { return None };
            let layout = match kind.as_str() {
                "a" => Layout::Array,
                "c" => Layout::Record,
                "d" => Layout::As(inner.parse().ok()?),
                "r" => Layout::Range(inner.parse().ok()?),
                "m" => Layout::Multirange(inner.parse().ok()?),
                _ => Layout::Plain,
            };
            Some((name.clone(), (id.parse().ok()?, layout)))
        });
        Ok(listed.collect())
    }
}
