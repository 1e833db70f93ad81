//! How any number of threads wait on one pipe.
//!
//! One of them has the [`Turn`]: it sleeps on the descriptors, drains them, and wakes the rest. A
//! waiter arms its queue and makes its last attempt under the lock that guards the turn, so whatever
//! completes after that attempt wakes the sleeper, and through it the waiter.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use super::Pipe;
use super::spin::Spin;
use crate::Result;
use crate::sync::{Deadline, lock, sleep};
use crate::verbs::CompletionChannel;

const ATTEMPTS_PER_CLOCK_READING: u32 = 32;

/// Which completions a waiter needs.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Send,
    Receive,
}

/// The right to sleep on the pipe's descriptors.
struct Turn<'a>(&'a Pipe);

impl<'a> Turn<'a> {
    /// Takes it, unless somebody has it. Then the guard comes back.
    fn take(
        pipe: &'a Pipe,
        mut has_sleeper: MutexGuard<'a, bool>,
    ) -> Result<Self, MutexGuard<'a, bool>> {
        if std::mem::replace(&mut *has_sleeper, true) { Err(has_sleeper) } else { Ok(Self(pipe)) }
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        *lock(&self.0.has_sleeper) = false;
        self.0.woken.notify_all();
    }
}

impl Pipe {
    pub fn channel(&self) -> &CompletionChannel {
        self.sends.channel()
    }

    /// Starts to spin, unless the handshake is unfinished: its end is not found by polling.
    #[inline]
    pub fn spin(&self, timeout: Option<Duration>) -> Spin<'_> {
        let most = if self.established.load(Acquire) { timeout } else { Some(Duration::ZERO) };
        self.spinner.start(most.unwrap_or(Duration::MAX))
    }

    /// Arms a queue. The caller then makes its last attempt.
    pub fn arm(&self, side: Side) -> Result<()> {
        match side {
            Side::Send => self.sends.arm(),
            Side::Receive => self.receives.arm(),
        }
    }

    /// Drains the descriptors that are readable: the completion channel's and the connection's.
    pub fn absorb(&self, [completions, events]: [bool; 2]) -> Result<()> {
        if completions {
            self.channel().drain()?;
        }
        if events {
            let _in_order = lock(&self.has_sleeper);
            self.handle_events()?;
        }
        Ok(())
    }

    /// Repeats `attempt` until it gives something: at first at once, then after each sleep.
    #[inline]
    pub(super) fn wait<T>(
        &self,
        side: Side,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        let (spin, deadline) = (self.spin(timeout), Deadline::after(timeout));
        while spin.goes_on() {
            for _ in 0..ATTEMPTS_PER_CLOCK_READING {
                if let Some(done) = attempt()? {
                    spin.paid();
                    return Ok(done);
                }
            }
        }
        self.sleep_until(side, deadline, &mut attempt)
    }

    fn sleep_until<T>(
        &self,
        side: Side,
        deadline: Deadline,
        attempt: &mut impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        loop {
            let has_sleeper = lock(&self.has_sleeper);
            self.arm(side)?;
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            // With no time left there is still one look at the descriptors.
            let left = deadline.left();
            match (Turn::take(self, has_sleeper), left) {
                (Ok(_turn), _) => self.absorb(self.sleep(left)?)?,
                (Err(guard), Some(left)) => drop(self.woken.wait_timeout(guard, left)),
                (Err(guard), None) => drop(self.woken.wait(guard).map_err(PoisonError::into_inner)),
            }
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            deadline.check(match side {
                Side::Send => "the peer to take what was sent",
                Side::Receive => "a message",
            })?;
        }
    }

    fn sleep(&self, timeout: Option<Duration>) -> Result<[bool; 2]> {
        match &self.events {
            Some(events) => sleep([self.channel().as_fd(), events.as_fd()], timeout),
            None => sleep([self.channel().as_fd()], timeout).map(|[readable]| [readable, false]),
        }
    }
}
