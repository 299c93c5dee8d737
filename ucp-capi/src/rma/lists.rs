//! Puts and gets between a local list and a remote one.

use rucx::raw::{KeyHandle, Memory};

use super::{Call, Direction};
use crate::{
    abi::*,
    datatype::array,
    endpoint::Endpoint,
    import,
    key::offset_of,
    request::Options,
    status::{Failure, Result, given, not_null},
};

/// Starts all the elements or none.
///
/// # Safety
///
/// The promise of `ucp_put_nbx` or `ucp_get_nbx`.
pub(super) unsafe fn start(
    endpoint: &Endpoint,
    call: Call<'_>,
    options: Options,
) -> Result<StatusPtr> {
    let (local, count) = (call.buffer.cast::<LocalSgl>(), call.count);
    let remote = match given(options.remote(), "the remote datatype, list or count")? {
        (UCP_DATATYPE_SGL, remote, remote_count) if remote_count == count => remote,
        _ => return Err(Failure::invalid("the remote side must be a list of the same count")),
    };
    not_null(local, "the local list")?;
    not_null(remote, "the remote list")?;
    macro_rules! column {
        ($list:ident . $name:ident if $bit:expr) => {{
            let start = field!($list.$name if $bit).unwrap_or_default();
            // SAFETY: the caller's promise.
            unsafe { array(start, count, concat!("the list's ", stringify!($name))) }?
        }};
    }
    let buffers = column!(local.buffers if UCP_DT_LOCAL_SGL_FIELD_BUFFERS);
    let lengths = column!(local.lengths if UCP_DT_LOCAL_SGL_FIELD_LENGTHS);
    let addresses = column!(remote.remote_addrs if UCP_DT_REMOTE_SGL_FIELD_REMOTE_ADDRS);
    let keys = column!(remote.rkeys if UCP_DT_REMOTE_SGL_FIELD_RKEYS);
    let remote_lengths = column!(remote.lengths if UCP_DT_REMOTE_SGL_FIELD_LENGTHS);
    let has = |bit: u64| field!(local.field_mask if bit).is_some();
    let (counts, strides) = match has(UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES)
    {
        true => (
            column!(local.counts if UCP_DT_LOCAL_SGL_FIELD_COUNTS),
            column!(local.strides if UCP_DT_LOCAL_SGL_FIELD_STRIDES),
        ),
        false => Default::default(),
    };
    let handles = match field!(local.memhs if UCP_DT_LOCAL_SGL_FIELD_MEMHS) {
        Some(first) if !first.is_null() => column!(local.memhs if UCP_DT_LOCAL_SGL_FIELD_MEMHS),
        _ => &[],
    };
    if options.is_now_or_never() {
        return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
    }
    let keys: Vec<_> = keys.iter().map(|key| key.map(KeyHandle::get)).collect();
    let mut elements = Vec::new();
    for (index, &len) in lengths.iter().enumerate() {
        let (blocks, stride) = counts.get(index).map_or((1, 0), |&it| (it, strides[index]));
        // The remote length is either a block's, for the same pattern, or that of them all.
        let remote_stride = match remote_lengths[index] {
            remote if remote == len => stride,
            remote if Some(remote) == len.checked_mul(blocks) => len,
            _ => return Err(Failure::invalid(format!("the lists' lengths differ at {index}"))),
        };
        if len == 0 || blocks == 0 {
            continue;
        }
        let span = stride.saturating_mul(blocks - 1).saturating_add(len);
        // SAFETY: the caller's promise.
        let imported = handles.get(index).and_then(|&it| unsafe { import::imported(it) });
        let piece = Iov { buffer: buffers[index], length: span }.checked()?;
        let start = import::locate(piece, imported.or(options.imported()))?.buffer;
        let key = given(keys[index].as_deref(), "a key")?;
        let offset = offset_of(addresses[index], key);
        elements.try_reserve(blocks).map_err(|_| {
            Failure::new(UCS_ERR_NO_MEMORY, format!("there is no memory for {blocks} blocks"))
        })?;
        elements.extend((0..blocks).map(|block| {
            // SAFETY: the caller's promise.
            let memory = unsafe { Memory::contiguous(start.wrapping_add(block * stride), len) };
            (memory, key, offset.saturating_add(block * remote_stride))
        }));
    }
    let (elements, posting) = (elements.into_iter(), endpoint.posting(options));
    let ticket = match call.direction {
        Direction::Put => endpoint.core.raw().put_list(elements),
        Direction::Get => endpoint.core.raw().get_list(elements),
    };
    posting.hand_over(ticket?, options)
}
