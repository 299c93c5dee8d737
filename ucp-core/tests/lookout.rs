//! While a lookout is on duty the core reads shared memory's rings itself. Nothing may show that.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use ucp_core::{
    AtomicOp, Context, Endpoint, ErrorKind, FlushMode, Order, Receiving, Region, RemoteKey, Rights,
    Transfer, Worker,
    raw::{Delivery, InPlace, Memory, Packer, Receipt},
};

const PATIENCE: Duration = Duration::from_secs(60);
const REGION_LEN: usize = 8 << 10;
const MESSAGE: u16 = 3;

type Handled = Arc<Mutex<VecDeque<(Vec<u8>, Vec<u8>)>>>;

/// Two workers that only the caller polls, and what the target offers.
struct Pair {
    endpoint: Endpoint,
    key: RemoteKey,
    handled: Handled,
    region: Region,
    origin: Worker,
    target: Worker,
}

impl Pair {
    fn new() -> Self {
        let domains = uct_shm::domains(&uct_shm::Config::default()).unwrap();
        let context = Context::builder().domains(domains).build().unwrap();
        let [origin, target] = [(); 2].map(|()| context.worker().unwrap());
        let region = context.register(vec![0; REGION_LEN], Rights::ALL).unwrap();
        let (key, handled) = (context.unpack_key(region.key()).unwrap(), Handled::default());
        let log = handled.clone();
        target.on_message(MESSAGE, move |message| {
            log.lock().unwrap().push_back((message.header().to_vec(), message.data().to_vec()));
        });
        let endpoint = origin.connect_ordered(target.address(), Order::Program).unwrap();
        let pair = Self { endpoint, key, handled, region, origin, target };
        pair.put(0);
        pair.flush().unwrap();
        pair
    }

    #[expect(unsafe_code, reason = "only a raw call does this")]
    fn leave_data_in_place(&self) {
        // SAFETY: the only peer is the origin.
        unsafe { self.target.raw().leave_data_in_place() };
    }

    fn put(&self, word: u64) {
        self.endpoint.try_put(&word.to_ne_bytes(), &self.key, 0).unwrap();
    }

    fn until(&self, mut is_over: impl FnMut() -> bool) {
        let began = Instant::now();
        while !is_over() {
            self.target.progress();
            self.origin.progress();
            assert!(began.elapsed() < PATIENCE, "it never ended");
        }
    }

    /// Polls until both have posted their lookouts.
    fn settle(&self) {
        self.until(|| self.target.progress() + self.origin.progress() == 0);
    }

    fn flush(&self) -> Result<(), ErrorKind> {
        let (mut flush, mut outcome) =
            (self.endpoint.start_flush(FlushMode::Remote).unwrap(), None);
        self.until(|| flush.test().map(|it| outcome = Some(it)).is_some());
        self.settle();
        outcome.unwrap().map_err(|error| error.kind())
    }
}

/// What a random program has started, and what should come of it.
#[derive(Default)]
struct Model {
    memory: Vec<u8>,
    gets: Vec<(Transfer, Vec<u8>)>,
    messages: VecDeque<(Vec<u8>, Vec<u8>)>,
    sends: Vec<Transfer>,
    receives: Vec<(Receiving, Vec<u8>)>,
}

