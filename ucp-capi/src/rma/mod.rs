//! Put and get, in all their forms.
//!
//! An `_nbx` entry point is a chain of functions with the same arguments, each of which tries the next
//! commonest case and otherwise jumps on. So the first ones need no stack frame.

mod lists;

use std::{ffi::c_void, hint, ptr, slice};

use rucx::raw::{KeyHandle, Memory, Ticket};

use crate::{
    abi::*,
    datatype::{self, BYTES, Data, Side},
    endpoint::Endpoint,
    import,
    key::offset_of,
    request::{self, Kind, Options},
    status::{Failure, Result, attempt, given, guard, pointer, status},
};

const WORD: usize = 8;
/// Parameters with which an `_nbx` call is more than a copy of `count` bytes that may return null.
const UNUSUAL: u32 = UCP_OP_ATTR_FIELD_DATATYPE
    | Options::PLACE
    | UCP_OP_ATTR_FLAG_NO_IMM_CMPL
    | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

/// Keeps a check a branch of its own, which the common case doesn't take.
#[inline]
fn usually(holds: bool) -> bool {
    if !holds {
        hint::cold_path();
    }
    holds
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Put,
    Get,
}

/// The arguments that every form has.
#[derive(Clone, Copy)]
struct Call<'a> {
    direction: Direction,
    endpoint: Option<&'a Endpoint>,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: Option<KeyHandle>,
}

