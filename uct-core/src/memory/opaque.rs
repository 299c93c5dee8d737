//! Loads, stores, copies and atomics that the compiler can't see into.
//!
//! To the language each is a piece of foreign code that may access its bytes one at a time,
//! atomically. So it is never merged, hoisted or dropped, and a race is not undefined behaviour.

use std::{
    arch::asm,
    sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst},
};

use crate::{Atomic, AtomicKind, Width};

/// From this size on, a copy would push out more of the cache than it gains from it.
pub(super) const STREAM_FROM: usize = 12 << 20;
/// From about this size on, the C library copies with `rep movsb`.
const LONG_FROM: usize = 2 << 10;
/// Up to this size, a slow `rep movsb` gains little even where it does best.
const MOST_BY_VECTORS: usize = 64 << 10;

/// Defines a function that copies `size..=2 * size` bytes as one word or two overlapping ones.
macro_rules! copy_words {
    ($name:ident, $size:literal, x86: $xl:literal $xs:literal, arm: $al:literal $as:literal) => {
        #[inline(always)]
        unsafe fn $name(from: *const u8, to: *mut u8, len: usize) {
            let load = |at: usize| {
                let word: u64;
                // SAFETY: the caller vouches for `len` bytes, and `at + size <= len`.
                unsafe {
                    #[cfg(target_arch = "x86_64")]
                    asm!($xl, p = in(reg) from.add(at), w = lateout(reg) word, options(nostack, preserves_flags, readonly));
                    #[cfg(target_arch = "aarch64")]
                    asm!($al, p = in(reg) from.add(at), w = lateout(reg) word, options(nostack, preserves_flags, readonly));
                }
                word
            };
            // SAFETY: as for `load`.
            let store = |at: usize, word: u64| unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($xs, p = in(reg) to.add(at), w = in(reg) word, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($as, p = in(reg) to.add(at), w = in(reg) word, options(nostack, preserves_flags));
            };
            let first = load(0);
            if len != $size {
                store(len - $size, load(len - $size));
            }
            store(0, first);
        }
    };
}

copy_words!(copy_1, 1, x86: "movzx {w:e}, byte ptr [{p}]" "mov [{p}], {w:l}", arm: "ldrb {w:w}, [{p}]" "strb {w:w}, [{p}]");
copy_words!(copy_2, 2, x86: "movzx {w:e}, word ptr [{p}]" "mov [{p}], {w:x}", arm: "ldrh {w:w}, [{p}]" "strh {w:w}, [{p}]");
copy_words!(copy_4, 4, x86: "mov {w:e}, [{p}]" "mov [{p}], {w:e}", arm: "ldr {w:w}, [{p}]" "str {w:w}, [{p}]");
copy_words!(copy_8, 8, x86: "mov {w}, [{p}]" "mov [{p}], {w}", arm: "ldr {w}, [{p}]" "str {w}, [{p}]");

/// Copies 16 to 32 bytes as two vectors.
#[inline]
unsafe fn copy_16(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for `len` bytes.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!(
            "movups {a}, [{from}]",
            "movups {b}, [{from} + {len} - 16]",
            "movups [{to} + {len} - 16], {b}",
            "movups [{to}], {a}",
            from = in(reg) from, to = in(reg) to, len = in(reg) len, a = out(xmm_reg) _, b = out(xmm_reg) _,
            options(nostack, preserves_flags),
        );
        #[cfg(target_arch = "aarch64")]
        asm!(
            "ldr {a:q}, [{from}]",
            "ldr {b:q}, [{from}, {last}]",
            "str {b:q}, [{to}, {last}]",
            "str {a:q}, [{to}]",
            from = in(reg) from, to = in(reg) to, last = in(reg) len - 16, a = out(vreg) _, b = out(vreg) _,
            options(nostack, preserves_flags),
        );
    }
}

/// # Safety
///
/// `from` is readable for 8 bytes.
#[inline]
pub(super) unsafe fn load_word(from: *const u8) -> u64 {
    let word: u64;
    // SAFETY: the caller's promise.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("mov {w}, [{p}]", p = in(reg) from, w = lateout(reg) word, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        asm!("ldr {w}, [{p}]", p = in(reg) from, w = lateout(reg) word, options(nostack, preserves_flags, readonly));
    }
    word
}

/// Copies `len` bytes. The ranges may overlap.
///
/// # Safety
///
/// `from` is readable and `to` writable for `len` bytes.
#[inline(always)]
pub(super) unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise; each helper gets a length in its range.
    unsafe {
        if len == 8 {
            copy_8(from, to, 8);
        } else if (16..=32).contains(&len) {
            copy_16(from, to, len);
        } else if len > 32 {
            // So that its callers save their registers only here.
            std::hint::cold_path();
            if len < LONG_FROM { memmove(from, to, len) } else { copy_long(from, to, len) }
        } else if len > 8 {
            copy_8(from, to, len);
        } else if len >= 4 {
            copy_4(from, to, len);
        } else if len >= 2 {
            copy_2(from, to, len);
        } else if len == 1 {
            copy_1(from, to, 1);
        }
    }
}

/// The C library's `memmove`, called through a pointer that the compiler can't recognise.
#[inline]
unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    type Memmove =
        unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;
    let mut function: Memmove = libc::memmove;
    // SAFETY: the assembly is empty, and the caller vouches for both ranges.
    unsafe {
        asm!("/* {0} */", inout(reg) function, options(nostack, preserves_flags));
        function(to.cast(), from.cast(), len);
    }
}

