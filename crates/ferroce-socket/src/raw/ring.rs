//! Registered memory that is copied in bulk.

use std::ops::Range;
use std::ptr;

use ferroce::verbs::{Access, MemoryRegion, ProtectionDomain, RegionSlice, SharedMemory};

use super::Result;
use crate::protocol::Span;

/// The bytes of a stream, on their way in or out.
///
/// The protocol gives each byte to one side at a time, so these are plain copies. A peer that
/// writes out of turn garbles only its own data, which nothing here interprets.
pub struct Ring {
    region: MemoryRegion,
    memory: SharedMemory,
}

impl Ring {
    pub fn new(domain: &ProtectionDomain, length: u32, access: Access) -> Result<Self> {
        let memory = SharedMemory::new(length as usize)?;
        Ok(Self { region: domain.register(&memory, access)?, memory })
    }

    pub fn span(&self) -> Span {
        span_of(&self.region)
    }

    #[inline]
    pub fn read(&self, range: Range<usize>, into: &mut [u8]) {
        let start = self.locate(&range, into.len());
        // SAFETY: the range is in the memory, to which no slice refers.
        unsafe { ptr::copy_nonoverlapping(start, into.as_mut_ptr(), into.len()) };
    }

    /// Fills a range, and gives it as the source of a request.
    #[inline]
    pub fn write(&self, range: Range<usize>, from: &[u8]) -> Result<RegionSlice> {
        let start = self.locate(&range, from.len());
        // SAFETY: the range is in the memory, to which no slice refers.
        unsafe { ptr::copy_nonoverlapping(from.as_ptr(), start, from.len()) };
        Ok(self.region.slice(range)?)
    }

    #[inline]
    fn locate(&self, range: &Range<usize>, length: usize) -> *mut u8 {
        assert!(range.len() == length && range.end <= self.memory.len());
        self.memory.as_ptr().wrapping_add(range.start)
    }
}

/// All of a region of less than 4 GiB.
pub fn span_of(region: &MemoryRegion) -> Span {
    let whole = region.remote();
    Span { address: whole.address(), key: whole.key(), length: whole.len() as u32 }
}