impl Model {
    fn act(&mut self, pair: &Pair, random: &mut fastrand::Rng) {
        let longest = *random.choice(&[16, 16, 100, 1200, 5000]).unwrap();
        let len = random.usize(1..=longest);
        let (at, mut bytes) = (random.usize(..=REGION_LEN - len), vec![0; len]);
        random.fill(&mut bytes);
        match random.u8(..11) {
            0 | 1 => {
                self.memory[at..at + len].copy_from_slice(&bytes);
                drop(pair.endpoint.start_put(bytes, &pair.key, at).unwrap());
            }
            2 => {
                let get = pair.endpoint.start_get(bytes, &pair.key, at).unwrap();
                self.gets.push((get, self.memory[at..at + len].to_vec()));
            }
            3 => {
                let word = self.memory[at & !7..].first_chunk_mut().unwrap();
                *word = u64::from_ne_bytes(*word).wrapping_add(5).to_ne_bytes();
                drop(pair.endpoint.start_atomic(AtomicOp::Add(5u64), &pair.key, at & !7).unwrap());
            }
            4 | 5 => {
                let (header, data) = bytes.split_at(random.usize(..=len.min(20)));
                drop(pair.endpoint.start_send(MESSAGE, header, data.to_vec()).unwrap());
                self.messages.push_back((header.to_vec(), data.to_vec()));
            }
            6 => {
                let tag = random.u64(..3);
                let receive = random.bool().then(|| pair.target.start_receive(tag, vec![0; len]));
                let start = [Endpoint::start_send_tagged, Endpoint::start_send_tagged_sync];
                let start = random.choice(start).unwrap();
                self.sends.push(start(&pair.endpoint, tag, bytes.clone()).unwrap());
                pair.target.progress();
                let receive =
                    receive.unwrap_or_else(|| pair.target.start_receive(tag, vec![0; len]));
                self.receives.push((receive, bytes));
            }
            7 => pair.settle(),
            8 => _ = pair.target.progress(),
            9 => _ = pair.origin.progress(),
            _ if random.u8(..8) == 0 => {
                _ = random.choice([&pair.origin, &pair.target]).unwrap().arm()
            }
            _ => self.check(pair),
        }
    }

    fn check(&mut self, pair: &Pair) {
        pair.flush().unwrap();
        let mut memory = vec![0; REGION_LEN];
        pair.region.read(0, &mut memory).unwrap();
        assert!(memory == self.memory, "the region differs");
        for (get, expected) in self.gets.drain(..) {
            assert_eq!(*get.wait(Duration::ZERO).unwrap(), *expected);
        }
        for (mut receive, expected) in self.receives.drain(..) {
            assert_eq!(*receive.wait(Duration::ZERO).unwrap().1, *expected);
        }
        self.sends.drain(..).for_each(|send| drop(send.wait(Duration::ZERO).unwrap()));
        assert!(pair.handled.lock().unwrap().drain(..).eq(self.messages.drain(..)));
    }
}

#[test]
fn random_traffic_arrives_whole_and_in_order_between_idle_polls() {
    for seed in 0..6 {
        println!("seed {seed}");
        let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(seed));
        if seed % 2 == 1 {
            pair.leave_data_in_place();
        }
        let mut model = Model { memory: vec![0; REGION_LEN], ..Model::default() };
        (0..4000).for_each(|_| model.act(&pair, &mut random));
        model.check(&pair);
    }
}

#[test]
fn a_lone_message_is_handled_by_one_progress_all_round_the_ring() {
    let pair = Pair::new();
    for serial in 0..5000u32 {
        pair.endpoint.try_send(MESSAGE, &[], &serial.to_le_bytes()).unwrap();
        assert!(pair.target.progress() > 0);
        let handled = pair.handled.lock().unwrap().pop_front();
        assert_eq!(handled, Some((Vec::new(), serial.to_le_bytes().to_vec())));
        pair.settle();
    }
}

#[test]
fn data_stay_in_place_only_on_request_and_outlive_both_workers() {
    let (pair, kept) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    let log = kept.clone();
    pair.target.on_message(MESSAGE, move |message| {
        let data = InPlace::take(message);
        assert_eq!((message.header(), message.data().is_empty()), (&[7; 16][..], data.is_some()));
        assert!(InPlace::take(message).is_none());
        log.lock().unwrap().push(data);
    });
    for byte in 0..3 {
        if byte == 1 {
            pair.leave_data_in_place();
        }
        drop(pair.endpoint.start_send(MESSAGE, &[7; 16], vec![byte; 60_000]).unwrap());
        pair.flush().unwrap();
    }
    drop(pair);
    let kept = kept.lock().unwrap();
    let expected = [None, Some(&[1; 60_000][..]), Some(&[2; 60_000][..])];
    assert!(kept.iter().map(|it| it.as_ref().map(InPlace::bytes)).eq(expected));
}

