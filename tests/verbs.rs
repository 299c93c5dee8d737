//! The whole stack on RDMA devices: rails, device atomics, and what a put costs.
//!
//! `TEST_RC_PORTS` names one port, or two with a comma between them. Without it the first that works
//! is used. With one port, the two rails are two domains on it.
#![expect(unsafe_code, reason = "counts allocations")]

mod support;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    env,
    sync::Arc,
    thread,
    time::Instant,
};

use rucx::{
    AtomicOp, Context, Endpoint, ErrorKind, LaneCounters, Region, RemoteKey, Rights, Signal,
    Worker, transport::Domain,
};
use support::{PATIENCE, role};
use uct_verbs::Config;

const MIB: usize = 1 << 20;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(start, layout) }
    }
}

fn port(config: &Config, index: usize) -> Arc<dyn Domain> {
    let config = match env::var("TEST_RC_PORTS") {
        Ok(ports) => config.clone().devices(ports.split(',').cycle().nth(index)),
        Err(_) => config.clone(),
    };
    uct_verbs::domains(&config).expect("this test needs an RDMA device").remove(0)
}

fn context(config: &Config, ports: &[usize]) -> Context {
    Context::builder().domains(ports.iter().map(|&index| port(config, index))).build().unwrap()
}

fn noise(len: usize) -> Vec<u8> {
    let mut period = vec![0; 4099];
    fastrand::Rng::with_seed(1).fill(&mut period);
    let mut bytes = period.repeat(len / period.len() + 1);
    bytes.truncate(len);
    bytes
}

fn contents(region: &Region) -> Vec<u8> {
    let mut bytes = vec![0; region.len()];
    region.read(0, &mut bytes).unwrap();
    bytes
}

fn counters(endpoint: &Endpoint) -> Vec<LaneCounters> {
    endpoint.lanes().unwrap().iter().map(|lane| lane.counters).collect()
}

/// An endpoint to a target that never progresses, and a region there.
struct Rig {
    endpoint: Endpoint,
    key: RemoteKey,
    region: Region,
    origin: Worker,
    _target: Worker,
}

impl Rig {
    fn new(here: &Context, there: &Context, len: usize) -> Self {
        let (origin, _target) = (here.worker().unwrap(), there.worker().unwrap());
        let region = there.region_builder(Rights::ALL).require_pinned(true).allocate(len).unwrap();
        let endpoint = origin.connect(_target.address()).unwrap();
        Self { endpoint, key: here.unpack_key(region.key()).unwrap(), region, origin, _target }
    }

