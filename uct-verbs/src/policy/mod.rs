//! Which ports to prefer, and how to set them up: pure functions of a described machine.

#[cfg(test)]
mod tests;

use std::{cmp::Reverse, net::Ipv6Addr};

use crate::wire::{Address, Fabric, PortAddress};

/// The bit of a partition key that makes a port a full member.
pub(crate) const FULL_MEMBER: u16 = 0x8000;
/// A port is slow beside one that is this many times as fast.
const SLOW: u64 = 4;
/// The prefix that an InfiniBand subnet has until its administrator sets one. It identifies nothing.
const DEFAULT_SUBNET: u128 = 0xfe80 << 48;
/// The kernel's distance from a NUMA node to itself.
const LOCAL: u32 = 10;

/// A NUMA node.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    pub(crate) id: usize,
    pub(crate) cpus: Vec<usize>,
    /// To each node of the host, in their order.
    pub(crate) distances: Vec<u32>,
}

/// The host, and where this process runs on it.
#[derive(Clone, Debug, Default)]
pub(crate) struct Host {
    pub(crate) nodes: Vec<Node>,
    /// Those that the process may use.
    pub(crate) cpus: Vec<usize>,
    /// Its number among its job's processes on this host, or else any number of its own.
    pub(crate) local_rank: usize,
}

/// A port that works.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Candidate {
    /// Bytes per second.
    pub(crate) rate: u64,
    pub(crate) is_infiniband: bool,
    /// The id of its NUMA node.
    pub(crate) node: Option<usize>,
}

impl Host {
    /// The mean distance from the process's CPUs to a node.
    fn distance_to(&self, id: Option<usize>) -> u32 {
        let Some(to) = self.nodes.iter().position(|node| Some(node.id) == id) else { return LOCAL };
        let (mut sum, mut count) = (0, 0);
        for node in &self.nodes {
            let ours = node.cpus.iter().filter(|cpu| self.cpus.contains(cpu)).count() as u32;
            sum += ours * node.distances.get(to).copied().unwrap_or(LOCAL);
            count += ours;
        }
        sum.checked_div(count).unwrap_or(LOCAL)
    }

    /// Which of `count` equal ports this process starts on, so that its neighbours take the others.
    fn turn(&self, count: usize) -> usize {
        let is_inside = |node: &&Node| {
            self.cpus.len() < node.cpus.len() && self.cpus.iter().all(|it| node.cpus.contains(it))
        };
        if let Some(node) = self.nodes.iter().find(is_inside)
            && let Some(first) = node.cpus.iter().position(|cpu| self.cpus.contains(cpu))
        {
            // Neighbours are bound to runs of the same length. Sibling threads form a later run.
            let run = node.cpus[first..].iter().take_while(|cpu| self.cpus.contains(cpu)).count();
            return first / run % count;
        }
        // The quotient spreads ranks that were dealt to sockets in turn, and so are all odd or even.
        (self.local_rank % count + self.local_rank / count) % count
    }

    /// The indexes of `ports`, best first, each with the reason for its place.
    pub(crate) fn order(&self, ports: &[Candidate]) -> Vec<(usize, String)> {
        let fastest = ports.iter().map(|port| port.rate).max().unwrap_or(0);
        let cost = |&index: &usize| {
            let Candidate { rate, is_infiniband, node } = ports[index];
            (rate * SLOW <= fastest, !is_infiniband, Reverse(rate), self.distance_to(node))
        };
        let mut order: Vec<_> = (0..ports.len()).collect();
        order.sort_by_key(cost);
        for equals in order.chunk_by_mut(|a, b| cost(a) == cost(b)) {
            equals.rotate_left(self.turn(equals.len()));
        }

        let explain = |(place, index): (usize, &usize)| {
            let (ours, best) = (cost(index), cost(&order[0]));
            let equals = order.iter().filter(|other| cost(other) == best).count();
            let why = match ours {
                _ if ports.len() == 1 => "the only port that works".to_owned(),
                _ if place == 0 && equals == 1 => "the best for this process's CPUs".to_owned(),
                _ if place == 0 => format!("this process's turn among the {equals} best"),
                _ if ours == best => "as good, and the turn of other processes".to_owned(),
                (true, ..) => format!("at least {SLOW} times slower than the fastest"),
                (_, roce, ..) if roce != best.1 => "RoCE, beside InfiniBand".to_owned(),
                (_, _, rate, _) if rate != best.2 => "slower".to_owned(),
                _ => "further from this process's CPUs".to_owned(),
            };
            (*index, why)
        };
        order.iter().enumerate().map(explain).collect()
    }
}

/// How good a partner a peer's port is for one of ours that may reach it: least is best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Distance {
    SameSubnet,
    /// Hosts of a cluster are cabled alike, so these are on one rail.
    SameName,
    Unknown,
    /// One is far slower, so it is probably on another network, and would hold the other back.
    Unequal,
}

