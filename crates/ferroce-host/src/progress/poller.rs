//! Delivery on whichever thread asks for it.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferroce_types::Instant;

use super::anticipation::PATIENCE;
use super::{Round, Watched};
use crate::host::now;
use crate::local::{Peer, Wake};
use crate::{Host, lock};

/// A thread's empty polls in a row after which it does something about the silence.
const TIMERS_EVERY: u32 = 16;
const NUDGE_AFTER: u32 = 64;
const YIELD_EVERY: u32 = 1024;
/// About what it costs to sleep and be woken twice, which is what spinning can save.
const SPIN: Duration = Duration::from_micros(50);
/// A thread that is about to sleep leaves any more than this to the progress thread.
const ROUNDS_BEFORE_SLEEP: usize = 4;

/// A reader on the heels of a stream takes each cache line from the writer twice, and answers each
/// record by itself. So it lets the stream get this far ahead.
const STREAM_PAUSE: Duration = Duration::from_micros(4);

/// Which kind of thread delivers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Caller {
    Program,
    /// The progress thread, just woken.
    Woken,
    /// The progress thread, in a loop.
    Lingering,
}

thread_local! {
    static PAUSED_UNTIL: Cell<Option<Instant>> = const { Cell::new(None) };
    static EMPTY_POLLS: Cell<u32> = const { Cell::new(0) };
}

impl Host {
    /// Delivers what has arrived, for one of the program's threads.
    #[inline]
    pub(crate) fn poll(&self, polling: bool) {
        let progress = &self.progress;
        let mut round = self.deliver(Caller::Program);
        if round.worked && !round.requested && progress.anticipation.is_active() {
            round |= self.await_answer();
        }
        if polling {
            progress.attendance.handle_poll(round.worked);
        }
        if round.one_sided && progress.unattended.load(Relaxed) > 0 {
            progress.unattended.fetch_sub(1, Relaxed);
        }
        let empty = if round.worked { 0 } else { EMPTY_POLLS.get().wrapping_add(1) };
        EMPTY_POLLS.set(empty);
        if empty % TIMERS_EVERY == TIMERS_EVERY - 1 {
            self.handle_silence(empty + 1);
        }
    }

    #[inline(never)]
    fn await_answer(&self) -> Round {
        let deadline = now() + PATIENCE;
        let mut round = Round::default();
        while !round.requested && now() < deadline {
            round |= self.deliver(Caller::Program);
        }
        self.progress.anticipation.handle_wait(round.one_sided);
        round
    }

    /// Polls for a moment, or until `done`. Returns whether it is.
    pub(crate) fn poll_until(&self, mut done: impl FnMut() -> bool) -> bool {
        let deadline = now() + SPIN;
        // The answer may come while this spins, and then a doorbell would be wasted.
        if self.progress.attendance.is_ticking() {
            self.progress.hot().iter().for_each(|peer| peer.cancel_wake());
            if !self.progress.attendance.is_ticking() {
                self.hand_over();
            }
        }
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
        self.progress.attendance.hand_over();
        if self.progress.wire_holds_acks.load(Relaxed) {
            self.release_acks();
        }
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
    pub(super) fn deliver(&self, caller: Caller) -> Round {
        let mut round = Round::default();
        if self.progress.wire_holds_acks.load(Relaxed) {
            self.release_acks();
        }
        if let Some(until) = PAUSED_UNTIL.get() {
            if caller != Caller::Woken && now() < until {
                return round;
            }
            PAUSED_UNTIL.set(None);
        }
        for peer in self.progress.hot().iter() {
            if peer.has_work() {
                round |= self.receive_from(peer, false);
            }
        }
        if round.caught_up_with_stream {
            PAUSED_UNTIL.set(Some(now() + STREAM_PAUSE));
        }
        if self.progress.wire_is_hot.load(Relaxed) {
            round |= self.receive_from_wire(caller);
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

    pub(super) fn release_acks(&self) {
        let mut dispatch = lock(&self.progress.wire_dispatch);
        dispatch.release_acks();
        self.progress.wire_holds_acks.store(false, Relaxed);
    }

    pub(super) fn receive_from_wire(&self, caller: Caller) -> Round {
        let (mut round, progress) = (Round::default(), &self.progress);
        let Some(wire) = self.wire.get() else { return round };
        round.worked = wire.receive(caller == Caller::Woken, |inbox| {
            let mut dispatch = lock(&progress.wire_dispatch);
            // The progress thread releases them at each tick, and under this lock when it stops.
            dispatch
                .allow_holding_acks(caller == Caller::Program && progress.attendance.is_ticking());
            let mut watched = Watched::new(inbox);
            self.engine().receive(&mut dispatch, &mut watched);
            progress.wire_holds_acks.store(dispatch.holds_acks(), Relaxed);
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
