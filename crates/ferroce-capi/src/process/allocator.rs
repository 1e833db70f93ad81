//! Where the library's own memory comes from.
//!
//! The C library's allocator is the quickest, but there are three times when it will not do, and one of
//! our own serves:
//!
//! - The program brings an allocator. That calls `munmap` and `madvise` with its locks held, and our
//!   stand-ins for those allocate, and wait for threads that do.
//! - A signal handler runs. It may have interrupted `malloc`, and still disconnect or open a file.
//! - The process has run out of memory. Rust would abort it, before a call could return `ENOMEM`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU8, AtomicUsize};

use dlmalloc::GlobalDlmalloc;
use ferroce_host::shield::Shield;

use super::heap::free_unseen;
use super::lookup;

#[cfg_attr(not(test), global_allocator)]
#[cfg_attr(test, allow(dead_code))]
static ALLOCATOR: Allocator = Allocator;

struct Allocator;

const UNDECIDED: u8 = 0;
const LIBCS: u8 = 1;
/// The C library's, except while a handler runs or memory is short.
const MIXED: u8 = 2;
const OWN: u8 = 3;
static MODE: AtomicU8 = AtomicU8::new(UNDECIDED);

/// How many handlers run. One that jumps away stays counted, which is only slower.
static HANDLERS: AtomicUsize = AtomicUsize::new(0);
/// The C library's blocks that wait for the handlers to end, linked through their first word.
static WAITING: AtomicPtr<u8> = AtomicPtr::new(ptr::null_mut());
/// Our own blocks lie between these. Valgrind would report a look in front of any other.
static LOWEST: AtomicUsize = AtomicUsize::new(usize::MAX);
static HIGHEST: AtomicUsize = AtomicUsize::new(0);
/// The word before each of our own blocks, where the C library's have their size.
const MARK: usize = usize::MAX;

/// What our own allocator keeps at hand, and the largest block that may come from it when memory is short.
const RESERVE: usize = 512 << 10;
const SMALL: usize = 32 << 10;

/// Chooses, if that has not been done. It must come before [`during_handler`].
pub fn mode() -> u8 {
    if MODE.load(Relaxed) == UNDECIDED {
        let mode = if lookup::is_libcs("malloc") { LIBCS } else { OWN };
        if MODE.compare_exchange(UNDECIDED, mode, Relaxed, Relaxed).is_ok() {
            // SAFETY: it only installs fork handlers.
            unsafe { dlmalloc::enable_alloc_after_fork() };
        }
    }
    MODE.load(Relaxed)
}

/// Sets address space aside for small blocks. It is not resident until they need it.
pub fn reserve() {
    let layout = Layout::new::<[u8; RESERVE]>();
    let _shield = Shield::raise();
    // SAFETY: the block goes straight back, and the allocator keeps so little mapped.
    unsafe {
        let block = GlobalDlmalloc.alloc(layout);
        if !block.is_null() {
            GlobalDlmalloc.dealloc(block, layout);
        }
    }
}

/// Runs a signal handler of the program's.
pub fn during_handler(run: impl FnOnce()) {
    let _ = MODE.compare_exchange(LIBCS, MIXED, SeqCst, SeqCst);
    HANDLERS.fetch_add(1, SeqCst);
    run();
    HANDLERS.fetch_sub(1, SeqCst);
}

// SAFETY: each block goes back to the allocator that it came from, with the layout that it had.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { take(layout, false) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { take(layout, true) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe {
            if MODE.load(Relaxed) == LIBCS {
                free_unseen(block.cast())
            } else {
                release(block, layout)
            }
        }
    }
}

#[inline(always)]
unsafe fn take(layout: Layout, zeroed: bool) -> *mut u8 {
    // SAFETY: the caller promises that the size is not zero.
    unsafe {
        if takes_libcs() {
            let linkable = linkable(layout);
            let block = if zeroed { System.alloc_zeroed(linkable) } else { System.alloc(linkable) };
            if !block.is_null() || layout.size() > SMALL {
                return block;
            }
            let _ = MODE.compare_exchange(LIBCS, MIXED, SeqCst, SeqCst);
        }
        allocate(layout, zeroed)
    }
}

#[inline(always)]
fn takes_libcs() -> bool {
    MODE.load(Relaxed) == LIBCS || mode() != OWN && HANDLERS.load(SeqCst) == 0
}

/// With room for a link in [`WAITING`].
#[inline(always)]
fn linkable(layout: Layout) -> Layout {
    // SAFETY: a size this small overflows with no alignment.
    unsafe { Layout::from_size_align_unchecked(layout.size().max(8), layout.align()) }
}

/// With room for the mark, and how far in the block then starts.
fn marked(layout: Layout) -> Option<(Layout, usize)> {
    Layout::new::<usize>().extend(layout).ok()
}

#[cold]
unsafe fn allocate(layout: Layout, zeroed: bool) -> *mut u8 {
    // It also tells the stand-ins that the allocator's mappings are not the program's.
    let _shield = Shield::raise();
    let Some((whole, lead)) = marked(layout) else { return ptr::null_mut() };
    // SAFETY: the size is not zero, and the mark lies within it.
    unsafe {
        let start =
            if zeroed { GlobalDlmalloc.alloc_zeroed(whole) } else { GlobalDlmalloc.alloc(whole) };
        if start.is_null() {
            return start;
        }
        let block = start.add(lead);
        block.cast::<usize>().sub(1).write(MARK);
        LOWEST.fetch_min(block.addr(), Relaxed);
        HIGHEST.fetch_max(block.addr(), Relaxed);
        block
    }
}

#[cold]
unsafe fn release(block: *mut u8, layout: Layout) {
    let _shield = Shield::raise();
    // SAFETY: the block is the caller's to free. Both allocators put a word before it.
    unsafe {
        if (LOWEST.load(Relaxed)..=HIGHEST.load(Relaxed)).contains(&block.addr())
            && block.cast::<usize>().sub(1).read_volatile() == MARK
            && let Some((whole, lead)) = marked(layout)
        {
            return GlobalDlmalloc.dealloc(block.sub(lead), whole);
        }
        let link = |next| block.cast::<*mut u8>().write(next);
        if HANDLERS.load(SeqCst) != 0 {
            WAITING.update(Release, Relaxed, |first| {
                link(first);
                block
            });
            return;
        }
        let is_empty = WAITING.load(Relaxed).is_null();
        link(if is_empty { ptr::null_mut() } else { WAITING.swap(ptr::null_mut(), Acquire) });
        let mut next = block;
        while !next.is_null() {
            let block = next;
            next = block.cast::<*mut u8>().read();
            free_unseen(block.cast());
        }
    }
}
