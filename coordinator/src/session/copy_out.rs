//! `COPY … TO STDOUT` of a distributed query. PostgreSQL checks the options and writes the header and every value;
//! what is left to do here is to delimit and quote them.

use super::Session;
use super::control::{constant, options};
use super::dispatch::Portal;
use super::prepare::{Body, Prepared};
use crate::copy::BINARY_HEADER;
use crate::executor::{Formats, Origin, Piece, Usage, Work, statement};
use bytes::{BufMut, Bytes, BytesMut};
use howdah_common::error::{SqlError, SqlResult};
use howdah_common::frame::{self, backend};
use howdah_common::ids::GroupId;
use howdah_common::quote;
use howdah_planner::Statement;
use howdah_proto::tasks::Cut;
use pg_query::NodeEnum;
use pg_query::protobuf::{CopyStmt, Token};
use std::sync::Arc;

enum Layout {
    Binary,
    Lines { delimiter: u8, null: String, csv: Option<Csv> },
}

struct Csv {
    quote: u8,
    escape: u8,
    /// For each column.
    is_always_quoted: Vec<bool>,
}

impl Layout {
    /// The options must be valid.
    fn of(copy: &CopyStmt, columns: &[String]) -> SqlResult<Self> {
        let option = |wanted| options(&copy.options).find(|&(name, _)| name == wanted).and_then(|(_, value)| value);
        let byte = |name| option(name).and_then(|value| value.bytes().next());
        if option("encoding")
            .is_some_and(|name| !["utf8", "unicode"].contains(&name.replace('-', "").to_lowercase().as_str()))
        {
            let what = "distributed rows can be copied out only in UTF8";
            return Err(SqlError::unsupported(what, "Leave out the ENCODING option, and convert the file afterwards."));
        }
        let (delimiter, null, csv) = match option("format").as_deref() {
            Some("binary") => return Ok(Layout::Binary),
            Some("csv") => {
                let quote = byte("quote").unwrap_or(b'"');
                let is_always_quoted = columns.iter().map(|column| is_forced(copy, column)).collect();
                (b',', "", Some(Csv { quote, escape: byte("escape").unwrap_or(quote), is_always_quoted }))
            }
            _ => (b'\t', "\\N", None),
        };
        Ok(Layout::Lines {
            delimiter: byte("delimiter").unwrap_or(delimiter),
            null: option("null").unwrap_or(null.into()),
            csv,
        })
    }

    /// `row` is the body of a `DataRow`.
    fn write(&self, row: &[u8], out: &mut BytesMut) {
        let Layout::Lines { delimiter, null, csv } = self else { return out.put_slice(row) };
        for (column, value) in frame::row_values(row).enumerate() {
            if column > 0 {
                out.put_u8(*delimiter);
            }
            match (value, csv) {
                (None, _) => out.put_slice(null.as_bytes()),
                (Some(value), None) => write_escaped(value, *delimiter, out),
                (Some(value), Some(csv)) => {
                    let is_special =
                        |&byte: &u8| byte == *delimiter || byte == csv.quote || byte == b'\n' || byte == b'\r';
                    let is_end_marker = csv.is_always_quoted.len() == 1 && value == b"\\.";
                    if csv.is_always_quoted[column]
                        || value == null.as_bytes()
                        || is_end_marker
                        || value.iter().any(is_special)
                    {
                        csv.write_quoted(value, out);
                    } else {
                        out.put_slice(value);
                    }
                }
            }
        }
        out.put_u8(b'\n');
    }
}

impl Csv {
    fn write_quoted(&self, value: &[u8], out: &mut BytesMut) {
        out.put_u8(self.quote);
        let mut written = 0;
        for special in memchr::memchr2_iter(self.quote, self.escape, value) {
            out.put_slice(&value[written..special]);
            out.put_u8(self.escape);
            written = special;
        }
        out.put_slice(&value[written..]);
        out.put_u8(self.quote);
    }
}

fn write_escaped(mut value: &[u8], delimiter: u8, out: &mut BytesMut) {
    while let Some(special) = value.iter().position(|&byte| matches!(byte, 8..=13 | b'\\') || byte == delimiter) {
        let escaped = match value[special] {
            control @ 8..=13 => b"btnvfr"[usize::from(control - 8)],
            byte => byte,
        };
        out.put_slice(&value[..special]);
        out.put_slice(&[b'\\', escaped]);
        value = &value[special + 1..];
    }
    out.put_slice(value);
}

