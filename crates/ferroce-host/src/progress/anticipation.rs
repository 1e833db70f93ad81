//! Serves programs that poll for their own WRITE's completion, then spin on memory for the answer.
//!
//! Such an answer comes just after the program has stopped polling, and would have to wake the
//! progress thread. So once that has been seen, the poll that finds the completion stays a moment
//! longer, and takes the answer too. Each wait in vain doubles the evidence needed for the next.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::time::Duration;

/// About what a wake-up costs.
pub const PATIENCE: Duration = Duration::from_micros(25);
const MOST_EVIDENCE: u32 = 1024;

#[derive(Debug, Default)]
pub struct Anticipation {
    active: AtomicBool,
    evidence: AtomicU32,
    needed: AtomicU32,
}

impl Anticipation {
    #[inline]
    pub fn is_active(&self) -> bool {
        self.active.load(Relaxed)
    }

    /// Notes that the progress thread served a one-sided request for a program that polls.
    pub fn handle_missed_request(&self) {
        if self.evidence.fetch_add(1, Relaxed) >= self.needed.load(Relaxed) {
            self.evidence.store(0, Relaxed);
            self.active.store(true, Relaxed);
        }
    }

    /// Notes how a wait ended.
    pub fn handle_wait(&self, answered: bool) {
        let needed = self.needed.load(Relaxed);
        if !answered {
            self.active.store(false, Relaxed);
            self.needed.store((2 * needed + 1).min(MOST_EVIDENCE), Relaxed);
        } else if needed > 0 {
            self.needed.store(needed / 2, Relaxed);
        }
    }
}
