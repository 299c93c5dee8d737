//! Operations on memory that is mapped here: loads, stores and the processor's own atomics.
//!
//! Each answers `None` if the region is gone, or the access is out of bounds.

use std::sync::atomic::{Ordering, fence};

use uct_core::{Atomic, View, ViewMut};

use super::{Action, Op};
use crate::{
    error::Result,
    memory::{Key, revoked},
    request::{Fragment, Requests},
    sync::EndpointFlags,
};

#[inline]
fn live_memory(key: &Key) -> Option<ViewMut<'_>> {
    key.mapping.is_live().then(|| key.mapping.memory())
}

/// The owner frees the pages after it has marked the region dead, so what was read counts only if
/// the region is live afterwards.
#[inline]
fn confirm(key: &Key) -> Option<()> {
    // Pairs with the barrier between those two steps of the owner's.
    fence(Ordering::Acquire);
    live_memory(key).map(drop)
}

#[inline(always)]
pub(crate) fn put(flags: &EndpointFlags, data: View<'_>, key: &Key, offset: usize) -> Option<()> {
    let into = live_memory(key)?.get(offset, data.len())?;
    flags.before_store();
    into.copy_from(data);
    flags.after_store(false);
    Some(())
}

#[inline(always)]
pub(crate) fn get(
    flags: &EndpointFlags,
    into: ViewMut<'_>,
    key: &Key,
    offset: usize,
) -> Option<()> {
    flags.before_load();
    let source = live_memory(key)?.get(offset, into.len())?;
    into.copy_from(source.view());
    confirm(key)
}

/// Its caller learns the result, so it is complete, and needs no flush.
#[inline(always)]
pub(crate) fn fetch(atomic: Atomic, key: &Key, offset: usize) -> Option<u64> {
    let old = live_memory(key)?.atomic(offset, atomic)?;
    confirm(key).map(|()| old)
}

#[inline(always)]
pub(crate) fn atomic(
    flags: &EndpointFlags,
    atomic: Atomic,
    key: &Key,
    offset: usize,
) -> Option<()> {
    live_memory(key)?.atomic(offset, atomic)?;
    flags.after_store(true);
    Some(())
}

/// Runs any operation, and says whether that was all of it.
pub(crate) fn run(
    op: &mut Op,
    key: &Key,
    flags: &EndpointFlags,
    requests: &mut Requests,
) -> Result<bool> {
    let (offset, request, len) = (op.offset, op.request, op.len());
    let done = match &op.action {
        Action::Get(into) => get(flags, into.memory(), key, offset),
        Action::Atomic(it) => atomic(flags, *it, key, offset),
        Action::Fetch(it) => fetch(it.atomic, key, offset)
            .map(|old| Fragment { request, into: it.into }.deliver_word(old, len, requests)),
        Action::Reduce(it) => live_memory(key).and_then(|memory| {
            let old =
                it.reduction.apply(it.values.local().memory().view(), memory.get(offset, len)?)?;
            flags.after_store(true);
            request.filter(|_| it.fetch).inspect(|&request| requests.set_value(request, old, 0));
            confirm(key)
        }),
        _ => loop {
            let offset = op.offset;
            let piece = op.peek(requests)?;
            let sent = piece.len();
            if sent == 0 {
                return Ok(op.len() == 0);
            }
            put(flags, piece, key, offset).ok_or_else(revoked)?;
            op.advance(sent, requests);
        },
    };
    done.ok_or_else(revoked)?;
    op.advance(len, requests);
    Ok(true)
}
