//! `UCX_NET_DEVICES`: which RDMA ports and network interfaces to use.

use std::{io, net::IpAddr};

use uct_tcp::Family;

use super::list::{List, advice};

/// A network interface that has an address which TCP can use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Interface {
    pub(super) name: String,
    pub(super) is_up: bool,
    pub(super) addresses: usize,
}

impl Interface {
    fn on_this_host(families: &[Family]) -> io::Result<Vec<Self>> {
        let is_usable = |ip| match ip {
            IpAddr::V4(_) => families.contains(&Family::V4),
            IpAddr::V6(ip) => families.contains(&Family::V6) && !ip.is_unicast_link_local(),
        };
        let mut interfaces = Vec::<Self>::new();
        for address in if_addrs::get_if_addrs()?.into_iter().filter(|it| is_usable(it.ip())) {
            let is_up = address.is_oper_up();
            match interfaces.iter_mut().find(|it| it.name == address.name) {
                Some(known) => known.addresses += 1,
                None => interfaces.push(Self { name: address.name, is_up, addresses: 1 }),
            }
        }
        Ok(interfaces)
    }
}

/// One list of devices, split between the transports.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Devices {
    /// `None` leaves it to the transport, which takes every port or says why there is none.
    pub(super) rdma: Option<Vec<String>>,
    /// Interfaces to use besides loopback, which is always on.
    pub(super) tcp: Vec<Interface>,
    /// One for each name that this host can't honour.
    pub(super) warnings: Vec<String>,
}

impl Devices {
    pub(super) fn on_this_host(text: &str, families: Option<&[Family]>) -> Self {
        if matches!(List::parse(text), List::Unset) {
            return Self::default();
        }
        let interfaces = Interface::on_this_host(families.unwrap_or(&[Family::V4, Family::V6]));
        let mut devices =
            Self::choose(text, &uct_verbs::device_names(), interfaces.as_deref().unwrap_or(&[]));
        if let Err(cause) = interfaces {
            devices.warnings = vec![format!("can't list network interfaces: {cause}")];
        }
        devices
    }

    pub(super) fn choose(text: &str, ports: &[String], interfaces: &[Interface]) -> Self {
        let is_all = |name: &&str| name.eq_ignore_ascii_case("all");
        let up = || interfaces.iter().filter(|it| it.is_up).cloned();
        let mut warnings = Vec::new();
        let (rdma, tcp) = match List::parse(text) {
            List::Unset => return Self::default(),
            List::Only(names) if names.iter().any(is_all) => {
                return Self { rdma: None, tcp: up().collect(), warnings };
            }
            List::Only(names) => {
                warnings.extend(names.iter().filter_map(|name| absence(name, ports, interfaces)));
                let mut tcp = named(&names, interfaces, |it| &it.name);
                let down = tcp.iter().filter(|it| !it.is_up);
                warnings.extend(down.map(|it| format!("the interface {:?} is down", it.name)));
                // With no other way out, one that is down may yet come up.
                if tcp.iter().any(|it| it.is_up && it.name != "lo") {
                    tcp.retain(|it| it.is_up);
                }
                (named(&names, ports, |it| it), tcp)
            }
            List::AllBut(names) if names.iter().any(is_all) => (Vec::new(), Vec::new()),
            List::AllBut(names) => {
                let excluded = named(&names, ports, |it| it);
                let rdma = ports.iter().filter(|it| !excluded.contains(it)).cloned().collect();
                let excluded = named(&names, interfaces, |it| &it.name);
                (rdma, up().filter(|it| !excluded.contains(it)).collect())
            }
        };
        Self { rdma: (!ports.is_empty()).then_some(rdma), tcp, warnings }
    }
}

/// The warning for a name that stands for no device.
fn absence(name: &str, ports: &[String], interfaces: &[Interface]) -> Option<String> {
    let interfaces = interfaces.iter().map(|it| &*it.name);
    let present: Vec<_> = ports.iter().map(String::as_str).chain(interfaces).collect();
    named(&[name], &present, |it| it).is_empty().then(|| {
        format!(
            "this host has no device {name:?} with a usable address{}; it has {}",
            advice(name, present.iter().copied()),
            present.join(", ")
        )
    })
}

/// The devices that `names` stand for, in that order. `mlx5_0` stands for each of its ports.
fn named<T: Clone + PartialEq>(names: &[&str], present: &[T], name_of: fn(&T) -> &str) -> Vec<T> {
    let mut found = Vec::new();
    for name in names {
        let is_exact = present.iter().any(|device| name_of(device) == *name);
        let is_meant = |device: &str| {
            let adapter = device.split_once(':').map_or(device, |(adapter, _port)| adapter);
            device == *name || !is_exact && [device, adapter].iter().any(|it| covers(name, it))
        };
        for device in present {
            if is_meant(name_of(device)) && !found.contains(device) {
                found.push(device.clone());
            }
        }
    }
    found
}

/// Whether `name` is `device` in any letter case, or a range such as `mlx5_[0-3]:1` that has it.
fn covers(name: &str, device: &str) -> bool {
    let (name, device) = (name.to_ascii_lowercase(), device.to_ascii_lowercase());
    let is_in_range = || {
        let (prefix, rest) = name.split_once('[')?;
        let (range, suffix) = rest.split_once(']')?;
        let (first, last) = range.split_once('-')?;
        let number: u64 = device.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok()?;
        Some((first.parse().ok()?..=last.parse().ok()?).contains(&number))
    };
    name == device || is_in_range() == Some(true)
}
