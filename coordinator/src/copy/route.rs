//! Gives each row its defaults and its shard.

use super::batch::Layout;
use super::field::{Column, Field};
use super::format::Format;
use super::lanes::Lanes;
use super::options::Options;
use super::{Encodings, unexpected};
use crate::executor::{Call, Executor, Origin};
use bytes::{BufMut, BytesMut};
use howdah_common::catalog::Colocation;
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::ids::GroupId;
use howdah_common::{frame, quote};
use howdah_planner::CopyIn;
use std::borrow::Cow;

/// The types whose modifier can only cut trailing spaces off, or reject the value.
const CHARACTER_TYPES: [u32; 2] = [1042, 1043];
const TEXT_TYPES: [u32; 3] = [25, 1042, 1043];

pub struct Row<'a> {
    /// As the client sent it, with its line ending.
    pub bytes: &'a [u8],
    /// Masked, and without its line ending.
    pub seen: &'a [u8],
    pub line: u64,
}

/// One value for each of the plan's defaults, as the file would hold it.
type Defaults = Vec<Option<Vec<u8>>>;

pub struct Router<'a> {
    pub layout: Layout<'a>,
    pub plan: &'a CopyIn,
    encodings: &'a Encodings,
    colocation: &'a Colocation,
    key: Column,
}

impl<'a> Router<'a> {
    pub fn new(
        plan: &'a CopyIn,
        options: &Options,
        encodings: &'a Encodings,
        colocation: &'a Colocation,
        layout: Layout<'a>,
    ) -> Self {
        let is_forced = |option| options.forced(option).contains(&plan.key.name);
        let key = Column {
            position: plan.key.position,
            force_null: is_forced("force_null"),
            force_not_null: is_forced("force_not_null"),
        };
        Router { layout, plan, encodings, colocation, key }
    }

