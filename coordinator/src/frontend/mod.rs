//! The clients' port. It serves PostgreSQL's protocol and the public gRPC API, and lets nobody through to a session
//! without a password.

mod credentials;
mod grpc;
mod login;
mod postgres;
mod tls;

use crate::Coordinator;
use crate::session::Stream;
use anyhow::Context;
use socket2::{SockRef, TcpKeepalive};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

/// How long a connection may stay open without having logged in.
const LOGIN_TIMEOUT: Duration = Duration::from_secs(60);
/// A client that vanishes must not hold its locks for long.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));
/// Accepting fails mostly for lack of file descriptors, which takes time to pass.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

/// The first byte of a TLS handshake record.
const TLS_HELLO: u8 = 0x16;
/// The first byte of HTTP/2's preface. A start-up packet is too short to begin with anything but 0.
const HTTP2_PREFACE: u8 = b'P';

struct Frontend {
    coordinator: Arc<Coordinator>,
    tls: tls::ClientTls,
    grpc: mpsc::UnboundedSender<grpc::Connection>,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
struct Peer {
    address: SocketAddr,
    is_encrypted: bool,
    login_deadline: Instant,
}

/// Serves clients until it is dropped.
pub async fn serve(coordinator: Arc<Coordinator>, listener: TcpListener) -> anyhow::Result<()> {
    let tls = tls::ClientTls::new(&coordinator.identity).context("cannot offer TLS with this node's certificate")?;
    let (grpc, grpc_connections) = mpsc::unbounded_channel();
    let frontend = Arc::new(Frontend { coordinator: coordinator.clone(), tls, grpc });
    tokio::select! {
        result = grpc::serve(coordinator, grpc_connections) => result,
        never = frontend.accept(listener) => match never {},
    }
}

impl Frontend {
    async fn accept(self: Arc<Self>, listener: TcpListener) -> std::convert::Infallible {
        loop {
            match listener.accept().await {
                Ok((socket, address)) => {
                    let frontend = self.clone();
                    tokio::spawn(async move {
                        if let Err(error) = frontend.dispatch(socket, address).await {
                            tracing::debug!(client = %address, "a connection ended before its login: {error:#}");
                        }
                    });
                }
                Err(error) => {
                    tracing::warn!("cannot accept a client: {error}");
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    async fn dispatch(&self, socket: TcpStream, address: SocketAddr) -> anyhow::Result<()> {
        socket.set_nodelay(true)?;
        SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
        let mut peer = Peer { address, is_encrypted: false, login_deadline: Instant::now() + LOGIN_TIMEOUT };
        let mut first = [0];
        timeout_at(peer.login_deadline, socket.peek(&mut first)).await??;
        let (stream, is_grpc): (Box<dyn Stream>, bool) = if first == [TLS_HELLO] {
            let stream = timeout_at(peer.login_deadline, self.tls.direct.accept(socket)).await??;
            let protocol = stream.get_ref().1.alpn_protocol().context("the TLS handshake named no protocol")?;
            let is_grpc = protocol == tls::HTTP2;
            peer.is_encrypted = true;
            (Box::new(stream), is_grpc)
        } else {
            (Box::new(socket), first == [HTTP2_PREFACE])
        };
        if is_grpc {
            self.grpc.send(grpc::Connection::new(stream, peer)).ok().context("the gRPC server has stopped")
        } else {
            postgres::serve(self, stream, peer).await
        }
    }
}
