//! `COPY FROM STDIN` into distributed tables: the same rows, or the same error on the same line, as one PostgreSQL.

use howdah_integration_tests::{Answer, Comparison, Twins};
use rand::prelude::*;

const SCHEMA: &str = "
    SET citus.shard_count = 6;
    CREATE TABLE words (a text, key text, b text);
    SELECT create_distributed_table('words', 'key');
    CREATE TABLE numbers (key int PRIMARY KEY, n int CHECK (n <> 13), note text);
    SELECT create_distributed_table('numbers', 'key');
    CREATE SEQUENCE tags;
    CREATE TABLE filled (id serial, key int, tag text DEFAULT 'a,\"b\\' || nextval('tags'), note text);
    SELECT create_distributed_table('filled', 'key');
    CREATE TABLE drawn (key bigint GENERATED ALWAYS AS IDENTITY, note text, twice int GENERATED ALWAYS AS (2 * length(note)) STORED);
    SELECT create_distributed_table('drawn', 'key')";

struct Loads {
    both: Comparison,
    twins: Twins,
}

impl Loads {
    async fn start() -> Loads {
        let twins = Twins::start().await;
        let mut both = twins.connect().await;
        both.execute(SCHEMA).await;
        Loads { both, twins }
    }

    /// Sends `file` to both in chunks of `chunk` bytes, and compares the answers and then the tables.
    async fn load_in(&mut self, chunk: usize, target: &str, options: &str, file: &[u8]) -> Answer {
        let sql = format!("COPY {target} FROM STDIN {options}");
        let expected = self.both.oracle.copy_in(&sql, file.chunks(chunk)).await.unwrap();
        let answer = self.both.howdah.copy_in(&sql, file.chunks(chunk)).await.unwrap();
        let case = format!("{sql}\n{}", file[..file.len().min(400)].escape_ascii());
        assert_eq!((&answer.error, &answer.tags), (&expected.error, &expected.tags), "{case}");
        let table = target.split(' ').next().unwrap();
        if let Err(difference) = self.both.compare(&format!("SELECT * FROM {table}")).await {
            panic!("{case}\n{difference}");
        }
        answer
    }

    async fn loads(&mut self, target: &str, options: &str, file: impl AsRef<[u8]>) {
        let answer = self.load_in(chunk_for(file.as_ref()), target, options, file.as_ref()).await;
        assert_eq!(answer.error, None, "{target} {options}");
    }

    async fn fails(&mut self, target: &str, options: &str, file: impl AsRef<[u8]>) {
        let answer = self.load_in(chunk_for(file.as_ref()), target, options, file.as_ref()).await;
        assert!(answer.error.is_some(), "{target} {options} loaded {}", file.as_ref().escape_ascii());
    }
}

fn chunk_for(file: &[u8]) -> usize {
    if file.len() < 1000 { 3 } else { 8191 }
}

fn lines(numbers: impl IntoIterator<Item = u32>, line: impl Fn(u32) -> String) -> String {
    numbers.into_iter().map(|number| line(number) + "\n").collect()
}

fn binary(rows: &[&[Option<&[u8]>]]) -> Vec<u8> {
    let mut file = bytes::BytesMut::from(&b"PGCOPY\n\xff\r\n\0\0\0\0\0\0\0\0\x02hi"[..]);
    for row in rows {
        file.extend((row.len() as i16).to_be_bytes());
        row.iter().for_each(|value| howdah_common::frame::put_value(&mut file, *value));
    }
    [&file[..], b"\xff\xff"].concat()
}

