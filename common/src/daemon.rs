//! The runtime and the signals of a daemon.

use std::future::Future;
use std::num::NonZeroUsize;
use tokio::runtime::Builder;
use tokio::signal::unix::{SignalKind, signal};

/// Parse trees are walked recursively. Only the pages that a deep one touches are ever resident.
const STACK_SIZE: usize = 64 << 20;

/// Half the cores: the rest are left to PostgreSQL, which does most of the work.
pub fn default_threads() -> NonZeroUsize {
    let cores = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    NonZeroUsize::new(cores / 2).unwrap_or(NonZeroUsize::MIN)
}

/// Runs a daemon to its end.
pub fn run<F>(threads: NonZeroUsize, daemon: impl FnOnce() -> F + Send) -> anyhow::Result<()>
where
    F: Future<Output = anyhow::Result<()>>,
{
    // One thread runs tasks strictly in turn, so many sessions' messages leave in one write.
    let mut builder = if threads.get() == 1 { Builder::new_current_thread() } else { Builder::new_multi_thread() };
    let runtime = builder.worker_threads(threads.get()).thread_stack_size(STACK_SIZE).enable_all().build()?;
    let outcome = std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_SIZE);
        let joined = thread.spawn_scoped(scope, || runtime.block_on(daemon()))?.join();
        joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    });
    runtime.shutdown_background();
    outcome
}

/// Starts listening for SIGTERM and SIGINT at once. The future ends when either has arrived.
pub fn stop_signal() -> std::io::Result<impl Future<Output = ()>> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}
