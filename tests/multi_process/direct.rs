//! Long messages that their receiver copies from a sender on its host, which is slow to answer.

use std::sync::OnceLock;

use rucx::{Buffer, CloseMode, ErrorKind, Worker};
use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::{
    MOMENT,
    support::{PATIENCE, Pair, Path, Target, alone, kind, pattern},
};

const LEN: usize = 600_000;
/// It takes several polls.
const LONG: usize = 9 << 20 | 1;

/// Has the target offer a message, and waits until that is known here.
fn offer(pair: &Pair, tag: usize, len: usize) {
    pair.target.run((tag, len), |host, (tag, len)| {
        drop(host.endpoint().start_send_tagged(tag as u64, pattern(tag, len)).unwrap());
    });
    await_offer(&pair.worker, tag);
}

fn await_offer(worker: &Worker, tag: usize) {
    worker.wait_until(PATIENCE, || worker.probe(tag as u64).is_some()).unwrap();
}

/// Receives from a sender that doesn't poll at first, and says whether the receive had to wait for that.
fn needs_sender(pair: &Pair, tag: usize, len: usize) -> bool {
    pair.target.set_serving(false);
    offer(pair, tag, len);
    let mut receive = pair.worker.start_receive(tag as u64, vec![0; len + 1]);
    assert!(!receive.has_ended(), "a rendezvous never ends within its call");
    for _ in 0..100 {
        pair.worker.progress();
    }
    std::thread::sleep(MOMENT);
    let needs_sender = !receive.has_ended();
    pair.target.set_serving(true);
    assert!(*receive.wait(PATIENCE).unwrap().1 == pattern(tag, len), "{len} bytes differ");
    needs_sender
}

/// A pair whose target has answered a pull late.
fn with_slow_sender(transports: &str) -> Pair {
    let target = Target::spawn(Path::Heap);
    let worker = Path::Heap.context_with(transports).worker().unwrap();
    let pair = Pair::join(&worker, target, 8).connect_back();
    pair.target.run((), |host, ()| host.endpoint().send_tagged(0, &[], PATIENCE).unwrap());
    assert!(needs_sender(&pair, 1, LEN));
    pair
}

#[test]
fn after_a_late_answer_a_receive_ends_without_its_sender() {
    let pair = with_slow_sender("shm");
    assert!(!needs_sender(&pair, 2, LEN) && !needs_sender(&pair, 3, LONG));
    let sending = pair.target.begin((), |host, ()| {
        host.endpoint().send_tagged(4, &pattern(4, LEN), PATIENCE).unwrap();
    });
    assert_eq!(pair.worker.receive(4, &mut vec![0; LEN], PATIENCE).unwrap().len, LEN);
    sending.end_serving(&pair.worker);
}

/// A program may make no call after its receive has ended, and the sender would then wait for ever.
#[test]
fn a_receive_ends_only_once_there_is_room_to_tell_its_sender() {
    /// Their answers are more than a ring takes.
    const SYNCHRONOUS: usize = 10_000;
    let pair = with_slow_sender("shm");
    pair.target.run((), |host, ()| {
        (0..SYNCHRONOUS)
            .for_each(|_| drop(host.endpoint().start_send_tagged_sync(3, vec![]).unwrap()));
        drop(host.endpoint().start_send_tagged(2, pattern(2, LEN)).unwrap());
    });
    await_offer(&pair.worker, 2);
    pair.target.set_serving(false);
    let mut receive = pair.worker.start_receive(2, vec![0; LEN]);
    (0..SYNCHRONOUS).for_each(|_| assert!(pair.worker.start_receive(3, vec![]).has_ended()));
    (0..100).for_each(|_| _ = pair.worker.progress());
    assert!(!receive.has_ended());
    pair.target.set_serving(true);
    assert!(*receive.wait(PATIENCE).unwrap().1 == pattern(2, LEN));
    assert!(!needs_sender(&pair, 4, LEN), "it was a copy that waited");
}

#[test]
fn nothing_is_copied_without_cma() {
    assert!(needs_sender(&with_slow_sender("posix"), 2, LEN));
}

