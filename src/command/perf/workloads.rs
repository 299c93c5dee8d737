//! The operations that each test times, and how their results are checked.

use std::collections::VecDeque;

use rucx::{AtomicOp, Buffer, Endpoint, Region, RemoteKey, Signal, Transfer};

use super::{
    PATIENCE, Result, Stop,
    lists::Lists,
    measure::{self, Hooks, Timing, Workload},
    options::{Case, Length, Memory, Test},
    origin::Origin,
    protocol::{self, COUNTED, ECHO, Pattern, Request, SIGNAL_DATA, Tally},
    tags::Tagged,
};

pub(super) struct Outcome {
    pub(super) timing: Timing,
    /// The target's region was mapped here, so no lane carried the operations.
    pub(super) mapped: bool,
}

pub(super) fn run(
    origin: &mut Origin,
    case: &Case,
    length: Length,
    hooks: Hooks<'_>,
) -> Result<Outcome> {
    let (mut workload, mapped) = prepare(origin, case)?;
    let window = case.window.map(|it| it as u64);
    Ok(Outcome { timing: measure::measure(origin, &mut *workload, window, length, hooks)?, mapped })
}

fn prepare(origin: &mut Origin, case: &Case) -> Result<(Box<dyn Workload>, bool)> {
    let Case { test, size, memory, window, blocks } = *case;
    let pace = if test.is_stream() { Pace::Streamed } else { Pace::OneByOne };
    let Some(memory) = memory else {
        return Ok(match test {
            Test::FlushLatency => (Box::new(Flushes), false),
            Test::TagLatency | Test::TagBandwidth => {
                (Box::new(Tagged::new(origin, size, test.is_stream())?), false)
            }
            _ => (Box::new(Messages::new(origin, size, pace)?), false),
        });
    };
    if let Some(count) = blocks {
        let lists = Lists::new(origin, test, memory, count, size)?;
        let mapped = lists.key.is_mapped();
        return Ok((Box::new(lists), mapped));
    }
    let word = origin.region(memory, Pattern::zeros(8))?;
    let mapped = word.is_mapped();
    let workload: Box<dyn Workload> = match test {
        Test::PutLatency | Test::PutBandwidth => {
            Box::new(Puts::new(Slots::new(origin, memory, size, window, pace, mapped)?)?)
        }
        Test::GetLatency | Test::GetBandwidth => {
            let slots = Slots::new(origin, memory, size, window, pace, mapped)?;
            Box::new(Gets { expected: slots.pattern.bytes()?, slots })
        }
        Test::SignalLatency => Box::new(Signals::new(origin, memory, size)?),
        _ => {
            return Ok((
                Box::new(Atomics { test, key: word, value: 0 }),
                mapped && memory != Memory::Device,
            ));
        }
    };
    Ok((workload, mapped))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    OneByOne,
    Streamed,
}

/// A target's region cut into equal slots, and a local buffer for each. Operations take them in turn.
struct Slots {
    key: RemoteKey,
    size: usize,
    pace: Pace,
    /// What the region holds once every slot has been used.
    pattern: Pattern,
    buffers: Vec<Buffer>,
}

impl Slots {
    fn new(
        origin: &mut Origin,
        memory: Memory,
        size: usize,
        window: Option<usize>,
        pace: Pace,
        mapped: bool,
    ) -> Result<Self> {
        // A stream needs enough under way to fill a link. Anything else should stay in the cache.
        let span = if pace == Pace::Streamed && !mapped { 4 << 20 } else { 16 << 10 };
        let count = window.unwrap_or((span / size).clamp(1, 256));
        let pattern = Pattern { seed: 1, len: count * size };
        let buffers = (0..count).map(|_| origin.worker.context().buffer(size));
        let buffers = buffers.collect::<Result<_, _>>()?;
        Ok(Self { key: origin.region(memory, pattern)?, size, pace, pattern, buffers })
    }

    /// Calls `operate` with a buffer and its offset, `count` times.
    #[inline(always)]
    fn each(
        &mut self,
        count: u64,
        operate: impl Fn(&mut [u8], &RemoteKey, usize) -> rucx::Result<()>,
    ) -> Result<()> {
        for first in (0..count).step_by(self.buffers.len()) {
            for (slot, buffer) in self.buffers.iter_mut().take((count - first) as usize).enumerate()
            {
                operate(buffer, &self.key, slot * self.size)?;
            }
        }
        Ok(())
    }

    /// As `each`, for operations that own their buffer. One for each slot may be under way.
    fn each_owning(
        &mut self,
        count: u64,
        start: impl Fn(Buffer, &RemoteKey, usize) -> Result<Transfer>,
    ) -> Result<()> {
        let slots = self.buffers.len();
        let mut running = VecDeque::<(usize, Transfer)>::with_capacity(slots);
        for slot in (0..slots).cycle().take(count as usize) {
            let buffer = match running.pop_front_if(|(oldest, _)| *oldest == slot) {
                Some((_, transfer)) => transfer.wait(PATIENCE)?,
                None => std::mem::take(&mut self.buffers[slot]),
            };
            running.push_back((slot, start(buffer, &self.key, slot * self.size)?));
        }
        for (slot, transfer) in running {
            self.buffers[slot] = transfer.wait(PATIENCE)?;
        }
        Ok(())
    }

