//! The caller's side of a transfer, as the engine holds it.
#![expect(unsafe_code, reason = "erases the lifetime of memory that a request keeps valid")]

use uct_core::{Loan, View, ViewMut};

/// Memory that one request reads or fills. The engine writes it only for a get or a fetch, and
/// forgets it when the request ends or is recalled.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    memory: ViewMut<'static>,
    /// Whether a device may have it. Such memory can't be recalled.
    lendable: bool,
}

impl Local {
    /// # Safety
    ///
    /// The bytes stay valid until the request ends, and are unreferenced if it fills them.
    #[inline]
    pub(crate) unsafe fn lent(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        Self { memory: unsafe { ViewMut::from_raw(start.cast_mut(), len) }, lendable: true }
    }

    /// # Safety
    ///
    /// As for [`lent`](Self::lent), until the request ends or is recalled.
    #[inline]
    pub(crate) unsafe fn borrowed(memory: View<'_>) -> Self {
        // SAFETY: the caller's promise.
        Self { lendable: false, ..unsafe { Self::lent(memory.as_ptr(), memory.len()) } }
    }

    #[inline]
    pub(crate) fn memory(&self) -> ViewMut<'_> {
        self.memory
    }

    #[inline]
    pub(crate) fn chunk(self, offset: usize, max_len: usize) -> Self {
        Self { memory: self.memory.chunk(offset, max_len), ..self }
    }

    pub(crate) fn is_lendable(&self) -> bool {
        self.lendable
    }

    pub(crate) fn stop_lending(&mut self) {
        self.lendable = false;
    }

    /// A loan of the bytes. The engine keeps the request open until the loan has ended.
    pub(crate) fn loan(&self) -> Option<Loan> {
        // SAFETY: by `lent`, the bytes are valid until the request ends.
        self.lendable.then(|| unsafe { Loan::new(self.memory.view()) })
    }
}
