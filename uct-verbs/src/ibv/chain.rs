//! Send requests, gathered so that one doorbell posts many.

use std::ptr;

use uct_core::{Result, View, ViewMut};

use super::{AddressHandle, QueuePair, Segment};
use crate::sys::{self, Plain};

/// The most bytes that travel inside a request, whatever the device allows.
pub(crate) const MAX_INLINE: usize = 256;

/// The most requests in a chain.
const LENGTH: usize = 32;

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

/// What a request does.
#[derive(Clone, Copy)]
pub(crate) enum Operation<'a> {
    Write(Remote),
    Read(Remote),
    FetchAdd {
        at: Remote,
        add: u64,
    },
    CompareSwap {
        at: Remote,
        compare: u64,
        swap: u64,
    },
    Send {
        immediate: u32,
    },
    /// The handle must outlive the request.
    Datagram {
        to: &'a AddressHandle,
        number: u32,
        queue_key: u32,
    },
}

/// The local side of a request.
#[derive(Clone, Copy)]
pub(crate) enum Payload<'a> {
    /// Two pieces, copied at once. Together they fit [`MAX_INLINE`] and the queue pair's limit.
    Inline(&'a [u8], View<'a>),
    /// Memory that the device reads or writes until the request ends.
    Registered(Segment),
}

/// One request for a send queue.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) id: u64,
    pub(crate) operation: Operation<'a>,
    pub(crate) payload: Payload<'a>,
    /// A set of `IBV_SEND_` flags.
    pub(crate) flags: u32,
}

#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Slot {
    request: sys::ibv_send_wr,
    segment: sys::ibv_sge,
    inline: [u8; MAX_INLINE],
}

/// Requests that wait to be posted together.
pub(crate) struct Chain {
    slots: Box<[Slot; LENGTH]>,
    len: usize,
}

// SAFETY: the pointers in the slots lead to the slots themselves, or to thread-safe objects.
unsafe impl Send for Chain {}

impl Chain {
    pub(crate) fn new() -> Self {
        let slot = Slot { request: Plain::ZERO, segment: Plain::ZERO, inline: [0; MAX_INLINE] };
        Self { slots: Box::new([slot; LENGTH]), len: 0 }
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(crate) fn is_full(&self) -> bool {
        self.len == LENGTH
    }

    /// The id of the first request in the chain, or in the one that was posted last.
    pub(crate) fn first_id(&self) -> u64 {
        self.slots[0].request.wr_id
    }

    /// Adds a request to a chain that isn't full.
    #[inline(always)]
    pub(crate) fn push(&mut self, Request { id, operation, payload, flags }: Request<'_>) {
        let Slot { request, segment, inline } = &mut self.slots[self.len];
        self.len += 1;
        (request.wr_id, request.send_flags) = (id, flags);
        match payload {
            Payload::Registered(memory) => *segment = memory.raw(),
            Payload::Inline(head, body) => {
                let len = head.len() + body.len();
                inline[..head.len()].copy_from_slice(head);
                ViewMut::from(&mut inline[head.len()..len]).copy_from(body);
                segment.length = len as u32;
                request.send_flags |= if len > 0 { sys::IBV_SEND_INLINE } else { 0 };
            }
        }
        // Some devices take a scatter entry of no bytes for one of 2 GiB.
        request.num_sge = (segment.length > 0).into();

        let rdma = |at: Remote| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_1 {
            remote_addr: at.address,
            rkey: at.key,
        };
        let atomic = |at: Remote, compare_add, swap| sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_2 {
            remote_addr: at.address,
            compare_add,
            swap,
            rkey: at.key,
        };
        match operation {
            Operation::Write(to) => {
                (request.opcode, request.wr.rdma) = (sys::IBV_WR_RDMA_WRITE, rdma(to));
            }
            Operation::Read(from) => {
                (request.opcode, request.wr.rdma) = (sys::IBV_WR_RDMA_READ, rdma(from));
            }
            Operation::FetchAdd { at, add } => {
                request.opcode = sys::IBV_WR_ATOMIC_FETCH_AND_ADD;
                request.wr.atomic = atomic(at, add, 0);
            }
            Operation::CompareSwap { at, compare, swap } => {
                request.opcode = sys::IBV_WR_ATOMIC_CMP_AND_SWP;
                request.wr.atomic = atomic(at, compare, swap);
            }
            Operation::Send { immediate } => {
                request.opcode = sys::IBV_WR_SEND_WITH_IMM;
                request.__bindgen_anon_1.imm_data = immediate.to_be();
            }
            Operation::Datagram { to, number, queue_key } => {
                request.opcode = sys::IBV_WR_SEND;
                request.wr.ud = sys::ibv_send_wr__bindgen_ty_2__bindgen_ty_3 {
                    ah: to.0.as_ptr(),
                    remote_qpn: number,
                    remote_qkey: queue_key,
                };
            }
        }
    }

    /// Posts the chain, which isn't empty, and empties it. After an error, the requests before the
    /// bad one were posted and the rest never complete.
    #[inline]
    pub(crate) fn post(&mut self, to: &QueuePair) -> Result<()> {
        let (slots, device) = (self.slots.as_mut_ptr(), &to.object.device);
        let (mut next, mut refused) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: `push` filled the first `len` slots, and they are linked here, so the pointers
        // are fresh. The provider reads inline bytes before it returns.
        let code = unsafe {
            for index in (0..std::mem::take(&mut self.len)).rev() {
                let slot = slots.add(index);
                if (*slot).request.send_flags & sys::IBV_SEND_INLINE != 0 {
                    (*slot).segment.addr = (&raw const (*slot).inline).expose_provenance() as u64;
                }
                (*slot).request.sg_list = &raw mut (*slot).segment;
                (*slot).request.next = next;
                next = &raw mut (*slot).request;
            }
            device.operations.post_send.map(|post| post(to.object.as_ptr(), next, &mut refused))
        };
        device.check(code.unwrap_or(libc::EOPNOTSUPP), "post a request")
    }
}
