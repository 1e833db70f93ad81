//! Registered memory with one owner.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::pages::Pages;
use super::region::Registration;
use super::{Access, ProtectionDomain, Sge};
use crate::Result;
use crate::error::require;
use crate::macros::debug_by;

const CACHE_LINE: usize = 64;

/// Registered bytes that belong either to the program or to one request. Peers cannot address them.
///
/// It is a byte slice with a fixed capacity and a length that can change. A send, WRITE or READ
/// uses its length; a receive may fill its capacity, and sets its length.
pub struct Buffer {
    pub(super) registration: Arc<Registration>,
    start: *mut u8,
    capacity: u32,
    length: u32,
}

// SAFETY: it has its bytes to itself, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above.
unsafe impl Sync for Buffer {}

impl ProtectionDomain {
    /// Makes a buffer of `capacity` zeros, from 1 byte to 2 GiB. That is slow, so reuse it.
    pub fn create_buffer(&self, capacity: usize) -> Result<Buffer> {
        Ok(self.create_buffers(1, capacity)?.swap_remove(0))
    }

    /// Makes `count` buffers with one registration. Their memory is freed with the last of them.
    pub fn create_buffers(&self, count: usize, capacity: usize) -> Result<Vec<Buffer>> {
        require!((1..=1 << 31).contains(&capacity), "a buffer cannot have {capacity} bytes");
        // An odd number of lines keeps the buffers' first bytes out of each other's cache sets.
        let stride = (capacity.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let pages = Arc::new(Pages::new(count.saturating_mul(stride))?);
        let (start, length) = (pages.start(), pages.length());
        // SAFETY: the pages are kept. With no remote right, the device touches a buffer only for a
        // request, which owns the buffer meanwhile.
        let registration =
            unsafe { Registration::new(self, (start, length), Access::LOCAL_WRITE, Some(pages))? };
        let buffer = |index| Buffer {
            registration: registration.clone(),
            start: start.wrapping_add(index * stride),
            capacity: capacity as u32,
            length: capacity as u32,
        };
        Ok((0..count).map(buffer).collect())
    }
}

impl Buffer {
    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Changes the length, up to the capacity. Bytes that come into view hold what they held last.
    #[inline]
    pub fn resize(&mut self, length: usize) -> Result<()> {
        let capacity = self.capacity();
        require!(
            length <= capacity,
            MessageTooLarge,
            "{length} bytes exceed a buffer of {capacity}"
        );
        self.length = length as u32;
        Ok(())
    }

    /// Replaces the contents, and the length, with those of `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) -> Result<()> {
        self.resize(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Sets the length to what a device reports, which is not trusted to fit.
    #[inline]
    pub(super) fn settle(&mut self, length: u32) {
        self.length = length.min(self.capacity);
    }

    #[inline]
    pub(super) fn entry(&self) -> Sge {
        let address = self.start.expose_provenance() as u64;
        Sge { address, length: self.length, key: self.registration.local_key }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the registration keeps the initialized pages, no other buffer overlaps this one,
        // and no request is in flight on a buffer that the program has.
        unsafe { std::slice::from_raw_parts(self.start, self.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.length as usize) }
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl AsMut<[u8]> for Buffer {
    fn as_mut(&mut self) -> &mut [u8] {
        self
    }
}

debug_by!(Buffer: len, capacity);
