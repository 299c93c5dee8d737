//! Slices that yield no references.

use std::marker::PhantomData;

use super::opaque;
use crate::Atomic;

/// Readable bytes that someone else may be changing. Two reads can differ, so copy what you check.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    start: *const u8,
    len: usize,
    life: PhantomData<&'a [u8]>,
}

/// Writable bytes that someone else may be changing. Like `&[Cell<u8>]`, it can be copied.
#[derive(Clone, Copy, Debug)]
pub struct ViewMut<'a>(View<'a>);

// SAFETY: every access is opaque to the compiler, so a race gives mixed bytes and nothing worse.
unsafe impl Send for View<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// No bytes.
    pub const EMPTY: View<'static> =
        View { start: std::ptr::dangling(), len: 0, life: PhantomData };

    /// A view of raw memory.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` stay mapped and readable for as long as the view is used.
    #[inline]
    pub const unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, life: PhantomData }
    }

    /// The first byte's address.
    #[inline]
    pub const fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The `len` bytes at `offset`, if they are in bounds.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        let in_bounds = offset.checked_add(len)? <= self.len;
        in_bounds.then(|| Self { start: self.start.wrapping_add(offset), len, life: PhantomData })
    }

    /// The bytes from `offset` on, cut to `max_len`. It is empty if `offset` is past the end.
    #[inline]
    #[must_use]
    pub fn chunk(self, offset: usize, max_len: usize) -> Self {
        let offset = offset.min(self.len);
        let len = max_len.min(self.len - offset);
        Self { start: self.start.wrapping_add(offset), len, life: PhantomData }
    }

    /// Copies the bytes out.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    #[inline]
    pub fn copy_to(self, into: &mut [u8]) {
        ViewMut::from(into).copy_from(self);
    }

    /// A copy of the bytes, if there are exactly `N`.
    #[inline]
    pub fn to_array<const N: usize>(self) -> Option<[u8; N]> {
        (self.len == N).then(|| {
            let mut array = [0; N];
            if N == 8 {
                // SAFETY: the view is readable. This keeps the word in a register.
                array.copy_from_slice(&unsafe { opaque::load_word(self.start) }.to_ne_bytes());
            } else {
                self.copy_to(&mut array);
            }
            array
        })
    }

    /// Copies the bytes to the end of a vector.
    #[inline]
    pub fn append_to(self, bytes: &mut Vec<u8>) {
        bytes.reserve(self.len);
        // SAFETY: the view is readable, and the copy fills the capacity that was just reserved.
        unsafe {
            opaque::copy(self.start, bytes.as_mut_ptr().add(bytes.len()), self.len);
            bytes.set_len(bytes.len() + self.len);
        }
    }

    /// A copy of the bytes.
    pub fn to_vec(self) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_to(&mut bytes);
        bytes
    }
}

impl<'a> ViewMut<'a> {
    /// No bytes.
    pub const EMPTY: ViewMut<'static> = ViewMut(View::EMPTY);
    /// The size from which a copy goes past the cache. Public for `ucp-core` only.
    #[doc(hidden)]
    pub const STREAM_FROM: usize = opaque::STREAM_FROM;

    /// A view of raw memory.
    ///
    /// # Safety
    ///
    /// The `len` bytes at `start` stay mapped and writable for as long as the view is used, and
    /// meanwhile no reference to them is.
    #[inline]
    pub const unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self(View { start, len, life: PhantomData })
    }

    /// The same bytes, to read.
    #[inline]
    pub const fn view(self) -> View<'a> {
        self.0
    }

    /// The first byte's address.
    #[inline]
    pub const fn as_ptr(self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.0.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.0.len == 0
    }

    /// The `len` bytes at `offset`, if they are in bounds.
    #[inline]
    pub fn get(self, offset: usize, len: usize) -> Option<Self> {
        self.0.get(offset, len).map(Self)
    }

    /// The bytes from `offset` on, cut to `max_len`. It is empty if `offset` is past the end.
    #[inline]
    #[must_use]
    pub fn chunk(self, offset: usize, max_len: usize) -> Self {
        Self(self.0.chunk(offset, max_len))
    }

    /// Copies bytes in. The two may overlap. An aligned copy of 2, 4 or 8 bytes is never torn.
    ///
    /// # Panics
    ///
    /// If the lengths differ.
    #[inline(always)]
    pub fn copy_from(self, source: View<'_>) {
        assert!(self.len() == source.len, "the views differ in length");
        // SAFETY: both views are valid for this length, by their constructors' contracts.
        unsafe { opaque::copy(source.start, self.as_ptr(), source.len) }
    }

    /// As [`copy_from`](Self::copy_from), but past the cache where that is possible: for one piece
    /// of a transfer that is too large to stay in it.
    pub fn stream_from(self, source: View<'_>) {
        assert!(self.len() == source.len, "the views differ in length");
        // SAFETY: both views are valid for this length, by their constructors' contracts.
        unsafe { opaque::stream(source.start, self.as_ptr(), source.len) }
    }

    /// Runs an atomic on the word at `offset`, as a full barrier, and returns its old value. `None`
    /// if the word is out of bounds or misaligned.
    #[inline(always)]
    pub fn atomic(self, offset: usize, atomic: Atomic) -> Option<u64> {
        let word = self.get(offset, atomic.width.bytes())?.as_ptr();
        // SAFETY: the word is inside this writable view, and the closure runs only if it is aligned.
        word.addr()
            .is_multiple_of(atomic.width.bytes())
            .then(|| unsafe { opaque::atomic(word, atomic) })
    }
}

impl<'a> From<&'a [u8]> for View<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { start: bytes.as_ptr(), len: bytes.len(), life: PhantomData }
    }
}

impl<'a> From<&'a mut [u8]> for ViewMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        Self(View { start: bytes.as_mut_ptr(), len: bytes.len(), life: PhantomData })
    }
}

/// A caller's buffer, lent to a transport past the end of a call.
///
/// The safety contract of [`Transport`](crate::Transport) says when the loan ends.
#[derive(Debug)]
pub struct Loan(View<'static>);

impl Loan {
    /// Lends a buffer.
    ///
    /// # Safety
    ///
    /// It stays valid until the loan ends. If it is lent to a get, it is writable, and no reference
    /// to it is used meanwhile.
    #[inline]
    pub const unsafe fn new(buffer: View<'_>) -> Self {
        Self(View { start: buffer.start, len: buffer.len, life: PhantomData })
    }

    /// The first byte's address.
    #[inline]
    pub const fn as_ptr(&self) -> *mut u8 {
        self.0.start.cast_mut()
    }

    /// The number of bytes.
    #[inline]
    pub const fn len(&self) -> usize {
        self.0.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(&self) -> bool {
        self.0.len == 0
    }

    /// The buffer, for a transport that moves the bytes itself.
    ///
    /// # Safety
    ///
    /// The view is used only while the loan lasts, and written only if it was lent to a get.
    #[inline]
    pub const unsafe fn memory(&self) -> ViewMut<'_> {
        ViewMut(self.0)
    }
}
