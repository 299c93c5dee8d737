//! Put and get, in all their forms.
//!
//! An `_nbx` entry point is a chain of functions with the same arguments, each of which tries the next
//! commonest case and otherwise jumps on. So the first ones need no stack frame.

mod scattered;

use std::{ffi::c_void, ptr};

use rucx::{RemoteKey, Request};

use crate::{
    abi::*,
    datatype::{BYTES, Data},
    endpoint::Endpoint,
    key::offset_of,
    request::{self, Options},
    status::{Failure, Result, given, guard, pointer, status},
};

const WORD: usize = 8;
/// Parameters with which an `_nbx` call is more than a copy of `count` bytes that may return null.
const UNUSUAL: u32 = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Direction {
    Put,
    Get,
}

/// One contiguous put or get.
#[derive(Clone, Copy)]
struct Transfer<'a> {
    direction: Direction,
    local: Iov,
    key: &'a RemoteKey,
    offset: usize,
}

impl<'a> Transfer<'a> {
    /// `None` if there are no bytes, in which case there needn't be a key.
    ///
    /// # Safety
    ///
    /// The local bytes stay valid until the transfer has ended.
    #[inline(always)]
    unsafe fn new(
        direction: Direction,
        local: Iov,
        address: u64,
        key: Option<&'a RemoteKey>,
    ) -> Result<Option<Self>> {
        if local.length == 0 {
            return Ok(None);
        }
        let key = given(key, "the key")?;
        Ok(Some(Self { direction, local: local.checked()?, key, offset: offset_of(address, key) }))
    }

    /// Runs it by loads and stores, if that is possible now.
    #[inline(always)]
    fn run_directly(self, endpoint: &Endpoint) -> bool {
        let Self { local: Iov { buffer, length }, key, offset, .. } = self;
        // SAFETY: the promise made to `new`.
        unsafe {
            match self.direction {
                Direction::Put => endpoint.core.put_if_direct(buffer, length, key, offset),
                Direction::Get => endpoint.core.get_if_direct(buffer, length, key, offset),
            }
        }
    }

    /// Sends a put as one message, if that is possible now.
    #[inline(always)]
    fn send_express(self, endpoint: &Endpoint) -> bool {
        let Self { local: Iov { buffer, length }, key, offset, .. } = self;
        // SAFETY: the promise made to `new`.
        unsafe { endpoint.core.put_if_express(buffer, length, key, offset) }
    }

    #[inline(always)]
    fn start(self, endpoint: &Endpoint) -> rucx::Result<Request> {
        let Self { local: Iov { buffer, length }, key, offset, .. } = self;
        // SAFETY: the promise made to `new`.
        unsafe {
            match self.direction {
                Direction::Put => endpoint.core.put_raw(buffer, length, key, offset),
                Direction::Get => endpoint.core.get_raw(buffer, length, key, offset),
            }
        }
    }

    /// Completes it within the call, or changes nothing.
    #[cold]
    fn run_now_or_never(self, endpoint: &Endpoint) -> Result<()> {
        let Self { local: Iov { buffer, length }, key, offset, .. } = self;
        if self.direction == Direction::Put && length <= rucx::Endpoint::MAX_TRY_LEN {
            // SAFETY: the promise made to `new`.
            let data = unsafe { std::slice::from_raw_parts(buffer, length) };
            return Ok(endpoint.core.try_put(data, key, offset)?);
        }
        self.check(endpoint)?;
        endpoint.run_now_or_never(|| self.run_directly(endpoint))
    }

    /// Fails as starting it would, and starts nothing.
    fn check(self, endpoint: &Endpoint) -> Result<()> {
        let (len, offset, room) = (self.local.length, self.offset, self.key.len());
        if offset.checked_add(len).is_none_or(|end| end > room) {
            let reason =
                format!("{len} bytes at offset {offset} run past the region's {room} bytes");
            return Err(Failure::new(UCS_ERR_OUT_OF_RANGE, reason));
        }
        Ok(Self { local: Iov { length: 0, ..self.local }, ..self }.start(endpoint).map(drop)?)
    }
}

