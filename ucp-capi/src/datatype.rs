//! `ucp_datatype_t`: how a buffer and a count come to bytes.

use std::{ffi::c_void, ptr, slice};

use crate::{
    abi::*,
    status::{Failure, Out, Result, given, not_null, status},
};

/// The datatype where a call gives none.
pub(crate) const BYTES: u64 = contiguous(1);

pub(crate) const fn contiguous(size: usize) -> u64 {
    (size as u64) << UCP_DATATYPE_SHIFT | UCP_DATATYPE_CONTIG
}

/// A datatype that the program packs and unpacks. Its alignment leaves room for the class bits.
#[repr(align(8))]
pub(crate) struct Generic {
    ops: GenericOps,
    context: *mut c_void,
}

/// The caller's side of an operation.
#[derive(Clone, Copy)]
pub(crate) enum Data<'a> {
    Contiguous(Iov),
    Pieces(&'a [Iov]),
    Generic(&'a Generic, *mut c_void, usize),
}

impl Data<'_> {
    /// # Safety
    ///
    /// `buffer` holds `count` elements of the datatype, as long as the value is used.
    #[inline(always)]
    pub(crate) unsafe fn new(buffer: *const c_void, count: usize, datatype: u64) -> Result<Self> {
        let buffer = buffer.cast_mut();
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_CONTIG => {
                let length = count.saturating_mul((datatype >> UCP_DATATYPE_SHIFT) as usize);
                Ok(Self::Contiguous(Iov { buffer: buffer.cast(), length }.checked()?))
            }
            // SAFETY: the caller's promise.
            _ => unsafe { Self::scattered(buffer, count, datatype) },
        }
    }

    unsafe fn scattered(buffer: *mut c_void, count: usize, datatype: u64) -> Result<Self> {
        match datatype & UCP_DATATYPE_CLASS_MASK {
            UCP_DATATYPE_IOV => {
                // SAFETY: the caller's promise.
                let pieces = unsafe { array(buffer.cast::<Iov>(), count, "the array of pieces") }?;
                pieces.iter().try_for_each(|piece| piece.checked().map(drop))?;
                Ok(Self::Pieces(pieces))
            }
            UCP_DATATYPE_GENERIC => {
                // SAFETY: the caller's promise.
                let generic = unsafe { Generic::of(datatype).as_ref() };
                Ok(Self::Generic(given(generic, "the generic datatype")?, buffer, count))
            }
            class => {
                Err(Failure::unsupported(format!("this call takes no datatype of class {class}")))
            }
        }
    }

    pub(crate) fn packed_len(self) -> Result<usize> {
        Ok(match self {
            Self::Contiguous(piece) => piece.length,
            Self::Pieces(pieces) => pieces.iter().fold(0, |sum, it| sum.saturating_add(it.length)),
            Self::Generic(generic, buffer, count) => generic.start_packing(buffer, count)?.len()?,
        })
    }

    /// A copy of the bytes, in one piece.
    pub(crate) fn gather(self) -> Result<Vec<u8>> {
        let pieces = match &self {
            Self::Contiguous(piece) => slice::from_ref(piece),
            Self::Pieces(pieces) => pieces,
            Self::Generic(generic, buffer, count) => {
                return generic.start_packing(*buffer, *count)?.pack();
            }
        };
        let mut bytes = room_for(self.packed_len()?)?;
        for piece in pieces.iter().filter(|piece| piece.length > 0) {
            // SAFETY: the promise made to `new`.
            bytes.extend_from_slice(unsafe { slice::from_raw_parts(piece.buffer, piece.length) });
        }
        Ok(bytes)
    }

    /// Copies all of `bytes` in, or none.
    pub(crate) fn scatter(self, mut bytes: &[u8]) -> Result<()> {
        let pieces = match &self {
            Self::Contiguous(piece) => slice::from_ref(piece),
            Self::Pieces(pieces) => pieces,
            Self::Generic(generic, buffer, count) => {
                return generic.start_unpacking(*buffer, *count)?.unpack(bytes);
            }
        };
        check_room(bytes.len(), self.packed_len()?)?;
        for piece in pieces.iter().filter(|piece| piece.length > 0) {
            let part;
            (part, bytes) = bytes.split_at(piece.length.min(bytes.len()));
            // SAFETY: the promise made to `new`.
            unsafe { ptr::copy(part.as_ptr(), piece.buffer, part.len()) };
        }
        Ok(())
    }
}

impl Iov {
    #[inline(always)]
    pub(crate) fn checked(self) -> Result<Self> {
        #[cold]
        fn impossible(piece: Iov) -> Failure {
            Failure::invalid(format!("there can't be {} bytes at {:p}", piece.length, piece.buffer))
        }
        let exists =
            self.length <= isize::MAX as usize && (!self.buffer.is_null() || self.length == 0);
        if exists { Ok(self) } else { Err(impossible(self)) }
    }
}