#[test]
fn pins_go_as_messages_move_on_and_kept_data_outlast_many_laps_of_the_pool() {
    const COUNT: usize = 4000;
    let bytes = |serial: usize| vec![serial as u8; 2500 + serial * 37 % 5000];
    let (pair, kept) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    pair.leave_data_in_place();
    let (log, mut serials) = (kept.clone(), 0..);
    pair.target.on_message(MESSAGE, move |message| {
        let serial = serials.next().unwrap();
        assert!(message.data() == bytes(serial), "message {serial}");
        if serial % 500 == 499 {
            log.lock().unwrap().push((serial, InPlace::take(message)));
        }
    });
    for serial in 0..COUNT {
        pair.endpoint.try_send(MESSAGE, b"odd", &bytes(serial)).unwrap();
        if serial % 50 == 0 {
            pair.settle();
        }
    }
    pair.flush().unwrap();
    let kept = kept.lock().unwrap();
    assert_eq!(kept.len(), COUNT / 500);
    for (serial, data) in kept.iter() {
        assert!(data.as_ref().is_some_and(|it| it.bytes() == bytes(*serial)), "message {serial}");
    }
}

#[test]
fn unmatched_messages_keep_their_bytes_through_many_laps_of_the_pool_and_past_their_sender() {
    const COUNT: usize = 4000;
    let bytes = |serial: usize| vec![serial as u8; 2500 + serial * 37 % 5000];
    let (pair, mut room) = (Pair::new(), [0; 7500]);
    // One in each chunk or so stays unmatched, so there are more than can be pinned.
    let (waiting, passing) = (0..COUNT).partition::<Vec<_>, _>(|serial| serial % 20 == 0);
    for serial in 0..COUNT {
        pair.endpoint.send_tagged(serial as u64, &bytes(serial), PATIENCE).unwrap();
        pair.settle();
        if passing.binary_search(&serial).is_ok() {
            let len = pair.target.receive(serial as u64, &mut room, PATIENCE).unwrap().len;
            assert!(room[..len] == bytes(serial), "message {serial}");
        }
    }
    let Pair { endpoint, origin, target, .. } = pair;
    drop((endpoint, origin));
    target.wait_until(PATIENCE, || target.peers().is_empty()).unwrap();
    for serial in waiting {
        let len = target.claim(serial as u64).unwrap().receive(&mut room, PATIENCE).unwrap().len;
        assert!(room[..len] == bytes(serial), "message {serial}");
    }
}

#[test]
fn what_follows_an_awaited_answer_is_all_taken_by_the_next_progress() {
    let pair = Pair::new();
    let back = pair.target.connect(pair.origin.address()).unwrap();
    for _ in 0..20 {
        back.send_tagged(1, &[], PATIENCE).unwrap();
        pair.settle();
        pair.settle();
        (0..50).for_each(|serial| pair.endpoint.try_send(MESSAGE, &[], &[serial]).unwrap());
        assert!(pair.target.progress() > 0);
        pair.target.progress();
        assert!(pair.handled.lock().unwrap().drain(..).map(|it| it.1[0]).eq(0..50));
    }
}

#[test]
fn a_worker_that_is_dropped_lets_go_of_its_pool_though_a_request_outlives_it() {
    /// The inode of the file that is mapped at an address.
    fn file_at(address: usize) -> Option<String> {
        let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
        maps.lines().find_map(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|it| usize::from_str_radix(it, 16).unwrap());
            let inode = line.split_whitespace().nth(4)?;
            (start..end).contains(&address).then(|| inode.to_owned())
        })
    }

    for batches in 1..=2 {
        let (pair, seen) = (Pair::new(), Arc::new(Mutex::new(0)));
        pair.leave_data_in_place();
        let log = seen.clone();
        pair.target.on_message(MESSAGE, move |it| *log.lock().unwrap() = it.data().as_ptr().addr());
        for _ in 0..batches {
            pair.endpoint.try_send(MESSAGE, &[], &[1; 5000]).unwrap();
            pair.endpoint.send_tagged(8, &[1; 5000], PATIENCE).unwrap();
            pair.settle();
        }
        let (request, address) = (pair.target.start_receive(7, vec![0]), *seen.lock().unwrap());
        let pool = file_at(address);
        assert!(pool.as_ref().is_some_and(|inode| inode != "0"), "it wasn't in place");
        drop(pair);
        assert_ne!(file_at(address), pool, "{batches} batches");
        drop(request);
    }
}