    /// Whether owned buffers pay: they spare a device the copy.
    fn prefers_owning(&self) -> bool {
        !self.key.is_mapped() && self.size > Endpoint::MAX_TRY_LEN
    }
}

/// Each round puts new bytes, and the target then checks every slot that was written.
struct Puts {
    slots: Slots,
    longest_batch: u64,
}

impl Puts {
    fn new(slots: Slots) -> Result<Self> {
        let mut puts = Self { slots, longest_batch: 0 };
        puts.refill().map(|()| puts)
    }

    fn refill(&mut self) -> Result<()> {
        let slots = &mut self.slots;
        (slots.pattern.seed, self.longest_batch) = (slots.pattern.seed + 1, 0);
        for (buffer, bytes) in
            slots.buffers.iter_mut().zip(slots.pattern.bytes()?.chunks(slots.size))
        {
            buffer.copy_from_slice(bytes);
        }
        Ok(())
    }
}

impl Workload for Puts {
    fn is_stream(&self) -> bool {
        self.slots.pace == Pace::Streamed
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        let (endpoint, slots) = (&origin.endpoint, &mut self.slots);
        self.longest_batch = self.longest_batch.max(count);
        match (slots.pace, slots.prefers_owning()) {
            (Pace::OneByOne, false) => {
                return slots.each(count, |data, key, at| {
                    endpoint.put(data, key, at, PATIENCE)?;
                    endpoint.flush(PATIENCE)
                });
            }
            (Pace::OneByOne, true) => {
                return slots.each_owning(count, |data, key, at| {
                    let transfer = endpoint.start_put(data, key, at)?;
                    Ok(endpoint.flush(PATIENCE).map(|()| transfer)?)
                });
            }
            (Pace::Streamed, false) => {
                slots.each(count, |data, key, at| endpoint.put(data, key, at, PATIENCE))?;
            }
            (Pace::Streamed, true) => {
                slots.each_owning(count, |data, key, at| Ok(endpoint.start_put(data, key, at)?))?;
            }
        }
        Ok(endpoint.flush(PATIENCE)?)
    }

    fn check_round(&mut self, origin: &mut Origin) -> Result<()> {
        let len = self.slots.pattern.len.min(self.longest_batch as usize * self.slots.size);
        origin.ask(Request::Check(Pattern { len, ..self.slots.pattern }), &[])?;
        self.refill()
    }
}

/// Each get of a batch has a buffer of its own, which is checked and then cleared.
struct Gets {
    slots: Slots,
    expected: Vec<u8>,
}

impl Workload for Gets {
    fn is_stream(&self) -> bool {
        self.slots.pace == Pace::Streamed
    }

    fn max_batch(&self) -> u64 {
        self.slots.buffers.len() as u64
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        let (endpoint, slots) = (&origin.endpoint, &mut self.slots);
        if slots.pace == Pace::Streamed && !slots.key.is_mapped() {
            slots.each_owning(count, |into, key, at| Ok(endpoint.start_get(into, key, at)?))
        } else if slots.prefers_owning() {
            slots.each_owning(count, |into, key, at| {
                let transfer = endpoint.start_get(into, key, at)?;
                Ok(endpoint.flush_local(PATIENCE).map(|()| transfer)?)
            })
        } else {
            slots.each(count, |into, key, at| endpoint.get(into, key, at, PATIENCE))
        }
    }

    fn check_batch(&mut self, count: u64) -> Result<()> {
        let expected = self.expected.chunks(self.slots.size).take(count as usize);
        for (buffer, expected) in self.slots.buffers.iter_mut().zip(expected) {
            protocol::compare("a get", buffer, expected)?;
            buffer.fill(0);
        }
        Ok(())
    }
}

/// Each raises one word by one, so every old value and the sum are known.
struct Atomics {
    test: Test,
    key: RemoteKey,
    value: u64,
}

impl Atomics {
    #[inline(always)]
    fn fetch_each(
        &self,
        endpoint: &Endpoint,
        count: u64,
        op: impl Fn(u64) -> AtomicOp<u64>,
    ) -> Result<()> {
        for expected in self.value..self.value + count {
            let old = endpoint.fetch(op(expected), &self.key, 0, PATIENCE)?;
            if old != expected {
                return Err(Stop::Failed(format!("wrong result: fetched {old}, not {expected}")));
            }
        }
        Ok(())
    }
}

impl Workload for Atomics {
    fn is_stream(&self) -> bool {
        self.test == Test::AddBandwidth
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        let endpoint = &origin.endpoint;
        match self.test {
            Test::FetchAddLatency => self.fetch_each(endpoint, count, |_| AtomicOp::Add(1))?,
            Test::CompareSwapLatency => self.fetch_each(endpoint, count, |expected| {
                AtomicOp::CompareSwap { expected, new: expected + 1 }
            })?,
            _ => {
                for _ in 0..count {
                    endpoint.atomic(AtomicOp::Add(1u64), &self.key, 0, PATIENCE)?;
                }
                endpoint.flush(PATIENCE)?;
            }
        }
        self.value += count;
        Ok(())
    }