/// # Safety
///
/// For each method, the promise of the exported function that it serves.
impl Call<'_> {
    /// Copies `count` bytes by loads and stores, if that is possible now.
    #[inline(always)]
    unsafe fn run_mapped(self) -> bool {
        let Self { endpoint: Some(endpoint), key: Some(key), buffer, count, .. } = self else {
            return false;
        };
        let key = &*key.get();
        let (core, offset) = (endpoint.core.raw(), offset_of(self.address, key));
        // SAFETY: the caller's promise.
        unsafe {
            match self.direction {
                _ if buffer.is_null() => false,
                Direction::Put => core.put_mapped(buffer.cast(), count, key, offset),
                Direction::Get => core.get_mapped(buffer.cast_mut().cast(), count, key, offset),
            }
        }
    }

    /// Starts a call that [is plain](Self::plain_len) as one record, if that is possible now.
    #[inline(always)]
    unsafe fn start_now<const IS_SHARED: bool>(
        self,
        param: *const RequestParam,
    ) -> Option<StatusPtr> {
        // SAFETY: the caller's promise.
        unsafe {
            let (endpoint, key) = (self.endpoint.unwrap_unchecked(), self.key.unwrap_unchecked());
            let (key, buffer) = (&*key.get(), self.buffer.cast_mut().cast());
            let (core, offset) = (endpoint.core.raw(), offset_of(self.address, key));
            if self.direction == Direction::Put {
                return core.put_now(buffer, self.count, key, offset).then(ptr::null_mut);
            }
            let options = Options::without(param, 0).unwrap_unchecked();
            let worker = Some(endpoint.worker.get()).filter(|_| !endpoint.is_loop)?;
            request::start_with::<IS_SHARED>(
                worker,
                Kind::Send,
                options,
                #[inline(always)]
                |completion| core.get_now(buffer, self.count, key, offset, completion),
            )
        }
    }

    unsafe fn jump(self, next: Link, param: *const RequestParam) -> StatusPtr {
        // SAFETY: the caller's promise.
        unsafe { next(self.endpoint, self.buffer, self.count, self.address, self.key, param) }
    }

    fn has_arguments(self) -> bool {
        usually(self.endpoint.is_some())
            && usually(self.key.is_some())
            && usually(!self.buffer.is_null())
    }

    /// Its length, if it is *plain*: it has all of its arguments, and is a copy that may return null.
    #[inline]
    unsafe fn plain_len(self, param: *const RequestParam) -> Option<usize> {
        // SAFETY: the caller's promise.
        let plain = unsafe {
            datatype::plain(self.buffer, self.count, param, UCP_OP_ATTR_FLAG_NO_IMM_CMPL)
        };
        plain.filter(|_| self.has_arguments()).map(|it| it.1)
    }

    /// Whether it is plain, and names no datatype or place, so that one test decides.
    unsafe fn is_plainest(self, param: *const RequestParam) -> bool {
        // SAFETY: the caller's promise.
        unsafe { Options::without(param, 0) }.is_some_and(|it| !it.has(UNUSUAL))
            && self.has_arguments()
    }

    /// With no bytes there needn't be a key.
    #[inline(always)]
    fn start(self, endpoint: &Endpoint, memory: Memory) -> Result<Option<Ticket>> {
        if memory.is_empty() {
            return Ok(None);
        }
        let key = &*given(self.key, "the key")?.get();
        let (core, offset) = (endpoint.core.raw(), offset_of(self.address, key));
        Ok(match self.direction {
            Direction::Put => core.put(memory, key, offset),
            Direction::Get => core.get(memory, key, offset),
        }?)
    }

    #[inline(always)]
    unsafe fn start_bytes(self, endpoint: &Endpoint) -> Result<Option<Ticket>> {
        let local = Iov { buffer: self.buffer.cast_mut().cast(), length: self.count }.checked()?;
        // SAFETY: the caller's promise.
        self.start(endpoint, unsafe { Memory::contiguous(local.buffer, local.length) })
    }

    /// Starts a call that [is plain](Self::plain_len), by any route. The core refuses an impossible count.
    #[inline(always)]
    unsafe fn start_plain(self, param: *const RequestParam) -> Result<StatusPtr> {
        // SAFETY: the caller's promise.
        unsafe {
            hint::assert_unchecked(
                self.endpoint.is_some() && self.key.is_some() && !param.is_null(),
            );
            let endpoint = given(self.endpoint, "the endpoint")?;
            let posting = endpoint.posting_as(false);
            match self.start(endpoint, Memory::contiguous(self.buffer.cast(), self.count))? {
                None => Ok(ptr::null_mut()),
                ticket => posting.hand_over(ticket, Options::read(param)?),
            }
        }
    }

    #[inline(never)]
    unsafe fn with_request(self, options: Options) -> Result<StatusPtr> {
        let endpoint = given(self.endpoint, "the endpoint")?;
        if options.datatype() == Some(UCP_DATATYPE_SGL) {
            // SAFETY: the caller's promise.
            return unsafe { lists::start(endpoint, self, options) };
        }
        let posting = endpoint.posting(options);
        let side = if self.direction == Direction::Put { Side::Send } else { Side::Receive };
        // SAFETY: the caller's promise.
        let ticket = unsafe {
            match Data::new(self.buffer, self.count, options.datatype_or_bytes())? {
                Data::Contiguous(piece) => {
                    let Iov { buffer, length: count } = import::locate(piece, options.imported())?;
                    match (Self { buffer: buffer.cast(), count, ..self }) {
                        call if call.run_mapped() => None,
                        call if options.is_now_or_never() && count > 0 => {
                            call.run_now_or_never(endpoint).map(|()| None)?
                        }
                        call => call.start_bytes(endpoint)?,
                    }
                }
                _ if options.is_now_or_never() => {
                    return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
                }
                _ => {
                    self.start(endpoint, datatype::memory(self.buffer, self.count, options, side)?)?
                }
            }
        };
        posting.hand_over(ticket, options)
    }

    /// Copies `count` bytes within the call, or changes nothing.
    #[cold]
    unsafe fn run_now_or_never(self, endpoint: &Endpoint) -> Result<()> {
        let (len, key) = (self.count, &*given(self.key, "the key")?.get());
        let (offset, room) = (offset_of(self.address, key), key.len());
        if self.direction == Direction::Put && len <= rucx::Endpoint::MAX_TRY_LEN {
            // SAFETY: the caller's promise.
            let data = unsafe { slice::from_raw_parts(self.buffer.cast(), len) };
            return Ok(endpoint.core.try_put(data, key, offset)?);
        }
        if offset.checked_add(len).is_none_or(|end| end > room) {
            let reason =
                format!("{len} bytes at offset {offset} run past the region's {room} bytes");
            return Err(Failure::new(UCS_ERR_OUT_OF_RANGE, reason));
        }
        // SAFETY: the caller's promise.
        endpoint.run_now_or_never(|| unsafe { self.run_mapped() })
    }

    /// For `_nbi`: a later flush says when it has ended.
    #[inline(always)]
    unsafe fn implicitly(self) -> Result<Status> {
        let endpoint = given(self.endpoint, "the endpoint")?;
        let worker = endpoint.worker;
        // SAFETY: the caller's promise, and the ticket is new.
        unsafe {
            if !self.run_mapped()
                && let Some(ticket) = self.start_bytes(endpoint)?
            {
                worker.get().core.raw().detach(ticket);
                return Ok(UCS_INPROGRESS);
            }
        }
        Ok(UCS_OK)
    }

    unsafe fn blocking(self) -> Result<()> {
        let endpoint = given(self.endpoint, "the endpoint")?;
        // SAFETY: the caller's promise, and the ticket is new.
        unsafe { endpoint.worker.get().wait(self.start_bytes(endpoint)?) }
    }
}