#[test]
fn a_sender_that_has_filled_the_pool_goes_on_in_order_as_soon_as_a_chunk_is_free() {
    const LEN: usize = REGION_LEN;
    let queued = |pair: &Pair| pair.origin.snapshot().unwrap().endpoints[0].status.queued;
    for has_lookout in [false, true] {
        let pair = Pair::new();
        if !has_lookout {
            pair.target.raw().serve();
        }
        // Three times what the pool holds.
        (0..768).for_each(|it| drop(pair.endpoint.start_put(vec![it as u8; LEN], &pair.key, 0)));
        pair.origin.progress();
        let stalled = queued(&pair);
        assert!(stalled > 256, "{stalled}");
        pair.target.progress();
        pair.origin.progress();
        assert!(queued(&pair) < stalled, "lookout: {has_lookout}");
        pair.flush().unwrap();
        assert_eq!(pair.region.load::<[u8; LEN]>(0), Ok([255; LEN]));
    }
}

#[test]
fn a_synchronous_send_ends_only_at_its_receive_which_needs_no_more_of_the_sender() {
    let pair = Pair::new();
    for len in [0, 1, 2000, 3000, 32_000] {
        let mut send = pair.endpoint.start_send_tagged_sync(7, vec![9; len]).unwrap();
        pair.flush().unwrap();
        assert!(!send.has_ended(), "{len} bytes");
        let mut receive = pair.target.start_receive(7, vec![0; len]);
        assert_eq!(*receive.wait(Duration::ZERO).unwrap().1, *vec![9; len]);
        pair.settle();
        send.wait(Duration::ZERO).unwrap();
    }
}

#[test]
fn a_put_that_was_cancelled_before_its_target_looked_is_not_run() {
    let pair = Pair::new();
    pair.put(1);
    pair.endpoint.flush_cancel(PATIENCE).unwrap();
    pair.settle();
    assert_eq!(pair.region.load::<u64>(0), Ok(0));
}

#[test]
fn nothing_is_run_behind_a_refused_record() {
    let pair = Pair::new();
    pair.endpoint.try_send(MESSAGE + 1, &[], &[]).unwrap();
    pair.put(1);
    assert_eq!(pair.flush(), Err(ErrorKind::Unsupported));
    assert_eq!(pair.region.load::<u64>(0), Ok(0));
}

#[test]
fn a_connection_starts_at_its_first_record_in_the_slot_of_an_evicted_one() {
    let mut pair = Pair::new();
    for word in 1..20 {
        pair.put(word);
        pair.target.progress();
        assert_eq!(pair.region.load::<u64>(0), Ok(word));
        assert!(pair.target.evict(pair.target.peers()[0].id));
        pair.until(|| pair.endpoint.error().is_some());
        pair.endpoint = pair.origin.connect(pair.target.address()).unwrap();
        pair.put(0);
        pair.flush().unwrap();
        assert_eq!(pair.region.load::<u64>(0), Ok(0));
    }
}

/// Room for 8 bytes, whose unpacking fails with the function's code.
struct Failing(fn() -> i32);

impl Packer for Failing {
    fn packed_len(&self) -> usize {
        8
    }

    fn pack(&mut self, _: usize, _: &mut [u8]) -> usize {
        0
    }

    fn unpack(&mut self, _: usize, _: uct_core::View<'_>) -> Result<(), i32> {
        Err(self.0())
    }
}

#[test]
fn a_packer_that_panics_fails_its_receive_and_runs_no_record_twice() {
    let pair = Pair::new();
    let receipt = pair
        .target
        .raw()
        .receive(7.into(), Memory::unpacking(Box::new(Failing(|| panic!("on purpose")))));
    let Receipt::Running(ticket) = receipt else { panic!("nothing has been sent") };
    pair.endpoint.try_atomic(AtomicOp::Add(5u64), &pair.key, 0).unwrap();
    pair.endpoint.send_tagged(7, &[1; 8], PATIENCE).unwrap();
    pair.flush().unwrap();
    assert_eq!(pair.region.load::<u64>(0), Ok(5));
    #[expect(unsafe_code, reason = "only the raw calls take a packer")]
    // SAFETY: the ticket is this worker's, and new.
    let outcome = unsafe { pair.target.raw().test(&ticket) }.unwrap();
    assert!(outcome.error.unwrap().to_string().contains("panicked"));
}