/// `prefix` is how many leading bits of our GID name its IP subnet. Both ends get the same answer.
pub(crate) fn distance(here: &Address, prefix: Option<u8>, there: &Address) -> Distance {
    let (ours, theirs) = (here.contact.address, there.contact.address);
    let shared_bits = (ours.gid.to_bits() ^ theirs.gid.to_bits()).leading_zeros();
    let is_same_subnet = if ours.is_infiniband() {
        shared_bits >= 64 && ours.gid.to_bits() >> 64 != DEFAULT_SUBNET
    } else {
        prefix.is_some_and(|prefix| shared_bits >= prefix.into())
    };
    let rates = [here.gigabits, there.gigabits].map(u64::from);
    if rates[0].min(rates[1]) * SLOW <= rates[0].max(rates[1]) {
        Distance::Unequal
    } else if is_same_subnet {
        Distance::SameSubnet
    } else if here.name == there.name {
        Distance::SameName
    } else {
        Distance::Unknown
    }
}

/// Why packets can't pass between two ports, if that can be told without sending one.
pub(crate) fn obstacle(here: &PortAddress, there: &PortAddress) -> Option<String> {
    let subnet = |address: &PortAddress| address.gid.to_bits() >> 64;
    if here.network() != there.network() {
        Some(format!("it is on {}, and the peer on {}", here.network(), there.network()))
    } else if here.is_infiniband() && subnet(here) != subnet(there) {
        Some(format!("its subnet is {:#x}, and the peer's {:#x}", subnet(here), subnet(there)))
    } else if (here.partition ^ there.partition) & !FULL_MEMBER != 0
        || (here.partition | there.partition) & FULL_MEMBER == 0
    {
        let (ours, theirs) = (here.partition, there.partition);
        Some(format!("its partition key is {ours:#06x}, and the peer's {theirs:#06x}"))
    } else {
        None
    }
}

/// How much a RoCE address is preferred: least is best.
pub(crate) fn gid_rank(fabric: Fabric, gid: Ipv6Addr) -> (bool, bool, bool) {
    let ipv4 = gid.to_ipv4_mapped();
    let link_local = ipv4.map_or(gid.is_unicast_link_local(), |ipv4| ipv4.is_link_local());
    (fabric != Fabric::RoceV2, link_local, ipv4.is_none())
}

/// The index of the partition to use in a port's table. Full membership is preferred.
pub(crate) fn partition(table: &[u16], wanted: Option<u16>) -> Option<usize> {
    let fits = |key: u16| match wanted {
        Some(wanted) => (key ^ wanted) & !FULL_MEMBER == 0,
        None => key & !FULL_MEMBER != 0,
    };
    let fitting = table.iter().enumerate().filter(|(_, key)| fits(**key));
    fitting.min_by_key(|(_, key)| *key & FULL_MEMBER == 0).map(|(index, _)| index)
}

/// The traffic class when none was set. `rules` is the port's `traffic_class` file, which only
/// NVIDIA's own driver has.
pub(crate) fn traffic_class(fabric: Fabric, rules: &str) -> u8 {
    /// DSCP 26 with ECN, which switches are commonly set to treat as lossless.
    const LOSSLESS: u8 = 106;
    let global = rules.lines().find_map(|line| line.strip_prefix("Global tclass=")?.parse().ok());
    if fabric == Fabric::RoceV2 { global.unwrap_or(LOSSLESS) } else { 0 }
}

/// Whether an adapter may place a write before an earlier one of the same queue pair. No verb tells.
///
/// NVIDIA's do from ConnectX-8, whose firmware is series 40, and older ones when `relaxed` names them:
/// the value of `MLX5_RELAXED_PACKET_ORDERING_ON`. Virtual functions all have one part number.
pub(crate) fn may_reorder_writes(vendor: u32, firmware: &str, device: &str, relaxed: &str) -> bool {
    const NVIDIA: u32 = 0x02c9;
    let series = firmware.split('.').next().and_then(|series| series.parse::<u32>().ok());
    let is_relaxed = relaxed.split([' ', ',']).any(|name| name == device || name == "all");
    vendor == NVIDIA && (is_relaxed || series.is_some_and(|series| series >= 40))
}

/// Whether `IBV_SEND_FENCE` can be used. When Soft-RoCE sends a fenced request again, it has that wait for
/// the reads behind it too, and the queue pair stops for good with no error.
pub(crate) fn has_fence(vendor: u32) -> bool {
    const SOFT_ROCE: u32 = 0xff_ffff;
    vendor != SOFT_ROCE
}

/// The data rate in bytes per second, from the codes for a port's width and speed.
pub(crate) fn data_rate(width: u8, speed: u8) -> u64 {
    let lanes = match width {
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 1,
    };
    let megabits = match speed {
        2 => 4_000,
        4 => 8_000,
        8 => 10_000,
        16 => 13_636,
        32 => 25_000,
        64 => 50_000,
        // Faster ports report this, the highest code that fits the field.
        128 => 100_000,
        _ => 2_000,
    };
    lanes * megabits * 125_000
}
