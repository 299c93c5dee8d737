//! A port, and what trying it out showed.

use std::{
    thread,
    time::{Duration, Instant},
};

use uct_core::{Error, ErrorKind, Result, View, os};

use crate::{
    ibv::{
        Chain, Completion, CompletionQueue, Connection, MAX_INLINE, Operation, Payload, Pinned,
        QueuePair, Receives, Request, Segment, Shape, SharedReceiveQueue,
    },
    policy,
    port::Port,
    sizing, sys,
    wire::{Address, Contact, NUMBER_MASK, PairInfo, PortAddress},
};

/// The most reads and atomics in flight on a queue pair. Each takes memory in the target's adapter.
const MAX_READS: i32 = 16;

/// The byte order in which an adapter hands back an atomic's old value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AtomicReplies {
    Native,
    Swapped,
}

/// A port that has reliable connections, and what its device can do.
pub(crate) struct Adapter {
    pub(crate) port: Port,
    pub(crate) limits: sys::ibv_device_attr,
    /// The inline limit to ask for, and the one that this yields.
    pub(crate) inline_asked: u32,
    pub(crate) inline: usize,
    /// How many buffers a shared receive queue can hold, if the device has those.
    pub(crate) shared_buffers: Option<u32>,
    pub(crate) may_reorder_writes: bool,
    /// Whether the device can hold a request back itself.
    pub(crate) has_fence: bool,
    /// `None` if the device has no atomics, or none that treat a word as the processor does.
    pub(crate) atomics: Option<AtomicReplies>,
    /// What peers read to flush and probe. A user's region may be write-only, or gone.
    flush_word: Pinned,
    /// Where results go that nobody wants.
    sink: Pinned,
}

impl Adapter {
    /// Tries a port out, by making a queue pair that talks to itself.
    pub(crate) fn new(port: Port) -> Result<Self> {
        let device = &port.device;
        let limits = device.attributes()?;
        if limits.max_qp_rd_atom < 1 || limits.max_qp_init_rd_atom < 1 {
            return Err(Error::new(ErrorKind::Unsupported, format!("{port} has no RDMA reads")));
        }
        let flush_word = Pinned::new(device, 8, sys::IBV_ACCESS_REMOTE_READ)?;
        let sink = Pinned::new(device, 8, sys::IBV_ACCESS_LOCAL_WRITE)?;
        let shared_buffers =
            Some(sizing::MAX_BUFFERS.min(limits.max_srq_wr as u32)).filter(|&count| {
                port.config.shared_receives
                    && limits.max_srq > 0
                    && count >= sizing::FIRST_BUFFERS
                    && SharedReceiveQueue::new(device, count, 0).is_ok()
            });

        let queue = CompletionQueue::new(device, 2, 0)?;
        let create = |inline| {
            let shape = Shape {
                service: sys::IBV_QPT_RC,
                depth: sizing::depth(0),
                inline,
                sent: queue.clone(),
                received: queue.clone(),
                receives: Receives::Own(1),
                owner: 0,
            };
            QueuePair::new(shape).map(|pair| (inline, pair))
        };
        // No call tells the inline limit: creation fails if more is asked for.
        let found = sizing::INLINE_LIMITS.into_iter().find_map(|inline| create(inline).ok());
        let (inline_asked, pair) = found.map_or_else(|| create(0), Ok)?;

        let inline = pair.inline.min(MAX_INLINE);
        let mut adapter = Self {
            may_reorder_writes: port.may_reorder_writes(limits.vendor_id),
            has_fence: policy::has_fence(limits.vendor_id),
            port,
            limits,
            inline_asked,
            inline,
            shared_buffers,
            atomics: None,
            flush_word,
            sink,
        };
        if limits.atomic_cap != sys::IBV_ATOMIC_NONE {
            match adapter.try_atomic(&pair, &queue) {
                Ok(replies) => adapter.atomics = Some(replies),
                Err(error) => tracing::warn!("not using the atomics of {}: {error}", adapter.port),
            }
        }
        Ok(adapter)
    }

    /// What the port is, and what of it is used.
    pub(crate) fn summary(&self) -> String {
        let (vendor, part) = (self.limits.vendor_id, self.limits.vendor_part_id);
        let mut facts = vec![
            self.port.summary(),
            format!("vendor {vendor:#x}, part {part}, firmware {:?}", self.port.firmware()),
            format!("{} B inline", self.inline),
        ];
        let oddities = [
            (self.shared_buffers.is_none(), "no shared receive queue"),
            (self.atomics.is_none(), "no atomics"),
            (self.may_reorder_writes, "a read at each fence"),
            (!self.has_fence, "fences wait on the host"),
        ];
        facts.extend(oddities.iter().filter(|it| it.0).map(|it| it.1.to_owned()));
        facts.join("; ")
    }

