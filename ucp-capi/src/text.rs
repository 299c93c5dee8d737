//! Strings and byte strings, to and from C.

use std::{
    ffi::{CStr, c_char},
    ptr, slice,
    sync::atomic::{AtomicU64, Ordering},
};

use crate::{
    abi::{Name, UCS_ERR_NO_MEMORY},
    status::{Failure, Result, not_null},
};

/// # Safety
///
/// `text` is null, or a C string.
pub(crate) unsafe fn read(text: *const c_char) -> Option<String> {
    // SAFETY: the caller's promise.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Copies as much of `text` as fits with a terminator.
///
/// # Safety
///
/// `into` has room for `size` bytes.
pub(crate) unsafe fn write(text: &str, into: *mut c_char, size: usize) {
    let Some(room) = size.checked_sub(1) else { return };
    let len = text.floor_char_boundary(room);
    // SAFETY: `len < size`.
    unsafe {
        ptr::copy_nonoverlapping(text.as_ptr().cast(), into, len);
        into.add(len).write(0);
    }
}

/// The name that the caller gave an object, or else one that is unique in this process.
///
/// # Safety
///
/// As for [`read`].
pub(crate) unsafe fn name_or_default(given: Option<*const c_char>, kind: &str) -> String {
    static MADE: AtomicU64 = AtomicU64::new(0);
    // SAFETY: the caller's promise. Relaxed: the count orders nothing.
    given
        .and_then(|name| unsafe { read(name) })
        .unwrap_or_else(|| format!("rucx-{kind}-{}", MADE.fetch_add(1, Ordering::Relaxed)))
}

pub(crate) fn to_name(text: &str) -> Name {
    let mut name = Name::default();
    // SAFETY: the length is the array's.
    unsafe { write(text, name.as_mut_ptr(), name.len()) };
    name
}

/// # Safety
///
/// `stream` is null, or open for writing.
pub(crate) unsafe fn print(text: &str, stream: *mut libc::FILE) -> Result<()> {
    not_null(stream, "the stream")?;
    // SAFETY: the caller's promise.
    unsafe { libc::fwrite(text.as_ptr().cast(), 1, text.len(), stream) };
    Ok(())
}

/// A copy that `free` releases, so that it can outlive whatever it came from.
pub(crate) fn copy_for_caller(bytes: &[u8]) -> Result<*mut u8> {
    // SAFETY: `malloc` takes any size.
    let copy = unsafe { libc::malloc(bytes.len()) }.cast::<u8>();
    if copy.is_null() {
        return Err(Failure::new(UCS_ERR_NO_MEMORY, "memory has run out"));
    }
    // SAFETY: the block is fresh, and that long.
    unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), copy, bytes.len()) };
    Ok(copy)
}

/// A packed address or key, which arrives with no length and gives its own.
///
/// # Safety
///
/// `start` is null, or points to one that outlives `'a`. Bytes that are something else are read
/// only as far as the prefix that says so.
#[inline]
pub(crate) unsafe fn packed<'a>(start: *const u8, what: &str) -> Result<&'a [u8]> {
    not_null(start, what)?;
    // SAFETY: the caller's promise.
    unsafe {
        let len = rucx::packed_len(slice::from_raw_parts(start, rucx::PACKED_PREFIX))?;
        Ok(slice::from_raw_parts(start, len))
    }
}
