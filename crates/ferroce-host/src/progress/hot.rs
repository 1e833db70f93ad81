//! The local peers that polls look at, and the numbers of the threads that poll.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};

use ferroce_engine::Poller;

use crate::local::{LANES, Peer};

/// How many live threads have each number.
static THREADS: [AtomicU32; LANES] = [const { AtomicU32::new(0) }; LANES];

thread_local! {
    static NUMBER: Number = const { Number(Cell::new(None)) };
}

struct Number(Cell<Option<usize>>);

impl Drop for Number {
    fn drop(&mut self) {
        if let Some(number) = self.0.get() {
            THREADS[number].fetch_sub(1, Ordering::Relaxed);
        }
    }
}

/// Gives the calling thread the lowest number that the fewest threads have, until it ends.
#[cold]
pub(super) fn enrol() -> Poller {
    let number = loop {
        let counts = THREADS.iter().map(|threads| threads.load(Ordering::Relaxed));
        let (count, number) = counts.zip(0..).min().unwrap_or_default();
        let relaxed = Ordering::Relaxed;
        if THREADS[number].compare_exchange(count, count + 1, relaxed, relaxed).is_ok() {
            break number;
        }
    };
    let _ = NUMBER.try_with(|own| own.0.set(Some(number)));
    Poller(number as u8)
}

/// A list of peers, of which each polling thread reads a copy of its own.
#[derive(Default)]
pub(super) struct HotPeers([Shard; LANES + 1]);

#[derive(Default)]
#[repr(align(128))]
struct Shard(RwLock<Vec<Arc<Peer>>>);

impl HotPeers {
    #[inline]
    pub(super) fn read(&self, poller: Poller) -> RwLockReadGuard<'_, Vec<Arc<Peer>>> {
        self.0[usize::from(poller.0).min(LANES)].0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Only the progress thread does this.
    pub(super) fn change(&self, change: impl Fn(&mut Vec<Arc<Peer>>)) {
        for Shard(shard) in &self.0 {
            change(&mut shard.write().unwrap_or_else(PoisonError::into_inner));
        }
    }
}
