//! PostgreSQL's own 32-bit hashes of shard keys, for the values whose meaning is beyond doubt.

use crate::ordinal::Ordinal;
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
    pub const UNKNOWN: u32 = 705;
    pub const BPCHAR: u32 = 1042;
    pub const VARCHAR: u32 = 1043;
    pub const DATE: u32 = 1082;
    pub const TIMESTAMP: u32 = 1114;
    pub const TIMESTAMPTZ: u32 = 1184;
    pub const NUMERIC: u32 = 1700;
    pub const UUID: u32 = 2950;

    const KEYS: [u32; 10] = [INT2, INT4, INT8, TEXT, VARCHAR, BPCHAR, DATE, TIMESTAMP, TIMESTAMPTZ, UUID];
    const KEY_ARRAYS: [u32; 10] = [1005, 1007, 1016, 1009, 1015, 1014, 1182, 1115, 1185, 2951];

    /// The element type of an array of keys.
    pub fn element_of(array: u32) -> Option<u32> {
        KEY_ARRAYS.iter().position(|&known| known == array).map(|index| KEYS[index])
    }

    pub fn array_of(key: u32) -> Option<u32> {
        KEYS.iter().position(|&known| known == key).map(|index| KEY_ARRAYS[index])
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

/// The hash of a value that [`Ordinal::read`] can read. NULL hashes to 0.
pub fn of_value(key_type: u32, value_type: u32, binary: bool, value: Option<&[u8]>) -> Option<i32> {
    let Some(value) = value else { return Some(0) };
    Some(match Ordinal::read(key_type, value_type, binary, value)? {
        Ordinal::Integer(number) => of_integer(number),
        Ordinal::Bytes(bytes) => of_bytes(&bytes),
        Ordinal::Uuid(bytes) => of_bytes(&bytes),
    })
}

impl Keys {
    /// The position of each key, with arrays flattened. None if some key needs PostgreSQL.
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
                    hashes.push(self.locator.position(self.key_type, *type_id, *binary, value)?);
                }
                KeyValue::ArrayParameter(index) => {
                    let Parameter { type_id, binary, value } = parameters.get(index)?;
                    let element = oid::element_of(*type_id)?;
                    let mut add = |value: Option<&[u8]>| {
                        hashes.push(self.locator.position(self.key_type, element, *binary, value)?);
                        Some(())
                    };
                    match value {
                        Some(array) if *binary => each_binary_element(array, &mut add)?,
                        Some(array) => each_text_element(array, &mut add)?,
                        None => {}
                    }
                }
                KeyValue::Position(index) => {
                    hashes.push(i32::from_be_bytes(*parameters.get(index)?.value.as_deref()?.first_chunk()?));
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
