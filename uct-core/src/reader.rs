//! Checked parsing of addresses, keys and other bytes from outside.

use crate::{Error, ErrorKind, Result};

/// Reads little-endian fields from the front of a slice, with errors that name what is being read.
#[derive(Debug)]
pub struct Reader<'a> {
    rest: &'a [u8],
    what: &'static str,
}

impl<'a> Reader<'a> {
    /// Starts on `bytes`. `what` names them in errors, as in "shm address".
    #[inline]
    pub fn new(bytes: &'a [u8], what: &'static str) -> Self {
        Self { rest: bytes, what }
    }

    /// Reads a version byte, and checks that it is `ours`.
    #[inline]
    pub fn version(&mut self, ours: u8) -> Result<()> {
        #[cold]
        fn mismatch(what: &str, theirs: u8, ours: u8) -> Error {
            let message = format!(
                "the {what} has version {theirs}, and this build reads version {ours}; \
                 run the same release of rucx in every process"
            );
            Error::new(ErrorKind::VersionMismatch, message)
        }
        let theirs = self.u8()?;
        if theirs == ours { Ok(()) } else { Err(mismatch(self.what, theirs, ours)) }
    }

    /// Reads `len` bytes.
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.malformed("is truncated"))
    }

    /// Reads `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(|array| array)
    }

    /// Converts before it makes the result, which would otherwise hold the bytes in pieces.
    #[inline]
    fn take<const N: usize, T>(&mut self, convert: impl FnOnce([u8; N]) -> T) -> Result<T> {
        let Some((array, rest)) = self.rest.split_first_chunk() else {
            return Err(self.malformed("is truncated"));
        };
        self.rest = rest;
        Ok(convert(*array))
    }

    /// Reads a byte.
    #[inline]
    pub fn u8(&mut self) -> Result<u8> {
        self.take(u8::from_le_bytes)
    }

    /// Reads two bytes.
    #[inline]
    pub fn u16(&mut self) -> Result<u16> {
        self.take(u16::from_le_bytes)
    }

    /// Reads four bytes.
    #[inline]
    pub fn u32(&mut self) -> Result<u32> {
        self.take(u32::from_le_bytes)
    }

    /// Reads eight bytes.
    #[inline]
    pub fn u64(&mut self) -> Result<u64> {
        self.take(u64::from_le_bytes)
    }

    /// Checks that nothing is left.
    #[inline]
    pub fn finish(self) -> Result<()> {
        if self.rest.is_empty() { Ok(()) } else { Err(self.malformed("has bytes past its end")) }
    }

    /// An error for a field with a wrong value. `problem` completes "the shm address …".
    #[inline]
    pub fn malformed(&self, problem: &str) -> Error {
        // It isn't given the reader, which can so stay in registers.
        #[cold]
        fn error(what: &str, problem: &str) -> Error {
            Error::new(ErrorKind::Malformed, format!("the {what} {problem}"))
        }
        error(self.what, problem)
    }
}
