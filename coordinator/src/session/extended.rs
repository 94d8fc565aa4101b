//! The extended query protocol. Only Execute reaches a worker, unless a text is new or no Execute follows its Bind.

use super::Session;
use super::dispatch::{Completion, Manner, Portal, Progress};
use super::named::Named;
use super::portals::JustBound;
use super::prepare::{Body, Prepared, failed_transaction};
use crate::executor::Formats;
use crate::wire::{protocol_violation, take_text, truncated};
use bytes::{Buf, BufMut, Bytes};
use howdah_common::error::{SqlError, SqlResult, SqlState, field};
use howdah_common::frame::{self, backend, frontend};
use howdah_planner::plan::Parameter;

fn take_list<T>(body: &mut Bytes, mut take: impl FnMut(&mut Bytes) -> SqlResult<T>) -> SqlResult<Vec<T>> {
    (0..body.try_get_u16().map_err(truncated)?).map(|_| take(body)).collect()
}

/// Whether it is binary.
pub fn take_format(body: &mut Bytes) -> SqlResult<bool> {
    match body.try_get_i16().map_err(truncated)? {
        code @ (0 | 1) => Ok(code == 1),
        code => Err(SqlError::raised(SqlState::INVALID_PARAMETER_VALUE, format!("unsupported format code: {code}"))),
    }
}

pub fn take_formats(body: &mut Bytes) -> SqlResult<Formats> {
    take_list(body, take_format).map(Formats)
}

pub fn take_values(body: &mut Bytes) -> SqlResult<Vec<Option<Bytes>>> {
    take_list(body, |body| match usize::try_from(body.try_get_i32().map_err(truncated)?) {
        Ok(length) if length > body.len() => Err(truncated(())),
        length => Ok(length.ok().map(|length| body.split_to(length))),
    })
}

/// Drivers prepare the statement again, unless it has been bound.
fn has_changed_type(error: &SqlError) -> bool {
    matches!(error, SqlError::Postgres(error) if error.get(field::ROUTINE) == Some("RevalidateCachedQuery"))
}

pub fn no_portal(name: &str) -> SqlError {
    SqlError::raised(SqlState::INVALID_CURSOR_NAME, format!("portal \"{name}\" does not exist"))
}

impl Session {
    pub(super) async fn parse(&mut self, mut body: Bytes) -> SqlResult<()> {
        let (name, text) = (take_text(&mut body)?, take_text(&mut body)?);
        let types = take_list(&mut body, |body| body.try_get_u32().map_err(truncated))?;
        self.announce(&text);
        if name.is_empty() {
            self.statements.remove("");
        }
        let mut tries = self.first_try();
        let prepared = loop {
            match self.prepare(&text, &types).await {
                Ok(prepared) => break prepared,
                Err(error) => self.try_again(&mut tries, error).await?,
            }
        };
        self.check_runnable(&prepared)?;
        self.add_named(name, Named::new(prepared, None))?;
        self.executor.client.send_empty(backend::PARSE_COMPLETE);
        Ok(())
    }

    pub(super) async fn bind(&mut self, mut body: Bytes) -> SqlResult<()> {
        let (portal_name, name) = (take_text(&mut body)?, take_text(&mut body)?);
        let mut prepared = self.use_named(&name)?;
        self.check_runnable(&prepared)?;
        if !self.is_current(&prepared) {
            let mut tries = self.first_try();
            prepared = loop {
                match Box::pin(self.refresh_named(&name)).await {
                    Ok(prepared) => break prepared,
                    Err(error) => Box::pin(self.try_again(&mut tries, error)).await?,
                }
            };
        }

        let parameter_formats = take_formats(&mut body)?;
        let values = take_values(&mut body)?;
        let formats = take_formats(&mut body)?;
        let (given, needed) = (values.len(), prepared.parameter_types.len());
        if parameter_formats.0.len() > 1 && parameter_formats.0.len() != given {
            let count = parameter_formats.0.len();
            return Err(protocol_violation(format!(
                "bind message has {count} parameter formats but {given} parameters"
            )));
        }
        if given != needed {
            let message = format!(
                "bind message supplies {given} parameters, but prepared statement \"{name}\" requires {needed}"
            );
            return Err(protocol_violation(message));
        }
        let (count, columns) = (formats.0.len(), prepared.column_types().len());
        if prepared.columns.is_some() && count > 1 && count != columns {
            return Err(protocol_violation(format!(
                "bind message has {count} result formats but query has {columns} columns"
            )));
        }
        if !portal_name.is_empty() && self.portals.contains_key(&portal_name) || self.cursors.contains_key(&portal_name)
        {
            return Err(SqlError::raised(
                SqlState::DUPLICATE_CURSOR,
                format!("cursor \"{portal_name}\" already exists"),
            ));
        }

        let typed = values.into_iter().zip(&prepared.parameter_types).enumerate();
        let parameters = typed.map(|(index, (value, &type_id))| Parameter {
            type_id,
            binary: parameter_formats.is_binary(index),
            value,
        });
        let parameters = parameters.collect();
        let formats = if prepared.columns.is_some() { formats } else { Formats::default() };
        let portal = Portal {
            name: Some(portal_name.clone()),
            birth: self.birth(),
            ..Portal::new(prepared, parameters, formats)
        };
        let replaced = self.portals.insert(portal_name.clone(), portal);
        self.drop_portal(replaced).await?;
        self.just_bound = Some(JustBound { portal: portal_name, position: self.executor.client.position() });
        self.executor.client.send_empty(backend::BIND_COMPLETE);
        Ok(())
    }

