//! Registered memory with one owner.

use std::any::Any;
use std::ops::{Deref, DerefMut, RangeBounds};
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::pages::Pages;
use super::pool::Shelf;
use super::region::Registration;
use super::remote::within;
use super::{Access, ProtectionDomain, Sge};
use crate::Result;
use crate::error::require;
use crate::macros::debug_by;

const CACHE_LINE: usize = 64;

/// Registered bytes that belong either to the program or to one request. Peers cannot address them.
///
/// It is a byte slice with a fixed capacity and a length that can change. A send, WRITE or READ
/// uses the bytes in view; a receive may fill its capacity, and sets its length.
pub struct Buffer {
    pub(super) registration: Arc<Registration>,
    start: *mut u8,
    capacity: u32,
    /// Where the view begins.
    offset: u32,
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
        self.create_buffers_on(Weak::new(), count, capacity)
    }

    /// Makes a buffer of the bytes of `owner`, with no copy: a `Vec<u8>`, a `Box<[u8]>` or a file
    /// that is mapped for writing, of at most 2 GiB. [`Buffer::into_owner`] gives it back.
    pub fn create_buffer_from<T: AsMut<[u8]> + Send + 'static>(&self, owner: T) -> Result<Buffer> {
        let pages = Pages::of(owner, |owner| NonNull::from(owner.as_mut()))?;
        let (start, capacity) = (pages.start(), pages.length());
        require!(capacity <= 1 << 31, "a buffer cannot have {capacity} bytes");
        Ok(Buffer::whole(self.register_pages(pages, Weak::new())?, start, capacity as u32))
    }

    pub(super) fn create_buffers_on(
        &self,
        shelf: Weak<Shelf>,
        count: usize,
        capacity: usize,
    ) -> Result<Vec<Buffer>> {
        require!((1..=1 << 31).contains(&capacity), "a buffer cannot have {capacity} bytes");
        // An odd number of lines keeps the buffers' first bytes out of each other's cache sets.
        let stride = (capacity.div_ceil(CACHE_LINE) | 1) * CACHE_LINE;
        let pages = Pages::new(count.saturating_mul(stride))?;
        let (start, registration) = (pages.start(), self.register_pages(pages, shelf)?);
        let starts = (0..count).map(|index| start.wrapping_add(index * stride));
        Ok(starts
            .map(|start| Buffer::whole(registration.clone(), start, capacity as u32))
            .collect())
    }

    fn register_pages(&self, pages: Pages, shelf: Weak<Shelf>) -> Result<Arc<Registration>> {
        let (range, pages) = ((pages.start(), pages.length()), Some(Arc::new(pages)));
        // SAFETY: the pages are kept. With no remote right, the device touches a buffer only for a
        // request, which owns the buffer meanwhile.
        let mut made = unsafe { Registration::new(self, range, Access::LOCAL_WRITE, pages)? };
        made.shelf = shelf;
        Ok(Arc::new(made))
    }
}

impl Buffer {
    fn whole(registration: Arc<Registration>, start: *mut u8, capacity: u32) -> Self {
        Self { registration, start, capacity, offset: 0, length: capacity }
    }

    /// The most bytes that it can hold.
    #[inline]
    pub fn capacity(&self) -> usize {
        self.capacity as usize
    }

    /// Brings its first `length` bytes into view, up to the capacity. They hold what they held last.
    #[inline]
    pub fn resize(&mut self, length: usize) -> Result<()> {
        let capacity = self.capacity();
        require!(
            length <= capacity,
            MessageTooLarge,
            "{length} bytes exceed a buffer of {capacity}"
        );
        (self.offset, self.length) = (0, length as u32);
        Ok(())
    }

    /// Brings this part of its capacity into view, so that a send, WRITE or READ uses only that.
    #[inline]
    pub fn select(&mut self, range: impl RangeBounds<usize>) -> Result<()> {
        let bounds = (range.start_bound().map(|&n| n as u64), range.end_bound().map(|&n| n as u64));
        let (offset, length) = within(bounds, self.capacity.into())?;
        (self.offset, self.length) = (offset as u32, length as u32);
        Ok(())
    }

    /// Makes a buffer of its capacity from `at` on, and keeps the rest, so that each can be in a
    /// request of its own. All of both is in view. A pool's buffer cannot be split.
    pub fn split_off(&mut self, at: usize) -> Result<Buffer> {
        let capacity = self.capacity();
        require!((1..capacity).contains(&at), "a buffer of {capacity} cannot be split at {at}");
        require!(self.registration.shelf.strong_count() == 0, "a pool's buffer cannot be split");
        (self.capacity, self.offset, self.length) = (at as u32, 0, at as u32);
        let start = self.start.wrapping_add(at);
        Ok(Self::whole(self.registration.clone(), start, (capacity - at) as u32))
    }

    /// Deregisters it, and gives back what [`create_buffer_from`] took, if that was a `T` and no
    /// other part of it is left.
    ///
    /// [`create_buffer_from`]: ProtectionDomain::create_buffer_from
    pub fn into_owner<T: Any>(self) -> Option<T> {
        let registration = self.registration.clone();
        drop(self);
        let pages = Arc::into_inner(registration)?.pages.clone()?;
        Arc::into_inner(pages)?.into_owner()?.downcast().ok().map(|owner| *owner)
    }

    /// Replaces the contents, and the length, with those of `bytes`.
    #[inline]
    pub fn assign(&mut self, bytes: &[u8]) -> Result<()> {
        self.resize(bytes.len())?;
        self.copy_from_slice(bytes);
        Ok(())
    }

    /// Gives up the bytes in view, for a request that is to hand nothing back.
    pub(crate) fn into_slice(self) -> super::RegionSlice {
        super::RegionSlice { registration: self.registration.clone(), entry: self.entry() }
    }

    /// Sets the length to what a device reports, which is not trusted to fit.
    #[inline]
    pub(super) fn settle(&mut self, length: u32) {
        (self.offset, self.length) = (0, length.min(self.capacity));
    }

    #[inline]
    pub(super) fn entry(&self) -> Sge {
        let address = self.view().expose_provenance() as u64;
        Sge { address, length: self.length, key: self.registration.local_key }
    }

    /// For all of its capacity.
    #[inline]
    pub(super) fn whole_entry(&self) -> Sge {
        Sge {
            address: self.start.expose_provenance() as u64,
            length: self.capacity,
            ..self.entry()
        }
    }

    #[inline]
    fn view(&self) -> *mut u8 {
        self.start.wrapping_add(self.offset as usize)
    }
}

impl Drop for Buffer {
    #[inline]
    fn drop(&mut self) {
        if let Some(shelf) = self.registration.shelf.upgrade() {
            shelf.put(|| Self::whole(self.registration.clone(), self.start, self.capacity));
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the registration keeps the initialized pages, no other buffer overlaps this one,
        // and no request is in flight on a buffer that the program has.
        unsafe { std::slice::from_raw_parts(self.view(), self.length as usize) }
    }
}

impl DerefMut for Buffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.view(), self.length as usize) }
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
