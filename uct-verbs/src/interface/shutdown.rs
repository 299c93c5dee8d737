//! An orderly shutdown, which peers can tell from a crash.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    os::fd::AsFd,
    time::{Duration, Instant},
};

use uct_core::{View, os};

use super::{Interface, link::LinkId};
use crate::{
    manager::Command,
    pool::ReceiveBuffers,
    wire::{Frame, HangupReason, Role},
};

/// The longest wait for peers' adapters to take the last frames.
const LINGER: Duration = Duration::from_secs(1);

/// A link whose last request has yet to arrive.
struct Closing {
    /// It carried no message. So it gets no frame, and the peer's thread can clean up by itself.
    is_unused: bool,
    /// The number of that request, once it is posted.
    last: Option<u64>,
}

impl Drop for Interface {
    /// Sends a close behind whatever was sent on each link, and waits until that has arrived. Where
    /// it doesn't in time, a datagram stands in. The queue pairs are destroyed with the links.
    fn drop(&mut self) {
        if self.queues.adapter.port.device.is_forked() {
            return;
        }
        self.end_chain();
        for notice in self.queues.close() {
            self.apply_notice(notice);
        }

        let mut closing = BTreeMap::new();
        for (id, link) in &self.links {
            if !link.is_ready() {
                continue;
            }
            let is_unused =
                link.role == Role::Origin && !link.has_sent() && link.rc.sharing.close();
            if is_unused && link.sends.in_flight() == 0 {
                self.send_hangup(id, Some(HangupReason::Unused));
            } else {
                closing.insert(id, Closing { is_unused, last: None });
            }
        }
        let deadline = Instant::now() + LINGER.min(self.queues.adapter.port.config.timeout / 4);
        while !closing.is_empty()
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            self.post_closes(&mut closing);
            if self.fetch() || self.queues.completions.arm().is_err() || self.fetch() {
                self.take_last_completions(&mut closing);
            } else {
                os::sleep([self.queues.completions.as_fd()], Some(left));
            }
        }
        for id in closing.into_keys() {
            self.send_hangup(id, Some(HangupReason::Closed));
        }
        self.manager.send(Command::Retire(self.queues.id));
    }
}

impl Interface {
    fn post_closes(&mut self, closing: &mut BTreeMap<LinkId, Closing>) {
        for (&id, close) in closing.iter_mut().filter(|(_, close)| close.last.is_none()) {
            if self.links[id].sends.has_slots(1) && self.resources.entries > 0 {
                if close.is_unused {
                    self.probe(id)
                } else {
                    self.signal(id, Frame::Close)
                }
                close.last = Some(self.links[id].sends.last_posted());
            }
        }
        self.end_chain();
    }

    /// Lets go of the links whose close has arrived, or never will, or whose peer has closed too.
    fn take_last_completions(&mut self, closing: &mut BTreeMap<LinkId, Closing>) {
        for index in 0..std::mem::take(&mut self.fetched) {
            let completion = self.batch[index];
            let Some(&id) = self.numbers.get(&completion.queue_pair()) else { continue };
            let (is_receive, sends) =
                (ReceiveBuffers::is_receive(&completion), &mut self.links[id].sends);
            if !is_receive && sends.expects(completion.id()) {
                self.resources.entries +=
                    sends.settle(completion.id(), completion.result().is_ok());
            }
            let Entry::Occupied(close) = closing.entry(id) else { continue };
            let peer_closed = || {
                matches!(Frame::parse(completion.immediate(), View::EMPTY), Ok((Frame::Close, _)))
            };
            let why = match completion.result() {
                Err(_) => Some(HangupReason::Closed),
                Ok(()) if close.get().last == Some(completion.id()) => {
                    close.get().is_unused.then_some(HangupReason::Unused)
                }
                Ok(()) if is_receive && peer_closed() => None,
                Ok(()) => continue,
            };
            close.remove();
            self.send_hangup(id, why);
        }
    }
}
