//! Atomics, in all their forms.

use std::{
    ffi::{c_uint, c_void},
    ptr,
};

use rucx::{
    AtomicOp, Word,
    raw::{KeyHandle, Ticket},
};

use crate::{
    abi::*,
    datatype::contiguous,
    endpoint::Endpoint,
    key::offset_of,
    request::{self, Kind, Options},
    status::{Failure, Result, attempt, given, not_null, pointer, status},
};

const WIDE: u64 = contiguous(8);
const NARROW: u64 = contiguous(4);
/// Parameters with which an `_nbx` call can't simply end at once or later.
const UNUSUAL: u32 =
    UCP_OP_ATTR_FIELD_MEMORY_TYPE | UCP_OP_ATTR_FLAG_NO_IMM_CMPL | UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL;

// The old fetching opcodes are the new ones under other names.
const _: () = assert!(
    UCP_ATOMIC_FETCH_OP_FADD == UCP_ATOMIC_OP_ADD
        && UCP_ATOMIC_FETCH_OP_SWAP == UCP_ATOMIC_OP_SWAP
        && UCP_ATOMIC_FETCH_OP_CSWAP == UCP_ATOMIC_OP_CSWAP
        && UCP_ATOMIC_FETCH_OP_FAND == UCP_ATOMIC_OP_AND
        && UCP_ATOMIC_FETCH_OP_FOR == UCP_ATOMIC_OP_OR
        && UCP_ATOMIC_FETCH_OP_FXOR == UCP_ATOMIC_OP_XOR
);

/// The operation for an opcode. A compare-swap takes its new value from the place for its result.
///
/// # Safety
///
/// `result` is null, or points to a `T` that needn't be aligned.
#[inline]
unsafe fn decode<T>(opcode: c_uint, operand: T, result: *const T) -> Option<AtomicOp<T>> {
    Some(match opcode {
        UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
        UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
        UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
        UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
        UCP_ATOMIC_OP_SWAP if !result.is_null() => AtomicOp::Swap(operand),
        UCP_ATOMIC_OP_CSWAP if !result.is_null() => {
            // SAFETY: the caller's promise.
            AtomicOp::CompareSwap { expected: operand, new: unsafe { result.read_unaligned() } }
        }
        _ => return None,
    })
}

/// One atomic, with its operands read.
#[derive(Clone, Copy)]
struct Atomic<'a, T> {
    endpoint: &'a Endpoint,
    op: AtomicOp<T>,
    /// Null if nothing is fetched.
    result: *mut T,
    key: KeyHandle,
    offset: usize,
}

/// The word that an atomic is aimed at, as the caller names it.
#[derive(Clone, Copy)]
struct Target<'a>(Option<&'a Endpoint>, u64, Option<KeyHandle>);

impl<'a> Target<'a> {
    /// # Safety
    ///
    /// `result` is null, or has room for a `T` until the atomic has ended.
    #[inline]
    unsafe fn with<T>(self, op: Option<AtomicOp<T>>, result: *mut T) -> Result<Atomic<'a, T>> {
        let (endpoint, key) = (given(self.0, "the endpoint")?, given(self.2, "the key")?);
        let op = op.ok_or_else(unknown_opcode)?;
        // A program may spin on one that ends within its call, and never call progress.
        if key.get().is_mapped() || endpoint.is_loop {
            endpoint.tick();
        }
        Ok(Atomic { endpoint, op, result, key, offset: offset_of(self.1, &key.get()) })
    }

    /// # Safety
    ///
    /// As for `with`.
    #[inline]
    unsafe fn decode<T>(
        self,
        opcode: c_uint,
        operand: T,
        result: *mut c_void,
    ) -> Result<Atomic<'a, T>> {
        // SAFETY: the caller's promise.
        unsafe { self.with(decode(opcode, operand, result.cast()), result.cast()) }
    }

    /// # Safety
    ///
    /// `result` is null, or has room for a `T`.
    unsafe fn fetch_blocking<T: Word>(self, op: AtomicOp<T>, result: *mut T) -> Result<()> {
        not_null(result, "the place for the result")?;
        // SAFETY: the caller's promise, and the atomic ends within this call.
        unsafe {
            let atomic = self.with(Some(op), result)?;
            atomic.endpoint.worker.get().wait(atomic.start()?)
        }
    }

    /// Starts an atomic that only a flush will tell the end of.
    #[inline(always)]
    fn post<T: Word>(self, opcode: c_uint, operand: T) -> Result<()> {
        // SAFETY: there is no result.
        Ok(unsafe { self.decode(opcode, operand, ptr::null_mut()) }?.start().map(drop)?)
    }
}

