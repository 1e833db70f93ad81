//! What the program's threads do: poll, spin for a moment, and hand over before they sleep.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferroce_engine::{Engine, Poller};

use super::{Progress, Spinner, arm, empty, visit, visit_wire};
use crate::System;
use crate::round::Caller;

/// A thread's empty polls in a row after which it does something about the silence.
const TIMERS_EVERY: u32 = 16;
const THOROUGH_EVERY: u32 = 64;
const NUDGE_AFTER: u32 = 64;
const YIELD_EVERY: u32 = 1024;
/// A thread that keeps finding work is thorough once in this many polls.
const THOROUGH_WHEN_BUSY: u32 = 1024;
/// In an event loop, one of this many polls of armed queues looks at the wire.
const WIRE_EVERY: u32 = 32;
/// A thread that is about to sleep leaves any more than this to the progress thread.
const ROUNDS_BEFORE_SLEEP: usize = 4;
/// No ring holds more, and a peer that keeps filling it must not keep the caller.
pub(super) const ROUNDS_IN_A_RING: usize = 4096;

/// What a thread remembers from poll to poll.
#[derive(Debug)]
pub struct Habits {
    /// Its number, once it has polled a completion queue.
    pub poller: Cell<Poller>,
    polls: Cell<u32>,
    empty_polls: Cell<u32>,
    spinner: Spinner,
}

impl Habits {
    /// Those of a thread that has not polled.
    pub const fn new(poller: Poller) -> Self {
        let (polls, empty_polls) = (Cell::new(0), Cell::new(0));
        Self { poller: Cell::new(poller), polls, empty_polls, spinner: Spinner::new() }
    }
}

/// Delivers what has arrived. `polling` says that the thread will be back soon.
#[inline(always)]
pub fn poll<S: System>(engine: &Arc<Engine<S>>, habits: &Habits, polling: bool) {
    poll_as(engine, habits, polling, Caller::Hurried);
}

#[inline(never)]
fn poll_as<S: System>(engine: &Arc<Engine<S>>, habits: &Habits, polling: bool, caller: Caller) {
    let (progress, own) = (engine.platform().shared(), habits.poller.get());
    habits.polls.update(|polls| polls.wrapping_add(1));
    // Only then does it look at the lanes of other threads.
    let is_thorough = !polling
        || habits.polls.get().is_multiple_of(THOROUGH_WHEN_BUSY)
        || habits.empty_polls.get() % THOROUGH_EVERY == THOROUGH_EVERY - 1;
    let mut worked = progress.hot.of(own).try_lock().is_some_and(|peers| {
        visit(engine, &peers, if is_thorough { Poller::ANY } else { own }, caller).worked
    });
    // An event loop looks at the wire before it sleeps, and gets more for each system call then.
    if polling
        || !progress.attendance.program_has_wire()
        || habits.polls.get().is_multiple_of(WIRE_EVERY)
    {
        worked |= visit_wire(engine, false).worked;
    }
    if polling {
        progress.attendance.handle_poll(worked);
    }
    let empty_polls = if worked { 0 } else { habits.empty_polls.get().wrapping_add(1) };
    habits.empty_polls.set(empty_polls);
    if !worked && empty_polls.is_multiple_of(TIMERS_EVERY) {
        handle_silence(engine, own, empty_polls);
        // One that waits for an event has armed its queue, and hands over each time.
        if polling && caller == Caller::Hurried && progress.is_attending.load(Relaxed) {
            await_rounds(progress, own);
        }
    }
}

/// Counts a poll that found a completion of `bytes` waiting.
#[inline(always)]
pub fn note_poll<S: System>(system: &S, bytes: u32) {
    let progress = system.shared();
    progress.attendance.handle_served(bytes, || progress.is_attending.load(Relaxed));
}