/// As [`copy`], for at least [`LONG_FROM`] bytes.
#[inline(never)]
unsafe fn copy_long(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        if len >= STREAM_FROM {
            stream(from, to, len);
        } else if has_slow_string_moves()
            && (len <= MOST_BY_VECTORS || !(from.addr() ^ to.addr()).is_multiple_of(64))
        {
            copy_vectors::<false>(from, to, len);
        } else {
            memmove(from, to, len);
        }
    }
}

/// On AMD processors before Zen 5, `rep movsb` can run at half speed when its bytes come from another
/// core or from memory: if it is short, or its ranges are aligned differently. On Zen 5 it is up to twice
/// as fast as a loop of vectors.
#[cfg(target_arch = "x86_64")]
#[inline]
fn has_slow_string_moves() -> bool {
    use std::{arch::x86_64::__cpuid, sync::LazyLock};

    const ZEN_5: u32 = 0x1a;
    static ARE_SLOW: LazyLock<bool> = LazyLock::new(|| {
        let (vendor, signature) = (__cpuid(0).ebx, __cpuid(1).eax);
        let family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
        vendor.to_le_bytes() == *b"Auth" && family < ZEN_5
    });
    *ARE_SLOW
}

#[cfg(not(target_arch = "x86_64"))]
fn has_slow_string_moves() -> bool {
    false
}

/// As [`copy`], with non-temporal stores where the processor has them.
#[inline]
pub(super) unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy_vectors::<true>(from, to, len) }
}

/// As [`copy`], with a loop of vector moves where the processor has them.
#[inline(never)]
unsafe fn copy_vectors<const PAST_CACHE: bool>(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= 256 && from.addr().abs_diff(to.addr()) >= len && is_x86_feature_detected!("avx") {
        let head = to.align_offset(64);
        let body = (len - head) & !127;
        macro_rules! copy_body {
            ($store:literal, $finish:literal) => {
                asm!(
                    "2:",
                    "vmovdqu ymm0, [rsi]",
                    "vmovdqu ymm1, [rsi + 32]",
                    "vmovdqu ymm2, [rsi + 64]",
                    "vmovdqu ymm3, [rsi + 96]",
                    concat!($store, " [rdi], ymm0"),
                    concat!($store, " [rdi + 32], ymm1"),
                    concat!($store, " [rdi + 64], ymm2"),
                    concat!($store, " [rdi + 96], ymm3"),
                    "add rsi, 128",
                    "add rdi, 128",
                    "sub rdx, 128",
                    "jnz 2b",
                    $finish,
                    "vzeroupper",
                    in("rsi") from.add(head),
                    in("rdi") to.add(head),
                    in("rdx") body,
                    clobber_abi("C"),
                    options(nostack),
                )
            };
        }
        // SAFETY: head, body and tail tile the caller's ranges, which don't overlap. The body is a
        // non-zero multiple of 128 bytes at an aligned destination, and the processor has AVX.
        // `sfence` orders the non-temporal stores before later ones, as ordinary stores are.
        unsafe {
            memmove(from, to, head);
            if PAST_CACHE {
                copy_body!("vmovntdq", "sfence")
            } else {
                copy_body!("vmovdqa", "")
            }
            memmove(from.add(head + body), to.add(head + body), len - head - body);
        }
        return;
    }
    // SAFETY: the caller's promise.
    unsafe { memmove(from, to, len) }
}

/// Runs an atomic, and returns the old value.
///
/// # Safety
///
/// `word` is writable and aligned for the atomic's width.
#[inline(always)]
pub(super) unsafe fn atomic(mut word: *mut u8, atomic: Atomic) -> u64 {
    macro_rules! run {
        ($cell:ty, $int:ty) => {{
            // SAFETY: the caller's promise.
            let cell = unsafe { <$cell>::from_ptr(word.cast()) };
            let (operand, compare) = (atomic.operand as $int, atomic.compare as $int);
            // `SeqCst`, so that atomics can publish and acquire any other memory.
            u64::from(match atomic.kind {
                AtomicKind::Add => cell.fetch_add(operand, SeqCst),
                AtomicKind::And => cell.fetch_and(operand, SeqCst),
                AtomicKind::Or => cell.fetch_or(operand, SeqCst),
                AtomicKind::Xor => cell.fetch_xor(operand, SeqCst),
                AtomicKind::Swap => cell.swap(operand, SeqCst),
                AtomicKind::CompareSwap => cell
                    .compare_exchange(compare, operand, SeqCst, SeqCst)
                    .unwrap_or_else(|old| old),
            })
        }};
    }
    // SAFETY: the assembly is empty. It hides where the pointer came from, so nothing is assumed
    // about accesses of other sizes to the same word.
    unsafe { asm!("/* {0} */", inout(reg) word, options(nostack, preserves_flags)) };
    match atomic.width {
        Width::U32 => run!(AtomicU32, u32),
        Width::U64 => run!(AtomicU64, u64),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_match_memmove_at_every_small_size_and_overlap() {
        for copier in [copy, stream, copy_vectors::<false>] {
            for len in (0..40).chain([255, 256, 257, 383, 384, 1000, 2047, 2048, 2300]) {
                for (from, to) in [(0, 2432), (0, 2400), (1, 2463), (5, 8), (8, 5), (3, 3)] {
                    let mut ours: Vec<u8> = (0..4800).map(|i| (i % 251) as u8).collect();
                    let mut expected = ours.clone();
                    expected.copy_within(from..from + len, to);
                    let base = ours.as_mut_ptr();
                    // SAFETY: both ranges are inside the vector.
                    unsafe { copier(base.add(from), base.add(to), len) };
                    assert_eq!(ours, expected, "{len} bytes from {from} to {to}");
                }
            }
        }
    }
}
