//! Settings, and the addresses they lead to.

use std::{sync::Arc, time::Duration};

use uct_core::{ErrorKind, Setup, SystemClock};
use uct_tcp::{Config, Family};

use crate::side::{CONN, Side, StandIn, config, domain};

#[test]
fn the_default_is_loopback_only() {
    let domain = domain(&Config::default());
    assert_eq!((domain.name(), domain.device()), ("tcp", "lo"));
    assert!(uct_tcp::device_names().contains(&"lo".into()));
}

#[test]
fn wrong_settings_are_refused_with_the_cause() {
    for (config, cause) in [
        (config().timeout(Duration::from_millis(2999)), "3s..=3600s"),
        (config().timeout(Duration::MAX), "3s..=3600s"),
        (config().families([]), "neither"),
        (config().ports(0..=9), "0-9"),
        (config().ports(std::ops::RangeInclusive::new(9, 8)), "9-8"),
        (config().devices(["lo", "no such\n"]), r#""no such\n""#),
    ] {
        let error = uct_tcp::domains(&config).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn a_taken_port_is_passed_over_and_a_full_range_is_an_error() {
    let taken = std::iter::repeat_with(StandIn::new).find(|it| it.port() < 65_000).unwrap();
    let first = taken.port();
    let full = domain(&config().ports(first..=first)).open(&Setup::new(Arc::new(SystemClock)));
    assert!(full.err().unwrap().to_string().contains(&format!("no TCP port in {first}-{first}")));

    let mut target = Side::of(&*domain(&config().ports(first..=first + 500)));
    assert!((first + 1..=first + 500).contains(&target.port()));
    Side::new().join(CONN, &mut target);
}

#[test]
fn workers_with_no_family_in_common_say_so() {
    let target = Side::of(&*domain(&config().families([Family::V6])));
    let error = Side::new().transport.reaches(&target.transport.address()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unreachable);
    assert!(error.to_string().contains("[::1]"), "{error}");
}
