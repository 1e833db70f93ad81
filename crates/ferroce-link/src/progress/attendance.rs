//! Whether the program is looking after its own links.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use ferroce_types::Instant;

use crate::ring::Wake;

/// With this many polls in a row, the program counts as polling.
const POLLING: u32 = 32;
const BYTES_A_POLL: u32 = 64 << 10;

/// What the program did between two looks of the progress thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    None,
    Calls,
    Polling,
}

/// The program's threads write these only when they change, so polling shares no cache line.
#[derive(Debug, Default)]
pub struct Attendance {
    /// Polls since the last look or hand-over, up to [`POLLING`].
    polls: AtomicU32,
    has_called: AtomicBool,
    has_polled: AtomicBool,
    /// Whether the program has said that it may sleep, and has not gone back to polling.
    handed_over: AtomicBool,
    /// Whether the progress thread will look again within a tick.
    ticking: AtomicBool,
    /// When a thread of the program last went to sleep with the wire among its descriptors.
    last_watch: AtomicU64,
    /// Whether the progress thread leaves the wire to such threads, until the next tick.
    program_has_wire: AtomicBool,
}

impl Attendance {
    /// Counts a poll. One that finds work can take long, so a few of those count as many.
    #[inline(always)]
    pub fn handle_poll(&self, worked: bool) {
        self.count(if worked { POLLING / 2 } else { 1 });
    }

    /// Counts a poll for which the progress thread has moved `bytes`, if that took long and it is
    /// still at work. Otherwise it would stay ahead with large transfers, once it is.
    #[inline(always)]
    pub fn handle_served(&self, bytes: u32, is_attending: impl FnOnce() -> bool) {
        if bytes >= 2 * BYTES_A_POLL && is_attending() {
            self.count((bytes / BYTES_A_POLL).min(POLLING / 4));
        }
    }

    #[inline(always)]
    fn count(&self, polls: u32) {
        let before = self.polls.load(Relaxed);
        if before < POLLING {
            let polls = before + polls;
            self.polls.store(polls, Relaxed);
            self.has_called.store(true, Relaxed);
            if polls >= POLLING {
                self.has_polled.store(true, Relaxed);
                self.handed_over.store(false, SeqCst);
            }
        }
    }

    #[inline]
    pub fn hand_over(&self) {
        self.polls.store(0, Relaxed);
        self.has_called.store(true, Relaxed);
        self.handed_over.store(true, SeqCst);
    }

    /// What the program has done since the last call.
    pub fn take_activity(&self) -> Activity {
        self.polls.store(0, Relaxed);
        match (self.has_polled.swap(false, Relaxed), self.has_called.swap(false, Relaxed)) {
            (true, _) => Activity::Polling,
            (_, true) => Activity::Calls,
            _ => Activity::None,
        }
    }

    pub fn has_called(&self) -> bool {
        self.has_called.load(Relaxed)
    }

    pub fn set_ticking(&self, ticking: bool) {
        self.ticking.store(ticking, SeqCst);
    }

    #[inline]
    pub fn is_ticking(&self) -> bool {
        self.ticking.load(SeqCst)
    }

    /// Whether links may stay unarmed.
    pub fn is_attended(&self) -> bool {
        self.is_ticking() && !self.handed_over.load(SeqCst)
    }

    pub fn handle_watch(&self, now: Instant) {
        self.last_watch.store(now.0, Relaxed);
    }

    pub fn last_watch(&self) -> Instant {
        Instant(self.last_watch.load(Relaxed))
    }

    pub fn set_program_has_wire(&self, has_wire: bool) {
        self.program_has_wire.store(has_wire, SeqCst);
    }

    #[inline]
    pub fn program_has_wire(&self) -> bool {
        self.program_has_wire.load(SeqCst)
    }

    /// What an armed link asks of its peer.
    #[inline]
    pub fn wake(&self) -> Wake {
        if self.is_ticking() { Wake::UnlessInvited } else { Wake::Always }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn polls_that_find_completions_count_only_behind_large_transfers_that_go_on() {
        let is_attended = |bytes, is_attending| {
            let attendance = Attendance::default();
            attendance.set_ticking(true);
            attendance.hand_over();
            (0..16).for_each(|_| attendance.handle_served(bytes, || is_attending));
            attendance.is_attended()
        };
        assert!(is_attended(128 << 10, true) && is_attended(u32::MAX, true));
        assert!(!is_attended(100 << 10, true) && !is_attended(1 << 20, false));
    }
}
