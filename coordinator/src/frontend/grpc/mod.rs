//! The public gRPC API.

mod admin;
mod backups;
mod check;
mod connection;
mod failover;
mod gate;
mod query;
mod replies;
mod requests;
mod scaling;
mod sql_session;

use crate::Coordinator;
pub use connection::Connection;
use gate::{Access, Gate};
use howdah_common::error::SqlError;
use howdah_proto::admin::admin_server::AdminServer;
use howdah_proto::backups::backups_server::BackupsServer;
use howdah_proto::failover::failover_server::FailoverServer;
use howdah_proto::query::query_server::QueryServer;
use howdah_proto::query::{Diagnostic, MESSAGE_LIMIT, metadata};
use howdah_proto::scaling::scaling_server::ScalingServer;
use prost::Message;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::metadata::BinaryMetadataValue;
use tonic::transport::Server;
use tonic::{Code, Status};

const PING_INTERVAL: Duration = Duration::from_secs(60);
const CALLS_PER_CONNECTION: u32 = 1024;
/// A status travels in headers, which clients limit to 8 KiB.
const STATUS_TEXT_LIMIT: usize = 512;

pub async fn serve(
    coordinator: Arc<Coordinator>,
    connections: mpsc::UnboundedReceiver<Connection>,
) -> anyhow::Result<()> {
    let gate = Gate::new(coordinator.clone());
    let query = QueryServer::new(query::Service(coordinator.clone())).max_decoding_message_size(MESSAGE_LIMIT);
    Ok(Server::builder()
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .max_concurrent_streams(CALLS_PER_CONNECTION)
        .add_service(gate.guard(BackupsServer::new(backups::Service(coordinator.clone())), Access::Superuser))
        .add_service(gate.guard(ScalingServer::new(scaling::Service(coordinator.clone())), Access::Superuser))
        .add_service(gate.guard(query, Access::AnyRole))
        .add_service(gate.guard(FailoverServer::new(failover::Service(coordinator.clone())), Access::Superuser))
        .add_service(gate.guard(AdminServer::new(admin::Service(coordinator)), Access::Superuser))
        .serve_with_incoming(UnboundedReceiverStream::new(connections).map(Ok::<_, Infallible>))
        .await?)
}

fn refusal(error: SqlError) -> Status {
    failure(replies::diagnostic(&error.into_diagnostic()))
}

/// Fails a call with the gRPC code nearest to the error's SQLSTATE, and the error itself in the metadata.
fn failure(mut error: Diagnostic) -> Status {
    let code = match (error.sqlstate.as_str(), error.sqlstate.get(..2).unwrap_or_default()) {
        ("42501", _) => Code::PermissionDenied,
        ("42P01" | "3D000", _) => Code::NotFound,
        ("57014", _) => Code::Cancelled,
        // Never `Unavailable`, which clients retry: the statement may have committed.
        (_, "08" | "57" | "58") => Code::Unknown,
        (_, "0A") => Code::Unimplemented,
        (_, "22" | "42") => Code::InvalidArgument,
        (_, "28") => Code::Unauthenticated,
        (_, "40") => Code::Aborted,
        (_, "53" | "54") => Code::ResourceExhausted,
        (_, "XX") => Code::Internal,
        _ => Code::FailedPrecondition,
    };
    let optional = [&mut error.detail, &mut error.hint, &mut error.context, &mut error.internal_query];
    for text in optional.into_iter().flatten().chain([&mut error.message]) {
        text.truncate(text.floor_char_boundary(STATUS_TEXT_LIMIT));
    }
    let mut status = Status::new(code, format!("{} (SQLSTATE {})", error.message, error.sqlstate));
    status.metadata_mut().insert_bin(metadata::DIAGNOSTIC, BinaryMetadataValue::from_bytes(&error.encode_to_vec()));
    status
}
