//! Delivery on whichever thread asks for it.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::{Round, Watched};
use crate::Host;
use crate::host::now;
use crate::local::{Peer, Wake};

/// With this many polls between two looks of the progress thread, the program counts as polling.
pub(super) const POLLING: u32 = 32;
/// A thread's empty polls in a row after which it does something about the silence.
const TIMERS_EVERY: u32 = 16;
const NUDGE_AFTER: u32 = 64;
const YIELD_EVERY: u32 = 1024;
/// About what it costs to sleep and be woken twice, which is what spinning can save.
const SPIN: Duration = Duration::from_micros(50);
/// A thread that is about to sleep leaves any more than this to the progress thread.
const ROUNDS_BEFORE_SLEEP: usize = 4;

thread_local! {
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

impl Host {
    /// Delivers what has arrived, for one of the program's threads.
    #[inline]
    pub(crate) fn poll(&self, polling: bool) {
        let progress = &self.progress;
        let polls = progress.polls.load(Relaxed);
        if polling && polls < POLLING {
            progress.polls.store(polls + 1, Relaxed);
        }
        let round = self.deliver(false);
        if round.one_sided && progress.unattended.load(Relaxed) > 0 {
            progress.unattended.fetch_sub(1, Relaxed);
        }
        let empty = if round.worked { 0 } else { EMPTY_POLLS.get().wrapping_add(1) };
        EMPTY_POLLS.set(empty);
        if empty % TIMERS_EVERY == TIMERS_EVERY - 1 {
            self.handle_silence(empty + 1);
        }
    }

    /// Polls for a moment, or until `done`. Returns whether it is.
    pub(crate) fn poll_until(&self, mut done: impl FnMut() -> bool) -> bool {
        let deadline = now() + SPIN;
        loop {
            for _ in 0..8 {
                self.poll(true);
                if done() {
                    return true;
                }
            }
            if now() >= deadline {
                return false;
            }
        }
    }

    /// Hands delivery back to the progress thread.
    pub(crate) fn hand_over(&self) {
        self.progress.polls.store(0, Relaxed);
        if !self.arm(Wake::Any, ROUNDS_BEFORE_SLEEP).1 {
            self.progress.kick();
        }
    }

    /// Arms the links, and delivers what came before that. Returns whether it got to the end.
    pub(super) fn arm(&self, wake: Wake, rounds: usize) -> (Round, bool) {
        let (mut total, mut finished) = (Round::default(), true);
        for peer in self.progress.hot().iter() {
            let (round, emptied) = self.arm_peer(peer, wake, rounds);
            total |= round;
            finished &= emptied;
        }
        if let Some(wire) = self.wire.get() {
            self.progress.watch_wire(wire);
        }
        (total, finished)
    }

    pub(super) fn arm_peer(&self, peer: &Peer, wake: Wake, rounds: usize) -> (Round, bool) {
        let mut total = Round::default();
        peer.request_wake(wake);
        for _ in 0..rounds {
            if !peer.has_work() {
                break;
            }
            let round = self.receive_from(peer, true);
            total |= round;
            if !round.worked {
                return (total, true);
            }
        }
        (total, !peer.has_work())
    }

    /// One round on every hot link.
    #[inline]
    pub(super) fn deliver(&self, thorough: bool) -> Round {
        let mut round = Round::default();
        for peer in self.progress.hot().iter() {
            if peer.has_work() {
                round |= self.receive_from(peer, false);
            }
        }
        if self.progress.wire_is_hot.load(Relaxed) {
            round |= self.receive_from_wire(thorough);
        }
        round
    }

    #[inline]
    pub(super) fn receive_from(&self, peer: &Peer, insist: bool) -> Round {
        let round = peer.receive(self.engine(), insist);
        if let Some(wire) = self.wire.get().filter(|_| round.misdelivered) {
            wire.handle_misdelivery();
        }
        round
    }

    pub(super) fn receive_from_wire(&self, thorough: bool) -> Round {
        let mut round = Round::default();
        let Some(wire) = self.wire.get() else { return round };
        round.worked = wire.receive(thorough, |inbox| {
            let mut watched = Watched::new(inbox);
            self.engine().receive(&mut crate::lock(&self.progress.wire_dispatch), &mut watched);
            round |= watched.round;
        });
        if round.worked {
            self.progress.wire_was_used.store(true, Relaxed);
        }
        round
    }

    #[inline(never)]
    fn handle_silence(&self, empty_polls: u32) {
        if self.progress.alarm.take_due() {
            self.engine().handle_timers();
        }
        let impatient = empty_polls.is_multiple_of(YIELD_EVERY);
        if impatient || empty_polls == NUDGE_AFTER {
            self.progress.hot().iter().for_each(|peer| peer.nudge(impatient));
        }
        // With more pollers than cores, whoever is being waited for may need this core.
        if impatient {
            std::thread::yield_now();
        }
    }
}
