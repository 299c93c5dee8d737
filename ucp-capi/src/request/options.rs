//! How a caller wants to hear that an operation has ended.

use std::{ffi::c_void, hint, mem, ptr};

use crate::{
    abi::*,
    datatype::BYTES,
    import,
    memory::Handle,
    status::{Failure, Result, not_null},
};

/// What a request's callback is told, beside its status.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Nothing.
    Send,
    /// Nothing; it is a flush or a close.
    Flush,
    /// The tag and the length.
    Tagged,
    /// The length.
    Bytes,
}

#[derive(Clone, Copy)]
pub(super) struct Callback {
    /// It may be null.
    function: *const c_void,
    data: *mut c_void,
}

impl Callback {
    pub(super) const NONE: Self = Self { function: ptr::null(), data: ptr::null_mut() };

    pub(super) fn is_some(self) -> bool {
        !self.function.is_null()
    }

    /// An `_nb` call's callback lacks the last argument, which C's calling conventions let it ignore.
    ///
    /// # Safety
    ///
    /// The promise of the call that gave the callback.
    #[inline]
    pub(super) unsafe fn run(self, kind: Kind, request: StatusPtr, status: Status, info: TagInfo) {
        let Self { function, data } = self;
        macro_rules! call {
            ($type:ty $(, $detail:expr)?) => {
                // SAFETY: the caller's promise; the kind of call decides the kind of function.
                unsafe { mem::transmute::<*const c_void, $type>(function)(request, status, $($detail,)? data) }
            };
        }
        match kind {
            _ if function.is_null() => {}
            Kind::Send | Kind::Flush => call!(SendNbxCallback),
            Kind::Tagged => call!(TagCallback, &mut { info }),
            Kind::Bytes => call!(ReceiveCallback, info.length),
        }
    }
}

/// A `ucp_request_param_t`, read only as far as needed.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    mask: u32,
    source: *const RequestParam,
}

impl RequestParam {
    /// What an older form of a call stands for. The callback may be null.
    pub(crate) fn older(callback: *const c_void, datatype: u64) -> Self {
        let op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_DATATYPE;
        // SAFETY: every field is a number or a pointer.
        Self { op_attr_mask, cb: callback, datatype, ..unsafe { mem::zeroed() } }
    }

    pub(crate) fn with(self, bits: u32) -> Self {
        Self { op_attr_mask: self.op_attr_mask | bits, ..self }
    }
}

/// A field of the parameters, if their mask names it.
macro_rules! option {
    ($options:ident . $name:ident if $bit:expr) => {
        // SAFETY: the promise made to `read`.
        $options.has($bit).then(|| unsafe { (*$options.source).$name })
    };
}

impl Options {
    /// No option at all.
    pub(crate) const NONE: Self = Self { mask: 0, source: ptr::null() };

    /// The bits by which a buffer may be other than the process's own memory.
    pub(crate) const PLACE: u32 = UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE;

    /// # Safety
    ///
    /// `param` is null, or valid for the fields that its mask names as long as the value is used.
    #[inline]
    pub(crate) unsafe fn read(param: *const RequestParam) -> Result<Self> {
        #[cold]
        fn on_gpu() -> Failure {
            Failure::unsupported("the buffer is a GPU's, and rucx moves only the host's memory")
        }
        // SAFETY: the caller's promise.
        let options = unsafe { Self::read_without_buffer(param) }?;
        if options.is_on_gpu() { Err(on_gpu()) } else { Ok(options) }
    }

    /// The same for a flush or a close.
    pub(crate) unsafe fn read_without_buffer(param: *const RequestParam) -> Result<Self> {
        not_null(param, "the request's parameters")?;
        // SAFETY: the caller's promise.
        Ok(Self { mask: unsafe { (*param).op_attr_mask }, source: param })
    }

    /// The parameters, unless they are null or have one of these bits. For the fast paths. Those of
    /// the [place](Self::PLACE) count only if the memory is imported, or a GPU's.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read).
    #[inline]
    pub(crate) unsafe fn without(param: *const RequestParam, bits: u32) -> Option<Self> {
        // SAFETY: the caller's promise.
        let mask = (!param.is_null()).then(|| unsafe { (*param).op_attr_mask })?;
        let options = Self { mask, source: param };
        if options.has(bits) {
            hint::cold_path();
            if options.has(bits & !Self::PLACE)
                || options.imported().is_some()
                || options.is_on_gpu()
            {
                return None;
            }
        }
        Some(options)
    }

    /// The processor reaches managed memory, and "unknown" has had other numbers in older headers.
    fn is_on_gpu(self) -> bool {
        matches!(
            option!(self.memory_type if UCP_OP_ATTR_FIELD_MEMORY_TYPE),
            Some(UCS_MEMORY_TYPE_CUDA | UCS_MEMORY_TYPE_ROCM | UCS_MEMORY_TYPE_ZE_DEVICE)
        )
    }

    /// The handle of the call's buffer, if that is another process's memory.
    pub(crate) fn imported<'a>(self) -> Option<&'a Handle> {
        // SAFETY: the promise made to `read`.
        option!(self.memh if UCP_OP_ATTR_FIELD_MEMH).and_then(|it| unsafe { import::imported(it) })
    }

    pub(crate) fn ignoring(self, bits: u32) -> Self {
        Self { mask: self.mask & !bits, ..self }
    }

    pub(crate) fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    /// Whether the caller wants an error rather than a request.
    pub(crate) fn is_now_or_never(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    pub(crate) fn flags(self) -> u32 {
        option!(self.flags if UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0)
    }

    pub(crate) fn datatype(self) -> Option<u64> {
        option!(self.datatype if UCP_OP_ATTR_FIELD_DATATYPE)
    }

    pub(crate) fn datatype_or_bytes(self) -> u64 {
        self.datatype().unwrap_or(BYTES)
    }

    pub(super) fn are_none(self) -> bool {
        self.mask == 0
    }

    pub(super) fn has_packer(self) -> bool {
        self.datatype().is_some_and(|it| it & UCP_DATATYPE_CLASS_MASK == UCP_DATATYPE_GENERIC)
    }

    pub(crate) fn reply_buffer(self) -> Option<*mut c_void> {
        option!(self.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    /// Tells the caller what a receive has matched within its call, if it asked.
    #[inline]
    pub(crate) fn tell_received(self, kind: Kind, info: TagInfo) {
        let place = option!(self.recv_info if UCP_OP_ATTR_FIELD_RECV_INFO).unwrap_or_default();
        // SAFETY: the promise made to `read`; the kind of call decides what the place is for.
        unsafe {
            match kind {
                _ if place.is_null() => {}
                Kind::Tagged => place.cast::<TagInfo>().write(info),
                _ => place.write(info.length),
            }
        }
    }

    /// The remote side's datatype, descriptor and count.
    pub(crate) fn remote(self) -> Option<(u64, *const RemoteSgl, usize)> {
        Some((
            option!(self.remote_datatype if UCP_OP_ATTR_FIELD_REMOTE_DATATYPE)?,
            option!(self.remote if UCP_OP_ATTR_FIELD_REMOTE)?,
            option!(self.remote_count if UCP_OP_ATTR_FIELD_REMOTE_COUNT)?,
        ))
    }

    pub(super) fn callers_request(self) -> Option<*mut c_void> {
        option!(self.request if UCP_OP_ATTR_FIELD_REQUEST)
    }

    #[inline]
    pub(super) fn callback(self) -> Callback {
        Callback {
            function: option!(self.cb if UCP_OP_ATTR_FIELD_CALLBACK).unwrap_or_default(),
            data: option!(self.user_data if UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default(),
        }
    }
}
