//! The lock of the data path, whose release is a plain store.
//!
//! A lock that wakes its waiters needs a second atomic operation for that, and a message passes a
//! dozen locks. Here waiters look again by themselves.

use std::sync::{Condvar, Mutex};
use std::time::Duration;

use spin::mutex::{SpinMutex, SpinMutexGuard};

const SPINS: u32 = 100;
const YIELDS: u32 = 100;
/// A waiter of higher priority than the holder must leave the core to it.
const NAP: Duration = Duration::from_micros(50);

/// A lock that is seldom contended, and never held while waiting for a program or a peer.
#[derive(Debug, Default)]
pub struct BriefLock<T>(SpinMutex<T>);

/// A hold of a [`BriefLock`].
pub type BriefGuard<'a, T> = SpinMutexGuard<'a, T>;

impl<T> BriefLock<T> {
    /// An open lock.
    pub const fn new(value: T) -> Self {
        Self(SpinMutex::new(value))
    }

    /// Takes it, unless another thread has it.
    #[inline(always)]
    pub fn try_lock(&self) -> Option<BriefGuard<'_, T>> {
        self.0.try_lock()
    }

    /// Takes it.
    #[inline(always)]
    pub fn lock(&self) -> BriefGuard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.wait())
    }

    #[cold]
    #[inline(never)]
    fn wait(&self) -> BriefGuard<'_, T> {
        let mut tries = 0_u32;
        loop {
            if !self.0.is_locked()
                && let Some(guard) = self.try_lock()
            {
                return guard;
            }
            match tries {
                ..SPINS => std::hint::spin_loop(),
                _ if tries < SPINS + YIELDS => std::thread::yield_now(),
                // Unlike `sleep`, this is no cancellation point.
                _ => drop(Condvar::new().wait_timeout(crate::lock(&Mutex::new(())), NAP)),
            }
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
}
