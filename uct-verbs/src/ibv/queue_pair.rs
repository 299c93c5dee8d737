//! Queue pairs and their states.

use std::{ptr, sync::Arc};

use uct_core::Result;

use super::{CompletionQueue, Device, Object, SharedReceiveQueue};
use crate::sys::{self, Plain};

/// How often a packet is sent again. Soft-RoCE takes 7, the most, to mean for ever.
const RETRIES: u8 = 6;
/// The count that makes a sender wait for receive buffers for as long as the peer is alive.
const WAIT_FOR_BUFFERS: u8 = 7;
/// The code for a pause of 0.64 ms before a message that found no buffer is sent again.
const BUFFER_PAUSE: u8 = 12;

/// Where a queue pair's receive buffers come from.
#[derive(Clone)]
pub(crate) enum Receives {
    Shared(Arc<SharedReceiveQueue>),
    /// From a queue of its own, of this depth.
    Own(u32),
}

/// What a queue pair is made with.
pub(crate) struct Shape {
    /// One of the `IBV_QPT_` types.
    pub(crate) service: sys::ibv_qp_type,
    pub(crate) depth: u32,
    /// The least inline limit to accept.
    pub(crate) inline: u32,
    pub(crate) sent: Arc<CompletionQueue>,
    pub(crate) received: Arc<CompletionQueue>,
    pub(crate) receives: Receives,
    /// Comes back in the queue pair's events.
    pub(crate) owner: u64,
}

/// The port and partition that a queue pair uses.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attachment {
    pub(crate) port: u8,
    pub(crate) partition_index: u16,
}

/// What both ends of a reliable connection agreed on.
pub(crate) struct Connection {
    pub(crate) path: sys::ibv_ah_attr,
    pub(crate) mtu: sys::ibv_mtu,
    pub(crate) peer_number: u32,
    pub(crate) first_packet_out: u32,
    pub(crate) first_packet_in: u32,
    /// How many reads and atomics may be in flight, from here and from the peer.
    pub(crate) reads_out: u8,
    pub(crate) reads_in: u8,
    /// A packet is sent again after 4.096 µs times two to this power.
    pub(crate) timeout_exponent: u8,
}

/// A queue pair. Dropping it ends its requests at once, with no completions.
pub(crate) struct QueuePair {
    pub(super) object: Object<sys::ibv_qp>,
    pub(crate) number: u32,
    /// The inline limit that the provider granted.
    pub(crate) inline: usize,
    /// Holds the queues that must outlive the object.
    _shape: Shape,
}

impl QueuePair {
    pub(crate) fn new(shape: Shape) -> Result<Arc<Self>> {
        let device = &shape.sent.object.device;
        let mut attributes = sys::ibv_qp_init_attr::ZERO;
        attributes.qp_context = ptr::without_provenance_mut(shape.owner as usize);
        attributes.qp_type = shape.service;
        attributes.send_cq = shape.sent.object.as_ptr();
        attributes.recv_cq = shape.received.object.as_ptr();
        let limits = &mut attributes.cap;
        (limits.max_send_wr, limits.max_send_sge) = (shape.depth, 1);
        limits.max_inline_data = shape.inline;
        match &shape.receives {
            Receives::Shared(queue) => attributes.srq = queue.0.as_ptr(),
            Receives::Own(depth) => (limits.max_recv_wr, limits.max_recv_sge) = (*depth, 1),
        }
        // SAFETY: the object is new, and `shape` keeps the queues that it names.
        let (object, number) = unsafe {
            let raw = (device.library.ibv_create_qp)(device.domain, &mut attributes);
            let destroy = device.library.ibv_destroy_qp;
            (Object::new(device, raw, destroy, "create a queue pair")?, (*raw).qp_num)
        };
        let inline = attributes.cap.max_inline_data as usize;
        Ok(Arc::new(Self { object, number, inline, _shape: shape }))
    }

    /// Lets a new reliable queue pair take receive buffers. `access` says what the peer may do.
    pub(crate) fn attach_reliable(&self, to: Attachment, access: u32) -> Result<()> {
        let attributes = sys::ibv_qp_attr { qp_access_flags: access, ..Plain::ZERO };
        self.attach(to, attributes, sys::IBV_QP_ACCESS_FLAGS)
    }

