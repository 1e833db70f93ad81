//! A queue of events behind a descriptor that holds one token for each.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_types::{Result, error};

use crate::{Engine, Platform, Signal, lock};

/// Events that wait to be read.
pub struct EventQueue<P: Platform, T> {
    engine: Arc<Engine<P>>,
    signal: P::Signal,
    occupied: AtomicBool,
    state: Mutex<State<T>>,
}

struct State<T> {
    events: VecDeque<T>,
    /// The tokens that were given out for `events`.
    tokens: usize,
    /// Tokens that sleepers have taken for events that other readers then got.
    overtaken: usize,
    /// Readers that are about to look again. While there is one, raising the signal is wasted.
    spinning: u32,
}

impl<P: Platform, T> EventQueue<P, T> {
    /// An empty queue, whose readers make progress on `engine` while they wait.
    pub fn new(engine: &Arc<Engine<P>>) -> Result<Self> {
        Ok(Self {
            engine: Arc::clone(engine),
            signal: engine.platform().signal()?,
            occupied: false.into(),
            state: Mutex::new(State {
                events: VecDeque::new(),
                tokens: 0,
                overtaken: 0,
                spinning: 0,
            }),
        })
    }

    /// The engine that it was made with.
    pub fn engine(&self) -> &Arc<Engine<P>> {
        &self.engine
    }

    /// What is raised while it has events.
    pub fn signal(&self) -> &P::Signal {
        &self.signal
    }

    /// Tells it that the caller took a token, by sleeping on the signal, and will now pop.
    pub fn took_token(&self) {
        let state = &mut *lock(&self.state);
        let count = if state.overtaken > 0 { &mut state.overtaken } else { &mut state.tokens };
        *count = count.saturating_sub(1);
    }

    /// Adds an event.
    pub fn push(&self, event: T) {
        self.change(|state| state.events.push_back(event));
    }

    /// Adds an event without waking anybody. [`announce`](Self::announce) must follow.
    pub(crate) fn push_quietly(&self, event: T) {
        let mut state = lock(&self.state);
        state.events.push_back(event);
        self.occupied.store(true, Ordering::Release);
    }

    /// Raises the signal, if any event still waits.
    pub(crate) fn announce(&self) {
        self.change(|_| ());
    }

    /// How many events wait.
    pub fn waiting(&self) -> usize {
        lock(&self.state).events.len()
    }

    /// The oldest event, if there is one already.
    pub fn try_pop(&self) -> Option<T> {
        self.occupied
            .load(Ordering::Acquire)
            .then(|| self.change(|state| state.events.pop_front()))?
    }

    /// The oldest event. It waits for one, unless the descriptor is non-blocking: then `EAGAIN`.
    pub fn pop(&self) -> Result<T> {
        self.engine.check_process()?;
        if let Some(event) = self.try_pop() {
            return Ok(event);
        }
        let timeout = (!self.signal.is_blocking()).then_some(Duration::ZERO);
        self.pop_timeout(timeout)?.ok_or_else(|| error!(EAGAIN, "no event is waiting"))
    }

    /// The oldest event, if one comes within `timeout`.
    pub fn pop_timeout(&self, timeout: Option<Duration>) -> Result<Option<T>> {
        self.engine.check_process()?;
        if let Some(event) = self.try_pop() {
            return Ok(Some(event));
        }
        let platform = self.engine.platform();
        let deadline = timeout.map(|timeout| platform.now() + timeout);
        if timeout != Some(Duration::ZERO) {
            self.change(|state| state.spinning += 1);
            platform.spin(|| self.occupied.load(Ordering::Acquire));
            let event = self.change(|state| {
                state.spinning -= 1;
                state.events.pop_front()
            });
            if event.is_some() {
                return Ok(event);
            }
        }
        loop {
            platform.expect_sleep();
            let event = self.try_pop();
            let left = deadline.map(|deadline| deadline - platform.now());
            if event.is_some() || left == Some(Duration::ZERO) {
                return Ok(event);
            }
            self.signal.wait(left)?;
            if let Some(event) = self.try_pop() {
                return Ok(Some(event));
            }
        }
    }

    /// Removes and returns the events that `wanted` picks, in order.
    pub fn extract(&self, mut wanted: impl FnMut(&T) -> bool) -> Vec<T> {
        self.change(|state| {
            let mut taken = Vec::new();
            let mut index = 0;
            while let Some(event) = state.events.get(index) {
                if wanted(event) {
                    taken.extend(state.events.remove(index));
                } else {
                    index += 1;
                }
            }
            taken
        })
    }

    fn change<R>(&self, change: impl FnOnce(&mut State<T>) -> R) -> R {
        let mut state = lock(&self.state);
        let result = change(&mut state);
        let events = state.events.len();
        self.occupied.store(events > 0, Ordering::Release);
        while state.tokens < events && state.spinning == 0 {
            state.tokens += 1;
            self.signal.raise();
        }
        while state.tokens > events {
            state.tokens -= 1;
            state.overtaken += usize::from(!self.signal.lower());
        }
        result
    }
}
