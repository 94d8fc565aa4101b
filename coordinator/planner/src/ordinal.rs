//! Values that the coordinator can hash and order by itself, because their meaning is beyond doubt.

use crate::hash::{family, oid};
use howdah_common::layout::SplitPoints;
use std::borrow::Cow;

/// Two of one type compare as in PostgreSQL. For strings that holds only under a bytewise collation.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Ordinal<'a> {
    Integer(i64),
    Bytes(Cow<'a, [u8]>),
    Uuid([u8; 16]),
}

impl<'a> Ordinal<'a> {
    /// Reads a value for a column of `column_type`. A `value_type` of 0 means the column's own.
    ///
    /// None means that only PostgreSQL can tell: the types differ in family, or the text is not plainly canonical.
    #[inline]
    pub fn read(column_type: u32, value_type: u32, binary: bool, value: &'a [u8]) -> Option<Self> {
        if value_type != 0 && family(value_type) != family(column_type) {
            return None;
        }
        let text = || std::str::from_utf8(value).ok();
        Some(match (family(column_type), binary) {
            (oid::INT8, false) => Ordinal::Integer(text()?.parse().ok()?),
            (oid::INT8 | oid::DATE | oid::TIMESTAMP | oid::TIMESTAMPTZ, true) => Ordinal::Integer(match *value {
                [a, b] => i16::from_be_bytes([a, b]).into(),
                [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
                _ => i64::from_be_bytes(value.try_into().ok()?),
            }),
            (oid::TEXT, _) => Ordinal::Bytes(value.into()),
            (oid::BPCHAR, _) => Ordinal::Bytes(unpadded(value).into()),
            (oid::UUID, true) => Ordinal::Uuid(value.try_into().ok()?),
            (oid::UUID, false) => Ordinal::Uuid(uuid(value)?),
            (oid::DATE, false) => Ordinal::Integer(days(text()?)?),
            (oid::TIMESTAMP, false) => Ordinal::Integer(microseconds(text()?)?),
            (oid::TIMESTAMPTZ, false) => Ordinal::Integer(zoned_microseconds(text()?)?),
            _ => return None,
        })
    }

    fn into_owned(self) -> Ordinal<'static> {
        match self {
            Ordinal::Integer(number) => Ordinal::Integer(number),
            Ordinal::Bytes(bytes) => Ordinal::Bytes(bytes.into_owned().into()),
            Ordinal::Uuid(bytes) => Ordinal::Uuid(bytes),
        }
    }
}

/// How the coordinator finds a key's position without PostgreSQL.
#[derive(Clone, Debug, PartialEq)]
pub enum Locator {
    Hash,
    /// None if only PostgreSQL can order the split points.
    Range(Option<Vec<Ordinal<'static>>>),
}

impl Locator {
    pub(crate) fn among(points: &SplitPoints, key: &crate::facts::Column) -> Locator {
        let read = |point: &String| Some(Ordinal::read(key.base_type, 0, false, point.as_bytes())?.into_owned());
        Locator::Range(key.is_bytewise().then(|| points.values.iter().map(read).collect()).flatten())
    }

    /// The arguments are those of [`Ordinal::read`].
    #[inline]
    pub fn position(&self, key_type: u32, value_type: u32, binary: bool, value: Option<&[u8]>) -> Option<i32> {
        let (Locator::Range(points), Some(value)) = (self, value) else {
            return crate::hash::of_value(key_type, value_type, binary, value);
        };
        let key = Ordinal::read(key_type, value_type, binary, value)?;
        Some(points.as_ref()?.partition_point(|point| *point <= key) as i32)
    }
}

/// A `character(n)` without the trailing spaces that comparisons ignore.
pub fn unpadded(value: &[u8]) -> &[u8] {
    &value[..value.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]
}

fn uuid(text: &[u8]) -> Option<[u8; 16]> {
    let is_dashed = text.len() == 36 && [8, 13, 18, 23].iter().all(|&index| text[index] == b'-');
    let digits = text.iter().filter(|&&byte| !(is_dashed && byte == b'-'));
    let (count, value) = digits
        .map(|&byte| char::from(byte).to_digit(16))
        .try_fold((0, 0u128), |(count, sum), digit| Some((count + 1, sum << 4 | u128::from(digit?))))?;
    (count == 32).then(|| value.to_be_bytes())
}

/// Reads fields of exactly these widths, each within its bounds.
fn fields<const N: usize>(text: &str, separator: char, shape: [(usize, i64, i64); N]) -> Option<[i64; N]> {
    let mut parts = text.split(separator);
    let mut values = [0; N];
    for (value, (width, least, most)) in values.iter_mut().zip(shape) {
        let part = parts.next().filter(|part| part.len() == width && part.bytes().all(|byte| byte.is_ascii_digit()))?;
        *value = part.parse().ok().filter(|value| (least..=most).contains(value))?;
    }
    parts.next().is_none().then_some(values)
}

/// Days since 2000 of `YYYY-MM-DD`, which reads the same under every `DateStyle`.
fn days(text: &str) -> Option<i64> {
    let [year, month, day] = fields(text, '-', [(4, 1, 9999), (2, 1, 12), (2, 1, 31)])?;
    let date = time::Date::from_calendar_date(year as i32, time::Month::try_from(month as u8).ok()?, day as u8).ok()?;
    const JULIAN_DAY_OF_2000: i64 = 2_451_545;
    Some(i64::from(date.to_julian_day()) - JULIAN_DAY_OF_2000)
}

fn microseconds(text: &str) -> Option<i64> {
    let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00:00:00"));
    let (time, fraction) = time.split_once('.').unwrap_or((time, "0"));
    let [hour, minute, second] = fields(time, ':', [(2, 0, 23), (2, 0, 59), (2, 0, 59)])?;
    let missing_digits = 6u32.checked_sub(fraction.len().try_into().ok()?)?;
    let [fraction] = fields(fraction, '.', [(fraction.len(), 0, 999_999)])?;
    Some((((days(date)? * 24 + hour) * 60 + minute) * 60 + second) * 1_000_000 + fraction * 10i64.pow(missing_digits))
}

/// Only a time with a numeric offset is independent of the session's settings.
fn zoned_microseconds(text: &str) -> Option<i64> {
    let (local, zone) = text.split_at(text.rfind(['+', '-']).filter(|&sign| sign >= "2000-01-01 00:00:00".len())?);
    let (hours, minutes) = zone[1..].split_once(':').unwrap_or((&zone[1..], "00"));
    let ([hours], [minutes]) = (fields(hours, ':', [(2, 0, 15)])?, fields(minutes, ':', [(2, 0, 59)])?);
    let offset = (hours * 60 + minutes) * 60_000_000;
    Some(microseconds(local)? + if zone.starts_with('+') { -offset } else { offset })
}
