//! The protocol's function call, by which drivers reach large objects. It runs in the home group.

use super::Session;
use super::extended::{take_format, take_formats, take_values};
use super::prepare::failed_transaction;
use crate::executor::{Call, Formats, Origin, Piece, Work, statement};
use crate::wire::{protocol_violation, truncated};
use bytes::{Buf, BufMut, Bytes};
use howdah_common::error::SqlResult;
use howdah_common::frame;
use howdah_common::ids::GroupId;
use howdah_planner::plan::Parameter;
use howdah_proto::tasks::Cut;

const FUNCTION_RESULT: u8 = b'V';
const DESCRIBE_CALL: &str = "SELECT howdah.fast_path_call($1, $2)";

impl Session {
    pub(super) async fn call_function(&mut self, mut body: Bytes) -> SqlResult<()> {
        if self.executor.transaction.has_failed {
            return Err(failed_transaction());
        }
        let function = body.try_get_u32().map_err(truncated)?;
        let (formats, values) = (take_formats(&mut body)?, take_values(&mut body)?);
        let result_format = Formats(vec![take_format(&mut body)?]);
        let (count, given) = (formats.0.len(), values.len());
        if count > 1 && count != given {
            return Err(protocol_violation(format!(
                "function call message contains {count} argument formats but {given} arguments"
            )));
        }
        self.executor.begin_statement();
        self.executor.begin_regardless();
        let describe = Call::new(Origin::Planning, DESCRIBE_CALL).bind(function).bind(given).staying_prepared();
        let reply = self.executor.call(GroupId::HOME, describe).await?;
        let sql = reply.value();
        self.announce(sql);

        let parameter = |(index, value)| Parameter { type_id: 0, binary: formats.is_binary(index), value };
        let parameters: Vec<_> = values.into_iter().enumerate().map(parameter).collect();
        let work = Work::new(GroupId::HOME, Origin::Client, vec![statement(sql, &parameters, &result_format, 0)]);
        let mut flight = self.executor.launch(vec![work.opaque()], Cut::None).await?;
        while let Some(piece) = self.executor.pull(&mut flight).await? {
            if let Piece::Rows { rows, .. } = piece {
                // A row of one column is its count and then the same bytes.
                let value = rows.get(frame::HEADER + 2..).unwrap_or_default();
                frame::write(&mut self.executor.client().unsent, FUNCTION_RESULT, |body| body.put_slice(value));
            }
        }
        if !sql.starts_with("SELECT pg_catalog.lo") {
            self.read_settings_after_code("").await?;
        }
        self.end_implicit_transaction().await
    }
}