/// The arguments that every form has.
#[derive(Clone, Copy)]
struct Call<'a> {
    direction: Direction,
    endpoint: Option<&'a Endpoint>,
    buffer: *const c_void,
    count: usize,
    address: u64,
    key: Option<&'a RemoteKey>,
}

/// # Safety
///
/// For each method, the promise of the exported function that it serves.
impl<'a> Call<'a> {
    /// The transfer, if no argument is missing and it is one of `count` bytes that may return null.
    #[inline(always)]
    unsafe fn if_plain(self, param: *const RequestParam) -> Option<(&'a Endpoint, Transfer<'a>)> {
        // SAFETY: the caller's promise.
        unsafe { Options::without(param, UNUSUAL) }.filter(|_| !self.buffer.is_null())?;
        let (local, key) =
            (Iov { buffer: self.buffer.cast_mut().cast(), length: self.count }, self.key?);
        let offset = offset_of(self.address, key);
        Some((self.endpoint?, Transfer { direction: self.direction, local, key, offset }))
    }

    #[inline(always)]
    unsafe fn if_plain_word(
        self,
        param: *const RequestParam,
    ) -> Option<(&'a Endpoint, Transfer<'a>)> {
        // SAFETY: the caller's promise.
        if self.count == WORD { unsafe { self.if_plain(param) } } else { None }
    }

    #[inline(always)]
    unsafe fn jump(self, next: Link, param: *const RequestParam) -> StatusPtr {
        // SAFETY: the caller's promise.
        unsafe { next(self.endpoint, self.buffer, self.count, self.address, self.key, param) }
    }

    /// Starts a transfer of `count` bytes; `None` if there are none.
    #[inline(always)]
    unsafe fn start_bytes(self) -> Result<Option<Request>> {
        let endpoint = given(self.endpoint, "the endpoint")?;
        let local = Iov { buffer: self.buffer.cast_mut().cast(), length: self.count };
        // SAFETY: the caller's promise.
        let transfer = unsafe { Transfer::new(self.direction, local, self.address, self.key) }?;
        Ok(transfer.map(|transfer| transfer.start(endpoint)).transpose()?)
    }

    #[inline(always)]
    unsafe fn with_request(self, options: Options) -> Result<StatusPtr> {
        if options.has(UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL) {
            // SAFETY: the caller's promise.
            return unsafe { self.with_unusual_request(options) };
        }
        let worker = given(self.endpoint, "the endpoint")?.worker;
        // SAFETY: the caller's promise.
        match unsafe { self.start_bytes() }? {
            Some(operation) => request::hand_over(worker.get(), operation, options),
            None => request::ended(worker.get(), options, None),
        }
    }

    #[inline(never)]
    unsafe fn with_unusual_request(self, options: Options) -> Result<StatusPtr> {
        let endpoint = given(self.endpoint, "the endpoint")?;
        let (worker, datatype) = (endpoint.worker.get(), options.datatype().unwrap_or(BYTES));
        if datatype == UCP_DATATYPE_SGL {
            // SAFETY: the caller's promise.
            let transfers = unsafe { scattered::of_lists(self, options) }?;
            return scattered::start(endpoint, &transfers, options);
        }
        // SAFETY: the caller's promise.
        let transfer = match unsafe { Data::new(self.buffer, self.count, datatype) }? {
            Data::Contiguous(local) => {
                // SAFETY: the caller's promise.
                unsafe { Transfer::new(self.direction, local, self.address, self.key) }?
            }
            Data::Pieces(pieces) => {
                // SAFETY: the caller's promise.
                let transfers = unsafe { scattered::of_pieces(self, pieces) }?;
                return scattered::start(endpoint, &transfers, options);
            }
            Data::Generic(..) => return Err(Failure::unsupported("RMA takes no generic datatype")),
        };
        match transfer {
            Some(transfer) if options.is_now_or_never() => transfer.run_now_or_never(endpoint)?,
            Some(transfer) => {
                return request::hand_over(worker, transfer.start(endpoint)?, options);
            }
            None => {}
        }
        request::ended(worker, options, None)
    }

