//! The simulator itself, with no core on top: it is as awkward as it says, and as strict.
#![expect(unsafe_code, reason = "registers and lends memory, as the core would")]

use std::time::Duration;

use uct_core::{
    Atomic, AtomicKind, ConnId, Connect, DeviceKey, Disconnect, Flush, FlushScope, Header,
    InboundId, Lend, Loan, Pages, Placement, Post, Reach, Registration, Rights, Setup, Token,
    Transport, View, Width,
    conformance::{Event, Recorder},
};
use uct_sim::{Fault, Model, Network, Node};

const CONN: ConnId = ConnId(0);
const LEN: usize = 1 << 16;

/// A ready connection, and a region at its target. Fields are dropped in this order.
struct Bare {
    origin: Box<dyn Transport>,
    target: Box<dyn Transport>,
    _registration: Option<Box<dyn Registration>>,
    memory: Pages,
    key: DeviceKey,
    nodes: [Node; 2],
    network: Network,
    log: Recorder,
}

impl Bare {
    fn new(seed: u64, model: Model) -> Self {
        let network = Network::new(seed, [model]);
        let nodes = [network.add_node(), network.add_node()];
        let domains = nodes.each_ref().map(|node| node.port(0).domain());
        let [mut origin, target] =
            domains.each_ref().map(|domain| domain.open(&Setup::new(network.clock())).unwrap());
        let memory = Pages::anonymous(LEN, Placement::ANYWHERE).unwrap();
        // SAFETY: the registration is dropped before the pages, which yield no references.
        let registration = unsafe { domains[1].register(memory.memory(), Rights::ALL) }.unwrap();
        let key =
            match registration.as_ref().map(|r| domains[0].unpack(&r.pack(), LEN, Rights::ALL)) {
                Some(Ok(Reach::Device(key))) => key,
                _ => DeviceKey { address: 0, handle: 0 },
            };
        let connect = origin.connect(CONN, &target.address()).unwrap();
        let log = Recorder::default();
        let mut bare =
            Self { origin, target, _registration: registration, memory, key, nodes, network, log };
        if connect == Connect::InProgress {
            assert_eq!(bare.next_events(), [Event::Connected(CONN)]);
        }
        bare
    }

    /// The origin's next reports; none if nothing more happens.
    fn next_events(&mut self) -> Vec<Event> {
        self.network.run_until(|| {
            self.origin.progress(&mut self.log);
            !self.log.events().is_empty()
        });
        self.log.take()
    }

    fn word(&self) -> u64 {
        u64::from_ne_bytes(self.memory.memory().view().chunk(0, 8).to_array().unwrap())
    }

    fn put(&mut self, value: u64) -> Post {
        self.origin.put_buffered(CONN, value.to_ne_bytes()[..].into(), self.key).unwrap()
    }

    /// Puts a word of memory that is never freed, with no copy.
    fn lend(&mut self, source: View<'static>) {
        // SAFETY: the bytes are valid for ever.
        let loan = unsafe { Loan::new(source) };
        assert_eq!(self.origin.put_zero_copy(CONN, loan, self.key, Token(1)), Ok(Lend::Accepted));
    }

    fn send(&mut self, len: usize) -> uct_core::Result<Post> {
        self.origin.send(CONN, Header::default(), vec![0; len][..].into())
    }
}

static ONES: [u8; 8] = [0xff; 8];

#[test]
fn a_write_on_rc_completes_before_it_is_visible_and_a_remote_flush_waits() {
    let mut bare = Bare::new(0, Model::rc());
    bare.lend(ONES[..].into());
    assert_eq!(bare.next_events(), [Event::Completed(CONN, Token(1))]);
    assert_eq!(bare.origin.flush(CONN, FlushScope::Local, Token(2)), Ok(Flush::Done));
    assert_eq!(bare.word(), 0);
    assert_eq!(bare.origin.flush(CONN, FlushScope::Remote, Token(3)), Ok(Flush::InFlight));
    assert_eq!(bare.next_events(), [Event::Completed(CONN, Token(3))]);
    assert_eq!((bare.word(), bare.network.counters().flush_reads), (u64::MAX, 1));
}

#[test]
fn a_write_on_rc_passes_a_read_unless_it_is_fenced() {
    for fenced in [false, true] {
        let mut bare = Bare::new(0, Model::rc().rma(8, LEN));
        assert_eq!(bare.origin.get_buffered(CONN, LEN, bare.key, Token(1)), Ok(Post::Accepted));
        assert!(!fenced || bare.origin.fence(CONN));
        assert_eq!(bare.put(u64::MAX), Post::Accepted);
        let [Event::Fetched(_, _, bytes)] = &bare.next_events()[..] else { panic!("no bytes") };
        assert_eq!(bytes[0] == 0, fenced);
    }
}

