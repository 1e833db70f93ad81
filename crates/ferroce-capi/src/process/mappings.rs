//! Stand-ins for the calls that can take pages from under a memory region.

use std::ffi::{c_int, c_void};
use std::{io, mem};

use ferroce_host::memory::changes::{self, may_be_registered};
use ferroce_host::memory::{Span, page_size};
use libc::MAP_FAILED;

use super::{stand_ins, with_care};

type Address = *mut c_void;

/// The range that the kernel would act on. It is empty where the kernel refuses it.
#[inline(always)]
fn span(start: Address, length: usize) -> Span {
    const SMALLEST_PAGE: usize = 4096;
    let end = start
        .addr()
        .checked_add(length)
        .and_then(|end| end.checked_next_multiple_of(SMALLEST_PAGE));
    end.filter(|_| start.addr().is_multiple_of(SMALLEST_PAGE)).map_or(0..0, |end| start.addr()..end)
}

/// Runs a call that takes `pages` away if it `succeeds`.
#[inline(always)]
unsafe fn replacing<T: Copy>(pages: Span, call: impl Fn() -> T, succeeds: impl Fn(T) -> bool) -> T {
    if !may_be_registered(&pages) {
        return call();
    }
    // SAFETY: the caller passes what the program asks for.
    with_care(call, |call| unsafe { changes::replace(&pages, || succeeds(call())) })
}

fn protecting(pages: Span, rights: c_int, call: impl Fn() -> c_int) -> c_int {
    if !may_be_registered(&pages) {
        return call();
    }
    let (readable, writable) = (rights & libc::PROT_READ != 0, rights & libc::PROT_WRITE != 0);
    with_care(call, |call| changes::protect(&pages, readable, writable, || call() == 0))
}

/// Advice is applied to what is mapped, even if there are holes.
fn was_advised(answer: c_int) -> bool {
    answer == 0 || io::Error::last_os_error().raw_os_error() == Some(libc::ENOMEM)
}

/// The pages that go if the heap is cut to `end`.
fn above_break(end: usize) -> Span {
    let current = super::heap::current_break();
    if end == 0 || end >= current {
        0..0
    } else {
        end.next_multiple_of(page_size())..current.next_multiple_of(page_size())
    }
}

const MADV_GUARD_INSTALL: c_int = 102;
const EVERYWHERE: Span = 0..usize::MAX;

stand_ins! { real:
    hidden [munmap] (start: Address, length: usize) -> c_int {
        replacing(span(start, length), || real(start, length), |answer| answer == 0)
    }

    hidden [mmap mmap64]
    (start: Address, length: usize, rights: c_int, flags: c_int, file: c_int, offset: i64) -> Address {
        let replaces = flags & (libc::MAP_FIXED | libc::MAP_FIXED_NOREPLACE) == libc::MAP_FIXED;
        let pages = if replaces { span(start, length) } else { 0..0 };
        replacing(pages, || real(start, length, rights, flags, file, offset), |at| at != MAP_FAILED)
    }

    // The last argument is variadic in C, which on Linux's 64-bit targets is passed as a named one.
    hidden [mremap] (start: Address, old: usize, new: usize, flags: c_int, place: Address) -> Address {
        let call = || real(start, old, new, flags, place);
        let target = if flags & libc::MREMAP_FIXED != 0 { span(place, new) } else { 0..0 };
        let (whole, moved) = (span(start, old), span(start, old.min(new)));
        if new == 0 || !may_be_registered(&whole) && !may_be_registered(&target) {
            return call();
        }
        with_care(call, |call| {
            let cut = moved.end.next_multiple_of(page_size())..whole.end;
            changes::remap(&moved, &[cut, target], || Some(call()).filter(|at| *at != MAP_FAILED).map(Address::addr));
        })
    }

    hidden [madvise] (start: Address, length: usize, advice: c_int) -> c_int {
        let (pages, call) = (span(start, length), || real(start, length, advice));
        match advice {
            libc::MADV_DONTNEED | libc::MADV_DONTNEED_LOCKED | MADV_GUARD_INSTALL => {
                replacing(pages, call, was_advised)
            }
            libc::MADV_REMOVE if may_be_registered(&pages) => {
                with_care(call, |call| changes::punch(&pages, || was_advised(call())))
            }
            // The kernel never reclaims a pinned page, and may ignore this advice.
            libc::MADV_FREE if may_be_registered(&pages) => {
                let ignored = std::cell::Cell::new(false);
                with_care(|| if ignored.get() { 0 } else { call() }, |_| ignored.set(changes::is_registered(&pages)))
            }
            _ => call(),
        }
    }

    hidden [mprotect] (start: Address, length: usize, rights: c_int) -> c_int {
        protecting(span(start, length), rights, || real(start, length, rights))
    }

    plain [pkey_mprotect] (start: Address, length: usize, rights: c_int, key: c_int) -> c_int {
        // Other threads have no right to a new key.
        let for_all = if key > 0 { libc::PROT_NONE } else { rights };
        protecting(span(start, length), for_all, || real(start, length, rights, key))
    }

    hidden [shmdt] (start: Address) -> c_int {
        if !may_be_registered(&EVERYWHERE) {
            return real(start);
        }
        with_care(|| real(start), |call| {
            changes::remap(&(0..0), &changes::attachment(start.addr()), || (call() == 0).then_some(0));
        })
    }

    hidden [shmat] (segment: c_int, start: Address, flags: c_int) -> Address {
        let mut facts: libc::shmid_ds = mem::zeroed();
        if flags & libc::SHM_REMAP != 0 && may_be_registered(&EVERYWHERE) {
            libc::shmctl(segment, libc::IPC_STAT, &mut facts);
        }
        let place = if flags & libc::SHM_RND != 0 { start.map_addr(|at| at & !(page_size() - 1)) } else { start };
        replacing(span(place, facts.shm_segsz), || real(segment, start, flags), |at| at != MAP_FAILED)
    }

    hidden [brk] (end: Address) -> c_int {
        // The kernel refuses some ends, and the C library calls that success.
        replacing(above_break(end.addr()), || real(end), |_| super::heap::current_break() == end.addr())
    }

    hidden [sbrk] (change: isize) -> Address {
        let end = super::heap::current_break().saturating_add_signed(change);
        replacing(above_break(end), || real(change), |_| super::heap::current_break() == end)
    }
}
