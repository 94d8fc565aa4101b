//! Checks who makes a call, before any of its body is read.

use super::connection::Origin;
use super::refusal;
use crate::Coordinator;
use crate::frontend::credentials::{Credentials, wrong_password};
use crate::frontend::login;
use crate::session::Login;
use howdah_common::error::{SqlError, SqlResult, SqlState};
use howdah_proto::query::metadata;
use std::convert::Infallible;
use std::sync::Arc;
use std::task::{Context, Poll};
use tokio::sync::Semaphore;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};
use tonic::metadata::MetadataMap;
use tonic::server::NamedService;

/// So that a flood of logins leaves CPU for the sessions that are open.
const CONCURRENT_PASSWORD_CHECKS: usize = 4;
/// They must work while the home group has no primary.
const EMERGENCY_CALLS: [&str; 2] = ["/howdah.admin.Admin/Status", "/howdah.failover.Failover/Switchover"];

#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    AnyRole,
    Superuser,
}

#[derive(Clone)]
pub struct Gate {
    coordinator: Arc<Coordinator>,
    password_checks: Arc<Semaphore>,
}

/// A service whose calls have all passed the gate.
#[derive(Clone)]
pub struct Guarded<S> {
    service: S,
    gate: Gate,
    access: Access,
}

/// Who makes a call to a [`Guarded`] service.
pub fn caller<T>(request: &tonic::Request<T>) -> Result<Login, Status> {
    request.extensions().get().cloned().ok_or_else(|| Status::unauthenticated("the call has not logged in"))
}

impl Gate {
    pub fn new(coordinator: Arc<Coordinator>) -> Self {
        Gate { coordinator, password_checks: Arc::new(Semaphore::new(CONCURRENT_PASSWORD_CHECKS)) }
    }

    pub fn guard<S>(&self, service: S, access: Access) -> Guarded<S> {
        Guarded { service, gate: self.clone(), access }
    }

    async fn admit(&self, origin: &Origin, given: MetadataMap, access: Access, call: &str) -> SqlResult<Login> {
        origin.peer.require_encryption()?;
        let role = text(&given, metadata::ROLE)?;
        if role.is_empty() {
            let message = format!("the call's metadata must hold {} and {}", metadata::ROLE, metadata::PASSWORD);
            return Err(SqlError::raised(SqlState::INVALID_AUTHORIZATION, message));
        }
        let login = login::from_parameters(vec![
            ("user".into(), role),
            ("database".into(), text(&given, metadata::DATABASE)?),
            ("options".into(), text(&given, metadata::OPTIONS)?),
            ("client_encoding".into(), "UTF8".into()),
        ])?;
        let credentials = match EMERGENCY_CALLS.contains(&call) {
            true => {
                Credentials::of(&self.coordinator, &login.role, self.coordinator.role_in_emergency(&login.role).await?)
            }
            false => Credentials::look_up(&self.coordinator, &login.role).await?,
        };
        let is_allowed = access == Access::AnyRole || credentials.is_superuser;
        if !self.check_password(credentials, text(&given, metadata::PASSWORD)?).await {
            return Err(wrong_password(&login.role));
        }
        origin.record_login();
        if !is_allowed {
            return Err(SqlError::raised(SqlState::INSUFFICIENT_PRIVILEGE, "must be superuser to use the admin API"));
        }
        Ok(login)
    }

    async fn check_password(&self, credentials: Credentials, password: String) -> bool {
        let turn = self.password_checks.clone().acquire_owned().await;
        // The turn goes with the work, which outlives a call that is dropped.
        let check = move || turn.is_ok_and(|_turn| credentials.matches(&password));
        tokio::task::spawn_blocking(check).await.unwrap_or(false)
    }
}

/// The value under `key` or `key-bin`. It is empty if there is neither.
fn text(given: &MetadataMap, key: &str) -> SqlResult<String> {
    let bytes = match given.get_bin(format!("{key}-bin")) {
        Some(value) => value.to_bytes().ok().map(Vec::from),
        None => Some(given.get(key).map(|value| value.as_encoded_bytes().to_vec()).unwrap_or_default()),
    };
    bytes.and_then(|bytes| String::from_utf8(bytes).ok()).filter(|text| !text.contains('\0')).ok_or_else(|| {
        SqlError::raised(SqlState::CHARACTER_NOT_IN_REPERTOIRE, format!("{key} must be UTF-8 with no zero byte"))
    })
}

impl<S: NamedService> NamedService for Guarded<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<http::Request<Body>> for Guarded<S>
where
    S: Service<http::Request<Body>, Response = http::Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    type Response = S::Response;
    type Error = Infallible;
    type Future = BoxFuture<S::Response, Infallible>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, mut request: http::Request<Body>) -> Self::Future {
        let Guarded { mut service, gate, access } = self.clone();
        Box::pin(async move {
            let Some(origin) = request.extensions_mut().remove::<Origin>() else {
                return Ok(Status::internal("the call came by no known connection").into_http());
            };
            let (client, call) = (origin.peer.address, request.uri().path().to_owned());
            match gate.admit(&origin, MetadataMap::from_headers(request.headers().clone()), access, &call).await {
                Ok(login) => {
                    if access == Access::Superuser {
                        tracing::info!(%client, role = login.role, call, "admitted an admin call");
                    }
                    request.extensions_mut().insert(login);
                    std::future::poll_fn(|context| service.poll_ready(context)).await?;
                    service.call(request).await
                }
                Err(error) => {
                    tracing::info!(%client, reason = ?error.to_string(), "refused a call");
                    Ok(refusal(error).into_http())
                }
            }
        })
    }
}
