//! Logging.

use std::io::IsTerminal;
use tracing_subscriber::EnvFilter;

/// Logs to standard error. `HOWDAH_LOG` takes a filter such as `debug` or `howdah_worker=trace`.
pub fn init() {
    let filter = EnvFilter::try_from_env("HOWDAH_LOG").unwrap_or_else(|_| EnvFilter::new("info,openraft=off"));
    let colour = std::io::stderr().is_terminal();
    tracing_subscriber::fmt().with_env_filter(filter).with_ansi(colour).with_writer(std::io::stderr).init();
}
