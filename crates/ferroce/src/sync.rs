//! Locking and waiting.

use std::os::fd::BorrowedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use ferroce_host::fork::{Birth, PerProcess};
pub use ferroce_types::sync::lock;
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::{Error, ErrorKind, Result};

/// Starts a thread that takes none of the program's signals.
pub fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> std::io::Result<JoinHandle<()>> {
    ferroce_host::background::spawn(std::thread::Builder::new().name(name.into()), run)
}

/// When a wait gives up.
#[derive(Clone, Copy)]
pub struct Deadline(Option<(Instant, Duration)>);

impl Deadline {
    pub fn after(timeout: Option<Duration>) -> Self {
        Self(timeout.and_then(|timeout| Some((Instant::now().checked_add(timeout)?, timeout))))
    }

    /// The time that is left, if it is limited.
    pub fn left(self) -> Option<Duration> {
        self.0.map(|(end, _)| end.saturating_duration_since(Instant::now()))
    }

    /// Fails once it has passed.
    pub fn check(self, awaited: &str) -> Result<()> {
        match self.0 {
            Some((end, timeout)) if Instant::now() >= end => Err(timed_out(timeout, awaited)),
            _ => Ok(()),
        }
    }
}

pub fn timed_out(timeout: Duration, awaited: &str) -> Error {
    Error::new(ErrorKind::TimedOut, format!("timed out after {timeout:?} waiting for {awaited}"))
}

/// Sleeps until a descriptor is readable, `timeout` passes or a signal comes. Says which are.
pub fn sleep<const N: usize>(
    descriptors: [BorrowedFd<'_>; N],
    timeout: Option<Duration>,
) -> Result<[bool; N]> {
    let mut entries = descriptors.map(|each| PollFd::from_borrowed_fd(each, PollFlags::IN));
    let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    match rustix::event::poll(&mut entries, timeout.as_ref()) {
        Ok(_) | Err(rustix::io::Errno::INTR) => {
            Ok(entries.map(|entry| !entry.revents().is_empty()))
        }
        Err(error) => Err(Error::system("cannot wait for an event", error)),
    }
}

/// Calls `poll`, which drains `descriptor`, until it gives something.
pub fn wait_for<T>(
    descriptor: BorrowedFd<'_>,
    deadline: Deadline,
    awaited: &str,
    mut poll: impl FnMut() -> Result<Option<T>>,
) -> Result<T> {
    loop {
        if let Some(found) = poll()? {
            return Ok(found);
        }
        deadline.check(awaited)?;
        sleep([descriptor], deadline.left())?;
    }
}

/// A time limit that one thread may change while another reads it.
pub struct Timeout(AtomicU64);

impl Timeout {
    const NONE: u64 = u64::MAX;

    pub fn none() -> Self {
        Self(AtomicU64::new(Self::NONE))
    }

    pub fn set(&self, timeout: Option<Duration>) {
        let nanoseconds = timeout.and_then(|timeout| timeout.as_nanos().try_into().ok());
        self.0.store(nanoseconds.unwrap_or(Self::NONE), Relaxed);
    }

    #[inline]
    pub fn get(&self) -> Option<Duration> {
        let nanoseconds = self.0.load(Relaxed);
        (nanoseconds != Self::NONE).then(|| Duration::from_nanos(nanoseconds))
    }
}

pub const INHERITED: &str = "this object belongs to the parent process";

/// Refuses an object in a forked child, where its locks may be held for good.
#[inline]
pub fn check_birth(birth: Birth) -> Result<()> {
    if birth.is_inherited() { Err(Error::from_errno(libc::EBADF, INHERITED)) } else { Ok(()) }
}
