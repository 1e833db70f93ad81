//! Copies to and from memory that the program may be using at the same time.
//!
//! A racing `ptr::copy` is undefined, and so are racing atomics of different sizes. These copies
//! are made by machine code that the compiler cannot see into. To Rust they are then what an
//! adapter's DMA is: relaxed atomic accesses, of whatever size the other side uses.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

type Copy =
    unsafe extern "C" fn(*mut libc::c_void, *const libc::c_void, usize) -> *mut libc::c_void;

static MEMCPY: Copy = libc::memcpy;

/// # Safety
/// Both ranges must be mapped with the rights that this needs, and must not overlap.
#[inline(always)]
pub unsafe fn copy(from: *const u8, into: *mut u8, length: usize) {
    // SAFETY: the caller's promise. The volatile read hides which function it is.
    unsafe { ptr::read_volatile(&raw const MEMCPY)(into.cast(), from.cast(), length) };
}

/// How many of the `length` bytes at `into` are in their last aligned word.
#[inline(always)]
pub fn tail_length(into: usize, length: usize) -> usize {
    1 << ((into + length) | 8).trailing_zeros().min(length.ilog2())
}

/// As [`copy`], but the last aligned word lands last, whole and once, since programs poll on it.
///
/// # Safety
/// As for [`copy`]. `length` is not 0.
#[inline(always)]
pub unsafe fn deliver(from: *const u8, into: *mut u8, length: usize) {
    let tail = tail_length(into.addr(), length);
    let body = length - tail;
    // SAFETY: the caller's promise, and the tail is aligned to its own size.
    unsafe {
        if body > 0 {
            copy(from, into, body);
        }
        let (from, into) = (from.add(body), into.add(body));
        if tail == 8 {
            let word = from.cast::<u64>().read_unaligned();
            AtomicU64::from_ptr(into.cast()).store(word, Ordering::Release);
        } else {
            fence(Ordering::Release);
            store_part(from, into, tail);
        }
    }
}

/// Stores 1, 2 or 4 bytes with one instruction, which `memcpy` does not promise.
#[inline(always)]
unsafe fn store_part(from: *const u8, into: *mut u8, length: usize) {
    macro_rules! store {
        ($word:ty, $x86:literal, $arm:literal) => {{
            let value = from.cast::<$word>().read_unaligned();
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86, in(reg) into, in(reg) u32::from(value), options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($arm, in(reg) into, in(reg) u32::from(value), options(nostack, preserves_flags));
            #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
            into.cast::<$word>().write_volatile(value);
        }};
    }
    // SAFETY: the caller passes valid ranges, of which `into` is aligned to `length`.
    unsafe {
        match length {
            4 => store!(u32, "mov [{0}], {1:e}", "str {1:w}, [{0}]"),
            2 => store!(u16, "mov [{0}], {1:x}", "strh {1:w}, [{0}]"),
            _ => store!(u8, "mov [{0}], {1:l}", "strb {1:w}, [{0}]"),
        }
    }
}
