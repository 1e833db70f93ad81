//! Where the library's own memory comes from.
//!
//! An allocator that the program brings calls `munmap` and `madvise` with its locks held. Our
//! stand-ins for those allocate, and wait for threads that do. So we use the C library's allocator,
//! which calls no stand-in, only where the program does too, and else one of our own.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::{AtomicU8, Ordering};

use dlmalloc::GlobalDlmalloc;
use ferroce_host::shield::Shield;

use super::lookup;

#[cfg_attr(not(test), global_allocator)]
#[cfg_attr(test, allow(dead_code))]
static ALLOCATOR: Allocator = Allocator;

struct Allocator;

const UNDECIDED: u8 = 0;
const LIBCS: u8 = 1;
const OWN: u8 = 2;
static CHOICE: AtomicU8 = AtomicU8::new(UNDECIDED);

#[inline(always)]
fn is_libcs() -> bool {
    CHOICE.load(Ordering::Relaxed) == LIBCS || decide()
}

#[cold]
fn decide() -> bool {
    if CHOICE.load(Ordering::Relaxed) == UNDECIDED {
        let choice = if lookup::is_libcs("malloc") { LIBCS } else { OWN };
        if CHOICE.swap(choice, Ordering::Relaxed) == UNDECIDED && choice == OWN {
            // SAFETY: it only installs fork handlers.
            unsafe { dlmalloc::enable_alloc_after_fork() };
        }
    }
    CHOICE.load(Ordering::Relaxed) == LIBCS
}

/// The shield tells the stand-ins that its mappings are not the program's.
#[cold]
fn own<T>(work: impl FnOnce(GlobalDlmalloc) -> T) -> T {
    let _shield = Shield::raise();
    work(GlobalDlmalloc)
}

// SAFETY: every call goes, unchanged, to the one allocator that was chosen for the process.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { if is_libcs() { System.alloc(layout) } else { own(|it| it.alloc(layout)) } }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe {
            if is_libcs() { System.alloc_zeroed(layout) } else { own(|it| it.alloc_zeroed(layout)) }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if is_libcs() {
                super::heap::free_unseen(block.cast())
            } else {
                own(|it| it.dealloc(block, layout))
            }
        }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        let _shield = Shield::raise();
        // SAFETY: the caller's promise.
        unsafe {
            if is_libcs() {
                System.realloc(block, layout, size)
            } else {
                GlobalDlmalloc.realloc(block, layout, size)
            }
        }
    }
}