    pub(super) fn describe(&mut self, mut body: Bytes) -> SqlResult<()> {
        let (kind, name) = (body.try_get_u8().map_err(truncated)?, take_text(&mut body)?);
        let text_formats = Formats::default();
        let (columns, formats) = match kind {
            b'S' => {
                let prepared = self.named(&name)?.prepared.clone();
                if prepared.columns.is_some() {
                    self.check_runnable(&prepared)?;
                }
                frame::write(&mut self.executor.client.unsent, backend::PARAMETER_DESCRIPTION, |body| {
                    body.put_u16(prepared.parameter_types.len() as u16);
                    prepared.parameter_types.iter().for_each(|&id| body.put_u32(id));
                });
                (prepared.columns.clone(), &text_formats)
            }
            b'P' => match (self.portals.get(&name), self.cursors.get(&name)) {
                (Some(portal), _) => (portal.prepared.columns.clone(), &portal.formats),
                (None, Some(cursor)) => (Some(cursor.columns.clone()), &text_formats),
                (None, None) => return Err(no_portal(&name)),
            },
            _ => return Err(protocol_violation(format!("invalid DESCRIBE message subtype {kind}"))),
        };
        match columns {
            Some(_) if self.executor.transaction.has_failed => return Err(failed_transaction()),
            Some(columns) => columns.encode(formats, &mut self.executor.client.unsent),
            None => self.executor.client.send_empty(backend::NO_DATA),
        }
        Ok(())
    }

    pub(super) async fn execute(&mut self, mut body: Bytes) -> SqlResult<()> {
        let (name, limit) = (take_text(&mut body)?, body.try_get_i32().map_err(truncated)?.max(0) as u32);
        if let Some(other) = self.just_bound.take_if(|bound| bound.portal != name) {
            Box::pin(self.open_portal(other)).await?;
        }
        let just_bound = self.just_bound.take();
        let Some(mut portal) = self.portals.remove(&name) else {
            return Box::pin(self.execute_cursor(&name, limit)).await;
        };
        self.announce(&portal.prepared.text);
        // A statement that Sync follows needs no transaction around it, which saves a round trip.
        let is_last = self.executor.client.peek(just_bound.is_none()).await? == frontend::SYNC;
        let manner = Manner { limit, is_last, ..Manner::default() };
        let completion = self.advance(&name, &mut portal, manner).await.inspect_err(|error| {
            // PostgreSQL would have met it while it bound the portal.
            let is_query = matches!(portal.prepared.body, Body::Query(_));
            if let Some(bound) =
                just_bound.filter(|_| is_query && (error.came_before_execution() || has_changed_type(error)))
            {
                self.executor.client.retract(bound.position);
            }
        })?;
        self.complete(&mut portal, completion, manner).await?;
        if self.executor.transaction.is_open() {
            self.portals.insert(name, portal);
        }
        Ok(())
    }

    /// Runs a portal from where it stands.
    pub(super) async fn advance(&mut self, name: &str, portal: &mut Portal, manner: Manner) -> SqlResult<Completion> {
        let mut tries = self.first_try();
        match std::mem::replace(&mut portal.progress, Progress::Fresh) {
            Progress::Fresh => loop {
                match self.run_portal(portal, manner).await {
                    Ok(completion) => break Ok(completion),
                    Err(error) => Box::pin(self.try_again(&mut tries, error)).await?,
                }
            },
            _ if self.executor.transaction.has_failed => Err(failed_transaction()),
            Progress::Suspended(suspended) => Box::pin(self.resume(suspended, portal, manner.limit)).await,
            Progress::Finished(_) if portal.prepared.columns.is_none() => {
                let message = format!("portal \"{name}\" cannot be run");
                Err(SqlError::raised(SqlState::OBJECT_NOT_IN_PREREQUISITE_STATE, message))
            }
            Progress::Finished(tag) => Ok(Completion::Tag(match tag.rsplit_once(' ') {
                Some((verb, _)) => format!("{verb} 0"),
                None => tag,
            })),
        }
    }

    pub(super) async fn close(&mut self, mut body: Bytes) -> SqlResult<()> {
        match (body.try_get_u8().map_err(truncated)?, take_text(&mut body)?) {
            (b'S', name) => drop(self.statements.remove(&name)),
            (b'P', name) => {
                let closed = self.portals.remove(&name);
                self.drop_portal(closed).await?;
                if self.cursors.contains_key(&name) && !self.executor.transaction.has_failed {
                    self.executor.begin_statement();
                    Box::pin(self.close_cursor(&name)).await?;
                }
            }
            (kind, _) => return Err(protocol_violation(format!("invalid CLOSE message subtype {kind}"))),
        }
        self.executor.client.send_empty(backend::CLOSE_COMPLETE);
        Ok(())
    }

    pub(super) async fn drop_portal(&mut self, portal: Option<Portal>) -> SqlResult<()> {
        match portal.map(|portal| portal.progress) {
            Some(Progress::Suspended(suspended)) if !self.executor.transaction.has_failed => {
                Box::pin(self.close_suspended(suspended)).await
            }
            _ => Ok(()),
        }
    }

    fn check_runnable(&self, prepared: &Prepared) -> SqlResult<()> {
        if self.executor.transaction.has_failed && !prepared.ends_failure() {
            Err(failed_transaction())
        } else {
            Ok(())
        }
    }
}
