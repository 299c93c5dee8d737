//! `ucp_datatype_t`: how a buffer and a count come to bytes.

use std::{ffi::c_void, mem::MaybeUninit, ptr, slice};

use rucx::{
    raw::{Memory, Packer},
    transport::View,
};

use crate::{
    abi::*,
    import,
    memory::Handle,
    request::Options,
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
            Self::Generic(generic, buffer, count) => generic.start(buffer, count, Side::Send)?.len,
        })
    }

    /// The core's view of it.
    ///
    /// # Safety
    ///
    /// The promise made to `new` holds until the operation has ended, but for an array of pieces.
    #[inline(always)]
    unsafe fn memory(self, side: Side) -> Result<Memory> {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::Contiguous(piece) => Ok(Memory::contiguous(piece.buffer, piece.length)),
                Self::Generic(generic, buffer, count) => {
                    let pass = generic.start(buffer, count, side)?;
                    Ok(if side == Side::Send {
                        Memory::packing(pass)
                    } else {
                        Memory::unpacking(pass)
                    })
                }
                Self::Pieces(_) => self.located_memory(None),
            }
        }
    }

    #[inline(never)]
    unsafe fn located_memory(self, imported: Option<&Handle>) -> Result<Memory> {
        // SAFETY: the caller's promise.
        unsafe {
            Ok(match self {
                Self::Contiguous(piece) | Self::Pieces(&[piece]) => {
                    let piece = import::locate(piece, imported)?;
                    Memory::contiguous(piece.buffer, piece.length)
                }
                Self::Pieces(pieces) => {
                    let pieces = pieces.iter().map(|&piece| import::locate(piece, imported));
                    let pieces = pieces.collect::<Result<Vec<_>>>()?.into_iter();
                    let len = self.packed_len()?;
                    Memory::pieces(len, pieces.map(|it| (it.buffer.cast_const(), it.length)))
                }
                Self::Generic(..) => {
                    return Err(Failure::invalid("a generic datatype can't use imported memory"));
                }
            })
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// The memory of a call that takes a buffer, a count and a datatype among its options.
///
/// # Safety
///
/// As for [`Data::new`] and [`Data::memory`].
#[inline(always)]
pub(crate) unsafe fn memory(
    buffer: *const c_void,
    count: usize,
    options: Options,
    side: Side,
) -> Result<Memory> {
    // SAFETY: the caller's promise.
    unsafe {
        let data = Data::new(buffer, count, options.datatype_or_bytes())?;
        match options.imported() {
            None => data.memory(side),
            imported => data.located_memory(imported),
        }
    }
}

/// The options and the length in bytes of a call that has contiguous data, may return a request, and
/// has no `unusual` bit. Most calls are such, and their entry points handle nothing else.
///
/// # Safety
///
/// As for [`Options::read`].
#[inline]
pub(crate) unsafe fn plain(
    buffer: *const c_void,
    count: usize,
    param: *const RequestParam,
    unusual: u32,
) -> Option<(Options, usize)> {
    let unusual = unusual | Options::PLACE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;
    // SAFETY: the caller's promise.
    let options = unsafe { Options::without(param, unusual) }?;
    let len = match options.datatype() {
        None => count,
        Some(datatype) if datatype & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_CONTIG => {
            count.checked_mul(element_len(datatype))?
        }
        Some(_) => return None,
    };
    Iov { buffer: buffer.cast_mut().cast(), length: len }.exists().then_some((options, len))
}

/// Offers `send` the bytes of a short list in one piece, and says whether it has sent them. That spares
/// the allocations of a cursor, which take longer than all else.
///
/// # Safety
///
/// As for [`Data::new`].
#[inline]
pub(crate) unsafe fn send_short_list(
    (buffer, count): (*const c_void, usize),
    options: Options,
    send: impl FnOnce(*const u8, usize) -> bool,
) -> bool {
    // SAFETY: the caller's promise.
    options.datatype() == Some(UCP_DATATYPE_IOV)
        && options.imported().is_none()
        && unsafe { send_joined(buffer, count, send) }
}

/// Apart, so that other calls don't touch its stack.
#[inline(never)]
unsafe fn send_joined(
    buffer: *const c_void,
    count: usize,
    send: impl FnOnce(*const u8, usize) -> bool,
) -> bool {
    // SAFETY: the caller's promise.
    let Ok(Data::Pieces(pieces)) = (unsafe { Data::new(buffer, count, UCP_DATATYPE_IOV) }) else {
        return false;
    };
    let (mut joined, mut len) = ([MaybeUninit::<u8>::uninit(); 8 << 10], 0);
    for piece in pieces.iter().filter(|piece| piece.length > 0) {
        let Some(room) = joined[len..].get_mut(..piece.length) else { return false };
        // SAFETY: the caller's promise, and the room is as long.
        unsafe { piece.buffer.copy_to_nonoverlapping(room.as_mut_ptr().cast(), room.len()) };
        len += room.len();
    }
    send(joined.as_ptr().cast(), len)
}

/// The size of one element, which a stream's receive doesn't split.
#[inline]
pub(crate) fn element_len(datatype: u64) -> usize {
    match datatype & UCP_DATATYPE_CLASS_MASK {
        UCP_DATATYPE_CONTIG => (datatype >> UCP_DATATYPE_SHIFT) as usize,
        _ => 1,
    }
}

// SAFETY: it only names memory, whose owner has promised it to the operation.
unsafe impl Send for Iov {}

impl Iov {
    #[inline]
    pub(crate) fn checked(self) -> Result<Self> {
        #[cold]
        fn impossible(piece: Iov) -> Failure {
            Failure::invalid(format!("there can't be {} bytes at {:p}", piece.length, piece.buffer))
        }
        if self.exists() { Ok(self) } else { Err(impossible(self)) }
    }

    fn exists(self) -> bool {
        self.length <= if self.buffer.is_null() { 0 } else { isize::MAX as usize }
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

/// One pass of the program's packer or unpacker over a buffer. The datatype may be destroyed before it.
struct Pass {
    ops: GenericOps,
    state: *mut c_void,
    len: usize,
}

// SAFETY: it runs only within the program's own calls on the worker, as in UCX.
unsafe impl Send for Pass {}

impl Generic {
    fn of(datatype: u64) -> *mut Self {
        ptr::with_exposed_provenance_mut((datatype & !UCP_DATATYPE_CLASS_MASK) as usize)
    }

    #[inline(never)]
    fn start(&self, buffer: *mut c_void, count: usize, side: Side) -> Result<Box<Pass>> {
        let (ops, packed_size) = (self.ops, given(self.ops.packed_size, "packed_size")?);
        // SAFETY: here and in `Pass`, the promises of `ucp_dt_create_generic` and `Data::new`.
        unsafe {
            let state = match side {
                Side::Send => given(ops.start_pack, "start_pack")?(self.context, buffer, count),
                Side::Receive => {
                    given(ops.start_unpack, "start_unpack")?(self.context, buffer, count)
                }
            };
            Ok(Box::new(Pass { ops, state, len: packed_size(state) }))
        }
    }
}

impl Packer for Pass {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> usize {
        let Some(pack) = self.ops.pack else { return 0 };
        // SAFETY: see `start`; that is the room there is.
        unsafe { pack(self.state, offset, into.as_mut_ptr().cast(), into.len()) }
    }

    fn unpack(&mut self, offset: usize, bytes: View<'_>) -> Result<(), i32> {
        let unpack = self.ops.unpack.ok_or(i32::from(UCS_ERR_INVALID_PARAM))?;
        // SAFETY: see `start`.
        match unsafe { unpack(self.state, offset, bytes.as_ptr().cast(), bytes.len()) } {
            UCS_OK => Ok(()),
            status => Err(status.into()),
        }
    }
}

impl Drop for Pass {
    fn drop(&mut self) {
        if let Some(finish) = self.ops.finish {
            // SAFETY: see `start`.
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
