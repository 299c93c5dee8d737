//! Model checks of the ring and of parking and waking, on the transport's own source files.
//! `.ci/loom` runs them.
#![cfg(loom)]

#[path = "../../src/attention.rs"]
mod attention;
#[path = "../../src/doorbell.rs"]
mod doorbell;
#[path = "../../src/ring.rs"]
mod ring;
mod shared;

use std::sync::{Arc, atomic::Ordering::Relaxed};

use loom::{
    sync::{Condvar, Mutex},
    thread,
};
use uct_core::{Header, Post};

use crate::{
    attention::{Attention, Notifier, Parking},
    doorbell::Doorbell,
    ring::{Consumer, Producer, Ring},
    shared::{AtomicU64, MAX_INLINE, MAX_PAYLOAD},
};

fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.max_branches = 100_000;
    builder.check(move || {
        shared::prepare();
        model();
    });
}

/// A worker's doorbell and its pipe. Loom reports a lost wake-up as a deadlock.
#[derive(Default)]
struct Worker {
    doorbell: Doorbell,
    is_readable: Mutex<bool>,
    woken: Condvar,
}

impl Worker {
    fn ring(&self, number: u32) {
        if self.doorbell.ring(number) {
            *self.is_readable.lock().unwrap() = true;
            self.woken.notify_one();
        }
    }

    /// Returns the numbers that were rung, after sleeping if there are none yet.
    fn sleep(&self) -> Vec<u32> {
        *self.is_readable.lock().unwrap() = false;
        if self.doorbell.fall_asleep() {
            let mut is_readable = self.is_readable.lock().unwrap();
            while !*is_readable {
                is_readable = self.woken.wait(is_readable).unwrap();
            }
        }
        let mut numbers = Vec::new();
        if self.doorbell.is_rung() {
            self.doorbell.answer(|number| numbers.push(number));
        }
        numbers
    }
}

/// One end of a connection.
#[derive(Default)]
struct End {
    worker: Worker,
    attention: Attention,
}

impl End {
    fn notify(&self, notifier: &mut Notifier) {
        if !self.attention.is_held() && notifier.must_ring(&self.attention) {
            self.worker.ring(0);
        }
    }

    fn wait_unless(&self, has_news: impl FnOnce() -> bool) {
        let mut parking = Parking::default();
        parking.add(&self.attention);
        parking.finish();
        if !has_news() {
            while self.worker.sleep().is_empty() {}
        }
    }
}

/// What an end does when it can't go on.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Spin,
    Sleep,
}

impl Wait {
    fn unless(self, end: &End, has_news: impl FnOnce() -> bool) {
        match self {
            Self::Spin => thread::yield_now(),
            Self::Sleep => end.wait_unless(has_news),
        }
    }

    fn notify(self, end: &End, notifier: &mut Notifier) {
        if self == Self::Sleep {
            end.notify(notifier);
        }
    }
}

/// Sends messages with these tags, args and lengths.
fn check_transfer(wait: Wait, messages: &'static [(u64, u64, usize)]) {
    let payload = |index: usize, len| (0..len).map(|at| (index * 16 + at + 1) as u8).collect();
    check(if wait == Wait::Spin { 3 } else { 2 }, move || {
        let shared = Arc::new((Ring::default(), End::default(), End::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let (ring, origin, target) = &*theirs;
            let (mut producer, mut notifier) = (Producer::default(), Notifier::new(true));
            for (index, &(tag, arg, len)) in messages.iter().enumerate() {
                let (header, bytes): (_, Vec<u8>) = (Header { tag, arg }, payload(index, len));
                while !producer.send_word(ring, header, bytes[..].into())
                    && producer.send(ring, header, bytes[..].into()).unwrap() == Post::Full
                {
                    wait.unless(origin, || producer.has_room(ring));
                }
                wait.notify(target, &mut notifier);
            }
        });

        let (ring, origin, target) = &*shared;
        let (mut consumer, mut notifier) = (Consumer::default(), Notifier::new(true));
        let mut expected = messages.iter().enumerate();
        while expected.len() > 0 {
            wait.unless(target, || consumer.has_message(ring));
            let drained = consumer.drain(
                ring,
                || true,
                |header, bytes| {
                    let (index, &(tag, arg, len)) = expected.next().expect("no stale record");
                    assert_eq!(
                        (header, bytes.to_vec()),
                        (Header { tag, arg }, payload(index, len))
                    );
                },
            );
            if drained.unwrap().returned_space {
                wait.notify(origin, &mut notifier);
            }
        }
        sender.join().unwrap();
        assert!(!consumer.has_message(ring));
    });
}

#[test]
fn words_go_round_the_ring() {
    check_transfer(Wait::Spin, &[(0, 1, 8), (0, 2, 8), (0, 3, 8), (0, 4, 8), (0, 5, 8), (0, 6, 8)]);
}

#[test]
fn a_record_runs_past_the_end_of_the_ring() {
    check_transfer(
        Wait::Spin,
        &[(1, 1, 8), (1, 2, 0), (2, u64::MAX, MAX_INLINE), (2, 4, 3), (3, 5, 8)],
    );
}

#[test]
fn bulk_payloads_rewind_and_are_not_overwritten_before_they_are_read() {
    const MAX: usize = MAX_PAYLOAD;
    check_transfer(
        Wait::Spin,
        &[(0, 1, MAX), (0, 2, MAX - 1), (0, 3, MAX), (0, 4, MAX_INLINE + 1)],
    );
}

#[test]
fn a_sender_that_sleeps_on_a_full_ring_is_woken_by_returned_space() {
    check_transfer(Wait::Sleep, &[(1, u64::MAX, 8), (2, u64::MAX, 8), (2, 3, 8)]);
}

#[test]
fn a_receiver_that_parks_misses_nothing_from_a_sender_with_or_without_its_fence() {
    // The sender's third notification is the first without a fence.
    const COUNT: u64 = 3;
    for may_unfence in [false, true] {
        check(3, move || {
            let shared = Arc::new((AtomicU64::default(), End::default()));
            let theirs = shared.clone();
            let sender = thread::spawn(move || {
                let mut notifier = Notifier::new(may_unfence);
                for count in 1..=COUNT {
                    theirs.0.store(count, Relaxed);
                    theirs.1.notify(&mut notifier);
                }
            });
            let (published, end) = &*shared;
            let mut seen = 0;
            while seen < COUNT {
                end.wait_unless(|| published.load(Relaxed) != seen);
                seen = published.load(Relaxed);
            }
            sender.join().unwrap();
        });
    }
}

#[test]
fn a_sleeper_hears_every_ringer_and_sees_what_it_published() {
    for numbers in [[0, 1], [0, doorbell::NUMBERS - 1]] {
        check(3, move || {
            let shared =
                Arc::new((Worker::default(), [AtomicU64::default(), AtomicU64::default()]));
            let ringers = [0, 1].map(|index| {
                let theirs = shared.clone();
                thread::spawn(move || {
                    theirs.1[index].store(1, Relaxed);
                    theirs.0.ring(numbers[index]);
                })
            });
            let mut heard = Vec::new();
            while heard.len() < 2 {
                for number in shared.0.sleep() {
                    assert_eq!(shared.1[usize::from(number != 0)].load(Relaxed), 1);
                    heard.push(number);
                }
            }
            heard.sort_unstable();
            assert_eq!(heard, numbers);
            ringers.into_iter().for_each(|ringer| ringer.join().unwrap());
        });
    }
}