    /// Lets a new or reset datagram queue pair send and receive, under a queue key.
    pub(crate) fn attach_datagram(&self, to: Attachment, qkey: u32) -> Result<()> {
        self.attach(to, sys::ibv_qp_attr { qkey, ..Plain::ZERO }, sys::IBV_QP_QKEY)?;
        self.enter(sys::IBV_QPS_RTR, Plain::ZERO, 0, "start a queue pair")?;
        self.enter(sys::IBV_QPS_RTS, Plain::ZERO, sys::IBV_QP_SQ_PSN, "start a queue pair")
    }

    fn attach(&self, to: Attachment, mut attributes: sys::ibv_qp_attr, mask: u32) -> Result<()> {
        (attributes.port_num, attributes.pkey_index) = (to.port, to.partition_index);
        let mask = mask | sys::IBV_QP_PORT | sys::IBV_QP_PKEY_INDEX;
        self.enter(sys::IBV_QPS_INIT, attributes, mask, "attach a queue pair")
    }

    /// Connects an attached queue pair. On RoCE this blocks while the kernel looks for the peer.
    pub(crate) fn connect(&self, connection: &Connection) -> Result<()> {
        let attributes = sys::ibv_qp_attr {
            ah_attr: connection.path,
            path_mtu: connection.mtu,
            dest_qp_num: connection.peer_number,
            rq_psn: connection.first_packet_in,
            max_dest_rd_atomic: connection.reads_in,
            min_rnr_timer: BUFFER_PAUSE,
            ..Plain::ZERO
        };
        let mask = sys::IBV_QP_AV
            | sys::IBV_QP_PATH_MTU
            | sys::IBV_QP_DEST_QPN
            | sys::IBV_QP_RQ_PSN
            | sys::IBV_QP_MAX_DEST_RD_ATOMIC
            | sys::IBV_QP_MIN_RNR_TIMER;
        self.enter(sys::IBV_QPS_RTR, attributes, mask, "connect a queue pair")?;

        let attributes = sys::ibv_qp_attr {
            sq_psn: connection.first_packet_out,
            max_rd_atomic: connection.reads_out,
            timeout: connection.timeout_exponent,
            retry_cnt: RETRIES,
            rnr_retry: WAIT_FOR_BUFFERS,
            ..Plain::ZERO
        };
        let mask = sys::IBV_QP_SQ_PSN
            | sys::IBV_QP_MAX_QP_RD_ATOMIC
            | sys::IBV_QP_TIMEOUT
            | sys::IBV_QP_RETRY_CNT
            | sys::IBV_QP_RNR_RETRY;
        self.enter(sys::IBV_QPS_RTS, attributes, mask, "start a queue pair")
    }

    /// Cancels every request, now and from now on. Each still gets a completion.
    pub(crate) fn cancel(&self) -> Result<()> {
        self.enter(sys::IBV_QPS_ERR, Plain::ZERO, 0, "stop a queue pair")
    }

    /// Makes the queue pair as new, with the same number. Its requests vanish.
    pub(crate) fn reset(&self) -> Result<()> {
        self.enter(sys::IBV_QPS_RESET, Plain::ZERO, 0, "reset a queue pair")
    }

    fn enter(
        &self,
        qp_state: sys::ibv_qp_state,
        attributes: sys::ibv_qp_attr,
        mask: u32,
        action: &str,
    ) -> Result<()> {
        let mut attributes = sys::ibv_qp_attr { qp_state, ..attributes };
        let (device, mask) = (&self.object.device, mask | sys::IBV_QP_STATE);
        // SAFETY: the queue pair is alive, and the kernel checks the attributes.
        let code =
            unsafe { (device.library.ibv_modify_qp)(self.object.as_ptr(), &mut attributes, mask) };
        device.check(code, action)
    }
}

/// The way to a peer's port, for datagrams.
pub(crate) struct AddressHandle(pub(super) Object<sys::ibv_ah>);

impl AddressHandle {
    /// On RoCE this blocks while the kernel looks for the peer.
    pub(crate) fn new(device: &Arc<Device>, mut path: sys::ibv_ah_attr) -> Result<Self> {
        // SAFETY: the attributes are valid, and the object is new.
        unsafe {
            let raw = (device.library.ibv_create_ah)(device.domain, &mut path);
            Object::new(device, raw, device.library.ibv_destroy_ah, "find a path to the peer")
                .map(Self)
        }
    }
}