#[test]
#[expect(unsafe_code, reason = "only the raw calls take a packer")]
fn a_packer_that_fails_ends_its_operation_with_its_code() {
    let (pair, room) = (Pair::new(), || Memory::unpacking(Box::new(Failing(|| -7))));
    let back = pair.target.connect(pair.origin.address()).unwrap();
    let code_of = |worker: &Worker, ticket| {
        let mut outcome = None;
        pair.until(|| {
            // SAFETY: the ticket is this worker's, and isn't tested once it is spent.
            outcome = unsafe { worker.raw().test(&ticket) };
            outcome.is_some()
        });
        outcome?.error?.code()
    };
    for is_served in [false, true] {
        let mut receipts = vec![pair.target.raw().receive(7.into(), room())];
        receipts.extend((!is_served).then(|| back.raw().read_stream(room(), 8)));
        pair.endpoint.send_tagged(7, &[1; 8], PATIENCE).unwrap();
        pair.endpoint.write_stream(&[1; 8], PATIENCE).unwrap();
        while is_served && pair.target.raw().serve() > 0 {}
        assert!(pair.target.progress() > 0);
        for receipt in receipts {
            let Receipt::Running(ticket) = receipt else { panic!("nothing had been sent") };
            assert_eq!(code_of(&pair.target, ticket), Some(-7));
        }
    }
    let get = pair.endpoint.raw().get(room(), &pair.key, 0).unwrap().unwrap();
    assert_eq!(code_of(&pair.origin, get), Some(-7));
}

#[test]
fn a_read_that_its_stream_cuts_short_has_the_bytes_that_came_in_the_background() {
    struct Collecting(Arc<Mutex<Vec<u8>>>);

    impl Packer for Collecting {
        fn packed_len(&self) -> usize {
            100
        }

        fn pack(&mut self, _: usize, _: &mut [u8]) -> usize {
            0
        }

        fn unpack(&mut self, _: usize, bytes: uct_core::View<'_>) -> Result<(), i32> {
            bytes.append_to(&mut self.0.lock().unwrap());
            Ok(())
        }
    }

    let (pair, unpacked) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    let back = pair.target.connect(pair.origin.address()).unwrap();
    let into = Memory::unpacking(Box::new(Collecting(unpacked.clone())));
    let Receipt::Running(ticket) = back.raw().read_stream(into, 100) else {
        panic!("it has ended")
    };
    pair.endpoint.write_stream(b"last", PATIENCE).unwrap();
    pair.target.raw().serve();
    assert!(unpacked.lock().unwrap().is_empty());
    drop(pair.endpoint.finish_stream().unwrap());
    #[expect(unsafe_code, reason = "only the raw calls take a packer")]
    // SAFETY: the ticket is new, and this worker's.
    let outcome = unsafe { pair.target.raw().wait(ticket) };
    assert_eq!(
        (outcome.value, outcome.error.map(|it| it.kind())),
        (4, Some(ErrorKind::PeerClosed))
    );
    assert_eq!(*unpacked.lock().unwrap(), b"last");
}

#[test]
fn a_send_goes_on_after_a_poll_in_which_its_packer_panicked() {
    struct PanicsOnce(bool);

    impl Packer for PanicsOnce {
        fn packed_len(&self) -> usize {
            1 << 20
        }

        fn pack(&mut self, _: usize, into: &mut [u8]) -> usize {
            assert!(std::mem::replace(&mut self.0, true), "this panic is meant");
            into.fill(9);
            into.len()
        }

        fn unpack(&mut self, _: usize, _: uct_core::View<'_>) -> Result<(), i32> {
            Err(1)
        }
    }

    let pair = Pair::new();
    let data = Memory::packing(Box::new(PanicsOnce(false)));
    assert!(pair.endpoint.raw().send_tagged(7, data, Delivery::Offer).unwrap().is_some());
    pair.flush().unwrap();
    let mut receiving = pair.target.start_receive(7, vec![0; 1 << 20]);
    pair.target.progress();
    let progress = std::panic::AssertUnwindSafe(|| pair.origin.progress());
    assert!(std::panic::catch_unwind(progress).is_err());
    pair.until(|| receiving.has_ended());
    assert!(*receiving.wait(Duration::ZERO).unwrap().1 == *vec![9; 1 << 20]);
}

