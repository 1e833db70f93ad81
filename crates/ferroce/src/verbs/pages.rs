//! Memory that can be registered: straight from the kernel, or some value's.

use std::any::Any;
use std::ptr::NonNull;

use crate::error::require;
use crate::{Error, Result};

/// Bytes that stay where they are for as long as this lives.
pub struct Pages {
    start: *mut u8,
    length: usize,
    /// The boxed value that the bytes are borrowed from. With none, they are a mapping of ours.
    owner: Option<NonNull<dyn Any + Send>>,
}

// SAFETY: this never reads or writes the bytes, and only a sole handle reaches their owner.
unsafe impl Send for Pages {}
// SAFETY: as above.
unsafe impl Sync for Pages {}
// The owner is never used while it is here, so a panic cannot leave it half changed.
impl std::panic::UnwindSafe for Pages {}
impl std::panic::RefUnwindSafe for Pages {}

impl Pages {
    /// Zeroed pages, of which those that are never touched cost nothing.
    pub fn new(length: usize) -> Result<Self> {
        require!(length > 0, "registered memory cannot be empty");
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // Through the C library, so that a sanitizer forgets who used these addresses before.
        // SAFETY: the kernel picks the place, so no other mapping is affected.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), length, rights, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let error = std::io::Error::last_os_error();
            return Err(Error::system(format_args!("cannot allocate {length} bytes"), error));
        }
        Ok(Self { start: start.cast(), length, owner: None })
    }

    /// The bytes that `lend` borrows from `value`, which is then left alone until the end.
    pub fn of<T: Any + Send>(value: T, lend: impl FnOnce(&mut T) -> NonNull<[u8]>) -> Result<Self> {
        let mut owner = NonNull::from(Box::leak(Box::new(value)));
        // SAFETY: the box is new, and this is its only borrow.
        let bytes = lend(unsafe { owner.as_mut() });
        let pages = Self { start: bytes.as_ptr().cast(), length: bytes.len(), owner: Some(owner) };
        require!(pages.length > 0, "registered memory cannot be empty");
        Ok(pages)
    }

    /// Ends the borrow, and gives the owner if there is one.
    pub fn into_owner(mut self) -> Option<Box<dyn Any + Send>> {
        // SAFETY: it came from a box, and whatever points into it held on to `self`.
        let owner = unsafe { Box::from_raw(self.owner.take()?.as_ptr()) };
        std::mem::forget(self);
        Some(owner)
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
        if let Some(owner) = self.owner {
            // SAFETY: as in `into_owner`.
            return super::owners::release(unsafe { Box::from_raw(owner.as_ptr()) });
        }
        // SAFETY: the mapping is ours, and whatever points into it holds on to `self`.
        if let Err(error) = unsafe { rustix::mm::munmap(self.start.cast(), self.length) } {
            tracing::warn!("cannot free {} bytes: {error}", self.length);
        }
    }
}
