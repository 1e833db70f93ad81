//! Events that must be acknowledged before their object can be destroyed.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};

use ferroce_types::AsyncEventKind;

use crate::lock;

/// Counts events that have not been acknowledged.
#[derive(Debug, Default)]
pub struct Unacknowledged {
    /// The count, and whether a thread waits for it to reach zero.
    state: Mutex<(u64, bool)>,
    none_left: Condvar,
}

impl Unacknowledged {
    /// Counts one more.
    pub fn add(&self) {
        lock(&self.state).0 += 1;
    }

    /// Counts `count` fewer.
    pub fn acknowledge(&self, count: u64) {
        let mut state = lock(&self.state);
        state.0 = state.0.saturating_sub(count);
        if *state == (0, true) {
            self.none_left.notify_all();
        }
    }

    /// Sleeps until none is left or `time` has passed, and returns whether any is.
    pub fn outlasts(&self, time: std::time::Duration) -> bool {
        let mut state = lock(&self.state);
        state.1 = true;
        let waited = self.none_left.wait_timeout_while(state, time, |state| state.0 > 0);
        waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
    }

    /// Sleeps until none is left, telling the log `what` is waiting.
    pub fn wait(&self, what: impl std::fmt::Display) {
        let mut state = lock(&self.state);
        if state.0 > 0 {
            tracing::warn!("{what} waits for {} events to be acknowledged", state.0);
            state.1 = true;
            let waited = self.none_left.wait_while(state, |state| state.0 > 0);
            drop(waited.unwrap_or_else(PoisonError::into_inner));
        }
    }
}

/// The object that an event is about.
#[derive(Debug, Default)]
pub struct EventSource {
    token: AtomicU64,
    pub(crate) unacknowledged: Unacknowledged,
}

impl EventSource {
    /// The value by which the object's owner knows it.
    pub fn token(&self) -> u64 {
        self.token.load(Ordering::Acquire)
    }

    /// Sets the value by which the object's owner knows it.
    pub fn set_token(&self, token: u64) {
        self.token.store(token, Ordering::Release);
    }

    /// Acknowledges `count` events that were read.
    pub fn acknowledge(&self, count: u32) {
        self.unacknowledged.acknowledge(count.into());
    }
}

/// Something that happened outside any work request.
#[derive(Clone, Debug)]
pub struct AsyncEvent {
    /// What happened.
    pub kind: AsyncEventKind,
    /// The queue or queue pair that it happened to, where it must be acknowledged. `None` means
    /// the port or the device.
    pub source: Option<Arc<EventSource>>,
}
