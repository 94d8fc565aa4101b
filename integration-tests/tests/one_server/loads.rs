//! `COPY` into a single-shard table, with its statement trigger, and ranges of users' types in binary.

use howdah_integration_tests::{Twins, driver};
use tokio_postgres::types::{FromSql, IsNull, ToSql, Type, to_sql_checked};

/// Only the home group spends object ids on the temporary table, so the types are numbered differently in each group.
const SCHEMA: &str = "
    CREATE TEMPORARY TABLE shift (k int);
    CREATE TYPE grade AS ENUM ('low', 'middle', 'high');
    CREATE TYPE mark AS (grade grade, grades grade[]);
    CREATE TYPE marks AS RANGE (subtype = mark, multirange_type_name = many_marks);
    CREATE TABLE spans (k int, one marks, many many_marks, several marks[]);
    SELECT create_distributed_table('spans', 'k', shard_count => 2);
    CREATE TABLE loads (name text);
    CREATE FUNCTION count_load() RETURNS trigger LANGUAGE plpgsql AS
        $$ BEGIN INSERT INTO loads VALUES (TG_TABLE_NAME); RETURN NULL; END $$";

/// A value's bytes, whatever its type.
#[derive(Debug, PartialEq)]
pub struct Raw(pub Vec<u8>);

type Failure = Box<dyn std::error::Error + Sync + Send>;

impl FromSql<'_> for Raw {
    fn from_sql(_: &Type, bytes: &[u8]) -> Result<Self, Failure> {
        Ok(Raw(bytes.into()))
    }

    fn accepts(_: &Type) -> bool {
        true
    }
}

impl ToSql for Raw {
    fn to_sql(&self, _: &Type, out: &mut bytes::BytesMut) -> Result<IsNull, Failure> {
        out.extend_from_slice(&self.0);
        Ok(IsNull::No)
    }

    fn accepts(_: &Type) -> bool {
        true
    }

    to_sql_checked!();
}

pub async fn check(twins: &Twins) {
    let mut both = twins.connect().await;
    both.execute(SCHEMA).await;
    // New co-locations go to the groups in turn.
    for name in ["first", "second"] {
        both.execute(&format!(
            "CREATE TABLE {name} (id serial, note text UNIQUE, n int DEFAULT 7);
             SELECT create_distributed_table('{name}', NULL, colocate_with => 'none');
             CREATE TRIGGER counts AFTER INSERT ON {name} EXECUTE FUNCTION count_load()"
        ))
        .await;
        for (columns, rows) in [("(note)", "a\n\\N\nb\n"), ("", "9\tc\t1\n"), ("(n, note)", "1\td\n2\ta\n")] {
            let copy = format!("COPY {name} {columns} FROM STDIN");
            let ours = both.howdah.copy_in(&copy, [rows.as_bytes()].into_iter()).await.unwrap();
            let theirs = both.oracle.copy_in(&copy, [rows.as_bytes()].into_iter()).await.unwrap();
            assert_eq!(ours.difference_from(&theirs, false), None, "{copy}");
        }
        both.execute(&format!("TABLE {name}; TABLE loads")).await;
    }

    let range = "marks(('low', '{high}')::mark, ('high', '{low,middle}')::mark)";
    both.execute(&format!("INSERT INTO spans SELECT k, r, many_marks(r), ARRAY[r] FROM generate_series(1, 6) k, LATERAL (SELECT {range}) t (r)")).await;
    for url in [twins.cluster.url(), twins.oracle.url()] {
        let client = driver(url).await;
        let at_home = format!("SELECT {range}, many_marks({range}), ARRAY[{range}]");
        let expected = client.query_one(&at_home, &[]).await.unwrap();
        for row in client.query("SELECT one, many, several, k FROM spans", &[]).await.unwrap() {
            let [one, many, several] = [0, 1, 2].map(|column| row.get::<_, Raw>(column));
            assert_eq!([&one.0, &many.0, &several.0], [0, 1, 2].map(|it| expected.get::<_, Raw>(it).0).each_ref());
            let key: i32 = row.get(3);
            client
                .execute("INSERT INTO spans VALUES ($1, $2, $3, $4)", &[&(key + 6), &one, &many, &several])
                .await
                .unwrap();
        }
    }
    both.execute("TABLE spans").await;
}
