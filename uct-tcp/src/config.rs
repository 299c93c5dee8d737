//! Settings.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use uct_core::{Error, ErrorKind, Result};

/// Keepalive counts in seconds, and needs room for a probe and its answer.
const TIMEOUTS: RangeInclusive<Duration> = Duration::from_secs(3)..=Duration::from_secs(3600);

/// A version of IP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// IPv4.
    V4,
    /// IPv6. Link-local addresses are not used.
    V6,
}

impl Family {
    pub(crate) fn of(ip: IpAddr) -> Self {
        if ip.is_ipv4() { Self::V4 } else { Self::V6 }
    }
}

/// The settings of the TCP transport. [`domains`](crate::domains) checks them.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    pub(crate) devices: Vec<String>,
    pub(crate) families: Vec<Family>,
    pub(crate) ports: RangeInclusive<u16>,
    pub(crate) timeout: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            families: vec![Family::V4, Family::V6],
            ports: 0..=0,
            timeout: Duration::from_secs(30),
        }
    }
}

impl Config {
    /// The network interfaces to listen on, best first. The name `all` stands for every one that is
    /// up.
    ///
    /// Loopback is always among them, and by default the only one, so that no port is open to other
    /// hosts until that is asked for.
    #[must_use]
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = names.into_iter().map(Into::into).collect();
        self
    }

    /// The versions of IP to use, best first. The default is IPv4, then IPv6.
    #[must_use]
    pub fn families(mut self, families: impl IntoIterator<Item = Family>) -> Self {
        self.families = families.into_iter().collect();
        self
    }

    /// The ports to listen on, for a firewall's sake. A context takes one on each of its addresses.
    /// With `0..=0`, the default, the system picks.
    #[must_use]
    pub fn ports(mut self, ports: RangeInclusive<u16>) -> Self {
        self.ports = ports;
        self
    }

    /// The time within which a connection fails once its peer's host stops answering: from 3
    /// seconds to an hour, and 30 seconds by default.
    ///
    /// A peer that doesn't poll, or is stopped, still answers.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    pub(crate) fn check(&self) -> Result<()> {
        let (first, last) = (*self.ports.start(), *self.ports.end());
        let problem = if !TIMEOUTS.contains(&self.timeout) {
            format!(
                "the TCP timeout (RUCX_TIMEOUT) is {:?}, and must be from 3s to 1h",
                self.timeout
            )
        } else if self.families.is_empty() {
            "TCP needs IPv4, IPv6 or both, and was given neither".to_owned()
        } else if first > last || (first == 0 && last != 0) {
            format!("the TCP ports {first}-{last} are not an ascending range within 1-65535")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }
}