#[test]
fn the_last_sender_is_forgotten_once_it_has_gone() {
    let Pair { endpoint, origin, target, .. } = Pair::new();
    target.on_message(MESSAGE, |message| drop(message.reply_endpoint()));
    // Batches of messages take turns, and each remembers its last sender.
    for _ in 0..2 {
        endpoint.try_send(MESSAGE, &[], &[]).unwrap();
        assert!(target.progress() > 0);
    }
    drop((endpoint, origin));
    target.wait_until(PATIENCE, || target.snapshot().unwrap().endpoints.is_empty()).unwrap();
}

#[test]
fn one_progress_handles_a_burst_and_begins_before_it_has_read_all() {
    const BURST: u32 = 100;
    let (pair, seen) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    let (log, region) = (seen.clone(), pair.region);
    pair.target.on_message(MESSAGE, move |message| {
        log.lock().unwrap().push((message.data().to_vec(), region.load::<u64>(0).unwrap()));
    });
    while pair.target.progress() + pair.origin.progress() > 0 {}
    (0..BURST).for_each(|it| pair.endpoint.try_send(MESSAGE, &[], &it.to_le_bytes()).unwrap());
    pair.endpoint.try_put(&7u64.to_ne_bytes(), &pair.key, 0).unwrap();
    pair.target.progress();

    let seen = seen.lock().unwrap();
    assert!(seen.iter().map(|it| &it.0[..]).eq((0..BURST).map(u32::to_le_bytes)));
    assert_eq!((seen[0].1, seen[seen.len() - 1].1), (0, 7), "the put comes after the first slice");
}

#[test]
fn headers_and_data_are_aligned_whatever_their_lengths() {
    let (pair, offsets) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    let log = offsets.clone();
    pair.target.on_message(MESSAGE, move |message| {
        let parts = [message.header(), message.data()];
        log.lock().unwrap().push(parts.map(|it| (it.len(), it.as_ptr().addr() % 16)));
    });
    let lens = (1..40).flat_map(|header| [1, 8, 17, 1024, 1025].map(|data| [header, data]));
    for [header, data] in lens.clone() {
        drop(pair.endpoint.start_send(MESSAGE, &vec![1; header], vec![2; data]).unwrap());
    }
    pair.flush().unwrap();
    assert_eq!(*offsets.lock().unwrap(), lens.map(|it| it.map(|len| (len, 0))).collect::<Vec<_>>());
}

#[test]
fn a_run_of_messages_goes_on_behind_a_panic_and_heeds_a_new_handler() {
    let (pair, seen) = (Pair::new(), Arc::new(Mutex::new(Vec::new())));
    let log = seen.clone();
    pair.target.on_message(MESSAGE, move |message| {
        let (number, log) = (message.data()[0], log.clone());
        log.lock().unwrap().push(("first", number));
        assert_ne!(number, 2, "this panic is meant");
        if number == 4 {
            message.worker().on_message(MESSAGE, move |message| {
                log.lock().unwrap().push(("second", message.data()[0]));
            });
        }
    });
    (0..8).for_each(|number| pair.endpoint.try_send(MESSAGE, &[], &[number]).unwrap());
    let progress = std::panic::AssertUnwindSafe(|| pair.target.progress());
    assert!(std::panic::catch_unwind(progress).is_err());
    pair.flush().unwrap();
    let expected = (0..8).map(|number| (if number <= 4 { "first" } else { "second" }, number));
    assert_eq!(*seen.lock().unwrap(), expected.collect::<Vec<_>>());
}