    fn check_round(&mut self, origin: &mut Origin) -> Result<()> {
        origin.expect(Request::Word, self.value)
    }
}

/// Two payloads take turns, so that a flag that overtook its data would show.
struct Signals {
    key: RemoteKey,
    landing: Region,
    payloads: [Vec<u8>; 2],
    sent: u64,
}

impl Signals {
    fn new(origin: &mut Origin, memory: Memory, len: usize) -> Result<Self> {
        let blank = Pattern::zeros(SIGNAL_DATA + len);
        let key = origin.region(memory, blank)?;
        let landing = protocol::make_region(&origin.worker, memory, blank)?;
        origin.ask(Request::Reflect, landing.key())?;
        let payloads = [Pattern { seed: 1, len }.bytes()?, Pattern { seed: 2, len }.bytes()?];
        Ok(Self { key, landing, payloads, sent: 0 })
    }

    fn last_payload(&self) -> &[u8] {
        &self.payloads[self.sent as usize % 2]
    }
}

impl Workload for Signals {
    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        for _ in 0..count {
            self.sent += 1;
            let (data, signal) = (self.last_payload(), Signal::set(self.sent, &self.key, 0));
            origin.endpoint.put_signal(data, &self.key, SIGNAL_DATA, signal, PATIENCE)?;
            origin
                .wait_until(|| self.landing.load::<u64>(0).is_ok_and(|flag| flag == self.sent))?;
        }
        Ok(())
    }

    fn check_batch(&mut self, _: u64) -> Result<()> {
        protocol::compare_region(&self.landing, SIGNAL_DATA, self.last_payload())
    }
}

/// Whoever gets a message compares it with the payload, and counts it.
struct Messages {
    pace: Pace,
    payload: Vec<u8>,
    echoes: Tally,
    sent: u64,
}

impl Messages {
    fn new(origin: &mut Origin, len: usize, pace: Pace) -> Result<Self> {
        let pattern = Pattern { seed: 1, len };
        let payload = pattern.bytes()?;
        let echoes = Tally::start(&origin.worker, payload.clone());
        if pace == Pace::Streamed {
            origin.ask(Request::Expect(pattern), &[])?;
        }
        Ok(Self { pace, payload, echoes, sent: 0 })
    }
}

impl Workload for Messages {
    fn is_stream(&self) -> bool {
        self.pace == Pace::Streamed
    }

    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        if self.pace == Pace::Streamed {
            for _ in 0..count {
                origin.endpoint.send(COUNTED, &[], &self.payload, PATIENCE)?;
            }
            self.sent += count;
            return Ok(origin.endpoint.flush(PATIENCE)?);
        }
        for _ in 0..count {
            origin.endpoint.send(ECHO, &[], &self.payload, PATIENCE)?;
            self.sent += 1;
            origin.wait_until(|| self.echoes.arrived() >= self.sent)?;
        }
        Ok(())
    }

    fn check_round(&mut self, origin: &mut Origin) -> Result<()> {
        if self.pace == Pace::Streamed {
            return origin.expect(Request::Count, self.sent);
        }
        match self.echoes.checked()? {
            echoes if echoes == self.sent => Ok(()),
            echoes => Err(Stop::Failed(format!("wrong result: {echoes} echoes of {}", self.sent))),
        }
    }
}

struct Flushes;

impl Workload for Flushes {
    fn run(&mut self, origin: &mut Origin, count: u64) -> Result<()> {
        Ok((0..count).try_for_each(|_| origin.endpoint.flush(PATIENCE))?)
    }
}

#[test]
fn a_wrong_byte_at_the_target_fails_every_test_of_a_region() {
    use Test::*;

    let worker = rucx::Config::default().transports("self").open().unwrap().worker().unwrap();
    let tests = [PutLatency, PutBandwidth, GetLatency, GetBandwidth, FetchAddLatency, AddBandwidth];
    let lists = [(PutBandwidth, Some(3)), (GetLatency, Some(3))];
    for (test, blocks) in tests.map(|test| (test, None)).into_iter().chain(lists) {
        let target = super::target::Target::new(&worker);
        let origin = &mut Origin::connect(&worker, worker.address(), Some(target)).unwrap();
        let case = Case { test, size: 8, memory: Some(Memory::Heap), window: None, blocks };
        let (mut workload, _) = prepare(origin, &case).unwrap();
        let damage = |origin: &Origin| {
            let region = origin.local.as_ref().unwrap().region();
            region.store(3, region.load::<u8>(3).unwrap() + 1).unwrap();
        };
        damage(origin);
        let checked = workload.run(origin, 2).and_then(|()| {
            damage(origin);
            workload.check_batch(2)?;
            workload.check_round(origin)
        });
        assert!(matches!(&checked, Err(Stop::Failed(why)) if why.contains("wrong")), "{case}");
    }
}
