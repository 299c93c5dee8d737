//! Records whose payloads lie on the transport's shelf, at their receiver.

use uct_core::{Lookout, Pinned, View};

use super::{Association, Payload, Resources, responder::order_records};
use crate::{
    link::{LINE, LongRead},
    memory::Regions,
    wire::{Head, Kind, Shelved, skip, word_at},
};

/// So that other peers get their turns, and handlers find their copies still in the cache.
const AT_ONCE: usize = 64 << 10;
/// The first lines of a payload on a shelf arrive while its place here is being found. These are about as
/// many as a core fetches at once. Long payloads have more, so none is taken from a sender that writes the next.
const FETCHED_LINES: usize = 16;

impl Association {
    /// Runs those at the start of a view, up to about [`AT_ONCE`] bytes. It returns the
    /// rest, and whether the endpoint may have something to do.
    #[inline(never)]
    pub(super) fn run_shelved<'a>(
        &mut self,
        mut rest: View<'a>,
        regions: &Regions,
        res: &mut Resources,
    ) -> (View<'a>, bool) {
        let Some(shelf) = self.shelf.take() else { return (rest, false) };
        let (memory, mut total, mut has_changed) = (shelf.memory(), 0, false);
        let stored = res.store.used();
        while total < AT_ONCE
            && let Some(first) = word_at(rest, 0).filter(|&word| Head::is(word, Kind::Shelved))
            && let () = order_records()
            && let Some((second, after)) = word_at(rest, 1).zip(skip(rest, Shelved::SIZE))
            && let Some(Shelved { head, place, len }) = Shelved::from_record(first, second)
            && let Some(payload) = memory.get(place as usize, len)
        {
            (0..FETCHED_LINES)
                .for_each(|line| Lookout::fetch(payload.as_ptr().addr() + line * LINE));
            has_changed |=
                self.run_long(head, payload, || Pinned::new(&shelf, place), regions, res);
            shelf.release(place, len);
            self.responder.advance(Shelved::SIZE);
            (rest, total) = (after, total + len);
        }
        self.shelf = Some(shelf);
        if total >= AT_ONCE / 2 {
            let long_read =
                if res.has_kept_since(stored) { LongRead::Kept } else { LongRead::Placed };
            res.ifaces.watched.note_long_read(long_read);
        }
        (rest, has_changed || self.receiver.stored.is_due(&res.store))
    }

    /// Runs one of those, and says whether that may have left the endpoint something to do.
    #[inline]
    fn run_long(
        &mut self,
        head: Head,
        payload: View<'_>,
        pin: impl FnOnce() -> Option<Pinned>,
        regions: &Regions,
        res: &mut Resources,
    ) -> bool {
        let (whole, peer) = (&mut Payload::arrived(payload), self.peer.as_ref());
        let outcome = match (head.kind, peer.filter(|_| !self.responder.is_refusing())) {
            (Kind::Put, Some(_)) => self.responder.put(head, whole, &mut regions.hold()),
            (Kind::Tag, Some(_)) => self.receiver.on_tag(head, payload, pin, res),
            (Kind::Message, Some(peer)) => self.receiver.on_message(head, payload, pin, peer, res),
            (Kind::Data, Some(_)) => {
                let outcome = self.requester.on_data(whole, &mut self.link, &mut res.requests);
                outcome.unwrap_or_else(|error| self.stop(error.into()));
                return true;
            }
            _ => {
                self.run(Some(head), payload, regions, res);
                return true;
            }
        };
        outcome.unwrap_or_else(|why| self.stop(why.into()));
        false
    }
}
