//! The sizes of a worker's queues and pools. All that it pins follows from these.

use rustix::process::{Resource, getrlimit};

/// The inline limits to ask for, best first. With more than 60 bytes, mlx5 takes 384 for each entry
/// of a send queue instead of 256, and so twice the memory after rounding.
pub(crate) const INLINE_LIMITS: [u32; 3] = [60, 48, 32];

/// The depth of a send queue, when the worker has `pairs` others. Many can't all be full at once,
/// since they share [`SEND_ENTRIES`]. Some drivers add one and round up to a power of two.
pub(crate) fn depth(pairs: u32) -> u32 {
    if pairs < 32 { 127 } else { 63 }
}

/// The completion entries for sends. With the shared buffers they come to one short of a power of
/// two, since providers add one and round up.
pub(crate) const SEND_ENTRIES: u32 = 4096;

/// The size of a bounce buffer, how many are pinned at a time, and how many there may be.
pub(crate) const BOUNCE_SIZE: usize = 8192;
pub(crate) const BOUNCE_CHUNK: u32 = 16;
pub(crate) const BOUNCE_BUFFERS: u32 = 256;

/// The size of a receive buffer: one packet at the usual MTU.
pub(crate) const RECEIVE_SIZE: usize = 4096;
/// The buffers of a shared receive queue: at first, and its step of growth.
pub(crate) const FIRST_BUFFERS: u32 = 128;
pub(crate) const BUFFER_CHUNK: u32 = 32;
/// It grows this far just because peers have sent, and further when they fill half of it.
pub(crate) const STEADY_BUFFERS: u32 = 256;
pub(crate) const MAX_BUFFERS: u32 = 4095;

/// The messages that a peer may have in flight, with a shared receive queue and without.
pub(crate) const SHARED_WINDOW: u16 = 32;
pub(crate) const OWN_WINDOW: u16 = 8;

/// The receive buffers that one peer can fill. Four frames take no credit: two grants, each of half a
/// window or more, an end and a close.
pub(crate) fn buffers_per_peer(window: u16) -> u32 {
    u32::from(window) + 4
}

/// The buffers that a shared receive queue should have for `senders` peers, after `burst` arrived
/// at once.
pub(crate) fn shared_buffers(senders: u32, burst: u32) -> u32 {
    let credited = (senders + 1) * buffers_per_peer(SHARED_WINDOW);
    credited.min(STEADY_BUFFERS.max(burst.saturating_mul(2))).clamp(FIRST_BUFFERS, MAX_BUFFERS)
}

/// What may be pinned only to be quicker: a quarter of `ulimit -l`, shared by a context's `ports`.
pub(crate) fn spare_memory(ports: usize) -> usize {
    getrlimit(Resource::Memlock).current.map_or(usize::MAX, |limit| limit as usize / 4 / ports)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What rdma-core's mlx5 provider pins for a send queue.
    fn send_queue(depth: u32, inline: u32) -> usize {
        let entry = (192 + (4 + inline).next_multiple_of(16)).next_multiple_of(64);
        (depth * entry).next_power_of_two() as usize
    }

    /// What a worker pins on one mlx5 port, where `peers` have each used one queue pair.
    fn pinned(peers: u32, burst: u32) -> usize {
        let pairs: usize = (0..peers).map(|pairs| send_queue(depth(pairs), INLINE_LIMITS[0])).sum();
        let doorbells = 64 * peers as usize;
        let completions = 64 * (SEND_ENTRIES + MAX_BUFFERS + 1).next_power_of_two() as usize;
        let receive_queue = 32 * (MAX_BUFFERS + 1).next_power_of_two() as usize;
        let receives = shared_buffers(peers, burst).next_multiple_of(BUFFER_CHUNK) as usize;
        // Past half of the bounce buffers, each link is held to two.
        let bounce = match (peers, burst) {
            (0, _) => BOUNCE_CHUNK,
            (_, 0) => BOUNCE_BUFFERS / 2,
            _ => BOUNCE_BUFFERS,
        } as usize;
        // The buffers and queues of the port's handshakes.
        let manager = 128 << 10;
        let buffers = receives * RECEIVE_SIZE + bounce * BOUNCE_SIZE;
        pairs + doorbells + completions + receive_queue + buffers + manager
    }

    #[test]
    fn a_thousand_peers_on_eight_ports_pin_at_most_48_kib_each() {
        assert_eq!((send_queue(128, 128), send_queue(128, 60)), (64 << 10, 32 << 10));
        let each = |bytes: usize| bytes.div_ceil(1000 << 10);
        let idle_ports = 7 * pinned(0, 0);
        let steady = each(pinned(1000, 0) + idle_ports);
        let incast = each(pinned(1000, 32_000) + idle_ports);
        // With rails that are isolated, each peer is reached through one of the eight.
        let spread = each(7 * pinned(111, 0) + pinned(223, 0));
        assert_eq!([steady, incast, spread], [30, 46, 43]);
    }

    #[test]
    fn receive_buffers_follow_the_credits_and_pass_256_only_in_an_incast() {
        assert_eq!(shared_buffers(1, 9999), FIRST_BUFFERS);
        assert_eq!(shared_buffers(5, 0), 216);
        assert_eq!(shared_buffers(200, 128), STEADY_BUFFERS);
        assert_eq!(shared_buffers(200, 512), 1024);
        assert_eq!(shared_buffers(200, 4000), MAX_BUFFERS);
    }
}
