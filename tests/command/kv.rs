//! The cache server of the examples, and its client.

use std::{fs, os::unix::process::ExitStatusExt, thread, time::Duration};

use crate::program::{Program, Running, Scratch, eventually, example, kill};

fn server() -> (Running, String) {
    let server = Program::new(example("kv_server")).args(["127.0.0.1:0"]).start();
    let address = server.word_after("listening on ");
    (server, address)
}

fn client(address: &str, command: &str) -> Program {
    Program::new(example("kv_client")).args([address]).args(command.split(' '))
}

/// The kibibytes of memory that a process has in use, and how many descriptors and mappings.
fn footprint(process: &Running) -> [usize; 3] {
    let read = |name| fs::read_to_string(format!("/proc/{}/{name}", process.id())).unwrap();
    let (status, descriptors) = (read("status"), format!("/proc/{}/fd", process.id()));
    let amount = |label| {
        let rest = status.split_once(label).unwrap().1;
        rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
    };
    let memory = amount("RssAnon:") + amount("RssShmem:");
    // The worker makes its one timer when it first holds a record back, which may be in any round.
    let (timers, others): (Vec<_>, Vec<_>) = fs::read_dir(descriptors)
        .unwrap()
        .filter_map(|entry| fs::read_link(entry.ok()?.path()).ok())
        .partition(|target| target.as_os_str() == "anon_inode:[timerfd]");
    assert!(timers.len() <= 1, "{timers:?}");
    [memory, others.len(), read("maps").lines().count()]
}

#[test]
fn a_value_comes_back_and_bad_requests_get_clear_errors() {
    let ((_server, address), scratch) = (server(), Scratch::new());
    let input = |text: &str| fs::File::open(scratch.write("input", text)).unwrap();
    for text in ["", &"0123456".repeat(10_000)] {
        client(&address, "put name").stdin(input(text)).succeeds();
        assert!(client(&address, "get name").env("UCX_TLS", "tcp").succeeds() == text);
    }
    client(&address, "get other").fails_with("no such value");
    client(&address, "put long").stdin(input(&"x".repeat(2 << 20))).fails_with("at most 1048576");
    client(&address, "check many").fails_with("usage");
}

#[test]
fn a_thousand_clients_leave_nothing_behind_and_those_killed_spoil_no_byte() {
    let ((server, address), mut random) = (server(), fastrand::Rng::with_seed(1));
    // In each round two processes are 20 clients each, or more, and die in the middle of the next.
    let mut footprint_after = |rounds| {
        for _ in 0..rounds {
            let start = |transport| client(&address, "check 1000000").env("UCX_TLS", transport);
            for running in ["shm", "tcp"].map(|transport| start(transport).start()) {
                running.word_after("client 20 ");
                thread::sleep(Duration::from_micros(random.u64(..3000)));
                kill(running.id());
                let ended = running.wait();
                assert_eq!(ended.status.signal(), Some(libc::SIGKILL), "{ended:#?}");
            }
        }
        eventually("the server to forget its clients", || {
            client(&address, "status").succeeds().starts_with("1 clients, 0 leases").then_some(())
        });
        footprint(&server)
    };
    let [memory, descriptors, mappings] = footprint_after(5);
    footprint_after(20);
    let most = [memory + 1024, descriptors, mappings + 8];
    eventually(&format!("the footprint {:?} to fall to {most:?}", footprint(&server)), || {
        footprint(&server).iter().zip(most).all(|(&now, most)| now <= most).then_some(())
    });
    client(&address, "check 20").succeeds();
}
