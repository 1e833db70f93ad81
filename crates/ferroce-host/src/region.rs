//! Ranges of the process's memory that the device may read and write.

use std::alloc::Layout;
use std::ptr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering};

use ferroce_transport::{Atomic, Fault, Memory};
use ferroce_types::{Access, Result, ensure, error};

use crate::mapping;

/// A range of this process's memory. Nothing is pinned.
#[derive(Debug)]
pub struct Region {
    address: usize,
    length: usize,
    /// Whether it may have holes, so that only the kernel can copy safely.
    on_demand: bool,
    /// Set if the memory is its own.
    allocation: Option<Layout>,
}

impl Region {
    /// The program's own memory, which must be mapped with the rights that `access` needs.
    ///
    /// # Safety
    /// Unless `access` has `ON_DEMAND`, the range must stay mapped while it is registered. No Rust
    /// reference may cover bytes that the device can write, nor a mutable one bytes that it reads.
    pub unsafe fn borrow(address: *mut u8, length: usize, access: Access) -> Result<Self> {
        let address = address.expose_provenance();
        ensure!(address.checked_add(length).is_some(), EINVAL, "the range wraps around");
        let on_demand = access.contains(Access::ON_DEMAND);
        if !on_demand {
            let writes = Access::LOCAL_WRITE | Access::REMOTE_WRITE | Access::REMOTE_ATOMIC;
            mapping::check(address, length, access.intersects(writes))?;
        }
        Ok(Self { address, length, on_demand, allocation: None })
    }

    /// `length` new bytes of zeros, aligned for atomics, which are freed with it.
    pub fn owned(length: usize) -> Result<Self> {
        let too_much = || error!(ENOMEM, "{length} bytes cannot be allocated");
        let layout = Layout::from_size_align(length.max(1), 16).map_err(|_| too_much())?;
        // SAFETY: the size is not zero.
        let address = unsafe { std::alloc::alloc_zeroed(layout) }.expose_provenance();
        (address != 0)
            .then(|| Self { address, length, on_demand: false, allocation: Some(layout) })
            .ok_or_else(too_much)
    }

    /// Its first byte.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.address)
    }

    /// The start of a range that lies within it.
    #[inline]
    fn locate(&self, offset: u64, length: usize) -> Result<*mut u8, Fault> {
        let offset = usize::try_from(offset).map_err(|_| Fault::Local)?;
        let fits = self.length.checked_sub(offset).is_some_and(|rest| length <= rest);
        if fits { Ok(self.as_ptr().wrapping_add(offset)) } else { Err(Fault::Local) }
    }

    /// An address at which another process can read a range, until its key is forgotten.
    #[inline]
    pub(crate) fn lend(&self, offset: u64, length: usize) -> Result<u64, Fault> {
        let address = self.locate(offset, length)?.addr();
        if self.on_demand {
            mapping::check(address, length, false).map_err(|_| Fault::Local)?;
        }
        Ok(address as u64)
    }

    /// Has `pull` write a range, through a system call, at the address that it is given.
    #[inline]
    pub(crate) fn fill<E>(
        &self,
        offset: u64,
        length: usize,
        pull: impl FnOnce(*mut u8) -> Result<(), E>,
    ) -> Result<Result<(), E>, Fault> {
        Ok(pull(self.locate(offset, length)?))
    }

    /// Copies bytes out.
    ///
    /// # Safety
    /// `into` must be writable for `length` bytes, and lie outside the region.
    #[inline]
    pub(crate) unsafe fn read_raw(
        &self,
        offset: u64,
        into: *mut u8,
        length: usize,
    ) -> Result<(), Fault> {
        let from = self.locate(offset, length)?;
        if self.on_demand {
            // SAFETY: the caller vouches for `into`.
            return unsafe { mapping::guarded_copy(from, into, length) };
        }
        // SAFETY: the range is within the region, which its maker keeps mapped.
        unsafe { ptr::copy_nonoverlapping(from, into, length) };
        Ok(())
    }

    /// Copies bytes in. The last aligned word lands last, and whole, since programs poll on it.
    ///
    /// # Safety
    /// `from` must be readable for `length` bytes, and lie outside the region.
    #[inline]
    pub(crate) unsafe fn write_raw(
        &self,
        offset: u64,
        from: *const u8,
        length: usize,
    ) -> Result<(), Fault> {
        let into = self.locate(offset, length)?;
        if length == 0 {
            return Ok(());
        }
        let tail = 1 << ((into.addr() + length) | 8).trailing_zeros().min(length.ilog2());
        let body = length - tail;
        // SAFETY: both ranges are valid as above, the region's owner allows the write, and the tail
        // is aligned to its own size.
        unsafe {
            let (from_tail, into_tail) = (from.add(body), into.add(body));
            if self.on_demand {
                mapping::guarded_copy(from, into, body)?;
                return mapping::guarded_copy(from_tail, into_tail, tail);
            }
            if body > 0 {
                ptr::copy_nonoverlapping(from, into, body);
            }
            macro_rules! store {
                ($atomic:ty, $word:ty) => {
                    <$atomic>::from_ptr(into_tail.cast())
                        .store(from_tail.cast::<$word>().read_unaligned(), Ordering::Release)
                };
            }
            match tail {
                8 => store!(AtomicU64, u64),
                4 => store!(AtomicU32, u32),
                2 => store!(AtomicU16, u16),
                _ => store!(AtomicU8, u8),
            }
        }
        Ok(())
    }
}

impl Memory for Region {
    #[inline]
    fn length(&self) -> u64 {
        self.length as u64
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
        let word = self.locate(offset, 8)?.cast::<u64>();
        if !word.is_aligned() || self.on_demand && mapping::check(word.addr(), 8, true).is_err() {
            return Err(Fault::Local);
        }
        // SAFETY: the word is aligned, mapped and within the region.
        let word = unsafe { AtomicU64::from_ptr(word) };
        Ok(match operation {
            Atomic::FetchAdd(add) => word.fetch_add(add, Ordering::SeqCst),
            Atomic::CompareSwap { compare, swap } => word
                .compare_exchange(compare, swap, Ordering::SeqCst, Ordering::SeqCst)
                .unwrap_or_else(|found| found),
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if let Some(layout) = self.allocation {
            // SAFETY: `owned` allocated it with this layout.
            unsafe { std::alloc::dealloc(self.as_ptr(), layout) };
        }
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
