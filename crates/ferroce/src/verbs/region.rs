//! Registered memory.

use std::ops::RangeBounds;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use super::pages::Pages;
use super::pool::Shelf;
use super::remote::within;
use super::{Access, ProtectionDomain, RemoteMemory, Sge, SharedMemory};
use crate::Result;
use crate::backend::{Raw, on};
use crate::error::require;
use crate::macros::debug_by;

/// One registration, and the memory if that is ours to free.
pub(super) struct Registration {
    /// `None` only while it is dropped.
    pub raw: Option<Raw!(Region)>,
    pub domain: ProtectionDomain,
    pub whole: RemoteMemory,
    pub local_key: u32,
    pub pages: Option<Arc<Pages>>,
    /// Where its buffers go when they are dropped.
    pub shelf: Weak<Shelf>,
}

impl Registration {
    /// # Safety
    ///
    /// The device may use the memory as `access` allows until the result is dropped. `pages`, if
    /// given, are kept until then.
    pub unsafe fn new(
        domain: &ProtectionDomain,
        (start, length): (*mut u8, usize),
        access: Access,
        pages: Option<Arc<Pages>>,
    ) -> Result<Self> {
        require!(!access.contains(Access::ZERO_BASED), Unsupported, "regions cannot be zero-based");
        // SAFETY: the caller answers for the memory.
        let raw =
            unsafe { on!(domain.raw(), |it, wrap| wrap(it.register(start, length, access)?)) };
        let (local_key, remote_key) = on!(&raw, |region| region.keys());
        let whole = RemoteMemory::new(start.expose_provenance() as u64, length as u64, remote_key);
        let (raw, domain) = (Some(raw), domain.clone());
        Ok(Self { raw, domain, whole, local_key, pages, shelf: Weak::new() })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if let Some(raw) = self.raw.take()
            && let Err(error) = on!(raw, |region| region.deregister())
        {
            tracing::warn!("leaking memory that the device may still use: {error}");
            std::mem::forget(self.pages.take());
        }
    }
}

impl ProtectionDomain {
    /// Registers `memory`, and lets the peers of this domain's queue pairs use it as `access` says.
    ///
    /// [`Access::LOCAL_WRITE`] is implied.
    pub fn register(&self, memory: &SharedMemory, access: Access) -> Result<MemoryRegion> {
        let (range, pages) = ((memory.as_ptr(), memory.len()), Some(memory.0.clone()));
        // SAFETY: the pages are kept, and shared memory may be written by anybody at any time.
        unsafe { Registration::new(self, range, access | Access::LOCAL_WRITE, pages) }
            .map(MemoryRegion::new)
    }

    /// Registers the bytes of `owner` for sends, WRITEs and, if `access` says so, the peers' READs.
    ///
    /// That can be an `Arc<[u8]>`, a `&'static [u8]` or a file that is mapped for reading. It is
    /// kept until the region is deregistered.
    pub fn register_read_only<T>(&self, owner: T, access: Access) -> Result<MemoryRegion>
    where
        T: AsRef<[u8]> + Send + 'static,
    {
        let reading = Access::REMOTE_READ | Access::WINDOW_BIND;
        require!(reading.contains(access), "read-only memory cannot allow {:?}", access - reading);
        let pages = Arc::new(Pages::of(owner, |owner| NonNull::from((*owner).as_ref()))?);
        // SAFETY: the bytes are kept. Without LOCAL_WRITE no request or window can write them.
        unsafe { Registration::new(self, (pages.start(), pages.length()), access, Some(pages)) }
            .map(MemoryRegion::new)
    }

    /// Registers memory that the caller manages.
    ///
    /// # Safety
    ///
    /// The `length` bytes at `start` must stay mapped until the region is deregistered, which is
    /// when it, its [slices](MemoryRegion::slice) and the requests and windows that have one are all
    /// gone. Until then the device reads and writes them whenever `access` or a request lets it, so
    /// no Rust reference may be live that this would invalidate.
    pub unsafe fn register_raw(
        &self,
        start: *mut u8,
        length: usize,
        access: Access,
    ) -> Result<MemoryRegion> {
        // SAFETY: the caller promises the same.
        unsafe { Registration::new(self, (start, length), access, None) }.map(MemoryRegion::new)
    }
}

/// Memory that requests and peers may use (`ibv_mr`).
///
/// Dropping it takes the peers' access away, as soon as no slice of it is left, and no
/// [window](super::MemoryWindow) that was bound to it.
#[must_use = "dropping a region deregisters it"]
pub struct MemoryRegion(pub(super) Arc<Registration>);

impl MemoryRegion {
    fn new(registration: Registration) -> Self {
        Self(Arc::new(registration))
    }

    /// What a peer needs to use the region. Send it in a message or as private data.
    pub fn remote(&self) -> RemoteMemory {
        self.0.whole
    }

    /// The key for the entries of a [raw list](super::Source::raw).
    pub fn local_key(&self) -> u32 {
        self.0.local_key
    }

    /// Part of the region, by offsets, as the local side of a request. At most 2 GiB.
    #[inline]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Result<RegionSlice> {
        let bounds = (range.start_bound().map(|&n| n as u64), range.end_bound().map(|&n| n as u64));
        let (offset, length) = within(bounds, self.0.whole.len())?;
        require!(length <= 1 << 31, MessageTooLarge, "{length} bytes are too many for one request");
        let address = self.0.whole.address() + offset;
        let entry = Sge { address, length: length as u32, key: self.0.local_key };
        Ok(RegionSlice { registration: self.0.clone(), entry })
    }
}

debug_by!(MemoryRegion: remote);

/// Part of a [`MemoryRegion`], which it keeps registered. Any number of requests may share it.
#[derive(Clone)]
pub struct RegionSlice {
    pub(super) registration: Arc<Registration>,
    pub(super) entry: Sge,
}

impl RegionSlice {
    /// Its size in bytes.
    pub fn len(&self) -> usize {
        self.entry.length as usize
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.entry.length == 0
    }

    /// The part at `range`, or what there is of it.
    pub(crate) fn part(&self, range: std::ops::Range<usize>) -> Self {
        let [start, end] = [range.start, range.end].map(|offset| offset.min(self.len()) as u32);
        let (address, length) = (self.entry.address + u64::from(start), end.saturating_sub(start));
        Self { entry: Sge { address, length, ..self.entry }, ..self.clone() }
    }
}

debug_by!(RegionSlice: len);
