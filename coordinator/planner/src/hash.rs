//! PostgreSQL's own 32-bit hashes of shard keys, for the values whose meaning is beyond doubt.

use crate::plan::{KeyValue, Keys, Parameter};

/// Object ids of built-in types.
pub(crate) mod oid {
    pub const BOOL: u32 = 16;
    pub const INT8: u32 = 20;
    pub const INT2: u32 = 21;
    pub const INT4: u32 = 23;
    pub const TEXT: u32 = 25;
    pub const FLOAT4: u32 = 700;
    pub const FLOAT8: u32 = 701;
    pub const BPCHAR: u32 = 1042;
    pub const VARCHAR: u32 = 1043;
    pub const DATE: u32 = 1082;
    pub const TIMESTAMP: u32 = 1114;
    pub const TIMESTAMPTZ: u32 = 1184;
    pub const NUMERIC: u32 = 1700;
    pub const UUID: u32 = 2950;

    /// The element type of an array of keys.
    pub fn element_of(array: u32) -> Option<u32> {
        let arrays = [1005, 1007, 1016, 1009, 1015, 1014, 1182, 1115, 1185, 2951];
        let elements = [INT2, INT4, INT8, TEXT, VARCHAR, BPCHAR, DATE, TIMESTAMP, TIMESTAMPTZ, UUID];
        arrays.iter().position(|&known| known == array).map(|index| elements[index])
    }
}

/// One type that stands for all those whose equal values hash alike.
pub(crate) fn family(type_id: u32) -> u32 {
    match type_id {
        oid::INT2 | oid::INT4 => oid::INT8,
        oid::VARCHAR => oid::TEXT,
        other => other,
    }
}

/// The hash of a value as a key of `key_type`. A `value_type` of 0 means the key's own. NULL hashes to 0.
///
/// None means that only PostgreSQL can tell: the types differ in family, or the text is not plainly canonical.
pub fn of_value(key_type: u32, value_type: u32, binary: bool, value: Option<&[u8]>) -> Option<i32> {
    let Some(value) = value else { return Some(0) };
    if value_type != 0 && family(value_type) != family(key_type) {
        return None;
    }
    let text = || std::str::from_utf8(value).ok();
    Some(match (family(key_type), binary) {
        (oid::INT8, false) => of_integer(text()?.parse().ok()?),
        (oid::INT8 | oid::DATE | oid::TIMESTAMP | oid::TIMESTAMPTZ, true) => of_integer(match *value {
            [a, b] => i16::from_be_bytes([a, b]).into(),
            [a, b, c, d] => i32::from_be_bytes([a, b, c, d]).into(),
            _ => i64::from_be_bytes(value.try_into().ok()?),
        }),
        (oid::TEXT, _) => of_bytes(value),
        (oid::BPCHAR, _) => of_bytes(&value[..value.iter().rposition(|&byte| byte != b' ').map_or(0, |last| last + 1)]),
        (oid::UUID, true) if value.len() == 16 => of_bytes(value),
        (oid::UUID, false) => of_bytes(&uuid(value)?),
        (oid::DATE, false) => of_integer(days(text()?)?),
        (oid::TIMESTAMP, false) => of_integer(microseconds(text()?)?),
        (oid::TIMESTAMPTZ, false) => of_integer(zoned_microseconds(text()?)?),
        _ => return None,
    })
}

