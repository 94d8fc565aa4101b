//! Each kind of damage to an archive is named, and leaves no trace of a restore.

use super::{DAMAGED, assert_fails, command, files, restore, succeed, text};
use std::fs;
use std::path::Path;

pub async fn is_named(store: &Path, first_point: &str) {
    let target = store.with_file_name("never");
    let check = async |status, part: &str| {
        assert_fails(command(&["backup", "verify", "--from", text(store)]), status, part).await;
        assert_fails(restore(text(store), &target, &["--point", "after the drop"]), status, part).await;
        assert!(!target.exists());
    };
    let name = |path: &Path| text(path.strip_prefix(store).unwrap()).to_owned();
    let (base, wal) = (files(&store.join("groups/1/bases")), files(&store.join("groups/2/wal")));
    let (chunk, header) = (&wal[wal.len() / 2], wal.last().unwrap());
    let points = files(&store.join("points"));
    let point = points.iter().rfind(|path| text(path).contains("named")).unwrap();

    type Harm = fn(Vec<u8>) -> Option<Vec<u8>>;
    let flip: Harm = |mut bytes| {
        *bytes.last_mut()? ^= 1;
        Some(bytes)
    };
    let cases: [(&Path, Harm, String); 8] = [
        (&base[1], |_| None, format!("{} is missing", name(&base[1]))),
        (&base[0], flip, format!("{} has been altered", name(&base[0]))),
        (header, |bytes| Some(bytes[..10].to_vec()), format!("{} has been altered", name(header))),
        (chunk, |_| None, "the WAL of group 2 has a gap".into()),
        (chunk, flip, format!("{} has been altered", name(chunk))),
        (point, flip, format!("{} has been altered", name(point))),
        (&store.join("archive.json"), |_| None, "archive.json is missing".into()),
        (&store.join("archive.json"), |_| Some(Vec::new()), "archive.json has been altered".into()),
    ];
    for (path, harm, problem) in cases {
        let intact = fs::read(path).unwrap();
        harm(intact.clone()).map_or_else(|| fs::remove_file(path), |bytes| fs::write(path, bytes)).unwrap();
        check(DAMAGED, &problem).await;
        fs::write(path, intact).unwrap();
    }

    // That file can be written by hand.
    fs::write(store.join("archive.json"), r#"{"format":1,"owner":0}"#).unwrap();

    // An intact object in another's place does not pass, and spoils no point that does not need it.
    fs::copy(&points[0], point).unwrap();
    check(DAMAGED, "has been altered").await;
    succeed(command(&["backup", "verify", "--from", text(store), "--point", first_point])).await;

    fs::write(store.join("archive.json"), r#"{"format": 2}"#).unwrap();
    check(1, "has format 2").await;
}
