//! The memory that two simulated processes share.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use ferroce_link::{CONTROL_BYTES, LINE, Segment, Shape, Words};
use ferroce_transport::{Fault, Memory, Piece};

use crate::Buffer;

/// Where every process has mapped every segment.
pub const MAPPED_AT: u64 = 0x1000;

type Lines = Box<[[AtomicU64; LINE / 8]]>;

/// The sizes of the local link. Small ones make its rare paths common.
#[derive(Clone, Copy, Debug)]
pub struct RingShape {
    /// The size of each ring: a power of two, from 16 KiB on.
    pub ring_bytes: usize,
    /// How many lanes a link has.
    pub lanes: usize,
    /// From this size on the receiver pulls a payload from the sender's memory.
    pub least_lent: u32,
    /// The largest payload in one loan: a multiple of 4096.
    pub most_lent: u32,
    /// The longest that a thread takes to wake.
    pub latency: Duration,
}

impl Default for RingShape {
    fn default() -> Self {
        let latency = Duration::from_micros(5);
        Self { ring_bytes: 16 << 10, lanes: 2, least_lent: 16 << 10, most_lent: 8192, latency }
    }
}

/// One process's mapping.
#[derive(Clone)]
pub struct Mapping {
    shape: RingShape,
    shared: Arc<Lines>,
    /// What takes its place once the process has ended, so that its objects can be destroyed.
    ghost: Arc<OnceLock<Lines>>,
}

impl Mapping {
    /// Both sides' mappings of new memory.
    pub(crate) fn pair(shape: RingShape) -> [Self; 2] {
        let shared = Arc::new(zeros(shape));
        [(); 2].map(|()| Self { shape, shared: Arc::clone(&shared), ghost: Arc::default() })
    }

    pub(crate) fn unmap(&self) {
        self.ghost.get_or_init(|| zeros(self.shape));
    }

    /// Its words from `offset` on, which must be a multiple of 8.
    fn words(&self, offset: usize) -> &[AtomicU64] {
        &self.ghost.get().unwrap_or(&self.shared).as_flattened()[offset / 8..]
    }

    /// The whole words that hold a range, as bytes.
    fn cover(&self, offset: usize, length: usize) -> Vec<u8> {
        let words = &self.words(offset & !7)[..(offset % 8 + length).div_ceil(8)];
        let words: Vec<_> = words.iter().map(|word| word.load(Relaxed).to_ne_bytes()).collect();
        words.into_flattened()
    }
}

fn zeros(shape: RingShape) -> Lines {
    let lines = (CONTROL_BYTES + 2 * shape.lanes * shape.ring_bytes) / LINE;
    (0..lines).map(|_| [const { AtomicU64::new(0) }; _]).collect()
}

impl Words for Mapping {
    fn ring_bytes(&self) -> usize {
        self.shape.ring_bytes
    }

    fn lanes(&self) -> usize {
        self.shape.lanes
    }

    fn line(&self, offset: usize) -> &[AtomicU64; LINE / 8] {
        &self.ghost.get().unwrap_or(&self.shared)[offset / LINE]
    }
}

impl Segment<Buffer> for Mapping {
    fn shape(&self) -> Shape {
        let RingShape { least_lent, most_lent, .. } = self.shape;
        Shape { most_copied: 4096, least_lent, most_lent }
    }

    fn address(&self) -> u64 {
        MAPPED_AT
    }

    fn write(&self, offset: usize, piece: &Piece<'_, Buffer>) -> Result<(), Fault> {
        let mut bytes = self.cover(offset, piece.length());
        piece.read_at(0, &mut bytes[offset % 8..][..piece.length()])?;
        for (word, bytes) in self.words(offset & !7).iter().zip(bytes.as_chunks().0) {
            word.store(u64::from_ne_bytes(*bytes), Relaxed);
        }
        Ok(())
    }

    fn read(&self, offset: usize, into: &mut [u8]) {
        into.copy_from_slice(&self.cover(offset, into.len())[offset % 8..][..into.len()]);
    }

    fn copy_to(&self, offset: usize, length: usize, memory: &Buffer, at: u64) -> Result<(), Fault> {
        memory.write(at, &self.cover(offset, length)[offset % 8..][..length])
    }
}
