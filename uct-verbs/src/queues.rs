//! What a worker shares with its domain's thread: the queues that new connections join, and notices.

use std::{
    mem::discriminant,
    sync::{
        Arc,
        atomic::{AtomicU8, AtomicU32, Ordering},
    },
};

use parking_lot::Mutex;
use uct_core::{Alarm, ConnId, Error, ErrorKind, Result, internal::Mailbox, os};

use crate::{
    adapter::Adapter,
    ibv::{CompletionQueue, QueuePair, ReceiveQueue, Receives, Shape, SharedReceiveQueue},
    manager::Dial,
    pool::{Pool, ReceiveBuffers},
    sizing::{
        self, BUFFER_CHUNK, FIRST_BUFFERS, OWN_WINDOW, RECEIVE_SIZE, SEND_ENTRIES, SHARED_WINDOW,
        STEADY_BUFFERS,
    },
    sys,
    wire::{HangupReason, PairInfo, PortAddress},
};

/// The size of the completion queue when each connection brings its own receive buffers.
const OWN_ENTRIES: u32 = 32_767;
/// The most queue pairs of one worker.
const MAX_PAIRS: u32 = 65_536;

/// One worker's queues and notices.
pub(crate) struct InterfaceQueues {
    pub(crate) id: u64,
    pub(crate) adapter: Arc<Adapter>,
    pub(crate) completions: Arc<CompletionQueue>,
    /// The size of the completion queue.
    pub(crate) entries: u32,
    /// The messages that each peer may have in flight.
    pub(crate) window: u16,
    /// Held by the thread from connecting a queue pair until the worker has its notice.
    pub(crate) connecting: Mutex<()>,
    receives: Receives,
    pairs: Arc<AtomicU32>,
    max_pairs: u32,
    /// `None` once the worker has gone.
    notices: Mailbox<Option<Vec<Notice>>>,
}

/// Names one dial of a worker. The serial number tells the uses of a connection's id apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DialId(pub(crate) ConnId, pub(crate) u64);

/// What the domain's thread tells a worker. `number` is that of a queue pair.
pub(crate) enum Notice {
    /// A queue pair is connected: for one of our dials, or else for a peer, whose puts and gets are
    /// being served already.
    Opened {
        dial: Option<DialId>,
        rc: Box<ReliablePair>,
        session: u64,
        peer: PortAddress,
        info: PairInfo,
    },
    /// A dial may use a queue pair that the peer made.
    Joined {
        dial: Dial,
        number: u32,
        session: u64,
    },
    /// A dial came to nothing.
    Unconnected {
        dial: DialId,
        error: Error,
    },
    Hangup {
        number: u32,
        session: u64,
        why: HangupReason,
    },
    PairFailed {
        number: u32,
        what: String,
    },
    PairDrained {
        number: u32,
    },
    /// Every connection is lost, and none will work again.
    Broken(Error),
    /// Time has passed. It comes regularly while the worker has connections.
    Tick,
}

/// A reliable queue pair that counts against its worker's limit.
pub(crate) struct ReliablePair {
    /// Its own receive buffers, on a device that can't share them.
    pub(crate) receives: Option<ReceiveBuffers>,
    pub(crate) pair: Arc<QueuePair>,
    pub(crate) depth: u32,
    pub(crate) sharing: Sharing,
    _slot: PairSlot,
}

/// Decides, at a queue pair's origin, between the peer that joins it and the worker that closes it.
#[derive(Clone, Default)]
pub(crate) struct Sharing(Arc<AtomicU8>);

impl Sharing {
    /// Returns whether the peer may use the queue pair.
    pub(crate) fn join(&self) -> bool {
        self.settle(1)
    }

    /// Returns whether the peer doesn't use the queue pair, and never will.
    pub(crate) fn close(&self) -> bool {
        self.settle(2)
    }

    fn settle(&self, wanted: u8) -> bool {
        // Relaxed: the outcome guards no other memory.
        let first = self.0.compare_exchange(0, wanted, Ordering::Relaxed, Ordering::Relaxed);
        first.is_ok() || first == Err(wanted)
    }
}

struct PairSlot(Arc<AtomicU32>);

