//! The splitter and the field reader on their own. The integration tests compare whole loads with PostgreSQL.

use super::field::{Column, Field};
use super::format::{BINARY_HEADER, Characters, Dialect, Format, Quoting};
use super::split::{Piece, Splitter};
use bytes::{BufMut, BytesMut};
use rand::prelude::*;

pub fn text() -> Dialect {
    Dialect {
        delimiter: b'\t',
        null: br"\N".into(),
        quoting: None,
        characters: Characters::Transparent,
        lax_end_marker: true,
    }
}

pub fn csv(escape: u8) -> Dialect {
    Dialect { delimiter: b',', null: vec![], quoting: Some(Quoting { quote: b'"', escape }), ..text() }
}

/// Each row without its ending and with its line, and the line on which the file is malformed.
type Split = (Vec<(Vec<u8>, u64)>, Option<u64>);

/// Splits a file that arrives `chunk()` bytes at a time.
fn split(format: &Format, columns: usize, file: &[u8], mut chunk: impl FnMut() -> usize) -> Split {
    let (mut splitter, mut rows) = (Splitter::new(format, columns), vec![]);
    let (mut start, mut arrived) = (0, 0);
    loop {
        match splitter.next(&file[start..arrived.min(file.len())], arrived > file.len()) {
            Piece::Row { length, ending } => {
                rows.push((file[start..start + length - ending].to_vec(), splitter.line()));
                start += length;
            }
            Piece::Malformed { .. } => return (rows, Some(splitter.line())),
            Piece::End => return (rows, None),
            Piece::Incomplete => arrived += chunk(),
        }
    }
}

#[track_caller]
fn assert_split(dialect: Dialect, file: &str, rows: &[(&str, u64)], malformed: Option<u64>) {
    let rows = rows.iter().map(|(row, line)| (row.as_bytes().to_vec(), *line)).collect();
    assert_eq!(split(&Format::Delimited(dialect), 1, file.as_bytes(), || 1), (rows, malformed));
}

#[test]
fn the_first_line_ending_binds_the_rest() {
    for file in ["a\nb\n", "a\r\nb\r\n", "a\rb\r", "a\nb"] {
        assert_split(text(), file, &[("a", 1), ("b", 2)], None);
    }
    for file in ["a\nb\r\n", "a\r\nb\n", "a\r\nb\r", "a\rb\n"] {
        assert_split(text(), file, &[("a", 1)], Some(2));
        assert_split(csv(b'"'), file, &[("a", 1)], Some(2));
    }
}

#[test]
fn quoted_newlines_count_as_lines_once_the_ending_is_known() {
    let row = "\"a\nb\"";
    assert_split(csv(b'"'), &format!("{row}\n{row}\nc\n"), &[(row, 1), (row, 3), ("c", 4)], None);
    assert_split(csv(b'"'), &format!("{row}\r\n{row}\r\n"), &[(row, 1), (row, 2)], None);
    assert_split(text(), "a\nb\\\nc\n", &[("a", 1), ("b\\\nc", 2)], None);
}

#[test]
fn the_end_marker_follows_the_servers_version() {
    let strict = |dialect| Dialect { lax_end_marker: false, ..dialect };
    for dialect in [text(), strict(text()), csv(b'"')] {
        assert_split(dialect, "a\n\\.\nb\r", &[("a", 1)], None);
    }
    assert_split(strict(csv(b'"')), "\\.\nb\n", &[("\\.", 1), ("b", 2)], None);
    assert_split(csv(b'"'), "\\.x\na\\.\n\\.", &[("\\.x", 1), ("a\\.", 2), ("\\.", 3)], None);
    assert_split(text(), "a\\.\nb\n", &[("a", 1)], None);
    assert_split(strict(text()), "a\\.\nb\n", &[], Some(1));
    assert_split(text(), "a\\\\.\n\\.x\n", &[("a\\\\.", 1)], Some(2));
}

#[test]
fn a_binary_file_ends_at_its_trailer_or_between_rows() {
    let row = b"\0\x01\0\0\0\x01x";
    let endings: [(&[u8], _); 7] = [
        (b"", None),
        (b"\xff", None),
        (b"\xff\xff", None),
        (b"\xff\xff\0", Some(2)),
        (b"\0\x02", Some(2)),
        (b"\0\x01\0\0\0\x09x", Some(2)),
        (b"\0\x01\xff\xff\xff\xfe", Some(2)),
    ];
    for (ending, malformed) in endings {
        assert_eq!(split(&Format::Binary, 1, &[row, ending].concat(), || 1), (vec![(row.to_vec(), 1)], malformed));
    }
    let extended = [&BINARY_HEADER[..18], b"\x02ab"].concat();
    assert_eq!(Splitter::new(&Format::Binary, 1).header(&extended, false), Some(21));
    assert_eq!(Splitter::new(&Format::Binary, 1).header(&extended[..20], false), None);
}

