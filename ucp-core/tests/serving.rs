//! What a worker keeps to make polls cheap never outlives its use: copies of regions' entries, the
//! lookout's words, and spare handles.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use ucp_core::{
    AtomicOp, CloseMode, Context, Endpoint, ErrorKind, FlushMode, Region, RemoteKey, Request,
    Result, Rights, Value, Worker,
};
use uct_core::SystemClock;

const PATIENCE: Duration = Duration::from_secs(60);

fn builder() -> ucp_core::ContextBuilder {
    Context::builder().domains(uct_shm::domains(&uct_shm::Config::default()).unwrap())
}

/// Two workers that only the caller polls.
struct Pair {
    endpoint: Endpoint,
    origin: Worker,
    target: Worker,
}

impl Pair {
    fn new(context: &Context) -> Self {
        let [origin, target] = [(); 2].map(|()| context.worker().unwrap());
        Self { endpoint: origin.connect(target.address()).unwrap(), origin, target }
    }

    fn finish<T: Value>(&self, request: Result<Request<T>>) -> Result<T> {
        let (mut request, began) = (request?, Instant::now());
        loop {
            self.target.progress();
            self.origin.progress();
            if let Some(result) = request.test() {
                return result;
            }
            assert!(began.elapsed() < PATIENCE, "the request never ended");
        }
    }

    fn put_and_flush(&self, key: &RemoteKey, word: u64) -> Result<()> {
        self.endpoint.put(&word.to_ne_bytes(), key, 0, PATIENCE)?;
        self.finish(self.endpoint.start_flush(FlushMode::Remote))
    }

    /// Polls until both have posted their lookouts.
    fn settle(&self) {
        let began = Instant::now();
        while self.target.progress() + self.origin.progress() > 0 {
            assert!(began.elapsed() < PATIENCE, "the workers never came to rest");
        }
    }
}

fn heap(context: &Context, len: usize) -> (Region, RemoteKey) {
    let region = context.register(vec![0; len], Rights::ALL).unwrap();
    let key = context.unpack_key(region.key()).unwrap();
    (region, key)
}

#[test]
fn memory_stays_as_it_is_once_another_thread_has_unregistered_it() {
    let context = builder().build().unwrap();
    // Single words, bursts, and copies long enough to be caught half done.
    for len in [8, 200, 60 << 10].into_iter().cycle().take(24) {
        let (region, key) = heap(&context, len);
        thread::scope(|scope| {
            let server = scope.spawn(|| {
                let (pair, began) = (Pair::new(&context), Instant::now());
                let mut fills = (1..=u8::MAX).cycle();
                while began.elapsed() < PATIENCE {
                    for fill in fills.by_ref().take(if len < 256 { 20 } else { 1 }) {
                        pair.endpoint.start_put(vec![fill; len], &key, 0)?;
                    }
                    pair.finish(pair.endpoint.start_flush(FlushMode::Remote))?;
                }
                Result::<()>::Ok(())
            });
            while region.load::<u8>(0) == Ok(0) && !server.is_finished() {
                thread::yield_now();
            }
            let mut memory = region.unregister().unwrap();
            assert!(memory.iter().all(|&byte| byte == memory[0]), "a put was half done");
            memory.fill(0);
            assert_eq!(server.join().unwrap().unwrap_err().kind(), ErrorKind::Revoked);
            assert!(memory.iter().all(|&byte| byte == 0));
        });
    }
}

#[test]
fn unregistering_reaches_every_worker_that_served_the_region() {
    let context = builder().build().unwrap();
    let (region, key) = heap(&context, 8);
    let served = || {
        let pair = Pair::new(&context);
        pair.put_and_flush(&key, 1).unwrap();
        pair
    };
    // One is gone, one is biased to this thread, and one to a thread that has ended.
    drop(served());
    let pairs = [served(), thread::scope(|scope| scope.spawn(served).join().unwrap())];
    let memory = region.unregister().unwrap();
    let (successor, _) = heap(&context, 8);
    for pair in pairs {
        assert_eq!(pair.put_and_flush(&key, 2).unwrap_err().kind(), ErrorKind::Revoked);
    }
    assert_eq!((memory, successor.load(0)), (1u64.to_ne_bytes().to_vec(), Ok(0u64)));
}

#[test]
fn more_regions_than_a_worker_keeps_are_served_in_turn() {
    let context = builder().build().unwrap();
    let pair = Pair::new(&context);
    let mut regions: Vec<_> = (0..200).map(|_| heap(&context, 8)).collect();
    for round in 1..4 {
        for (word, (_, key)) in (1000u64 * round..).zip(&regions) {
            pair.endpoint.try_put(&word.to_ne_bytes(), key, 0).unwrap();
        }
        pair.finish(pair.endpoint.start_flush(FlushMode::Remote)).unwrap();
        for (word, (region, _)) in (1000 * round..).zip(&regions) {
            assert_eq!(region.load(0), Ok(word));
        }
    }
    // The last has displaced those 64 apart from it, whose going mustn't disturb it.
    let (last, key) = regions.pop().unwrap();
    drop(regions);
    pair.put_and_flush(&key, 7).unwrap();
    let memory = last.unregister().unwrap();
    assert_eq!(pair.put_and_flush(&key, 8).unwrap_err().kind(), ErrorKind::Revoked);
    assert_eq!(memory, 7u64.to_ne_bytes());
}

