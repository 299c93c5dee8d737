//! Runs: payloads that are each too long for a record, and go to the transport in one call, so that they
//! can share a system call.

use std::ops::Range;

use uct_core::{Header, Transport, View};

use super::{Ifaces, Link};
use crate::{error::Result, wire::Head};

/// The most payloads in a run.
pub(crate) const MAX_RUN: usize = 64;

impl Link {
    /// The lengths of the payloads that can be part of a run.
    pub(crate) fn run_lens(&self) -> Range<usize> {
        self.max_payload + 1..if self.has_windows { 0 } else { self.max_message + 1 }
    }

    /// Writes as many of `payloads`, which each fit a run, as there is room for, and says how many.
    pub(crate) fn write_run<'a>(
        &mut self,
        payloads: impl Iterator<Item = (Head, View<'a>)>,
        ifaces: &mut Ifaces,
    ) -> Result<usize> {
        if !self.make_way(ifaces)? {
            return Ok(0);
        }
        let (mut run, mut len) = ([(Header::default(), View::EMPTY); MAX_RUN], 0);
        for (slot, (head, payload)) in run.iter_mut().zip(payloads) {
            debug_assert!(self.run_lens().contains(&payload.len()));
            (*slot, len) = ((head.header(), payload), len + 1);
        }
        let (route, run) = (self.route, &run[..len]);
        let post = |it: &mut dyn Transport| Ok(Some(it.send_many(route, run)?).filter(|&n| n > 0));
        let sent = self.attempt(ifaces, post)?.unwrap_or(0).min(len);
        for _ in 0..sent {
            self.room.close(1);
            self.count_message(ifaces);
        }
        Ok(sent)
    }
}
