//! PostgreSQL's protocol, from the first packet to the start of a session.
//!
//! Nothing here reads ahead. So what a client sends in the clear behind an `SSLRequest` goes to the TLS handshake and
//! breaks it, and what it sends behind its password is still there for the session.

mod scram;
mod startup;

use super::{Frontend, Peer, login};
use crate::session::{self, Login, Stream};
use bytes::{BufMut, BytesMut};
use howdah_common::error::{SqlError, SqlState};
use howdah_common::frame::{self, backend};
use startup::{Packet, Startup};
use std::io;
use tokio::io::AsyncWriteExt;
use tokio::time::timeout_at;

const NEGOTIATE_PROTOCOL_VERSION: u8 = b'v';

/// Why a connection got no session.
#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Refused(#[from] SqlError),
    #[error(transparent)]
    Disconnected(#[from] io::Error),
}

fn violation(message: impl Into<String>) -> SqlError {
    SqlError::raised(SqlState::PROTOCOL_VIOLATION, message)
}

pub async fn serve(frontend: &Frontend, stream: Box<dyn Stream>, peer: Peer) -> anyhow::Result<()> {
    if let Some((stream, login)) = timeout_at(peer.login_deadline, admit(frontend, stream, peer)).await?? {
        session::serve(frontend.coordinator.clone(), stream, login).await;
    }
    Ok(())
}

/// Returns nothing for a client that has been refused or only came to cancel.
async fn admit(
    frontend: &Frontend,
    mut stream: Box<dyn Stream>,
    mut peer: Peer,
) -> io::Result<Option<(Box<dyn Stream>, Login)>> {
    let mut has_declined_gss = false;
    let outcome = loop {
        match startup::read(&mut stream).await {
            Ok(Packet::SslRequest) if !peer.is_encrypted => {
                send(&mut stream, b"S").await?;
                stream = Box::new(frontend.tls.requested.accept(stream).await?);
                peer.is_encrypted = true;
            }
            Ok(Packet::GssRequest) if !peer.is_encrypted && !has_declined_gss => {
                send(&mut stream, b"N").await?;
                has_declined_gss = true;
            }
            Ok(Packet::SslRequest | Packet::GssRequest) => {
                break Err(violation("encryption was requested twice").into());
            }
            // Taken without TLS from anywhere, since libpq before 17 sends it so. Its secret is what authorises it.
            Ok(Packet::Cancel { process_id, secret }) => {
                frontend.coordinator.cancel(process_id, secret).await;
                return stream.shutdown().await.map(|()| None);
            }
            Ok(Packet::Startup(startup)) => break log_in(frontend, &mut stream, peer, startup).await,
            Err(failure) => break Err(failure),
        }
    };
    match outcome {
        Ok(login) => Ok(Some((stream, login))),
        Err(Failure::Disconnected(error)) => Err(error),
        Err(Failure::Refused(error)) => {
            tracing::info!(client = %peer.address, reason = ?error.to_string(), "refused a login");
            let mut out = BytesMut::new();
            error.into_diagnostic().with_severity("FATAL").encode(backend::ERROR, &mut out);
            send(&mut stream, &out).await?;
            stream.shutdown().await.map(|()| None)
        }
    }
}

async fn log_in(
    frontend: &Frontend,
    stream: &mut Box<dyn Stream>,
    peer: Peer,
    startup: Startup,
) -> Result<Login, Failure> {
    if startup.version > startup::VERSION || !startup.extensions.is_empty() {
        let mut out = BytesMut::new();
        frame::write(&mut out, NEGOTIATE_PROTOCOL_VERSION, |body| {
            body.put_u32(startup::VERSION);
            body.put_u32(startup.extensions.len() as u32);
            startup.extensions.iter().for_each(|name| frame::put_cstr(body, name));
        });
        send(stream, &out).await?;
    }
    peer.require_encryption()?;
    let login = login::from_parameters(startup.parameters)?;
    let mut authenticator = frontend.tls.scram.clone();
    authenticator.set_channel_binding_supported(peer.is_encrypted);
    scram::authenticate(&frontend.coordinator, stream, &authenticator, &login.role).await?;
    Ok(Login { address: Some(peer.address), ..login })
}

async fn send(stream: &mut Box<dyn Stream>, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}
