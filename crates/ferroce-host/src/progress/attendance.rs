//! Whether the program is looking after its own links.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32};

/// With this many polls in a row, the program counts as polling.
const POLLING: u32 = 32;

/// The program's threads write these only when they change, so polling shares no cache line.
#[derive(Debug, Default)]
pub struct Attendance {
    /// Polls since the last tick or hand-over, up to [`POLLING`].
    polls: AtomicU32,
    /// Whether the program has been polling at any time since the last tick.
    has_polled: AtomicBool,
    /// Whether the program has said that it may sleep, and has not gone back to polling.
    handed_over: AtomicBool,
    /// Whether the progress thread will look again within a tick.
    ticking: AtomicBool,
}

impl Attendance {
    /// Counts a poll. One that finds work can take long, so a few of those count as many.
    #[inline]
    pub fn handle_poll(&self, worked: bool) {
        let before = self.polls.load(Relaxed);
        if before < POLLING {
            let polls = before + if worked { POLLING / 2 } else { 1 };
            self.polls.store(polls, Relaxed);
            if polls >= POLLING {
                self.has_polled.store(true, Relaxed);
                self.handed_over.store(false, SeqCst);
            }
        }
    }

    pub fn hand_over(&self) {
        self.polls.store(0, Relaxed);
        self.handed_over.store(true, SeqCst);
    }

    /// Decides whether the progress thread goes on ticking.
    pub fn tick(&self) {
        self.polls.store(0, Relaxed);
        self.ticking.store(self.has_polled.swap(false, Relaxed), SeqCst);
    }

    pub fn has_made_a_poll(&self) -> bool {
        self.polls.load(Relaxed) > 0 || self.has_polled.load(Relaxed)
    }

    #[inline]
    pub fn is_ticking(&self) -> bool {
        self.ticking.load(SeqCst)
    }

    /// Whether links may stay unarmed.
    pub fn is_attended(&self) -> bool {
        self.is_ticking() && !self.handed_over.load(SeqCst)
    }
}