    /// Adds one to a word whose bytes all differ, and sees what comes back.
    fn try_atomic(&self, pair: &QueuePair, queue: &CompletionQueue) -> Result<AtomicReplies> {
        const BEFORE: u64 = 0x0102_0304_0506_0708;
        let access = sys::IBV_ACCESS_LOCAL_WRITE
            | sys::IBV_ACCESS_REMOTE_READ
            | sys::IBV_ACCESS_REMOTE_ATOMIC;
        let words = Pinned::new(&self.port.device, 24, access)?;
        words.memory(0, 8).copy_from(View::from(&BEFORE.to_ne_bytes()[..]));
        pair.attach_reliable(self.port.attachment, access)?;
        let info = self.info(pair, 1)?;
        self.connect(pair, &self.port.address, &info, &info)?;

        let at = words.remote();
        let mut chain = Chain::new();
        let steps = [(Operation::FetchAdd { at, add: 1 }, 8), (Operation::Read(at), 16)];
        for (operation, offset) in steps {
            let payload = Payload::Registered(words.segment(offset, 8));
            chain.push(Request { id: 0, operation, payload, flags: sys::IBV_SEND_SIGNALED });
            chain.post(pair)?;
            self.await_completion(queue)?;
        }
        let word = |offset| words.memory(offset, 8).view().to_array().map(u64::from_ne_bytes);
        match (word(8), word(16) == Some(BEFORE + 1)) {
            (Some(BEFORE), true) => Ok(AtomicReplies::Native),
            (Some(old), true) if old.swap_bytes() == BEFORE => Ok(AtomicReplies::Swapped),
            _ => Err(Error::new(ErrorKind::Unsupported, "they use another byte order")),
        }
    }

    /// Waits for the one request that is out, which the device ends with no help from a peer.
    pub(crate) fn await_completion(&self, queue: &CompletionQueue) -> Result<()> {
        let start = Instant::now();
        let mut done = [Completion::EMPTY];
        while queue.poll(&mut done)? == 0 {
            match start.elapsed() {
                waited if waited < Duration::from_micros(200) => std::hint::spin_loop(),
                waited if waited < self.port.config.timeout => thread::sleep(waited / 4),
                _ => return Err(Error::new(ErrorKind::TimedOut, format!("{} hangs", self.port))),
            }
        }
        done[0].result().map_err(|status| {
            Error::new(ErrorKind::Io, format!("a request failed on {} ({status})", self.port))
        })
    }

    /// What to tell the peer about a new queue pair.
    pub(crate) fn info(&self, pair: &QueuePair, window: u16) -> Result<PairInfo> {
        Ok(PairInfo {
            number: pair.number,
            // Random, so that late packets for an earlier holder of the number don't fit.
            first_packet: u32::from_ne_bytes(os::random()?) & NUMBER_MASK,
            mtu: self.port.attributes.active_mtu as u8,
            reads: self.limits.max_qp_rd_atom.min(MAX_READS) as u8,
            window,
            may_reorder_writes: self.may_reorder_writes,
            flush_word: self.flush_word.remote(),
        })
    }

    /// Connects an attached queue pair to a peer's. This may block.
    pub(crate) fn connect(
        &self,
        pair: &QueuePair,
        peer: &PortAddress,
        ours: &PairInfo,
        theirs: &PairInfo,
    ) -> Result<()> {
        // Drivers round this up to a power of two, and more than the peer serves fails the pair.
        let reads_out = 1 << self.limits.max_qp_init_rd_atom.min(theirs.reads.into()).ilog2();
        pair.connect(&Connection {
            path: self.port.path_to(peer),
            mtu: ours.mtu.min(theirs.mtu).into(),
            peer_number: theirs.number,
            first_packet_out: ours.first_packet,
            first_packet_in: theirs.first_packet,
            reads_out,
            reads_in: ours.reads,
            timeout_exponent: self.port.config.retransmit_exponent(),
        })
    }

    /// The address of a worker on this port.
    pub(crate) fn address(&self, contact: Contact, worker: u64) -> Address {
        let name = crc32fast::hash(self.port.name.as_bytes());
        Address { contact, worker, name, gigabits: (self.port.bandwidth() / 125_000_000) as u16 }
    }

    /// Eight bytes that the device may overwrite at any time.
    #[inline]
    pub(crate) fn sink(&self) -> Segment {
        self.sink.segment(0, 8)
    }

    /// The `IBV_ACCESS_` flag that allows atomics, if this device has them.
    pub(crate) fn atomic_access(&self) -> u32 {
        if self.atomics.is_some() { sys::IBV_ACCESS_REMOTE_ATOMIC } else { 0 }
    }
}

#[cfg(test)]
impl Adapter {
    /// The first port of `TEST_RC_PORTS`, or else the first that works.
    pub(crate) fn for_tests(mut config: crate::Config) -> std::sync::Arc<Self> {
        if let Ok(ports) = std::env::var("TEST_RC_PORTS") {
            config = config.devices(ports.split(','));
        }
        let port = crate::port::open_all(&config).into_iter().flatten().flatten().next();
        Self::new(port.expect("this test needs an RDMA device")).unwrap().into()
    }
}
