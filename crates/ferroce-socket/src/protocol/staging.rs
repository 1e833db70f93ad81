//! The send queue, and the ring that holds bytes until the peer has them.

use std::ops::Range;

use super::Message;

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
    /// How many of the oldest requests in flight it takes to deliver the last data.
    until_data: u32,
    /// The same, for the last data or end of the stream.
    until_end: u32,
}

impl Staging {
    /// The places that the queue needs beyond its depth: for grants, a shutdown and a disconnect.
    pub const RESERVE: u32 = FOR_GRANTS + 2;

    pub fn new(capacity: usize, depth: u32) -> Self {
        Self { capacity, filled: 0, released: 0, depth, in_flight: 0, until_data: 0, until_end: 0 }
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

    /// Whether the peer is known to have every byte.
    pub fn is_delivered(&self) -> bool {
        self.until_data == 0
    }

    /// The requests that must complete before the peer has all that the program has said.
    pub fn owed(&self) -> u32 {
        self.until_end
    }

    /// Sets `length` bytes of the [room](Self::room) aside for the next request.
    pub fn fill(&mut self, length: usize) -> Range<usize> {
        let start = self.start();
        self.filled += length as u64;
        start..start + length
    }

    /// Counts a request, and gives its name.
    pub fn begin(&mut self, message: Option<Message>) -> u64 {
        self.in_flight += 1;
        match message {
            None | Some(Message::Data(_)) => {
                (self.until_data, self.until_end) = (self.in_flight, self.in_flight);
            }
            Some(Message::Shutdown | Message::Disconnect) => self.until_end = self.in_flight,
            Some(_) => {}
        }
        self.filled
    }

    pub fn complete(&mut self, name: u64) {
        for count in [&mut self.in_flight, &mut self.until_data, &mut self.until_end] {
            *count = count.saturating_sub(1);
        }
        self.released = name.clamp(self.released, self.filled);
    }

    fn start(&self) -> usize {
        (self.filled % self.capacity as u64) as usize
    }
}