    /// For `_nbi`: a later flush says when it has ended.
    #[inline(always)]
    unsafe fn implicitly(self) -> Result<Status> {
        // SAFETY: the caller's promise.
        let Some(mut operation) = unsafe { self.start_bytes() }? else { return Ok(UCS_OK) };
        Ok(operation.test().map_or(Ok(UCS_INPROGRESS), |outcome| outcome.map(|()| UCS_OK))?)
    }

    unsafe fn blocking(self) -> Result<()> {
        // SAFETY: the caller's promise.
        let Some(operation) = unsafe { self.start_bytes() }? else { return Ok(()) };
        given(self.endpoint, "the endpoint")?.worker.get().wait(operation)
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
            key: Option<&RemoteKey>,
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
    Option<&RemoteKey>,
    *const RequestParam,
) -> StatusPtr;

link!(#[unsafe(no_mangle)] pub(crate) ucp_put_nbx, Direction::Put, |call, param| {
    match call.if_plain_word(param) {
        Some((endpoint, word)) if word.run_directly(endpoint) => ptr::null_mut(),
        Some((endpoint, word)) => put_word(endpoint, call.buffer, word.offset, call.address, word.key, param),
        None => call.jump(put_mapped, param),
    }
});

#[inline(never)]
unsafe extern "C" fn put_word(
    endpoint: &Endpoint,
    buffer: *const c_void,
    offset: usize,
    address: u64,
    key: &RemoteKey,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe {
        match endpoint.core.put_word_if_in_burst(buffer.cast(), key, offset) {
            true => ptr::null_mut(),
            false => put_express(Some(endpoint), buffer, WORD, address, Some(key), param),
        }
    }
}

link!(
    #[inline(never)]
    put_mapped,
    Direction::Put,
    |call, param| match call.if_plain(param) {
        Some((endpoint, put)) if put.run_directly(endpoint) => ptr::null_mut(),
        _ => call.jump(put_express, param),
    }
);

link!(
    #[inline(never)]
    put_express,
    Direction::Put,
    |call, param| pointer("ucp_put_nbx", move || {
        Ok(match call.if_plain(param) {
            Some((endpoint, put)) if put.send_express(endpoint) => ptr::null_mut(),
            _ => call.jump(put_any, param),
        })
    })
);

link!(
    #[inline(never)]
    put_any,
    Direction::Put,
    |call, param| pointer("ucp_put_nbx", move || call.with_request(Options::read(param)?))
);

link!(#[unsafe(no_mangle)] pub(crate) ucp_get_nbx, Direction::Get, |call, param| {
    match call.if_plain_word(param) {
        Some((endpoint, word)) if word.run_directly(endpoint) => ptr::null_mut(),
        Some(_) => call.jump(get_any, param),
        None => call.jump(get_mapped, param),
    }
});

link!(
    #[inline(never)]
    get_mapped,
    Direction::Get,
    |call, param| match call.if_plain(param) {
        Some((endpoint, get)) if get.run_directly(endpoint) => ptr::null_mut(),
        _ => call.jump(get_any, param),
    }
);

link!(
    #[inline(never)]
    get_any,
    Direction::Get,
    |call, param| pointer("ucp_get_nbx", move || call.with_request(Options::read(param)?))
);

/// Exports the three older forms of one direction.
macro_rules! forms {
    ($direction:expr, $blocking:ident, $nbi:ident, $nb:ident) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $nbi(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<&RemoteKey>,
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
            key: Option<&RemoteKey>,
            callback: Option<SendCallback>,
        ) -> StatusPtr {
            let call = Call { direction: $direction, endpoint, buffer, count, address, key };
            // SAFETY: the caller's promise.
            pointer(stringify!($nb), move || unsafe { call.with_request(Options::nb(callback)) })
        }

        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $blocking(
            endpoint: Option<&Endpoint>,
            buffer: *const c_void,
            count: usize,
            address: u64,
            key: Option<&RemoteKey>,
        ) -> Status {
            let call = Call { direction: $direction, endpoint, buffer, count, address, key };
            // SAFETY: the caller's promise.
            status(stringify!($blocking), move || unsafe { call.blocking() })
        }
    };
}

forms!(Direction::Put, ucp_put, ucp_put_nbi, ucp_put_nb);
forms!(Direction::Get, ucp_get, ucp_get_nbi, ucp_get_nb);
