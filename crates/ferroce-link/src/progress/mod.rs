//! Who delivers what arrives: the program's threads while they make calls, and else the progress
//! thread. That thread is in one of two states.
//!
//! - **Asleep.** Every link is armed: a local peer rings the doorbell, and the wire wakes it.
//! - **Ticking.** The program is making calls, and the thread looks at each tick whether that is
//!   still so. While the program polls, links stay unarmed and cost no system call. While it sleeps
//!   on a completion channel, an invited peer wakes it directly, and so does the wire if it sleeps
//!   in `epoll_wait`. The tick delivers what it misses.

mod attendance;
mod attendant;
mod calls;
mod hot;
mod spinner;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, Release};

use ferroce_engine::{Engine, Poller};

use self::attendance::Attendance;
pub use self::attendant::Attendant;
pub use self::calls::{Habits, deliver, hand_over, is_busy, mind_wire, note_poll, poll, spin};
use self::hot::HotPeers;
pub use self::spinner::{SPIN, Spin, Spinner};
use crate::ring::Wake;
use crate::round::{self, Caller};
use crate::{Peer, Round, System};

/// What the progress thread and the program's threads share.
pub struct Progress<S: System> {
    attendance: Attendance,
    /// The local peers that polls look at. The others are armed, and join when they ring.
    hot: HotPeers<S>,
    /// Whether polls look at the wire, which costs a system call.
    wire_is_hot: AtomicBool,
    wire_was_used: AtomicBool,
    /// Whether a poll has left a MAD to the progress thread.
    has_mad: AtomicBool,
    /// Whether the progress thread is at work on the links.
    is_attending: AtomicBool,
}

impl<S: System> Default for Progress<S> {
    fn default() -> Self {
        let (attendance, hot, wire_is_hot, wire_was_used, has_mad, is_attending) =
            Default::default();
        Self { attendance, hot, wire_is_hot, wire_was_used, has_mad, is_attending }
    }
}

/// Has the progress thread deliver the MAD that a poll has stopped at.
pub(crate) fn leave_mad<S: System>(system: &S) {
    system.shared().has_mad.store(true, Release);
    system.kick();
}

/// One round on each lane that has work for `poller`.
#[inline(always)]
fn visit<S: System>(
    engine: &Arc<Engine<S>>,
    peers: &[Arc<Peer<S>>],
    poller: Poller,
    caller: Caller,
) -> Round {
    let mut total = Round::default();
    for peer in peers {
        for lane in peer.lanes() {
            if lane.has_work(poller) {
                total |= round::run(engine, peer, lane, caller);
            }
        }
    }
    total
}

/// Up to `rounds` rounds on every lane of `peer`. Returns whether no work is left.
#[inline(never)]
fn empty<S: System>(
    engine: &Arc<Engine<S>>,
    peer: &Peer<S>,
    caller: Caller,
    rounds: usize,
) -> (Round, bool) {
    let (mut total, mut is_empty) = (Round::default(), true);
    for lane in peer.lanes() {
        let mut rounds = 0..rounds;
        while lane.has_work(Poller::ANY) {
            let round = rounds.next().map(|_| round::run(engine, peer, lane, caller));
            total |= round.unwrap_or_default();
            if round.is_none_or(|round| !round.worked) {
                is_empty &=
                    round.is_some() && caller == Caller::Insistent || !lane.has_work(Poller::ANY);
                break;
            }
        }
    }
    (total, is_empty)
}

/// Arms links, and delivers what came before that. Returns whether no work is left.
fn arm<S: System>(
    engine: &Arc<Engine<S>>,
    peers: &[Arc<Peer<S>>],
    wake: Wake,
    caller: Caller,
    rounds: usize,
) -> bool {
    peers.iter().fold(true, |is_empty, peer| {
        peer.control().request_wake(wake);
        is_empty & empty(engine, peer, caller, rounds).1
    })
}

#[inline(always)]
fn visit_wire<S: System>(engine: &Arc<Engine<S>>, woken: bool) -> Round {
    let progress = engine.platform().shared();
    if !progress.wire_is_hot.load(Relaxed) {
        return Round::default();
    }
    let round = S::receive_from_wire(engine, woken);
    if round.worked {
        progress.wire_was_used.store(true, Relaxed);
    }
    round
}
