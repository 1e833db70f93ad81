//! Waiting for events, on a program's channel or on a synchronous id's own.
//!
//! A thread may be cancelled in a wait, so these run outside [`call`]'s functions.

use std::cell::Cell;
use std::ffi::c_int;
use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;
use std::time::Duration;

use ferroce_engine::{Signal, cm};
use ferroce_host::Host;
use ferroce_types::{Errno, Result, ensure, error};

use super::channel::Channel;
use super::event::Event;
use super::id::Id;
use crate::call::{self, Required};
use crate::waiting::{self, Attempt};

thread_local! {
    /// The channel that this thread waits on. Programs destroy channels under waiting threads,
    /// which on Linux just go on sleeping. Kept here, it is released after a cancellation too.
    static AWAITED: Cell<Option<Arc<cm::Channel<Host>>>> = const { Cell::new(None) };
}

/// Waits for an event of the channel that `channel` gives, or for ever if it gives none.
fn next_event(
    channel: impl FnOnce() -> Result<Option<Arc<cm::Channel<Host>>>> + Copy,
) -> Result<Box<Event>, Errno> {
    let asked = &Cell::new(false);
    let event = waiting::until(move || {
        let kept = AWAITED.try_with(Cell::take).ok().flatten().filter(|_| asked.get());
        let Some(channel) = kept.map_or_else(channel, |kept| Ok(Some(kept)))? else {
            return Ok(Attempt::SleepForEver);
        };
        let is_first_look = !asked.replace(true);
        if waiting::took_token() {
            channel.took_token();
        }
        let present = Event::next(&channel, Duration::ZERO)?;
        channel.set_watched(is_first_look && present.is_some());
        if let Some(event) = present {
            return Ok(Attempt::Done(event));
        }
        ensure!(channel.signal().is_blocking(), EAGAIN, "no event is waiting");
        // The shortest wait is a brief spin, which usually spares the sleep.
        if let Some(event) = Event::next(&channel, Duration::from_nanos(1))? {
            return Ok(Attempt::Done(event));
        }
        let descriptor = channel.signal().as_fd().as_raw_fd();
        let _ = AWAITED.try_with(|awaited| awaited.set(Some(channel)));
        Ok(Attempt::SleepOn(descriptor))
    });
    let _ = AWAITED.try_with(Cell::take);
    event
}

impl Id {
    /// Acknowledges a synchronous id's last event, and waits for its next.
    pub fn await_event(&self) -> Result<Box<Event>, Errno> {
        next_event(|| self.own_channel().map(Some))
    }

    /// Ends a synchronous call whose event has been raised.
    pub fn complete(&self) -> Result<()> {
        let event = Event::next(&*self.own_channel()?, Duration::ZERO)?;
        self.conclude(event.ok_or_else(|| error!(EAGAIN, "another thread took the id's event"))?)
    }

    /// Leaves the event in the id, and makes its status the call's.
    fn conclude(&self, event: Box<Event>) -> Result<()> {
        let outcome = event.outcome();
        self.keep_event(event);
        outcome
    }

    /// A synchronous id's channel, with its last event acknowledged.
    fn own_channel(&self) -> Result<Arc<cm::Channel<Host>>> {
        let channel = self.private().channel.as_ref().map(|own| own.inner());
        let channel = channel.ok_or_else(|| error!(EINVAL, "the id is not synchronous"))??;
        self.acknowledge_event();
        Ok(channel)
    }
}

/// Makes a call that the peer answers, and waits for that if `start` says so.
pub fn exchange(id: Option<&Id>, start: impl FnOnce() -> Result<bool>) -> c_int {
    match (call::run(start), id) {
        (Ok(true), Some(id)) => {
            id.await_event().map_or(-1, |event| call::status(|| id.conclude(event)))
        }
        (started, _) => started.map_or(-1, |_| 0),
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn rdma_get_cm_event(
    channel: *const Channel,
    event: Option<&Cell<*mut Event>>,
) -> c_int {
    // SAFETY: the channel is alive, or has only just been retired.
    let channel = unsafe { channel.as_ref() };
    let next = next_event(|| {
        event.required("the place for the event")?;
        let channel = channel.required("the channel")?;
        match channel.inner() {
            Err(_) if channel.is_silenced() => Ok(None),
            inner => inner.map(Some),
        }
    });
    let (Ok(next), Some(event)) = (next, event) else { return -1 };
    event.set(Box::into_raw(next));
    0
}
