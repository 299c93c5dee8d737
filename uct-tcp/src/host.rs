//! This host's interfaces, and which of a peer's addresses to try from them.

use std::{
    fs,
    net::{IpAddr, SocketAddr},
    os::unix::fs::MetadataExt,
    sync::OnceLock,
};

use if_addrs::IfAddr;
use uct_core::{Error, ErrorKind, Result, os};

use crate::{
    Config, Family,
    address::{Address, MAX_LISTENERS, Namespace},
};

/// The names of this host's network interfaces that have an address, for [`Config::devices`].
pub fn device_names() -> Vec<String> {
    names(&interfaces().unwrap_or_default())
}

/// One address of one network interface.
#[derive(Clone, Debug)]
pub(crate) struct Interface {
    pub(crate) name: String,
    pub(crate) ip: IpAddr,
    prefix: u8,
    running: bool,
}

impl Interface {
    fn shares_subnet(&self, other: IpAddr) -> bool {
        let common = match (self.ip, other) {
            (IpAddr::V4(ours), IpAddr::V4(theirs)) => {
                (ours.to_bits() ^ theirs.to_bits()).leading_zeros()
            }
            (IpAddr::V6(ours), IpAddr::V6(theirs)) => {
                (ours.to_bits() ^ theirs.to_bits()).leading_zeros()
            }
            _ => return false,
        };
        common >= self.prefix.into()
    }
}

/// A network namespace, as one domain uses it.
#[derive(Debug)]
pub(crate) struct Host {
    pub(crate) namespace: Namespace,
    /// Where to listen, best first.
    pub(crate) chosen: Vec<Interface>,
    /// Every address of the namespace, chosen or not.
    own: Vec<IpAddr>,
    families: Vec<Family>,
}

impl Host {
    /// The calling thread's namespace.
    pub(crate) fn survey(config: &Config) -> Result<Self> {
        Self::new(current_namespace()?, &interfaces()?, config)
    }

    fn new(namespace: Namespace, present: &[Interface], config: &Config) -> Result<Self> {
        let usable = || present.iter().filter(|it| config.families.contains(&Family::of(it.ip)));
        let mut wanted = Vec::new();
        for name in &config.devices {
            let before = wanted.len();
            if name == "all" {
                wanted.extend(usable().filter(|it| it.running && !it.ip.is_loopback()));
                continue;
            }
            wanted.extend(usable().filter(|it| it.name == *name));
            if wanted.len() == before {
                let problem = format!(
                    "no network interface {name:?} has an address of IP version {:?}; \
                     set UCX_NET_DEVICES to some of {:?}",
                    config.families,
                    names(usable()),
                );
                return Err(Error::new(ErrorKind::InvalidInput, problem));
            }
        }
        wanted.extend(usable().filter(|it| it.ip.is_loopback()));

        let mut chosen: Vec<Interface> = Vec::new();
        for interface in wanted {
            if chosen.iter().all(|earlier| earlier.ip != interface.ip) {
                chosen.push(interface.clone());
            }
        }
        if chosen.is_empty() {
            let problem = "TCP has no address to listen on; bring the interface `lo` up";
            return Err(Error::new(ErrorKind::Unsupported, problem));
        }
        if chosen.len() > MAX_LISTENERS {
            let problem = format!(
                "the chosen network interfaces have {} addresses, and TCP listens on at most \
                 {MAX_LISTENERS}; name fewer in UCX_NET_DEVICES",
                chosen.len()
            );
            return Err(Error::new(ErrorKind::LimitExceeded, problem));
        }
        let own = present.iter().map(|it| it.ip).collect();
        Ok(Self { namespace, chosen, own, families: config.families.clone() })
    }

    /// The chosen interfaces, as in `eth0,lo`.
    pub(crate) fn device(&self) -> String {
        names(&self.chosen).join(",")
    }

    /// Where to look for `peer`, best first. It is never empty.
    pub(crate) fn candidates(&self, peer: &Address) -> Result<Vec<SocketAddr>> {
        let neighbour = peer.namespace == self.namespace;
        let ours = || self.chosen.iter().filter(|it| it.ip.is_loopback() == neighbour);
        let theirs = || peer.listeners.iter().filter(|at| at.ip().is_loopback() == neighbour);
        let mut candidates: Vec<SocketAddr> = theirs()
            .filter(|at| ours().any(|it| it.ip.is_ipv4() == at.is_ipv4()))
            // Many hosts have the same address on a bridge of their own. It would lead back here.
            .filter(|at| neighbour || !self.own.contains(&at.ip()))
            .copied()
            .collect();
        candidates.sort_by_key(|at| {
            let routed = !ours().any(|it| it.shares_subnet(at.ip()));
            (routed, self.families.iter().position(|family| *family == Family::of(at.ip())))
        });
        if !candidates.is_empty() {
            return Ok(candidates);
        }

        let elsewhere = "the peer is on another host or in another network namespace";
        let advice = "set UCX_NET_DEVICES, in both processes, to interfaces that join them";
        let problem = if !neighbour && ours().next().is_none() {
            format!("{elsewhere}, and TCP here uses only loopback; {advice}")
        } else if !neighbour && theirs().next().is_none() {
            format!("{elsewhere}, and listens only on loopback; {advice}")
        } else {
            format!(
                "the peer listens on {:?}, and none of that can be reached from {:?}; {advice}",
                theirs().collect::<Vec<_>>(),
                ours().map(|it| it.ip).collect::<Vec<_>>(),
            )
        };
        Err(Error::new(ErrorKind::Unreachable, problem))
    }
}

