//! PostgreSQL's default order of the common types, over their binary form.

use super::shapes::Shape;
use howdah_common::frame;
use howdah_planner::ordinal::unpadded;
use howdah_planner::plan::SortKey;
use std::cmp::Ordering;

type Compare = fn(&[u8], &[u8]) -> Ordering;

/// The order of rows that begin with their keys.
pub struct Order(Vec<(SortKey, Compare)>);

impl Order {
    /// `None` if only PostgreSQL can compare some key.
    pub fn of(keys: &[SortKey], columns: &[Shape]) -> Option<Order> {
        let compare =
            |shape: &Shape| comparison(shape.carrier().element).filter(|_| shape.is_binary() && shape.is_bytewise);
        keys.iter().map(|&key| Some((key, compare(columns.get(key.column)?)?))).collect::<Option<_>>().map(Order)
    }

    pub fn width(&self) -> usize {
        self.0.len()
    }

    /// Takes the bodies of two `DataRow` messages.
    pub fn compare(&self, left: &[u8], right: &[u8]) -> Ordering {
        let pairs = frame::row_values(left).zip(frame::row_values(right));
        let mut orderings = self.0.iter().zip(pairs).map(|((key, compare), pair)| match pair {
            (Some(left), Some(right)) if key.is_descending => compare(right, left),
            (Some(left), Some(right)) => compare(left, right),
            (left, right) if key.has_nulls_first => left.is_some().cmp(&right.is_some()),
            (left, right) => left.is_none().cmp(&right.is_none()),
        });
        orderings.find(|ordering| ordering.is_ne()).unwrap_or(Ordering::Equal)
    }
}

fn comparison(type_id: u32) -> Option<Compare> {
    Some(match type_id {
        // bool, bytea, name, text, oid, varchar, uuid
        16 | 17 | 19 | 25 | 26 | 1043 | 2950 => |left, right| left.cmp(right),
        // int8, int2, int4, money, date, time, timestamp, timestamptz
        20 | 21 | 23 | 790 | 1082 | 1083 | 1114 | 1184 => |left, right| signed(left).cmp(&signed(right)),
        // float4, float8
        700 | 701 => |left, right| match (float(left), float(right)) {
            (left, right) if let Some(ordering) = left.partial_cmp(&right) => ordering,
            (left, right) => left.is_nan().cmp(&right.is_nan()),
        },
        // bpchar
        1042 => |left, right| unpadded(left).cmp(unpadded(right)),
        1700 => numeric,
        _ => return None,
    })
}

fn signed(value: &[u8]) -> Option<(i8, &[u8])> {
    value.split_first().map(|(first, rest)| (first.cast_signed(), rest))
}

fn float(value: &[u8]) -> f64 {
    match *value {
        [a, b, c, d] => f32::from_be_bytes([a, b, c, d]).into(),
        _ => value.try_into().map_or(f64::NAN, f64::from_be_bytes),
    }
}

/// The header has the number of digits, the weight of the first, the sign and the scale. No zero leads or trails.
fn numeric(left: &[u8], right: &[u8]) -> Ordering {
    const NEGATIVE: u8 = 1;
    let parts = |value| {
        let (header, digits) = <[u8]>::split_first_chunk::<8>(value).unwrap_or((&[0; 8], &[]));
        let class = match header[4] {
            0xF0 => 0,
            0x40 => NEGATIVE,
            0x00 if digits.is_empty() => 2,
            0x00 => 3,
            // Infinity, and then NaN.
            0xD0 => 4,
            _ => 5,
        };
        (class, (!digits.is_empty()).then(|| (i16::from_be_bytes([header[2], header[3]]), digits)))
    };
    match (parts(left), parts(right)) {
        ((NEGATIVE, left), (NEGATIVE, right)) => right.cmp(&left),
        (left, right) => left.cmp(&right),
    }
}
