//! A poll that calls no transport: it follows the signs of the lookout.

use std::sync::atomic::{Ordering, fence};

use uct_core::{ConnId, RECORD_MARK};

use super::Engine;
use crate::{link::News, wire::word_at};

/// How many times in a row one feed is read, before the others have their turn.
const ROUNDS: usize = 8;

impl Engine {
    /// Does what the lookout can tell of, from the sign at which a [look](Self::look) has stopped. It
    /// says how much that was; as an error, if a [poll](Self::poll) is due as well.
    #[inline(always)]
    pub(crate) fn follow_signs(&mut self, mut at: usize) -> Result<usize, usize> {
        let (mut work, mut rounds) = (0, 0);
        loop {
            match self.env.res.ifaces.watched.news(&mut at) {
                News::Records(records, conn) => {
                    match word_at(records, 0) {
                        Some(word) if word & RECORD_MARK != 0 => {
                            let Some(conn) = conn.or_else(|| self.owner_of_feed(at)) else { break };
                            self.begin_work(work);
                            let consumed = self.on_records(conn, records);
                            if consumed.len == 0 {
                                break;
                            }
                            (work, rounds) = (work + 1, rounds + 1);
                            if self.env.res.ifaces.watched.advance(at, conn, consumed)
                                && rounds < ROUNDS
                            {
                                continue;
                            }
                        }
                        Some(0) => {}
                        _ => break,
                    }
                    (at, rounds) = (at + 1, 0);
                }
                News::Count { iface, conn, count } => {
                    // The peer may be on this thread, which sees its own acknowledgement before others
                    // see the stores that it covers.
                    fence(Ordering::SeqCst);
                    self.begin_work(work);
                    self.on_count(iface, conn, count);
                    work += 1;
                }
                News::Work => break,
            }
            match self.env.res.ifaces.watched.look(at) {
                Some(next) => at = next,
                None => return Ok(work),
            }
        }
        Err(work)
    }

    #[inline(always)]
    fn begin_work(&mut self, work_so_far: usize) {
        if work_so_far == 0 {
            self.forecast().begin_poll();
        }
    }

    /// The endpoint of a feed, once its peer has said hello. That holds until the lookout is dismissed.
    #[inline(never)]
    fn owner_of_feed(&mut self, at: usize) -> Option<ConnId> {
        let (iface, route) = self.env.res.ifaces.watched.route_at(at)?;
        self.link_owner(iface, route)
            .filter(|&conn| self.endpoints[conn.into()].paths.peer().is_some())
    }
}
