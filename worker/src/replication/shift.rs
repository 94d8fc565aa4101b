//! Runs a worker's services for one part on a runtime of their own. So when the part ends, no task or connection that
//! was begun for it is left.

use std::num::NonZeroUsize;
use std::thread::JoinHandle;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

/// Dropping it ends the services, and blocks until their port is free.
pub struct Shift {
    stopping: CancellationToken,
    thread: Option<JoinHandle<()>>,
    outcome: oneshot::Receiver<anyhow::Result<()>>,
}

impl Shift {
    pub fn begin<F>(threads: NonZeroUsize, services: impl FnOnce() -> F + Send + 'static) -> Shift
    where
        F: Future<Output = anyhow::Result<()>>,
    {
        let (stopping, (sender, outcome)) = (CancellationToken::new(), oneshot::channel());
        let stop = stopping.clone();
        let until_stopped = || async move { stop.run_until_cancelled(services()).await.unwrap_or(Ok(())) };
        let thread = std::thread::spawn(move || drop(sender.send(howdah_common::daemon::run(threads, until_stopped))));
        Shift { stopping, thread: Some(thread), outcome }
    }

    /// Returns if the services end by themselves.
    pub async fn end(mut self) -> anyhow::Result<()> {
        (&mut self.outcome).await.unwrap_or_else(|_| Err(anyhow::anyhow!("the worker's services have failed")))
    }

    /// Keeps the services running while `work` is done.
    pub async fn during<T>(self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            outcome = work => Ok(outcome),
            ended = self.end() => Err(ended.err().unwrap_or_else(|| anyhow::anyhow!("the worker's services have ended"))),
        }
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        self.stopping.cancel();
        self.thread.take().map(JoinHandle::join);
    }
}
