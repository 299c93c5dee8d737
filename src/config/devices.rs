//! `UCX_NET_DEVICES`: which RDMA ports and network interfaces to use.

use super::List;

/// One list of devices, split between the transports.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Devices {
    /// `None` leaves it to the transport, which takes every port or says why there is none.
    pub(super) rdma: Option<Vec<String>>,
    /// Interfaces to use besides loopback, which is always on.
    pub(super) tcp: Vec<String>,
}

impl Devices {
    pub(super) fn on_this_host(text: &str) -> Result<Self, String> {
        match List::parse(text)? {
            List::Unset => Ok(Self::default()),
            list => Self::choose(&list, &uct_verbs::device_names(), &uct_tcp::device_names()),
        }
    }

    pub(super) fn choose(
        list: &List<'_>,
        ports: &[String],
        interfaces: &[String],
    ) -> Result<Self, String> {
        let is_all = |name: &&str| name.eq_ignore_ascii_case("all");
        let (rdma, tcp) = match list {
            List::Unset => return Ok(Self::default()),
            List::Only(names) if names.iter().any(is_all) => {
                return Ok(Self { rdma: None, tcp: vec!["all".to_owned()] });
            }
            List::Only(names) => {
                let is_absent = |name: &&&str| {
                    named(&[name], ports).is_empty() && named(&[name], interfaces).is_empty()
                };
                if let Some(name) = names.iter().find(is_absent) {
                    let right = [ports, interfaces].concat().join(", ");
                    return Err(format!(
                        "this host has no device {name:?}; choose from {right} and all, or start \
                         with ^ to exclude"
                    ));
                }
                (named(names, ports), named(names, interfaces))
            }
            List::AllBut(names) if names.iter().any(is_all) => (Vec::new(), Vec::new()),
            List::AllBut(names) => {
                let rest = |present: &[String]| {
                    let excluded = named(names, present);
                    present.iter().filter(|it| !excluded.contains(it)).cloned().collect()
                };
                (rest(ports), rest(interfaces))
            }
        };
        Ok(Self { rdma: (!ports.is_empty()).then_some(rdma), tcp })
    }
}

/// The devices that `names` stand for, in that order. `mlx5_0` stands for each of its ports.
fn named(names: &[&str], present: &[String]) -> Vec<String> {
    let mut found = Vec::new();
    for name in names {
        let is_exact = present.iter().any(|device| device == name);
        let is_meant = |device: &str| {
            let adapter = device.split_once(':').map_or(device, |(adapter, _port)| adapter);
            device == *name
                || !is_exact && [device, adapter].iter().any(|it| it.eq_ignore_ascii_case(name))
        };
        for device in present {
            if is_meant(device) && !found.contains(device) {
                found.push(device.clone());
            }
        }
    }
    found
}
