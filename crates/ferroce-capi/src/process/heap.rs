//! Stand-ins for the calls in which glibc's allocator gives pages back to the kernel.
//!
//! It does so without calling `munmap` and the like by name, as other allocators do. So we read from
//! a block's header what is about to happen.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::{mem, ptr};

use ferroce_host::memory::changes::{self, may_be_registered};
use ferroce_host::memory::{Span, page_size};

use super::lookup::{self, Next};
use super::{stand_ins, with_care};

type Block = *mut c_void;
type Free = unsafe extern "C-unwind" fn(Block);

/// What `free` jumps to. For a program that registers nothing, that jump is all its cost.
static FREE: AtomicPtr<()> = AtomicPtr::new(first_free as _);
static NEXT_FREE: Next = Next::new("free");
static WATCHING: AtomicBool = AtomicBool::new(false);
/// With huge pages, the heaps of threads have another size.
static ODD_HEAPS: AtomicBool = AtomicBool::new(false);
/// A heap has had this much free at its top without being trimmed, so less will not be either.
static UNTRIMMED: AtomicUsize = AtomicUsize::new(0);

unsafe extern "C" {
    static __curbrk: AtomicUsize;
}

/// The end of the main heap.
pub fn current_break() -> usize {
    // SAFETY: it is a word that the C library keeps.
    unsafe { __curbrk.load(Relaxed) }
}

/// Called before each registration.
pub fn watch_frees() {
    static LOOKED: AtomicBool = AtomicBool::new(false);
    if !LOOKED.load(Relaxed) && lookup::is_libcs("malloc") && lookup::is_libcs("free") {
        let tunables = std::env::var("GLIBC_TUNABLES").unwrap_or_default();
        ODD_HEAPS.store(tunables.contains("malloc.hugetlb"), Relaxed);
        WATCHING.store(true, Relaxed);
        FREE.store(watched_free as _, Relaxed);
    }
    LOOKED.store(true, Relaxed);
}

#[cfg_attr(not(test), unsafe(export_name = concat!("free@", env!("FIRST_LIBC_VERSION"))))]
#[cfg_attr(test, allow(dead_code))]
unsafe extern "C-unwind" fn free(block: Block) {
    // SAFETY: it is always a function of this signature and contract.
    unsafe { mem::transmute::<*mut (), Free>(FREE.load(Relaxed))(block) }
}

unsafe extern "C-unwind" fn first_free(block: Block) {
    let _ = FREE.compare_exchange(first_free as _, NEXT_FREE.get().cast_mut(), Relaxed, Relaxed);
    // SAFETY: the caller's promise.
    unsafe { free_unseen(block) }
}

/// The real `free`.
///
/// # Safety
/// As for that.
#[inline(always)]
pub unsafe fn free_unseen(block: Block) {
    // SAFETY: the caller's promise.
    unsafe { mem::transmute::<*const (), Free>(NEXT_FREE.get())(block) }
}

unsafe extern "C-unwind" fn watched_free(block: Block) {
    // SAFETY: the program gives up a block of glibc's allocator, or passes null.
    unsafe {
        let Some(chunk) = Chunk::of(block).filter(Chunk::may_matter) else {
            return free_unseen(block);
        };
        with_care(
            || free_unseen(block),
            |call| {
                if !chunk.is_mapped() {
                    chunk.release(call).inspect(|top| _ = UNTRIMMED.fetch_max(*top, Relaxed));
                    return;
                }
                let header = chunk.header();
                changes::replace(&chunk.bytes(), || {
                    // Moving the first page has left zeros where the allocator looks.
                    chunk.0.write(header);
                    call();
                    true
                });
            },
        );
    }
}

