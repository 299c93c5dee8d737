//! Settings, as users write them.

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use super::{
    conditions::{Condition, cpu_names},
    devices::{Devices, Interface},
    protocols::Thresholds,
    sources::Found,
    transports::{Builtin, Selection},
    *,
};
use crate::units::{parse_duration, parse_size};

fn transports(list: &str) -> Result<String, String> {
    let selection = Selection::parse(list, &[])?;
    let chosen = Builtin::ALL.into_iter().filter(|it| selection.contains(*it));
    Ok(chosen.map(Builtin::name).collect::<Vec<_>>().join(" "))
}

/// The choice on a host with three ports and four interfaces, of which `eth1` is down.
fn devices(list: &str) -> Devices {
    let ports = ["mlx5_0:1", "mlx5_0:2", "mlx5_1:1"].map(String::from);
    let interfaces = ["lo", "eth0", "eth1", "enP1s0"].map(|name| Interface {
        name: name.into(),
        is_up: name != "eth1",
        addresses: 1,
    });
    Devices::choose(list, &ports, &interfaces)
}

/// The settings of an AMD Milan node with this `ucx.conf` and this environment.
fn site(conf: &[u8], variables: &[(&str, impl Clone + Into<OsString>)]) -> Result<Config> {
    let (mut found, mut config) = (Found::default(), Config::default());
    let host = |condition| ["AMD", "Milan", "Model 7"][condition as usize].to_owned();
    file::parse(conf, "ucx.conf".as_ref(), &host, &mut found);
    let variables = variables.iter().map(|(name, value)| (name.into(), value.clone().into()));
    found.add_environment(&variables.collect::<Vec<_>>(), "");
    config.apply(found).map(|()| config)
}

fn conf(text: impl AsRef<[u8]>) -> Config {
    site(text.as_ref(), &[("", ""); 0]).unwrap()
}

fn environment(variables: &[(&str, &str)]) -> Result<Config> {
    site(b"", variables)
}

fn warnings(config: &Config) -> Vec<String> {
    let mut warnings = Vec::new();
    config.attempts_with(&mut |warning| warnings.push(warning)).unwrap();
    warnings
}

#[track_caller]
fn assert_one_has(messages: &[String], part: &str) {
    assert!(matches!(messages, [only] if only.contains(part)), "{part:?} in {messages:#?}");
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
        ("^ IB, ^sm", "tcp self"),
        ("^posix", "shm rc tcp self"),
        ("^posix,sysv", "rc tcp self"),
        ("dc", "rc"),
        ("ud_x,sm", "shm rc"),
        ("ud:aux,tcp", "tcp"),
        ("efa,srd,tcp", "tcp"),
        ("^", "shm rc tcp self"),
        ("^cma,sysv,rc_mlx5", "shm rc tcp self"),
    ] {
        assert_eq!(transports(list).as_deref(), Ok(chosen), "{list:?}");
    }
}

#[test]
fn peers_are_read_where_ucx_would_use_cma() {
    let reads_peers = |list| Selection::parse(list, &[]).unwrap().reads_peers;
    for list in ["", "all", "sm,self", "shm", "posix,CMA", "^tcp", "^posix"] {
        assert!(reads_peers(list), "{list:?}");
    }
    for list in ["^cma", "^tcp, CMA", "posix,sysv", "mm,self"] {
        assert!(!reads_peers(list), "{list:?}");
    }
}

