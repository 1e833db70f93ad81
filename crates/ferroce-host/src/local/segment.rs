//! Shared memory that another process can change at any time, but never shrink.

use std::hash::{BuildHasher, RandomState};
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use ferroce_link::{CONTROL_BYTES, LANES, LINE, Segment, Shape, Words};
use ferroce_transport::{Fault, Piece};
use ferroce_types::{Error, Result, ensure};
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{Advice, MapFlags, ProtFlags};
use rustix::process::Resource;

use super::system_v;
use crate::descriptor::{Descriptor, fork_generation};
use crate::memory::Region;

const RING_BYTES: usize = 256 << 10;
const SIZE: usize = CONTROL_BYTES + LANES * 2 * RING_BYTES;
/// A System V segment has a word more. That part of a file is never touched.
const MAPPED: usize = SIZE + 8;
const SHAPE: Shape = Shape {
    // Small enough that both sides copy at once.
    most_copied: 16 << 10,
    // From here on, one copy by the kernel beats two through the ring.
    least_lent: 128 << 10,
    // A pull holds the receiver's queue pair, so it is kept to a fraction of a millisecond.
    most_lent: 1 << 20,
};

/// A mapping of shared bytes. No reference into it is ever made, except to atomics.
#[derive(Clone, Debug)]
pub struct Shared {
    base: NonNull<u8>,
    _mapping: Arc<Mapping>,
}

/// Ends the mapping when the last clone of its segment is gone.
#[derive(Debug)]
struct Mapping {
    address: usize,
    generation: u32,
}

// SAFETY: the mapping belongs to no thread, and all access allows for concurrent change.
unsafe impl Send for Shared {}
// SAFETY: as above.
unsafe impl Sync for Shared {}

/// By which the peer maps a segment.
pub enum Key {
    File(Descriptor),
    SystemV(system_v::Name),
}

impl Shared {
    /// Makes a segment of zeros, to share with a process of `peer_user`.
    pub fn create(peer_user: u32) -> Result<(Self, Key)> {
        match create_file() {
            Ok(file) => Ok((Self::from_file(&file)?, Key::File(file))),
            Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM)) => {
                Err(Error::system("making shared memory", error))
            }
            Err(error) => {
                tracing::debug!("using System V shared memory, for want of a file: {error}");
                let nonce = RandomState::new().hash_one(std::process::id());
                let (base, name) = system_v::create(SIZE, peer_user, nonce)?;
                Ok((Self::adopt(base), Key::SystemV(name)))
            }
        }
    }

    /// Maps a peer's segment, unless touching it could ever raise SIGBUS.
    pub fn open(key: Key) -> Result<Self> {
        match key {
            Key::File(file) => Self::from_file(&file),
            Key::SystemV(name) => system_v::open(name, SIZE).map(Self::adopt),
        }
    }

    fn from_file(file: &Descriptor) -> Result<Self> {
        let failed = |error| Error::system("mapping shared memory", error);
        let sealed = rustix::fs::fcntl_get_seals(file).map_err(failed)?.contains(SealFlags::SHRINK);
        let size = rustix::fs::fstat(file).map_err(failed)?.st_size;
        ensure!(sealed && size == SIZE as i64, EPROTO, "the shared memory is not sound");
        let (protection, anywhere) = (ProtFlags::READ | ProtFlags::WRITE, std::ptr::null_mut());
        // SAFETY: the kernel picks an unused address, which is not null.
        let base = unsafe {
            let base = rustix::mm::mmap(anywhere, MAPPED, protection, MapFlags::SHARED, file, 0);
            NonNull::new_unchecked(base.map_err(failed)?.cast::<u8>())
        };
        let (is_sound, shared) = (has_small_pages(base), Self::adopt(base));
        ensure!(is_sound, EPROTO, "the shared memory is made of huge pages");
        Ok(shared)
    }

    fn adopt(base: NonNull<u8>) -> Self {
        // SAFETY: the range is a new mapping, and the advice changes none of its bytes.
        let _ = unsafe { rustix::mm::madvise(base.as_ptr().cast(), MAPPED, Advice::LinuxDontFork) };
        let mapping = Mapping { address: base.addr().get(), generation: fork_generation() };
        Self { base, _mapping: Arc::new(mapping) }
    }

    /// Callers check what the peer wrote before they come here, so a failure is a bug of ours.
    #[inline(always)]
    pub(super) fn range(&self, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= SIZE && length <= SIZE - offset);
        self.base.as_ptr().wrapping_add(offset)
    }
}

