//! Delivery on whichever thread asks for it.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use ferroce_engine::Poller;
use ferroce_types::Instant;

use super::anticipation::PATIENCE;
use super::{Round, Watched, hot};
use crate::host::now;
use crate::local::{Lane, Manner, Peer, Wake};
use crate::{Host, lock};

/// A thread's empty polls in a row after which it does something about the silence.
const TIMERS_EVERY: u32 = 16;
const THOROUGH_EVERY: u32 = 64;
const NUDGE_AFTER: u32 = 64;
const YIELD_EVERY: u32 = 1024;
/// A thread that keeps finding work is thorough once in this many polls.
const THOROUGH_WHEN_BUSY: u32 = 1024;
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

/// What a thread remembers from poll to poll.
struct Habits {
    /// Its number, once it has polled a completion queue.
    poller: Cell<Poller>,
    paused_until: Cell<Option<Instant>>,
    polls: Cell<u32>,
    empty_polls: Cell<u32>,
}

thread_local! {
    static HABITS: Habits = const {
        Habits {
            poller: Cell::new(Poller::ANY),
            paused_until: Cell::new(None),
            polls: Cell::new(0),
            empty_polls: Cell::new(0),
        }
    };
}

impl Host {
    /// Delivers what has arrived, for one of the program's threads, and says which that is.
    #[inline]
    pub(crate) fn poll(&self, polling: bool) -> Poller {
        HABITS.with(|habits| {
            if habits.poller.get() == Poller::ANY {
                habits.poller.set(hot::enrol());
            }
            self.poll_with(habits, polling);
            habits.poller.get()
        })
    }

    #[inline]
    fn poll_with(&self, habits: &Habits, polling: bool) {
        let progress = &self.progress;
        habits.polls.update(|polls| polls.wrapping_add(1));
        let thorough = !polling
            || habits.polls.get().is_multiple_of(THOROUGH_WHEN_BUSY)
            || habits.empty_polls.get() % THOROUGH_EVERY == THOROUGH_EVERY - 1;
        let mut round = self.deliver(habits, Caller::Program, thorough);
        if round.worked && !round.requested && progress.anticipation.is_active() {
            round |= self.await_answer(habits);
        }
        if polling {
            progress.attendance.handle_poll(round.worked);
        }
        if round.one_sided && progress.unattended.load(Relaxed) > 0 {
            progress.unattended.fetch_sub(1, Relaxed);
        }
        let empty = if round.worked { 0 } else { habits.empty_polls.get().wrapping_add(1) };
        habits.empty_polls.set(empty);
        if empty % TIMERS_EVERY == 0 && empty > 0 {
            self.handle_silence(habits.poller.get(), empty);
        }
    }

    #[inline(never)]
    fn await_answer(&self, habits: &Habits) -> Round {
        let deadline = now() + PATIENCE;
        let mut round = Round::default();
        while !round.requested && now() < deadline {
            round |= self.deliver(habits, Caller::Program, false);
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
                HABITS.with(|habits| self.poll_with(habits, true));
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
        let (mut total, mut finished) = (Round::default(), true);
        peer.request_wake(wake);
        // No honest peer has more than this waiting, and another must not keep the caller here.
        let most = peer.activity() + Peer::MOST_WAITING;
        for lane in peer.lanes() {
            let emptied = (0..rounds).take_while(|_| peer.activity() <= most).any(|_| {
                !lane.has_work(Poller::ANY) || {
                    let round = self.receive_from(peer, lane, Manner::Insistent);
                    total |= round;
                    !round.worked
                }
            });
            finished &= emptied || !lane.has_work(Poller::ANY);
        }
        (total, finished)
    }

    /// One round on every lane of every hot link.
    pub(super) fn deliver_all(&self, caller: Caller) -> Round {
        HABITS.with(|habits| self.deliver(habits, caller, true))
    }

    /// One round on every hot link. Unless `thorough`, other threads' lanes are left to them.
    #[inline]
    fn deliver(&self, habits: &Habits, caller: Caller, thorough: bool) -> Round {
        let mut round = Round::default();
        if let Some(until) = habits.paused_until.get() {
            if caller != Caller::Woken && now() < until {
                return round;
            }
            habits.paused_until.set(None);
        }
        let own = habits.poller.get();
        let (poller, manner) = if thorough || own == Poller::ANY {
            (Poller::ANY, Manner::Thorough)
        } else {
            (own, Manner::Quick)
        };
        for peer in self.progress.hot.read(own).iter() {
            for lane in peer.lanes().iter().filter(|lane| lane.has_work(poller)) {
                round |= self.receive_from(peer, lane, manner);
            }
        }
        if round.caught_up_with_stream {
            habits.paused_until.set(Some(now() + STREAM_PAUSE));
        }
        if self.progress.wire_is_hot.load(Relaxed) {
            round |= self.receive_from_wire(caller);
        }
        round
    }

    #[inline]
    fn receive_from(&self, peer: &Peer, lane: &Lane, manner: Manner) -> Round {
        let round = peer.receive(lane, self.engine(), manner);
        if let Some(wire) = self.wire.get().filter(|_| round.misdelivered) {
            wire.handle_misdelivery();
        }
        round
    }

    pub(super) fn receive_from_wire(&self, caller: Caller) -> Round {
        let (mut round, progress) = (Round::default(), &self.progress);
        let Some(wire) = self.wire.get() else { return round };
        round.worked = wire.receive(caller == Caller::Woken, |inbox| {
            let mut dispatch = lock(&progress.wire_dispatch);
            let mut watched = Watched::new(inbox);
            self.engine().receive(&mut dispatch, &mut watched);
            round |= watched.round;
        });
        if round.worked {
            self.progress.wire_was_used.store(true, Relaxed);
        }
        round
    }

    #[inline(never)]
    fn handle_silence(&self, poller: Poller, empty_polls: u32) {
        if self.progress.alarm.take_due() {
            self.engine().handle_timers();
        }
        let impatient = empty_polls.is_multiple_of(YIELD_EVERY);
        if impatient || empty_polls == NUDGE_AFTER {
            for peer in self.progress.hot().iter() {
                peer.lanes().iter().for_each(|lane| peer.nudge(lane, impatient));
            }
        }
        // With more pollers than cores, whoever is being waited for may need this core.
        if impatient || self.is_being_pulled(poller) {
            std::thread::yield_now();
        }
    }

    pub(super) fn is_being_pulled(&self, poller: Poller) -> bool {
        let hot = self.progress.hot.read(poller);
        hot.iter().any(|peer| peer.lanes().iter().any(Lane::is_being_pulled))
    }
}
