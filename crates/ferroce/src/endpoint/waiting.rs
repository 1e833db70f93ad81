//! How any number of threads wait on one pipe.
//!
//! One of them has the [`Turn`]: it sleeps on the descriptors, drains them, and wakes the rest. A
//! waiter arms its queue and makes its last attempt under the lock that guards the turn, so whatever
//! completes after that attempt wakes the sleeper, and through it the waiter. Of a pumped pipe, the
//! pump has the turn for good.

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Acquire;
use std::sync::{MutexGuard, PoisonError};
use std::time::Duration;

use super::Pipe;
use crate::Result;
use crate::sync::{Deadline, check_birth, lock, sleep};
use crate::verbs::CompletionChannel;

/// Which completions a waiter needs.
#[derive(Clone, Copy)]
pub(crate) enum Side {
    Send,
    Receive,
    Both,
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
        self.0.wake();
    }
}

impl Pipe {
    pub fn channel(&self) -> &CompletionChannel {
        self.receives.channel()
    }

    /// How long to spin: not at all while the handshake is unfinished, whose end no poll finds.
    pub fn spin_time(&self) -> Duration {
        if self.established.load(Acquire) { self.spin } else { Duration::ZERO }
    }

    /// Arms a queue. The caller then makes its last attempt.
    pub fn arm(&self, side: Side) -> Result<()> {
        let sends = match side {
            // Credits that are due wait for room in the send queue.
            Side::Receive => self.are_credits_due(),
            Side::Send | Side::Both => true,
        };
        if sends {
            self.sending.lock().queue.arm()?;
        }
        // A ferroce peer's credits come as receives.
        match side {
            Side::Send if self.peer.is_none() => Ok(()),
            _ => self.receives.arm(),
        }
    }

    /// Drains the descriptors that are readable: the completion channel's and the connection's.
    /// Says whether the connection had an event. The caller then [wakes](Self::wake) the others.
    pub fn absorb(&self, [completions, events]: [bool; 2]) -> Result<bool> {
        if completions {
            self.channel().drain()?;
        }
        let _in_order = events.then(|| lock(&self.has_sleeper));
        Ok(events && self.handle_events()?)
    }

    /// Has all that wait, but for one that sleeps on the descriptors, make another attempt.
    pub fn wake(&self) {
        drop(lock(&self.has_sleeper));
        self.woken.notify_all();
        #[cfg(feature = "tokio")]
        self.tasks.notify_waiters();
    }

    /// Repeats `attempt` until it gives something: at first at once, then after each sleep.
    #[inline(always)]
    pub(super) fn wait<T>(
        &self,
        side: Side,
        timeout: Option<Duration>,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        check_birth(self.birth)?;
        let mut deadline = Deadline::after(None);
        let most = || {
            deadline = Deadline::after(timeout);
            timeout.unwrap_or(Duration::MAX).min(self.spin_time())
        };
        let spun = self.spinner.repeat(
            most,
            #[inline(always)]
            || attempt().transpose(),
        );
        match spun {
            Some(outcome) => outcome,
            None => self.sleep_until(side, deadline, &mut attempt),
        }
    }

    #[inline(never)]
    fn sleep_until<T>(
        &self,
        side: Side,
        deadline: Deadline,
        attempt: &mut dyn FnMut() -> Result<Option<T>>,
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
                (Ok(_turn), _) => _ = self.absorb(self.sleep(left)?)?,
                (Err(guard), Some(left)) => drop(self.woken.wait_timeout(guard, left)),
                (Err(guard), None) => drop(self.woken.wait(guard).map_err(PoisonError::into_inner)),
            }
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            deadline.check(match side {
                Side::Send => "the peer to take what was sent",
                Side::Receive => "a message",
                Side::Both => "the connection to end",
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