/// Defines a link of an `_nbx` chain.
macro_rules! link {
    ($(#[$attribute:meta])* $visibility:vis $name:ident, $direction:expr, |$call:ident, $param:ident| $body:expr) => {
        $(#[$attribute])*
        $visibility unsafe extern "C" fn $name(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<KeyHandle>,
            $param: *const RequestParam,
        ) -> StatusPtr {
            let $call = Call { direction: $direction, endpoint, buffer, count, address, key };
            // SAFETY: the caller's promise.
            unsafe { $body }
        }
    };
}

type Link = unsafe extern "C" fn(
    Option<&Endpoint>,
    *const c_void,
    usize,
    u64,
    Option<KeyHandle>,
    *const RequestParam,
) -> StatusPtr;

/// Defines the chain of one direction. A word has links of its own, in which its length is a constant.
macro_rules! chain {
    (
        $direction:expr, $nbx:ident, $word:ident, $bytes:ident, $record:ident, $unmapped:ident,
        $unusual:ident, $any:ident
    ) => {
        link!(#[unsafe(no_mangle)] pub(crate) $nbx, $direction, |call, param| match () {
            () if !call.is_plainest(param) => call.jump($unusual, param),
            () if call.count != WORD => call.jump($bytes, param),
            () if (Call { count: WORD, ..call }).run_mapped() => ptr::null_mut(),
            () => call.jump($word, param),
        });
        link!(#[inline(never)] $word, $direction, |call, param| {
            let call = Call { count: WORD, ..call };
            attempt(stringify!($nbx), #[inline(always)] move || call.start_now::<false>(param))
                .unwrap_or_else(|| call.jump($unmapped, param))
        });
        link!(#[inline(never)] $bytes, $direction, |call, param| {
            if call.run_mapped() { ptr::null_mut() } else { call.jump($record, param) }
        });
        link!(#[inline(never)] $record, $direction, |call, param| {
            attempt(stringify!($nbx), #[inline(always)] move || call.start_now::<false>(param))
                .unwrap_or_else(|| call.jump($unmapped, param))
        });
        link!(#[inline(never)] $unmapped, $direction, |call, param| {
            pointer(stringify!($nbx), move || {
                let shared = ($direction == Direction::Get).then(|| call.start_now::<true>(param));
                shared.flatten().map_or_else(|| call.start_plain(param), Ok)
            })
        });
        link!(#[inline(never)] $unusual, $direction, |call, param| {
            match call.plain_len(param) {
                Some(count) => Call { count, ..call }.jump($bytes, param),
                None => call.jump($any, param),
            }
        });
        link!(#[inline(never)] $any, $direction, |call, param| {
            pointer(stringify!($nbx), move || call.with_request(Options::read(param)?))
        });
    };
}

chain!(
    Direction::Put,
    ucp_put_nbx,
    put_word,
    put_bytes,
    put_record,
    put_unmapped,
    put_unusual,
    put_any
);
chain!(
    Direction::Get,
    ucp_get_nbx,
    get_word,
    get_bytes,
    get_record,
    get_unmapped,
    get_unusual,
    get_any
);

/// Exports the three older forms of one direction.
macro_rules! forms {
    ($direction:expr, $blocking:ident, $nbi:ident, $nb:ident, $nbx:ident) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $nbi(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<KeyHandle>,
        ) -> Status {
            let call = Call { direction: $direction, endpoint, buffer, count, address, key };
            // SAFETY: the caller's promise.
            guard(stringify!($nbi), move || unsafe { call.implicitly() })
                .unwrap_or_else(|error| error)
        }

        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $nb(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<KeyHandle>,
            callback: Option<SendCallback>,
        ) -> StatusPtr {
            let param = RequestParam::older(address_of!(callback), BYTES);
            let param = RequestParam { op_attr_mask: UCP_OP_ATTR_FIELD_CALLBACK, ..param };
            // SAFETY: the caller's promise.
            unsafe { $nbx(endpoint, buffer, count, address, key, &param) }
        }

        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $blocking(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<KeyHandle>,
        ) -> Status {
            let call = Call { direction: $direction, endpoint, buffer, count, address, key };
            // SAFETY: the caller's promise.
            status(stringify!($blocking), move || unsafe { call.blocking() })
        }
    };
}

forms!(Direction::Put, ucp_put, ucp_put_nbi, ucp_put_nb, ucp_put_nbx);
forms!(Direction::Get, ucp_get, ucp_get_nbi, ucp_get_nb, ucp_get_nbx);
