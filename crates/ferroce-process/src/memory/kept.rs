//! Pages that the program has let go of, at an address that it does not know.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::Span;
use super::pages::{self, page_size};
use crate::fork::Birth;

/// A mapping of our own, with the pages that were at `origin`.
#[derive(Debug)]
pub struct Kept {
    pub origin: Span,
    pub address: usize,
    /// Whether `origin` has lost them, rather than being copied or shared.
    moved: bool,
    birth: Birth,
}

impl Kept {
    /// Keeps as much of `origin` as it can. Private pages may then read as zeros there.
    ///
    /// # Safety
    /// The program must be giving the pages up, unless they are shared.
    pub unsafe fn take(origin: &Span) -> Vec<Self> {
        let moved = |origin: &Span| {
            // SAFETY: the caller's promise.
            unsafe { Self::remap(origin, origin.len(), libc::MREMAP_DONTUNMAP) }
        };
        if let Some(whole) = moved(origin) {
            return vec![whole];
        }
        // It is several mappings, or the kernel is older than 5.13, or the pages are huge.
        let Some(mappings) = pages::mappings(origin) else {
            return Self::copy(origin).into_iter().collect();
        };
        let otherwise = |mapping: &pages::Mapping| match mapping.shared {
            // SAFETY: with an old size of 0, it only makes a second view.
            true => unsafe { Self::remap(&mapping.span, 0, 0) },
            false => Self::copy(&mapping.span),
        };
        mappings.iter().filter_map(|it| moved(&it.span).or_else(|| otherwise(it))).collect()
    }

    /// Keeps what the pages hold now, and leaves them alone.
    pub fn copy(origin: &Span) -> Option<Self> {
        let (rights, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        let length = origin.len();
        // SAFETY: the kernel picks an unused place, and only that is written.
        unsafe {
            let address =
                libc::syscall(libc::SYS_mmap, far_away(origin), length, rights, kind, -1, 0_usize);
            let kept = Self::own(origin, address, false)?;
            let into = ptr::with_exposed_provenance_mut(kept.address);
            pages::guarded_copy(ptr::with_exposed_provenance(origin.start), into, length)
                .or_else(|_| pages::forced_copy(origin.start, into, length, false))
                .ok()
                .map(|()| kept)
        }
    }

    unsafe fn remap(origin: &Span, old_length: usize, flags: c_int) -> Option<Self> {
        let (flags, place) = ((libc::MREMAP_MAYMOVE | flags) as usize, far_away(origin));
        // SAFETY: the caller's promise; the place is only a hint.
        let address = unsafe {
            libc::syscall(libc::SYS_mremap, origin.start, old_length, origin.len(), flags, place)
        };
        Self::own(origin, address, old_length > 0)
    }

    fn own(origin: &Span, address: libc::c_long, moved: bool) -> Option<Self> {
        let address = usize::try_from(address).ok()?;
        Some(Self { origin: origin.clone(), address, moved, birth: Birth::now() })
    }

    /// Makes the pages the device's for good, whatever protection the program gave them.
    pub fn settle(&self) {
        let pages = self.address..self.address + self.origin.len();
        let protect = |rights: c_int| {
            // SAFETY: the mapping is ours.
            unsafe { libc::syscall(libc::SYS_mprotect, pages.start, pages.len(), rights) == 0 }
        };
        let _ = protect(libc::PROT_READ | libc::PROT_WRITE) || protect(libc::PROT_READ);
        pages::advise(&pages, libc::MADV_DONTFORK);
    }

    /// Gives the pages back, since the program's call has failed.
    pub fn put_back(self) {
        let (length, flags) =
            (self.origin.len(), (libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED) as usize);
        let (from, to) = (self.address, self.origin.start);
        // SAFETY: the empty mapping that it replaces is the one that the pages came from.
        let move_back =
            || unsafe { libc::syscall(libc::SYS_mremap, from, length, length, flags, to) };
        if self.moved && move_back() != -1 {
            std::mem::forget(self);
        }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        if !self.birth.is_inherited() {
            // SAFETY: the mapping is ours, and no region refers to it any more.
            unsafe { libc::syscall(libc::SYS_munmap, self.address, self.origin.len()) };
        }
    }
}

/// A place for `origin`'s pages. The kernel's own choice could be a hole that the program has just
/// made, and may map over or unmap again.
fn far_away(origin: &Span) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    // Whole page tables move at once if the offset within them stays the same.
    let table = page_size() * page_size() / 8;
    let start = ((&raw const NEXT).addr() / 4).next_multiple_of(table);
    let taken = NEXT.fetch_add(origin.len().next_multiple_of(table) + table, Ordering::Relaxed);
    start + taken % start + origin.start % table
}
