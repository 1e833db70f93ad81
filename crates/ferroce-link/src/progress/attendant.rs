//! What the progress thread does each time that it wakes.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use ferroce_engine::{Engine, Poller};
use ferroce_types::Instant;

use super::attendance::{Activity, Attendance};
use super::calls::ROUNDS_IN_A_RING;
use super::{arm, empty, visit, visit_wire};
use crate::peer::Lane;
use crate::ring::Wake;
use crate::round::Caller;
use crate::{Peer, Round, Socket, System};

/// The longest that an arrival waits for a program that has stopped making calls.
const TICK: Duration = Duration::from_millis(2);
/// Links that were quiet for this long leave the polled set.
const COOLING: Duration = Duration::from_millis(100);
/// A program that has let packets wait for a tick gets the wire back after this long.
const DISTRUST: Duration = Duration::from_millis(40);
/// Looking at this many quiet rings costs less than arming them.
const ALWAYS_HOT: usize = 4;
/// It looks at its descriptors again after this many rounds on a link.
const ROUNDS: usize = 16;

/// The progress thread's own state.
pub struct Attendant<S: System> {
    hot: Vec<Arc<Peer<S>>>,
    /// Each hot peer's activity at the last cooling.
    activities: Vec<u64>,
    /// When to look again whether the program still makes calls; `None` while asleep.
    next_tick: Option<Instant>,
    last_wake: Instant,
    /// Until then the program may be spinning, and lingering would take the core from it.
    left_alone_from: Instant,
    /// Until then the wire is not left to the program, which has let packets wait.
    trusted_from: Instant,
    next_cooling: Instant,
    /// Whether polls look at the wire only because of what has just woken this thread.
    wire_was_cold: bool,
}

impl<S: System> Default for Attendant<S> {
    fn default() -> Self {
        Self {
            hot: Vec::new(),
            activities: Vec::new(),
            next_tick: None,
            last_wake: Instant::default(),
            left_alone_from: Instant::default(),
            trusted_from: Instant::default(),
            next_cooling: Instant::default(),
            wire_was_cold: false,
        }
    }
}

impl<S: System> Attendant<S> {
    /// Whether it will look again within a tick.
    pub fn is_ticking(&self) -> bool {
        self.next_tick.is_some()
    }

    /// Notes that a peer has rung.
    pub fn handle_doorbell(&mut self, system: &S, peer: &Arc<Peer<S>>) {
        if !self.hot.iter().any(|hot| Arc::ptr_eq(hot, peer)) {
            self.hot.push(Arc::clone(peer));
            system.shared().hot.set(&self.hot);
        }
    }

    /// Notes that something waits on the wire.
    pub fn handle_wire(&mut self, system: &S) {
        self.wire_was_cold |= !system.shared().wire_is_hot.swap(true, Relaxed);
    }

    /// Delivers the last words of peers that have gone, and then reports their end.
    pub fn handle_hang_ups(&mut self, engine: &Arc<Engine<S>>, peers: &[Arc<Peer<S>>]) {
        for peer in peers {
            empty(engine, peer, Caller::Insistent, ROUNDS_IN_A_RING);
        }
        for peer in peers {
            tracing::debug!("the link to process {} has ended", peer.socket().process());
            peer.mark_dead();
        }
        self.hot.retain(|peer| !peer.is_dead());
        self.activities.clear();
        engine.platform().shared().hot.set(&self.hot);
        engine.handle_peer_death();
    }

    /// Delivers what has arrived, then arms the links or leaves them to the polling program.
    /// Returns how long to wait at most.
    pub fn attend(&mut self, engine: &Arc<Engine<S>>) -> Option<Duration> {
        let is_attending = &engine.platform().shared().is_attending;
        is_attending.store(true, Relaxed);
        let timeout = self.serve(engine);
        is_attending.store(false, Relaxed);
        timeout
    }

