//! A session with a cluster.

use crate::session::Session;
use crate::transport;
use crate::type_cache::TypeCache;
use crate::{Admin, Diagnostic, Error, Notification, Result, Row, RowStream, Transaction};
use bytes::BytesMut;
use futures::TryStreamExt;
use hashlink::LruCache;
use howdah_proto::query::reply::Kind as ReplyKind;
use howdah_proto::query::session_request::Kind as RequestKind;
use howdah_proto::query::{Describe, Format, Statement, Value, value};
use postgres_types::{IsNull, ToSql, Type};

/// How many statements' parameter types a session remembers.
const REMEMBERED_STATEMENTS: usize = 1024;

/// The values of `$1`, `$2` and so on.
pub type Parameters<'a> = &'a [&'a (dyn ToSql + Sync)];

/// One session, which runs one statement at a time.
///
/// Dropping a future or a [`RowStream`] before its end cancels the statement, so a timeout around a call stops the work
/// too. A write that is cancelled so may already have committed. Inside a transaction the statement runs on instead,
/// until the [`Transaction`] is dropped.
pub struct Client {
    pub(crate) session: Session,
    admin: Admin,
    types: TypeCache,
    /// Spares a statement that has been seen before its first round trip.
    parameter_types: LruCache<String, Vec<Type>>,
}

impl Client {
    /// Logs in at `postgresql://user:password@host:port/database`.
    ///
    /// The URL may carry `sslmode`, `sslrootcert`, `connect_timeout`, `application_name` and `options`. Unless it says
    /// otherwise, a host other than loopback must prove its name over TLS.
    pub async fn connect(url: &str) -> Result<Self> {
        transport::connect(url, async |transport| {
            Ok(Client {
                admin: Admin::new(transport.clone()),
                session: Session::open(transport).await?,
                types: TypeCache::default(),
                parameter_types: LruCache::new(REMEMBERED_STATEMENTS),
            })
        })
        .await
    }

    pub async fn query(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Vec<Row>> {
        let rows = self.query_stream(sql, parameters).await?.try_collect().await;
        rows.inspect_err(|error| self.forget_if_stale(sql, error))
    }

    /// Runs a query that must return exactly one row.
    pub async fn query_one(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Row> {
        let rows = self.query(sql, parameters).await?;
        <[Row; 1]>::try_from(rows).map(|[row]| row).map_err(|rows| Error::RowCount(rows.len()))
    }

    /// Runs a query whose rows need not fit in memory.
    pub async fn query_stream(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<RowStream<'_>> {
        let statement = self.bind(sql, parameters).await?;
        Ok(RowStream::new(self.session.call(RequestKind::Execute(statement)).await?, &self.types))
    }

    /// Runs a statement and returns the number of rows that it changed or returned.
    pub async fn execute(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<u64> {
        let statement = self.bind(sql, parameters).await?;
        let tag = self.session.call(RequestKind::Execute(statement)).await?.finish().await;
        let tag = tag.inspect_err(|error| self.forget_if_stale(sql, error))?;
        Ok(tag.rsplit(' ').next().and_then(|count| count.parse().ok()).unwrap_or(0))
    }

    /// Runs statements separated by semicolons, as one transaction unless they say otherwise.
    pub async fn execute_script(&mut self, sql: &str) -> Result<()> {
        // A script is the usual way to change the schema, and with it the types of parameters.
        self.parameter_types.clear();
        self.session.call(RequestKind::Script(sql.into())).await?.finish().await.map(drop)
    }

    pub async fn transaction(&mut self) -> Result<Transaction<'_>> {
        Transaction::begin(self).await
    }

    /// Calls `handler` with each notice or warning from now on.
    pub fn on_notice(&mut self, handler: impl FnMut(Diagnostic) + Send + 'static) {
        self.session.on_notice = Box::new(handler);
    }

    /// Waits for the next notification on a channel that the session has run `LISTEN` for.
    pub async fn notification(&mut self) -> Result<Notification> {
        self.session.notification().await
    }

    /// The admin API, on the same connection but outside this session and its transaction.
    pub fn admin(&self) -> Admin {
        self.admin.clone()
    }

    async fn bind(&mut self, sql: &str, parameters: Parameters<'_>) -> Result<Statement> {
        // Values that do not suit the remembered types may suit those of a schema that has since changed.
        if let Some(Ok(statement)) = self.parameter_types.get(sql).map(|types| encode(sql, types, parameters)) {
            return Ok(statement);
        }
        let types = self.describe(sql).await?;
        let statement = encode(sql, &types, parameters);
        self.parameter_types.insert(sql.into(), types);
        statement
    }

    /// Returns the types of the parameters, and looks up those of the columns, which cannot be done amid rows.
    async fn describe(&mut self, sql: &str) -> Result<Vec<Type>> {
        let (mut parameters, mut columns) = (Vec::new(), Vec::new());
        let mut call = self.session.call(RequestKind::Describe(Describe { sql: sql.into() })).await?;
        while let Some(reply) = call.next().await? {
            match reply {
                ReplyKind::ParameterTypes(described) => parameters = described.types,
                ReplyKind::Columns(described) => columns = described.columns,
                _ => {}
            }
        }
        drop(call);
        for column in columns {
            self.types.resolve(&mut self.session, column.r#type).await?;
        }
        let mut types = Vec::with_capacity(parameters.len());
        for oid in parameters {
            types.push(self.types.resolve(&mut self.session, oid).await?);
        }
        Ok(types)
    }

    /// Types that no longer fit the schema fail in analysis (class 42), or internally if they have been dropped.
    fn forget_if_stale(&mut self, sql: &str, error: &Error) {
        if error.sqlstate().is_some_and(|state| state.starts_with("42") || state.starts_with("XX")) {
            self.parameter_types.remove(sql);
        }
    }
}

fn encode(sql: &str, types: &[Type], parameters: Parameters<'_>) -> Result<Statement> {
    if types.len() != parameters.len() {
        return Err(Error::ParameterCount { expected: types.len(), given: parameters.len() });
    }
    let mut buffer = BytesMut::new();
    let mut values = Vec::with_capacity(types.len());
    for (number, (parameter, data_type)) in (1..).zip(parameters.iter().zip(types)) {
        let failed = |cause| Error::Parameter { number, cause };
        let is_null = parameter.to_sql_checked(data_type, &mut buffer).map_err(failed)?;
        let bytes = buffer.split().freeze();
        let format = match (is_null, parameter.encode_format(data_type)) {
            (IsNull::Yes, _) => None,
            (IsNull::No, postgres_types::Format::Binary) => Some(value::Format::Binary(bytes)),
            (IsNull::No, postgres_types::Format::Text) => {
                Some(value::Format::Text(String::from_utf8(bytes.into()).map_err(|error| failed(error.into()))?))
            }
        };
        values.push(Value { format });
    }
    Ok(Statement {
        sql: sql.into(),
        parameters: values,
        parameter_types: types.iter().map(Type::oid).collect(),
        result_format: Format::Binary.into(),
    })
}