#[test]
fn a_panic_as_a_handler_is_replaced_makes_up_no_message() {
    struct PanicsWhenDropped;

    impl Drop for PanicsWhenDropped {
        fn drop(&mut self) {
            panic!("this panic is meant");
        }
    }

    let (pair, bomb) = (Pair::new(), PanicsWhenDropped);
    // These stay in the inbox's memory.
    for _ in 0..4 {
        (0..8).for_each(|_| pair.endpoint.try_send(MESSAGE, &[], b"old").unwrap());
        pair.flush().unwrap();
    }
    pair.handled.lock().unwrap().clear();
    pair.target.on_message(MESSAGE + 1, move |message| {
        let _ = &bomb;
        message.worker().remove_handler(MESSAGE + 1);
    });
    pair.endpoint.try_send(MESSAGE + 1, &[], &[0; 3]).unwrap();
    pair.endpoint.try_send(MESSAGE, &[], &[1; 2000]).unwrap();
    pair.endpoint.try_send(MESSAGE, &[], b"last").unwrap();
    // One poll takes all three before it runs a handler.
    pair.target.raw().serve();
    let progress = std::panic::AssertUnwindSafe(|| pair.target.progress());
    assert!(std::panic::catch_unwind(progress).is_err());
    pair.flush().unwrap();
    assert_eq!(*pair.handled.lock().unwrap(), [(Vec::new(), b"last".to_vec())]);
}

#[test]
fn a_long_stream_is_never_queued_though_its_sender_does_not_poll() {
    let pair = Pair::new();
    let queued = || -> usize {
        pair.origin.snapshot().unwrap().endpoints.iter().map(|it| it.status.queued).sum()
    };
    // Each kind passes its window of credit or of replies several times, and the ring many times.
    for serial in 0..12_000u32 {
        pair.endpoint.try_send(MESSAGE, &[], &serial.to_le_bytes()).unwrap();
        drop(pair.endpoint.start_get(vec![0; 8], &pair.key, 0).unwrap());
        pair.target.progress();
    }
    assert_eq!((queued(), pair.handled.lock().unwrap().len()), (0, 12_000));
}

#[test]
fn writes_stop_waiting_for_long_gets_and_never_overtake_them() {
    const LEN: usize = 5000;
    let (pair, mut unqueued) = (Pair::new(), 0);
    // Enough to spend the quota of copies several times.
    for round in 0..=u8::MAX {
        let mut gets = Vec::new();
        for step in 0..4 {
            let bytes = vec![round ^ step; LEN];
            drop(pair.endpoint.start_put(bytes.clone(), &pair.key, 0).unwrap());
            gets.push((pair.endpoint.start_get(vec![0; LEN], &pair.key, 0).unwrap(), bytes));
        }
        let endpoints = pair.origin.snapshot().unwrap().endpoints;
        unqueued += usize::from(endpoints.iter().all(|it| it.status.queued == 0));
        pair.flush().unwrap();
        for (get, expected) in gets {
            assert!(*get.wait(Duration::ZERO).unwrap() == *expected, "round {round}");
        }
    }
    assert!(unqueued > 240, "{unqueued}");
}

/// More rings than are polled at a time, so most messages find theirs parked.
#[test]
fn one_progress_takes_a_message_from_any_of_many_peers_and_answers_or_ends_its_connection() {
    let (pair, mut random) = (Pair::new(), fastrand::Rng::with_seed(1));
    let connect = || {
        let endpoint = pair.origin.connect(pair.target.address()).unwrap();
        endpoint.try_put(&[0], &pair.key, 0).unwrap();
        pair.settle();
        endpoint
    };
    let mut endpoints: Vec<_> = std::iter::repeat_with(connect).take(300).collect();
    for serial in 0..5000u32 {
        let endpoint = &mut endpoints[random.usize(..300)];
        endpoint.try_send(MESSAGE, &[], &serial.to_le_bytes()).unwrap();
        let mut get = endpoint.start_get(vec![0; 8], &pair.key, 0).unwrap();
        assert!(pair.target.progress() > 0 && pair.origin.progress() > 0 && get.has_ended());
        let handled = pair.handled.lock().unwrap().pop_front();
        assert_eq!(handled, Some((Vec::new(), serial.to_le_bytes().to_vec())));
        pair.settle();
        if serial % 50 == 0 {
            endpoints[random.usize(..300)] = connect();
            pair.settle();
            assert_eq!(pair.target.peers().len(), 301);
        }
    }
}