#[tokio::test]
async fn options_and_files_as_people_save_them() {
    let mut t = Loads::start().await;
    t.loads("words", "", "").await;
    t.loads("words", "", "a\t\\N\tb\nc\t\\x41\\101\\t\\\\\td\ne\t\\303\\251\tf\n\\.\nignored\r").await;
    t.loads("public.words (b, key)", "WITH DELIMITER AS '|' NULL AS '-'", "a|-\r\nb|k\\|\r\nc|last").await;
    t.loads("words", "CSV HEADER QUOTE '''' ESCAPE '\\' FORCE NOT NULL key", "h\r'a,\r',,c\ra,'\\'',c\r").await;
    t.loads("words", "(FORMAT csv, FORCE_NULL (key), HEADER MATCH)", "a,\"key\",b\n1,\"\",2\n3,,4\n").await;
    t.loads("words", "(FORMAT csv, HEADER, DELIMITER ';')", "\u{feff}a;key;b\r\n\"x\r\ny\";Zoë;\r\n").await;
    t.loads("words (key)", "CSV", "\u{feff}marked\n\nplain\n").await;
    t.loads("words", "(FORMAT csv, ENCODING 'windows-1252', NULL '—')", b"\x80,caf\xe9,\x97\r\nx,\x97,y\r\n").await;
    t.loads("words", "(ENCODING 'SJIS')", b"\x95\x5c\t\x83\x5c\xb1\t\x95\x5c\nx\ty\tz\n").await;
    t.loads("words (a)", "", "no key\n").await;
    t.loads("numbers", "CSV WHERE numbers.key % 2 = 0 /* even */ AND n IS NULL", lines(1..40, |n| format!(" {n} ,,")))
        .await;

    t.fails("numbers", "CSV", "\u{feff}1,1,marked\n").await;
    t.fails("numbers", "CSV", "key,n,note\n1,1,a\n").await;
    t.fails("numbers", "CSV", "1,1,a\n3,3,b\n\n").await;
    t.fails("words", "CSV", b"a,b,c\nd,caf\xe9 au lait,f\n").await;
    t.fails("words", "(ENCODING 'WIN1252')", b"a\tb\tc\nd\t\x81\tf\n").await;
    t.fails("words", "(FORMAT csv, HEADER MATCH)", "\u{feff}a,key,b\n").await;
    t.fails("words", "(HEADER 'match')", "").await;
    for options in
        ["(FORMAT xml)", "(QUOTE '\"')", "(HEADER, HEADER)", "(nonsense)", "(FREEZE)", "(ENCODING 'x')", "WHERE z"]
    {
        t.fails("words", options, "").await;
    }
    t.fails("words (a)", "(FORMAT csv, FORCE_NULL (key))", "").await;

    t.both.execute("BEGIN; TRUNCATE numbers").await;
    t.loads("numbers", "(FREEZE)", lines(1..40, |n| format!("{n}\t0\tfrozen"))).await;
    t.both.execute("COMMIT; CREATE ROLE clerk LOGIN PASSWORD 'x'; GRANT SELECT, INSERT (key) ON words TO clerk").await;
    let [howdah, oracle] =
        [t.twins.cluster.url(), t.twins.oracle.url()].map(|url| howdah_integration_tests::url_as(url, "clerk", "x"));
    t.both = Comparison::open(&howdah, &oracle, t.both.protocol).await;
    t.fails("words", "", "a\tb\tc\n").await;
    t.loads("words (key)", "", "allowed\n").await;
}

#[tokio::test]
async fn defaults_and_keys_that_only_postgresql_can_hash() {
    let mut t = Loads::start().await;
    t.loads("filled (key, note)", "", lines(0..30_000, |n| format!("{n}\tnote number {n}"))).await;
    t.loads("filled (note, key)", "CSV", "\"a\nb\",1\n,\nlast,2").await;
    t.loads("filled (key)", "BINARY", binary(&[&[Some(&[0, 0, 0, 7])], &[None]])).await;
    t.loads("drawn (note)", "CSV", lines(0..50, |n| format!("note {n}"))).await;
    t.loads("drawn", "CSV", "1000,given\n").await;
    t.both.assert_same("SELECT currval('tags'); DELETE FROM filled").await;
    for file in ["1,a\n2\n".into(), "1,a\n2,b,c\n".into(), format!("1,a\n2,\"{}", "é".repeat(80)), "1,a\nx,b\n".into()]
    {
        t.fails("filled (key, note)", "CSV", file).await;
    }

    t.both.execute("SET TimeZone = 'Asia/Kolkata'; SET DateStyle = 'SQL, DMY'").await;
    let keys = [
        ("numeric(6, 1)", "1.25\n1.3\n1e2\n\\N\nNaN\n-0\n", "99999999"),
        ("varchar(3)", "ab     \nabc \na\né\n", "abcd"),
        ("char(3)", "ab     \na\n", "abcd"),
        ("timestamptz(0)", "2024-01-02 03:04:05.6+00\n01/02/2024 10:00\ninfinity\n", "soon"),
        ("smallint", " 1\n+2\n", "70000"),
        ("uuid", "{a0eebc999c0b4ef8bb6d6bb9bd380a11}\n", "a0"),
    ];
    for (key_type, good, bad) in keys {
        t.both
            .execute(&format!("CREATE TABLE keyed (key {key_type}); SELECT create_distributed_table('keyed', 'key')"))
            .await;
        t.loads("keyed", "", good).await;
        t.fails("keyed", "", format!("{good}{good}{bad}\n{good}{bad}x\n")).await;
        if key_type.starts_with("numeric") {
            let five: &[u8] = b"\0\x01\0\0\0\0\0\0\0\x05";
            t.loads("keyed", "BINARY", binary(&[&[Some(five)], &[None]])).await;
            t.fails("keyed", "BINARY", binary(&[&[Some(five)], &[Some(&five[1..])]])).await;
        }
        t.both.execute("DROP TABLE keyed").await;
    }

    t.both.execute("CREATE TABLE stamped (key int, at timestamptz DEFAULT now()); SELECT create_distributed_table('stamped', 'key'); BEGIN").await;
    let file = lines(0..20, |n| n.to_string());
    t.both.howdah.copy_in("COPY stamped (key) FROM STDIN", [file.as_bytes()].into_iter()).await.unwrap();
    assert_eq!(t.both.howdah.value("SELECT count(*) FROM stamped WHERE at = now()").await, "20");
}

