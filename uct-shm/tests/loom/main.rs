//! Model checks of the ring, the pool, and parking and waking, on the transport's own source files.
//! `.ci/loom` runs them.
#![cfg(loom)]
#![expect(dead_code, reason = "the models use only part of each file")]

#[path = "../../src/doorbell.rs"]
mod doorbell;
#[path = "../../src/poll_state.rs"]
mod poll_state;
#[path = "../../src/pool.rs"]
mod pool;
#[path = "../../src/ring.rs"]
mod ring;
#[path = "../../src/rotation.rs"]
mod rotation;
mod shared;

use std::sync::{
    Arc,
    atomic::Ordering::{Relaxed, Release},
};

use loom::{
    sync::{Condvar, Mutex},
    thread,
};
use uct_core::{Header, RECORD_MARK, Result, View};

use crate::{
    doorbell::Doorbell,
    poll_state::{Parking, PollState, Ringer},
    pool::{Parts, Pool, Reader, Space, Spare, Tag, Usage, Writer},
    ring::{Consumer, Payload, Producer, Reserved, Returned, Ring, Sink},
    shared::{AtomicU64, MAX_PAYLOAD},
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
    state: PollState,
}

impl End {
    fn notify(&self, ringer: &mut Ringer) {
        if !self.state.is_unfenced() && ringer.must_ring(&self.state, || true) {
            self.worker.ring(0);
        }
    }

    fn wait_unless(&self, has_news: impl FnOnce() -> bool) {
        let mut parking = Parking::default();
        parking.add(&self.state);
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

    fn notify(self, end: &End, ringer: &mut Ringer) {
        if self == Self::Sleep {
            end.notify(ringer);
        }
    }
}

/// Checks that entries arrive in order. Each is the only one in its view.
struct Checker<F> {
    count: u64,
    returned_space: F,
}

impl<F: FnMut()> Sink for Checker<F> {
    fn wants_more(&self) -> bool {
        true
    }

    fn records(&mut self, records: View<'_>) -> usize {
        self.count += 1;
        assert_eq!(records.chunk(8, 8).to_array(), Some(self.count.to_ne_bytes()));
        16
    }

    fn message(&mut self, header: Header, payload: Payload<'_>) -> Result<()> {
        self.count += 1;
        let Payload::Inline(bytes) = payload else { panic!("{payload:?}") };
        assert_eq!((header.arg, bytes.to_array()), (self.count, Some(self.count.to_ne_bytes())));
        Ok(())
    }

