//! Steps at which a test can catch a daemon. Only the `FAILPOINTS` variable of its own process arms them.

use nix::sys::signal::{Signal, raise};

/// With the action `return`, the daemon stops here as if by SIGSTOP, so that a test can strike at exactly this step.
/// With `return(FILE)` it does so only while that file lists its process id.
pub fn reach(step: &str) {
    fail::fail_point!(step, |file: Option<String>| {
        if file.as_deref().is_none_or(claim) {
            tracing::warn!(step, "stopping at a failpoint");
            raise(Signal::SIGSTOP).ok();
        }
    });
}

/// Of all the daemons that the file lists, only one can remove it.
fn claim(file: &str) -> bool {
    let lists_us = |text: String| text.lines().any(|line| line.parse() == Ok(std::process::id()));
    std::fs::read_to_string(file).is_ok_and(lists_us) && std::fs::remove_file(file).is_ok()
}

/// Whether the daemon is to break a rule, so that a test can show that the breach is caught.
pub fn is_planted(fault: &str) -> bool {
    fail::fail_point!(fault, |_| true);
    false
}
