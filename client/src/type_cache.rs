//! Turns the object ids of types into what `ToSql` and `FromSql` need to know of them.

use crate::session::Session;
use crate::{Result, Row, RowStream};
use futures::TryStreamExt;
use howdah_proto::query::session_request::Kind as RequestKind;
use howdah_proto::query::{Format, Statement, Value, value};
use postgres_types::{Field, Kind, Oid, Type};
use std::collections::HashMap;

/// `inner` is the type that an array, a domain or a range is made of.
const LOOK_UP: &str = "
    SELECT t.typname AS name, n.nspname AS schema, t.typtype AS class,
           coalesce(nullif(t.typbasetype, 0), r.rngsubtype,
                    (SELECT e.oid FROM pg_catalog.pg_type e WHERE e.oid = t.typelem AND e.typarray = t.oid)) AS inner,
           ARRAY(SELECT enumlabel FROM pg_catalog.pg_enum WHERE enumtypid = t.oid ORDER BY enumsortorder) AS labels,
           fields.names, fields.types
    FROM pg_catalog.pg_type t
    JOIN pg_catalog.pg_namespace n ON n.oid = t.typnamespace
    LEFT JOIN pg_catalog.pg_range r ON t.oid IN (r.rngtypid, r.rngmultitypid)
    CROSS JOIN LATERAL (
        SELECT coalesce(pg_catalog.array_agg(attname ORDER BY attnum), '{}'),
               coalesce(pg_catalog.array_agg(atttypid ORDER BY attnum), '{}')
        FROM pg_catalog.pg_attribute WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped
    ) AS fields (names, types)
    WHERE t.oid = $1";

/// The types that are not built in, as far as this session has met them.
#[derive(Default)]
pub(crate) struct TypeCache(HashMap<Oid, Type>);

impl TypeCache {
    pub fn get(&self, oid: Oid) -> Option<Type> {
        Type::from_oid(oid).or_else(|| self.0.get(&oid).cloned())
    }

    pub async fn resolve(&mut self, session: &mut Session, oid: Oid) -> Result<Type> {
        if let Some(known) = self.get(oid) {
            return Ok(known);
        }
        let look_up = Statement {
            sql: LOOK_UP.into(),
            parameters: vec![Value { format: Some(value::Format::Text(oid.to_string())) }],
            parameter_types: vec![Type::OID.oid()],
            result_format: Format::Binary.into(),
        };
        let rows: Vec<Row> =
            RowStream::new(session.call(RequestKind::Execute(look_up)).await?, self).try_collect().await?;
        let Some(row) = rows.first() else { return Ok(unnamed(oid)) };
        let kind = Box::pin(self.kind(session, row)).await?;
        let resolved = Type::new(row.get("name")?, oid, kind, row.get("schema")?);
        self.0.insert(oid, resolved.clone());
        Ok(resolved)
    }

    async fn kind(&mut self, session: &mut Session, row: &Row) -> Result<Kind> {
        let inner = match row.get("inner")? {
            Some(oid) => Some(self.resolve(session, oid).await?),
            None => None,
        };
        Ok(match (row.get::<i8>("class")? as u8, inner) {
            (b'd', Some(base)) => Kind::Domain(base),
            (b'r', Some(bound)) => Kind::Range(bound),
            (b'm', Some(bound)) => Kind::Multirange(bound),
            (_, Some(element)) => Kind::Array(element),
            (b'e', None) => Kind::Enum(row.get("labels")?),
            (b'p', None) => Kind::Pseudo,
            (b'c', None) => {
                let mut fields = Vec::new();
                for (name, oid) in row.get::<Vec<String>>("names")?.into_iter().zip(row.get::<Vec<Oid>>("types")?) {
                    fields.push(Field::new(name, self.resolve(session, oid).await?));
                }
                Kind::Composite(fields)
            }
            (_, None) => Kind::Simple,
        })
    }
}

/// Stands for a type that was made or dropped after its statement was described.
pub(crate) fn unnamed(oid: Oid) -> Type {
    Type::new(format!("type {oid}"), oid, Kind::Simple, String::new())
}
