//! The atomics, barriers and thread names that `sync` is built on. Under loom, `model.rs` stands in.
#![expect(unsafe_code, reason = "reads the thread pointer")]

pub(super) use std::sync::atomic::{
    AtomicBool, AtomicPtr, AtomicU8, AtomicU64, AtomicUsize, fence,
};
use std::{
    arch::asm,
    sync::{
        LazyLock,
        atomic::{Ordering, compiler_fence},
    },
    time::Duration,
};

pub(super) use parking_lot::Mutex;
use rustix::thread::{MembarrierCommand, membarrier, membarrier_query};

/// Cleared for good once `membarrier` has been denied. Relaxed: a late reader waits once more.
static HAS_BARRIER: LazyLock<AtomicBool> = LazyLock::new(|| {
    membarrier_query().contains_command(MembarrierCommand::PrivateExpedited).into()
});

/// Longer than a scheduler tick, whose interrupt is a barrier on each core that runs a thread.
const TICK: Duration = Duration::from_millis(20);

pub(super) fn has_barrier() -> bool {
    HAS_BARRIER.load(Ordering::Relaxed)
}

/// Becomes a full barrier whenever another thread calls [`barrier_in_every_thread`].
#[inline]
pub(super) fn light_barrier() {
    compiler_fence(Ordering::SeqCst);
}

pub(super) fn barrier_in_every_thread() {
    let expedited = || membarrier(MembarrierCommand::PrivateExpedited);
    let done = expedited().or_else(|_| {
        membarrier(MembarrierCommand::RegisterPrivateExpedited)?;
        expedited()
    });
    if done.is_err() {
        HAS_BARRIER.store(false, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        std::thread::sleep(TICK);
    }
}

/// Waits for another thread, after `round` such waits. A [`Lock`](crate::raw::Lock) may be held for long.
/// A yield would leave a thread that shares this processor its whole time slice, however soon it is done.
pub(super) fn back_off(round: u64) {
    match round.checked_sub(1000) {
        None => std::hint::spin_loop(),
        Some(late) => std::thread::sleep(Duration::from_micros(late.min(100) * 10)),
    }
}

/// Keeps later stores behind earlier loads and stores. A release fence compiles to the full barrier
/// here, which also holds up later loads.
#[cfg(target_arch = "aarch64")]
pub(super) fn store_barrier() {
    // SAFETY: barriers change no state. With no `nomem`, the compiler moves no access across them.
    unsafe { asm!("dmb ishld", "dmb ishst", options(nostack, preserves_flags)) }
}

/// A non-zero number that no other living thread has. Unlike a `thread_local!`, it is one instruction
/// in a shared library too.
#[inline]
pub(crate) fn this_thread() -> usize {
    let pointer: usize;
    // SAFETY: this reads the thread pointer, which the ELF ABI sets up for every thread.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {}, fs:0", out(reg) pointer, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("mrs {}, tpidr_el0", out(reg) pointer, options(nostack, nomem, preserves_flags));
    }
    pointer
}
