//! Descriptors and shared memory: few are used, and none is left behind.

use std::{fs, iter, thread, time::Duration};

use rucx::{AtomicOp, ErrorKind, FlushMode, Rights};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::{PATIENCE, Pair, Path, Target, alone, on_paths};

on_paths! {
    remote: [
        closed_endpoints_and_departed_peers_leave_no_descriptor,
        all_shared_memory_is_nameless,
        ten_thousand_regions_work_with_1024_descriptors,
        hundreds_of_connections_arrive_at_once,
    ],
}

fn descriptors() -> usize {
    fs::read_dir("/proc/self/fd").unwrap().count()
}

fn closed_endpoints_and_departed_peers_leave_no_descriptor(path: Path) {
    alone(|| {
        let kept = Pair::connected(path, 8);
        let cycle = |killed: bool| {
            let mut pair = kept.another(path, 8);
            for endpoint in (0..8).map(|_| kept.connect()) {
                endpoint.atomic(AtomicOp::Add(1u64), &kept.area.key, 0, PATIENCE).unwrap();
                endpoint.close(PATIENCE).unwrap();
            }
            if killed {
                pair.target.kill()
            } else {
                pair.target.leave()
            }
            kept.worker.wait_until(PATIENCE, || pair.endpoint.error().is_some()).unwrap();
        };
        // A worker opens some descriptors the first time that it connects or sleeps, and keeps them.
        // A wait that is counted in slow looks gets as far as sleeping however busy the host is.
        let mut looks = (0..150).inspect(|_| thread::sleep(Duration::from_micros(100)));
        kept.worker.wait_until(PATIENCE, || looks.next().is_none()).unwrap();
        cycle(false);
        let (ours, theirs) = (descriptors(), kept.target.run((), |_, ()| descriptors()));
        (0..6).for_each(|round| cycle(round % 2 == 0));
        kept.worker.wait_until(PATIENCE, || descriptors() <= ours).unwrap();
        let has_let_go = || kept.target.run((), |_, ()| descriptors()) <= theirs;
        kept.worker.wait_until(PATIENCE, has_let_go).unwrap();

        let before = descriptors();
        let worker = path.context().worker().unwrap();
        Pair::join(&worker, Target::spawn(path), 8).assert_works();
        drop(worker);
        kept.worker.wait_until(PATIENCE, || descriptors() <= before).unwrap();
    });
}

/// The files that `process` has open, by descriptor.
fn open_files(process: &str) -> impl Iterator<Item = (String, String)> + use<> {
    fs::read_dir(format!("{process}/fd")).unwrap().flatten().filter_map(|fd| {
        let file = fs::read_link(fd.path()).ok()?;
        Some((fd.file_name().into_string().ok()?, file.to_string_lossy().into_owned()))
    })
}

fn survives_exec(fd: &str) -> bool {
    let info = fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).unwrap_or_default();
    let flags = info.lines().find_map(|line| line.strip_prefix("flags:"));
    flags.is_some_and(|it| i32::from_str_radix(it.trim(), 8).unwrap() & libc::O_CLOEXEC == 0)
}

/// What has no name can't outlast the processes that hold it, however they end.
fn all_shared_memory_is_nameless(path: Path) {
    let pair = Pair::connected(path, 1 << 20);
    pair.assert_works();
    let process = format!("/proc/{}", pair.target.peer().id());
    let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
    let shared = maps.lines().filter(|line| line.split(' ').nth(1).unwrap().ends_with('s'));
    let mapped = shared.filter_map(|line| line.find('/').map(|at| line[at..].to_owned()));
    // Whoever ran the tests may have left a log or a lock open, which any program would inherit.
    let inherited: Vec<_> = open_files("/proc/self").filter(|(fd, _)| survives_exec(fd)).collect();
    let open = open_files(&process).filter(|it| !inherited.contains(it)).map(|(_, file)| file);
    for name in mapped.chain(open).filter(|name| name.starts_with('/')) {
        let allowed = ["/memfd:", "/dev/null", "/dev/infiniband/", "/proc/"];
        assert!(allowed.iter().any(|start| name.starts_with(start)), "{name}");
    }
}

fn limit_descriptors() {
    let limit = Rlimit { current: Some(1024), ..getrlimit(Resource::Nofile) };
    setrlimit(Resource::Nofile, limit).unwrap();
}

#[test]
fn a_shortage_at_the_start_never_leaves_a_worker_that_reaches_only_itself() {
    alone(|| {
        limit_descriptors();
        let mut config = rucx::Config::default();
        config.set("UCX_TLS", "self,shm,tcp").unwrap();
        config.set("UCX_NET_DEVICES", "lo").unwrap();
        let context = config.open().unwrap();
        let (peer, mut failures) = (config.open().unwrap().worker().unwrap(), 0);
        let starts: [&dyn Fn() -> rucx::Result<rucx::Worker>; 2] =
            [&|| context.worker(), &|| config.open()?.worker()];
        for (start, spare) in
            starts.into_iter().flat_map(|it| (0..24).map(move |spare| (it, spare)))
        {
            let mut hoard: Vec<_> = iter::from_fn(|| fs::File::open("/dev/null").ok()).collect();
            hoard.truncate(hoard.len() - spare);
            let started = start();
            drop(hoard);
            match started {
                Ok(worker) => drop(worker.connect(peer.address()).unwrap()),
                Err(error) if error.kind() == ErrorKind::OutOfResources => failures += 1,
                Err(error) => panic!("with {spare} to spare: {error}"),
            }
        }
        assert!((2..40).contains(&failures), "{failures}");
    });
}

fn ten_thousand_regions_work_with_1024_descriptors(path: Path) {
    alone(|| {
        let pair = Pair::new(path, 8);
        limit_descriptors();
        let packed = pair.target.run(path.scale(10_000), |host, count| {
            limit_descriptors();
            let key = |_| host.keep(host.path.region(&host.context, 8, Rights::ALL)).1;
            (0..count).map(key).collect::<Vec<_>>().concat()
        });
        let unpack = |key| pair.context.unpack_key(key).unwrap();
        let keys: Vec<_> = packed.chunks(pair.area.packed.len()).map(unpack).collect();
        for (index, key) in (1_usize..).zip(&keys) {
            assert_eq!(key.is_mapped(), path.is_mapped());
            pair.endpoint.put(&index.to_ne_bytes(), key, 0, PATIENCE).unwrap();
        }
        pair.flush();
        pair.target.run((), |host, ()| {
            (1..host.regions.len())
                .for_each(|index| assert_eq!(host.region(index).load(0), Ok(index)));
        });
    });
}

fn hundreds_of_connections_arrive_at_once(path: Path) {
    alone(|| {
        let (pair, count) = (Pair::new(path, 8), path.scale(400));
        pair.target.peer().stop();
        let endpoints: Vec<_> = (0..count).map(|_| pair.connect()).collect();
        for endpoint in &endpoints {
            endpoint.try_atomic(AtomicOp::Add(1u64), &pair.area.key, 0).unwrap();
        }
        let mut flush = pair.worker.start_flush(FlushMode::Remote).unwrap();
        pair.worker.progress();
        pair.target.peer().resume();
        flush.wait(PATIENCE).unwrap();
        assert_eq!(pair.target.word(&pair.area, 0), count as u64);
    });
}
