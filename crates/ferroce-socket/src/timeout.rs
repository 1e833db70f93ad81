//! A socket's time limits.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

/// Nanoseconds, or 0 for no limit.
#[derive(Default)]
pub struct Timeout(AtomicU64);

impl Timeout {
    pub fn get(&self) -> Option<Duration> {
        Some(Duration::from_nanos(self.0.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    pub fn set(&self, timeout: Option<Duration>) -> io::Result<()> {
        if timeout == Some(Duration::ZERO) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a timeout cannot be zero"));
        }
        let nanoseconds = timeout.unwrap_or_default().as_nanos();
        self.0.store(nanoseconds.try_into().unwrap_or(u64::MAX), Relaxed);
        Ok(())
    }
}