    /// Two rails, crossed so that each goes over the wire, and both connected.
    fn two_rails(len: usize) -> Self {
        let config = Config::default();
        let rig = Self::new(&context(&config, &[0, 1]), &context(&config, &[1, 0]), len);
        let long = rig.origin.context().buffer(32 << 10).unwrap();
        rig.endpoint.start_get(long, &rig.key, 0).unwrap().wait(PATIENCE).unwrap();
        let is_connected = |lane: &rucx::LaneInfo| lane.status == rucx::LaneStatus::Connected;
        let both = || rig.endpoint.lanes().unwrap().iter().all(is_connected);
        rig.origin.wait_until(PATIENCE, both).unwrap();
        rig
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_key_for_eight_ports_fits_128_bytes() {
    let context = context(&Config::default(), &[0, 1, 0, 1, 0, 1, 0, 1]);
    let region = context.region_builder(Rights::ALL).require_pinned(true).allocate(8).unwrap();
    assert_eq!(region.key().len(), 111);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_large_transfer_is_striped_over_two_rails_and_a_flush_covers_both() {
    let rig = Rig::two_rails(20 * MIB);
    let bytes = noise(20 * MIB);
    let put = rig.endpoint.start_put(bytes.clone(), &rig.key, 0).unwrap();
    rig.origin.flush(PATIENCE).unwrap();
    assert!(contents(&rig.region) == bytes);
    put.wait(PATIENCE).unwrap();

    let into = rig.origin.context().buffer(MIB).unwrap();
    let got = rig.endpoint.start_get(into, &rig.key, 5).unwrap().wait(PATIENCE).unwrap();
    assert!(got[..] == bytes[5..][..MIB]);
    for (index, lane) in counters(&rig.endpoint).into_iter().enumerate() {
        assert!(
            lane.bytes >= 8 * MIB as u64 && lane.zero_copy >= 2 + u64::from(index == 0),
            "{lane:?}"
        );
        assert_eq!((lane.messages, lane.buffered), (0, 0));
    }
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_signal_implies_the_data_on_both_rails() {
    const LEN: usize = MIB / 2;
    let Rig { endpoint, key, region, .. } = &Rig::two_rails(LEN + 8);
    for round in 1..=4 {
        thread::scope(|scope| {
            scope.spawn(|| {
                let deadline = Instant::now() + PATIENCE;
                while region.load::<u64>(LEN).unwrap() != u64::from(round) {
                    assert!(Instant::now() < deadline, "the signal never came");
                    thread::yield_now();
                }
                assert!(contents(region)[..LEN] == vec![round; LEN]);
            });
            let signal = Signal::set(round.into(), key, LEN);
            endpoint.put_signal(&vec![round; LEN], key, 0, signal, PATIENCE).unwrap();
            endpoint.flush(PATIENCE).unwrap();
        });
    }
    assert!(counters(endpoint).iter().all(|lane| lane.bytes > LEN as u64 / 4));
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_fence_keeps_a_put_behind_a_get_that_is_striped() {
    let Rig { endpoint, key, region, origin, .. } = &Rig::two_rails(MIB);
    let old = noise(MIB);
    region.write(0, &old).unwrap();
    let get = endpoint.start_get(origin.context().buffer(MIB).unwrap(), key, 0).unwrap();
    endpoint.fence();
    for offset in [MIB - 8, MIB / 2 - 8] {
        endpoint.put(&[0; 8], key, offset, PATIENCE).unwrap();
    }
    assert!(get.wait(PATIENCE).unwrap()[..] == old[..]);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_put_behind_an_unflushed_one_is_checked_counted_and_flushed_like_any_other() {
    let config = Config::default();
    let (here, there) = (context(&config, &[0]), context(&config, &[1]));
    let Rig { endpoint, key, region, origin, .. } = &Rig::new(&here, &there, 16);
    let others = [there.allocate(8, Rights::READ).unwrap(), here.allocate(8, Rights::ALL).unwrap()];
    let [read_only, foreign] = others.each_ref().map(|it| here.unpack_key(it.key()).unwrap());

    endpoint.put(&[1; 8], key, 0, PATIENCE).unwrap();
    let refusal = |key, offset| endpoint.put(&[9; 8], key, offset, PATIENCE).unwrap_err().kind();
    assert_eq!(refusal(&read_only, 0), ErrorKind::PermissionDenied);
    assert_eq!(refusal(&foreign, 0), ErrorKind::InvalidInput);
    assert_eq!(refusal(key, 9), ErrorKind::OutOfBounds);
    endpoint.put(&[2; 8], key, 8, PATIENCE).unwrap();
    origin.flush(PATIENCE).unwrap();
    assert_eq!(contents(region), [[1; 8], [2; 8]].concat());
    let lane = counters(endpoint)[0];
    assert_eq!((lane.short, lane.bytes, lane.flushes), (2, 16, 1));
}

#[test]
#[ignore = "needs an RDMA device"]
fn device_atomics_of_every_kind_add_up_with_no_progress_at_the_target() {
    const ROUNDS: u32 = 50;
    let config = Config::default();
    let owner = context(&config, &[1]);
    let builder = owner.region_builder(Rights::ALL).atomic_device(owner.domains()[0].device());
    let (region, target) = (builder.allocate(24).unwrap(), owner.worker().unwrap());
    let (address, packed) = (target.address(), region.key());

    // The owner joins in as any peer does, through an endpoint.
    let players = [context(&config, &[0]), owner.clone()];
    thread::scope(|scope| {
        for (bit, context) in players.iter().enumerate() {
            scope.spawn(move || {
                let worker = context.worker().unwrap();
                let (endpoint, key) =
                    (worker.connect(address).unwrap(), context.unpack_key(packed).unwrap());
                let mut last = None;
                for _ in 0..ROUNDS {
                    let old = endpoint.fetch(AtomicOp::Add(1u64), &key, 0, PATIENCE).unwrap();
                    assert!(last.replace(old) < Some(old));
                    endpoint.atomic(AtomicOp::Add(3u32), &key, 8 + 4 * bit, PATIENCE).unwrap();
                }
                endpoint.atomic(AtomicOp::Or(1u64 << bit), &key, 16, PATIENCE).unwrap();
                endpoint.flush(PATIENCE).unwrap();
                assert_eq!(counters(&endpoint)[0].messages, 0);
            });
        }
    });
    assert_eq!(region.load::<u64>(0).unwrap(), 2 * u64::from(ROUNDS));
    assert_eq!(region.load::<[u32; 2]>(8).unwrap(), [3 * ROUNDS; 2]);
    assert_eq!(region.load::<u64>(16).unwrap(), 0b11);
}

#[test]
#[ignore = "needs an RDMA device"]
fn memory_that_cannot_be_pinned_says_why_and_is_reached_by_messages() {
    let target = role("target", |test| {
        let mut sets = rustix::thread::capabilities(None).unwrap();
        sets.effective.remove(rustix::thread::CapabilitySet::IPC_LOCK);
        rustix::thread::set_capabilities(None, sets).unwrap();
        let limit = rustix::process::Rlimit { current: Some(4 << 20), maximum: Some(4 << 20) };
        rustix::process::setrlimit(rustix::process::Resource::Memlock, limit).unwrap();

        let context = context(&Config::default(), &[1]);
        let worker = context.worker().unwrap();
        let region = context.allocate(8 * MIB, Rights::ALL).unwrap();
        let error = region.pin_errors().next().expect("pinning fails");
        assert_eq!(error.kind(), ErrorKind::OutOfResources);
        assert!(error.to_string().contains("`ulimit -l` is 4096 KiB"), "{error}");
        test.send(worker.address());
        test.send(region.key());
        test.serve(&worker);
    });
    let target = target.spawn();
    let context = context(&Config::default(), &[0]);
    let worker = context.worker().unwrap();
    let endpoint = worker.connect(&target.recv()).unwrap();
    let key = context.unpack_key(&target.recv()).unwrap();
    let (bytes, mut back) = (noise(MIB / 2), vec![0; MIB / 2]);
    endpoint.put(&bytes, &key, 7 * MIB, PATIENCE).unwrap();
    endpoint.fence();
    endpoint.get(&mut back, &key, 7 * MIB, PATIENCE).unwrap();
    assert!(back == bytes);
    assert!(counters(&endpoint)[0].messages > 100);
}

#[test]
#[ignore = "needs an RDMA device"]
fn a_long_message_is_read_and_a_close_waits_for_that() {
    let config = Config::default();
    let [sender, receiver] = [0, 1].map(|port| context(&config, &[port]).worker().unwrap());
    let endpoint = sender.connect(receiver.address()).unwrap();
    let (bytes, deadline) = (noise(MIB + 3), Instant::now() + PATIENCE);
    let start = || {
        let receive = receiver.start_receive(7, vec![0; 2 * MIB]);
        (endpoint.start_send_tagged(7, bytes.clone()).unwrap(), receive)
    };
    let (send, mut receive) = start();
    while !receive.has_ended() {
        assert!(Instant::now() < deadline, "the message never came");
        sender.progress();
        receiver.progress();
    }
    assert!(receive.wait(PATIENCE).unwrap().1[..] == bytes[..]);
    send.wait(PATIENCE).unwrap();
    assert!(counters(&endpoint)[0].bytes < 100, "it was copied");

    let (send, mut receive) = start();
    thread::scope(|scope| {
        scope.spawn(|| assert!(receive.wait(PATIENCE).unwrap().1[..] == bytes[..]));
        endpoint.close(PATIENCE).unwrap();
    });
    send.wait(PATIENCE).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn closing_an_endpoint_leaves_the_one_that_shares_its_queue_pair() {
    let config = Config::default();
    let workers = [0, 1].map(|port| {
        context(&config, &[port]).worker_builder().progress_thread(true).build().unwrap()
    });
    let [leaving, staying] = [0, 1].map(|side| {
        workers[1 - side].on_message(0, |_| ());
        let endpoint = workers[side].connect(workers[1 - side].address()).unwrap();
        endpoint.send(0, &[], &[], PATIENCE).and_then(|()| endpoint.flush(PATIENCE)).unwrap();
        endpoint
    });
    leaving.close(PATIENCE).unwrap();
    workers[1].wait_until(PATIENCE, || workers[1].peers().is_empty()).unwrap();
    staying.send(0, &[], &[], PATIENCE).and_then(|()| staying.flush(PATIENCE)).unwrap();
}

#[test]
#[ignore = "needs an RDMA device"]
fn puts_that_have_returned_arrive_after_their_worker_is_dropped() {
    const COUNT: usize = 40;
    let config = Config::default();
    let rig = Rig::new(&context(&config, &[0]), &context(&config, &[1]), COUNT * 8000);
    let (Rig { endpoint, key, region, origin, _target }, bytes) = (rig, noise(COUNT * 8000));
    endpoint.get(&mut [0], &key, 0, PATIENCE).unwrap();
    for (index, block) in bytes.chunks(8000).enumerate() {
        endpoint.put(block, &key, 8000 * index, PATIENCE).unwrap();
    }
    drop((origin, endpoint));
    assert!(contents(&region) == bytes);
}

/// `.ci/verbs stack` shows what this prints.
#[test]
#[ignore = "needs an RDMA device"]
fn a_thousand_small_puts_and_a_flush_take_few_posts_and_completions_and_no_allocation() {
    for (batching, most_posts) in [(false, 1001), (true, 100)] {
        // The long timeout keeps probes out of the counts.
        let config = Config::default().batching(batching).timeout(60 * PATIENCE);
        let Rig { endpoint, key, region, .. } =
            &Rig::new(&context(&config, &[0]), &context(&config, &[1]), 8000);
        let round = |first: u64| {
            let (before, allocated, began) =
                (uct_verbs::counts(), ALLOCATIONS.get(), Instant::now());
            for index in 0..1000 {
                let word = (first + index).to_ne_bytes();
                endpoint.put(&word, key, 8 * index as usize, PATIENCE).unwrap();
            }
            endpoint.flush(PATIENCE).unwrap();
            let (after, allocations) = (uct_verbs::counts(), ALLOCATIONS.get() - allocated);
            assert_eq!(region.load::<u64>(7992).unwrap(), first + 999);
            let counts = (after.posts - before.posts, after.completions - before.completions);
            (counts, allocations, began.elapsed().as_millis() as u64)
        };
        // The first rounds connect, and let queues grow to their size.
        let ((posts, completions), allocations, millis) = [0, 1000, 2000].map(round)[2];
        println!(
            "counts: batching {batching}: {posts} posts, {completions} completions, {allocations} allocations in {millis} ms"
        );
        // A put that has returned leaves within 2 ms, so on a slow processor a timer ends a chain
        // about once a millisecond, and the next put goes alone.
        let cut_short = if batching { millis.min(400) } else { 0 };
        assert!(posts <= most_posts + cut_short && completions <= 40 && allocations == 0);
    }
}