impl<T: Word> Atomic<'_, T> {
    /// Runs it on mapped memory, if that is possible now.
    #[inline(always)]
    fn run_directly(self) -> bool {
        let Self { endpoint, op, result, key, offset } = self;
        if result.is_null() {
            return endpoint.core.raw().atomic_mapped(op, &key.get(), offset);
        }
        // SAFETY: the promise made to `Target::with`.
        let deliver = |old| unsafe { result.write_unaligned(old) };
        endpoint.core.raw().fetch_mapped(op, &key.get(), offset).map(deliver).is_some()
    }

    /// Starts it as one record, if that is possible now.
    #[inline(always)]
    fn start_now<const IS_SHARED: bool>(self, options: Options) -> Option<StatusPtr> {
        let Self { endpoint, op, result, key, offset } = self;
        let core = endpoint.core.raw();
        if result.is_null() {
            return core.atomic_now(op, &key.get(), offset).then(ptr::null_mut);
        }
        let worker = Some(endpoint.worker.get()).filter(|_| !endpoint.is_loop)?;
        // SAFETY: the promise made to `Target::with`.
        request::start_with::<IS_SHARED>(
            worker,
            Kind::Send,
            options,
            #[inline(always)]
            |completion| unsafe { core.fetch_now(op, result, &key.get(), offset, completion) },
        )
    }

    #[inline(always)]
    fn start(self) -> rucx::Result<Option<Ticket>> {
        let Self { endpoint, op, result, key, offset } = self;
        match result.is_null() {
            _ if self.run_directly() => Ok(None),
            // Nothing of the caller's is in use, and OpenSHMEM would never free a request.
            true => endpoint.core.raw().atomic(op, &key.get(), offset).map(|()| None),
            // SAFETY: the promise made to `Target::with`.
            false => unsafe { endpoint.core.raw().fetch(op, result, &key.get(), offset) },
        }
    }

    #[inline(always)]
    fn with_request(self, options: Options) -> Result<StatusPtr> {
        let Self { endpoint, op, result, key, offset } = self;
        let posting = endpoint.posting(options);
        let ticket = match (options.is_now_or_never(), result.is_null()) {
            (true, true) => endpoint.core.try_atomic(op, &key.get(), offset).map(|()| None)?,
            (true, false) => endpoint.run_now_or_never(|| self.run_directly()).map(|()| None)?,
            (false, _) => self.start()?,
        };
        posting.hand_over(ticket, options)
    }
}

#[cold]
fn wrong_size(size: usize) -> Failure {
    Failure::invalid(format!("an atomic works on 4 or 8 bytes, not {size}"))
}

