//! Ranges of the process's memory that the device may read and write.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, AtomicUsize};
use std::sync::{Mutex, OnceLock, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::{alloc, ptr};

use ferroce_transport::{Atomic, Fault, Memory};
use ferroce_types::sync::lock;
use ferroce_types::{Access, Result, error, limits};

use super::layout::{Layout, Way};
use super::{Span, dma, pages};

/// A range of this process's memory.
#[derive(Debug)]
pub struct Region {
    span: Span,
    /// How many bytes a plain copy reaches: all, or none where `layout` must be asked.
    direct: AtomicUsize,
    pub(super) writable: bool,
    layout: RwLock<Layout>,
    /// How many threads are about to change `layout`.
    changes: AtomicU32,
    /// Has copies of what is lent but does not lie in one piece, at the same offsets.
    showcase: OnceLock<Result<Allocation>>,
    _own: Option<Allocation>,
}

impl Region {
    /// Memory that its owner keeps mapped with the rights that `access` needs.
    ///
    /// # Safety
    /// Unless `access` has `ON_DEMAND`, the range must stay so while it is registered, or be
    /// [watched](super::Watch). No Rust reference may cover bytes that the device can write, nor a
    /// mutable one bytes that it reads.
    pub unsafe fn borrow(address: *mut u8, length: usize, access: Access) -> Result<Self> {
        Self::checked(address, length, access, pages::check_ends)
    }

    /// As [`borrow`](Self::borrow), but checks every page and faults it in, as pinning does.
    ///
    /// # Safety
    /// The same.
    pub unsafe fn pin(address: *mut u8, length: usize, access: Access) -> Result<Self> {
        Self::checked(address, length, access, pages::fault_in)
    }

    /// `length` new bytes of zeros, aligned for atomics, which are freed with it.
    pub fn owned(length: usize) -> Result<Self> {
        let own = Allocation::new(length)?;
        Ok(Self::new(own.address..own.address + length, Way::Direct, true, Some(own)))
    }

    /// The longest region, which reads as zeros and discards what is written.
    pub fn null() -> Self {
        Self::new(0..usize::MAX, Way::Null, true, None)
    }

    fn checked(
        address: *mut u8,
        length: usize,
        access: Access,
        check: fn(&Span, bool) -> Result<()>,
    ) -> Result<Self> {
        let start = address.expose_provenance();
        let span = start
            ..start.checked_add(length).ok_or_else(|| error!(EINVAL, "the range wraps around"))?;
        let writable =
            access.intersects(Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC);
        let way = match access.contains(Access::ON_DEMAND) {
            true => Way::Guarded,
            false => check(&span, writable).map(|()| Way::Direct)?,
        };
        Ok(Self::new(span, way, writable, None))
    }

    fn new(span: Span, way: Way, writable: bool, _own: Option<Allocation>) -> Self {
        Self {
            direct: if matches!(way, Way::Direct) { span.len() } else { 0 }.into(),
            layout: Layout::new(span.clone(), way).into(),
            span,
            writable,
            changes: 0.into(),
            showcase: OnceLock::new(),
            _own,
        }
    }

    /// Where its first byte was when it was made.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.span.start)
    }

    /// The start of a range that a plain copy reaches.
    #[inline(always)]
    fn directly(&self, offset: u64, length: usize) -> Option<*mut u8> {
        let offset = usize::try_from(offset).ok()?;
        (length <= self.direct.load(Acquire).checked_sub(offset)?)
            .then(|| self.as_ptr().wrapping_add(offset))
    }

    /// Runs `access` on the layout and the offset of a range that lies within it.
    #[cold]
    #[inline(never)]
    fn indirectly<T>(
        &self,
        offset: u64,
        length: usize,
        access: impl FnOnce(&Layout, usize) -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        let offset = usize::try_from(offset).map_err(|_| Fault::Local)?;
        self.span.len().checked_sub(offset).filter(|rest| length <= *rest).ok_or(Fault::Local)?;
        access(&self.layout(), offset).inspect_err(|_| {
            let start = self.span.start + offset;
            tracing::warn!(
                "the {length} registered bytes at {start:#x} are no longer within reach"
            );
        })
    }

    /// Copies bytes out.
    ///
    /// # Safety
    /// `into` must be writable for `length` bytes, and lie outside the region.
    #[inline(always)]
    pub unsafe fn read_raw(&self, offset: u64, into: *mut u8, length: usize) -> Result<(), Fault> {
        // SAFETY: the caller vouches for `into`, and the region's maker for the rest.
        unsafe {
            let Some(from) = self.directly(offset, length) else {
                return self
                    .indirectly(offset, length, move |layout, at| layout.read(at, into, length));
            };
            dma::copy(from, into, length);
        }
        Ok(())
    }

    /// Copies bytes in. The last aligned word lands last, and whole, since programs poll on it.
    ///
    /// # Safety
    /// `from` must be readable for `length` bytes, and lie outside the region.
    #[inline(always)]
    pub unsafe fn write_raw(
        &self,
        offset: u64,
        from: *const u8,
        length: usize,
    ) -> Result<(), Fault> {
        // SAFETY: the caller vouches for `from`, and the region's maker for the rest.
        unsafe {
            let Some(into) = self.directly(offset, length) else {
                return self
                    .indirectly(offset, length, move |layout, at| layout.write(at, from, length));
            };
            if length > 0 {
                dma::deliver(from, into, length);
            }
        }
        Ok(())
    }

    /// An address at which another process can read a range, until its key is forgotten.
    #[inline]
    pub fn lend(&self, offset: u64, length: usize) -> Result<u64, Fault> {
        if let Some(start) = self.directly(offset, length) {
            return Ok(start.addr() as u64);
        }
        self.indirectly(offset, length, |layout, offset| {
            if length == 0 {
                return Ok(0);
            } else if let Some((start, guarded)) = layout.in_one_piece(offset, length)
                && self.changes.load(SeqCst) == 0
            {
                let is_there =
                    !guarded || pages::check_ends(&(start..start + length), false).is_ok();
                return if is_there { Ok(start as u64) } else { Err(Fault::Local) };
            }
            if layout.is_null() {
                let zeros =
                    self.showcase.get_or_init(|| Allocation::new(limits::MESSAGE_BYTES as usize));
                return zeros.as_ref().map(|zeros| zeros.address as u64).map_err(|_| Fault::Local);
            }
            let showcase = self.showcase.get_or_init(|| Allocation::new(self.span.len()));
            let copy = showcase.as_ref().map_err(|_| Fault::Local)?.address + offset;
            // SAFETY: the showcase is as long as the region, and no reference covers it.
            unsafe { layout.read(offset, ptr::with_exposed_provenance_mut(copy), length) }?;
            Ok(copy as u64)
        })
    }

    /// Has `pull` write a range, through a system call, at the address that it is given.
    #[inline]
    pub fn fill<E>(
        &self,
        offset: u64,
        length: usize,
        pull: impl FnOnce(*mut u8) -> Result<(), E>,
    ) -> Result<Result<(), E>, Fault> {
        if let Some(start) = self.directly(offset, length) {
            return Ok(pull(start));
        }
        self.indirectly(offset, length, |layout, offset| {
            if let Some((start, _)) = layout.in_one_piece(offset, length) {
                return Ok(pull(ptr::with_exposed_provenance_mut(start)));
            }
            let mut bytes = vec![0; length];
            let pulled = pull(bytes.as_mut_ptr());
            if pulled.is_ok() {
                // SAFETY: the vector has that many bytes.
                unsafe { layout.write(offset, bytes.as_ptr(), length) }?;
            }
            Ok(pulled)
        })
    }

    pub(super) fn layout(&self) -> RwLockReadGuard<'_, Layout> {
        self.layout.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Sends new accesses through the layout. Those under way must end before [`Self::freeze`].
    pub(super) fn begin_change(&self) {
        let _layout = self.layout();
        self.changes.fetch_add(1, SeqCst);
        self.direct.store(0, SeqCst);
    }

    pub(super) fn freeze(&self) -> RwLockWriteGuard<'_, Layout> {
        self.layout.write().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn end_change(&self, layout: RwLockWriteGuard<'_, Layout>) {
        if self.changes.fetch_sub(1, Relaxed) == 1 && layout.is_plainly(&self.span) {
            self.direct.store(self.span.len(), Release);
        }
    }
}

