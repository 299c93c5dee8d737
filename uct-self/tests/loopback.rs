//! What loopback promises beyond the contract of every transport.
#![expect(unsafe_code, reason = "counts allocations")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    sync::Arc,
};

use uct_core::{
    Arm, ConnId, Connect, Disconnect, Domain, ErrorKind, Header, InboundId, Placement, Post, Reach,
    Rights, Setup, SystemClock, Transport, View,
    conformance::{Event, Recorder},
};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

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

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

const CONN: ConnId = ConnId(3);

fn domain() -> Arc<dyn Domain> {
    uct_self::domains(&uct_self::Config::default()).unwrap().remove(0)
}

fn reports(interface: &mut dyn Transport) -> Vec<Event> {
    let mut log = Recorder::default();
    interface.progress(&mut log);
    log.take()
}

fn connected() -> (Box<dyn Transport>, InboundId) {
    let mut interface = domain().open(&Setup::new(Arc::new(SystemClock))).unwrap();
    assert_eq!(interface.connect(CONN, &interface.address()), Ok(Connect::Ready));
    let [Event::Accepted(inbound)] = reports(&mut *interface)[..] else { panic!("not accepted") };
    (interface, inbound)
}

#[test]
fn posting_allocates_nothing_once_the_queues_have_grown() {
    let (mut interface, inbound) = connected();
    let payload = View::from(&[7; 100][..]);
    for round in 0..4 {
        let before = ALLOCATIONS.get();
        while interface.send(CONN, Header::default(), payload) == Ok(Post::Accepted) {}
        while interface.reply(inbound, Header::default(), payload) == Ok(Post::Accepted) {}
        interface.acknowledge(inbound, round);
        assert_eq!(ALLOCATIONS.get() > before, round == 0, "round {round}");
        assert_eq!(reports(&mut *interface).len(), 2 * 1024 + 1);
    }
}

#[test]
fn arm_is_busy_just_while_something_is_queued() {
    let (mut interface, _) = connected();
    assert_eq!(interface.arm(), Arm::Armed);
    assert_eq!(interface.send(CONN, Header::default(), View::EMPTY), Ok(Post::Accepted));
    assert_eq!(interface.arm(), Arm::Busy);
    assert_eq!(reports(&mut *interface).len(), 1);
    assert_eq!(interface.arm(), Arm::Armed);
    assert!(interface.descriptor().is_none());
}

#[test]
fn a_payload_past_the_limit_is_refused() {
    let (mut interface, inbound) = connected();
    let payload = vec![0; interface.capabilities().max_message + 1];
    let sent = interface.send(CONN, Header::default(), payload[..].into());
    assert_eq!(sent.unwrap_err().kind(), ErrorKind::LimitExceeded);
    let replied = interface.reply(inbound, Header::default(), payload[..].into());
    assert_eq!(replied.unwrap_err().kind(), ErrorKind::LimitExceeded);
    assert_eq!(reports(&mut *interface), []);
}

#[test]
fn connections_that_end_before_any_progress_leave_nothing_behind() {
    let (mut interface, _) = connected();
    for _ in 0..1000 {
        assert_eq!(interface.connect(ConnId(0), &interface.address()), Ok(Connect::Ready));
        assert_eq!(interface.send(ConnId(0), Header::default(), View::EMPTY), Ok(Post::Accepted));
        assert_eq!(interface.disconnect(ConnId(0)), Disconnect::Released);
    }
    assert_eq!(reports(&mut *interface), []);
}

#[test]
fn both_ends_may_go_in_either_order_with_no_report() {
    for evicts_first in [true, false] {
        let (mut interface, inbound) = connected();
        if evicts_first {
            interface.evict(inbound);
        }
        assert_eq!(interface.disconnect(CONN), Disconnect::Released);
        if !evicts_first {
            interface.evict(inbound);
        }
        assert_eq!(reports(&mut *interface), []);
    }
}

#[test]
fn a_key_maps_only_in_its_domain_and_only_as_it_was_made() {
    let (ours, other) = (domain(), domain());
    let allocate = |domain: &dyn Domain| domain.allocate(64, Rights::READ, Placement::ANYWHERE);
    let (allocation, _same_number) = (allocate(&*ours).unwrap().unwrap(), allocate(&*other));
    let key = allocation.pack();
    let refusal =
        |domain: &dyn Domain, len, rights| domain.unpack(&key, len, rights).unwrap_err().kind();
    assert_eq!(refusal(&*other, 64, Rights::READ), ErrorKind::Unreachable);
    assert_eq!(refusal(&*ours, 65, Rights::READ), ErrorKind::Malformed);
    assert_eq!(refusal(&*ours, 64, Rights::ALL), ErrorKind::Malformed);
    drop(allocation);
    assert_eq!(refusal(&*ours, 64, Rights::READ), ErrorKind::Revoked);
}

#[test]
fn a_mapping_that_outlives_its_domain_holds_no_freed_data() {
    let domain = domain();
    let allocation = domain.allocate(8, Rights::ALL, Placement::ANYWHERE).unwrap().unwrap();
    let Ok(Reach::Mapped(mapping)) = domain.unpack(&allocation.pack(), 8, Rights::ALL) else {
        panic!("the key doesn't map");
    };
    mapping.memory().copy_from([7; 8][..].into());
    drop((domain, allocation));
    assert_eq!(mapping.memory().view().to_vec(), [0; 8]);
}
