//! Receive queues: shared ones, and those of single queue pairs.

use std::{ptr, sync::Arc};

use uct_core::Result;

use super::{Device, Object, QueuePair, Segment};
use crate::sys::{self, Plain};

/// How many receives go to the provider in one call.
const CHAIN: usize = 16;

/// Receive buffers for any number of queue pairs.
pub(crate) struct SharedReceiveQueue(pub(super) Object<sys::ibv_srq>);

impl SharedReceiveQueue {
    /// A queue with room for `depth` buffers. `owner` comes back in its events.
    pub(crate) fn new(device: &Arc<Device>, depth: u32, owner: u64) -> Result<Arc<Self>> {
        let library = device.library;
        let mut attributes = sys::ibv_srq_init_attr::ZERO;
        attributes.srq_context = ptr::without_provenance_mut(owner as usize);
        (attributes.attr.max_wr, attributes.attr.max_sge) = (depth, 1);
        // SAFETY: the attributes are valid, and the object is new.
        let object = unsafe {
            let raw = (library.ibv_create_srq)(device.domain, &mut attributes);
            Object::new(device, raw, library.ibv_destroy_srq, "create a shared receive queue")?
        };
        Ok(Arc::new(Self(object)))
    }
}

/// Where receive buffers are posted.
#[derive(Clone)]
pub(crate) enum ReceiveQueue {
    Shared(Arc<SharedReceiveQueue>),
    Own(Arc<QueuePair>),
}

impl ReceiveQueue {
    /// Posts buffers, each with the id that its completion will have.
    #[inline]
    pub(crate) fn post(&self, buffers: impl IntoIterator<Item = (u64, Segment)>) -> Result<()> {
        let mut buffers = buffers.into_iter().peekable();
        let mut segments = [sys::ibv_sge::ZERO; CHAIN];
        let mut requests = [sys::ibv_recv_wr::ZERO; CHAIN];
        let (segments, requests) = (segments.as_mut_ptr(), requests.as_mut_ptr());
        while buffers.peek().is_some() {
            let mut next = ptr::null_mut();
            // The chain runs backwards through the arrays; the order of buffers doesn't matter.
            for (index, (wr_id, segment)) in buffers.by_ref().take(CHAIN).enumerate() {
                // SAFETY: `index` is within both arrays.
                unsafe {
                    let (sg_list, request) = (segments.add(index), requests.add(index));
                    sg_list.write(segment.raw());
                    request.write(sys::ibv_recv_wr { wr_id, next, sg_list, num_sge: 1 });
                    next = request;
                }
            }
            // SAFETY: the chain was just linked.
            unsafe { self.post_chain(next)? };
        }
        Ok(())
    }

    /// # Safety
    ///
    /// `first` starts a valid chain.
    #[inline]
    unsafe fn post_chain(&self, first: *mut sys::ibv_recv_wr) -> Result<()> {
        let mut refused = ptr::null_mut();
        let (device, code) = match self {
            Self::Shared(queue) => {
                let post = queue.0.device.operations.post_srq_recv;
                // SAFETY: the queue is alive, and the caller vouches for the chain.
                (&queue.0.device, post.map(|f| unsafe { f(queue.0.as_ptr(), first, &mut refused) }))
            }
            Self::Own(pair) => {
                let pair = &pair.object;
                let post = pair.device.operations.post_recv;
                // SAFETY: the queue pair is alive, and the caller vouches for the chain.
                (&pair.device, post.map(|f| unsafe { f(pair.as_ptr(), first, &mut refused) }))
            }
        };
        device.check(code.unwrap_or(libc::EOPNOTSUPP), "post receive buffers")
    }
}
