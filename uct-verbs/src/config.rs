//! The settings of the transport.

use std::time::Duration;

use uct_core::{Error, ErrorKind, Result};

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
    pub(crate) shared_receives: bool,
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
            shared_receives: true,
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

    /// Sets how long a dead peer or a cut link can go unnoticed, and how long a peer may leave all
    /// requests to connect unanswered. It lies between 100 ms and an hour, and is 10 seconds by
    /// default.
    ///
    /// It also sets how soon a lost packet is sent again: after at most a sixteenth of it.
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

    /// Treats every device as one that has no shared receive queues, to test that path.
    #[doc(hidden)]
    #[must_use]
    pub fn without_shared_receives(mut self) -> Self {
        self.shared_receives = false;
        self
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let timeouts = Duration::from_millis(100)..=Duration::from_secs(3600);
        let problem = if !timeouts.contains(&self.timeout) {
            format!("the rc timeout is {:?}, and must be from 100 ms to an hour", self.timeout)
        } else if self.service_level > 15 {
            format!("the service level is {}, and must be from 0 to 15", self.service_level)
        } else if self.devices.as_ref().is_some_and(Vec::is_empty) {
            "the list of RDMA devices to use is empty".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }

    /// How often connections are looked over. An idle one is probed every second time.
    pub(crate) fn tick(&self) -> Duration {
        self.timeout / 16
    }

    /// The adapter sends a packet again after 4.096 µs times two to this power. Seven tries, on a
    /// timer that may run twice as long, and two ticks before a probe, fit in the timeout.
    pub(crate) fn retransmit_exponent(&self) -> u8 {
        (self.timeout.as_nanos() / 16 / 4096).ilog2() as u8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_probe_and_all_its_retries_fit_in_the_timeout() {
        for millis in [100, 1_000, 8_590, 10_000, 3_600_000] {
            let config = Config::default().timeout(Duration::from_millis(millis));
            config.validate().unwrap();
            let retry = Duration::from_nanos(4096 << config.retransmit_exponent());
            assert!((1..=31).contains(&config.retransmit_exponent()));
            assert!(2 * config.tick() + 7 * 2 * retry <= config.timeout);
            assert!(32 * retry > config.timeout);
        }
    }

    #[test]
    fn settings_out_of_range_are_refused_by_name() {
        let refusal = |config: Config| crate::domains(&config).unwrap_err().to_string();
        assert!(refusal(Config::default().timeout(Duration::ZERO)).contains("timeout"));
        assert!(refusal(Config::default().timeout(Duration::MAX)).contains("timeout"));
        assert!(refusal(Config::default().service_level(16)).contains("service level"));
        assert!(refusal(Config::default().devices([""; 0])).contains("empty"));
    }
}