impl Keys {
    /// The hash of each key, with arrays flattened. None if some key needs PostgreSQL.
    pub fn hashes_of(&self, parameters: &[Parameter]) -> Option<Vec<i32>> {
        let mut hashes = Vec::with_capacity(self.values.len());
        for value in &self.values {
            match *value {
                KeyValue::Hashed(hash) => hashes.push(hash),
                KeyValue::Parameter(index) => {
                    let Parameter { type_id, binary, value } = parameters.get(index)?;
                    let value = value.as_deref();
                    // Storing it may cut trailing spaces off.
                    if self.may_be_cut && value.is_some_and(|value| value.ends_with(b" ")) {
                        return None;
                    }
                    hashes.push(of_value(self.key_type, *type_id, *binary, value)?);
                }
                KeyValue::ArrayParameter(index) => {
                    let Parameter { type_id, binary, value } = parameters.get(index)?;
                    let element = oid::element_of(*type_id)?;
                    let mut add = |value: Option<&[u8]>| {
                        hashes.push(of_value(self.key_type, element, *binary, value)?);
                        Some(())
                    };
                    match value {
                        Some(array) if *binary => each_binary_element(array, &mut add)?,
                        Some(array) => each_text_element(array, &mut add)?,
                        None => {}
                    }
                }
                KeyValue::Computed => return None,
            }
        }
        Some(hashes)
    }
}

type Visit<'a> = &'a mut dyn FnMut(Option<&[u8]>) -> Option<()>;

fn each_binary_element(array: &[u8], visit: Visit) -> Option<()> {
    let dimensions = u32::from_be_bytes(*array.first_chunk()?) as usize;
    let mut rest = array.get(12 + 8 * dimensions..)?;
    while let Some((length, tail)) = rest.split_first_chunk() {
        let length = usize::try_from(i32::from_be_bytes(*length)).ok();
        let (value, tail) = tail.split_at_checked(length.unwrap_or(0))?;
        visit(length.map(|_| value))?;
        rest = tail;
    }
    Some(())
}

/// Visits the elements of a one-dimensional array in text form that needs no unescaping.
pub(crate) fn each_text_element(array: &[u8], visit: Visit) -> Option<()> {
    let inside = array.strip_prefix(b"{")?.strip_suffix(b"}")?;
    for element in inside.split(|&byte| byte == b',').filter(|_| !inside.is_empty()).map(<[u8]>::trim_ascii) {
        let quoted = element.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\""));
        let value = quoted.unwrap_or(element);
        if element.is_empty() || value.iter().any(|byte| b"\"\\{}\x0b".contains(byte)) {
            return None;
        }
        visit((!element.eq_ignore_ascii_case(b"null")).then_some(value))?;
    }
    Some(())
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

/// Folds the high half in so that a value hashes alike in every width.
fn of_integer(value: i64) -> i32 {
    let high = (value >> 32) as u32;
    of_bytes(&(value as u32 ^ if value < 0 { !high } else { high }).to_le_bytes())
}

/// Bob Jenkins's lookup3, as PostgreSQL computes it on a little-endian machine.
fn of_bytes(bytes: &[u8]) -> i32 {
    let mut state = [0x9e37_79b9u32.wrapping_add(bytes.len() as u32).wrapping_add(3_923_095); 3];
    let add = |state: &mut [u32; 3], block: &[u8; 12]| {
        for (word, bytes) in state.iter_mut().zip(block.as_chunks().0) {
            *word = word.wrapping_add(u32::from_le_bytes(*bytes));
        }
    };
    let (blocks, tail) = bytes.as_chunks::<12>();
    for block in blocks {
        add(&mut state, block);
        for (round, bits) in [4, 6, 8, 16, 19, 4].into_iter().enumerate() {
            let (x, y, z) = (round % 3, (round + 1) % 3, (round + 2) % 3);
            state[x] = state[x].wrapping_sub(state[z]) ^ state[z].rotate_left(bits);
            state[z] = state[z].wrapping_add(state[y]);
        }
    }
    // The lowest byte of the last word stays empty.
    let mut last = [0; 12];
    tail.iter().enumerate().for_each(|(index, &byte)| last[index + index / 8] = byte);
    add(&mut state, &last);
    for (round, bits) in [14, 11, 25, 16, 4, 14, 24].into_iter().enumerate() {
        let (x, y) = ((round + 2) % 3, (round + 1) % 3);
        state[x] = (state[x] ^ state[y]).wrapping_sub(state[y].rotate_left(bits));
    }
    state[2] as i32
}