#[test]
fn a_transport_that_rucx_lacks_is_a_warning() {
    let warnings = |list| Selection::parse(list, &[]).unwrap().warnings;
    for (list, warning) in [
        ("sm,tpc", r#""tpc" is not a transport (did you mean tcp?)"#),
        ("^slef", "did you mean self?"),
        ("sm,^tcp", "`^` goes at the start"),
        ("cuda_ipc,sm", r#"no "cuda_ipc", and goes without it"#),
        ("DC,sm", r#"no "DC", and uses rc in its place"#),
    ] {
        assert_one_has(&warnings(list), warning);
    }
    for list in ["", "sysv,cma,rc_x,ud:aux", "^cuda_ipc,ud"] {
        assert_eq!(warnings(list), [""; 0], "{list:?}");
    }
}

#[test]
fn a_list_that_leaves_no_transport_gets_the_right_names() {
    for list in ["tpc", "cuda_copy,srd", "^all", "^sm,rc,tcp,self"] {
        let problem = transports(list).unwrap_err();
        assert!(problem.contains("choose from shm (or sm, mm, posix"), "{list:?}: {problem}");
    }
    assert!(transports("tpc").unwrap_err().contains("did you mean tcp?"));
    let refusal = |list| Config::default().set("UCX_TLS", list).unwrap_err().to_string();
    assert!(refusal("sm,^tcp").contains("goes at the start"));
    assert!(refusal("^").contains("needs the names"));
}

#[test]
fn devices_are_split_between_rdma_and_tcp() {
    for (list, rdma, tcp, warning) in [
        ("", None, "", None),
        ("All", None, "lo eth0 enP1s0", None),
        ("lo", Some(""), "lo", None),
        ("MLX5_1:1 , enp1s0,eth0", Some("mlx5_1:1"), "enP1s0 eth0", None),
        ("mlx5_1,mlx5_0,mlx5_0:1", Some("mlx5_1:1 mlx5_0:1 mlx5_0:2"), "", None),
        ("^mlx5_0,eth0,docker0", Some("mlx5_1:1"), "lo enP1s0", None),
        ("mlx5_[0-7]:1", Some("mlx5_0:1 mlx5_1:1"), "", None),
        ("mlx5_0:[2-3],mlx5_[1-99999999999]", Some("mlx5_0:2 mlx5_1:1"), "", None),
        ("^eth[0-1],mlx5_[0-0]", Some("mlx5_1:1"), "lo enP1s0", None),
        ("eth[0-1]", Some(""), "eth0", Some(r#""eth1" is down"#)),
        ("eth1,lo", Some(""), "eth1 lo", Some(r#""eth1" is down"#)),
        ("eth[2-9]", Some(""), "", Some(r#"no device "eth[2-9]""#)),
        ("eth0,mlx4_1:1", Some(""), "eth0", Some("(did you mean mlx5_1:1?); it has mlx5_0:1,")),
    ] {
        let chosen = devices(list);
        let interfaces: Vec<_> = chosen.tcp.iter().map(|it| &*it.name).collect();
        let ports = chosen.rdma.as_ref().map(|ports| ports.join(" "));
        assert_eq!((ports.as_deref(), &*interfaces.join(" ")), (rdma, tcp), "{list:?}");
        match warning {
            Some(warning) => assert_one_has(&chosen.warnings, warning),
            None => assert_eq!(chosen.warnings, [""; 0], "{list:?}"),
        }
    }
}

#[test]
fn shared_memory_allocates_and_tcp_stays_on_loopback_by_default() {
    let context = Config::default().transports("self,tcp,sm").open().unwrap();
    let domains: Vec<_> = context.domains().iter().map(|it| it.name()).collect();
    assert_eq!(domains, ["shm", "tcp", "self"]);
    assert_eq!(context.domains()[1].device(), "lo");
}

#[test]
fn a_transport_of_ones_own_is_chosen_and_excluded_by_its_name() {
    let own = ["Pigeon"];
    let parse = |list| Selection::parse(list, &own);
    let alone = parse("pigeon").unwrap();
    assert!(alone.warnings.is_empty() && !Builtin::ALL.iter().any(|it| alone.contains(*it)));
    for (list, is_excluded) in
        [("pigeon,tcp", false), ("tcp", false), ("^sm", false), ("^pigeon", true)]
    {
        let selection = parse(list).unwrap();
        assert!(selection.warnings.is_empty() && selection.contains(Builtin::Tcp), "{list}");
        assert_eq!(selection.excludes_own("Pigeon"), is_excluded, "{list}");
    }
    assert!(parse("pigeom").unwrap_err().contains("did you mean Pigeon?"));
    assert!(parse("^sm,rc,tcp,self").is_ok() && parse("^sm,rc,tcp,self,pigeon").is_err());
    assert!(!Selection::parse("^tcp", &["tcp"]).unwrap().excludes_own("tcp"));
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
fn an_absent_device_is_a_warning_when_a_network_is_used() {
    let config = Config::default().net_devices("absent0").transports("tcp");
    assert_one_has(&warnings(&config), r#"UCX_NET_DEVICES="absent0": this host has no device"#);
    assert_eq!(config.open().unwrap().domains()[0].device(), "lo");
    assert_eq!(warnings(&config.transports("sm")), [""; 0]);
}

#[test]
fn a_wrong_value_for_a_transport_is_an_error_only_while_that_is_in_use() {
    let mut config = environment(&[("UCX_TCP_PORT_RANGE", "9-1")]).unwrap().transports("sm");
    assert_one_has(&warnings(&config), "ignored, as tcp isn't in use");
    config.open().unwrap();
    config = config.transports("sm,tcp");
    let error = config.open().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
    assert!(error.to_string().starts_with(r#"UCX_TCP_PORT_RANGE="9-1": expected"#), "{error}");
    assert_eq!(config.survey().unwrap_err(), error);
    config.set("UCX_TCP_PORT_RANGE", "0").unwrap();
    config.open().unwrap();

    let no_ports = environment(&[("UCX_IB_GID_INDEX", "-1"), ("UCX_NET_DEVICES", "lo")]).unwrap();
    assert_one_has(&warnings(&no_ports), "ignored, as rc isn't in use");
}

#[test]
fn a_wrong_value_that_is_overruled_does_no_harm() {
    let wrong = b"RUCX_SPIN=often\nUCX_TLS=srd";
    let error = site(wrong, &[("RUCX_SPIN", "")]).unwrap_err().to_string();
    assert!(error.starts_with(r#"ucx.conf:1: RUCX_SPIN="often": expected a time"#), "{error}");
    let config = site(wrong, &[("RUCX_SPIN", "'1ms'")]).unwrap();
    assert_eq!(config.workers.spin, Some(Duration::from_millis(1)));
    assert!(config.open().unwrap_err().to_string().starts_with(r#"ucx.conf:2: UCX_TLS="srd": "#));
    config.transports("self").open().unwrap();
}

#[test]
fn a_file_means_the_same_however_it_is_saved() {
    let clean = "# Größe\nUCX_TLS=sm,tcp\nUCX_NET_DEVICES=mlx5_0:1\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| {
        format!("\u{feff}{clean}").encode_utf16().flat_map(bytes).collect::<Vec<_>>()
    };
    let texts = [
        clean,
        "\u{feff}UCX_TLS=sm,tcp\r\n\r\nUCX_NET_DEVICES=mlx5_0:1",
        "UCX_TLS=sm,tcp\rUCX_NET_DEVICES=mlx5_0:1\r",
        "UCX_TLS = sm,tcp ; why\n\t UCX_NET_DEVICES: mlx5_0:1 # and why\n  ; the end",
        "[mine] ; why\nUCX_TLS=\"sm,tcp\"\nUCX_NET_DEVICES='mlx5_0:1'\nUCX_TLS= ; none",
        "UCX_TLS=self\n[a]\nUCX_NET_DEVICES=mlx5_0:1\n[b]\nUCX_TLS=rc\n[a]\nUCX_TLS=sm,tcp",
    ];
    let latin1 = clean.chars().map(|c| c as u8).collect();
    let encoded = [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), latin1];
    for bytes in texts.map(Vec::from).into_iter().chain(encoded) {
        let config = conf(&bytes);
        let found = (&*config.transports, &*config.net_devices, config.warnings.len());
        assert_eq!(found, ("sm,tcp", "mlx5_0:1", 0), "{}", bytes.escape_ascii());
    }
}

#[test]
fn a_comments_sign_within_a_word_is_part_of_the_value() {
    assert_eq!(conf("UCX_LOG_FILE=/x/run#1;2.log # why").log.file, "/x/run#1;2.log");
}

#[test]
fn a_condition_that_fails_skips_the_rest_of_its_section() {
    for (text, transports) in [
        ("[a]\nCPU model=Milan\nUCX_TLS=tcp", "tcp"),
        ("[a]\ncpu VENDOR = amd\nCPU model=Mil*\nProduct name=Model [5-8]\nUCX_TLS=tcp", "tcp"),
        ("[a]\nCPU vendor=[^z]*\nCPU model=M**\nUCX_TLS=tcp", "tcp"),
        ("[a]\nCPU model=Grace\n[Rack #2];why\nUCX_TLS=tcp", "tcp"),
        ("[a]\nCPU model=Mil\nUCX_TLS=tcp", ""),
        ("[a]\nCPU vendor=Intel\nCPU model=Milan\nUCX_TLS=tcp", ""),
        ("[a]\nUCX_TLS=sm\nCPU model=Grace\nUCX_TLS=tcp\nnonsense", "sm"),
        ("[a]\nCPU model=Grace\nUCX_TLS=tcp\n[b]\nUCX_TLS=sm", "sm"),
    ] {
        let config = conf(text);
        assert_eq!((&*config.transports, config.warnings.len()), (transports, 0), "{text:?}");
    }
}

#[test]
fn a_line_that_makes_no_sense_is_named_and_spoils_no_other() {
    for (line, warning) in [
        ("My settings", r#"ucx.conf:2: skipping "My settings"; expected UCX_NAME=value"#),
        ("[open", r#"skipping "[open""#),
        ("CPU model=zz\n[b\nRUCX_SPIN=never\n[c]", r#"skipping "[b""#),
        ("[a] UCX_TLS=tcp", r#"skipping "[a] UCX_TLS=tcp""#),
        ("CPU model=[Mil\n[b]", "and the rest of its section"),
        ("UCX_NET_DEVICES=^", "nothing is left out"),
        ("=tcp", r#"skipping "=tcp""#),
        ("export UCX_IB_SL=1", "skipping"),
        ("ucx_ib_sl=1", "did you mean UCX_IB_SL?"),
        ("CPU modle=Rome", "did you mean CPU model?"),
    ] {
        let config = conf(format!("\r\n{line}\r\nUCX_TLS=sm"));
        assert_eq!(config.transports, "sm");
        assert_one_has(&config.warnings, warning);
    }
}

#[test]
fn processors_have_the_names_that_ucx_gives_them() {
    let names = |text: &str| cpu_names(&text.lines().map(String::from).collect::<Vec<_>>());
    let x86 = |vendor, family, model| {
        names(&format!("vendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: {model}"))
    };
    assert_eq!(x86("GenuineIntel", 6, 85), ("Intel", "Skylake"));
    assert_eq!(x86("AuthenticAMD", 25, 1), ("AMD", "Milan"));
    assert_eq!(x86("AuthenticAMD", 99, 1), ("AMD", "unknown"));
    assert_eq!(names("CPU implementer\t: 0x41\nCPU part\t: 0xd4f"), ("Nvidia", "Grace"));
    assert!(Condition::ALL.iter().all(|condition| !condition.of_this_host().is_empty()));
}

#[test]
fn a_setting_that_a_transport_refuses_is_not_passed_over() {
    let error = environment(&[("RUCX_TIMEOUT", "1s")]).unwrap().open().unwrap_err();
    assert!(error.to_string().contains("(RUCX_TIMEOUT) is 1s, and must be from 3s"), "{error}");
}

#[test]
fn every_variable_refuses_a_wrong_value_and_ignores_an_empty_one() {
    let untouched = format!("{:?}", Config::default());
    // Any text is a file's name.
    for name in Config::variables().filter(|name| *name != "UCX_LOG_FILE") {
        let mut config = Config::default();
        config.set(name, " ").unwrap();
        let error = config.set(name, "x,^\n").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert!(error.to_string().starts_with(&format!("{name}=\"x,^\\n\": ")), "{error}");
        assert_eq!(format!("{config:?}"), untouched);
    }
}

#[test]
fn every_variable_takes_its_default_and_is_in_the_manual() {
    for Setting { name, value, .. } in Config::default().settings() {
        Config::default().set(&name, &value).unwrap();
        let manual = include_str!("../../docs/settings.md");
        assert!(manual.contains(&format!("| `{name}` |")), "{name}");
    }
}

#[test]
fn a_progress_thread_that_was_turned_off_differs_from_the_default() {
    let chosen =
        |value| environment(&[("RUCX_PROGRESS_THREAD", value)]).unwrap().chosen_progress_thread();
    assert_eq!(["", "off", "on"].map(chosen), [None, Some(false), Some(true)]);
}

#[test]
fn the_defaults_that_are_shown_are_those_of_the_protocols() {
    let mut config = Config::default();
    for Setting { name, value, .. } in Config::default().settings() {
        config.set(&name, &value).unwrap();
    }
    assert_eq!((config.protocols(), config.snapshot_signal()), (Protocols::default(), None));
}

#[test]
fn variables_reach_the_protocols() {
    let config = environment(&[
        ("RUCX_UNEXPECTED_BUDGET", "64M"),
        ("UCX_MAX_RMA_RAILS", "4"),
        ("UCX_MAX_RNDV_RAILS", "0"),
        ("UCX_ATOMIC_MODE", "Device"),
        ("RUCX_C_ORDER", "fence"),
    ]);
    let expected = Protocols {
        rendezvous_threshold: Thresholds::default(),
        unexpected_budget: 64 << 20,
        max_rma_rails: 4,
        max_rendezvous_rails: 1,
        device_atomics: true,
        c_program_order: false,
    };
    assert_eq!(config.unwrap().protocols(), expected);
}

#[test]
fn the_rendezvous_threshold_takes_the_forms_of_ucx() {
    let parse = |value| environment(&[("UCX_RNDV_THRESH", value)]).map(|it| it.protocols());
    for (value, intra, inter) in [
        ("AUTO", None, None),
        ("0", Some(0), Some(0)),
        ("inf", Some(usize::MAX), Some(usize::MAX)),
        ("-1", Some(usize::MAX), Some(usize::MAX)),
        ("intra:8kb,inter:auto", Some(8192), None),
        ("Inter : 1M", None, Some(1 << 20)),
        ("intra:auto, 16k", None, Some(16384)),
    ] {
        assert_eq!(parse(value).unwrap().rendezvous_threshold, Thresholds { intra, inter });
    }
    for wrong in ["large", "intra:", "cuda:8k", "-2", "8,192", "1,5M"] {
        assert_eq!(parse(wrong).unwrap_err().kind(), ErrorKind::InvalidInput, "{wrong}");
    }
}

#[test]
fn the_snapshot_signal_is_a_name_or_number_that_can_be_caught() {
    let parse = |value: &str| {
        environment(&[("RUCX_SNAPSHOT_SIGNAL", value)]).map(|it| it.snapshot_signal())
    };
    for value in ["USR2", "sigusr2", &libc::SIGUSR2.to_string()] {
        assert_eq!(parse(value), Ok(Some(libc::SIGUSR2)), "{value}");
    }
    let third = libc::SIGRTMIN() + 2;
    assert_eq!(["SIGRTMIN+2", &third.to_string()].map(parse), [Ok(Some(third)), Ok(Some(third))]);
    assert_eq!(parse("RTMAX"), Ok(Some(libc::SIGRTMAX())));
    for wrong in ["KILL", "9", "SEGV", "RTMAX+1", "RTMIN-1", "RTMIN2", "999", "-1"] {
        assert!(parse(wrong).unwrap_err().to_string().contains("USR1"), "{wrong}");
    }
}

#[test]
fn variables_reach_their_transports() {
    let config = environment(&[
        ("UCX_IB_GID_INDEX", "3"),
        ("UCX_IB_SL", "Auto"),
        ("UCX_IB_TRAFFIC_CLASS", "0x6a"),
        ("UCX_IB_PKEY", "0x80a1"),
        ("UCX_RCACHE_MAX_SIZE", "64M"),
        ("RUCX_IB_READ_AT_FENCE", "y"),
        ("RUCX_IB_CONNECT_TIMEOUT", "90s"),
        ("UCX_TCP_AF_PRIO", "inet6 INET,"),
        ("UCX_TCP_PORT_RANGE", "7000 - 7099"),
        ("RUCX_TIMEOUT", "1.5m"),
        ("RUCX_BATCHING", "Yes"),
    ])
    .unwrap();
    let timeout = Duration::from_secs(90);
    let rc = uct_verbs::Config::default().gid_index(3).traffic_class(106).batching(true);
    let tcp = uct_tcp::Config::default().families([uct_tcp::Family::V6, uct_tcp::Family::V4]);
    let rc = rc.partition(0x80a1).registration_cache(64 << 20).read_at_fence(true);
    assert_eq!(config.rc, rc.connect_timeout(timeout).timeout(timeout));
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
fn a_stray_variable_is_a_warning_if_it_is_ours_or_nearly() {
    let warnings = |name| environment(&[(name, "loud")]).unwrap().warnings;
    assert_one_has(&warnings("RUCX_TIMOUT"), "not a setting of rucx (did you mean RUCX_TIMEOUT?)");
    assert_one_has(&warnings("RUCX_TLS"), "did you mean UCX_TLS?");
    assert_one_has(&warnings("UCX_TSL"), "did you mean UCX_TLS?");
    assert_one_has(&warnings("UCX_LOG_LEVEL"), "expected one of fatal");
    assert_eq!(warnings("RUCX_ROOT"), [r#"RUCX_ROOT="loud": that is not a setting of rucx"#]);
    assert_eq!(["UCX_MEMTYPE_CACHE", "PATH"].map(|name| warnings(name).len()), [0, 0]);
}

#[test]
fn a_size_that_only_ucx_has_must_still_be_a_size() {
    let mut config = Config::default();
    for value in ["2M", "inf", "AUTO", "host:512K,cuda:4M", "0.25", "0x100", ""] {
        config.modify("UCX_SEG_SIZE", value).unwrap();
    }
    config.modify("UCX_MEM_DYNAMIC_MMAP_THRESH", "y").unwrap();
    for value in ["large", "12Q", "host:"] {
        let error = config.modify("UCX_ZCOPY_THRESH", value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{value}");
    }
}

#[test]
fn only_our_variables_must_be_utf8() {
    let with = |name| site(b"", &[(name, OsString::from_vec(vec![0xff]))]).err();
    assert_eq!(["HOME", "UCX_OTHER"].map(with), [None, None]);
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
