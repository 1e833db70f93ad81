//! The descriptor of an event channel.

use std::io::IoSliceMut;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ferroce_engine::Signal;
use ferroce_types::{Error, Result};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, ReadWriteFlags};

use crate::descriptor::Descriptor;

/// A semaphore eventfd, readable while it has a token. The program chooses whether it blocks.
#[derive(Debug)]
pub struct EventSignal(Descriptor);

impl EventSignal {
    pub(crate) fn new() -> Result<Self> {
        Descriptor::open(|| {
            rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)
        })
        .map(Self)
        .map_err(|error| Error::system("making an event descriptor", error))
    }

    /// Has a forked child find a signal of its own under the same number.
    pub fn renew_in_children(&self) {
        self.0.renew_in_children();
    }

    /// Becomes one with a signal that was [renewed](Self::renew_in_children).
    pub fn take_over(&self, renewed: &Self) -> Result<()> {
        crate::descriptor::replace(self.as_fd(), renewed.as_fd())
            .map_err(|error| Error::system("taking over an event descriptor", error))
    }

    fn poll(&self, timeout: Option<Duration>) -> rustix::io::Result<usize> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        rustix::event::poll(&mut [PollFd::new(&self.0, PollFlags::IN)], timeout.as_ref())
    }
}

impl Signal for EventSignal {
    fn raise(&self) {
        // It fails only if the program has closed the descriptor, and then nobody is waiting.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    fn lower(&self) -> bool {
        // A sleeper may have read it already, so this must not block.
        let mut count = [0; 8];
        let buffers = &mut [IoSliceMut::new(&mut count)];
        match rustix::io::preadv2(&self.0, buffers, u64::MAX, ReadWriteFlags::NOWAIT) {
            Ok(_) => true,
            Err(Errno::AGAIN) => false,
            // Before Linux 5.8 an eventfd does not take the flag.
            Err(_) => {
                self.poll(Some(Duration::ZERO)) == Ok(1)
                    && rustix::io::read(&self.0, &mut count).is_ok()
            }
        }
    }

    fn is_blocking(&self) -> bool {
        rustix::fs::fcntl_getfl(&self.0).is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
    }

    fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        self.poll(timeout).map(drop).map_err(|error| Error::system("waiting for an event", error))
    }
}

impl AsFd for EventSignal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
