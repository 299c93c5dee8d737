//! `ucp_mem_h`, which is a boxed [`Handle`].

use std::{ffi::c_uint, ptr};

use rucx::{Region, Rights};

use crate::{
    abi::*,
    context::Context,
    status::{Failure, Out, Result, given, not_null, status},
    text,
};

pub(crate) struct Handle {
    pub(crate) region: Region,
    pub(crate) context: rucx::Context,
    /// Where imported memory is in the process that exported it.
    pub(crate) exporters_address: Option<usize>,
}

impl Handle {
    pub(crate) fn new(context: &rucx::Context, region: Region) -> Self {
        Self { region, context: context.clone(), exporters_address: None }
    }

    /// What the program calls its first byte.
    pub(crate) fn address(&self) -> *mut u8 {
        self.exporters_address.map_or(self.region.as_ptr(), ptr::without_provenance_mut)
    }
}

fn rights_for(prot: c_uint) -> Rights {
    match (prot & UCP_MEM_MAP_PROT_REMOTE_READ != 0, prot & UCP_MEM_MAP_PROT_REMOTE_WRITE != 0) {
        (true, true) => Rights::ALL,
        (true, false) => Rights::READ,
        (false, true) => Rights::WRITE,
        (false, false) => Rights::NONE,
    }
}

/// "Unknown" follows the last memory type, so its number has grown from header to header.
fn check_memory_type(memory_type: c_uint, api_minor: c_uint) -> Result<()> {
    let is_unknown = if api_minor < API_VERSION[1] {
        memory_type > UCS_MEMORY_TYPE_ROCM_MANAGED
    } else {
        memory_type >= UCS_MEMORY_TYPE_UNKNOWN
    };
    if memory_type == UCS_MEMORY_TYPE_HOST || is_unknown {
        return Ok(());
    }
    Err(Failure::unsupported(format!("rucx maps only host memory, not type {memory_type}")))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_map(
    context: Option<&Context>,
    params: *const MemMapParams,
    out: Out<'_, Box<Handle>>,
) -> Status {
    status("ucp_mem_map", || {
        let (context, out) =
            (given(context, "the context")?, given(out, "the place for the handle")?);
        not_null(params, "the parameters")?;
        if let Some(memory_type) = field!(params.memory_type if UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
        {
            check_memory_type(memory_type, context.api_minor)?;
        }
        let flags = field!(params.flags if UCP_MEM_MAP_PARAM_FIELD_FLAGS).unwrap_or(0);
        let rights =
            field!(params.prot if UCP_MEM_MAP_PARAM_FIELD_PROT).map_or(Rights::ALL, rights_for);

        let (is_lazy, is_locked) =
            (flags & UCP_MEM_MAP_NONBLOCK != 0, flags & UCP_MEM_MAP_LOCK != 0);
        if is_lazy && is_locked {
            return Err(Failure::invalid("UCP_MEM_MAP_LOCK excludes UCP_MEM_MAP_NONBLOCK"));
        }
        let mut builder =
            context.core.region_builder(rights).lazy(is_lazy).require_pinned(is_locked);
        let exported =
            field!(params.exported_memh_buffer if UCP_MEM_MAP_PARAM_FIELD_EXPORTED_MEMH_BUFFER);
        if let Some(exported) = exported.filter(|it| !it.is_null()) {
            if flags & (UCP_MEM_MAP_ALLOCATE | UCP_MEM_MAP_FIXED) != 0 {
                return Err(Failure::invalid("memory that is imported can't also be allocated"));
            }
            // SAFETY: the caller's promise.
            let exported = unsafe { text::packed(exported.cast(), "the exported handle") }?;
            out.write(Box::new(Handle::import(&context.core, builder, exported)?));
            return Ok(());
        }
        let len = given(field!(params.length if UCP_MEM_MAP_PARAM_FIELD_LENGTH), "the length")?;
        let address = field!(params.address if UCP_MEM_MAP_PARAM_FIELD_ADDRESS).unwrap_or_default();
        // An adapter works on whole words. Any other region keeps the CPU for all of its atomics.
        let is_hint = flags & UCP_MEM_MAP_ALLOCATE != 0 && flags & UCP_MEM_MAP_FIXED == 0;
        let is_words = len > 0 && (len | if is_hint { 0 } else { address.addr() }) % 8 == 0;
        if let Some(port) = &context.atomic_device
            && is_words
            && rights.contains(Rights::ATOMIC)
        {
            builder = builder.atomic_device(port);
        }
        let region = match (flags & UCP_MEM_MAP_ALLOCATE != 0, flags & UCP_MEM_MAP_FIXED != 0) {
            // SAFETY: the caller keeps the memory until it unmaps it.
            (false, false) => unsafe { builder.register_raw(address, len) },
            // SAFETY: there are no bytes. Programs expect such a region's address to be null.
            (true, false) if len == 0 => unsafe { builder.register_raw(ptr::null_mut(), 0) },
            (true, false) => builder.allocate(len),
            // SAFETY: by these flags the caller gives up what is mapped there.
            (true, true) => unsafe { builder.allocate_at(address, len) },
            (false, true) => {
                return Err(Failure::invalid("UCP_MEM_MAP_FIXED needs UCP_MEM_MAP_ALLOCATE"));
            }
        };
        out.write(Box::new(Handle::new(&context.core, region?)));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_mem_unmap(_: *const Context, handle: Option<Box<Handle>>) -> Status {
    status("ucp_mem_unmap", || given(handle, "the memory handle").map(drop))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_query(
    handle: Option<&Handle>,
    attr: *mut MemAttr,
) -> Status {
    status("ucp_mem_query", || {
        let handle = given(handle, "the memory handle")?;
        not_null(attr, "the attributes")?;
        fill!(attr.address if UCP_MEM_ATTR_FIELD_ADDRESS => handle.address());
        fill!(attr.length if UCP_MEM_ATTR_FIELD_LENGTH => handle.region.len());
        fill!(attr.mem_type if UCP_MEM_ATTR_FIELD_MEM_TYPE => UCS_MEMORY_TYPE_HOST);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn ucp_mem_advise(
    _: *const Context,
    handle: Option<&Handle>,
    params: *const MemAdviseParams,
) -> Status {
    status("ucp_mem_advise", || {
        let handle = given(handle, "the memory handle")?;
        not_null(params, "the parameters")?;
        let start =
            given(field!(params.address if UCP_MEM_ADVISE_PARAM_FIELD_ADDRESS), "the address")?;
        let len = given(field!(params.length if UCP_MEM_ADVISE_PARAM_FIELD_LENGTH), "the length")?;
        let advice = field!(params.advice if UCP_MEM_ADVISE_PARAM_FIELD_ADVICE);
        let bytes = handle.locate(Iov { buffer: start, length: len })?;
        match given(advice, "the advice")? {
            UCP_MADV_NORMAL => {}
            UCP_MADV_WILLNEED => populate(bytes, handle.region.rights()),
            other => return Err(Failure::invalid(format!("{other} is no kind of advice"))),
        }
        Ok(())
    })
}

/// Has the kernel bring in the pages now. It is advice, so a kernel that won't is no failure.
fn populate(Iov { buffer, length }: Iov, rights: Rights) {
    let advice = match rights.contains(Rights::WRITE) {
        true => libc::MADV_POPULATE_WRITE,
        false => libc::MADV_POPULATE_READ,
    };
    let lead = buffer.addr() % rustix::param::page_size();
    if length > 0 {
        // SAFETY: the pages are a region's, and this advice changes no byte.
        unsafe { libc::madvise(buffer.wrapping_sub(lead).cast(), lead + length, advice) };
    }
}
