//! A queue of events behind a descriptor that holds one token for each.
//!
//! Once the descriptor is shared, a local peer may give the token for an event that its message
//! will cause. Then no event is given out before its token has been taken, and whoever takes a
//! token that has no event yet delivers the message.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ferroce_types::{Result, error};

use crate::{Engine, Platform, Signal, lock};

const SWEEP_EVERY: u32 = 16;

/// Events that wait to be read.
pub struct EventQueue<P: Platform, T> {
    engine: Arc<Engine<P>>,
    signal: P::Signal,
    occupied: AtomicBool,
    is_shared: AtomicBool,
    empty_pops: AtomicU32,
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
    /// How many events have left.
    departed: u64,
    /// If a peer owes a token, how many must have left by the next [`EventQueue::mend`].
    expected: Option<u64>,
}

impl<P: Platform, T> EventQueue<P, T> {
    /// An empty queue, whose readers make progress on `engine` while they wait.
    pub fn new(engine: &Arc<Engine<P>>) -> Result<Self> {
        Ok(Self {
            engine: Arc::clone(engine),
            signal: engine.platform().signal()?,
            occupied: false.into(),
            is_shared: false.into(),
            empty_pops: 0.into(),
            state: Mutex::new(State {
                events: VecDeque::new(),
                tokens: 0,
                overtaken: 0,
                spinning: 0,
                departed: 0,
                expected: None,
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
        self.fetch_event();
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

    /// As [`push_quietly`](Self::push_quietly), if `make` gives an event, and with it whether a peer
    /// gives its token. Returns whether to [`mend`](Self::mend) the queue in a while.
    pub(crate) fn push_quietly_if(&self, make: impl FnOnce() -> Option<(T, bool)>) -> bool {
        let state = &mut *lock(&self.state);
        let Some((event, is_owed)) = make() else { return false };
        state.events.push_back(event);
        state.tokens += usize::from(is_owed);
        self.occupied.store(true, Ordering::Release);
        let is_first = is_owed && state.expected.is_none();
        if is_first {
            state.expected = Some(state.departed + state.events.len() as u64);
        }
        is_first
    }

    /// Raises the signal, if any event still waits.
    pub(crate) fn announce(&self) {
        self.change(|_| ());
    }

    /// The signal, for a peer to raise.
    pub(crate) fn share(&self) -> &P::Signal {
        self.is_shared.store(true, Ordering::Release);
        &self.signal
    }

    pub(crate) fn is_shared(&self) -> bool {
        self.is_shared.load(Ordering::Acquire)
    }

    /// Gives the tokens that a peer has long owed, since it may be stopped or dead. `call_off` sees
    /// to it that the peer no longer does. Returns whether to do this again in a while.
    pub(crate) fn mend(&self, call_off: impl FnOnce()) -> bool {
        let state = &mut *lock(&self.state);
        if state.expected.take().is_some_and(|expected| state.departed < expected) {
            call_off();
            _ = (0..state.tokens).all(|_| self.signal.lower());
            (0..state.tokens).for_each(|_| self.signal.raise());
        } else if state.tokens > 0 {
            state.expected = Some(state.departed + state.events.len() as u64);
        }
        state.expected.is_some()
    }

    /// How many events wait.
    pub fn waiting(&self) -> usize {
        lock(&self.state).events.len()
    }

    /// The oldest event, if there is one already.
    pub fn try_pop(&self) -> Option<T> {
        let free =
            self.occupied.load(Ordering::Acquire).then(|| self.change(|it| self.pop_free(it)));
        free.flatten().or_else(|| {
            self.is_shared().then_some(())?;
            // Looking for the event first spares an empty call the system call. A token that has
            // none must go too, or a program that waits for the descriptor would spin for ever.
            self.fetch_event();
            let is_due = self.occupied.load(Ordering::Acquire)
                || self.empty_pops.fetch_add(1, Ordering::Relaxed).is_multiple_of(SWEEP_EVERY);
            (is_due && self.signal.lower()).then(|| self.fetch_event())?;
            self.change(|state| {
                state.tokens = state.tokens.saturating_sub(1);
                state.events.pop_front()
            })
        })
    }

    /// As [`try_pop`](Self::try_pop), with no system call if the queue is empty.
    fn pop_present(&self) -> Option<T> {
        self.occupied.load(Ordering::Acquire).then(|| self.try_pop())?
    }

    /// The oldest event, unless a token must be taken first.
    fn pop_free(&self, state: &mut State<T>) -> Option<T> {
        (!self.is_shared() || state.tokens < state.events.len())
            .then(|| state.events.pop_front())?
    }

    /// Delivers the message whose token the caller has taken, if that came from a peer.
    fn fetch_event(&self) {
        let has_event = || self.occupied.load(Ordering::Acquire);
        if self.is_shared() && !has_event() {
            P::deliver(&self.engine, has_event);
        }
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
        if let Some(event) = self.pop_present() {
            return Ok(Some(event));
        }
        let platform = self.engine.platform();
        let deadline = timeout.map(|timeout| platform.now() + timeout);
        if timeout != Some(Duration::ZERO) {
            self.change(|state| state.spinning += 1);
            P::spin(&self.engine, || self.occupied.load(Ordering::Acquire));
            let event = self.change(|state| {
                state.spinning -= 1;
                self.pop_free(state)
            });
            if event.is_some() {
                return Ok(event);
            }
        }
        loop {
            P::expect_sleep(&self.engine);
            let event = self.pop_present();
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
        let before = state.events.len();
        let result = change(&mut state);
        let events = state.events.len();
        state.departed += before.saturating_sub(events) as u64;
        self.occupied.store(events > 0, Ordering::Release);
        while state.tokens < events && state.spinning == 0 {
            state.tokens += 1;
            self.signal.raise();
        }
        while state.tokens > events {
            state.tokens -= 1;
            state.overtaken += usize::from(!self.signal.lower() && !self.is_shared());
        }
        result
    }
}