impl Memory for Region {
    #[inline]
    fn length(&self) -> u64 {
        self.span.len() as u64
    }

    #[inline]
    fn read(&self, offset: u64, into: &mut [u8]) -> Result<(), Fault> {
        // SAFETY: a slice is valid, and its maker has promised that it is not the region.
        unsafe { self.read_raw(offset, into.as_mut_ptr(), into.len()) }
    }

    #[inline]
    fn write(&self, offset: u64, from: &[u8]) -> Result<(), Fault> {
        // SAFETY: as in `read`.
        unsafe { self.write_raw(offset, from.as_ptr(), from.len()) }
    }

    fn atomic(&self, offset: u64, operation: Atomic) -> Result<u64, Fault> {
        if !(self.span.start as u64).wrapping_add(offset).is_multiple_of(8) {
            return Err(Fault::Local);
        }
        // SAFETY: it is given only aligned words of the region that are mapped and writable.
        let in_place =
            |word: *mut u8| apply(operation, unsafe { AtomicU64::from_ptr(word.cast()) });
        if let Some(word) = self.directly(offset, 8) {
            return Ok(in_place(word));
        }
        self.indirectly(offset, 8, |layout, offset| {
            if let Some((word, guarded)) = layout.in_one_piece(offset, 8) {
                let is_there = !guarded || pages::fault_in(&(word..word + 8), true).is_ok();
                return is_there
                    .then(|| in_place(ptr::with_exposed_provenance_mut(word)))
                    .ok_or(Fault::Local);
            }
            // The program cannot write the word, so only other queue pairs must be kept out.
            static TURN: crate::fork::PerProcess<Mutex<()>> = crate::fork::PerProcess::new();
            let (_turn, copy) = (lock(TURN.get_or_init(Mutex::default)), AtomicU64::new(0));
            // SAFETY: the copy has eight bytes.
            unsafe {
                layout.read(offset, copy.as_ptr().cast(), 8)?;
                let found = apply(operation, &copy);
                layout.write(offset, copy.as_ptr().cast(), 8).map(|()| found)
            }
        })
    }
}

