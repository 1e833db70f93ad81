//! Registered memory that is copied in bulk.

use std::ops::Range;

use ferroce::verbs::{Access, MemoryRegion, ProtectionDomain, RegionSlice, SharedMemory};

use super::Result;
use crate::protocol::Span;

/// The bytes of a stream, on their way in or out.
///
/// A peer may write out of turn, so they are never lent out as a slice.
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
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Ok(self.memory.read(offset, into)?)
    }

    /// Fills a range, and gives it as the source of a request.
    #[inline]
    pub fn write(&self, range: Range<usize>, from: &[u8]) -> Result<RegionSlice> {
        self.memory.write(range.start, from)?;
        Ok(self.region.slice(range)?)
    }
}

/// All of a region of less than 4 GiB.
pub fn span_of(region: &MemoryRegion) -> Span {
    let whole = region.remote();
    Span { address: whole.address(), key: whole.key(), length: whole.len() as u32 }
}
