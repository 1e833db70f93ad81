//! Waiting on the runtime, for what the blocking forms wait for with `poll(2)`.

use std::future::poll_fn;
use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::Handle;
use tokio::sync::futures::Notified;
use tokio::task::coop;

use crate::cm::EventChannel;
use crate::endpoint::{Open, Pipe, Procedure, Side, Station, report_loss};
use crate::error::require;
use crate::sync::{check_birth, timed_out};
use crate::verbs::CompletionChannel;
use crate::{Error, Result};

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
        take_turn().await;
        let mut readiness = None;
        loop {
            if let Some(found) = poll()? {
                spend_budget();
                return Ok(found);
            }
            // Cleared only now that it is empty, so other waiters see what one leaves behind.
            readiness.as_mut().map(tokio::io::unix::AsyncFdReadyGuard::clear_ready);
            readiness = Some(self.0.readable().await.map_err(unwatchable)?);
        }
    }

    /// Waits until it is readable. Then the caller must drain it, with no await in between.
    async fn take_readiness(&self) -> Result<()> {
        self.0.readable().await.map_err(unwatchable)?.clear_ready();
        Ok(())
    }
}

/// Yields if the task has used its budget up. Only a success spends any, so that a future which is
/// polled once and dropped, again and again, goes on looking.
#[inline]
async fn take_turn() {
    poll_fn(|context| coop::poll_proceed(context).map(drop)).await;
}

#[inline]
fn spend_budget() {
    if let Poll::Ready(unit) = coop::poll_proceed(&mut Context::from_waker(Waker::noop())) {
        unit.made_progress();
    }
}

fn has_ended(
    future: Option<Pin<&mut impl Future<Output = Result<()>>>>,
    context: &mut Context<'_>,
) -> Result<bool> {
    match future.map(|future| future.poll(context)) {
        Some(Poll::Ready(outcome)) => outcome.map(|()| true),
        _ => Ok(false),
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

impl Piped for Open {
    fn pipe(&self) -> &Pipe {
        self
    }
}

impl Piped for Station {
    fn pipe(&self) -> &Pipe {
        &self.pipe
    }
}

/// A pipe on the runtime. Every waiter watches the descriptors, and whichever drains them wakes the
/// rest. None may rely on another, since a future can be kept for ever without being polled.
/// Only the pump watches those of a pumped pipe.
pub(super) struct Driver<P> {
    completions: Option<Watched<CompletionChannel>>,
    events: Option<Watched<EventChannel>>,
    pub owner: P,
}

impl<P: Piped> Driver<P> {
    /// Repeats `attempt` until it gives something. There is no await after it has.
    #[inline]
    pub async fn wait<T>(
        &self,
        side: Side,
        mut attempt: impl FnMut() -> Result<Option<T>>,
    ) -> Result<T> {
        let pipe = self.owner.pipe();
        check_birth(pipe.birth)?;
        let mut attempt = || attempt().inspect(|done| done.iter().for_each(|_| spend_budget()));
        take_turn().await;
        if let Some(done) = attempt()? {
            return Ok(done);
        }
        // The future may be dropped at its first await, before the runtime could tell it of an end.
        if pipe.absorb([false, true])? {
            pipe.wake();
            if let Some(done) = attempt()? {
                return Ok(done);
            }
        }
        let spin = pipe.spinner.start(pipe.spin_time());
        while spin.goes_on() {
            if let Some(outcome) = spin.burst(|| attempt().transpose()) {
                return outcome;
            }
            tokio::task::yield_now().await;
        }
        loop {
            // From here on it hears of whatever another task drains.
            let woken = pipe.tasks.notified();
            pipe.arm(side)?;
            if let Some(done) = attempt()? {
                return Ok(done);
            }
            self.sleep(woken).await?;
            if let Some(done) = attempt()? {
                return Ok(done);
            }
        }
    }

    /// Flushes, for at most the linger time, and disconnects.
    pub async fn close(&self) -> Result<()> {
        let pipe = self.owner.pipe();
        pipe.begin_to_close()?;
        let flush = self.wait(Side::Send, || pipe.try_flush());
        let flushed = tokio::time::timeout(pipe.linger, flush).await;
        if let Ok(Ok(())) = flushed {
            let last_word = self.wait(Side::Send, || pipe.try_last_word());
            // If the word is lost, the peer gets an error that it need not have.
            let _ = tokio::time::timeout(pipe.last_word_time(), last_word).await;
        }
        pipe.cut();
        flushed.unwrap_or_else(|_| Err(timed_out(pipe.linger, "the peer to take what was sent")))
    }

    async fn sleep(&self, woken: Notified<'_>) -> Result<()> {
        let mut woken = pin!(woken);
        let mut completions = pin!(self.completions.as_ref().map(Watched::take_readiness));
        let mut events = pin!(self.events.as_ref().map(Watched::take_readiness));
        poll_fn(|context| {
            let readable = [
                has_ended(completions.as_mut().as_pin_mut(), context)?,
                has_ended(events.as_mut().as_pin_mut(), context)?,
            ];
            if readable == [false; 2] {
                return woken.as_mut().poll(context).map(Ok);
            }
            let absorbed = self.owner.pipe().absorb(readable);
            self.owner.pipe().wake();
            Poll::Ready(absorbed.map(drop))
        })
        .await
    }
}

/// Owns a [`Driver`], and when dropped leaves it to a task to see the last messages off.
pub(super) struct Lingering<P: Piped>(Option<Box<Driver<P>>>);

impl<P: Piped> Lingering<P> {
    pub fn new(owner: P) -> Result<Self> {
        let watched = Some(owner.pipe()).filter(|pipe| !pipe.is_pumped);
        let completions = watched.map(|pipe| Watched::new(pipe.channel().clone())).transpose()?;
        let events = watched.and_then(|pipe| pipe.events.clone()).map(Watched::new).transpose()?;
        Ok(Self(Some(Box::new(Driver { completions, events, owner }))))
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
        if pipe.begin_to_close().is_err() {
            // A forked child would take the descriptors off its parent's runtime.
            return std::mem::forget(driver);
        }
        let is_waiting =
            matches!(pipe.try_flush(), Ok(None)) || matches!(pipe.try_last_word(), Ok(None));
        if is_waiting && let Ok(runtime) = Handle::try_current() {
            runtime.spawn(async move { driver.close().await.unwrap_or_else(report_loss) });
        }
    }
}
