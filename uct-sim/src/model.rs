//! How a lane behaves.

use std::time::Duration;

use uct_core::{AtomicKind, AtomicSet, Capabilities, MIN_MESSAGE, RECORD_ALIGN, Width};

use crate::{Fault, Lie};

/// The order in which a device runs and completes the puts, gets and atomics of one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Order {
    /// As posted, and one at a time.
    Strict,
    /// As posted, except that a put or an atomic may take effect before an earlier get has read.
    WritesPassReads,
    /// In any order that the [jitter](Model::jitter) gives.
    Any,
}

/// The behaviour of one lane: its speed, limits, style of completion and random faults.
///
/// Each constructor models how a kind of hardware completes operations. Its times are plausible,
/// not measured.
#[derive(Clone, Debug)]
#[must_use]
pub struct Model {
    pub(crate) name: String,
    pub(crate) capabilities: Capabilities,
    pub(crate) latency: u64,
    pub(crate) jitter: u64,
    pub(crate) gap: u64,
    pub(crate) connect_time: u64,
    pub(crate) drain_time: u64,
    pub(crate) detection_time: u64,
    pub(crate) visibility_delay: u64,
    pub(crate) queue_depth: usize,
    pub(crate) poll_limit: usize,
    pub(crate) order: Order,
    pub(crate) maps_memory: bool,
    pub(crate) has_fence: bool,
    pub(crate) has_pending_queue: bool,
    pub(crate) has_send_queue: bool,
    pub(crate) has_lookouts: bool,
    pub(crate) batches: bool,
    pub(crate) delivers_parts: bool,
    pub(crate) answers_at_once: bool,
    pub(crate) odds: [f64; Fault::COUNT],
    pub(crate) lie: Option<Lie>,
}

/// Virtual time is counted in nanoseconds, and stops short of where sums could overflow.
pub(crate) fn nanos(time: Duration) -> u64 {
    time.as_nanos().min(1 << 58) as u64
}

impl Model {
    fn base(name: &str, latency_ns: u64, gigabytes_per_second: u64) -> Self {
        let mut capabilities = Capabilities::default();
        capabilities.latency = Duration::from_nanos(latency_ns);
        capabilities.bandwidth = gigabytes_per_second * 1_000_000_000;
        Self {
            name: name.to_owned(),
            capabilities,
            latency: latency_ns,
            jitter: 0,
            gap: latency_ns / 20,
            connect_time: 0,
            drain_time: 0,
            detection_time: 100_000,
            visibility_delay: 0,
            queue_depth: 64,
            poll_limit: 64,
            order: Order::Strict,
            maps_memory: false,
            has_fence: false,
            has_pending_queue: true,
            has_send_queue: false,
            has_lookouts: false,
            batches: false,
            delivers_parts: false,
            answers_at_once: false,
            odds: [0.0; Fault::COUNT],
            lie: None,
        }
    }

    /// Shared memory. Allocated regions are mapped, so operations on them are done when the call
    /// returns and a flush is a barrier. Other memory is reached by messages, whose
    /// acknowledgements the transport carries.
    pub fn mm() -> Self {
        Self::base("mm", 100, 10)
            .maps_memory(true)
            .messages(8192)
            .carries_acknowledgements(true)
            .answers_at_once(true)
    }

    /// As [`mm`](Self::mm), with rings that the caller writes records to, through windows.
    pub fn shm() -> Self {
        Self::mm().named("shm").windows(1024).lookouts(true)
    }

    /// Cray uGNI RDMA: puts, gets and 64-bit atomics that complete out of order, each once it is
    /// visible. A flush waits for a group's outstanding count to reach zero. It has no messages and
    /// no fence.
    pub fn ugni_rdma() -> Self {
        let wide = |set: AtomicSet, &kind| set.with(kind, Width::U64);
        Self::base("ugni_rdma", 900, 8)
            .rma(64, 2048)
            .zero_copy(1024, 1 << 30)
            .atomics(AtomicKind::ALL.iter().fold(AtomicSet::NONE, wide))
            .order(Order::Any)
            .jitter(Duration::from_nanos(600))
            .drain_time(Duration::from_micros(5))
    }

    /// Cray uGNI SMSG: short messages only, limited by a few credits.
    pub fn ugni_smsg() -> Self {
        Self::base("ugni_smsg", 1200, 2)
            .messages(1024)
            .queue_depth(8)
            .connect_time(Duration::from_micros(10))
    }

    /// CUDA copy: puts and gets on one stream, completed by an in-order queue of events. It has no
    /// messages and no atomics.
    pub fn cuda_copy() -> Self {
        Self::base("cuda_copy", 4000, 20)
            .rma(0, 256)
            .zero_copy(64, 1 << 30)
            .fence(true)
            .drain_time(Duration::from_micros(20))
    }