#[test]
fn a_handler_may_unregister_the_region_that_the_same_poll_served() {
    let context = builder().build().unwrap();
    let (pair, (region, key)) = (Pair::new(&context), heap(&context, 8));
    let (mut region, has_run) = (Some(region), Arc::new(AtomicBool::new(false)));
    let note = has_run.clone();
    pair.target.on_message(1, move |_| {
        note.store(region.take().and_then(Region::unregister) == Some(vec![1; 8]), Relaxed);
    });
    pair.endpoint.try_put(&[1; 8], &key, 0).unwrap();
    pair.endpoint.send(1, &[], &[], PATIENCE).unwrap();
    pair.settle();
    assert!(has_run.load(Relaxed));
    assert_eq!(pair.put_and_flush(&key, 2).unwrap_err().kind(), ErrorKind::Revoked);
}

#[test]
fn a_poll_never_looks_at_a_ring_that_has_been_unmapped() {
    let context = builder().build().unwrap();
    let (_region, key) = heap(&context, 8);
    let ends: [fn(Endpoint); 3] = [
        drop,
        |endpoint| endpoint.flush_cancel(PATIENCE).unwrap(),
        |endpoint| drop(endpoint.start_close(CloseMode::Force).unwrap()),
    ];
    for (end, elsewhere) in ends.into_iter().flat_map(|end| [(end, false), (end, true)]) {
        let pair = Pair::new(&context);
        pair.put_and_flush(&key, 1).unwrap();
        pair.settle();
        let Pair { endpoint, origin, target } = pair;
        match elsewhere {
            true => thread::spawn(move || end(endpoint)).join().unwrap(),
            false => end(endpoint),
        }
        let pair = Pair { endpoint: origin.connect(target.address()).unwrap(), origin, target };
        pair.settle();
        assert_eq!(pair.put_and_flush(&key, 2), Ok(()));
    }
}

#[test]
fn a_flush_learns_of_an_acknowledgement_that_came_while_nobody_waited() {
    let context = builder().build().unwrap();
    let (pair, (_region, key)) = (Pair::new(&context), heap(&context, 8));
    pair.put_and_flush(&key, 1).unwrap();
    // Polled, watched by the lookout, and parked. The target takes no part in the flush.
    let rests: [fn(&Worker); 3] = [|_| (), |it| _ = it.progress(), |it| _ = it.arm()];
    for rest in rests {
        for target_is_first in [false, true] {
            pair.endpoint.try_put(&[2; 8], &key, 0).unwrap();
            if target_is_first {
                pair.target.progress();
            }
            rest(&pair.origin);
            pair.target.progress();
            let began = Instant::now();
            pair.endpoint.flush(PATIENCE).unwrap();
            assert!(began.elapsed() < PATIENCE, "it slept until its deadline");
        }
    }
}

#[test]
fn the_direct_path_opens_behind_an_applied_message_with_no_progress() {
    let context = builder().build().unwrap();
    let (pair, (_region, key)) = (Pair::new(&context), heap(&context, 8));
    let mapped = context.allocate(8, Rights::ALL).unwrap();
    let mapped_key = context.unpack_key(mapped.key()).unwrap();
    pair.put_and_flush(&key, 1).unwrap();
    for (old, is_fenced) in [(0, false), (2, true)] {
        pair.endpoint.try_put(&[2; 8], &key, 0).unwrap();
        pair.target.progress();
        if is_fenced {
            pair.endpoint.fence();
        }
        let add = AtomicOp::Add(1u64);
        assert_eq!(pair.endpoint.start_fetch(add, &mapped_key, 0).unwrap().test(), Some(Ok(old)));
        assert_eq!(pair.endpoint.raw().fetch_mapped(add, &mapped_key, 0), Some(old + 1));
    }
}

#[test]
fn puts_that_nobody_awaited_are_not_lost_when_their_target_leaves() {
    let context = builder().build().unwrap();
    let (pair, (_region, key)) = (Pair::new(&context), heap(&context, 8));
    pair.put_and_flush(&key, 1).unwrap();
    (0..100).for_each(|_| pair.endpoint.try_put(&[2; 8], &key, 0).unwrap());
    pair.settle();
    pair.settle();
    let Pair { endpoint, origin, target } = pair;
    drop(target);
    origin.wait_until(PATIENCE, || endpoint.error().is_some()).unwrap();
    assert_eq!(endpoint.error().unwrap().kind(), ErrorKind::PeerClosed);
    assert_eq!(origin.flush(PATIENCE), Ok(()));
}

#[test]
fn a_worker_that_had_requests_is_freed_with_its_last_handle() {
    for (is_dropped_elsewhere, outlives) in [(false, false), (false, true), (true, true)] {
        // Every worker holds its context, and that holds the clock.
        let clock = Arc::new(SystemClock);
        let context = builder().clock(clock.clone()).build().unwrap();
        let (pair, (region, key)) = (Pair::new(&context), heap(&context, 8));
        let add = || pair.endpoint.start_fetch(AtomicOp::Add(1u64), &key, 0);
        // More than there is room for among the spares.
        let adds: Vec<_> = (0..1100).map(|_| add()).collect();
        adds.into_iter().zip(0..).for_each(|(add, old)| assert_eq!(pair.finish(add), Ok(old)));
        let mut late = outlives.then(|| add().unwrap());
        pair.settle();
        match is_dropped_elsewhere {
            true => thread::spawn(move || drop(pair)).join().unwrap(),
            false => drop(pair),
        }
        drop((region, key, context));
        if let Some(late) = &mut late {
            assert!(Arc::strong_count(&clock) > 1);
            assert_eq!(late.test(), Some(Ok(1100)));
        }
        assert_eq!(Arc::strong_count(&clock), 1);
    }
}