#[test]
fn a_copy_that_the_system_refuses_becomes_a_pull() {
    alone(|| {
        let pair = with_slow_sender("shm");
        let rules = [(libc::SYS_process_vm_readv, Vec::new())].into();
        let (denied, arch) = (SeccompAction::Errno(libc::EPERM as u32), std::env::consts::ARCH);
        let filter =
            SeccompFilter::new(rules, SeccompAction::Allow, denied, arch.try_into().unwrap());
        seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
        assert!(needs_sender(&pair, 2, LONG) && needs_sender(&pair, 3, LEN));
    });
}

/// The receiver has heard nothing of it when it starts to copy.
#[test]
fn a_buffer_that_its_sender_has_taken_back_is_never_received() {
    /// Keeps the buffer mapped: a freed one would fail the copy by itself.
    static TAKEN_BACK: OnceLock<Buffer> = OnceLock::new();
    let pair = with_slow_sender("shm");
    let sending = pair.target.begin((), |host, ()| {
        let sending = host.endpoint().start_send_tagged(2, pattern(2, LEN)).unwrap();
        host.worker().receive(3, &mut [], PATIENCE).unwrap();
        drop(host.endpoint.take().unwrap().start_close(CloseMode::Force).unwrap());
        let mut data = sending.wait(PATIENCE).unwrap_err().into_buffer().unwrap();
        data.fill(0);
        TAKEN_BACK.set(data).unwrap();
    });
    await_offer(&pair.worker, 2);
    let claimed = pair.worker.claim(2).unwrap();
    pair.endpoint.send_tagged(3, &[], PATIENCE).unwrap();
    sending.end();
    assert_eq!(kind(claimed.start_receive(vec![0; LEN]).wait(PATIENCE)), ErrorKind::PeerLost);
}

#[test]
fn a_sender_that_goes_during_a_copy_fails_the_receive() {
    let pairs =
        [ErrorKind::PeerClosed, ErrorKind::PeerLost].map(|end| (end, with_slow_sender("shm")));
    for (end, mut pair) in pairs {
        pair.target.set_serving(false);
        offer(&pair, 2, 4 * LONG);
        let mut receive = pair.worker.start_receive(2, vec![0; 4 * LONG]);
        pair.worker.progress();
        match end {
            ErrorKind::PeerLost => pair.target.kill(),
            _ => pair.target.run((), |host, ()| (host.endpoint, host.worker) = (None, None)),
        }
        assert_eq!(kind(receive.wait(PATIENCE)), end);
    }
}

#[test]
fn a_receive_that_gives_up_during_its_copy_lets_the_sender_go_on() {
    const HUGE: usize = 8 * LONG;
    let pair = with_slow_sender("shm");
    let sending = pair.target.begin((), |host, ()| {
        host.endpoint().send_tagged(2, &vec![1; HUGE], PATIENCE).unwrap();
    });
    await_offer(&pair.worker, 2);
    let mut into = vec![0; HUGE];
    let deadline = std::time::Duration::ZERO;
    assert_eq!(kind(pair.worker.receive(2, &mut into, deadline)), ErrorKind::TimedOut);
    sending.end_serving(&pair.worker);
    assert_eq!((into[0], into[HUGE - 1]), (1, 0));
    assert!(!needs_sender(&pair, 3, LEN));
}

#[test]
fn nothing_more_is_copied_from_an_evicted_sender() {
    const TWO_TURNS: usize = 6 << 20;
    let pair = with_slow_sender("shm");
    offer(&pair, 2, TWO_TURNS);
    let mut receive = pair.worker.start_receive(2, vec![0; TWO_TURNS]);
    pair.worker.progress();
    assert!(pair.worker.evict(pair.worker.peers()[0].id));
    assert!(receive.wait(PATIENCE).is_err());
    let into = receive.into_buffer().unwrap();
    assert!(into[..LEN] == pattern(2, LEN) && into[5 << 20..].iter().all(|&byte| byte == 0));
}
