//! What the wire has carried and lost.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

/// Counts of packets since the wire was opened.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WireCounters {
    /// Handed to the kernel.
    pub sent: u64,
    /// Refused by the kernel: the socket was full, there was no route, or the packet was too big.
    pub unsent: u64,
    /// Received whole.
    pub received: u64,
    /// Received, and not RoCE packets.
    pub malformed: u64,
    /// Received with a wrong ICRC.
    pub damaged: u64,
    /// Dropped by the kernel before we read them. Packets that it had merged count as one.
    pub overflowed: u64,
}

#[derive(Debug, Default)]
pub struct Counters {
    pub sent: Counter,
    pub unsent: Counter,
    pub received: Counter,
    pub malformed: Counter,
    pub damaged: Counter,
}

/// On its own cache line, so that senders do not slow the receiver.
#[derive(Debug, Default)]
#[repr(align(64))]
pub struct Counter(AtomicU64);

impl Counter {
    pub fn add(&self, count: u64) {
        self.0.fetch_add(count, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    /// Counts a loss, and warns each time that the total doubles, so that no peer floods the log.
    #[cold]
    pub fn lose(&self, count: u64, cause: fmt::Arguments<'_>) {
        let before = self.0.fetch_add(count, Ordering::Relaxed);
        let total = before + count;
        if total.leading_zeros() < before.leading_zeros() {
            tracing::warn!(total, "{cause}");
        } else {
            tracing::debug!(total, "{cause}");
        }
    }
}
