//! The transport contract, over loopback.

use uct_core::{conformance::Fixture, conformance_tests};
use uct_tcp::{Config, Family};

fn over(family: Family) -> Fixture {
    let domain = || uct_tcp::domains(&Config::default().families([family])).unwrap().remove(0);
    Fixture::new(domain(), domain())
}

conformance_tests!(mod ipv4 = over(Family::V4));
conformance_tests!(mod ipv6 = over(Family::V6));
