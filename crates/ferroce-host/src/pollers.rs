//! The numbers of the threads that poll, which choose their lanes.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering};

use ferroce_engine::Poller;
use ferroce_link::{Habits, LANES};

/// How many live threads have each number.
static THREADS: [AtomicU32; LANES] = [const { AtomicU32::new(0) }; LANES];

thread_local! {
    pub static HABITS: Habits = const { Habits::new(Poller::ANY) };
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
pub fn enrol() -> Poller {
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