    /// An InfiniBand reliable connection: a slow handshake, then messages and RMA that complete in
    /// order. A write completes before it is visible, so a remote flush posts a read behind it. The
    /// device has 64-bit add and compare-swap.
    pub fn rc() -> Self {
        let atomics = AtomicSet::NONE
            .with(AtomicKind::Add, Width::U64)
            .with(AtomicKind::CompareSwap, Width::U64);
        Self::base("rc", 1000, 12)
            .messages(4096)
            .rma(128, 4096)
            .zero_copy(2048, 1 << 30)
            .atomics(atomics)
            .order(Order::WritesPassReads)
            .fence(true)
            .visibility_delay(Duration::from_nanos(1500))
            .connect_time(Duration::from_micros(20))
            .drain_time(Duration::from_micros(10))
    }

    /// A byte stream such as TCP: large messages only, sent in batches and delivered in parts.
    pub fn stream() -> Self {
        Self::base("stream", 10_000, 3)
            .messages(1 << 20)
            .batches(true)
            .delivers_parts(true)
            .connect_time(Duration::from_micros(30))
    }

    /// Messages from a worker to itself, which take no time.
    pub fn loopback() -> Self {
        let mut model = Self::base("loopback", 0, 0)
            .messages(8192)
            .carries_acknowledgements(true)
            .answers_at_once(true);
        model.capabilities.loopback = true;
        model
    }

    /// Whether the core may [bypass](Capabilities::bypassable) it, if it is a loopback.
    #[doc(hidden)]
    pub fn bypassable(mut self, is: bool) -> Self {
        self.capabilities.bypassable = is && self.capabilities.loopback;
        self
    }

