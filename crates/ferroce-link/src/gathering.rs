//! Whether packets for other hosts leave at once, or wait for those that follow.
//!
//! A lone request leaves at once. When a thread posts several in a row, the later ones wait for its
//! next empty poll, which in a streaming program comes within microseconds. An event loop that serves
//! many queue pairs makes no such poll, so there they wait for the answer to an earlier request.
//! A program whose packets are left waiting has them sent at once again, for longer each time.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use ferroce_types::Instant;

/// Packets that have waited longer than this should not have.
const PROMPT: Duration = Duration::from_micros(200);
/// An event loop sends what it has gathered after this long.
const SHARE: Duration = Duration::from_micros(80);
/// After a run of this many posts, the next run's first waits too.
const LONG_RUN: u32 = 8;
/// How many posts leave at once after packets have waited too long.
const LEAST_PENALTY: u32 = 4;
const MOST_PENALTY: u32 = 1 << 16;

/// When packets leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moment {
    /// At once.
    Now,
    /// When the round of receiving that made them ends.
    EndOfRound,
    /// At the thread's next empty poll.
    NextPoll,
    /// When something comes back.
    NextAnswer,
}

/// What has gone to a peer before the packets in question.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Company {
    /// Requests of their own queue pair.
    SameQueuePair,
    /// Requests of another queue pair, and something has come back since.
    Answered,
    /// The same, and nothing has.
    Unanswered,
}

struct Habits {
    is_receiving: Cell<bool>,
    /// The posts since the thread's last empty poll, and those of the run before.
    run: Cell<u32>,
    last_run: Cell<u32>,
}

thread_local! {
    static HABITS: Habits = const {
        Habits { is_receiving: Cell::new(false), run: Cell::new(0), last_run: Cell::new(0) }
    };
}

/// Whether the calling thread is in a [round](Gathering::round).
pub fn is_in_round() -> bool {
    HABITS.with(|habits| habits.is_receiving.get())
}

/// Updates race harmlessly, since these only guide a guess.
#[derive(Debug, Default)]
pub struct Gathering {
    /// When the oldest waiting packet was posted, or 0.
    since: AtomicU64,
    /// How many more posts leave at once, and how many will after the next disappointment.
    suspended: AtomicU32,
    penalty: AtomicU32,
}

impl Gathering {
    /// Says when the packets that the calling thread has just made should leave.
    #[inline]
    pub fn handle_packets(&self, company: Company, now: impl Fn() -> Instant) -> Moment {
        HABITS.with(|habits| {
            if habits.is_receiving.get() {
                return Moment::EndOfRound;
            }
            let earlier = habits.run.replace(habits.run.get().saturating_add(1));
            let moment = match company {
                _ if habits.last_run.get() >= LONG_RUN => Moment::NextPoll,
                Company::Unanswered => Moment::NextAnswer,
                Company::SameQueuePair if earlier > 0 => Moment::NextPoll,
                _ => return Moment::Now,
            };
            if let Some(left) = self.suspended.load(Relaxed).checked_sub(1) {
                self.suspended.store(left, Relaxed);
                return Moment::Now;
            }
            match self.since.load(Relaxed) {
                0 => self.since.store(now().0, Relaxed),
                // The peer can work on these while the loop goes on.
                since if company != Company::SameQueuePair && now() - Instant(since) > SHARE => {
                    self.since.store(0, Relaxed);
                    return Moment::Now;
                }
                _ => {}
            }
            moment
        })
    }

    /// Marks the packets that `work` makes as those of a round of receiving.
    pub fn round<T>(&self, work: impl FnOnce() -> T) -> T {
        struct End;
        impl Drop for End {
            fn drop(&mut self) {
                HABITS.with(|habits| habits.is_receiving.set(false));
            }
        }
        HABITS.with(|habits| habits.is_receiving.set(true));
        let _end = End;
        work()
    }

    /// Notes that the thread has posted all it has. Unless it is `polling`, it may now sleep.
    #[inline]
    pub fn end_run(&self, polling: bool) {
        HABITS.with(|habits| {
            let run = habits.run.take();
            if run != 0 || !polling {
                habits.last_run.set(if polling { run } else { 0 });
            }
        });
    }

    /// Notes that a batch leaves because it is full, so its packets have not waited in vain.
    #[inline]
    pub fn handle_full_batch(&self) {
        self.since.store(0, Relaxed);
    }

    /// Notes that all waiting packets leave.
    pub fn handle_flush(&self, now: impl Fn() -> Instant) {
        let (since, penalty) = (self.since.swap(0, Relaxed), self.penalty.load(Relaxed));
        if since == 0 {
        } else if now() - Instant(since) <= PROMPT {
            self.penalty.store(penalty / 2, Relaxed);
        } else {
            let penalty = (4 * penalty).clamp(LEAST_PENALTY, MOST_PENALTY);
            self.penalty.store(penalty, Relaxed);
            self.suspended.store(penalty, Relaxed);
        }
    }
}
