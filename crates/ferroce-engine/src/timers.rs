//! The deadlines of queue pairs and of the connection manager.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::{Arc, Mutex};

use ferroce_types::Instant;

use crate::{Engine, Platform, lock};

#[derive(Debug, Default)]
pub(crate) struct Timers(Mutex<Deadlines>);

#[derive(Debug, Default)]
struct Deadlines {
    /// A queue pair whose deadline moves later is left here, and looks again when this passes.
    queue_pairs: BinaryHeap<Reverse<(Instant, u32)>>,
    cm: Option<Instant>,
}

impl<P: Platform> Engine<P> {
    /// Has the connection manager's timers handled no later than `deadline`.
    pub fn schedule_cm(&self, deadline: Instant) {
        let mut deadlines = lock(&self.timers.0);
        if deadlines.cm.is_none_or(|scheduled| deadline < scheduled) {
            deadlines.cm = Some(deadline);
            drop(deadlines);
            self.platform().wake_at(deadline);
        }
    }

    pub(crate) fn schedule_queue_pair(&self, number: u32, deadline: Instant) {
        lock(&self.timers.0).queue_pairs.push(Reverse((deadline, number)));
        self.platform().wake_at(deadline);
    }

    /// Handles what is due, and asks the platform for the next wake-up.
    pub fn handle_timers(self: &Arc<Self>) {
        while !self.handle_data_timers() {
            lock(&self.timers.0).cm = None;
            self.cm.handle_timers(self);
        }
    }

    /// As [`handle_timers`](Self::handle_timers), but for the connection manager's, which can take
    /// long. Returns false if those are due.
    pub fn handle_data_timers(self: &Arc<Self>) -> bool {
        self.release_datagrams();
        self.handle_check_timers();
        let now = self.platform().now();
        while let Some((deadline, number)) = self.next_due(now) {
            if let Some(qp) = self.queue_pair(number) {
                qp.handle_timer(deadline);
            }
        }
        self.mend_channels(now);
        let remote = self.handle_remote_timers(now);
        self.serve_turns();
        self.platform().flush();
        let deadlines = lock(&self.timers.0);
        let first = deadlines.queue_pairs.peek().map(|Reverse((deadline, _))| *deadline);
        let next = first.into_iter().chain(deadlines.cm).chain(remote).min();
        let is_done = deadlines.cm.is_none_or(|deadline| deadline > now);
        drop(deadlines);
        if let Some(next) = next.filter(|_| is_done) {
            self.platform().wake_at(next);
        }
        is_done
    }

    fn next_due(&self, now: Instant) -> Option<(Instant, u32)> {
        let queue_pairs = &mut lock(&self.timers.0).queue_pairs;
        queue_pairs.peek().filter(|Reverse((deadline, _))| *deadline <= now)?;
        queue_pairs.pop().map(|Reverse(entry)| entry)
    }
}