    /// Names the transport. Lanes of one name are devices of one transport.
    pub fn named(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    /// The one-way time of a small operation. The core ranks lanes by it.
    pub fn latency(mut self, time: Duration) -> Self {
        self.capabilities.latency = time;
        self.latency = nanos(time);
        self
    }

    /// The most that is added, at random, to each one-way trip. It reorders whatever may be.
    pub fn jitter(mut self, time: Duration) -> Self {
        self.jitter = nanos(time);
        self
    }

    /// The bytes per second that a port sends, over all its connections. Zero is no limit.
    pub fn bandwidth(mut self, bytes_per_second: u64) -> Self {
        self.capabilities.bandwidth = bytes_per_second;
        self
    }

    /// How long a port is busy with each thing it sends, apart from the bytes.
    pub fn gap(mut self, time: Duration) -> Self {
        self.gap = nanos(time);
        self
    }

    /// How many messages, how many replies and how many RMA operations a connection takes before it
    /// answers "full". It is at least one.
    pub fn queue_depth(mut self, depth: usize) -> Self {
        self.queue_depth = depth.max(1);
        self
    }

    /// Has the transport say that it keeps gets in order, unless its [`Order`] is `Any`. Set that first.
    pub fn orders_gets(mut self, does: bool) -> Self {
        self.capabilities.orders_gets = does && self.order != Order::Any;
        self
    }

    /// The most arrivals that one `progress` handles. It is at least one.
    pub fn poll_limit(mut self, arrivals: usize) -> Self {
        self.poll_limit = arrivals.max(1);
        self
    }

    /// How long a connection is in progress. With zero it is ready at once.
    pub fn connect_time(mut self, time: Duration) -> Self {
        self.connect_time = nanos(time);
        self
    }

    /// How long the device goes on with the RMA that is in flight after a disconnect.
    pub fn drain_time(mut self, time: Duration) -> Self {
        self.drain_time = nanos(time);
        self
    }

    /// How long it takes to notice that a peer has crashed.
    pub fn detection_time(mut self, time: Duration) -> Self {
        self.detection_time = nanos(time);
        self
    }

    /// How long a put, or an atomic that fetches nothing, stays invisible after it has reached the
    /// target's device. Unless this is zero, its completion doesn't wait for that.
    pub fn visibility_delay(mut self, time: Duration) -> Self {
        self.visibility_delay = nanos(time);
        self
    }

    /// Offers messages of up to `max` bytes, raised to [`MIN_MESSAGE`]; or none, with zero.
    pub fn messages(mut self, max: usize) -> Self {
        self.capabilities.max_message = if max == 0 { 0 } else { max.max(MIN_MESSAGE) };
        self
    }

    /// Beside messages, offers windows for records of up to `max_record` bytes, raised to a valid
    /// limit; or none, with zero. After some commits the peer polls for a while, and needs no more. Most
    /// longer payloads are copied to memory that the peer reads, and take no time.
    pub fn windows(mut self, max_record: usize) -> Self {
        let valid = max_record.max(MIN_MESSAGE + 1).next_multiple_of(RECORD_ALIGN);
        self.capabilities.max_record = if max_record == 0 { 0 } else { valid };
        self
    }

    /// Lets a worker [watch](uct_core::Transport::watch) the lane in place of polling it, if all its lanes do.
    /// With windows, the core then reads most records and acknowledgements itself.
    pub fn lookouts(mut self, has_them: bool) -> Self {
        self.has_lookouts = has_them;
        self
    }

    /// Offers short and buffered RMA up to these sizes. `max_buffered` is raised to 8; with zero
    /// there is no RMA at all.
    pub fn rma(mut self, max_short: usize, max_buffered: usize) -> Self {
        self.capabilities.max_buffered = if max_buffered == 0 { 0 } else { max_buffered.max(8) };
        self.capabilities.max_short = max_short.min(self.capabilities.max_buffered);
        self
    }

    /// Offers zero-copy RMA, best from `min` bytes and possible up to `max`. A put's source is read
    /// as late as it can be.
    pub fn zero_copy(mut self, min: usize, max: usize) -> Self {
        self.capabilities.min_zero_copy = min;
        self.capabilities.max_zero_copy = max;
        self
    }

    /// Offers atomics at the device, among them 64-bit compare-swap unless the set is empty. As on
    /// real hardware, they aren't atomic with the CPU's or another device's.
    pub fn atomics(mut self, set: AtomicSet) -> Self {
        let complete = set.with(AtomicKind::CompareSwap, Width::U64);
        self.capabilities.atomics = if set == AtomicSet::NONE { set } else { complete };
        self
    }

    /// The order of a connection's RMA.
    pub fn order(mut self, order: Order) -> Self {
        self.order = order;
        self
    }

    /// Whether the device has a fence. Without one the core waits for a flush.
    pub fn fence(mut self, offered: bool) -> Self {
        self.has_fence = offered;
        self
    }

    /// Whether the domain allocates memory that peers map.
    pub fn maps_memory(mut self, maps: bool) -> Self {
        self.maps_memory = maps;
        self
    }

    /// Whether the transport carries acknowledgements. They may overtake replies.
    pub fn carries_acknowledgements(mut self, carries: bool) -> Self {
        self.capabilities.carries_acknowledgements = carries;
        self
    }

    /// Whether the core should connect further devices only for a long transfer.
    pub fn costly_connections(mut self, are_costly: bool) -> Self {
        self.capabilities.costly_connections = are_costly;
        self
    }

    /// Whether `pending_add` queues a route. Otherwise it always answers "retry now".
    pub fn pending_queue(mut self, offered: bool) -> Self {
        self.has_pending_queue = offered;
        self
    }

    /// Whether posts and replies are held back for as long as the contract allows.
    pub fn batches(mut self, batches: bool) -> Self {
        self.batches = batches;
        self
    }

    /// Whether a message or reply hasn't [left](uct_core::Transport::has_left) until the port has sent
    /// it. Otherwise it has once it is pushed.
    pub fn send_queue(mut self, queues: bool) -> Self {
        self.has_send_queue = queues;
        self
    }

    /// Whether large messages and replies are delivered in parts of random size.
    pub fn delivers_parts(mut self, delivers: bool) -> Self {
        self.delivers_parts = delivers;
        self
    }

    /// Whether whole messages are reported by `message_with_answer`, as shared memory does.
    pub fn answers_at_once(mut self, answers: bool) -> Self {
        self.answers_at_once = answers;
        self
    }

    /// Makes a fault strike with this probability, at each of its chances on every port.
    pub fn fault(mut self, fault: Fault, probability: f64) -> Self {
        self.odds[fault as usize] = probability;
        self
    }

    /// Makes the transport break its contract.
    pub fn lie(mut self, lie: Lie) -> Self {
        self.lie = Some(lie);
        self
    }

    /// What the transport says that it can do.
    pub fn capabilities(&self) -> Capabilities {
        let mut capabilities = self.capabilities.clone();
        if capabilities.max_buffered == 0 {
            capabilities.min_zero_copy = 0;
            capabilities.max_zero_copy = 0;
            capabilities.atomics = AtomicSet::NONE;
        }
        if capabilities.max_message == 0 {
            capabilities.carries_acknowledgements = false;
            capabilities.max_record = 0;
        }
        capabilities
    }

    /// How long `len` bytes take to leave a port.
    pub(crate) fn transfer_time(&self, len: usize) -> u64 {
        let time = (len as u64).saturating_mul(1_000_000_000);
        time.checked_div(self.capabilities.bandwidth).unwrap_or(0)
    }
}