#[test]
fn ugni_rdma_reorders_writes_and_cuda_copy_does_not() {
    let reorders = |model: Model| {
        (0..20).any(|seed| {
            let mut bare = Bare::new(seed, model.clone().jitter(Duration::from_micros(1)));
            assert_eq!([bare.put(1), bare.put(2)], [Post::Accepted; 2]);
            bare.network.run_until_idle();
            bare.word() == 1
        })
    };
    assert!(reorders(Model::ugni_rdma()) && !reorders(Model::cuda_copy()));
}

#[test]
fn a_device_atomic_loses_what_the_cpu_adds_meanwhile() {
    let mut bare = Bare::new(0, Model::rc());
    let add = |value| Atomic::new(AtomicKind::Add, Width::U64, value, 0);
    assert_eq!(bare.origin.atomic(CONN, add(1), bare.key, None), Ok(Post::Accepted));
    bare.network.run_for(Duration::from_nanos(500));
    bare.memory.memory().atomic(0, add(10));
    bare.network.run_until_idle();
    assert_eq!(bare.word(), 1);
}

#[test]
fn a_draining_device_keeps_its_loan_and_goes_on_writing() {
    let mut bare = Bare::new(0, Model::rc());
    bare.lend(ONES[..].into());
    assert_eq!(bare.origin.disconnect(CONN), Disconnect::Draining);
    assert!(bare.nodes[0].is_lent(&ONES) && bare.word() == 0);
    assert_eq!(bare.next_events(), [Event::Released(CONN)]);
    assert!(!bare.nodes[0].is_lent(&ONES) && bare.word() == u64::MAX);
}

#[test]
fn a_withdrawn_connection_finishes_its_writes_and_drops_its_flush_tokens() {
    let mut bare = Bare::new(0, Model::rc());
    assert_eq!(bare.put(7), Post::Accepted);
    assert_eq!(bare.origin.flush(CONN, FlushScope::Remote, Token(1)), Ok(Flush::InFlight));
    bare.nodes[0].port(0).withdraw();
    assert_eq!(bare.put(8), Post::Full);
    assert_eq!((bare.next_events(), bare.word()), (vec![Event::Withdrawn(CONN)], 7));
    bare.nodes[0].port(0).restore();
    assert_eq!(bare.next_events(), [Event::Connected(CONN)]);
}

#[test]
fn a_message_takes_its_gap_its_transfer_and_its_latency() {
    let micros = Duration::from_micros;
    let model = Model::ugni_smsg().latency(micros(5)).gap(micros(2)).bandwidth(1_000_000);
    let mut bare = Bare::new(0, model);
    let start = bare.network.elapsed();
    assert_eq!(bare.send(100), Ok(Post::Accepted));
    bare.network.run_until_idle();
    assert_eq!(bare.network.elapsed() - start, micros(107));
}

#[test]
fn a_crash_is_noticed_after_the_detection_time() {
    let mut bare = Bare::new(0, Model::mm().detection_time(Duration::from_secs(3)));
    bare.nodes[1].crash();
    assert!(matches!(bare.next_events()[..], [Event::Failed(CONN, _)]));
    assert_eq!(bare.network.elapsed(), Duration::from_secs(3));
    assert!(bare.nodes[0].has_lost(&bare.nodes[1]));
}

#[test]
fn a_loop_that_only_polls_makes_time_pass() {
    let mut bare = Bare::new(0, Model::cuda_copy());
    bare.lend(ONES[..].into());
    assert!((0..10_000).any(|_| bare.origin.progress(&mut bare.log) > 0));
}

#[test]
#[should_panic(expected = "deadlock (seed 5 at")]
fn a_wait_that_nothing_can_end_panics_with_the_seed() {
    Network::new(5, [Model::mm()]).clock().skip_idle_time(None);
}

#[test]
fn a_caller_that_breaks_the_contract_is_caught() {
    type Breach = fn(&mut Bare);
    let breaches: [(&str, Breach); 8] = [
        ("past 4096", |bare| _ = bare.send(4097)),
        ("not 0", |bare| _ = bare.origin.put_buffered(CONN, View::EMPTY, bare.key)),
        ("reused", |bare| _ = bare.origin.connect(CONN, &bare.target.address())),
        ("doesn't exist", |bare| bare.target.evict(InboundId(0))),
        ("doesn't carry", |bare| bare.target.acknowledge(InboundId(0), 0)),
        ("doesn't offer", |bare| {
            _ = bare.origin.atomic(
                CONN,
                Atomic::new(AtomicKind::Or, Width::U32, 1, 0),
                bare.key,
                None,
            );
        }),
        ("it is Failed", |bare| {
            bare.nodes[0].port(0).inject(Fault::PostError, 1);
            _ = (bare.send(1), bare.send(1));
        }),
        ("it is Withdrawn", |bare| {
            bare.nodes[0].port(0).withdraw();
            _ = (bare.next_events(), bare.send(1));
        }),
    ];
    for (expected, breach) in breaches {
        let panic = std::panic::catch_unwind(|| breach(&mut Bare::new(0, Model::rc())));
        let message = panic.unwrap_err().downcast::<String>().unwrap();
        assert!(message.starts_with("breach of") && message.contains(expected), "{message}");
    }
}
