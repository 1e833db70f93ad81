//! What can be seen of a queue pair from outside: its traffic.

use super::QueuePair;
use crate::Memory;

/// What a queue pair has carried since it was made.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    /// Bytes of payload sent, repeats included.
    pub sent_bytes: u64,
    /// Bytes of payload that reached it, repeats included.
    pub received_bytes: u64,
    /// Request packets that were sent again.
    pub retransmitted_packets: u64,
}

impl std::ops::AddAssign for Traffic {
    fn add_assign(&mut self, more: Self) {
        self.sent_bytes += more.sent_bytes;
        self.received_bytes += more.received_bytes;
        self.retransmitted_packets += more.retransmitted_packets;
    }
}

impl<M: Memory, A: Clone> QueuePair<M, A> {
    /// What it has carried.
    pub fn traffic(&self) -> Traffic {
        self.traffic
    }
}