fn create_file() -> rustix::io::Result<Descriptor> {
    // Growing a file past the limit would kill the process.
    if rustix::process::getrlimit(Resource::Fsize).current.is_some_and(|most| most < SIZE as u64) {
        return Err(Errno::FBIG);
    }
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    let file = Descriptor::open(|| rustix::fs::memfd_create(c"ferroce", flags))?;
    rustix::fs::ftruncate(&file, SIZE as u64)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok(file)
}

/// Huge pages can run out at a fault. Their mappings alone cannot be split after one small page.
pub(super) fn has_small_pages(base: NonNull<u8>) -> bool {
    // SAFETY: the advice changes no byte.
    let advised = unsafe { rustix::mm::madvise(base.as_ptr().cast(), 1, Advice::LinuxDontFork) };
    advised != Err(Errno::INVAL)
}

impl Words for Shared {
    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch(&self, offset: usize) {
        let line = self.base.as_ptr().wrapping_add(offset);
        // SAFETY: a prefetch accesses nothing.
        unsafe {
            std::arch::asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    fn prefetch_to_read(&self, offset: usize) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        // SAFETY: as above.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(self.base.as_ptr().wrapping_add(offset).cast()) };
    }

    #[inline(always)]
    fn ring_bytes(&self) -> usize {
        RING_BYTES
    }

    fn lanes(&self) -> usize {
        LANES
    }

    #[inline(always)]
    fn line(&self, offset: usize) -> &[AtomicU64; LINE / 8] {
        // SAFETY: the line is aligned and within the mapping, which outlives the reference.
        unsafe { &*self.range(offset & !(LINE - 1), LINE).cast() }
    }
}

impl Segment<Region> for Shared {
    #[inline(always)]
    fn shape(&self) -> Shape {
        SHAPE
    }

    fn address(&self) -> u64 {
        self.base.addr().get() as u64
    }

    #[inline(always)]
    fn write(&self, offset: usize, piece: &Piece<'_, Region>) -> Result<(), Fault> {
        let length = piece.length();
        let into = self.range(offset, length);
        // SAFETY: `into` is within the mapping, which no region or slice covers.
        unsafe {
            match piece {
                Piece::Bytes(bytes) => into.copy_from_nonoverlapping(bytes.as_ptr(), length),
                Piece::Memory { memory, offset, .. } => memory.read_raw(*offset, into, length)?,
            }
        }
        Ok(())
    }

    #[inline]
    fn read(&self, offset: usize, into: &mut [u8]) {
        // SAFETY: the source is within the mapping, and any bytes are valid.
        unsafe {
            self.range(offset, into.len()).copy_to_nonoverlapping(into.as_mut_ptr(), into.len())
        }
    }

    #[inline(always)]
    fn copy_to(&self, offset: usize, length: usize, region: &Region, at: u64) -> Result<(), Fault> {
        // SAFETY: the source is within the mapping, which no region covers.
        unsafe { region.write_raw(at, self.range(offset, length), length) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A forked child never had the mapping, and may have something else there by now.
        if self.generation == fork_generation() {
            // SAFETY: it was mapped with this size, and no reference into it is left.
            let _ = unsafe {
                rustix::mm::munmap(std::ptr::without_provenance_mut(self.address), MAPPED)
            };
        }
    }
}