stand_ins! { real:
    hidden [realloc] (block: Block, size: usize) -> Block {
        let Some(chunk) = WATCHING.load(Relaxed).then(|| Chunk::of(block)).flatten().filter(Chunk::may_matter) else {
            return real(block, size);
        };
        if size == 0 {
            watched_free(block);
            return ptr::null_mut();
        }
        with_care(|| real(block, size), |call| {
            if !chunk.is_mapped() {
                chunk.release(&|| _ = call());
                return;
            }
            // The mapping is resized to hold the block, rounded up as a chunk, and one more word.
            let bytes = chunk.bytes();
            let needed = (size.saturating_add(23) & !15).max(32).saturating_add(8);
            let end = chunk.0.addr().saturating_add(needed).min(bytes.end).next_multiple_of(page_size());
            changes::remap(&(bytes.start..end), &[end..bytes.end, 0..0], || {
                let moved = Chunk::of(call())?;
                let start = moved.bytes().start;
                // Where `mremap` fails, the block is copied and the pages are unmapped.
                let is_alike = moved.is_mapped() && moved.0.addr() - start == chunk.0.addr() - bytes.start;
                Some(if is_alike { start } else { 0 })
            });
        })
    }

    hidden [malloc_trim] (pad: usize) -> c_int {
        if !WATCHING.load(Relaxed) {
            return real(pad);
        }
        with_care(|| real(pad), |call| _ = changes::trim(&(0..usize::MAX), || _ = call()))
    }
}

/// The header before a block: the size of the chunk before if that is free, and then its own.
#[derive(Clone, Copy)]
struct Chunk(*mut [usize; 2]);

impl Chunk {
    const PREVIOUS_IN_USE: usize = 1;
    const MAPPED: usize = 2;
    const IN_THREAD_HEAP: usize = 4;
    /// The size and the alignment of the heaps of threads.
    const THREAD_HEAP: usize = 64 << 20;
    /// Chunks up to this size usually go to a cache, and then no heap is trimmed.
    const LARGEST_CACHED: usize = 1040;

    /// # Safety
    /// `block` is null, or in use and from glibc's allocator.
    #[inline(always)]
    unsafe fn of(block: Block) -> Option<Self> {
        (!block.is_null()).then(|| Self(block.cast::<[usize; 2]>().wrapping_sub(1)))
    }

    #[inline(always)]
    fn header(&self) -> [usize; 2] {
        // SAFETY: it is the header of a chunk in use, or of the one after, which always exists.
        unsafe { self.0.read_volatile() }
    }

    #[inline(always)]
    fn size(&self) -> usize {
        self.header()[1] & !7
    }

    fn is_mapped(&self) -> bool {
        self.header()[1] & Self::MAPPED != 0
    }

    /// All that it takes up. A block reaches one word into the next header.
    #[inline(always)]
    fn bytes(&self) -> Span {
        let start = self.0.addr();
        match self.is_mapped() {
            true => start - self.header()[0]..start + self.size(),
            false => start + 16..start + self.size() + 8,
        }
    }

    #[inline(always)]
    fn may_matter(&self) -> bool {
        may_be_registered(&self.bytes()) || self.top().is_some_and(|top| may_be_registered(&top))
    }

    /// What will be free at the top of its heap, if freeing it joins it to that and may trim it.
    #[inline(always)]
    fn top(&self) -> Option<Span> {
        let (start, [before, flags]) = (self.0.addr(), self.header());
        if self.size() <= Self::LARGEST_CACHED || self.is_mapped() {
            return None;
        }
        let next = Self(self.0.wrapping_byte_add(self.size()));
        let heap = start & !(Self::THREAD_HEAP - 1);
        let end = match flags & Self::IN_THREAD_HEAP {
            0 => current_break(),
            _ if ODD_HEAPS.load(Relaxed) => return None,
            // SAFETY: such a heap starts with two pointers and its size.
            _ => heap + unsafe { self.0.cast::<usize>().with_addr(heap).add(2).read_volatile() },
        };
        let top =
            start.wrapping_sub(if flags & Self::PREVIOUS_IN_USE == 0 { before } else { 0 })..end;
        (next.0.addr() + next.size() == end && top.len() > UNTRIMMED.load(Relaxed)).then_some(top)
    }

    /// Has `call` give it back to its heap. Returns the size of a top that was not trimmed.
    fn release(&self, call: &dyn Fn()) -> Option<usize> {
        changes::free(&self.bytes());
        let top = self.top()?;
        changes::trim(&top, call).then_some(top.len())
    }
}