    fn serve(&mut self, engine: &Arc<Engine<S>>) -> Option<Duration> {
        let (system, progress) = (engine.platform(), engine.platform().shared());
        let now = system.now();
        if self.next_tick.is_none_or(|tick| tick <= now) {
            let activity = progress.attendance.take_activity();
            // A program that only sleeps between rare messages is served better without ticks.
            let is_busy = self.is_ticking() || now - self.last_wake < TICK;
            let ticks = activity >= if is_busy { Activity::Calls } else { Activity::Polling };
            progress.attendance.set_ticking(ticks);
            self.next_tick = ticks.then(|| now + TICK);
            if activity > Activity::None {
                self.left_alone_from = now + COOLING;
            }
        }
        self.last_wake = now;
        // A polling program keeps its lanes, but leaves each MAD to this thread with only one kick.
        let insists = progress.has_mad.swap(false, Acquire) || !progress.attendance.is_attended();
        let mut round =
            self.visit(engine, if insists { Caller::Insistent } else { Caller::Waiting });
        let from_wire = visit_wire(engine, true);
        round |= from_wire;
        // What is not a packet, such as a steering beacon, must not cost each poll a system call.
        if std::mem::take(&mut self.wire_was_cold) && !progress.wire_was_used.load(Relaxed) {
            progress.wire_is_hot.store(false, Relaxed);
        }
        if now >= self.next_cooling {
            self.next_cooling = now + COOLING;
            self.cool(engine);
        }
        let program_has_wire = self.leave_wire(&progress.attendance, now, from_wire.worked);

        if progress.attendance.is_attended() {
            if !progress.wire_is_hot.load(Relaxed) {
                system.watch_wire();
            }
            return Some(TICK);
        }
        let is_wanted = round.one_sided && now >= self.left_alone_from || round.serving;
        if is_wanted && self.linger(engine) {
            return Some(Duration::ZERO);
        }
        if !program_has_wire {
            system.watch_wire();
        }
        if !arm(engine, &self.hot, progress.attendance.wake(), Caller::Insistent, ROUNDS) {
            return Some(Duration::ZERO);
        }
        self.next_tick.map(|_| TICK)
    }

    /// Decides whether packets wake only the program. One that also sleeps in other ways would have
    /// them wait for each tick.
    fn leave_wire(&mut self, attendance: &Attendance, now: Instant, found_packets: bool) -> bool {
        let away = now - attendance.last_watch();
        if found_packets && attendance.program_has_wire() && away > TICK / 2 {
            self.trusted_from = now + DISTRUST;
        }
        let has_wire = self.is_ticking() && away < TICK && now >= self.trusted_from;
        attendance.set_program_has_wire(has_wire);
        has_wire
    }

    #[inline(never)]
    fn visit(&self, engine: &Arc<Engine<S>>, caller: Caller) -> Round {
        visit(engine, &self.hot, Poller::ANY, caller)
    }

    /// Serves a program that makes no calls, for up to a tick. Returns whether more is coming.
    fn linger(&self, engine: &Arc<Engine<S>>) -> bool {
        let system = engine.platform();
        let start = system.now();
        let mut last_work = start;
        loop {
            let worked =
                self.visit(engine, Caller::Waiting).worked | visit_wire(engine, false).worked;
            let now = system.now();
            if worked {
                last_work = now;
            } else if self.hot.iter().flat_map(|peer| peer.lanes()).any(Lane::is_being_pulled) {
                // The peer has the work, and the scheduler tends to put both on one core.
                std::thread::yield_now();
            }
            if now - last_work >= S::SPIN || system.shared().attendance.has_called() {
                return false;
            }
            if now - start >= TICK {
                return true;
            }
        }
    }

    /// Takes quiet links out of the polled set, so that they cost a polling program nothing.
    fn cool(&mut self, engine: &Arc<Engine<S>>) {
        let (system, progress) = (engine.platform(), engine.platform().shared());
        if !progress.wire_was_used.swap(false, Relaxed) {
            progress.wire_is_hot.store(false, Relaxed);
        }
        let mut before = std::mem::take(&mut self.activities).into_iter();
        if self.hot.len() > ALWAYS_HOT {
            let is_quiet = |peer: &mut Arc<Peer<S>>| before.next() == Some(peer.activity());
            let quiet: Vec<_> = self.hot.extract_if(.., is_quiet).collect();
            if !quiet.is_empty() {
                progress.hot.set(&self.hot);
            }
            // Armed only now, since a spinning thread disarms every link that is still in the set.
            for peer in quiet.chunks(1) {
                if !arm(engine, peer, Wake::Always, Caller::Insistent, ROUNDS) {
                    self.handle_doorbell(system, &peer[0]);
                }
            }
            self.activities = self.hot.iter().map(|peer| peer.activity()).collect();
        }
    }
}
