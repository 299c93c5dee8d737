//! `ucp_rkey_h`, which is a [`KeyHandle`], and its packed form.

use std::ffi::{c_int, c_void};

use rucx::RemoteKey;
use rucx::raw::KeyHandle;

use crate::{
    abi::*,
    context::Context,
    endpoint::Endpoint,
    memory::Handle,
    status::{Failure, Out, Result, given, not_null, status},
    text,
    worker::Worker,
};

/// Where a remote address is in the key's region. An address below the region wraps around to an
/// offset past its end, which the core refuses.
pub(crate) fn offset_of(address: u64, key: &RemoteKey) -> usize {
    (address as usize).wrapping_sub(key.base_address())
}

fn pack(handle: Option<&Handle>, out: Out<'_, *mut u8>, out_len: Out<'_, usize>) -> Result<()> {
    let key = given(handle, "the memory handle")?.region.key();
    given(out_len, "the place for the size")?.write(key.len());
    given(out, "the place for the buffer")?.write(text::copy_for_caller(key)?);
    Ok(())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_rkey_pack(
    _: *const Context,
    handle: Option<&Handle>,
    out: Out<'_, *mut u8>,
    out_len: Out<'_, usize>,
) -> Status {
    status("ucp_rkey_pack", || pack(handle, out, out_len))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_memh_pack(
    handle: Option<&Handle>,
    params: *const MemhPackParams,
    out: Out<'_, *mut u8>,
    out_len: Out<'_, usize>,
) -> Status {
    status("ucp_memh_pack", || {
        not_null(params, "the parameters")?;
        let flags = field!(params.flags if UCP_MEMH_PACK_PARAM_FIELD_FLAGS).unwrap_or(0);
        if flags & UCP_MEMH_PACK_FLAG_EXPORT != 0 {
            given(handle, "the memory handle")?.check_exportable()?;
        }
        pack(handle, out, out_len)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_buffer_release(buffer: *mut u8) {
    // SAFETY: it came from `copy_for_caller`, or is null.
    unsafe { libc::free(buffer.cast()) };
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_memh_buffer_release(buffer: *mut u8, _params: *const c_void) {
    // SAFETY: the caller's promise.
    unsafe { ucp_rkey_buffer_release(buffer) };
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_ep_rkey_unpack(
    endpoint: Option<&Endpoint>,
    packed: *const u8,
    out: Out<'_, KeyHandle>,
) -> Status {
    status("ucp_ep_rkey_unpack", || {
        let context = &given(endpoint, "the endpoint")?.worker.get().context.core;
        // SAFETY: the caller's promise.
        let key = context.unpack_key(unsafe { text::packed(packed, "the packed key") }?)?;
        given(out, "the place for the key")?.write(KeyHandle::new(key));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_destroy(key: Option<KeyHandle>) {
    status("ucp_rkey_destroy", || {
        // SAFETY: the caller's promise.
        key.inspect(|key| unsafe { key.destroy() });
        Ok(())
    });
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_rkey_ptr(
    key: Option<KeyHandle>,
    address: u64,
    out: Out<'_, *mut u8>,
) -> Status {
    status("ucp_rkey_ptr", || {
        let (key, out) = (&*given(key, "the key")?.get(), given(out, "the place for the pointer")?);
        let start = key.as_ptr().map_err(|error| {
            tracing::debug!(target: "libucp", "ucp_rkey_ptr: {error}");
            Failure::expected(UCS_ERR_UNREACHABLE)
        })?;
        let offset = offset_of(address, key);
        if offset > key.len() {
            let reason = format!("{address:#x} is outside the key's region");
            return Err(Failure::new(UCS_ERR_INVALID_ADDR, reason));
        }
        out.write(start.wrapping_add(offset));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_rkey_compare(
    _: *const Worker,
    first: Option<KeyHandle>,
    second: Option<KeyHandle>,
    params: *const RkeyCompareParams,
    out: Out<'_, c_int>,
) -> Status {
    status("ucp_rkey_compare", || {
        not_null(params, "the parameters")?;
        if let Some(mask) = field!(params.field_mask if u64::MAX) {
            return Err(Failure::invalid(format!("the parameters have no fields {mask:#x}")));
        }
        let order =
            given(first, "the first key")?.get().cmp(&given(second, "the second key")?.get());
        given(out, "the place for the result")?.write(order as c_int);
        Ok(())
    })
}
