//! Who hears that a request has ended, and how.

use std::{mem, task::Waker};

use super::{Callback, Completion, Hook, Kept, RequestId, Requests, Slot};

#[derive(Default)]
pub(super) enum Owner {
    /// Someone will take the result, and may want to be told when.
    #[default]
    Present,
    Waking(Waker),
    Calling(Box<dyn FnOnce() + Send>),
    Hooked(Hook),
    /// The hook is called at once, inside the engine.
    Marked(Hook),
    /// Nobody will.
    Gone,
}

impl From<Completion> for Owner {
    #[inline]
    fn from(completion: Completion) -> Self {
        match completion {
            Completion::InOrder(hook) => Self::Hooked(hook),
            Completion::AtOnce(hook) => Self::Marked(hook),
        }
    }
}

impl Requests {
    #[inline(never)]
    pub(super) fn tell_owner(&mut self, id: RequestId) {
        let slot = &mut self.slots[id.index()];
        match mem::replace(&mut slot.owner, Owner::Present) {
            Owner::Present => {}
            Owner::Waking(waker) => self.callbacks.push(Callback::Wake(waker)),
            Owner::Calling(call) => {
                // It is queued behind those that the request must follow.
                slot.after = 0;
                self.callbacks.owe(Callback::Call(call));
            }
            Owner::Hooked(hook) => {
                let outcome = self.free(id);
                self.callbacks.owe(Callback::Ended(hook, outcome));
            }
            Owner::Marked(hook) => _ = hook.call(self.free(id)),
            Owner::Gone => drop(self.free(id)),
        }
    }

    /// Has the new owner told when the request has ended. Returns the waker that it replaces.
    #[must_use = "the program's code must be dropped outside the engine"]
    #[inline]
    fn hand_to(&mut self, id: RequestId, owner: Owner) -> Option<Waker> {
        let slot = self.slot(id);
        let replaced = mem::replace(&mut slot.owner, owner);
        if slot.open == 0 {
            self.tell_owner(id);
        }
        if let Owner::Waking(waker) = replaced {
            return Some(waker);
        }
        debug_assert!(matches!(replaced, Owner::Present));
        mem::forget(replaced);
        None
    }

    #[must_use = "the program's code must be dropped outside the engine"]
    #[inline(always)]
    pub(crate) fn notify(&mut self, id: RequestId, callback: Callback) -> Option<Waker> {
        let owner = match callback {
            Callback::Wake(waker) => Owner::Waking(waker),
            Callback::Call(call) | Callback::Drop(call) => Owner::Calling(call),
            Callback::Ended(hook, _) => Owner::Hooked(hook),
        };
        self.hand_to(id, owner)
    }

    /// Has `hook` called as soon as the request has ended, which may be now.
    pub(crate) fn mark(&mut self, id: RequestId, hook: Hook) {
        debug_assert!(!self.slot(id).ends_last);
        drop(self.hand_to(id, Owner::Marked(hook)));
    }

    /// Gives the hook to a request that still runs and has no other owner, and says whether it was one.
    #[inline]
    pub(crate) fn hook_if_running(&mut self, id: RequestId, completion: Completion) -> bool {
        let Some(slot) = self.slots.get_mut(id.index()) else { return false };
        let is_running = slot.open > 0 && matches!(slot.owner, Owner::Present);
        if is_running {
            slot.owner = completion.into();
        }
        is_running
    }

    /// Detaches a request that has this mark, if the slot still is that one's.
    #[inline]
    pub(crate) fn unmark(&mut self, id: RequestId, hook: Hook) {
        if let Some(Slot { owner, .. }) = self.slots.get_mut(id.index())
            && matches!(owner, Owner::Marked(its) if its.is(hook))
        {
            *owner = Owner::Gone;
        }
    }

    /// Takes the hook off, if the slot still is that of the request that was given it; and says
    /// whether it was a mark.
    #[inline]
    pub(crate) fn unhook(&mut self, id: RequestId, hook: Hook) -> Option<bool> {
        let owner = &mut self.slots.get_mut(id.index())?.owner;
        let is_mark = match owner {
            Owner::Hooked(its) if its.is(hook) => false,
            Owner::Marked(its) if its.is(hook) => true,
            _ => return None,
        };
        *owner = Owner::Present;
        Some(is_mark)
    }

    /// Lets a request run on with nobody waiting, and keeps `memory` until no device can touch it.
    #[must_use = "the program's code must be dropped outside the engine"]
    #[inline]
    pub(crate) fn detach(&mut self, id: RequestId, memory: Option<Kept>) -> Option<Waker> {
        if let Some(memory) = memory.filter(|_| !self.is_settled(id)) {
            self.keep(id, memory);
        }
        self.has_detached_flush |= self.slot(id).ends_last;
        self.hand_to(id, Owner::Gone)
    }

    /// Every waker that hasn't been woken, whether its request has ended or not.
    pub(crate) fn wakers(&self) -> Vec<Waker> {
        let running = self.slots.iter().filter_map(|slot| match &slot.owner {
            Owner::Waking(waker) => Some(waker),
            _ => None,
        });
        running.chain(self.callbacks.wakers()).cloned().collect()
    }
}