    fn returned_space(&mut self) {
        (self.returned_space)();
    }
}

/// Sends entries of these sizes: 16 is a record, and 32 a message.
fn check_transfer(wait: Wait, sizes: &'static [usize]) {
    check(if wait == Wait::Spin { 3 } else { 2 }, move || {
        let shared = Arc::new((Ring::default(), End::default(), End::default()));
        let theirs = shared.clone();
        let sender = thread::spawn(move || {
            let (ring, origin, target) = &*theirs;
            let (mut producer, mut ringer) = (Producer::default(), Ringer::new(true));
            for (arg, &size) in (1u64..).zip(sizes) {
                while producer.reserve(ring, size).unwrap() == Reserved::Full {
                    wait.unless(origin, || producer.has_room(ring, size));
                }
                let bytes = arg.to_ne_bytes();
                if size == 16 {
                    ring.entries.write(producer.room().start + 8, bytes[..].into());
                    ring.entries.word(producer.room().start).store(RECORD_MARK, Release);
                    producer.advance(size);
                } else {
                    producer.write(ring, Header { tag: 0, arg }, Payload::Inline(bytes[..].into()));
                }
                wait.notify(target, &mut ringer);
            }
        });

        let (ring, origin, target) = &*shared;
        let (mut consumer, mut ringer) = (Consumer::default(), Ringer::new(true));
        let mut checker = Checker { count: 0, returned_space: || wait.notify(origin, &mut ringer) };
        while checker.count < sizes.len() as u64 {
            wait.unless(target, || consumer.head(ring).load(Relaxed) != 0);
            consumer.drain(ring, &mut checker).unwrap();
        }
        sender.join().unwrap();
        assert_eq!(consumer.head(ring).load(Relaxed), 0);
    });
}

#[test]
fn records_and_messages_go_round_the_ring() {
    check_transfer(Wait::Spin, &[32, 16, 32, 32, 16]);
}

#[test]
fn a_sender_that_sleeps_on_a_full_ring_is_woken_by_returned_space() {
    check_transfer(Wait::Sleep, &[32, 32, 32, 32]);
}

/// One direction of a connection. Its ring is a word for the place of each payload.
#[derive(Default)]
struct Bulk {
    usage: Usage,
    spare: Spare,
    returned: Returned,
    places: [AtomicU64; 3],
}

impl Bulk {
    fn space<'a>(&'a self, tag: u32, pool: &'a Pool) -> Space<'a> {
        let Self { usage, spare, returned, .. } = self;
        Space { tag: Tag(tag), pool, usage, spare, returned }
    }
}

#[test]
fn a_chunk_that_is_freed_or_trimmed_never_holds_an_unread_payload() {
    const HALF: usize = MAX_PAYLOAD / 2;
    // Two halves share a chunk, unless the receiver frees it in between. A third may need the spare.
    for lens in [[HALF; 3], [MAX_PAYLOAD, HALF, HALF]] {
        check(3, move || {
            let shared = Arc::new((Pool::default(), Bulk::default(), Bulk::default()));
            let theirs = shared.clone();
            let sender = thread::spawn(move || {
                let (pool, bulk, _) = &*theirs;
                let mut writer = Writer::default();
                for (index, len) in lens.into_iter().enumerate() {
                    let bytes = vec![index as u8 + 1; len];
                    let place = loop {
                        match writer
                            .write(bulk.space(1, pool), Parts::whole(&bytes[..]), || true)
                            .unwrap()
                        {
                            Some(place) => break place,
                            None => thread::yield_now(),
                        }
                    };
                    bulk.places[index].store(u64::from(place) + 1, Release);
                }
            });
            let (pool, bulk, rival) = &*shared;
            let (reader, space) = (Reader::new(Tag(1)), bulk.space(1, pool));
            for (index, len) in lens.into_iter().enumerate() {
                let place = loop {
                    match bulk.places[index].load(std::sync::atomic::Ordering::Acquire) {
                        0 => thread::yield_now(),
                        place => break place as u32 - 1,
                    }
                };
                let check = |got: View<'_>| assert_eq!(got.to_vec(), vec![index as u8 + 1; len]);
                reader.read(space, place, len, check).unwrap();
                reader.end_lease(pool);
                reader.trim(space);
                if index == 0 {
                    // It overwrites the chunk, if that is free.
                    let noise = [0xff; MAX_PAYLOAD];
                    Writer::default()
                        .write(rival.space(2, pool), Parts::whole(&noise[..]), || true)
                        .unwrap();
                }
            }
            sender.join().unwrap();
            assert!(!pool.is_used_by(Tag(1)));
        });
    }
}

#[test]
fn no_sender_overwrites_a_payload_while_it_is_pinned() {
    check(3, || {
        let shared = Arc::new((Pool::default(), Bulk::default(), Bulk::default()));
        let theirs = shared.clone();
        let rival = thread::spawn(move || {
            let (pool, _, bulk) = &*theirs;
            let noise = Parts::whole(&[0xff; MAX_PAYLOAD][..]);
            Writer::default().write(bulk.space(2, pool), noise, || true).unwrap();
        });
        let (pool, bulk, _) = &*shared;
        let (space, payload) = (bulk.space(1, pool), [1; MAX_PAYLOAD]);
        let place = Writer::default().write(space, Parts::whole(&payload[..]), || true);
        let (place, mut is_pinned) = (place.unwrap().unwrap(), false);
        let pin = |_: View<'_>| is_pinned = pool.pin(place);
        Reader::new(Tag(1)).read(space, place, MAX_PAYLOAD, pin).unwrap();
        if is_pinned {
            let check = |got: View<'_>| assert_eq!(got.to_vec(), payload);
            Reader::new(Tag(1)).read(space, place, MAX_PAYLOAD, check).unwrap();
            pool.unpin(place);
        }
        rival.join().unwrap();
    });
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
                let mut ringer = Ringer::new(may_unfence);
                for count in 1..=COUNT {
                    theirs.0.store(count, Relaxed);
                    theirs.1.notify(&mut ringer);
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
