//! The settings of the transport.

use std::time::Duration;

use uct_core::{Error, ErrorKind, Result};

use crate::policy::FULL_MEMBER;

pub(crate) const TICKS_PER_TIMEOUT: u8 = 16;

/// Which ports to use, and how.
///
/// ```
/// let config = uct_verbs::Config::default().devices(["mlx5_0:1"]).batching(true);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Config {
    pub(crate) devices: Option<Vec<String>>,
    pub(crate) keeps_order: bool,
    pub(crate) gid_index: Option<u8>,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) partition: Option<u16>,
    pub(crate) timeout: Duration,
    connect_timeout: Option<Duration>,
    pub(crate) read_at_fence: Option<bool>,
    pub(crate) registration_cache: usize,
    pub(crate) batching: bool,
    pub(crate) shared_receives: bool,
    /// How much longer each connection takes to accept.
    #[cfg(test)]
    pub(crate) accept_delay: Duration,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            devices: None,
            keeps_order: true,
            gid_index: None,
            service_level: 0,
            traffic_class: None,
            partition: None,
            connect_timeout: None,
            read_at_fence: None,
            registration_cache: 4 << 30,
            timeout: Duration::from_secs(10),
            batching: false,
            shared_receives: true,
            #[cfg(test)]
            accept_delay: Duration::ZERO,
        }
    }
}

impl Config {
    /// Uses only these ports, in this order. A name is a port (`mlx5_0:1`), or a device (`mlx5_0`)
    /// for all of its ports. By default every active port is opened: the fastest first, then the
    /// nearest to this process's CPUs, and neighbouring processes take turns among equals.
    #[must_use]
    pub fn devices(mut self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.devices = Some(names.into_iter().map(Into::into).collect());
        self
    }

    /// Ranks the ports of [`devices`](Self::devices) as if none had been named.
    #[doc(hidden)]
    #[must_use]
    pub fn in_any_order(mut self) -> Self {
        self.keeps_order = false;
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
    /// picks a switch's lossless queue. There the default is the port's global class, or else 106.
    /// Elsewhere it is 0.
    #[must_use]
    pub fn traffic_class(mut self, class: u8) -> Self {
        self.traffic_class = Some(class);
        self
    }

    /// Uses the partition with this key, whose membership bit is ignored. A port that isn't in it is
    /// left out. The default is each port's first partition of which it is a full member.
    #[must_use]
    pub fn partition(mut self, key: u16) -> Self {
        self.partition = Some(key);
        self
    }

    /// Sets how long a dead peer or a cut link can go unnoticed. It lies between 100 ms and an
    /// hour, and is 10 seconds by default.
    ///
    /// It also sets how soon a lost packet is sent again: after at most a sixteenth of it.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Sets how long a peer may leave all requests to connect unanswered, from 100 ms to an hour. One
    /// that answers "busy" gets 30 times as long. The default is the [`timeout`](Self::timeout).
    #[must_use]
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = Some(timeout);
        self
    }

    /// Says whether this host's adapters may place a write before an earlier one. A fence between two
    /// puts from or to such an adapter waits for a read, which takes a round trip. By default that is
    /// assumed of NVIDIA's adapters from ConnectX-8.
    #[must_use]
    pub fn read_at_fence(mut self, on: bool) -> Self {
        self.read_at_fence = Some(on);
        self
    }

    /// Sets how many bytes of callers' buffers each port may keep pinned for their next use. Zero
    /// turns that off. The default is 4 GiB, and all ports together keep at most a quarter of
    /// `ulimit -l`.
    #[must_use]
    pub fn registration_cache(mut self, bytes: usize) -> Self {
        self.registration_cache = bytes;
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
        } else if !timeouts.contains(&self.patience()) {
            format!(
                "the connect timeout is {:?}, and must be from 100 ms to an hour",
                self.patience()
            )
        } else if self.partition.is_some_and(|key| key & !FULL_MEMBER == 0) {
            "the partition key is 0, and must be from 0x1 to 0x7fff".to_owned()
        } else if self.service_level > 15 {
            format!("the service level is {}, and must be from 0 to 15", self.service_level)
        } else if self.devices.as_ref().is_some_and(Vec::is_empty) {
            "the list of RDMA devices to use is empty".to_owned()
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidInput, problem))
    }

    /// How long a peer may leave all requests to connect unanswered.
    pub(crate) fn patience(&self) -> Duration {
        self.connect_timeout.unwrap_or(self.timeout)
    }

    /// How often connections are looked over. An idle one is probed every second time.
    pub(crate) fn tick(&self) -> Duration {
        self.timeout / u32::from(TICKS_PER_TIMEOUT)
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
        assert!(refusal(Config::default().connect_timeout(Duration::ZERO)).contains("connect"));
        assert!(refusal(Config::default().partition(0x8000)).contains("partition"));
        assert!(refusal(Config::default().service_level(16)).contains("service level"));
        assert!(refusal(Config::default().devices([""; 0])).contains("empty"));
    }
}
