//! How a caller wants to hear that an operation has ended.

use std::{ffi::c_void, hint, mem, ptr};

use crate::{
    abi::*,
    status::{Result, not_null},
};

#[derive(Clone, Copy)]
pub(super) enum Callback {
    None,
    Send(SendCallback),
    SendNbx(SendNbxCallback, *mut c_void),
    Receive(ReceiveCallback, usize, *mut c_void),
}

impl Callback {
    pub(super) fn is_some(self) -> bool {
        !matches!(self, Self::None)
    }

    /// # Safety
    ///
    /// The promise of the call that gave the callback.
    pub(super) unsafe fn run(self, request: *mut c_void, status: Status) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::None => {}
                Self::Send(callback) => callback(request, status),
                Self::SendNbx(callback, data) => callback(request, status, data),
                Self::Receive(callback, len, data) => callback(request, status, len, data),
            }
        }
    }
}

/// A `ucp_request_param_t`, read only as far as needed, or what an `_nb` call has in its place.
#[derive(Clone, Copy)]
pub(crate) struct Options {
    mask: u32,
    /// The parameters, or with [`Self::NB`] the callback.
    source: *const RequestParam,
}

/// A field of the parameters, if their mask names it.
macro_rules! option {
    ($options:ident . $name:ident if $bit:expr) => {
        // SAFETY: the promise made to `read`. An `_nb` call's mask names no field.
        $options.has($bit).then(|| unsafe { (*$options.source).$name })
    };
}

impl Options {
    /// A bit that `read` never sets.
    const NB: u32 = 1 << 31;

    /// # Safety
    ///
    /// `param` is null, or valid for the fields that its mask names as long as the value is used.
    #[inline(always)]
    pub(crate) unsafe fn read(param: *const RequestParam) -> Result<Self> {
        not_null(param, "the request's parameters")?;
        // SAFETY: the caller's promise.
        Ok(Self { mask: unsafe { (*param).op_attr_mask } & !Self::NB, source: param })
    }

    /// The parameters, unless they are null or have one of these bits. For the fast paths.
    ///
    /// # Safety
    ///
    /// As for [`read`](Self::read).
    #[inline(always)]
    pub(crate) unsafe fn without(param: *const RequestParam, bits: u32) -> Option<Self> {
        // SAFETY: the caller's promise.
        let mask = (!param.is_null()).then(|| unsafe { (*param).op_attr_mask })?;
        if mask & bits != 0 {
            hint::cold_path();
            return None;
        }
        Some(Self { mask: mask & !Self::NB, source: param })
    }

    pub(crate) fn nb(callback: Option<SendCallback>) -> Self {
        Self { mask: Self::NB, source: callback.map_or(ptr::null(), |it| it as *const _) }
    }

    #[inline(always)]
    pub(crate) fn has(self, bits: u32) -> bool {
        self.mask & bits != 0
    }

    /// Whether the caller wants an error rather than a request.
    #[inline(always)]
    pub(crate) fn is_now_or_never(self) -> bool {
        self.has(UCP_OP_ATTR_FLAG_FORCE_IMM_CMPL)
    }

    #[inline(always)]
    pub(crate) fn flags(self) -> u32 {
        option!(self.flags if UCP_OP_ATTR_FIELD_FLAGS).unwrap_or(0)
    }

    #[inline(always)]
    pub(crate) fn datatype(self) -> Option<u64> {
        option!(self.datatype if UCP_OP_ATTR_FIELD_DATATYPE)
    }

    #[inline(always)]
    pub(crate) fn reply_buffer(self) -> Option<*mut c_void> {
        option!(self.reply_buffer if UCP_OP_ATTR_FIELD_REPLY_BUFFER)
    }

    pub(crate) fn received_length(self) -> Option<*mut usize> {
        option!(self.recv_info if UCP_OP_ATTR_FIELD_RECV_INFO).filter(|it| !it.is_null())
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

    /// `received` is the length, if the operation is a receive.
    pub(super) fn callback(self, received: Option<usize>) -> Callback {
        let function = match self.has(Self::NB) {
            true => self.source.cast::<c_void>(),
            false => option!(self.cb if UCP_OP_ATTR_FIELD_CALLBACK).unwrap_or_default(),
        };
        let data = option!(self.user_data if UCP_OP_ATTR_FIELD_USER_DATA).unwrap_or_default();
        // SAFETY: it isn't null, and the kind of call decides which kind of function it is.
        unsafe {
            match received {
                _ if function.is_null() => Callback::None,
                _ if self.has(Self::NB) => {
                    Callback::Send(mem::transmute::<*const c_void, SendCallback>(function))
                }
                Some(len) => Callback::Receive(
                    mem::transmute::<*const c_void, ReceiveCallback>(function),
                    len,
                    data,
                ),
                None => Callback::SendNbx(
                    mem::transmute::<*const c_void, SendNbxCallback>(function),
                    data,
                ),
            }
        }
    }
}
