//! Settings, as users write them.

use std::os::unix::ffi::OsStringExt;

use super::*;
use crate::units::{parse_duration, parse_size};

fn transports(list: &str) -> Result<String, String> {
    let selection = Selection::parse(list)?;
    let chosen = Builtin::ALL.into_iter().filter(|it| selection.contains(*it));
    Ok(chosen.map(Builtin::name).collect::<Vec<_>>().join(" "))
}

/// The choice on a host with three ports and three interfaces.
fn devices(list: &str) -> Result<(Option<String>, String), String> {
    let ports = ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1"].map(String::from);
    let interfaces = ["lo", "eth0", "enP1s0"].map(String::from);
    let chosen = Devices::choose(&List::parse(list)?, &ports, &interfaces)?;
    Ok((chosen.rdma.map(|ports| ports.join(" ")), chosen.tcp.join(" ")))
}

fn environment(variables: &[(&str, &str)]) -> Result<Config> {
    Config::default().with_variables(variables.iter().map(|(name, it)| (name.into(), it.into())))
}

#[test]
fn transports_are_chosen_as_in_ucx() {
    for (list, chosen) in [
        ("", "shm rc tcp self"),
        (" , ", "shm rc tcp self"),
        ("ALL", "shm rc tcp self"),
        (" Self , SM ", "shm self"),
        ("posix,sysv,mm,cma,knem", "shm"),
        ("tcp sysv,", "shm tcp"),
        ("rc_x,ud:aux,cuda_copy", "rc"),
        ("\\rc_verbs", "rc"),
        ("ib", "rc"),
        ("^tcp", "shm rc self"),
        ("^ IB, ^posix", "tcp self"),
        ("^cma,sysv,rc_mlx5", "shm rc tcp self"),
    ] {
        assert_eq!(transports(list).as_deref(), Ok(chosen), "{list:?}");
    }
}

#[test]
fn a_wrong_list_of_transports_gets_the_right_names() {
    for list in ["tpc", "sm,tpc", "^tpc", "ud", "cma,cuda_copy", "^all", "^sm,rc,tcp,self"] {
        let problem = transports(list).unwrap_err();
        assert!(problem.contains("shm (or sm, mm, posix, sysv), rc (or"), "{list:?}: {problem}");
    }
    assert!(transports("sm,^tcp").unwrap_err().contains("goes at the start"));
    assert!(transports("^").unwrap_err().contains("needs the names"));
}

#[test]
fn devices_are_split_between_rdma_and_tcp() {
    for (list, rdma, tcp) in [
        ("", None, ""),
        ("All", None, "all"),
        ("lo", Some(""), "lo"),
        ("MLX5_1:1 , enp1s0,eth0", Some("mlx5_1:1"), "enP1s0 eth0"),
        ("mlx5_1,mlx5_0,mlx5_0:1", Some("mlx5_1:1 mlx5_0:1 mlx5_0:2"), ""),
        ("^mlx5_0,eth0,docker0", Some("mlx5_1:1"), "lo enP1s0"),
    ] {
        assert_eq!(devices(list), Ok((rdma.map(String::from), tcp.into())), "{list:?}");
    }
    let problem = devices("eth0,mlx5_1:2").unwrap_err();
    assert!(problem.contains("\"mlx5_1:2\"; choose from mlx5_0:1, mlx5_0:2, mlx5_1:1, lo"));
}

#[test]
fn shared_memory_allocates_and_tcp_stays_on_loopback_by_default() {
    let context = Config::default().transports("self,tcp,sm").open().unwrap();
    let domains: Vec<_> = context.domains().iter().map(|it| it.name()).collect();
    assert_eq!(domains, ["shm", "tcp", "self"]);
    assert_eq!(context.domains()[1].device(), "lo");
}

#[test]
fn an_added_domain_comes_before_loopback_and_is_surveyed() {
    let added = uct_tcp::domains(&uct_tcp::Config::default()).unwrap().remove(0);
    let config = Config::default().transports("self").domain(added);
    assert_eq!(config.open().unwrap().domains()[0].name(), "tcp");
    let survey = config.survey().unwrap();
    let found: Vec<_> = survey.iter().map(|it| (&*it.name, it.devices.is_ok())).collect();
    assert_eq!(found[2..], [("tcp", false), ("self", true), ("tcp", true)]);
}

#[test]
fn a_missing_transport_is_an_error_only_if_no_other_is_left() {
    let without_ports = |list| Config::default().net_devices("lo").transports(list).open();
    assert_eq!(without_ports("rc,self").unwrap().domains().len(), 1);
    assert!(without_ports("rc").unwrap_err().to_string().contains("rc is unavailable: "));
}

