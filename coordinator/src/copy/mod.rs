//! `COPY … FROM STDIN` into a distributed table.
//!
//! The file is cut into rows (`split`), each row's key is read (`field`) and hashed (`route`), and the rows go on
//! unchanged in batches, each a `COPY` into one shard (`lanes`). Every error about the data is PostgreSQL's own, with
//! its line restated in terms of the client's file (`batch`).

mod batch;
mod field;
mod format;
mod lanes;
mod options;
mod route;
mod split;
#[cfg(test)]
mod tests;

use crate::executor::{Call, Executor, Filling, Origin};
use batch::Layout;
use bytes::{Buf, Bytes, BytesMut};
pub use format::BINARY_HEADER;
use format::Format;
use howdah_common::catalog::{Shard, ShardSchema};
use howdah_common::error::{SqlError, SqlResult, SqlState, field::POSITION};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::{CopyIn, Statement};
use lanes::Lanes;
use options::Options;
use route::{Router, Row};
use split::{Piece, Splitter};

/// How much of the file is read before it is routed.
const BLOCK_BYTES: usize = 128 << 10;
const MAX_ROW_BYTES: usize = 512 << 20;

const LOCK_SQL: &str = "SELECT howdah.lock_for_load($1, $2)";
const SETTINGS_SQL: &str = "
    SELECT file, pg_catalog.getdatabaseencoding(), pg_catalog.current_setting('server_version_num'),
           pg_catalog.encode(pg_catalog.convert_to($2::pg_catalog.text, file), 'hex')
    FROM pg_catalog.pg_encoding_to_char(pg_catalog.pg_char_to_encoding(
        CASE WHEN $1::pg_catalog.text = '' THEN pg_catalog.pg_client_encoding() ELSE $1::pg_catalog.name END)) AS file";

/// Loads the client's file and returns the number of rows. After an error the transaction must be rolled back.
pub async fn load(executor: &mut Executor, statement: &Statement, plan: &CopyIn) -> SqlResult<u64> {
    let options = Options::read(statement, plan)?;
    let colocation = executor.catalog().database(executor.database()).colocations.get(&plan.colocation).cloned();
    let colocation = colocation.ok_or_else(|| unexpected("the table's shards are not in the catalog"))?;
    let first = if plan.appended.is_some() { colocation.open_shard() } else { &colocation.shards[0] };
    let first_name = shard_name(plan, first);

    // The other loads use one shard at a time, and need not involve the home group.
    if plan.appended.is_none() && first.group == GroupId::HOME {
        let key = executor.planned_catalog().cluster_key.0.clone();
        let lock = Call::internal(LOCK_SQL).bind(key).bind(plan.table).staying_prepared();
        executor.call(GroupId::HOME, lock).await?;
    }
    let empty = Bytes::from_static(if options.is_binary() { BINARY_HEADER } else { b"" });
    let checked = executor.call(first.group, copy_call(options.check_sql(&first_name), empty, plan.opaque)).await;
    // PostgreSQL asks for the data before it finds that it cannot freeze it.
    if checked.as_ref().is_err_and(|error| options.freezes() && ["25000", "55000"].contains(&error.code())) {
        executor.client().start_copy_in(options.is_binary(), plan.columns.len()).await?;
    }
    checked.map_err(|error| reposition(error, |position| options.original_position(&first_name, position)))?;
    options.refuse_unsupported()?;
    let (format, encodings) = settings(executor, first.group, &options).await?;

    executor.client().start_copy_in(options.is_binary(), plan.columns.len()).await?;
    let mut input = Input::default();
    let mut splitter = Splitter::new(&format, plan.columns.len());
    if options.has_header() {
        let header = input.header(executor, &format, &mut splitter).await?;
        executor.call(first.group, copy_call(options.header_sql(&first_name), header, plan.opaque)).await?;
    }

    let layout =
        Layout { table: &plan.name, format: &format, columns: plan.columns.len(), filled: plan.defaults.len() };
    let filling = match plan.appended {
        Some(table) => Some(executor.start_filling(table).await?),
        None => None,
    };
    let shards = filling.as_ref().map_or(&colocation.shards[..], |filling| std::slice::from_ref(&filling.shard));
    let mut lanes = Lanes::new(plan, &options, &encodings.file, shards, layout);
    let router = Router::new(plan, &options, &encodings, &colocation, layout);
    if let Err(error) = stream(executor, input, splitter, &router, &mut lanes, filling).await {
        lanes.abandon(error);
    }
    let loaded = lanes.finish(executor).await;
    if loaded.is_err() {
        executor.quiesce().await;
    }
    loaded
}

