//! Free loopback ports that stay free while their daemon is down.

use anyhow::Context;
use std::net::{Ipv4Addr, TcpListener};
use std::ops::RangeInclusive;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

/// Most well-known services are below this.
const LOWEST: u16 = 10_000;
const ATTEMPTS: usize = 10_000;

/// A port that no other Howdah process picks while this value lives, and that outgoing connections are not given.
pub struct ReservedPort {
    number: u16,
    /// An abstract socket named after the port: a machine-wide claim that ends with its process.
    _claim: UnixListener,
}

impl ReservedPort {
    pub fn any() -> anyhow::Result<ReservedPort> {
        let outgoing = outgoing_ports().unwrap_or(32_768..=60_999);
        let candidates = || std::iter::repeat_with(|| rand::random_range(LOWEST..=u16::MAX)).take(ATTEMPTS);
        // Some machines give every port to outgoing connections.
        let preferred = candidates().filter(|number| !outgoing.contains(number));
        preferred.chain(candidates()).find_map(Self::claim).context("there is no free port on 127.0.0.1")
    }

    pub fn number(&self) -> u16 {
        self.number
    }

    fn claim(number: u16) -> Option<ReservedPort> {
        let name = SocketAddr::from_abstract_name(format!("howdah-port-{number}")).ok()?;
        let claim = UnixListener::bind_addr(&name).ok()?;
        TcpListener::bind((Ipv4Addr::LOCALHOST, number)).ok()?;
        Some(ReservedPort { number, _claim: claim })
    }
}

fn outgoing_ports() -> Option<RangeInclusive<u16>> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range").ok()?;
    let mut bounds = text.split_whitespace().map(|bound| bound.parse().ok());
    Some(bounds.next()??..=bounds.next()??)
}