/// # Safety
///
/// `start` is null, or the first of `count` elements that outlive `'a`.
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, what: &str) -> Result<&'a [T]> {
    if count == 0 {
        return Ok(&[]);
    }
    not_null(start, what)?;
    // SAFETY: the caller's promise.
    Ok(unsafe { slice::from_raw_parts(start, count) })
}

pub(crate) fn room_for(len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    bytes.try_reserve_exact(len).map_err(|_| {
        Failure::new(UCS_ERR_NO_MEMORY, format!("there is no memory for {len} bytes"))
    })?;
    Ok(bytes)
}

fn check_room(len: usize, room: usize) -> Result<()> {
    if len <= room {
        return Ok(());
    }
    let reason = format!("the message has {len} bytes, and the buffer has room for {room}");
    Err(Failure::new(UCS_ERR_MESSAGE_TRUNCATED, reason))
}

/// One pass of the program's packer or unpacker over a buffer.
struct Pass<'a> {
    ops: &'a GenericOps,
    state: *mut c_void,
}

impl Generic {
    fn of(datatype: u64) -> *mut Self {
        ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
    }

    fn start_packing(&self, buffer: *mut c_void, count: usize) -> Result<Pass<'_>> {
        // SAFETY: here and in `Pass`, the promises of `ucp_dt_create_generic` and `Data::new`.
        let state =
            unsafe { given(self.ops.start_pack, "start_pack")?(self.context, buffer, count) };
        Ok(Pass { ops: &self.ops, state })
    }

    fn start_unpacking(&self, buffer: *mut c_void, count: usize) -> Result<Pass<'_>> {
        // SAFETY: see `start_packing`.
        let state =
            unsafe { given(self.ops.start_unpack, "start_unpack")?(self.context, buffer, count) };
        Ok(Pass { ops: &self.ops, state })
    }
}

impl Pass<'_> {
    fn len(&self) -> Result<usize> {
        // SAFETY: see `start_packing`.
        Ok(unsafe { given(self.ops.packed_size, "packed_size")?(self.state) })
    }

    fn pack(self) -> Result<Vec<u8>> {
        let (pack, len) = (given(self.ops.pack, "pack")?, self.len()?);
        let (mut bytes, mut done) = (room_for(len)?, 0);
        bytes.resize(len, 0);
        while done < len {
            // SAFETY: see `start_packing`; that is the room there is.
            match unsafe { pack(self.state, done, bytes[done..].as_mut_ptr().cast(), len - done) } {
                0 => return Err(Failure::invalid(format!("pack gave {done} of its {len} bytes"))),
                more => done = done.saturating_add(more),
            }
        }
        Ok(bytes)
    }

    fn unpack(self, bytes: &[u8]) -> Result<()> {
        check_room(bytes.len(), self.len()?)?;
        // SAFETY: see `start_packing`.
        match unsafe {
            given(self.ops.unpack, "unpack")?(self.state, 0, bytes.as_ptr().cast(), bytes.len())
        } {
            UCS_OK => Ok(()),
            status => Err(Failure::new(status, "the datatype's unpack failed")),
        }
    }
}

impl Drop for Pass<'_> {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            // SAFETY: see `start_packing`.
            unsafe { finish(self.state) };
        }
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_dt_create_generic(
    ops: Option<&GenericOps>,
    context: *mut c_void,
    out: Out<'_, u64>,
) -> Status {
    status("ucp_dt_create_generic", || {
        let (ops, out) =
            (*given(ops, "the operations")?, given(out, "the place for the datatype")?);
        let generic = Box::into_raw(Box::new(Generic { ops, context }));
        out.write(generic.expose_provenance() as u64 | UCP_DATATYPE_GENERIC);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_dt_destroy(datatype: u64) {
    if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC
        && !Generic::of(datatype).is_null()
    {
        // SAFETY: it came from `ucp_dt_create_generic`, and the caller gives it up.
        drop(unsafe { Box::from_raw(Generic::of(datatype)) });
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_dt_query(datatype: u64, attr: *mut DatatypeAttr) -> Status {
    status("ucp_dt_query", || {
        not_null(attr, "the attributes")?;
        let count = field!(attr.count if UCP_DATATYPE_ATTR_FIELD_COUNT).unwrap_or(1);
        let buffer = match datatype & UCP_DATATYPE_CLASS_MASK {
            // Its size doesn't depend on any buffer, so the caller needn't give one.
            UCP_DATATYPE_CONTIG => ptr::dangling(),
            _ => field!(attr.buffer if UCP_DATATYPE_ATTR_FIELD_BUFFER).unwrap_or_default(),
        };
        // SAFETY: the caller's promise; no byte is read.
        let data = unsafe { Data::new(buffer, count, datatype) };
        fill!(attr.packed_size if UCP_DATATYPE_ATTR_FIELD_PACKED_SIZE => data?.packed_len()?);
        Ok(())
    })
}
