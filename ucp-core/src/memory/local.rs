//! The caller's side of a transfer, as the engine holds it.
#![expect(unsafe_code, reason = "erases the lifetime of memory that a request keeps valid")]

use uct_core::{Domain, Loan, Registration, View, ViewMut};

/// Memory that one request reads or fills. The engine writes it only for a get or a fetch, and
/// forgets it when the request ends or is recalled.
#[derive(Clone, Copy)]
pub(crate) struct Local {
    pub(super) memory: ViewMut<'static>,
    pub(super) lending: Lending,
}

/// Whether a device may have the memory, which then can't be recalled. It is a whole word, since moves
/// of a `bool` and its padding are made byte by byte.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(usize)]
pub(super) enum Lending {
    Never,
    Allowed,
}

impl Local {
    pub(crate) const EMPTY: Self = Self { memory: ViewMut::EMPTY, lending: Lending::Never };

    /// # Safety
    ///
    /// The bytes stay valid until the request ends, and are unreferenced if it fills them.
    #[inline]
    pub(crate) unsafe fn lent(start: *const u8, len: usize) -> Self {
        // SAFETY: the caller's promise.
        let memory = unsafe { ViewMut::from_raw(start.cast_mut(), len) };
        Self { memory, lending: Lending::Allowed }
    }

    /// # Safety
    ///
    /// As for [`lent`](Self::lent), until the request ends or is recalled.
    #[inline]
    pub(crate) unsafe fn borrowed(memory: View<'_>) -> Self {
        // SAFETY: the caller's promise.
        Self { lending: Lending::Never, ..unsafe { Self::lent(memory.as_ptr(), memory.len()) } }
    }

    #[inline]
    pub(crate) fn memory(&self) -> ViewMut<'_> {
        self.memory
    }

    #[inline]
    pub(crate) fn chunk(self, offset: usize, max_len: usize) -> Self {
        Self { memory: self.memory.chunk(offset, max_len), ..self }
    }

    pub(crate) fn len(&self) -> usize {
        self.memory.len()
    }

    /// Has the rest go through the transport's buffers.
    pub(crate) fn stop_lending(&mut self) {
        self.lending = Lending::Never;
    }

    pub(crate) fn is_lendable(&self) -> bool {
        self.lending == Lending::Allowed
    }

    /// A loan of the bytes. The engine keeps the request open until the loan has ended.
    pub(crate) fn loan(&self) -> Option<Loan> {
        // SAFETY: by `lent`, the bytes are valid until the request ends.
        self.is_lendable().then(|| unsafe { Loan::new(self.memory.view()) })
    }

    /// Lets peers read the bytes, if a device may have them and can. The engine drops the result before
    /// the request ends.
    pub(crate) fn expose(&self, domain: &dyn Domain) -> Option<Box<dyn Registration>> {
        // SAFETY: by `lent`, the bytes are valid until the request ends.
        let exposed = self.is_lendable().then(|| unsafe { domain.expose(self.memory.view()) })?;
        exposed.inspect_err(|error| tracing::debug!(%error, "a message is copied")).ok()?
    }
}

/// Has a transport write up to `len` bytes to a vector's spare capacity, keeps those that it did, and counts them.
pub(crate) fn fill_spare(
    bytes: &mut Vec<u8>,
    len: usize,
    fill: impl FnOnce(ViewMut<'_>) -> usize,
) -> usize {
    let spare = &mut bytes.spare_capacity_mut()[..len];
    // SAFETY: the view is of capacity that nothing references, and `fill` has written what it counts.
    unsafe {
        let filled = fill(ViewMut::from_raw(spare.as_mut_ptr().cast(), len)).min(len);
        bytes.set_len(bytes.len() + filled);
        filled
    }
}
