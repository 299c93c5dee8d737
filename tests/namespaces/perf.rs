//! `rucx perf` between two hosts.

use std::{
    io::Read,
    process::{Child, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

use crate::{
    lan::{Host, Lan},
    support::PATIENCE,
};

/// Starts it with no settings, so it has to work out its interface.
fn perf(host: &Host, arguments: &[&str]) -> Child {
    let mut command = host.command(env!("CARGO_BIN_EXE_rucx"));
    command.arg("perf").args(arguments).env_remove("UCX_NET_DEVICES");
    command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().unwrap()
}

/// What it printed, which is too little to fill a pipe.
fn output(mut child: Child) -> String {
    let deadline = Instant::now() + PATIENCE;
    while child.try_wait().unwrap().is_none() {
        assert!(Instant::now() < deadline, "`rucx perf` doesn't end");
        thread::sleep(Duration::from_millis(10));
    }
    assert!(child.wait().unwrap().success());
    let mut printed = String::new();
    child.stdout.unwrap().read_to_string(&mut printed).unwrap();
    printed
}

#[test]
#[ignore = "needs root"]
fn perf_listens_on_one_host_and_connects_from_another() {
    let mut lan = Lan::new();
    let (origin, target) = (lan.host(), lan.host());
    for address in [format!("{}:7000", target.ipv4()), format!("[{}]:7000", target.ipv6())] {
        let listener = perf(&target, &["--listen", &address]);
        let deadline = Instant::now() + PATIENCE;
        while !target.run("ss -Hltn").contains(&address) {
            assert!(Instant::now() < deadline, "nothing listens on {address}");
            thread::sleep(Duration::from_millis(10));
        }
        let run = ["--connect", &address, "--sizes", "8,64K", "--iterations", "20", "--json"];
        let report: Value = serde_json::from_str(&output(perf(&origin, &run))).unwrap();
        output(listener);

        assert_eq!(report["transport"], "tcp", "{report}");
        let results = report["results"].as_array().unwrap();
        assert!(results.iter().any(|row| row["size"] == 65536), "{report}");
        assert!(results.iter().all(|row| row["operations"].as_u64() >= Some(20)), "{report}");
    }
}