impl Drop for PairSlot {
    fn drop(&mut self) {
        // Relaxed, here and below: the count guards no other memory.
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl InterfaceQueues {
    /// The queues, and the buffers of the shared receive queue if there is one. Those grow past
    /// their steady number only within `spare` bytes.
    pub(crate) fn new(
        adapter: &Arc<Adapter>,
        spare: usize,
        alarm: Alarm,
    ) -> Result<(Arc<Self>, Option<ReceiveBuffers>)> {
        let (device, id) = (&adapter.port.device, u64::from_ne_bytes(os::random()?));
        let (receives, window, entries, max_pairs, buffers);
        if let Some(most) = adapter.shared_buffers {
            let most =
                (spare / RECEIVE_SIZE).max(STEADY_BUFFERS as usize).min(most as usize) as u32;
            let queue = SharedReceiveQueue::new(device, most, id)?;
            let pool = Pool::new(device, RECEIVE_SIZE, BUFFER_CHUNK, most)?;
            buffers = Some(ReceiveBuffers::new(
                ReceiveQueue::Shared(queue.clone()),
                pool,
                FIRST_BUFFERS,
            )?);
            (receives, window) = (Receives::Shared(queue), SHARED_WINDOW);
            (entries, max_pairs) = (SEND_ENTRIES + most, MAX_PAIRS);
        } else {
            let each = sizing::buffers_per_peer(OWN_WINDOW);
            (receives, window, buffers) = (Receives::Own(each), OWN_WINDOW, None);
            entries = (adapter.limits.max_cqe as u32).clamp(SEND_ENTRIES + each, OWN_ENTRIES);
            max_pairs = (entries - SEND_ENTRIES) / each;
        }
        let queues = Self {
            id,
            adapter: adapter.clone(),
            completions: CompletionQueue::new(device, entries, id)?,
            entries,
            window,
            connecting: Mutex::new(()),
            receives,
            pairs: Arc::default(),
            max_pairs,
            notices: Mailbox::new(Some(Vec::new()), alarm),
        };
        Ok((Arc::new(queues), buffers))
    }

    pub(crate) fn has_pairs(&self) -> bool {
        self.pairs.load(Ordering::Relaxed) > 0
    }

    /// A queue pair that is ready to be connected.
    pub(crate) fn new_pair(&self) -> Result<Box<ReliablePair>> {
        let (adapter, port) = (&self.adapter, &self.adapter.port);
        let taken = self.pairs.fetch_add(1, Ordering::Relaxed);
        let _slot = PairSlot(self.pairs.clone());
        if taken >= self.max_pairs {
            let message = format!("a worker can have {} queue pairs on {port}", self.max_pairs);
            return Err(Error::new(ErrorKind::LimitExceeded, message));
        }
        let depth = sizing::depth(taken);
        let pair = QueuePair::new(Shape {
            service: sys::IBV_QPT_RC,
            depth,
            inline: adapter.inline_asked,
            sent: self.completions.clone(),
            received: self.completions.clone(),
            receives: self.receives.clone(),
            owner: self.id,
        })?;
        let access = sys::IBV_ACCESS_REMOTE_READ | sys::IBV_ACCESS_REMOTE_WRITE;
        pair.attach_reliable(port.attachment, access | adapter.atomic_access())?;
        let receives = match self.receives {
            Receives::Shared(_) => None,
            Receives::Own(count) => {
                let pool = Pool::new(&port.device, RECEIVE_SIZE, count, count)?;
                Some(ReceiveBuffers::new(ReceiveQueue::Own(pair.clone()), pool, count)?)
            }
        };
        Ok(Box::new(ReliablePair { receives, pair, depth, sharing: Sharing::default(), _slot }))
    }

    /// Leaves a notice and wakes the worker. Returns whether the worker is still there.
    pub(crate) fn post(&self, new: Notice) -> bool {
        self.notices.post(|waiting| {
            let Some(notices) = waiting else { return false };
            // What repeats doesn't pile up for a worker that never looks: the latest stands for all.
            if matches!(new, Notice::Tick | Notice::Broken(_)) {
                notices.retain(|old| discriminant(old) != discriminant(&new));
            }
            notices.push(new);
            true
        })
    }

    /// Takes back a connection that the worker hasn't seen yet.
    pub(crate) fn recall(&self, wanted: u64) -> Option<Notice> {
        let mut waiting = self.notices.lock();
        let notices = waiting.as_mut()?;
        let is_it = |old: &Notice| matches!(old, Notice::Opened { dial: None, session, .. } if *session == wanted);
        Some(notices.remove(notices.iter().rposition(is_it)?))
    }

    #[inline]
    pub(crate) fn has_notices(&self) -> bool {
        self.notices.has_mail()
    }

    pub(crate) fn collect(&self) -> Vec<Notice> {
        self.notices.collect().as_mut().map(std::mem::take).unwrap_or_default()
    }

    /// Collects the notices for the last time.
    pub(crate) fn close(&self) -> Vec<Notice> {
        self.notices.lock().take().unwrap_or_default()
    }
}
