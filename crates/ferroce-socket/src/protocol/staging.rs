//! The send queue, and the ring that holds bytes until the peer has them.

use std::ops::Range;

/// Less free room than this is not worth waking a writer for.
const LOW_WATER: usize = 2048;
/// Places in the queue beyond its depth for grants, so that data cannot hold them up.
const FOR_GRANTS: u32 = 2;

/// Requests complete in order, so each is named by the ring's position after its bytes.
#[derive(Debug)]
pub struct Staging {
    capacity: usize,
    filled: u64,
    released: u64,
    depth: u32,
    in_flight: u32,
}

impl Staging {
    /// The places that the queue needs beyond its depth: for grants, a shutdown and a disconnect.
    pub const RESERVE: u32 = FOR_GRANTS + 2;

    pub fn new(capacity: usize, depth: u32) -> Self {
        Self { capacity, filled: 0, released: 0, depth, in_flight: 0 }
    }

    /// The most bytes that the next request may have.
    pub fn room(&self) -> usize {
        let free = self.capacity - (self.filled - self.released) as usize;
        if self.in_flight >= self.depth || free < LOW_WATER.min(self.capacity) {
            return 0;
        }
        free.min(self.capacity - self.start())
    }

    /// Whether bytes that could go inline are to be staged anyway: else the last few before the
    /// ring's end would never be used up, and would limit every later request.
    pub fn wants(&self, length: usize) -> bool {
        length > 0 && length == self.room()
    }

    pub fn has_room_for_grant(&self) -> bool {
        self.in_flight < self.depth + FOR_GRANTS
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight == 0
    }

    /// Sets `length` bytes of the [room](Self::room) aside for the next request.
    pub fn fill(&mut self, length: usize) -> Range<usize> {
        let start = self.start();
        self.filled += length as u64;
        start..start + length
    }

    /// Counts a request, and gives its name.
    pub fn begin(&mut self) -> u64 {
        self.in_flight += 1;
        self.filled
    }

    pub fn complete(&mut self, name: u64) {
        self.in_flight = self.in_flight.saturating_sub(1);
        self.released = name.clamp(self.released, self.filled);
    }

    fn start(&self) -> usize {
        (self.filled % self.capacity as u64) as usize
    }
}