#[test]
fn a_key_is_read_as_postgresql_reads_it() {
    let read = |dialect, column: Column, row: &'static [u8]| column.read(&Format::Delimited(dialect), row, row);
    let value = |bytes: &'static [u8]| Field::Value(bytes.into());
    let second = Column { position: 1, ..Column::default() };
    assert_eq!(read(text(), second, b"a\\\tb\t\\x41\\1011\\xg\\v\\q\tc"), value(b"AA1xg\x0bq"));
    assert_eq!(read(text(), second, b"a\t\\\\N"), value(br"\N"));
    assert_eq!(read(text(), second, b"a\t\\N\\"), Field::Null);
    assert_eq!(read(text(), second, b"a\t\\303\\251"), Field::Spelt("é".into()));
    assert_eq!(read(text(), second, b"a"), Field::Null);
    assert_eq!(read(csv(b'"'), second, br#""a,""",x"y,"z,c"#), value(b"xy,z"));
    assert_eq!(read(csv(b'\\'), second, br#""\",","\\\a""#), value(br"\\a"));
    let forced = Column { force_null: true, force_not_null: true, ..second };
    assert_eq!((read(csv(b'"'), second, b"a,"), read(csv(b'"'), second, b"a,\"\"")), (Field::Null, value(b"")));
    assert_eq!((read(csv(b'"'), forced, b"a,"), read(csv(b'"'), forced, b"a,\"\"")), (value(b""), Field::Null));
}

#[test]
fn the_second_byte_of_a_character_is_never_a_backslash() {
    let row = b"\xb1\t\x95\x5c\tc";
    let seen = Characters::of("SJIS").mask(row).unwrap();
    let key = Column { position: 1, ..Column::default() }.read(&Format::Delimited(text()), row, &seen);
    assert_eq!(key, Field::Value(b"\x95\x5c".into()));
}

fn awkward_bytes(random: &mut StdRng, most: usize) -> Vec<u8> {
    (0..random.random_range(0..=most)).map(|_| *b"\n\r\t,\"\\.Nx1a".choose(random).unwrap()).collect()
}

fn formats() -> [Format; 4] {
    [Format::Delimited(text()), Format::Delimited(csv(b'"')), Format::Delimited(csv(b'\\')), Format::Binary]
}

#[test]
fn written_rows_read_back_however_the_file_is_cut() {
    for (seed, format) in (0..2000).zip(formats().iter().cycle()) {
        let random = &mut StdRng::seed_from_u64(seed);
        let newline = if *format == Format::Binary { "" } else { ["\n", "\r\n", "\r"].choose(random).unwrap() };
        let mut value = || random.random_bool(0.9).then(|| awkward_bytes(random, 6));
        let table: Vec<_> = (0..seed % 7).map(|_| [value(), value(), value()]).collect();
        let mut file = BytesMut::new();
        for row in &table {
            file.put_slice(if *format == Format::Binary { b"\0\x03" } else { b"" });
            row.iter().for_each(|value| format.put_leading_field(&mut file, value.as_deref()).unwrap());
            file.put_slice(newline.as_bytes());
        }
        let (rows, malformed) = split(format, 3, &file, || random.random_range(1..20));
        assert_eq!((rows.len(), malformed), (table.len(), None), "seed {seed}");
        for ((row, _), values) in rows.iter().zip(table) {
            for (position, value) in values.into_iter().enumerate() {
                let expected = value.map_or(Field::Null, |value| Field::Value(value.into()));
                assert_eq!(Column { position, ..Column::default() }.read(format, row, row), expected, "seed {seed}");
            }
        }
    }
}

#[test]
fn noise_splits_the_same_however_it_is_cut() {
    for (seed, format) in (0..8000).zip(formats().iter().cycle()) {
        let random = &mut StdRng::seed_from_u64(seed);
        let file = awkward_bytes(random, 60);
        let whole = split(format, 2, &file, || file.len() + 1);
        assert_eq!(split(format, 2, &file, || random.random_range(1..5)), whole, "seed {seed}");
        for (row, _) in &whole.0 {
            if let Field::Value(key) = (Column { position: 1, ..Column::default() }).read(format, row, row) {
                assert!(key.len() < row.len(), "seed {seed}");
            }
        }
    }
}
