//! Waiting on the runtime, for what the blocking forms wait for with `poll(2)`.

use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

use crate::cm::EventChannel;
use crate::endpoint::{Pipe, Procedure, Side, Station, Turn};
use crate::error::require;
use crate::sync::timed_out;
use crate::verbs::CompletionChannel;
use crate::{Error, Result};

/// Yielding costs about a microsecond, so that is how long each burst of attempts takes.
const ATTEMPTS_PER_YIELD: u32 = 24;

/// An object whose descriptor the runtime watches.
pub(super) struct Watched<T: AsFd>(AsyncFd<Descriptor<T>>);

struct Descriptor<T>(T);

impl<T: AsFd> AsRawFd for Descriptor<T> {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl<T: AsFd> Watched<T> {
    pub fn new(object: T) -> Result<Self> {
        require!(Handle::try_current().is_ok(), "this must be called within a tokio runtime");
        // SAFETY: these are our own objects, which keep one descriptor open for all their lives.
        let watched =
            unsafe { AsyncFd::register_with_interest(Descriptor(object), Interest::READABLE) };
        watched.map(Self).map_err(|error| unwatchable(error.into()))
    }

    pub fn get(&self) -> &T {
        &self.0.get_ref().0
    }

    /// Calls `poll`, which drains the descriptor, until it gives something.
    pub async fn wait<R>(&self, mut poll: impl FnMut() -> Result<Option<R>>) -> Result<R> {
        tokio::task::coop::consume_budget().await;
        let mut readiness = None;
        loop {
            if let Some(found) = poll()? {
                return Ok(found);
            }
            // Cleared only now that it is empty, so other waiters see what one leaves behind.
            readiness.as_mut().map(tokio::io::unix::AsyncFdReadyGuard::clear_ready);
            readiness = Some(self.0.readable().await.map_err(unwatchable)?);
        }
    }

    /// Whether it is readable. Then the caller, who is the only waiter, must drain it.
    fn take_readiness(&self, context: &mut Context<'_>) -> Result<bool> {
        let Poll::Ready(readiness) = self.0.poll_read_ready(context) else { return Ok(false) };
        readiness.map_err(unwatchable)?.clear_ready();
        Ok(true)
    }
}

fn unwatchable(error: std::io::Error) -> Error {
    Error::system("the runtime cannot watch a descriptor", error)
}

/// Runs a procedure that may have failed to start.
pub(super) async fn run<T>(procedure: Result<Procedure<'_, T>>) -> Result<T> {
    let mut procedure = procedure?;
    let (events, limit) = (Watched::new(procedure.events.clone())?, procedure.timeout);
    let outcome = tokio::time::timeout(limit, events.wait(|| procedure.advance())).await;
    outcome.unwrap_or_else(|_| Err(timed_out(limit, Procedure::<T>::AWAITED)))
}

/// What has a pipe.
pub(super) trait Piped: Send + Sync + 'static {
    fn pipe(&self) -> &Pipe;
}

impl Piped for Pipe {
    fn pipe(&self) -> &Pipe {
        self
    }
}

impl Piped for Station {
    fn pipe(&self) -> &Pipe {
        &self.pipe
    }
}

/// A pipe on the runtime. It follows the rules of [`Turn`], with a [`Notify`] to wake the others.
pub(super) struct Driver<P> {
    completions: Watched<CompletionChannel>,
    events: Option<Watched<EventChannel>>,
    woken: Notify,
    pub owner: P,
}

enum Next<'a, T> {
    Done(T),
    Sleep(Sleeper<'a>),
    Follow(Notified<'a>),
}

/// Gives the turn up, also when its future is dropped.
struct Sleeper<'a>(Option<Turn<'a>>, &'a Notify);

impl Drop for Sleeper<'_> {
    fn drop(&mut self) {
        self.0 = None;
        self.1.notify_waiters();
    }
}

impl<P: Piped> Driver<P> {
    /// Repeats `attempt` until it gives something. There is no await after it has.
    #[inline]
    pub async fn wait<T>(
        &self,
        side: Side,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        tokio::task::coop::consume_budget().await;
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        let (start, spin) = (Instant::now(), self.owner.pipe().spin_time());
        while start.elapsed() < spin {
            for _ in 0..ATTEMPTS_PER_YIELD {
                if let Some(done) = attempt()? {
                    return Ok(done);
                }
            }
            tokio::task::yield_now().await;
        }
        loop {
            match self.prepare(side, &mut attempt)? {
                Next::Done(done) => return Ok(done),
                Next::Follow(woken) => woken.await,
                Next::Sleep(sleeper) => poll_fn(|context| self.sleep(&sleeper, context)).await?,
            }
            if let Some(done) = attempt()? {
                return Ok(done);
            }
        }
    }

    /// Flushes, for at most the linger time, and disconnects.
    pub async fn close(&self) -> Result<()> {
        let pipe = self.owner.pipe();
        let flush = self.wait(Side::Send, || pipe.try_flush());
        let flushed = tokio::time::timeout(pipe.linger, flush).await;
        pipe.disconnect();
        flushed.unwrap_or_else(|_| Err(timed_out(pipe.linger, "the peer to take what was sent")))
    }

    fn prepare<T>(
        &self,
        side: Side,
        attempt: &mut impl FnMut() -> Result<Option<T>>,
    ) -> Result<Next<'_, T>> {
        let pipe = self.owner.pipe();
        let has_sleeper = pipe.arm(side)?;
        if let Some(done) = attempt()? {
            return Ok(Next::Done(done));
        }
        Ok(match Turn::take(pipe, has_sleeper) {
            Ok(turn) => Next::Sleep(Sleeper(Some(turn), &self.woken)),
            // This hears `notify_waiters` from now on, while the sleeper cannot yet have left.
            Err(_has_sleeper) => Next::Follow(self.woken.notified()),
        })
    }

    fn sleep(&self, sleeper: &Sleeper<'_>, context: &mut Context<'_>) -> Poll<Result<()>> {
        let events = self.events.as_ref().map_or(Ok(false), |it| it.take_readiness(context))?;
        match ([self.completions.take_readiness(context)?, events], &sleeper.0) {
            ([false, false], _) | (_, None) => Poll::Pending,
            (readable, Some(turn)) => Poll::Ready(turn.absorb(readable)),
        }
    }
}

/// Owns a [`Driver`], and when dropped leaves it to a task to see the last messages off.
pub(super) struct Lingering<P: Piped>(Option<Box<Driver<P>>>);

impl<P: Piped> Lingering<P> {
    pub fn new(owner: P) -> Result<Self> {
        let completions = Watched::new(owner.pipe().channel().clone())?;
        let events = owner.pipe().events.clone().map(Watched::new).transpose()?;
        Ok(Self(Some(Box::new(Driver { completions, events, woken: Notify::new(), owner }))))
    }
}

impl<P: Piped> Deref for Lingering<P> {
    type Target = Driver<P>;

    #[inline]
    fn deref(&self) -> &Driver<P> {
        self.0.as_ref().expect("the driver is taken only on drop")
    }
}

impl<P: Piped> Drop for Lingering<P> {
    /// If the runtime is gone, or goes before the task is done, the pipe lingers by blocking.
    fn drop(&mut self) {
        let Some(driver) = self.0.take() else { return };
        let pipe = driver.owner.pipe();
        if pipe.linger > Duration::ZERO
            && let Ok(None) = pipe.try_flush()
            && let Ok(runtime) = Handle::try_current()
        {
            runtime.spawn(async move { driver.close().await });
        }
    }
}