/// Only a 64-bit add on mapped memory is handled here, so that it stays short.
#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_atomic_op_nbx(
    endpoint: Option<&Endpoint>,
    opcode: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    key: Option<KeyHandle>,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe {
        if let (Some(endpoint), Some(key), 1, false) = (endpoint, key, count, operand.is_null())
            && let Some(options) = Options::without(param, UNUSUAL)
        {
            let (offset, result) = (offset_of(address, &key.get()), options.reply_buffer());
            let next = match (options.datatype(), key.get().is_mapped()) {
                (Some(WIDE), true) if opcode == UCP_ATOMIC_OP_ADD => {
                    let op = AtomicOp::Add(operand.cast::<u64>().read_unaligned());
                    let result = result.unwrap_or_default().cast();
                    if endpoint.calls.passes()
                        && (Atomic { endpoint, op, result, key, offset }).run_directly()
                    {
                        return ptr::null_mut();
                    }
                    by_any_route
                }
                (Some(WIDE), true) => on_mapped_memory::<u64>,
                (Some(WIDE), false) if result.is_none() => as_record::<u64, false, false>,
                (Some(WIDE), false) => as_record::<u64, true, false>,
                (Some(NARROW), true) => on_mapped_memory::<u32>,
                (Some(NARROW), false) => as_record::<u32, true, false>,
                _ => by_any_route,
            };
            return next(endpoint, opcode, operand, param, offset, key);
        }
        any_atomic(endpoint, opcode, operand, count, address, key, param)
    }
}

/// This and the next two take the arguments that have been checked, which all fit registers.
#[inline(never)]
unsafe extern "C" fn on_mapped_memory<T: Word>(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: *const c_void,
    param: *const RequestParam,
    offset: usize,
    key: KeyHandle,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe {
        let options = Options::without(param, 0).unwrap_unchecked();
        let result = options.reply_buffer().unwrap_or_default().cast::<T>();
        // With the opcode a constant, each is straight-line code.
        macro_rules! run {
            ($($opcode:expr),*) => {
                $(opcode == $opcode && match decode($opcode, operand.cast::<T>().read_unaligned(), result) {
                    Some(op) => Atomic { endpoint, op, result, key, offset }.run_directly(),
                    None => false,
                })||*
            };
        }
        if endpoint.calls.passes()
            && (run!(UCP_ATOMIC_OP_CSWAP, UCP_ATOMIC_OP_SWAP, UCP_ATOMIC_OP_ADD)
                || run!(UCP_ATOMIC_OP_AND, UCP_ATOMIC_OP_OR, UCP_ATOMIC_OP_XOR))
        {
            return ptr::null_mut();
        }
        by_any_route(endpoint, opcode, operand, param, offset, key)
    }
}

#[inline(never)]
unsafe extern "C" fn as_record<T: Word, const MAY_FETCH: bool, const IS_SHARED: bool>(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: *const c_void,
    param: *const RequestParam,
    offset: usize,
    key: KeyHandle,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    unsafe {
        attempt(
            "ucp_atomic_op_nbx",
            #[inline(always)]
            move || {
                let options = Options::without(param, 0).unwrap_unchecked();
                let result =
                    options.reply_buffer().filter(|_| MAY_FETCH).unwrap_or_default().cast();
                let op = decode(opcode, operand.cast::<T>().read_unaligned(), result)?;
                Atomic { endpoint, op, result, key, offset }.start_now::<IS_SHARED>(options)
            },
        )
        .unwrap_or_else(|| {
            let next =
                if MAY_FETCH && !IS_SHARED { as_record::<T, true, true> } else { by_any_route };
            next(endpoint, opcode, operand, param, offset, key)
        })
    }
}

#[inline(never)]
unsafe extern "C" fn by_any_route(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: *const c_void,
    param: *const RequestParam,
    offset: usize,
    key: KeyHandle,
) -> StatusPtr {
    let address = key.get().base_address().wrapping_add(offset) as u64;
    // SAFETY: the caller's promise.
    unsafe { any_atomic(Some(endpoint), opcode, operand, 1, address, Some(key), param) }
}

#[cold]
fn unknown_opcode() -> Failure {
    Failure::invalid("the opcode is unknown, or needs a reply buffer")
}

