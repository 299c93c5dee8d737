//! What a waiting loop does most, for the thread that the worker's lock favours: a poll that finds
//! nothing, and a look at a request. Each makes no call and runs no locked instruction, or declines.
#![expect(
    unsafe_code,
    reason = "reads the lookout's words, and moves a handle into its own worker"
)]

use std::sync::Arc;

use super::{Shared, shared::State};
use crate::engine::RequestId;

/// How many handles of ended requests are kept for the next ones.
const MAX_SPARE_HANDLES: usize = 1024;

/// What a look at a request found.
pub(crate) enum Look {
    Running,
    /// Its slot has been freed.
    Succeeded(u64),
    /// It has failed, or the shortcut is closed.
    Declined,
}

impl Shared {
    /// Whether a poll would find nothing. If so, this counts as one.
    #[inline(always)]
    pub(super) fn is_calm(&self) -> bool {
        // SAFETY: whatever can reach a transport enters by `lock`, `enter_if_free` or `poll`, and each
        // dismisses the lookout.
        self.enter_unannounced().is_some_and(|mut state| unsafe { state.lookout.is_calm() })
    }

    #[inline(always)]
    pub(super) fn has_ended(&self, id: RequestId) -> bool {
        match self.enter_unannounced() {
            Some(mut state) => state.requests().has_ended(id),
            None => self.lock().map_or(true, |mut state| state.requests().has_ended(id)),
        }
    }

    /// A handle for a request to hold. Counting a new one takes a locked instruction.
    #[inline(always)]
    pub(crate) fn handle(self: &Arc<Self>) -> Arc<Self> {
        let spare = self.enter_unannounced().and_then(|mut state| state.spare_handles.pop());
        spare.unwrap_or_else(|| self.clone())
    }

    /// Looks at the request that holds `handle`. If it has succeeded, the handle is taken.
    #[inline(always)]
    pub(crate) fn look_at(handle: &mut Option<Arc<Self>>, id: RequestId) -> Look {
        let Some(worker) = handle.as_ref().map(Arc::as_ptr) else { return Look::Declined };
        // SAFETY: the handle keeps the worker alive. Once it is a spare, only a shutdown drops it,
        // which waits for this guard; and the store that ends a favoured guard is its last access.
        let Some(mut state) = unsafe { &*worker }.enter_unannounced() else {
            return Look::Declined;
        };
        if !state.requests().has_ended(id) {
            return Look::Running;
        }
        let State { engine, spare_handles, .. } = &mut *state;
        let Some(room) = spare_handles.spare_capacity_mut().first_mut() else {
            return Look::Declined;
        };
        let Some(value) = engine.requests().take_success(id) else { return Look::Declined };
        if let Some(handle) = handle.take() {
            room.write(handle);
            // SAFETY: the element was just written. A `push` would bring a call along.
            unsafe { spare_handles.set_len(spare_handles.len() + 1) };
        }
        Look::Succeeded(value)
    }
}

/// Room for the spare handles. They keep their own worker alive, until its shutdown takes the room away.
pub(super) fn room_for_handles() -> Vec<Arc<Shared>> {
    Vec::with_capacity(MAX_SPARE_HANDLES)
}