fn apply(operation: Atomic, word: &AtomicU64) -> u64 {
    match operation {
        Atomic::Swap(new) => word.swap(new, SeqCst),
        Atomic::FetchAdd(add) => word.fetch_add(add, SeqCst),
        Atomic::CompareSwap { compare, swap } => {
            word.compare_exchange(compare, swap, SeqCst, SeqCst).unwrap_or_else(|found| found)
        }
    }
}

/// Zeroed bytes that no reference ever covers.
#[derive(Debug)]
struct Allocation {
    address: usize,
    layout: alloc::Layout,
}

impl Allocation {
    fn new(length: usize) -> Result<Self> {
        let too_much = || error!(ENOMEM, "{length} bytes cannot be allocated");
        let layout = alloc::Layout::from_size_align(length.max(1), 16).map_err(|_| too_much())?;
        // SAFETY: the size is not zero.
        let address = unsafe { alloc::alloc_zeroed(layout) }.expose_provenance();
        (address != 0).then(|| Self { address, layout }).ok_or_else(too_much)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(ptr::with_exposed_provenance_mut(self.address), self.layout) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn writes_of_every_small_size_and_alignment_land_exactly() {
        let bytes: Vec<u8> = (1..=24).collect();
        for (offset, length) in
            (0..9).flat_map(|offset| (0..=24).map(move |length| (offset, length)))
        {
            let region = Region::owned(40).unwrap();
            region.write(offset as u64, &bytes[..length]).unwrap();
            let (mut found, mut expected) = ([0; 40], [0; 40]);
            region.read(0, &mut found).unwrap();
            expected[offset..offset + length].copy_from_slice(&bytes[..length]);
            assert_eq!(found, expected);
        }
    }

    #[test]
    fn ranges_outside_it_and_misaligned_atomics_fault() {
        let region = Region::owned(16).unwrap();
        assert_eq!(region.write(9, &[0; 8]), Err(Fault::Local));
        assert_eq!(region.read(u64::MAX, &mut [0]), Err(Fault::Local));
        assert_eq!(region.atomic(4, Atomic::FetchAdd(1)), Err(Fault::Local));
        assert_eq!(region.atomic(8, Atomic::FetchAdd(5)), Ok(0));
        assert_eq!(region.atomic(8, Atomic::CompareSwap { compare: 4, swap: 9 }), Ok(5));
    }

    #[test]
    fn a_hole_in_an_on_demand_region_faults_without_a_signal() {
        // SAFETY: only the unmapped first page is touched.
        let everything = unsafe { Region::borrow(ptr::null_mut(), usize::MAX, Access::ON_DEMAND) };
        let everything = everything.unwrap();
        assert_eq!(everything.write(64, &[1; 16]), Err(Fault::Local));
        assert_eq!(everything.read(64, &mut [1; 16]), Err(Fault::Local));
        assert_eq!(everything.atomic(64, Atomic::FetchAdd(1)), Err(Fault::Local));
    }

    #[test]
    fn memory_that_is_unmapped_or_read_only_cannot_be_borrowed_for_writing() {
        static CONSTANT: [u8; 64] = [7; 64];
        let constant = CONSTANT.as_ptr().cast_mut();
        let errno = |address, access| {
            // SAFETY: the regions are never used.
            let region = unsafe { Region::borrow(address, 64, access) };
            region.err().map(|error| error.errno().0)
        };
        assert_eq!(errno(constant, Access::REMOTE_READ), None);
        assert_eq!(errno(constant, Access::LOCAL_WRITE), Some(libc::EFAULT));
        assert_eq!(errno(ptr::without_provenance_mut(4096), Access::empty()), Some(libc::EFAULT));
    }
}