fn is_forced(copy: &CopyStmt, column: &str) -> bool {
    copy.options.iter().any(|option| match &option.node {
        Some(NodeEnum::DefElem(option)) if option.defname == "force_quote" => {
            match option.arg.as_ref().and_then(|it| it.node.as_ref()) {
                Some(NodeEnum::List(names)) => names.items.iter().filter_map(constant).any(|name| name == column),
                _ => true,
            }
        }
        _ => false,
    })
}

/// The statement from its `TO` on.
fn destination(text: &str) -> &str {
    let mut depth = 0;
    let mut tokens = pg_query::scan_tokens(text).unwrap_or_default().into_iter();
    let to = tokens.find(|token| {
        depth += i32::from(token.token() == Token::Ascii40) - i32::from(token.token() == Token::Ascii41);
        depth == 0 && token.token() == Token::To
    });
    &text[to.map_or(0, |token| token.start as usize)..]
}

impl Session {
    pub(super) async fn copy_out(
        &mut self,
        copy: &CopyStmt,
        statement: &Statement,
        prepared: Arc<Prepared>,
    ) -> SqlResult<String> {
        let (Body::Query(query), Some(columns), "") = (&prepared.body, &prepared.columns, copy.filename.as_str())
        else {
            let what = "only the rows of a query or a table can be copied out of shards, and only to the client";
            return Err(SqlError::unsupported(what, "Use COPY … TO STDOUT, or psql's \\copy."));
        };
        let opening = self.copy_out_nothing(&columns.names, destination(&statement.text)).await?;
        let layout = Layout::of(copy, &columns.names)?;
        let is_binary = matches!(layout, Layout::Binary);
        let portal = Portal::new(prepared.clone(), Vec::new(), Formats(vec![is_binary]));
        let (mut run, routed) = self.begin_query(query, &portal, true).await?;
        let mut rows = self.executor.start_step(routed, &mut run, &portal.formats, Usage::Relay).await?;

        let mut next = self.executor.next_rows(&mut rows).await?;
        let client = self.executor.client();
        opening.iter().take(if is_binary { 1 } else { 2 }).for_each(|message| client.unsent.put_slice(message));
        // PostgreSQL sends the binary header in the same message as what follows it, and drivers rely on that.
        let mut header = is_binary.then_some(BINARY_HEADER);
        while let Some((data, _)) = next {
            let client = self.executor.client();
            for row in frame::frames(&data) {
                frame::write(&mut client.unsent, backend::COPY_DATA, |body| {
                    body.put_slice(header.take().unwrap_or_default());
                    layout.write(row.body(), body);
                });
            }
            client.flush_if_full().await?;
            next = self.executor.next_rows(&mut rows).await?;
        }
        let client = self.executor.client();
        if is_binary {
            frame::write(&mut client.unsent, backend::COPY_DATA, |body| {
                body.put_slice(header.unwrap_or_default());
                body.put_i16(-1);
            });
        }
        client.send_empty(backend::COPY_DONE);
        self.end_query(query, &portal).await?;
        Ok(format!("COPY {}", rows.count()))
    }

    /// Copies no rows of these columns at home. Returns the `CopyOutResponse`, and the header line if there is one.
    async fn copy_out_nothing(&mut self, columns: &[String], destination: &str) -> SqlResult<Vec<Bytes>> {
        let columns: Vec<_> = columns.iter().map(|name| format!("NULL AS {}", quote::identifier(name))).collect();
        let sql = format!("COPY (SELECT {} WHERE false) {destination}", columns.join(", "));
        let work = Work::new(GroupId::HOME, Origin::Planning, vec![statement(&sql, &[], &Formats::default(), 0)]);
        let mut flight = self.executor.launch(vec![work], Cut::None).await?;
        let mut messages = Vec::new();
        while let Some(piece) = self.executor.pull(&mut flight).await? {
            if let Piece::Message(message) | Piece::Rows { rows: message, .. } = piece {
                messages.extend((message[0] != backend::COPY_DONE).then_some(message));
            }
        }
        Ok(messages)
    }
}
