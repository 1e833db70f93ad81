//! Zeroed memory, straight from the kernel.

use rustix::mm::{MapFlags, ProtFlags};

use crate::error::require;
use crate::{Error, Result};

/// A page-aligned mapping. Pages that are never touched cost nothing.
pub struct Pages {
    start: *mut u8,
    length: usize,
}

// SAFETY: this only owns the mapping, and never reads or writes it.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}

impl Pages {
    pub fn new(length: usize) -> Result<Self> {
        require!(length > 0, "registered memory cannot be empty");
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the place, so no other mapping is affected.
        let start = unsafe {
            rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, rights, MapFlags::PRIVATE)
        };
        let failed = |error| Error::system(format_args!("cannot allocate {length} bytes"), error);
        Ok(Self { start: start.map_err(failed)?.cast(), length })
    }

    #[inline]
    pub fn start(&self) -> *mut u8 {
        self.start
    }

    #[inline]
    pub fn length(&self) -> usize {
        self.length
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and whatever points into it holds on to `self`.
        if let Err(error) = unsafe { rustix::mm::munmap(self.start.cast(), self.length) } {
            tracing::warn!("cannot free {} bytes: {error}", self.length);
        }
    }
}
