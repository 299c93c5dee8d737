//! Memory handles that one process exports and another imports.
//!
//! The exported form is the region's key. An importer maps the region, and goes on naming its bytes by
//! the exporter's addresses: a call that is given the handle finds them here.

use std::ffi::c_void;

use rucx::{RegionBuilder, Rights};

use crate::{
    abi::*,
    memory::Handle,
    status::{Failure, Result},
};

impl Handle {
    /// Programs fall back when an export fails, so one that no importer could use must fail here.
    pub(crate) fn check_exportable(&self) -> Result<()> {
        let key = self.context.unpack_key(self.region.key())?;
        let reason = match () {
            () if key.is_empty() => return Ok(()),
            () if !key.rights().contains(Rights::READ | Rights::WRITE) => {
                "memory that is exported needs remote read and write access in its prot"
            }
            () if !key.is_mapped() => {
                "only memory that UCP_MEM_MAP_ALLOCATE has made, with shared memory among the \
                 transports, can be exported"
            }
            () => return Ok(()),
        };
        Err(Failure::unsupported(reason))
    }

    pub(crate) fn import(
        context: &rucx::Context,
        builder: RegionBuilder,
        exported: &[u8],
    ) -> Result<Self> {
        let key = context.unpack_key(exported)?;
        let region = builder.import(&key)?;
        Ok(Self { exporters_address: Some(key.base_address()), ..Self::new(context, region) })
    }

    fn is_imported(&self) -> bool {
        self.exporters_address.is_some()
    }

    /// Where the bytes are in this process.
    pub(crate) fn locate(&self, Iov { buffer, length }: Iov) -> Result<Iov> {
        let (start, len) = (self.address(), self.region.len());
        let offset = buffer.addr().checked_sub(start.addr());
        match offset.filter(|offset| offset.checked_add(length).is_some_and(|end| end <= len)) {
            Some(offset) => Ok(Iov { buffer: self.region.as_ptr().wrapping_add(offset), length }),
            None => Err(Failure::invalid(format!(
                "{length} bytes at {buffer:p} aren't all in the handle's {len} bytes at {start:p}"
            ))),
        }
    }
}

/// A handle that a call was given, if it is an imported one.
///
/// # Safety
///
/// It is null, or outlives `'a`.
pub(crate) unsafe fn imported<'a>(handle: *mut c_void) -> Option<&'a Handle> {
    // SAFETY: the caller's promise.
    unsafe { handle.cast::<Handle>().as_ref() }.filter(|it| it.is_imported())
}

/// Where a piece of a call's data is in this process.
pub(crate) fn locate(piece: Iov, imported: Option<&Handle>) -> Result<Iov> {
    imported.filter(|_| piece.length > 0).map_or(Ok(piece), |handle| handle.locate(piece))
}