    /// Stops after a row whose key PostgreSQL cannot read.
    pub async fn route(&self, executor: &mut Executor, rows: &[Row<'_>], lanes: &mut Lanes<'_>) -> SqlResult<()> {
        let mut defaults = Vec::new();
        if !self.plan.defaults.is_empty() && !rows.is_empty() {
            if !lanes.free_home(executor).await? {
                return Ok(());
            }
            defaults = self.defaults(executor, rows.len()).await?;
        }

        let (mut hashes, mut hard_keys) = (Vec::with_capacity(rows.len()), Vec::new());
        for (index, row) in rows.iter().enumerate() {
            let key = if self.plan.appended.is_some() { None } else { self.key_of(row, defaults.get(index))? };
            let hash = key.as_deref().map_or(Some(0), |key| self.hash_here(key));
            hard_keys.extend(key.filter(|_| hash.is_none()));
            hashes.push(hash);
        }
        let (mut asked, mut bad_key) = (Vec::new(), None);
        if !hard_keys.is_empty() {
            if !lanes.free_home(executor).await? {
                return Ok(());
            }
            bad_key = self.hash_at_home(executor, &hard_keys, &mut asked).await?;
        }

        let mut asked = asked.into_iter();
        for (index, (row, hash)) in rows.iter().zip(hashes).enumerate() {
            let hash = hash.or_else(|| asked.next());
            // Any shard rejects a row with an unreadable key, in the words of COPY.
            let shard = self.colocation.shards.partition_point(|shard| shard.max_hash < hash.unwrap_or(0));
            lanes.add(shard, row.line, |out| self.put_row(out, row.bytes, defaults.get(index)))?;
            if hash.is_none() {
                lanes.expect_failure(bad_key.unwrap_or_else(|| unexpected("a key got no hash")), row.line);
                break;
            }
        }
        Ok(())
    }

    fn put_row(&self, out: &mut BytesMut, mut row: &[u8], defaults: Option<&Defaults>) -> SqlResult<()> {
        if let Some(defaults) = defaults {
            if self.is_binary() {
                out.put_u16((self.layout.filled + self.layout.columns) as u16);
                row = &row[size_of::<u16>()..];
            }
            defaults.iter().try_for_each(|value| self.layout.format.put_leading_field(out, value.as_deref()))?;
        }
        out.extend_from_slice(row);
        Ok(())
    }

    fn key_of<'r>(&self, row: &Row<'r>, defaults: Option<&'r Defaults>) -> SqlResult<Option<Cow<'r, [u8]>>> {
        if let (Some(index), Some(defaults)) = (self.key.position.checked_sub(self.layout.columns), defaults) {
            return Ok(defaults[index].as_deref().map(Cow::Borrowed));
        }
        match self.key.read(self.layout.format, &row.bytes[..row.seen.len()], row.seen) {
            Field::Null => Ok(None),
            Field::Value(key) => Ok(Some(key)),
            Field::Spelt(key) if !self.is_transcoded() => Ok(Some(key.into())),
            Field::Spelt(_) => Err(SqlError::unsupported(
                format!(
                    "the shard key on line {} has an escaped byte above 127, in a file of another encoding than the database's",
                    row.line
                ),
                "Write the character itself, or convert the file to the database's encoding.",
            )),
        }
    }

    /// None if the value that is stored may not be the one that is written.
    fn hash_here(&self, key: &[u8]) -> Option<i32> {
        let (type_id, modifier) = (self.plan.key.type_id, self.plan.key.modifier);
        let is_changed = modifier >= 0 && (!CHARACTER_TYPES.contains(&type_id) || key.ends_with(b" "));
        let is_converted = self.is_transcoded() && TEXT_TYPES.contains(&type_id) && !key.is_ascii();
        if is_changed || is_converted {
            None
        } else {
            self.plan.key.locator.position(type_id, 0, self.is_binary(), Some(key))
        }
    }

    /// Adds the hashes of the keys that precede the first unreadable one, and returns that one's error.
    async fn hash_at_home(
        &self,
        executor: &mut Executor,
        mut keys: &[Cow<'_, [u8]>],
        hashes: &mut Vec<i32>,
    ) -> SqlResult<Option<SqlError>> {
        let (mut count, mut unreadable) = (keys.len(), None);
        let mut opening = "SAVEPOINT howdah_keys";
        while !keys.is_empty() && count > 0 {
            let tried = &keys[..count.min(keys.len())];
            // An error of `call` would stop the other groups' batches.
            executor.start(GroupId::HOME, self.hash_call(tried)?.after(opening)).await?;
            opening = "ROLLBACK TO howdah_keys";
            match executor.finish(GroupId::HOME).await {
                Ok(reply) => {
                    let read: Option<Vec<i32>> =
                        reply.rows.iter().map(|row| row.first()?.as_ref()?.parse().ok()).collect();
                    hashes.extend(read.ok_or_else(|| unexpected("a key's hash is not a number"))?);
                    keys = &keys[tried.len()..];
                }
                Err(error) if super::batch::is_interruption(&error) => return Err(error),
                Err(error) => (count, unreadable) = (tried.len() / 2, Some(error)),
            }
        }
        executor.call(GroupId::HOME, Call::new(Origin::InternalControl, "RELEASE howdah_keys").after(opening)).await?;
        Ok(unreadable)
    }

    fn hash_call(&self, keys: &[Cow<'_, [u8]>]) -> SqlResult<Call> {
        let (position, sql_type) = (&self.plan.key.position_sql, &self.plan.key.sql_type);
        let select = |key: &str, array: &str| {
            format!(
                "SELECT {position} FROM (SELECT CAST({key} AS {sql_type}) AS key, place \
                 FROM pg_catalog.unnest($1::{array}[]) WITH ORDINALITY AS keys (key, place)) AS keys ORDER BY place"
            )
        };
        if !self.is_binary() {
            let sql = select("pg_catalog.convert_from(pg_catalog.decode(key, 'hex'), $2)", "pg_catalog.text");
            let keys: Vec<_> = keys.iter().map(hex::encode).collect();
            let keys = quote::array(keys.iter().map(|key| Some(key.as_str())));
            return Ok(Call::new(Origin::Planning, sql).bind(keys).bind(&self.encodings.file));
        }
        if sql_type.ends_with("[]") {
            let what = "binary COPY into a table that is distributed by an array is not supported";
            return Err(SqlError::unsupported(what, "Use FORMAT text or csv."));
        }
        let mut array = BytesMut::new();
        // One dimension, no NULLs, the type, the length and the first subscript.
        [1, 0, self.plan.key.type_id, keys.len() as u32, 1].into_iter().for_each(|word| array.put_u32(word));
        keys.iter().for_each(|key| frame::put_value(&mut array, Some(key)));
        Ok(Call::new(Origin::Planning, select("key", sql_type)).bind_binary(array.freeze()))
    }

    /// Evaluates the defaults of the next `rows` rows, in order.
    async fn defaults(&self, executor: &mut Executor, rows: usize) -> SqlResult<Vec<Defaults>> {
        let (mut evaluated, mut encoded) = (Vec::new(), Vec::new());
        for (index, default) in self.plan.defaults.iter().enumerate() {
            evaluated.push(format!("{} AS v{index}", default.sql));
            encoded.push(format!("pg_catalog.encode({}, 'hex')", self.encoded(&format!("v{index}"))));
        }
        let sql = format!(
            "SELECT {} FROM (SELECT {} FROM pg_catalog.generate_series(1, $1::integer) OFFSET 0) AS defaults",
            encoded.join(", "),
            evaluated.join(", ")
        );
        let reply = executor.call(GroupId::HOME, Call::client(sql).bind(rows)).await?;
        let decode =
            |row: &Vec<Option<String>>| row.iter().map(|value| value.as_ref().map(hex::decode).transpose()).collect();
        reply.rows.iter().map(decode).collect::<Result<_, _>>().map_err(|_| unexpected("a default is not hexadecimal"))
    }

    /// SQL for the bytes that stand for `value` in the file.
    fn encoded(&self, value: &str) -> String {
        if self.is_binary() {
            // A record's first value follows the number of its values, a type and a length.
            return format!(
                "CASE WHEN pg_catalog.num_nulls({value}) = 0 THEN pg_catalog.substr(pg_catalog.record_send(ROW({value})), 13) END"
            );
        }
        // Some date styles print a zone's abbreviation, which may read back as another zone. JSON prints the offset.
        format!(
            "pg_catalog.convert_to(CASE WHEN pg_catalog.pg_typeof({value}) = 'pg_catalog.timestamptz'::pg_catalog.regtype \
             THEN pg_catalog.to_json({value}) #>> '{{}}' ELSE {value}::pg_catalog.text END, {})",
            quote::literal(&self.encodings.file)
        )
    }

    fn is_binary(&self) -> bool {
        matches!(self.layout.format, Format::Binary)
    }

    fn is_transcoded(&self) -> bool {
        self.encodings.file != self.encodings.database
    }
}