fn interfaces() -> Result<Vec<Interface>> {
    let listed =
        if_addrs::get_if_addrs().map_err(|cause| Error::os("list network interfaces", cause))?;
    let convert = |listed: if_addrs::Interface| {
        let prefix = match &listed.addr {
            IfAddr::V4(address) => address.prefixlen,
            // It means nothing without an interface, which an address can't name for the peer.
            IfAddr::V6(address) if address.ip.is_unicast_link_local() => return None,
            IfAddr::V6(address) => address.prefixlen,
        };
        Some(Interface { ip: listed.ip(), prefix, running: listed.is_oper_up(), name: listed.name })
    };
    Ok(listed.into_iter().filter_map(convert).collect())
}

fn names<'a>(interfaces: impl IntoIterator<Item = &'a Interface>) -> Vec<String> {
    let mut names = Vec::new();
    for interface in interfaces {
        if !names.contains(&interface.name) {
            names.push(interface.name.clone());
        }
    }
    names
}

fn current_namespace() -> Result<Namespace> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id");
    let boot = match boot.map_err(|cause| Error::os("read this boot's id", cause)) {
        Err(error) if error.kind() == ErrorKind::OutOfResources => return Err(error),
        boot => boot.ok(),
    };
    let from_proc = || {
        let boot = u128::from_str_radix(&boot?.trim().replace('-', ""), 16).ok()?;
        let inode = fs::metadata("/proc/thread-self/ns/net").ok()?.ino();
        Some(Namespace { boot: boot.to_le_bytes(), inode })
    };
    if let Some(namespace) = from_proc() {
        return Ok(namespace);
    }
    // Without /proc, only this process is known to be near.
    static MADE_UP: OnceLock<[u8; 16]> = OnceLock::new();
    let fresh = os::random()?;
    Ok(Namespace { boot: *MADE_UP.get_or_init(|| fresh), inode: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::Credentials;

    const HERE: Namespace = Namespace { boot: [1; 16], inode: 1 };
    const OTHER_NAMESPACE: Namespace = Namespace { inode: 2, ..HERE };
    const OTHER_BOOT: Namespace = Namespace { boot: [2; 16], ..HERE };

    fn interface(name: &str, ip: &str, prefix: u8) -> Interface {
        Interface { name: name.into(), ip: ip.parse().unwrap(), prefix, running: name != "down0" }
    }

    fn host(config: &Config) -> Result<Host> {
        let present = [
            interface("lo", "127.0.0.1", 8),
            interface("lo", "::1", 128),
            interface("eth0", "192.0.2.1", 24),
            interface("eth0", "2001:db8::1", 64),
            interface("docker0", "198.51.100.1", 24),
            interface("down0", "203.0.113.1", 24),
        ];
        Host::new(HERE, &present, config)
    }

    fn tried(config: &Config, namespace: Namespace, ips: &[&str]) -> Result<Vec<String>> {
        let listeners = ips.iter().map(|ip| SocketAddr::new(ip.parse().unwrap(), 7)).collect();
        let peer = Address { namespace, credentials: Credentials::random(0)?, listeners };
        Ok(host(config)?.candidates(&peer)?.iter().map(|at| at.ip().to_string()).collect())
    }

    fn on(names: &[&str]) -> Config {
        Config::default().devices(names.iter().copied())
    }

    #[test]
    fn only_loopback_is_chosen_until_more_is_asked_for() {
        assert_eq!(host(&Config::default()).unwrap().device(), "lo");
        assert_eq!(host(&on(&["docker0", "eth0", "eth0"])).unwrap().device(), "docker0,eth0,lo");
        assert_eq!(host(&on(&["all"])).unwrap().device(), "eth0,docker0,lo");
    }

    #[test]
    fn an_unknown_interface_is_refused_with_those_that_exist() {
        let error = host(&on(&["docker0"]).families([Family::V6])).unwrap_err().to_string();
        assert!(
            error.contains(r#""docker0" has"#) && error.contains(r#"["lo", "eth0"]"#),
            "{error}"
        );
    }

    #[test]
    fn too_many_addresses_are_refused() {
        let present: Vec<_> =
            (0..=MAX_LISTENERS).map(|n| interface("eth0", &format!("192.0.2.{n}"), 24)).collect();
        let error = Host::new(HERE, &present, &on(&["all"])).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::LimitExceeded);
    }

    #[test]
    fn a_peer_in_this_namespace_is_reached_by_loopback_alone() {
        let ips = ["192.0.2.1", "::1", "127.0.0.1"];
        assert_eq!(tried(&on(&["eth0"]), HERE, &ips).unwrap(), ["127.0.0.1", "::1"]);
        let v6_first = Config::default().families([Family::V6, Family::V4]);
        assert_eq!(tried(&v6_first, HERE, &ips).unwrap(), ["::1", "127.0.0.1"]);
    }

    #[test]
    fn any_other_peer_is_never_looked_for_on_loopback() {
        for namespace in [OTHER_NAMESPACE, OTHER_BOOT] {
            for (config, ips) in [
                (on(&["eth0"]), &["127.0.0.1", "::1"][..]),
                (on(&["eth0"]), &["198.51.100.1"]),
                (on(&["docker0"]), &["2001:db8::2"]),
                (Config::default(), &["192.0.2.2", "127.0.0.1"]),
            ] {
                let error = tried(&config, namespace, ips).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::Unreachable);
                assert!(error.to_string().contains("UCX_NET_DEVICES"), "{error}");
            }
        }
    }

    #[test]
    fn a_shared_subnet_comes_first_then_the_preferred_family() {
        let ips = ["2001:db8:1::2", "203.0.113.2", "198.51.100.1", "2001:db8::2", "192.0.2.2"];
        assert_eq!(
            tried(&on(&["eth0"]), OTHER_BOOT, &ips).unwrap(),
            ["192.0.2.2", "2001:db8::2", "203.0.113.2", "2001:db8:1::2"]
        );
    }
}
