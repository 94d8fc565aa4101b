//! A connection that carries gRPC.

use crate::frontend::Peer;
use crate::session::Stream;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep_until};
use tonic::transport::server::Connected;

/// Closes itself at the login deadline unless one of its calls has logged in.
pub struct Connection {
    stream: Box<dyn Stream>,
    origin: Origin,
    deadline: Pin<Box<Sleep>>,
}

/// What each call knows of its connection.
#[derive(Clone)]
pub struct Origin {
    pub(super) peer: Peer,
    has_logged_in: Arc<AtomicBool>,
}

impl Origin {
    pub fn record_login(&self) {
        self.has_logged_in.store(true, Ordering::Relaxed);
    }
}

impl Connection {
    pub(in crate::frontend) fn new(stream: Box<dyn Stream>, peer: Peer) -> Self {
        let origin = Origin { peer, has_logged_in: Arc::default() };
        Connection { stream, origin, deadline: Box::pin(sleep_until(peer.login_deadline)) }
    }

    fn stream_in_time(&mut self, context: &mut Context<'_>) -> io::Result<Pin<&mut Box<dyn Stream>>> {
        if !self.origin.has_logged_in.load(Ordering::Relaxed) && self.deadline.as_mut().poll(context).is_ready() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        Ok(Pin::new(&mut self.stream))
    }
}

impl Connected for Connection {
    type ConnectInfo = Origin;

    fn connect_info(&self) -> Origin {
        self.origin.clone()
    }
}

impl AsyncRead for Connection {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.stream_in_time(context)?.poll_read(context, into)
    }
}

impl AsyncWrite for Connection {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.stream_in_time(context)?.poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream_in_time(context)?.poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.stream_in_time(context)?.poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::time::Duration;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    #[tokio::test]
    async fn only_a_connection_that_has_logged_in_outlives_the_deadline() {
        let (mut client, server) = tokio::io::duplex(1);
        let login_deadline = tokio::time::Instant::now() + Duration::from_millis(10);
        let peer = Peer { address: ([127, 0, 0, 1], 1).into(), is_encrypted: false, login_deadline };
        let mut connection = Connection::new(Box::new(server), peer);
        assert_eq!(connection.read_u8().await.unwrap_err().kind(), io::ErrorKind::TimedOut);

        connection.connect_info().record_login();
        client.write_u8(7).await.unwrap();
        assert_eq!(connection.read_u8().await.unwrap(), 7);
    }
}
