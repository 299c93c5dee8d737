//! Waking the serving thread of a peer on this host, which has left an operation waiting.
//!
//! Nothing notes when an operation began, or which endpoints wait. An idle worker looks at some of them now and
//! then, and a peer is late if nothing has moved between two looks.

use std::{
    mem,
    time::{Duration, Instant},
};

use uct_core::{ConnId, os::SummonsWord};

use super::Engine;
use crate::link::Ifaces;

/// A peer that polls answers sooner, and waking its thread costs about half as much.
const BETWEEN_LOOKS: Duration = Duration::from_micros(40);
/// The fewest idle polls that share a reading of the clock.
const POLLS_PER_READING: u32 = 128;
/// For this long after a peer was late, looks come on time even in a slow loop of polls.
const WATCHFUL_FOR: Duration = Duration::from_secs(1);
const ENDPOINTS_PER_LOOK: usize = 64;

/// It is about processors, so a test's clock has no say.
pub(super) struct Stalls {
    /// Since the last reading of the clock.
    idle_polls: u32,
    /// `None` if no transport can summon.
    read_at: Option<Instant>,
    next_look: Instant,
    watchful_until: Instant,
    next_endpoint: usize,
    /// Those that waited at the last look, and how far each had got.
    suspects: Vec<(ConnId, u64)>,
}

impl Stalls {
    pub(super) fn new(ifaces: &Ifaces) -> Self {
        let now = Instant::now();
        let read_at = ifaces.summons_word().map(|_| now);
        Self {
            idle_polls: 0,
            read_at,
            next_look: now,
            watchful_until: now,
            next_endpoint: 0,
            suspects: Vec::new(),
        }
    }
}

impl Engine {
    pub(crate) fn summons_word(&self) -> Option<SummonsWord> {
        self.env.res.ifaces.summons_word()
    }

    /// After a poll of the transports that found nothing, and before the lookout is posted again.
    #[inline]
    pub(crate) fn count_idle_poll(&mut self) {
        self.stalls.idle_polls += 1 + self.env.res.ifaces.watched.spared();
        if self.stalls.idle_polls >= POLLS_PER_READING {
            self.time_idle_polls();
        }
    }

    /// A program's loop may take a hundred times as long as its poll. The lookout must then stand in for fewer.
    #[inline(never)]
    fn time_idle_polls(&mut self) {
        let polls = mem::take(&mut self.stalls.idle_polls);
        let Some(read_at) = &mut self.stalls.read_at else { return };
        let now = Instant::now();
        let per_look =
            polls as f32 * BETWEEN_LOOKS.div_duration_f32(now - mem::replace(read_at, now));
        self.summon_late_peers(now);
        let is_watchful = now < self.stalls.watchful_until;
        let duty = if is_watchful { POLLS_PER_READING.max(per_look as u32) } else { u32::MAX };
        self.env.res.ifaces.watched.limit_duty(duty);
    }

    pub(crate) fn summon_late_peers(&mut self, now: Instant) {
        let Self { stalls, endpoints, env, .. } = self;
        if stalls.read_at.is_none() || now < stalls.next_look {
            return;
        }
        // A little early, so that the lookout's next end isn't just too soon.
        stalls.next_look = now + BETWEEN_LOOKS * 3 / 4;
        for (conn, then) in stalls.suspects.drain(..) {
            let waiting = endpoints.get(conn.into()).and_then(|ep| ep.awaited_link());
            if let Some((link, _)) = waiting.filter(|&(_, reached)| reached == then) {
                env.res.ifaces.summon((link.iface(), link.route()));
                stalls.watchful_until = now + WATCHFUL_FOR;
            }
        }
        let start =
            if stalls.next_endpoint < endpoints.capacity() { stalls.next_endpoint } else { 0 };
        stalls.next_endpoint = endpoints.capacity().min(start + ENDPOINTS_PER_LOOK);
        stalls.suspects.extend((start..stalls.next_endpoint).filter_map(|index| {
            Some((ConnId(index as u32), endpoints.get(index)?.awaited_link()?.1))
        }));
    }
}
