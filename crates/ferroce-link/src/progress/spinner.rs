//! Polling before a sleep, for as long as that has been paying. Every call that waits spins so.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// About what it costs to sleep and be woken, which is what spinning can save.
pub const SPIN: Duration = Duration::from_micros(50);
/// After this long, the peer may be waiting for our core.
const SELFISH: Duration = Duration::from_micros(10);
/// After so many waits in a row that outlast their spin, the peer is slow or the host is busy.
const MISSES_ALLOWED: u32 = 4;
/// Then only one wait in so many spins, to find out whether that is still so.
const TRIAL_INTERVAL: u32 = 32;
/// About a microsecond of attempts, which is what a yield costs.
const BURST: u32 = 16;

/// A waiter's recent luck.
#[derive(Debug, Default)]
pub struct Spinner {
    misses: AtomicU32,
}

impl Spinner {
    /// One that has not missed yet.
    pub const fn new() -> Self {
        Self { misses: AtomicU32::new(0) }
    }

    /// Starts a spin of at most `most`.
    #[inline]
    pub fn start(&self, most: Duration) -> Spin<'_> {
        let misses = self.misses.load(Relaxed);
        let pays = misses < MISSES_ALLOWED || misses.is_multiple_of(TRIAL_INTERVAL);
        let limit = if pays { most } else { Duration::ZERO };
        Spin { misses: &self.misses, start: Instant::now(), limit }
    }

    /// Makes one attempt, and if that gives nothing, spins for at most what `most` then says.
    #[inline(always)]
    pub fn repeat<T>(
        &self,
        mut most: impl FnMut() -> Duration,
        mut attempt: impl FnMut() -> Option<T>,
    ) -> Option<T> {
        let (mut spin, mut left) = (None, 1);
        loop {
            if let Some(done) = attempt() {
                if spin.is_some() {
                    self.misses.store(0, Relaxed);
                }
                return Some(done);
            }
            left -= 1;
            if left == 0 {
                left = spin.get_or_insert_with(|| self.start(most())).goes_on().then_some(BURST)?;
            }
        }
    }
}

/// One wait's spinning.
pub struct Spin<'a> {
    misses: &'a AtomicU32,
    start: Instant,
    limit: Duration,
}

impl Spin<'_> {
    /// Repeats `attempt` until it gives something, or the time is up.
    #[inline]
    pub fn until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        while self.goes_on() {
            if let Some(done) = self.burst(&mut attempt) {
                return Some(done);
            }
        }
        None
    }

    /// Whether to make another [`burst`](Self::burst). If not, the spin counts as a miss.
    #[inline]
    pub fn goes_on(&self) -> bool {
        let mut spun = self.start.elapsed();
        if spun > SELFISH && spun < self.limit {
            std::thread::yield_now();
            spun = self.start.elapsed();
        }
        if spun >= self.limit {
            self.misses.fetch_add(1, Relaxed);
        }
        spun < self.limit
    }

    /// Makes a few attempts, with no look at the clock.
    #[inline]
    pub fn burst<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
        (0..BURST).find_map(|_| attempt()).inspect(|_| self.misses.store(0, Relaxed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_stops_when_it_does_not_pay_and_resumes_when_a_trial_does() {
        let spinner = Spinner::new();
        let miss = |_: &u32| {
            let spin = spinner.start(Duration::from_nanos(1));
            spin.until(|| None::<()>).is_none() && !spin.limit.is_zero()
        };
        assert_eq!(Vec::from_iter((0..70).filter(miss)), [0, 1, 2, 3, 32, 64]);
        spinner.start(Duration::MAX).burst(|| Some(()));
        assert_eq!((0..10).filter(miss).count(), 4);
    }
}
