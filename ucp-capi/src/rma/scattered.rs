//! Puts and gets of several pieces. Each piece is an operation of its own, with no copy.

use rucx::{Deadline, FlushMode};

use super::{Call, Transfer};
use crate::{
    abi::*,
    datatype::array,
    endpoint::Endpoint,
    request::{self, Options},
    status::{Failure, Result, given, not_null},
};

/// Local pieces, to or from one remote range.
///
/// # Safety
///
/// The promise of `ucp_put_nbx` or `ucp_get_nbx`.
pub(super) unsafe fn of_pieces<'a>(call: Call<'a>, pieces: &[Iov]) -> Result<Vec<Transfer<'a>>> {
    let (mut transfers, mut address) = (Vec::new(), call.address);
    for &piece in pieces {
        // SAFETY: the caller's promise.
        transfers.extend(unsafe { Transfer::new(call.direction, piece, address, call.key) }?);
        address = address.saturating_add(piece.length as u64);
    }
    Ok(transfers)
}

/// A local list and a remote one, element by element.
///
/// # Safety
///
/// As for [`of_pieces`].
pub(super) unsafe fn of_lists<'a>(call: Call<'a>, options: Options) -> Result<Vec<Transfer<'a>>> {
    let (local, count) = (call.buffer.cast::<LocalSgl>(), call.count);
    let remote = match given(options.remote(), "the remote datatype, list or count")? {
        (UCP_DATATYPE_SGL, remote, remote_count) if remote_count == count => remote,
        _ => return Err(Failure::invalid("the remote side must be a list of the same count")),
    };
    not_null(local, "the local list")?;
    not_null(remote, "the remote list")?;
    if field!(local.field_mask if UCP_DT_LOCAL_SGL_FIELD_COUNTS | UCP_DT_LOCAL_SGL_FIELD_STRIDES)
        .is_some()
    {
        return Err(Failure::unsupported("rucx takes no counts or strides in a list"));
    }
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
    if lengths != column!(remote.lengths if UCP_DT_REMOTE_SGL_FIELD_LENGTHS) {
        return Err(Failure::invalid("the local and the remote list differ in their lengths"));
    }
    let transfer = |index: usize| {
        let local = Iov { buffer: buffers[index], length: lengths[index] };
        // SAFETY: the caller's promise.
        unsafe { Transfer::new(call.direction, local, addresses[index], keys[index].as_ref()) }
    };
    (0..count).filter_map(|index| transfer(index).transpose()).collect()
}

/// Starts all the transfers or none. The request is a local flush, which ends when they all have.
pub(super) fn start(
    endpoint: &Endpoint,
    transfers: &[Transfer<'_>],
    options: Options,
) -> Result<StatusPtr> {
    transfers.iter().try_for_each(|transfer| transfer.check(endpoint))?;
    if options.is_now_or_never() {
        return Err(Failure::expected(UCS_ERR_NO_RESOURCE));
    }
    let mut is_running = false;
    for transfer in transfers {
        match transfer.start(endpoint).and_then(|mut operation| operation.test().transpose()) {
            Ok(ended) => is_running |= ended.is_none(),
            Err(error) => {
                // The peer or a region went away just now. A call that fails leaves no buffer in use.
                let _ = endpoint.core.flush_local(Deadline::NEVER);
                return Err(error.into());
            }
        }
    }
    match is_running {
        true => request::hand_over(
            endpoint.worker.get(),
            endpoint.core.start_flush(FlushMode::Local)?,
            options,
        ),
        false => request::ended(endpoint.worker.get(), options, None),
    }
}