#[tokio::test]
async fn a_large_file_fails_on_its_first_bad_line_and_loads_nothing() {
    let mut t = Loads::start().await;
    let file = |bad_from, bad: &str| {
        lines(0..60_000, |n| format!("{n},{},\"a note\non two lines\"", if n < bad_from { "1" } else { bad }))
    };
    for (bad_from, bad) in [(0, "x"), (31_007, "13"), (59_990, "1,1"), (59_999, "1\r")] {
        t.fails("numbers", "CSV", file(bad_from, bad)).await;
    }
    t.loads("numbers", "CSV", file(u32::MAX, "")).await;
    t.fails("numbers", "CSV", file(u32::MAX, "")).await;
    t.fails("numbers", "CSV", "-1,1,\n5,1,\n-2,1,\n-3,x,\n").await;
    t.loads("words", "", format!("a\tb\t{}\n", "long ".repeat(1 << 20))).await;

    t.both.execute("BEGIN; DELETE FROM numbers; SAVEPOINT before").await;
    t.fails("numbers", "CSV", "1,1,\n2,13,\n3,1,\n").await;
    t.both.execute("ROLLBACK TO before").await;
    t.loads("numbers", "CSV", "1,1,\n2,2,\n").await;
    let tree = "CREATE TABLE tree (key int, id int, parent int, PRIMARY KEY (key, id), FOREIGN KEY (key, parent) REFERENCES tree)";
    t.both.execute(&format!("COMMIT; {tree}; SELECT create_distributed_table('tree', 'key')")).await;
    t.fails("tree", "CSV", "1,1,2\n").await;
    t.loads("tree", "CSV", lines(0..70_000, |n| format!("7,{n},69999"))).await;
}

#[tokio::test]
async fn binary_files_whole_and_damaged() {
    let mut t = Loads::start().await;
    let file =
        binary(&[&[None, Some("é".as_bytes()), Some(b"")], &[Some(b"a"), None, None], &[None, Some(b"k"), None]]);
    t.loads("words", "(FORMAT binary)", &file).await;
    t.fails("words", "BINARY", [&file[..], b"more"].concat()).await;
    for place in 0..file.len() {
        t.load_in(5, "words", "BINARY", &file[..place]).await;
        t.load_in(5, "filled (note, tag, key)", "BINARY", &file[..place]).await;
        let mut damaged = file.clone();
        damaged[place] ^= 1;
        t.load_in(5, "words", "BINARY", &damaged).await;
    }
}

#[tokio::test]
async fn seeded_noise() {
    let mut t = Loads::start().await;
    let dialects =
        [("", "\t"), ("CSV", ","), ("CSV HEADER ESCAPE '\\'", ","), ("(HEADER, NULL 'x', DELIMITER ',')", ",")];
    let noise = ["\n", "\r", "\r\n", "\\", "\\.", "\\N", "\"", "\"\"", "\"a\nb\"", "\"\r\n\"", ",", "\t", "\\1", "é"];
    for (seed, (options, delimiter)) in (0..400).zip(dialects.iter().cycle()) {
        let random = &mut StdRng::seed_from_u64(seed);
        let newline = ["\n", "\r\n", "\r"].choose(random).unwrap();
        let mut file = String::new();
        for field in 0..3 * random.random_range(1..8) {
            for _ in 0..random.random_range(0..3) {
                file += if random.random_bool(0.15) { &noise[..] } else { &["x", "y", "1"] }.choose(random).unwrap();
            }
            file += if field % 3 == 2 { newline } else { delimiter };
        }
        let file = &file.as_bytes()[..file.len() - random.random_range(0..2)];
        t.load_in(random.random_range(1..30), "words", options, file).await;
        t.both.execute("DELETE FROM words").await;
    }
}