#[inline(never)]
unsafe extern "C" fn any_atomic(
    endpoint: Option<&Endpoint>,
    opcode: c_uint,
    operand: *const c_void,
    count: usize,
    address: u64,
    key: Option<KeyHandle>,
    param: *const RequestParam,
) -> StatusPtr {
    // SAFETY: the caller's promise.
    pointer("ucp_atomic_op_nbx", move || unsafe {
        let (options, target) = (Options::read(param)?, Target(endpoint, address, key));
        not_null(operand, "the operand")?;
        if count != 1 {
            return Err(Failure::invalid(format!("an atomic works on one element, not {count}")));
        }
        let result = options.reply_buffer().unwrap_or_default();
        match given(options.datatype(), "the datatype")? {
            WIDE => target
                .decode(opcode, operand.cast::<u64>().read_unaligned(), result)?
                .with_request(options),
            NARROW => target
                .decode(opcode, operand.cast::<u32>().read_unaligned(), result)?
                .with_request(options),
            other => Err(wrong_size((other >> UCP_DATATYPE_SHIFT) as usize)),
        }
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_atomic_fetch_nb(
    endpoint: Option<&Endpoint>,
    opcode: c_uint,
    operand: u64,
    result: *mut c_void,
    size: usize,
    address: u64,
    key: Option<KeyHandle>,
    callback: Option<SendCallback>,
) -> StatusPtr {
    let param = RequestParam::older(address_of!(callback), WIDE);
    // SAFETY: the caller's promise.
    pointer("ucp_atomic_fetch_nb", move || unsafe {
        let (options, target) = (Options::read(&param)?, Target(endpoint, address, key));
        not_null(result, "the place for the result")?;
        match size {
            8 => target.decode(opcode, operand, result)?.with_request(options),
            4 => target.decode(opcode, operand as u32, result)?.with_request(options),
            _ => Err(wrong_size(size)),
        }
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_atomic_post(
    endpoint: Option<&Endpoint>,
    opcode: c_uint,
    operand: u64,
    size: usize,
    address: u64,
    key: Option<KeyHandle>,
) -> Status {
    status("ucp_atomic_post", move || {
        let opcode = match opcode {
            UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
            UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
            UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
            UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
            _ => return Err(Failure::invalid(format!("{opcode} is not an opcode"))),
        };
        match size {
            8 => Target(endpoint, address, key).post(opcode, operand),
            4 => Target(endpoint, address, key).post(opcode, operand as u32),
            _ => Err(wrong_size(size)),
        }
    })
}

/// Exports the oldest forms for one width.
macro_rules! oldest_forms {
    ($int:ty, $add:ident, $fadd:ident, $swap:ident, $cswap:ident) => {
        #[unsafe(no_mangle)]
        pub(crate) extern "C" fn $add(
            endpoint: Option<&Endpoint>,
            operand: $int,
            address: u64,
            key: Option<KeyHandle>,
        ) -> Status {
            status(stringify!($add), || Target(endpoint, address, key).post(UCP_ATOMIC_OP_ADD, operand))
        }

        oldest_forms!(fetching $int, $fadd(operand) = AtomicOp::Add(operand));
        oldest_forms!(fetching $int, $swap(operand) = AtomicOp::Swap(operand));
        oldest_forms!(fetching $int, $cswap(expected, new) = AtomicOp::CompareSwap { expected, new });
    };
    (fetching $int:ty, $name:ident($($operand:ident),*) = $op:expr) => {
        #[unsafe(no_mangle)]
        pub(crate) unsafe extern "C" fn $name(
            endpoint: Option<&Endpoint>,
            $($operand: $int,)*
            address: u64,
            key: Option<KeyHandle>,
            result: *mut $int,
        ) -> Status {
            let target = Target(endpoint, address, key);
            // SAFETY: the caller's promise.
            status(stringify!($name), || unsafe { target.fetch_blocking($op, result) })
        }
    };
}

oldest_forms!(u32, ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
oldest_forms!(u64, ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);