#[test]
fn devices_are_checked_only_when_a_network_is_used() {
    let config = Config::default().net_devices("absent0");
    assert_eq!(config.open().unwrap_err().kind(), ErrorKind::InvalidInput);
    config.transports("sm").open().unwrap();
}

#[test]
fn a_setting_that_a_transport_refuses_is_not_passed_over() {
    let error = environment(&[("RUCX_TIMEOUT", "1s")]).unwrap().open().unwrap_err();
    assert!(error.to_string().contains("(RUCX_TIMEOUT) is 1s, and must be from 3s"), "{error}");
}

#[test]
fn every_variable_refuses_a_wrong_value_and_ignores_an_empty_one() {
    let untouched = format!("{:?}", Config::default());
    for name in Config::variables() {
        let mut config = Config::default();
        config.set(name, " ").unwrap();
        let error = config.set(name, "x,^\n").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().starts_with(&format!("{name}=\"x,^\\n\": ")), "{error}");
        assert_eq!(format!("{config:?}"), untouched);
        assert!(
            include_str!("../../docs/settings.md").contains(&format!("| `{name}` |")),
            "{name}"
        );
    }
}

#[test]
fn variables_reach_their_transports() {
    let config = environment(&[
        ("UCX_IB_GID_INDEX", "3"),
        ("UCX_IB_SL", "Auto"),
        ("UCX_IB_TRAFFIC_CLASS", "106"),
        ("UCX_TCP_AF_PRIO", "inet6 INET,"),
        ("UCX_TCP_PORT_RANGE", "7000 - 7099"),
        ("RUCX_TIMEOUT", "1.5m"),
        ("RUCX_BATCHING", "Yes"),
    ])
    .unwrap();
    let timeout = Duration::from_secs(90);
    let rc = uct_verbs::Config::default().gid_index(3).traffic_class(106).batching(true);
    let tcp = uct_tcp::Config::default().families([uct_tcp::Family::V6, uct_tcp::Family::V4]);
    assert_eq!(config.rc, rc.timeout(timeout));
    assert_eq!(config.tcp, tcp.ports(7000..=7099).timeout(timeout));
}

#[test]
fn variables_reach_the_workers() {
    let config = environment(&[("RUCX_PROGRESS_THREAD", "on"), ("RUCX_MAX_MESSAGE", "1K")]);
    let target = config.unwrap().transports("sm").open().unwrap().worker().unwrap();
    target.on_message(1, |_| {});
    let origin = Config::default().transports("sm").open().unwrap().worker().unwrap();
    let endpoint = origin.connect(target.address()).unwrap();
    let send = |len| {
        let patience = Duration::from_secs(60);
        endpoint.send(1, &[], &vec![0; len], patience).and_then(|()| endpoint.flush(patience))
    };
    assert_eq!(send(1024), Ok(()), "only the progress thread serves the target");
    assert_eq!(send(1025).unwrap_err().kind(), ErrorKind::LimitExceeded);
}

#[test]
fn only_unknown_variables_of_our_own_are_errors() {
    let _ = environment(&[("UCX_RNDV_THRESH", "8k"), ("PATH", "/bin")]).unwrap();
    let error = environment(&[("RUCX_TIMOUT", "5s")]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unsupported);
    assert!(error.to_string().contains("RUCX_TIMEOUT"), "{error}");
}

#[test]
fn only_our_variables_must_be_utf8() {
    let with = |name: &str| {
        Config::default().with_variables([(name.into(), OsString::from_vec(vec![0xff]))]).err()
    };
    assert_eq!(with("HOME"), None);
    assert_eq!(with("UCX_TLS").unwrap().to_string(), r#"UCX_TLS="\xFF" is not UTF-8"#);
}

#[test]
fn sizes_and_times_take_units_and_refuse_overflow() {
    let sizes = ["8", "4k", "4 KB", "1.5MiB", "2G"].map(|text| parse_size(text).unwrap());
    assert_eq!(sizes, [8, 4096, 4096, 3 << 19, 2 << 30]);
    let times = ["2", "1.5s", "200US", ".5ms"].map(|it| parse_duration(it).unwrap().as_micros());
    assert_eq!(times, [2_000_000, 1_500_000, 200, 500]);
    for wrong in ["", ".", "-1", "1.2.3", "1x", "K", "0x10", "1e3", &"9".repeat(25)] {
        assert!(parse_size(wrong).is_err() && parse_duration(wrong).is_err(), "{wrong:?}");
    }
    assert!(parse_size("1.5").is_err() && parse_size("16777216T").is_err());
}
