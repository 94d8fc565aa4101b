//! Steps at which a test can catch a daemon. Only the `FAILPOINTS` variable of its own process arms them.

use nix::sys::signal::{Signal, raise};

/// With the action `return`, the daemon stops here as if by SIGSTOP, so that a test can strike at exactly this step.
pub fn reach(step: &str) {
    fail::fail_point!(step, |_| {
        tracing::warn!(step, "stopping at a failpoint");
        raise(Signal::SIGSTOP).ok();
    });
}

/// Whether the daemon is to break a rule, so that a test can show that the breach is caught.
pub fn is_planted(fault: &str) -> bool {
    fail::fail_point!(fault, |_| true);
    false
}
