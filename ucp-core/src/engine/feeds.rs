//! A poll that follows the signs of the lookout, and so asks no transport what is new.

use std::sync::atomic::{Ordering, fence};

use uct_core::ConnId;

use super::Engine;
use crate::{
    link::News,
    protocol::Resources,
    wire::{Head, record_size, word_at},
};

/// About how many records of a feed are read before the callbacks that they cause are run. A reader that
/// kept up with a stream would otherwise run none until that ends, while its sender waits.
const SLICE: usize = 32;
/// How many slices of one feed a poll reads in a row, and how often it goes on after callbacks.
pub(crate) const MAX_SLICES: usize = 32;

/// What [`Engine::follow_signs`] has left.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unread {
    Nothing,
    /// Records, for when the callbacks have run.
    Records,
    /// Only a [poll](Engine::poll) can tell.
    Anything,
}

impl Engine {
    /// Does what the lookout can tell of, from the sign at which a [look](Self::look) has stopped, and
    /// says how much that was.
    #[inline]
    pub(crate) fn follow_signs(&mut self, mut at: usize) -> (usize, Unread) {
        let (mut work, mut slices, mut unread) = (0, 0, Unread::Nothing);
        loop {
            match self.env.res.ifaces.watched.news(&mut at) {
                News::Records(records, conn) => {
                    let Some(word) = word_at(records, 0) else { break };
                    if word != 0 {
                        let Some(conn) = conn.or_else(|| self.owner_of_feed(at)) else { break };
                        let is_alone = work == 0 && self.begin_with_record(word);
                        let size = record_size(Head::len_of(word));
                        let len = if is_alone { size } else { SLICE * size };
                        let consumed = self.on_records(conn, records.chunk(0, len));
                        if consumed.len == 0 {
                            break;
                        }
                        work += 1;
                        let has_more = self.env.res.ifaces.watched.advance(
                            at,
                            conn,
                            consumed,
                            (size, is_alone),
                        );
                        self.advance_scheduled();
                        slices += 1;
                        if has_more && self.has_callbacks() {
                            unread = Unread::Records;
                        } else if has_more && slices < MAX_SLICES {
                            continue;
                        }
                    }
                    (at, slices) = (at + 1, 0);
                }
                News::Count { iface, conn, count } => {
                    // The peer may be on this thread, which sees its own acknowledgement before others
                    // see the stores that it covers.
                    fence(Ordering::SeqCst);
                    if work == 0 {
                        self.env.res.ifaces.prefetcher.begin_with_count();
                    }
                    self.on_count(iface, conn, count);
                    self.advance_scheduled();
                    work += 1;
                }
                News::Work if self.env.res.ifaces.watched.watch_more(at) => {}
                News::Work => break,
            }
            match self.env.res.ifaces.watched.look(at) {
                Some(next) => at = next,
                None => return (work, unread),
            }
        }
        (work, Unread::Anything)
    }

    /// Says whether the record that starts with `word` is likely to be alone.
    fn begin_with_record(&mut self, word: u64) -> bool {
        let Resources { ifaces, requests, .. } = &mut self.env.res;
        ifaces.prefetcher.begin_with_record(word, ifaces.watched.spared(), requests.len() > 0)
    }

    /// After the callbacks of what was found from the sign `at` on.
    #[inline]
    pub(crate) fn end_work(&mut self, at: usize) {
        let ifaces = &mut self.env.res.ifaces;
        ifaces.watched.await_record(at, ifaces.prefetcher.end_poll(ifaces.watched.spared()));
    }

    /// The endpoint of a feed, once its peer has said hello. That holds until the lookout is dismissed.
    #[inline(never)]
    fn owner_of_feed(&mut self, at: usize) -> Option<ConnId> {
        let (iface, route) = self.env.res.ifaces.watched.route_at(at)?;
        self.link_owner(iface, route)
            .filter(|&conn| self.endpoints[conn.into()].paths.peer().is_some())
    }
}
