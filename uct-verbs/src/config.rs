//! The settings of the transport.

use std::time::Duration;

/// Which ports to use, and how.
///
/// ```
/// let config = uct_verbs::Config::default().devices(["mlx5_0:1"]).batching(true);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    pub(crate) devices: Option<Vec<String>>,
    pub(crate) gid_index: Option<u8>,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: u8,
    pub(crate) timeout: Duration,
    pub(crate) batching: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: None,
            gid_index: None,
            service_level: 0,
            traffic_class: 0,
            timeout: Duration::from_secs(10),
            batching: false,
        }
    }
}

impl Config {
    /// Uses only these ports, in this order. A name is a port (`mlx5_0:1`), or a device (`mlx5_0`)
    /// for all of its ports. By default every active port is used.
    #[must_use]
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Uses this entry of each port's GID table. By default the best one is picked: RoCE v2 over
    /// IPv4, then over global IPv6, then link-local, then RoCE v1.
    #[must_use]
    pub fn gid_index(mut self, index: u8) -> Self {
        self.gid_index = Some(index);
        self
    }

    /// Sets the service level of all traffic, from 0 (the default) to 15.
    #[must_use]
    pub fn service_level(mut self, level: u8) -> Self {
        self.service_level = level;
        self
    }

    /// Sets the traffic class of routed packets; on RoCE v2 that is the DSCP and ECN byte, which
    /// picks a switch's lossless queue. The default is 0.
    #[must_use]
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = class;
        self
    }

    /// Sets how long a dead peer or a cut link can go unnoticed, and how long connecting may take.
    /// The default is 10 seconds, and the least 100 ms.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Chains operations, so that many share one doorbell. The first after each `progress` still
    /// leaves at once; the others wait until the chain is full, or the next flush or `progress`.
    /// Off by default.
    #[must_use]
    pub fn batching(mut self, on: bool) -> Self {
        self.batching = on;
        self
    }
}
