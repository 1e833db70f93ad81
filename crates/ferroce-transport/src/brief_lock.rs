//! The lock of the data path, whose release is a plain store.
//!
//! A lock that wakes its waiters needs a second atomic operation for that, and a message passes a
//! dozen locks. Here waiters look again by themselves.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Condvar, Mutex};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 100;
const YIELDS: u32 = 100;
/// A waiter of higher priority than the holder must leave the core to it.
const NAP: Duration = Duration::from_micros(50);
/// How long a newcomer leaves an open lock to a waiter, which may not be running.
const COURTESY: u32 = SPINS + YIELDS + 4;

thread_local! {
    /// What the thread does in place of waiting. The simulator runs another thread then.
    pub static ON_PAUSE: Cell<Option<fn()>> = const { Cell::new(None) };
}

/// Waits a moment for another thread, and longer as `tries` grows.
pub fn pause(tries: u32) {
    match ON_PAUSE.get() {
        Some(instead) => instead(),
        None if tries < SPINS => std::hint::spin_loop(),
        None if tries < SPINS + YIELDS => std::thread::yield_now(),
        // Unlike `sleep`, this is no cancellation point.
        None => drop(Mutex::new(()).lock().map(|idle| Condvar::new().wait_timeout(idle, NAP))),
    }
}

/// A lock that is seldom contended, and held only for a bounded piece of work.
#[derive(Debug, Default)]
pub struct BriefLock<T> {
    /// The threads that have waited long, and now go first.
    starving: AtomicU32,
    value: SpinMutex<T>,
}

/// A hold of a [`BriefLock`].
pub type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self { starving: AtomicU32::new(0), value: SpinMutex::new(value) }
    }

    /// Takes it, unless another thread has it or has long been waiting for it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<BriefGuard<'_, T>> {
        if self.starving.load(Relaxed) == 0 { self.value.try_lock() } else { None }
    }

    /// Takes it.
    #[inline(always)]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) -> BriefGuard<'_, T> {
        (0..COURTESY).take_while(|_| self.starving.load(Relaxed) > 0).for_each(pause);
        let mut tries = 0_u32;
        loop {
            if !self.value.is_locked()
                && let Some(guard) = self.value.try_lock()
            {
                if tries > SPINS {
                    self.starving.fetch_sub(1, Relaxed);
                }
                return guard;
            }
            if tries == SPINS {
                self.starving.fetch_add(1, Relaxed);
            }
            pause(tries);
            tries = tries.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn waiters_get_it_after_a_long_hold() {
        let count = BriefLock::new(0);
        std::thread::scope(|scope| {
            let held = count.lock();
            for _ in 0..4 {
                scope.spawn(|| (0..10_000).for_each(|_| *count.lock() += 1));
            }
            std::thread::sleep(Duration::from_millis(20));
            assert_eq!(*held, 0);
        });
        assert_eq!(*count.lock(), 40_000);
    }

    #[test]
    fn a_holder_that_comes_straight_back_finds_the_waiter_ahead() {
        let turns = BriefLock::new(0);
        std::thread::scope(|scope| {
            let held = turns.lock();
            scope.spawn(|| *turns.lock() += 1);
            while turns.starving.load(Relaxed) == 0 {
                std::thread::yield_now();
            }
            drop(held);
            assert!(turns.try_lock().is_none_or(|turns| *turns == 1));
        });
    }
}