/// Routes rows until the data ends or one of them is known to fail.
async fn stream(
    executor: &mut Executor,
    mut input: Input,
    mut splitter: Splitter<'_>,
    router: &Router<'_>,
    lanes: &mut Lanes<'_>,
    mut filling: Option<Filling>,
) -> SqlResult<()> {
    while !lanes.is_doomed() {
        input.fill(executor).await?;
        let mask = router.layout.format.mask(&input.bytes);
        let (bytes, seen) = (&input.bytes[..], mask.as_deref().unwrap_or(&input.bytes));
        let (mut rows, mut start) = (Vec::new(), 0);
        let last = loop {
            match splitter.next(&seen[start..], input.at_end) {
                Piece::Row { length, ending } => {
                    let (bytes, seen) = (&bytes[start..start + length], &seen[start..start + length - ending]);
                    rows.push(Row { bytes, seen, line: splitter.line() });
                    start += length;
                }
                other => break other,
            }
        };
        lanes.set_header(splitter.batch_header());
        match &mut filling {
            Some(filling) => append(executor, &rows, router, lanes, filling).await?,
            None => router.route(executor, &rows, lanes).await?,
        }
        match last {
            Piece::Malformed { length } => lanes.add_malformed(&bytes[start..start + length], splitter.line())?,
            Piece::End => return if lanes.is_doomed() { Ok(()) } else { input.discard_rest(executor).await },
            Piece::Row { .. } | Piece::Incomplete => lanes.make_room(executor).await?,
        }
        input.bytes.advance(start);
    }
    Ok(())
}

/// Routes rows to an append table's open shard, and to the next ones as they fill.
async fn append(
    executor: &mut Executor,
    mut rows: &[Row<'_>],
    router: &Router<'_>,
    lanes: &mut Lanes<'_>,
    filling: &mut Filling,
) -> SqlResult<()> {
    loop {
        let fitting;
        (fitting, rows) = rows.split_at(rows.iter().take_while(|row| filling.take(row.bytes.len())).count());
        router.route(executor, fitting, lanes).await?;
        if rows.is_empty() || lanes.is_doomed() {
            return Ok(());
        }
        lanes.finish(executor).await?;
        executor.move_on(filling).await?;
        lanes.aim_at(router.plan, &[filling.shard]);
    }
}

/// The part of the client's file that has arrived and is not yet routed.
#[derive(Default)]
struct Input {
    bytes: BytesMut,
    at_end: bool,
}

impl Input {
    /// Reads a block, or as much again as there is: a long row is then scanned only a few times over.
    async fn fill(&mut self, executor: &mut Executor) -> SqlResult<()> {
        if self.bytes.len() > MAX_ROW_BYTES {
            let message = format!("a row of COPY into a distributed table may have at most {} MB", MAX_ROW_BYTES >> 20);
            return Err(SqlError::raised(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
        }
        let wanted = (2 * self.bytes.len()).clamp(BLOCK_BYTES, MAX_ROW_BYTES + BLOCK_BYTES);
        while self.bytes.len() < wanted && !self.at_end {
            match executor.client().read_copy_data().await? {
                Some(chunk) => self.bytes.extend_from_slice(&chunk),
                None => self.at_end = true,
            }
        }
        Ok(())
    }

    async fn header(
        &mut self,
        executor: &mut Executor,
        format: &Format,
        splitter: &mut Splitter<'_>,
    ) -> SqlResult<Bytes> {
        loop {
            self.fill(executor).await?;
            let mask = format.mask(&self.bytes);
            if let Some(length) = splitter.header(mask.as_deref().unwrap_or(&self.bytes), self.at_end) {
                return Ok(self.bytes.split_to(length).freeze());
            }
        }
    }

    /// PostgreSQL ignores whatever follows an end marker.
    async fn discard_rest(&mut self, executor: &mut Executor) -> SqlResult<()> {
        while !self.at_end {
            self.at_end = executor.client().read_copy_data().await?.is_none();
        }
        Ok(())
    }
}

/// By PostgreSQL's own names.
struct Encodings {
    file: String,
    database: String,
}

async fn settings(executor: &mut Executor, group: GroupId, options: &Options<'_>) -> SqlResult<(Format, Encodings)> {
    let call =
        Call::new(Origin::Planning, SETTINGS_SQL).bind(options.encoding().unwrap_or_default()).bind(options.null());
    let reply = executor.call(group, call).await?;
    let read = || {
        let [Some(file), Some(database), Some(version), Some(null)] = &reply.rows.first()?[..] else { return None };
        let format = options.format(file, hex::decode(null).ok()?, version.parse().ok()?);
        Some((format, Encodings { file: file.clone(), database: database.clone() }))
    };
    read().ok_or_else(|| unexpected("PostgreSQL did not name the file's encoding"))
}

fn copy_call(sql: String, data: Bytes, is_opaque: bool) -> Call {
    let call = Call::client(sql).copy_in(data);
    if is_opaque { call } else { call.only_writing_rows() }
}

fn reposition(error: SqlError, original: impl Fn(usize) -> usize) -> SqlError {
    let SqlError::Postgres(diagnostic) = &error else { return error };
    match diagnostic.get(POSITION).and_then(|position| position.parse().ok()) {
        Some(position) => diagnostic.clone().with(POSITION, original(position).to_string()).into(),
        None => error,
    }
}

fn shard_name(plan: &CopyIn, shard: &Shard) -> String {
    format!("{}.{}", ShardSchema(shard.id, plan.namespace), quote::identifier(&plan.name))
}

fn unexpected(what: &str) -> SqlError {
    SqlError::raised(SqlState::INTERNAL_ERROR, format!("COPY cannot go on: {what}"))
}