#[inline(never)]
fn handle_silence<S: System>(engine: &Arc<Engine<S>>, own: Poller, empty_polls: u32) {
    S::poll_timers(engine);
    let is_impatient = empty_polls.is_multiple_of(YIELD_EVERY);
    if (is_impatient || empty_polls == NUDGE_AFTER)
        && let Some(peers) = engine.platform().shared().hot.of(own).try_lock()
    {
        peers.iter().for_each(|peer| peer.nudge(is_impatient));
    }
    // With more pollers than cores, whoever is being waited for may need this core.
    if is_impatient {
        std::thread::yield_now();
    }
}

/// Waits for the progress thread's rounds, which the poll would have run if it had come first. A
/// pull outlasts a spin, so the program would sleep, and leave it the next pull too.
#[cold]
fn await_rounds<S: System>(progress: &Progress<S>, own: Poller) {
    let Some(peers) = progress.hot.of(own).try_lock() else { return };
    for lane in peers.iter().flat_map(|peer| peer.lanes()) {
        if lane.has_work(own) {
            drop(lane.inbound.lock());
            progress.attendance.handle_poll(true);
        }
    }
}

/// Polls for a moment, or until `done`. Returns whether it is.
pub fn spin<S: System>(
    engine: &Arc<Engine<S>>,
    habits: &Habits,
    mut done: impl FnMut() -> bool,
) -> bool {
    let progress = engine.platform().shared();
    // The answer may come while this spins, and then a wake-up would be wasted.
    if progress.attendance.is_ticking() {
        let peers = progress.hot.of(habits.poller.get()).try_lock();
        peers.into_iter().for_each(|peers| peers.iter().for_each(|it| it.control().cancel_wake()));
        if !progress.attendance.is_ticking() {
            hand_over(engine, habits);
        }
    }
    let mut attempt = || {
        poll_as(engine, habits, true, Caller::Waiting);
        done().then_some(())
    };
    let spin = habits.spinner.start(S::SPIN);
    spin.burst(&mut attempt).or_else(|| spin.until(attempt)).is_some()
}

/// Says that the program may now sleep, so arrivals must not wait for its next call.
pub fn hand_over<S: System>(engine: &Arc<Engine<S>>, habits: &Habits) {
    let (system, progress) = (engine.platform(), engine.platform().shared());
    progress.attendance.hand_over();
    let is_done = progress.hot.of(habits.poller.get()).try_lock().is_some_and(|peers| {
        arm(engine, &peers, progress.attendance.wake(), Caller::Hurried, ROUNDS_BEFORE_SLEEP)
    });
    if !progress.attendance.program_has_wire() {
        system.watch_wire();
    }
    if !is_done {
        system.kick();
    }
}

/// Whether the program's events come often enough for its event loop to spin, and watch the wire.
#[inline]
pub fn is_busy<S: System>(system: &S) -> bool {
    system.shared().attendance.is_ticking()
}

/// Delivers what other hosts have sent, on a thread that sleeps with the wire among its descriptors.
/// Returns false if the wire is quiet, and so the progress thread's.
pub fn mind_wire<S: System>(engine: &Arc<Engine<S>>, woken: bool) -> bool {
    let system = engine.platform();
    let is_hot = system.shared().wire_is_hot.load(Relaxed);
    if is_hot {
        system.shared().attendance.handle_watch(system.now());
        visit_wire(engine, woken);
    }
    is_hot
}

/// Delivers what local peers have sent, at least until `done`.
pub fn deliver<S: System>(engine: &Arc<Engine<S>>, habits: &Habits, done: impl Fn() -> bool) {
    let peers = engine.platform().shared().hot.of(habits.poller.get()).lock();
    for _ in 0..ROUNDS_IN_A_RING {
        let step = |is_empty, peer: &Arc<_>| is_empty & empty(engine, peer, Caller::Insistent, 1).1;
        if peers.iter().fold(true, step) || done() {
            break;
        }
    }
    // Another thread may have consumed a record, and not yet have completed its receive.
    for lane in peers.iter().flat_map(|peer| peer.lanes()).take_while(|_| !done()) {
        drop(lane.inbound.lock());
    }
}
